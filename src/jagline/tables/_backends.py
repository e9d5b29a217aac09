"""Which kernels serve which table."""

import os
import shutil
import sysconfig
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from jagline.tables._protocols import RowKernels
from jagline.tables.cpu._kernels import KERNEL_TYPES, CpuKernels
from jagline.tables.device._torch import TorchKernels
from jagline.util._numbers import is_asynchronous


def has_triton(device: torch.device) -> bool:
    on_gpu = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0) and _can_compile_c()
    return (on_gpu or device.type == "cpu") and find_spec("triton") is not None


def _can_compile_c() -> bool:
    """Triton builds its launchers with a C compiler and Python's headers, which slim containers lack."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(compiler) and Path(sysconfig.get_path("include"), "Python.h").exists()


def device_kernels(device: torch.device) -> TorchKernels:
    """Triton's where it can run, and otherwise their twins in plain torch operations."""
    if not has_triton(device):
        return TorchKernels(device)
    from jagline.tables.device._triton import TritonKernels

    return TritonKernels(device)


class Backends:
    """The kernels that one process's tables share."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.in_use: dict[Callable[[torch.device], RowKernels], RowKernels] = {}

    def for_table(self, weight: Tensor) -> RowKernels:
        make: Callable[[torch.device], RowKernels] = TorchKernels
        if is_asynchronous(self._device):
            if weight.is_contiguous() and weight.dtype == torch.float32:
                make = device_kernels
        elif weight.is_contiguous() and weight.dtype in KERNEL_TYPES:
            make = _cpu_kernels
        if make not in self.in_use:
            self.in_use[make] = make(self._device)
        return self.in_use[make]


def _cpu_kernels(device: torch.device) -> RowKernels:
    return CpuKernels()
