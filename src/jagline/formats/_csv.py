"""CSV, TSV and other separated text, as columns of strings.

A block whose lines are all regular rows goes to a kernel or, with quotes, to pyarrow. Neither can say on which line a
row starts, so a block with a cell of several lines, a stray quote or a bad row goes to Python's csv module.
"""

import csv
import re
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jagline.formats._cells import Mark, is_number, line_ends, split_lines, string_buffers, trimmed
from jagline.formats._chunk import TYPE_SUFFIX, BadRows, Chunk, column_key
from jagline.formats._input_file import MAX_LINE_BYTES, Block, FirstLines, InputFile, blocks, row_blocks
from jagline.util._errors import JaglineError
from jagline.util._jit import byte_mask, copy_bytes, kernel, lowest_bit, pointer
from jagline.util._messages import say_once

_BLOCKS_AHEAD = 2
_NO_LINES = np.empty(0, np.int64)
_LEAST_QUOTED_ROW = len('"a"\n')


@dataclass(frozen=True, kw_only=True)
class CsvLayout:
    """Where the cells and rows of a separated text file are, as `find_layout` finds it."""

    separator: str
    names: list[str]
    has_header: bool
    least_cells: int
    """The fewest cells in a row. Rows may leave out the empty cells at the end of a header."""
    first_line: int
    marks: dict[str, Mark]
    subheaders: Sequence[list[str]] = ()
    """The rows of types or units under the header."""
    fits_most_rows: bool = True
    """If most rows do not fit, the layout is wrong, and skipping bad rows is no remedy."""

    def fits(self, cells: list[str]) -> bool:
        return len(cells) >= self.least_cells and not any(cells[len(self.names) :])


class _Rows(NamedTuple):
    columns: list[pa.Array]
    lines: np.ndarray
    empty_lines: np.ndarray
    """The lines of separators alone, which are not among the rows."""


def read_csv(
    file: InputFile, layout: CsvLayout, bad_rows: BadRows, block_bytes: int, *, keep_empty_rows: bool
) -> Iterator[Chunk]:
    found = _rows(file, layout, bad_rows, block_bytes)
    if len(layout.names) > 1 and layout.has_header and not all(map(is_number, layout.names)):
        found = _without_headers(file.name, found, layout)
    for rows in _with_empty_rows(found) if keep_empty_rows else found:
        if len(rows.lines):
            yield Chunk(
                file=file.name,
                format="csv",
                columns={
                    name: _split_lists(name, cells) for name, cells in zip(layout.names, rows.columns, strict=True)
                },
                lines=rows.lines,
                bad_rows=bad_rows,
                has_header=layout.has_header,
                decimal_marks=layout.marks,
            )


def _without_headers(name: str, found: Iterator[_Rows], layout: CsvLayout) -> Iterator[_Rows]:
    """The rows without the header lines of joined files, or the rows of types or units under those."""
    names, told = [column_key(name) for name in layout.names], False
    cells = [*layout.names, *chain(*layout.subheaders)]
    spellings = pa.array({"", *cells, *(case(cell) for cell in cells for case in (str.lower, str.upper, str.title))})
    for rows in found:
        suspects, headers = np.arange(len(rows.lines)), []
        for column in rows.columns:
            if len(suspects):
                left = column if len(suspects) == len(column) else column.take(suspects)
                suspects = suspects[pc.is_in(left, spellings).to_numpy(zero_copy_only=False)]
        for row in suspects.tolist():
            cells = [column[row].as_py() for column in rows.columns]
            keys = [column_key(cell or f"column_{number}") for number, cell in enumerate(cells, 1)]
            if keys == names or cells in layout.subheaders:
                headers.append(row)
            elif sorted(keys) == sorted(names):
                raise JaglineError(
                    f"{name}, line {rows.lines[row]}: the header comes again with its columns in another order, so "
                    "the file was joined from parts that differ; give the parts as separate files"
                )
        if headers:
            if not told:
                say_once(
                    f"{name} repeats its header, first on line {rows.lines[headers[0]]}; such lines are skipped",
                    topic="headers",
                )
            kept, told = np.delete(np.arange(len(rows.lines)), headers), True
            rows = _Rows([column.take(kept) for column in rows.columns], rows.lines[kept], rows.empty_lines)
        yield rows


def _split_lists(name: str, cells: pa.Array) -> pa.Array:
    """The column, as lists if RecBole's header says so: `tags:token_seq` has items between spaces."""
    suffix = TYPE_SUFFIX.search(name)
    return pc.utf8_split_whitespace(cells) if suffix and suffix["is_list"] else cells


def _with_empty_rows(found: Iterator[_Rows]) -> Iterator[_Rows]:
    """Lines of separators alone become rows once a filled row follows, so those at the file's end never do."""
    waiting: list[np.ndarray] = []
    for columns, lines, empty_lines in found:
        if len(lines):
            for earlier in waiting:
                yield _Rows([pa.repeat("", len(earlier))] * len(columns), earlier, _NO_LINES)
            waiting.clear()
            between, empty_lines = np.split(empty_lines, [np.searchsorted(empty_lines, lines[-1])])
            if len(between):
                lines, filled_count = np.concatenate([lines, between]), len(lines)
                order = np.argsort(lines)
                sources = pa.array(order, mask=order >= filled_count)
                columns, lines = [cells.take(sources).fill_null("") for cells in columns], lines[order]
            yield _Rows(columns, lines, _NO_LINES)
        if len(empty_lines):
            waiting.append(empty_lines)


def _lines_with_cells(data: bytes, separator: str) -> np.ndarray:
    """Which lines have a separator or a quote. Among lines without text, those are the rows of empty cells."""
    if separator == WHITE_SPACE or not (separator.encode() in data or b'"' in data):
        return _NO_LINES
    pattern = '"|' + "".join(f"\\x{ord(character):02x}" for character in separator)
    return np.flatnonzero(pc.match_substring_regex(split_lines(data), pattern).to_numpy(zero_copy_only=False))


def require_no_rows(file: InputFile, sample: FirstLines) -> None:
    """Refuse a file whose first lines are empty rows if filled ones follow, since those would be lost."""
    for block in _from_line(sample.first_line + len(sample.lines), blocks(file)):
        if block.data.translate(None, EMPTY_ROW_CHARACTERS.encode()).decode().strip():
            raise JaglineError(
                f"{file.name} starts with {len(sample.lines):,} or more rows of empty cells, "
                "so its layout cannot be found; remove them"
            )


def _rows(file: InputFile, layout: CsvLayout, bad_rows: BadRows, block_bytes: int) -> Iterator[_Rows]:
    irregular = _IrregularRows(file.name, layout, bad_rows)
    ahead: deque[tuple[Block, Future[_Rows | None]]] = deque()

    def oldest() -> _Rows:
        block, regular = ahead.popleft()
        return (None if irregular.waiting else regular.result()) or irregular.read(block)

    # Both parsers release the GIL, so the next blocks are parsed while the caller works on this one.
    parsers = ThreadPoolExecutor(_BLOCKS_AHEAD, "jagline-csv")
    try:
        for block in _from_line(layout.first_line, row_blocks(file, block_bytes)):
            ahead.append((block, parsers.submit(_regular_rows, block, layout)))
            if len(ahead) > _BLOCKS_AHEAD:
                yield oldest()
        while ahead:
            yield oldest()
    finally:
        parsers.shutdown(wait=False, cancel_futures=True)
    if irregular.waiting and file._span and not file._span.is_last:
        raise JaglineError(
            f"{file.name} has stray quotes and cells of several lines, so it cannot be read in blocks; compress it"
        )
    yield irregular.split(more=False)


def _from_line(line: int, all_blocks: Iterator[Block]) -> Iterator[Block]:
    for block in all_blocks:
        if (above := line - block.first_line) <= 0:
            yield block
        elif above < block.line_count:
            yield Block(line, block.line_count - above, block.data[line_ends(block.data)[above - 1] :])


def _regular_rows(block: Block, layout: CsvLayout) -> _Rows | None:
    """The block's rows, or None unless each line is one row of the right width."""
    if layout.separator in _UNQUOTED_SEPARATORS:
        columns = _unquoted_cells(block.data, layout)
    elif b'"' in block.data:
        if len(block.data) < block.line_count * max(len(layout.names), _LEAST_QUOTED_ROW):
            return None  # mostly blank lines, each of which pyarrow would fill to the table's width
        columns = _quoted_cells(block.data, layout)
    else:
        columns = split_cells(block.data, block.line_count, layout.separator, len(layout.names))
    if columns is None:
        return None
    columns = list(map(trimmed, columns))
    lines = np.arange(block.first_line, block.first_line + block.line_count)
    filled = np.zeros(len(lines), bool)
    for column in columns:
        filled |= np.diff(string_buffers(column)[0]) > 0
        if filled.all():
            return _Rows(columns, lines, _NO_LINES)
    with_cells = _lines_with_cells(block.data, layout.separator)
    return _Rows([column.filter(filled) for column in columns], lines[filled], lines[with_cells[~filled[with_cells]]])


def _unquoted_cells(data: bytes, layout: CsvLayout) -> list[pa.Array] | None:
    lines = pc.utf8_trim_whitespace(split_lines(data))
    is_spaced = layout.separator == WHITE_SPACE
    rows = pc.utf8_split_whitespace(lines) if is_spaced else pc.split_pattern(lines, layout.separator)
    if (pc.list_value_length(rows).to_numpy() != len(layout.names)).any():
        return None
    return [pc.list_element(rows, index) for index in range(len(layout.names))]


def _quoted_cells(data: bytes, layout: CsvLayout) -> list[pa.Array] | None:
    separator = f"\\x{ord(layout.separator):02x}"
    cell = f'("([^"]|"")*"|[^"{separator}]*)'
    if not pc.all(pc.match_substring_regex(split_lines(data), f"^{cell}({separator}{cell})*\n$")).as_py():
        return None
    names = [str(index) for index in range(len(layout.names))]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            pyarrow.csv.ParseOptions(delimiter=layout.separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table]


class _IrregularRows:
    """Reads record by record, keeping the lines of one whose quote is still open at the end of a block."""

    def __init__(self, name: str, layout: CsvLayout, bad_rows: BadRows) -> None:
        self._name = name
        self._layout = layout
        self._bad_rows = bad_rows
        self._first_line = 0
        self.waiting = ""

    def read(self, block: Block) -> _Rows:
        too_long = len(self.waiting) > MAX_LINE_BYTES  # its quote has stayed open past the limit on a row's length
        if not self.waiting:
            self._first_line = block.first_line
        self.waiting += block.data.decode()
        return self.split(more=True, give_up_first=too_long)

    def split(self, *, more: bool, give_up_first: bool = False) -> _Rows:
        separator, width = self._layout.separator, len(self._layout.names)
        rows, lines, empty_lines, lines_done, done = [], [], [_NO_LINES], 0, 0
        found = records(self.waiting, separator, more=more, width=width, give_up_first=give_up_first)
        for record in found:
            cells, line = record.cells, self._first_line + record.start
            if cells is None:
                self._report(line, "a quote opens here and is not closed properly")
            elif not any(cells):
                if record.stop > record.start + 1:  # a run of such lines, which may be very long
                    empty_lines.append(line + _lines_with_cells(self.waiting[done : record.end].encode(), separator))
                elif len(cells) > 1 or '"' in self.waiting[done : record.end]:
                    empty_lines.append(np.array([line]))
            elif not self._layout.fits(cells):
                others = "the header has" if self._layout.has_header else "other rows have"
                self._report(line, f"the row has {len(cells)} cells, but {others} {width}")
            else:
                rows.append(cells[:width] + [""] * (width - len(cells)))
                lines.append(line)
            lines_done, done = record.stop, record.end
        self.waiting = self.waiting[done:]
        self._first_line += lines_done
        columns = [pa.array(cells, pa.string()) for cells in zip(*rows, strict=True)]
        return _Rows(columns, np.array(lines, np.int64), np.concatenate(empty_lines))

    def _report(self, line: int, problem: str) -> None:
        self._bad_rows.add(f"{self._name}, line {line}", problem, most_rows=not self._layout.fits_most_rows)


# --- Records one at a time, with the lines that each one takes.

SEPARATORS = ("\t", "\x01", ";", ",", "|")
"""The separators that are tried, in order of preference where two fit equally well."""
EMPTY_ROW_CHARACTERS = "".join(SEPARATORS) + ' "'
WHITE_SPACE, DOUBLE_COLON = " ", "::"
_UNQUOTED_SEPARATORS = (WHITE_SPACE, DOUBLE_COLON)
"""Between these separators, a quote is a character like any other."""

_QUOTED_TEXT = re.compile(r'(?:[^"]++|"")*+')
_ESCAPED_TEXT = r'(?:[^"\\]++|\\[\s\S])*+'
_field_limit_lock = threading.Lock()


class Record(NamedTuple):
    """Lines `start` up to `stop`, which end at the character `end`. `cells` is None if the quotes are wrong."""

    start: int
    stop: int
    end: int
    cells: list[str] | None


def records(text: str, separator: str, *, more: bool, width: int = 0, give_up_first: bool = False) -> Iterator[Record]:
    """Split whole lines into records. A run of blank rows is one record.

    With `more` to come, it ends before a record whose quote is still open. With `give_up_first`, the first record
    takes no more than one line.
    """
    start, at, has_backslashes = 0, 0, '\\"' in text
    while at < len(text):
        stop, end = start + 1, text.index("\n", at) + 1
        line = text[at : end - 1]
        cells: list[str] | None = line.split() if separator == WHITE_SPACE else line.split(separator)
        is_quoted, alone = '"' in line and separator not in _UNQUOTED_SEPARATORS, give_up_first and not start
        if is_quoted and has_backslashes and not alone and (escaped := _escaped_record(text, at, end, separator)):
            if escaped["open"] is not None and more:
                return
            if escaped["open"] is None:
                cells, is_quoted = _escaped_cells(escaped[0], separator), False
                stop, end = start + escaped[0].count("\n"), escaped.end()
        if is_quoted:
            ends = [end]
            pieces = [text[at:end]] if alone else _record_pieces(text, at, ends)
            try:
                quoted = _first_record(pieces, separator, strict=True)
                # Tab-separated files are often written without quoting, so a quote may be just a character.
                if separator != "\t" or len(quoted) == width or line.count("\t") + 1 != width:
                    cells, stop, end = quoted, stop + text.count("\n", end, ends[-1]), ends[-1]
            except csv.Error as error:
                if more and not alone and "end of data" in str(error):
                    return
                if separator != "\t":
                    cells = None if line.count('"') % 2 else _first_record([line], separator, strict=False)
        cells = cells and list(map(str.strip, cells))
        if cells is not None and not any(cells):
            after = text.rindex("\n", at, _match_end(_empty_cells(separator), text, end)) + 1
            stop, end = stop + text.count("\n", end, after), after
        yield Record(start, stop, end, cells)
        start, at = stop, end


def _escaped_record(text: str, at: int, line_end: int, separator: str) -> re.Match[str] | None:
    """A record with `\\"` for a quote inside quotes, as Spark and MySQL write it. Its last quote may be `open`.

    A line that is sound with standard quoting, such as `"C:\\data\\",1`, is never one. So each record decides for
    itself, and the first such quote may come anywhere in a file.
    """
    mark = re.escape(separator)
    standard, cell = rf'(?: *"(?:[^"]|"")*+" *|[^"\n{mark}]*+)', rf'(?:"{_ESCAPED_TEXT}"|[^"\n{mark}]*+)'
    if re.compile(rf"{standard}(?:{mark}{standard})*+\n").fullmatch(text, at, line_end):
        return None
    record = re.compile(rf'(?:{cell}{mark})*+(?:{cell}\n|(?P<open>"{_ESCAPED_TEXT}\Z))').match(text, at)
    return record if record and '\\"' in record[0] else None


def _escaped_cells(record: str, separator: str) -> list[str]:
    mark = re.escape(separator)
    cells = re.findall(rf'(?:"({_ESCAPED_TEXT})"|([^"\n{mark}]*+))[{mark}\n]', record)
    # A cell without an escaped quote keeps its backslashes, as it does in a standard line.
    return [re.sub(r'\\(["\\])', r"\1", quoted) if '"' in quoted else quoted or bare for quoted, bare in cells]


def _first_record(pieces: Iterable[str], separator: str, *, strict: bool) -> list[str]:
    # The csv module has one limit on a cell's length for the whole process, so the program's own is put back.
    with _field_limit_lock:
        previous = csv.field_size_limit(MAX_LINE_BYTES)
        try:
            return next(csv.reader(pieces, delimiter=separator, skipinitialspace=True, strict=strict))
        finally:
            csv.field_size_limit(previous)


def _record_pieces(text: str, at: int, ends: list[int]) -> Iterator[str]:
    """The line from `at` to `ends[0]`, then all lines up to each closing quote. Each piece's end is added to `ends`.

    A csv reader asks for another piece only inside quotes, so it need not be given the lines there one by one.
    """
    yield text[at : ends[0]]
    while (closing := _match_end(_QUOTED_TEXT, text, ends[-1])) < len(text):
        ends.append(text.index("\n", closing) + 1)
        yield text[ends[-2] : ends[-1]]


@cache
def _empty_cells(separator: str) -> re.Pattern[str]:
    mark = re.escape(separator)
    if separator in _UNQUOTED_SEPARATORS:
        return re.compile(rf"(?:\s++|{mark})*+")
    return re.compile(rf'(?:[\s{mark}]++|(?<=[\n{mark}])" *"(?=[\n{mark}]))*+')


def _match_end(pattern: re.Pattern[str], text: str, at: int) -> int:
    return match.end() if (match := pattern.match(text, at)) else at


def filled_records(lines: list[str], separator: str) -> Iterator[Record]:
    """The records of these lines that have a cell with text, or wrong quotes."""
    text = "\n".join([*lines, ""])
    return (row for row in records(text, separator, more=False) if row.cells is None or any(row.cells))


# --- Text without quotes, which is the bulk of a large log. pyarrow's CSV reader could split it, but packing
# Criteo-like lines (benchmarks/packing.py) then takes about twice the processor time, and more than pandas needs.

_NEWLINE = ord("\n")
_WINDOW = 64  # the bytes that `byte_mask` looks at
_SHORT = 16  # a cell up to this size is copied as this many bytes, so that no branch depends on its size
_TILE_ROWS = 64  # turned into columns together, while they are in the cache


def split_cells(data: bytes, lines: int, separator: str, width: int) -> list[pa.Array] | None:
    """The columns of `data`, which is that many whole `lines`. None unless each line has `width` cells."""
    if len(data) < lines * width:
        return None
    text, starts = np.frombuffer(data, np.uint8), np.empty(lines * width + 1 + _WINDOW, np.int32)
    if _find_cells(text, ord(separator), starts) != lines * width:
        return None
    if (text[starts[width : lines * width + 1 : width] - 1] != _NEWLINE).any():
        return None
    # Made by numpy, which asks for huge pages. Faulting small ones in would take longer than filling them.
    offsets, cells = np.empty((width, lines + 1), np.int32), np.empty(len(text) + _SHORT * (width + 1), np.uint8)
    places = _as_columns(text, starts, offsets, cells)
    return [
        pa.StringArray.from_buffers(lines, pa.py_buffer(ends), pa.py_buffer(cells[place : place + ends[-1]]))
        for ends, place in zip(offsets, places.tolist(), strict=False)
    ]


@kernel
def _find_cells(text: np.ndarray, separator: int, starts: np.ndarray) -> int:
    """Fill `starts` with where each cell starts, then the text's end. Returns the cells' number, or -1 if too many."""
    address, out, count = np.int64(text.ctypes.data), pointer(np.int64(starts.ctypes.data), np.int32), 0
    out[0] = 0
    for window in range(0, len(text), _WINDOW):
        if count + _WINDOW >= len(starts):
            return -1
        if len(text) - window >= _WINDOW:
            marks = byte_mask(address + window, separator) | byte_mask(address + window, _NEWLINE)
        else:
            marks = np.uint64(0)
            for at in range(window, len(text)):
                marks |= np.uint64(text[at] == separator or text[at] == _NEWLINE) << np.uint64(at - window)
        while marks:
            count += 1
            out[count] = window + lowest_bit(marks) + 1
            marks &= marks - np.uint64(1)
    return count


@kernel
def _as_columns(text: np.ndarray, starts: np.ndarray, offsets: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Fill each column's `offsets`, and `cells` with the bytes of all columns. Returns where each column's begin."""
    width, lines = len(offsets), offsets.shape[1] - 1
    start, sizes = pointer(np.int64(starts.ctypes.data), np.int32), np.zeros(width + 1, np.int32)
    for row in range(lines):
        for column in range(width):
            sizes[column + 1] += start[row * width + column + 1] - start[row * width + column] - 1
    places = np.full(width + 1, _SHORT, np.int64)
    for column in range(width):  # not `np.cumsum`, with which loading the cached kernel imports SciPy
        places[column + 1] += places[column] + sizes[column + 1]
    offsets[:, 0] = 0
    source, last_whole = np.int64(text.ctypes.data), len(text) - _SHORT
    for first in range(0, lines, _TILE_ROWS):
        for column in range(width):
            ends = pointer(np.int64(offsets.ctypes.data) + column * offsets.strides[0], np.int32)
            target, done = np.int64(cells.ctypes.data) + places[column], np.int64(ends[first])
            for row in range(first, min(first + _TILE_ROWS, lines)):
                at = start[row * width + column]
                size = start[row * width + column + 1] - at - 1
                if size <= _SHORT and at <= last_whole:
                    copy_bytes(target + done, source + at, _SHORT)
                else:
                    copy_bytes(target + done, source + at, size)
                done += size
                ends[row + 1] = done
    return places
