"""Which rows make up the batch of each step: a function of (seed, step), with no state to save."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jagline.loading._data_loader import SampledSource
from jagline.loading._gather import StoreSource
from jagline.loading._kernels import cut_by_budget, permuted
from jagline.loading._sampler import SampledBatches
from jagline.loading._seeds import Stream, derive_seed
from jagline.loading._shard_shuffle import ShardShuffle, warn_of_thrashing
from jagline.loading._source import Source
from jagline.loading._weighted import WeightedRows, Weights
from jagline.store._columns import offsets_of
from jagline.store._shard_groups import ShardGroups
from jagline.util._errors import JaglineError, choices, require_count

_WINDOW_BATCHES = 64  # about how many batches are planned, and sorted by length, together
_WINDOW_ROWS = 1 << 16  # without grouping by length, a window's size affects no batch, and a small one is quick


@dataclass(frozen=True)
class _Window:
    """Consecutive rows of an epoch's order, cut into batches at `bounds`. `order` is that of the batches."""

    place: tuple[int, int]  # epoch, number
    rows: np.ndarray
    bounds: np.ndarray
    order: np.ndarray

    def batch(self, number: int) -> np.ndarray:
        cut = self.order[number]
        return self.rows[self.bounds[cut] : self.bounds[cut + 1]]


class Plan:
    """An epoch is a permutation of all rows, cut into fixed windows, each of which is cut into batches.

    Any window can be planned alone, so memory does not grow with the data. With a batch size, so can any step. With a
    token budget the number of batches in each window must be counted first, from the offsets, once per epoch.

    If the source has a DataLoader's sampler, that gives the batches instead. With `in_order`, as for scoring, a sampler
    that only shuffles the rows is passed over.
    """

    def __init__(
        self,
        source: Source,
        *,
        batch_size: int | None = None,
        token_budget: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        length_column: str | None = None,
        group_by_length: bool = False,
        shuffle_shards: int | None = None,
        weights: Weights | None = None,
        drop_last: bool = False,
        in_order: bool = False,
    ) -> None:
        sampler = source.sampler if isinstance(source, SampledSource) else None
        if sampler is not None:
            sizes = {"batch_size": batch_size, "drop_last": drop_last} if sampler.gives_batches else {}
            others = {"token_budget": token_budget, "group_by_length": group_by_length, "shuffle": shuffle}
            refuse_beside_sampler(weights=weights is not None, shuffle_shards=shuffle_shards, **sizes, **others)
        if (batch_size is None) == (token_budget is None) and not (sampler and sampler.gives_batches):
            raise JaglineError("give either batch_size (rows in a batch) or token_budget (entries in a batch)")
        require_count("batch_size", batch_size)
        require_count("token_budget", token_budget)
        require_count("seed", seed, least=0)
        self.source = source
        self.batch_size = batch_size
        self.token_budget = token_budget
        self.drop_last = bool(drop_last)
        self._rows = _rows_in_an_epoch(len(source), batch_size) if drop_last and sampler is None else len(source)
        self.shuffle = bool(shuffle)
        self._seed = int(seed)
        self.by_sampler = self._sampled_batches(in_order=in_order)
        self._grouped = group_by_length
        if shuffle_shards is not None and not shuffle:
            raise JaglineError("shuffle_shards says how to shuffle, so it needs shuffle=True")
        self.by_shards = None if shuffle_shards is None else ShardShuffle(source, shuffle_shards, self._seed)
        if weights is not None and (shuffle_shards is not None or not shuffle):
            raise JaglineError(
                "weights draws rows at random from all the data, so it needs shuffle=True and no shuffle_shards"
            )
        self.by_weight = None if weights is None else WeightedRows(source, weights)
        self._shard_groups = None
        if isinstance(source, StoreSource) and source.remote is not None:
            self._shard_groups = (ShardGroups.all_at_once if shuffle else ShardGroups.one_by_one)(
                len(source.remote.sizes)
            )
            if shuffle:
                warn_of_thrashing(source.remote, shuffle_shards)
        self.has_even_epochs = self.by_sampler is None and (batch_size is not None or not shuffle)
        self.length_column = _length_column(source, length_column) if token_budget or group_by_length else None
        if token_budget is None:
            size = int(batch_size or 1)
            self._window_batches = (
                _WINDOW_BATCHES if group_by_length else max(1, min(_WINDOW_BATCHES, _WINDOW_ROWS // size))
            )
            self._window_rows = self._window_batches * size
        else:
            entries = max(source.entries()[self.length_column or ""], self._rows, 1)
            self._window_rows = max(4096, _WINDOW_BATCHES * int(token_budget) * self._rows // entries)
        self._window_starts: dict[int, np.ndarray] = {}
        self._epoch_starts = [0]
        self._last: _Window | None = None

    @property
    def sampler_identity(self) -> dict[str, Any] | None:
        """What a resume compares of a DataLoader's own sampler."""
        return None if self.by_sampler is None else self.by_sampler.identity

    def steps_in(self, epoch: int) -> int:
        if self.by_sampler is not None:
            return self.by_sampler.steps_in(epoch)
        if self.batch_size is not None:
            return -(-self._rows // self.batch_size)
        return int(self._first_batches(epoch)[-1])

    def first_step(self, epoch: int) -> int:
        """The number of steps in all epochs before this one."""
        if self.has_even_epochs:
            return epoch * self.steps_in(0)
        starts = self._epoch_starts
        while len(starts) <= epoch:  # a new list each time, since the prefetch thread may be here too
            starts = self._epoch_starts = [*starts, starts[-1] + self.steps_in(len(starts) - 1)]
        return starts[epoch]

    def position(self, step: int) -> tuple[int, int]:
        """The epoch of a step, and the batch's number in it."""
        if self.has_even_epochs:
            return divmod(step, self.steps_in(0))
        epoch = bisect.bisect_right(self._epoch_starts, step) - 1
        # At an epoch's first step that epoch is not counted, since a sampler may have none after the run's last.
        while self.first_step(epoch) < step and self.first_step(epoch + 1) <= step:
            epoch += 1
        return epoch, step - self.first_step(epoch)

    def rows(self, epoch: int, batch: int) -> np.ndarray:
        if self.by_sampler is not None:
            self.by_sampler.check_unchanged(epoch)
            return self.by_sampler.rows(epoch, batch)
        if self.batch_size is not None:
            number, batch = divmod(batch, self._window_batches)
        else:
            starts = self._first_batches(epoch)
            number = int(np.searchsorted(starts, batch, side="right")) - 1
            batch -= int(starts[number])
        window = self._last
        if window is None or window.place != (epoch, number):
            window = self._last = self._window(epoch, number)
        return window.batch(batch)

    def batches(self, epoch: int) -> Iterator[np.ndarray]:
        """The rows of each batch of an epoch, in order. Unlike `rows`, it never has to count the batches first."""
        if self.by_sampler is not None:
            yield from (self.rows(epoch, batch) for batch in range(self.steps_in(epoch)))
            return
        for window in self._windows(epoch):
            yield from map(window.batch, range(len(window.order)))

    def shard_groups(self, epoch: int) -> ShardGroups | None:
        """Which shards follow which, so that a remote store can download ahead."""
        return (
            self._shard_groups
            if self.by_shards is None or self._shard_groups is None
            else self.by_shards.shard_groups(epoch)
        )

    def _sampled_batches(self, *, in_order: bool) -> SampledBatches | None:
        source = self.source
        if not isinstance(source, SampledSource) or not len(source):
            return None
        batches = SampledBatches(
            source.sampler,
            source.sampled_dataset,
            batch_size=self.batch_size,
            drop_last=self.drop_last,
            seed=self._seed,
        )
        may_sort = in_order and not source.sampler.gives_batches
        return None if may_sort and np.array_equal(np.sort(batches.all_rows(0)), np.arange(len(source))) else batches

    def _windows(self, epoch: int) -> Iterator[_Window]:
        return (self._window(epoch, number) for number in range(-(-self._rows // self._window_rows)))

    def _first_batches(self, epoch: int) -> np.ndarray:
        """The number of each window's first batch, and last the number of batches in the epoch."""
        if not self.shuffle:
            epoch = 0  # all are alike
        if epoch not in self._window_starts:
            self._window_starts[epoch] = offsets_of([len(window.order) for window in self._windows(epoch)])
        return self._window_starts[epoch]

    def _window(self, epoch: int, number: int) -> _Window:
        start = number * self._window_rows
        stop = min(start + self._window_rows, self._rows)
        if self.by_shards is not None:
            rows = self.by_shards.rows(epoch, start, stop)
        elif self.by_weight is not None:
            rows = self.by_weight.draw(stop - start, derive_seed(self._seed, Stream.WEIGHTED_ROWS, epoch, number))
        elif self.shuffle:
            rows = permuted(start, stop, len(self.source), derive_seed(self._seed, Stream.ROW_ORDER, epoch))
        else:
            rows = np.arange(start, stop)
        if self.length_column is not None:
            lengths = self.source.lengths(self.length_column, rows)
        if self._grouped:
            by_length = np.argsort(lengths, kind="stable")
            rows, lengths = rows[by_length], lengths[by_length]
        if self.batch_size is None:
            bounds = cut_by_budget(lengths, self.token_budget)
        else:
            bounds = np.append(np.arange(0, len(rows), self.batch_size), len(rows))
        order = np.arange(len(bounds) - 1)
        if self._grouped and self.shuffle:
            full = len(order) if self.batch_size is None else len(rows) // self.batch_size  # a short batch stays last
            order[:full] = permuted(0, full, full, derive_seed(self._seed, Stream.BATCH_ORDER, epoch, number))
        return _Window((epoch, number), rows, bounds, order)


def refuse_beside_sampler(**options: Any) -> None:
    """Raise if any of these options is set, since a DataLoader's sampler decides the same thing."""
    for name in (name for name, value in options.items() if value):
        raise JaglineError(
            f"{name} cannot be combined with a DataLoader that has its own sampler, batch_sampler or generator, or "
            f"batch_size=None; leave {name} out, or give the DataLoader's dataset in its place"
        )


def _rows_in_an_epoch(rows: int, batch_size: int | None) -> int:
    """Without the short last batch."""
    if batch_size is None:
        raise JaglineError("drop_last needs a batch_size; under a token budget no batch is the short one")
    if 0 < rows < batch_size:
        raise JaglineError(f"drop_last leaves nothing of {rows} rows in batches of {batch_size}; lower the batch size")
    return rows - rows % batch_size


def _length_column(source: Source, name: str | None) -> str:
    entries = source.entries()
    if not entries:
        raise JaglineError("token_budget and group_by_length need a list column, and the data has none")
    if name is None:
        loaded = [column.name for column in source.columns if column.name in entries]
        return max(loaded or entries, key=entries.__getitem__)
    if name not in entries:
        raise JaglineError(f"length_column {name!r} is not a list column; {choices(name, entries)}")
    return name
