"""The first pass of packing: each worker parses its parts of the input, and keeps them on disk as segments.

A finished part stays in the cache until the store is whole, so a packing that was killed goes on where it was.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jagline import __version__
from jagline.cluster._team import Team
from jagline.features._encoder import Encoder
from jagline.features._joins import Matches
from jagline.features._reader import RowReader
from jagline.features._saving import fingerprint_of
from jagline.features._schema import no_rows
from jagline.features._vocabulary import IdCounter, explaining_full_cache
from jagline.features.kinds import HoldsCodes
from jagline.formats._input_file import read_options
from jagline.formats._pieces import Pieces, divided, share_of
from jagline.formats._raw_input import Source
from jagline.loading._prefetch import prefetched
from jagline.remote._cache import Cache, key_of, temporary_folder
from jagline.util._errors import JaglineError
from jagline.util._files import checksum, files_in, staged_folder
from jagline.util._messages import Notice, recording_notices, say_again, say_progress

SEGMENT_IDS = 2_000_000  # a segment ends at this many distinct ids, which bounds the memory for counting them
_SEGMENT_BYTES = 512 << 20
_USABLE, _SUMMARY = "usable", "part.json"


class Segment:
    """Consecutive parsed rows on disk, which hold positions in the segment's own list of ids in place of keys.

    Attributes:
        ids: As `IdCounter.in_order` gives them.
        sides: Once the rows are divided, `LEFT_OUT`, `KEPT` or `HELD_OUT` for each.
        counts: How often the kept rows have each of `ids`.
    """

    LEFT_OUT, KEPT, HELD_OUT = range(3)

    def __init__(self, folder: Path, number: int) -> None:
        self._rows = folder / f"rows-{number}.arrow"
        self.ids = next(_mapped(folder / f"ids-{number}.arrow"))
        self.sides, self.counts = np.empty(0, np.uint8), self.ids["count"].to_numpy()

    def batches(self) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        """All the rows, and which of them are usable."""
        for rows in _mapped(self._rows):
            yield rows.drop_columns(_USABLE), rows[_USABLE].to_numpy(zero_copy_only=False)

    def on_side(self, side: int) -> Iterator[pa.RecordBatch]:
        start = 0
        for rows, _ in self.batches():
            if (wanted := self.sides[start : (start := start + len(rows))] == side).any():
                yield filtered(rows, wanted)

    @property
    def kept(self) -> int:
        return int(np.count_nonzero(self.sides == self.KEPT))

    def by_position(self, column: str) -> np.ndarray:
        return self.ids[column].to_numpy()[self.ids["place"].to_numpy()]


def filtered(rows: pa.RecordBatch, wanted: np.ndarray) -> pa.RecordBatch:
    return rows if wanted.all() else rows.filter(wanted)


def _mapped(path: Path) -> Iterator[pa.RecordBatch]:
    with explaining_full_cache(), pa.memory_map(str(path)) as file:
        content = file.read_buffer()  # which keeps the mapping, and no open file
    return iter(pa.ipc.open_stream(content))


def write_segments(folder: Path, encoder: Encoder, batches: Iterable[tuple[pa.RecordBatch, np.ndarray]]) -> None:
    """`batches` are parsed rows, and which of them are usable."""
    batches = iter(batches)
    for number, first in zip(count(), batches):
        counter, writer = IdCounter(), None
        with explaining_full_cache(), pa.OSFile(str(folder / f"rows-{number}.arrow"), "wb") as file:
            for rows, usable in chain([first], batches):
                rows = encoder.counted(rows, counter).append_column(_USABLE, pa.array(usable))
                writer = writer or pa.ipc.new_stream(file, rows.schema)
                writer.write_batch(rows)
                if len(counter) >= SEGMENT_IDS or file.tell() + counter.text_bytes >= _SEGMENT_BYTES:
                    break
            ids = counter.in_order()
            with pa.ipc.new_stream(str(folder / f"ids-{number}.arrow"), ids.schema) as writer:
                writer.write_batch(ids)


def segments_in(folder: Path) -> list[Segment]:
    return [Segment(folder, number) for number in range(len(list(folder.glob("ids-*"))))]


@contextmanager
def parsed_segments(source: Source, encoder: Encoder, team: Team) -> Iterator[list[Segment]]:
    """This worker's share of the rows. `source` is told of the bad rows and the columns of them all."""
    is_divisible = source.rows is None and source._share is None
    parts: Sequence[Any] = divided(source.paths, team.gathered, team.rank, team.size) if is_divisible else [None]
    own = [parts[number] for number in (share_of(parts, team.rank, team.size) if is_divisible else [0])]
    is_kept, cache = len(parts) > 1 and not source.scoring, Cache()
    with ExitStack() as stack:
        if is_kept:
            how = [source.purpose, bool(source.part), source.bad_rows.skip, repr(source.options), read_options()]
            identity = ["parts", __version__, source.paths, fingerprint_of(encoder, {}), how]
            root = cache.entry(identity, f"the finished parts of {source.name}", lambda _: {}, checked=False)[0]
        else:
            root = stack.enter_context(temporary_folder())
        folders, summaries, reused = [], [], 0
        try:
            with team.agreeing(HoldsCodes):
                for part in own:
                    folders.append(folder := root / key_of(_stamp_of(part)))
                    with cache.locked(folder.name) if is_kept else nullcontext():  # another job may pack the same files
                        reused += (summary := _finished(folder)) is not None
                        if summary is None:
                            summary = _parse(source, part, encoder, folder, is_kept=is_kept)
                            summary |= {} if team.rank else {"notices": []}  # the user has seen these
                    summaries.append(summary)
        except HoldsCodes:  # the rows will be parsed in another way
            cache.discard(root)
            raise
        conclude(source, encoder.reader, list(chain(*team.gathered(summaries))))
        if reused := sum(team.gathered(reused)):
            say_progress(f"{reused} of {len(parts)} parts were parsed by an earlier start")
        yield [segment for folder in folders for segment in segments_in(folder)]
        cache.discard(root)


def _stamp_of(part: Pieces | None) -> Any:
    """What changes if the part's rows do. No program can set a file's `ctime`."""

    def stamp(file: Any) -> Any:
        if not isinstance(file, Path):
            return file
        status = file.stat()
        return [file, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    return [[each.number, each.span, *map(stamp, each.listed)] for each in part or ()]


def _finished(folder: Path) -> dict[str, Any] | None:
    """A part's summary, unless the part is absent or damaged."""
    with suppress(OSError, ValueError, KeyError, TypeError, JaglineError):
        summary = json.loads((folder / _SUMMARY).read_bytes())
        if all(checksum(folder / name) == digest for name, digest in summary["files"].items()):
            return summary
    return None


def _parse(source: Source, pieces: Pieces | None, encoder: Encoder, folder: Path, *, is_kept: bool) -> dict[str, Any]:
    part, found = source._of(pieces), 0

    def batches() -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        nonlocal found
        for chunk, columns in encoder.reader.parsed(part):
            found += int(chunk.usable.sum())
            yield pa.record_batch(columns), chunk.usable

    with staged_folder(folder) as staging, recording_notices() as notices:
        with closing(prefetched(batches(), 1)) as ahead:
            write_segments(staging, encoder, ahead)
        summary = summary_of(part, found) | {"notices": list(map(list, notices))}
        with explaining_full_cache():
            if is_kept:
                files = {name: checksum(staging / name) for name in files_in(staging)}
                (staging / _SUMMARY).write_text(json.dumps(summary | {"files": files}))
                Cache().count(staging)
    return summary


def summary_of(part: Source, found: int) -> dict[str, Any]:
    """What reading a part has shown, as JSON values. `found` is the number of its usable rows."""
    bad_rows, columns = part.bad_rows, part.training_columns.seen
    return {"found": found, "bad": [bad_rows.count, bad_rows.examples], "columns": columns, "matches": part._matches}


def conclude(source: Source, reader: RowReader, summaries: Sequence[dict[str, Any]]) -> None:
    """Tell `source` and the user what reading it whole would have, from the summaries of all its parts in order."""
    matches = [Matches(each) for each in reader.schema.joins]
    for summary in summaries:
        say_again(Notice(*notice) for notice in summary.get("notices", ()))
        source.bad_rows._merge(*summary["bad"])
        if summary["columns"] and not source.scoring:
            source.training_columns.note(*map(set, summary["columns"]))
        for total, counts in zip(matches, summary["matches"], strict=False):
            total.add(*counts)
    for total in matches:
        total.report(source)
    if not any(summary["found"] for summary in summaries):
        raise no_rows(source, source.bad_rows)
