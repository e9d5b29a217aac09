"""Which of the first rows of separated text are titles, and whether the next one is a header.

`keys` are the `column_key`s of the names that the caller expects columns to have.
"""

import re
from statistics import median_high

from jagline.formats._chunk import column_key
from jagline.formats._numbers import MISSING, is_number

MAX_TITLE_ROWS = 20
_MAX_LONE_TITLES = 2  # more lines than that above a lone name are rows
_MANY_ROWS = 20  # enough to tell a name from a cell that happens not to come again
_APART = re.compile(r'[\s"]*$|"?# ')  # a blank row or a comment
_TIME = re.compile(r"[0-9]{1,4}([-/.])[0-9]{1,2}\1[0-9]{1,4}|[0-9]{1,2}:[0-9]{2}")
_TYPE_NAME = re.compile(
    r"(?i)((nullable|lowcardinality|array|list)[(<\[])*"
    r"(text|str(ing)?|n?(var)?char(acter)?|(u|big|small|tiny)?int(eger)?|long|float|double|real|decimal|num(ber|eric)?"
    r"|bool(ean)?|date(time)?|time(stamp)?|categor(y|ical)|continuous|discrete|nominal|object|token|(uu)?id)"
    r"(type)?[0-9]*([(\[].{0,30})?[)>\]]*"
)

Rows = list[list[str]]


def lone_name(lines: list[str], keys: set[str]) -> int | None:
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


def named_row(rows: Rows, keys: set[str]) -> int | None:
    """The first row with the most expected names, and two at least: one alone may be a cell of data."""
    counts = [count_names(row, keys) for row in rows[:MAX_TITLE_ROWS]] if keys else []
    return counts.index(max(counts)) if max(counts, default=0) > 1 else None


def count_names(cells: list[str], keys: set[str]) -> int:
    return len(keys.intersection(column_key(cell.strip('" ')) for cell in cells if len(cell) <= 100))


def span(row: list[str]) -> int:
    """The number of cells up to the last one that is filled."""
    return max((number for number, cell in enumerate(row, 1) if cell), default=0)


def column(rows: Rows, index: int) -> list[str]:
    return [row[index] for row in rows if index < len(row)]


def is_caption(row: list[str]) -> bool:
    """A comment, or one cell of text alone."""
    return bool(row) and (row[0].startswith("# ") or (span(row) == 1 and not is_number(row[0])))


def with_whole_titles(rows: Rows, width: int) -> Rows:
    """For cells between white space: comments and titles at the top, which fell apart into words, as one cell each."""
    titles: Rows = []
    for row in rows[:MAX_TITLE_ROWS]:
        words = sum(not re.search(r"[0-9]", cell) for cell in row)
        if row[0] != "#" and (len(row) == width or 2 * words <= len(row)):
            break
        titles.append([" ".join(row)])
    return titles + rows[len(titles) :]


def count_titles(rows: Rows, width: int, keys: set[str]) -> int:
    """Rows above the table proper: comments, and rows of text that fill fewer cells than those below."""
    usual = median_high(span(row) for row in rows[-200:])
    titles = next((index for index, row in enumerate(rows[:MAX_TITLE_ROWS]) if not _is_title(row, width, usual)), 0)
    if is_header(rows[titles], rows[titles + 1 :], keys):
        return titles
    return next((index for index in range(titles) if not is_caption(rows[index])), titles)


def _is_title(row: list[str], width: int, usual_span: int) -> bool:
    if width == 1 or not row or is_number(row[0]):
        return False
    if len(row) != width:
        return row[0].startswith("# ") or span(row) < usual_span
    # A spreadsheet pads a title, or a name and its value, to the table's width.
    return span(row) < usual_span and span(row) <= 2


def is_header(row: list[str], body: Rows, keys: set[str]) -> bool:
    """Names are text that does not come again below. Some may be numbers, as in `label,0,1,2` or `click,311,205`."""
    numbers = [cell for cell in row if is_number(cell)]
    others = [other for other in body[:100] if other != row]
    if any(_TIME.match(cell) and any(map(_TIME.match, column(others, index))) for index, cell in enumerate(row)):
        return False
    over_numbers = words_over_numbers(row, others)
    gaps = row[1 : span(row)].count("")
    recurring = [cell for index, cell in enumerate(row) if cell and cell in column(others, index)]
    if not numbers:
        has_words = any(cell.lower() not in MISSING for cell in row)
        has_sentence = any(cell.count(" ") > 2 and cell.endswith((".", "!")) for cell in row)
        return has_words and (bool(over_numbers) or not (recurring or has_sentence or gaps > 1))
    if gaps or len(set(numbers)) < len(numbers):
        return False
    counts = [int(cell) for cell in numbers if cell.isdecimal() and len(cell) < 9]
    counts_up = len(counts) == len(numbers) and counts == sorted(set(counts))
    is_unlike_rows = len(others) >= _MANY_ROWS and not recurring
    if over_numbers:
        return counts_up or len(set(over_numbers)) > 1 or count_names(over_numbers, keys) > 0 or is_unlike_rows
    return is_unlike_rows and count_names(row, keys) > 0


def subheaders(header: list[str], body: Rows) -> Rows:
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
    """Each filled cell comes nowhere below, and is the name of a type or a word among cells that all have digits."""
    has_unit = has_word = has_type = False
    for index, cell in enumerate(row):
        if cell.lower() in MISSING:
            continue
        if cell in column(rest, index):
            return False
        below = [other for other in column(rest[1:], index) if other.lower() not in MISSING and other not in row]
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


def words_over_numbers(row: list[str], body: Rows) -> list[str]:
    """The cells of text in `row` that stand over a column of numbers."""
    return [
        cell
        for index, cell in enumerate(row)
        if cell.lower() not in MISSING and not is_number(cell) and _holds_numbers(column(body, index))
    ]


def _holds_numbers(cells: list[str]) -> bool:
    return any(map(is_number, cells)) and all(is_number(cell) or cell.lower() in MISSING for cell in cells)
