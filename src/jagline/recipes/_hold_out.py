"""Which interactions train, validate and test, in `din` and `sasrec`. `Split` has the rule itself."""

from collections.abc import Sequence
from dataclasses import asdict, replace

import jagline as jl
from jagline.interactions._chain import ROWS, LabelledChain, LogChain
from jagline.interactions._histories import HistoryRows, moment_in
from jagline.interactions._split import EARLIER, NEW, SPLIT, TEST, TRAIN, VALID, Split
from jagline.recipes import Data, HoldOut, Setup, Source, Splits
from jagline.recipes._histories import Interactions
from jagline.util._messages import say

_MOST_LEARNT = 0.1  # of the rows of --valid
_MOST_VALIDATED = 50_000  # in sasrec each is ranked among all items, at every validation
_LAST_ITEM = Split(tests=True)


class HistoryHoldOut(HoldOut[Interactions]):
    """A subclass divides the `whole` input by calling `training_rows`, and then takes the other parts from `split`.

    Attributes:
        are_targets: Whether a history's first item is no row, since it follows no other.
    """

    are_targets = False

    def divide(self, valid: HistoryRows | None, test: HistoryRows | None, data: Data) -> Splits:
        """The three stores. `valid` and `test` are from files of their own, if the user gave any."""
        raise NotImplementedError

    @staticmethod
    def to_score(rows: HistoryRows, name: str) -> HistoryRows:
        """The rows to score from input that is not trained on. `name` is for messages."""
        raise NotImplementedError

    def new_rows(self) -> HistoryRows:
        """Rows to score that no earlier run was given: each user's last event, or the labelled rows."""
        raise NotImplementedError

    def splits(self, packed: Splits, data: Data, preprocessor: Interactions) -> Splits:
        self.whole, self._is_idle = HistoryRows.of(packed.train), False
        valid, test = (
            None if store is None else self.to_score(HistoryRows.of(store), ", ".join(paths))
            for store, paths in ((packed.valid, data.valid), (packed.test, data.test))
        )
        splits = self.divide(valid, test, data)
        if valid is None or data.resumed or (share := self._learnt_share(valid, data)) <= _MOST_LEARNT:
            return splits
        if not data.continued:
            raise jl.JaglineError(
                f"{share:.0%} of the rows of --valid would be trained on, so validation would favour a model that "
                "has them by heart. End each user's training items before their last item in --valid, or leave it out"
            )
        preprocessor.changes["learnt_validation"] = share  # which is refused, unless the user accepts it
        return splits

    def training_rows(self, split: Split, data: Data) -> HistoryRows:
        """A continued run is not refused for having little to learn, since a daily job must go on."""
        self.split = split
        train = self.part(TRAIN) if self.whole.from_log or split.validates or data.continued else self.whole
        if len(train.store) or data.continued is None:
            return train
        if split.first_time is None:
            self.split = Split()
        if len((train := self.part(TRAIN)).store):
            return train
        say("there is nothing new to learn, so the model stays as it is")
        self._is_idle = True  # `fit` needs a row, which it gets with a rate of 0
        return self.part(EARLIER, most=1)

    def part(self, part: int, most: float = float("inf")) -> HistoryRows:
        return self.split.rows(self.whole, [part], are_targets=self.are_targets, most=most)

    def _learnt_share(self, valid: HistoryRows, data: Data) -> float:
        """The share of these rows that this run will learn, or that the runs before it have."""
        if not data.continued and (not self.whole.from_log or set(data.valid) <= set(data.train)):
            return 0.0  # the pipeline itself checks for the same files
        if self.whole.from_log:
            return LogChain(self.whole.histories, self.split).learnt_share(valid)
        return LabelledChain(self.whole, self.split).learnt_share(valid)

    def _scored_before(self, data: Data) -> Sequence[str]:
        return [str(store.path)] if len(store := self.new_rows().store) else []

    def _adjusted(self, setup: Setup, data: Data) -> Setup:
        if data.resumed is None or SPLIT in data.resumed.settings["setup"]:
            setup = replace(setup, settings={**setup.settings, SPLIT: asdict(self.split)})
        if not self.whole.from_log:
            setup = replace(setup, files={**setup.files, ROWS: self.whole.store.path})
        if data.continued is not None and (setup.valid is None or self._is_idle):  # nothing would stop the training
            setup = replace(setup, defaults=replace(setup.defaults, epochs=1, patience=None))
        if self._is_idle:
            setup = replace(setup, parameter_groups=lambda model, lr: [{"params": list(model.parameters()), "lr": 0.0}])
        return setup


class PairHoldOut(HistoryHoldOut):
    """For din: each user's last item tests and the one before validates, each with a negative."""

    def divide(self, valid: HistoryRows | None, test: HistoryRows | None, data: Data) -> Splits:
        whole = self.whole
        if whole.from_log:
            train = self.training_rows(Split(validates=valid is None, tests=test is None), data)
            valid, test = valid or self.split.pairs(whole, VALID), test or self.split.pairs(whole, TEST)
        else:
            train = self.training_rows(Split(validates=data.hold_out), data)
            valid = self.part(VALID) if data.hold_out else valid
        splits = Splits(train.store, _unless_empty(valid), _unless_empty(test))
        if not len(splits.train):
            raise jl.JaglineError(f"no interaction in {', '.join(data.train)} is left to train on; see --min-rating")
        if data.hold_out and splits.valid is None and data.continued is None:
            lacking = "no user has three items and an item left untouched" if whole.from_log else "there is one history"
            raise jl.JaglineError(f"{lacking}, so nothing can be held out for validation; pass --valid, or --epochs")
        stores = {"train": splits.train, "validate": splits.valid, "test": splits.test}
        say(", ".join(f"{len(store):,} rows {use}" for use, store in stores.items() if store is not None))
        return splits

    @staticmethod
    def to_score(rows: HistoryRows, name: str) -> HistoryRows:
        if not rows.from_log:
            return rows
        pairs = _LAST_ITEM.pairs(rows, TEST)
        if not len(pairs.store):
            raise jl.JaglineError(
                f"no user in {name} has two items and an item left untouched. A log that is scored must hold its "
                "users' earlier interactions too"
            )
        if left_out := len(rows.histories.store) - len(pairs.store) // 2:
            say(f"{left_out:,} users of {name} are not scored: they have under two items, or touched all")
        return pairs

    def new_rows(self) -> HistoryRows:
        whole = self.whole
        if whole.from_log:
            return _LAST_ITEM.pairs(whole, TEST)
        if "stage" not in whole.store.schema:
            return whole
        batches = (batch.filter(batch["stage"].to_numpy() == NEW) for batch in whole.store.batches())
        return whole.derived("its new rows", lambda: batches)


class TargetHoldOut(HistoryHoldOut):
    """For sasrec: validation and testing each take the interactions from a time on, or else one item of each user."""

    are_targets = True

    def sources(self, given: dict[str, Source], data: Data) -> dict[str, Source]:
        self._options = given["train"].options
        for role in ("valid", "test"):
            if role in given and getattr(self._options, f"{role}_from"):
                raise jl.JaglineError(f"give --{role} or --{role}-from, not both")
        return given

    def divide(self, valid: HistoryRows | None, test: HistoryRows | None, data: Data) -> Splits:
        histories, options = self.whole.histories, self._options
        valid_from = moment_in(histories, "--valid-from", options.valid_from, options.time_format)
        test_from = moment_in(histories, "--test-from", options.test_from, options.time_format)
        if valid_from is not None and test_from is not None and valid_from >= test_from:
            raise jl.JaglineError(f"--valid-from {options.valid_from} must be before --test-from {options.test_from}")
        split = Split(validates=valid is None, tests=test is None, valid_from=valid_from, test_from=test_from)
        train = self.training_rows(split, data)
        valid, test = valid or self.part(VALID, _MOST_VALIDATED), test or self.part(TEST)
        if not len(train.store):
            raise jl.JaglineError(
                "no user has two items left to train on after the split; give longer histories or later times, or "
                "other files as --valid and --test"
            )
        for name, time, rows in (("--valid-from", valid_from, valid), ("--test-from", test_from, test)):
            if time is not None and not len(rows.store) and data.continued is None:
                raise jl.JaglineError(f"{name} leaves no interaction that follows another of its user's; move it")
        say(f"{len(train.store):,} items train, {len(valid.store):,} validate and {len(test.store):,} test")
        return Splits(train.store, _unless_empty(valid), _unless_empty(test))

    @staticmethod
    def to_score(rows: HistoryRows, name: str) -> HistoryRows:
        targets = _LAST_ITEM.rows(rows, [TEST], are_targets=True)
        if not len(targets.store):
            raise jl.JaglineError(f"no user in {name} has two items; it must hold its users' earlier interactions too")
        if left_out := len(rows.histories.store) - len(targets.store):
            say(f"{left_out:,} users of {name} are not scored: they have under two items")
        return targets

    def new_rows(self) -> HistoryRows:
        return _LAST_ITEM.rows(self.whole, [TEST], are_targets=True)


def _unless_empty(rows: HistoryRows | None) -> jl.Store | None:
    return rows.store if rows is not None and len(rows.store) else None
