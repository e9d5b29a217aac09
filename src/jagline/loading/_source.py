"""Telling stores, paths and datasets apart."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from jagline.loading._data_loader import source_of
from jagline.loading._dataset import DatasetSource
from jagline.loading._gather import StoreSource
from jagline.store._store import Store
from jagline.util._errors import JaglineError

Source = StoreSource | DatasetSource


def open_source(data: Any, columns: Sequence[str] | None = None, target: str = "label") -> Source:
    if isinstance(data, (str, os.PathLike)):
        data = Store(data)
    if isinstance(data, Store):
        return StoreSource(data, columns)
    dataset = data.dataset if isinstance(data, DataLoader) else data
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not indexed or isinstance(dataset, (IterableDataset, Mapping)) or hasattr(dataset, "__arrow_c_stream__"):
        raise JaglineError(
            f"data must be a Store, a store's path, or a map-style Dataset or its DataLoader, not a "
            f"{type(dataset).__name__}. A table or a stream of rows is written once, and the store is then the data: "
            "store = jl.write(path, rows), where each row is a dict"
        )
    return source_of(data, columns, target) if isinstance(data, DataLoader) else DatasetSource(dataset, columns, target)
