"""Scoring an export with numpy and onnxruntime alone, so that a service need not import torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from jagline.exporting._session import open_session
from jagline.formats import MemoryRows
from jagline.formats._raw_input import Source, paths_or_rows
from jagline.pipeline._options import reading_for
from jagline.pipeline._run_records import training_columns
from jagline.util._messages import quietly

if TYPE_CHECKING:
    import jagline as jl
    from jagline.exporting._folder import Export
    from jagline.loading._memory_store import MemoryStore
    from jagline.pipeline._packing import Packer

_MOST_KEY_SETS = 100


class Serving(ABC):
    """Feeds a recipe's export and decodes its outputs with numpy, so that `jl.load` need not import torch.

    Attributes:
        schema: The columns that `decode` gives.
        batch_size: Rows in a batch, unless the user names a number.
    """

    schema: pa.Schema
    batch_size = 512

    def __init__(self, preprocessor: Any, options: Any, scoring: Any) -> None:
        self.preprocessor, self.options, self.scoring = preprocessor, options, scoring

    @abstractmethod
    def feeds(self, store: jl.Store | MemoryStore, size: int) -> Iterator[dict[str, np.ndarray]]:
        """The export's inputs, for up to `size` of the encoded rows at a time."""

    @abstractmethod
    def decode(self, store: jl.Store | MemoryStore, outputs: Mapping[str, np.ndarray]) -> Mapping[str, Any]:
        """The columns of the predictions, from the export's outputs for all the rows."""


class ExportScorer:
    def __init__(self, export: Export, serving: Serving, packer: Packer) -> None:
        self._run, self._serving, self._packer, self._scoring = export.run, serving, packer, serving.scoring
        self._session = open_session(export.encoded_model)
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._how_to_read: dict[str, Any] = {
            "labelled": False,
            "scoring": True,
            "training_columns": training_columns(self._run),
        }
        self._warned: set[str] = set()
        self._dict_encoders: dict[frozenset[Any], Any] = {}

    def predict(self, rows: Any) -> pa.Table:
        serving, store = self._serving, self._encoded(rows)
        if store is None or not len(store):
            return serving.schema.empty_table()
        feeds = serving.feeds(store, self._scoring.batch_size or serving.batch_size)
        parts = zip(*(self._session.run(None, feed) for feed in feeds), strict=True)
        return pa.table(serving.decode(store, dict(zip(self._outputs, map(np.concatenate, parts), strict=True))))

    def inputs(self, rows: Any) -> dict[str, np.ndarray] | None:
        """None if there are no rows."""
        store = self._encoded(rows)
        return None if store is None else next(self._serving.feeds(store, len(store)))

    def _encoded(self, rows: Any) -> jl.Store | MemoryStore | None:
        """The first dicts with given keys go through `in_memory`, which checks them. Later ones take a fast path."""
        dicts = [rows] if type(rows) is dict else rows
        is_dicts = type(dicts) is list and set(map(type, dicts)) == {dict}
        keys = frozenset().union(*dicts) if is_dicts else None
        if keys in self._dict_encoders and (store := self._dict_encoders[keys](dicts)) is not None:
            return store
        given = paths_or_rows(rows)
        if isinstance(given, list):
            return self._files(given)
        store = self._rows(given) if len(given) else None
        if keys is not None and keys not in self._dict_encoders and len(self._dict_encoders) < _MOST_KEY_SETS:
            self._dict_encoders[keys] = self._serving.preprocessor._dict_encoder(keys)
        return store

    def _files(self, paths: Sequence[str]) -> jl.Store:
        with reading_for(self._scoring, self._run.settings):
            return self._packer.rows(
                self._packer.source(paths, self._scoring, **self._how_to_read), self._serving.preprocessor
            )

    def _rows(self, rows: MemoryRows) -> MemoryStore:
        with quietly():
            source = Source(rows=rows, options=self._scoring, _warned=self._warned, **self._how_to_read)
            return self._serving.preprocessor.in_memory(source)
