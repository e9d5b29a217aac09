"""An exponential for the loops of kernels."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from jagline.util._jit import inner_kernel

LOG2_E = math.log2(math.e)  # exponents are scaled by it, since exp2 is faster than exp
_LOWEST_EXPONENT = -60  # smaller powers are 0, since products that underflow are very slow on some processors
_EXP2_TERMS = (1.5353362e-4, 1.3398874e-3, 9.6184374e-3, 5.5503325e-2, 0.24022648, 0.69314720, 1.0)  # from Cephes


@intrinsic
def polynomial(typing_context: Any, terms: Any, point: Any) -> Any:
    """Horner's rule in float32, from the highest power's term. It is written out, so a loop around it vectorises."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total, *rest = (builder.fptrunc(term, ir.FloatType()) for term in cgutils.unpack_tuple(builder, arguments[0]))
        for term in rest:
            total = builder.fadd(builder.fmul(total, arguments[1], flags=["contract"]), term, flags=["contract"])
        return total

    return types.float32(terms, types.float32), generate


@inner_kernel
def exp2(exponent: np.float32) -> np.float32:
    """2 ** exponent, to seven digits, for an exponent under 127. Unlike a call to the C library, it vectorises."""
    whole = np.rint(exponent)
    scale = np.int32((np.int32(whole) + np.int32(127)) << np.int32(23)).view(np.float32)
    power = polynomial(_EXP2_TERMS, exponent - whole) * scale
    return np.float32(0) if exponent < np.float32(_LOWEST_EXPONENT) else power
