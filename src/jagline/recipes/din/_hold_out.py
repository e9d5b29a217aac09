"""Which rows validate and test: each user's last items of a log, or whole histories of labelled rows."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

import jagline as jl
from jagline.formats._keys import hash_integers
from jagline.interactions._histories import Histories, HistoryRows, in_parts
from jagline.interactions._lists import Lists
from jagline.recipes import Data, HoldOut, Splits
from jagline.recipes._histories import Interactions
from jagline.recipes.din._batches import untouched
from jagline.util._messages import say

_HISTORIES_PER_HELD_OUT = 10


class LastItems(HoldOut[Interactions]):
    """Each user's last item tests and the one before validates, unless that split has files of its own."""

    def splits(self, packed: Splits, data: Data, preprocessor: Interactions) -> Splits:
        train = whole = HistoryRows.of(packed.train)
        valid = None if packed.valid is None else labelled(HistoryRows.of(packed.valid), ", ".join(data.valid))
        test = None if packed.test is None else labelled(HistoryRows.of(packed.test), ", ".join(data.test))
        if whole.from_log:
            held = 0
            if test is None:
                test = _pairs(whole, back=held)
                held += 1
            if valid is None:
                valid = _pairs(whole, back=held)
                held += 1
            train = whole.without_last(held)
        elif data.hold_out:
            train = whole.derived("the rows that are not held out", partial(_side, whole, valid=False))
            valid = whole.derived("the held-out rows", partial(_side, whole, valid=True))
        splits = Splits(train.store, _store_unless_empty(valid), _store_unless_empty(test))
        if not len(splits.train):
            raise jl.JaglineError(f"no interaction in {', '.join(data.train)} is left to train on; see --min-rating")
        if data.hold_out and splits.valid is None:
            lacking = "no user has three items and an item left untouched" if whole.from_log else "there is one history"
            raise jl.JaglineError(f"{lacking}, so nothing can be held out for validation; pass --valid, or --epochs")
        stores = {"train": splits.train, "validate": splits.valid, "test": splits.test}
        say(", ".join(f"{len(store):,} rows {use}" for use, store in stores.items() if store is not None))
        return splits


def labelled(rows: HistoryRows, name: str) -> HistoryRows:
    """Labelled rows as they are; from a log, each user's last item and a negative. `name` is for messages."""
    if not rows.from_log:
        return rows
    pairs = _pairs(rows, back=0)
    if not len(pairs.store):
        raise jl.JaglineError(
            f"no user in {name} has two items and an item left untouched. A log that is scored must hold its users' "
            "earlier interactions too"
        )
    if left_out := len(rows.histories.store) - len(pairs.store) // 2:
        say(f"{left_out:,} users of {name} are not scored: they have under two items, or touched all")
    return pairs


def _store_unless_empty(rows: HistoryRows | None) -> jl.Store | None:
    return rows.store if rows is not None and len(rows.store) else None


def _pairs(log: HistoryRows, *, back: int) -> HistoryRows:
    return log.derived(f"din's pairs for the items {back} before the last", partial(_pair_batches, log.histories, back))


def _pair_batches(histories: Histories, back: int) -> Iterator[pa.RecordBatch]:
    """Each user's item `back` places before the last, then a negative that depends on the data alone."""
    start = 0
    for batch in in_parts(histories.store):
        items, passed = Lists.from_arrow(batch["items"]), Lists.from_arrow(batch["passed"])
        users = np.flatnonzero(items.lengths >= back + 2)
        positions, keys = items.lengths[users] - 1 - back, batch["user"].to_numpy()[users]
        draws = (hash_integers(keys, positions.astype(np.uint64)) >> np.uint64(11)) / 2.0**53
        negatives = untouched([items, passed], users, draws[:, None], len(histories.catalog))[:, 0]
        candidates = np.stack([items.values[items.starts[users] + positions], negatives], axis=1)
        paired = negatives >= 0
        yield pa.record_batch(
            {
                "history": np.repeat(start + users[paired], 2).astype(np.int32),
                "position": np.repeat(positions[paired], 2).astype(np.int32),
                "label": np.tile(np.array([1, 0], np.float32), paired.sum()),
                "item": candidates[paired].ravel().astype(np.int32),
                "group": np.repeat(keys[paired], 2).view(np.int64),
            }
        )
        start += len(batch)


def _side(whole: HistoryRows, *, valid: bool) -> Iterator[pa.RecordBatch]:
    """Whole histories are held out: a longer row in training would give away a shorter row's target."""
    for batch in whole.store.batches():
        yield batch.filter((batch["history"].to_numpy() % _HISTORIES_PER_HELD_OUT == 1) == valid)
