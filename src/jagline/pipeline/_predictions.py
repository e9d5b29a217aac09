"""`Predictions`: what a loaded model returns."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa


class Predictions(Sequence[dict[str, Any]]):
    """The rows that `jagline predict` would write: `[0]` is a dict, and `["score"]` a column as a numpy array."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table

    @property
    def columns(self) -> list[str]:
        """The columns' names."""
        return self._table.column_names

    def to_arrow(self) -> pa.Table:
        """A pyarrow Table."""
        return self._table

    def to_pandas(self) -> Any:
        """A pandas frame."""
        return self._table.to_pandas()

    def to_pylist(self) -> list[dict[str, Any]]:
        """A dict for each row."""
        return self._table.to_pylist()

    def to_pydict(self) -> dict[str, list[Any]]:
        """A list for each column."""
        return self._table.to_pydict()

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            if key not in self.columns:
                raise KeyError(f"the predictions have no column {key!r}; they have {', '.join(self.columns)}")
            return self._table[key].to_numpy().copy()  # Arrow's own memory is read-only
        if isinstance(key, slice):
            return Predictions(self._table.take(pa.array(range(len(self))[key], pa.int64())))
        return self._table.slice(range(len(self))[key], 1).to_pylist()[0]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (row for batch in self._table.to_batches(4096) for row in batch.to_pylist())

    def __contains__(self, item: object) -> bool:
        return item in self.columns if isinstance(item, str) else super().__contains__(item)

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, (Predictions, list)) else NotImplemented

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self._table.__arrow_c_stream__(requested_schema)

    def __repr__(self) -> str:
        shown = [*map(repr, self[:5]), *([f"... {len(self):,} rows in all"] if len(self) > 5 else [])]
        return f"Predictions([{', '.join(shown)}])"
