"""Telling stores, paths and datasets apart."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from jagline._errors import JaglineError
from jagline.loading._dataset import DatasetSource
from jagline.loading._gather import StoreSource
from jagline.store._store import Store

Source = StoreSource | DatasetSource


def open_source(data: Any, columns: Sequence[str] | None = None, target: str = "label") -> Source:
    if isinstance(data, (str, os.PathLike)):
        data = Store(data)
    if isinstance(data, Store):
        return StoreSource(data, columns)
    if isinstance(data, DataLoader):
        raise JaglineError("jagline plans the batches itself: pass the DataLoader's .dataset")
    indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if not indexed or isinstance(data, (IterableDataset, Mapping)) or hasattr(data, "__arrow_c_stream__"):
        raise JaglineError(
            f"data must be a Store, a store's path or a map-style Dataset, not a {type(data).__name__}; "
            "jl.write(path, data) makes a store of a table or a stream of rows"
        )
    return DatasetSource(data, columns, target)
