"""The CPU's row kernels, and the plain torch twin of the Triton ones."""

import pytest
import torch
from row_kernel_checks import DeviceKernelChecks, KernelChecks

from jagline.tables._cpu import CpuKernels
from jagline.tables._local import TorchKernels


@pytest.fixture
def device():
    return torch.device("cpu")


class TestCpu(KernelChecks):
    @pytest.fixture
    def kernels(self):
        return CpuKernels()


class TestTorch(DeviceKernelChecks):
    @pytest.fixture
    def kernels(self, device):
        return TorchKernels(device)
