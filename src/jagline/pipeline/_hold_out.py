"""`HoldOut`: a recipe's rule for which rows train, validate and test."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from jagline.pipeline._stores import Splits, announce_held_out, held_out

if TYPE_CHECKING:
    from jagline.formats._raw_input import Source
    from jagline.pipeline._recipe import Data


class HoldOut:
    """Decides which rows train, validate and test: before they are packed, in `sources`, or afterwards, in `splits`.

    This base sets a `share` of the packed rows aside, picked by their numbers, when training needs validation rows
    and was given none. `noun` is what the notice calls them. The preprocessor has seen those rows, so one that learns
    from labels, as target encoding does, needs them divided in `sources`.
    """

    share = 0.1
    noun = "rows"

    def sources(self, given: dict[str, Source], data: Data) -> dict[str, Source]:
        """What to pack for "train", and perhaps for "valid" and "test". Each may be a `part` of the same files."""
        return given

    def splits(self, packed: Splits, data: Data, preprocessor: Any) -> Splits:
        """Divide the packed stores further, and return those to train, validate and test on."""
        if not data.hold_out or packed.valid is not None:
            return packed
        train, valid = held_out(packed.train, self.share_of(len(packed.train)))
        announce_held_out(train, valid, self.noun)
        return replace(packed, train=train, valid=valid)

    def share_of(self, rows: int) -> float:
        """The share to hold out, when there are this many training rows."""
        return self.share
