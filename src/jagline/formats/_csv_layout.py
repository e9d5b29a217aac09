"""How a separated text file is laid out: its separator, title rows and header, found from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from statistics import median_high
from typing import NamedTuple

from jagline._errors import JaglineError
from jagline.formats._chunk import column_key
from jagline.formats._input_file import FirstLines
from jagline.formats._limits import MAX_COLUMNS, MAX_LINE_BYTES
from jagline.formats._numbers import MISSING, Mark, decimal_marks, is_number
from jagline.formats._strings import shown

# In order of preference, where two fit equally well.
_SEPARATORS = ("\t", "\x01", ";", ",", "|")
EMPTY_ROW_CHARACTERS = "".join(_SEPARATORS) + ' "'
_NO_SEPARATOR = "\x01"  # for a single column, whose commas are punctuation
_APART = re.compile(r'[\s"]*$|"?# ')  # a blank row or a comment
_QUOTED_TEXT = re.compile(r'(?:[^"]++|"")*+')
_MAX_TITLE_ROWS = 20
_MAX_LONE_TITLES = 2  # more lines than that above a lone name are rows


class Record(NamedTuple):
    """Lines `start` up to `stop`, which end at the character `end`. `cells` is None if the quotes are wrong."""

    start: int
    stop: int
    end: int
    cells: list[str] | None


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]
    has_header: bool
    least_cells: int
    """Fewer than the names if the header ends in empty cells, which rows may then leave out."""
    first_line: int
    marks: dict[str, Mark]


def records(text: str, separator: str, *, more: bool, width: int = 0, give_up_first: bool = False) -> Iterator[Record]:
    """Split whole lines into records. A run of blank rows is one record.

    With `more` to come, it ends before a record whose quote is still open. With `give_up_first`, the first record
    takes no more than one line.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    start, at = 0, 0
    while at < len(text):
        stop, end = start + 1, text.index("\n", at) + 1
        line = text[at : end - 1]
        cells: list[str] | None = line.split(separator)
        if '"' in line:
            alone = give_up_first and not start
            ends = [end]
            pieces = [text[at:end]] if alone else _record_pieces(text, at, ends)
            try:
                quoted = next(csv.reader(pieces, delimiter=separator, skipinitialspace=True, strict=True))
                # Tab-separated files are often written without quoting, so a quote may be just a character.
                if separator != "\t" or len(quoted) == width or line.count("\t") + 1 != width:
                    cells, stop, end = quoted, stop + text.count("\n", end, ends[-1]), ends[-1]
            except csv.Error as error:
                if more and not alone and "end of data" in str(error):
                    return
                if separator != "\t":
                    cells = None if line.count('"') % 2 else _leniently(line, separator)
        cells = cells and [cell.strip() for cell in cells]
        if cells is not None and not any(cells):
            after = text.rindex("\n", at, _match_end(_empty_cells(separator), text, end)) + 1
            stop, end = stop + text.count("\n", end, after), after
        yield Record(start, stop, end, cells)
        start, at = stop, end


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
    return re.compile(rf'(?:[\s{mark}]++|(?<=[\n{mark}])" *"(?=[\n{mark}]))*+')


def _match_end(pattern: re.Pattern[str], text: str, at: int) -> int:
    return match.end() if (match := pattern.match(text, at)) else at


def _leniently(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def find_layout(
    name: str, sample: FirstLines, header: bool | None, expected: Collection[str] = (), columns: Sequence[str] = ()
) -> Layout | None:
    """None if the lines hold nothing."""
    lines, top = sample.lines, sample.first_line
    if not any(line.strip(EMPTY_ROW_CHARACTERS) for line in lines):
        return None
    keys = set(map(column_key, [*expected, *columns]))
    if columns:
        header = False
    declared = re.fullmatch(r'"?sep=([^\w"])"?', lines[0], re.ASCII)
    separators = [declared[1]] if declared and declared[1].isascii() else _SEPARATORS
    separator = max(separators, key=lambda candidate: _fit(lines, candidate))
    if not declared and (start := _lone_name(lines, keys)) is not None:
        (name_row,) = records(lines[start] + "\n", _NO_SEPARATOR, more=False)
        mark = decimal_marks([lines[start + 1 :]], _NO_SEPARATOR)
        names = name_row.cells or []
        return Layout(_NO_SEPARATOR, names, True, 1, top + start + 1, dict(zip(names, mark, strict=True)))
    rows = [row for row in _filled_records(lines, separator) if not (declared and row.start == 0)]
    if not rows:
        return None
    cells = [row.cells or [] for row in rows]
    width = _usual_width(cells)
    named = _named_row(cells, keys)
    titles = _count_titles(cells, width) if named is None else named
    first, body = cells[titles], cells[titles + 1 :]
    has_header = named is not None or (_is_header(first, body) if header is None else header)
    if has_header and not first:
        raise JaglineError(f"{name}, line {top + rows[titles].start}: a quote in the header is not closed; correct it")
    if has_header:
        names = [cell or f"column_{number}" for number, cell in enumerate(first, 1)]
        first_line, least_cells = top + rows[titles].stop, _span(first)
    else:
        # Without a header to mark the start, only plain titles are passed over: anything else may be a bad row.
        titles = next((index for index in range(titles) if not _is_caption(cells[index])), titles)
        names, body = [f"column_{number}" for number in range(1, width + 1)], cells[titles:]
        first_line, least_cells = top + (rows[titles - 1].stop if titles else bool(declared)), width
        if columns:
            names, has_header = _given_names(name, columns, width, body), True
    if len(names) > MAX_COLUMNS:
        raise JaglineError(f"{name} has {len(names):,} columns, and the limit is {MAX_COLUMNS:,}")
    if repeated := [column for column, count in Counter(names).items() if count > 1]:
        raise JaglineError(
            f"{name}, line {top + rows[titles].start}: two columns are named {repeated[0]!r}; rename one"
        )
    marks = decimal_marks((_column(body, index) for index in range(len(names))), separator)
    return Layout(separator, names, has_header, least_cells, first_line, dict(zip(names, marks, strict=True)))


def _given_names(name: str, columns: Sequence[str], width: int, rows: list[list[str]]) -> list[str]:
    """The names of `--columns`, and one more for the empty column that a separator at the end of rows makes."""
    if width == len(columns) + 1 and not any(_column(rows, width - 1)):
        return [*columns, f"column_{width}"]
    if width != len(columns):
        raise JaglineError(
            f"{name} has no header and rows of {width:,} cells, but --columns names {len(columns):,}: "
            f"{shown(','.join(columns))}. Pass --columns with the names of just this file's columns, in order, "
            "or put those names in its first line"
        )
    return list(columns)


def _lone_name(lines: list[str], keys: set[str]) -> int | None:
    """The line of a one-column header: an expected name, at the top or under a title that is set apart from it."""
    top = lines[:_MAX_TITLE_ROWS] if keys else []
    for index, line in enumerate(top):
        if sum(not _APART.match(above) for above in top[:index]) > _MAX_LONE_TITLES:
            break
        alone = re.fullmatch(r' *("?)([^"\t\x01;,|]{1,100})\1 *', line)
        if alone and column_key(alone[2]) in keys and (not index or _APART.match(top[index - 1])):
            # Above a wider header, such a word is a title.
            wider = (parts for other in top[index + 1 :] if len(parts := re.split(r"[\t\x01;,|]", other)) > 1)
            return None if any(_count_names(parts, keys) for parts in wider) else index
    return None


def _named_row(rows: list[list[str]], keys: set[str]) -> int | None:
    """The first row with the most expected names, and two at least: one alone may be a cell of data."""
    counts = [_count_names(row, keys) for row in rows[:_MAX_TITLE_ROWS]] if keys else [0]
    return counts.index(max(counts)) if max(counts) > 1 else None


def _count_names(cells: list[str], keys: set[str]) -> int:
    return len(keys.intersection(column_key(cell.strip('" ')) for cell in cells if len(cell) <= 100))


def _filled_records(lines: list[str], separator: str) -> Iterator[Record]:
    text = "\n".join([*lines, ""])
    return (row for row in records(text, separator, more=False) if row.cells is None or any(row.cells))


def _fit(lines: list[str], separator: str) -> float:
    """The share of the first rows that this separator cuts into one and the same number of cells, above 1."""
    if not any(separator in line for line in lines[:200]):
        return 0.5 if separator == "," else 0.0  # a single column
    widths = Counter(len(row.cells or []) for row in islice(_filled_records(lines[:200], separator), 100))
    most = max((count for width, count in widths.items() if width > 1), default=0)
    return 0.5 + most / widths.total() if most > 1 or (most and widths.total() < 4) else 0.0


def _usual_width(rows: list[list[str]]) -> int:
    widths = Counter(len(row) for row in rows if not _is_caption(row)) or Counter(map(len, rows))
    return max(1, max(widths, key=widths.__getitem__))


def _span(row: list[str]) -> int:
    return max((number for number, cell in enumerate(row, 1) if cell), default=0)


def _is_caption(row: list[str]) -> bool:
    return bool(row) and (row[0].startswith("# ") or (_span(row) == 1 and not is_number(row[0])))


def _count_titles(rows: list[list[str]], width: int) -> int:
    """Rows above the table proper: comments, and rows of text that fill fewer cells than those below."""
    usual = median_high(_span(row) for row in rows[-200:])
    titles = next((index for index, row in enumerate(rows[:_MAX_TITLE_ROWS]) if not _is_title(row, width, usual)), 0)
    if _is_header(rows[titles], rows[titles + 1 :]):
        return titles
    return next((index for index in range(titles) if not _is_caption(rows[index])), titles)


def _is_title(row: list[str], width: int, usual_span: int) -> bool:
    if width == 1 or not row or is_number(row[0]):
        return False
    if len(row) != width:
        return row[0].startswith("# ") or _span(row) < usual_span
    # A spreadsheet pads a title, or a name and its value, to the table's width.
    return _span(row) < usual_span and _span(row) <= 2


def _column(rows: list[list[str]], index: int) -> list[str]:
    return [row[index] for row in rows if index < len(row)]


def _is_header(row: list[str], body: list[list[str]]) -> bool:
    """Names are text that does not come again below. Numbers among them must count up, as in `label,0,1,2`."""
    numbers = [cell for cell in row if is_number(cell)]
    words = {index: cell for index, cell in enumerate(row) if cell.lower() not in MISSING and not is_number(cell)}
    others = [other for other in body[:100] if other != row]
    over_numbers = any(
        any(map(is_number, cells)) and all(is_number(cell) or cell.lower() in MISSING for cell in cells)
        for cells in (_column(others, index) for index in words)
    )
    gaps = row[1 : _span(row)].count("")
    if not numbers:
        recurs = any(cell and cell in _column(others, index) for index, cell in enumerate(row))
        has_sentence = any(cell.count(" ") > 2 and cell.endswith((".", "!")) for cell in row)
        return bool(words) and (over_numbers or not (recurs or has_sentence or gaps > 1))
    counts = [int(cell) for cell in numbers if cell.isdecimal() and len(cell) < 9]
    return over_numbers and not gaps and len(counts) == len(numbers) and counts == sorted(set(counts))
