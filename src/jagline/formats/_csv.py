"""CSV, TSV and other separated text, as columns of strings.

A block whose lines are all regular rows goes to a kernel or, with quotes, to pyarrow. Neither can say on which line a
row starts, so a block with a cell of several lines, a stray quote or a bad row goes to Python's csv module.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jagline.formats._chunk import TYPE_SUFFIX, BadRows, Chunk, column_key
from jagline.formats._csv_kernel import split_cells
from jagline.formats._csv_layout import EMPTY_ROW_CHARACTERS, Layout
from jagline.formats._csv_records import UNQUOTED_SEPARATORS, WHITE_SPACE, records
from jagline.formats._input_file import FirstLines, InputFile, blocks
from jagline.formats._limits import MAX_LINE_BYTES
from jagline.formats._numbers import is_number
from jagline.formats._strings import line_ends, split_lines, string_buffers
from jagline.formats._text import Block
from jagline.util._errors import JaglineError
from jagline.util._messages import say_once

_BLOCKS_AHEAD = 2
_NO_LINES = np.empty(0, np.int64)
_LEAST_QUOTED_ROW = len('"a"\n')


class _Rows(NamedTuple):
    columns: list[pa.Array]
    lines: np.ndarray
    empty_lines: np.ndarray
    """The lines of separators alone, which are not among the rows."""


def read_csv(
    file: InputFile, layout: Layout, bad_rows: BadRows, block_bytes: int, *, keep_empty_rows: bool
) -> Iterator[Chunk]:
    found = _rows(file, layout, bad_rows, block_bytes)
    if len(layout.names) > 1 and layout.has_header and not all(map(is_number, layout.names)):
        found = _without_headers(file.name, found, layout)
    for rows in _with_empty_rows(found) if keep_empty_rows else found:
        if len(rows.lines):
            yield Chunk(
                file=file.name,
                format="csv",
                columns={name: _typed(name, cells) for name, cells in zip(layout.names, rows.columns, strict=True)},
                lines=rows.lines,
                bad_rows=bad_rows,
                has_header=layout.has_header,
                decimal_marks=layout.marks,
            )


def _without_headers(name: str, found: Iterator[_Rows], layout: Layout) -> Iterator[_Rows]:
    """Files that were joined repeat their header, and any row of types or units under it."""
    names, told = [column_key(name) for name in layout.names], False
    cells = [*layout.names, *chain(*layout.subheaders)]
    spellings = pa.array({"", *cells, *(case(cell) for cell in cells for case in (str.lower, str.upper, str.title))})
    for rows in found:
        suspects, headers = np.arange(len(rows.lines)), []
        for column in rows.columns:
            if len(suspects):
                column = column if len(suspects) == len(column) else column.take(suspects)
                suspects = suspects[pc.is_in(column, spellings).to_numpy(zero_copy_only=False)]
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


def _typed(name: str, cells: pa.Array) -> pa.Array:
    """Under a name such as `tags:token_seq`, each cell is a list of the items between its spaces."""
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
    """For a file whose first lines hold nothing: what follows them must not be lost."""
    for block in _from_line(sample.first_line + len(sample.lines), blocks(file)):
        if block.data.translate(None, EMPTY_ROW_CHARACTERS.encode()).decode().strip():
            raise JaglineError(
                f"{file.name} starts with {len(sample.lines):,} or more rows of empty cells, "
                "so its layout cannot be found; remove them"
            )


def _rows(file: InputFile, layout: Layout, bad_rows: BadRows, block_bytes: int) -> Iterator[_Rows]:
    irregular = _IrregularRows(file.name, layout, bad_rows)
    ahead: deque[tuple[Block, Future[_Rows | None]]] = deque()

    def oldest() -> _Rows:
        block, regular = ahead.popleft()
        return (None if irregular.waiting else regular.result()) or irregular.read(block)

    # Both parsers release the GIL, so the next blocks are parsed while the caller works on this one.
    parsers = ThreadPoolExecutor(_BLOCKS_AHEAD, "jagline-csv")
    try:
        for block in _from_line(layout.first_line, blocks(file, block_bytes)):
            ahead.append((block, parsers.submit(_regular_rows, block, layout)))
            if len(ahead) > _BLOCKS_AHEAD:
                yield oldest()
        while ahead:
            yield oldest()
    finally:
        parsers.shutdown(wait=False, cancel_futures=True)
    yield irregular.finish()


def _from_line(line: int, all_blocks: Iterator[Block]) -> Iterator[Block]:
    for block in all_blocks:
        if (above := line - block.first_line) <= 0:
            yield block
        elif above < block.line_count:
            yield Block(line, block.line_count - above, block.data[line_ends(block.data)[above - 1] :])


def _regular_rows(block: Block, layout: Layout) -> _Rows | None:
    """None unless each line is one row of the right width."""
    if layout.separator in UNQUOTED_SEPARATORS:
        columns = _unquoted_cells(block.data, layout)
    elif b'"' in block.data:
        if len(block.data) < block.line_count * max(len(layout.names), _LEAST_QUOTED_ROW):
            return None  # mostly blank lines, each of which pyarrow would fill to the table's width
        columns = _quoted_cells(block.data, layout)
    else:
        columns = split_cells(block.data, block.line_count, layout.separator, len(layout.names))
    if columns is None:
        return None
    columns = list(map(_trimmed, columns))
    lines = np.arange(block.first_line, block.first_line + block.line_count)
    filled = np.zeros(len(lines), bool)
    for column in columns:
        filled |= np.diff(string_buffers(column)[0]) > 0
        if filled.all():
            return _Rows(columns, lines, _NO_LINES)
    with_cells = _lines_with_cells(block.data, layout.separator)
    return _Rows([column.filter(filled) for column in columns], lines[filled], lines[with_cells[~filled[with_cells]]])


def _unquoted_cells(data: bytes, layout: Layout) -> list[pa.Array] | None:
    lines = pc.utf8_trim_whitespace(split_lines(data))
    is_spaced = layout.separator == WHITE_SPACE
    rows = pc.utf8_split_whitespace(lines) if is_spaced else pc.split_pattern(lines, layout.separator)
    if (pc.list_value_length(rows).to_numpy() != len(layout.names)).any():
        return None
    return [pc.list_element(rows, index) for index in range(len(layout.names))]


def _quoted_cells(data: bytes, layout: Layout) -> list[pa.Array] | None:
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


def _trimmed(column: pa.Array) -> pa.Array:
    data = string_buffers(column)[1]
    # As signed bytes, white space and all that is not ASCII lie below "!".
    return pc.utf8_trim_whitespace(column) if len(data) and data.view(np.int8).min() < ord("!") else column


class _IrregularRows:
    """Reads record by record, keeping the lines of one whose quote is still open at the end of a block."""

    def __init__(self, name: str, layout: Layout, bad_rows: BadRows) -> None:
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
        return self._split(give_up_first=too_long, more=True)

    def finish(self) -> _Rows:
        return self._split(give_up_first=False, more=False)

    def _split(self, *, give_up_first: bool, more: bool) -> _Rows:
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
