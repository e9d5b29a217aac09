"""Which interactions train, validate and test. A row's target is the item at its `position` in its `history`."""

import jagline as jl
from jagline.interactions._histories import HistoryRows, moment_in
from jagline.interactions._split import TEST, VALID, Split
from jagline.recipes import Data, Source, Splits
from jagline.recipes._histories import Interactions
from jagline.recipes._hold_out import HistoryHoldOut, store_unless_empty
from jagline.util._messages import say

_MOST_VALIDATED = 50_000  # each is ranked among all items, at every validation


class LatestItems(HistoryHoldOut):
    """Validation and testing each take their own files, or the interactions from a time on, or one item a user."""

    are_targets = True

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
        split = Split(validates=not data.valid, tests=not data.test, valid_from=valid_from, test_from=test_from)
        train, valid, test = self.training_rows(log, split, data), self.part(VALID, _MOST_VALIDATED), self.part(TEST)
        valid = valid if packed.valid is None else last_items(HistoryRows.of(packed.valid), ", ".join(data.valid))
        test = test if packed.test is None else last_items(HistoryRows.of(packed.test), ", ".join(data.test))
        if not len(train.store):
            raise jl.JaglineError(
                "no user has two items left to train on after the split; give longer histories or later times, or "
                "other files as --valid and --test"
            )
        for name, time, rows in (("--valid-from", valid_from, valid), ("--test-from", test_from, test)):
            if time is not None and not len(rows.store) and data.continued is None:
                raise jl.JaglineError(f"{name} leaves no interaction that follows another of its user's; move it")
        say(f"{len(train.store):,} items train, {len(valid.store):,} validate and {len(test.store):,} test")
        return Splits(train.store, store_unless_empty(valid), store_unless_empty(test))

    def new_rows(self) -> jl.Store:
        return _last(self.whole).store


def last_items(log: HistoryRows, name: str) -> HistoryRows:
    """Each user's last item, for a log that is only scored. `name` is for messages."""
    rows = _last(log)
    if not len(rows.store):
        raise jl.JaglineError(f"no user in {name} has two items; it must hold its users' earlier interactions too")
    if left_out := len(log.histories.store) - len(rows.store):
        say(f"{left_out:,} users of {name} are not scored: they have under two items")
    return rows


def _last(log: HistoryRows) -> HistoryRows:
    return Split(tests=True).rows(log, [TEST], are_targets=True)
