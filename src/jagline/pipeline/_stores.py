"""Stores as a recipe's input."""

from collections.abc import Sequence

from jagline.formats._raw_input import TrainingColumns
from jagline.runs._run import Run
from jagline.store._manifest import is_store
from jagline.store._store import Store
from jagline.util._errors import JaglineError
from jagline.util._files import read_versioned

TEST_SPLIT = "test"
COLUMNS = "columns.json"  # the names of the training tables' columns, in a run
EXAMPLE = "example"  # a few training rows in a run, for an export to trace its model on


def open_stores(paths: Sequence[str], recipe: str) -> list[Store]:
    """The stores that `paths` name, or an empty list if they are raw files. A store's metadata names its recipe."""
    stores = [Store(path) for path in paths if is_store(path)]
    if stores and len(stores) < len(paths):
        raise JaglineError(
            f"{stores[0].url or stores[0].path} is a store and other paths beside it are not; give stores or raw files"
        )
    for store in stores:
        if store.metadata.get("recipe") != recipe:
            raise JaglineError(f"the store {store.url or store.path} was not made by `jagline pack {recipe}`")
    return stores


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
