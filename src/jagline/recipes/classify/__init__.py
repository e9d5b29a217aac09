"""The `classify` recipe: one label for each image or text, by the reference networks."""

from jagline.recipes.classify._recipe import Classify

recipe = Classify()

__all__ = ["recipe"]
