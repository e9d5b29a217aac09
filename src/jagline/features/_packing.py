"""Raw rows to a store: with an encoder that is given, or with one that is fitted on them.

Every worker runs these steps on its own consecutive share of the rows, and one worker is a team like any other:

1. parse the rows into segments on disk;
2. pick those of the wanted side, and add the rows that an earlier run carries over;
3. to fit an encoder, tally the rows and add up the counts of their ids;
4. encode each segment as a shard, which worker 0 then lists in the manifest.

The segments, the rows' numbers and the order of every sum depend on the input alone, and so the store does too.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.cluster._team import ShareDone, Team, with_state
from jagline.features._encoder import Encoder
from jagline.features._label_checks import LabelCheck
from jagline.features._learnt import (
    HELD_OUT_ROWS,
    ROW_KEYS,
    Carrying,
    KeySampler,
    RowKeys,
    keeping,
    read_kept,
    save_keys,
)
from jagline.features._options import FeatureOptions, split_names
from jagline.features._parts import (
    Segment,
    conclude,
    filtered,
    parsed_segments,
    segments_in,
    summary_of,
    write_segments,
)
from jagline.features._reader import text_column
from jagline.features._schema import infer_schema
from jagline.features._sparse import SPARSE_FORMATS, format_of, sparse_encoder
from jagline.features._spelling import flat
from jagline.features._splits import CopiesFound, Part, Picker, sample_keys
from jagline.features._vocabulary import IdTotals, Spool, explaining_full_cache, write_ids
from jagline.features.kinds import Category, HoldsCodes, IdField
from jagline.formats._arrow import MAX_BATCH_ROWS
from jagline.formats._chunk import column_key
from jagline.formats._keys import hash_text
from jagline.formats._raw_input import Source
from jagline.loading._memory_store import MemoryStore
from jagline.loading._prefetch import prefetched
from jagline.remote._cache import temporary_folder
from jagline.store._shared_writing import join_shards, write_shard
from jagline.store._store import Store, start_upload
from jagline.store._write import write
from jagline.util._errors import JaglineError
from jagline.util._files import explaining_os_errors, link_or_copy
from jagline.util._messages import recording_notices, say

_ROWS_COMPARED, _IDS_COMPARED, _MOST_DIGITS = 100, 8, 20


class Tallies(NamedTuple):
    """All that fitting gathers from the training rows. Worker 0 alone has the `ids`, and only if they get rows."""

    columns: Mapping[str, Any]
    labels: list[Any]
    rows: int
    ids: IdTotals | None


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

    def settle(encoder: Encoder, tallies: Tallies) -> Encoder:
        fitted = encoder.fitted(tallies.columns, tallies.rows, options)
        fitted = replace(fitted, schema=replace(fitted.schema, target=fitted.schema.target.fitted(tallies.labels)))
        if tallies.ids is None:
            return fitted
        vocabulary = tallies.ids.vocabulary(options.min_count)
        examples = {each.name: each.examples for each in fitted.schema.fields if isinstance(each, IdField)}
        write_ids(ids, tallies.ids.batches(vocabulary, fitted.fields_of), examples=examples)
        return replace(fitted, vocabulary=vocabulary)

    codes: list[str] = []
    while True:
        try:
            encoder = unfitted_encoder(source, options, codes)
            return pack(source, encoder, out, metadata, settle=partial(settle, encoder))
        except HoldsCodes as error:
            if error.column in codes or column_key(error.column) in map(column_key, split_names(options.numeric)):
                raise
            say(f"{error.column} has codes among its later numbers, so it is read again as categories")
            codes.append(error.column)


def pack(
    source: Source,
    encoder: Encoder,
    out: Path,
    metadata: Metadata,
    *,
    settle: Callable[[Tallies], Encoder] | None = None,
    copies: bool = True,
    carried: Path | None = None,
    keep: bool = False,
) -> Packed:
    """Write the store `out`. In all of the source's workers but the first, this ends by raising `ShareDone`.

    Args:
        settle: Gives the encoder for the rows from their tallies. Without it, `encoder` is used as it is.
        copies: Without it, rows are held out by their numbers even if many are copies of others.
        carried: A file of an earlier run's held-out rows, which follow the source's.
        keep: Keep the parsed validation rows beside the store's, for `pack_held_out` and for a later run to carry.
            With `settle` they always are.
    """
    team, keep = source._team or Team(), keep or settle is not None
    _picker(source, encoder, [], Team(), copies=False)  # wrong options are refused before the rows are read
    with parsed_segments(source, encoder, team) as segments, temporary_folder() as scratch:
        divide = partial(_divide, source, encoder, segments, team, scratch, carried)
        try:
            picker, carrying = divide(copies=None if copies else False)
        except CopiesFound:
            if source.part["side"] == "train":
                say(f"many rows of {source.name} are copies of others, so each is held out together with its copies")
            picker, carrying = divide(copies=True)
        with team.agreeing(), explaining_os_errors(f"write {out}"):
            if not team.rank:
                out.mkdir(parents=True, exist_ok=True)
        if keep and picker:
            _keep_held_out(out, encoder, segments, team, Segment.KEPT if picker.side == "valid" else Segment.HELD_OUT)
        write_segments(scratch, encoder, ((rows, np.ones(len(rows), bool)) for rows in carrying.rest(team)))
        for segment in segments_in(scratch) if team.rank == team.size - 1 else ():
            segment.sides = np.full(sum(len(rows) for rows, _ in segment.batches()), Segment.KEPT, np.uint8)
            segments.append(segment)
        if settle is not None:
            with Spool() as spool:
                encoder = settle(_tallies(encoder, segments, team, spool))
            encoder = replace(encoder, vocabulary=team.broadcast(encoder.vocabulary))
        elif not (encoder.hash_buckets or team.rank):
            for segment, rows in islice(((each, rows) for each in segments for rows in each.on_side(Segment.KEPT)), 1):
                _warn_of_lost_zeros(_whole(encoder, segment)(rows[:_ROWS_COMPARED]), encoder, source)
        own_rows = sum(team.gathered(sum(segment.kept for segment in segments))) - carrying.rows
        shards = team.collected(_write_shards(source, encoder, segments, team, out, own_rows if settle else 0))
        if not team.rank:
            check, counts = LabelCheck(encoder, own_rows), _Counts(encoder)
            for _, more, state in chain(*shards):
                counts.merge(*more)
                if state:
                    check.merge(state)
            described = {**metadata(encoder), **(carrying.metadata if settle else {})}
            if picker and picker.valid_from is not None:
                described["valid_from"] = picker.valid_from
            url, written = source._upload and source._upload.url, [each[0] for each in chain(*shards)]
            store = join_shards(out, url, written, described | counts.metadata)
        team.gathered(None)  # no worker removes the parts while another needs them
    if team.rank:
        raise ShareDone
    if source.labelled:
        save_keys(out / ROW_KEYS, [carrying.own.keys(), carrying.added.keys()])
    if settle and carrying.own.keys().are_doubled():
        say(f"warning: nearly every row of {source.name} comes twice, and is learnt twice; check what wrote them")
    for warning in check.warnings() if settle else ():
        say(f"warning: {warning}")
    return Packed(encoder, store, check)


def _picker(source: Source, encoder: Encoder, segments: Sequence[Segment], team: Team, *, copies: Any) -> Picker | None:
    if source.part is None:
        return None
    schema = encoder.schema

    def times() -> Iterator[pa.RecordBatch]:
        names = ["time", "group"] if schema.target.whole_groups else ["time"]
        return (filtered(rows.select(names), usable) for each in segments for rows, usable in each.batches())

    how = {"copies": copies, "whole_groups": schema.target.whole_groups, "team": team}
    picker = Picker(Part(**source.part), schema.time, times, **how)
    picker.follow(rows for each in segments for rows, _ in each.batches())
    return picker


def _divide(
    source: Source,
    encoder: Encoder,
    segments: Sequence[Segment],
    team: Team,
    scratch: Path,
    carried: Path | None,
    *,
    copies: bool | None,
) -> tuple[Picker | None, Carrying]:
    """Set the segments' `sides` and `counts`. Whether the rows have copies is known only at their end."""
    picker, carrying = _picker(source, encoder, segments, team, copies=copies), Carrying(encoder.reader, carried)
    found = 0
    for number, segment in enumerate(segments):
        keys, places = segment.by_position("key"), segment.ids["place"].to_numpy()
        counts, sides = segment.ids["count"].to_numpy().copy(), []
        for rows, usable in segment.batches():
            with_keys, kept, held_out = encoder.restored(rows, keys), usable, np.zeros_like(usable)
            if picker is not None:
                picked = picker.sides(with_keys, encoder.reader.inputs_of(with_keys))
                kept, held_out = usable & picked[picker.side], usable & picked["valid"]
            carrying.watch(filtered(with_keys, kept))
            for name in () if kept.all() else encoder.id_columns(rows):
                np.subtract.at(counts, places[flat(rows[name].filter(~kept)).to_numpy()], 1)
            sides.append(np.where(kept, Segment.KEPT, held_out * Segment.HELD_OUT).astype(np.uint8))
            found += int(usable.sum())
        segment.sides = _on_disk(np.concatenate(sides), scratch / f"sides-{number}-{copies}")
        segment.counts = _on_disk(counts, scratch / f"counts-{number}-{copies}")
    if picker is not None:
        picker.finish(found, sum(segment.kept for segment in segments))
    return picker, carrying


def _on_disk(array: np.ndarray, path: Path) -> np.ndarray:
    """So that memory does not grow with the rows."""
    with explaining_full_cache():
        path.write_bytes(array.data)
        with pa.memory_map(str(path)) as file:
            return np.frombuffer(file.read_buffer(), array.dtype)


def _whole(encoder: Encoder, segment: Segment) -> Callable[[pa.RecordBatch], pa.RecordBatch]:
    """A function that gives a segment's rows their keys and their text again."""
    places, text = segment.ids["place"].to_numpy(), segment.ids["id"]
    return partial(
        encoder.restored, keys=segment.by_position("key"), text=lambda at: text.take(places[at]).cast(pa.string())
    )


def _keep_held_out(out: Path, encoder: Encoder, segments: Sequence[Segment], team: Team, side: int) -> None:
    """Each worker writes a file of its rows on that `side`, and worker 0 puts the others' after its own."""
    files = [out / (f"{rank}-{HELD_OUT_ROWS}" if rank else HELD_OUT_ROWS) for rank in range(team.size)]
    with keeping(files[team.rank]) as keep:
        for segment in segments:
            for rows in map(_whole(encoder, segment), segment.on_side(side)):
                keep(rows)
        if not team.rank:
            team.gathered(None)
            for file in files[1:]:
                for rows in read_kept(file):
                    keep(rows)
                file.unlink(missing_ok=True)
    if team.rank:
        team.gathered(None)


def _tallies(encoder: Encoder, segments: Sequence[Segment], team: Team, spool: Spool) -> Tallies:
    columns, target, by_segment = encoder.tallies(), encoder.schema.target, []
    sizes = team.gathered(sum(segment.kept for segment in segments))
    seen = sum(sizes[: team.rank])
    for segment in segments:
        labels = [label.tally() for label in target.labels]
        # Held-out labels weigh nothing, but a class that only they have gets an output, for when they are learnt.
        for side in (Segment.KEPT, Segment.HELD_OUT) if any(labels) else (Segment.KEPT,):
            for rows in segment.on_side(side):
                if side == Segment.KEPT:
                    keys, seen = sample_keys(seen, len(rows)), seen + len(rows)
                    for name, tally in columns.items():
                        tally.add(flat(rows[name]).to_numpy(), keys)
                weights = rows["weight"].to_numpy() if "weight" in rows.schema.names else np.ones(len(rows))
                for tally, cells in zip(labels, target.cells(rows), strict=True):
                    if tally is not None:
                        tally.add(cells, weights * (side == Segment.KEPT))
        by_segment.append([tally and vars(tally) for tally in labels])
    labels = [label.tally() for label in target.labels]
    for states in chain(*team.gathered(by_segment)):  # sums of floats, whose order must not depend on the workers
        for tally, state in zip(labels, states, strict=True):
            if tally is not None:
                tally.merge(with_state(tally, state))
    lists = [each.ids.select(["key", "owner", "id"]).append_column("count", pa.array(each.counts)) for each in segments]
    ids = None if encoder.hash_buckets else IdTotals(spool, lists, team)
    return Tallies(
        {name: team.merged(each) for name, each in columns.items()}, labels, sum(sizes), None if team.rank else ids
    )


def _write_shards(
    source: Source, encoder: Encoder, segments: Sequence[Segment], team: Team, out: Path, checked_rows: int
) -> list[tuple[Any, Any, Any]]:
    """For each of this worker's shards: its description, its counts, and if rows are checked, the check's state."""
    segments, shards = [segment for segment in segments if segment.kept], []
    with team.agreeing():
        if source._upload and not team.rank:
            start_upload(source._upload.url, set(), overwrite=source._upload.overwrite, writer=out)
    first_shard, seen = team.before(len(segments)), team.before(sum(segment.kept for segment in segments))
    with team.agreeing():
        for number, segment in enumerate(segments, first_shard):
            counts, check = _Counts(encoder), LabelCheck(encoder, checked_rows, seen) if checked_rows else None
            by_position = encoder.for_positions(segment.by_position("key"), segment.by_position("owner"))
            encoded = map(partial(counts.encode, by_position), segment.on_side(Segment.KEPT))
            with closing(prefetched(encoded, 1)) as ahead:
                batches = ahead if check is None else map(check.add, ahead)
                written = write_shard(source._upload.url if source._upload else out, number, batches, writer=out)
            shards.append((written, counts.state, check and check.state))
            seen += segment.kept
    return shards


class _Counts:
    """What a store's metadata says of its rows."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._left_out, self._rows = encoder, Counter[str](), Counter(rows=0, clicks=0)
        self._unknown = np.zeros((2, len(encoder.schema.fields)), np.int64)

    def encode(self, encoder: Encoder, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Encode parsed rows, and count them."""
        batch, target = encoder.encode(rows, self._left_out), encoder.schema.target
        has_clicks = "label" in batch.schema.names and target.width == 1 and target.is_binary
        self._rows.update(rows=len(batch), clicks=has_clicks and (pc.sum(batch["label"]).as_py() or 0))
        self._unknown += encoder.count_unknown(batch)
        return batch

    @property
    def state(self) -> list[Any]:
        return [self._rows, self._unknown, self._left_out]

    def merge(self, rows: Mapping[str, Any], unknown: np.ndarray, left_out: Mapping[str, int]) -> None:
        self._rows.update(rows)
        self._unknown += unknown
        self._left_out.update(left_out)

    @property
    def metadata(self) -> dict[str, Any]:
        by_field = dict(zip(self._encoder.schema.field_names, self._unknown[0].tolist(), strict=True))
        shares = self._encoder.unknown_shares(self._unknown, self._rows["rows"])
        return {"counts": dict(self._rows), "unknown": by_field | +self._left_out, "unknown_shares": shares}


def pack_held_out(train: Store, encoder: Encoder, out: Path, metadata: Mapping[str, Any]) -> Store:
    """What `pack` would write for the validation side, from the rows that it kept beside `train`."""
    sampler, counts, held_out = KeySampler(encoder.reader), _Counts(encoder), train.path / HELD_OUT_ROWS
    described = {**metadata, **{name: train.metadata[name] for name in train.metadata.keys() & {"valid_from"}}}

    def batches() -> Iterator[pa.RecordBatch]:
        yield from prefetched((counts.encode(encoder, sampler.add(rows)) for rows in read_kept(held_out)), 1)
        described.update(counts.metadata)

    store = write(out, batches(), metadata=described, overwrite=True)
    link_or_copy(held_out, out / HELD_OUT_ROWS)
    save_keys(out / ROW_KEYS, [sampler.keys(), KeySampler(encoder.reader).keys()])
    return store


def in_memory(source: Source, encoder: Encoder) -> MemoryStore:
    sampler = KeySampler(encoder.reader)
    parsed = map(sampler.add, _parsed(source, encoder))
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


class StreamEncoder:
    """Encodes one part of the input after another for scoring. It writes nothing, but notes what a store would."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._sampler, self._counts = encoder, KeySampler(encoder.reader), _Counts(encoder)
        self._summaries: list[dict[str, Any]] = []

    def batches(self, part: Source) -> Iterator[pa.RecordBatch]:
        encoder, found = self._encoder, 0
        with recording_notices() as notices:
            for rows in _parsed(part, encoder):
                if encoder.schema.weight and part.labelled and "weight" not in rows.schema.names:  # other files have it
                    rows = rows.append_column("weight", pa.array(np.ones(len(rows), np.float32)))
                found += len(rows)
                yield self._counts.encode(encoder, self._sampler.add(rows))
        self._summaries.append(summary_of(part, found) | {"notices": list(map(list, notices))})

    def finished(self, source: Source, team: Team) -> tuple[dict[str, Any], list[RowKeys]]:
        """The metadata and the keys of all the workers' rows. `source` is told of their bad rows."""
        own: list[Any] = [summary | {"notices": summary["notices"] if team.rank else []} for summary in self._summaries]
        conclude(source, self._encoder.reader, list(chain(*team.gathered(own))))
        total = _Counts(self._encoder)
        for state in team.gathered(self._counts.state):
            total.merge(*state)
        team.merged(self._sampler.sample)
        return total.metadata, [self._sampler.keys()]


def _parsed(source: Source, encoder: Encoder) -> Iterator[pa.RecordBatch]:
    for number, rows in enumerate(encoder.reader.read(source)):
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
