"""What `fit` is given for a click model."""

import math
from functools import partial
from typing import Any

import pyarrow.compute as pc
import torch
from torch import nn

import jagline as jl
from jagline.recipes import Data, Setup, Training
from jagline.recipes.ctr._features import Features
from jagline.recipes.ctr._model import ClickModel
from jagline.recipes.ctr._options import Options
from jagline.recipes.ctr._stores import FEATURES, open_splits

SCORING_BATCH = 4096


def build_model(options: Options, features: Features) -> ClickModel:
    return ClickModel(options, features.table_rows, len(features.fields), one_per_field=features.one_per_field)


def metrics_for(features: Features) -> list[str]:
    return ["auc", "logloss", *(["gauc"] if features.has_group else [])]


def prepare(data: Data, options: Options) -> Setup:
    splits = open_splits(data, options.inputs)
    features, rows = splits.features, len(splits.train)
    clicks = 0 if data.resumed else _clicks_in(splits.train)  # a checkpoint replaces the first weights

    def first_model() -> ClickModel:
        model = build_model(options, features)
        with torch.no_grad():  # or every weight would first learn the click rate
            model.bias.fill_(math.log((clicks + 1) / (rows - clicks + 1)))
        return model

    chosen, batch_size = data.training, data.training.batch_size or _batch_size(rows)
    tuned = (chosen.optimizer or "adagrad").lower() == "adagrad" and chosen.eps is None
    return Setup(
        build_model=first_model,
        loss=nn.BCEWithLogitsLoss(),
        train=splits.train,
        valid=splits.valid,
        test=splits.test,
        metrics=metrics_for(features),
        batching=jl.Batching(columns=[name for name in splits.train.schema if name != "group"]),
        defaults=_defaults(batch_size),
        parameter_groups=partial(_adagrad_groups, batch_size=batch_size) if tuned else None,
        files={FEATURES: splits.features_folder},
        settings={"features": features.fingerprint},
        compile_on_gpu=features.one_per_field,
    )


def _clicks_in(store: jl.Store) -> float:
    """As counted in packing, since reading a remote store's labels means downloading all of it."""
    if (counts := store.metadata.get("counts")) and counts["rows"] == len(store):  # a part of a store has its metadata
        return counts["clicks"]
    return sum(pc.sum(batch["label"]).as_py() or 0 for batch in store.batches(["label"]))


def _adagrad_groups(model: ClickModel, rate: float, batch_size: int) -> list[dict[str, Any]]:
    """Adagrad's first step on a row is a whole one, however little is known about that id. An epsilon the size of one
    row's gradient, as in FTRL, keeps the steps of rare ids small."""
    tables = {module.weight: module is model.wide for module in model.modules() if isinstance(module, jl.Embedding)}
    groups: list[dict[str, Any]] = [
        {"params": [weight], "lr": rate * (2.5 if wide else 1), "eps": 1 / batch_size}
        for weight, wide in tables.items()
    ]
    return [*groups, {"params": [weight for weight in model.parameters() if weight not in tables], "lr": rate / 2}]


def _batch_size(rows: int) -> int:
    return min(4096, max(32, 2 ** round(math.log2(max(rows, 1)) / 2)))


def _defaults(batch_size: int) -> Training:
    return Training(
        optimizer="adagrad",
        lr=0.02,
        batch_size=batch_size,
        epochs=30,
        valid_every_epochs=0.5,
        valid_batch_size=SCORING_BATCH,
        patience=4,
    )
