"""Training, validation and test rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

import jagline as jl
from jagline.formats import cached, hash_integers
from jagline.recipes import Data, say
from jagline.recipes.din._catalog import Catalog, stamp
from jagline.recipes.din._histories import HISTORIES, Histories, Rows, in_parts, share_folder, untouched
from jagline.recipes.din._lists import Lists
from jagline.recipes.din._logs import write_training_rows
from jagline.recipes.din._options import Inputs
from jagline.recipes.din._packing import VOCABULARY, Reading, packed, summary

_HISTORIES_PER_HELD_OUT = 10


@dataclass(frozen=True)
class Splits:
    vocabulary: Catalog
    train: Rows
    valid: Rows | None
    test: Rows | None


def open_splits(data: Data, inputs: Inputs) -> Splits:
    """A log gives its users' last items to whichever of testing and validation has no files of its own."""
    whole = packed(data.train, Reading(inputs=inputs))
    say(summary(whole))
    vocabulary = whole.histories.catalog if data.init is None else Catalog(data.init.path / VOCABULARY)
    reading = Reading(inputs=inputs, like=vocabulary)
    valid, test = (labelled(paths, reading) if paths else None for paths in (data.valid, data.test))
    train = whole
    if whole.from_log:
        held = 0
        if test is None:
            test, held = _or_none(_pairs(whole, held)), held + 1
        if valid is None:
            valid, held = _or_none(_pairs(whole, held)), held + 1
        train = _training_rows(whole, held)
    elif data.hold_out:
        train, held_out = _hold_out(whole)
        valid = _or_none(held_out)
    if not len(train.store):
        raise jl.JaglineError(f"no interaction in {', '.join(data.train)} is left to train on; see --min-rating")
    if data.hold_out and valid is None:
        lacking = "no user has three items and an item left untouched" if whole.from_log else "there is one history"
        raise jl.JaglineError(f"{lacking}, so nothing can be held out for validation; pass --valid, or --epochs")
    sizes = {"train": train, "validate": valid, "test": test}
    say(", ".join(f"{len(rows.store):,} rows {use}" for use, rows in sizes.items() if rows is not None))
    return Splits(vocabulary, train, valid, test)


def labelled(paths: Sequence[str], reading: Reading) -> Rows:
    """Labelled rows as they are; from a log, each user's last item and a negative."""
    rows = packed(paths, reading)
    if not rows.from_log:
        return rows
    pairs = _pairs(rows, 0)
    if not len(pairs.store):
        raise jl.JaglineError(
            f"no user in {', '.join(paths)} has two items and an item left untouched. A log that is scored must hold "
            "its users' earlier interactions too"
        )
    if left_out := len(rows.histories.store) - len(pairs.store) // 2:
        say(f"{left_out:,} users of {', '.join(paths)} are not scored: they have under two items, or touched all")
    return pairs


def _or_none(rows: Rows) -> Rows | None:
    return rows if len(rows.store) else None


def _training_rows(whole: Rows, held: int) -> Rows:
    def build(folder: Path) -> None:
        write_training_rows(folder / "rows", whole.histories.store, held=held)

    return replace(whole, store=jl.Store(_derived(whole, "training rows", held, build) / "rows"))


def _pairs(whole: Rows, back: int) -> Rows:
    def build(folder: Path) -> None:
        jl.write(folder / "rows", _pair_batches(whole.histories, back), metadata=stamp())
        share_folder(whole.histories.store.path, folder / "rows" / HISTORIES)

    return replace(whole, store=jl.Store(_derived(whole, "held-out pairs", back, build) / "rows"))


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


def _hold_out(whole: Rows) -> tuple[Rows, Rows]:
    """Whole histories are held out: a longer row in training would give away a shorter one's target."""

    def side(*, valid: bool) -> Iterator[pa.RecordBatch]:
        for batch in whole.store.batches():
            yield batch.filter((batch["history"].to_numpy() % _HISTORIES_PER_HELD_OUT == 1) == valid)

    def build(folder: Path) -> None:
        for name in ("train", "valid"):
            jl.write(folder / name, side(valid=name == "valid"), metadata=stamp())

    folder = _derived(whole, "held-out histories", _HISTORIES_PER_HELD_OUT, build)
    return replace(whole, store=jl.Store(folder / "train")), replace(whole, store=jl.Store(folder / "valid"))


def _derived(whole: Rows, what: str, setting: int, build: Callable[[Path], None]) -> Path:
    return cached([whole.store.path], {"recipe": "din", what: setting}, build, what=f"din {what} of {whole.store.path}")
