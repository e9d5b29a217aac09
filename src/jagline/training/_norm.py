"""The sum of squares of many tensors, for the gradient's norm."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jagline._jit import kernel, pointer

_LANES = 64
_LARGEST = float(np.finfo(np.float32).max)


def square_sum(tensors: Sequence[Tensor]) -> float:
    """Ordinary CPU tensors take one kernel call, where torch would take two calls for each."""
    spans: list[int] = []
    others = []
    for tensor in tensors:
        if type(tensor) is Tensor and tensor.dtype is torch.float32 and tensor.is_cpu and tensor.is_contiguous():
            spans += tensor.data_ptr(), tensor.numel()
        else:
            others.append(tensor.float() if tensor.dtype.itemsize == 2 else tensor)
    total = _add_squares(np.array(spans)) if spans else 0.0
    if total > _LARGEST:  # the optimiser's own squares would overflow, and its state never recover
        return math.inf
    if others:
        norms = torch._foreach_norm(others)
        values = [norm.item() for norm in norms] if norms[0].is_cpu else torch.stack(norms).tolist()
        total += sum(value * value for value in values)
    return total


@kernel
def _add_squares(spans: np.ndarray) -> float:
    """`spans` holds an address and a count for each tensor. The lanes are vectorised, yet fix the order of the sum."""
    lanes = np.zeros(_LANES, np.float64)
    for span in range(0, len(spans), 2):
        for start in range(0, spans[span + 1], _LANES):
            numbers = pointer(spans[span] + 4 * start, np.float32)
            for lane in range(min(_LANES, spans[span + 1] - start)):
                lanes[lane] += np.float64(numbers[lane]) * np.float64(numbers[lane])
    return lanes.sum()
