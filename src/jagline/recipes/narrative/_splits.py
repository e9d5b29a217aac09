"""Which stories train, validate and test. A story is never split."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import pyarrow as pa

import jagline as jl
from jagline.loading._derived import derived
from jagline.pipeline._hold_out import announce_held_out, held_out
from jagline.recipes import Data, HoldOut, Splits
from jagline.recipes.narrative._design import Reading
from jagline.util._messages import say

Role = Literal["train", "valid", "test"]

_PARTITIONS = {"train": ("train", "dev"), "valid": ("dev",), "test": ("test", "dev")}  # the first that is there
_HELD_OUT_SHARES = (0.1, 0.2, 0.35, 0.5, 0.75, 0.9)  # the first that leaves stories on both sides
_MOST_HELD_OUT = 2000


class StoryHoldOut(HoldOut):
    def splits(self, packed: Splits, data: Data, preprocessor: Any) -> Splits:
        reading, name = preprocessor.design.reading, ", ".join(data.train)
        train = for_role(packed.train, "train", reading, name)
        valid = None if packed.valid is None else for_role(packed.valid, "valid", reading, ", ".join(data.valid))
        test = None if packed.test is None else for_role(packed.test, "test", reading, ", ".join(data.test))
        if data.hold_out and {"train", "dev"} <= _partitions(packed.train, reading.task):
            valid = for_role(packed.train, "valid", reading, name, from_training_files=True)
        elif data.hold_out:
            train, valid = split_off(train)
            announce_held_out(train, valid, "stories")
        for split, store in (("validation", valid), ("test", test)):
            if store is not None and (shared := np.isin(_column(store, "key"), _column(train, "key")).sum()):
                say(f"warning: {shared:,} of the {len(store):,} {split} stories are also training stories")
        return Splits(train, valid, test)


def split_off(store: jl.Store) -> tuple[jl.Store, jl.Store]:
    """The stories as (train, valid), with at least one on each side."""
    for share in _HELD_OUT_SHARES if len(store) > 1 else ():
        train, valid = held_out(store, min(share, _MOST_HELD_OUT / len(store)))
        if len(train) and len(valid):
            return train, valid
    raise jl.JaglineError(f"there are too few stories, {len(store)}, to hold some out; pass --valid, or --epochs")


def for_role(store: Any, role: Role, reading: Reading, name: str, *, from_training_files: bool = False) -> Any:
    """The stories that have the task's labels and, where the files name several partitions, are in the role's.

    Stories with no partition are kept too, except `from_training_files`, where they are already trained on.
    """
    task = reading.task
    usable = _usable(store, task)
    if not usable.any():
        raise jl.JaglineError(
            f"no story in {name} has {task} labels. A table needs a row for each sentence and character, with a "
            f"column of 0 and 1 for each of {', '.join(reading.labels)}, or a column `labels` of names. Stories "
            "without labels can be predicted, or used with --task link or sentiment"
        )
    if not usable.all():
        say(f"left out {(~usable).sum():,} stories of {name} that have no {task} labels")
    present = _partitions(store, task)
    chosen = next((each for each in _PARTITIONS[role] if each in present), None) if len(present) > 1 else None
    partitions = []
    if chosen is not None:
        partitions = [chosen] if from_training_files else [chosen, ""]
        usable &= np.isin(_column(store, "partition"), partitions)
        say(f"{role}: the {usable.sum():,} stories of the {chosen} partition of {name}")

    def batches() -> Iterator[pa.RecordBatch]:
        start = 0
        for batch in store.batches():
            yield batch.filter(usable[start : start + len(batch)])
            start += len(batch)

    if usable.all():
        return store
    return derived(store, "the stories for one task and partition", batches, [task, partitions])


def _column(store: jl.Store, name: str) -> np.ndarray:
    return np.concatenate([batch[name].to_numpy(zero_copy_only=False) for batch in store.batches([name])])


def _usable(store: jl.Store, task: str) -> np.ndarray:
    return np.ones(len(store), bool) if task == "link" else _column(store, "labelled") > 0


def _partitions(store: jl.Store, task: str) -> set[str]:
    return set(_column(store, "partition")[_usable(store, task)]) - {""}
