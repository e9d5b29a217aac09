"""From sentence vectors, [documents, sentences, width], to a score each. `mask` is true on real sentences."""

import math

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from jagline.recipes.bertsum._options import Options

_ATTENTION_HEADS, _FEED_FORWARD = 8, 2048


class LinearHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.score = nn.Linear(width, 1)

    def forward(self, vectors: Tensor, mask: Tensor) -> Tensor:
        return self.score(vectors).squeeze(-1)


class TransformerHead(nn.Module):
    """Pre-norm layers over the sentences, with sinusoidal positions."""

    def __init__(self, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        heads = math.gcd(width, _ATTENTION_HEADS)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, _FEED_FORWARD, dropout, "gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.score = nn.Linear(width, 1)

    def forward(self, vectors: Tensor, mask: Tensor) -> Tensor:
        vectors = vectors + _sinusoids(vectors.shape[1], vectors.shape[2], vectors.device)
        for layer in self.layers:
            vectors = layer(vectors, src_key_padding_mask=~mask)
        return self.score(self.norm(vectors)).squeeze(-1)


class LstmHead(nn.Module):
    """A bidirectional LSTM, whose normalised output is added to its input."""

    def __init__(self, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        between = dropout if layers > 1 else 0.0
        self.lstm = nn.LSTM(width, (width + 1) // 2, layers, batch_first=True, bidirectional=True, dropout=between)
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        self.score = nn.Linear(width, 1)

    def forward(self, vectors: Tensor, mask: Tensor) -> Tensor:
        packed = pack_padded_sequence(vectors, mask.sum(dim=1).cpu(), batch_first=True, enforce_sorted=False)
        states, _ = pad_packed_sequence(self.lstm(packed)[0], batch_first=True, total_length=vectors.shape[1])
        return self.scores(vectors, states)

    def scores(self, vectors: Tensor, states: Tensor) -> Tensor:
        return self.score(vectors + self.dropout(self.norm(states[..., : vectors.shape[2]]))).squeeze(-1)


def build_head(options: Options, width: int) -> nn.Module:
    head: nn.Module
    if options.head == "transformer":
        head = TransformerHead(width, options.head_layers or 2, options.dropout)
    elif options.head == "lstm":
        head = LstmHead(width, options.head_layers or 1, options.dropout)
    else:
        head = LinearHead(width)
    for name, parameter in head.named_parameters():
        if name.startswith("score.") and options.targets == "rouge":  # a short run cannot undo a random ranking
            nn.init.zeros_(parameter)
        elif parameter.ndim > 1:
            nn.init.xavier_uniform_(parameter)
    return head


def _sinusoids(count: int, width: int, device: torch.device) -> Tensor:
    rates = 10_000 ** (-torch.arange(0, width, 2, device=device) / width)
    angles = torch.arange(count, device=device)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :width]
