"""Rows of `index:value` entries: libsvm (and libfm), libffm, and feed rows."""

import re
from collections.abc import Iterator
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.formats._cells import shown
from jagline.formats._chunk import BadRows, Chunk
from jagline.formats._input_file import BLOCK_BYTES, MAX_ROW_ENTRIES, Block, InputFile, first_lines, row_blocks
from jagline.formats._tables import is_typed_table, refuse_vowpal_wabbit
from jagline.util._errors import JaglineError, choices
from jagline.util._jit import kernel

SparseFormat = Literal["libsvm", "libffm", "feed"]

_LIBSVM, _LIBFFM, _FEED = range(3)
_GOOD, _BAD_TOKEN, _TOO_FEW_CELLS = 1, 2, 3  # a line's status, which is 0 if it is blank
_LABEL, _GROUP, _ITEM, _FAULT = range(4)  # the spans of bytes that are noted for each line

_DIALECTS = {"libsvm": _LIBSVM, "libffm": _LIBFFM, "feed": _FEED}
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
    chunks = (_parse(file.name, block, format, bad_rows) for block in row_blocks(file, block_bytes))
    yield from file._passed_on(chunk for chunk in chunks if chunk)


def _parse(name: str, block: Block, format: SparseFormat, bad_rows: BadRows) -> Chunk:
    data = np.frombuffer(block.data, np.uint8)
    most_entries = np.count_nonzero(data == ord(":"))
    status, ends = np.zeros(block.line_count, np.int8), np.zeros(block.line_count, np.int32)
    spans = np.zeros((block.line_count, 4, 2), np.int32)
    fields, ids, values = (np.empty(most_entries, kind) for kind in (np.uint64, np.uint64, np.float64))
    _parse_rows(data, _DIALECTS[format], status, spans, ends, fields, ids, values)

    good, bad = np.flatnonzero(status == _GOOD), np.flatnonzero(status > _GOOD)
    form = "field:index:value" if format == "libffm" else "index:value"
    for line in bad.tolist():
        token = block.data[slice(*spans[line, _FAULT])].decode()
        problem = f"{shown(token)} is not {form}, with an index from 0 to 2^64-1 and a finite value"
        if status[line] == _TOO_FEW_CELLS:
            problem = "a feed row starts with a label, a number, a user and a document, separated by tabs"
        bad_rows.add(f"{name}, line {block.first_line + line}", problem, most_rows=len(bad) > len(good))
    offsets = np.concatenate([[0], ends[good]]).astype(np.int32)
    texts = {"label": _LABEL, "group": _GROUP, "item": _ITEM}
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


def _gather_text(data: np.ndarray, spans: np.ndarray) -> pa.Array:
    lengths = spans[:, 1] - spans[:, 0]
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    text = data[np.repeat(spans[:, 0] - offsets[:-1], lengths) + np.arange(offsets[-1])]
    return pc.utf8_trim_whitespace(pa.StringArray.from_buffers(len(spans), pa.py_buffer(offsets), pa.py_buffer(text)))


# --- The compiled parser. Every line that it is given ends in LF.


_TAB, _LF, _SPACE, _HASH, _PLUS, _MINUS, _POINT, _ZERO, _NINE, _COLON = b"\t\n #+-.09:"
_LOWER_D, _LOWER_E, _UPPER_E, _LOWER_I, _LOWER_Q = b"deEiq"
_TENTH_OF_LARGEST, _LAST_DIGIT_OF_LARGEST = map(np.uint64, divmod(2**64 - 1, 10))
_POWERS_OF_TEN = np.array([float(f"1e{power}") for power in range(309)])


@kernel
def _read_id(data: np.ndarray, at: int) -> tuple[np.uint64, int]:
    """An unsigned 64-bit number and the position after its colon, which is -1 if there is no such thing."""
    number, start = np.uint64(0), at
    while _ZERO <= data[at] <= _NINE:
        digit = np.uint64(data[at] - _ZERO)
        if number > _TENTH_OF_LARGEST or (number == _TENTH_OF_LARGEST and digit > _LAST_DIGIT_OF_LARGEST):
            return number, -1
        number = number * np.uint64(10) + digit
        at += 1
    return number, at + 1 if at > start and data[at] == _COLON else -1


@kernel
def _read_value(data: np.ndarray, at: int) -> tuple[float, int]:
    """A finite decimal number and the position after it, which is -1 if there is none."""
    sign = -1.0 if data[at] == _MINUS else 1.0
    if data[at] == _MINUS or data[at] == _PLUS:
        at += 1
    mantissa, power, digits, in_fraction = 0, 0, 0, False
    while _ZERO <= data[at] <= _NINE or (data[at] == _POINT and not in_fraction):
        if data[at] == _POINT:
            in_fraction = True
        elif mantissa < 10**17:
            mantissa = mantissa * 10 + (int(data[at]) - _ZERO)
            power -= in_fraction
            digits += 1
        else:
            power += not in_fraction
        at += 1
    if digits and (data[at] == _LOWER_E or data[at] == _UPPER_E):
        direction = -1 if data[at + 1] == _MINUS else 1
        at += 2 if data[at + 1] == _MINUS or data[at + 1] == _PLUS else 1
        exponent, digits = 0, 0
        while _ZERO <= data[at] <= _NINE:
            exponent = min(exponent * 10 + (int(data[at]) - _ZERO), 10**9)
            digits += 1
            at += 1
        power += direction * exponent
    if mantissa == 0 or power < -308:
        value = 0.0
    elif power > 308:
        value = np.inf
    else:
        value = mantissa * _POWERS_OF_TEN[power] if power >= 0 else mantissa / _POWERS_OF_TEN[-power]
    return sign * value, at if digits and value < np.inf else -1


@kernel
def _ends_token(byte: int) -> bool:
    return byte in (_SPACE, _TAB, _LF, _HASH)


@kernel
def _token_end(data: np.ndarray, at: int) -> int:
    while not _ends_token(data[at]):
        at += 1
    return at


@kernel
def _skip_blanks(data: np.ndarray, at: int) -> int:
    while data[at] == _SPACE or data[at] == _TAB:
        at += 1
    return at


@kernel
def _read_label_and_query(data: np.ndarray, at: int, spans: np.ndarray) -> int:
    end = at
    while not _ends_token(data[end]) and data[end] != _COLON:
        end += 1
    if data[end] != _COLON:
        spans[_LABEL, 0], spans[_LABEL, 1] = at, end
        at = _skip_blanks(data, end)
    if data[at] == _LOWER_Q and data[at + 1] == _LOWER_I and data[at + 2] == _LOWER_D and data[at + 3] == _COLON:
        end = _token_end(data, at)
        spans[_GROUP, 0], spans[_GROUP, 1] = at + 4, end
        return end
    return at


@kernel
def _read_feed_cells(data: np.ndarray, at: int, spans: np.ndarray) -> int:
    """Note the label, user and document of a feed row. Without a label, its fourth cell is already a feature."""
    starts = np.empty(5, np.int64)
    for cell in range(4):
        starts[cell] = at
        while data[at] != _TAB and data[at] != _LF:
            at += 1
        if data[at] == _LF and cell < 3:
            return -1
        at += 1
    starts[4] = at
    after = _read_id(data, starts[3])[1]
    first = 0 if after >= 0 and _read_value(data, after)[1] == at - 1 else 1
    if first:
        spans[_LABEL, 0], spans[_LABEL, 1] = starts[0], starts[1] - 1
    spans[_GROUP, 0], spans[_GROUP, 1] = starts[first + 1], starts[first + 2] - 1
    spans[_ITEM, 0], spans[_ITEM, 1] = starts[first + 2], starts[first + 3] - 1
    return starts[first + 3] - 1


@kernel
def _parse_rows(
    data: np.ndarray,
    dialect: int,
    status: np.ndarray,
    spans: np.ndarray,
    ends: np.ndarray,
    fields: np.ndarray,
    ids: np.ndarray,
    values: np.ndarray,
) -> None:
    """Fill, for each line, its `status`, the byte `spans` of its text cells and where its entries end."""
    at, count = 0, 0
    for line in range(len(status)):
        first_entry, start = count, at
        at = _skip_blanks(data, at)
        if data[at] != _LF and data[at] != _HASH:
            status[line] = _GOOD
            if dialect == _FEED:
                at = _read_feed_cells(data, start, spans[line])
            else:
                at = _read_label_and_query(data, at, spans[line])
            if at < 0:
                status[line], at = _TOO_FEW_CELLS, start
        while status[line] == _GOOD:
            at = _skip_blanks(data, at)
            if data[at] == _LF or data[at] == _HASH:
                break
            field, index, value, after = np.uint64(0), np.uint64(0), 0.0, at
            if dialect == _LIBFFM:
                field, after = _read_id(data, after)
            if after >= 0:
                index, after = _read_id(data, after)
            if after >= 0:
                value, after = _read_value(data, after)
            if after < 0 or not _ends_token(data[after]):
                status[line], count = _BAD_TOKEN, first_entry
                spans[line, _FAULT, 0], spans[line, _FAULT, 1] = at, _token_end(data, at)
            else:
                fields[count], ids[count], values[count] = field, index, value
                count, at = count + 1, after
        ends[line] = count
        while data[at] != _LF:
            at += 1
        at += 1
