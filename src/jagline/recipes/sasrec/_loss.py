"""The softmax cross-entropy of each query's target against the negatives."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

import jagline as jl
from jagline.interactions._catalog import UNKNOWN
from jagline.nn._cpu_math import LEAST_ELEMENTS, LOG2_E, exp2, larger, suits_kernels
from jagline.util._jit import kernel, math_kernel
from jagline.util._threads import Team, parallel_over_rows, team_for

LOGITS_AT_ONCE = 1 << 21
ALIGNMENT = 16  # a matrix product can take twice as long if its result's rows are no multiple of this
MASKED_LOGIT = -1e4  # a logit that counts for nothing, and is still finite in half precision


class Seen(NamedTuple):
    """Query i has seen `items[starts[i] : starts[i] + counts[i]]`. No count is above `most`."""

    items: Tensor
    starts: Tensor
    counts: Tensor
    most: int


def cross_entropy(queries: Tensor, vectors: Tensor, batch: dict[str, Any], seen: Seen) -> jl.Loss:
    """The loss of [queries, dim] against the [items, dim] of a batch from `TrainingBatches`.

    A logit is a dot product plus a bias. A query's target and the items that it has seen are not its negatives.
    """
    targets = batch["target"]
    total = _CrossEntropy.apply(queries, vectors, targets, batch["target_biases"], batch["biases"], seen)
    return jl.Loss(total, len(targets))


class _CrossEntropy(torch.autograd.Function):
    """The gradients are made with the loss, a few queries at a time, so no logits are kept or computed twice."""

    @staticmethod
    def forward(
        context: Any, queries: Tensor, vectors: Tensor, targets: Tensor, target_biases: Tensor, biases: Tensor, seen: Seen
    ) -> Tensor:
        count, padding, kind = len(biases), -len(biases) % ALIGNMENT, queries.device.type
        grad_vectors = vectors.new_zeros(len(vectors) + padding, vectors.shape[1])
        grad_negatives, grad_queries = grad_vectors[: count + padding], torch.empty_like(queries)
        negatives, biases = pad(vectors[:count], (0, 0, 0, padding)), pad(biases, (0, padding), value=MASKED_LOGIT)
        if torch.is_autocast_enabled(kind):
            negatives = negatives.to(torch.get_autocast_dtype(kind))
        of_targets = vectors.index_select(0, targets)
        positives, biases = ((queries * of_targets).sum(1) + target_biases) * LOG2_E, biases * LOG2_E
        largest, totals = torch.empty_like(positives), torch.empty_like(positives)
        exponentiate = _exponentiate_on_cpu if suits_kernels(negatives) else _exponentiate
        size = max(32, LOGITS_AT_ONCE // len(negatives))
        for start in range(0, len(queries), size):
            rows = slice(start, start + size)
            own = seen._replace(starts=seen.starts[rows], counts=seen.counts[rows])
            powers = (queries[rows] * LOG2_E) @ negatives.T
            largest[rows], totals[rows] = exponentiate(powers, biases, positives[rows], targets[rows], own)
            grad_queries[rows] = powers @ negatives / totals[rows, None]
            if powers.dtype == grad_negatives.dtype:
                grad_negatives.addmm_(powers.T, queries[rows] / totals[rows, None])
            else:
                grad_negatives += powers.T @ (queries[rows] / totals[rows, None])
        grad_positives = ((positives - largest).exp2() / totals - 1)[:, None]
        grad_vectors.index_add_(0, targets, queries * grad_positives)
        context.save_for_backward(grad_queries.addcmul_(of_targets, grad_positives), grad_vectors[: len(vectors)])
        return (totals.log() + (largest - positives) / LOG2_E).sum()

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * grad_outputs[0] for gradient in context.saved_tensors), None, None, None, None


def _exponentiate(logits: Tensor, biases: Tensor, positives: Tensor, targets: Tensor, seen: Seen) -> tuple[Any, Any]:
    """Turn the logits, in place, into 2 ** (logit + bias - largest), or into 0 where they do not count.

    Returns each row's largest logit and its sum of powers. Both include the positive logit.
    """
    places = torch.arange(seen.most, device=targets.device).minimum(seen.counts[:, None] - 1)
    masked = torch.cat([targets[:, None], seen.items[seen.starts[:, None] + places]], 1)
    logits.add_(biases).scatter_(1, masked.where(masked < len(biases), UNKNOWN), MASKED_LOGIT)
    largest = logits.amax(1).maximum(positives.to(logits.dtype))
    return largest, logits.sub_(largest[:, None]).exp2_().sum(1) + (positives - largest).exp2()


def _exponentiate_on_cpu(
    logits: Tensor, biases: Tensor, positives: Tensor, targets: Tensor, seen: Seen
) -> tuple[Any, Any]:
    """As `_exponentiate`, a row at a time while it is in the cache."""
    results = positives.new_empty(2, len(logits))
    arrays = [each.contiguous().numpy() for each in (logits, biases, positives, targets, *seen[:3], results)]
    exponentiate_rows(team_for(len(logits), 1 + LEAST_ELEMENTS // len(biases)), *arrays)
    return results[0], results[1]


@math_kernel
def _exponentiate_rows(
    start: int, stop: int, logits: Any, biases: Any, positives: Any, targets: Any, items: Any, starts: Any, counts: Any, out: Any
) -> None:
    for row in range(np.uint64(start), np.uint64(stop)):
        for place in range(-1, counts[row]):
            item = targets[row] if place < 0 else items[starts[row] + place]
            logits[row, item if item < len(biases) else UNKNOWN] = MASKED_LOGIT
        largest = positives[row]
        for column in range(len(biases)):
            largest = larger(largest, logits[row, column] + biases[column])
        total = exp2(positives[row] - largest)
        for column in range(len(biases)):
            logits[row, column] = power = exp2(logits[row, column] + biases[column] - largest)
            total += power
        out[0, row], out[1, row] = largest, total


_shared_rows = parallel_over_rows(_exponentiate_rows)


@kernel
def exponentiate_rows(team: Team, *arguments: Any) -> None:
    _shared_rows(team, arguments)
