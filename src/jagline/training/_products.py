"""A job's large float32 matrix products on the CPU: which library computes them, and how `exact` shares them out.

torch gives them to MKL, which does not use AVX-512 on AMD's processors. oneDNN is in the same build, and does.

Both libraries cut their sums by the number of threads, which changes the last bits. So under `exact` a product is cut
into blocks, and each block is one call on one thread.

Every choice follows from the kind of processor, the job and the shapes, so all workers and resumes make the same one.
"""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from jagline.util._jit import CACHE_LINE, processor_features
from jagline.util._messages import say

_LEAST_WORK = 1 << 24  # multiplications; a smaller product gains less than the calls from Python cost
_USUAL_ROWS = 256  # a small batch may have this many, since each of its rows may be a sequence
_LEAST_BLOCK = 256  # rows or columns; each block reads the whole of the other operand
_LEAST_SIDE, _LEAST_TO_TRANSPOSE = 64, 256  # oneDNN copies its operands, which a thin product does not repay
_LEADING_BITS = 4
_LINE = CACHE_LINE // 4  # numbers

Library = Callable[[Tensor, Tensor, Tensor | None, Tensor | None], Tensor]  # (left, right, bias, out)


def prefers_onednn() -> bool:
    is_zen_4_or_later = {"sse4a", "avx512f"} <= processor_features()  # only AMD has SSE4a
    return is_zen_4_or_later and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def say_if_precision_is_slow(precision: str) -> None:
    features, wanted = processor_features(), "bf16" if precision == "bfloat16" else "fp16"
    if precision != "float32" and "avx" in features and not any(name.endswith(wanted) for name in features):
        say(f"this processor has no {precision} arithmetic, so float32 would be several times as fast")


@contextmanager
def fast_products(model: nn.Module, batch_size: int | None, exact_threads: int = 0) -> Iterator[None]:
    """In the block, take over this thread's `mm` and `addmm`, if the processor and the model's size make that pay.

    With `exact_threads`, torch itself must be on one thread, and blocks are shared among that many.
    """
    shapes = [weight.shape for weight in model.parameters() if weight.ndim == 2 and (weight.is_cpu or weight.is_meta)]
    most_work = max(map(torch.Size.numel, shapes), default=0) * max(batch_size or 0, _USUAL_ROWS)
    if most_work < _LEAST_WORK or not (exact_threads or prefers_onednn()):
        yield
        return
    with ThreadPoolExecutor(max(exact_threads - 1, 1), "jagline-products", torch.set_num_threads, (1,)) as pool:
        sizes = {batch_size or 0, *(size for shape in shapes for size in shape)} if prefers_onednn() else None
        with _KERNELS.serving(Products(sizes, exact_threads, pool)):
            yield


class Products:
    """One job's way to multiply.

    Args:
        fixed_sizes: Those that every step has, or None to do without oneDNN.
        exact_threads: 0 to leave threads to the libraries.
    """

    def __init__(self, fixed_sizes: set[int] | None, exact_threads: int, pool: ThreadPoolExecutor) -> None:
        self._fixed_sizes, self._threads, self._pool = fixed_sizes, exact_threads, pool

    def multiply(self, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
        all_rows, all_inner, all_columns = shape = (*left.shape, right.shape[1])
        is_thin = min(shape) < _LEAST_SIDE or (left.stride(1) != 1 and all_columns < _LEAST_TO_TRANSPOSE)
        if self._fixed_sizes is None or is_thin:
            return self._in_blocks(_by_torch, left, right, bias)
        # oneDNN compiles a kernel for each new shape, so it gets the largest part whose shape will come again.
        rows, inner, columns = (size if size in self._fixed_sizes else _rounded_down(size) for size in shape)
        out = self._in_blocks(_by_onednn, left[:rows, :inner], right[:inner, :columns], _part(bias, slice(columns)))
        if inner < all_inner:
            out.addmm_(left[:rows, inner:], right[inner:, :columns])
        if columns < all_columns:
            out = torch.cat([out, _by_torch(left[:rows], right[:, columns:], _part(bias, slice(columns, None)))], 1)
        return out if rows == all_rows else torch.cat([out, _by_torch(left[rows:], right, bias)])

    def _in_blocks(self, library: Library, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
        if not self._threads:
            return library(left, right, bias, None)
        out = left.new_empty((len(left), right.shape[1]))
        length = max(out.shape)
        most = min(length // _LEAST_BLOCK, 2 * out.numel() * len(right) // _LEAST_WORK)
        count = 1 << (max(most, 2).bit_length() - 1)  # a power of two is shared evenly among the usual thread counts
        size = -(-length // (count * _LINE)) * _LINE
        blocks = [slice(start, start + size) for start in range(0, length, size)]

        @torch.inference_mode()
        def compute(thread: int) -> None:
            for block in blocks[thread :: self._threads]:
                if length == len(out):
                    library(left[block], right, bias, out[block])
                else:
                    library(left, right[:, block], _part(bias, block), out[:, block])

        others = [self._pool.submit(compute, thread) for thread in range(1, min(self._threads, len(blocks)))]
        compute(0)
        for other in others:
            other.result()
        return out


def _by_torch(left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    """The forms with `out` are not taken over."""
    out = left.new_empty((len(left), right.shape[1])) if out is None else out
    return torch.mm(left, right, out=out) if bias is None else torch.addmm(bias, left, right, out=out)


def _by_onednn(left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    weight = right.T
    if not (weight.is_contiguous() or right.is_contiguous()):  # with gaps between its rows, it is 500 times slower
        weight = weight.contiguous() if weight.stride(1) == 1 else right.contiguous().T
    product = torch.ops.mkldnn._linear_pointwise(left, weight, bias, "none", [], "")
    return product if out is None else out.copy_(product)


def _part(bias: Tensor | None, columns: slice) -> Tensor | None:
    return None if bias is None else bias[columns]


def _rounded_down(size: int) -> int:
    spare = max(size.bit_length() - _LEADING_BITS, 0)
    return size >> spare << spare


class _Kernels:
    """torch has one kernel for the whole process, so it is replaced while any thread's job wants that."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # an abandoned generator's block may end in any garbage collection
        self._library: torch.library.Library | None = None
        self._jobs: dict[Products, tuple[int, int]] = {}  # with their threads; a callback may run one inside another
        self._installed: list[Any] = []  # never freed: another thread may have entered one, and be waiting for the GIL

    @contextmanager
    def serving(self, products: Products) -> Iterator[None]:
        with self._lock:
            self._library = self._library or self._take_over()
            self._jobs = {products: _this_thread()} | self._jobs
        try:
            yield
        finally:
            with self._lock:
                self._jobs = {job: thread for job, thread in self._jobs.items() if job is not products}
                if not self._jobs:
                    self._library = None  # which gives torch its own kernels back

    def _take_over(self) -> torch.library.Library:
        _hide_from_compiler(self._compute)
        library = torch.library.Library("aten", "IMPL")
        for name in ("mm", "addmm"):
            original = torch.library.get_kernel(f"aten::{name}", "CPU")
            with warnings.catch_warnings(action="ignore"):  # torch warns of any kernel that is replaced
                library.impl(name, partial(self._compute, original), "CPU", with_keyset=True)
            self._installed.append(torch.library.get_kernel(f"aten::{name}", "CPU"))
        return library

    def _compute(self, original: Any, keys: Any, *operands: Tensor, **factors: Any) -> Tensor:
        *bias, left, right = operands
        is_large = right.ndim == 2 and left.numel() * right.shape[1] >= _LEAST_WORK
        if is_large and not factors and _is_plain(left, right, *bias):
            for job, thread in self._jobs.items():
                if thread == _this_thread():
                    return job.multiply(left, right, *bias)
        return original.call_boxed(keys, *operands, **factors)


_KERNELS = _Kernels()


def _hide_from_compiler(function: Callable[..., Any]) -> None:
    """As `torch.compiler.disable`, whose import takes over a second. Or the eager parts of a model would compile it."""
    with suppress(AttributeError):
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def _is_plain(left: Tensor, right: Tensor, bias: Tensor | None = None) -> bool:
    """Anything else is left to torch, mistakes too."""
    fits = left.shape[1:] == right.shape[:1] and (
        bias is None or (bias.shape, bias.stride()) == (right.shape[1:], (1,))
    )
    return fits and all(each.dtype == torch.float32 for each in (left, right, bias) if each is not None)


def _this_thread() -> tuple[int, int]:
    """With its process, since a forked loader has none of the pool's threads."""
    return os.getpid(), threading.get_ident()
