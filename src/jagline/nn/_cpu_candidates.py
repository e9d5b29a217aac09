"""`CandidateAttention` with two PReLU layers on a CPU: scores, softmax and pooling in one pass, and one pass back.

The pairs of an entry and a candidate go through all layers in blocks that stay in the cache. With k candidates in each
row, pair `entry * k + j` is that entry with its row's candidate j. In the backward pass, `d_x` is the gradient of x.
"""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from jagline.loading._ragged import Ragged
from jagline.nn._cpu_math import suits_kernels
from jagline.nn._layers import pool, softmax
from jagline.tables._cpu import parallel_kernel
from jagline.util._jit import kernel
from jagline.util._lanes import (
    LANES,
    Matrix,
    add_product,
    add_to,
    clear,
    from_row,
    get,
    if_positive,
    matrix_of,
    prelu,
    put,
    repeat,
    total,
)
from jagline.util._threads import team_for

_BLOCK = 60  # pairs
# A thread takes whole parts, each with its own sums of the weights' gradients. So no thread count changes a bit.
_PAIRS_IN_A_PART, _MOST_PARTS = 1024, 64


class Operands(NamedTuple):
    """What the result depends on, as tensors or as the kernels' matrices."""

    vectors: Any  # [items, width]
    of_vectors: Any  # [items, first layer]: the first layer's term that depends on the entry alone
    candidates: Any  # [rows * k, width]
    of_candidates: Any  # [rows * k, first layer]
    weight1: Any  # on the product of an entry and a candidate
    slopes1: Any
    weight2: Any
    bias2: Any
    slopes2: Any
    weight3: Any  # [1, second layer]


def attend(history: Ragged, k: int, priors: Tensor, x: Operands) -> tuple[Tensor, Tensor]:
    """Pooled vectors [rows, k, width], and weights [entries, k] with no gradient.

    `history` holds places in `x.vectors`, and `priors` a term of each entry's scores. The layers' widths must be
    multiples of `LANES`.
    """
    history._longest()  # which refuses offsets that would lead the kernels out of their arrays
    if lacking := -x.vectors.shape[1] % LANES:
        padded = {name: pad(getattr(x, name), (0, lacking)) for name in ("vectors", "candidates", "weight1")}
        pooled, weights = attend(history, k, priors, x._replace(**padded))
        return pooled[..., :-lacking], weights
    return _Attend.apply(history, k, torch.is_grad_enabled(), *(each.float().contiguous() for each in (priors, *x)))


def _plain(history: Ragged, k: int, priors: Tensor, *tensors: Tensor) -> Tensor:
    """What the kernels compute, for derivatives that they cannot give."""
    x, items = Operands(*tensors), history.values[:, None]
    asked = history.row_ids[:, None] * k + torch.arange(k)
    first = linear(x.vectors[items] * x.candidates[asked], x.weight1) + x.of_vectors[items] + x.of_candidates[asked]
    second = linear(torch.prelu(first.flatten(0, 1), x.slopes1), x.weight2, x.bias2)
    weights = softmax(
        history.with_values(linear(torch.prelu(second, x.slopes2), x.weight3).view(-1, k) + priors[:, None])
    )
    return pool(history.with_values(weights.values[:, :, None] * x.vectors[items]))


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, history: Ragged, k: int, trains: bool, priors: Tensor, *tensors: Tensor) -> Any:
        x, (cuts, *layout) = Operands(*tensors), _layout(history, k)
        parts, (units1, width), units2 = len(cuts) - 1, x.weight1.shape, len(x.bias2)
        weights, pooled = priors[:, None].repeat(1, k), priors.new_empty(len(history), k, width)
        kept = [priors.new_empty(weights.numel() if trains else parts * _BLOCK, units) for units in (units1, units2)]
        blocks = [priors.new_empty(parts * _BLOCK, columns) for columns in (width, units1)]
        turned = x._replace(weight1=x.weight1.T.contiguous(), weight2=x.weight2.T.contiguous())
        matrices = _matrices(turned), *map(matrix_of, (*kept, *blocks, pooled))
        forward_pass(team_for(parts, 1), cuts, *layout, trains, weights.numpy(), *matrices)
        context.history, context.layout = history, (cuts, *layout)
        context.save_for_backward(weights, *kept, priors, *tensors)
        context.mark_non_differentiable(weights)
        return pooled, weights

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        weights, first, second, priors, *tensors = context.saved_tensors
        x, d_pooled, (cuts, *_, items) = Operands(*tensors), gradients[0].contiguous(), context.layout
        if torch.is_grad_enabled() or not suits_kernels(d_pooled):
            plain = partial(_plain, context.history, weights.shape[1])
            return None, None, None, *torch.func.vjp(plain, priors, *x)[1](d_pooled)
        # Rows of two parts may hold the same item, so the kernel gives its gradients by entry.
        parts, by_entry = len(cuts) - 1, [priors.new_empty(len(priors), each.shape[1]) for each in x[:2]]
        by_candidate = [torch.empty_like(each) for each in x[2:4]]
        by_part = [priors.new_zeros(parts, *each.shape) for each in x[4:]]
        d_scores, d = torch.empty_like(weights), _matrices((*by_entry, *by_candidate, *by_part))
        blocks = [priors.new_empty(parts * _BLOCK, each.shape[1]) for each in (x.vectors, first, second)]
        matrices = _matrices(x), d, *map(matrix_of, (first, second, *blocks, d_pooled))
        backward_pass(team_for(parts, 1), *context.layout, weights.numpy(), d_scores.numpy(), *matrices)
        by_item = [torch.zeros_like(each) for each in x[:2]]
        for sums, terms in zip(by_item, by_entry, strict=True):
            _add_by_item(matrix_of(sums), items, matrix_of(terms))
        return None, None, None, d_scores.sum(1), *by_item, *by_candidate, *(each.sum(0) for each in by_part)


def _layout(history: Ragged, k: int) -> tuple[np.ndarray, ...]:
    """The rows at which the parts are cut, the rows' offsets, and each entry's row and item."""
    offsets, items = history.offsets.contiguous().numpy(), history.values.long().contiguous().numpy()
    parts = min(_MOST_PARTS, 1 + len(items) * k // _PAIRS_IN_A_PART)
    cuts = np.append(offsets.searchsorted(np.arange(parts) * len(items) // parts), len(history))
    return cuts, offsets, np.arange(len(history)).repeat(np.diff(offsets)), items


def _matrices(tensors: Iterable[Tensor]) -> Operands:
    return Operands(*map(matrix_of, tensors))


# --- The kernels. `first` and `second` are the layers' outputs before PReLU, which only training keeps for all pairs.
#
# `products`, `hidden` and `d_second` are working memory, with a block for each part. A thread uses its first part's.


@parallel_kernel
def forward_pass(
    start: int,
    stop: int,
    cuts: Any,
    offsets: Any,
    rows: Any,
    items: Any,
    trains: bool,
    weights: Any,
    x: Operands,
    first: Matrix,
    second: Matrix,
    products: Matrix,
    hidden: Matrix,
    pooled: Matrix,
) -> None:
    """`weights` comes with the priors."""
    k, end = weights.shape[1], offsets[cuts[stop]] * weights.shape[1]
    products, hidden = from_row(products, start * _BLOCK), from_row(hidden, start * _BLOCK)
    for pair in range(offsets[cuts[start]] * k, end, _BLOCK):
        count, place = min(_BLOCK, end - pair), pair if trains else start * _BLOCK
        out1, out2 = from_row(first, place), from_row(second, place)
        for i in range(count):
            entry, j = divmod(pair + i, k)
            item, candidate = items[entry], rows[entry] * k + j
            for c in range(0, products.columns, LANES):
                put(products, i, c, get(x.vectors, item, c) * get(x.candidates, candidate, c))
            for u in range(0, out1.columns, LANES):
                put(out1, i, u, get(x.of_vectors, item, u) + get(x.of_candidates, candidate, u))
        add_product(out1, products, x.weight1, count, products.columns, False)
        for i in range(count):
            for u in range(0, out1.columns, LANES):
                put(hidden, i, u, prelu(get(out1, i, u), get(x.slopes1, 0, u)))
            for u in range(0, out2.columns, LANES):
                put(out2, i, u, get(x.bias2, 0, u))
        add_product(out2, hidden, x.weight2, count, hidden.columns, False)
        for i in range(count):
            score = repeat(0.0)
            for u in range(0, out2.columns, LANES):
                score = score + prelu(get(out2, i, u), get(x.slopes2, 0, u)) * get(x.weight3, 0, u)
            weights[divmod(pair + i, k)] += total(score)
    clear(pooled, cuts[start] * k, cuts[stop] * k)
    for candidate in range(cuts[start] * k, cuts[stop] * k):
        row, j = divmod(candidate, k)
        largest, powers = np.float32(-np.inf), 0.0
        for entry in range(offsets[row], offsets[row + 1]):
            largest = max(largest, weights[entry, j])
        for entry in range(offsets[row], offsets[row + 1]):
            weights[entry, j] = math.exp(weights[entry, j] - largest)
            powers += weights[entry, j]
        for entry in range(offsets[row], offsets[row + 1]):
            weights[entry, j] /= np.float32(powers)
            item, weight = items[entry], repeat(weights[entry, j])
            for c in range(0, pooled.columns, LANES):
                add_to(pooled, candidate, c, weight * get(x.vectors, item, c))


@parallel_kernel
def backward_pass(
    start: int,
    stop: int,
    cuts: Any,
    offsets: Any,
    rows: Any,
    items: Any,
    weights: Any,
    d_scores: Any,
    x: Operands,
    d: Operands,
    first: Matrix,
    second: Matrix,
    products: Matrix,
    hidden: Matrix,
    d_second: Matrix,
    d_pooled: Matrix,
) -> None:
    """Once `products` and `hidden` have given the weights' gradients, they take their own."""
    k, zero, place = weights.shape[1], repeat(0.0), start * _BLOCK
    products, hidden, d_second = from_row(products, place), from_row(hidden, place), from_row(d_second, place)
    for part in range(start, stop):
        begin, end = offsets[cuts[part]], offsets[cuts[part + 1]]
        clear(d.vectors, begin, end)
        clear(d.of_vectors, begin, end)
        clear(d.candidates, cuts[part] * k, cuts[part + 1] * k)
        clear(d.of_candidates, cuts[part] * k, cuts[part + 1] * k)
        for candidate in range(cuts[part] * k, cuts[part + 1] * k):  # back through the pooling and the softmax
            (row, j), mean = divmod(candidate, k), 0.0
            for entry in range(offsets[row], offsets[row + 1]):
                item, weight, d_weight = items[entry], repeat(weights[entry, j]), zero
                for c in range(0, products.columns, LANES):
                    d_weight = d_weight + get(d_pooled, candidate, c) * get(x.vectors, item, c)
                    add_to(d.vectors, entry, c, get(d_pooled, candidate, c) * weight)
                d_scores[entry, j] = total(d_weight)
                mean += weights[entry, j] * d_scores[entry, j]
            for entry in range(offsets[row], offsets[row + 1]):
                d_scores[entry, j] = weights[entry, j] * (d_scores[entry, j] - mean)

        for pair in range(begin * k, end * k, _BLOCK):
            count = min(_BLOCK, end * k - pair)
            for i in range(count):
                entry, j = divmod(pair + i, k)
                item, candidate, d_score = items[entry], rows[entry] * k + j, repeat(d_scores[entry, j])
                for u in range(0, second.columns, LANES):
                    value, gradient = get(second, pair + i, u), d_score * get(x.weight3, 0, u)
                    add_to(d.weight3, part, u, d_score * prelu(value, get(x.slopes2, 0, u)))
                    add_to(d.slopes2, part, u, if_positive(value, zero, gradient * value))
                    gradient = if_positive(value, gradient, gradient * get(x.slopes2, 0, u))
                    add_to(d.bias2, part, u, gradient)
                    put(d_second, i, u, gradient)
                for u in range(0, first.columns, LANES):
                    put(hidden, i, u, prelu(get(first, pair + i, u), get(x.slopes1, 0, u)))
                for c in range(0, products.columns, LANES):
                    put(products, i, c, get(x.vectors, item, c) * get(x.candidates, candidate, c))
            add_product(from_row(d.weight2, part * second.columns), d_second, hidden, second.columns, count, True)
            clear(hidden, 0, count)
            add_product(hidden, d_second, x.weight2, count, second.columns, False)
            for i in range(count):
                entry, j = divmod(pair + i, k)
                candidate = rows[entry] * k + j
                for u in range(0, first.columns, LANES):
                    value, gradient = get(first, pair + i, u), get(hidden, i, u)
                    add_to(d.slopes1, part, u, if_positive(value, zero, gradient * value))
                    gradient = if_positive(value, gradient, gradient * get(x.slopes1, 0, u))
                    add_to(d.of_vectors, entry, u, gradient)
                    add_to(d.of_candidates, candidate, u, gradient)
                    put(hidden, i, u, gradient)
            add_product(from_row(d.weight1, part * first.columns), hidden, products, first.columns, count, True)
            clear(products, 0, count)
            add_product(products, hidden, x.weight1, count, first.columns, False)
            for i in range(count):
                entry, j = divmod(pair + i, k)
                item, candidate = items[entry], rows[entry] * k + j
                for c in range(0, products.columns, LANES):
                    add_to(d.vectors, entry, c, get(products, i, c) * get(x.candidates, candidate, c))
                    add_to(d.candidates, candidate, c, get(products, i, c) * get(x.vectors, item, c))


@kernel
def _add_by_item(sums: Matrix, items: np.ndarray, terms: Matrix) -> None:
    for entry in range(len(items)):
        for c in range(0, sums.columns, LANES):
            add_to(sums, items[entry], c, get(terms, entry, c))
