"""Layers and operations for ragged data."""

from jagline.nn._ops import expand, pool, softmax
from jagline.tables._embedding import Embedding

__all__ = ["Embedding", "expand", "pool", "softmax"]
