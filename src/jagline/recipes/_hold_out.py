"""What the hold-outs of the recipes on histories share: above all, what they do for a chain of runs."""

from collections.abc import Sequence
from dataclasses import asdict, replace

import jagline as jl
from jagline.interactions._catalog import Catalog
from jagline.interactions._chain import ROWS
from jagline.interactions._histories import HistoryRows
from jagline.interactions._split import EARLIER, SPLIT, TRAIN, Split
from jagline.recipes import Data, HoldOut, Setup
from jagline.recipes._histories import VOCABULARY, Interactions
from jagline.util._messages import say

_MOST_LEARNT = 0.1  # of the rows of --valid; without times, a few are alike by chance


class HistoryHoldOut(HoldOut[Interactions]):
    """A subclass calls `training_rows` in `splits`, and then takes the other parts from `split`.

    Attributes:
        are_targets: Whether a history's first item is no row, since it follows no other.
    """

    are_targets = False

    def training_rows(self, whole: HistoryRows, split: Split, data: Data) -> HistoryRows:
        """A continued run is not refused for having little to learn, since a daily job must go on."""
        self.whole, self.split, self._is_idle = whole, split, False
        train = self.part(TRAIN) if whole.from_log or split.validates or data.continued else whole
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

    def new_rows(self) -> jl.Store:
        """Rows to score that no earlier run was given: each user's last event, or the labelled rows."""
        raise NotImplementedError

    def _scored_before(self, data: Data) -> Sequence[str]:
        return [str(store.path)] if len(store := self.new_rows()) else []

    def _adjusted(self, setup: Setup, data: Data) -> Setup:
        if data.resumed is None or SPLIT in data.resumed.settings["setup"]:
            setup = replace(setup, settings={**setup.settings, SPLIT: asdict(self.split)})
        if data.continued and data.valid and setup.valid and not data.resumed:
            chain = Interactions(Catalog.open(data.continued.path / VOCABULARY), data.continued).chain
            if chain and (share := chain.learnt_share(HistoryRows.of(setup.valid))) > _MOST_LEARNT:
                say(f"warning: the chain has learnt {share:.0%} of the rows of --valid, so their scores are too good")
        if not self.whole.from_log:
            setup = replace(setup, files={**setup.files, ROWS: self.whole.store.path})
        if data.continued is not None and (setup.valid is None or self._is_idle):  # nothing would stop the training
            setup = replace(setup, defaults=replace(setup.defaults, epochs=1, patience=None))
        if self._is_idle:
            setup = replace(setup, parameter_groups=lambda model, lr: [{"params": list(model.parameters()), "lr": 0.0}])
        return setup


def store_unless_empty(rows: HistoryRows | None) -> jl.Store | None:
    return rows.store if rows is not None and len(rows.store) else None
