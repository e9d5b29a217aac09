"""The Deep Interest Network (Zhou et al., 2018), its pooled base model, and mini-batch aware regularisation."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import jagline as jl
from jagline.interactions._catalog import UNKNOWN, TableRows
from jagline.interactions._histories import HistoryRows, fetch, in_parts
from jagline.recipes.din._options import Options
from jagline.util._option_set import widths

PAIRS_AT_ONCE = 1 << 12  # (history entry, candidate) pairs in scoring: few enough for the processor's cache


class Embedded(NamedTuple):
    vectors: Tensor
    biases: Tensor

    def pick(self, places: Tensor) -> "Embedded":
        return Embedded(*(values.index_select(0, places.flatten()).unflatten(0, places.shape) for values in self))


class InterestModel(nn.Module):
    """Gives logits of shape [rows, candidates] for a batch from `Expander`."""

    def __init__(self, options: Options, items: int, categories: int) -> None:
        super().__init__()
        self.item_dropout, self.product = options.item_dropout, not options.no_product
        self.normalise = options.attention == "softmax"
        self.items = jl.Embedding(items + 1, options.dim, std=0.02)
        self.categories = jl.Embedding(categories, options.dim, std=0.02) if categories else None
        self.item_bias = None if options.no_item_bias else jl.Embedding(items + 1, 1, std=0.0)
        width = options.dim * (2 if categories else 1)
        self.attention = None
        if options.model == "din":
            hidden = widths("--attention-hidden", options.attention_hidden)
            self.attention = jl.nn.CandidateAttention(width, hidden, options.activation, recency=not options.no_recency)
        self.interest = nn.Linear(width, width)
        nn.init.xavier_uniform_(self.interest.weight)  # as in the perceptrons
        nn.init.zeros_(self.interest.bias)
        features = width * (3 if self.product else 2)
        self.head = jl.nn.perceptron(features, widths("--hidden", options.hidden), options.activation)

    def forward(self, batch: dict[str, Any]) -> Tensor:
        embedded = self.embed(batch["items"], batch["categories"])
        history, ages, candidates = batch["history"], batch["age"], batch["candidates"]
        if self.training:
            return self.score(embedded.vectors, history, ages, embedded.pick(candidates), batch["share"])[0]
        parts = []
        for start, stop in pairwise(_cuts(history)):
            entries = slice(int(history.offsets[start]), int(history.offsets[stop]))
            picked = embedded.pick(candidates[start:stop])
            parts.append(self.score(embedded.vectors, history[start:stop], ages[entries], picked)[0])
        return torch.cat(parts)

    def embed(self, items: Tensor, categories: jl.Ragged) -> Embedded:
        if self.training and self.item_dropout:  # this is also how the row for unknown items is trained
            items = items.masked_fill(torch.rand(len(items), device=items.device) < self.item_dropout, UNKNOWN)
        vectors = self.items(items)
        if self.categories is not None:
            vectors = torch.cat([vectors, self.categories.sum(categories)], dim=1)
        return Embedded(
            vectors, vectors.new_zeros(len(items)) if self.item_bias is None else self.item_bias(items)[:, 0]
        )

    def score(
        self,
        vectors: Tensor,
        history: jl.Ragged,
        ages: Tensor | None,
        candidates: Embedded,
        shares: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Logits [rows, candidates] and weights [entries, candidates or 1]. `history` holds places in `vectors`."""
        entries, queries = vectors.index_select(0, history.values), candidates.vectors
        if self.attention is None:
            scores = history.with_values(torch.ones_like(entries[:, :1]))
        else:
            scores = self.attention.scores(history.with_values(entries), queries, ages)
        weights = weights_from(scores, shares, normalise=self.normalise)
        pooled = jl.nn.pool(history.with_values(weights[:, :, None] * entries[:, None]))
        interest = self.interest(pooled).expand_as(queries)
        features = torch.cat([interest, queries, *([interest * queries] if self.product else [])], dim=2)
        return self.head(features.flatten(0, 1)).view(queries.shape[:2]) + candidates.biases, weights


def weights_from(scores: jl.Ragged, shares: Tensor | None, *, normalise: bool) -> Tensor:
    """Attention weights [entries, candidates]. A sampled entry counts as many times as its share says."""
    if shares is not None:
        shares = shares[:, None]
        scores = scores.with_values(scores.values + shares.log() if normalise else scores.values * shares)
    return (jl.nn.softmax(scores) if normalise else scores).values


def loss(logits: Tensor, batch: dict[str, Any]) -> Tensor | jl.Loss:
    losses = nn.functional.binary_cross_entropy_with_logits(logits.float(), batch["label"], reduction="none")
    return jl.Loss((losses * batch["weight"]).sum(), batch["weight"].sum()) if "weight" in batch else losses


def _cuts(history: jl.Ragged) -> list[int]:
    """Row numbers that cut a batch into parts of about `PAIRS_AT_ONCE` entries."""
    parts = history.offsets[:-1] // PAIRS_AT_ONCE
    return [0, *(parts.diff().nonzero()[:, 0] + 1).tolist(), len(history)]


def occurrences(train: HistoryRows, options: Options) -> np.ndarray:
    """How often each item is in a training row, in the history or as a candidate. Negatives count on average."""
    counts = np.zeros(len(train.histories.catalog))
    for batch in in_parts(train.store):
        numbers, owners = np.unique(batch["history"].to_numpy(), return_inverse=True)
        stored, positions = fetch(train.histories.store, numbers, "items"), batch["position"].to_numpy()
        ends = stored.starts[owners] + positions
        starts = ends - np.minimum(positions, options.max_history or positions)
        size = len(stored.values) + 1
        covering = np.cumsum(np.bincount(starts, minlength=size) - np.bincount(ends, minlength=size))
        np.add.at(counts, stored.values, covering[:-1].astype(float))
        np.add.at(counts, stored.values[ends] if train.from_log else batch["item"].to_numpy(), 1.0)
    if train.from_log:
        counts += options.negatives * len(train.store) / len(counts)
    return counts


def regularise(model: InterestModel, table_rows: TableRows, counts: np.ndarray, strength: float) -> None:
    """A row that a step touches gets the gradient strength * row / occurrences."""

    def decay(table: jl.Embedding, rows: np.ndarray, weights: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(strength / np.maximum(np.bincount(rows, weights, table.rows), 1)).float()

    model.items.row_decay = decay(model.items, table_rows.items, counts)
    if model.item_dropout:  # which puts the unknown row into every step
        model.items.row_decay[UNKNOWN] = strength / max(1, model.item_dropout * counts.sum())
    if model.categories is not None:
        categories = table_rows.categories
        model.categories.row_decay = decay(model.categories, categories.values, counts[categories.row_ids])
