"""A pass over a whole set: every row once, in input order, in batches that do not depend on the workers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from jagline.cluster._status import Activity
from jagline.cluster._trees import message
from jagline.loading._batches import columns_of, join, map_tensors, plain, to_device
from jagline.loading._seeds import Stream, derive_seed
from jagline.training._feed import EVALUATION_STEP, Feed, Slice
from jagline.training._forward import Forward, add_hint, call_model
from jagline.training._logged import collecting
from jagline.training._randomness import seed_globals
from jagline.training.evaluation._columns import Columns
from jagline.training.evaluation._metrics import Metric, as_one_process, for_a_trial, scores_of
from jagline.training.evaluation._reading import Probe
from jagline.training.evaluation._rows import (
    OneBatch,
    Shapes,
    check_row_counts,
    counts_in,
    later_axes_of_rows,
    refuse_rows_on_later_axes,
    shapes_of,
)
from jagline.training.evaluation._trace import Trace
from jagline.training.objects._reach import Reach, Role
from jagline.training.objects._rehearsing import unchanged
from jagline.training.step._losses import (
    IGNORED,
    Loss,
    LossReader,
    LossTotals,
    Term,
    add_totals,
    logged_terms,
    mean_logged,
    mean_losses,
)
from jagline.training.step._precision import Precision, autocast
from jagline.util._errors import JaglineError

T = TypeVar("T")


class Evaluated(NamedTuple):
    scores: dict[str, float]
    outputs: Any
    columns: Columns


@message
class _BatchResult(NamedTuple):
    batch_losses: LossTotals
    summaries: Sequence[Any] = ()  # one for each metric
    output: Any = None  # this and the rest only as far as a metric or the caller needs them
    target: Any = None
    batch: Any = None
    counts: Sequence[int] = ()  # see `counts_in`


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
    forward: Forward = call_model
    loss: LossReader | None = None
    metrics: Sequence[Metric] = ()
    target: str = ""
    precision: Precision = "float32"
    keep_outputs: bool = False
    needs_output_per_row: bool = False

    def run(self, step: int = 0, epoch: int = 0) -> Evaluated | None:
        """All workers call this. Worker 0 gets the result, unless a stop was asked for; the others get None."""
        group, count = self.feed.group, self.feed.plan.steps_in(0)
        # A metric with `update` needs every output, so they go to worker 0 in rounds and are never all in memory.
        per_round = group.size if any(metric.needs_each_output for metric in self.metrics) else count
        results = self._begin(step, epoch)
        numbers = range(group.rank, count, group.size)
        with evaluating(self.model), closing(self.feed.evaluation_batches(numbers, step, epoch)) as batches:
            for first in range(0, count, per_round):
                mine = {}
                for number in range(first + group.rank, min(first + per_round, count), group.size):
                    if not group.status.stop_signal:
                        mine[number] = self._apply(next(batches), step, epoch)
                        group.status.tick()
                arrived = {number: result for share in group.gather_object(mine) for number, result in share.items()}
                with group.status.doing(Activity.NO_TIMEOUT):
                    results |= {number: self._add(number, arrived[number], step, epoch) for number in sorted(arrived)}
        if len(results) < count:
            return None
        with group.status.doing(Activity.NO_TIMEOUT):
            return self._combine(results, step, epoch)

    def for_a_trial(self) -> "Evaluator":
        """A copy for the dry run before training, whose calls the user's metric functions do not see."""
        return replace(
            self, metrics=[for_a_trial(metric) if metric.needs_outputs else metric for metric in self.metrics]
        )

    def first_batch(self) -> Evaluated:
        """The scores of the first batch by itself, computed by this worker alone."""
        result = self._one(0, 0, 0)
        with self.feed.group.status.doing(Activity.NO_TIMEOUT):
            return self._combine(self._begin(0, 0) | {0: self._add(0, result, 0, 0)}, 0, 0)

    def loss_of_batch(self, number: int, step: int, epoch: int) -> float | None:
        """The loss of one batch, computed by this worker alone. Past the last batch, `number` wraps round."""
        result = replace(self, metrics=())._one(number % self.feed.plan.steps_in(0), step, epoch)
        return mean_losses(result.batch_losses).get("loss") if result else None

    @cached_property
    def _keeps_outputs(self) -> bool:
        return self.keep_outputs or any(metric.needs_outputs for metric in self.metrics)

    def _begin(self, step: int, epoch: int) -> dict[int, _BatchResult | None]:
        probe = cache(partial(self._leaving_no_trace, self._probe, step, epoch))
        for metric in self.metrics:
            metric.reset(self.loss and self.loss.function, probe)
        return {}

    def reach(self) -> Reach:
        roots: list[tuple[str, Role, Any]] = [("model", "step", self.model), ("forward", "step", self.forward)]
        roots += [("loss", "step", self.loss and self.loss.function)]
        roots += [("data", "data", part) for part in (self.feed.transform, *self.feed.plan.source.user_parts)]
        return Reach(roots, saved_elsewhere=self.model.modules())

    def _leaving_no_trace(self, function: Callable[..., T], *arguments: Any) -> T:
        """For a pass that a plain loop would not make."""
        with unchanged(self.reach()):
            return function(*arguments)

    def _probe(self, step: int, epoch: int) -> Probe:
        """Run the first batch again under a trace. Only worker 0 does so, and no score takes these outputs."""
        feed, trace = replace(self.feed, loaders=0), Trace()
        with closing(feed.evaluation_batches(range(feed.plan.steps_in(0)), step, epoch)) as pieces:
            piece = next(piece for piece in pieces if piece.batch is not None)
        columns = dict(columns_of(piece.batch, self.target))
        target = self._target_getter(piece.number, columns.get(self.target), step, epoch)()
        with evaluating(self.model), trace.recording():
            output, _ = self._forward(piece)
        return Probe(trace, output, target, {name: columns[name] for name in columns if name not in (self.target, "y")})

    def _check_rows(self, results: dict[int, _BatchResult], step: int, epoch: int) -> None:
        """Raise if joining these outputs along their first axis would not give the rows in order."""
        rows = [self.feed.plan.rows(0, number) for number in results]
        batches = [(len(each), shapes_of(result.output)) for each, result in zip(rows, results.values(), strict=True)]
        if len({size for size, _ in batches}) > 1:
            refuse_rows_on_later_axes(batches)
        elif any(later_axes_of_rows(batches)):  # a batch with one more row shows which axis follows the rows
            longer = np.append(rows[0], rows[0][0])
            refuse_rows_on_later_axes(
                [*batches, (len(longer), self._leaving_no_trace(self._shapes_for, longer, step, epoch))]
            )
        if self.needs_output_per_row:
            for (size, shapes), result in zip(batches, results.values(), strict=True):
                check_row_counts(shapes, size, set(result.counts), is_transformed=self.feed.transform is not None)

    def _shapes_for(self, rows: np.ndarray, step: int, epoch: int) -> Shapes:
        feed = replace(self.feed, plan=OneBatch(self.feed.plan, rows))
        with suppress(Exception):  # a model may take only batches of one size
            if result := replace(self, feed=feed, loss=None, metrics=(), keep_outputs=True)._one(0, step, epoch):
                return shapes_of(result.output)
        return {}

    def _one(self, number: int, step: int, epoch: int) -> _BatchResult | None:
        with evaluating(self.model):
            (piece,) = replace(self.feed, loaders=0).evaluation_batches(range(number, number + 1), step, epoch)
            return self._apply(piece, step, epoch)

    def _apply(self, piece: Slice, step: int, epoch: int) -> _BatchResult | None:
        if piece.batch is None:
            return None
        columns = columns_of(piece.batch, self.target)
        target = columns.get(self.target)  # now, since a graph batch moves to the device in place
        whole = dict(columns) if any(metric.needs_batch for metric in self.metrics) else None
        counts = sorted(counts_in(piece.batch)) if self.needs_output_per_row else ()
        output, terms = self._forward(piece)
        losses = {name: Term(total.item(), float(count)) for name, (total, count) in terms.items()}
        if not (self.keep_outputs or self.metrics):
            return _BatchResult(losses)
        if isinstance(output, list) and len(output) != piece.rows and any(map(torch.is_tensor, output)):
            raise JaglineError(
                "a list from the model must have an item for each row; return several outputs as a tuple"
            )
        output, get_target = map_tensors(plain(output), _kept), self._target_getter(piece.number, target, step, epoch)
        summaries = [metric.summarise(output, get_target, self.loss and self.loss.function) for metric in self.metrics]
        if self._keeps_outputs or any(metric.needs_each_output for metric in self.metrics):
            return _BatchResult(losses, summaries, output, target, whole, counts)
        return _BatchResult(losses, summaries)

    def _forward(self, piece: Slice) -> tuple[Any, dict[str, Loss]]:
        device = self.feed.group.device
        seed_globals(seed := derive_seed(self.feed.seed, Stream.MODEL, EVALUATION_STEP, piece.number), device)
        self.feed.generators.seed(seed)
        batch = to_device(piece.batch, device)
        try:
            with collecting() as logged, autocast(self.precision, device):
                output = self.forward(self.model, batch)
                terms = {} if self.loss is None else self.loss.terms(self.loss.call(output, batch), batch, piece.rows)
        except Exception as error:
            add_hint(error, self.forward, batch)
            raise
        return output, terms | logged_terms(logged, piece.rows, device)

    def _target_getter(self, number: int, target: Any, step: int, epoch: int) -> Callable[[], Any]:
        """A target that was not loaded with the batch is read if a metric asks."""
        if target is not None:
            return lambda: target
        return partial(Columns(self.feed, [number], self.target, [], (step, epoch)).__getitem__, self.target)

    def _add(self, number: int, result: _BatchResult | None, step: int, epoch: int) -> _BatchResult | None:
        """Give a batch to the metrics, and return what must be kept of it."""
        if result is None:
            return None
        get_target = self._target_getter(number, result.target, step, epoch)
        with as_one_process():
            for metric, summary in zip(self.metrics, result.summaries, strict=True):
                metric.add(summary, result.output, result.batch, get_target)
        return result._replace(batch=None) if self._keeps_outputs else _BatchResult(result.batch_losses)

    def _combine(self, by_number: dict[int, _BatchResult | None], step: int, epoch: int) -> Evaluated:
        results = {number: result for number, result in by_number.items() if result}
        totals: LossTotals = {}
        for result in results.values():
            add_totals(totals, result.batch_losses)
        if results and self._keeps_outputs:
            self._check_rows(results, step, epoch)
        outputs = join([result.output for result in results.values()], padding=IGNORED) if results else None
        targets = [result.target for result in results.values() if result.target is not None]
        columns = Columns(self.feed, list(results), self.target, targets, (step, epoch))
        with as_one_process():
            scores = scores_of(self.metrics, outputs, columns) if results else {}
        losses = mean_logged(totals) if self.loss is None else mean_losses(totals) or {"loss": float("nan")}
        return Evaluated(scores | {name: mean for name, mean in losses.items() if name not in scores}, outputs, columns)


def _kept(tensor: Tensor) -> Tensor:
    """A copy on the CPU: an output may be a small view of large activations, or of a buffer that the model reuses."""
    half = tensor.is_floating_point() and tensor.dtype.itemsize == 2
    return tensor.detach().to("cpu", torch.float32 if half else tensor.dtype, copy=True)
