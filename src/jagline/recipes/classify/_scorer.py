"""A trained classifier on raw files."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor, nn

import jagline as jl
from jagline.recipes import own_test_split
from jagline.recipes.classify._encoding import Encoding
from jagline.recipes.classify._options import Options, Scoring
from jagline.recipes.classify._stores import store_like
from jagline.recipes.classify._training import build_model, scoring_batch
from jagline.recipes.classify._transform import Transform


class LabelScorer:
    def __init__(self, run: jl.Run, scoring: Scoring) -> None:
        self._run, self._scoring = run, scoring
        self._encoding = encoding = Encoding.load(run.path)
        self._model = build_model(run.settings["setup"]["model"], Options(**run.settings["options"]), encoding)
        run.load_weights(self._model)
        self._how: dict[str, Any] = {
            "transform": Transform(encoding),
            "batch_size": scoring_batch(encoding.form) if scoring.batch_size is None else scoring.batch_size,
            "workers": scoring.workers,
            "device": scoring.device,
        }

    def evaluate(self, paths: Sequence[str]) -> dict[str, Any]:
        form, classes = self._encoding.form, self._encoding.classes
        store = store_like(paths, form, self._scoring, classes) if paths else own_test_split(self._run)
        return {"rows": len(store)} | jl.evaluate(self._model, store, metrics=["accuracy", "logloss"], **self._how)

    def predict(self, paths: Sequence[str]) -> Iterator[dict[str, Any]]:
        store, classes = store_like(paths, self._encoding.form, self._scoring, None), self._encoding.classes
        scores, numbers = jl.predict(_Likeliest(self._model), store, **self._how)
        whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in classes)
        labels = pa.array(np.array(classes, np.int64) if whole else classes)
        columns = {"label": labels.take(numbers.numpy()), "score": scores.numpy()}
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
