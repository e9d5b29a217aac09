"""Which separator the first lines of a text file have."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from jagline.formats._csv_header import MAX_TITLE_ROWS, count_names, named_row
from jagline.formats._csv_records import DOUBLE_COLON, WHITE_SPACE, filled_records

SEPARATORS = ("\t", "\x01", ";", ",", "|")
"""In order of preference, where two fit equally well."""


class _Fit(NamedTuple):
    """The share of the first rows that a separator cuts into one and the same number of cells, and that number."""

    share: float
    width: int


_NO_FIT = _Fit(0.0, 1)


def declared_separator(line: str) -> str | None:
    """What a line such as `sep=;` names, which spreadsheets write at the top."""
    declared = re.fullmatch(r'"?sep=([^\w"])"?', line, re.ASCII)
    return declared[1] if declared and declared[1].isascii() else None


def find_separator(lines: list[str], keys: set[str], columns: Sequence[str]) -> str:
    """`keys` are the `column_key`s of the names that a header may have, and `columns` are those of `--columns`."""
    lines = lines[:200]
    fits = {separator: _fit(lines, separator) for separator in SEPARATORS}
    best = max(fits, key=lambda separator: fits[separator].share)
    fit = fits[best]
    if fit == _NO_FIT:  # a single column, split by a character that it does not hold if there is one
        best = "\t" if any("," in line for line in lines) else ","
    if named_row([row.cells or [] for row in islice(filled_records(lines, best), MAX_TITLE_ROWS)], keys) is not None:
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
    """Prose may hold two expected words too, so the line must be names alone or stand over rows with digits."""
    rows = [words for line in lines if (words := line.split())]
    start = named_row(rows, keys)
    if start is None or len(rows[start]) != width or re.search(r'[",;|]', "".join(rows[start])):
        return False
    body = rows[start + 1 :]
    with_digits = sum(bool(re.search(r"[0-9]", "".join(row))) for row in body)
    return count_names(rows[start], keys) == width or 2 * with_digits > len(body)
