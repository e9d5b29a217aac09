"""Looking at a trained model: its scores by the values of a column, and what each column is worth to it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

import jagline as jl
from jagline.features import Features

MOST_VALUES = 1000
Batch = Mapping[str, Any]


def scores_by(features: Features, logits: Tensor, columns: Batch, values: np.ndarray) -> dict[str, dict[str, float]]:
    """`rows` and the metrics for each of the commonest values. `values` has one for each row."""
    distinct, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    rows_of = np.split(np.argsort(places, kind="stable"), np.cumsum(counts)[:-1])
    scores = {}
    for number in np.argsort(-counts, kind="stable")[:MOST_VALUES]:
        rows = torch.from_numpy(rows_of[number])
        own = {name: columns[name][rows] for name in ("label", "weight", "group") if name in columns}
        scores[str(distinct[number])] = {"rows": len(rows)} | features.metrics(logits[rows], own)
    return scores


def importance(
    features: Features, score: Callable[[Batch], Tensor], batch: Batch, repeats: int
) -> dict[str, dict[str, float]]:
    """For each column, the mean fall in AUC when it is shuffled among the rows, and its deviation over the repeats."""

    def auc(rows: Batch) -> float:
        targets = {name: batch[name] for name in ("label", "weight") if name in batch}
        return features.metrics(score(rows), targets)["auc"]

    whole, rng = auc(batch), np.random.default_rng(0)
    orders = [torch.from_numpy(rng.permutation(len(batch["label"]))) for _ in range(repeats)]
    found = {}
    for column in dict.fromkeys(features.field_columns):
        falls = [whole - auc(shuffled(features, batch, column, order)) for order in orders]
        found[column] = {"auc_drop": float(np.mean(falls)), "spread": float(np.std(falls, ddof=1))}
    return dict(sorted(found.items(), key=lambda pair: -pair[1]["auc_drop"]))


def shuffled(features: Features, batch: Batch, column: str, order: Tensor) -> Batch:
    """The batch in which row i has the cell of row `order[i]`, in every field that is read from the column."""
    layout, changed = features.layout, dict(batch)
    moved = torch.tensor([name == column for name in features.field_columns])
    indexed, vectors, histories = moved.split(
        [layout.indexed_fields, len(layout.vector_widths), len(layout.history_items)]
    )
    if indexed.any() and layout.one_per_field:
        index = batch["index"].values.view(len(order), -1)
        changed["index"] = batch["index"].with_values(torch.where(indexed, index[order], index).flatten())
    elif indexed.any():
        fields, rows = batch["field"].values.long(), batch["index"].row_ids.long()
        rows = torch.where(indexed[fields], order.argsort()[rows], rows)
        entries, lengths = (rows * len(indexed) + fields).argsort(stable=True), rows.bincount(minlength=len(order))
        for name in ("index", "field", "value"):
            changed[name] = jl.Ragged.from_lengths(batch[name].values[entries], lengths)
    if vectors.any():
        own = vectors.repeat_interleave(torch.tensor(layout.vector_widths))
        changed["vectors"] = torch.where(own, batch["vectors"][order], batch["vectors"])
    for number in histories.nonzero()[:, 0].tolist():
        changed[f"history_{number}"] = batch[f"history_{number}"][order]
    return changed
