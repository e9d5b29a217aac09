"""`Task`: what a recipe does with encoded rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from jagline.pipeline._options import Training
from jagline.pipeline._recipe import Data, Setup
from jagline.pipeline._scorer import Encoded

if TYPE_CHECKING:
    from torch import nn

    import jagline as jl
    from jagline.loading._memory_store import MemoryStore
    from jagline.pipeline._hold_out import Splits
    from jagline.pipeline._scorer import Scorer


class Task(ABC):
    """A model, its loss and metrics, and what its outputs mean.

    Write `build_model` and `decode`, and set `loss`, `metrics` and `schema`.

    Attributes:
        loss: As `fit` takes it.
        metrics: As `fit` takes them. The first picks the best model.
        defaults: As `Setup.defaults`.
        schema: The columns that `decode` gives.
        batch_size: Rows in a batch when scoring, unless the user names a number.
        options: The recipe's options; for a trained run, those that it was trained with.
        run: The trained run that is being scored. None in training.
        scoring: The options of `eval` or `predict`. None in training.
    """

    loss: Callable[..., Any]
    metrics: Sequence[Any] = ()
    defaults = Training(optimizer="adam", lr=0.003, batch_size=128, epochs=20, patience=3)
    schema: pa.Schema
    batch_size = 512

    def __init__(self, preprocessor: Any, options: Any, run: jl.Run | None = None, scoring: Any = None) -> None:
        self.preprocessor, self.options, self.run, self.scoring = preprocessor, options, run, scoring

    @abstractmethod
    def build_model(self) -> nn.Module:
        """The model, with its initial weights."""

    def decode(self, outputs: Any) -> Mapping[str, Any]:
        """The columns of the predictions, from the model's outputs for all the rows."""
        raise NotImplementedError(f"{type(self).__name__} needs decode or predictions")

    def setup(self, splits: Splits, data: Data) -> Setup:
        """The arguments of `fit`. To change some, call `dataclasses.replace` on `super().setup(splits, data)`."""
        return Setup(
            build_model=self.build_model,
            loss=self.loss,
            train=splits.train,
            valid=splits.valid,
            test=splits.test,
            metrics=self.metrics,
            defaults=self.defaults,
        )

    def encoded(self, store: jl.Store | MemoryStore) -> Encoded:
        """Rows that are about to be scored, with any transform that their batches need."""
        return Encoded(store)

    def evaluate(self, scorer: Scorer, encoded: Encoded) -> dict[str, Any]:
        """What `eval` gives for labelled rows."""
        return scorer.scores(encoded, self.metrics)

    def scores_before(self, scorer: Any, paths: Sequence[str]) -> dict[str, Any]:
        """For `--continue-from`: this run's scores on the new run's training files, before that run trains."""
        return scorer.evaluate(paths)

    def predictions(self, scorer: Scorer, encoded: Encoded) -> Iterator[Any]:
        """What `predict` writes: the decoded outputs, beside the rows' `id` if they have one."""
        store, decoded = encoded.store, pa.table(dict(self.decode(scorer.outputs(encoded))))
        if "id" not in store.schema or not len(store):
            yield decoded
            return
        start = 0
        for batch in store.batches(["id"]):
            yield decoded.slice(start, len(batch)).add_column(0, "id", batch["id"])
            start += len(batch)

    def batch_size_for(self, encoded: Encoded) -> int:
        """The batch size for scoring these rows. By default `batch_size`."""
        return self.batch_size
