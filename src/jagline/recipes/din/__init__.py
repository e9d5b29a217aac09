"""The `din` recipe: the Deep Interest Network, which weighs a history's items by their bearing on a candidate."""

from jagline.recipes.din._recipe import Din

recipe = Din()

__all__ = ["recipe"]
