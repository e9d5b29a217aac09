"""The exported model: from padded histories to the user's vector and the best items."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

import jagline as jl
from jagline.interactions._catalog import UNKNOWN
from jagline.interactions._histories import HISTORIES
from jagline.interactions._lists import Lists
from jagline.recipes import OnnxForm, Port
from jagline.recipes._histories import EXPORT_STEPS, VOCABULARY
from jagline.recipes.sasrec._baselines import COUNTS


class NextItemForm(OnnxForm):
    files = (VOCABULARY,)
    history_files = (HISTORIES, COUNTS)  # the counts say which item followed which, so rare items spell out a history
    batch_entries = 1 << 18  # onnxruntime keeps several copies of the attention's pairs

    def __init__(self, task: Any) -> None:
        vocabulary, options = task.preprocessor.vocabulary, task.options
        if len(task.candidates) > len(vocabulary):
            raise jl.JaglineError("an export ranks the items of training; for the new ones of --items, give the run")
        self._vocabulary = vocabulary
        self._items, self._categories = len(vocabulary), len(vocabulary.category_names)
        self._longest, self.batch_size = options.max_history, min(256, (1 << 24) // self._items + 1)
        self.inputs = [
            Port("history", "int64", ("rows", "length"), "The items' rows, oldest first.", padding="0, on the right"),
            Port("history_length", "int64", ("rows",), "The number of real items in each history. It may be 0."),
            Port("seen", "int64", ("rows", "seen"), "The rows of the items to leave out, as a rule the history.", "0"),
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
        self.preprocessing = {"padding": options.padding, "steps": EXPORT_STEPS}
        self.postprocessing = {"steps": ["An item's row is its place in the vocabulary, counted from 1."]}

    def feed(self, batch: dict[str, Any]) -> dict[str, Any]:
        history, seen = batch["history"], batch["seen"]
        return {
            "history": self.padded(history),
            "history_length": history.lengths,
            "seen": self.padded(seen.with_values(seen.values + 1)),
            "top": torch.tensor([batch.get("top", self._items)]),  # to find a target's rank, all are needed
            "history_categories": self.padded(history.with_values(self.padded(batch["categories"], -1)), -1),
        }

    def restore(self, outputs: dict[str, Tensor], batch: dict[str, Any]) -> dict[str, Tensor]:
        items, scores = outputs["item"] - 1, outputs["score"]
        if "target" not in batch:
            return outputs | {"item": items}
        own = (scores * (items == batch["target"][:, None])).sum(1, keepdim=True)
        ranks = (~(scores < own) & (items >= 0)).sum(1)  # ties and NaN count against the target
        return {"rank": ranks.where(batch["target"] >= 0, 0)}

    def vectors(self, model: Any) -> Iterator[dict[str, Any]]:
        return self._vocabulary.with_vectors(lambda numbers: model.vectors(numbers, "cpu").detach().numpy())

    def sample(self, rng: np.random.Generator, lengths: np.ndarray) -> dict[str, Any]:
        seen, kept = Lists(rng.integers(self._items, size=lengths.sum()), lengths), lengths.clip(1, self._longest)
        counts = np.arange(kept.sum()) % (2 + lengths[0] % 4) if self._categories else np.zeros(kept.sum(), np.int64)
        return {
            "history": Lists(rng.integers(self._items + 1, size=kept.sum()), kept).to_ragged(),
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
        scores = torch.nn.functional.pad(
            users @ model.vectors(np.arange(self._items), "cpu").T, (1, 0), value=self.LOWEST
        )
        if self._vocabulary.is_free.any():  # forgotten items
            scores = scores.masked_fill(torch.from_numpy(np.append(True, self._vocabulary.is_free)), self.LOWEST)
        top: Any = inputs["top"].clamp(max=self._items).item()
        best, items = scores.scatter(1, inputs["seen"], self.LOWEST).topk(top)
        return users, items.where(best > self.LOWEST, UNKNOWN), best.where(best > self.LOWEST, 0)
