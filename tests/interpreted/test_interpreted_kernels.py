"""The Triton kernels on CPU tensors, under Triton's interpreter."""

import pytest
import torch
from row_kernel_checks import TritonChecks

from jagline.tables._tables import device_kernels


class TestTriton(TritonChecks):
    @pytest.fixture
    def device(self):
        return torch.device("cpu")

    @pytest.fixture
    def kernels(self, device):
        kernels = device_kernels(device)
        assert type(kernels).__name__ == "TritonKernels"
        return kernels
