"""The attention weights behind scores, for a run's `predict --top` and for the report."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

import jagline as jl
from jagline.features._spelling import as_lists
from jagline.features._targets import sigmoid
from jagline.interactions._catalog import UNKNOWN, Catalog
from jagline.interactions._histories import HistoryRows, target_times
from jagline.interactions._lists import Lists
from jagline.nn._cpu_math import suits_kernels
from jagline.pipeline._scorer import Scorer
from jagline.recipes._days import scores_by_day
from jagline.recipes._histories import VOCABULARY
from jagline.recipes._recommending import top_columns
from jagline.recipes.din._batches import Batch, Expander
from jagline.recipes.din._model import InterestModel
from jagline.recipes.din._options import Options
from jagline.recipes.din._shortlists import CatalogModel
from jagline.recipes.din._top import TopItems, in_blocks
from jagline.recipes.panels import Panel, Sample, Table
from jagline.util._auc import auc_by_group

_HISTORIES, _ROWS_TRIED, _ROWS_BY_DAY = 3, 64, 4096
_MOST_ITEMS, _MOST_CATEGORIES = 10, 2


def best_items(scorer: Scorer, top: TopItems, encoded: Any, explain: int) -> Iterator[dict[str, Any]]:
    """The columns of `predict --top`."""
    histories, expander, start = encoded.rows.histories, encoded.transform, 1

    def with_hidden(batch: Batch, ctx: jl.Context) -> Batch:
        return expander(batch, ctx) | {"hidden": top.hidden(batch, histories).to_ragged()}

    for rows, found in scorer.stream(replace(encoded, transform=with_hidden), Ranker(scorer.model, top, explain)):
        best, because = Lists.from_ragged(found["item"]), Lists.from_ragged(found["because"])
        yield top_columns(rows, encoded.copied, start, best, sigmoid(found["logit"]), top.filters.candidates) | {
            "because": as_lists(histories.catalog.ids.take(because.values), because.lengths),
            "weights": because.with_values(found["weights"].double().numpy().round(6)).to_arrow(),
        }
        start += len(rows)


class Ranker(nn.Module):
    """Scores every item of the vocabulary against each history, with nothing approximated. The outputs are:

    item, logit        a Ragged of each row's best items, by their numbers in the vocabulary, and their logits
    because, weights   for each of those, a Ragged of the history's heaviest items in its catalog, and their weights
    """

    def __init__(self, model: InterestModel, top: TopItems, explain: int) -> None:
        super().__init__()
        self.model, self._top, self._explain = model, top, explain
        self._items, self._categories = torch.from_numpy(top.items.items), top.items.categories.to_ragged()

    def forward(self, batch: Batch) -> dict[str, Any]:
        device, top = batch["items"].device, self._top
        everything = self.model.embed(self._items.to(device), self._categories.to(device))
        embedded = self.model.embed(batch["items"], batch["categories"])
        arrays: Batch = {name: Lists.from_ragged(batch[name].to("cpu")) for name in ("history", "categories", "hidden")}
        arrays |= {name: batch[name].cpu().numpy() for name in ("items", "numbers")}

        def score(places: np.ndarray, numbers: np.ndarray, output: int = 0) -> np.ndarray:
            """The candidates' logits, or for the output 1 their weights."""
            entries, candidates = (torch.from_numpy(each).to(device) for each in (places, numbers))
            found = self.model.score_shared(embedded.pick(entries), everything.pick(candidates))
            return found[output].float().cpu().numpy()

        shortlists = vectors = None
        if top.uses_kernel and suits_kernels(embedded.vectors):
            tensors = embedded.vectors, everything.vectors, everything.biases, self.model.dense_weights()
            vectors, *operands = (each.numpy(force=True) for each in tensors)
            shortlists = CatalogModel(top.options, *operands)
        best, logits = top.best(arrays, score, shortlists, vectors)

        because, weights = [np.zeros(0, np.int64)], [np.zeros(0, np.float32)]
        is_popular = top.is_new_user(arrays) & (top.new_user_logits is not None)  # which no item of a history explains
        for row in np.flatnonzero(~is_popular):
            places = arrays["history"].take([row]).values
            for block in in_blocks(best.take([row]).values, len(places)):
                found = score(places, block, output=1)
                # Unnormalised weights can be negative, and negative weights matter as much.
                heaviest = np.argsort(-np.abs(found), axis=1, kind="stable")[:, : self._explain or None]
                because.append(arrays["numbers"][places[heaviest]].ravel())
                weights.append(np.take_along_axis(found, heaviest, 1).ravel())
        listed = arrays["history"].lengths.clip(0, self._explain or None) * ~is_popular
        return {
            "item": best.to_ragged(),
            "logit": torch.from_numpy(logits),
            "because": Lists(np.concatenate(because), listed.repeat(best.lengths)).to_ragged(),
            "weights": torch.from_numpy(np.concatenate(weights)),
        }


def panels(sample: Sample) -> Iterator[Panel]:
    vocabulary = Catalog.open(sample.run.path / VOCABULARY)
    expander = _expander(sample, vocabulary)
    if sample.split != "training":  # whose negatives are drawn anew in each batch
        yield from _by_day(sample, expander)
    if sample.model.attention is None:  # the base model weighs all items alike
        return
    for rows in _examples(sample):
        found = sample.predict(rows, model=_Explaining(sample.model), transform=expander)
        yield _attention(found, vocabulary)


def _by_day(sample: Sample, expander: Any) -> Iterator[Table]:
    if np.isfinite(times := target_times(sample.store, rows := sample.pick(_ROWS_BY_DAY))).any():
        logits = sample.predict(rows, transform=expander)[:, 0].numpy()
        labels = jl.take(sample.store, rows, columns=["label"])["label"].numpy()
        note = f"On {len(rows):,} rows."
        yield from scores_by_day(times, lambda own: {"auc": auc_by_group(logits[own], labels[own])}, note)


def _expander(sample: Sample, vocabulary: Catalog) -> Any:
    if sample.split == "test":
        return Expander(HistoryRows.of(sample.store), vocabulary, Options(**sample.run.settings["options"]))
    return sample.setup.transform


def _examples(sample: Sample) -> list[np.ndarray]:
    """Pick a few histories of about ten items. Each gives the numbers of up to two rows with different candidates."""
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
        logits, weights = self.model.score(embedded, history, batch["age"], embedded.pick(candidates))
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
