"""Raw rows to a store: with an encoder that is given, or with one that is fitted in the same pass."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.features._carrying import HELD_OUT_ROWS, Carrying, keeping, kept_in, read_kept
from jagline.features._encoder import Encoder
from jagline.features._label_checks import LabelCheck
from jagline.features._learnt import ROW_KEYS, KeySampler, save_keys
from jagline.features._options import FeatureOptions, split_names
from jagline.features._reader import text_column
from jagline.features._schema import infer_schema
from jagline.features._sparse import SPARSE_FORMATS, format_of, sparse_encoder
from jagline.features._spelling import flat
from jagline.features._splits import CopiesFound, Picker, sample_keys
from jagline.features._vocabulary import IdCounter, Spool
from jagline.features.kinds import Category, HoldsCodes, IdField
from jagline.formats._arrow import MAX_BATCH_ROWS
from jagline.formats._chunk import column_key
from jagline.formats._keys import hash_text
from jagline.formats._raw_input import Source
from jagline.loading._memory_store import MemoryStore
from jagline.loading._prefetch import prefetched
from jagline.remote._cache import temporary_folder
from jagline.store._store import Store
from jagline.store._write import write
from jagline.util._errors import JaglineError
from jagline.util._files import link_or_copy
from jagline.util._messages import say

_Result = TypeVar("_Result")
_ROWS_COMPARED, _IDS_COMPARED, _MOST_DIGITS = 100, 8, 20


class Tallies:
    """All that fitting gathers from the training rows. Those of separate files merge into that of them all.

    Args:
        ids: None where ids are hashed into buckets: then they are not counted, and keep their keys.
        first_row: The number of the first of these rows among all the training rows.
    """

    def __init__(self, encoder: Encoder, ids: IdCounter | None, first_row: int = 0) -> None:
        self._encoder, self._columns, self._first_row = encoder, encoder.tallies(), first_row
        self.labels = [label.tally() for label in encoder.schema.target.labels]
        self.ids, self.rows = ids, 0

    def add(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Returns the parsed rows as `Encoder.counted` does."""
        keys = sample_keys(self._first_row + self.rows, len(rows))
        self.rows += len(rows)
        for name, tally in self._columns.items():
            tally.add(flat(rows[name]).to_numpy(), keys)
        self._add_labels([rows], held_out=False)
        return self._encoder.counted(rows, self.ids)

    def add_held_out(self, batches: Iterable[pa.RecordBatch]) -> None:
        """Their labels weigh nothing, but a class that only they have gets an output, for when they are learnt."""
        self._add_labels(batches, held_out=True)

    def _add_labels(self, batches: Iterable[pa.RecordBatch], *, held_out: bool) -> None:
        for rows in batches if any(self.labels) else ():
            weights = rows["weight"].to_numpy() if "weight" in rows.schema.names else np.ones(len(rows))
            for tally, cells in zip(self.labels, self._encoder.schema.target.cells(rows), strict=True):
                if tally is not None:
                    tally.add(cells, weights * (not held_out))

    def merge(self, other: Self) -> None:
        self.rows += other.rows
        for name, tally in self._columns.items():
            tally.merge(other._columns[name])
        for own, theirs in zip(self.labels, other.labels, strict=True):
            if own is not None:
                own.merge(theirs)
        if self.ids is not None and other.ids is not None:
            self.ids.merge(other.ids)

    def encoder(self, options: FeatureOptions) -> Encoder:
        fitted = self._encoder.fitted(self._columns, self.rows, options)
        fitted = replace(fitted, schema=replace(fitted.schema, target=fitted.schema.target.fitted(self.labels)))
        return fitted if self.ids is None else replace(fitted, vocabulary=self.ids.vocabulary(options.min_count))


class Packed(NamedTuple):
    encoder: Encoder
    store: Store
    check: LabelCheck  # of the rows that were read, and not carried


Metadata = Callable[[Encoder], Mapping[str, Any]]


def unfitted_encoder(source: Source, options: FeatureOptions, codes: Iterable[str] = ()) -> Encoder:
    """With the schema that the options and the first rows give."""
    format = format_of(source) if options.format == "auto" else options.format
    if options.feature_index and format != "feed":
        raise JaglineError("--feature-index is for feed rows; leave it out, or pass --format feed if these are such")
    if format in SPARSE_FORMATS:
        if options.join:
            raise JaglineError(f"--join needs a column of keys, but the input is {format} rows; give a table")
        return sparse_encoder(format, source, options)
    return Encoder(schema=infer_schema(source, options, list(codes)), hash_buckets=options.hash_buckets)


def fit_and_pack(source: Source, options: FeatureOptions, out: Path, ids: Path, metadata: Metadata) -> Packed:
    """Fit an encoder, and write the store `out` and the file of ids."""

    def settle(tallies: Tallies) -> Encoder:
        encoder = tallies.encoder(options)
        if tallies.ids is not None:
            examples = {each.name: each.examples for each in encoder.schema.fields if isinstance(each, IdField)}
            tallies.ids.write(ids, encoder.vocabulary, encoder.fields_of, examples)
        return encoder

    codes: list[str] = []
    while True:
        try:
            return count_and_pack(source, unfitted_encoder(source, options, codes), settle, out, metadata)
        except HoldsCodes as error:
            if error.column in codes or column_key(error.column) in map(column_key, split_names(options.numeric)):
                raise
            say(f"{error.column} has codes among its later numbers, so it is read again as categories")
            codes.append(error.column)


def count_and_pack(
    source: Source,
    encoder: Encoder,
    settle: Callable[[Tallies], Encoder],
    out: Path,
    metadata: Metadata,
    carried: Path | None = None,
) -> Packed:
    """Parse the rows once, and keep them on disk while they are tallied. `settle` then gives the encoder for them.

    `carried` is a file of an earlier run's held-out rows, which follow the source's. The rows that the source's own
    `part` holds out for validation are kept beside the store's, so that `pack_held_out` need not parse the files again.
    """

    def attempt(picker: Picker | None) -> Packed:
        carrying = Carrying(encoder.reader, carried)
        with Spool() as parsed, Spool() as texts, temporary_folder() as scratch:
            tallies = Tallies(encoder, None if encoder.hash_buckets else IdCounter(texts))
            with (
                keeping(held_out := scratch / HELD_OUT_ROWS) as keep,
                closing(prefetched(carrying.after(encoder.reader.read(source, picker, keep)), 1)) as batches,
            ):
                for rows in batches:
                    parsed.record(tallies.add(rows))
            tallies.add_held_out(read_kept(held_out))
            settled = settle(tallies)
            check, by_position = LabelCheck(settled, tallies.rows - carrying.rows), settled.for_positions(tallies.ids)
            del tallies  # whose counts may take gigabytes
            described = {**metadata(settled), **_division(picker), **carrying.metadata}
            store = _write(parsed.replay(), by_position, out, described, check.add)
            if held_out.exists():
                link_or_copy(held_out, out / HELD_OUT_ROWS)
        save_keys(out / ROW_KEYS, [carrying.own.keys(), carrying.added.keys()])
        for warning in check.warnings():
            say(f"warning: {warning}")
        return Packed(settled, store, check)

    return _with_copies_together(source, encoder, attempt)


def pack(
    source: Source,
    encoder: Encoder,
    out: Path,
    metadata: Mapping[str, Any],
    *,
    copies: bool = True,
    carried: Path | None = None,
    keep: bool = False,
) -> Store:
    """Write a store with an encoder that is given.

    Args:
        copies: Without it, rows are held out by their numbers even if many are copies of others.
        carried: As `count_and_pack` takes it.
        keep: Keep the parsed rows beside the store's, for a later run to carry.
    """

    def attempt(picker: Picker | None) -> Store:
        carrying, kept = Carrying(encoder.reader, carried), out.with_name(HELD_OUT_ROWS)
        parsed = carrying.after(_parsed(source, encoder, picker))
        batches = prefetched(kept_in(kept, parsed) if keep else parsed, 1)
        try:
            store = _write(batches, encoder, out, {**metadata, **_division(picker)})
        finally:
            with suppress(ValueError):  # after an interrupt, the encoding thread may still wait for a stalled source
                batches.close()
        if keep:
            kept.rename(out / HELD_OUT_ROWS)
        if source.labelled:
            save_keys(out / ROW_KEYS, [carrying.own.keys(), carrying.added.keys()])
        return store

    if copies:
        return _with_copies_together(source, encoder, attempt)
    return attempt(encoder.reader.picker(source, copies=False))


def pack_held_out(train: Store, encoder: Encoder, out: Path, metadata: Mapping[str, Any]) -> Store:
    """What `pack` would write for the validation side, from the rows that `count_and_pack` kept beside `train`."""
    sampler, division = KeySampler(encoder.reader), train.metadata.keys() & {"valid_from"}
    parsed = map(sampler.add, read_kept(train.path / HELD_OUT_ROWS))
    store = _write(parsed, encoder, out, {**metadata, **{name: train.metadata[name] for name in division}})
    link_or_copy(train.path / HELD_OUT_ROWS, out / HELD_OUT_ROWS)
    save_keys(out / ROW_KEYS, [sampler.keys(), KeySampler(encoder.reader).keys()])
    return store


def in_memory(source: Source, encoder: Encoder) -> MemoryStore:
    sampler = KeySampler(encoder.reader)
    parsed = map(sampler.add, _parsed(source, encoder, encoder.reader.picker(source, copies=False)))
    is_long = source.rows is not None and len(source.rows) > MAX_BATCH_ROWS  # a request has no time for a thread
    store = MemoryStore([encoder.encode(rows, Counter()) for rows in (prefetched(parsed, 1) if is_long else parsed)])
    store.metadata.update(EncodedRows(next(store.batches()), encoder).metadata)
    store._row_keys = [sampler.keys()] if source.labelled else []
    return store


class EncodedRows(MemoryStore):
    """A request's rows. Their unknown ids are counted only on demand, which saves an eighth of its time."""

    def __init__(self, rows: pa.RecordBatch, encoder: Encoder) -> None:
        super().__init__(rows)
        self._encoder = encoder

    @cached_property
    def metadata(self) -> dict[str, Any]:
        return {"unknown_shares": self._encoder.unknown_shares(self._encoder.count_unknown(self._rows), len(self))}


def _with_copies_together(source: Source, encoder: Encoder, attempt: Callable[[Picker | None], _Result]) -> _Result:
    """Whether the rows have copies is known only at their end, so the rare log that has is read a second time."""
    try:
        return attempt(encoder.reader.picker(source, copies=None))
    except CopiesFound:
        source.bad_rows.count, source.bad_rows.examples = 0, []
    if source.part["side"] == "train":
        say(f"many rows of {source.name} are copies of others, so each is held out together with its copies")
    return attempt(encoder.reader.picker(source, copies=True))


def _parsed(source: Source, encoder: Encoder, picker: Picker | None) -> Iterator[pa.RecordBatch]:
    for number, rows in enumerate(encoder.reader.read(source, picker)):
        if not number and not encoder.hash_buckets:
            _warn_of_lost_zeros(rows.slice(0, _ROWS_COMPARED), encoder, source)
        yield rows


def _warn_of_lost_zeros(rows: pa.RecordBatch, encoder: Encoder, source: Source) -> None:
    """Ids of one length get their zeros back by their spelling. Others can only be noticed, since `007` is not `7`."""
    for number, field in enumerate(encoder.schema.fields):
        if not isinstance(field, Category) or field.spelling.digits:
            continue
        is_new = encoder.id_rows(rows[str(number)].to_numpy()) < encoder.first_id_row
        unknown = rows[text_column(number)].filter(is_new).to_pylist() if is_new.any() else []
        if not (new := list(dict.fromkeys(filter(str.isdigit, unknown)))[:_IDS_COMPARED]):
            continue
        others = pa.array([each.lstrip("0").zfill(size) for each in new for size in range(1, _MOST_DIGITS + 1)])
        known = encoder.id_rows(hash_text(others, field.seed)) >= encoder.first_id_row
        if 2 * known.reshape(-1, _MOST_DIGITS).any(1).sum() > len(new):
            place = int(known.argmax())
            source.warn(
                f"{field.name} has unknown ids that training had with other leading zeros, such as "
                f"{new[place // _MOST_DIGITS]} for {others[place]}; read the column as text wherever it is loaded",
                kind=f"zeros of {field.name}",
            )


def _division(picker: Picker | None) -> dict[str, Any]:
    return {} if picker is None or picker.valid_from is None else {"valid_from": picker.valid_from}


def _write(
    parsed: Iterable[pa.RecordBatch],
    encoder: Encoder,
    out: Path,
    given: Mapping[str, Any],
    watch: Callable[[pa.RecordBatch], None] = lambda batch: None,
) -> Store:
    metadata = dict(given)

    def encoded(rows: pa.RecordBatch) -> tuple[pa.RecordBatch, np.ndarray]:
        return (batch := encoder.encode(rows, left_out)), encoder.count_unknown(batch)

    def batches() -> Iterator[pa.RecordBatch]:
        unknown = np.zeros((2, len(encoder.schema.fields)), np.int64)
        counts = metadata["counts"] = {"rows": 0, "clicks": 0}
        for batch, more in ahead:
            unknown += more
            counts["rows"] += len(batch)
            if "label" in batch.schema.names and encoder.schema.target.width == 1 and encoder.schema.target.is_binary:
                counts["clicks"] += pc.sum(batch["label"]).as_py() or 0
            watch(batch)
            yield batch
        metadata["unknown"] = dict(zip(encoder.schema.field_names, unknown[0].tolist(), strict=True)) | +left_out
        metadata["unknown_shares"] = encoder.unknown_shares(unknown, counts["rows"])

    left_out: Counter[str] = Counter()
    with closing(prefetched(map(encoded, parsed), 1)) as ahead:  # its thread must end before `parsed` is closed
        return write(out, batches(), metadata=metadata, overwrite=True)
