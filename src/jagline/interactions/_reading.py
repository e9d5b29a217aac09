"""A source's rows as chunks of a known kind, and their cells as ids, histories and times."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline import JaglineError
from jagline.features._samples import SAMPLE_ROWS, ColumnSample, share
from jagline.features._spelling import Spelling, are_short_codes, guess_padding, separator_of
from jagline.features._timestamps import TimeColumn, TimeFormat, UnclearDates, find_time_column
from jagline.features.kinds._ids import Category, History
from jagline.formats import Chunk, InputFile, MemoryRows, read_table
from jagline.formats._chunk import BadRows, column_key
from jagline.formats._raw_input import Source
from jagline.formats._roles import (
    CATEGORY,
    CLICK,
    EXCLUDE,
    HISTORY,
    HISTORY_CATEGORIES,
    ITEM,
    RATING,
    ROW_ID,
    SESSION,
    TIME,
    USER,
    Role,
    is_position,
)
from jagline.interactions._catalog import Catalog, Spellings, marks_outside
from jagline.interactions._histories import Histories
from jagline.interactions._layouts import (
    NO_COLUMN,
    ROLES,
    Kind,
    LogChunk,
    Reader,
    chosen_name,
    field_of,
    kind_by_names,
    names_for,
    recognise,
    required_ids,
    roles_by_position,
    say_unused,
    with_a_row_for_each_event,
    without_positions,
)
from jagline.interactions._lists import lengths_of
from jagline.interactions._options import LogOptions
from jagline.util._messages import quietly, say

Purpose = Literal["labelled", "score", "rank"]

_ROLES_READ: dict[Kind, tuple[Role, ...]] = {
    "log": (USER, ITEM, CLICK, CATEGORY),
    "sequences": (USER, HISTORY),
    "rows": (USER, HISTORY, HISTORY_CATEGORIES, ITEM, CATEGORY, CLICK),
}
_MOST_SPACED = 0.05  # a few ids such as `BANK CHARGES` do not stop spaces from separating the others
_SAMPLED_HISTORIES = 500
_MAY_BE_PADDED = r"(?i)pad|\b0\b|-1\b"  # which spares most requests a second split
_PLAIN_ID = re.compile(r"[\w-]{1,200}", re.ASCII)
_OBJECTS = r"""^\[?\s*\{\s*["'][^"']*["']\s*:"""


@dataclass(frozen=True, kw_only=True)
class Reading:
    """A source of interactions, with the options and the parts of a run that reading it needs.

    Args:
        spellings: How the model's training files were spelt. Without a model, the first rows settle that.
        like: Items to list beside those of the input, so that a log's negatives are drawn from them too.
        users: The histories of the users that rows for prediction may name.
        training_items: The catalog of those histories, for its categories. An export may have it without `users`.
        next_item: For sasrec: all labelled input becomes histories, and predictions need no candidate.
        continues: The histories are to be added to those of an earlier run.
        is_older: For a resume of a run from before din kept times, and before a good rating undid a bad one.
        other_columns: Columns that the recipe reads itself.
    """

    source: Source
    inputs: LogOptions
    spellings: Spellings | None = None
    like: Catalog | None = None
    users: Histories | None = None
    training_items: Catalog | None = None
    next_item: bool = False
    continues: bool = False
    is_older: bool = False
    other_columns: tuple[str, ...] = ()

    @property
    def purpose(self) -> Purpose:
        """Whether rows come with a label, with a candidate to score, or with a history alone."""
        if self.source.labelled:
            return "labelled"
        return "score" if self.source.options.top is None else "rank"

    @property
    def lacks_users(self) -> bool:
        """Whether these are rows to predict for, by an export that has left out its run's histories."""
        return self.users is None and self.training_items is not None

    def is_log(self, kind: Kind) -> bool:
        """Whether rows of this kind are joined into one history for each user. To predict, each stands alone."""
        return self.source.labelled and (kind != "rows" or self.next_item)


class ChunkReader:
    """Gives the rows of all data files, and sets the other files aside.

    Attributes:
        cells: Reads the cells of those rows.
        item_files: The files that describe items.
        counts: Paddle's config.txt.
        names_at_positions: For each option that gives a position in a file with a header, the name of that column.
    """

    def __init__(self, reading: Reading) -> None:
        self._reading, self._source = reading, reading.source
        self.cells = CellReader(reading)
        self.item_files: list[InputFile] = []
        self.counts: Chunk | None = None
        self.names_at_positions: dict[str, str | None] = {}
        self._unused: dict[str, None] = {}

    def chunks(self) -> tuple[Kind | None, Iterator[LogChunk]]:
        """The kind of the first chunk, or None if there are no rows, and all the chunks."""
        rows = self._source.rows
        chunks = self._checked(self._of_files() if rows is None else self._in_memory(rows))
        first = list(islice(chunks, 1))
        return first[0].kind if first else None, chain(first, chunks)

    def _of_files(self) -> Iterator[LogChunk]:
        source, inputs = self._source, self._reading.inputs
        if inputs.items is not None:  # a position counts the columns of one table, and categories are then that file's
            inputs = without_positions(inputs, [CATEGORY])
        for file in source.files():
            layout = recognise(file, inputs, scoring=source.scoring, labelled=source.labelled)
            if layout.kind == "items" and source.labelled:
                self.item_files.append(file)
            elif layout.kind == "items":
                raise JaglineError(f"{file.name} has neither histories nor users; to give categories, pass --items")
            elif layout.kind == "counts":
                self.counts = next(layout.read())
            elif layout.kind != "empty":
                for chunk in layout.read(bad_rows=source.bad_rows):
                    yield LogChunk(chunk, layout.inputs, layout.kind)

    def _in_memory(self, rows: MemoryRows) -> Iterator[LogChunk]:
        """One row may give a list and the next one text, so such lists become text."""
        inputs = without_positions(self._reading.inputs)
        mark = min(self.cells.spellings.separators, default=" ")  # a control character, if one is allowed
        marks = dict.fromkeys(names_for(inputs, HISTORY, EXCLUDE), mark)
        marks |= dict.fromkeys(names_for(inputs, CATEGORY), "|")
        for chunk in read_table(rows.joined(marks).file(), bad_rows=self._source.bad_rows):
            if not self._source.labelled:
                yield LogChunk(chunk, inputs, "rows", rows)
                continue
            for flat in with_a_row_for_each_event(LogChunk(chunk, inputs)):
                kind = kind_by_names(LogChunk(flat, inputs))
                yield LogChunk(flat, inputs, kind if kind in ("rows", "sequences") else "log")

    def _checked(self, chunks: Iterator[LogChunk]) -> Iterator[LogChunk]:
        is_log = None
        for columns in chunks:
            was_log, is_log = is_log, self._reading.is_log(columns.kind)
            if was_log not in (None, is_log):
                raise JaglineError(f"{columns.chunk.file}: a log and labelled rows cannot be mixed; give one kind")
            if columns.kind == "rows" and is_log and self._reading.like is None:
                raise JaglineError(
                    f"{columns.chunk.file} has a history and an item in each row, and one row could give away "
                    "another's target. Train on a log, or on one whole sequence for each user"
                )
            if self._reading.purpose == "rank" and (item := columns.find(ITEM)):
                problem = f"{item!r} of {columns.chunk.file} is not read: each row asks for the best of all items"
                if columns.inputs.min_rating is not None and columns.find(RATING):
                    problem = problem.replace("is not read", "is read only for its bad ratings")
                self._source.warn(f"{problem}. To make it count, end the row's history with it", kind="candidate")
            if self._reading.like is None:
                columns.require_chosen()
            self.cells.look_at(columns)
            yield columns
            self._note_columns(columns)  # afterwards, since a column that is missing matters more
        say_unused(self._source.name, self._unused)

    def _note_columns(self, columns: LogChunk) -> None:
        chunk, times = columns.chunk, self.cells.time_names
        if chunk.has_header:
            # A column without a name, such as the index that pandas writes, cannot be a misspelt one.
            names = [name for name in chunk.columns if not is_position(name) and name != "Unnamed: 0"]
            expected = [*map(columns.find, ROLES), ROW_ID.find(chunk), *times]
            expected += map(chunk.find, self._reading.other_columns)
            expected += [EXCLUDE.find(chunk)] if self._reading.purpose == "rank" else []
            self._source.note_columns(chunk, names, expected=expected)
        if self._source.scoring:
            if columns.kind == "log" and chunk.has_header and any(map(ITEM.is_usual, self._source.training_columns)):
                histories = [name for name in self._source.training_columns if HISTORY.is_usual(name)]
                self._source.check_columns(chunk, missing=histories[:1], consequence="the rows are read as a log")
            is_log = columns.kind == "log" and self._source.labelled  # rows to predict for need no ratings
            if is_log and chunk.has_header and columns.inputs.min_rating is not None:
                missing = [] if columns.find(RATING) else [chosen_name(RATING, columns.inputs) or RATING.names[0]]
                self._source.check_columns(chunk, missing=missing, consequence="every interaction reaches --min-rating")
            return
        used = {*map(columns.find, _ROLES_READ[columns.kind]), *times}
        if columns.kind != "sequences" and columns.inputs.min_rating is not None:
            used.add(columns.find(RATING))
        self._unused |= dict.fromkeys(name for name in chunk.columns if name not in used)
        if chunk.has_header:
            for role in roles_by_position(columns.inputs):
                self.names_at_positions.setdefault(field_of(role), columns.find(role))


class CellReader:
    """Reads a source's cells by the rules that all recipes share, and settles what those rules leave to the data."""

    def __init__(self, reading: Reading) -> None:
        self._reading, self._source = reading, reading.source
        self._is_settled = reading.spellings is not None
        self.spellings = reading.spellings or Spellings()
        self.padding = reading.inputs.padding or self.spellings.padding
        self._separators = self.spellings.separators
        self._time: TimeColumn | None = None
        self._first_time: TimeColumn | None = None
        self._looked_at: tuple[str, ...] = ()
        self.id_columns: dict[str, str] = {}  # the names of the columns of ids, by role

    @property
    def time_names(self) -> list[str]:
        """The columns that hold the times of the latest chunk."""
        return [name for name in (self._time.name, self._time.clock) if name] if self._time else []

    @property
    def time_format(self) -> TimeFormat:
        """The format in which a store keeps the times: the first file's if it has numbers, or else seconds."""
        time = self._first_time
        return TimeFormat() if time is None or time.clock or self._reading.inputs.time_format else time.format

    def spellings_of(self, ids: pa.Array) -> Spellings:
        """The spellings for a catalog of these ids, once all files are read."""
        separators = marks_outside(ids, most_spaced=0 if self.spellings.separator.strip(" ") else _MOST_SPACED)
        return replace(
            self.spellings, separators=separators, padding=self.padding, time=self._first_time or self.spellings.time
        )

    def look_at(self, columns: LogChunk) -> None:
        """Settle what the first rows of a file say. Call it for each chunk, before its cells are read."""
        chunk = columns.chunk
        if (key := (chunk.file, *chunk.columns)) == self._looked_at:
            return
        is_first_chunk, self._looked_at = not self._looked_at, key
        found = {"history": columns.find(HISTORY), "item": columns.find(ITEM), "user": columns.find(USER)}
        self.id_columns |= {role: name for role, name in found.items() if name}
        if self._reading.like is None:
            self._settle_ids(columns)
        if history := columns.find(HISTORY):
            self._check_histories(_head(chunk, history, _SAMPLED_HISTORIES), history)
        is_timed = columns.kind == "log"
        if columns.kind == "sequences" and (user := columns.find(USER)):  # times order a user's rows, such as baskets
            is_timed = len(chunk.text(user).unique()) < len(chunk) if is_first_chunk else self._first_time is not None
        self._time = self._time_column(columns, needed=not history) if is_timed and self._source.labelled else None
        self._first_time = self._first_time or self._time
        self._is_settled = True

    def items(self, chunk: Chunk, name: str) -> pa.Array:
        return required_ids(chunk, name, self.spellings.items)

    def users(self, columns: LogChunk) -> pa.Array:
        """A row without a user is a bad row, since all such rows would otherwise make up one history."""
        name, session = columns.require(USER), SESSION.find(columns.chunk)
        advice = "" if session in (None, name) else f" (to take each session for a user, pass --user-column {session})"
        return required_ids(columns.chunk, name, self.spellings.users, advice)

    def histories(self, chunk: Chunk, name: str) -> pa.Array:
        """Lists of ids, without missing ids and padding."""
        return self.spellings.items.lists(chunk, name, self._separators, self._padding_id)

    def history_categories(self, chunk: Chunk, history: str, name: str) -> pa.Table:
        """The (item, category) pairs of two columns whose lists are equally long."""
        spelling = self.spellings.items
        items, categories = (spelling.items(chunk, each, self._separators) for each in (history, name))
        chunk.columns = {**chunk.columns, history: items}  # so that it is split only once
        wanted, given = lengths_of(items), lengths_of(categories)
        chunk.reject(wanted != given, lambda row: f"the history has {wanted[row]} items but {given[row]} categories")
        item = spelling.normalize(items.filter(chunk.usable).flatten())
        category = Spelling().normalize(categories.filter(chunk.usable).flatten())
        is_blank = pc.or_(pc.is_in(item, pa.array(["", self._padding_id or ""])), pc.equal(category, ""))
        return pa.table({"item": item, "category": category}).filter(pc.invert(is_blank))

    def plain_ids(self, values: list[Any], users: int) -> pa.Array | None:
        """For a fast path: some `users` and then items as text, or None unless they need no reading.

        They need none if they are plain words, and the items are spelt as the catalog spells them.
        """
        if not {str, int}.issuperset(map(type, values)):
            return None
        texts = list(map(str, values))
        may_be_padding = {self._padding_id, "0"}.intersection(texts[users:])  # the usual way warns of zeros
        if may_be_padding or not all(map(_PLAIN_ID.fullmatch, texts)):
            return None
        ids = pa.array(texts, pa.string())
        return ids if self.spellings.items.normalize(ids[users:]).equals(ids[users:]) else None

    def times(self, chunk: Chunk) -> np.ndarray | None:
        """Seconds, or numbers that only order the rows. None if the file has no times."""
        return self._time.read(chunk, required=True) if self._time else None

    @property
    def _padding_id(self) -> str | None:
        padding, spelling = self.padding, self.spellings.items
        if padding and spelling.printed != "any":  # such a spelling trims brackets from a list's items
            padding = padding.strip("[]")
        return padding and spelling.normalize(pa.array([padding]))[0].as_py()

    def _settle_ids(self, columns: LogChunk) -> None:
        """Find the separator of this training file's histories. The first file also settles how ids are spelt."""
        chunk, (item, history, user) = columns.chunk, map(columns.find, (ITEM, HISTORY, USER))
        items, found = _sample(chunk, item) if item else ColumnSample(""), self.spellings
        if history:
            sample = _sample(chunk, history, _SAMPLED_HISTORIES)
            marks = marks_outside(items.cells, most_spaced=_MOST_SPACED)
            separator = "" if sample.holds_lists else separator_of(sample, marks)
            self._separators = separator or marks
            if not self._is_settled:
                lists = History.split_at(sample, self._separators)
                found = replace(
                    found, items=lists.spelling, separator=separator, printing=lists.printing, numeral=lists.numeral
                )
        if item and not self._is_settled:
            ids = Category.named(items)
            if are_short_codes(set(items.distinct.to_pylist())):
                nulls = tuple(word for word in ids.spelling.nulls if word != "NA")
                ids = replace(ids, spelling=replace(ids.spelling, nulls=nulls))
            found = replace(found, items=ids.spelling, numeral=ids.numeral or found.numeral)
        if user and not self._is_settled:
            found = replace(found, users=replace(found.users, digits=Spelling.of(_head(chunk, user).text(user)).digits))
        self.spellings = found

    def _check_histories(self, head: Chunk, name: str) -> None:
        """Padding is left out if the first histories of training are all padded. Elsewhere it gets a warning."""
        text = head.text(name)
        if share(text, _OBJECTS):
            raise JaglineError(f"{head.file}: {name} lists objects; give each history as a list of its items' ids")
        if self.padding is not None or not share(text, _MAY_BE_PADDED):
            return
        lists = list(filter(None, Spelling().lists(head, name, self._separators).to_pylist()))
        longest = max(map(len, lists), default=0)
        full = [items for items in lists if len(items) == longest]
        # A real item that is named 0 may come once, or twice in a few histories.
        if (padding := guess_padding(full)) is None or 20 * sum(each.count(padding) > 1 for each in full) < len(lists):
            return
        found = f"the histories of {head.file} seem to be padded with {padding}, which is"
        if self._is_settled or len(full) < len(lists):
            self._source.warn(f"{found} read as an item. To leave it out, pass --padding={padding}", kind="padding")
        else:
            say(f"{found} left out. To read it as an item, pass --padding none")
            self.padding = padding

    def _time_column(self, columns: LogChunk, *, needed: bool) -> TimeColumn | None:
        chunk, inputs, trained = columns.chunk, columns.inputs, self.spellings.time
        if (first := self._first_time) and all(name in chunk.columns for name in (first.name, first.clock) if name):
            return first  # so that the dates of all files are read in one order
        if inputs.time_column == NO_COLUMN and not columns.find(TIME):
            return None
        chosen = columns.find(TIME) if inputs.time_column or (self.spellings.has_older_ids and not trained) else None
        if not chosen and trained and not is_position(trained.name):
            chosen = chunk.find(trained.name)
        others = {columns.find(role) for role in (USER, ITEM, HISTORY, CLICK, CATEGORY)} - {chosen}
        names = [
            name for name, cells in chunk.columns.items() if name not in others and not pa.types.is_nested(cells.type)
        ]
        samples = {column_key(name): _sample(chunk, name) for name in names}
        for sample in samples.values():
            sample.whole_column = partial(self._whole_column, sample.name)
        try:
            time = find_time_column(samples, chosen, inputs.time_format, needed=needed)
        except JaglineError as error:
            if not (isinstance(error, UnclearDates) and chosen and trained and trained.format.order):
                raise JaglineError(f"{chunk.file}: {error}") from None
            time = replace(trained, name=chosen)  # training has settled whether the day or the month comes first
        if time is None and needed and trained and self._source.scoring:
            self._source.check_columns(chunk, missing=[trained.name], consequence="its rows count as oldest first")
        return time

    def _whole_column(self, name: str) -> Iterable[pa.Array]:
        """A column's cells in all the files, for dates whose first rows leave the order of day and month open."""
        source = self._source
        for file in source.files():
            with quietly():
                read: Reader = partial(read_table, file)
                if source.rows is None:
                    read = recognise(file, self._reading.inputs, scoring=source.scoring).read
                chunks = read(bad_rows=BadRows(skip=True))
            yield from (chunk.text(found) for chunk in chunks if (found := chunk.find(name)))


def _head(chunk: Chunk, name: str, rows: int = SAMPLE_ROWS) -> Chunk:
    """The first rows of one column. Their faults are left for the full pass to report."""
    columns = {name: chunk.columns[name][:rows]}
    return replace(chunk, columns=columns, lines=chunk.lines[:rows], bad_rows=BadRows(skip=True))


def _sample(chunk: Chunk, name: str, rows: int = SAMPLE_ROWS) -> ColumnSample:
    return ColumnSample.of(_head(chunk, name, rows), name)
