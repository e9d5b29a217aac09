"""A table's gradient as (rows, values), and the merging of repeated rows."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagline.nn._kernels import add_rows, bin_row_squares, number_rows, suits_kernels


class RowGradient(NamedTuple):
    """Row `rows[i]` has the gradient `weights[i] * values[picks[i]]`. Merged, it has distinct rows and values."""

    rows: Tensor
    values: Tensor
    picks: Tensor | None = None
    weights: Tensor | None = None

    @classmethod
    def of(cls, gradient: Tensor) -> "RowGradient":
        """From a parameter's `.grad`, sparse or dense."""
        if gradient.is_sparse:
            return cls(gradient._indices()[0].contiguous(), gradient._values().contiguous())
        return cls(torch.arange(len(gradient), device=gradient.device), gradient.contiguous())


class Merger:
    """Sums gradients so that each row occurs once. Tables that were looked up with the same ids share the search.

    Rows keep the order in which they first appear, and each sum the order of its terms, so the result depends on the
    input's order alone.
    """

    def __init__(self) -> None:
        self._ids: list[Tensor] = []
        self._rows = np.empty(0, np.int64)
        self._places: list[np.ndarray] = []

    def __call__(self, parts: Sequence[RowGradient]) -> RowGradient:
        first = parts[0].values
        if not suits_kernels(first):
            return merge_with_torch(parts)
        ids = [part.rows for part in parts]
        if len(ids) != len(self._ids) or not all(map(_is_same_memory, ids, self._ids)):
            self._number(ids)
        sums = first.new_zeros((len(self._rows), first.shape[1]))
        for places, (_, *terms) in zip(self._places, parts, strict=True):
            add_rows(sums.numpy(), places, *(None if term is None else term.numpy() for term in terms))
        return RowGradient(torch.from_numpy(self._rows), sums)

    def _number(self, ids: list[Tensor]) -> None:
        entries = sum(map(len, ids))
        number_type = np.uint32 if entries < 2**32 else np.uint64
        slots, rows = np.zeros(1 << (2 * entries).bit_length(), number_type), np.empty(entries + 1, np.int64)
        self._ids, self._places, count = ids, [np.empty(len(part), number_type) for part in ids], 0
        for part, places in zip(ids, self._places, strict=True):
            count = number_rows(part.numpy(), slots, rows, count, places)
        self._rows = rows[1 : 1 + count]


def _is_same_memory(ids: Tensor, others: Tensor) -> bool:
    return ids.dtype == others.dtype and ids.is_set_to(others)


def merge(parts: Sequence[RowGradient]) -> RowGradient:
    return Merger()(parts)


def merge_with_torch(parts: Sequence[RowGradient]) -> RowGradient:
    terms = []
    for part in parts:
        values = part.values if part.picks is None else part.values[part.picks]
        terms.append(values if part.weights is None else values * part.weights[:, None])
    rows, places = torch.cat([part.rows.long() for part in parts]).unique(return_inverse=True)
    sums = terms[0].new_zeros((len(rows), terms[0].shape[1]))
    # Unlike index_add_, this adds in a fixed order on CUDA, so that all workers get the same sums.
    return RowGradient(rows, sums.index_put_((places,), torch.cat(terms), accumulate=True))


def with_decay(gradient: RowGradient, table: Tensor, decay: Tensor, scale: float) -> RowGradient:
    """A merged gradient that has yet to be multiplied by `scale`, with `decay[i] * table[i]` added for each row."""
    factors = decay[gradient.rows.to(decay.device)].to(table) / scale
    return gradient._replace(values=gradient.values + table[gradient.rows] * factors[:, None])


def exact_square_sum(values: Tensor) -> int | None:
    """The sum of squares in units of 2 ** -1075, or None if it is not finite.

    Whole numbers add up alike in any order, so the sum does not depend on how rows are shared among owners.
    """
    bins = np.zeros((2048, 2), np.int64)
    if not bin_row_squares((values if suits_kernels(values) else values.double().cpu().contiguous()).numpy(), bins):
        return None
    used = np.flatnonzero(bins[:, 1]).tolist()
    return sum((int(bins[exponent, 0]) + (int(bins[exponent, 1]) << 26)) << exponent for exponent in used)


def add_square_sums(sums: Sequence[int | None]) -> float:
    total = Fraction(sum(part or 0 for part in sums), 1 << 1075)
    return math.inf if None in sums or total >= 1 << 1023 else float(total)
