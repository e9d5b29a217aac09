"""The options that say how interactions are read, in training and in scoring."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from jagline.util._option_set import OR_CONTENT, OptionSet

Format = Literal["auto", "log", "sequences", "paddle"]
UserRows = Literal["join", "longest"]
# Field metadata, for --continue-from. Other options are inherited, and may not change.
NOT_INHERITED, MAY_CHANGE = {"continued": "own"}, {"continued": "free"}


@dataclass(frozen=True, kw_only=True)
class LogOptions(OptionSet):
    items: Path | None = None
    """Each item's categories: a JSON map, a table such as movies.csv, or Amazon metadata."""
    categories: Literal["all", "last"] = "all"
    """Use all the categories that are listed for an item, or the last alone."""
    format: Format = field(default="auto", metadata=MAY_CHANGE)
    """What a file without a header holds. By default it is recognised from the content."""
    user_column: str | None = None
    """The column of users, if it has no usual name. A position, such as column_1, names a column too."""
    item_column: str | None = None
    """The column of items, if it has no usual name."""
    time_column: str | None = None
    """The column of times, if it has no usual name, or none if the rows are in order and have no times."""
    rating_column: str | None = None
    """The column of ratings, if it has no usual name."""
    category_column: str | None = None
    """The column of categories, if it has no usual name."""
    history_column: str | None = None
    """The column of histories, if it has no usual name."""
    label_column: str | None = None
    """The column of 0/1 labels, if it has no usual name, or none."""
    time_format: str | None = None
    """How to read times that are neither numbers nor ISO dates, such as %d/%m/%Y."""
    ties: Literal["hash", "file"] = "hash"
    """The order of a user's interactions that have the same time: by a hash of user and item, or as in the file."""
    user_rows: UserRows | None = field(default=None, metadata=MAY_CHANGE)
    """For a user with several histories: join them, or keep the longest. By default an overlap is an error."""
    min_rating: float | None = None
    """Leave interactions with a lower rating out of histories and targets. By default all count."""
    padding: str | None = None
    """An id, such as 0, that only fills histories up to one length. It is left out of them."""
    skip_bad_rows: bool = field(default=False, metadata=NOT_INHERITED)
    """Leave out malformed rows, and say how many and where, instead of stopping at the first."""


@dataclass(frozen=True, kw_only=True)
class RecommendingOptions(LogOptions):
    keep_seen: bool | None = field(default=None, metadata=NOT_INHERITED)  # `Repeats` passes it along a chain
    """Let a history's items be recommended again, or with =false never. By default, if people come back to items."""


@dataclass(frozen=True, kw_only=True)
class LogScoring(OptionSet):
    top: int | None = None
    """For predict: write this many best items for each user or history."""
    keep_seen: bool | None = None
    """Also recommend the items that are in the history, or with =false do not. By default as in training."""
    allow: Path | None = field(default=None, metadata=OR_CONTENT)
    """Recommend only the items in this file: one id a line, or a table with an item column."""
    items: Path | None = None
    """The categories of items that are new to the run."""
    format: Format = "auto"
    """What a file without a header holds. By default it is recognised from the content."""
    padding: str | None = None
    """An id, such as 0, that only fills histories up to one length. By default that of training."""
    user_rows: UserRows | None = None
    """In eval, for a user with several histories: join them, or keep the longest. By default as in training."""
    skip_bad_rows: bool = False
    """Leave out malformed rows, and say how many and where, instead of stopping at the first."""

    def __post_init__(self) -> None:
        self.require_at_least(1, "top")
