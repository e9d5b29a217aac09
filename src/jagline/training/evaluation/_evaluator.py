"""A pass over a whole set: every row once, in input order, in batches that do not depend on the workers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from jagline._errors import JaglineError
from jagline.cluster._status import Activity
from jagline.cluster._trees import message
from jagline.loading._batches import join, map_tensors, to_device
from jagline.loading._gather import StoreSource
from jagline.loading._seeds import Stream, derive_seed
from jagline.training._feed import Feed, Slice
from jagline.training._randomness import seed_globals
from jagline.training.evaluation._metrics import Metric, score
from jagline.training.step._losses import LossReader, LossTotals, Term, add_totals, mean_losses
from jagline.training.step._precision import Precision, autocast


class Evaluated(NamedTuple):
    scores: dict[str, float]
    outputs: Any
    columns: "Columns"


@message
class _BatchResult(NamedTuple):
    batch_losses: LossTotals
    output: Any
    target: Any


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    model: nn.Module
    feed: Feed
    loss: LossReader | None = None
    metrics: Sequence[Metric] = ()
    target: str = ""
    precision: Precision = "float32"
    keep_outputs: bool = False

    def run(self, step: int = 0, epoch: int = 0) -> Evaluated | None:
        """All workers call this. Worker 0 gets the result, unless a stop was asked for; the others get None."""
        group, count = self.feed.group, self.feed.plan.steps_in(0)
        mine = []
        numbers = range(group.rank, count, group.size)
        with evaluating(self.model), closing(self.feed.evaluation_batches(numbers, step, epoch)) as batches:
            for piece in batches:
                if group.status.stop_signal:
                    break
                mine.append(self._apply(piece))
                group.status.tick()
        shares = group.gather_object(mine)
        if sum(map(len, shares)) < count or group.rank:
            return None
        with group.status.doing(Activity.NO_TIMEOUT):
            results = {number: shares[number % group.size][number // group.size] for number in range(count)}
            return self._combine({number: result for number, result in results.items() if result}, step, epoch)

    def loss_of_batch(self, turn: int, step: int, epoch: int) -> float | None:
        """The loss of one batch, computed by this worker alone."""
        number = turn % self.feed.plan.steps_in(0)
        with evaluating(self.model):
            (result,) = map(self._apply, self.feed.evaluation_batches(range(number, number + 1), step, epoch))
        return mean_losses(result.batch_losses).get("loss") if result else None

    def _apply(self, piece: Slice) -> _BatchResult | None:
        if piece.batch is None:
            return None
        device = self.feed.group.device
        seed_globals(derive_seed(self.feed.seed, Stream.MODEL, -1, piece.number), device)
        keep = self.keep_outputs or bool(self.metrics)
        target = piece.batch.get(self.target) if keep and isinstance(piece.batch, Mapping) else None
        batch = to_device(piece.batch, device)
        with autocast(self.precision, device):
            output = self.model(batch)
            terms = {} if self.loss is None else self.loss.terms(self.loss.call(output, batch), piece.rows)
        if keep and isinstance(output, list) and len(output) != piece.rows and any(map(torch.is_tensor, output)):
            raise JaglineError(
                "a list from the model must have an item for each row; return several outputs as a tuple"
            )
        losses = {name: Term(total.item(), float(count)) for name, (total, count) in terms.items()}
        return _BatchResult(losses, map_tensors(output, _kept) if keep else None, target)

    def _combine(self, results: dict[int, _BatchResult], step: int, epoch: int) -> Evaluated:
        totals: LossTotals = {}
        for result in results.values():
            add_totals(totals, result.batch_losses)
        outputs = join([result.output for result in results.values()]) if results else None
        targets = [result.target for result in results.values() if result.target is not None]
        columns = Columns(self.feed, list(results), {self.target: targets} if targets else {}, step, epoch)
        scores = score(self.metrics, outputs, columns, self.target, self.loss and self.loss.function) if results else {}
        losses = {} if self.loss is None else mean_losses(totals) or {"loss": float("nan")}
        return Evaluated(scores | {name: mean for name, mean in losses.items() if name not in scores}, outputs, columns)


def _kept(tensor: Tensor) -> Tensor:
    """A copy on the CPU: an output may be a small view of large activations, or of a buffer that the model reuses."""
    half = tensor.is_floating_point() and tensor.dtype.itemsize == 2
    return tensor.detach().to("cpu", torch.float32 if half else tensor.dtype, copy=True)


class Columns(Mapping[str, Any]):
    """The evaluated rows' columns, read when a metric asks. The target is as the model saw it, after any transform."""

    def __init__(self, feed: Feed, batches: list[int], captured: dict[str, list[Any]], step: int, epoch: int) -> None:
        self._feed, self._batches, self._captured, self._when = feed, batches, captured, (step, epoch)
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
        stored = source.store.schema if isinstance(source, StoreSource) else self._whole_rows.fetch(self.rows[:1])
        return list(dict.fromkeys([*stored, *self._captured]))

    @cached_property
    def _whole_rows(self) -> Any:
        source: Any = self._feed.plan.source
        return type(source)(source.dataset, None, source._target)

    def _read(self, name: str) -> Any:
        plan = self._feed.plan
        if name in self._captured:
            return join(self._captured[name])
        if name in self._names:
            if isinstance(plan.source, StoreSource):
                return StoreSource(plan.source.store, [name]).fetch(self.rows)[name]
            return join([self._whole_rows.fetch(plan.rows(0, number))[name] for number in self._batches])
        parts = []
        if self._feed.transform is not None:  # it draws the same numbers again, so it makes the same column
            pieces = self._feed.evaluation_batches(range(plan.steps_in(0)), *self._when)
            parts = [piece.batch[name] for piece in pieces if piece.batch is not None and name in piece.batch]
        if not parts:
            raise _MissingColumn(f"a metric asked for the column {name!r}; the data has {', '.join(self._names)}")
        return join(parts)


class _MissingColumn(JaglineError, KeyError):
    __str__ = JaglineError.__str__
