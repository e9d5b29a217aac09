"""The usual names of columns, and a chunk's columns by what they hold."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline import JaglineError
from jagline.features._spelling import Spelling
from jagline.formats import Chunk, MemoryRows, read_table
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
from jagline.interactions._lists import is_list
from jagline.interactions._options import Inputs
from jagline.util._messages import say

Kind = Literal["log", "sequences", "rows", "items", "counts", "empty"]

ROLES = (USER, ITEM, TIME, RATING, CATEGORY, HISTORY, HISTORY_CATEGORIES, CLICK)
_NAMES_SHOWN = 12
NO_COLUMN = "none"  # as in --time-column none


def field_of(role: Role) -> str:
    """The field of `Inputs` that names a role's column, such as `user_column`."""
    return role.option.removeprefix("--").replace("-", "_")


def chosen_name(role: Role, inputs: Inputs) -> str | None:
    return getattr(inputs, field_of(role), None)


def names_for(inputs: Inputs, *roles: Role) -> list[str]:
    """The chosen and the usual names of these roles' columns."""
    return [name for role in roles for name in role.known_names(chosen_name(role, inputs))]


def roles_by_position(inputs: Inputs) -> list[Role]:
    """The roles whose column the user gave by its position, such as `column_2`."""
    return [role for role in ROLES if is_position(chosen_name(role, inputs))]


def without_positions(inputs: Inputs, roles: Collection[Role] = ROLES) -> Inputs:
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
class Columns:
    """A chunk, with the options that say which of its columns holds what, and the kind of its rows once it is known."""

    chunk: Chunk
    inputs: Inputs
    kind: Kind = "log"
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
        taken = [name for other, name in self._chosen.items() if other is not CATEGORY]  # that may be for --items
        names = () if chosen_name(role, self.inputs) == NO_COLUMN else role.names
        return next((name for name in map(self.chunk.find, names) if name and name not in taken), None)

    @cached_property
    def _chosen(self) -> dict[Role, str]:
        names = {role: chosen_name(role, self.inputs) for role in ROLES}
        return {role: found for role, name in names.items() if name and (found := self.chunk.find(name))}


def with_a_row_for_each_event(columns: Columns) -> Iterator[Chunk]:
    """An event's row has its own keys and its session's other columns. Any other table stays as it is."""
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
