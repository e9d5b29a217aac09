"""The CPU's element-wise kernels against torch's own functions."""

import pytest
import torch
from threads import same_on_any_threads
from torch.nn import functional

from jagline.nn._cpu_math import GELU, with_length


@pytest.mark.parametrize(
    ("ours", "plain"),
    [(GELU(), functional.gelu), (lambda rows: with_length(rows, 9.0), lambda rows: 9 * functional.normalize(rows))],
)
def test_results_and_gradients_equal_torchs(ours, plain):
    torch.manual_seed(0)
    rows, gradient = torch.randn(1001, 99) * torch.logspace(-1, 3, 1001)[:, None], torch.randn(1001, 99)
    rows[1], rows[2, 50] = 0, torch.nan

    def with_gradient(function, rows):
        result = function(rows.requires_grad_())
        return result.detach(), torch.autograd.grad(result, rows, gradient.to(rows.dtype))[0]

    assert with_gradient(ours, rows)[0][2, 50].isnan()
    rows.data[2, 50] = 1
    found, wanted = same_on_any_threads(lambda: with_gradient(ours, rows)), with_gradient(plain, rows.double())
    torch.testing.assert_close(found, wanted, check_dtype=False, rtol=1e-5, atol=3e-6)
