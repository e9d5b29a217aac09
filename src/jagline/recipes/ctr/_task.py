"""`ClickTask`: scoring and evaluating a click model. An export's rows are scored without importing torch."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

import jagline as jl
from jagline.features import Features
from jagline.loading._memory_store import MemoryStore
from jagline.pipeline._scorer import Scorer
from jagline.pipeline._task import Encoded, as_arrays
from jagline.recipes import Data, Setup, Splits, Task
from jagline.recipes._features import FeaturePreprocessor
from jagline.recipes.ctr._options import Options, Revision, unnamed_class_error
from jagline.util._messages import say

_FIELDS_SHOWN = 6
_ATTENTION_COST = 16  # the memory that a history's entry takes, against that of an entry which is only looked up


class ClickTask(Task[FeaturePreprocessor, Options]):
    batch_size = 4096

    def __init__(
        self, preprocessor: FeaturePreprocessor, options: Options, run: jl.Run | None = None, scoring: Any = None
    ) -> None:
        super().__init__(preprocessor, options, run, scoring)
        self.features: Features = preprocessor.features
        self.schema = self.features.target.schema
        self.revision = Revision.of(run)

    def build_model(self) -> Any:
        from jagline.recipes.ctr._model import ClickModel

        options, features = self.options, self.features
        if self.run is not None:
            options = replace(options, model=self._named_model(self.run))
        shift = math.log(options.negative_rate or 1)
        return ClickModel(options, features.layout, len(features.labels), revision=self.revision, shift=shift)

    def setup(self, splits: Splits, data: Data) -> Setup:
        from jagline.recipes.ctr._training import setup

        if data.init and not data.resumed:
            _say_unknown_ids(splits.train)
        return setup(self, splits, data)

    def encoded(self, store: jl.Store | MemoryStore) -> Encoded:
        if isinstance(store, jl.Store):
            _say_unknown_ids(store)
        return Encoded(
            store, unknown=lambda: store.metadata.get("unknown_shares", {}), entries=self.entries, arrays=as_arrays
        )

    def entries(self, rows: pa.RecordBatch) -> np.ndarray:
        return entries_of(as_arrays(rows), len(rows))

    def decode(self, outputs: Any) -> Mapping[str, Any]:
        return self.features.target.decode(np.asarray(outputs))

    def predictions(self, scorer: Scorer, encoded: Encoded) -> Iterator[Any]:
        if self.scoring.by is not None or self.scoring.importance:
            say("not used: --by and --importance, which are options of eval")
        return super().predictions(scorer, encoded)

    def evaluate(self, scorer: Scorer, encoded: Encoded) -> dict[str, Any]:
        from jagline.recipes.ctr._inspection import importance_on, scores_by

        result, store = scorer.scores(encoded, [self.features.metrics]), encoded.store
        if self.scoring.by is not None:
            values = np.concatenate(list(self._values(encoded, self.scoring.by)))
            names = [name for name in ("label", "weight", "group") if name in store.schema]
            columns = jl.take(store, range(len(store)), columns=names)
            result["by"] = scores_by(self.features, scorer.outputs(encoded), columns, values)
            if (count := len(set(values))) > len(result["by"]):
                say(f"{self.scoring.by} has {count:,} values; these are the {len(result['by']):,} commonest")
        if self.scoring.importance:
            result["importance"] = importance_on(store, self.features, scorer)
        return result

    def scores_before(self, scorer: Scorer, paths: Sequence[str]) -> dict[str, Any]:
        from jagline.recipes.ctr._negatives import as_whole_log

        encoded: Any = scorer.encode(paths, labelled=True)
        rate = self.options.negative_rate
        return self.evaluate(
            scorer, encoded if rate is None else replace(encoded, store=as_whole_log(encoded.store, rate))
        )

    def _values(self, encoded: Encoded, column: str) -> Iterator[np.ndarray]:
        """Raw files give each row's cell. Rows that were encoded earlier have only its id or bucket."""
        store = encoded.store
        if "by" in store.schema:
            return (batch["by"].to_numpy(zero_copy_only=False) for batch in store.batches(["by"]))
        columns = [name for name in ("index", "field") if name in store.schema]
        return iter([self.preprocessor._column_values(jl.take(store, range(len(store)), columns=columns), column)])

    def _named_model(self, run: jl.Run) -> str:
        """The model to score the run with. A class of the user's own must be named in the scoring options."""
        trained, named = self.options.model, self.scoring.model
        assert trained is not None  # training has filled it in
        if self.options.has_own_model and ":" not in (named or ""):
            raise unnamed_class_error(run, trained)
        if not self.options.has_own_model and named not in (None, trained):
            raise jl.JaglineError(f"--model is {named}, but this run's model is {trained}; leave out --model")
        return named or trained


def entries_of(batch: Mapping[str, Any], rows: int) -> np.ndarray:
    """What each row of a batch, of arrays or tensors, costs the model."""
    costs = {name: _ATTENTION_COST if name.startswith("history_") else int(name == "index") for name in batch}
    lengths = (cost * np.asarray(batch[name].lengths, np.int64) for name, cost in costs.items() if cost)
    return sum(lengths, np.zeros(rows, np.int64))


def _say_unknown_ids(store: jl.Store) -> None:
    unknown = store.metadata.get("unknown", {})
    if counts := sorted(((count, field) for field, count in unknown.items() if count), reverse=True):
        more = f" and {len(counts) - _FIELDS_SHOWN} more fields" if len(counts) > _FIELDS_SHOWN else ""
        listed = ", ".join(f"{field} {count:,}" for count, field in counts[:_FIELDS_SHOWN])
        say(f"unknown or rare ids in {len(store):,} rows: {listed}{more}")
