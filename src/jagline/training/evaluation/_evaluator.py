"""Evaluating a whole set: every row once, in input order, in batches that do not depend on the workers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor, nn

from jagline.cluster._group import message
from jagline.cluster._status import Activity
from jagline.loading._batches import columns_of, join, joinable_outputs, map_tensors, to_device
from jagline.loading._gather import StoreSource
from jagline.loading._plan import Plan
from jagline.loading._progress import Stream, derive_seed, seed_globals
from jagline.loading._ragged import Ragged
from jagline.training._feed import EVALUATION_STEP, Feed, Slice, sorts_rows
from jagline.training._losses import (
    IGNORED,
    Forward,
    Loss,
    LossReader,
    LossTotals,
    Precision,
    Term,
    add_hint,
    add_totals,
    autocast,
    call_model,
    collecting_logs,
    logged_terms,
    mean_logged,
    mean_losses,
)
from jagline.training.evaluation._metrics import Metric, dry_run_copy, hiding_process_group, scores_of
from jagline.training.evaluation._outputs import Probe, Trace
from jagline.training.objects._reach import Reach, ReachRole
from jagline.training.objects._watch import undoing_changes
from jagline.util._errors import JaglineError
from jagline.util._files import replacing

# --- The columns that a metric function is given.


class MetricColumns(Mapping[str, Any]):
    """The evaluated rows' columns, read when a metric asks. The target is as the model saw it, after any transform."""

    def __init__(self, feed: Feed, batches: list[int], target: str, targets: list[Any], when: tuple[int, int]) -> None:
        """`batches` are batch numbers, `targets` their targets if they were loaded, and `when` is (step, epoch)."""
        self._feed, self._batches, self._target, self._when = feed, batches, target, when
        self._captured = {target: targets} if targets else {}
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
        stored = source.store.schema if isinstance(source, StoreSource) else self._fetch(self.rows[:1])
        return list(dict.fromkeys([*stored, *self._captured]))

    @cached_property
    def _whole_rows(self) -> Any:
        source: Any = self._feed.plan.source
        return source.with_all_columns()

    def _fetch(self, rows: np.ndarray) -> Mapping[str, Any]:
        return columns_of(self._whole_rows.fetch(rows), self._target)

    def _read(self, name: str) -> Any:
        plan = self._feed.plan
        if name in self._captured:
            return join(self._captured[name], padding=IGNORED)
        if name in self._names:
            if isinstance(plan.source, StoreSource):
                return StoreSource(plan.source.store, [name]).fetch(self.rows)[name]
            return join([self._fetch(plan.rows(0, number))[name] for number in self._batches], padding=IGNORED)
        parts = []
        if self._feed.transform is not None:  # the transform is seeded alike, so it makes the same column again
            pieces = self._feed.evaluation_batches(self._batches, *self._when)
            parts = [found[name] for piece in pieces if name in (found := columns_of(piece.batch, self._target))]
        if not parts:
            raise _MissingColumn(f"a metric asked for the column {name!r}; the data has {', '.join(self._names)}")
        return join(parts, padding=IGNORED)


class _ListOfOutputs(JaglineError):
    """The model returned its heads as a list, which would be taken for rows."""


class _MissingColumn(JaglineError, KeyError):
    __str__ = JaglineError.__str__


# --- Checks that outputs have their rows on the first axis, along which batches are joined.

Shapes = dict[str, tuple[int, ...]]


class OneBatch(Plan):
    """A plan over the same data, whose every batch is these rows."""

    def __init__(self, plan: Plan, rows: np.ndarray) -> None:
        vars(self).update(vars(plan))
        self._only = rows

    def rows(self, epoch: int, batch: int) -> np.ndarray:
        return self._only


def shapes_of(tree: Any, name: str = "output") -> Shapes:
    """The shape of each part by its name, such as `output['logits']`. A Ragged or a list has only its rows."""
    if isinstance(tree, (Mapping, tuple)):
        parts = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
        return {inner: shape for key, part in parts for inner, shape in shapes_of(part, f"{name}[{key!r}]").items()}
    if isinstance(tree, Tensor):
        return {name: tuple(tree.shape)}
    return {name: (len(tree),)} if isinstance(tree, (Ragged, list)) else {}


def later_axes_of_rows(batches: list[tuple[int, Shapes]]) -> Iterator[tuple[str, int]]:
    """Each (output name, axis > 0) whose size equals the batch's rows in every one of these (rows, shapes) pairs."""
    for name, first in batches[0][1].items():
        for axis in range(1, len(first)):
            if all(shapes.get(name, ())[axis : axis + 1] == (rows,) for rows, shapes in batches):
                yield name, axis


def refuse_rows_on_later_axes(batches: list[tuple[int, Shapes]]) -> None:
    """Raise for a time-major output. The batches must differ in size, or a layer's width could pass for the rows."""
    for name, axis in later_axes_of_rows(batches):
        if any(shapes[name][0] != rows for rows, shapes in batches):
            raise JaglineError(
                f"{name} has its rows on axis {axis}, as a time-major model's does, and batches are joined along axis "
                f"0; pass a forward function that returns it as {name}.movedim({axis}, 0), or leaves it out"
            )


def counts_in(batch: Any) -> set[int]:
    """The numbers of things that a batch holds: its rows, its list columns' entries, a graph's nodes and edges."""
    if isinstance(batch, Ragged):
        return {len(batch)} | counts_in(batch.values)
    if isinstance(batch, Tensor):
        return set(batch.shape[:1])
    if isinstance(batch, (list, tuple)):
        is_text = bool(batch) and isinstance(batch[0], (str, bytes))
        return {len(batch)} if is_text else {count for part in batch for count in counts_in(part)}
    of_graph = {count for name in ("num_nodes", "num_edges") if isinstance(count := getattr(batch, name, None), int)}
    return of_graph.union(*map(counts_in, columns_of(batch, "y").values()))


def check_row_counts(shapes: Shapes, rows: int, counts: set[int], *, is_transformed: bool) -> None:
    """Raise unless each output has one result for each row, or matches another of the batch's `counts`.

    A transform that builds something other than rows, such as a graph, decides what is predicted and is not checked. A
    scalar beside other outputs, such as a loss, is allowed.
    """
    if is_transformed and not counts <= {rows}:
        return
    for name, shape in shapes.items():
        if (shape[0] not in {rows, *counts}) if shape else (rows > 1 and len(shapes) == 1):
            raise JaglineError(
                f"{name} has the shape {shape} for a batch of {rows} rows, and predict gives one result for each row; "
                "pass a forward function that returns the rows on axis 0: reshape or transpose it, or use a jl.Ragged "
                "for rows of different lengths"
            )


# --- The evaluation loop.


class EvaluationResult(NamedTuple):
    scores: dict[str, float]
    outputs: Any
    columns: MetricColumns


@message
class _BatchResult(NamedTuple):
    batch_losses: LossTotals
    summaries: Sequence[Any] = ()  # one for each metric
    output: Any = None  # this field and those below are set only if a metric or the caller needs them
    target: Any = None
    batch: Any = None
    counts: Sequence[int] = ()  # see `counts_in`


@contextmanager
def eval_mode(model: nn.Module, loss: LossReader | None = None) -> Iterator[None]:
    parts = [model, *([loss.function] if loss and isinstance(loss.function, nn.Module) else [])]
    modes = [(module, module.training) for part in parts for module in part.modules()]
    for part in parts:
        part.eval()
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
    when: tuple[int, int] = (0, 0)  # the step and the epoch, for `jl.progress()` and a transform's context

    def run(self) -> EvaluationResult | None:
        """All workers call this. Worker 0 gets the result, unless a stop was asked for; the others get None."""
        group, count = self.feed.group, self.feed.plan.steps_in(0)
        # A metric with `update` needs every output, so they go to worker 0 in rounds and are never all in memory.
        per_round = group.size if any(metric.needs_each_output for metric in self.metrics) else count
        results: dict[int, _BatchResult | None] = {}
        self._reset_metrics()
        numbers = range(group.rank, count, group.size)
        with eval_mode(self.model, self.loss), closing(self.feed.evaluation_batches(numbers, *self.when)) as batches:
            for first in range(0, count, per_round):
                mine = {}
                for number in range(first + group.rank, min(first + per_round, count), group.size):
                    if not group.status.stop_signal:
                        mine[number] = self._apply(next(batches))
                        group.status.tick()
                arrived = {number: result for share in group.gather_object(mine) for number, result in share.items()}
                with group.status.doing(Activity.NO_TIMEOUT):
                    results |= {number: self._add(number, arrived[number]) for number in sorted(arrived)}
        if len(results) < count:
            return None
        with group.status.doing(Activity.NO_TIMEOUT):
            return self._combine(results)

    def outputs(self, pieces: Iterable[Slice]) -> list[tuple[int, Any]]:
        """For some batches, each one's rows and outputs, computed by this worker alone. A rejected one has None."""
        with eval_mode(self.model, self.loss):
            found = [(piece.number, piece.rows, self._apply(piece)) for piece in pieces]
        if results := {number: result for number, _, result in found if result}:
            self._check_rows(results)
        return [(rows, result and result.output) for _, rows, result in found]

    def dry_run_copy(self) -> "Evaluator":
        """A copy for the dry run before training, whose calls the user's metric functions do not see."""
        return replace(self, metrics=[dry_run_copy(each) if each.needs_outputs else each for each in self.metrics])

    def first_batch(self) -> EvaluationResult:
        """The scores of the first batch by itself, computed by this worker alone."""
        self._reset_metrics()
        result = self._evaluate_batch(0)
        with self.feed.group.status.doing(Activity.NO_TIMEOUT):
            return self._combine({0: self._add(0, result)})

    def loss_of_batch(self, number: int) -> float | None:
        """The loss of one batch, computed by this worker alone. Past the last batch, `number` wraps round."""
        result = replace(self, metrics=())._evaluate_batch(number % self.feed.plan.steps_in(0))
        return mean_losses(result.batch_losses).get("loss") if result else None

    @cached_property
    def _keeps_outputs(self) -> bool:
        return self.keep_outputs or any(metric.needs_outputs for metric in self.metrics)

    def _reset_metrics(self) -> None:
        probe = cache(self._probe)
        for metric in self.metrics:
            metric.reset(self.loss and self.loss.function, probe)

    def reach(self) -> Reach:
        """What the evaluation's code can reach. Passes that a plain loop would not make must leave it unchanged."""
        roots: list[tuple[str, ReachRole, Any]] = [("model", "step", self.model), ("forward", "step", self.forward)]
        roots += [("loss", "step", self.loss and self.loss.function)]
        roots += [("data", "data", part) for part in (self.feed.transform, *self.feed.plan.source.user_parts)]
        return Reach(roots, saved_elsewhere=self.model.modules())

    def _probe(self) -> Probe:
        """Run the first batch again under a trace. Only worker 0 does so, and no score takes these outputs."""
        feed, trace = replace(self.feed, loaders=0), Trace()
        with undoing_changes(self.reach()):
            with closing(feed.evaluation_batches(range(feed.plan.steps_in(0)), *self.when)) as pieces:
                piece = next(piece for piece in pieces if piece.batch is not None)
            columns = dict(columns_of(piece.batch, self.target))
            target = self._target_getter(piece.number, columns.get(self.target))()
            with eval_mode(self.model, self.loss), trace.recording():
                output, _ = self._forward(piece)
            others = {name: column for name, column in columns.items() if name not in (self.target, "y")}
            return Probe(trace, output, target, others)

    def _check_rows(self, results: dict[int, _BatchResult]) -> None:
        """Raise if joining these outputs along their first axis would not give the rows in order."""
        rows = [self.feed.plan.rows(0, number) for number in results]
        batches = [(len(each), shapes_of(result.output)) for each, result in zip(rows, results.values(), strict=True)]
        if len({size for size, _ in batches}) > 1:
            refuse_rows_on_later_axes(batches)
        elif any(later_axes_of_rows(batches)) or isinstance(next(iter(results.values())).output, list):
            # A batch with one more row shows what follows the rows.
            longer = np.append(rows[0], rows[0][0])
            refuse_rows_on_later_axes([*batches, (len(longer), self._shapes_for(longer))])
        if self.needs_output_per_row:
            for (size, shapes), result in zip(batches, results.values(), strict=True):
                check_row_counts(shapes, size, set(result.counts), is_transformed=self.feed.transform is not None)

    def _shapes_for(self, rows: np.ndarray) -> Shapes:
        feed = replace(self.feed, plan=OneBatch(self.feed.plan, rows))
        try:
            with undoing_changes(self.reach()):
                result = replace(self, feed=feed, loss=None, metrics=(), keep_outputs=True)._evaluate_batch(0)
        except _ListOfOutputs:
            raise
        except Exception:  # a model may take only batches of one size
            return {}
        return shapes_of(result and result.output)

    def _evaluate_batch(self, number: int) -> _BatchResult | None:
        with eval_mode(self.model, self.loss):
            (piece,) = replace(self.feed, loaders=0).evaluation_batches(range(number, number + 1), *self.when)
            return self._apply(piece)

    def _apply(self, piece: Slice) -> _BatchResult | None:
        if piece.batch is None:
            return None
        columns = columns_of(piece.batch, self.target)
        target = columns.get(self.target)  # taken now, since a graph batch moves to the device in place
        whole = dict(columns) if any(metric.needs_batch for metric in self.metrics) else None
        counts = sorted(counts_in(piece.batch)) if self.needs_output_per_row else ()
        output, terms = self._forward(piece)
        losses = {name: Term(total.item(), float(count)) for name, (total, count) in terms.items()}
        if not (self.keep_outputs or self.metrics):
            return _BatchResult(losses)
        if isinstance(output, list) and len(output) != piece.rows and any(map(torch.is_tensor, output)):
            raise _ListOfOutputs(
                "a list from the model must have an item for each row; return several outputs as a tuple"
            )
        output, get_target = map_tensors(joinable_outputs(output), _cpu_copy), self._target_getter(piece.number, target)
        summaries = [metric.summarise(output, get_target) for metric in self.metrics]
        if self._keeps_outputs or any(metric.needs_each_output for metric in self.metrics):
            return _BatchResult(losses, summaries, output, target, whole, counts)
        return _BatchResult(losses, summaries)

    def _forward(self, piece: Slice) -> tuple[Any, dict[str, Loss]]:
        device = self.feed.group.device
        seed_globals(seed := derive_seed(self.feed.seed, Stream.MODEL, EVALUATION_STEP, piece.number), device)
        self.feed.generators.seed(seed)
        batch = to_device(piece.batch, device)
        try:
            with collecting_logs() as logged, autocast(self.precision, device):
                output = self.forward(self.model, batch)
                terms = {} if self.loss is None else self.loss.terms(self.loss.call(output, batch), batch, piece.rows)
        except Exception as error:
            add_hint(error, self.forward, batch)
            raise
        return output, terms | logged_terms(logged, piece.rows, device)

    def _target_getter(self, number: int, target: Any) -> Callable[[], Any]:
        """A function that returns the batch's target, reading it from the data if it was not loaded with the batch."""
        if target is not None:
            return lambda: target
        return partial(MetricColumns(self.feed, [number], self.target, [], self.when).__getitem__, self.target)

    def _add(self, number: int, result: _BatchResult | None) -> _BatchResult | None:
        """Give a batch's result to the metrics, and return the part of it that must be kept."""
        if result is None:
            return None
        get_target = self._target_getter(number, result.target)
        with hiding_process_group():
            for metric, summary in zip(self.metrics, result.summaries, strict=True):
                metric.add(summary, result.output, result.batch, get_target)
        return result._replace(batch=None) if self._keeps_outputs else _BatchResult(result.batch_losses)

    def _combine(self, by_number: dict[int, _BatchResult | None]) -> EvaluationResult:
        results = {number: result for number, result in by_number.items() if result}
        totals: LossTotals = {}
        for result in results.values():
            add_totals(totals, result.batch_losses)
        if results and self._keeps_outputs:
            self._check_rows(results)
        outputs = join([result.output for result in results.values()], padding=IGNORED) if results else None
        targets = [result.target for result in results.values() if result.target is not None]
        columns = MetricColumns(self.feed, list(results), self.target, targets, self.when)
        with hiding_process_group():
            scores = scores_of(self.metrics, outputs, columns) if results else {}
        losses = mean_logged(totals) if self.loss is None else mean_losses(totals) or {"loss": float("nan")}
        scores |= {name: mean for name, mean in losses.items() if name not in scores}
        return EvaluationResult(scores, outputs, columns)


def _cpu_copy(tensor: Tensor) -> Tensor:
    """A copy on the CPU: an output may be a small view of large activations, or of a buffer that the model reuses."""
    half = tensor.is_floating_point() and tensor.dtype.itemsize == 2
    return tensor.detach().to("cpu", torch.float32 if half else tensor.dtype, copy=True)


# --- Writing a validation's outputs to Parquet.


def write_predictions(path: Path, evaluated: EvaluationResult, target: str) -> None:
    """Write the outputs. Row numbers, `id` and the target are added where they have one value for each output."""
    outputs = dict(_output_columns("output", evaluated.outputs))
    columns = evaluated.columns
    known = {} if sorts_rows(columns._feed.plan.source) else {"row": pa.array(columns.rows)}
    known |= {name: _array(columns[name]) for name in ("id", target) if name in list(columns)}
    length = len(next(iter(outputs.values()), columns.rows))
    table = pa.table({name: array for name, array in (known | outputs).items() if len(array) == length})
    if columns._feed.plan.groups is not None and "row" in table.schema.names:  # whose rows were brought together
        table = table.sort_by("row")
    with replacing(path) as partial:
        pq.write_table(table, partial)


def _output_columns(name: str, tree: Any) -> Iterator[tuple[str, pa.Array]]:
    if isinstance(tree, (Mapping, tuple)):
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _output_columns(f"{name}_{key}", value)
    elif tree is not None:
        yield name, _array(tree)


def _array(values: Any) -> pa.Array:
    if isinstance(values, Ragged):
        return pa.LargeListArray.from_arrays(values.offsets.numpy(), _array(values.values))
    if isinstance(values, Tensor) and values.ndim > 1:
        return pa.FixedSizeListArray.from_arrays(_array(values.flatten(0, 1)), values.shape[1])
    return pa.array(values.numpy() if isinstance(values, Tensor) else values)
