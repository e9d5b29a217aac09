"""A trained classifier on raw files."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor, nn

import jagline as jl
from jagline.formats import MemoryRows
from jagline.recipes import Encoded, MemoryStore, Scorer, own_test_split
from jagline.recipes.classify._encoding import Encoding
from jagline.recipes.classify._given import given_rows
from jagline.recipes.classify._options import Options, Scoring
from jagline.recipes.classify._packing import record_batches
from jagline.recipes.classify._stores import reading_for, store_like
from jagline.recipes.classify._training import build_model, scoring_batch
from jagline.recipes.classify._transform import Transform

_METRICS = ["accuracy", "logloss"]


class LabelScorer(Scorer):
    def __init__(self, run: jl.Run, scoring: Scoring) -> None:
        super().__init__(run, scoring)
        self.encoding = encoding = Encoding.load(run.path)
        self._transform, self.batch_size = Transform(encoding), scoring_batch(encoding.form)
        whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in encoding.classes)
        self._labels = pa.array(np.array(encoding.classes, np.int64) if whole else encoding.classes)
        self.schema = pa.schema({"label": self._labels.type, "score": pa.float64()})

    def build_model(self) -> nn.Module:
        settings = self.run.settings
        return build_model(settings["setup"]["model"], Options(**settings["options"]), self.encoding)

    def evaluate(self, paths: Sequence[str]) -> dict[str, Any]:
        form, classes = self.encoding.form, self.encoding.classes
        store = store_like(paths, form, self.scoring, classes) if paths else own_test_split(self.run)
        return self.scores(Encoded(store, self._transform), _METRICS)

    def evaluate_rows(self, rows: MemoryRows) -> dict[str, Any]:
        return self.scores(self.encode_rows(rows, self.encoding.classes), _METRICS)

    def encode_files(self, paths: Sequence[str]) -> Encoded:
        return Encoded(store_like(paths, self.encoding.form, self.scoring, None), self._transform)

    def encode_rows(self, rows: MemoryRows, classes: Sequence[str] | None = None) -> Encoded:
        reading = reading_for(self.encoding.form, self.scoring, need_label=classes is not None)
        batches = record_batches(given_rows(rows, replace(reading, classes_known=True)), rows.name, reading, classes)
        return Encoded(MemoryStore(batches), self._transform)

    def predictions(self, encoded: Encoded) -> Iterator[dict[str, Any]]:
        store, (scores, numbers) = encoded.store, self.outputs(encoded, _Likeliest(self.model))
        columns = {"label": self._labels.take(numbers.numpy()), "score": scores.double().numpy()}
        if "id" in store.schema:
            ids = pa.concat_arrays([batch["id"] for batch in store.batches(["id"])])
            columns = ({"id": ids} if pc.any(pc.not_equal(ids, "")).as_py() else {}) | columns
        yield columns


class _Likeliest(nn.Module):
    """Keeps two numbers for each row, however many classes there are."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: dict[str, Any]) -> tuple[Tensor, ...]:
        return tuple(self.model(batch).softmax(1).max(1))
