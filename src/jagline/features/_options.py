"""The options that say how rows are read and turned into features."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from jagline.util._errors import JaglineError
from jagline.util._option_set import OR_CONTENT

Format = Literal["auto", "criteo", "libsvm", "libffm", "feed", "table"]
TASK_NAMES = ("binary", "regression", "classes", "ranking")
_MAX_HASH_BUCKETS = 2_000_000_000  # table rows are stored as int32
# A continued run sets these for itself, or may change them. Its label is checked by name, as it may have been implied.
_OWN, _FREE = {"continued": "own"}, {"continued": "free"}


@dataclass(frozen=True, kw_only=True)
class FeatureOptions:
    """The input options of `jagline train ctr`, and of `Features.fit`."""

    format: Format = "auto"
    """The input's format. By default it is recognised from the content."""
    label: str | None = field(default=None, metadata=_FREE)
    """The column to predict, or several such as click,buy. By default, one with a usual name such as label or click."""
    task: str | None = field(default=None, metadata=_FREE)
    """What the label is: binary (the default), regression, classes or ranking. Or one for each label, with commas."""
    positive: str | None = None
    """The label's value that counts as 1, such as high, or a threshold, such as '>=4'. One for each label."""
    weight: str | None = None
    """The column of each row's weight in the loss and the metrics."""
    negative_rate: float | None = None
    """The share of the negative rows that the training log kept. Scores are then those of the whole log."""
    ignore: tuple[str, ...] = ()
    """Columns to leave out."""
    group: str | None = None
    """The column, such as a query or a user, whose rows are ranked together, or give gauc. Ranking defaults to qid."""
    join: tuple[str, ...] = field(default=(), metadata=_OWN | OR_CONTENT)
    """FILE or FILE:COLUMN, a table with one row for each key, such as a user, whose columns are looked up by it."""
    numeric: tuple[str, ...] = ()
    """Columns to read as numbers, whatever they look like."""
    categorical: tuple[str, ...] = ()
    """Columns to read as one category for each cell."""
    multi_valued: tuple[str, ...] = ()
    """Columns whose cells hold several categories, such as a|b|c."""
    vector: tuple[str, ...] = ()
    """Columns whose cells hold a fixed number of numbers, such as a pretrained embedding."""
    history: tuple[str, ...] = ()
    """COLUMN:ITEM_COLUMN, where COLUMN lists earlier items, oldest first, which the row's item attends to."""
    time_column: str | None = None
    """The column that orders the rows, if it has no usual name; or none. The latest rows are then held out."""
    time_format: str | None = None
    """How to read its times if they have no usual format, or if the day and the month could be swapped: %d/%m/%Y."""
    valid_from: str | None = field(default=None, metadata=_OWN)
    """Validate on the training files' rows from this time on, such as 2024-05-20."""
    test_from: str | None = field(default=None, metadata=_OWN)
    """Test on the training files' rows from this time on."""
    feature_index: Path | None = None
    """The file that gives each feature id of feed rows its field."""
    min_count: int = 2
    """Ids seen fewer times than this in training share their field's row for unknown ids."""
    hash_buckets: int | None = None
    """Hash ids into this many table rows instead of keeping a vocabulary."""
    buckets: int | None = None
    """The most buckets for a numeric column. By default one for each 50 rows, from 12 to 255."""
    skip_bad_rows: bool = field(default=False, metadata=_FREE)
    """Leave out malformed rows, and say how many and where, instead of stopping at the first."""

    def __post_init__(self) -> None:
        vars(self)["join"] = listed_joins(self.join)
        if self.format not in get_args(Format):
            raise JaglineError(f"--format must be one of {', '.join(get_args(Format))}, not {self.format!r}")
        tasks = split_names(self.task or "binary")
        if not tasks or not set(tasks) <= set(TASK_NAMES):
            raise JaglineError(f"--task is one of {', '.join(TASK_NAMES)}, or one for each label, not {self.task!r}")
        _require_between("--min-count", self.min_count, 1, 2**62)
        if self.buckets is not None:
            _require_between("--buckets", self.buckets, 2, 10_000)
        if self.hash_buckets is not None:
            _require_between("--hash-buckets", self.hash_buckets, 1, _MAX_HASH_BUCKETS)
        if self.negative_rate is not None and not 0 < self.negative_rate <= 1:
            raise JaglineError(f"--negative-rate is a share, above 0 and at most 1, not {self.negative_rate}")
        self._histories()

    def _listed_columns(self) -> dict[str, list[str]]:
        """The columns that each option lists, such as `numeric`, by the option's name."""
        names = ("ignore", "numeric", "categorical", "multi_valued", "vector")
        return {name: split_names(getattr(self, name)) for name in names} | {"history": list(self._histories())}

    def _histories(self) -> dict[str, str]:
        """The item's column for each history's."""
        pairs = [pair.rpartition(":")[::2] for pair in split_names(self.history)]
        if not all(history and item for history, item in pairs):
            raise JaglineError(f"--history takes COLUMN:ITEM_COLUMN, such as seen:item, not {','.join(self.history)!r}")
        return {history.strip(): item.strip() for history, item in pairs}


def listed_joins(given: Any) -> tuple[Any, ...]:
    """Python may give one table, several, or a dict of tables by their keys' columns."""
    if isinstance(given, Mapping):
        return tuple((table, column) for column, table in given.items())
    if isinstance(given, (list, tuple)) and not any(isinstance(each, Mapping) for each in given):  # which are rows
        return tuple(given)
    return () if given is None else (given,)


def split_names(names: tuple[str, ...] | str) -> list[str]:
    """`a,b` is two names."""
    joined = names if isinstance(names, str) else ",".join(names)
    return [name.strip() for name in joined.split(",") if name.strip()]


def _require_between(flag: str, value: object, least: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise JaglineError(f"{flag} must be a whole number of at least {least}, not {value!r}")
    if value > most:
        raise JaglineError(f"{flag} must be at most {most:,}, not {value:,}")
