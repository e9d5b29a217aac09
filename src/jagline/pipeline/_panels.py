"""The panels that a recipe adds to a run's report, and the `Sample` that it draws them from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

import jagline as jl

if TYPE_CHECKING:
    from jagline.pipeline._recipe import Setup


@dataclass(frozen=True, kw_only=True)
class Panel:
    """The base of all panels. `note` says how to read the panel."""

    title: str
    note: str = ""


@dataclass(frozen=True, kw_only=True)
class Curves(Panel):
    """Named lines of (x, y) points, by rising x, on axes named `x` and `y`. `diagonal` also draws y = x.

    Side by side, runs that each have one line under the same title and axes share a chart.
    """

    x: str
    y: str
    lines: Mapping[str, Sequence[tuple[float, float]]]
    diagonal: bool = False


@dataclass(frozen=True, kw_only=True)
class Bars(Panel):
    """A bar for each (name, value), in this order. With `percent`, 0.25 is shown as 25%."""

    bars: Sequence[tuple[str, float]]
    percent: bool = False


@dataclass(frozen=True, kw_only=True)
class Table(Panel):
    """Rows with a cell for each column. With `shaded`, larger numbers have darker cells."""

    columns: Sequence[str]
    rows: Sequence[Sequence[str | float | None]]
    shaded: bool = False


@dataclass(frozen=True, kw_only=True)
class MarkedText(Panel):
    """Named texts, side by side. Each is a series of (piece, mark), where the mark runs from 0, for none, to 1."""

    texts: Mapping[str, Sequence[tuple[str, float]]]


@dataclass(frozen=True, kw_only=True)
class Graph(Panel):
    """Nodes on a grid, and arrows between them.

    Args:
        rows: A caption for each row of the grid.
        nodes: (row, column, text), counted from 0. The text's first line is its heading.
        edges: (source, target, kind), by the nodes' places in `nodes`. Each kind has a colour.
    """

    rows: Sequence[str]
    nodes: Sequence[tuple[int, int, str]]
    edges: Sequence[tuple[int, int, str]]


@dataclass(frozen=True, kw_only=True)
class Sample:
    """A finished run, its kept model, and the rows to show it on.

    Args:
        store: The test rows of `setup`, or else its validation rows, or else its training rows. `split` says which.
        device: For `jl.predict`.
    """

    run: jl.Run
    setup: Setup
    model: Any
    store: jl.Store
    split: Literal["test", "validation", "training"]
    device: str

    def pick(self, most: int) -> np.ndarray:
        """The numbers of up to `most` rows, in order: a random choice, and the same for each run on this store."""
        count = min(most, len(self.store))
        if self.store.url and self.split == "training":  # rows from all over would download every shard
            return np.arange(count)
        return np.sort(np.random.default_rng(0).choice(len(self.store), count, replace=False))

    def predict(self, rows: Sequence[int] | np.ndarray, *, model: Any = None, **options: Any) -> Any:
        """`jl.predict` for these rows of the store, with the kept model or one that wraps it."""
        chosen = _PickedRows(self.store, np.asarray(rows))
        return jl.predict(self.model if model is None else model, chosen, device=self.device, **options)


@dataclass(frozen=True)
class _PickedRows:
    """Some of a store's rows, as a Dataset."""

    store: jl.Store
    numbers: np.ndarray

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> int:
        return self.numbers[index]

    def collate(self, numbers: list[int]) -> dict[str, Any]:
        return jl.take(self.store, numbers)
