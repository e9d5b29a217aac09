"""Batches from a map-style torch Dataset, converted by the same rules as `write`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, default_collate

from jagline.loading._batches import Batch, Pair, assemble
from jagline.store._columns import UNKNOWN, Column, ColumnData, no_rows
from jagline.store._from_python import columns_of_rows
from jagline.store._store import select_columns
from jagline.store._widening import convert, widen
from jagline.util._errors import JaglineError

_PROBED_ROWS = 256


class DatasetSource:
    """Reads rows one by one. Column types come from rows spread over the dataset, so that all batches are alike."""

    runs_user_code = True

    def __init__(
        self,
        dataset: Any,
        columns: Sequence[str] | None = None,
        target: str = "label",
        *,
        collate_fn: Callable[..., Any] | None = None,
    ) -> None:
        """`collate_fn` is that of the DataLoader that the dataset was given in, if any."""
        self.dataset = dataset
        self.known_columns: tuple[Column, ...] | None = None  # a resume sets this, and so reads no row it has passed
        self._names = [columns] if isinstance(columns, str) else columns
        self._target = target
        self.start_loader: Callable[[int], None] | None = None  # a DataLoader's `worker_init_fn`
        self._collate_fn, self._collate = collate_fn, collate_fn or _collate_of(dataset)

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def user_parts(self) -> list[Any]:
        """The objects whose code makes a batch."""
        return [self.dataset, self._collate]

    @property
    def columns(self) -> tuple[Column, ...]:
        if self.known_columns is None:
            spread = np.unique(np.linspace(0, len(self) - 1, _PROBED_ROWS).astype(np.int64))
            has_columns = len(self) and self._collate is None and not _is_positional(self._items(spread[:1])[0])
            found = self._read(spread) if has_columns else []
            self.known_columns = tuple(data.column for data in found)
        return self.known_columns

    def with_all_columns(self) -> "DatasetSource":
        return DatasetSource(self.dataset, None, self._target, collate_fn=self._collate_fn)

    def fetch(self, rows: np.ndarray) -> Batch:
        if self._collate is not None or (len(rows) and not self.columns):
            return self._collated(rows)
        columns = self.columns
        lists = {column.name for column in columns if column.depth}
        read = self._read(rows, lists) if len(rows) else map(no_rows, columns)
        found = {data.column.name: data for data in read}
        if found.keys() != {column.name for column in columns}:
            raise JaglineError(f"the dataset's row {rows[0]} has the columns {list(found)}, unlike its other rows")
        return {column.name: _batch_value(found[column.name], column) for column in columns}

    def _collated(self, rows: np.ndarray) -> Any:
        batch = (self._collate or default_collate)(self._items(rows))
        is_sequence = isinstance(batch, (tuple, list))
        if is_sequence and len(batch) == 2 and isinstance(batch[0], Mapping):
            batch = {**batch[0], self._target: batch[1]}
        elif is_sequence and (self._collate_fn or not self._collate):  # what a `collate` method gives stays as it is
            batch = Pair(*batch) if len(batch) == 2 and not isinstance(batch[0], str) else batch
            batch = batch[0] if len(batch) == 1 and isinstance(batch[0], torch.Tensor) else batch
        if self._names is not None and not isinstance(batch, Mapping):
            raise JaglineError(f"columns are chosen by name, and this data's batch is a {type(batch).__name__}")
        return batch if self._names is None else {name: batch[name] for name in self._selected(batch)}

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
            f"the dataset's row {index} is a {type(item).__name__}; return a dict or (dict, label), or else (x, y) "
            "with a batch_size, or give the dataset a collate method"
        )

    def _read(self, rows: np.ndarray, lists: Collection[str] = ()) -> list[ColumnData]:
        dicts = [self._as_dict(item, index) for item, index in zip(self._items(rows), rows, strict=True)]
        if self._names is not None:
            names = self._selected(dicts[0])
            dicts = [{name: row[name] for name in names if name in row} for row in dicts]
        try:
            return columns_of_rows(dicts, lists=lists)
        except JaglineError as error:
            listed = ", ".join(map(str, rows[:8].tolist())) + (", ..." if len(rows) > 8 else "")
            raise JaglineError(f"among the dataset's rows {listed}, counted again from 0: {error}") from None


def _is_positional(item: Any) -> bool:
    """Whether a row is a tensor or a tuple such as `(x, y)`, which is stacked as a DataLoader would."""
    if isinstance(item, (tuple, list)):
        return not (len(item) == 2 and isinstance(item[0], Mapping))
    return isinstance(item, (torch.Tensor, np.ndarray))


def _collate_of(dataset: Any) -> Any:
    if hasattr(dataset, "collate") or not isinstance(dataset, (Subset, ConcatDataset)):
        collate = getattr(dataset, "collate", None)
        if getattr(collate, "__module__", "").startswith("torch_geometric.data.in_memory"):  # it builds their storage
            raise JaglineError("give a PyG data set as torch_geometric.loader.DataLoader(dataset, batch_size=...)")
        return collate
    found = list(map(_collate_of, [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets))
    if len({getattr(collate, "__func__", collate) for collate in found}) > 1:
        raise JaglineError(
            "the parts of the ConcatDataset collate differently; give it as a DataLoader with a collate_fn"
        )
    return found[0]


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
