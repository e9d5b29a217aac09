"""What a file holds, recognised from its start, and its rows as chunks with named columns."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow.compute as pc

from jagline import JaglineError
from jagline.formats import BadRows, Chunk, InputFile, column_key, read_lines, read_table
from jagline.recipes import say
from jagline.recipes.din._columns import Role, all_names, find, names_for, require
from jagline.recipes.din._lists import Lists, arrow_lists, lengths_of
from jagline.recipes.din._options import Inputs

Kind = Literal["log", "sequences", "rows", "items", "counts", "empty"]
Reader = Callable[..., Iterator[Chunk]]  # takes bad_rows and block_bytes

HISTORY_CATEGORIES = "history_categories"
_PADDLE_COLUMNS = ("history", HISTORY_CATEGORIES, "item", "category", "label")
_LOG_COLUMNS = {2: ("user", "item"), 3: ("user", "item", "time"), 4: ("user", "item", "rating", "time")}
_SAMPLE_BYTES = 1 << 16
_TIME = r"^([0-9]{9,}([.,][0-9]*)?$|[0-9]{1,3}([^0-9][0-9]{3}){3,}$|[0-9]{4}[-/][0-9]{2}[-/][0-9]{2})"
_MAX_TITLE_LINES = 20


class Layout(NamedTuple):
    """`rows` pairs a history with a candidate, and `counts` is Paddle's config.txt."""

    kind: Kind
    read: Reader


def recognise(file: InputFile, inputs: Inputs) -> Layout:
    lines = partial(_lines, file)
    if item_notation(file, inputs):
        return Layout("items", lines)
    table = partial(read_table, file, header=True, expected=all_names(inputs))
    header = _sample(table)
    if header is not None and inputs.format != "sequences" and (kind := _kind_by_names(header, inputs)):
        return Layout(kind, table)
    if (sample := first_chunk(lines)) is None:
        return Layout("empty", lines)
    text = sample.text("line").to_pylist()
    if len(text) == 3 and all(re.fullmatch(r"[0-9]{1,18}", line) for line in text):
        return Layout("counts", lines)
    if inputs.format == "sequences":
        return Layout("sequences", partial(_sequences, file))
    spaced = partial(split_table, file, " ", header=True)
    if (words := _sample(spaced)) is not None and find(words, "user", inputs) and find(words, "item", inputs):
        return Layout("log", spaced)
    if (layout := _without_header(file, text, inputs)) is not None:
        return layout
    header = first_chunk(table)  # this time, its errors are the user's to see
    if header is not None and header.format == "csv" and not inputs.user_column:
        raise JaglineError(
            f"cannot tell what {file.name} holds, which starts {text[0][:60]!r}. Name its columns with --user-column, "
            "--item-column and --time-column, or if it has no header, pass --format log, sequences or paddle"
        )
    return Layout("log", table)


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


def split_table(file: InputFile, separator: str, *, header: bool, bad_rows: BadRows, **size: int) -> Iterator[Chunk]:
    """A table whose cells are separated by white space, or by `::` as in the older MovieLens files."""
    names: list[str] = []
    for chunk in _lines(file, keep_header=header, bad_rows=bad_rows, **size):
        line = chunk.text("line")
        cells = pc.utf8_split_whitespace(line) if separator == " " else pc.split_pattern(line, separator)
        if not names:
            names = cells[0].as_py() if header else [f"column_{number + 1}" for number in range(len(cells[0]))]
            chunk.usable[0] = not header
        _reject_other_widths(chunk, lengths_of(cells), len(names))
        if chunk.usable.any():
            cells = cells.filter(chunk.usable)
            columns = {name: pc.list_element(cells, index) for index, name in enumerate(names)}
            yield replace(chunk, columns=columns, lines=chunk.lines[chunk.usable], has_header=header)


def _lines(file: InputFile, *, keep_header: bool = False, **options: Any) -> Iterator[Chunk]:
    """The lines below any comments, and below words that stand over lines of ids with digits: a title or a header."""
    chunks = read_lines(file, **options)
    for first in islice(chunks, 1):
        top = [line.split() for line in first.text("line")[: 5 * _MAX_TITLE_LINES].to_pylist()]
        start = comments = len(list(takewhile(lambda words: words[0] == "#", top)))
        if not keep_header:
            start += len(list(takewhile(lambda words: 2 * _count_wordy(words) > len(words), top[start:])))
            if start > _MAX_TITLE_LINES or len(top) - start < 2 or any(map(_count_wordy, top[start:])):
                start = comments
            elif start > comments and len(widths := set(map(len, top[start - 1 :]))) == 1 and min(widths) > 2:
                start -= 1  # the header of a table, whose columns must not be guessed
        if start < len(first):
            yield replace(first, columns={"line": first.columns["line"][start:]}, lines=first.lines[start:])
    yield from chunks


def _count_wordy(words: list[str]) -> int:
    return sum(not re.search(r"[0-9]", word) for word in words[:1000])


def _reject_other_widths(chunk: Chunk, widths: np.ndarray, width: int) -> None:
    chunk.reject(widths != width, lambda row: f"the row has {widths[row]} cells, but the first has {width}")


def _sample(read: Reader) -> Chunk | None:
    try:
        return first_chunk(read)
    except JaglineError:  # it is no such table; if the file is damaged, the next reader says so
        return None


def _kind_by_names(chunk: Chunk, inputs: Inputs) -> Kind | None:
    if find(chunk, "history", inputs):
        return "rows" if find(chunk, "item", inputs) or find(chunk, "label", inputs) else "sequences"
    if find(chunk, "user", inputs):
        return "log"
    if find(chunk, "item", inputs) and find(chunk, "category", inputs):
        return "items"
    if chunk.format != "csv" or (find(chunk, "item", inputs) and len(chunk.columns) > 1):
        return "log"  # whose reader names the missing column
    return None


def _without_header(file: InputFile, lines: list[str], inputs: Inputs) -> Layout | None:
    def mostly(pattern: str) -> bool:
        return 2 * sum(re.search(pattern, line) is not None for line in lines) > len(lines)

    separator = "::" if mostly("::") else None if mostly(r"[\t,;|]") else " "
    table = (
        partial(split_table, file, separator, header=False) if separator else partial(read_table, file, header=False)
    )
    cells = _sample(table)
    width = 0 if cells is None or 2 * len(cells) <= len(lines) else _filled_width(cells)
    users_repeat = len({line.split()[0] for line in lines}) < len(lines)
    if inputs.format == "auto" and cells is not None and width in (3, 4) and (separator != " " or users_repeat):
        timed = pc.match_substring_regex(cells.text(f"column_{width}"), _TIME).to_numpy(zero_copy_only=False)
        if timed[0] and timed.mean() > 0.5:
            say(f"{file.name} has no header; its columns are read as {', '.join(_LOG_COLUMNS[width])}")
            return Layout("log", partial(_named, table, _LOG_COLUMNS[width]))
    if inputs.format == "log":
        if width not in _LOG_COLUMNS:
            raise JaglineError(f"{file.name}: a log without a header has the columns user, item, [rating,] time")
        return Layout("log", partial(_named, table, _LOG_COLUMNS[width]))
    if cells is not None and width >= 4 and (inputs.format == "paddle" or _is_paddle(cells, semicolons=mostly(";"))):
        return Layout("rows", partial(_named, table, _PADDLE_COLUMNS[:width]))
    if inputs.format == "paddle":
        raise JaglineError(f"{file.name}: Paddle's rows are history;categories;item;category;label")
    is_table = users_repeat and len(widths := {len(line.split()) for line in lines}) == 1 and min(widths) > 2
    if is_table or not mostly(r"^[^\s,;|]+(\s+[^\s,;|]+)+$") or separator == "::":
        return None
    return Layout("sequences", partial(_sequences, file))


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


def _sequences(file: InputFile, **options: Any) -> Iterator[Chunk]:
    for chunk in _lines(file, **options):
        words = pc.utf8_split_whitespace(chunk.text("line"))
        lengths = lengths_of(words)
        is_item = np.ones(lengths.sum(), bool)
        is_item[Lists(is_item, lengths).starts] = False
        history = arrow_lists(pc.list_flatten(words).filter(is_item), lengths - 1)
        yield replace(chunk, columns={"user": pc.list_element(words, 0), "history": history})


def check_chosen_columns(chunk: Chunk, inputs: Inputs) -> None:
    """A column that the user named must be there: a usual name is no stand-in for a misspelt one."""
    for role in ("user", "item", "time", "rating"):
        if chosen := getattr(inputs, f"{role}_column"):
            chunk.require(chosen, remedy=f"Correct --{role}-column")
    if inputs.min_rating is not None:
        require(chunk, "rating", inputs)
