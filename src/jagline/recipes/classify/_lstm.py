"""An LSTM over ragged text, with no padding."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

import jagline as jl

# On the CPU, the backward pass of a packed LSTM fills a tensor the size of its whole input at every time step. Running
# a few steps at a time keeps that from growing with the square of the length.
_CPU_STEPS_AT_ONCE = 16


class TextNetwork(nn.Module):
    def __init__(self, words: int, dim: int, classes: int, pooling: str) -> None:
        super().__init__()
        self.pooling = pooling
        self.words = jl.Embedding(words, dim)
        self.projection = nn.Linear(dim, dim)
        self.lstm = nn.LSTM(dim, dim)
        self.output = nn.Linear(dim, classes)

    def forward(self, batch: dict[str, Any]) -> Tensor:
        return self.logits(self.states(batch["words"]))

    def word_vectors(self, rows: Tensor) -> Tensor:
        return self.projection(self.words(rows)).tanh()

    def logits(self, states: jl.Ragged) -> Tensor:
        if self.pooling == "max":
            return self.output(jl.nn.pool(states, "max"))
        return self.output(states.values[states.offsets[1:] - 1])

    def states(self, words: jl.Ragged) -> jl.Ragged:
        """The output after each word. Packed order is every text's first word, longest text first, then the second."""
        rank = words.lengths.argsort(descending=True, stable=True).argsort()
        texts_at_step = words.positions.bincount()
        packed_place = (texts_at_step.cumsum(0) - texts_at_step)[words.positions] + rank[words.row_ids]
        packed_ids = torch.empty_like(words.values).index_copy_(0, packed_place, words.values)
        inputs = self.word_vectors(packed_ids)
        spans = texts_at_step.cpu().split(_CPU_STEPS_AT_ONCE if inputs.is_cpu else len(texts_at_step))
        outputs = []
        state: tuple[Tensor, ...] | None = None
        for sizes, part in zip(spans, inputs.split([int(sizes.sum()) for sizes in spans]), strict=True):
            unfinished = state and tuple(half[:, : int(sizes[0])] for half in state)
            output, state = self.lstm(PackedSequence(part, sizes), unfinished)
            outputs.append(output.data)
        return words.with_values(torch.cat(outputs).index_select(0, packed_place))
