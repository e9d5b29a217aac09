"""`HoldOut`: a recipe's rule for which rows train, validate and test."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from jagline.formats._keys import hash_integers
from jagline.loading._derived import derived
from jagline.store._store import Store
from jagline.util._errors import JaglineError
from jagline.util._messages import say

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


@dataclass(frozen=True)
class Splits:
    """The stores to train, validate and test on."""

    train: Store
    valid: Store | None
    test: Store | None


def held_out(store: Store, share: float) -> tuple[Store, Store]:
    """A store's rows as (train, valid), with about `share` of them in the second, picked by their numbers."""

    def side(*, valid: bool) -> Iterator[pa.RecordBatch]:
        start = 0
        for batch in store.batches():
            draws = hash_integers(np.arange(start, start + len(batch), dtype=np.uint64)).view(np.uint64) / 2.0**64
            start += len(batch)
            yield batch.filter((draws < share) == valid)

    return (
        derived(store, "the rows that are not held out", partial(side, valid=False), share),
        derived(store, "the held-out rows", partial(side, valid=True), share),
    )


def announce_held_out(train: Store, valid: Store, noun: str) -> None:
    """Say how many of the user's rows, which `noun` names, were set aside. An empty side is an error."""
    count = len(train) + len(valid)
    if not len(train) or not len(valid):
        raise JaglineError(f"{count} {noun} are too few to hold some out; pass --valid, or --epochs")
    say(f"no --valid: {len(valid):,} of the {count:,} {noun} are held out for validation")
