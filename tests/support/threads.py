"""A check for kernels whose bits must not depend on the number of threads."""

import torch


def same_on_any_threads(compute):
    """The result of `compute()`, which must be the same tensors on one thread and on three."""
    before, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(compute())
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    return results[0]
