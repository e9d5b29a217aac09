"""SASRec (Kang and McAuley, 2018), on the real entries of histories.

Logits are cosines over a fixed temperature. With plain dot products the model soon overfits.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

import jagline as jl
from jagline.interactions._catalog import UNKNOWN, TableRows
from jagline.interactions._popularity import OwnItems
from jagline.nn._cpu_math import GELU, with_length
from jagline.nn._dropout import Dropout
from jagline.recipes.sasrec._batches import EVERY
from jagline.recipes.sasrec._cpu_loss import Masked
from jagline.recipes.sasrec._loss import ALIGNMENT, LOGITS_AT_ONCE, cross_entropy
from jagline.util._exp2 import LOG2_E

_ROUNDING = 1e-6  # how far two columns of one product may differ for equal vectors, relative to the terms' sizes


class Layer(nn.Module):
    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, Dropout(dropout)
        self.project, self.merge, self.first_norm = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim), nn.LayerNorm(dim)
        self.feed_forward = nn.Sequential(nn.Linear(dim, 4 * dim), GELU(), nn.Linear(4 * dim, dim))
        self.second_norm = nn.LayerNorm(dim)

    def forward(self, rows: jl.Ragged) -> jl.Ragged:
        parts = map(rows.with_values, self.project(rows.values).unflatten(1, (3, self.heads, -1)).unbind(1))
        attended = jl.nn.causal_attention(*parts, dropout=self.dropout.p if self.training else 0).values
        return rows.with_values(self._after_attention(rows.values, attended))

    def last(self, rows: jl.Ragged) -> Tensor:
        """For scoring: the result for each row's last entry. Of the others, that needs only the keys and values."""
        inputs, dim = rows.values.index_select(0, rows.offsets[1:] - 1), self.merge.in_features
        weight, bias = self.project.weight, self.project.bias
        queries = linear(inputs, weight[:dim], bias[:dim]).unflatten(1, (self.heads, -1)) * (dim / self.heads) ** -0.5
        keys, values = linear(rows.values, weight[dim:], bias[dim:]).unflatten(1, (2, self.heads, -1)).unbind(1)
        scores = (jl.nn.expand(queries, rows).values * keys).sum(2, keepdim=True, dtype=inputs.dtype)
        weights = jl.nn.softmax(rows.with_values(scores)).values
        return self._after_attention(inputs, jl.nn.pool(rows.with_values(weights * values)))

    def _after_attention(self, inputs: Tensor, attended: Tensor) -> Tensor:
        states = self.first_norm(inputs + self.dropout(self.merge(attended.flatten(1))))
        return self.second_norm(states + self.dropout(self.feed_forward(states)))


@dataclass(frozen=True)
class Candidates:
    """The items to rank, and what counts for them besides the model.

    Args:
        new_user_logits: Their logits after a history of which the model knows nothing. None leaves that to the model.
        are_fixed: The weights no longer change, so the items' vectors are computed once.
    """

    rows: TableRows
    is_allowed: np.ndarray
    new_user_logits: np.ndarray | None
    own: OwnItems
    are_fixed: bool


class NextItemModel(nn.Module):
    """Gives the loss for a batch from `TrainingBatches`, and ranks the `candidates` for a batch from `Queries`."""

    def __init__(self, options: Any, items: int, categories: int, candidates: Candidates) -> None:
        super().__init__()
        self.options, self.candidates = options, candidates  # not buffers, which every step would synchronise
        self._fixed_vectors: Tensor | None = None
        self.items = jl.Embedding(items + 1, options.dim, std=0.02)
        self.categories = jl.Embedding(categories, options.dim, std=0.02) if categories else None
        self.ages = nn.Embedding(options.max_history, options.dim)
        self.norm = nn.Sequential(nn.LayerNorm(options.dim), Dropout(options.dropout))
        self.layers = nn.Sequential(
            *(Layer(options.dim, options.heads, options.dropout) for _ in range(options.layers))
        )
        for module in self.modules():
            if isinstance(module, (nn.Linear, nn.Embedding)):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)

    def train(self, mode: bool = True) -> "NextItemModel":
        self._fixed_vectors = None
        return super().train(mode)

    def forward(self, batch: dict[str, Any]) -> dict[str, Any]:
        if "biases" in batch:
            return {"loss": self._loss(batch)}
        users = self.users(batch["history"].with_values(self.embed(batch["history"].values, batch["categories"])))
        if "target" in batch:
            return self._rank(users, batch)
        if batch["top"] == EVERY:
            return {"score": torch.cat([scores for _, scores, _ in self._scores(users, batch)], 1)}
        best, items = users.new_empty(len(users), 0), batch["seen"].values.new_empty(len(users), 0)
        for start, scores, _ in self._scores(users, batch):
            top = scores.topk(min(batch["top"], scores.shape[1]), sorted=False)
            best, items = torch.cat([best, top.values], 1), torch.cat([items, top.indices + start], 1)
            best, kept = best.topk(min(batch["top"], best.shape[1]))
            items = items.gather(1, kept)
        return {"user": users, "item": items.where(best != -math.inf, -1), "score": best.nan_to_num(math.nan, neginf=0)}

    def embed(self, items: Tensor, categories: Any) -> Tensor:
        if self.training and self.options.item_dropout:  # this is also how the row for unknown items is trained
            items = items.masked_fill(torch.rand(len(items), device=items.device) < self.options.item_dropout, UNKNOWN)
        vectors = self.items(items)
        return with_length(vectors if self.categories is None else vectors + self.categories.sum(categories), 1.0)

    def states(self, history: jl.Ragged) -> Tensor:
        """For each entry, the query for the item that follows it."""
        return self._as_queries(self.layers(self._inputs(history)).values)

    def users(self, history: jl.Ragged) -> Tensor:
        """For scoring: the `states` of each history's last entry."""
        layers: Any = self.layers
        return self._as_queries(layers[-1].last(layers[:-1](self._inputs(history))))

    def _inputs(self, history: jl.Ragged) -> jl.Ragged:
        ages = history.lengths[history.row_ids] - 1 - history.positions  # positions count back from a history's end
        return history.with_values(self.norm(history.values + self.ages(ages)))

    def _as_queries(self, states: Tensor) -> Tensor:
        return with_length(states.to(self.ages.weight.dtype), 1 / self.options.temperature)

    def vectors(self, numbers: np.ndarray, device: torch.device | str) -> Tensor:
        """The vectors of the candidates with these numbers."""
        categories = self.candidates.rows.categories.take(numbers).to_ragged().to(device)
        return self.embed(torch.from_numpy(self.candidates.rows.items[numbers]).to(device), categories)

    def is_new_user(self, history: jl.Ragged, categories: Any) -> Tensor:
        """[histories, 1]: whether a history has no known item or category, so that it gets the `new_user_logits`."""
        known = history.values if categories is None else history.values + categories.lengths  # 0 for neither
        return jl.nn.pool(history.with_values(known.float()))[:, None] == 0

    def own_odds(self, history: jl.Ragged) -> Tensor:
        """For table rows: what each entry adds to its item's probability, where the model's add up to 1."""
        weight, ages = self.candidates.own.weight, history.lengths[history.row_ids] - 1 - history.positions
        weights = self.candidates.own.entry_weights(ages, history.values)
        return weight / (1 - weight) * weights / jl.nn.pool(history.with_values(weights))[history.row_ids]

    def _loss(self, batch: dict[str, Any]) -> jl.Loss:
        history, vectors = batch["history"], self.embed(batch["items"], batch["categories"])
        queries = self.states(history.with_values(vectors.index_select(0, history.values)))
        starts, counts = history.offsets[history.row_ids], history.positions + 1
        if (entries := batch.get("predicting")) is not None:
            queries, starts, counts = (each.index_select(0, entries) for each in (queries, starts, counts))
        # Seen items that are left out of a ranking need not be pushed down.
        most = 0 if self.options.keep_seen else self.ages.num_embeddings
        masked = Masked(batch["target"], history.values, starts, counts.clamp(max=most), most)
        return cross_entropy(queries, vectors, batch["biases"], batch["target_biases"], masked)

    def _logits(
        self, users: Tensor, batch: dict[str, Any], targets: Any = None
    ) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Blocks of [users, some candidates], each after its first candidate's number.

        Last comes each user's logit for its candidate in `targets`. It is made with the first block, and is then empty.
        """
        count, device, popular = len(self.candidates.is_allowed), users.device, self.candidates.new_user_logits
        size = ALIGNMENT * (LOGITS_AT_ONCE // ALIGNMENT // max(len(users), 64) or 1)
        is_new = self.is_new_user(batch["history"], batch["categories"])
        has_new_users = popular is not None and bool(is_new.any())
        for start in range(0, count, size):
            columns = numbers = np.arange(start, min(start + size, count))
            with torch.autocast(device.type, enabled=False):  # half precision would make ties
                vectors = self._block_of_vectors(numbers, device)
                if targets is not None and not start:
                    columns, vectors = np.append(numbers, targets), torch.cat([vectors, self.vectors(targets, device)])
                logits = users @ vectors.T
            if popular is not None and has_new_users:
                logits = torch.from_numpy(popular[columns]).to(device).where(is_new, logits)
            of_block = _without(logits[:, : len(numbers)], self.candidates.rows.is_free[numbers])
            yield start, of_block, logits[:, len(numbers) :].diagonal()

    def _block_of_vectors(self, numbers: np.ndarray, device: torch.device) -> Tensor:
        if not self.candidates.are_fixed or self.training:
            return self.vectors(numbers, device)
        if self._fixed_vectors is None:
            self._fixed_vectors = self.vectors(np.arange(len(self.candidates.is_allowed)), device).detach()
        return self._fixed_vectors[numbers[0] : numbers[-1] + 1].to(device)

    def _scores(
        self, users: Tensor, batch: dict[str, Any], targets: Any = None
    ) -> Iterator[tuple[int, Tensor, Tensor]]:
        """As `_logits`, with the history's own items raised, and -inf for the items that may not be recommended."""
        own, seen, is_allowed = batch["own"], batch["seen"], self.candidates.is_allowed
        own_rows, seen_rows = own.row_ids, seen.row_ids
        if self.candidates.own.weight:
            odds = self.own_odds(own.with_values(own.values + 1))
            total = torch.stack([logits.logsumexp(1) for _, logits, _ in self._logits(users, batch)]).logsumexp(0)
        for start, scores, of_targets in self._logits(users, batch, targets):
            stop = start + scores.shape[1]
            if self.candidates.own.weight:
                inside = (own.values >= start) & (own.values < stop)
                cells = own_rows[inside], own.values[inside] - start
                added = torch.zeros_like(scores).index_put_(cells, odds[inside], accumulate=True)
                scores[cells] = raised(scores[cells], added[cells], total[cells[0]])
                if len(of_targets):
                    is_target = own.values == batch["target"][own_rows]
                    of_targets = raised(of_targets, jl.nn.pool(own.with_values(odds * is_target)), total)
            inside = (seen.values >= start) & (seen.values < stop)
            scores.index_put_((seen_rows[inside], seen.values[inside] - start), scores.new_tensor(-math.inf))
            yield start, _without(scores, ~is_allowed[start:stop]), of_targets

    def _rank(self, users: Tensor, batch: dict[str, Any]) -> dict[str, Any]:
        """Rank each target. It ranks below items that tie with it, and gets rank 0 if it cannot be recommended.

        Its score comes from a matrix product, as do the scores that it is compared with. Any other way would differ
        from them by the products' rounding, which under TF32 is 1e-3.
        """
        possible, targets = batch["target"] >= 0, batch["target"].clamp(min=0).cpu().numpy()
        margin = _ROUNDING * (users * self.vectors(targets, users.device)).abs().sum(1, keepdim=True)
        below, total = torch.zeros_like(batch["target"]), torch.ones_like(margin[:, 0])
        for start, scores, of_targets in self._scores(users, batch, targets):
            if not start:
                lowest_tie = of_targets[:, None] - margin
            rows = np.flatnonzero((targets >= start) & (targets < start + scores.shape[1]))
            scores[torch.from_numpy(rows), torch.from_numpy(targets[rows] - start)] = -math.inf  # no rival of itself
            odds = scores.sub_(lowest_tie).mul_(LOG2_E).clamp_(max=100).exp2_()  # of each candidate against the target
            total += odds.sum(1)
            below += odds.lt_(1).sum(1).long()
        ranks = (len(self.candidates.is_allowed) + 1 - below).where(possible, 0)
        return {"rank": ranks, "losses": total.log().where(possible, 0)}


def raised(logits: Tensor, odds: Tensor, total: Tensor) -> Tensor:
    """The logits, with `odds` added to the probabilities that they give. `total` is each row's logsumexp."""
    return logits.where(odds == 0, ((logits - total).exp() + odds).log() + total)


def _without(scores: Tensor, columns: np.ndarray) -> Tensor:
    """Put -inf in the columns that this mask marks, in place."""
    if columns.any():
        scores.masked_fill_(torch.from_numpy(columns).to(scores.device), -math.inf)
    return scores


def loss(output: dict[str, Any], batch: dict[str, Any]) -> jl.Loss:
    return output["loss"] if "loss" in output else jl.Loss(output["losses"].sum(), (output["rank"] > 0).sum())
