"""An exported model's inputs and scores, without torch."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

import jagline as jl
from jagline.interactions._catalog import TableRows
from jagline.interactions._examples import copied_columns
from jagline.interactions._histories import Rows
from jagline.interactions._lists import Lists
from jagline.pipeline._serving import Serving


class InterestServing(Serving):
    schema = pa.schema({"score": pa.float64()})
    batch_size = 64

    def feeds(self, store: Any, size: int) -> Iterator[dict[str, np.ndarray]]:
        if self.scoring.top is not None:
            raise jl.JaglineError("an export scores given candidates; for --top, give the run that it was made from")
        histories, vocabulary = Rows.of(store).histories, self.preprocessor.vocabulary
        table_rows = TableRows.of(histories.catalog, vocabulary)
        categories = table_rows.categories.padded(-1) if len(vocabulary.category_names) else None
        columns = pa.Table.from_batches(store.batches(["history", "position", "item"]))
        for start in range(0, len(store), size):
            numbers, positions, items = (column.to_numpy() for column in columns.slice(start, size).columns)
            history = histories.items_of(numbers).take(np.arange(len(numbers)), positions.astype(np.int64))
            if self.options.max_history:
                history = history.latest(self.options.max_history)
            feed = {
                "history": Lists(table_rows.items[history.values], history.lengths).padded(0),
                "history_length": history.lengths,
                "item": table_rows.items[items],
            }
            if categories is not None:
                feed["history_categories"] = Lists(categories[history.values], history.lengths).padded(-1)
                feed["item_categories"] = categories[items]
            yield feed

    def decode(self, store: Any, outputs: Mapping[str, np.ndarray]) -> Mapping[str, Any]:
        return copied_columns(Rows.of(store)) | {"score": np.exp(-np.logaddexp(0, -outputs["logit"].astype(float)))}
