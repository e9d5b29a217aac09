"""The softmax cross-entropy of each query's target against the negatives."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import jagline as jl
from jagline.interactions._catalog import UNKNOWN
from jagline.loading._padding import padding_of, real_count, without_padding
from jagline.nn._cpu_math import suits_kernels
from jagline.recipes.sasrec._cpu_loss import MASKED_LOGIT, Masked, softmax_sums_on_cpu
from jagline.util._exp2 import LOG2_E

LOGITS_AT_ONCE = 1 << 21
_COMPILED_LOGITS = 1 << 26  # at once, for padded batches on a GPU, since torch.compile unrolls the loop over them
ALIGNMENT = 16  # a matrix product can take twice as long if its result's rows are no multiple of this


def cross_entropy(queries: Tensor, vectors: Tensor, biases: Tensor, target_biases: Tensor, masked: Masked) -> jl.Loss:
    """The loss of each query's target against the negatives, where a logit is a dot product plus a bias.

    Args:
        queries: [queries, dim]. `target_biases` has a constant for each.
        vectors: [items, dim]. The first are the negatives, and `biases` has a constant for each of those.
    """
    queries, biases = without_padding(queries), without_padding(biases, MASKED_LOGIT)
    return jl.Loss(_CrossEntropy.apply(queries, vectors, biases, target_biases, masked), real_count(target_biases))


class _CrossEntropy(torch.autograd.Function):
    """The gradients are made with the loss, a few queries at a time, so no logits are kept or computed twice."""

    @staticmethod
    def forward(
        context: Any, queries: Tensor, vectors: Tensor, biases: Tensor, target_biases: Tensor, masked: Masked
    ) -> Tensor:
        of_targets = vectors.index_select(0, masked.targets)
        positives = (queries * of_targets).sum(1) + target_biases
        is_fused = suits_kernels(queries) and not torch.is_autocast_enabled("cpu")
        sums = softmax_sums_on_cpu if is_fused else softmax_sums
        log_totals, grad_queries, grad_negatives = sums(queries, vectors[: len(biases)], biases, positives, masked)
        grad_positives = (positives - log_totals).expm1()[:, None]
        grad_vectors = pad(grad_negatives, (0, 0, 0, len(vectors) - len(biases)))
        grad_vectors.index_add_(0, masked.targets, queries * grad_positives)
        context.save_for_backward(grad_queries.addcmul_(of_targets, grad_positives), grad_vectors)
        return without_padding(log_totals - positives).sum()

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * grad_outputs[0] for gradient in context.saved_tensors), None, None, None


def softmax_sums(
    queries: Tensor, negatives: Tensor, biases: Tensor, positives: Tensor, masked: Masked
) -> tuple[Tensor, Tensor, Tensor]:
    """Take a softmax over each query's positive logit and its logits `query @ negatives.T + biases`.

    Returns each query's logsumexp and, for the negatives' probabilities P, `P @ negatives` and `P.T @ queries`.
    """
    count, padding, kind = len(negatives), -len(negatives) % ALIGNMENT, queries.device.type
    places = torch.arange(masked.most, device=queries.device).minimum(masked.counts[:, None] - 1)
    columns = torch.cat([masked.targets[:, None], masked.seen[masked.starts[:, None] + places]], 1)
    columns = columns.where(columns < count, UNKNOWN)
    negatives = pad(negatives, (0, 0, 0, padding))
    biases = pad(biases.to(queries.dtype), (0, padding), value=MASKED_LOGIT) * LOG2_E
    log_totals, by_query, by_negative = map(torch.zeros_like, (positives, queries, negatives))
    if torch.is_autocast_enabled(kind):  # once, and not for each product
        negatives = negatives.to(torch.get_autocast_dtype(kind))
    size = max(32, (LOGITS_AT_ONCE if padding_of(queries) is None else _COMPILED_LOGITS) // len(negatives))
    for start in range(0, len(queries), size):
        rows = slice(start, start + size)
        logits = torch.addmm(biases, queries[rows] * LOG2_E, negatives.T).scatter_(1, columns[rows], MASKED_LOGIT)
        positive = positives[rows] * LOG2_E
        largest = logits.amax(1).maximum(positive.to(logits.dtype))
        powers = logits.sub_(largest[:, None]).exp2_()
        total = powers.sum(1) + (positive - largest).exp2()
        log_totals[rows] = total.log() + largest.to(total.dtype) / LOG2_E
        by_query[rows] = powers @ negatives / total[:, None]
        by_negative += powers.T @ (queries[rows] / total[:, None])
    return log_totals, by_query, by_negative[:count]
