"""Looking at a trained model: its scores by the values of a column, and what each column is worth to it."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

import jagline as jl
from jagline.features import Features
from jagline.pipeline._scorer import Scorer
from jagline.pipeline._task import BATCH_ENTRIES, batch_bounds
from jagline.recipes.ctr._task import entries_of

MOST_VALUES = 1000
_IMPORTANCE_ROWS, _IMPORTANCE_REPEATS = 20_000, 5
_COLUMNS_IN_FULL, _LEAST_SCREENED, _LEAST_OF_A_CLASS = 32, 200, 20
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


def logits_of(model: Any, batch: Batch, *, device: Any, size: int, padded: bool = False) -> Tensor:
    """The model's outputs for labelled rows, `size` at a time or fewer where they have many entries."""
    columns = {name: column for name, column in batch.items() if hasattr(column, "to")}
    bounds = batch_bounds(entries_of(columns, len(batch["label"])), size, padded=padded)
    parts = (
        {name: column[start:stop].to(device) for name, column in columns.items()} for start, stop in pairwise(bounds)
    )
    with torch.no_grad():
        return torch.cat([model(part).cpu() for part in parts])


def importance_on(store: Any, features: Features, scorer: Scorer) -> dict[str, dict[str, float]]:
    """For `eval --importance`: `importance` on a sample of the store."""
    rows = np.sort(np.random.default_rng(0).permutation(len(store))[:_IMPORTANCE_ROWS])
    size = scorer.task.scoring.batch_size or scorer.task.batch_size
    score = partial(logits_of, scorer.model, device=scorer.device, size=size, padded=scorer.is_export)
    return importance(features, score, take_at_most(store, rows, 32 * BATCH_ENTRIES), _IMPORTANCE_REPEATS)


def take_at_most(store: Any, rows: np.ndarray, entries: int) -> Batch:
    """These rows or, if their lists are long, an even share of them with about this many entries."""
    probe = rows[:: -(-len(rows) // 256)]
    total = entries_of(jl.take(store, probe), len(probe)).mean() * len(rows)
    return jl.take(store, rows[:: max(1, math.ceil(total / entries))])


def importance(
    features: Features, score: Callable[[Batch], Tensor], batch: Batch, repeats: int
) -> dict[str, dict[str, float]]:
    """For each column, the mean fall in AUC when it is shuffled among the rows, and its deviation over the repeats.

    Each shuffle scores all columns again, which would be quadratic in the columns. So a wide table's columns are first
    tried on a share of the rows that shrinks with their number, and only the 32 that matter most are tried on all.
    """
    columns, found = list(dict.fromkeys(features.field_columns)), {}
    if len(columns) > 2 * _COLUMNS_IN_FULL:
        found = _falls(features, score, _some_rows(batch, _COLUMNS_IN_FULL / len(columns)), columns, 2)
        columns = list(found)[:_COLUMNS_IN_FULL]
    return _largest_first(found | _falls(features, score, batch, columns, repeats))


def _falls(
    features: Features, score: Callable[[Batch], Tensor], batch: Batch, columns: list[str], repeats: int
) -> dict[str, dict[str, float]]:
    targets = {name: batch[name] for name in ("label", "weight") if name in batch}
    whole, rng = features.metrics(score(batch), targets)["auc"], np.random.default_rng(0)
    orders = [torch.from_numpy(rng.permutation(len(batch["label"]))) for _ in range(repeats)]
    found = {}
    for column in columns:
        batches = (shuffled(features, batch, column, order) for order in orders)
        falls = [whole - features.metrics(score(each), targets)["auc"] for each in batches]
        found[column] = {"auc_drop": float(np.mean(falls)), "spread": float(np.std(falls, ddof=1))}
    return _largest_first(found)


def _largest_first(found: dict[str, dict[str, float]]) -> dict[str, dict[str, float]]:
    return dict(sorted(found.items(), key=lambda pair: -pair[1]["auc_drop"]))


def _some_rows(batch: Batch, share: float) -> Batch:
    """About this share of the rows, with some of each class of each label, since an AUC needs both."""
    labels = batch["label"].reshape(len(batch["label"]), -1).numpy()
    order = np.random.default_rng(1).permutation(len(labels))
    of_classes = [order[is_in][:_LEAST_OF_A_CLASS] for label in labels[order].T for is_in in (label > 0, label < 1)]
    rows = np.unique(np.concatenate([order[: max(_LEAST_SCREENED, round(share * len(order)))], *of_classes]))
    return {name: column[torch.from_numpy(rows)] for name, column in batch.items() if hasattr(column, "to")}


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
