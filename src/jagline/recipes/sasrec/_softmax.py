"""The cross-entropy over many items, in bounded memory."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

LOGITS_AT_ONCE = 1 << 21
ALIGNMENT = 16  # a matrix product can take twice as long if its result's rows are no multiple of this
MASKED_LOGIT = -1e4  # a logit that counts for nothing, and is still finite in half precision
LOG2_E = math.log2(math.e)  # logits are scaled by it, since exp2 is faster than exp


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
