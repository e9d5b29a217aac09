"""`predict` and `evaluate`: a model over a whole set, outside training."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import nn

from jagline.cluster._group import Group
from jagline.cluster._rendezvous import DeviceChoice, assign_devices
from jagline.cluster._spawning import launch
from jagline.cluster._status import Status, stop_exception
from jagline.loading import _progress
from jagline.loading._dataset import settings_of
from jagline.loading._gather import open_source
from jagline.loading._groups import has_whole_groups
from jagline.loading._plan import Plan
from jagline.loading._progress import Context, keeping_globals
from jagline.loading._ragged import Ragged
from jagline.tables._embedding import local_tensors
from jagline.training._feed import Feed, Transform, sorts_rows
from jagline.training._losses import Forward, LossReader, call_model, unwrap_loss
from jagline.training._optimizer import require_module
from jagline.training._options import Recovery
from jagline.training._products import fast_products
from jagline.training._spinning import sharing_cores
from jagline.training.evaluation._evaluator import EvaluationResult, Evaluator
from jagline.training.evaluation._metrics import Metrics, as_metrics
from jagline.training.objects._reach import Reach
from jagline.training.objects._saved import with_module_values
from jagline.util._errors import JaglineError
from jagline.util._messages import say

_REJECTED = "the transform rejected a batch, so predict cannot give an output for every row"
_SORTED = "the collate function reorders a batch's rows, and predict gives outputs in input order"
_BATCHES_AT_ONCE = 8
_CPU = torch.device("cpu")


def predict(
    model: nn.Module,
    data: Any,
    *,
    forward: Forward | None = None,
    batch_size: int | None = None,
    transform: Transform | None = None,
    workers: int = 1,
    device: DeviceChoice = "auto",
    batches: bool = False,
) -> Any:
    """The model's outputs for every row, in input order, on the CPU.

    Outputs may be tensors, `Ragged`, lists with an item per row, or dicts and tuples of these. A tensor whose second
    axis differs between batches is padded with -100. No rows give an empty tensor. `batch_size` is by default a
    DataLoader's own, or else 512.

    With `batches`, the result is an iterator of each batch's outputs, which are computed as it advances.
    """
    if batches and workers != 1:
        raise JaglineError("batches=True scores in this process; leave out workers, or take all the outputs at once")
    feed = _feed_of(data, batch_size, transform)
    if not (rows := len(feed.plan.source)):
        return iter(()) if batches else torch.empty(0)
    if (sampler := feed.plan.by_sampler) is not None:
        rows = len(chosen := sampler.all_rows(0))
        if (chosen[1:] <= chosen[:-1]).any():
            raise JaglineError(
                f"predict gives outputs in input order, and the DataLoader's {sampler.identity['type']} takes "
                "rows in another; give a DataLoader with a batch_size and no sampler, over Subset(dataset, indices) "
                "if only some rows are wanted"
            )

    if feed.plan.batch_size != 1 and sorts_rows(feed.plan.source):
        if sampler is not None:
            raise JaglineError(f"{_SORTED}; give a DataLoader with batch_size=1 and no sampler, or do not sort")
        say(f"{_SORTED}, so it scores one row at a time. For speed, do not sort, and pack with enforce_sorted=False")
        feed = _feed_of(data, 1, transform)

    def outputs(evaluated: EvaluationResult) -> Any:
        if len(evaluated.columns.rows) < rows:
            raise JaglineError(_REJECTED)
        if transform is not None and _row_count(evaluated.outputs) < rows:
            _refuse_dropped_rows(feed.plan, transform)
        return evaluated.outputs

    evaluator = _evaluator_of(model, feed, forward, keep_outputs=True, needs_output_per_row=True)
    devices = assign_devices(device, workers)
    return _each_batch(evaluator, devices[0]) if batches else _run(evaluator, devices, outputs)


def _each_batch(evaluator: Evaluator, device: torch.device) -> Iterator[Any]:
    """The caller's code runs between batches, and must find the model's mode and the generators as it left them."""
    feed = replace(evaluator.feed, group=Group(device, Status()))
    evaluator, position = replace(evaluator, feed=feed), position_of(evaluator.model)
    numbers, is_checked = range(feed.plan.steps_in(0)), False
    with _moving_back(evaluator.model), closing(feed.evaluation_batches(numbers, *evaluator.when)) as pieces:
        evaluator.model.to(device)
        for _ in numbers[::_BATCHES_AT_ONCE]:
            with _scoring(evaluator, position):
                found = evaluator.outputs(islice(pieces, _BATCHES_AT_ONCE))
                if any(outputs is None for _, outputs in found):
                    raise JaglineError(_REJECTED)
                if not is_checked and feed.transform and any(_row_count(outputs) < rows for rows, outputs in found):
                    _refuse_dropped_rows(feed.plan, feed.transform)
                    is_checked = True
            yield from (outputs for _, outputs in found)


@contextmanager
def _scoring(evaluator: Evaluator, position: _progress.Position) -> Iterator[None]:
    products = fast_products(evaluator.model, evaluator.feed.plan.batch_size)
    with keeping_globals(evaluator.feed.group.device), sharing_cores(), products, _progress.at(*position):
        yield


@contextmanager
def _moving_back(model: nn.Module) -> Iterator[None]:
    home = next((tensor.device for tensor in local_tensors(model)), _CPU)
    try:
        yield
    finally:
        model.to(home)


def position_of(model: nn.Module) -> _progress.Position:
    """What `jl.progress()` gave when the model, or a part of it, had its present weights."""
    known = (_progress.after_fit[module] for module in model.modules() if module in _progress.after_fit)
    return next(known, _progress.current.position)


def _feed_of(
    data: Any, batch_size: int | None, transform: Transform | None, target: str = "label", loss: Any = None
) -> Feed:
    settings, source = settings_of(data), open_source(data, target=target)
    size = settings.get("batch_size", 512) if batch_size is None else batch_size
    whole_groups = loss is not None and has_whole_groups(source, unwrap_loss(loss))  # only a loss needs them whole
    plan = Plan(source, batch_size=size, in_order=True, whole_groups=whole_groups)
    return Feed(plan, transform, 0, Group(_CPU, Status()), settings.get("loaders", 0))


def _evaluator_of(model: nn.Module, feed: Feed, forward: Forward | None, **options: Any) -> Evaluator:
    require_module(model)
    return Evaluator(model=model, feed=feed, forward=forward or call_model, when=position_of(model)[:2], **options)


def _row_count(tree: Any) -> int:
    """The rows of the longest column."""
    if isinstance(tree, (Mapping, tuple)):
        return max(map(_row_count, tree.values() if isinstance(tree, Mapping) else tree), default=0)
    return len(tree) if isinstance(tree, (Ragged, list)) or getattr(tree, "ndim", 0) > 0 else 0


def _refuse_dropped_rows(plan: Plan, transform: Transform) -> None:
    """Raise if the transform drops rows. It is run again to find out, since a model may also give fewer outputs."""

    def watched(batch: Any, context: Context) -> Any:
        rows, columns = _row_count(batch), batch.items() if isinstance(batch, Mapping) else ()
        kinds = {name: type(column) for name, column in columns if _row_count(column) == rows}
        result = transform(batch, context)
        columns = result.items() if isinstance(result, Mapping) else ()
        # A column of another type, such as a Ragged's values, has rows of another meaning.
        alike = [column for name, column in columns if type(column) is kinds.get(name)]
        if (left := min(map(_row_count, [result, *alike]))) < rows:
            raise JaglineError(
                f"the transform left {left} of a batch's {rows} rows, so the outputs would not line up with the "
                "input; drop rows only when ctx.training is true"
            )
        return result

    feed = Feed(plan, watched, 0, Group(_CPU, Status()))
    deque(feed.evaluation_batches(range(plan.steps_in(0)), 0, 0), maxlen=0)


def evaluate(
    model: nn.Module,
    data: Any,
    *,
    loss: Callable[..., Any] | None = None,
    metrics: Metrics = None,
    target: str = "label",
    forward: Forward | None = None,
    batch_size: int | None = None,
    transform: Transform | None = None,
    workers: int = 1,
    device: DeviceChoice = "auto",
) -> dict[str, float]:
    """The metrics and the loss over the whole set, as `fit` validates."""
    feed = _feed_of(data, batch_size, transform, target, loss)
    if not len(feed.plan.source):
        raise JaglineError("the data to evaluate has no rows")
    if loss is None and not metrics:
        raise JaglineError("evaluate needs a loss or metrics")
    reader = None if loss is None else LossReader(loss, target)
    evaluator = _evaluator_of(model, feed, forward, loss=reader, metrics=as_metrics(metrics), target=target)
    return _run(evaluator, assign_devices(device, workers), lambda evaluated: evaluated.scores)


def _run(evaluator: Evaluator, devices: list[torch.device], result_of: Callable[[EvaluationResult], Any]) -> Any:
    model, feed, loss = evaluator.model, evaluator.feed, evaluator.loss and evaluator.loss.function
    position = position_of(model)

    def work(group: Group) -> tuple[int, Any]:
        for module in (model, loss):
            if isinstance(module, nn.Module):
                module.to(group.device)
        group.status.tick()
        with _scoring(mine := replace(evaluator, feed=replace(feed, group=group)), position):
            evaluated = mine.run()
            stop_signal = max(group.all_gather_object(group.status.stop_signal))
            return stop_signal, None if evaluated is None else result_of(evaluated)

    with _moving_back(model):
        if len(devices) > 1:
            parts = [model.cpu(), evaluator.forward, loss, feed.transform, *feed.plan.source.user_parts]
            parts += [metric.given for metric in evaluator.metrics]
            sent = with_module_values(Reach(("", "step", part) for part in parts), work)
            stop_signal, result = launch(sent, devices, timeout=Recovery.timeout)
        else:
            stop_signal, result = work(Group(devices[0], Status()))
    if stop_signal:
        raise stop_exception(stop_signal)
    return result
