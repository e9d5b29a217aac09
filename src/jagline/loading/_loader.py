"""`Loader`: batches for a loop of your own."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np
import torch

from jagline.loading._batches import Batch, pin_tensors
from jagline.loading._dataset import settings_of
from jagline.loading._gather import StoreSource, open_source
from jagline.loading._groups import has_whole_groups
from jagline.loading._plan import Plan, Weights
from jagline.loading._prefetch import prefetched
from jagline.loading._progress import torch_seed
from jagline.store._mapping import ShardGroups
from jagline.util._errors import JaglineError, require_count


class Loader:
    """Yields the batches of a store or dataset, the short last one too unless `drop_last`. Each pass is the next epoch.

    With the same options these are the global batches that `fit` trains on. Rows that `Features` has encoded for
    ranking come in whole groups, as many as fit in a batch.

    Args:
        data: A Store, a store's path or URL, or a map-style Dataset of dicts or (dict, label). Or a DataLoader,
            which gives its sampler, and the defaults of `batch_size`, `shuffle` and `drop_last`.
        batch_size: Rows in a batch.
        token_budget: In place of `batch_size`, the most entries in a batch. A longer row is a batch alone.
        shuffle: Visit the rows in an order that depends on `seed` and the epoch alone.
        seed: By default what the script gave to `torch.manual_seed`, or else 0.
        shuffle_shards: For a store larger than memory or the cache: shuffle the shards, and mix the rows of this many
            at a time.
        columns: The columns to load; all by default.
        length_column: The list column that `token_budget` and `group_by_length` measure; by default the largest.
        group_by_length: Put rows of like length together, within windows of about 64 batches.
        weights: A column, or a number for each row: draw each epoch's rows by these, with replacement.
        drop_last: Leave out an epoch's short last batch.
        pin_memory: Put batches in page-locked memory when CUDA is available.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        token_budget: int | None = None,
        shuffle: bool | None = None,
        seed: int | None = None,
        shuffle_shards: int | None = None,
        columns: Sequence[str] | None = None,
        length_column: str | None = None,
        group_by_length: bool = False,
        weights: Weights | None = None,
        drop_last: bool | None = None,
        pin_memory: bool = True,
    ) -> None:
        self._source = open_source(data, columns)
        own = settings_of(data)
        self._plan = Plan(
            self._source,
            batch_size=own.get("batch_size") if batch_size is None and token_budget is None else batch_size,
            token_budget=token_budget,
            shuffle=own.get("shuffle", False) if shuffle is None else shuffle,
            seed=(torch_seed() or 0) if seed is None else seed,
            shuffle_shards=shuffle_shards,
            length_column=length_column,
            group_by_length=group_by_length,
            weights=weights,
            drop_last=own.get("drop_last", False) if drop_last is None else drop_last,
            whole_groups=has_whole_groups(self._source),
        )
        self._pin = pin_memory and torch.cuda.is_available()
        self._next_epoch = 0

    def __len__(self) -> int:
        """The number of batches in the next pass."""
        return self._plan.steps_in(self._next_epoch)

    def __iter__(self) -> Iterator[Batch]:
        return self.epoch(self._next_epoch)

    def epoch(self, number: int) -> Iterator[Batch]:
        """The batches of one epoch, counted from 0. The next plain pass is the epoch after it."""
        require_count("the epoch", number, least=0)
        self._next_epoch = number + 1
        planned = self._plan.batches(number)
        if isinstance(self._source, StoreSource):
            return _flatten_bursts(self._bursts(self._source, planned, self._plan.shard_groups(number)))
        # A dataset's own code may draw random numbers, and would race with the model's from another thread.
        return (self._fetch(rows, number) for rows in planned)

    def rows_at(self, step: int) -> np.ndarray:
        """The row numbers of a step's batch. Steps count from 0, through all epochs."""
        require_count("step", step, least=0)
        if not len(self._source):
            raise JaglineError("the data has no rows, so there are no steps")
        return self._plan.rows(*self._plan.position(step)).copy()

    def batch_at(self, step: int) -> Batch:
        """A step's batch, without reading the ones before it."""
        return self._fetch(self.rows_at(step), self._plan.position(step)[0])

    def _fetch(self, rows: np.ndarray, epoch: int) -> Batch:
        if isinstance(self._source, StoreSource):
            batch = next(self._source.fetch_many([rows], self._plan.shard_groups(epoch)))
        else:
            batch = self._source.fetch(rows)
        return pin_tensors(batch) if self._pin else batch

    def _bursts(
        self, source: StoreSource, planned: Iterator[np.ndarray], groups: ShardGroups | None
    ) -> Iterator[Iterable[Batch]]:
        """Gather several batches in each call. Their number doubles from 1, so that the first batch comes at once."""
        count = 1
        while rows := list(islice(planned, count)):
            batches = source.fetch_many(rows, groups)
            yield [pin_tensors(batch) for batch in batches] if self._pin else batches
            count = min(2 * count, source.batches_at_once(sum(map(len, rows)) / len(rows)))


def _flatten_bursts(bursts: Iterator[Iterable[Batch]]) -> Iterator[Batch]:
    with closing(prefetched(bursts, burst=1)) as ready:
        for batches in ready:
            yield from batches


def take(data: Any, rows: Any, *, columns: Sequence[str] | None = None) -> Batch:
    """The given rows of a store or dataset, as one batch. Rows may repeat."""
    numbers = np.asarray(rows)
    if numbers.ndim != 1 or (numbers.dtype.kind not in "iu" and len(numbers)):
        raise JaglineError(f"rows must be a list of row numbers, not {numbers.dtype} of shape {numbers.shape}")
    source = open_source(data, columns)
    for row in numbers[(numbers < 0) | (numbers >= len(source))][:1]:
        raise JaglineError(f"row {row} is outside data of {len(source)} rows")
    return source.fetch(numbers.astype(np.int64))
