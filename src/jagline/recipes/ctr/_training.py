"""What `fit` is given for a click model."""

import math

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
    clicks = sum(pc.sum(batch["label"]).as_py() or 0 for batch in splits.train.batches(["label"]))

    def first_model() -> ClickModel:
        model = build_model(options, features)
        with torch.no_grad():  # or every weight would first learn the click rate
            model.bias.fill_(math.log((clicks + 1) / (rows - clicks + 1)))
        return model

    plain = features.one_per_field and options.pooling == "field"
    return Setup(
        build_model=first_model,
        loss=nn.BCEWithLogitsLoss(),
        train=splits.train,
        valid=splits.valid,
        test=splits.test,
        metrics=metrics_for(features),
        batching=jl.Batching(columns=["index", "label"] + ([] if plain else ["field", "value"])),
        defaults=_defaults(rows),
        files={FEATURES: splits.features_folder},
        settings={"features": features.fingerprint},
    )


def _defaults(rows: int) -> Training:
    batch_size = min(4096, max(32, 2 ** round(math.log2(2 * math.sqrt(max(rows, 1))))))
    return Training(
        optimizer="adagrad",
        lr=0.02,
        batch_size=batch_size,
        epochs=30,
        valid_every=0.25,
        valid_batch_size=SCORING_BATCH,
        patience=6,
    )
