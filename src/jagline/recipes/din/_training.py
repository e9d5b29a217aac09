"""What `fit` is given for a din run."""

import math

import numpy as np
import torch

import jagline as jl
from jagline.recipes import Data, Setup, Training, say
from jagline.recipes.din._batches import Expander, FitTransform
from jagline.recipes.din._catalog import UNKNOWN, Catalog, TableRows
from jagline.recipes.din._histories import HISTORIES, Rows, fetch, in_parts
from jagline.recipes.din._model import InterestModel, loss
from jagline.recipes.din._options import Options
from jagline.recipes.din._packing import VOCABULARY
from jagline.recipes.din._splits import open_splits

METRICS = ["auc", "logloss", "gauc"]
SCORING_BATCH = 2048


def build_model(options: Options, vocabulary: Catalog) -> InterestModel:
    return InterestModel(options, len(vocabulary), len(vocabulary.category_names))


def prepare(data: Data, options: Options) -> Setup:
    splits = open_splits(data, options.inputs)
    vocabulary, train, valid = splits.vocabulary, splits.train, splits.valid
    expander = Expander(train, vocabulary, options)
    if new := int((expander.table_rows.items == UNKNOWN).sum()):
        say(f"{new:,} items are new to the run of --init, and count as unknown")

    def first_model() -> InterestModel:
        model = build_model(options, vocabulary)
        if options.regularisation:
            _regularise(model, expander.table_rows, occurrences(train, options), options.regularisation)
        return model

    return Setup(
        build_model=first_model,
        loss=loss,
        train=train.store,
        valid=valid.store if valid else None,
        test=splits.test.store if splits.test else None,
        metrics=METRICS,
        transform=FitTransform(expander, Expander(valid, vocabulary, options) if valid else None),
        defaults=_defaults(len(train.store)),
        files={VOCABULARY: vocabulary.store.path} | ({HISTORIES: train.histories.store.path} if train.from_log else {}),
        settings={
            "vocabulary": vocabulary.store.fingerprint,
            "histories": train.histories.fingerprint,
            "validation_histories": valid.histories.fingerprint if valid else None,
        },
    )


def occurrences(train: Rows, options: Options) -> np.ndarray:
    """How often each item is in a training row, in the history or as a candidate. Negatives count on average."""
    counts = np.zeros(len(train.histories.catalog))
    for batch in in_parts(train.store):
        numbers, owners = np.unique(batch["history"].to_numpy(), return_inverse=True)
        stored, positions = fetch(train.histories.store, numbers, "items"), batch["position"].to_numpy()
        ends = stored.starts[owners] + positions
        starts = ends - np.minimum(positions, options.max_history or positions)
        size = len(stored.values) + 1
        covering = np.cumsum(np.bincount(starts, minlength=size) - np.bincount(ends, minlength=size))
        np.add.at(counts, stored.values, covering[:-1].astype(float))
        np.add.at(counts, stored.values[ends] if train.from_log else batch["item"].to_numpy(), 1.0)
    return counts + train.from_log * options.negatives * len(train.store) / len(counts)


def _regularise(model: InterestModel, table_rows: TableRows, counts: np.ndarray, strength: float) -> None:
    """Mini-batch aware regularisation: a row that a step touches gets the gradient strength * row / occurrences."""

    def decay(table: jl.Embedding, rows: np.ndarray, weights: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(strength / np.maximum(np.bincount(rows, weights, table.rows), 1)).float()

    model.items.row_decay = decay(model.items, table_rows.items, counts)
    if model.item_dropout:  # which puts the unknown row into every step
        model.items.row_decay[UNKNOWN] = strength / max(1, model.item_dropout * counts.sum())
    if model.categories is not None:
        categories = table_rows.categories
        model.categories.row_decay = decay(model.categories, categories.values, counts[categories.row_ids])


def _defaults(rows: int) -> Training:
    return Training(
        optimizer="adam",
        lr=0.003,
        batch_size=min(2048, max(16, 2 ** round(math.log2(math.sqrt(rows))))),
        epochs=20,
        valid_every_epochs=0.5,
        valid_batch_size=SCORING_BATCH,
        patience=4,
    )
