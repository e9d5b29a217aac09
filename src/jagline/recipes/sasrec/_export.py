"""The exported model: from padded histories to the user's vector and the best items."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

import jagline as jl
from jagline.interactions._catalog import UNKNOWN
from jagline.interactions._histories import HISTORIES
from jagline.interactions._lists import Lists
from jagline.interactions._popularity import POPULARITY
from jagline.recipes import OnnxForm, Port
from jagline.recipes._histories import EXPORT_STEPS, VOCABULARY
from jagline.recipes.sasrec._baselines import COUNTS
from jagline.recipes.sasrec._batches import EVERY
from jagline.recipes.sasrec._model import raised

_STEPS = [
    "Give each history whole. In seen, list any items that must not be recommended and, unless keep_seen is true, the "
    "history.",
    f"If top is {EVERY}, the outputs have every item in the order of the rows, and nothing is sorted.",
]


class NextItemForm(OnnxForm):
    files = (VOCABULARY, POPULARITY)
    history_files = (HISTORIES, COUNTS)  # the counts say which item followed which, so rare items spell out a history
    batch_entries = 1 << 18  # onnxruntime keeps several copies of the attention's pairs

    def __init__(self, task: Any) -> None:
        vocabulary, options = task.preprocessor.vocabulary, task.options
        if len(task.candidates) > len(vocabulary):
            raise jl.JaglineError("an export ranks the items of training; for the new ones of --items, give the run")
        self._vocabulary, self._reads_all = vocabulary, task.repeats.weight > 0
        self._barred = 1 + np.flatnonzero(~task.filters.is_allowed & ~vocabulary.is_free)
        self._items, self._categories = len(vocabulary), len(vocabulary.category_names)
        # A batch's scores should stay in the cache, but each batch reads all the items' vectors.
        in_cache = int(np.clip((1 << 20) // self._items, 64, 256))
        self._longest, self.batch_size = options.max_history, min(in_cache, (1 << 24) // self._items + 1)
        self.inputs = [
            Port("history", "int64", ("rows", "length"), "The items' rows, oldest first.", padding="0, on the right"),
            Port("history_length", "int64", ("rows",), "The number of real items in each history. It may be 0."),
            Port("seen", "int64", ("rows", "seen"), "The rows of the items to leave out: see the steps.", "0"),
            Port("top", "int64", (1,), "How many items to give for each history, if the catalog has that many."),
        ]
        if self._categories:
            meaning = "The rows of the categories of each item, each once."
            self.inputs.append(Port("history_categories", "int64", ("rows", "length", "categories"), meaning, "-1"))
        self.outputs = [
            Port(
                "user", "float32", ("rows", options.dim), "Its dot product with an item's vector is that item's score."
            ),
            Port("item", "int64", ("rows", "best"), "The rows of the best items, in order.", "0, if too few are left"),
            Port("score", "float32", ("rows", "best"), "Their scores, as logits.", "0"),
        ]
        keep_seen = task.repeats.keep_seen
        self.preprocessing = {"padding": options.padding, "keep_seen": keep_seen, "steps": [*EXPORT_STEPS, *_STEPS]}
        self.postprocessing = {"steps": ["An item's row is its place in the vocabulary, counted from 1."]}

    def feed(self, batch: dict[str, Any]) -> dict[str, Any]:
        history, seen = Lists.from_ragged(batch["history"]), Lists.from_ragged(batch["seen"])
        categories = self.padded(batch["categories"], -1)
        if self._reads_all:  # older entries count among the user's own items, and need no categories
            own, of_latest = Lists.from_ragged(batch["own"]), categories
            history = Lists(own.values + 1, own.lengths)
            categories = np.full((len(own.values), categories.shape[1]), -1)
            categories[Lists(np.arange(len(own.values)), own.lengths).latest(self._longest).values] = of_latest
        barred = np.broadcast_to(self._barred, (len(seen), len(self._barred)))
        return {
            "history": self.padded(history),
            "history_length": history.lengths,
            "seen": np.hstack([self.padded(Lists(seen.values + 1, seen.lengths)), barred]),
            "top": np.array([batch.get("top", EVERY)]),  # to find a target's rank, all are needed
            "history_categories": self.padded(Lists(categories, history.lengths), -1),
        }

    def restore(self, outputs: dict[str, Tensor], batch: dict[str, Any]) -> dict[str, Tensor]:
        items, scores = outputs["item"], outputs["score"]
        if batch.get("top", EVERY) != EVERY:
            return outputs | {"item": items - 1}
        # The graphs of earlier releases sort the items in any case.
        scores = torch.full((len(items), self._items + 1), -math.inf).scatter_(1, items, scores)[:, 1:]
        if "target" not in batch:
            return {"score": scores}
        own = scores.gather(1, batch["target"].clamp(min=0)[:, None])
        ranks = self._items - torch.from_numpy(np.count_nonzero((scores < own).numpy(), axis=1))  # ties and NaN count
        return {"rank": ranks.where(batch["target"] >= 0, 0)}

    def vectors(self, model: Any) -> Iterator[dict[str, Any]]:
        return self._vocabulary.with_vectors(lambda numbers: model.vectors(numbers, "cpu").detach().numpy())

    def sample(self, rng: np.random.Generator, lengths: np.ndarray) -> dict[str, Any]:
        seen, whole = Lists(rng.integers(self._items, size=lengths.sum()), lengths), lengths.clip(min=1)
        own = Lists(np.where(np.repeat(lengths > 0, whole), rng.integers(-1, self._items, size=whole.sum()), -1), whole)
        own = Lists(np.where(self._vocabulary.is_free[own.values], -1, own.values), whole)
        kept = whole.clip(max=self._longest)
        counts = np.arange(kept.sum()) % (2 + lengths[0] % 4) if self._categories else np.zeros(kept.sum(), np.int64)
        return {
            "history": Lists(own.latest(self._longest).values + 1, kept).to_ragged(),
            "own": own.to_ragged(),
            "categories": Lists(rng.integers(max(1, self._categories), size=counts.sum()), counts).to_ragged(),
            "seen": seen.to_ragged(),
            "top": 2 + len(lengths),
        }

    def graph(self, model: Any, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        lengths, places = inputs["history_length"][:, None].clamp(min=1), torch.arange(inputs["history"].shape[1])
        real = (places < lengths) & (places >= lengths - self._longest)
        history, categories = self.ragged(inputs["history"], real), None
        if self._categories:
            padded = self.ragged(inputs["history_categories"], real).values
            categories = self.ragged(padded, padded >= 0)
        users = model.users(history.with_values(model.embed(history.values, categories)))
        scores = self._logits(model, users, model.is_new_user(history, categories).float())
        if self._reads_all:
            own = self.ragged(inputs["history"], places < lengths)
            cells, odds = own.row_ids * (self._items + 1) + own.values, model.own_odds(own) * (own.values != UNKNOWN)
            added = torch.zeros_like(scores).flatten().scatter_add(0, cells, odds).view_as(scores)
            scores = raised(scores, added, scores.logsumexp(1, keepdim=True))
        scores, is_every = scores.scatter(1, inputs["seen"], self.LOWEST), inputs["top"] == EVERY
        # A graph cannot branch, so it joins the best items and all items, and one of the two parts is empty.
        top: Any = (inputs["top"].clamp(max=self._items) * ~is_every).item()
        every, (best, items) = torch.arange((is_every * self._items).item()), scores.topk(top)
        best = torch.cat([best, scores[:, 1 : 1 + len(every)]], 1)
        items = torch.cat([items.int(), (every.int() + 1).expand(len(items), -1)], 1)
        is_left = best > self.LOWEST  # in onnxruntime, `where` takes several times as long as these products
        return users, (items * is_left.int()).long(), best * is_left.float()

    def _logits(self, model: Any, users: Tensor, is_new: Tensor) -> Tensor:
        """[users, table rows]. Two more terms of the product serve new users, and bar the rows that have no item."""
        popular = model.candidates.new_user_logits
        if popular is None:
            popular, is_new = np.zeros(self._items), 0 * is_new
        terms = np.stack([np.append(0, popular), self.LOWEST * np.append(True, self._vocabulary.is_free)], 1)
        vectors = torch.nn.functional.pad(model.vectors(np.arange(self._items), "cpu"), (0, 0, 1, 0))
        left = torch.cat([users * (1 - is_new), is_new, torch.ones_like(is_new)], 1)
        return left @ torch.cat([vectors, torch.from_numpy(terms.astype(np.float32))], 1).T
