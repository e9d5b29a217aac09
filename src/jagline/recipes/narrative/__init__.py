"""The `narrative` recipe: labels for the characters of stories, from a graph of sentences and characters."""

from jagline.recipes.narrative._recipe import Narrative

recipe = Narrative()

__all__ = ["recipe"]
