"""`ClickTask`: training, scoring and evaluating a click model."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

import jagline as jl
from jagline.features import Features
from jagline.loading._memory_store import MemoryStore
from jagline.pipeline._scorer import Encoded, Scorer
from jagline.recipes import Data, Setup, Splits, Task
from jagline.recipes.ctr import _defaults, _inspection, _negatives
from jagline.recipes.ctr._model import ClickModel
from jagline.recipes.ctr._options import unnamed_class_error
from jagline.recipes.ctr._regularisation import penalised_loss, regularise
from jagline.recipes.ctr._serving import score_names
from jagline.util._messages import say

_FIELDS_SHOWN = 6
_IMPORTANCE_ROWS, _IMPORTANCE_REPEATS = 20_000, 5
_MOST_LABELS, _MOST_REMOTE_LABELS = 1 << 20, 1 << 14


class ClickTask(Task):
    batch_size = _defaults.SCORING_BATCH

    def __init__(self, preprocessor: Any, options: Any, run: jl.Run | None = None, scoring: Any = None) -> None:
        super().__init__(preprocessor, options, run, scoring)
        self.features: Features = preprocessor.features
        self.metrics = [self.features.metrics]
        self._score_names = score_names(self.features.labels)
        self.schema = pa.schema(dict.fromkeys(self._score_names, pa.float64()))
        self._revision = _defaults.revision_of(run)

    def build_model(self) -> ClickModel:
        options, features = self.options, self.features
        if self.run is not None:
            options = replace(options, model=self._named_model(self.run))
        shift = math.log(options.negative_rate or 1)
        return ClickModel(options, features.layout, len(features.labels), revision=self._revision, shift=shift)

    def setup(self, splits: Splits, data: Data) -> Setup:
        features, rows, chosen = self.features, len(splits.train), data.training
        self._revision = _defaults.revision_of(data.earlier)
        self.options = options = _defaults.settled(self.preprocessor.fitted_options(self.options), features, rows, data)
        defaults = _defaults.training_defaults(rows, self._revision, chosen, validated=splits.valid is not None)
        batch_size = chosen.batch_size or defaults.batch_size or 1
        # The bias starts at the click rate. Counting it is skipped where saved weights will replace the initial ones.
        rates = None if data.resumed or data.continued else _positive_rates(splits.train)

        def initial_model() -> ClickModel:
            model = self.build_model()
            if rates is not None:  # otherwise every weight would first have to learn the click rate
                model.bias.data.copy_(torch.from_numpy(np.log(rates / (1 - rates))).view_as(model.bias))
            regularise(model, options.embedding_l2 or 0, features, batch_size)
            return model

        if data.init and not data.resumed:
            _say_unknown_ids(splits.train)
        valid, test, transform, rate = splits.valid, splits.test, None, options.negative_rate
        if rate is not None:
            valid = valid if valid is None or data.valid else _negatives.as_whole_log(valid, rate)
            test = test if test is None or data.test else _negatives.as_whole_log(test, rate)
            transform = partial(_negatives.weigh_other_tasks, rate=rate) if len(features.labels) > 1 else None
        groups = None
        if (chosen.optimizer or "adagrad").lower() == "adagrad" and chosen.eps is None:
            groups = partial(_defaults.adagrad_groups, batch_size=batch_size, revision=self._revision)
        grown_tables = ClickModel.table_names(options, features.layout) if data.continued else []
        return Setup(
            build_model=initial_model,
            loss=partial(penalised_loss, loss=features.loss),
            train=splits.train,
            valid=valid,
            test=test,
            metrics=self._validation_metrics(valid, data),
            transform=transform,
            batching=jl.Batching(columns=[name for name in splits.train.schema if name not in ("group", "time")]),
            defaults=defaults,
            parameter_groups=groups,
            options=options,
            new_rows=dict.fromkeys(grown_tables, features.new_rows) if grown_tables else {},
            settings={"features": features.fingerprint, "revision": self._revision},
            compile_on_gpu=features.layout.one_per_field and not features.layout.history_items,
        )

    def encoded(self, store: jl.Store | MemoryStore) -> Encoded:
        if isinstance(store, jl.Store):
            _say_unknown_ids(store)
        return Encoded(store)

    def decode(self, outputs: Tensor) -> Mapping[str, Any]:
        scores = outputs.double().sigmoid().reshape(len(outputs), -1).T.contiguous().numpy()
        return dict(zip(self._score_names, scores, strict=True))

    def predictions(self, scorer: Scorer, encoded: Encoded) -> Iterator[Any]:
        if self.scoring.by is not None or self.scoring.importance:
            say("not used: --by and --importance, which are options of eval")
        return super().predictions(scorer, encoded)

    def evaluate(self, scorer: Scorer, encoded: Encoded) -> dict[str, Any]:
        result, store = super().evaluate(scorer, encoded), encoded.store
        if self.scoring.by is not None:
            values = np.concatenate(list(self._values(encoded, self.scoring.by)))
            names = [name for name in ("label", "weight", "group") if name in store.schema]
            columns = jl.take(store, range(len(store)), columns=names)
            result["by"] = _inspection.scores_by(self.features, scorer.outputs(encoded), columns, values)
            if (count := len(set(values))) > len(result["by"]):
                say(f"{self.scoring.by} has {count:,} values; these are the {len(result['by']):,} commonest")
        if self.scoring.importance:
            rows = np.sort(np.random.default_rng(0).permutation(len(store))[:_IMPORTANCE_ROWS])
            score = partial(logits_of, scorer.model, device=scorer.device)
            result["importance"] = _inspection.importance(
                self.features, score, jl.take(store, rows), _IMPORTANCE_REPEATS
            )
        return result

    def scores_before(self, scorer: Any, paths: Sequence[str]) -> dict[str, Any]:
        store, rate = scorer.encode_files(paths, labelled=True).store, self.options.negative_rate
        return self.evaluate(scorer, Encoded(store if rate is None else _negatives.as_whole_log(store, rate)))

    def _values(self, encoded: Encoded, column: str) -> Iterator[np.ndarray]:
        """Raw files give each row's cell. Rows that were encoded earlier have only its id or bucket."""
        store = encoded.store
        if "by" in store.schema:
            return (batch["by"].to_numpy(zero_copy_only=False) for batch in store.batches(["by"]))
        columns = [name for name in ("index", "field") if name in store.schema]
        return iter([self.preprocessor.column_values(jl.take(store, range(len(store)), columns=columns), column)])

    def _named_model(self, run: jl.Run) -> str:
        """The model to score the run with. A class of the user's own must be named in the scoring options."""
        trained, named = self.options.model, self.scoring.model
        if self.options.has_own_model and ":" not in (named or ""):
            raise unnamed_class_error(run, trained)
        if not self.options.has_own_model and named not in (None, trained):
            raise jl.JaglineError(f"--model is {named}, but this run's model is {trained}; leave out --model")
        return named or trained

    def _validation_metrics(self, valid: jl.Store | None, data: Data) -> list[Any]:
        """The best model has the lowest log loss: AUC cannot tell whether its scores are true probabilities."""
        if valid is None:
            return []
        if self._revision == 1 and data.resumed:
            return ["auc", "logloss", *(["gauc"] if "group" in valid.schema else [])]
        for name, labels, weights in zip(self.features.labels, *_labels_and_weights(valid, "validation"), strict=True):
            own = labels[weights > 0]
            if not ((own > 0).any() and (own < 1).any()):
                cause = f"every validation row has the same {name}" if len(own) else f"no validation row has {name}"
                say(f"warning: {cause}, so it has no AUC; give rows of both classes")
        return [partial(_log_loss_first, self.features.metrics)]


def _say_unknown_ids(store: jl.Store) -> None:
    unknown = store.metadata.get("unknown", {})
    if counts := sorted(((count, field) for field, count in unknown.items() if count), reverse=True):
        more = f" and {len(counts) - _FIELDS_SHOWN} more fields" if len(counts) > _FIELDS_SHOWN else ""
        listed = ", ".join(f"{field} {count:,}" for count, field in counts[:_FIELDS_SHOWN])
        say(f"unknown or rare ids in {len(store):,} rows: {listed}{more}")


def logits_of(model: Any, batch: Mapping[str, Any], device: Any) -> Tensor:
    with torch.no_grad():
        return model({name: column.to(device) for name, column in batch.items() if hasattr(column, "to")}).cpu()


def _log_loss_first(metrics: Callable[..., dict[str, float]], logits: Tensor, columns: Any) -> dict[str, float]:
    scores = metrics(logits, columns)
    return {"logloss": scores["logloss"]} | scores


def _positive_rates(store: jl.Store) -> np.ndarray:
    """Each label's share of positive rows, smoothed so that it is neither 0 nor 1."""
    counts = store.metadata.get("counts", {})  # a split of a store keeps the whole store's, hence the check of `rows`
    if counts.get("rows") == len(store) and counts["clicks"] and "weight" not in store.schema:
        return np.array([(counts["clicks"] + 1) / (len(store) + 2)])
    labels, weights = _labels_and_weights(store, "training")
    weights = weights / weights.mean()
    return (((labels * weights).sum(1) + 1) / (weights.sum(1) + 2)).numpy()


def _labels_and_weights(store: jl.Store, use: str) -> tuple[Tensor, Tensor]:
    """The labels and weights of up to a million evenly spaced rows, as [labels, rows]. A missing label weighs 0."""
    rows = range(0, len(store), math.ceil(len(store) / _MOST_LABELS))
    if store.url and use == "training":  # rows from all over would download every shard
        rows = range(min(len(store), _MOST_REMOTE_LABELS))
    columns = jl.take(store, rows, columns=[name for name in ("label", "weight") if name in store.schema])
    labels = columns["label"].view(len(rows), -1).double().T
    weights = ~labels.isnan() * columns.get("weight", torch.ones(len(rows))).double()
    if not weights.any():
        raise jl.JaglineError(f"the {use} rows all have a weight of 0; check the column of --weight")
    return labels.nan_to_num(), weights
