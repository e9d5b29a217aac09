"""Cutting input into parts for workers: by file, by a Parquet file's row groups, or by blocks of plain text.

The parts depend on the files alone, so that no result depends on the number of workers.
"""

import codecs
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jagline.formats._arrow import arrow_format, scan_lists
from jagline.formats._cells import line_count
from jagline.formats._csv import EMPTY_ROW_CHARACTERS
from jagline.formats._input_file import MAX_LINE_BYTES, SEVEN_BIT, InputFile, Span, first_lines, span_bytes
from jagline.formats._paths import Listed, Paths, input_files, list_files
from jagline.formats._tables import is_typed_table, text_kind
from jagline.util._errors import JaglineError
from jagline.util._files import explaining_os_errors

LEAST_BYTES, _MOST_BYTES = 64 << 20, 256 << 20  # of a part, unless it is all the input, or a file that cannot be cut
_PARTS = 24  # within those bounds, since 2, 3, 4, 6 and 8 workers can share that many evenly
_COMPRESSED, _USUAL_RATIO = (".gz", ".zst", ".bz2", ".xz", ".zip", ".tgz", ".parquet", ".parq", ".pq"), 4


class Piece(NamedTuple):
    """A file, or a span of it. `number` is its place among the input's files, and `size` about its bytes as text."""

    number: int
    listed: Listed
    size: int
    span: Span | None = None


Pieces = tuple[Piece, ...]


def divided(
    paths: Paths,
    gathered: Callable[[Any], list[Any]] = lambda own: [own],
    rank: int = 0,
    workers: int = 1,
    *,
    least_bytes: int | None = None,
) -> list[Pieces]:
    """The input as parts, in order. Every worker calls this, and looks at its share of the blocks.

    Args:
        gathered: Gives every worker's value, in order of rank.
    """
    files = whole_files(paths)
    size = max(least_bytes or LEAST_BYTES, min(sum(file.size for file in files) // _PARTS, _MOST_BYTES))
    drafts = [piece for file in files for piece in _cut(file, size)]
    own = [_lines_in(drafts[number]) for number in share_of([(each,) for each in drafts], rank, workers)]
    sent = gathered([own, [piece.size for piece in drafts]])
    if any(sizes != sent[0][1] for _, sizes in sent):
        raise JaglineError("the workers find different input files at the same paths; give them all the same files")
    by_file: list[list[tuple[Piece, int | None]]] = [[] for _ in files]
    for piece, lines in zip(drafts, (lines for some, _ in sent for lines in some), strict=True):
        by_file[piece.number].append((piece, lines))
    parts: list[Pieces] = []
    for piece in (piece for file, found in zip(files, by_file, strict=True) for piece in _numbered(file, found)):
        if parts and sum(each.size for each in parts[-1]) + piece.size / 2 < size:
            parts[-1] += (piece,)
        else:
            parts.append((piece,))
    return parts


def whole_files(paths: Paths) -> list[Piece]:
    pieces = []
    for number, listed in enumerate(list_files(paths)):
        with explaining_os_errors(f"read {listed.file}"):
            size = listed.file.stat().st_size if isinstance(listed.file, Path) else listed.file.size
        pieces.append(Piece(number, listed, size * (_USUAL_RATIO if listed.file.name.endswith(_COMPRESSED) else 1)))
    return pieces


def share_of(parts: Sequence[Pieces], rank: int, workers: int) -> range:
    """A worker's parts: those with their middles in its share of the bytes. Of sizes 5, 1, 1, 3, two get 1 and 3."""
    sizes = np.array([sum(piece.size for piece in part) + 1 for part in parts])
    owners = (np.cumsum(sizes) - sizes / 2) * workers // sizes.sum()
    if len(parts) <= workers:
        owners = np.arange(len(parts))
    return range(*np.searchsorted(owners, [rank, rank + 1]).tolist())


def _cut(file: Piece, size: int) -> list[Piece]:
    """The file's pieces, if `_lines_in` finds no fault with them. Their spans lack the number of their first line."""
    path, count = file.listed.file, round(file.size / size)
    if count > 1 and isinstance(path, Path) and file.listed.query is None:
        with suppress(JaglineError, OSError, ValueError, pa.ArrowException):  # reading it whole will tell what is wrong
            stored = next(input_files([path]))
            if arrow_format(stored) == "parquet" and _is_plain(stored, path):
                groups = pq.read_metadata(path).num_row_groups
                ends = sorted({groups * number // count for number in range(count + 1)})
            else:
                ends = _line_starts(stored, path, count)
            if len(ends) > 2:
                spans = (Span(start, stop, 1, stop == ends[-1]) for start, stop in pairwise(ends))
                return [
                    file._replace(size=file.size * (span.stop - span.start) // ends[-1], span=span) for span in spans
                ]
    return [file]


def _is_plain(file: InputFile, path: Path) -> bool:
    """Whether it is neither compressed nor the member of an archive."""
    with file.open() as stream:
        return stream.seekable() and file.name == str(path)


def _line_starts(file: InputFile, path: Path, count: int) -> list[int]:
    """Where text can be cut: after a filled line, since empty rows count only if a filled one follows.

    JSON is not cut, as the order and the presence of its keys are judged over a whole file.
    """
    if not _is_plain(file, path) or is_typed_table(file) or text_kind(file.name, first_lines(file)) != "separated":
        return []
    with path.open("rb") as stream:
        size = stream.seek(0, os.SEEK_END)
        starts = {0, size}
        for number in range(1, count):
            stream.seek(size * number // count)
            line = stream.readline(MAX_LINE_BYTES).endswith(b"\n") and stream.readline(MAX_LINE_BYTES)
            if line and line.endswith(b"\n") and line.translate(None, EMPTY_ROW_CHARACTERS.encode()).strip():
                starts.add(stream.tell())
    return sorted(starts)


def _lines_in(piece: Piece) -> int | None:
    """A span's lines, or in Parquet its rows. None if the file can be read rightly only from its start."""
    if (span := piece.span) is None:
        return None
    with suppress(JaglineError, OSError, ValueError, pa.ArrowException):
        file = next(input_files(str(piece.listed.file)))
        if arrow_format(file):
            with file.open() as stream:
                metadata = pq.read_metadata(stream)
                if not span.start:
                    scan_lists(stream, metadata)
            return sum(metadata.row_group(group).num_rows for group in range(span.start, span.stop))
        if not (file.encoding or "").startswith(SEVEN_BIT):
            return _plain_lines(span_bytes(file, span))
    return None


def _plain_lines(blocks: Iterator[bytes]) -> int | None:
    """The number of lines, if they are UTF-8 and no quoted cell goes on to another line."""
    lines, is_open, last, decoder = 0, 0, b"", codecs.getincrementaldecoder("utf-8")()
    for block in blocks:
        if not block.isascii() or last > b"\x7f":
            decoder.decode(block)
        if b"\0" in block:
            return None
        if is_open or b'"' in block:
            text = np.frombuffer(block, np.uint8)
            quotes = np.flatnonzero(text == ord('"'))
            if b'\\"' in last + block or ((np.searchsorted(quotes, np.flatnonzero(text == 10)) + is_open) % 2).any():
                return None
            is_open = (is_open + len(quotes)) % 2
        lines, last = lines + line_count(block), block[-1:]
    decoder.decode(b"", final=True)
    return lines


def _numbered(file: Piece, found: list[tuple[Piece, Any]]) -> list[Piece]:
    """The pieces with the numbers of their first lines, or the whole file if one could not be counted."""
    if any(lines is None for _, lines in found):
        return [file]
    firsts = accumulate((lines for _, lines in found), initial=1)
    return [
        piece._replace(span=piece.span and piece.span._replace(first_line=first))
        for (piece, _), first in zip(found, firsts, strict=False)
    ]
