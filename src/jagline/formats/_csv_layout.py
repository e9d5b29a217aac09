"""How separated text is laid out, found from its first lines: its separator, its titles, its header and its first row.

`keys` are the `column_key`s of the names that the caller expects columns to have.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import islice
from statistics import median_high
from typing import NamedTuple

from jagline.formats._cells import MISSING, decimal_marks, is_number, shown
from jagline.formats._chunk import column_key
from jagline.formats._csv import (
    DOUBLE_COLON,
    EMPTY_ROW_CHARACTERS,
    SEPARATORS,
    WHITE_SPACE,
    CsvLayout,
    filled_records,
    records,
)
from jagline.formats._input_file import MAX_COLUMNS, FirstLines, InputFile
from jagline.util._errors import JaglineError
from jagline.util._messages import say_once

Rows = list[list[str]]

_NO_SEPARATOR = "\x01"  # for a single column, whose commas are punctuation
_INDEX = "Unnamed: 0"  # pandas' name for a column without one


def find_layout(
    file: InputFile, sample: FirstLines, *, header: bool | None, expected: Collection[str], separator: str | None
) -> CsvLayout | None:
    """The layout that the first lines show, or None if they hold nothing. The arguments are those of `read_table`."""
    lines, top = sample.lines, sample.first_line
    if not any(line.strip(EMPTY_ROW_CHARACTERS) for line in lines):
        return None
    keys = set(map(column_key, [*expected, *file.columns]))
    declared = _declared_separator(lines[0])
    separator = declared or separator
    if separator is None and (start := _find_lone_name(lines, keys)) is not None:
        return _one_column(lines[start:], top + start)
    separator = separator or _find_separator(lines, keys, file.columns)
    found = [row for row in filled_records(lines, separator) if not (declared and row.start == 0)]
    if not found:
        return None
    rows = [row.cells or [] for row in found]
    width = _usual_width(rows)
    if separator == WHITE_SPACE:
        rows = _rejoin_titles(rows, width)
    named = _find_named_row(rows, keys)
    titles = _count_titles(rows, width, keys) if named is None else named
    if named is not None or file.columns:
        header = named is not None
    elif header is None:
        header = _is_header(rows[titles], rows[titles + 1 :], keys)

    described: Rows = []
    if header:
        body = rows[titles + 1 :]
        names, least_cells = _header_names(f"{file.name}, line {top + found[titles].start}", rows[titles], body, keys)
        for number, row in enumerate(described := _find_subheaders(rows[titles], body), titles + 1):
            where = f"{file.name}, line {top + found[number].start}"
            say_once(f"{where}: {shown(','.join(row))} is read as types or units, and not as a row", topic="subheader")
        body, first_line = body[len(described) :], top + found[titles + len(described)].stop
    else:
        # Without a header to mark the start, only plain titles are passed over: anything else may be a bad row.
        titles = next((index for index in range(titles) if not _is_caption(rows[index])), titles)
        body = rows[titles:]
        names = _given_names(file, width, body) if file.columns else [f"column_{n}" for n in range(1, width + 1)]
        least_cells = len(file.columns) or width
        first_line = top + 1 if declared else 1
        if titles:
            first_line = top + found[titles - 1].stop
    if len(names) > MAX_COLUMNS:
        raise JaglineError(f"{file.name} has {len(names):,} columns, and the limit is {MAX_COLUMNS:,}")
    marks = decimal_marks((_column_cells(body, index) for index in range(len(names))), separator)
    layout = CsvLayout(
        separator=separator,
        names=names,
        has_header=header or bool(file.columns),
        least_cells=least_cells,
        first_line=first_line,
        subheaders=described,
        marks=dict(zip(names, marks, strict=True)),
    )
    return replace(layout, fits_most_rows=2 * sum(map(layout.fits, body)) >= len(body))


def _one_column(lines: list[str], header_line: int) -> CsvLayout:
    (header,) = records(lines[0] + "\n", _NO_SEPARATOR, more=False)
    names = header.cells or []
    marks = dict(zip(names, decimal_marks([lines[1:]], _NO_SEPARATOR), strict=True))
    return CsvLayout(
        separator=_NO_SEPARATOR, names=names, has_header=True, least_cells=1, first_line=header_line + 1, marks=marks
    )


def _usual_width(rows: Rows) -> int:
    widths = Counter(len(row) for row in rows if not _is_caption(row)) or Counter(map(len, rows))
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
        if count > 1 and (is_number(name) or not _is_header(header, body, keys)):
            raise JaglineError(f"{where}: the file seems to have no header line; name its columns with --columns")
        if count > 1:
            raise JaglineError(
                f"{where}: two columns are named {name!r}; rename one, or if the file has no header line, name its "
                "columns with --columns"
            )
    return names, _filled_width(header)


def _has_unnamed_index(header: list[str], body: Rows) -> bool:
    """Whether rows start with a name of their own that the header leaves out, as R and pandas can write them."""
    longer = [row for row in body if len(row) == len(header) + 1]
    if 10 * len(longer) < 9 * len(body) or not any(_column_cells(longer, len(header))):
        return False
    index = _column_cells(longer, 0)
    return len(set(index)) == len(index) and (len(index) > 2 or all(map(str.isdecimal, index)))


def _given_names(file: InputFile, width: int, rows: Rows) -> list[str]:
    """The names of `--columns`, and one more for the empty column that a separator at the end of rows makes."""
    names = list(file.columns)
    if width == len(names) + 1 and not any(_column_cells(rows, width - 1)):
        names.append(f"column_{width}")
    if width != len(names):
        raise JaglineError(
            f"{file.name} has no header and rows of {width:,} cells, but --columns names {len(names):,}: "
            f"{shown(','.join(names))}. Pass --columns with the names of just this file's columns, in order, "
            "or put those names in its first line"
        )
    if _words_over_numbers(rows[0], rows[1:100]):
        say_once(
            f"warning: {file.name} starts with {shown(','.join(rows[0]))}, which --columns makes a row. If that is a "
            "header, remove the line or leave out --columns",
            topic="header as a row",
        )
    return names


# --- Titles and headers.

MAX_TITLE_ROWS = 20
_MAX_LONE_TITLES = 2  # more lines than that above a lone name are rows
_MANY_ROWS = 20  # enough to tell a name from a cell that happens not to come again
_APART = re.compile(r'[\s"]*$|"?# ')  # a blank row or a comment
_IMAGE_FILE = re.compile(r"(?i).\.(jpe?g|png|bmp|gif|tiff?|webp|p[bgp]m)(\s|$)")
_TIME = re.compile(r"[0-9]{1,4}([-/.])[0-9]{1,2}\1[0-9]{1,4}|[0-9]{1,2}:[0-9]{2}")
_TYPE_NAME = re.compile(
    r"(?i)((nullable|lowcardinality|array|list)[(<\[])*"
    r"(text|str(ing)?|n?(var)?char(acter)?|(u|big|small|tiny)?int(eger)?|long|float|double|real|decimal|num(ber|eric)?"
    r"|bool(ean)?|date(time)?|time(stamp)?|categor(y|ical)|continuous|discrete|nominal|object|token|(uu)?id)"
    r"(type)?[0-9]*([(\[].{0,30})?[)>\]]*"
)


def _find_lone_name(lines: list[str], keys: set[str]) -> int | None:
    """The line of a one-column header: an expected name, at the top or under a title that is set apart from it."""
    top = lines[:MAX_TITLE_ROWS] if keys else []
    for index, line in enumerate(top):
        if sum(not _APART.match(above) for above in top[:index]) > _MAX_LONE_TITLES:
            break
        alone = re.fullmatch(r' *("?)([^"\t\x01;,|]{1,100})\1 *', line)
        if alone and column_key(alone[2]) in keys and (not index or _APART.match(top[index - 1])):
            # Above a wider header, such a word is a title.
            wider = (parts for other in top[index + 1 :] if len(parts := re.split(r"[\t\x01;,|]", other)) > 1)
            return None if any(count_names(parts, keys) for parts in wider) else index
    return None


def _find_named_row(rows: Rows, keys: set[str]) -> int | None:
    """The first row with the most expected names, and two at least: one alone may be a cell of data."""
    counts = [count_names(row, keys) for row in rows[:MAX_TITLE_ROWS]] if keys else []
    return counts.index(max(counts)) if max(counts, default=0) > 1 else None


def count_names(cells: list[str], keys: set[str]) -> int:
    return len(keys.intersection(column_key(cell.strip('" ')) for cell in cells if len(cell) <= 100))


def _filled_width(row: list[str]) -> int:
    """The number of cells up to the last one that is filled."""
    return next((number for number in range(len(row), 0, -1) if row[number - 1]), 0)


def _column_cells(rows: Rows, index: int) -> list[str]:
    return [row[index] for row in rows if index < len(row)]


def _is_caption(row: list[str]) -> bool:
    """Whether the row is a comment, or one cell of text alone."""
    return bool(row) and (row[0].startswith("# ") or (_filled_width(row) == 1 and not is_number(row[0])))


def _rejoin_titles(rows: Rows, width: int) -> Rows:
    """The rows with each title or comment at the top as one cell again, after white space split it into words."""
    titles: Rows = []
    for row in rows[:MAX_TITLE_ROWS]:
        words = sum(not re.search(r"[0-9]", cell) for cell in row)
        if row[0] != "#" and (len(row) == width or 2 * words <= len(row)):
            break
        titles.append([" ".join(row)])
    return titles + rows[len(titles) :]


def _count_titles(rows: Rows, width: int, keys: set[str]) -> int:
    """How many rows lie above the table: comments, and rows of text that fill fewer cells than those below."""
    usual = median_high(_filled_width(row) for row in rows[-200:])
    titles = next((index for index, row in enumerate(rows[:MAX_TITLE_ROWS]) if not _is_title(row, width, usual)), 0)
    if not titles or _is_header(rows[titles], rows[titles + 1 :], keys):
        return titles
    return next((index for index in range(titles) if not _is_caption(rows[index])), titles)


def _is_title(row: list[str], width: int, usual_span: int) -> bool:
    if width == 1 or not row or is_number(row[0]):
        return False
    if len(row) != width:
        return row[0].startswith("# ") or _filled_width(row) < usual_span
    # A spreadsheet pads a title, or a name and its value, to the table's width.
    return _filled_width(row) < usual_span and _filled_width(row) <= 2


def _is_header(row: list[str], body: Rows, keys: set[str]) -> bool:
    """Whether `row` holds names: text that does not come again below. Some may be numbers, as in `label,0,1,2`."""
    numbers = [cell for cell in row if is_number(cell)]
    others = [other for other in body[:100] if other != row]
    if any(_TIME.match(cell) and any(map(_TIME.match, _column_cells(others, index))) for index, cell in enumerate(row)):
        return False
    if any(map(_IMAGE_FILE.search, row)):
        return False
    over_numbers = _words_over_numbers(row, others)
    gaps = row[1 : _filled_width(row)].count("")
    recurring = any(cell and cell in _column_cells(others, index) for index, cell in enumerate(row))
    if not numbers:
        has_words = any(cell.lower() not in MISSING for cell in row)
        has_sentence = any(cell.count(" ") > 2 and cell.endswith((".", "!")) for cell in row)
        if not count_names(row, keys):  # a survey's header may have long names, but most of those are questions
            long = (index for index, cell in enumerate(row) if cell.count(" ") > 3 and not cell.endswith(("?", ":")))
            below = (cell for index in long for cell in _column_cells(others or [row], index))
            has_sentence |= any(cell.count(" ") > 3 for cell in below)
        return has_words and (bool(over_numbers) or not (recurring or has_sentence or gaps > 1))
    if gaps or len(set(numbers)) < len(numbers):
        return False
    counts = [int(cell) for cell in numbers if cell.isdecimal() and len(cell) < 9]
    counts_up = len(counts) == len(numbers) and counts == sorted(set(counts))
    is_unlike_rows = len(others) >= _MANY_ROWS and not recurring
    if over_numbers:
        return counts_up or len(set(over_numbers)) > 1 or count_names(over_numbers, keys) > 0 or is_unlike_rows
    return is_unlike_rows and count_names(row, keys) > 0


def _find_subheaders(header: list[str], body: Rows) -> Rows:
    """The one or two rows under a header that give each column's type or unit, such as `text,int` or `-,seconds`."""
    found: Rows = []
    for index, row in enumerate(body[:2] if len(header) > 1 else []):
        # Joined files repeat the header with these rows under it.
        repeats = {at + below for at, other in enumerate(body) if other == header for below in range(index + 2)}
        rest = [other for at, other in enumerate(body) if at > index and at not in repeats]
        if len(row) != len(header) or not rest or not _describes(row, rest):
            break
        found.append(row)
    return found


def _describes(row: list[str], rest: Rows) -> bool:
    """Whether `row` describes the `rest`: each filled cell is a type or a word over numbers, and never recurs."""
    has_unit = has_word = has_type = False
    for index, cell in enumerate(row):
        if cell.lower() in MISSING:
            continue
        if cell in _column_cells(rest, index):
            return False
        below = [other for other in _column_cells(rest[1:], index) if other.lower() not in MISSING and other not in row]
        if _TYPE_NAME.fullmatch(cell):
            has_type = True
        elif re.search(r"[0-9]", cell) or is_number(cell) or len(below) < 2:
            return False
        elif all(map(is_number, below)):
            has_unit = True
        elif 10 * sum(bool(re.search(r"[0-9]", other)) for other in below) < 9 * len(below):
            return False
        else:
            has_word = True  # `guest` over `u1` and `u2` may be an id like them, so this alone is no sign
    return has_unit or (has_type and not has_word)


def _words_over_numbers(row: list[str], body: Rows) -> list[str]:
    """The cells of text in `row` that stand over a column of numbers."""
    return [
        cell
        for index, cell in enumerate(row)
        if cell.lower() not in MISSING and not is_number(cell) and _holds_numbers(_column_cells(body, index))
    ]


def _holds_numbers(cells: list[str]) -> bool:
    return any(map(is_number, cells)) and all(is_number(cell) or cell.lower() in MISSING for cell in cells)


# --- The separator.


class _Fit(NamedTuple):
    """The share of the first rows that a separator cuts into one and the same number of cells, and that number."""

    share: float
    width: int


_NO_FIT = _Fit(0.0, 1)


def _declared_separator(line: str) -> str | None:
    """What a line such as `sep=;` names, which spreadsheets write at the top."""
    declared = re.fullmatch(r'"?sep=([^\w"])"?', line, re.ASCII)
    return declared[1] if declared and declared[1].isascii() else None


def _find_separator(lines: list[str], keys: set[str], columns: Sequence[str]) -> str:
    """The separator that fits the lines best. `columns` are the names of `--columns`."""
    lines = lines[:200]
    fits = {separator: _fit(lines, separator) for separator in SEPARATORS}
    best = max(fits, key=lambda separator: fits[separator].share)
    fit = fits[best]
    if fit == _NO_FIT:  # a single column, split by a character that it does not hold if there is one
        best = "\t" if any("," in line for line in lines) else ","
    top = [row.cells or [] for row in islice(filled_records(lines, best), MAX_TITLE_ROWS)]
    if _find_named_row(top, keys) is not None:
        return best
    # Cells such as `std::vector` or an IPv6 address hold one `::`, and seldom the same number in each row.
    colons = _fit(lines, DOUBLE_COLON)
    if colons.share > 0.5 and (colons > fit if colons.width > 2 else colons.share == 1 > fit.share):
        return DOUBLE_COLON
    words = _fit(lines, WHITE_SPACE) if keys else _NO_FIT
    is_mixed = best == "\t" and words.width > fit.width  # some of the gaps between cells may be tabs
    if words.share > 0.5 and (fit.share <= 0.5 or is_mixed) and words.width == len(columns):
        return WHITE_SPACE
    if words.share > 0.5 and _has_spaced_header(lines, keys, words.width):
        return WHITE_SPACE
    return best


def _fit(lines: list[str], separator: str) -> _Fit:
    if separator != WHITE_SPACE and not any(separator in line for line in lines):
        return _NO_FIT
    widths = Counter(len(row.cells or []) for row in islice(filled_records(lines, separator), 100))
    count, width = max(((count, width) for width, count in widths.items() if width > 1), default=(0, 1))
    return _Fit(count / widths.total(), width) if count > 1 or (count and widths.total() < 4) else _NO_FIT


def _has_spaced_header(lines: list[str], keys: set[str], width: int) -> bool:
    """Whether a header has expected names between spaces. Unlike prose, it has only those, or digits under it."""
    rows = [words for line in lines if (words := line.split())]
    start = _find_named_row(rows, keys)
    if start is None or len(rows[start]) != width or re.search(r'[",;|]', "".join(rows[start])):
        return False
    body = rows[start + 1 :]
    with_digits = sum(bool(re.search(r"[0-9]", "".join(row))) for row in body)
    return count_names(rows[start], keys) == width or 2 * with_digits > len(body)
