"""Batches from a map-style torch Dataset, converted by the same rules as `write`."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from jagline._errors import JaglineError
from jagline.loading._batches import Batch, assemble
from jagline.store._columns import UNKNOWN, Column, ColumnData
from jagline.store._from_python import columns_of_rows
from jagline.store._store import select_columns
from jagline.store._widening import convert, widen

_PROBED_ROWS = 256


class DatasetSource:
    """Reads rows one by one. Column types come from rows spread over the dataset, so that all batches are alike."""

    runs_user_code = True

    def __init__(self, dataset: Any, columns: Sequence[str] | None = None, target: str = "label") -> None:
        self.dataset = dataset
        self.known_columns: tuple[Column, ...] | None = None  # a resume sets this, and so reads no row it has passed
        self._names = [columns] if isinstance(columns, str) else columns
        self._target = target
        self._collate = getattr(dataset, "collate", None)

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def columns(self) -> tuple[Column, ...]:
        if self.known_columns is None:
            spread = np.unique(np.linspace(0, len(self) - 1, _PROBED_ROWS).astype(np.int64))
            found = self._read(spread) if len(self) and self._collate is None else []
            self.known_columns = tuple(data.column for data in found)
        return self.known_columns

    def fetch(self, rows: np.ndarray) -> Batch:
        if self._collate is not None:
            batch = self._collate(self._items(rows))
            if isinstance(batch, (tuple, list)) and len(batch) == 2 and isinstance(batch[0], Mapping):
                batch = {**batch[0], self._target: batch[1]}
            if self._names is not None:
                batch = {name: batch[name] for name in self._names}
        else:
            columns = self.columns
            found = {data.column.name: data for data in self._read(rows)}
            if found.keys() != {column.name for column in columns}:
                raise JaglineError(f"the dataset's row {rows[0]} has the columns {list(found)}, unlike its other rows")
            batch = {column.name: _batch_value(found[column.name], column) for column in columns}
        return batch

    def entries(self) -> dict[str, int]:
        return {name: int(lengths.sum()) for name, lengths in self._lengths.items()}

    def lengths(self, name: str, rows: np.ndarray) -> np.ndarray:
        return self._lengths[name][rows]

    def identity(self) -> dict[str, Any]:
        return {"rows": len(self)}

    @cached_property
    def _lengths(self) -> dict[str, np.ndarray]:
        """Every row's length in each list column. A dataset has no offsets, so this reads it through once."""
        lengths: dict[str, np.ndarray] = {}
        lists = {column.name for column in self.columns if column.depth}
        for index in range(len(self)):
            for name, value in self._as_dict(self.dataset[index], index).items():
                sized = isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0
                if sized and (name in lists or self._collate is not None):
                    if name not in lengths:
                        lengths[name] = np.zeros(len(self), np.int64)
                    lengths[name][index] = len(value)
        return lengths

    def _items(self, rows: np.ndarray) -> list[Any]:
        if fetch_many := getattr(self.dataset, "__getitems__", None):
            return list(fetch_many(rows.tolist()))
        return [self.dataset[row] for row in rows.tolist()]

    def _as_dict(self, item: Any, index: int) -> Mapping[str, Any]:
        if isinstance(item, Mapping):
            return item
        if isinstance(item, (tuple, list)) and len(item) == 2 and isinstance(item[0], Mapping):
            return {**item[0], self._target: item[1]}
        raise JaglineError(
            f"the dataset's row {index} is a {type(item).__name__}; return a dict or (dict, label), "
            "or give the dataset a collate method"
        )

    def _read(self, rows: np.ndarray) -> list[ColumnData]:
        dicts = [self._as_dict(item, index) for item, index in zip(self._items(rows), rows, strict=True)]
        if self._names is not None:
            select_columns([Column(name, UNKNOWN) for name in dicts[0]], self._names)
            dicts = [{name: row.get(name) for name in self._names} for row in dicts]
        try:
            return columns_of_rows(dicts)
        except JaglineError as error:
            raise JaglineError(f"in the batch of dataset rows {rows[:8].tolist()}..., counted from 0: {error}") from None


def _batch_value(data: ColumnData, expected: Column) -> Any:
    column = widen(expected, data.column)
    if column != expected and expected.dtype != UNKNOWN:
        raise JaglineError(
            f"the dataset's column {expected.name!r} was {expected.type_name} in the {_PROBED_ROWS} rows sampled at the "
            f"start, but other rows need {column.type_name}; return one type (a Python list for values of varying "
            "length), or write the dataset to a store with jl.write"
        )
    data = convert(data, column.settled())
    return assemble(data.column, [torch.from_numpy(array).clone() for array in (*data.offsets, data.values)])
