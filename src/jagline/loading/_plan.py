"""Which rows make up the batch of each step: a function of (seed, step), with no state to save."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from jagline.loading._batches import columns_of
from jagline.loading._gather import BatchSource, StoreSource
from jagline.loading._groups import LARGEST_GROUP, Groups, without_single_rows
from jagline.loading._kernels import cut_by_budget, permutation_range
from jagline.loading._progress import Stream, derive_seed
from jagline.loading._sampler import SampledBatches
from jagline.store._columns import offsets_of
from jagline.store._mapping import RemoteShards, ShardGroups
from jagline.util._errors import JaglineError, choices, require_count
from jagline.util._messages import say

# --- The shuffle for large stores: the shards in random order, and the rows of a few shards at a time mixed.


class ShardShuffle:
    """Shuffles shards, then the rows within groups of them. 10 shards with `together` 4 give groups of 3, 3 and 4."""

    def __init__(self, source: BatchSource, together: int, seed: int) -> None:
        require_count("shuffle_shards", together)
        if not isinstance(source, StoreSource):
            raise JaglineError("shuffle_shards needs a store, and a Dataset has no shards; write it with jl.write")
        self._rows = np.array([shard.rows for shard in source.store._manifest.shards], np.int64)
        self._first_rows = offsets_of(self._rows)
        count = max(1, -(-len(self._rows) // together))
        self._bounds = np.arange(count + 1) * len(self._rows) // count
        self._seed = seed
        self._last: tuple[int, ShardGroups, np.ndarray] | None = None

    @property
    def layout(self) -> str:
        """A digest of the shards' sizes. They decide the row order, and the store's fingerprint ignores them."""
        return f"{len(self._rows)} shards, {xxhash.xxh3_64_hexdigest(self._rows.astype('<i8').tobytes())}"

    def shard_groups(self, epoch: int) -> ShardGroups:
        return self._epoch(epoch)[0]

    def rows(self, epoch: int, start: int, stop: int) -> np.ndarray:
        """The row numbers at positions `start` to `stop` of the epoch's order."""
        groups, places = self._epoch(epoch)
        group_starts = places[self._bounds]
        mixed = []
        for group in range(np.searchsorted(group_starts, start, side="right") - 1, np.searchsorted(group_starts, stop)):
            first, end = group_starts[group : group + 2].tolist()
            key = derive_seed(self._seed, Stream.ROW_ORDER, epoch, group)
            mixed.append(first + permutation_range(max(start, first) - first, min(stop, end) - first, end - first, key))
        spots = np.concatenate(mixed)
        slots = np.searchsorted(places, spots, side="right") - 1
        return self._first_rows[groups.order[slots]] + spots - places[slots]

    def _epoch(self, epoch: int) -> tuple[ShardGroups, np.ndarray]:
        """The groups, and the number of rows before each shard when they are laid out in that order."""
        last = self._last
        if last is None or last[0] != epoch:
            order, following = self._order(epoch), self._order(epoch + 1)[: self._bounds[1]]
            last = self._last = epoch, ShardGroups(order, self._bounds, following), offsets_of(self._rows[order])
        return last[1:]

    def _order(self, epoch: int) -> np.ndarray:
        return permutation_range(
            0, len(self._rows), len(self._rows), derive_seed(self._seed, Stream.SHARD_ORDER, epoch)
        )


def warn_of_thrashing(shards: RemoteShards, together: int | None) -> None:
    limit, largest_first = shards.downloads.limit, np.sort(shards.sizes)[::-1]
    in_use = largest_first[:together]
    if len(in_use) > 1 and in_use.sum() > limit:
        fitting = max(1, limit // (2 * int(largest_first[0])))  # half of the room is for fetching ahead
        say(
            f"warning: this shuffle reads {in_use.sum() / 1e6:,.1f} MB of {shards.url} at a time and the cache holds "
            f"{limit / 1e6:,.1f} MB, so every batch will download shards again. Pass shuffle_shards={fitting} "
            f"(--shuffle-shards {fitting}), or raise JAGLINE_CACHE_LIMIT"
        )


# --- Drawing rows by weight, with replacement.

Weights = str | Sequence[float] | np.ndarray | Any  # a column's name, or a number for each row

_ROWS_AT_ONCE = 1 << 16


class WeightedRows:
    """Draws row numbers in proportion to their weights, from a cumulative sum that takes 8 bytes for each row.

    Attributes:
        identity: What a resume compares: the column's name, or a digest of the numbers.
    """

    def __init__(self, source: BatchSource, weights: Weights) -> None:
        try:
            numbers = _column(source, weights, "weights") if isinstance(weights, str) else weights
            numbers = np.asarray(numbers, np.float64)
        except (TypeError, ValueError) as error:
            raise JaglineError(f"weights must be a column of numbers, or a number for each row: {error}") from error
        if numbers.shape != (len(source),):
            raise JaglineError(f"weights needs one number for each of {len(source)} rows, not {numbers.shape}")
        for row in np.flatnonzero(~(np.isfinite(numbers) & (numbers >= 0)))[:1]:
            raise JaglineError(f"the weight of row {row} is {numbers[row]}; each must be finite and not negative")
        if len(numbers) and not numbers.any():
            raise JaglineError("all weights are 0, so no row can be drawn")
        self._ends = np.cumsum(numbers / numbers.max(initial=0))
        self.identity = weights if isinstance(weights, str) else {"digest": xxhash.xxh3_64_hexdigest(numbers.tobytes())}

    def draw(self, count: int, seed: int) -> np.ndarray:
        # The raw bits are the same in every version of numpy; what `Generator.random` makes of them need not be.
        shares = (np.random.PCG64(seed).random_raw(count) >> np.uint64(11)) * 2.0**-53
        return np.searchsorted(self._ends, shares * self._ends[-1], side="right")


def _column(source: BatchSource, name: str, content: str) -> np.ndarray:
    whole = StoreSource(source.store, [name]) if isinstance(source, StoreSource) else source.with_all_columns()
    size, parts = _ROWS_AT_ONCE if isinstance(source, StoreSource) else 256, []
    for start in range(0, len(source), size):
        columns = columns_of(whole.fetch(np.arange(start, min(start + size, len(source)))), "label")
        if name not in columns:
            raise JaglineError(f"the data has no column {name!r} of {content}; {choices(name, columns)}")
        parts.append(np.asarray(columns[name]))
    return np.concatenate(parts or [np.empty(0)])


# --- The plan.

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
    that only shuffles the rows is ignored.

    With `whole_groups`, all the rows that have one `group` take the place of the first of them in the epoch's order. A
    batch then takes groups while they fit, so a batch size works as a budget, and a larger group is a batch alone.

    Attributes:
        fixed_rows: The rows of every batch but an epoch's last, if they are sure to be equal.
    """

    def __init__(
        self,
        source: BatchSource,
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
        whole_groups: bool = False,
    ) -> None:
        sampler = source.sampler
        if whole_groups:
            _refuse_beside_groups(
                sampler is not None, weights=weights is not None, drop_last=drop_last, group_by_length=group_by_length
            )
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
        self.groups = None
        if whole_groups and len(source):
            self.groups = Groups(_column(source, "group", "groups to rank in"), max(LARGEST_GROUP, batch_size or 0))
        self.fixed_rows = batch_size if self.groups is None else None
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
        if source.remote is not None and shuffle:
            warn_of_thrashing(source.remote, shuffle_shards)
        self.has_even_epochs = self.by_sampler is None and (self.fixed_rows is not None or not shuffle)
        self.length_column = _length_column(source, length_column) if token_budget or group_by_length else None
        if token_budget is None:
            size = int(batch_size or 1)
            self._window_batches = (
                _WINDOW_BATCHES if group_by_length else max(1, min(_WINDOW_BATCHES, _WINDOW_ROWS // size))
            )
            self._window_rows = self._window_batches * size if self.groups is None else _WINDOW_ROWS + 16 * size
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
        if self.fixed_rows is not None:
            return -(-self._rows // self.fixed_rows)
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
        if self.fixed_rows is not None:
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
        if (remote := self.source.remote) is None:
            return None
        if self.by_shards is not None:
            return self.by_shards.shard_groups(epoch)
        return (ShardGroups.all_at_once if self.shuffle else ShardGroups.one_by_one)(len(remote.sizes))

    def _sampled_batches(self, *, in_order: bool) -> SampledBatches | None:
        source = self.source
        if isinstance(source, StoreSource) or source.sampler is None or not len(source):
            return None
        batches = SampledBatches(source.sampler, source.own_dataset, self.batch_size, self.drop_last, self._seed)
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
            rows = permutation_range(start, stop, len(self.source), derive_seed(self._seed, Stream.ROW_ORDER, epoch))
        else:
            rows = np.arange(start, stop)
        if self.groups is not None:
            return self._window_of_groups((epoch, number), *self.groups.led_by(rows))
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
            order[:full] = permutation_range(0, full, full, derive_seed(self._seed, Stream.BATCH_ORDER, epoch, number))
        return _Window((epoch, number), rows, bounds, order)

    def _window_of_groups(self, place: tuple[int, int], rows: np.ndarray, borders: np.ndarray) -> _Window:
        if len(rows):  # a window may hold no group's first row
            costs = borders
            if self.token_budget is not None:
                costs = offsets_of(self.source.lengths(self.length_column or "", rows))[borders]
            borders = without_single_rows(borders[cut_by_budget(np.diff(costs), self.token_budget or self.batch_size)])
        return _Window(place, rows, borders, np.arange(len(borders) - 1))


def _refuse_beside_groups(has_sampler: bool, **options: Any) -> None:
    if has_sampler:
        raise JaglineError(
            "ranking needs batches of whole groups, which a DataLoader's own sampler, batch_sampler or generator may "
            "divide; give the DataLoader's dataset in its place"
        )
    for name in (name for name, value in options.items() if value):
        raise JaglineError(f"ranking needs batches of whole groups, and {name} goes by single rows; leave it out")


def refuse_beside_sampler(**options: Any) -> None:
    """Raise if any of these options is set, since a DataLoader's sampler decides the same thing."""
    for name in (name for name, value in options.items() if value):
        raise JaglineError(
            f"{name} cannot be combined with a DataLoader that has its own sampler, batch_sampler or generator, or "
            f"batch_size=None; leave {name} out, or give the DataLoader's dataset in its place"
        )


def _rows_in_an_epoch(rows: int, batch_size: int | None) -> int:
    """The rows of an epoch without its short last batch."""
    if batch_size is None:
        raise JaglineError("drop_last needs a batch_size; under a token budget no batch is the short one")
    if 0 < rows < batch_size:
        raise JaglineError(f"drop_last leaves nothing of {rows} rows in batches of {batch_size}; lower the batch size")
    return rows - rows % batch_size


def _length_column(source: BatchSource, name: str | None) -> str:
    entries = source.entries()
    if not entries:
        raise JaglineError("token_budget and group_by_length need a list column, and the data has none")
    if name is None:
        loaded = [column.name for column in source.columns if column.name in entries]
        return max(loaded or entries, key=entries.__getitem__)
    if name not in entries:
        raise JaglineError(f"length_column {name!r} is not a list column; {choices(name, entries)}")
    return name
