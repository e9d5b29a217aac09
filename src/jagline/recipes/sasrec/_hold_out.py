"""Which interactions train, validate and test. A row's target is the item at its `position` in its `history`."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

import jagline as jl
from jagline.interactions._histories import HistoryRows, count_before, in_parts, moment_in
from jagline.interactions._lists import lengths_of, positions_in
from jagline.recipes import Data, HoldOut, Source, Splits
from jagline.recipes._histories import Interactions
from jagline.util._messages import say

_MOST_VALIDATED = 50_000  # each is ranked among all items, at every validation


class _Span(NamedTuple):
    """For each history of a batch, the positions from `starts` up to, but without, `stops`."""

    starts: np.ndarray
    stops: np.ndarray


class LatestItems(HoldOut[Interactions]):
    """Validation and testing each take their own files, or the interactions from a time on, or one item a user."""

    def sources(self, given: dict[str, Source], data: Data) -> dict[str, Source]:
        self._options = given["train"].options
        for role in ("valid", "test"):
            if role in given and getattr(self._options, f"{role}_from"):
                raise jl.JaglineError(f"give --{role} or --{role}-from, not both")
        return given

    def splits(self, packed: Splits, data: Data, preprocessor: Interactions) -> Splits:
        log, options = HistoryRows.of(packed.train), self._options
        valid_from = moment_in(log.histories, "--valid-from", options.valid_from, options.time_format)
        test_from = moment_in(log.histories, "--test-from", options.test_from, options.time_format)
        if valid_from is not None and test_from is not None and valid_from >= test_from:
            raise jl.JaglineError(f"--valid-from {options.valid_from} must be before --test-from {options.test_from}")

        def spans(batch: pa.RecordBatch) -> dict[str, _Span]:
            """The part of each history that each split takes. A user's first item always trains."""
            test = end = lengths_of(batch["items"])
            if test_from is not None:
                test = count_before(batch, test_from)
            elif valid_from is None and not data.test:
                test = _one_earlier(end)
            if valid_from is not None:
                valid = count_before(batch, valid_from)
            else:
                valid = test if data.valid else _one_earlier(test)
            return {"train": _Span(np.zeros_like(end), valid), "valid": _Span(valid, test), "test": _Span(test, end)}

        what = [valid_from, test_from, bool(data.valid), bool(data.test)]
        train = _targets(log, f"training at {what}", lambda batch: spans(batch)["train"])
        valid = _targets(log, f"validation at {what}", lambda batch: spans(batch)["valid"], _MOST_VALIDATED)
        test = _targets(log, f"testing at {what}", lambda batch: spans(batch)["test"])
        valid = valid if packed.valid is None else last_items(HistoryRows.of(packed.valid), ", ".join(data.valid))
        test = test if packed.test is None else last_items(HistoryRows.of(packed.test), ", ".join(data.test))
        if not len(train.store):
            raise jl.JaglineError(
                "no user has two items left to train on after the split; give longer histories or later times, or "
                "other files as --valid and --test"
            )
        for name, time, rows in (("--valid-from", valid_from, valid), ("--test-from", test_from, test)):
            if time is not None and not len(rows.store):
                raise jl.JaglineError(f"{name} leaves no interaction that follows another of its user's; move it")
        say(f"{len(train.store):,} items train, {len(valid.store):,} validate and {len(test.store):,} test")
        return Splits(train.store, valid.store, test.store if len(test.store) else None)


def last_items(log: HistoryRows, name: str) -> HistoryRows:
    """Each user's last item, for a log that is only scored. `name` is for messages."""

    def last(batch: pa.RecordBatch) -> _Span:
        lengths = lengths_of(batch["items"])
        return _Span(lengths - 1, lengths)

    rows = _targets(log, "each user's last", last)
    if not len(rows.store):
        raise jl.JaglineError(f"no user in {name} has two items; it must hold its users' earlier interactions too")
    if left_out := len(log.histories.store) - len(rows.store):
        say(f"{left_out:,} users of {name} are not scored: they have under two items")
    return rows


def _one_earlier(positions: np.ndarray) -> np.ndarray:
    return np.where(positions > 1, positions - 1, positions)


def _targets(log: HistoryRows, what: str, span: Callable[[pa.RecordBatch], _Span], most: float = np.inf) -> HistoryRows:
    """A row for each item in `span` of each history, except a history's first, which follows no other item.

    Users are in random order, so the first `most` rows are a fair sample.
    """

    def batches() -> Iterator[pa.RecordBatch]:
        first, left = 0, most
        for batch in in_parts(log.histories.store):
            starts, stops = span(batch)
            starts = np.maximum(starts, 1)
            counts = np.maximum(stops - starts, 0)
            numbers = np.repeat(np.arange(first, first + len(batch)), counts)
            positions = np.repeat(starts, counts) + positions_in(counts)
            rows = pa.record_batch({"history": numbers.astype(np.int32), "position": positions.astype(np.int32)})
            yield (rows := rows.slice(0, min(left, len(rows))))
            first, left = first + len(batch), left - len(rows)

    return log.derived(f"the next items for {what}", batches, are_targets=True)
