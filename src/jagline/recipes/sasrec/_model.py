"""SASRec (Kang and McAuley, 2018), on the real entries of histories.

Logits are cosines over a fixed temperature. With plain dot products the model soon overfits.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

import jagline as jl
from jagline.interactions._catalog import UNKNOWN, TableRows

_ROUNDING = 1e-6  # how far two columns of one product may differ for equal vectors, relative to the terms' sizes
LOGITS_AT_ONCE = 1 << 21
ALIGNMENT = 16  # a matrix product can take twice as long if its result's rows are no multiple of this
MASKED_LOGIT = -1e4  # a logit that counts for nothing, and is still finite in half precision
LOG2_E = math.log2(math.e)  # logits are scaled by it, since exp2 is faster than exp


class Layer(nn.Module):
    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.project, self.merge, self.first_norm = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim), nn.LayerNorm(dim)
        self.feed_forward = nn.Sequential(nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim))
        self.second_norm = nn.LayerNorm(dim)

    def forward(self, rows: jl.Ragged) -> jl.Ragged:
        parts = map(rows.with_values, self.project(rows.values).unflatten(1, (3, self.heads, -1)).unbind(1))
        attended = jl.nn.causal_attention(*parts, dropout=self.dropout.p if self.training else 0).values
        states = self.first_norm(rows.values + self.dropout(self.merge(attended.flatten(1))))
        return rows.with_values(self.second_norm(states + self.dropout(self.feed_forward(states))))


class NextItemModel(nn.Module):
    """Gives the loss for a batch from `TrainingBatches`, and ranks the `candidates` for a batch from `Queries`."""

    def __init__(self, options: Any, items: int, categories: int, candidates: TableRows) -> None:
        super().__init__()
        self.options, self.candidates = options, candidates  # not buffers, which every step would synchronise
        self.items = jl.Embedding(items + 1, options.dim, std=0.02)
        self.categories = jl.Embedding(categories, options.dim, std=0.02) if categories else None
        self.ages = nn.Embedding(options.max_history, options.dim)
        self.norm = nn.Sequential(nn.LayerNorm(options.dim), nn.Dropout(options.dropout))
        self.layers = nn.Sequential(
            *(Layer(options.dim, options.heads, options.dropout) for _ in range(options.layers))
        )
        for module in self.modules():
            if isinstance(module, (nn.Linear, nn.Embedding)):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)

    def forward(self, batch: dict[str, Any]) -> dict[str, Any]:
        if "biases" in batch:
            return {"loss": self._loss(batch)}
        users = self.users(batch["history"].with_values(self.embed(batch["history"].values, batch["categories"])))
        if "target" in batch:
            return self._rank(users, batch)
        best, items = users.new_empty(len(users), 0), batch["seen"].values.new_empty(len(users), 0)
        for start, scores in self._scores(users, batch["seen"]):
            top = scores.topk(min(batch["top"], scores.shape[1]), sorted=False)
            best, items = torch.cat([best, top.values], 1), torch.cat([items, top.indices + start], 1)
            best, kept = best.topk(min(batch["top"], best.shape[1]))
            items = items.gather(1, kept)
        return {"user": users, "item": items.where(best != -math.inf, -1), "score": best.nan_to_num(math.nan, neginf=0)}

    def embed(self, items: Tensor, categories: Any) -> Tensor:
        if self.training and self.options.item_dropout:  # this is also how the row for unknown items is trained
            items = items.masked_fill(torch.rand(len(items), device=items.device) < self.options.item_dropout, UNKNOWN)
        vectors = self.items(items)
        return normalize(vectors if self.categories is None else vectors + self.categories.sum(categories))

    def states(self, history: jl.Ragged) -> Tensor:
        """For each entry, the query for the item that follows it. Positions count back from a history's end."""
        ages = history.lengths[history.row_ids] - 1 - history.positions
        states = self.layers(history.with_values(self.norm(history.values + self.ages(ages)))).values
        return normalize(states.to(history.values.dtype)) / self.options.temperature

    def users(self, history: jl.Ragged) -> Tensor:
        return self.states(history).index_select(0, history.offsets[1:] - 1)

    def vectors(self, numbers: np.ndarray, device: torch.device | str) -> Tensor:
        """The vectors of the candidates with these numbers."""
        categories = self.candidates.categories.take(numbers).to_ragged().to(device)
        return self.embed(torch.from_numpy(self.candidates.items[numbers]).to(device), categories)

    def _loss(self, batch: dict[str, Any]) -> jl.Loss:
        history, targets, biases = batch["history"], batch["target"], batch["biases"]
        vectors = self.embed(batch["items"], batch["categories"])
        queries = self.states(history.with_values(vectors.index_select(0, history.values)))
        positives = (queries * vectors.index_select(0, targets)).sum(1) + batch["target_biases"]
        masked = targets[:, None]  # for each query, the items that do not count as its negatives
        if not self.options.keep_seen:  # seen items are left out of a ranking, so they need not be pushed down
            earlier = torch.arange(self.ages.num_embeddings, device=targets.device).minimum(history.positions[:, None])
            masked = torch.cat([masked, history.padded()[history.row_ids].gather(1, earlier)], 1)
        masked = masked.where(masked < len(biases), UNKNOWN)
        return jl.Loss(cross_entropy(queries, positives, vectors[: len(biases)], biases, masked), len(targets))

    def _scores(self, users: Tensor, seen: jl.Ragged, extra: Tensor | None = None) -> Iterator[tuple[int, Tensor]]:
        """Blocks of [users, some candidates], each with its first candidate's number. Seen items get -inf.

        The scores of the `extra` vectors are further columns at the end of every block.
        """
        count, owners = len(self.candidates.items), seen.row_ids
        size = ALIGNMENT * (LOGITS_AT_ONCE // ALIGNMENT // max(len(users), 64) or 1)
        for start in range(0, count, size):
            with torch.autocast(users.device.type, enabled=False):  # half precision would make ties
                vectors = self.vectors(np.arange(start, min(start + size, count)), users.device)
                scores = users @ (vectors if extra is None else torch.cat([vectors, extra])).T
            if (is_free := self.candidates.is_free[start : start + size]).any():  # forgotten items
                scores[:, torch.from_numpy(np.flatnonzero(is_free))] = -math.inf
            inside = (seen.values >= start) & (seen.values < start + size)
            yield start, scores.index_put_((owners[inside], seen.values[inside] - start), scores.new_tensor(-math.inf))

    def _rank(self, users: Tensor, batch: dict[str, Any]) -> dict[str, Any]:
        """Rank each target. It ranks below items that tie with it, and gets rank 0 if it cannot be recommended.

        Its score comes from the same matrix product as the scores that it is compared with. Any other way would differ
        from them by the product's rounding, which under TF32 is 1e-3.
        """
        possible = batch["target"] >= 0
        targets = self.vectors(batch["target"].clamp(min=0).cpu().numpy(), users.device)
        margin = _ROUNDING * (users * targets).abs().sum(1, keepdim=True)
        below, total = torch.zeros_like(batch["target"]), torch.zeros_like(margin[:, 0])
        for _, block in self._scores(users, batch["seen"], targets):
            scores, lowest_tie = block[:, : -len(users)], block[:, -len(users) :].diagonal()[:, None] - margin
            odds = scores.sub_(lowest_tie).mul_(LOG2_E).clamp_(max=100).exp2_()  # of each candidate against the target
            total += odds.sum(1)
            below += odds.lt_(1).sum(1).long()
        ranks = (len(self.candidates.items) - below).where(possible, 0)
        return {"rank": ranks, "losses": total.log().where(possible, 0)}


def loss(output: dict[str, Any], batch: dict[str, Any]) -> jl.Loss:
    return output["loss"] if "loss" in output else jl.Loss(output["losses"].sum(), (output["rank"] > 0).sum())


def cross_entropy(queries: Tensor, positives: Tensor, negatives: Tensor, biases: Tensor, masked: Tensor) -> Tensor:
    """The summed loss of each query's positive logit against its logits `query @ negatives.T + biases`.

    Args:
        queries: [queries, dim]. `positives` has a number for each.
        negatives: [negatives, dim]. `biases` has a constant for each.
        masked: [queries, any] indices into `negatives` that do not count for that query.
    """
    return _CrossEntropy.apply(queries, positives, negatives, biases, masked)


class _CrossEntropy(torch.autograd.Function):
    """The gradients are made with the loss, a few queries at a time, so no logits are kept or computed twice."""

    @staticmethod
    def forward(
        context: Any, queries: Tensor, positives: Tensor, negatives: Tensor, biases: Tensor, masked: Tensor
    ) -> Tensor:
        count, padding = len(negatives), -len(negatives) % ALIGNMENT
        negatives, biases = pad(negatives, (0, 0, 0, padding)), pad(biases, (0, padding), value=MASKED_LOGIT)
        losses = torch.empty_like(positives)
        grad_queries, grad_positives, grad_negatives = map(torch.zeros_like, (queries, positives, negatives))
        # The biases are one more column of the product, which saves a pass over the logits.
        left, right = pad(queries, (0, 1), value=1), torch.cat([negatives, biases[:, None]], 1) * LOG2_E
        size, kind = max(32, LOGITS_AT_ONCE // len(negatives)), queries.device.type
        if torch.is_autocast_enabled(kind):
            left, right, negatives = (x.to(torch.get_autocast_dtype(kind)) for x in (left, right, negatives))
        buffer = left.new_empty(min(size, len(queries)), len(negatives))
        for start in range(0, len(queries), size):
            rows = slice(start, start + size)
            logits = torch.mm(left[rows], right.T, out=buffer[: len(left[rows])]).scatter_(
                1, masked[rows], MASKED_LOGIT
            )
            positive = positives[rows] * LOG2_E
            largest = logits.amax(1).maximum(positive.to(logits.dtype))
            powers, own_power = logits.sub_(largest[:, None]).exp2_(), (positive - largest).exp2()
            total = powers.sum(1) + own_power
            losses[rows] = total.log() + (largest - positive) / LOG2_E
            grad_queries[rows] = powers @ negatives / total[:, None]
            grad_positives[rows] = own_power / total - 1
            grad_negatives += powers.T @ (queries[rows] / total[:, None])
        context.save_for_backward(grad_queries, grad_positives, grad_negatives[:count])
        return losses.sum()

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * grad_outputs[0] for gradient in context.saved_tensors), None, None
