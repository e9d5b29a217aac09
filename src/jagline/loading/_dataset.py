"""Batches from a map-style torch Dataset or its DataLoader. Rows are converted by the same rules as in `write`."""

import atexit
import multiprocessing
import os
import signal
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from copy import copy
from functools import cache, cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, default_collate, get_worker_info

from jagline.loading._batches import Batch, Pair, assemble
from jagline.loading._sampler import SamplerParts
from jagline.store._columns import UNKNOWN, Column, ColumnData, no_rows
from jagline.store._from_python import columns_of_rows, convert, widen
from jagline.store._store import select_columns
from jagline.util._errors import JaglineError

_PROBED_ROWS = 256


class DatasetSource:
    """Fetches batches from a Dataset. Column types come from a sample of rows, so that all batches are alike."""

    runs_user_code = True
    remote = None

    def __init__(self, given: Any, columns: Sequence[str] | None = None, target: str = "label") -> None:
        """`given` is a Dataset, or a DataLoader."""
        self.known_columns: tuple[Column, ...] | None = None  # a resume sets this, and so reads no row it has passed
        self._target = target
        self._names = [columns] if isinstance(columns, str) else columns
        self.dataset = self.own_dataset = given  # they differ where each of the user's items is a whole batch
        self.sampler: SamplerParts | None = None  # a DataLoader's own, which chooses the rows
        self.start_loader: Callable[[int], None] | None = None
        self._collate_fn: Callable[..., Any] | None = None
        if isinstance(given, DataLoader):
            self.dataset = self.own_dataset = given.dataset
            self.sampler, self.start_loader = _sampler_of(given), given.worker_init_fn
            _check_data_loader(given, self.sampler)
            self._collate_fn = given.collate_fn
            if given.batch_sampler is None:
                self.dataset = _ReadyBatches(given.dataset, takes_lists=isinstance(given.sampler, data.BatchSampler))
                self._collate_fn = partial(_convert_only_item, given.collate_fn)
        self._collate = self._collate_fn or _collate_of(self.dataset)

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def user_parts(self) -> list[Any]:
        """The objects whose code makes a batch."""
        return [self.own_dataset, self._collate]

    @property
    def columns(self) -> tuple[Column, ...]:
        if self.known_columns is None:
            spread = np.unique(np.linspace(0, len(self) - 1, _PROBED_ROWS).astype(np.int64))
            has_columns = len(self) and self._collate is None and not _is_positional(self._items(spread[:1])[0])
            found = self._read(spread) if has_columns else []
            self.known_columns = tuple(data.column for data in found)
        return self.known_columns

    def with_all_columns(self) -> "DatasetSource":
        whole = copy(self)
        whole._names = whole.known_columns = None
        return whole

    def fetch(self, rows: np.ndarray) -> Batch:
        if self._collate is not None or (len(rows) and not self.columns):
            return self._collate_rows(rows)
        columns = self.columns
        lists = {column.name for column in columns if column.depth}
        read = self._read(rows, lists) if len(rows) else map(no_rows, columns)
        found = {data.column.name: data for data in read}
        if found.keys() != {column.name for column in columns}:
            raise JaglineError(f"the dataset's row {rows[0]} has the columns {list(found)}, unlike its other rows")
        return {column.name: _batch_value(found[column.name], column) for column in columns}

    def _collate_rows(self, rows: np.ndarray) -> Any:
        batch = (self._collate or default_collate)(self._items(rows))
        is_sequence = isinstance(batch, (tuple, list))
        if is_sequence and len(batch) == 2 and isinstance(batch[0], Mapping):
            batch = {**batch[0], self._target: batch[1]}
        elif is_sequence and (self._collate_fn or not self._collate):  # what a `collate` method gives stays as it is
            batch = Pair(*batch) if len(batch) == 2 and not isinstance(batch[0], str) else batch
            batch = batch[0] if len(batch) == 1 and isinstance(batch[0], torch.Tensor) else batch
        if self._names is not None and not isinstance(batch, Mapping):
            raise JaglineError(f"columns are chosen by name, and this data's batch is a {type(batch).__name__}")
        return batch if self._names is None else {name: batch[name] for name in self._select_names(batch)}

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

    def _select_names(self, row: Mapping[str, Any]) -> list[str]:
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
            names = self._select_names(dicts[0])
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
    data = convert(data, column.with_default_type())
    return assemble(data.column, [torch.from_numpy(array).clone() for array in (*data.offsets, data.values)])


# --- A map over processes, for a Dataset whose rows are slow to make.

T = TypeVar("T")
R = TypeVar("R")


def in_processes(
    function: Callable[[T], R], items: Iterable[T], processes: int, source: DatasetSource | None = None
) -> Generator[R, None, None]:
    """`map(function, items)`, some items ahead. torch's pool sends tensors by shared memory, and notices deaths.

    Each process first calls the `worker_init_fn` that `source` came with, if any.
    """
    pool = DataLoader(
        _Calls(function),
        batch_size=None,
        sampler=items,
        num_workers=processes,
        collate_fn=_identity,
        worker_init_fn=partial(_prepare_process, _exit_flag(), source),
        # The other start methods, one of which is the default on macOS and from Python 3.14, run the user's script
        # again and pickle `function`.
        multiprocessing_context="fork",
        generator=torch.Generator(),  # without one, starting the pool would use up a number of the global generator
    )
    for result in pool:
        if isinstance(result, JaglineError):
            raise result
        yield result


class _Calls(Dataset):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, item: Any) -> Any:
        try:
            return self._function(item)
        except JaglineError as error:  # torch would bury its message in a traceback
            return error


def _identity(result: T) -> T:
    return result


@cache
def _exit_flag() -> Any:
    """A byte of shared memory, which this process sets as it exits."""
    flag = multiprocessing.RawValue("b", 0)
    atexit.register(setattr, flag, "value", 1)  # registered after multiprocessing's own handler, so it runs before it
    return flag


def _prepare_process(parent_is_exiting: Any, source: DatasetSource | None, number: int) -> None:
    _leave_signals_to_the_parent(parent_is_exiting)
    if source is not None:
        object.__setattr__(get_worker_info(), "dataset", source.own_dataset)  # torch's would be `_Calls`
        if source.start_loader is not None:
            source.start_loader(number)


def _leave_signals_to_the_parent(parent_is_exiting: Any) -> None:
    """Ignore stop signals. A scheduler signals every process, and the parent needs batches until it has saved.

    The exception is the SIGTERM that Python sends to its children as it exits, since it then waits for them.
    """

    def on_terminate(number: int, frame: Any) -> None:
        if parent_is_exiting.value:
            os._exit(0)

    signal.signal(signal.SIGTERM, on_terminate)
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)


# --- What a torch DataLoader says about its batches. jagline plans the batches itself, and never iterates over it.

_ITERATION = ("__iter__", "_get_iterator", "_index_sampler", "_auto_collation")


class _ReadyBatches:
    """Under `batch_size=None`, one lookup gives a whole batch: by one number, or by a BatchSampler's list."""

    def __init__(self, dataset: Any, *, takes_lists: bool) -> None:
        self.dataset, self._takes_lists = dataset, takes_lists

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, rows: list[int]) -> list[Any]:
        return [self.dataset[rows if self._takes_lists else rows[0]]]


def _convert_only_item(convert: Callable[[Any], Any], items: list[Any]) -> Any:
    return convert(items[0])


def _check_data_loader(loader: data.DataLoader, sampler: SamplerParts | None) -> None:
    """Raise if iterating over the loader would give other batches than its dataset, sampler and `collate_fn` imply."""
    kind = type(loader)
    changed = [name for name in _ITERATION if getattr(kind, name, None) is not getattr(data.DataLoader, name, None)]
    if kind.__len__ is not data.DataLoader.__len__ and not changed and len(loader) != _plain_length(loader):
        changed = ["__len__"]
    if changed:
        raise JaglineError(
            f"{kind.__name__} has its own {changed[0]}, which would be ignored, since jagline makes the batches "
            "itself. Give a plain DataLoader: change its batches in a collate_fn or in fit's transform, and choose "
            "its rows with a sampler or batch_sampler"
        )
    for part in sampler.parts() if sampler else ():
        if (replicas := getattr(part, "num_replicas", None) or 1) > 1:
            raise JaglineError(
                f"the DataLoader's {type(part).__name__} gives one share in {replicas} of the rows, but jagline shares "
                "out each batch itself; leave it out or give it num_replicas=1 and rank=0, and give the batch size of "
                "all workers together"
            )


def _plain_length(loader: data.DataLoader) -> int:
    try:
        return data.DataLoader.__len__(loader)
    except TypeError:  # the sampler has no length, and the subclass supplies one
        return len(loader)


def _sampler_of(loader: data.DataLoader) -> SamplerParts | None:
    """The loader's own sampler. None for plain order or a plain shuffle, which a `Plan` does without a sampler."""
    sampler: Any = loader.sampler
    if loader.batch_sampler is None:  # each item is a batch
        batches = sampler if isinstance(sampler, data.BatchSampler) else data.BatchSampler(sampler, 1, False)
        return SamplerParts(batches, True, loader.generator)
    if loader.batch_size is None:
        return SamplerParts(loader.batch_sampler, True, loader.generator)
    is_shuffle = type(sampler) is data.RandomSampler and not sampler.replacement and sampler.generator is None
    is_plain = is_shuffle or type(sampler) is data.SequentialSampler
    if is_plain and len(sampler) == len(sampler.data_source) == len(loader.dataset):  # type: ignore[arg-type]
        return None
    return SamplerParts(sampler, False, loader.generator)


def settings_of(given: Any) -> dict[str, Any]:
    """A DataLoader's `batch_size`, `shuffle`, `drop_last` and `loaders`. For any other data, an empty dict.

    With a sampler of its own, `shuffle` is False. With a batch sampler, `batch_size` is None.
    """
    if not isinstance(given, data.DataLoader):
        return {}
    return {
        "batch_size": given.batch_size,
        "shuffle": isinstance(given.sampler, data.RandomSampler) and _sampler_of(given) is None,
        "drop_last": given.drop_last,
        "loaders": given.num_workers,
    }


def has_batch_sampler(given: Any) -> bool:
    """Whether `given` is a DataLoader that decides the size of each batch itself."""
    return isinstance(given, data.DataLoader) and given.batch_size is None
