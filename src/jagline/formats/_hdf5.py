"""HDF5, with a dataset for each column or a group for each record."""

import importlib
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from types import EllipsisType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.formats._arrow import MAX_BATCH_ROWS
from jagline.formats._chunk import BadRows, Chunk
from jagline.formats._input_file import (
    BLOCK_BYTES,
    MAX_COLUMNS,
    MAX_NESTING,
    InputFile,
    damaged,
    head,
    open_seekable,
    unpacked_limit,
    unpacks_too_far,
)
from jagline.formats._memory import MemoryFile
from jagline.formats._paths import natural_order
from jagline.util._errors import JaglineError, import_extra

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_STARTS = (0, 512, 1024, 2048, 4096)  # a file may begin with a block of its user's own, of such a size

_Columns = dict[str, pa.Array]


def is_hdf5(file: InputFile) -> bool:
    """Whether the file's content is HDF5."""
    if isinstance(file, MemoryFile):
        return False
    start = head(file, _STARTS[-1] + len(_SIGNATURE))
    return any(start.startswith(_SIGNATURE, offset) for offset in _STARTS)


def read_hdf5(
    file: InputFile,
    *,
    wanted: Callable[[str], bool] | None = None,
    bad_rows: BadRows | None = None,
    block_bytes: int = BLOCK_BYTES,
) -> Iterator[Chunk]:
    """The rows of an HDF5 file, as `read_table` gives them. A dataset whose name fails `wanted` is never read."""
    h5py, bad_rows, done = import_extra("h5py", "hdf5"), bad_rows or BadRows(), 0
    with suppress(ImportError):
        importlib.import_module("hdf5plugin")  # which registers filters that h5py lacks, such as Blosc
    with open_seekable(file) as stream, ExitStack() as stack:
        try:
            reader = _Hdf5Reader(h5py, file.name, stream.seek(0, 2), wanted or (lambda name: True), block_bytes)
            for columns in reader.read(stack.enter_context(h5py.File(stream, "r"))["/"]):
                count = len(next(iter(columns.values())))
                rows = np.arange(done + 1, done + 1 + count)
                yield Chunk(file=file.name, format="hdf5", columns=columns, lines=rows, unit="row", bad_rows=bad_rows)
                done += count
        except (OSError, KeyError, RuntimeError, ValueError, OverflowError) as error:
            raise damaged(file.name, error) from error


class _Hdf5Reader:
    def __init__(self, h5py: Any, name: str, size: int, wanted: Callable[[str], bool], block_bytes: int) -> None:
        self._h5py, self._name, self._wanted, self._block_bytes = h5py, name, wanted, block_bytes
        self._bytes_left = unpacked_limit(size)

    def read(self, group: Any, depth: int = 0) -> Iterator[_Columns]:
        """Arrays in the group make it a table, and groups alone are records. A lone group may wrap either."""
        groups, last = 0, None
        for _, member in self._members(group):
            if isinstance(member, self._h5py.Group):
                groups, last = groups + 1, member
            elif member.shape:
                return self._table(group)
        if groups == 1 and depth < MAX_NESTING and self._is_wrapper(last):
            return self.read(last, depth + 1)
        return self._records(group)

    def _is_wrapper(self, group: Any) -> bool:
        shapes = {member.shape and member.shape[0] for _, member in self._members(group) if hasattr(member, "shape")}
        return len(shapes) <= 1 and () not in shapes

    def _members(self, group: Any) -> Iterator[tuple[str, Any]]:
        """A group's members, in the order of their creation if the file kept it, else by name."""
        if "pandas_type" in group.attrs:
            raise JaglineError(f"{self._name} is in pandas' own layout, which holds pickles; save it with to_parquet")
        kept_order = group.id.get_create_plist().get_link_creation_order()
        for name in list(group) if kept_order else sorted(group, key=natural_order):
            link = group.get(name, getlink=True)
            if isinstance(link, self._h5py.SoftLink):  # another name for something in the file, or a way out of it
                continue
            member = group[name] if isinstance(link, self._h5py.HardLink) else None
            if member is None or (isinstance(member, self._h5py.Dataset) and (member.external or member.is_virtual)):
                raise JaglineError(f"{self._name}: {name!r} points to data in another file; copy it into this one")
            if not isinstance(member, self._h5py.Datatype):
                yield name, member

    def _datasets(self, top: Any) -> dict[str, Any]:
        """The wanted datasets beneath a group, under names such as `user.age`."""
        found, waiting, seen = {}, [("", top)], 0
        for prefix, group in waiting:
            for name, member in self._members(group):
                if (seen := seen + 1) > MAX_COLUMNS:
                    raise JaglineError(f"{self._name}: {top.name} has over {MAX_COLUMNS:,} members, the column limit")
                if isinstance(member, self._h5py.Group):
                    waiting.append((f"{prefix}{name}.", member))
                elif member.shape is not None and self._wanted(prefix + name):
                    found[prefix + name] = member
                    self._bytes_left -= member.nbytes  # a small file can declare a vast array of fill values
        if self._bytes_left < 0:
            raise unpacks_too_far(self._name)
        return found

    def _table(self, group: Any) -> Iterator[_Columns]:
        datasets = {name: dataset for name, dataset in self._datasets(group).items() if dataset.shape}
        lengths = {len(dataset): name for name, dataset in datasets.items()}
        if len(lengths) > 1:
            listed = " and ".join(f"{name!r} has {length:,}" for length, name in list(lengths.items())[:2])
            raise JaglineError(f"{self._name}: as columns, datasets need the same number of rows, but {listed}")
        rows = next(iter(lengths), 0)
        size = sum(dataset.nbytes for dataset in datasets.values())
        step = min(MAX_BATCH_ROWS, max(1, self._block_bytes * rows // max(size, 1)))
        for start in range(0, rows, step):
            columns: _Columns = {}
            for name, dataset in datasets.items():
                alone = len(datasets) == 1 and dataset.dtype.names
                columns |= self._columns("" if alone else name, self._values(dataset, slice(start, start + step)))
            yield columns

    def _records(self, group: Any) -> Iterator[_Columns]:
        records: list[_Columns] = []
        size = 0
        for name, member in self._members(group):
            if isinstance(member, self._h5py.Group):
                records.append({"record": pa.array([name])} | self._record(member))
                size += sum(cell.nbytes for cell in records[-1].values())
            if size >= self._block_bytes or len(records) == MAX_BATCH_ROWS:
                yield self._stacked(records)
                records, size = [], 0
        if records:
            yield self._stacked(records)

    def _record(self, group: Any) -> _Columns:
        """Columns of one row, from the group's datasets and its attributes of single numbers or strings."""
        cells: _Columns = {}
        for name, value in group.attrs.items():
            if isinstance(value, (str, bytes, np.integer, np.floating, np.bool_)) and self._wanted(name):
                cells |= self._columns(name, np.array([value]))
        for name, dataset in self._datasets(group).items():
            values = np.asarray(self._values(dataset, ...))
            for key, column in self._columns(name, np.atleast_1d(values), fixed=False).items():
                cells[key] = pa.ListArray.from_arrays([0, len(column)], column) if values.ndim else column
        return cells

    def _values(self, dataset: Any, rows: slice | EllipsisType) -> np.ndarray:
        try:
            return dataset[rows]
        except OSError:
            settings = dataset.id.get_create_plist()
            for code, _, _, name in map(settings.get_filter, range(settings.get_nfilters())):
                if not self._h5py.h5z.filter_avail(code):
                    missing = f"{name.decode(errors='replace').partition(';')[0]} ({code})".strip()
                    remedy = "run: pip install hdf5plugin, or " if "hdf5plugin" not in sys.modules else ""
                    raise JaglineError(
                        f"{self._name}: {dataset.name} is compressed with the filter {missing}, which is not "
                        f"installed; {remedy}write the file again with gzip or no compression"
                    ) from None
            raise

    def _stacked(self, records: list[_Columns]) -> _Columns:
        columns = {}
        for name in dict.fromkeys(name for record in records for name in record):
            cells = [record.get(name) for record in records]
            present = [cell for cell in cells if cell is not None]
            # An empty array is often saved as floats of one dimension, whatever the other records hold.
            filled = [cell for cell in present if not pa.types.is_list(cell.type) or len(cell.values)] or present[:1]
            try:
                schemas = [pa.schema({name: kind}) for kind in {cell.type for cell in filled}]
                kind = pa.unify_schemas(schemas, promote_options="permissive").field(name).type
                columns[name] = pa.concat_arrays([_as_type(cell, kind) for cell in cells])
            except pa.ArrowException as error:
                raise JaglineError(
                    f"{self._name}: the records' {name!r} are of kinds that do not mix ({error})"
                ) from None
        return columns

    def _columns(self, name: str, values: np.ndarray, *, fixed: bool = True) -> _Columns:
        """One column, or one for each field of a compound type."""
        if values.dtype.names:
            parts = (self._columns(f"{name}.{key}".lstrip("."), values[key], fixed=fixed) for key in values.dtype.names)
            return {key: column for part in parts for key, column in part.items()}
        column = self._flat(name, values.ravel())
        for axis in range(values.ndim - 1, 0, -1):
            width, lists = values.shape[axis], math.prod(values.shape[:axis])
            if fixed and width:
                column = pa.FixedSizeListArray.from_arrays(column, width)
            else:
                column = pa.ListArray.from_arrays(np.arange(lists + 1, dtype=np.int32) * width, column)
        return {name: column}

    def _flat(self, name: str, values: np.ndarray) -> pa.Array:
        kind, inner = values.dtype.kind, self._h5py.check_vlen_dtype(values.dtype)
        if kind in "biu":
            return pa.array(values.astype(values.dtype.newbyteorder("=").str, copy=False))
        if kind == "f":
            return pa.array(values.astype(np.float32 if values.itemsize <= 4 else np.float64, copy=False))
        if isinstance(inner, np.dtype):
            offsets = np.cumsum([0, *map(len, values)], dtype=np.int32)
            return pa.ListArray.from_arrays(offsets, self._flat(name, np.concatenate([np.empty(0, inner), *values])))
        if kind in "SUO" and all(isinstance(cell, (bytes, str)) for cell in values):
            raw = (cell if isinstance(cell, bytes) else cell.encode(errors="surrogateescape") for cell in values)
            return pc.utf8_trim_whitespace(pa.array([cell.decode(errors="backslashreplace") for cell in raw], "string"))
        raise JaglineError(f"{self._name}: {name!r} holds {values.dtype}, not numbers or text; convert it or remove it")


def _as_type(cell: pa.Array | None, kind: pa.DataType) -> pa.Array:
    if cell is None:
        return pa.nulls(1, kind)
    return pa.array([[]], kind) if pa.types.is_list(cell.type) and not len(cell.values) else cell.cast(kind)
