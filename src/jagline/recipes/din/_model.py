"""The Deep Interest Network (Zhou et al., 2018), its pooled base model, and mini-batch aware regularisation."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import jagline as jl
from jagline.interactions._catalog import UNKNOWN, TableRows
from jagline.interactions._histories import HistoryRows, fetch, in_parts
from jagline.interactions._popularity import OwnItems, own_weights
from jagline.loading._ragged import _is_exporting
from jagline.nn._attention import pool_finite
from jagline.recipes.din._options import Options
from jagline.recipes.din._top import in_blocks
from jagline.util._option_set import widths

PAIRS_AT_ONCE = 1 << 12  # (history entry, candidate) pairs in scoring: few enough for the processor's cache
_TINY = 1e-30


class Embedded(NamedTuple):
    vectors: Tensor
    biases: Tensor
    table_rows: Tensor

    def pick(self, places: Tensor) -> "Embedded":
        return Embedded(*(values.index_select(0, places.flatten()).unflatten(0, places.shape) for values in self))


class InterestModel(nn.Module):
    """Gives logits of shape [rows, candidates] for a batch from `Expander`."""

    def __init__(self, options: Options, items: int, categories: int, own: OwnItems | None = None) -> None:
        super().__init__()
        self._own = own or OwnItems()
        self._own_odds = self._own.weight * items  # against a negative that is drawn from all items alike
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
            return self.score(embedded, history, ages, embedded.pick(candidates), batch["share"])[0]
        if len(history) == 1 and candidates.shape[1] > 2:  # as in `rank`
            entries, blocks = embedded.pick(history.values), in_blocks(candidates[0], len(history.values))
            return torch.cat([self.score_shared(entries, embedded.pick(block))[0] for block in blocks])[None]
        if self._has_kernels(embedded.vectors):  # which need no memory for the pairs' hidden units
            return self.score(embedded, history, ages, embedded.pick(candidates))[0]
        parts = []
        for start, stop in pairwise(_cuts(history)):
            span = slice(int(history.offsets[start]), int(history.offsets[stop]))
            picked = embedded.pick(candidates[start:stop])
            parts.append(self.score(embedded, history[start:stop], ages[span], picked)[0])
        return torch.cat(parts)

    def embed(self, items: Tensor, categories: jl.Ragged) -> Embedded:
        table_rows = items
        if self.training and self.item_dropout:  # this is also how the row for unknown items is trained
            items = items.masked_fill(torch.rand(len(items), device=items.device) < self.item_dropout, UNKNOWN)
        vectors = self.items(items)
        if self.categories is not None:
            sums = pool_finite(self.categories(categories)) if _is_exporting() else self.categories.sum(categories)
            vectors = torch.cat([vectors, sums], dim=1)
        biases = vectors.new_zeros(len(items)) if self.item_bias is None else self.item_bias(items)[:, 0]
        return Embedded(vectors, biases, table_rows)

    def score(
        self,
        items: Embedded,
        history: jl.Ragged,
        ages: Tensor | None,
        candidates: Embedded,
        shares: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Logits [rows, candidates] and weights [entries, candidates or 1]. `history` holds places in `items`."""
        pooled, weights = self._pooled(items.vectors, history, candidates.vectors, ages, shares)
        logits = self._logits(pooled, candidates)
        if self._own_odds:
            ages = history.lengths[history.row_ids] - 1 - history.positions if ages is None else ages
            rows = items.table_rows[history.values]
            # Demand only shifts weight among the own items, so a step need not copy it to the device.
            counted = own_weights(ages.float()) if self.training else self._own.entry_weights(ages, rows)
            counted = (counted if shares is None else counted * shares)[:, None]
            is_own = rows[:, None] == candidates.table_rows[history.row_ids]
            own, total = (jl.nn.pool(history.with_values(each)) for each in (counted * is_own, counted))
            logits = self._raised(logits, own, total, candidates)
        return logits, weights

    def _pooled(
        self, vectors: Tensor, history: jl.Ragged, queries: Tensor, ages: Tensor | None, shares: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if self.attention is not None and self._has_kernels(vectors):
            return self.attention._by_kernels(vectors, history, queries, ages, shares)
        entries = vectors.index_select(0, history.values)
        if self.attention is None:
            scores = history.with_values(torch.ones_like(entries[:, :1]))
        else:
            scores = self.attention.scores(history.with_values(entries), queries, ages)
        weights = weights_from(scores, shares, normalise=self.normalise)
        return pool_finite(history.with_values(weights[:, :, None] * entries[:, None])), weights

    def _has_kernels(self, vectors: Tensor) -> bool:
        return self.attention is not None and self.normalise and self.attention._suits_kernels(vectors, vectors)

    def score_shared(self, history: Embedded, candidates: Embedded, is_real: Any = True) -> tuple[Tensor, Tensor]:
        """As `score`, for candidates with one history, and quicker: logits [candidates], weights [candidates, entries].

        A graph cannot take an empty history, so it gives one entry, with `is_real` false.
        """
        entries, queries = history.vectors, candidates.vectors
        if self.attention is not None and is_real is True and self._has_kernels(entries):
            pooled, weights = self.attention._shared_by_kernels(entries, queries)
        else:
            if self.attention is None:
                scores = torch.ones_like(entries[:, 0]).expand(len(queries), -1)
            else:
                scores = self.attention._shared_scores(entries, queries)
            weights = (scores.softmax(1) if self.normalise else scores) * is_real
            pooled = weights @ entries
        logits = self._logits(pooled, candidates)
        if self._own_odds:
            ages = len(entries) - 1 - torch.arange(len(entries), device=entries.device)
            counted = self._own.entry_weights(ages, history.table_rows) * is_real
            own = (candidates.table_rows[:, None] == history.table_rows).float() @ counted
            logits = self._raised(logits, own, counted.sum(), candidates)
        return logits, weights

    def dense_weights(self) -> Tensor:
        """For `CatalogModel`, in one vector: the attention's layers, `interest`, `head`, and each age step's term."""
        attention: Any = self.attention
        ages = self.interest.bias.new_zeros(1) if attention.age_steps is None else attention.age_steps.cumsum(0)
        layers = attention.layers, self.interest, self.head
        return torch.cat([*(each.flatten() for part in layers for each in part.parameters()), ages])

    def _logits(self, pooled: Tensor, candidates: Embedded) -> Tensor:
        queries = candidates.vectors
        interest = self.interest(pooled).expand_as(queries)
        features = torch.cat([interest, queries, *([interest * queries] if self.product else [])], dim=-1)
        return self.head(features.flatten(0, -2)).view(queries.shape[:-1]) + candidates.biases

    def _raised(self, logits: Tensor, own: Tensor, total: Tensor, candidates: Embedded) -> Tensor:
        """Add to each candidate's odds by its part, `own` out of `total`, of the history. Unknown items differ."""
        odds = self._own_odds * own / total.clamp(min=_TINY) * (candidates.table_rows != UNKNOWN)
        return logits + nn.functional.softplus(odds.clamp(min=_TINY).log() - logits)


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
