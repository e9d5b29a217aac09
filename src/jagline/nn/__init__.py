"""Layers and operations for ragged data."""

from jagline.nn._attention import CandidateAttention
from jagline.nn._layers import causal_attention, expand, perceptron, pool, softmax
from jagline.tables._embedding import Embedding

__all__ = ["CandidateAttention", "Embedding", "causal_attention", "expand", "perceptron", "pool", "softmax"]
