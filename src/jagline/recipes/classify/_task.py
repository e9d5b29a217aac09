"""The task: a network that gives each row a class, and the rule for holding rows out."""

import re
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor, nn

import jagline as jl
from jagline.loading._memory_store import MemoryStore
from jagline.pipeline._scorer import Encoded, Scorer
from jagline.recipes import Data, HoldOut, Setup, Splits, Task
from jagline.recipes.classify._defaults import choose_augmentation, choose_model, scoring_batch, training_defaults
from jagline.recipes.classify._model import ImageNetwork, TextNetwork, Transform, input_size
from jagline.recipes.classify._rows import Encoding
from jagline.util._messages import say

_MOST_HELD_OUT = 10_000


class RowHoldOut(HoldOut):
    def sources(self, given: dict[str, Any], data: Data) -> dict[str, Any]:
        """The packed rows are divided. The vocabulary and the pixel statistics are learnt after that, by the task."""
        return given

    def share_of(self, rows: int) -> float:
        if rows < 10:
            return 0  # which is refused as too few
        return 0.25 if rows < 200 else min(0.1, _MOST_HELD_OUT / rows)


class Classification(Task):
    loss = nn.CrossEntropyLoss()
    metrics = ("logloss", "accuracy")  # the first picks the model, and accuracy on few rows is too coarse for that

    def __init__(self, preprocessor: Any, options: Any, run: jl.Run | None = None, scoring: Any = None) -> None:
        super().__init__(preprocessor, options, run, scoring)
        classes = preprocessor.classes
        whole_numbers = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in classes)
        self._labels = pa.array(np.array(classes, np.int64) if whole_numbers else classes)
        self._model = options.model if run is None else run.settings["setup"]["model"]
        self.schema = pa.schema({"label": self._labels.type, "score": pa.float64()})
        self.batch_size = scoring_batch(preprocessor.form)

    def setup(self, splits: Splits, data: Data) -> Setup:
        form, encoding = self.preprocessor.form, self.preprocessor.encoding
        if encoding is None:
            encoding = Encoding.fit(splits.train, form, self.preprocessor.classes, self.options.min_count)
            self.preprocessor = replace(self.preprocessor, encoding=encoding)
        if data.init is not None and self.options.model == "auto":
            self._model = data.init.settings["setup"]["model"]
        else:
            self._model = choose_model(self.options.model, form)
        augment = choose_augmentation(self.options.augment, form)
        detail = f"{len(encoding.words):,} words" if form.kind == "text" else f"augmentation {augment}"
        say(f"model {self._model}, {detail}")
        defaults = training_defaults(self._model, len(splits.train), data.training)
        return replace(
            super().setup(splits, data),
            transform=Transform(encoding, augment),
            defaults=replace(defaults, valid_batch_size=self.batch_size),
            settings={"model": self._model, "augment": augment, "encoding": encoding.fingerprint},
        )

    def build_model(self) -> nn.Module:
        encoding = self.preprocessor.encoding
        if self._model == "lstm":
            return TextNetwork(len(encoding.words) + 1, self.options.dim, len(encoding.classes), self.options.pooling)
        channels, height, width = encoding.form.shape
        return ImageNetwork(self._model, (channels, *input_size(height, width)), len(encoding.classes))

    def encoded(self, store: jl.Store | MemoryStore) -> Encoded:
        ids = (batch["id"] for batch in store.batches(["id"])) if "id" in store.schema else ()
        has_ids = any(pc.any(pc.not_equal(each, "")).as_py() for each in ids)
        return Encoded(store, self._scoring_transform, copied=["id"] if has_ids else [])

    def evaluate(self, scorer: Scorer, encoded: Encoded) -> dict[str, Any]:
        return scorer.scores(encoded, ["accuracy", "logloss"])

    def decode(self, outputs: Tensor) -> dict[str, Any]:
        scores, numbers = outputs.softmax(1).max(1)
        return {"label": self._labels.take(numbers.numpy()), "score": scores.double().numpy()}

    @cached_property
    def _scoring_transform(self) -> Transform:
        return Transform(self.preprocessor.encoding)
