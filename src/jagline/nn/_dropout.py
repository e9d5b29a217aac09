"""The recipes' dropout. On a CPU torch draws its mask one number at a time, which can cost as much as the layers do.

Here an element's fate is a hash of its position and of one key from torch's generator. So it still depends on the seed
alone, any thread can compute it, and the backward pass computes it again in place of storing a mask.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jagline.loading._ragged import _is_eager
from jagline.tables._cpu import parallel_kernel
from jagline.util._jit import kernel, mix32
from jagline.util._threads import team_for

_LEAST_ELEMENTS = 1 << 16  # for each thread
KEYS = 2**63 - 1


class Dropout(nn.Dropout):
    def forward(self, values: Tensor) -> Tensor:
        return dropout(values, self.p, self.training)


def dropout(values: Tensor, share: float, training: bool = True) -> Tensor:
    """As `torch.nn.functional.dropout`, which other devices and compilers are given."""
    if not (training and 0 < share < 1 and _is_eager() and values.is_cpu and type(values) is Tensor):
        return nn.functional.dropout(values, share, training)
    if not (key := draw_key()):
        return values
    if values.ndim == 4 and values.stride(1) == 1:  # images keep their channels last, which convolutions prefer
        return _Dropped.apply(values.movedim(1, 3), share, key).movedim(3, 1)
    return _Dropped.apply(values, share, key)


def draw_key() -> int:
    """A key of 0 means that nothing is dropped. The checks that switch noise off give that one."""
    return int(torch.randint(KEYS, (), device="cpu"))


class _Dropped(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, share: float, key: int) -> Tensor:
        context.draw = share, key
        values = values.detach().contiguous()
        out, team, scale = torch.empty_like(values), team_for(values.numel(), _LEAST_ELEMENTS), 1 / (1 - share)
        is_half = values.dtype.itemsize == 2  # numba has no such floats, so their bits are multiplied by 0 or 1
        source, target = ((each.view(torch.int16) if is_half else each).numpy().ravel() for each in (values, out))
        drop(team, source, target, source.dtype.type(1 if is_half else scale), int(share * 2**32), key)
        return out.mul_(scale) if is_half else out

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _Dropped.apply(gradients[0], *context.draw), None, None


@kernel
def is_kept(position: Any, key: int, threshold: int) -> Any:
    return mix32(np.uint32(position), np.uint32(key), np.uint32(key >> 32)) >= np.uint32(threshold)


@parallel_kernel
def drop(start: int, stop: int, values: np.ndarray, out: np.ndarray, scale: Any, threshold: int, key: int) -> None:
    for position in range(np.uint64(start), np.uint64(stop)):
        out[position] = values[position] * (scale if is_kept(position, key, threshold) else scale - scale)
