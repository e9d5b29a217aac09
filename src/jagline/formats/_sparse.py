"""Rows of `index:value` entries: libsvm (and libfm), libffm, and feed rows."""

import re
from collections.abc import Iterator
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.formats import _sparse_kernel as parser
from jagline.formats._chunk import BadRows, Chunk
from jagline.formats._input_file import InputFile, blocks, first_lines
from jagline.formats._limits import MAX_ROW_ENTRIES
from jagline.formats._other_formats import refuse_vowpal_wabbit
from jagline.formats._strings import shown
from jagline.formats._tables import is_typed_table
from jagline.formats._text import BLOCK_BYTES, Block
from jagline.util._errors import JaglineError, choices

SparseFormat = Literal["libsvm", "libffm", "feed"]

_DIALECTS = {"libsvm": parser.LIBSVM, "libffm": parser.LIBFFM, "feed": parser.FEED}
_START = r"\s*([^\s:,;]+\s+)?(qid:\S+\s+)?"
_VALUE = r"[^\s:,;|]+"
_LINE_STARTS: dict[SparseFormat, re.Pattern[str]] = {
    "libsvm": re.compile(rf"{_START}\d+:{_VALUE}(\s+\d+:|\s*(#|$))"),
    "libffm": re.compile(rf"{_START}\d+:\d+:{_VALUE}(\s+\d+:|\s*(#|$))"),
    "feed": re.compile(rf"([^\t]*\t){{3,4}}\d+:{_VALUE}(\t\d+:|\s*$)"),
}


def sparse_format(file: InputFile) -> SparseFormat | None:
    """Which of the formats most of the file's first lines have, if any. Vowpal Wabbit's is an error."""
    if is_typed_table(file):
        return None
    sample = first_lines(file)
    refuse_vowpal_wabbit(file.name, sample)
    lines = [line for line in sample.lines if line.strip() and not line.lstrip().startswith("#")]
    # A table may well have a last column of times such as 12:30, but then its header gives it away.
    if not lines or (
        ":" not in lines[0] and len(re.findall(r"(^|\t)[^\W\d]", lines[0])) > 1 + lines[0].count("\t") / 2
    ):
        return None
    lines = [line for line in lines if len(line.split(maxsplit=1)) > 1 or ":" in line][:100]  # a label alone fits all
    for name, pattern in _LINE_STARTS.items():
        if lines and 2 * sum(bool(pattern.match(line)) for line in lines) >= len(lines):
            return name
    return None


def read_sparse(
    file: InputFile, format: SparseFormat, *, bad_rows: BadRows | None = None, block_bytes: int = BLOCK_BYTES
) -> Iterator[Chunk]:
    """The rows of a file in one of these formats, where `#` starts a comment and the label may be left out:

        libsvm   1 qid:7 3:1 17:0.25
        libffm   1 0:3:1 4:17:0.25
        feed     1<TAB>42<TAB>user<TAB>document<TAB>3:1<TAB>17:0.25

    The columns are the strings `label`, `group` (the query or the user) and `item` (the document), empty where a row
    has none, and the lists `index` (uint64), `field` (uint64; 0 except in libffm) and `value` (float64).
    """
    if format not in _DIALECTS:
        raise JaglineError(f"there is no sparse format {format!r}; {choices(format, _DIALECTS)}")
    bad_rows = bad_rows or BadRows()
    refuse_vowpal_wabbit(file.name, first_lines(file))
    chunks = (_parse(file.name, block, format, bad_rows) for block in blocks(file, block_bytes))
    yield from file._passed_on(chunk for chunk in chunks if chunk)


def _parse(name: str, block: Block, format: SparseFormat, bad_rows: BadRows) -> Chunk:
    data = np.frombuffer(block.data, np.uint8)
    most_entries = np.count_nonzero(data == ord(":"))
    status, ends = np.zeros(block.line_count, np.int8), np.zeros(block.line_count, np.int32)
    spans = np.zeros((block.line_count, 4, 2), np.int32)
    fields, ids, values = (np.empty(most_entries, kind) for kind in (np.uint64, np.uint64, np.float64))
    parser.parse_rows(data, _DIALECTS[format], status, spans, ends, fields, ids, values)

    good, bad = np.flatnonzero(status == parser.GOOD), np.flatnonzero(status > parser.GOOD)
    for line in bad.tolist():
        token = block.data[slice(*spans[line, parser.FAULT])].decode()
        problem = _problem(format, status[line], token)
        bad_rows.add(f"{name}, line {block.first_line + line}", problem, most_rows=len(bad) > len(good))
    offsets = np.concatenate([[0], ends[good]]).astype(np.int32)
    texts = {"label": parser.LABEL, "group": parser.GROUP, "item": parser.ITEM}
    lists = {"index": ids, "field": fields, "value": values}
    columns = {column: _gather_text(data, spans[good, which]) for column, which in texts.items()}
    columns |= {column: pa.ListArray.from_arrays(offsets, flat[: offsets[-1]]) for column, flat in lists.items()}
    chunk = Chunk(file=name, format=format, columns=columns, lines=good + block.first_line, bad_rows=bad_rows)
    lengths = np.diff(offsets)
    chunk.reject(
        lengths > MAX_ROW_ENTRIES,
        lambda row: f"the row has {lengths[row]:,} entries, and the limit is {MAX_ROW_ENTRIES:,}",
    )
    return chunk


def _problem(format: SparseFormat, status: int, token: str) -> str:
    if status == parser.TOO_FEW_CELLS:
        return "a feed row starts with a label, a number, a user and a document, separated by tabs"
    form = "field:index:value" if format == "libffm" else "index:value"
    return f"{shown(token)} is not {form}, with an index from 0 to 2^64-1 and a finite value"


def _gather_text(data: np.ndarray, spans: np.ndarray) -> pa.Array:
    lengths = spans[:, 1] - spans[:, 0]
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    text = data[np.repeat(spans[:, 0] - offsets[:-1], lengths) + np.arange(offsets[-1])]
    return pc.utf8_trim_whitespace(pa.StringArray.from_buffers(len(spans), pa.py_buffer(offsets), pa.py_buffer(text)))
