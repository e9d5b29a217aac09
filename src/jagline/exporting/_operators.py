"""ONNX for the torch operators that ragged data leans on, where torch's own translation will not do."""

from collections.abc import Callable
from typing import Any

import torch
from onnxscript import ir
from onnxscript import opset18 as _opset

op: Any = _opset
_INT64 = ir.DataType.INT64


def translations() -> dict[Any, Callable[..., Any]]:
    return {
        torch.ops.aten.repeat_interleave.Tensor: _repeat_interleave,
        torch.ops.aten.index_add.default: _index_add,
        torch.ops.aten.scaled_dot_product_attention.default: _attention,
    }


def speed_up_prelu(model: Any) -> None:
    """onnxruntime's PRelu costs more than the layers' products. For slopes up to 1 it equals max(x, slope * x)."""
    for node in [node for node in model.graph if node.op_type == "PRelu"]:
        (values, slopes), constant = node.inputs, ir.convenience.get_const_tensor(node.inputs[1])
        if constant is not None and (constant.numpy() <= 1).all():
            model.graph.insert_before(node, leaked := ir.node("Mul", [values, slopes]))
            node.op_type = "Max"
            node.replace_input_with(1, leaked.outputs[0])


def _repeat_interleave(repeats: Any, output_size: int | None = None) -> Any:
    """torch's translation compares every row with every entry. This marks the rows' ends, and counts the marks."""
    zero, one, axis = _integers([0]), _integers([1]), _integers(0)
    ends = op.CumSum(op.Cast(repeats, to=_INT64), axis)
    total = op.Gather(op.Concat(zero, ends, axis=0), _integers([-1]))
    marks = op.ScatterElements(
        op.Expand(zero, op.Add(total, one)), ends, op.Expand(one, op.Shape(ends)), reduction="add"
    )
    return op.Slice(op.CumSum(marks, axis), zero, total)


def _index_add(self: Any, dim: int, index: Any, source: Any, alpha: float = 1) -> Any:
    """torch's translation uses ScatterND, whose threads in onnxruntime lose some additions to a repeated index."""
    rank = len(self.shape)
    index = op.Reshape(op.Cast(index, to=_INT64), _integers([-1]))
    if others := [axis for axis in range(rank) if axis != dim % rank]:
        index = op.Unsqueeze(index, _integers(others))
    if alpha != 1:
        source = op.Mul(source, _number(alpha, source))
    return op.ScatterElements(self, op.Expand(index, op.Shape(source)), source, axis=dim, reduction="add")


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """torch's translation fails on a length of 0, and gives NaN in place of 0 where a float mask hides a whole row."""
    rank, hidden = len(key.shape), _number(float("-inf"), query)
    if enable_gqa:
        heads, key_heads = query.shape[-3], key.shape[-3]
        shared = _integers([head * key_heads // heads for head in range(heads)])
        key, value = op.Gather(key, shared, axis=-3), op.Gather(value, shared, axis=-3)
    scores = op.MatMul(query, op.Transpose(key, perm=[*range(rank - 2), rank - 1, rank - 2]))
    if scale is None:
        scores = op.Div(scores, op.Sqrt(op.Cast(op.Shape(query, start=-1), to=query.dtype)))
    else:
        scores = op.Mul(scores, _number(scale, query))
    if is_causal:
        everywhere = op.Expand(hidden, op.Shape(scores, start=-2))
        scores = op.Add(scores, op.Trilu(everywhere, _integers(1), upper=1))
    if attn_mask is not None:
        is_boolean = attn_mask.dtype == ir.DataType.BOOL
        scores = op.Where(attn_mask, scores, hidden) if is_boolean else op.Add(scores, attn_mask)
    weights = op.Softmax(scores, axis=-1)
    if attn_mask is not None:
        weights = op.Where(op.IsNaN(weights), _number(0, query), weights)
    return op.MatMul(weights, value)


def _integers(numbers: int | list[int]) -> Any:
    return op.Constant(value=ir.tensor(numbers, dtype=_INT64))


def _number(number: float, like: Any) -> Any:
    return op.Constant(value=ir.tensor(number, dtype=like.dtype))
