"""Checks that outputs have their rows on the first axis, along which batches are joined."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from jagline.loading._batches import columns_of
from jagline.loading._plan import Plan
from jagline.loading._ragged import Ragged
from jagline.util._errors import JaglineError

Shapes = dict[str, tuple[int, ...]]


class OneBatch(Plan):
    """A plan over the same data, whose every batch is these rows."""

    def __init__(self, plan: Plan, rows: np.ndarray) -> None:
        vars(self).update(vars(plan))
        self._only = rows

    def rows(self, epoch: int, batch: int) -> np.ndarray:
        return self._only


def shapes_of(tree: Any, name: str = "output") -> Shapes:
    """The shape of each part by its name, such as `output['logits']`. A Ragged or a list has only its rows."""
    if isinstance(tree, (Mapping, tuple)):
        parts = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
        return {inner: shape for key, part in parts for inner, shape in shapes_of(part, f"{name}[{key!r}]").items()}
    if isinstance(tree, Tensor):
        return {name: tuple(tree.shape)}
    return {name: (len(tree),)} if isinstance(tree, (Ragged, list)) else {}


def later_axes_of_rows(batches: list[tuple[int, Shapes]]) -> Iterator[tuple[str, int]]:
    """Each part and axis, after the first, that has as many places as rows in all of these (rows, shapes)."""
    for name, first in batches[0][1].items():
        for axis in range(1, len(first)):
            if all(shapes.get(name, ())[axis : axis + 1] == (rows,) for rows, shapes in batches):
                yield name, axis


def refuse_rows_on_later_axes(batches: list[tuple[int, Shapes]]) -> None:
    """The batches must differ in their rows, or a layer's width could be taken for them."""
    for name, axis in later_axes_of_rows(batches):
        if any(shapes[name][0] != rows for rows, shapes in batches):
            raise JaglineError(
                f"{name} has its rows on axis {axis}, as a time-major model's does, and batches are joined along axis "
                f"0; pass a forward function that returns it as {name}.movedim({axis}, 0), or leaves it out"
            )


def counts_in(batch: Any) -> set[int]:
    """The numbers of things that a batch holds: its rows, its list columns' entries, a graph's nodes and edges."""
    if isinstance(batch, Ragged):
        return {len(batch)} | counts_in(batch.values)
    if isinstance(batch, Tensor):
        return set(batch.shape[:1])
    if isinstance(batch, (list, tuple)):
        is_text = bool(batch) and isinstance(batch[0], (str, bytes))
        return {len(batch)} if is_text else {count for part in batch for count in counts_in(part)}
    of_graph = {count for name in ("num_nodes", "num_edges") if isinstance(count := getattr(batch, name, None), int)}
    return of_graph.union(*map(counts_in, columns_of(batch, "y").values()))


def check_row_counts(shapes: Shapes, rows: int, counts: set[int], *, is_transformed: bool) -> None:
    """Raise unless each part has a result for each row, or for each of the batch's other `counts`.

    A transform that makes other things than rows, such as a graph, decides what is predicted. A single number beside
    other outputs, such as a loss, is let through.
    """
    if is_transformed and not counts <= {rows}:
        return
    for name, shape in shapes.items():
        if (shape[0] not in {rows, *counts}) if shape else (rows > 1 and len(shapes) == 1):
            raise JaglineError(
                f"{name} has the shape {shape} for a batch of {rows} rows, and predict gives one result for each row; "
                "pass a forward function that returns the rows on axis 0: reshape or transpose it, or use a jl.Ragged "
                "for rows of different lengths"
            )
