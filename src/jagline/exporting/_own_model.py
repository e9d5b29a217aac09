"""Exporting a model as it is: run it at several sizes, find its inputs and free axes, and hand it to the exporter.

A `Ragged` becomes its values and its offsets.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.overrides import TorchFunctionMode

from jagline.exporting._examples import (
    Axis,
    Leaf,
    columns_of,
    free_axes,
    is_numeric,
    leaves_of,
    map_columns,
    other_rows,
    row_count,
    with_rows,
    with_tensors,
)
from jagline.exporting._exporter import TRACED_LENGTHS, Case, check, described, exporting, save, trace
from jagline.exporting._folder import MODEL, WEIGHTS
from jagline.exporting._form import OnnxForm, Port
from jagline.exporting._int8 import rounded_tables
from jagline.loading._ragged import Ragged
from jagline.tables._embedding import split_tables
from jagline.training._losses import Forward
from jagline.util._errors import JaglineError
from jagline.util._messages import say

_ADVICE = "Look for a Python `if` on a size, or for random numbers in evaluation mode"
_BY_INDEX = ("index_select", "index_add", "index_add_", "gather", "scatter_add", "scatter_add_")
_PLACE_OF_IDS: dict[Any, int] = {nn.functional.embedding: 0, nn.functional.embedding_bag: 0, torch.embedding: 1} | {
    getattr(owner, name): 2 for owner in (torch, Tensor) for name in _BY_INDEX if hasattr(owner, name)
}


def write_model(
    model: nn.Module, folder: Path, example: Any, forward: Forward | None = None, tables: str = "float32"
) -> dict[str, Any]:
    """Write and check the ONNX file, and return its part of the export's description."""
    example = with_tensors(example, {name: x.tensor.detach().cpu() for name, x in leaves_of(example, "input").items()})
    _refuse_unsuitable(model, example)
    forward = forward or (lambda model, batch: model(batch))
    with exporting(model) as model, rounded_tables(model, tables, lambda: forward(model, example)) as cost:
        description = _OwnModel(model, forward, example).write(folder)
    return description | {"check": description["check"] | cost}


class _OwnModel:
    """What running the model shows: its outputs, the batches to check it on, and the axes that may change size."""

    def __init__(self, model: nn.Module, forward: Forward, example: Any) -> None:
        self._model, self._forward = model, forward
        self._outputs = _outputs_of(self._call(example))
        self._cases = [_case(example, self._outputs)]
        self._traced = self._batch_to_trace(example)
        refused = dict.fromkeys(what for what, batch in other_rows(example) if not self._add_case(batch))
        if refused:
            say(f"warning: the model itself fails in PyTorch, so its export is not checked, with {'; '.join(refused)}")
        self._free = {axis for group in free_axes(self._traced, self._add_case) for axis in group}

    def write(self, folder: Path) -> dict[str, Any]:
        """Write and check the model, and return its part of the description."""
        try:
            return self._write(folder, self._free)
        except JaglineError as error:
            if not self._free:
                raise
            with suppress(JaglineError):  # torch may take ids and a mask of unlike lengths, where ONNX does not
                return self._write(folder, self._free, tied=True)
            description = self._write(folder, ())
            say(f"warning: only rows and entries are free in this export. With its other axes free, {error}")
            return description

    def _write(self, folder: Path, free: Collection[Axis], *, tied: bool = False) -> dict[str, Any]:
        (folder / WEIGHTS).unlink(missing_ok=True)
        leaves = leaves_of(self._traced, "input")
        program = self._trace(self._traced, free)
        if isinstance(self._traced, Mapping) and (measured := _only_measured(program.model.graph, leaves)):
            with suppress(Exception):  # the model may really need them
                fewer = {name: column for name, column in self._traced.items() if name not in measured}
                if len(leaves_of(self._call(fewer), "output")) == len(self._outputs):
                    program = self._trace(fewer, free)
        _drop_unused_columns(program.model.graph, leaves)
        taken = {value.name for value in program.model.graph.inputs}
        names = {}  # an output needs its prefix only while an input has its name
        for value, leaf in zip(program.model.graph.outputs, self._outputs, strict=True):
            names[value.name] = value.name if leaf.name in taken else leaf.name
            value.name = names[value.name]
        cases = [Case(feed, {names.get(key, key): each for key, each in own.items()}) for feed, own, _ in self._cases]
        inputs, outputs = _ports_of(program.model.graph, leaves, self._outputs, row_count(self._traced), tied=tied)
        save(program, [*inputs, *outputs], folder / MODEL)
        checked = check(folder / MODEL, inputs, cases, _ADVICE)
        if len(checked["sizes"]) < 2:
            raise JaglineError("the model fails in PyTorch at every size but the example's, so its sizes are not free")
        return described(inputs, outputs) | {"check": checked}

    def _trace(self, batch: Any, free: Collection[Axis]) -> Any:
        """Every tensor of the batch is an input. Rows and entries are always free, and `free` if the tracer agrees."""
        leaves, rows = leaves_of(batch, "input"), row_count(batch)
        shapes = [
            {axis: Dim.AUTO for axis in range(leaf.tensor.ndim) if (name, axis) in free}
            | ({0: Dim.DYNAMIC} if leaf.depth or leaf.tensor.shape[:1] == (rows,) else {})
            for name, leaf in leaves.items()
        ]
        # Copies, since the tracer takes columns that share a tensor for one input.
        inputs = {name: leaf.tensor.clone(memory_format=torch.contiguous_format) for name, leaf in leaves.items()}
        batch = map_columns(batch, "input", _hidden_unless_traceable)

        def call(model: nn.Module, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
            with _GuardedCalls():
                output = self._forward(model, with_tensors(batch, inputs))
            # Copies, since an output that is also an input, as a Ragged's offsets are, needs a name of its own.
            return tuple(leaf.tensor.clone() for leaf in leaves_of(output, "output").values())

        return trace(self._model, call, inputs, shapes, list(self._cases[0].wanted))

    def _batch_to_trace(self, example: Any) -> Any:
        """A small one if the model takes it, in which no count of rows or entries is below 2."""
        rows = len(TRACED_LENGTHS)
        for batch in (with_rows(example, rows), with_rows(example, rows, TRACED_LENGTHS)):
            ragged = (leaf.tensor for leaf in leaves_of(batch, "input").values() if leaf.depth)
            if all(len(tensor) >= 2 for tensor in ragged) and self._add_case(batch):
                return batch
        return example

    def _add_case(self, batch: Any) -> bool:
        """Whether torch takes the batch. A model may rightly refuse a made-up one, such as a row that is too long."""
        with suppress(Exception):
            self._cases.append(_case(batch, leaves_of(self._call(batch), "output").values()))
            return True
        return False

    def _call(self, batch: Any) -> Any:
        """On a copy, which the model may change."""
        tensors = {name: leaf.tensor.clone() for name, leaf in leaves_of(batch, "input").items()}
        with torch.no_grad():
            return self._forward(self._model, with_tensors(batch, tensors))


class _GuardedCalls(TorchFunctionMode):
    """Sees each call of torch while the model is traced.

    Where torch refuses a negative id, ONNX would count it from the end. So it is turned into one that ONNX refuses too.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        if getattr(function, "__name__", "") == "_pack_padded_sequence":
            raise JaglineError(
                "torch cannot trace pack_padded_sequence. Give forward= a function that runs the layer on padded rows, "
                "and runs a backward direction as a layer of its own, on each row reversed"
            )
        if (place := _PLACE_OF_IDS.get(function)) is not None:
            holder: Any = args if place < len(args) else kwargs
            key = place if holder is args else "index" if "index" in kwargs else "input"
            holder[key] = holder[key].where(holder[key] >= 0, torch.iinfo(holder[key].dtype).max)
        return function(*args, **kwargs)


def _case(batch: Any, outputs: Collection[Leaf]) -> Case:
    """An output that has an input's name gets a prefix."""
    feed = {name: leaf.tensor.contiguous().numpy() for name, leaf in leaves_of(batch, "input").items()}
    names = [f"output_{leaf.name}" if leaf.name in feed else leaf.name for leaf in outputs]
    return Case(feed, {name: leaf.tensor.numpy(force=True).copy() for name, leaf in zip(names, outputs, strict=True)})


def _outputs_of(output: Any) -> list[Leaf]:
    leaves = [leaf._replace(tensor=leaf.tensor.detach()) for leaf in leaves_of(output, "output").values()]
    if not leaves:
        raise JaglineError(
            f"the model gives {type(output).__name__}, and an export needs a tensor, a Ragged, or a tuple or mapping "
            "of these; pick them out with forward="
        )
    for leaf in leaves:
        if leaf.tensor.isnan().any():
            raise JaglineError(f"the model's {leaf.name} is NaN for the example, so an export cannot be checked")
    if left := [name for name, value in columns_of(output, "output") if value is not None and not is_numeric(value)]:
        say(f"outputs that are not tensors are left out of the export: {', '.join(left)}")
    return leaves


def _refuse_unsuitable(model: nn.Module, example: Any) -> None:
    for name in split_tables(model):
        raise JaglineError(
            f"{name} is a split table, whose rows are not in the model; make it whole with run.load_weights(model), "
            "and then export it"
        )
    if not row_count(example):
        raise JaglineError(
            "example must be a batch of one row or more: a tensor, a Ragged, or a dict or tuple with some of these, "
            f"and this {type(example).__name__} has no such rows"
        )
    inputs = {name: leaf.tensor for name, leaf in leaves_of(example, "input").items()}
    for name, tensor in (*model.named_parameters(), *inputs.items()):
        if tensor.dtype == torch.bfloat16:
            raise JaglineError(f"{name} is bfloat16, which onnxruntime lacks on the CPU; convert it with .float()")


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


def _drop_unused_columns(graph: Any, leaves: dict[str, Leaf]) -> None:
    """A Ragged column stays or goes whole."""
    used = {leaves[value.name].column for value in graph.inputs if value.uses()}
    if not used:
        raise JaglineError("the model's outputs depend on none of the example's tensors, so an export has no inputs")
    for value in list(graph.inputs):
        if leaves[value.name].column not in used:
            graph.inputs.remove(value)


def _only_measured(graph: Any, leaves: dict[str, Leaf]) -> set[str]:
    """Columns of which just a size is read. The tracer takes the number of rows from the first column that has it."""
    uses = [(leaves[value.name].column, node.op_type) for value in graph.inputs for node, _ in value.uses()]
    return {column for column, _ in uses} - {column for column, operator in uses if operator != "Shape"}


def _ports_of(
    graph: Any, inputs: dict[str, Leaf], outputs: list[Leaf], rows: int, *, tied: bool
) -> tuple[list[Port], list[Port]]:
    """Axes that the tracer found to be equal share a name. With `tied`, so do those that are equal in the example."""
    names: dict[str, str] = {}  # by the tracer's expression for the size
    for value in graph.inputs:
        leaf = inputs[value.name]
        if leaf.level == 0 and leaf.tensor.shape[:1] == (rows + 1 if leaf.is_offsets else rows,):
            size = str(value.shape[0])
            count, bounds = (f"{size} - 1", size) if leaf.is_offsets else (size, f"{size} + 1")
            names |= {count: "rows", bounds: "rows + 1"}

    by_size: dict[tuple[int, int], str] = {}
    for value in graph.inputs if tied else ():
        for axis, size in enumerate(value.shape):
            if axis and not isinstance(size, int):
                leaf = inputs[value.name]
                names.setdefault(
                    size.value, by_size.setdefault((axis, leaf.tensor.shape[axis]), _axis_name(leaf, axis))
                )

    def port(value: Any, leaf: Leaf) -> Port:
        shape = tuple(
            size if isinstance(size, int) else names.setdefault(size.value or value.name, _axis_name(leaf, axis))
            for axis, size in enumerate(value.shape)
        )
        return Port(value.name, str(leaf.tensor.dtype).removeprefix("torch."), shape, _meaning(leaf))

    return (
        [port(value, inputs[value.name]) for value in graph.inputs],
        [port(value, leaf) for value, leaf in zip(graph.outputs, outputs, strict=True)],
    )


def _axis_name(leaf: Leaf, axis: int) -> str:
    if axis > 0 or not leaf.depth:
        return f"{leaf.name}_axis_{axis}"
    return f"{leaf.name}_size" if leaf.is_offsets else f"{leaf.column}_entries"


def _meaning(leaf: Leaf) -> str:
    if not leaf.is_offsets:
        return f"The entries of {leaf.column}, row after row" if leaf.depth else f"The tensor {leaf.column}"
    part = "row" if leaf.level == 0 else f"list of level {leaf.level + 1}"
    return f"Where each {part} of {leaf.column} starts, from 0, and then where the last one ends"


class TracedForm(OnnxForm):
    """Feeds the export of a recipe that has no form of its own, as the export's description says."""

    def __init__(self, description: dict[str, Any]) -> None:
        self.inputs, self.outputs = (
            [Port(**port | {"shape": tuple(port["shape"])}) for port in description[side]]
            for side in ("inputs", "outputs")
        )
        self._tree = description["output_tree"]

    def feed(self, batch: Any) -> dict[str, Tensor]:
        return {name: leaf.tensor for name, leaf in leaves_of(batch, "input").items()}

    def restore(self, outputs: dict[str, Tensor], batch: Any) -> Any:
        # An output that shares an input's name was renamed.
        return _filled(self._tree, {name.removeprefix("output_"): tensor for name, tensor in outputs.items()} | outputs)


def output_tree(output: Any) -> Any:
    """JSON in the shape of a model's output, with a name in the place of each tensor or Ragged."""
    return map_columns(output, "output", lambda name, part: name if isinstance(part, (Tensor, Ragged)) else None)


def _filled(tree: Any, tensors: dict[str, Tensor]) -> Any:
    """The model's output, from its `output_tree` and the tensors by name."""
    if isinstance(tree, dict):
        return {key: _filled(branch, tensors) for key, branch in tree.items()}
    if isinstance(tree, list):
        return tuple(_filled(branch, tensors) for branch in tree)
    if tree is None or tree in tensors:
        return tensors.get(tree)
    rows: Any = tensors[f"{tree}_values"]
    for name in sorted((name for name in tensors if name.startswith(f"{tree}_offsets")), reverse=True):
        rows = Ragged(rows, tensors[name])
    return rows
