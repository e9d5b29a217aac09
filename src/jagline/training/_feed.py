"""This worker's share of each step: slices, fetched and transformed."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from jagline.cluster._group import Group
from jagline.loading._batches import Batch, pinned
from jagline.loading._dataset import DatasetSource
from jagline.loading._plan import Plan
from jagline.loading._prefetch import prefetched
from jagline.loading._seeds import Stream, derive_seed
from jagline.training._randomness import Context, generator_from, seed_globals

T = TypeVar("T")
Transform = Callable[[Batch, Context], Batch | None]


class Slice(NamedTuple):
    number: int
    rows: int
    batch: Batch | None  # None if the transform rejected it


class Step(NamedTuple):
    number: int
    epochs: tuple[float, float]  # how many epochs are done before it, and after
    rows: np.ndarray
    shares: list[int]  # the number of slices that each worker has
    slices: list[Slice]


def even_bounds(items: int, parts: int) -> list[int]:
    """Where to cut: 11 items in 4 parts are cut at [0, 3, 6, 9, 11]."""
    size, larger = divmod(items, parts)
    return [part * size + min(part, larger) for part in range(parts + 1)]


def seed_dataset(source: DatasetSource, seed: int) -> None:
    """Seed the next fetch. Finding the column types reads rows too, and must not use up that fetch's random numbers."""
    if source.known_columns is None:
        seed_globals(0, torch.device("cpu"))
        source.known_columns = source.columns
    seed_globals(seed, torch.device("cpu"))


@dataclass(frozen=True)
class Feed:
    plan: Plan
    transform: Transform | None
    seed: int
    group: Group

    def steps(self, start: int, stop: int, slices: int) -> Generator[Step, None, None]:
        return self._ahead(self._step(number, slices) for number in range(start, stop))

    def evaluation_batches(self, numbers: range, step: int, epoch: int) -> Generator[Slice, None, None]:
        def load(number: int) -> Slice:
            rows = self.plan.rows(0, number)
            return Slice(number, len(rows), self._load(rows, (-1, number), step, epoch))

        return self._ahead(map(load, numbers))

    def _ahead(self, items: Iterator[T]) -> Generator[T, None, None]:
        # A dataset's own code draws from the global generators, so it must not run beside the model.
        return (item for item in items) if self.plan.source.runs_user_code else prefetched(items)

    def _step(self, number: int, slices: int) -> Step:
        epoch, batch = self.plan.position(number)
        rows, batches = self.plan.rows(epoch, batch), self.plan.steps_in(epoch)
        used = min(slices, max(1, len(rows) // 2))  # BatchNorm refuses a slice of one row
        cuts, owners = even_bounds(len(rows), used), even_bounds(used, self.group.size)
        mine = []
        for index in range(owners[self.group.rank], owners[self.group.rank + 1]):
            part = rows[cuts[index] : cuts[index + 1]]
            mine.append(Slice(index, len(part), self._load(part, (number, index), number, epoch)))
        shares = [owners[rank + 1] - owners[rank] for rank in range(self.group.size)]
        return Step(number, (epoch + batch / batches, epoch + (batch + 1) / batches), rows, shares, mine)

    def _load(self, rows: np.ndarray, place: tuple[int, int], step: int, epoch: int) -> Batch | None:
        if isinstance(self.plan.source, DatasetSource):
            seed_dataset(self.plan.source, derive_seed(self.seed, Stream.DATASET, *place))
        batch: Batch | None = self.plan.source.fetch(rows)
        if batch is not None and self.transform is not None:
            generator = generator_from(derive_seed(self.seed, Stream.TRANSFORM, *place))
            batch = self.transform(batch, Context(generator, step, epoch, training=place[0] >= 0))
        return pinned(batch) if self.group.device.type == "cuda" else batch
