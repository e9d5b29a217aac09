"""One training step: this worker's slices forward and backward, one exchange, then the same update on every worker.

Losses, counts, the norm and the decision to skip are `Number`s: floats on a CPU, and tensors on a GPU, where the host
only queues the step and reads its outcome later.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from jagline.cluster._group import Group
from jagline.training._feed import Step
from jagline.training._losses import SlicingError
from jagline.training.step._dense import dense_sum
from jagline.training.step._gradients import (
    Contribution,
    GradientSum,
    NamedLosses,
    NoScaling,
    Totals,
    has_hooks,
    run_slices,
    with_gradient_hooks,
)
from jagline.training.step._graphs import GraphReplayer, can_replay
from jagline.training.step._model_state import Buffers, Slicing
from jagline.training.step._objective import Objective
from jagline.training.step._padding_check import PaddedSteps
from jagline.training.step._parts import StepParts
from jagline.training.step._update import (
    ClosureUpdater,
    DeviceUpdater,
    HostUpdater,
    Outcome,
    TrainedParameters,
    Updater,
    can_update_on_device,
)
from jagline.training.step._whole_batch import WholeBatchSum
from jagline.util._numbers import is_asynchronous


def train_step(buffers: Buffers, sum_gradients: Callable[[Step], Totals], updater: Updater, step: Step) -> Outcome:
    buffers.begin()
    totals = sum_gradients(step)  # `run_slices`, then `GradientSum.reduce` over all workers
    return updater.apply(totals, step)  # the norm, clipping, the decision to skip, and the optimiser


def build_step(parts: StepParts, cleanup: ExitStack) -> Callable[[Step], Outcome]:
    """`train_step` for the parameters that are trained now. It can be used until `cleanup` is closed."""
    job, group, tables, buffers, device = parts.job, parts.group, parts.tables, parts.buffers, parts.group.device
    trained, on_device = TrainedParameters(job, tables), None
    if is_asynchronous(device) and can_update_on_device(job.optimizer, trained):
        on_device = DeviceUpdater(job, trained, buffers, device, parts.loss_scale)
    scaling = (parts.loss_scale if on_device is None else on_device.loss_scale) or NoScaling()
    # Collectives stay out of CUDA graphs, and NCCL can deadlock if those of tables and buckets start out of order.
    overlap = not (device.type == "cuda" and (job.compile or tables.sharded))
    dense = dense_sum(trained.dense, parts.dense_group, exact=job.exact, overlap=overlap)
    cleanup.callback(dense.close)
    gradients = GradientSum(dense, tables, buffers, parts.attributes, group, scaling, parts.stopwatch)

    # A CUDA graph holds the whole step if it can, and otherwise this worker's slices without the exchange and update.
    replays = can_replay(parts)
    replays_all = replays and group.size == 1 and on_device is not None
    own_slices: Callable[[Step], Contribution] = partial(run_slices, parts.objective, gradients)
    graphs: GraphReplayer[Any] | None = None
    if replays and not replays_all:
        own_slices = graphs = GraphReplayer(parts, own_slices, prepare=lambda: None)

    sum_gradients = gradient_sum(parts.slicing, parts.objective, gradients, own_slices)
    if job.is_sliced:
        sum_gradients = with_gradient_hooks(sum_gradients, list(filter(has_hooks, trained.dense)))
    updater: Updater
    if isinstance(job.optimizer, torch.optim.LBFGS):
        sum_gradients = partial(_on_a_copy, sum_gradients)
        updater = ClosureUpdater(job, trained, buffers, device, sum_gradients=sum_gradients)
    else:
        updater = on_device or HostUpdater(job, trained, buffers, device)
    cleanup.callback(updater.close)

    take_step: Callable[[Step], Outcome] = partial(train_step, buffers, sum_gradients, updater)
    if on_device is not None and replays_all:
        graphs = GraphReplayer(parts, take_step, prepare=on_device.refresh_settings)
        take_step = partial(_with_stop_signal, graphs, group)
    if graphs is None or parts.padding is None:
        return take_step
    return PaddedSteps(job, parts.padding, take_step, graphs.disable)


def _with_stop_signal(replay: Callable[[Step], Outcome], group: Group, step: Step) -> Outcome:
    return replay(step)._replace(stop_signal=group.status.stop_signal)


def gradient_sum(
    slicing: Slicing, objective: Objective, gradients: GradientSum, own_slices: Callable[[Step], Contribution]
) -> Callable[[Step], Totals]:
    """Build the function that gives a step's gradients and losses, summed over all slices and workers."""
    attributes = gradients.attributes
    by_slices, whole = NamedLosses(objective, gradients, own_slices), WholeBatchSum(objective, gradients)
    methods: list[Callable[[Step], Totals]] = [whole if name == "whole" else by_slices for name in slicing.methods]

    def try_each_method(step: Step) -> Totals:
        for method in methods[:-1]:
            try:
                return method(step)
            except SlicingError:
                attributes.discard()
        return methods[-1](step)

    def summed(step: Step) -> Totals:
        attributes.begin()
        totals = by_slices(step) if step.is_one_slice else try_each_method(step)
        attributes.commit(totals.attributes)
        return totals

    return summed


def _on_a_copy(sum_gradients: Callable[[Step], Totals], step: Step) -> Totals:
    """Sum the gradients on a copy of the batches: LBFGS needs them again, and a model may edit its input."""
    return sum_gradients(step.copy())
