"""Sums of squares on the CPU, for the gradient's norm."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

from jagline.util._jit import kernel, pointer

SquareSum = float | Fraction | Tensor

# Past this the optimiser's own squares would overflow, and its state would never recover.
LARGEST_SQUARE_SUM = float(np.finfo(np.float32).max)
_LANES = 64


def square_sum(tensors: Sequence[Tensor]) -> float:
    """Ordinary float32 tensors take one kernel call in all, where torch would take two calls for each."""
    spans: list[int] = []
    others = []
    for tensor in tensors:
        if type(tensor) is Tensor and tensor.dtype is torch.float32 and tensor.is_contiguous():
            spans += tensor.data_ptr(), tensor.numel()
        else:
            others.append(tensor.float() if tensor.dtype.itemsize == 2 else tensor)
    total = _add_squares(np.array(spans)) if spans else 0.0
    if total > LARGEST_SQUARE_SUM:
        return math.inf
    if others:
        norms = [norm.item() for norm in torch._foreach_norm(others)]
        total += sum(norm * norm for norm in norms)
    return total


def exact_square_sum(rows: Tensor) -> Fraction | float:
    """The sum of the rows' squared norms with no rounding between rows, or infinity if it is not finite.

    Fractions add up alike in any order, so the total does not depend on how the rows are shared among owners.
    """
    bins = np.zeros((2048, 2), np.int64)
    rows = rows.cpu().contiguous()
    if not _bin_row_squares((rows if rows.dtype == torch.float32 else rows.double()).numpy(), bins):
        return math.inf
    used = np.flatnonzero(bins[:, 1]).tolist()
    units = sum((int(bins[exponent, 0]) + (int(bins[exponent, 1]) << 26)) << exponent for exponent in used)
    return Fraction(units, 1 << 1075) if units < 1 << 2075 else math.inf  # so that totals still convert to floats


@kernel
def _add_squares(spans: np.ndarray) -> float:
    """`spans` holds an address and a count for each tensor. The lanes are vectorised, yet fix the order of the sum."""
    lanes = np.zeros(_LANES, np.float64)
    for span in range(0, len(spans), 2):
        for start in range(0, spans[span + 1], _LANES):
            numbers = pointer(spans[span] + 4 * start, np.float32)
            for lane in range(min(_LANES, spans[span + 1] - start)):
                lanes[lane] += np.float64(numbers[lane]) * np.float64(numbers[lane])
    total = 0.0
    for lane in range(_LANES):  # not `lanes.sum()`, with which loading the cached kernel imports SciPy
        total += lanes[lane]
    return total


@kernel
def _bin_row_squares(values: np.ndarray, bins: np.ndarray) -> bool:
    """Add each row's sum of squares to `bins[exponent]`, as two halves of a mantissa. False if one is not finite."""
    for row in range(values.shape[0]):
        square = 0.0
        for column in range(values.shape[1]):
            square += np.float64(values[row, column]) * np.float64(values[row, column])
        if not np.isfinite(square):
            return False
        bits = np.float64(square).view(np.int64)
        exponent = bits >> 52
        if exponent:
            bins[exponent, 0] += bits & ((1 << 26) - 1)
            bins[exponent, 1] += ((bits >> 26) & ((1 << 26) - 1)) | (1 << 26)
    return True
