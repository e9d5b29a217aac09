"""Large matrix products on several threads, with the bits that one thread gives. This is for `exact`.

A BLAS library cuts its sums by its number of threads, which changes their last bits. Here each thread computes a
block of the result with a one-thread call. That usually leaves every sum in the same order, but no library promises it.
So each shape is first tried on random matrices, and is shared among threads only if all its bits are equal.
"""

import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

_LEAST_WORK = 1 << 22  # multiplications for each thread; less is done before another thread has woken
_USES_BEFORE_TRIAL = 8  # a trial costs several products, and most shapes of ragged data never come again
_MOST_SHAPES = 4096
_ALIGNMENT = 64  # bytes; BLAS may choose its kernel by the operands' alignment
_taken_over = threading.Lock()

Product = Callable[..., Tensor]  # `torch.mm(left, right)` or `torch.addmm(bias, left, right)`


@contextmanager
def threaded_products(threads: int) -> Iterator[None]:
    """Take over torch's CPU kernels for `mm` and `addmm` in the block, where torch itself must be on one thread."""
    if not _taken_over.acquire(blocking=False):  # by a job on another thread
        yield
        return
    library = torch.library.Library("aten", "IMPL")
    try:
        with ThreadPoolExecutor(threads - 1, "jagline-matmul", _set_up_thread) as pool:
            products = _Products(pool, threads)
            for name, product in (("mm", torch.mm), ("addmm", torch.addmm)):
                original = torch.library.get_kernel(f"aten::{name}", "CPU")
                with warnings.catch_warnings(action="ignore"):  # torch warns of any kernel that is replaced
                    library.impl(name, partial(products.compute, product, original), "CPU", with_keyset=True)
            yield
    finally:
        del library  # which gives torch its own kernels back
        _taken_over.release()


class _Products:
    def __init__(self, pool: ThreadPoolExecutor, threads: int) -> None:
        self._pool, self._threads, self._owner = pool, threads, _this_thread()
        self._uses: Counter[Any] = Counter()
        self._keeps_bits: dict[Any, bool] = {}

    def compute(self, product: Product, original: Any, keys: Any, *operands: Tensor, **factors: Any) -> Tensor:
        if not factors and self._blocks(*operands[-2:]) > 1 and self._may_share(product, operands):
            return self._in_blocks(product, *operands)
        return original.call_boxed(keys, *operands, **factors)

    def _blocks(self, left: Tensor, right: Tensor) -> int:
        if left.ndim != 2 or right.ndim != 2 or left.shape[1] != right.shape[0]:
            return 1  # so that torch gives its own error
        return min(self._threads, left.numel() * right.shape[1] // _LEAST_WORK)

    def _may_share(self, product: Product, operands: tuple[Tensor, ...]) -> bool:
        if _this_thread() != self._owner or torch.is_inference_mode_enabled() or not all(map(_is_plain, operands)):
            return False
        shape = tuple((operand.shape, operand.stride()) for operand in operands)
        if shape not in self._keeps_bits:
            if len(self._uses) >= _MOST_SHAPES:
                self._uses.clear()
            self._uses[shape] += 1
            if self._uses[shape] < _USES_BEFORE_TRIAL:
                return False
            self._keeps_bits[shape] = self._trial(product, operands)
        return self._keeps_bits[shape]

    def _trial(self, product: Product, operands: tuple[Tensor, ...]) -> bool:
        """On random values, since real ones, such as zeros, could add up alike in any order."""
        generator = torch.Generator().manual_seed(0)
        samples = [torch.empty_like(operand).uniform_(-1, 1, generator=generator) for operand in operands]
        return torch.equal(self._in_blocks(product, *samples), product(*samples, out=samples[0].new_empty(0)))

    def _in_blocks(self, product: Product, *operands: Tensor) -> Tensor:
        *bias, left, right = operands
        out = left.new_empty((len(left), right.shape[1]))
        dim = 0 if out.shape[0] >= out.shape[1] else 1
        size = -(-out.shape[dim] // (self._blocks(left, right) * _ALIGNMENT)) * _ALIGNMENT
        calls = []
        for start in range(0, out.shape[dim], size):
            block = slice(start, start + size)
            rows, columns = (block, slice(None)) if dim == 0 else (slice(None), block)
            added = [each.expand_as(out)[rows, columns] for each in bias]
            calls.append(partial(product, *added, left[rows], right[:, columns], out=out[rows, columns]))
        others = [self._pool.submit(call) for call in calls[1:]]
        calls[0]()
        for other in others:
            other.result()
        return out


def _is_plain(operand: Tensor) -> bool:
    """Whether `empty_like` gives the same layout in memory, so that a trial speaks for the operand."""
    dense = operand.is_contiguous() or (operand.ndim == 2 and operand.T.is_contiguous())
    return dense and operand.dtype == torch.float32 and operand.data_ptr() % _ALIGNMENT == 0


def _set_up_thread() -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)


def _this_thread() -> tuple[int, int]:
    """With its process, since a forked loader has none of the pool's threads."""
    return os.getpid(), threading.get_ident()
