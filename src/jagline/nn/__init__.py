"""Layers and operations for ragged data."""

from jagline.nn._candidate_attention import CandidateAttention
from jagline.nn._causal_attention import causal_attention
from jagline.nn._ops import expand, pool, softmax
from jagline.nn._perceptron import perceptron
from jagline.tables._embedding import Embedding

__all__ = ["CandidateAttention", "Embedding", "causal_attention", "expand", "perceptron", "pool", "softmax"]
