"""How kernels are compiled, and the raw-memory operations that numba lacks.

numba's cache notices edits to a kernel's own file only: after changing this one, delete the `__pycache__` folders.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.core.types.misc import CPointer
from numba.extending import intrinsic

CACHE_LINE = 64
_BYTE_POINTER = ir.IntType(8).as_pointer()


class _QuickCache(FunctionCache):
    """numba's own cache first sets up the whole compiler, and SciPy with it: half a second in every process."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)
        with suppress(AttributeError, OSError):  # another numba, or an unreadable file
            if (compiled := self._load_overload(signature, context)) is not None:
                return compiled
        return super().load_overload(signature, context)


def kernel(function: Callable[..., Any], *, nogil: bool = True) -> Any:
    """Compile `function` on first use, keep the machine code on disk, and release the GIL while it runs."""
    compiled = numba.njit(function, nogil=nogil, error_model="numpy")
    with suppress(RuntimeError):  # no writable folder for the cache
        compiled._cache = _QuickCache(function)
    return compiled


def brief_kernel(function: Callable[..., Any]) -> Any:
    """A kernel that keeps the GIL, since getting it back would take longer than the work."""
    return kernel(function, nogil=False)


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    """Start loading the cache line at `address`. Any address is safe."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        int32 = ir.IntType(32)
        shape = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], _BYTE_POINTER), int32(0), int32(3), int32(1)])

    return types.void(types.int64), generate


@intrinsic
def copy_bytes(typing_context: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        to, start = (builder.inttoptr(address, _BYTE_POINTER) for address in arguments[:2])
        cgutils.raw_memcpy(builder, to, start, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def zero_bytes(typing_context: Any, target: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(arguments[0], _BYTE_POINTER), arguments[1], 0)

    return types.void(types.int64, types.int64), generate


@intrinsic
def pointer(typing_context: Any, address: Any, element: Any) -> Any:
    """`pointer(address, np.int32)[i]` reads or writes memory as C does, with no bounds check."""
    result = CPointer(element.instance_type)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, element), generate


@kernel
def mix(bits: np.uint64) -> np.uint64:
    """SplitMix64's output function. Stored runs depend on it: it decides batch order and first table rows."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
