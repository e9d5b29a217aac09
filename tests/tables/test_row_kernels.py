"""The CPU's row kernels, and the plain torch twin of the Triton ones."""

import pytest
import torch
from row_kernel_checks import DeviceKernelChecks, KernelChecks
from threads import same_on_any_threads

from jagline.tables._cpu import CpuKernels
from jagline.tables._local import TorchKernels
from jagline.tables._protocols import RowGradient, square_sum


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


def test_a_large_merge_has_the_same_bits_on_any_threads():
    parts = [RowGradient(torch.randint(30_000, (20_000,)), torch.randn(20_000, 16)) for _ in range(2)]
    found = same_on_any_threads(lambda: CpuKernels().merge(parts, 30_000).dense(torch.empty(30_000, 16)))
    wanted = sum(torch.zeros(30_000, 16).index_add_(0, part.rows, part.values) for part in parts)
    torch.testing.assert_close(found, wanted)


def test_the_sum_of_squares_is_torchs():
    torch.manual_seed(0)
    tensors = [torch.randn(size) for size in (0, 1, 63, 64, 65, 1000)]
    tensors += [torch.randn(()), torch.randn(9, 9)[:, ::2], torch.randn(5).double(), torch.randn(5).bfloat16()]
    wanted = [tensor.double().square().sum().item() for tensor in tensors]
    assert [square_sum([tensor]) for tensor in tensors] == pytest.approx(wanted, rel=1e-6)
    assert square_sum(tensors) == pytest.approx(sum(wanted), rel=1e-6)
    assert square_sum([torch.tensor([1.0, torch.inf])]) == torch.inf
    assert (
        square_sum([torch.tensor([1e22])]) == torch.inf
    )  # or Adam's state would overflow, and the step not be skipped
