"""What `fit` is given to train a click model."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

import jagline as jl
from jagline.pipeline._task import BATCH_ENTRIES
from jagline.recipes import Data, Setup, Splits
from jagline.recipes.ctr import _defaults, _negatives
from jagline.recipes.ctr._model import ClickModel
from jagline.recipes.ctr._options import Revision
from jagline.recipes.ctr._regularisation import penalised_loss, regularise
from jagline.util._messages import say

_MOST_LABELS, _MOST_REMOTE_LABELS = 1 << 20, 1 << 14


def setup(task: Any, splits: Splits, data: Data) -> Setup:
    """`task` is a `ClickTask`, whose options this settles."""
    features, rows, chosen = task.features, len(splits.train), data.training
    task.revision = Revision.of(data.earlier)
    task.options = options = _defaults.settled(task.preprocessor._fitted_options(task.options), features, rows, data)
    defaults = _defaults.training_defaults(rows, task.revision, chosen, validated=splits.valid is not None)
    batch_size = chosen.batch_size or defaults.batch_size or 1
    # The bias starts at the click rate. Counting it is skipped where saved weights will replace the initial ones.
    rates = None if data.resumed or data.continued else _positive_rates(splits.train)

    def initial_model() -> ClickModel:
        model = task.build_model()
        if rates is not None:  # otherwise every weight would first have to learn the click rate
            model.bias.data.copy_(torch.from_numpy(np.log(rates / (1 - rates))).view_as(model.bias))
        regularise(model, options.embedding_l2 or 0, features, batch_size)
        return model

    valid, test, transform, rate = splits.valid, splits.test, None, options.negative_rate
    if rate is not None:
        valid = valid if valid is None or data.valid else _negatives.as_whole_log(valid, rate)
        test = test if test is None or data.test else _negatives.as_whole_log(test, rate)
        transform = partial(_negatives.weigh_other_tasks, rate=rate) if len(features.labels) > 1 else None
    if valid and (features.layout.history_items or not features.layout.one_per_field):
        defaults = replace(defaults, valid_batch_size=_rows_that_fit(valid, task.entries))
    groups = None
    if (chosen.optimizer or "adagrad").lower() == "adagrad" and chosen.eps is None:
        groups = partial(_defaults.adagrad_groups, batch_size=batch_size, revision=task.revision)
    grown_tables = ClickModel.table_names(options, features.layout) if data.continued else []
    return Setup(
        build_model=initial_model,
        loss=partial(penalised_loss, loss=features.loss),
        train=splits.train,
        valid=valid,
        test=test,
        metrics=_validation_metrics(task, valid, data),
        transform=transform,
        batching=jl.Batching(columns=[name for name in splits.train.schema if name not in ("group", "time")]),
        defaults=defaults,
        parameter_groups=groups,
        new_rows=dict.fromkeys(grown_tables, features.new_rows) if grown_tables else {},
        settings={"features": features.fingerprint, "revision": task.revision.number},
        compile_on_gpu=features.layout.one_per_field and not features.layout.history_items,
    )


def _validation_metrics(task: Any, valid: jl.Store | None, data: Data) -> list[Any]:
    """The best model has the lowest log loss: AUC cannot tell whether its scores are true probabilities."""
    if valid is None:
        return []
    if not task.revision.best_by_loss and data.resumed:
        return ["auc", "logloss", *(["gauc"] if "group" in valid.schema else [])]
    for name, labels, weights in zip(task.features.labels, *_labels_and_weights(valid, "validation"), strict=True):
        own = labels[weights > 0]
        if not ((own > 0).any() and (own < 1).any()):
            cause = f"every validation row has the same {name}" if len(own) else f"no validation row has {name}"
            say(f"warning: {cause}, so it has no AUC; give rows of both classes")
    return [partial(_log_loss_first, task.features.metrics)]


def _rows_that_fit(store: jl.Store, entries: Callable[[pa.RecordBatch], np.ndarray]) -> int:
    """The size of a validation batch: halved until no batch of the store has too many entries."""
    counts, size = np.concatenate([entries(batch) for batch in store.batches()]), _defaults.SCORING_BATCH
    while size > 1 and np.add.reduceat(counts, np.arange(0, len(counts), size)).max() > BATCH_ENTRIES:
        size //= 2
    return size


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
