"""What the pipeline keeps in a run besides the weights, and how runs of earlier releases are read."""

from collections.abc import Sequence
from typing import Any

import xxhash

from jagline.formats._cache import content_id
from jagline.formats._paths import expand
from jagline.formats._raw_input import TrainingColumns
from jagline.runs._run import Run
from jagline.store._manifest import is_store
from jagline.store._store import Store
from jagline.util._errors import JaglineError
from jagline.util._files import read_versioned

TEST_SPLIT = "test"  # the store of `Setup.test`
COLUMNS = "columns.json"  # the names of the training tables' columns, in a run
EXAMPLE = "example"  # a few training rows in a run, for an export to trace its model on
HELD_OUT = "held_out"  # in the settings of the setup: the share of the raw rows that was held out, or None
TRAINING_FILES = "training_files"  # in the settings: `file_digests` of the training input
_MOST_FILES = 256


def file_digests(paths: Sequence[str]) -> list[str]:
    """A short digest of each store, or of the content of each of the first files."""
    if all(map(is_store, paths)):
        return [Store(path).fingerprint for path in paths]
    return [xxhash.xxh3_64_hexdigest(content_id(file).encode()) for file in expand(paths)[:_MOST_FILES]]


def training_columns(run: Run) -> TrainingColumns:
    kept = read_versioned(run.path / COLUMNS, "columns", 1) if (run.path / COLUMNS).exists() else {}
    return TrainingColumns(kept.get("columns", []), kept.get("optional", []))


def own_test_split(run: Run) -> Store:
    """What the recipe gave as `Setup.test`."""
    if not is_store(run.path / TEST_SPLIT):
        raise JaglineError(
            f"{run.url or run.path} has no test split, which a run trained with --test has; name the files to evaluate"
        )
    return Store(run.path / TEST_SPLIT)


def recorded_settings(run: Run) -> dict[str, Any]:
    """`run.settings`, with those that its release did not record yet. No other part of the pipeline knows releases."""
    settings = dict(run.settings)
    settings["setup"] = {HELD_OUT: None} | settings["setup"]  # up to 0.2, the packed rows were divided
    if not settings.get("training"):  # 0.1 recorded the optimiser, but not the options
        of_fit = run._config["settings"]
        kind, *groups = of_fit["optimizer"].values()
        optimizer = {name: groups[0].get(name) for name in ("lr", "weight_decay", "momentum", "eps")}
        settings["training"] = (
            {"optimizer": kind.lower()}
            | (optimizer if len(groups) == 1 else {"lr": 2 * groups[-1]["lr"]})  # ctr's last group had half of --lr
            | {name: of_fit[name] for name in ("batch_size", "token_budget", "clip", "precision")}
        )
    return settings
