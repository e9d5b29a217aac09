"""The options that say how click logs are read and turned into features."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from jagline import JaglineError
from jagline.formats import column_key
from jagline.recipes import OptionSet

Format = Literal["auto", "criteo", "libsvm", "libffm", "feed", "table"]

_MAX_HASH_BUCKETS = 2_000_000_000  # table rows are stored as int32


@dataclass(frozen=True, kw_only=True)
class Inputs(OptionSet):
    format: Format = "auto"
    """The input's format. By default it is recognised from the content."""
    label: str | None = None
    """The column to predict. By default, one with a usual name such as label, click or target."""
    ignore: tuple[str, ...] = ()
    """Columns to leave out."""
    group: str | None = None
    """The column, such as a user id, within whose groups gauc is measured; qid for libsvm and libffm rows."""
    numeric: tuple[str, ...] = ()
    """Columns to read as numbers, whatever they look like."""
    categorical: tuple[str, ...] = ()
    """Columns to read as one category for each cell."""
    multi_valued: tuple[str, ...] = ()
    """Columns whose cells hold several categories, such as a|b|c."""
    feature_index: Path | None = None
    """The file that gives each feature id of feed rows its field."""
    min_count: int = 2
    """Ids seen fewer times than this in training share their field's row for unknown ids."""
    hash_buckets: int | None = None
    """Hash ids into this many table rows instead of keeping a vocabulary."""
    buckets: int = 12
    """The most quantile buckets for a numeric column."""
    skip_bad_rows: bool = False
    """Leave out malformed rows, and say how many and where, instead of stopping at the first."""

    def __post_init__(self) -> None:
        if self.format not in get_args(Format):
            raise JaglineError(f"--format must be one of {', '.join(get_args(Format))}, not {self.format!r}")
        _require_between("--min-count", self.min_count, 1, 2**62)
        _require_between("--buckets", self.buckets, 2, 10_000)
        if self.hash_buckets is not None:
            _require_between("--hash-buckets", self.hash_buckets, 1, _MAX_HASH_BUCKETS)
        flags = {column_key(self.label): "--label"} if self.label else {}
        for flag, names in self.column_flags().items():
            for name in names:
                if flags.setdefault(column_key(name), flag) != flag:
                    raise JaglineError(f"{name!r} is named by both {flags[column_key(name)]} and {flag}; keep one")

    def column_flags(self) -> dict[str, list[str]]:
        """The columns that each correction names, with `a,b` taken as two."""
        given = {
            "--ignore": self.ignore,
            "--numeric": self.numeric,
            "--categorical": self.categorical,
            "--multi-valued": self.multi_valued,
        }
        return {flag: _split(names) for flag, names in given.items()}


def _split(names: tuple[str, ...] | str) -> list[str]:
    joined = names if isinstance(names, str) else ",".join(names)
    return [name.strip() for name in joined.split(",") if name.strip()]


def _require_between(flag: str, value: object, least: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise JaglineError(f"{flag} must be a whole number of at least {least}, not {value!r}")
    if value > most:
        raise JaglineError(f"{flag} must be at most {most:,}, not {value:,}")
