"""Which rows validate and test: each user's last items of a log, or whole histories of labelled rows."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

import jagline as jl
from jagline.formats._keys import hash_integers
from jagline.interactions._histories import Histories, HistoryRows, in_parts
from jagline.interactions._lists import Lists, positions_in
from jagline.interactions._split import NEW, TEST, VALID, Split
from jagline.recipes import Data, Splits
from jagline.recipes._histories import Interactions
from jagline.recipes._hold_out import HistoryHoldOut, store_unless_empty
from jagline.recipes.din._batches import untouched
from jagline.util._messages import say


class LastItems(HistoryHoldOut):
    """Each user's last item tests and the one before validates, unless that split has files of its own."""

    def splits(self, packed: Splits, data: Data, preprocessor: Interactions) -> Splits:
        whole = HistoryRows.of(packed.train)
        valid = None if packed.valid is None else labelled(HistoryRows.of(packed.valid), ", ".join(data.valid))
        test = None if packed.test is None else labelled(HistoryRows.of(packed.test), ", ".join(data.test))
        if whole.from_log:
            train = self.training_rows(whole, Split(validates=valid is None, tests=test is None), data)
            valid, test = valid or _pairs(whole, self.split, VALID), test or _pairs(whole, self.split, TEST)
        else:
            train = self.training_rows(whole, Split(validates=data.hold_out), data)
            valid = self.part(VALID) if data.hold_out else valid
        splits = Splits(train.store, store_unless_empty(valid), store_unless_empty(test))
        if not len(splits.train):
            raise jl.JaglineError(f"no interaction in {', '.join(data.train)} is left to train on; see --min-rating")
        if data.hold_out and splits.valid is None and data.continued is None:
            lacking = "no user has three items and an item left untouched" if whole.from_log else "there is one history"
            raise jl.JaglineError(f"{lacking}, so nothing can be held out for validation; pass --valid, or --epochs")
        stores = {"train": splits.train, "validate": splits.valid, "test": splits.test}
        say(", ".join(f"{len(store):,} rows {use}" for use, store in stores.items() if store is not None))
        return splits

    def new_rows(self) -> jl.Store:
        whole = self.whole
        if whole.from_log:
            return _pairs(whole, Split(tests=True), TEST).store
        if "stage" not in whole.store.schema:
            return whole.store
        batches = (batch.filter(batch["stage"].to_numpy() == NEW) for batch in whole.store.batches())
        return whole.derived("its new rows", lambda: batches).store


def labelled(rows: HistoryRows, name: str) -> HistoryRows:
    """Labelled rows as they are; from a log, each user's last item and a negative. `name` is for messages."""
    if not rows.from_log:
        return rows
    pairs = _pairs(rows, Split(tests=True), TEST)
    if not len(pairs.store):
        raise jl.JaglineError(
            f"no user in {name} has two items and an item left untouched. A log that is scored must hold its users' "
            "earlier interactions too"
        )
    if left_out := len(rows.histories.store) - len(pairs.store) // 2:
        say(f"{left_out:,} users of {name} are not scored: they have under two items, or touched all")
    return pairs


def _pairs(log: HistoryRows, split: Split, part: int) -> HistoryRows:
    return log.derived(f"din's pairs for part {part} of {split}", partial(_pair_batches, log.histories, split, part))


def _pair_batches(histories: Histories, split: Split, part: int) -> Iterator[pa.RecordBatch]:
    """Each event of the part, then a negative that depends on the data alone."""
    start = 0
    for batch in in_parts(histories.store):
        items, passed = Lists.from_arrow(batch["items"]), Lists.from_arrow(batch["passed"])
        is_in_part = split.parts(batch).values == part
        users, positions = items.row_ids[is_in_part], positions_in(items.lengths)[is_in_part]
        keys = batch["user"].to_numpy()[users]
        draws = (hash_integers(keys, positions.astype(np.uint64)) >> np.uint64(11)) / 2.0**53
        negatives = untouched([items, passed], users, draws[:, None], histories.catalog.drawn)[:, 0]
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
