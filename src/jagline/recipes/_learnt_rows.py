"""What a run on `Features` records of its rows: those that its chain has learnt, and those that it has yet to."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

import jagline as jl
from jagline.features import Features
from jagline.features._carrying import CARRIED_ROWS, HELD_OUT_ROWS, kept_in, still_held_out
from jagline.features._learnt import ROW_KEYS, RowKeys, load_keys, save_keys
from jagline.loading._derived import cached_for
from jagline.pipeline._preprocessor import Splits
from jagline.pipeline._recipe import Data
from jagline.pipeline._run_records import TRAINING_FILES, file_digests
from jagline.store._manifest import is_store
from jagline.util._files import checksum


def learnt_by(run: jl.Run) -> list[RowKeys]:
    """A sample for each run of its chain. A run that did not finish has not learnt its own rows."""
    samples = load_keys(run.path)
    return samples if not samples or run.finished else [*samples[:-1], RowKeys.joined([])]


def are_training_files(run: jl.Run, paths: Sequence[str]) -> bool:
    """Rows of few kinds cannot be told from a new day's, and an export has no keys. Their files can still be known."""
    learnt = run.settings.get(TRAINING_FILES, ())
    return bool(learnt and paths and run.finished) and set(file_digests(paths)) <= set(learnt)


def given_stores(splits: Splits, data: Data) -> list[jl.Store]:
    """The stores that have the keys of the training rows."""
    return [jl.Store(path) for path in data.train if is_store(path)] or [splits.train]


def records_for_run(features: Features, splits: Splits, data: Data) -> dict[str, Path]:
    """The files for `Setup.files`. A resumed run has them already."""
    if data.resumed:
        return {}
    train, earlier = splits.train, data.continued or data.init
    given = given_stores(splits, data)
    held_out = None if splits.valid is None or data.valid else splits.valid.path / HELD_OUT_ROWS
    carried = train.path / CARRIED_ROWS

    def build(folder: Path) -> None:
        own = RowKeys.joined([keys for store in given for keys in load_keys(store.path)])
        if len(train) < sum(map(len, given)) and "time" in train.schema:  # the later rows of a store were held out
            latest = np.fmax.reduce([np.fmax.reduce(batch["time"].to_numpy()) for batch in train.batches(["time"])])
            own = own.where(~(own.times > latest))
        save_keys(folder / ROW_KEYS, [*(learnt_by(earlier) if earlier else ()), own])
        waiting = still_held_out(features._encoder.reader, held_out, carried, train.metadata.get("waiting_after"))
        for _ in kept_in(folder / HELD_OUT_ROWS, waiting):
            pass

    sources = [held_out, carried, *(each.path / ROW_KEYS for each in (*given, earlier) if each is not None)]
    settings = {"records": checksums_of(sources), "finished": earlier and earlier.finished}
    return {path.name: path for path in sorted(cached_for(train, settings, build, what="its rows' keys").iterdir())}


def checksums_of(files: Sequence[Path | None]) -> list[str | None]:
    return [checksum(file) if file and file.exists() else None for file in files]
