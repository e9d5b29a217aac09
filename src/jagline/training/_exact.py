"""The process-wide settings under which torch's kernels give the same bits every time."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from jagline.training._matmul import threaded_products

_CUBLAS = "CUBLAS_WORKSPACE_CONFIG"


@contextmanager
def exact_kernels(device: torch.device) -> Iterator[None]:
    """The caller's settings are put back afterwards."""
    with ExitStack() as restore:
        threads = torch.get_num_threads()
        restore.callback(torch.set_num_threads, threads)
        torch.set_num_threads(1)  # the thread count changes how sums are cut, and so their last bits
        if device.type != "cpu":
            _use_deterministic_algorithms(restore)
        elif threads > 1:
            restore.enter_context(threaded_products(threads))
        yield


def _use_deterministic_algorithms(restore: ExitStack) -> None:
    if _CUBLAS not in os.environ:
        os.environ[_CUBLAS] = ":4096:8"
        restore.callback(os.environ.pop, _CUBLAS)
    was_lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    was_enabled = torch.are_deterministic_algorithms_enabled()
    restore.callback(torch.use_deterministic_algorithms, was_enabled, warn_only=was_lenient)
    torch.use_deterministic_algorithms(True)
    _set(torch.backends.cudnn, "benchmark", False, restore)  # it picks kernels by timing them
    _set(torch.utils.deterministic, "fill_uninitialized_memory", False, restore)  # a debugging aid, and slow


def _set(owner: Any, name: str, value: Any, restore: ExitStack) -> None:
    restore.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
