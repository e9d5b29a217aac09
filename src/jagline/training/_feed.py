"""This worker's share of each step: slices, fetched and transformed."""

import copy
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import chain, islice, pairwise, tee
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from jagline.cluster._group import Group
from jagline.loading._batches import Batch, Pair, pinned
from jagline.loading._dataset import DatasetSource
from jagline.loading._gather import StoreSource
from jagline.loading._plan import Plan
from jagline.loading._prefetch import in_threads, prefetched
from jagline.loading._processes import in_processes
from jagline.loading._seeds import Stream, derive_seed
from jagline.loading._staging import Stager
from jagline.training._randomness import Context, generator_from, seed_globals

T = TypeVar("T")
Transform = Callable[[Batch, Context], Batch | None]

EVALUATION_STEP = -1  # stands for the step in the seeds of evaluation, so that each one draws the same numbers

_BURST = 4  # how many steps the prefetch thread loads each time that it wakes
_STAGED_BURST = 2  # these steps wait in the GPU's memory


class Slice(NamedTuple):
    number: int
    rows: int
    batch: Any  # None if the transform rejected it; a `StagedBatch` when training on CUDA

    def copy(self) -> "Slice":
        """A deep copy, for when the slice will be run again: a model may edit its input in place."""
        return self._replace(batch=copy.deepcopy(self.batch))


class Step(NamedTuple):
    number: int
    epochs: tuple[float, float]  # how many epochs are done before it, and after
    rows: np.ndarray
    shares: list[int]  # the number of slices that each worker has
    slices: list[Slice]  # this worker's

    @property
    def is_one_slice(self) -> bool:
        """Whether the whole step, over all workers, is a single slice."""
        return sum(self.shares) == 1

    def copy(self) -> "Step":
        return self._replace(slices=[piece.copy() for piece in self.slices])


class _Planned(NamedTuple):
    step: Step  # with no slices yet
    epoch: int
    slices: dict[int, np.ndarray]  # this worker's rows, by slice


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


def _fetch_seeded(source: DatasetSource, wanted: tuple[np.ndarray, int]) -> Batch:
    rows, seed = wanted
    seed_dataset(source, seed)
    return source.fetch(rows)


@lru_cache(maxsize=64)
def _division(rows: int, slices: int, workers: int, rank: int) -> tuple[list[int], dict[int, slice]]:
    """The number of slices that each worker has, and this worker's rows by slice."""
    used = min(slices, max(1, rows // 2))  # BatchNorm refuses a slice of one row
    cuts, owners = even_bounds(rows, used), even_bounds(used, workers)
    mine = {index: slice(cuts[index], cuts[index + 1]) for index in range(owners[rank], owners[rank + 1])}
    return [stop - start for start, stop in pairwise(owners)], mine


@dataclass(frozen=True)
class Feed:
    plan: Plan
    transform: Transform | None
    seed: int
    group: Group
    loaders: int = 0

    def steps(self, numbers: Iterable[int], slices: int) -> Generator[Step, None, None]:
        """The steps with these numbers, loaded ahead of their use. Small ones are gathered several at a time."""
        source, rows = self.plan.source, len(self.plan.rows(0, 0))
        is_local_store = isinstance(source, StoreSource) and source.remote is None
        size = source.batches_at_once(rows) if isinstance(source, StoreSource) and is_local_store else 1
        planned = (self._plan(number, slices) for number in numbers)
        bursts = iter(lambda: list(islice(planned, size)), [])
        loaded = (
            chain.from_iterable(map(self._gather, bursts)) if isinstance(source, StoreSource) else self._read(planned)
        )
        if self.group.device.type != "cuda":  # a transform may enlarge its batches, so then few are held
            return self._ahead(loaded, max(size, _BURST) if self.transform is None else _BURST)
        if isinstance(source, StoreSource) and is_local_store and self.transform is None:
            staged = in_threads(lambda burst: self._staged(list(self._gather(burst))), bursts, source.threads_for(rows))
            return self._ahead(chain.from_iterable(staged), size)
        return self._ahead((self._staged([step])[0] for step in loaded), _STAGED_BURST)

    def evaluation_batches(self, numbers: Sequence[int], step: int, epoch: int) -> Generator[Slice, None, None]:
        def load(number: int, batch: Batch | None) -> Slice:
            batch = self._transformed(batch, (EVALUATION_STEP, number), step, epoch)
            return Slice(
                number, len(self.plan.rows(0, number)), pinned(batch) if self.group.device.type == "cuda" else batch
            )

        fetched = self._fetch((self.plan.rows(0, number), (EVALUATION_STEP, number)) for number in numbers)
        return self._ahead(map(load, numbers, fetched), _BURST)

    def _ahead(self, items: Iterator[T], burst: int) -> Generator[T, None, None]:
        # A dataset's own code draws from the global generators, so it must not run beside the model.
        return (item for item in items) if self.plan.source.runs_user_code else prefetched(items, burst)

    def _plan(self, number: int, slices: int) -> _Planned:
        epoch, batch = self.plan.position(number)
        rows, batches = self.plan.rows(epoch, batch), self.plan.steps_in(epoch)
        shares, mine = _division(len(rows), slices, self.group.size, self.group.rank)
        step = Step(number, (epoch + batch / batches, epoch + (batch + 1) / batches), rows, shares, [])
        return _Planned(step, epoch, {index: rows[part] for index, part in mine.items()})

    def _gather(self, planned: list[_Planned]) -> Iterator[Step]:
        """Steps from a store, in one call."""
        assert isinstance(self.plan.source, StoreSource)
        wanted = [rows for _, _, mine in planned for rows in mine.values()]
        if not wanted:  # short steps may leave this worker no slice
            return self._filled(planned, iter(()))
        return self._filled(planned, self.plan.source.fetch_many(wanted, self.plan.shard_groups(planned[0].epoch)))

    def _read(self, planned: Iterator[_Planned]) -> Iterator[Step]:
        """Steps from a Dataset, whose loaders may be some steps ahead."""
        planned, ahead = tee(planned)
        return self._filled(
            planned,
            self._fetch((rows, (step.number, index)) for step, _, mine in ahead for index, rows in mine.items()),
        )

    def _filled(self, planned: Iterable[_Planned], fetched: Iterator[Batch]) -> Iterator[Step]:
        for step, epoch, mine in planned:
            for index, rows in mine.items():
                batch = self._transformed(next(fetched), (step.number, index), step.number, epoch)
                step.slices.append(Slice(index, len(rows), batch))
            yield step

    def _staged(self, steps: list[Step]) -> list[Step]:
        """The same steps, with all their batches in one copy to the GPU."""
        staged = iter(
            self._stager.stage([piece.batch for step in steps for piece in step.slices if piece.batch is not None])
        )
        for step in steps:
            step.slices[:] = [
                piece if piece.batch is None else piece._replace(batch=next(staged)) for piece in step.slices
            ]
        return steps

    @cached_property
    def _stager(self) -> Stager:
        return Stager(self.group.device)

    def _fetch(self, wanted: Iterable[tuple[np.ndarray, tuple[int, int]]]) -> Iterator[Batch]:
        """A batch for each array of rows, which comes with its place: a step and a slice."""
        if isinstance(source := self.plan.source, StoreSource):
            return (next(source.fetch_many([rows], self.plan.shard_groups(0))) for rows, _ in wanted)
        seeded = ((rows, derive_seed(self.seed, Stream.DATASET, *place)) for rows, place in wanted)
        fetch = partial(_fetch_seeded, source)
        return in_processes(fetch, seeded, self.loaders) if self.loaders else map(fetch, seeded)

    def _transformed(self, batch: Batch | None, place: tuple[int, int], step: int, epoch: int) -> Any:
        if batch is not None and self.transform is not None:
            generator = generator_from(derive_seed(self.seed, Stream.TRANSFORM, *place))
            was_pair = isinstance(batch, Pair)
            is_training = place[0] != EVALUATION_STEP
            batch = self.transform(batch, Context(generator, step=step, epoch=epoch, training=is_training))
            if was_pair and isinstance(batch, (tuple, list)) and len(batch) == 2:
                return Pair(*batch)
        return batch
