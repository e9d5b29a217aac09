"""The exported model's padded inputs, and how they become the ragged ones that the model takes.

Scoring an export imports no torch, so tracing imports it itself.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

import jagline as jl
from jagline.features.kinds._field import Slot, in_pieces
from jagline.features.kinds._ids import Category, History
from jagline.interactions._catalog import UNKNOWN, Catalog, marks_outside
from jagline.interactions._histories import HISTORIES
from jagline.interactions._lists import Lists
from jagline.interactions._popularity import POPULARITY
from jagline.recipes import OnnxForm, Port
from jagline.recipes._histories import EXPORT_STEPS, VOCABULARY
from jagline.recipes.din._shortlists import suits_kernel

_STEPS = [*EXPORT_STEPS, "If max_history is not 0, keep that many of a history's latest items."]


class InterestForm(OnnxForm):
    files = (VOCABULARY, POPULARITY)
    history_files = (HISTORIES,)
    batch_size, batch_entries = 256, 1 << 14  # the graph attends to all entries at once
    outputs = (
        Port("score", "float32", ("rows",), "The probability that the user takes the candidate."),
        Port("logit", "float32", ("rows",), "The same, before the sigmoid."),
    )

    def __init__(self, task: Any) -> None:
        vocabulary, options = task.preprocessor.vocabulary, task.options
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

    def feed(self, batch: dict[str, Any]) -> dict[str, Any]:
        items, candidates = np.asarray(batch["items"]), np.asarray(batch["candidates"])[:, 0]
        places, lengths = np.asarray(batch["history"].values), np.asarray(batch["history"].lengths)
        inputs = {"history": self.padded(Lists(items[places], lengths)), "history_length": lengths}
        if self._categories:
            categories = self.padded(batch["categories"], -1)
            inputs["history_categories"] = self.padded(Lists(categories[places], lengths), -1)
            inputs["item_categories"] = categories[candidates]
        return inputs | {"item": items[candidates]}

    @cached_property
    def _ranking(self) -> OnnxForm:
        return _SharedHistoryForm(self)

    def _raw(self, graph: Any) -> dict[str, str]:
        self._raw_items = raw = _RawItems(graph, self._vocabulary, self._options)
        (history, lengths), item = raw.history(self._options.max_history), raw.item()
        feeds = {"history": history, "history_length": lengths, "item": item}
        if self._categories:
            feeds["history_categories"], feeds["item_categories"] = raw.categories(history, item)
        return feeds

    def _raw_sample(self, rng: np.random.Generator, rows: int) -> dict[str, np.ndarray]:
        return self._raw_items.sample(rng, rows)

    def restore(self, outputs: dict[str, Any], batch: dict[str, Any]) -> Any:
        return outputs["logit"][:, None]

    def vectors(self, model: Any) -> Iterator[dict[str, Any]]:
        import torch

        def vectors_of(numbers: np.ndarray) -> np.ndarray:
            categories = self._vocabulary.category_rows.take(numbers).to_ragged()
            return model.embed(torch.from_numpy(numbers + 1), categories).vectors.detach().numpy()

        return self._vocabulary.with_vectors(vectors_of)

    def sample(self, rng: np.random.Generator, lengths: np.ndarray) -> dict[str, Any]:
        import torch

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

    def graph(self, model: Any, inputs: dict[str, Any]) -> tuple[Any, ...]:
        """Every entry and every candidate is an item of its own in the model's batch, the candidates first."""
        import torch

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
        logits, _ = model.score(embedded, history.with_values(places[rows:]), None, embedded.pick(places[:rows, None]))
        return logits[:, 0].sigmoid(), logits[:, 0]


class _SharedHistoryForm(OnnxForm):
    """Many candidates for one history, which is looked up once."""

    outputs = (Port("logit", "float32", ("rows",), "Each candidate's logit."),)

    def __init__(self, pairs: InterestForm) -> None:
        self._pairs, self.preprocessing, self.postprocessing = pairs, {}, {}
        self.inputs = [
            replace(port, shape=(1, *port.shape[1:])) if port.name.startswith("history") else port
            for port in pairs.inputs
        ]
        if suits_kernel(pairs._options):
            self._extra_outputs = (
                Port("vector", "float32", ("rows", "width"), "Each candidate's vector."),
                Port("bias", "float32", ("rows",), "Each candidate's bias."),
                Port("dense_weights", "float32", ("weights",), "The other weights, for jagline's own use."),
            )

    def feed(self, batch: dict[str, Any]) -> dict[str, Any]:
        return self._pairs.feed(batch | {"candidates": np.asarray(batch["candidates"]).T})

    def restore(self, outputs: dict[str, Any], batch: dict[str, Any]) -> Any:
        return outputs["logit"][None]

    def sample(self, rng: np.random.Generator, lengths: np.ndarray) -> dict[str, Any]:
        batch = self._pairs.sample(rng, lengths)
        candidates, history = batch["candidates"].T, batch["history"][:1]
        return batch | {"candidates": candidates, "history": history, "age": batch["age"][: lengths[0]]}

    def graph(self, model: Any, inputs: dict[str, Any]) -> tuple[Any, ...]:
        def embedded(items: Any, categories: Any) -> Any:
            return model.embed(items, None if categories is None else self.ragged(categories, categories >= 0))

        categories = inputs.get("history_categories")
        history = embedded(inputs["history"][0], None if categories is None else categories[0])
        candidates = embedded(inputs["item"], inputs.get("item_categories"))
        logits = model.score_shared(history, candidates, (inputs["history_length"] > 0).float())[0]
        return (
            (logits, candidates.vectors, candidates.biases, model.dense_weights()) if self._extra_outputs else (logits,)
        )


class _RawItems:
    """For `export --raw`: the nodes of a `RawGraph` that turn items' ids into their table rows."""

    def __init__(self, graph: Any, vocabulary: Catalog, options: Any) -> None:
        self._graph, self._categories, spelt = graph, vocabulary.category_rows, vocabulary.spellings
        ids, numbers = vocabulary.spelt_ids
        self._slot = Slot(missing=UNKNOWN - 1, first=0, look_up=np.take, id_pieces=lambda: in_pieces(ids, numbers + 1))
        marks = [mark for mark in spelt.separator + marks_outside(ids, " ,|;") if mark in spelt.separators]
        if not marks:
            raise jl.JaglineError("the items' ids hold every mark that could separate a history's; leave out --raw")
        self._or_spaces = marks[0] != " " and " " in spelt.separators
        self._item = Category(name=options.item_column or "item", spelling=spelt.items, numeral=spelt.numeral)
        self._history = History(
            name=options.history_column or "history",
            spelling=spelt.items,
            numeral=spelt.numeral,
            separator=marks[0],
            padding=options.padding,
            printing=spelt.printing,
        )

    def item(self) -> str:
        """[rows]. A missing item is unknown."""
        op = self._graph.op
        rows = op("Max", self._item.to_onnx(self._graph, self._slot), UNKNOWN)
        self._graph.note_ids(self._item.name, rows, UNKNOWN, is_list=False)
        return op("Squeeze", rows, [1])

    def history(self, latest: int) -> tuple[str, str]:
        """[rows, length] with 0 as padding on the right, and the lengths. A `latest` above 0 limits them."""
        graph, op = self._graph, self._graph.op
        rows = self._history.to_onnx(graph, self._slot, or_spaces=self._or_spaces)
        graph.note_ids(self._history.name, rows, UNKNOWN, is_list=True)
        kept = graph.cast(op("GreaterOrEqual", rows, 0), np.int64)
        if latest:
            kept = op("Mul", kept, graph.cast(op("LessOrEqual", op("CumSum", kept, 1, reverse=1), latest), np.int64))
        # TopK keeps equal values in their order, so this moves the kept items to the front.
        order = op("TopK", kept, op("Shape", rows, start=1), outputs=2, result=1)
        return op("GatherElements", op("Mul", rows, kept), order, axis=1), op("ReduceSum", kept, [1], keepdims=0)

    def categories(self, *items: str) -> list[str]:
        """For each value of items' table rows, their categories' rows on a further axis, with -1 as padding."""
        lists = self._categories
        table = np.pad(lists.padded(-1), ((1, 0), (0, 0)), constant_values=-1).astype(np.int32)  # row 0 is unknown
        constant = self._graph.op("Identity", table)
        return [self._graph.cast(self._graph.op("Gather", constant, each), np.int64) for each in items]

    def sample(self, rng: np.random.Generator, count: int) -> dict[str, np.ndarray]:
        """Made-up values for both inputs, with unknown items and empty histories."""
        items = rng.choice(np.array([*self._slot.ids(50), "unknown-item"], object), count)
        return {self._history.name: self._history.raw_sample(rng, count, self._slot), self._item.name: items}
