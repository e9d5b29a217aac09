"""The `ctr` recipe: click-through rate models over rows of (index, field, value) entries."""

from jagline.recipes.ctr._recipe import Ctr

recipe = Ctr()

__all__ = ["recipe"]
