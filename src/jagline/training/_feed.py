"""Loading this worker's slices of each step: fetching, transforming and prefetching them."""

import copy
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, islice, pairwise, tee
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import xxhash
from torch.utils.data import default_collate

from jagline.cluster._group import Group, pack
from jagline.loading import _progress
from jagline.loading._batches import Batch, Pair, columns_of, pin_tensors
from jagline.loading._dataset import DatasetSource, in_processes
from jagline.loading._gather import StoreSource
from jagline.loading._plan import Plan
from jagline.loading._prefetch import in_threads, prefetched
from jagline.loading._progress import Context, Stream, derive_seed, generator_from, seed_globals
from jagline.loading._ragged import Ragged
from jagline.loading._staging import Capacities, Stager
from jagline.training.objects._reach import is_jagline_code, reach_of_data
from jagline.training.objects._watch import UserGenerators, undoing_changes
from jagline.util._errors import JaglineError
from jagline.util._numbers import has_graphs

T = TypeVar("T")
Transform = Callable[[Batch, Context], Batch | None]

EVALUATION_STEP = -1  # stands for the step in the seeds of evaluation, so that each one draws the same numbers

_CPU = torch.device("cpu")
_PAIRS = 16  # of rows, that a collate function is given both ways round
_BURST = 4  # how many steps the prefetch thread loads each time that it wakes
_STAGED_BURST = 2  # these steps wait in the GPU's memory


class Slice(NamedTuple):
    """One part of a step's global batch, which is run forward and backward as a unit. Variables call it `piece`."""

    number: int
    rows: int
    batch: Any  # None if the transform rejected it; a `StagedBatch` when training on CUDA

    def copy(self) -> "Slice":
        """A deep copy, for when the slice will be run again: a model may edit its input in place."""
        return self._replace(batch=copy.deepcopy(self.batch))


class Step(NamedTuple):
    """One global batch, as this worker sees it."""

    number: int
    epochs: tuple[float, float]  # how many epochs are done before it, and after
    rows: np.ndarray
    shares: list[int]  # the number of slices that each worker has
    slices: list[Slice]  # this worker's slices

    @property
    def is_one_slice(self) -> bool:
        """Whether the whole step, over all workers, is a single slice."""
        return sum(self.shares) == 1

    def copy(self) -> "Step":
        return self._replace(slices=[piece.copy() for piece in self.slices])


class _PlannedStep(NamedTuple):
    step: Step  # with no slices yet
    epoch: int
    slices: dict[int, np.ndarray]  # this worker's rows, by slice


def even_bounds(items: int, parts: int) -> list[int]:
    """Where to cut: 11 items in 4 parts are cut at [0, 3, 6, 9, 11]."""
    size, larger = divmod(items, parts)
    return [part * size + min(part, larger) for part in range(parts + 1)]


def digest_of(batch: Any) -> str | None:
    """A hash of a batch's content, or None if it holds other objects than tensors and plain values."""
    try:
        if not isinstance(batch, (Mapping, Sequence, torch.Tensor, Ragged)):  # such as a batch of graphs
            batch = dict(columns_of(batch, "y") or vars(batch))
        return xxhash.xxh3_64_hexdigest(pack(batch).host.numpy().data)
    except (JaglineError, TypeError, RuntimeError):
        return None


def sorts_rows(source: Any) -> bool:
    """Whether a Dataset's collate function puts the rows in an order of its own, as for `pack_padded_sequence`."""
    dataset, collate = source.user_parts if isinstance(source, DatasetSource) else ([], None)
    if collate is None or collate is default_collate:
        return False

    def digest(*rows: Any) -> str | None:
        seed_globals(0, _CPU)
        return digest_of(collate(copy.deepcopy(list(rows))))

    with suppress(Exception), undoing_changes(reach_of_data(source)):  # a row that fails will do so again
        first, *others = (dataset[int(row)] for row in np.linspace(0, len(source) - 1, min(len(source), _PAIRS)))
        return any(digest(first, row) == digest(row, first) and digest(first) != digest(row) for row in others)
    return False


class _BatchPosition(NamedTuple):
    """Where in the job a batch is made."""

    seeded_by: tuple[int, int]  # a step and a slice, or `EVALUATION_STEP` and a batch
    step: int
    epoch: int


def fetch_seeded(source: DatasetSource, generators: UserGenerators, wanted: tuple[np.ndarray, int, Any]) -> Batch:
    rows, seed, position = wanted
    if source.known_columns is None:  # finding the types reads rows too, which must not use this fetch's random numbers
        with undoing_changes(reach_of_data(source)), _progress.at(0, 0, 1):
            seed_globals(0, _CPU)
            source.known_columns = source.columns
    seed_globals(seed, _CPU)
    generators.seed(seed)
    with _progress.at(*position):
        return source.fetch(rows)


def _assign_slices(
    plan: Plan, rows: np.ndarray, slices: int, workers: int, rank: int
) -> tuple[list[int], dict[int, np.ndarray]]:
    """The number of slices that each worker has, and this worker's rows by slice. No group is divided."""
    cuts = even_bounds(len(rows), min(slices, max(1, len(rows) // 2)))  # BatchNorm refuses a slice of one row
    if plan.groups is not None and slices > 1:
        cuts = plan.groups.cuts_near(rows, cuts)
    owners = even_bounds(len(cuts) - 1, workers)
    mine = {index: rows[cuts[index] : cuts[index + 1]] for index in range(owners[rank], owners[rank + 1])}
    return [stop - start for start, stop in pairwise(owners)], mine


@dataclass(frozen=True)
class Feed:
    """Turns a `Plan` of rows into batches for one worker, seeded so that they do not depend on the workers."""

    plan: Plan
    transform: Transform | None
    seed: int
    group: Group
    loaders: int = 0
    total_steps: Callable[[int], int] = lambda step: _progress.current.position.total_steps
    generators: UserGenerators = field(default_factory=UserGenerators)
    capacities: Sequence[Capacities] = ()  # that the steps' batches are padded to on their way to a GPU

    def steps(self, numbers: Iterable[int], slices: int) -> Generator[Step, None, None]:
        """The steps with these numbers, loaded ahead of their use. Small ones are gathered several at a time."""
        source, rows = self.plan.source, len(self.plan.rows(0, 0))
        is_store = isinstance(source, StoreSource)
        local = source if isinstance(source, StoreSource) and source.remote is None else None
        size = 1 if local is None else local.batches_at_once(rows)
        planned = (self._plan(number, slices) for number in numbers)
        bursts = iter(lambda: list(islice(planned, size)), [])
        loaded = chain.from_iterable(map(self._gather, bursts)) if is_store else self._read(planned)
        if not has_graphs(self.group.device):  # a transform may enlarge its batches, so then few are held
            return self._prefetch(loaded, self._transform_step, max(size, _BURST) if self.transform is None else _BURST)
        if local is not None and self.transform is None:
            staged = in_threads(lambda burst: self._stage(list(self._gather(burst))), bursts, local.threads_for(rows))
            return prefetched(chain.from_iterable(staged), size)
        return self._prefetch(loaded, lambda step: self._stage([self._transform_step(step)])[0], _STAGED_BURST)

    def without_batches(self, number: int, slices: int) -> Step:
        """A step as if all this worker's slices were rejected."""
        step, _, mine = self._plan(number, slices)
        return step._replace(slices=[Slice(index, len(rows), None) for index, rows in mine.items()])

    def trial_step(self, number: int, parts: Sequence[np.ndarray], batches: Sequence[Any]) -> Step:
        """A step for a check, all of whose slices this worker has: one for each part's rows and batch."""
        epoch = self.plan.position(number)[0]
        slices = [Slice(index, len(rows), batches[index]) for index, rows in enumerate(parts)]
        return Step(number, (epoch, epoch), np.concatenate(parts), [len(slices)], slices)

    def all_slices(self, number: int, slices: int) -> dict[int, np.ndarray]:
        """The rows of a step's slices, of all workers."""
        return _assign_slices(self.plan, self.plan.rows(*self.plan.position(number)), slices, 1, 0)[1]

    def batch_of(self, rows: np.ndarray, step: int, slice_number: int) -> Any:
        """Any rows, loaded in this process as if they were that slice of that step."""
        place = _BatchPosition((step, slice_number), step, self.plan.position(step)[0])
        return self._apply_transform(next(self._fetch([(rows, place)], loaders=0)), place)

    def evaluation_batches(self, numbers: Sequence[int], step: int, epoch: int) -> Generator[Slice, None, None]:
        def place_of(number: int) -> _BatchPosition:
            return _BatchPosition((EVALUATION_STEP, number), step, epoch)

        def finish(fetched: tuple[int, Batch]) -> Slice:
            number, batch = fetched[0], self._apply_transform(fetched[1], place_of(fetched[0]))
            batch = pin_tensors(batch) if self.group.device.type == "cuda" else batch
            return Slice(number, len(self.plan.rows(0, number)), batch)

        wanted = ((self.plan.rows(0, number), place_of(number)) for number in numbers)
        return self._prefetch(zip(numbers, self._fetch(wanted, self.loaders), strict=False), finish, _BURST)

    def _prefetch(self, loaded: Iterator[Any], finish: Callable[[Any], T], burst: int) -> Generator[T, None, None]:
        """Load ahead in a thread, but run the user's code in this one: it may draw from the global generators."""
        if self.plan.source.runs_user_code:
            return (finish(item) for item in loaded)
        if not self._has_users_transform:
            return prefetched(map(finish, loaded), burst)

        def finished_here() -> Generator[T, None, None]:
            with closing(prefetched(loaded, burst)) as ready:
                yield from map(finish, ready)

        return finished_here()

    @cached_property
    def _has_users_transform(self) -> bool:
        return self.transform is not None and not is_jagline_code(self.transform)

    def _plan(self, number: int, slices: int) -> _PlannedStep:
        epoch, batch = self.plan.position(number)
        rows, batches = self.plan.rows(epoch, batch), self.plan.steps_in(epoch)
        shares, mine = _assign_slices(self.plan, rows, slices, self.group.size, self.group.rank)
        step = Step(number, (epoch + batch / batches, epoch + (batch + 1) / batches), rows, shares, [])
        return _PlannedStep(step, epoch, mine)

    def _gather(self, planned: list[_PlannedStep]) -> Iterator[Step]:
        """Load several steps from a store, in one gather."""
        assert isinstance(self.plan.source, StoreSource)
        wanted = [rows for _, _, mine in planned for rows in mine.values()]
        if not wanted:  # short steps may leave this worker no slice
            return self._attach_batches(planned, iter(()))
        shards = self.plan.shard_groups(planned[0].epoch)
        return self._attach_batches(planned, self.plan.source.fetch_many(wanted, shards))

    def _read(self, planned: Iterator[_PlannedStep]) -> Iterator[Step]:
        """Load steps from a Dataset, whose loader processes may be some steps ahead."""
        planned, ahead = tee(planned)
        wanted = (
            (rows, _BatchPosition((step.number, index), step.number, epoch))
            for step, epoch, mine in ahead
            for index, rows in mine.items()
        )
        return self._attach_batches(planned, self._fetch(wanted, self.loaders))

    def _attach_batches(self, planned: Iterable[_PlannedStep], fetched: Iterator[Batch]) -> Iterator[Step]:
        for step, _, mine in planned:
            step.slices.extend([Slice(index, len(rows), next(fetched)) for index, rows in mine.items()])
            yield step

    def _transform_step(self, step: Step) -> Step:
        for place, (index, rows, batch) in enumerate(step.slices if self.transform is not None else ()):
            batch = self._apply_transform(batch, _BatchPosition((step.number, index), step.number, int(step.epochs[0])))
            step.slices[place] = Slice(index, rows, batch)
        return step

    def _stage(self, steps: list[Step]) -> list[Step]:
        """The same steps, with all their batches in one copy to the GPU."""
        batches = [piece.batch for step in steps for piece in step.slices if piece.batch is not None]
        staged = iter(self._stager.stage(batches, self.capacities))
        for step in steps:
            step.slices[:] = [
                piece if piece.batch is None else piece._replace(batch=next(staged)) for piece in step.slices
            ]
        return steps

    @cached_property
    def _stager(self) -> Stager:
        return Stager(self.group.device)

    def _fetch(self, wanted: Iterable[tuple[np.ndarray, _BatchPosition]], loaders: int) -> Iterator[Batch]:
        """A batch for each array of rows."""
        if isinstance(source := self.plan.source, StoreSource):
            return (next(source.fetch_many([rows], self.plan.shard_groups(0))) for rows, _ in wanted)
        seeded = (
            (rows, derive_seed(self.seed, Stream.DATASET, *at.seeded_by), self._position(at)) for rows, at in wanted
        )
        fetch = partial(fetch_seeded, source, self.generators)
        return in_processes(fetch, seeded, loaders, source) if loaders else map(fetch, seeded)

    def _position(self, place: _BatchPosition) -> tuple[int, int, int]:
        return place.step, place.epoch, self.total_steps(place.step)

    def _apply_transform(self, batch: Batch | None, place: _BatchPosition) -> Any:
        if batch is None or self.transform is None:
            return batch
        seed, was_pair = derive_seed(self.seed, Stream.TRANSFORM, *place.seeded_by), isinstance(batch, Pair)
        is_training = place.seeded_by[0] != EVALUATION_STEP
        context = Context(generator_from(seed), step=place.step, epoch=place.epoch, training=is_training)
        if self._has_users_transform:
            seed_globals(seed + 1, _CPU)  # other numbers than those of `context.rng`
            self.generators.seed(seed)
            with _progress.at(*self._position(place)):
                batch = self.transform(batch, context)
        else:
            batch = self.transform(batch, context)
        return Pair(*batch) if was_pair and isinstance(batch, (tuple, list)) and len(batch) == 2 else batch
