"""Dividing one log into training, validation and test rows: by time if it has times, and otherwise at random."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from jagline.features._buckets import NumberSample
from jagline.features._schema import Schema
from jagline.features._times import parse_moment, shown_moment
from jagline.formats._keys import hash_integers
from jagline.util._errors import JaglineError

Side = Literal["train", "valid", "test"]
_SEED = 0x686F6C64
_MOST_HELD_OUT = 0.5  # of the rows, when many share the latest time


@dataclass(frozen=True, kw_only=True)
class Part:
    """One side of a division, as JSON values. With `share`, that much of the rows before `test_from` validate."""

    side: Side
    share: float | None = None
    valid_from: str | None = None
    test_from: str | None = None


class Picker:
    """Says of each row, in the order of reading, whether it is in a part. A row without a time counts as oldest."""

    def __init__(self, part: Part, schema: Schema, times: Callable[[], Iterable[np.ndarray]]) -> None:
        """`times` gives those of all the rows. It is called only if the latest rows have to be found."""
        self._part, self._seen = part, 0
        if (part.valid_from or part.test_from) and schema.time is None:
            raise JaglineError("--valid-from and --test-from need a column of times; name it with --time-column")
        self._test_from = parse_moment("--test-from", part.test_from, schema.time_format) if part.test_from else np.inf
        self.valid_from: float | None = None
        if part.valid_from:
            self.valid_from = parse_moment("--valid-from", part.valid_from, schema.time_format)
            if self.valid_from >= self._test_from:
                raise JaglineError(f"--valid-from {part.valid_from} must be before --test-from {part.test_from}")
        elif part.share and schema.time and part.side != "test":
            self.valid_from = _start_of_latest(times(), part.share, self._test_from)

    def pick(self, count: int, times: Any) -> np.ndarray:
        """A mask over the next `count` rows, which have these times if the schema has a time column."""
        self._seen += count
        times = np.zeros(count) if times is None else np.asarray(times)
        test = times >= self._test_from
        if self.valid_from is not None:
            valid = times >= self.valid_from
        elif self._part.share:
            draws = hash_integers(np.arange(self._seen - count, self._seen), _SEED)
            valid = draws < np.uint64(int(self._part.share * 2**64))
        else:
            valid = np.zeros(count, bool)
        return {"train": ~valid & ~test, "valid": valid & ~test, "test": test}[self._part.side]

    def why_none(self, rows: int) -> str:
        part = self._part
        if part.side == "test":
            return f"no row is as late as --test-from, {shown_moment(self._test_from)}; give an earlier time"
        if part.side == "valid" and part.valid_from:
            end = ", and before --test-from" if part.test_from else ""
            return f"no row is as late as --valid-from, {shown_moment(self.valid_from or 0)}{end}; give an earlier time"
        if part.side == "train" and (first := part.valid_from or part.test_from):
            return f"no row is before {first}, so there is nothing to train on; give a later time"
        return f"{rows} rows are too few to hold some out for validation; give more, or pass --valid"


def _start_of_latest(times: Iterable[np.ndarray], share: float, end: float) -> float | None:
    """The time from which on about `share` of the rows before `end` lie. None if too many share one time for that."""
    sample = NumberSample(1)
    for some in times:
        sample.add([np.nan_to_num(some[~(some >= end)], nan=-np.inf, neginf=-np.inf)])
    distinct, counts = np.unique(sample.values()[0], return_counts=True)
    later = np.cumsum(counts[::-1])[::-1] / max(1, counts.sum())  # the share of the rows from each time on
    usable = np.flatnonzero((later <= _MOST_HELD_OUT) & (later >= share / 5))
    return float(distinct[usable[np.abs(later[usable] - share).argmin()]]) if len(usable) else None
