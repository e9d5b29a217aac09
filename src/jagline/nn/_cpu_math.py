"""Element-wise steps of a transformer in one pass over a CPU's memory, where torch takes several."""

import math
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from torch import Tensor, nn
from torch.autograd import forward_ad

from jagline.loading._ragged import _is_eager
from jagline.tables._cpu import parallel_kernel
from jagline.util._exp2 import LOG2_E, exp2, polynomial
from jagline.util._threads import team_for

LEAST_ELEMENTS = 1 << 15  # for each thread
_ERFC_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)  # Abramowitz and Stegun, 7.1.26


def suits_kernels(values: Tensor) -> bool:
    """Whether this is an ordinary float32 tensor in a CPU's memory, which no tracer or forward derivative follows."""
    is_plain = _is_eager() and values.is_cpu and type(values) in (Tensor, nn.Parameter)
    is_plain = is_plain and torch._C._has_storage(values)  # which the gradients of a vectorised Jacobian lack
    return is_plain and values.dtype == torch.float32 and forward_ad.unpack_dual(values).tangent is None


@intrinsic
def larger(typing_context: Any, first: Any, second: Any) -> Any:
    """`max` of two float32, in the form that vectorises. If one is NaN, the result may be either."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        shape = ir.FunctionType(ir.FloatType(), [ir.FloatType()] * 2)
        function = cgutils.get_or_insert_function(builder.module, shape, "llvm.maxnum.f32")
        return builder.call(function, arguments, fastmath=("nnan", "nsz"))

    return types.float32(types.float32, types.float32), generate


class GELU(nn.GELU):
    """In training on a CPU, its slope is computed with its value. torch compiles two kernels for each new shape."""

    def forward(self, values: Tensor) -> Tensor:
        return _GELU.apply(values) if values.requires_grad and suits_kernels(values) else super().forward(values)


class _GELU(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        values, width = values.detach().contiguous(), values.shape[-1]
        out, slopes = torch.empty_like(values), torch.empty_like(values)
        arrays = [each.view(-1, width).numpy() for each in (values, out, slopes)]
        gelu(team_for(len(arrays[0]), 1 + LEAST_ELEMENTS // width), *arrays)
        context.save_for_backward(slopes)
        return out

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return gradients[0] * context.saved_tensors[0]


@parallel_kernel
def gelu(start: int, stop: int, values: np.ndarray, out: np.ndarray, slopes: np.ndarray) -> None:
    f32 = np.float32
    for row in range(np.uint64(start), np.uint64(stop)):
        for column in range(values.shape[1]):
            value = values[row, column]
            bell = exp2(value * value * f32(-LOG2_E / 2))
            tail = f32(0.5) * bell * polynomial(_ERFC_TERMS, f32(1) / (f32(1) + f32(0.3275911 / 2**0.5) * abs(value)))
            below = tail if value < 0 else f32(1) - tail  # the normal distribution's mass below the value
            out[row, column] = value * below
            slopes[row, column] = below + value * bell * f32((2 * math.pi) ** -0.5)


def with_length(vectors: Tensor, length: float) -> Tensor:
    """`normalize(vectors) * length` for [rows, width]. On a CPU, its backward pass reads the rows half as often."""
    if vectors.requires_grad and suits_kernels(vectors):
        return _WithLength.apply(vectors, length)
    return nn.functional.normalize(vectors) * length


class _WithLength(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, vectors: Tensor, length: float) -> Tensor:
        factors = length / torch.linalg.vector_norm(vectors, dim=1, keepdim=True).clamp(min=1e-12)
        context.length, out = length, vectors * factors
        context.save_for_backward(out, factors)
        return out

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        out, factors = context.saved_tensors
        along = (products := gradients[0] * out).sum(1, keepdim=True) / context.length**2
        return torch.addcmul(gradients[0], out, -along, out=products).mul_(factors), None
