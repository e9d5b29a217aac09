"""`HoldOut`: a recipe's rule for which rows train, validate and test."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Generic

import numpy as np
import pyarrow as pa

from jagline.formats._raw_input import RowShare, Source
from jagline.loading._derived import derived
from jagline.pipeline._preprocessor import PreprocessorT
from jagline.pipeline._run_records import HELD_OUT, recorded_settings
from jagline.store._store import Store
from jagline.util._errors import JaglineError
from jagline.util._messages import say

if TYPE_CHECKING:
    from jagline.pipeline._recipe import Data


class HoldOut(Generic[PreprocessorT]):
    """Decides which rows train, validate and test.

    If training needs validation rows and was given none, this one draws a `share` of the raw rows before the
    preprocessor is fitted. Another rule overrides `sources`, to divide the input, or `splits`, to divide the packed
    rows. The preprocessor has then seen them all, which suits only one that learns nothing from their values.

    Attributes:
        share: The share of the rows that is held out.
        noun: What messages call the rows.
        whole_files: Hold out files and not rows, for a preprocessor that reads each file as one example.
    """

    share = 0.1
    noun = "rows"
    whole_files = False

    def sources(self, given: dict[str, Source], data: Data) -> dict[str, Source]:
        """What to pack for "train", and perhaps for "valid" and "test"."""
        train, divides_packed_rows = given["train"], type(self).splits is not HoldOut.splits
        if data.resumed is not None and recorded_settings(data.resumed)["setup"][HELD_OUT] is None:
            divides_packed_rows = True  # as that run did
        if not data.hold_out or train.stores or divides_packed_rows:
            return given
        sides = {"train": False, "valid": True}
        return given | {
            side: replace(train, _share=RowShare(self.share, held, self.whole_files)) for side, held in sides.items()
        }

    def splits(self, packed: Splits, data: Data, preprocessor: PreprocessorT) -> Splits:
        """From the packed stores, those to train, validate and test on."""
        if not data.hold_out:
            return packed
        train, valid = packed.train, packed.valid
        if valid is None:
            train, valid = held_out(train, self.share_of(len(train)))
        announce_held_out(train, valid, self.noun)
        return replace(packed, train=train, valid=valid)

    def share_of(self, rows: int) -> float:
        """The share to hold out of this many rows that are packed already."""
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
            yield batch.filter(RowShare(share, valid).has(np.arange(start, start + len(batch))))
            start += len(batch)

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
