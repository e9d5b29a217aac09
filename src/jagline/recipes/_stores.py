"""What the shipped recipes read from a store or a run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

import jagline as jl
from jagline.loading._derived import AnyStore, derived
from jagline.loading._memory_store import MemoryStore
from jagline.util._errors import JaglineError
from jagline.util._files import require_version


def saved_folder(owner: jl.Store | jl.Run, name: str) -> Path:
    if not (owner.path / name).is_dir():
        raise JaglineError(f"{owner.url or owner.path} has no {name} folder, so it is not a whole store or run")
    return owner.path / name


def saved_settings(owner: jl.Store | jl.Run, recipe: str, version: int) -> dict[str, Any]:
    """What a recipe keeps in a store's metadata or a run's settings. Another recipe or a newer version is refused."""
    if isinstance(owner, jl.Run) and owner.settings.get("recipe") != recipe:
        raise JaglineError(f"{owner.url or owner.path} is not a run of the {recipe} recipe")
    saved = owner.settings["setup"] if isinstance(owner, jl.Run) else owner.metadata
    require_version(owner.path, recipe, saved["version"], version)
    return {name: value for name, value in saved.items() if name != "version"}


def settings_version(resumed: jl.Run | None, newest: int) -> int:
    """The version for a run's settings. A resumed run keeps its own."""
    return newest if resumed is None else resumed.settings["setup"]["version"]


def rows_where(store: AnyStore, mask: np.ndarray, what: str) -> AnyStore:
    """The store's rows for which `mask` is true, as a store in the cache. `what` describes them."""

    def batches() -> Iterator[pa.RecordBatch]:
        start = 0
        for batch in store.batches():
            yield batch.filter(mask[start : start + len(batch)])
            start += len(batch)

    return store if mask.all() else derived(store, what, batches, xxhash.xxh3_128_hexdigest(mask.tobytes()))


def count_entries(store: jl.Store | MemoryStore, column: str) -> int:
    """The number of entries in all of a column's lists."""
    return sum(len(batch[column].flatten()) for batch in store.batches([column]))


def whole_column(store: jl.Store | MemoryStore, name: str) -> np.ndarray:
    return np.concatenate([batch[name].to_numpy(zero_copy_only=False) for batch in store.batches([name])])
