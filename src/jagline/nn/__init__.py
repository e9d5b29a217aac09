"""Layers and operations for ragged data."""

from jagline.nn._embedding import Embedding
from jagline.nn._ops import expand, pool, softmax

__all__ = ["Embedding", "expand", "pool", "softmax"]
