"""The `bertsum` recipe: extractive summaries from a pretrained encoder's sentence vectors (Liu, 2019)."""

from jagline.recipes.bertsum._recipe import BertSum

recipe = BertSum()

__all__ = ["recipe"]
