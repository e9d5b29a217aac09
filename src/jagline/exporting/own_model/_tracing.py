"""Tracing a model as it is, so that rows, entries and longest lengths stay symbols."""

import re
import traceback
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.export import Dim

import jagline
from jagline.exporting._symbols import symbolic_sizes
from jagline.exporting._writing import convert
from jagline.exporting.own_model._resizing import Axis, row_count
from jagline.exporting.own_model._trees import is_numeric, leaves_of, map_columns, with_tensors
from jagline.training._losses import Forward
from jagline.util._errors import JaglineError

_LIBRARIES = tuple(f"{Path(module.__path__[0])}/" for module in (torch, jagline))


def trace(model: nn.Module, forward: Forward, batch: Any, free: Collection[Axis], outputs: list[str]) -> Any:
    """torch's ONNX program, with an input for every tensor of the batch. Rows and entries are always dynamic.

    The axes in `free` are dynamic too if the tracer finds that they can be.
    """
    leaves, rows = leaves_of(batch, "input"), row_count(batch)
    shapes = [
        {axis: Dim.AUTO for axis in range(leaf.tensor.ndim) if (name, axis) in free}
        | ({0: Dim.DYNAMIC} if leaf.depth or leaf.tensor.shape[:1] == (rows,) else {})
        for name, leaf in leaves.items()
    ]
    # Copies, since the tracer takes columns that share a tensor for one input.
    inputs = {name: leaf.tensor.clone(memory_format=torch.contiguous_format) for name, leaf in leaves.items()}
    graph = _Graph(model, forward, batch, list(leaves)).eval()
    try:
        with _recurrence_at_any_length():
            return convert(graph, inputs, shapes, outputs)
    except torch.onnx.OnnxExporterError as error:
        raise JaglineError(f"this model cannot be exported to ONNX: {_reason(error)}") from error


class _Graph(nn.Module):
    def __init__(self, model: nn.Module, forward: Forward, batch: Any, names: list[str]) -> None:
        super().__init__()
        self.model = model
        batch = map_columns(batch, "input", _hidden_unless_traceable)
        self._call = lambda model, inputs: forward(model, with_tensors(batch, dict(zip(names, inputs, strict=True))))

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        with symbolic_sizes():
            output = self._call(self.model, inputs)
        # Copies, since an output that is also an input, as a Ragged's offsets are, needs a name of its own.
        return tuple(leaf.tensor.clone() for leaf in leaves_of(output, "output").values())


@contextmanager
def _recurrence_at_any_length() -> Iterator[None]:
    """torch's exporter keeps an LSTM's or GRU's length free as it traces, but not in its later passes."""
    with ExitStack() as stack:
        with suppress(ImportError, AttributeError):  # private; without it, such a model gets an error
            from torch.export import _patches

            stack.enter_context(_patches.register_lstm_while_loop_decomposition())
            stack.enter_context(_patches.register_gru_while_loop_decomposition())
        yield


class _Untraceable:
    """In the place of a column, such as text, whose values would otherwise be fixed in the graph as the example's."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise JaglineError(
            f"the model reads {self._name!r}, and only tensors and Ragged of numbers can be inputs; turn it into "
            "numbers before the model, as a transform does"
        )

    __iter__ = __len__ = __getitem__ = __array__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()


def _hidden_unless_traceable(name: str, column: Any) -> Any:
    is_setting = column is None or isinstance(column, (int, float, str))
    return column if is_setting or is_numeric(column) else _Untraceable(name)


def _reason(error: BaseException) -> str:
    """The first cause under the exporter's advice for its own developers, and the line of the model that it is in."""
    while error.__cause__ is not None and not isinstance(error, JaglineError):
        error = error.__cause__
    text = str(error).strip()
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith((*_LIBRARIES, "<"))]
    is_traced = any(frame.filename == __file__ for frame in frames)
    where = f" (at {own[-1].filename}, line {own[-1].lineno})" if own and is_traced else ""
    if isinstance(error, JaglineError):
        return text + where
    if "data-dependent" in text or "specialized integer" in text:
        return f"its Python code depends on a tensor's values{where}; use torch.where or a mask in place of an `if`"
    if "static shape" in text or "specialized" in text:
        return (
            "it fixes the number of rows or entries at the example's, as a Python loop over them, int() of a size "
            "or a constant in a reshape does; work on whole tensors, and take sizes from their shapes"
        )
    if missing := re.search(r"No ONNX function found for <\w+\(op='([^']+)'", text):
        return f"torch has no ONNX form of the operator {missing[1]}; write that part with other operations"
    return text.partition("\n")[0] + where
