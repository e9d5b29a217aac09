"""A source's rows as chunks whose kind and columns are known, with the notices that concern a whole source."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Literal, NamedTuple

from jagline import JaglineError
from jagline.formats import Chunk, InputFile, read_table
from jagline.formats._raw_input import Source
from jagline.formats._roles import (
    CATEGORY,
    CLICK,
    HISTORY,
    HISTORY_CATEGORIES,
    ITEM,
    RATING,
    ROW_ID,
    TIME,
    USER,
    Role,
    is_position,
)
from jagline.interactions._catalog import Catalog
from jagline.interactions._columns import (
    ROLES,
    Columns,
    field_of,
    roles_by_position,
    say_unused,
    with_a_row_for_each_event,
    without_positions,
)
from jagline.interactions._histories import Histories
from jagline.interactions._layouts import Kind, kind_by_names, recognise
from jagline.interactions._options import Inputs

Purpose = Literal["labelled", "score", "rank"]

_ROLES_READ: dict[Kind, tuple[Role, ...]] = {
    "log": (USER, ITEM, TIME, CLICK, CATEGORY),
    "sequences": (USER, HISTORY),
    "rows": (USER, HISTORY, HISTORY_CATEGORIES, ITEM, CATEGORY, CLICK),
}


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What is read, and how.

    Args:
        like: Items to list beside those of the input, so that a log's negatives are drawn from them too.
        users: The histories of the users that rows for prediction may name.
        training_items: The catalog of those histories, for its categories. An export may have it without `users`.
        next_item: For sasrec: all labelled input becomes histories with their times, and predictions need no candidate.
    """

    source: Source
    inputs: Inputs
    like: Catalog | None = None
    users: Histories | None = None
    training_items: Catalog | None = None
    next_item: bool = False

    @property
    def purpose(self) -> Purpose:
        """Whether rows come with a label, with a candidate to score, or with a history alone."""
        if self.source.labelled:
            return "labelled"
        return "score" if self.source.options.top is None else "rank"

    def is_log(self, kind: Kind) -> bool:
        """Whether rows of this kind are joined into one history for each user. To predict, each stands alone."""
        return self.source.labelled and (kind != "rows" or self.next_item)


class Part(NamedTuple):
    kind: Kind
    columns: Columns


class PartReader:
    """Gives the rows of all data files, and sets the other files aside.

    Attributes:
        item_files: The files that describe items.
        counts: Paddle's config.txt.
        names_at_positions: For each option that gives a position in a file with a header, the name of that column.
    """

    def __init__(self, reading: Reading) -> None:
        self._reading, self._source = reading, reading.source
        self.item_files: list[InputFile] = []
        self.counts: Chunk | None = None
        self.names_at_positions: dict[str, str | None] = {}
        self._unused: dict[str, None] = {}

    def parts(self) -> tuple[Kind | None, Iterator[Part]]:
        """The kind of the first part, or None if there are no rows, and all the parts."""
        parts = self._checked(self._of_files() if self._source.rows is None else self._in_memory())
        first = list(islice(parts, 1))
        return first[0].kind if first else None, chain(first, parts)

    def _of_files(self) -> Iterator[Part]:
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
                    yield Part(layout.kind, Columns(chunk, layout.inputs))

    def _in_memory(self) -> Iterator[Part]:
        inputs = without_positions(self._reading.inputs)
        (file,) = self._source.files()
        for chunk in read_table(file, bad_rows=self._source.bad_rows):
            if not self._source.labelled:
                yield Part("rows", Columns(chunk, inputs))
                continue
            for flat in with_a_row_for_each_event(Columns(chunk, inputs)):
                kind = kind_by_names(columns := Columns(flat, inputs))
                yield Part(kind if kind in ("rows", "sequences") else "log", columns)

    def _checked(self, parts: Iterator[Part]) -> Iterator[Part]:
        is_log = None
        for part in parts:
            was_log, is_log = is_log, self._reading.is_log(part.kind)
            if was_log not in (None, is_log):
                raise JaglineError(f"{part.columns.chunk.file}: a log and labelled rows cannot be mixed; give one kind")
            if part.kind == "rows" and is_log and self._reading.like is None:
                raise JaglineError(
                    f"{part.columns.chunk.file} has a history and an item in each row, and one row could give away "
                    "another's target. Train on a log, or on one whole sequence for each user"
                )
            if self._reading.purpose == "rank" and (item := part.columns.find(ITEM)):
                problem = f"{item!r} of {part.columns.chunk.file} is not read: each row asks for the best of all items"
                self._source.warn(f"{problem}. To make it count, end the row's history with it", kind="candidate")
            if self._reading.like is None:
                part.columns.require_chosen()
            yield part
            self._note_columns(part)  # afterwards, since a column that is missing matters more
        say_unused(self._source.name, self._unused)

    def _note_columns(self, part: Part) -> None:
        columns, chunk = part.columns, part.columns.chunk
        if chunk.has_header:
            # A column without a name, such as the index that pandas writes, cannot be a misspelt one.
            names = [name for name in chunk.columns if not is_position(name) and name != "Unnamed: 0"]
            self._source.note_columns(chunk, names, expected=[*map(columns.find, ROLES), ROW_ID.find(chunk)])
        if self._source.scoring:
            return
        used = set(map(columns.find, _ROLES_READ[part.kind]))
        if part.kind != "sequences" and columns.inputs.min_rating is not None:
            used.add(columns.find(RATING))
        self._unused |= dict.fromkeys(name for name in chunk.columns if name not in used)
        if chunk.has_header:
            for role in roles_by_position(columns.inputs):
                self.names_at_positions.setdefault(field_of(role), columns.find(role))
