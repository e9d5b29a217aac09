"""The columns that a metric is given."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from jagline.loading._batches import columns_of, join
from jagline.loading._gather import StoreSource
from jagline.training._feed import Feed
from jagline.training.step._losses import IGNORED
from jagline.util._errors import JaglineError


class Columns(Mapping[str, Any]):
    """The evaluated rows' columns, read when a metric asks. The target is as the model saw it, after any transform."""

    def __init__(self, feed: Feed, batches: list[int], target: str, targets: list[Any], when: tuple[int, int]) -> None:
        """`targets` are those of the batches, if they had one. `when` is the step and the epoch."""
        self._feed, self._batches, self._target, self._when = feed, batches, target, when
        self._captured = {target: targets} if targets else {}
        self._joined: dict[str, Any] = {}

    @cached_property
    def rows(self) -> np.ndarray:
        """The row numbers, without those of batches that the transform rejected."""
        return np.concatenate([np.empty(0, np.int64), *(self._feed.plan.rows(0, number) for number in self._batches)])

    def __getitem__(self, name: str) -> Any:
        if name not in self._joined:
            self._joined[name] = self._read(name)
        return self._joined[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    @cached_property
    def _names(self) -> list[str]:
        source = self._feed.plan.source
        stored = source.store.schema if isinstance(source, StoreSource) else self._fetch(self.rows[:1])
        return list(dict.fromkeys([*stored, *self._captured]))

    @cached_property
    def _whole_rows(self) -> Any:
        source: Any = self._feed.plan.source
        return source.with_all_columns()

    def _fetch(self, rows: np.ndarray) -> Mapping[str, Any]:
        return columns_of(self._whole_rows.fetch(rows), self._target)

    def _read(self, name: str) -> Any:
        plan = self._feed.plan
        if name in self._captured:
            return join(self._captured[name], padding=IGNORED)
        if name in self._names:
            if isinstance(plan.source, StoreSource):
                return StoreSource(plan.source.store, [name]).fetch(self.rows)[name]
            return join([self._fetch(plan.rows(0, number))[name] for number in self._batches], padding=IGNORED)
        parts = []
        if self._feed.transform is not None:  # it draws the same numbers again, so it makes the same column
            pieces = self._feed.evaluation_batches(self._batches, *self._when)
            parts = [found[name] for piece in pieces if name in (found := columns_of(piece.batch, self._target))]
        if not parts:
            raise _MissingColumn(f"a metric asked for the column {name!r}; the data has {', '.join(self._names)}")
        return join(parts, padding=IGNORED)


class _MissingColumn(JaglineError, KeyError):
    __str__ = JaglineError.__str__
