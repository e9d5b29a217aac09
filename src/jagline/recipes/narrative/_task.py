"""The task: labels for a story's nodes, or its hidden edges, with thresholds that are chosen after training."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor, nn

import jagline as jl
from jagline.loading._memory_store import MemoryStore
from jagline.pipeline._scorer import Encoded, Scorer
from jagline.recipes import Data, Setup, Splits, Task
from jagline.recipes.narrative._batches import AsGraph, needed_columns
from jagline.recipes.narrative._defaults import parameter_groups, scoring_batch, training_defaults
from jagline.recipes.narrative._model import NodeReader, StoryModel, loss_for, trained_model, with_vectors
from jagline.recipes.narrative._scores import Decisions, decide, score, validation_scores
from jagline.recipes.narrative._splits import for_role
from jagline.recipes.narrative._thresholds import choose_and_save_thresholds, saved_thresholds
from jagline.util._messages import say

_ROWS_AT_ONCE = 1 << 16
_NODE_COLUMNS = {"story": pa.string(), "line": pa.int32(), "sentence": pa.string(), "character": pa.string()}


class StoryTask(Task):
    """For a trained run, `thresholds` has a logit for each label or relation."""

    def __init__(self, preprocessor: Any, options: Any, run: jl.Run | None = None, scoring: Any = None) -> None:
        super().__init__(preprocessor, options, run, scoring)
        self.design, self.encoder = preprocessor.design, preprocessor.encoder
        labels = self.design.reading.labels
        self.schema = pa.schema(
            [*_NODE_COLUMNS.items(), *((label, pa.float64()) for label in labels)]
            + [(f"{label}_predicted", pa.int8()) for label in labels]
        )
        if run is not None:
            self.thresholds = saved_thresholds(run, self.design.reading)

    def build_model(self) -> nn.Module:
        return StoryModel(self.design, NodeReader(self.encoder, pretrained=False))

    def setup(self, splits: Splits, data: Data) -> Setup:
        design, encoder, train, valid = self.design, self.encoder, splits.train, splits.valid
        say(f"training for {design.reading.task} on {len(train):,} stories")
        loss = loss_for(design, train)
        reader = NodeReader(encoder, pretrained=True) if data.init is None else trained_model(data.init, encoder).reader
        if design.freeze:
            train = with_vectors(train, reader, device=data.device)
            valid = None if valid is None else with_vectors(valid, reader, device=data.device)
        each = self.options.thresholds == "each"
        finish = partial(choose_and_save_thresholds, train=train, valid=valid, each=each, device=data.device)
        return Setup(
            build_model=partial(StoryModel, design, reader),
            loss=loss,
            train=train,
            valid=valid,
            test=splits.test,
            metrics=[partial(validation_scores, reading=design.reading, each=each)],
            transform=AsGraph(design),
            batching=jl.Batching(columns=needed_columns(design), length_column="splits"),
            defaults=training_defaults(design, train),
            settings=design.as_json(),
            parameter_groups=partial(parameter_groups, options=self.options, width=encoder.config.hidden_size),
            finish=None if design.reading.task == "sentiment" else finish,
        )

    def encoded(self, store: jl.Store | MemoryStore) -> Encoded:
        return Encoded(store, AsGraph(self.design), batch_size=scoring_batch(store) if len(store) else None)

    def evaluate(self, scorer: Scorer, encoded: Encoded) -> dict[str, Any]:
        store = for_role(encoded.store, "test", self.design.reading, "the input")
        decisions = Decisions.of(self._outputs(scorer, store))
        if not len(decisions.logits):
            raise jl.JaglineError(f"no story here has enough edges to hide a share of {self.design.hide}")
        return score(decisions, self.thresholds, self.design.reading)

    def predictions(self, scorer: Scorer, encoded: Encoded) -> Iterator[pa.Table]:
        store, reading = encoded.store, self.design.reading
        logits = self._outputs(scorer, store)["logits"]
        probabilities = (logits.softmax(1) if reading.task == "sentiment" else logits.sigmoid()).double().numpy()
        chosen = decide(logits.numpy(), self.thresholds, reading.task).astype(np.int8)
        table = pa.concat_tables(map(_nodes, store.batches(["story", "place", "line", "sentence", "character"])))
        for number, label in enumerate(reading.labels):
            table = table.append_column(label, pa.array(probabilities[:, number]))
        for number, label in enumerate(reading.labels):
            table = table.append_column(f"{label}_predicted", pa.array(chosen[:, number]))
        order = pc.sort_indices(table["place"])
        for start in range(0, len(order), _ROWS_AT_ONCE):
            yield table.drop_columns("place").take(order[start : start + _ROWS_AT_ONCE])

    def _outputs(self, scorer: Scorer, store: jl.Store | MemoryStore) -> dict[str, Tensor]:
        """A frozen encoder's outputs for files come from the cache. An export runs its own encoder."""
        if self.design.freeze and isinstance(store, jl.Store) and isinstance(scorer.model, StoryModel):
            store = with_vectors(store, scorer.model.reader, workers=self.scoring.workers, device=self.scoring.device)
        return scorer.outputs(self.encoded(store))


def _nodes(batch: pa.RecordBatch) -> pa.Table:
    """A row for each node, from a row for each story."""
    stories = batch["story"].take(pc.list_parent_indices(batch["line"]))
    return pa.table(
        {"story": stories} | {name: batch[name].flatten() for name in batch.schema.names if name != "story"}
    )
