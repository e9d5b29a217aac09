"""The recipe's panels of a run's report: the attention over a few histories."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

import jagline as jl
from jagline.interactions._catalog import UNKNOWN, Catalog
from jagline.interactions._histories import Rows
from jagline.recipes._histories import VOCABULARY
from jagline.recipes.din._batches import Expander
from jagline.recipes.din._model import InterestModel
from jagline.recipes.din._options import Options
from jagline.recipes.panels import Panel, Sample, Table

_HISTORIES, _ROWS_TRIED = 3, 64
_MOST_ITEMS, _MOST_CATEGORIES = 10, 2


def panels(sample: Sample) -> Iterator[Panel]:
    if sample.model.attention is None:  # the base model weighs all items alike
        return
    vocabulary = Catalog.open(sample.run.path / VOCABULARY)
    expander = _expander(sample, vocabulary)
    for rows in _examples(sample):
        found = sample.predict(rows, model=_Explaining(sample.model), transform=expander)
        yield _attention(found, vocabulary)


def _expander(sample: Sample, vocabulary: Catalog) -> Any:
    if sample.split == "test":
        return Expander(Rows.of(sample.store), vocabulary, Options(**sample.run.settings["options"]))
    return sample.setup.transform


def _examples(sample: Sample) -> list[np.ndarray]:
    """For a few histories that about fill a table, a row and any neighbour that has another candidate for it."""
    tried = sample.pick(_ROWS_TRIED)
    lengths = jl.take(sample.store, tried, columns=["position"])["position"].numpy()
    examples: dict[tuple[int, int], np.ndarray] = {}
    for row in tried[lengths > 0][np.argsort(np.abs(lengths[lengths > 0] - _MOST_ITEMS), kind="stable")]:
        near = np.arange(max(row - 1, 0), min(row + 2, len(sample.store)))
        batch = jl.take(sample.store, near, columns=["history", "position"])
        keys = list(zip(batch["history"].tolist(), batch["position"].tolist(), strict=True))
        own = keys[row - near[0]]
        examples[own] = near[[key == own for key in keys]][:2]
        if len(examples) == _HISTORIES:
            break
    return list(examples.values())


class _Explaining(nn.Module):
    """For rows of one history: its items, and each candidate's item, label, score and weights on those items."""

    def __init__(self, model: InterestModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: dict[str, Any]) -> dict[str, Any]:
        embedded, history = self.model.embed(batch["items"], batch["categories"]), batch["history"]
        candidates = batch["candidates"][:, :2]  # a training row of a log brings its negatives
        logits, weights = self.model.score(embedded.vectors, history, batch["age"], embedded.pick(candidates))
        return {
            "history": history.with_values(batch["items"][history.values]),
            "weights": history.with_values(weights),
            "candidates": batch["items"][candidates],
            "labels": batch["label"][:, :2],
            "scores": logits.sigmoid(),
        }


def _attention(found: dict[str, Any], vocabulary: Catalog) -> Table:
    items, weights = found["history"][0].tolist(), torch.cat(list(found["weights"]), dim=1)
    candidates, labels, scores = (found[name].flatten().tolist() for name in ("candidates", "labels", "scores"))
    shown = sorted(weights.abs().amax(1).argsort(descending=True)[:_MOST_ITEMS].tolist())
    verdicts = [
        f"{_described(vocabulary, item)}: label {label:g}, score {score:.2f}"
        for item, label, score in zip(candidates, labels, scores, strict=True)
    ]
    cut = f"The heaviest {len(shown)} of {len(items):,} items" if len(shown) < len(items) else "The items"
    return Table(
        title="Attention over a history",
        note="\n".join([f"{cut}, oldest first, weighed for each candidate:", *verdicts]),
        columns=["item (categories)", *(f"for {_id(vocabulary, item)}" for item in candidates)],
        rows=[[_described(vocabulary, items[place]), *weights[place].tolist()] for place in shown],
        shaded=True,
    )


def _id(vocabulary: Catalog, table_row: int) -> str:
    return "an unknown item" if table_row == UNKNOWN else vocabulary.ids[table_row - 1].as_py()


def _described(vocabulary: Catalog, table_row: int) -> str:
    names = [] if table_row == UNKNOWN else vocabulary.categories[table_row - 1].as_py()
    listed = ", ".join(names if len(names) <= _MOST_CATEGORIES else [*names[:_MOST_CATEGORIES], "…"])
    return _id(vocabulary, table_row) + (f" ({listed})" if names else "")
