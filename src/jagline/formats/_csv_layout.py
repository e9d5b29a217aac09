"""How a separated text file is laid out, found from its first lines: its separator, its columns and its first row."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from jagline.formats._chunk import column_key
from jagline.formats._csv_header import (
    Rows,
    column,
    count_titles,
    is_caption,
    is_header,
    lone_name,
    named_row,
    span,
    subheaders,
    with_whole_titles,
    words_over_numbers,
)
from jagline.formats._csv_records import WHITE_SPACE, filled_records, records
from jagline.formats._csv_separator import SEPARATORS, declared_separator, find_separator
from jagline.formats._input_file import FirstLines, InputFile
from jagline.formats._limits import MAX_COLUMNS
from jagline.formats._numbers import Mark, decimal_marks, is_number
from jagline.formats._strings import shown
from jagline.util._errors import JaglineError
from jagline.util._messages import say_once

EMPTY_ROW_CHARACTERS = "".join(SEPARATORS) + ' "'
_NO_SEPARATOR = "\x01"  # for a single column, whose commas are punctuation
_INDEX = "Unnamed: 0"  # pandas' name for a column without one


@dataclass(frozen=True, kw_only=True)
class Layout:
    separator: str
    names: list[str]
    has_header: bool
    least_cells: int
    """Fewer than the names if the header ends in empty cells, which rows may then leave out."""
    first_line: int
    marks: dict[str, Mark]
    subheaders: Sequence[list[str]] = ()
    """The rows of types or units under the header."""
    fits_most_rows: bool = True
    """If it does not, the fault lies in the layout, and skipping bad rows is no remedy."""

    def fits(self, cells: list[str]) -> bool:
        return len(cells) >= self.least_cells and not any(cells[len(self.names) :])


def find_layout(
    file: InputFile, sample: FirstLines, *, header: bool | None, expected: Collection[str], separator: str | None
) -> Layout | None:
    """None if the lines hold nothing. The arguments are those of `read_table`."""
    lines, top = sample.lines, sample.first_line
    if not any(line.strip(EMPTY_ROW_CHARACTERS) for line in lines):
        return None
    keys = set(map(column_key, [*expected, *file.columns]))
    declared = declared_separator(lines[0])
    separator = declared or separator
    if separator is None and (start := lone_name(lines, keys)) is not None:
        return _one_column(lines[start:], top + start)
    separator = separator or find_separator(lines, keys, file.columns)
    found = [row for row in filled_records(lines, separator) if not (declared and row.start == 0)]
    if not found:
        return None
    rows = [row.cells or [] for row in found]
    width = _usual_width(rows)
    if separator == WHITE_SPACE:
        rows = with_whole_titles(rows, width)
    named = named_row(rows, keys)
    titles = count_titles(rows, width, keys) if named is None else named
    if named is not None or file.columns:
        header = named is not None
    elif header is None:
        header = is_header(rows[titles], rows[titles + 1 :], keys)

    described: Rows = []
    if header:
        body = rows[titles + 1 :]
        names, least_cells = _header_names(f"{file.name}, line {top + found[titles].start}", rows[titles], body, keys)
        for number, row in enumerate(described := subheaders(rows[titles], body), titles + 1):
            where = f"{file.name}, line {top + found[number].start}"
            say_once(f"{where}: {shown(','.join(row))} is read as types or units, and not as a row", topic="subheader")
        body, first_line = body[len(described) :], top + found[titles + len(described)].stop
    else:
        # Without a header to mark the start, only plain titles are passed over: anything else may be a bad row.
        titles = next((index for index in range(titles) if not is_caption(rows[index])), titles)
        body = rows[titles:]
        names = _given_names(file, width, body) if file.columns else [f"column_{n}" for n in range(1, width + 1)]
        least_cells = len(file.columns) or width
        first_line = top + 1 if declared else 1
        if titles:
            first_line = top + found[titles - 1].stop
    if len(names) > MAX_COLUMNS:
        raise JaglineError(f"{file.name} has {len(names):,} columns, and the limit is {MAX_COLUMNS:,}")
    marks = decimal_marks((column(body, index) for index in range(len(names))), separator)
    layout = Layout(
        separator=separator,
        names=names,
        has_header=header or bool(file.columns),
        least_cells=least_cells,
        first_line=first_line,
        subheaders=described,
        marks=dict(zip(names, marks, strict=True)),
    )
    return replace(layout, fits_most_rows=2 * sum(map(layout.fits, body)) >= len(body))


def _one_column(lines: list[str], header_line: int) -> Layout:
    (header,) = records(lines[0] + "\n", _NO_SEPARATOR, more=False)
    names = header.cells or []
    marks = dict(zip(names, decimal_marks([lines[1:]], _NO_SEPARATOR), strict=True))
    return Layout(
        separator=_NO_SEPARATOR, names=names, has_header=True, least_cells=1, first_line=header_line + 1, marks=marks
    )


def _usual_width(rows: Rows) -> int:
    widths = Counter(len(row) for row in rows if not is_caption(row)) or Counter(map(len, rows))
    return max(1, max(widths, key=widths.__getitem__))


def _header_names(where: str, header: list[str], body: Rows, keys: set[str]) -> tuple[list[str], int]:
    """The columns' names, and the fewest cells that a row may have."""
    if not header:
        raise JaglineError(f"{where}: a quote in the header is not closed; correct it")
    if _has_unnamed_index(header, body):
        say_once(
            f"{where}: the header has one name fewer than the rows have cells, so the first column is read as an "
            f"index, {_INDEX!r}. If it is another column that lacks a name, add that to the header",
            topic="unnamed index",
        )
        header = [_INDEX, *header]
    names = [cell or f"column_{number}" for number, cell in enumerate(header, 1)]
    for name, count in Counter(names).items():
        if count > 1 and (is_number(name) or not is_header(header, body, keys)):
            raise JaglineError(f"{where}: the file seems to have no header line; name its columns with --columns")
        if count > 1:
            raise JaglineError(
                f"{where}: two columns are named {name!r}; rename one, or if the file has no header line, name its "
                "columns with --columns"
            )
    return names, span(header)


def _has_unnamed_index(header: list[str], body: Rows) -> bool:
    """Whether rows start with a name of their own that the header leaves out, as R and pandas can write them."""
    longer = [row for row in body if len(row) == len(header) + 1]
    if 10 * len(longer) < 9 * len(body) or not any(column(longer, len(header))):
        return False
    index = column(longer, 0)
    return len(set(index)) == len(index) and (len(index) > 2 or all(map(str.isdecimal, index)))


def _given_names(file: InputFile, width: int, rows: Rows) -> list[str]:
    """The names of `--columns`, and one more for the empty column that a separator at the end of rows makes."""
    names = list(file.columns)
    if width == len(names) + 1 and not any(column(rows, width - 1)):
        names.append(f"column_{width}")
    if width != len(names):
        raise JaglineError(
            f"{file.name} has no header and rows of {width:,} cells, but --columns names {len(names):,}: "
            f"{shown(','.join(names))}. Pass --columns with the names of just this file's columns, in order, "
            "or put those names in its first line"
        )
    if words_over_numbers(rows[0], rows[1:100]):
        say_once(
            f"warning: {file.name} starts with {shown(','.join(rows[0]))}, which --columns makes a row. If that is a "
            "header, remove the line or leave out --columns",
            topic="header as a row",
        )
    return names
