"""The exported model's padded inputs, and how they become the ragged ones that the model takes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

import jagline as jl
from jagline.interactions._histories import HISTORIES
from jagline.interactions._lists import Lists
from jagline.interactions._raw import RawItems
from jagline.recipes import OnnxForm, Port
from jagline.recipes._histories import EXPORT_STEPS, VOCABULARY

_STEPS = [*EXPORT_STEPS, "If max_history is not 0, keep that many of a history's latest items."]


class InterestForm(OnnxForm):
    files = (VOCABULARY,)
    history_files = (HISTORIES,)
    batch_size = 64
    outputs = (
        Port("score", "float32", ("rows",), "The probability that the user takes the candidate."),
        Port("logit", "float32", ("rows",), "The same, before the sigmoid."),
    )

    def __init__(self, scorer: Any) -> None:
        vocabulary, options = scorer.preprocessor.vocabulary, scorer.options
        self._vocabulary, self._options = vocabulary, options
        self._items, self._categories = len(vocabulary) + 1, len(vocabulary.category_names)
        self.inputs = [
            Port("history", "int64", ("rows", "length"), "The items' rows, oldest first.", padding="0, on the right"),
            Port("history_length", "int64", ("rows",), "The number of real items in each history. It may be 0."),
            Port("item", "int64", ("rows",), "The candidate's row."),
        ]
        if self._categories:
            meaning = "The rows of the categories of {}, each once."
            self.inputs += [
                Port(
                    "history_categories", "int64", ("rows", "length", "categories"), meaning.format("each item"), "-1"
                ),
                Port("item_categories", "int64", ("rows", "categories"), meaning.format("the candidate"), "-1"),
            ]
        self.preprocessing = {"max_history": options.max_history, "padding": options.padding, "steps": _STEPS}
        self.postprocessing = {"steps": ["score is the prediction."]}

    def feed(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        history, items = batch["history"], batch["items"]
        if batch["candidates"].shape[1] != 1:
            raise jl.JaglineError("the exported model scores one candidate for each row; leave out --top")
        candidates, categories = batch["candidates"][:, 0], self.padded(batch["categories"], -1)
        return {
            "history": self.padded(history.with_values(items[history.values])),
            "history_length": history.lengths,
            "item": items[candidates],
            "history_categories": self.padded(history.with_values(categories[history.values]), -1),
            "item_categories": categories[candidates],
        }

    def raw(self, graph: Any) -> dict[str, str]:
        self._raw = raw = RawItems(graph, self._vocabulary, self._options)
        (history, lengths), item = raw.history(self._options.max_history), raw.item()
        feeds = {"history": history, "history_length": lengths, "item": item}
        if self._categories:
            feeds["history_categories"], feeds["item_categories"] = raw.categories(history, item)
        return feeds

    def raw_sample(self, rng: np.random.Generator, rows: int) -> dict[str, np.ndarray]:
        return self._raw.sample(rng, rows)

    def restore(self, outputs: dict[str, Tensor], batch: dict[str, Any]) -> Tensor:
        return outputs["logit"][:, None]

    def vectors(self, model: Any) -> Iterator[dict[str, Any]]:
        def vectors_of(numbers: np.ndarray) -> np.ndarray:
            categories = self._vocabulary.category_rows.take(numbers).to_ragged()
            return model.embed(torch.from_numpy(numbers + 1), categories).vectors.detach().numpy()

        return self._vocabulary.with_vectors(vectors_of)

    def sample(self, rng: np.random.Generator, lengths: np.ndarray) -> dict[str, Any]:
        distinct = int(lengths.sum()) + 1
        counts = np.arange(distinct) % (2 + lengths[0] % 4) if self._categories else np.zeros(distinct, np.int64)
        history = Lists(rng.integers(distinct, size=lengths.sum()), lengths).to_ragged()
        return {
            "items": torch.from_numpy(rng.integers(self._items, size=distinct)),
            "categories": Lists(rng.integers(max(1, self._categories), size=counts.sum()), counts).to_ragged(),
            "history": history,
            "age": history.lengths[history.row_ids] - 1 - history.positions,
            "candidates": torch.from_numpy(rng.integers(distinct, size=(len(lengths), 1))),
        }

    def graph(self, model: Any, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """Every entry and every candidate is an item of its own in the model's batch, the candidates first."""
        padded, candidates = inputs["history"], inputs["item"]
        real = torch.arange(padded.shape[1]) < inputs["history_length"][:, None]
        history = self.ragged(padded, real)
        items, categories = torch.cat([candidates, history.values]), None
        if self._categories:
            parts = inputs["item_categories"], self.ragged(inputs["history_categories"], real).values
            lists = [self.ragged(part, part >= 0) for part in parts]
            categories = jl.Ragged.from_lengths(
                torch.cat([part.values for part in lists]), torch.cat([part.lengths for part in lists])
            )
        embedded = model.embed(items, categories)
        places = torch.arange(items.shape[0])
        rows = candidates.shape[0]
        logits, _ = model.score(
            embedded.vectors, history.with_values(places[rows:]), None, embedded.pick(places[:rows, None])
        )
        return logits[:, 0].sigmoid(), logits[:, 0]
