"""A DataLoader's own sampler, as a function of the seed and the epoch.

The user's sampler is never iterated. Copies of its first state are iterated instead, epoch after epoch as in a plain
loop, so a worker or a resumed run reaches any epoch by replaying those before it.
"""

import io
import math
import operator
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import xxhash
from torch.utils import data

from jagline.loading import _progress
from jagline.loading._progress import Stream, derive_seed, keeping_globals, seed_globals
from jagline.store._columns import offsets_of
from jagline.util._errors import JaglineError

_KEPT_ROWS, _KEPT_EPOCHS = 1 << 22, 64  # loader processes read ahead, and a checkpoint looks back
_LONGEST_EPOCH = 1 << 19  # in rows, unless the dataset or the sampler's `__len__` gives reason to expect more
_ENDLESS = 1 << 27  # a `__len__` above this is a way to say "without end"


class SamplerParts(NamedTuple):
    """The parts of a DataLoader that decide its batches."""

    indices: Any  # the user's `sampler` or `batch_sampler`
    gives_batches: bool
    generator: torch.Generator | None

    @property
    def name(self) -> str:
        inner = self.indices.sampler if type(self.indices) is data.BatchSampler else self.indices
        return type(inner).__name__

    def parts(self) -> Iterator[Any]:
        """The sampler and those that it wraps."""
        part = self.indices
        while part is not None:
            yield part
            part = getattr(part, "sampler", None)


class _Epoch(NamedTuple):
    rows: np.ndarray
    bounds: np.ndarray

    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.rows.tobytes() + self.bounds.tobytes())


class SampledBatches:
    """The batches that a sampler gives in each epoch. It caches a few epochs' row numbers, at 8 bytes each.

    Attributes:
        identity: What a resume compares: the sampler's name, its first epoch, and its attributes that are numbers.
    """

    def __init__(self, sampler: SamplerParts, dataset: Any, batch_size: int | None, drop_last: bool, seed: int) -> None:
        self._sampler, self._dataset, self._seed = sampler, dataset, seed
        self._batch_size, self._drop_last = batch_size, drop_last
        self._first_state = _snapshot_of(sampler, dataset)
        self._digests: list[str] = []  # of each epoch that was drawn so far
        self._starts = [0]  # the first step of each of these epochs, and of the next
        self._kept: dict[int, _Epoch] = {}
        self._copies: list[SamplerParts] = []
        self._next_epoch = self._current_epoch = 0  # of the copies, and of the last call of `rows`
        first = self._epoch(0)
        self.identity = {
            "type": sampler.name,
            "batches": self.steps_in(0),
            "first_rows": first.rows[:8].tolist(),
            "digest": self._digests[0],
            "attributes": {name: value for part in self._copies[0].parts() for name, value in _numbers(part).items()},
        }

    def __getstate__(self) -> dict[str, Any]:
        """Pickle without the cached epochs. A worker draws them again, which shows if its sampler disagrees."""
        return vars(self) | {"_kept": {}, "_copies": []}

    def steps_in(self, epoch: int) -> int:
        if epoch >= len(self._digests):
            self._epoch(epoch)
        return self._starts[epoch + 1] - self._starts[epoch]

    def rows(self, epoch: int, batch: int) -> np.ndarray:
        rows, bounds = self._epoch(epoch)
        return rows[bounds[batch] : bounds[batch + 1]]

    def all_rows(self, epoch: int) -> np.ndarray:
        return self._epoch(epoch).rows

    def check_unchanged(self, epoch: int) -> None:
        """Once an epoch, raise if the user's sampler was changed, since its copies would miss that change."""
        if epoch > self._current_epoch:
            self._current_epoch = epoch
            if self._draw(_snapshot_of(self._sampler, self._dataset).copy(), 0).digest() != self._digests[0]:
                self._refuse(
                    "was changed or used during training, or depends on the model, so a resume could not repeat its "
                    "batches; let it work out each epoch's rows from set_epoch(epoch) or jl.progress().epoch alone"
                )

    def _epoch(self, epoch: int) -> _Epoch:
        if epoch not in self._kept and (not self._copies or epoch < self._next_epoch):
            self._copies, self._next_epoch = [self._first_state.copy(), self._first_state.copy()], 0
            self._kept = {}
        while epoch not in self._kept:
            number = self._next_epoch
            drawn, again = (self._draw(copy, number) for copy in self._copies)
            if number == len(self._digests):
                self._digests.append(drawn.digest())
                self._starts.append(self._starts[-1] + len(drawn.bounds) - 1)
            if not drawn.digest() == again.digest() == self._digests[number]:
                self._refuse(
                    f"gave other rows when epoch {number} was drawn again, so workers and resumes would disagree. "
                    "Give its generator a seed and keep it as an attribute, or draw from the global generators of "
                    "torch, numpy or random, which jagline seeds for each epoch; and do not loop over a set of strings"
                )
            self._kept[number], self._next_epoch = drawn, number + 1
            while len(self._kept) > max(2, min(_KEPT_EPOCHS, _KEPT_ROWS // len(drawn.rows))):
                del self._kept[min(self._kept)]
        return self._kept[epoch]

    def _draw(self, sampler: SamplerParts, epoch: int) -> _Epoch:
        """One pass over a copy of the sampler, as a DataLoader makes it."""
        first_step, total_steps = self._starts[epoch], _UnknownTotal()
        batches = sampler.indices
        if not sampler.gives_batches:
            batches = data.BatchSampler(batches, int(self._batch_size or 1), self._drop_last)
        drawn: list[np.ndarray] = []
        with _seeded_globals(derive_seed(self._seed, Stream.ROW_ORDER, epoch)):
            with _progress.at(first_step, epoch, total_steps):  # type: ignore[arg-type]
                self._set_epoch(sampler, epoch)
                remaining = iter(batches)
            # A DataLoader draws its processes' seed here, from a generator that its sampler may share.
            torch.empty((), dtype=torch.int64).random_(generator=sampler.generator)
            rows, most_rows = 0, max(_LONGEST_EPOCH, 10 * len(self._dataset))
            for step in count(first_step):
                with _progress.at(step, epoch, total_steps):  # type: ignore[arg-type]
                    if (batch := next(remaining, None)) is None:
                        break
                    drawn.append(self._row_numbers(batch))
                    rows += len(drawn[-1])
                    if rows > most_rows and rows > (most_rows := 2 * _stated_length(batches) * rows // len(drawn)):
                        self._refuse(
                            f"has not ended after {rows:,} rows. Let each pass over it end after one epoch, and give "
                            "fit the epochs or steps; if an epoch is really this long, give the sampler a __len__"
                        )
        if not drawn:
            self._refuse(f"gives no batch in epoch {epoch}; each pass over it must give one, also with drop_last")
        return _Epoch(np.concatenate(drawn), offsets_of([len(batch) for batch in drawn]))

    def _set_epoch(self, sampler: SamplerParts, epoch: int) -> None:
        before = _numbers(self._dataset)
        for part in sampler.parts():
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        if not before.items() <= _numbers(self._dataset).items():
            self._refuse(
                "changes the dataset in set_epoch, but an epoch is planned before its rows are read; let the dataset "
                "read jl.progress().epoch itself"
            )

    def _row_numbers(self, batch: Any) -> np.ndarray:
        try:
            rows = np.fromiter(map(operator.index, batch.tolist() if hasattr(batch, "tolist") else batch), np.int64)
        except TypeError:
            rows = np.empty(0, np.int64)
        if not len(rows):
            self._refuse(
                f"gives the batch {batch!r:.80}, where row numbers are needed. Let the dataset take whole numbers, "
                "looking up any other key in a list, and let the sampler give at least one for each batch"
            )
        return rows

    def _refuse(self, reason: str) -> NoReturn:
        self._copies = []  # they may have stopped within an epoch
        raise JaglineError(f"the DataLoader's sampler, {self._sampler.name}, {reason}")


class Snapshot:
    """An object's pickled state, from which copies are made. Parts for which `is_shared` is true are not copied."""

    def __init__(self, value: Any, is_shared: Callable[[Any], bool], pickler: Any = pickle.Pickler) -> None:
        shared: list[Any] = []

        class Pickler(pickler):
            def persistent_id(self, part: Any) -> int | None:
                if not is_shared(part):
                    return None
                shared.append(part)
                return len(shared) - 1

        Pickler(file := io.BytesIO()).dump(value)
        self._pickled, self._shared = file.getvalue(), shared

    def copy(self) -> Any:
        shared = self._shared

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, number: int) -> Any:
                return shared[number]

        return Unpickler(io.BytesIO(self._pickled)).load()


def _snapshot_of(sampler: SamplerParts, dataset: Any) -> Snapshot:
    """The sampler's present state. Its copies share datasets, models and code."""
    datasets = {id(dataset), id(getattr(dataset, "dataset", dataset))}

    def is_shared(part: Any) -> bool:
        if isinstance(part, np.random.SeedSequence) and _is_from_the_system(part.entropy):
            raise JaglineError(
                f"the DataLoader's sampler, {sampler.name}, has a numpy generator without a seed, so a resume "
                "could not repeat its batches; give it a small seed, as in np.random.default_rng(0)"
            )
        return id(part) in datasets or isinstance(part, (type, FunctionType, ModuleType, data.Dataset, torch.nn.Module))

    try:
        return Snapshot(sampler, is_shared)
    except (pickle.PicklingError, TypeError, RuntimeError, NotImplementedError) as error:
        raise JaglineError(
            f"the DataLoader's sampler, {sampler.name}, cannot be copied to replay its epochs: {error}. Give a "
            "list, or an object that makes its iterators and opens its files inside __iter__"
        ) from error


class _UnknownTotal:
    """Stands for `total_steps` while a sampler runs."""

    def _refuse(self, *others: Any) -> NoReturn:
        raise JaglineError(
            "a sampler cannot use jl.progress().total_steps, since that total follows from the sampler's own batches; "
            "use .epoch or .step, and give the sampler the run's length as an argument"
        )

    __index__ = __float__ = __bool__ = __lt__ = __le__ = __gt__ = __ge__ = __add__ = __radd__ = __sub__ = _refuse
    __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = _refuse


def _is_from_the_system(entropy: Any) -> bool:
    """Whether a generator's entropy came from the system: without a seed, numpy takes 128 random bits."""
    return isinstance(entropy, int) and entropy >= 1 << 96


def _numbers(owner: Any) -> dict[str, Any]:
    attributes = getattr(owner, "__dict__", {}).items()
    return {name: value for name, value in attributes if isinstance(value, (int, float)) and abs(value) < math.inf}


def _stated_length(batches: Any) -> int:
    """The number of batches that `__len__` promises, or 0 if there is no believable number."""
    with suppress(TypeError, NotImplementedError, OverflowError):
        if len(batches) * (getattr(batches, "batch_size", None) or 1) <= _ENDLESS:
            return len(batches)
    return 0


@contextmanager
def _seeded_globals(seed: int) -> Iterator[None]:
    """Seed the global generators for the block, and afterwards leave no trace of the sampler."""
    was_read, cpu = _progress.current.was_read, torch.device("cpu")
    try:
        with keeping_globals(cpu):
            seed_globals(seed, cpu)
            yield
    finally:
        _progress.current.was_read = was_read
