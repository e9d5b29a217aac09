"""The shuffle for large stores: the shards in random order, and the rows of a few shards at a time mixed."""

import numpy as np
import xxhash

from jagline.loading._gather import StoreSource
from jagline.loading._kernels import permuted
from jagline.loading._seeds import Stream, derive_seed
from jagline.loading._source import Source
from jagline.store._columns import offsets_of
from jagline.store._remote_shards import RemoteShards
from jagline.store._shard_groups import ShardGroups
from jagline.util._errors import JaglineError, require_count
from jagline.util._messages import say


class ShardShuffle:
    """With 10 shards and `together` 4, an epoch has groups of 3, 3 and 4 shards. Each group's rows are permuted."""

    def __init__(self, source: Source, together: int, seed: int) -> None:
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
        """Where the shards end, which decides the order, and which a store's fingerprint ignores."""
        return f"{len(self._rows)} shards, {xxhash.xxh3_64_hexdigest(self._rows.astype('<i8').tobytes())}"

    def shard_groups(self, epoch: int) -> ShardGroups:
        return self._epoch(epoch)[0]

    def rows(self, epoch: int, start: int, stop: int) -> np.ndarray:
        """Places `start` to `stop` of the epoch's order."""
        groups, places = self._epoch(epoch)
        group_starts = places[self._bounds]
        mixed = []
        for group in range(np.searchsorted(group_starts, start, side="right") - 1, np.searchsorted(group_starts, stop)):
            first, end = group_starts[group : group + 2].tolist()
            key = derive_seed(self._seed, Stream.ROW_ORDER, epoch, group)
            mixed.append(first + permuted(max(start, first) - first, min(stop, end) - first, end - first, key))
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
        return permuted(0, len(self._rows), len(self._rows), derive_seed(self._seed, Stream.SHARD_ORDER, epoch))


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
