"""How kernels are compiled, and the raw-memory operations that numba lacks.

numba's cache notices edits to a kernel's own file only: after changing this one, delete the `__pycache__` folders.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.core.types.misc import CPointer
from numba.extending import intrinsic, register_jitable

from jagline.util._messages import say_progress

CACHE_LINE = 64
_BYTE_POINTER = ir.IntType(8).as_pointer()

Intrinsic = tuple[Any, Callable[..., Any]]  # a signature, and the function that generates its code


@cache
def processor_features() -> frozenset[str]:
    """By LLVM's names, such as "avx512f". Empty where it cannot tell."""
    with suppress(RuntimeError):
        return frozenset(name for name, has in binding.get_host_cpu_features().items() if has)
    return frozenset()


@cache
def announce_compiling() -> None:
    say_progress("compiling the kernels that this job needs, which takes some seconds, and only the first time")


def _quick_cache(function: Callable[..., Any]) -> Any:
    """A cache that loads kernels without setting up numba's compiler and SciPy, which takes half a second."""
    from numba.core.caching import FunctionCache
    from numba.core.runtime import rtsys

    class QuickCache(FunctionCache):
        def load_overload(self, signature: Any, context: Any) -> Any:
            with suppress(AttributeError, TypeError, OSError):  # another numba, or an unreadable file
                rtsys.initialize(context)
                if (compiled := self._load_overload(signature, context)) is not None:
                    return compiled
            if (compiled := super().load_overload(signature, context)) is None:
                announce_compiling()
            return compiled

    return QuickCache(function)


def kernel(function: Callable[..., Any], *, nogil: bool = True) -> Any:
    """Compile `function` on first use, keep the machine code on disk, and with `nogil` release the GIL as it runs."""
    compiled = numba.njit(function, nogil=nogil, error_model="numpy")
    with suppress(RuntimeError):  # no writable folder for the cache
        compiled.enable_caching()
        with suppress(ImportError, AttributeError, TypeError):  # these parts are private, and numba may change them
            compiled._cache = _quick_cache(function)
    return compiled


def inner_kernel(function: Callable[..., Any]) -> Any:
    """A part of other kernels. A `kernel` is slower to compile, and is compiled anew for each constant it is given."""
    return register_jitable(error_model="numpy")(function)


def built(signature: Any, build: Callable[..., Any]) -> Intrinsic:
    """What an `intrinsic` returns, where `build(builder, *arguments)` writes its LLVM code."""
    return signature, lambda context, builder, _, arguments: build(builder, *arguments)


def repeated(builder: Any, number: Any, kind: ir.VectorType) -> Any:
    """The code for a vector with this number in each lane."""
    first = builder.insert_element(kind(None), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), kind.count)(None))


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Intrinsic:
    """Start loading the cache line at `address`. Any address is safe."""

    def build(builder: Any, address: Any) -> None:
        int32 = ir.IntType(32)
        shape = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(address, _BYTE_POINTER), int32(0), int32(3), int32(1)])

    return built(types.void(types.int64), build)


@intrinsic
def copy_bytes(typing_context: Any, target: Any, source: Any, size: Any) -> Intrinsic:
    def build(builder: Any, target: Any, source: Any, size: Any) -> None:
        cgutils.raw_memcpy(builder, *(builder.inttoptr(each, _BYTE_POINTER) for each in (target, source)), size, 1)

    return built(types.void(types.int64, types.int64, types.int64), build)


@intrinsic
def zero_bytes(typing_context: Any, target: Any, size: Any) -> Intrinsic:
    def build(builder: Any, target: Any, size: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(target, _BYTE_POINTER), size, 0)

    return built(types.void(types.int64, types.int64), build)


@intrinsic
def pointer(typing_context: Any, address: Any, element: Any) -> Intrinsic:
    """`pointer(address, np.int32)[i]` reads or writes memory as C does, with no bounds check."""
    result = CPointer(element.instance_type)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, element), generate


@intrinsic
def byte_mask(typing_context: Any, address: Any, byte: Any) -> Intrinsic:
    """A bit for each of the 64 bytes at `address`, the lowest for the first, set where it equals `byte`."""

    def build(builder: Any, address: Any, byte: Any) -> Any:
        lanes = ir.VectorType(ir.IntType(8), 64)
        loaded = builder.load(builder.inttoptr(address, lanes.as_pointer()), align=1)
        wanted = repeated(builder, builder.trunc(byte, lanes.element), lanes)
        return builder.bitcast(builder.icmp_unsigned("==", loaded, wanted), ir.IntType(64))

    return built(types.uint64(types.int64, types.int64), build)


@intrinsic
def lowest_bit(typing_context: Any, bits: Any) -> Intrinsic:
    return built(types.int64(types.uint64), lambda builder, bits: builder.cttz(bits, ir.IntType(1)(0)))


@intrinsic
def reversed_bytes(typing_context: Any, word: Any) -> Intrinsic:
    return built(types.uint64(types.uint64), ir.IRBuilder.bswap)


@kernel
def word_at(address: int, at: int, size: int) -> np.uint64:
    """The eight bytes from `at` in a buffer of `size`, as little-endian, with zeros for any past its end."""
    if at + 8 <= size:
        return pointer(address + at, np.uint64)[0]
    word = np.uint64(0)
    for index in range(at, size):
        word |= np.uint64(pointer(address, np.uint8)[index]) << np.uint64(8 * (index - at))
    return word


@kernel
def mix(bits: np.uint64) -> np.uint64:
    """SplitMix64's output function. Stored runs depend on it: it decides batch order and first table rows."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@intrinsic
def mix32(typing_context: Any, number: Any, first_key: Any, second_key: Any) -> Any:
    """Wellons's lowbias32, keyed, without its last shift. numba would widen it to 64 bits, which halves its speed."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits, int32 = arguments[0], ir.IntType(32)
        for key, shift, factor in zip(arguments[1:], (16, 15), (0x7FEB352D, 0x846CA68B), strict=True):
            bits = builder.add(bits, key)
            bits = builder.mul(builder.xor(bits, builder.lshr(bits, int32(shift))), int32(factor))
        return bits

    return types.uint32(types.uint32, types.uint32, types.uint32), generate
