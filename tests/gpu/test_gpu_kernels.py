import pytest
import torch
from row_kernel_checks import DeviceKernelChecks, TritonChecks

from jagline.tables._local import TorchKernels
from jagline.tables._protocols import RowGradient
from jagline.tables._tables import device_kernels


@pytest.fixture
def device():
    return torch.device("cuda", 0)


class TestTriton(TritonChecks):
    @pytest.fixture
    def kernels(self, device):
        kernels = device_kernels(device)
        assert type(kernels).__name__ == "TritonKernels"
        return kernels

    def test_a_large_merge_equals_a_float64_sum_and_has_the_same_bits_every_time(self, kernels, device):
        ids = (torch.rand(2_000_000, device=device) ** 8 * 100_000).int()
        part, table = RowGradient(ids, torch.randn(len(ids), 16, device=device)), torch.empty(100_000, 16)
        results = []
        for _ in range(3):
            kernels.forget_ids()
            results.append(kernels.merge([part], len(table)).dense(table))
        wanted = torch.zeros_like(results[0], dtype=torch.float64).index_add_(0, ids, part.values.double())
        torch.testing.assert_close(results[0], wanted.float(), rtol=2e-7, atol=1e-9)
        assert all(torch.equal(result, results[0]) for result in results)


class TestTorch(DeviceKernelChecks):
    @pytest.fixture
    def kernels(self, device):
        return TorchKernels(device)
