"""Separated text to records, one at a time, with the lines that each one takes."""

import csv
import re
import threading
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from jagline.formats._limits import MAX_LINE_BYTES

WHITE_SPACE, DOUBLE_COLON = " ", "::"
UNQUOTED_SEPARATORS = (WHITE_SPACE, DOUBLE_COLON)
"""Between these, a quote is a character like any other."""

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
        is_quoted, alone = '"' in line and separator not in UNQUOTED_SEPARATORS, give_up_first and not start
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
        cells = cells and [cell.strip() for cell in cells]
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
    if separator in UNQUOTED_SEPARATORS:
        return re.compile(rf"(?:\s++|{mark})*+")
    return re.compile(rf'(?:[\s{mark}]++|(?<=[\n{mark}])" *"(?=[\n{mark}]))*+')


def _match_end(pattern: re.Pattern[str], text: str, at: int) -> int:
    return match.end() if (match := pattern.match(text, at)) else at


def filled_records(lines: list[str], separator: str) -> Iterator[Record]:
    """The records of these lines that have a cell with text, or wrong quotes."""
    text = "\n".join([*lines, ""])
    return (row for row in records(text, separator, more=False) if row.cells is None or any(row.cells))
