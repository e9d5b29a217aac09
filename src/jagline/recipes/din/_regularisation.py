"""Mini-batch aware regularisation, which decays a table's row less the more often it occurs."""

import numpy as np
import torch

import jagline as jl
from jagline.interactions._catalog import UNKNOWN, TableRows
from jagline.interactions._histories import Rows, fetch, in_parts
from jagline.recipes.din._model import InterestModel
from jagline.recipes.din._options import Options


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
    if train.from_log:
        counts += options.negatives * len(train.store) / len(counts)
    return counts


def regularise(model: InterestModel, table_rows: TableRows, counts: np.ndarray, strength: float) -> None:
    """A row that a step touches gets the gradient strength * row / occurrences."""

    def decay(table: jl.Embedding, rows: np.ndarray, weights: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(strength / np.maximum(np.bincount(rows, weights, table.rows), 1)).float()

    model.items.row_decay = decay(model.items, table_rows.items, counts)
    if model.item_dropout:  # which puts the unknown row into every step
        model.items.row_decay[UNKNOWN] = strength / max(1, model.item_dropout * counts.sum())
    if model.categories is not None:
        categories = table_rows.categories
        model.categories.row_decay = decay(model.categories, categories.values, counts[categories.row_ids])
