"""The usual names of columns, and a chunk's columns by what they hold."""

import re
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline import JaglineError
from jagline.formats import Chunk, as_ids, column_key, read_times
from jagline.formats._raw_input import Source
from jagline.interactions._options import Inputs

Role = Literal["user", "item", "time", "rating", "category", "history", "history_categories", "label"]

# In order of preference. Case, spaces and underscores are ignored.
_SESSION_NAMES = ("session", "session_id")
_NAMES: dict[Role, str] = {
    "user": "user user_id uid reviewer_id customer customer_id visitor visitor_id member_id session session_id",
    "item": "item item_id iid parent_asin asin movie_id movie product_id product article_id article sku book_id isbn "
    "song_id track_id video_id business_id candidate aid",
    "time": "timestamp unix_review_time time ts datetime event_time unix_time created_at date event_date",
    "rating": "rating overall stars",
    "category": "categories category category_id category_ids genres genre cate cate_id cat attributes",
    "history": "history hist sequence item_sequence items item_ids item_id_list",
    "history_categories": "history_categories",
    "label": "label click clicked is_click clk",
}
ROLES = tuple(_NAMES)
# What R, pandas, databases and spreadsheets write in place of a missing value.
_MISSING_IDS = pa.array(["NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N"])
_SOUNDS_LIKE_TIME = re.compile(r"time|(?<!candi)date|^ts_|_at$", re.IGNORECASE)


def chosen_name(role: Role, inputs: Inputs) -> str | None:
    """The column that the user named for a role."""
    return getattr(inputs, f"{role}_column", None)


def names_for(role: Role, inputs: Inputs) -> list[str]:
    chosen, usual = chosen_name(role, inputs), _NAMES[role].split()
    return [chosen, *usual] if chosen else usual


def all_names(inputs: Inputs) -> list[str]:
    return [name for role in ROLES for name in names_for(role, inputs)]


def is_position(name: str | None) -> bool:
    """Whether a name is such as `column_2`."""
    return name is not None and re.fullmatch(r"column[0-9]+", column_key(name)) is not None


def roles_by_position(inputs: Inputs) -> list[Role]:
    return [role for role in ROLES if is_position(chosen_name(role, inputs))]


def without_positions(inputs: Inputs, roles: tuple[Role, ...] = ROLES) -> Inputs:
    """For another table than the one in which the user counted the columns."""
    cleared: dict = {f"{role}_column": None for role in roles_by_position(inputs) if role in roles}
    return replace(inputs, **cleared) if cleared else inputs


@dataclass(frozen=True)
class Columns:
    """A chunk, with the options that say which of its columns holds what."""

    chunk: Chunk
    inputs: Inputs

    def find(self, role: Role) -> str | None:
        return self.chunk.find(*names_for(role, self.inputs))

    def require(self, role: Role, remedy: str | None = None) -> str:
        wanted = names_for(role, self.inputs)[0]
        return self.find(role) or self.chunk.require(
            wanted, remedy=f"Name it with --{role}-column" if remedy is None else remedy
        )

    def require_chosen(self) -> None:
        """A column that the user named must be there: a usual name is no stand-in for a misspelt one."""
        for role in ROLES:
            if role != "category" and (chosen := chosen_name(role, self.inputs)):  # that may be a column of --items
                self.chunk.require(chosen, remedy=f"Correct --{role}-column")
        if self.inputs.min_rating is not None:
            self.require("rating")

    def ids(self, name: str) -> pa.Array:
        """A column with one id in each row."""
        ids = as_ids(self.chunk.text(name))
        self.chunk.reject(pc.binary_length(ids).to_numpy() == 0, lambda row: f"{name} is empty")
        return ids

    def items(self, name: str, source: Source) -> pa.Array:
        """A word such as `None` may be a real item's name, so it gets only a warning."""
        items = self.ids(name)
        if len(missing := items.filter(pc.is_in(items, _MISSING_IDS))):
            problem = (
                f"{name} is {missing[0].as_py()!r} in some rows of {self.chunk.file}, and that is read as one item"
            )
            source.warn(f"{problem}; if it means that the item is missing, remove those rows", kind="no item")
        return items

    def users(self) -> pa.Array:
        """A row without a user is a bad row, since all such rows would otherwise make up one history."""
        name = self.require("user")
        users = as_ids(self.chunk.text(name))
        missing = pc.or_(pc.equal(users, ""), pc.is_in(users, _MISSING_IDS)).to_numpy(zero_copy_only=False)

        def problem(row: int) -> str:
            cell, session = users[row].as_py(), self.chunk.find(*_SESSION_NAMES)
            found = f"{name} is {cell!r}, which means that it is missing" if cell else f"{name} is empty"
            if session in (None, name):
                return found
            return f"{found} (to take each session for a user, pass --user-column {session})"

        self.chunk.reject(missing, problem)
        return users

    def times(self) -> np.ndarray | None:
        """Without times the order of rows counts, so a column that may hold them is not passed over in silence."""
        if (name := self.find("time")) is not None:
            return read_times(self.chunk, name, self.inputs.time_format)
        for name in filter(_SOUNDS_LIKE_TIME.search, self.chunk.columns):
            raise JaglineError(f"{self.chunk.file}: if {name!r} holds the times, pass --time-column; if not, rename it")
        return None

    def item_categories(self) -> str | None:
        """The column of categories in a table that describes items."""
        if name := self.find("category") or self.chunk.find("tags", "tag"):
            return name
        # RecBole marks lists of words by their type, and lists the words of a title in that way too.
        lists = [name for name in self.chunk.columns if name.endswith(":token_seq")]
        lists = [name for name in lists if not re.search("title|name|description", name, re.IGNORECASE)]
        return lists[0] if len(lists) == 1 else None
