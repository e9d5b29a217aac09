"""The user's paths as stores of graphs, and their split by story."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import jagline as jl
from jagline.formats import cached
from jagline.recipes import Data, Splits, announce_held_out, held_out, open_stores, say
from jagline.recipes.narrative._design import Design, Reading, current, settle
from jagline.recipes.narrative._options import Options
from jagline.recipes.narrative._packing import Packer

Role = Literal["train", "valid", "test"]

_PARTITIONS = {"train": ("train", "dev"), "valid": ("dev",), "test": ("test", "dev")}  # the first that is there
_HELD_OUT_SHARES = (0.1, 0.2, 0.35, 0.5, 0.75, 0.9)  # the first that leaves stories on both sides
_MOST_HELD_OUT = 2000


def open_splits(data: Data, packer: Packer) -> Splits:
    task = packer.design.reading.task
    whole = graphs(data.train, packer)
    train = for_role(whole, "train", task, data.train)
    valid = for_role(graphs(data.valid, packer), "valid", task, data.valid) if data.valid else None
    test = for_role(graphs(data.test, packer), "test", task, data.test) if data.test else None
    if data.hold_out and {"train", "dev"} <= _partitions(whole, task):
        valid = for_role(whole, "valid", task, data.train)
    elif data.hold_out:
        train, valid = split_off(train)
        announce_held_out(train, valid, "stories")
    for name, store in (("validation", valid), ("test", test)):
        if store is not None and (shared := np.isin(whole_column(store, "key"), whole_column(train, "key")).sum()):
            say(f"warning: {shared:,} of the {len(store):,} {name} stories are also training stories")
    return Splits(train, valid, test)


def split_off(store: jl.Store) -> tuple[jl.Store, jl.Store]:
    """Most of the stories, and a sample of them."""
    for share in _HELD_OUT_SHARES if len(store) > 1 else ():
        train, valid = held_out(store, min(share, _MOST_HELD_OUT / len(store)))
        if len(train) and len(valid):
            return train, valid
    raise jl.JaglineError(f"there are too few stories, {len(store)}, to hold some out; pass --valid, or --epochs")


def graphs(paths: Sequence[str], packer: Packer) -> jl.Store:
    """Every story of raw files or of packed stores."""
    if packed := open_stores(paths, "narrative"):
        for store in packed:
            _check(store, packer.design.reading)
        if len({tuple(store.metadata["reading"]["labels"]) for store in packed}) > 1:
            raise jl.JaglineError(
                f"the stores {', '.join(paths)} were packed for different tasks; give them one by one"
            )
        return packed[0] if len(packed) == 1 else _renumbered(packed)

    def build(folder: Path) -> None:
        packer.write(paths, folder / "rows")

    return jl.Store(cached(paths, packer.settings, build, what=f"narrative graphs of {', '.join(paths)}") / "rows")


def for_role(store: jl.Store, role: Role, task: str, paths: Sequence[str]) -> jl.Store:
    """The stories that have the task's labels and, where the files name several partitions, are in the role's."""
    usable, source = _usable(store, task), ", ".join(paths)
    if not usable.any():
        labels = ", ".join(store.metadata["reading"]["labels"])
        raise jl.JaglineError(
            f"no story in {source} has {task} labels. A table needs a row for each sentence and character, with a "
            f"column of 0 and 1 for each of {labels}, or a column `labels` of names. Stories without labels can be "
            "predicted, or used with --task link or sentiment"
        )
    if not usable.all():
        say(f"left out {(~usable).sum():,} stories of {source} that have no {task} labels")
    present = _partitions(store, task)
    chosen = next((name for name in _PARTITIONS[role] if name in present), None) if len(present) > 1 else None
    if chosen is not None:
        usable &= np.isin(whole_column(store, "partition"), [chosen, ""])
        say(f"{role}: the {usable.sum():,} stories of the {chosen} partition of {source}")
    if usable.all():
        return store

    def build(folder: Path) -> None:
        ends = np.cumsum([len(batch) for batch in store.batches(["key"])])
        kept = (batch.filter(mask) for batch, mask in zip(store.batches(), np.split(usable, ends[:-1]), strict=True))
        jl.write(folder / "rows", kept, metadata=store.metadata)

    settings = {"recipe": "narrative", "partition": chosen, "task": task}
    return jl.Store(cached([store.path], settings, build, what=f"{role} stories of {source}") / "rows")


def pack(paths: Sequence[str], out: Path, options: Options, like: Path | None) -> jl.Store:
    if open_stores(paths, "narrative"):
        raise jl.JaglineError(f"{paths[0]} is already a store; pack takes raw files")
    run = None if like is None or open_stores([str(like)], "narrative") else jl.Run(like)
    if run is not None and options.task is None and options.labels is None:
        options = replace(options, task=Design.of_run(run).reading.task)  # type: ignore[arg-type]
    design, encoder = settle(options, [] if like is None else [str(like)], run)
    store = Packer(design, encoder, options.find_characters, options.skip_bad_rows).write(paths, out)
    say(describe(store))
    return store


def whole_column(store: jl.Store, name: str) -> np.ndarray:
    return np.concatenate([batch[name].to_numpy(zero_copy_only=False) for batch in store.batches([name])])


def entries(store: jl.Store, name: str) -> int:
    return sum(len(batch[name].flatten()) for batch in store.batches([name]))


def describe(store: jl.Store) -> str:
    return f"{len(store):,} stories, with {entries(store, 'line'):,} nodes and {entries(store, 'edges'):,} edges"


def _usable(store: jl.Store, task: str) -> np.ndarray:
    return np.ones(len(store), bool) if task == "link" else whole_column(store, "labelled") > 0


def _partitions(store: jl.Store, task: str) -> set[str]:
    return set(whole_column(store, "partition")[_usable(store, task)]) - {""}


def _check(store: jl.Store, wanted: Reading) -> None:
    packed = current(store.metadata, store.path)["reading"]
    ignored = () if wanted.labels else ("task", "labels")
    for name, value in asdict(wanted).items():
        if name not in ignored and packed[name] != value:
            difference = "another tokenizer" if name == "tokenizer" else f"{name} {packed[name]}, not {value}"
            raise jl.JaglineError(
                f"{store.url or store.path} was packed with {difference}. Give the raw files instead, or pack them "
                "again with the same options, or with --like and the training store or run"
            )


def _renumbered(stores: Sequence[jl.Store]) -> jl.Store:
    """The stores as one, with each one's nodes placed after those of the one before."""

    def shifted(batch: pa.RecordBatch, by: int) -> pa.RecordBatch:
        places = batch["place"]
        moved = type(places).from_arrays(pc.subtract(places.offsets, places.offsets[0]), pc.add(places.flatten(), by))
        return batch.set_column(batch.schema.get_field_index("place"), "place", moved)

    def build(folder: Path) -> None:
        starts = np.cumsum([0, *(entries(store, "line") for store in stores[:-1])]).tolist()
        rows = (shifted(batch, start) for store, start in zip(stores, starts, strict=True) for batch in store.batches())
        jl.write(folder / "rows", rows, metadata=stores[0].metadata)

    paths = [store.path for store in stores]
    return jl.Store(cached(paths, {"recipe": "narrative"}, build, what=f"{len(stores)} stores, joined") / "rows")
