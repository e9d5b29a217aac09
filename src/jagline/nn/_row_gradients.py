"""A table's gradient as (rows, values), and the merging of repeated rows."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagline.nn._kernels import bin_row_squares, merge_into, suits_kernels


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


def merge(parts: Sequence[RowGradient]) -> RowGradient:
    """The sum of the parts, with each row once."""
    return _merge_compiled(parts) if suits_kernels(parts[0].values) else merge_with_torch(parts)


def _merge_compiled(parts: Sequence[RowGradient]) -> RowGradient:
    entries = sum(part.rows.shape[0] for part in parts)
    first = parts[0].values.numpy()
    slots = np.zeros(1 << (entries + entries // 2).bit_length(), np.int32 if entries < 2**31 else np.int64)
    rows, sums = np.empty(entries, np.int64), np.empty((entries, first.shape[1]), first.dtype)
    count = 0
    for part in parts:
        count = merge_into(slots, rows, sums, count, *(None if item is None else item.numpy() for item in part))
    return RowGradient(torch.from_numpy(rows[:count]), torch.from_numpy(sums[:count]))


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
