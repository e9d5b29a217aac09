"""For `export --raw`: ONNX nodes from items' ids to their table rows."""

from typing import Any

import numpy as np
import pyarrow.compute as pc

import jagline as jl
from jagline.exporting._form import Port
from jagline.formats._cells import as_ids
from jagline.interactions._catalog import UNKNOWN, Catalog, TableRows


class RawItems:
    """`graph` is what `OnnxForm.raw` is given."""

    def __init__(self, graph: Any, vocabulary: Catalog, options: Any) -> None:
        self._graph, self._options, self._table_rows = graph, options, TableRows.of(vocabulary, vocabulary)
        ids = as_ids(vocabulary.ids)
        self._rows = dict(zip(ids.to_pylist(), self._table_rows.items.tolist(), strict=True))
        has_spaces = pc.any(pc.match_substring_regex(ids, r"\s")).as_py()
        self._separator = vocabulary.history_marks[:1] if has_spaces else " "
        if not self._separator:
            raise jl.JaglineError("the items' ids hold every mark that could separate a history's; leave out --raw")
        self.history_name, self.item_name = options.history_column or "history", options.item_column or "item"

    def item(self) -> str:
        """[rows]"""
        port = Port(self.item_name, "string", ("rows",), "The candidate's id.")
        return self._graph.lookup(self._graph.input(port), self._rows, UNKNOWN)

    def history(self, latest: int) -> tuple[str, str]:
        """[rows, length] with 0 as padding on the right, and the lengths. A `latest` above 0 limits them."""
        graph, op, padding = self._graph, self._graph.op, self._options.padding
        meaning = (
            f"Ids, oldest first, with {self._separator!r} and nothing else between them. An empty string has none."
        )
        text = graph.input(Port(self.history_name, "string", ("rows",), meaning))
        rows = graph.lists(text, self._separator, self._rows | ({} if padding is None else {padding: -1}), UNKNOWN)
        kept = graph.cast(op("GreaterOrEqual", rows, 0), np.int64)
        if latest:
            kept = op("Mul", kept, graph.cast(op("LessOrEqual", op("CumSum", kept, 1, reverse=1), latest), np.int64))
        # TopK keeps equal values in their order, so this moves the kept items to the front.
        order = op("TopK", kept, op("Shape", rows, start=1), outputs=2, result=1)
        return op("GatherElements", op("Mul", rows, kept), order, axis=1), op("ReduceSum", kept, [1], keepdims=0)

    def categories(self, *items: str) -> list[str]:
        """For each value of items' table rows, their categories' rows on a further axis, with -1 as padding."""
        lists = self._table_rows.categories
        table = np.full((self._table_rows.items.max() + 1, max(1, lists.lengths.max())), -1, np.int32)
        table[self._table_rows.items] = lists.padded(-1)
        constant = self._graph.op("Identity", table)
        return [self._graph.cast(self._graph.op("Gather", constant, each), np.int64) for each in items]

    def sample(self, rng: np.random.Generator, count: int) -> dict[str, np.ndarray]:
        """Made-up values for both inputs, with unknown items and empty histories."""
        ids = np.array([*[text for text in list(self._rows)[:50] if " " not in text], "unknown-item"], object)
        histories = [self._separator.join(rng.choice(ids, rng.integers(9))) for _ in range(count)]
        return {self.history_name: np.array(histories, object), self.item_name: rng.choice(ids, count)}
