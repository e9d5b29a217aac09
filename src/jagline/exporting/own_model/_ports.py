"""A traced graph's inputs and outputs: which are needed, and what their free axes are called."""

from typing import Any

from jagline.exporting._form import Port
from jagline.exporting.own_model._trees import Leaf
from jagline.util._errors import JaglineError


def drop_unused_columns(graph: Any, leaves: dict[str, Leaf]) -> None:
    """A Ragged column stays or goes whole."""
    used = {leaves[value.name].column for value in graph.inputs if value.uses()}
    if not used:
        raise JaglineError("the model's outputs depend on none of the example's tensors, so an export has no inputs")
    for value in list(graph.inputs):
        if leaves[value.name].column not in used:
            graph.inputs.remove(value)


def only_measured(graph: Any, leaves: dict[str, Leaf]) -> set[str]:
    """Columns of which just a size is read. The tracer takes the number of rows from the first column that has it."""
    uses = [(leaves[value.name].column, node.op_type) for value in graph.inputs for node, _ in value.uses()]
    return {column for column, _ in uses} - {column for column, operator in uses if operator != "Shape"}


def ports_of(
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
