"""Batches from a map-style torch Dataset, converted by the same rules as `write`."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from jagline._errors import JaglineError
from jagline.loading._batches import Batch, assemble
from jagline.store._columns import UNKNOWN, Column, ColumnData, no_rows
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
                batch = {name: batch[name] for name in self._selected(batch)}
        else:
            columns = self.columns
            lists = {column.name for column in columns if column.depth}
            read = self._read(rows, lists) if len(rows) else map(no_rows, columns)
            found = {data.column.name: data for data in read}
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
        fixed = {column.name for column in self.columns if not column.depth}
        lists = {column.name for column in self.columns if column.depth}
        for index in range(len(self)):
            for name, value in self._as_dict(self.dataset[index], index).items():
                is_list = isinstance(value, (list, tuple, range))
                if name not in fixed and (is_list or getattr(value, "ndim", 0) > 0):
                    if name not in lengths:
                        lengths[name] = np.zeros(len(self), np.int64)
                    lengths[name][index] = len(value)
                    if is_list or self._collate is not None:
                        lists.add(name)
        # A column that is not loaded has no known type: its arrays are lists if their lengths vary.
        return {name: found for name, found in lengths.items() if name in lists or found.min() != found.max()}

    def _selected(self, row: Mapping[str, Any]) -> list[str]:
        return [column.name for column in select_columns([Column(name, UNKNOWN) for name in row], self._names)]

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

    def _read(self, rows: np.ndarray, lists: Collection[str] = ()) -> list[ColumnData]:
        dicts = [self._as_dict(item, index) for item, index in zip(self._items(rows), rows, strict=True)]
        if self._names is not None:
            names = self._selected(dicts[0])
            dicts = [{name: row[name] for name in names if name in row} for row in dicts]
        try:
            return columns_of_rows(dicts, lists=lists)
        except JaglineError as error:
            listed = ", ".join(map(str, rows[:8].tolist())) + ", ..." * (len(rows) > 8)
            raise JaglineError(f"among the dataset's rows {listed}, counted again from 0: {error}") from None


def _batch_value(data: ColumnData, expected: Column) -> Any:
    column = widen(expected, data.column, (True, data.has_entries))
    if column != expected and expected.dtype != UNKNOWN:
        raise JaglineError(
            f"the dataset's column {expected.name!r} was {expected.type_name} in the {_PROBED_ROWS} rows sampled at "
            f"the start, but other rows need {column.type_name}; return one type (a Python list for values of "
            "varying length), or write the dataset to a store with jl.write"
        )
    data = convert(data, column.settled())
    return assemble(data.column, [torch.from_numpy(array).clone() for array in (*data.offsets, data.values)])
