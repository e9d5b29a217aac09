"""`export --tables int8`: a table's row as 8-bit numbers with one scale, which the graph expands as it reads the row.

The model's own tables are first rounded to those values. So the export is checked against it as strictly as any other.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from jagline.exporting._examples import leaves_of
from jagline.tables._embedding import embedding_modules
from jagline.util._errors import JaglineError, import_extra
from jagline.util._files import json_safe
from jagline.util._safetensors import pieces

_LEVELS = np.float32(127)
_NARROWEST = 3  # a narrower row takes no more room in float16


@contextmanager
def rounded_tables(
    model: nn.Module,
    tables: str,
    outputs: Callable[[], Any],
    scores: Callable[[], Mapping[str, Any]] = dict,
    *,
    restore: bool = True,
) -> Iterator[dict[str, Any]]:
    """In the block, the model's tables have the values that `store_rounded` writes. Yields what that costs.

    `outputs` runs the model on a batch, and `scores` gives its metrics, before the rounding and after it.
    Without `restore` the tables are rounded in place, which saves a copy of them.
    """
    if tables == "float32":
        yield {}
        return
    modules = {id(each.weight): each for each in embedding_modules(model).values()}.values()
    originals = {each: each.weight.data for each in modules if each.weight.dtype == torch.float32}
    if not originals:
        raise JaglineError("this model has no float32 table of ids; leave out --tables")
    before, scores_before = _numbers(outputs), scores()
    try:
        for module, original in originals.items():
            module.weight.data = original.clone() if restore else original
            module._stored = _round_in_place(module.weight.data.numpy())
        model.eval()  # which makes it drop what it has computed from its tables
        change = float(np.abs(_numbers(outputs) - before).max(initial=0, where=np.isfinite(before)))
        after = {name: value for name, value in scores().items() if isinstance(value, float)}
        metrics = {name: {"float32": float(scores_before[name]), "int8": float(after[name])} for name in after}
        yield {"int8": {"largest_change": change, "test": json_safe(metrics)}}
    finally:
        for module, original in originals.items():
            module.weight.data = original
            vars(module).pop("_stored", None)


def _numbers(outputs: Callable[[], Any]) -> np.ndarray:
    with torch.no_grad():
        tensors = [leaf.tensor for leaf in leaves_of(outputs(), "output").values() if leaf.tensor.is_floating_point()]
    return np.concatenate([np.empty(0), *(each.double().numpy(force=True).ravel() for each in tensors)])


def _round_in_place(table: np.ndarray) -> list[np.ndarray]:
    """Returns what is stored: the codes and each row's largest size, or else the table in float16."""
    if not max(table.max(), -table.min()) <= np.finfo(np.float16).max:
        raise JaglineError("a table holds numbers that are too large to be rounded, or not finite; leave out --tables")
    if table.shape[1] < _NARROWEST:
        table[:] = halves = table.astype(np.float16)
        return [halves]
    codes, sizes = np.empty(table.shape, np.int8), np.empty((len(table), 1), np.float16)
    for rows in (slice(each.start, each.stop) for each in pieces(len(table), table[0].nbytes)):
        sizes[rows] = np.abs(table[rows]).max(1, keepdims=True)
        step = sizes[rows].astype(np.float32) / _LEVELS
        codes[rows] = np.rint(table[rows] / np.where(step > 0, step, 1)).clip(-_LEVELS, _LEVELS)
        table[rows] = codes[rows] * step
    return [codes, sizes]


def store_rounded(graph: Any, model: nn.Module) -> None:
    """Replace the traced graph's tables that `rounded_tables` has rounded. `model` is the module that was traced."""
    ir = import_extra("onnxscript", "onnx").ir
    stored = {id(each.weight): each._stored for each in embedding_modules(model).values() if hasattr(each, "_stored")}

    def expand(parts: list[Any], reader: Any, indices: Any) -> Any:
        def op(kind: str, *inputs: Any, **attributes: Any) -> Any:
            reader.graph.insert_before(reader, node := ir.node(kind, inputs, attributes))
            node.outputs[0].name = f"{parts[0].name}.{len(made)}"
            made.append(node)
            return node.outputs[0]

        codes, *sizes = (op("Cast", op("Gather", each, *indices) if indices else each, to=1) for each in parts)
        return op("Mul", codes, op("Div", *sizes, op("Constant", value_float=float(_LEVELS)))) if sizes else codes

    made: list[Any] = []
    for name, weight in model.named_parameters(remove_duplicate=False):
        if id(weight) not in stored or (table := graph.initializers.get(name)) is None:
            continue
        tensors = [ir.tensor(array, name=f"{name}.{array.dtype}.{n}") for n, array in enumerate(stored[id(weight)])]
        parts = [ir.val(each.name, each.dtype, each.shape, const_value=each) for each in tensors]
        for part in parts:
            graph.register_initializer(part)
        for node, place in list(table.uses()):
            if node.op_type == "Gather" and place == 0 and node.attributes.get_int("axis", 0) == 0:
                node.op_type = "Identity"
                node.replace_input_with(0, expand(parts, node, node.inputs[1:]))
                node.resize_inputs(1)
                node.attributes.clear()
            else:  # as by an output layer; onnxruntime then expands the whole table when it loads
                node.replace_input_with(place, expand(parts, node, ()))
        del graph.initializers[name]
    if stored and not made:
        raise JaglineError("this model's export holds none of its tables as they are; leave out --tables")
