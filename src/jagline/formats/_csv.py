"""CSV, TSV and other separated text, as columns of strings.

A block whose lines are all regular rows goes to a kernel or, with quotes, to pyarrow. That cannot say on which line a
row starts, so a block with a cell of several lines, a stray quote or a bad row goes to Python's csv module.
"""

from collections import deque
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jagline._errors import JaglineError
from jagline.formats._chunk import BadRows, Chunk
from jagline.formats._csv_kernel import split_cells
from jagline.formats._csv_layout import EMPTY_ROW_CHARACTERS, Layout, find_layout, records
from jagline.formats._input_file import FirstLines, InputFile, blocks
from jagline.formats._limits import MAX_LINE_BYTES
from jagline.formats._strings import line_ends, split_lines, string_buffers
from jagline.formats._text import Block

_BLOCKS_AHEAD = 2
_LEAST_QUOTED_ROW = len('"a"\n')

_Rows = tuple[list[pa.Array], np.ndarray]


def read_csv(
    file: InputFile,
    sample: FirstLines,
    header: bool | None,
    expected: Collection[str],
    bad_rows: BadRows,
    block_bytes: int,
) -> Iterator[Chunk]:
    layout = find_layout(file.name, sample, header, expected, file.columns)
    if layout is None:
        _require_no_rows(file, sample)
        return
    for columns, lines in _rows(file, layout, bad_rows, block_bytes):
        if len(lines):
            yield Chunk(
                file=file.name,
                format="csv",
                columns=dict(zip(layout.names, columns, strict=True)),
                lines=lines,
                bad_rows=bad_rows,
                has_header=layout.has_header,
                decimal_marks=layout.marks,
            )


def _require_no_rows(file: InputFile, sample: FirstLines) -> None:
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
    if b'"' in block.data:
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
            return columns, lines
    return [column.filter(filled) for column in columns], lines[filled]


def _quoted_cells(data: bytes, layout: Layout) -> list[pa.Array] | None:
    if data.startswith(b"\xef\xbb\xbf"):  # pyarrow would drop it here, and keep it in the middle of a block
        return None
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
        width = len(self._layout.names)
        rows, lines, lines_done, done = [], [], 0, 0
        found = records(self.waiting, self._layout.separator, more=more, width=width, give_up_first=give_up_first)
        for record in found:
            cells, line, lines_done, done = record.cells, self._first_line + record.start, record.stop, record.end
            if cells is None:
                self._bad_rows.add(f"{self._name}, line {line}", "a quote opens here and is not closed properly")
            elif not any(cells):
                continue
            elif len(cells) < self._layout.least_cells or any(cells[width:]):
                others = "the header has" if self._layout.has_header else "other rows have"
                self._bad_rows.add(
                    f"{self._name}, line {line}", f"the row has {len(cells)} cells, but {others} {width}"
                )
            else:
                rows.append(cells[:width] + [""] * (width - len(cells)))
                lines.append(line)
        self.waiting = self.waiting[done:]
        self._first_line += lines_done
        return [pa.array(cells, pa.string()) for cells in zip(*rows, strict=True)], np.array(lines, np.int64)
