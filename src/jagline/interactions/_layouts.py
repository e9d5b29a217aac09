"""What a file holds: a log, sequences, labelled rows or items. `read_table` finds its separator and its header."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow.compute as pc

from jagline import JaglineError
from jagline.formats import BadRows, Chunk, InputFile, read_lines, read_table
from jagline.formats._chunk import column_key
from jagline.interactions._columns import (
    ROLES,
    Columns,
    Role,
    all_names,
    names_for,
    roles_by_position,
    with_a_row_for_each_event,
    without_positions,
)
from jagline.interactions._lists import Lists, arrow_lists, lengths_of
from jagline.interactions._options import Inputs
from jagline.util._messages import say

Kind = Literal["log", "sequences", "rows", "items", "counts", "empty"]
Reader = Callable[..., Iterator[Chunk]]  # takes bad_rows and block_bytes

_PADDLE_COLUMNS = ("history", "history_categories", "item", "category", "label")
_LOG_COLUMNS = {2: ("user", "item"), 3: ("user", "item", "time"), 4: ("user", "item", "rating", "time")}
_SAMPLE_BYTES = 1 << 16
_DATE = r"^[0-9]{4}[-/][0-9]{2}[-/][0-9]{2}"
_TIME = r"^[0-9]{9,}([.,][0-9]*)?$|^[0-9]{1,3}([^0-9][0-9]{3}){3,}$|" + _DATE
_CERTAIN_TIME = _DATE + r"([T ][0-9:.]+(Z| UTC|[-+][0-9:]+)?)?$"
_UNIX_TIME = r"^1[0-9]{9}([0-9]{3})?(\.[0-9]*)?$"  # in seconds or milliseconds, from 2001 to 2033
_NAME_THE_COLUMNS = (
    "Name its columns by position, as in --user-column column_1, with --item-column and --time-column; or name them "
    "all in order with --columns, among them user, item and time, or history, item and label"
)
_MAX_TITLE_LINES = 20


class Layout(NamedTuple):
    """`rows` pairs a history with a candidate, and `counts` is Paddle's config.txt. `inputs` name its columns."""

    kind: Kind
    read: Reader
    inputs: Inputs


def recognise(file: InputFile, inputs: Inputs, *, scoring: bool = False, labelled: bool = True) -> Layout:
    lines = partial(lines_below_titles, file)
    if item_notation(file, inputs):
        return Layout("items", lines, inputs)
    # In a file to predict, a row of empty cells must not be passed over: all later scores would move up.
    table = partial(read_table, file, keep_empty_rows=not labelled)
    if inputs.format != "sequences" and (layout := _by_names(table, inputs, scoring=scoring, labelled=labelled)):
        return layout
    if (sample := first_chunk(lines)) is None:
        return Layout("empty", lines, inputs)
    text = sample.text("line").to_pylist()
    if len(text) == 3 and all(re.fullmatch(r"[0-9]{1,18}", line) for line in text):
        return Layout("counts", lines, inputs)
    if inputs.format == "sequences":
        return Layout("sequences", partial(read_sequences, file), without_positions(inputs))
    if (layout := _without_header(file, table, text, inputs)) is not None:
        return layout
    named = partial(table, expected=all_names(inputs))
    sample = first_chunk(named)  # this time, its errors are the user's to see
    if sample is None or sample.format != "csv" or file.columns or (inputs.user_column and sample.has_header):
        return Layout("log", named, inputs)  # whose reader names the missing column
    if sample.has_header:
        raise JaglineError(
            f"cannot tell what {file.name} holds, which starts {text[0][:60]!r}. Name its columns with --user-column, "
            "--item-column and --time-column, or if that line is no header, name them all in order with --columns"
        )
    raise JaglineError(f"{file.name} has no header line: it starts {text[0][:60]!r}. {_NAME_THE_COLUMNS}")


def kind_by_names(columns: Columns) -> Kind | None:
    if columns.find("history"):
        return "rows" if columns.find("item") or columns.find("label") else "sequences"
    if columns.find("user"):
        return "log"
    if columns.find("item") and columns.item_categories():
        return "items"
    if columns.chunk.format != "csv" or (columns.find("item") and len(columns.chunk.columns) > 1):
        return "log"  # whose reader names the missing column
    return None


def item_notation(file: InputFile, inputs: Inputs) -> Literal["map", "python"] | None:
    """Whether the file is one JSON map or lines of Python dicts. A map's one line may be too long to read as a line."""
    with file.open() as stream:
        start = stream.read(1 << 20).replace(b"\0", b"").decode("ascii", "ignore").lstrip()
    if start.startswith("{'"):
        return "python"
    if not start.startswith("{") or re.search(r"\}\s*,?\s*\n\s*\{", start):
        return None
    roles: tuple[Role, ...] = ("user", "item", "history")
    columns = {column_key(name) for role in roles for name in names_for(role, inputs)}
    return "map" if columns.isdisjoint(map(column_key, re.findall(r'"([^"]{1,40})"\s*:', start))) else None


def first_chunk(read: Reader) -> Chunk | None:
    return next(read(bad_rows=BadRows(skip=True), block_bytes=_SAMPLE_BYTES), None)


def _sample(read: Reader) -> Chunk | None:
    try:
        return first_chunk(read)
    except JaglineError:  # it is no such table; if the file is damaged, the next reader says so
        return None


def _by_names(table: Reader, inputs: Inputs, *, scoring: bool, labelled: bool) -> Layout | None:
    """The layout of a table whose header says what it holds."""
    read: Reader = partial(table, expected=all_names(inputs))
    if labelled:
        read = partial(_unnested, read, without_positions(inputs))
    if (sample := _sample(read)) is None or not sample.has_header:
        return None
    usual = Columns(sample, without_positions(inputs))
    if scoring:  # a run keeps positions only if it was trained on files without a header
        inputs = usual.inputs
    elif roles_by_position(inputs) and sample.format == "csv":
        if len(sample.columns) == 1:  # its cells may lie between spaces
            return None
        if kind_by_names(usual) == "items":
            return Layout("items", read, usual.inputs)
        if not any(map(usual.find, ROLES)):
            say(f"the first line of {sample.file} is read as a header; if it is a row, name the columns with --columns")
    kind = kind_by_names(Columns(sample, inputs))
    return None if kind is None else Layout(kind, read, inputs)


def _unnested(read: Reader, inputs: Inputs, **options: object) -> Iterator[Chunk]:
    for chunk in read(**options):
        yield from with_a_row_for_each_event(Columns(chunk, inputs))


def _without_header(file: InputFile, table: Reader, lines: list[str], inputs: Inputs) -> Layout | None:
    """By the positions that the user gave; otherwise a log if it ends in times, Paddle's rows, or sequences."""

    def mostly(pattern: str) -> bool:
        return 2 * sum(re.search(pattern, line) is not None for line in lines) > len(lines)

    table = partial(table, header=False)
    cells = _sample(table)
    spaced = cells is None or len(cells.columns) == 1  # no separator was found
    if spaced:
        table = partial(table, separator=" ")
        cells = _sample(table)
    if cells is not None and (cells.has_header or 2 * len(cells) <= len(lines)):
        cells = None
    if cells is not None and inputs.format != "paddle" and {"user", "item", "history"} & {*roles_by_position(inputs)}:
        columns = Columns(cells, inputs)
        _refuse_times_as_items(cells, columns.find("item"), _CERTAIN_TIME)
        return Layout(kind_by_names(columns) or "log", table, inputs)

    inputs, width = without_positions(inputs), 0 if cells is None else _filled_width(cells)
    users_repeat = len({line.split()[0] for line in lines}) < len(lines)
    if cells is not None and width in _LOG_COLUMNS:
        is_timed = width > 2 and _holds(cells, f"column_{width}", _TIME)
        is_guessed = inputs.format == "auto" and is_timed and (not spaced or users_repeat)
        if is_guessed or inputs.format == "log":
            _refuse_times_as_items(cells, "column_2", _CERTAIN_TIME if is_timed else f"{_CERTAIN_TIME}|{_UNIX_TIME}")
            say(f"{file.name} has no header; its columns are read as {', '.join(_LOG_COLUMNS[width])}")
            return Layout("log", partial(_named, table, _LOG_COLUMNS[width]), inputs)
    if inputs.format == "log":
        raise JaglineError(f"{file.name} does not have the columns user, item, [rating,] time. {_NAME_THE_COLUMNS}")
    if cells is not None and width >= 4 and (inputs.format == "paddle" or _is_paddle(cells, semicolons=mostly(";"))):
        return Layout("rows", partial(_named, table, _PADDLE_COLUMNS[:width]), inputs)
    if inputs.format == "paddle":
        raise JaglineError(f"{file.name}: Paddle's rows are history;categories;item;category;label")
    is_table = users_repeat and len(widths := {len(line.split()) for line in lines}) == 1 and min(widths) > 2
    if is_table or not mostly(r"^[^\s,;|]+(\s+[^\s,;|]+)+$") or mostly("::"):
        return None
    if cells is not None:
        for name in list(cells.columns)[1:]:
            _refuse_times_as_items(cells, name, _CERTAIN_TIME)
    return Layout("sequences", partial(read_sequences, file), inputs)


def _holds(cells: Chunk, name: str, pattern: str) -> bool:
    """Whether a column's first cell and most others match."""
    matches = pc.match_substring_regex(cells.text(name), pattern).to_numpy(zero_copy_only=False)
    return bool(matches[0] and matches.mean() > 0.5)


def _refuse_times_as_items(cells: Chunk, name: str | None, pattern: str) -> None:
    if name is not None and _holds(cells, name, pattern):
        raise JaglineError(
            f"{cells.file}: {name} holds times such as {cells.text(name)[0].as_py()!r}, so it is not read as items. "
            f"{_NAME_THE_COLUMNS}"
        )


def _filled_width(cells: Chunk) -> int:
    """Without the empty column that a separator at the end of rows makes."""
    return max(number for number, name in enumerate(cells.columns, 1) if any(cells.text(name).to_pylist()))


def _is_paddle(cells: Chunk, *, semicolons: bool) -> bool:
    """Paddle's first two cells list as many categories as items. Unlike a header, its first row has a number."""
    items, categories = (lengths_of(cells.lists(name, " ")) for name in ("column_1", "column_2"))
    first = [cells.text(name)[0].as_py() for name in cells.columns]
    fits = not any(first[len(_PADDLE_COLUMNS) :]) and any(cell.removesuffix(".0").isdecimal() for cell in first)
    return fits and (items == categories).mean() >= 0.5 and (semicolons or items.max() > 1)


def _named(read: Reader, names: Sequence[str], **options: object) -> Iterator[Chunk]:
    for chunk in read(**options):
        marks = dict(zip(names, chunk.decimal_marks.values(), strict=False))
        yield replace(chunk, columns=dict(zip(names, chunk.columns.values(), strict=False)), decimal_marks=marks)


def read_sequences(file: InputFile, **options: Any) -> Iterator[Chunk]:
    """Chunks with the columns `user` and `history`."""
    for chunk in lines_below_titles(file, **options):
        words = pc.utf8_split_whitespace(chunk.text("line"))
        lengths = lengths_of(words)
        is_item = np.ones(lengths.sum(), bool)
        is_item[Lists(is_item, lengths).starts] = False
        history = arrow_lists(pc.list_flatten(words).filter(is_item), lengths - 1)
        yield replace(chunk, columns={"user": pc.list_element(words, 0), "history": history}, has_header=False)


def lines_below_titles(file: InputFile, **options: Any) -> Iterator[Chunk]:
    chunks = read_lines(file, **options)
    for first in islice(chunks, 1):
        start = _count_titles([line.split() for line in first.text("line")[: 5 * _MAX_TITLE_LINES].to_pylist()])
        if start < len(first):
            yield replace(first, columns={"line": first.columns["line"][start:]}, lines=first.lines[start:])
    yield from chunks


def _count_titles(lines: list[list[str]]) -> int:
    """Comments, and then lines of words that stand over lines whose ids all have digits."""
    comments = len(list(takewhile(lambda words: words[0] == "#", lines)))
    titles = comments + len(list(takewhile(lambda words: 2 * _without_digits(words) > len(words), lines[comments:])))
    if titles > _MAX_TITLE_LINES or len(lines) - titles < 2 or any(map(_without_digits, lines[titles:])):
        return comments
    if titles > comments and len(widths := set(map(len, lines[titles - 1 :]))) == 1 and min(widths) > 2:
        return titles - 1  # the last is the header of a table, whose columns must not be guessed
    return titles


def _without_digits(words: list[str]) -> int:
    return sum(not re.search(r"[0-9]", word) for word in words[:1000])
