"""Which kernels serve which table."""

import torch
from torch import Tensor

from jagline._numbers import is_asynchronous
from jagline.tables._protocols import RowKernels
from jagline.tables.cpu._kernels import KERNEL_TYPES, CpuKernels
from jagline.tables.device._torch import TorchKernels


class Backends:
    """The kernels that one process's tables share."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.in_use: dict[type, RowKernels] = {}

    def for_table(self, weight: Tensor) -> RowKernels:
        kind = self._kind(weight)
        if kind not in self.in_use:
            self.in_use[kind] = kind() if kind is CpuKernels else kind(self._device)
        return self.in_use[kind]

    def _kind(self, weight: Tensor) -> type:
        if weight.is_contiguous() and weight.dtype in KERNEL_TYPES and not is_asynchronous(self._device):
            return CpuKernels
        return TorchKernels
