"""What a file holds (a log, sequences, labelled rows or items), and which column holds what.

The names in a header settle it. Without a header the layout is guessed from the cells, and the guess must make sense.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice, takewhile
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline import JaglineError
from jagline.features._samples import share
from jagline.features._spelling import Spelling
from jagline.features._timestamps import looks_like_times
from jagline.formats import BadRows, Chunk, InputFile, MemoryRows, read_lines, read_table
from jagline.formats._chunk import column_key
from jagline.formats._roles import (
    CATEGORY,
    CLICK,
    HISTORY,
    HISTORY_CATEGORIES,
    ITEM,
    RATING,
    TAGS,
    TIME,
    USER,
    Role,
    is_position,
)
from jagline.formats._tables import is_typed_table
from jagline.interactions._lists import is_list, lengths_of
from jagline.interactions._options import LogOptions
from jagline.util._messages import say

Kind = Literal["log", "sequences", "rows", "items", "counts", "empty"]

ROLES = (USER, ITEM, TIME, RATING, CATEGORY, HISTORY, HISTORY_CATEGORIES, CLICK)
_NAMES_SHOWN = 12
NO_COLUMN = "none"  # as in --time-column none
Reader = Callable[..., Iterator[Chunk]]  # takes bad_rows and block_bytes

_PADDLE_COLUMNS = ("history", "history_categories", "item", "category", "label")
_LOG_COLUMNS = {2: ("user", "item"), 3: ("user", "item", "time"), 4: ("user", "item", "rating", "time")}
_SAMPLE_BYTES, _LARGE_SAMPLE_BYTES = 1 << 16, 1 << 21
_MAX_TITLE_LINES = 20
_LARGE_NUMBER = r"^[0-9]{9,}([.,][0-9]*)?$|^[0-9]{1,3}([^0-9][0-9]{3}){3,}$"  # seconds since 1970, or a long id
_ENDS_IN_TIME = r":1[0-9]{9}([0-9]{3})?$"  # as in item:time
_FRACTION = r"^-?[0-9]+\.[0-9]*[1-9]0*$"
_NAME_THE_COLUMNS = (
    "name its columns by position, as in --user-column column_1, with --item-column and --time-column; or name them "
    "all in order with --columns, among them user, item and time, or user and history, or history, item and label"
)
_OR_INSIST = {
    "sequences": ". If each line is a user and then their items, pass --format sequences",
    "rows": ". If they are Paddle's rows, pass --format paddle",
}


def field_of(role: Role) -> str:
    """The field of `LogOptions` that names a role's column, such as `user_column`."""
    return role.option.removeprefix("--").replace("-", "_")


def chosen_name(role: Role, inputs: LogOptions) -> str | None:
    return getattr(inputs, field_of(role), None)


def names_for(inputs: LogOptions, *roles: Role) -> list[str]:
    """The chosen and the usual names of these roles' columns."""
    return [name for role in roles for name in role.known_names(chosen_name(role, inputs))]


def roles_by_position(inputs: LogOptions) -> list[Role]:
    """The roles whose column the user gave by its position, such as `column_2`."""
    return [role for role in ROLES if is_position(chosen_name(role, inputs))]


def without_positions(inputs: LogOptions, roles: Collection[Role] = ROLES) -> LogOptions:
    """The options for another table than the one in which the user counted the columns."""
    cleared: dict = {field_of(role): None for role in roles_by_position(inputs) if role in roles}
    return replace(inputs, **cleared) if cleared else inputs


def required_ids(chunk: Chunk, name: str, spelling: Spelling, advice: str = "") -> pa.Array:
    """A column with one id in each row. A row without one is a bad row."""

    def problem(row: int) -> str:
        cell = chunk.columns[name][row].as_py()
        found = f"{cell!r}, which means that it is missing" if cell and isinstance(cell, str) else "empty"
        return f"{name} is {found}{advice}"

    ids = spelling.ids(chunk, name)
    chunk.reject(pc.binary_length(ids).to_numpy() == 0, problem)
    return ids


def say_unused(where: str, names: Collection[str]) -> None:
    if names:
        more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
        say(f"columns of {where} that are not used: {', '.join(map(repr, list(names)[:_NAMES_SHOWN]))}{more}")


@dataclass(frozen=True)
class LogChunk:
    """A chunk of interactions, with the `kind` of its rows and the options that name its columns."""

    chunk: Chunk
    inputs: LogOptions
    kind: Kind = "log"
    rows: MemoryRows | None = None  # all the rows, if they were given in memory
    _found: dict[Role, str | None] = field(default_factory=dict, init=False)

    def find(self, role: Role) -> str | None:
        """The column that the user chose for a role, or else one with a usual name that was chosen for no other."""
        if role not in self._found:
            self._found[role] = self._chosen.get(role) or self._usual(role)
        return self._found[role]

    def require(self, role: Role, remedy: str | None = None) -> str:
        if name := self.find(role):
            return name
        name = role.require(self.chunk, trained=chosen_name(role, self.inputs), remedy=remedy)
        raise JaglineError(f"{self.chunk.file}: the options give {name!r} another use; name one with {role.option}")

    def lacks(self, name: str | None) -> np.ndarray:
        """True for each row that has no cell in this column, not even an empty one. Only dicts can differ in that."""
        if name is None or self.rows is None or self.rows.is_frame:
            return np.full(len(self.chunk), name is None)
        keys = [key for key in self.rows.names if column_key(str(key)) == column_key(name)]
        absent = [[cell is ... for cell in self.rows.cells(key, absent=...)] for key in keys]
        return np.all(absent, axis=0)[self.chunk.lines - 1] if keys else np.zeros(len(self.chunk), bool)

    def require_beside_user(self, name: str | None, what: str, problem: str) -> None:
        """For an export that lacks data of its run: refuse a row that names a user and has no cell in this column.

        The run would score such a row, so it is no bad row, and is never skipped.
        """
        if (user := self.find(USER)) is None:
            return
        is_named = pc.binary_length(self.chunk.text(user)).to_numpy() > 0
        if len(rows := np.flatnonzero(is_named & self.lacks(name))):
            raise JaglineError(
                f"{self.chunk.where(rows[0])} has a user and no {what}, and this export {problem}, or export the run "
                "again with --with-histories (in Python, with_histories=True)"
            )

    def require_history(self) -> None:
        self.require_beside_user(self.find(HISTORY), "history", "holds no histories. Give each row its history")

    def require_chosen(self) -> None:
        """In training, a column that the user named must be there: a usual name is no stand-in for a misspelt one."""
        for role in ROLES:
            if role is not CATEGORY and (chosen := chosen_name(role, self.inputs)) not in (None, NO_COLUMN):
                role.require(self.chunk, chosen)
        if self.inputs.min_rating is not None:
            self.require(RATING)

    def labels(self) -> np.ndarray | None:
        """True for each positive row: its label is 1, and its rating reaches --min-rating. None if it has neither."""
        chunk, positive = self.chunk, None
        if label := self.find(CLICK):
            remedy = f"If these are ratings, pass --rating-column {label}, with --min-rating"
            positive = chunk.labels(label, remedy=remedy) > 0
        if self.inputs.min_rating is not None and (rating := self.find(RATING)):
            ratings = chunk.numbers(rating)
            chunk.reject(np.isnan(ratings), lambda row: f"{rating} is missing, and --min-rating needs it")
            positive = (ratings >= self.inputs.min_rating) & (True if positive is None else positive)
        return positive

    def item_categories(self) -> str | None:
        """The column of categories in a table that describes items."""
        if name := self.find(CATEGORY) or TAGS.find(self.chunk):
            return name
        # RecBole marks lists of words by their type, and lists the words of a title in that way too.
        lists = [name for name in self.chunk.columns if name.endswith(":token_seq")]
        lists = [name for name in lists if not re.search("title|name|description", name, re.IGNORECASE)]
        return lists[0] if len(lists) == 1 else None

    def _usual(self, role: Role) -> str | None:
        # The chosen column of categories may be one of --items, so its name is not taken here.
        taken = [name for other, name in self._chosen.items() if other is not CATEGORY]
        names = () if chosen_name(role, self.inputs) == NO_COLUMN else role.names
        return next((name for name in map(self.chunk.find, names) if name and name not in taken), None)

    @cached_property
    def _chosen(self) -> dict[Role, str]:
        names = {role: chosen_name(role, self.inputs) for role in ROLES}
        return {role: found for role, name in names.items() if name and (found := self.chunk.find(name))}


def with_a_row_for_each_event(columns: LogChunk) -> Iterator[Chunk]:
    """Flatten sessions whose events are a list of objects. Each event's row also gets its session's columns."""
    chunk, history = columns.chunk, columns.find(HISTORY)
    candidates = [] if columns.find(ITEM) else [history] if history else list(chunk.columns)
    for name in candidates:
        if (events := _objects_in(chunk.columns[name])) is not None:
            yield from _flattened(chunk, name, events)
            return
    yield chunk


def _objects_in(column: pa.Array) -> MemoryRows | None:
    if not is_list(column) or not len(entries := pc.list_flatten(column)):
        return None
    if pa.types.is_struct(entries.type):
        return MemoryRows(pa.table(entries.flatten(), names=[field.name for field in entries.type]))
    if pa.types.is_string(entries.type) and pc.all(pc.starts_with(entries, '{"'), skip_nulls=False).as_py():
        with suppress(ValueError, RecursionError):  # the JSON reader leaves an object inside a list as its text
            return MemoryRows(map(json.loads, entries.to_pylist()))
    return None


def _flattened(sessions: Chunk, name: str, events: MemoryRows) -> Iterator[Chunk]:
    counts = pc.list_value_length(sessions.columns[name]).fill_null(0).to_numpy()
    owners, start = np.repeat(np.arange(len(sessions)), counts), 0
    for part in read_table(events.file()):
        rows = owners[start : start + len(part)]
        outer = {key: column.take(rows) for key, column in sessions.columns.items() if key != name}
        yield replace(sessions, columns=outer | dict(part.columns), lines=sessions.lines[rows], key_order=())
        start += len(part)


class FileLayout(NamedTuple):
    """How to read a file. The kind `rows` pairs a history with a candidate, and `counts` is Paddle's config.txt."""

    kind: Kind
    read: Reader
    inputs: LogOptions
    is_guess: bool = False


def recognise(file: InputFile, inputs: LogOptions, *, scoring: bool = False, labelled: bool = True) -> FileLayout:
    """The file's layout, or an error that says how to name its columns."""
    lines = partial(_lines_below_titles, file)
    if item_notation(file, inputs):
        return FileLayout("items", lines, inputs)
    # In a file to predict, a row of empty cells must not be passed over: all later scores would move up.
    table = partial(read_table, file, keep_empty_rows=not labelled)
    if inputs.format != "sequences" and (named := _by_names(table, inputs, scoring=scoring, labelled=labelled)):
        return named
    if is_typed_table(file):  # which has no rows, or an error that its reader gives
        return FileLayout("log", table, inputs)
    if (sample := _first_chunk(lines)) is None:
        return FileLayout("empty", lines, inputs)
    text = sample.text("line").to_pylist()
    if len(text) == 3 and all(re.fullmatch(r"[0-9]{1,18}", line) for line in text):
        return FileLayout("counts", lines, inputs)

    doubt = insist = ""
    for layout in _without_header(file, table, text, inputs):
        # The users of a large log need not repeat in its first lines, so a larger sample has the last word.
        check = partial(_nonsense, layout, labelled=labelled)
        if not (found := layout.is_guess and check(_SAMPLE_BYTES) and check(_LARGE_SAMPLE_BYTES)):
            if layout.is_guess and layout.kind == "log" and (chunk := _first_chunk(layout.read)):
                say(f"{file.name} has no header; its columns are read as {', '.join(chunk.columns)}")
            return layout
        doubt, insist = doubt or f", and is not read as {found}", _OR_INSIST.get(layout.kind, "")

    table = partial(table, expected=names_for(inputs, *ROLES))
    sample = _first_chunk(table)  # this time, its errors are the user's to see
    if sample is None or sample.format != "csv" or file.columns or (inputs.user_column and sample.has_header):
        return FileLayout("log", table, inputs)  # whose reader names the missing column
    if sample.has_header:
        raise JaglineError(
            f"cannot tell what {file.name} holds: it starts {text[0][:60]!r}{doubt}. If that is a header, name its "
            f"columns with --user-column, --item-column and --time-column. If not, {_NAME_THE_COLUMNS}{insist}"
        )
    raise JaglineError(
        f"{file.name} has no header line: it starts {text[0][:60]!r}{doubt}. To read it, {_NAME_THE_COLUMNS}{insist}"
    )


def kind_by_names(columns: LogChunk) -> Kind | None:
    if columns.find(HISTORY):
        return "rows" if columns.find(ITEM) or columns.find(CLICK) else "sequences"
    if columns.find(USER):
        return "log"
    if columns.find(ITEM) and columns.item_categories():
        return "items"
    if columns.chunk.format != "csv" or (columns.find(ITEM) and len(columns.chunk.columns) > 1):
        return "log"  # whose reader names the missing column
    return None


def item_notation(file: InputFile, inputs: LogOptions) -> Literal["map", "python"] | None:
    """Whether the file is one JSON map or lines of Python dicts. A map's one line may be too long to read as a line."""
    with file.open() as stream:
        start = stream.read(1 << 20).replace(b"\0", b"").decode("ascii", "ignore").lstrip()
    if start.startswith("{'"):
        return "python"
    if not start.startswith("{") or re.search(r"\}\s*,?\s*\n\s*\{", start):
        return None
    columns = set(map(column_key, names_for(inputs, USER, ITEM, HISTORY)))
    return "map" if columns.isdisjoint(map(column_key, re.findall(r'"([^"]{1,40})"\s*:', start))) else None


def _first_chunk(read: Reader, size: int = _SAMPLE_BYTES) -> Chunk | None:
    return next(read(bad_rows=BadRows(skip=True), block_bytes=size), None)


def sample_of(read: Reader) -> Chunk | None:
    """The first chunk, or None if the file cannot be read in this way. If it is damaged, the next reader says so."""
    try:
        return _first_chunk(read)
    except JaglineError:
        return None


def _by_names(table: Reader, inputs: LogOptions, *, scoring: bool, labelled: bool) -> FileLayout | None:
    """The layout of a table whose header says what it holds."""
    read: Reader = partial(table, expected=names_for(inputs, *ROLES))
    if labelled:
        read = partial(_unnested, read, without_positions(inputs))
    if (sample := sample_of(read)) is None or not sample.has_header:
        return None
    usual = LogChunk(sample, without_positions(inputs))
    if scoring:  # a run keeps positions only if it was trained on files without a header
        inputs = usual.inputs
    elif roles_by_position(inputs) and sample.format == "csv":
        if len(sample.columns) == 1:  # its cells may lie between spaces
            return None
        if kind_by_names(usual) == "items":
            return FileLayout("items", read, usual.inputs)
        if not any(map(usual.find, ROLES)):
            say(f"the first line of {sample.file} is read as a header; if it is a row, name the columns with --columns")
    kind = kind_by_names(LogChunk(sample, inputs))
    return None if kind is None else FileLayout(kind, read, inputs)


def _unnested(read: Reader, inputs: LogOptions, **options: Any) -> Iterator[Chunk]:
    for chunk in read(**options):
        yield from with_a_row_for_each_event(LogChunk(chunk, inputs))


def _without_header(file: InputFile, table: Reader, lines: list[str], inputs: LogOptions) -> Iterator[FileLayout]:
    """The layouts that fit, best first: the user's own, a log if it ends in times, Paddle's rows, and sequences."""

    def mostly(pattern: str) -> bool:
        return 2 * sum(re.search(pattern, line) is not None for line in lines) > len(lines)

    unnamed, given, is_guess = without_positions(inputs), inputs.format, inputs.format == "auto"
    if given == "sequences":
        yield FileLayout("sequences", partial(_read_sequences, file), unnamed)
    table = partial(table, header=False)
    if (cells := sample_of(table)) is None or len(cells.columns) == 1 or _has_spaced_ids(cells, lines, inputs):
        cells = sample_of(table := partial(table, separator=" "))
    if cells is not None and not cells.has_header and 2 * len(cells) > len(lines):
        if given != "paddle" and {USER, ITEM, HISTORY} & {*roles_by_position(inputs)}:
            columns = LogChunk(cells, inputs)
            if (item := columns.find(ITEM)) and _are_dates(cells.text(item)):
                raise JaglineError(f"{file.name}: {_holds(item, 'times', cells.text(item))}; correct --item-column")
            yield FileLayout(kind_by_names(columns) or "log", table, inputs)
        # A separator at the end of rows makes an empty column.
        width = max(number for number, name in enumerate(cells.columns, 1) if any(cells.text(name).to_pylist()))
        last = cells.text(f"column_{width}")
        is_timed = width > 2 and _may_be_times(last[:1]) and _may_be_times(last)
        if width in _LOG_COLUMNS and (given == "log" or (is_guess and is_timed)):
            yield FileLayout("log", partial(_with_names, table, _LOG_COLUMNS[width]), unnamed, is_guess=True)
        if width >= 4 and (given == "paddle" or (is_guess and _is_paddle(cells, semicolons=mostly(";")))):
            yield FileLayout("rows", partial(_with_names, table, _PADDLE_COLUMNS[:width]), unnamed, is_guess)
    if given == "paddle":
        raise JaglineError(f"{file.name}: Paddle's rows are history;categories;item;category;label")
    # Where a line has spaces too, several tabs lie between the cells of a table.
    if is_guess and mostly(r"^[^\s,;|]+(\s+[^\s,;|]+)+$") and not mostly(r"::|^(?=.* ).*\t.*\t"):
        yield FileLayout("sequences", partial(_read_sequences, file), unnamed, is_guess)


def _with_names(read: Reader, names: Sequence[str], **options: Any) -> Iterator[Chunk]:
    """The chunks of a table without a header, with these names for its first columns, and without the others."""
    for chunk in read(**options):
        marks = dict(zip(names, chunk.decimal_marks.values(), strict=False))
        yield replace(chunk, columns=dict(zip(names, chunk.columns.values(), strict=False)), decimal_marks=marks)


def _has_spaced_ids(cells: Chunk, lines: list[str], inputs: LogOptions) -> bool:
    """Whether the user's or the item's cell is several numbers, as `1 7 5` is in a line that mixes spaces and tabs."""
    names = ["column_1", "column_2"] if inputs.format == "log" else map(LogChunk(cells, inputs).find, (USER, ITEM))
    is_spaced = any(name and share(cells.text(name), r"^\S*\d\S*( +\S*\d\S*)+$") > 0.9 for name in names)
    return is_spaced and "\t" in lines[-1]


def _is_paddle(cells: Chunk, *, semicolons: bool) -> bool:
    """Paddle's first two cells list as many categories as items. Unlike a header, its first row has a number."""
    items, categories = (lengths_of(cells.lists(name, " ")) for name in ("column_1", "column_2"))
    first = [cells.text(name)[0].as_py() for name in cells.columns]
    fits = not any(first[len(_PADDLE_COLUMNS) :]) and any(cell.removesuffix(".0").isdecimal() for cell in first)
    return fits and (items == categories).mean() >= 0.5 and (semicolons or items.max() > 1)


def _nonsense(layout: FileLayout, size: int, *, labelled: bool) -> str | None:
    """The check of a guessed layout on its first `size` bytes: why they cannot be users and their items, or None."""
    if (chunk := _first_chunk(layout.read, size)) is None:
        return None
    users = (chunk.text("user") if layout.kind != "rows" else pa.array(chunk.lines)).to_pylist()
    rows = (chunk.lists("item") if layout.kind == "log" else chunk.lists("history", " ")).to_pylist()
    problem = {"log": _is_no_log, "sequences": _is_a_table}.get(layout.kind, lambda *_: None)(chunk, users, rows)
    events = [(user, item) for user, row in zip(users, rows, strict=True) for item in row[:2]]
    count = len(set(events) if layout.kind == "log" else events)
    if not problem and labelled and len(users) >= 5 and count <= len(set(users)):
        problem = "no user would have two items"
    name = {"log": ", ".join(chunk.columns), "rows": "Paddle's rows"}.get(layout.kind, layout.kind)
    return problem and f"{name}, since {problem}"


def _is_no_log(chunk: Chunk, users: list[str], rows: list[list[str]]) -> str | None:
    items, last = chunk.text("item"), chunk.text(list(chunk.columns)[-1])
    if _are_dates(chunk.text("user")):
        return _holds("column_1", "times", chunk.text("user"))
    if problem := _no_ids("column_2", items, beside=[last]):
        return problem
    if "rating" in chunk.columns and len(chunk.text("rating").unique()) > max(len(items.unique()), 11):
        return "column_3 has more distinct values than column_2, as items would and ratings would not"
    return None


def _is_a_table(chunk: Chunk, users: list[str], rows: list[list[str]]) -> str | None:
    """In sequences each user has one line, and the items at every place of a line look alike."""
    places = ([row[place] for row in rows[:200] if len(row) > place] for place in range(8))
    columns = [pa.array(cells) for cells in places if 2 * len(cells) > len(rows[:200])]
    for number, cells in enumerate(columns, 2):
        if problem := _no_ids(f"column_{number}", cells, beside=columns):
            return problem
    is_even, repeats = len(set(map(len, rows))) == 1, len(users) - len(set(users))
    if len(columns) < 2:  # a user and one item on each line, where users do repeat
        return None
    if repeats > (0 if is_even else len(users) / 2):
        return "its users repeat, as in a table"
    if is_even and len(rows) > 1 and _count_words([users[0], *rows[0]]) > len(rows[0]) and not _count_words(rows[1]):
        return "its first line has names, as a table's header does"
    numbers = [int(user) for user in users if re.fullmatch("[0-9]{1,18}", user)]
    if len(numbers) < max(10, len(users)) or numbers[-1] - numbers[0] != len(users) - 1:
        return None
    # Users may be numbered too. In a table, column_2 has values of its own, or one column has far fewer than another.
    first, later = {item for row in rows for item in row[:1]}, [item for row in rows for item in row[1:]]
    stands_apart = len(first) > 1 and first.isdisjoint(later) and 3 * len(set(later)) < 2 * len(later)
    counts = sorted(len(cells.unique()) for cells in columns)
    is_lopsided = is_even and len(users) >= 20 and len(columns) < 5 and 1 < counts[0] <= counts[-1] / 2
    return "column_1 numbers the rows of a table" if stands_apart or is_lopsided else None


def _no_ids(name: str, cells: pa.Array, beside: list[pa.Array]) -> str | None:
    """Why a column holds no items. Large numbers may be ids, unless a column `beside` it shows that ids are short."""
    is_large = share(cells, _LARGE_NUMBER) > 0.9 and len(cells) > 2
    if _are_dates(cells) or share(cells, _ENDS_IN_TIME) > 0.9 or (is_large and not all(map(_may_be_times, beside))):
        return _holds(name, "times", cells)
    return _holds(name, "amounts", cells) if share(cells, _FRACTION) > 0.2 else None


def _are_dates(cells: pa.Array) -> bool:
    return bool(looks_like_times(cells).mean() > 0.5)


def _may_be_times(cells: pa.Array) -> bool:
    return _are_dates(cells) or share(cells, _LARGE_NUMBER) > 0.5


def _holds(name: str, what: str, cells: pa.Array) -> str:
    return f"{name} holds {what} such as {cells[0].as_py()[:40]!r}, which are no items"


def _read_sequences(file: InputFile, **options: Any) -> Iterator[Chunk]:
    """Lines of `user item item ...`, as chunks with the columns `user` and `history`."""
    for chunk in _lines_below_titles(file, **options):
        words = pc.utf8_split_whitespace(chunk.text("line"))
        columns = {"user": pc.list_element(words, 0), "history": pc.list_slice(words, 1)}
        yield replace(chunk, columns=columns, has_header=False)


def _lines_below_titles(file: InputFile, **options: Any) -> Iterator[Chunk]:
    chunks = read_lines(file, **options)
    for first in islice(chunks, 1):
        start = _count_titles([line.split() for line in first.text("line")[: 5 * _MAX_TITLE_LINES].to_pylist()])
        if start < len(first):
            yield replace(first, columns={"line": first.columns["line"][start:]}, lines=first.lines[start:])
    yield from chunks


def _count_titles(lines: list[list[str]]) -> int:
    """Titles are comments, and then lines of words that stand over lines whose ids all have digits."""
    comments = len(list(takewhile(lambda words: words[0] == "#", lines)))
    titles = comments + len(list(takewhile(lambda words: 2 * _count_words(words) > len(words), lines[comments:])))
    if titles > _MAX_TITLE_LINES or len(lines) - titles < 2 or any(map(_count_words, lines[titles:])):
        return comments
    if titles > comments and len(widths := set(map(len, lines[titles - 1 :]))) == 1 and min(widths) > 2:
        return titles - 1  # the last is the header of a table, whose columns must not be guessed
    return titles


def _count_words(cells: list[str]) -> int:
    """How many cells have no digit."""
    return sum(not re.search(r"[0-9]", cell) for cell in cells[:1000])
