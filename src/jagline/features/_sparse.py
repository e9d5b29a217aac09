"""Rows of `index:value` entries, which have no named columns: libsvm, libffm and feed rows.

Their parsed rows have the lists `keys`, `ids`, `owners` and `values`. But libsvm rows that mostly give the same few
numbers, as those of LightGBM and LETOR do, are read as a table.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.features._encoder import Encoder, entries
from jagline.features._options import FeatureOptions
from jagline.features._reader import BLOCK_BYTES, RowReader
from jagline.features._samples import ColumnSample
from jagline.features._schema import Schema, listing
from jagline.features._spelling import flat, shaped_like
from jagline.features._targets import Target
from jagline.features._vocabulary import IdCounter
from jagline.features.kinds import IdList, Number
from jagline.features.kinds._field import Tally
from jagline.formats import Chunk, InputFile, input_files, read_lines
from jagline.formats._chunk import BadRows, column_key
from jagline.formats._input_file import head
from jagline.formats._keys import KeyIndex, hash_integers
from jagline.formats._query_files import QUERY_ID
from jagline.formats._raw_input import Source
from jagline.formats._sparse import read_sparse, sparse_format
from jagline.formats._tables import is_typed_table
from jagline.util._errors import JaglineError, choices
from jagline.util._option_set import flag

SPARSE_FORMATS = ("libsvm", "libffm", "feed")
MAX_FIELDS = 10_000
_FEATURE = "feature_"
_MOST_DENSE_COLUMNS, _MOST_DENSE_CELLS = 1000, 1 << 22
_LEAST_FILLED, _MOST_ONES = 0.1, 0.9  # shares of the cells, and of the entries
_NEW_FIELDS, _UNLISTED = "(fields not seen in training)", "(not in the feature index)"
_INDEX_LINE = r"^(?P<field>[^\x07\t]*)(?:\x07.*)?\t *0*(?P<id>[0-9]{1,20})$"


class SparseReader(RowReader):
    def inputs_of(self, rows: pa.RecordBatch) -> list[pa.Array]:
        """The first entries stand for columns, so that rows which are alike by chance can be told from copies."""
        keys = rows["keys"]
        return [*(pc.list_slice(keys, place, place + 1) for place in range(8)), pc.list_slice(keys, 8), rows["values"]]

    def has_labels(self, source: Source) -> bool:
        return next((any(chunk.text("label").to_pylist()) for chunk in self.all_chunks(source)), False)

    def files(self, source: Source) -> Iterator[InputFile]:
        if (rows := source.rows) is None:
            return source.files()
        lines = rows.cells("line") if "line" in rows.names else [""]
        if not all(isinstance(line, str) and len(line.strip().splitlines()) == 1 for line in lines):
            raise JaglineError(
                'this model reads libsvm, libffm or feed rows; give each as a line, as in {"line": "3:1 17:0.5"}'
            )
        text = "\n".join(line.strip("\r\n") for line in lines)
        return iter([InputFile(rows.name, partial(pa.BufferReader, text.encode()))])

    def parsed(self, source: Source) -> Iterator[tuple[Chunk, dict[str, Any]]]:
        schema = self.schema
        if by := getattr(source.options, "by", None):
            raise JaglineError(f"--by {by} names a table's column, but the input is {schema.format} rows")
        for chunk in self.all_chunks(source):
            ids, fields, values = (chunk.columns[name].flatten().to_numpy() for name in ("index", "field", "value"))
            lists = {"keys": hash_integers(ids, fields), "ids": ids, "owners": fields, "values": values}
            columns = {name: shaped_like(chunk.columns["index"], each) for name, each in lists.items()}
            if source.labelled:
                columns |= schema.target.read(chunk, ["label"], training=source.purpose == "train")
            yield chunk, columns | self._groups(chunk, source)

    def _read(self, file: InputFile, source: Source, bad_rows: BadRows) -> Iterator[Chunk]:
        format: Any = self.schema.format
        for chunk in read_sparse(file, format, bad_rows=bad_rows, block_bytes=BLOCK_BYTES):
            chunk.columns = {**chunk.columns, self.schema.group or "group": chunk.columns["group"]}
            yield chunk


class DenseReader(RowReader):
    """Reads libsvm rows as a table: the entry `17:0.5` is the cell of `feature_17`, and one that is left out is 0.

    It also reads tables with those columns, which are the inputs of a raw export.
    """

    def files(self, source: Source) -> Iterator[InputFile]:
        has_lines = source.rows is not None and "line" in source.rows.names
        return SparseReader(self.schema).files(source) if has_lines else super().files(source)

    def _read(self, file: InputFile, source: Source, bad_rows: BadRows) -> Iterator[Chunk]:
        if is_typed_table(file) or (sparse_format(file) is None and b"feature" in head(file, 1 << 10)):
            yield from super()._read(file, source, bad_rows)
            return
        names = [each.name for each in self.schema.fields]
        known = KeyIndex(np.array([int(name.removeprefix(_FEATURE)) for name in names], np.uint64))
        for chunk in read_sparse(file, "libsvm", bad_rows=bad_rows, block_bytes=BLOCK_BYTES):
            for start in range(0, len(chunk), step := _MOST_DENSE_CELLS // len(names)):
                cells = {name: column.slice(start, step) for name, column in chunk.columns.items()}
                places = known.find(cells["index"].flatten().to_numpy())
                if (places < 0).any() and (new := self._unknown(cells["index"].flatten().filter(places < 0))):
                    source.check_columns(chunk, unknown=new)
                table = np.zeros((len(names) + 1, len(cells["index"])))  # its last line takes the unknown indices
                owners = np.repeat(np.arange(table.shape[1]), cells["index"].value_lengths().to_numpy())
                table[places, owners] = cells["value"].flatten().to_numpy()
                columns = dict(zip(names, map(pa.array, table), strict=False)) | {QUERY_ID: cells["group"]}
                if source.labelled or pc.any(pc.not_equal(cells["label"], "")).as_py():
                    columns["label"] = cells["label"]
                part = replace(chunk, columns=columns, lines=chunk.lines[start : start + step])
                part.usable = chunk.usable[start : start + step]
                yield part

    def _unknown(self, indices: pa.Array) -> set[str]:
        return {f"{_FEATURE}{index}" for index in pc.unique(indices).to_pylist()} - self.schema.ignored.keys()


@dataclass(frozen=True, kw_only=True, eq=False)
class DenseEncoder(Encoder):
    @cached_property
    def reader(self) -> RowReader:
        return DenseReader(self.schema)

    def described_columns(self) -> list[str]:
        return super().described_columns()[:-1]  # without the options that name a table's columns

    def dict_keys(self, keys: frozenset[Any]) -> dict[str, Any] | None:
        return None if "line" in keys else super().dict_keys(keys)

    def divided(self, keys: Iterable[Any]) -> None:
        return None


def sparse_encoder(format: str, source: Source, options: FeatureOptions) -> Encoder:
    """An unfitted encoder. Click logs stay a list of weighted ids, as the runs of earlier releases have them."""
    sparse = SparseEncoder.unfitted(format, source._again(), options)
    if format != "libsvm" or sparse.schema.target.is_binary or not (indices := _dense_indices(source._again())):
        if options.ignore:
            raise _no_columns("ignore", format)
        return sparse
    names, ignored = [f"{_FEATURE}{index}" for index in indices], options._listed_columns()["ignore"]
    for name in (name for name in ignored if name not in names):
        raise JaglineError(f"--ignore {name} is none of the rows' numbers; {choices(name, names)}")
    fields = tuple(Number(name=name) for name in names if name not in ignored)
    if not fields:
        raise JaglineError("--ignore leaves no number to learn from")
    unread = dict.fromkeys(ignored, "by --ignore") | ({} if sparse.schema.group else {QUERY_ID: "names the group"})
    return DenseEncoder(schema=replace(sparse.schema, fields=fields, ignored=unread), hash_buckets=options.hash_buckets)


def _dense_indices(source: Source) -> list[int]:
    """The indices of libsvm rows if they are few, fill much of a table, and are no mere marks of 1. Otherwise none."""
    indices, rows, entries, ones = np.empty(0, np.uint64), 0, 0, 0
    for file in source.files():
        for chunk in read_sparse(file, "libsvm", bad_rows=BadRows(skip=True), block_bytes=BLOCK_BYTES):
            if len(indices := np.union1d(indices, pc.unique(chunk.columns["index"].flatten()))) > _MOST_DENSE_COLUMNS:
                return []
            values = chunk.columns["value"].flatten().to_numpy()
            rows, entries, ones = rows + len(chunk), entries + len(values), ones + int((values == 1).sum())
    return indices.tolist() if entries >= _LEAST_FILLED * rows * len(indices) and ones < _MOST_ONES * entries else []


def _no_columns(option: str, format: str) -> JaglineError:
    return JaglineError(f"{flag(option)} names a table's column, but the input is {format} rows; leave it out")


class _FieldNumbers:
    """The distinct field numbers of libffm rows, in order."""

    def __init__(self) -> None:
        self.numbers = np.empty(0, np.uint64)

    def add(self, values: np.ndarray, row_keys: np.ndarray) -> None:
        self.numbers = np.union1d(self.numbers, pc.unique(values).to_numpy().astype(np.uint64))
        if len(self.numbers) > MAX_FIELDS:
            raise JaglineError(f"the libffm rows have over {MAX_FIELDS:,} fields; entries are field:index:value")

    def merge(self, other: Self) -> None:
        self.add(other.numbers, other.numbers)


@dataclass(frozen=True, kw_only=True, eq=False)
class SparseEncoder(Encoder):
    """`lookup_fields` has the field of each of `lookup_numbers`: a feed's feature ids, or libffm's field numbers."""

    lookup_numbers: np.ndarray
    lookup_fields: np.ndarray

    @classmethod
    def unfitted(cls, format: str, source: Source, options: FeatureOptions) -> Self:
        """The fields of libffm rows are known only once all the rows have been read."""
        single = {name: getattr(options, name) for name in ("label", "weight", "time_column")}
        for option, named in (options._listed_columns() | single).items():
            if named and option != "ignore":
                raise _no_columns(option, format)
        group = "user" if format == "feed" else QUERY_ID
        if options.group and column_key(options.group) != group:
            raise JaglineError(f"{format} rows can be grouped by {group} alone, not by --group {options.group}")
        names, numbers = ["features"], np.zeros(0 if format == "feed" else 1, np.uint64)
        fields = numbers.astype(np.int16)
        if options.feature_index:
            names, numbers, fields = read_feature_index(options.feature_index)
            names.append(_UNLISTED)
        schema = Schema(format=format, fields=tuple(IdList(name=name) for name in names), target=Target(labels=()))
        first = next(SparseReader(schema).all_chunks(source), None)
        labels = ColumnSample("label") if first is None else ColumnSample.of(first, "label")
        target = Target.settle(first.file if first else "", [labels], options)
        is_grouped = format == "feed" or options.group or target.whole_groups
        schema = replace(schema, target=target, group=group if is_grouped else None)
        return cls(schema=schema, hash_buckets=options.hash_buckets, lookup_numbers=numbers, lookup_fields=fields)

    @cached_property
    def reader(self) -> RowReader:
        return SparseReader(self.schema)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return super().arrays | {"lookup_numbers": self.lookup_numbers, "lookup_fields": self.lookup_fields}

    def described_columns(self) -> list[str]:
        lines = [listing("group", [self.schema.group])] if self.schema.group else []
        if self.schema.format == "feed" and len(self.schema.fields) == 1:
            lines.append("  to give the features their fields, pass --feature-index FILE")
        return [*lines, "  if the format is wrong, pass --format"]

    def steps(self) -> list[str]:
        return [
            "An entry's key is hash_integer(id, seed), where the seed is its field's number in libffm, or else 0.",
            "Its field is lookup_fields[i], where lookup_numbers[i] is its id in feed rows, or else that seed. If "
            "there is none, the entry is dropped; but in feed rows an id other than 0 goes to the last field.",
            "A value v of size above 1 becomes sign(v) * (1 + ln|v|).",
        ]

    def tallies(self) -> dict[str, Tally]:
        return {"owners": _FieldNumbers()} if self.schema.format == "libffm" else {}

    def fitted(self, tallies: Mapping[str, Any], rows: int, options: FeatureOptions) -> Self:
        if not tallies or not len(numbers := tallies["owners"].numbers):
            return self
        schema = replace(self.schema, fields=tuple(IdList(name=f"field {number}") for number in numbers))
        return replace(
            self, schema=schema, lookup_numbers=numbers, lookup_fields=np.arange(len(numbers), dtype=np.int16)
        )

    def counted(self, rows: pa.RecordBatch, counter: IdCounter) -> pa.RecordBatch:
        positions = counter.add(flat(rows["keys"]).to_numpy(), self._owners(rows), flat(rows["ids"]))
        return rows.set_column(rows.schema.get_field_index("keys"), "keys", shaped_like(rows["keys"], positions))

    def id_columns(self, rows: pa.RecordBatch) -> dict[str, str | None]:
        return {"keys": None}

    def fields_of(self, owners: np.ndarray) -> np.ndarray:
        """-1 for a libffm field that training did not have. A feed's last field has the ids that its index lacks."""
        unlisted = len(self.schema.fields) - 1 if self.schema.format == "feed" else -1
        return np.append(self.lookup_fields, np.int16(unlisted))[self._lookup.find(owners)]

    def inputs(self, rows: pa.RecordBatch, unknown: Counter[str]) -> dict[str, Any]:
        keys, owners, values = flat(rows["keys"]).to_numpy(), self._owners(rows), flat(rows["values"]).to_numpy()
        lengths, fields = rows["keys"].value_lengths().to_numpy(), self.fields_of(owners)
        if self.schema.format == "feed":
            kept = (owners != 0) | (self._lookup.find(owners) >= 0)  # id 0 is padding, unless the index lists it
        else:
            kept = fields >= 0
            unknown[_NEW_FIELDS] += int(np.count_nonzero(~kept))
        if not kept.all():
            lengths = np.bincount(np.repeat(np.arange(len(lengths)), lengths)[kept], minlength=len(lengths))
            keys, fields, values = keys[kept], fields[kept], values[kept]
        index = self.id_rows(keys)
        new = index < self.first_id_row
        index[new] = 2 * fields[new].astype(np.int32) + 1
        # Values up to 1 in size stay as they are, and larger ones grow as their logarithm, so that none swamps a model.
        size = np.abs(values)
        squashed = np.copysign(np.minimum(size, 1) + np.log(np.maximum(size, 1)), values).astype(np.float32)
        return entries(lengths, index, fields, squashed)

    def dict_keys(self, keys: frozenset[Any]) -> None:
        return None

    def to_onnx(self, graph: Any, slots: Any) -> dict[str, str]:
        raise JaglineError(f"{self.schema.format} rows have no named columns to be inputs; leave out --raw")

    def _owners(self, rows: pa.RecordBatch) -> np.ndarray:
        return flat(rows["ids" if self.schema.format == "feed" else "owners"]).to_numpy()

    @cached_property
    def _lookup(self) -> KeyIndex:
        return KeyIndex(self.lookup_numbers)


def format_of(source: Source) -> str:
    """The sparse format of the first file that has any content, or "auto" if it is a table."""
    for file in source.files() if source.rows is None else ():
        with file.open() as stream:
            if any(piece.strip() for piece in iter(partial(stream.read, 1 << 16), b"")):
                return sparse_format(file) or "auto"
    return "auto"


def read_feature_index(path: Path) -> tuple[list[str], np.ndarray, np.ndarray]:
    """From lines such as `city<BEL>paris<TAB>17`: the fields in order of appearance, the ids, and their fields."""
    names: dict[str, int] = {}
    pieces = [_index_lines(chunk, names) for file in input_files(path) for chunk in read_lines(file)]
    if not pieces:
        raise JaglineError(f"the feature index {path} is empty")
    ids, fields = (np.concatenate(column) for column in zip(*pieces, strict=True))
    order = np.argsort(ids, kind="stable")
    ids, fields = ids[order], fields[order]
    repeats = np.append(False, ids[1:] == ids[:-1])
    if (conflicts := repeats & (fields != np.roll(fields, 1))).any():
        raise JaglineError(f"the feature index {path} puts id {ids[conflicts][0]} in two fields; keep one")
    return list(names), ids[~repeats], fields[~repeats]


def _index_lines(chunk: Chunk, names: dict[str, int]) -> tuple[np.ndarray, np.ndarray]:
    parts = pc.extract_regex(chunk.columns["line"], _INDEX_LINE)
    digits = parts.field("id")
    wrong = pc.or_(parts.is_null(), pc.greater(pc.utf8_lpad(digits, 20, "0"), str(2**64 - 1)))
    if pc.any(wrong).as_py():
        raise JaglineError(
            f"{chunk.where(pc.index(wrong, True).as_py())}: a line of a feature index is a field's name, "
            "a BEL byte (0x07), a value, a tab and an id below 2^64; correct it or --feature-index"
        )
    encoded = parts.field("field").dictionary_encode()
    numbers = [names.setdefault(name, len(names)) for name in encoded.dictionary.to_pylist()]
    if len(names) > MAX_FIELDS:
        raise JaglineError(f"{chunk.file} names over {MAX_FIELDS:,} fields; end each field's name with a BEL byte")
    return digits.cast(pa.uint64()).to_numpy(), np.array(numbers, np.int16)[encoded.indices.to_numpy()]
