"""One training step: this worker's slices forward and backward, one exchange, then the same update on every worker.

Losses, counts, the norm and the decision to skip are `Number`s: floats on a CPU, and tensors on a GPU, where the host
only queues the step and reads its outcome later.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch

from jagline.cluster._group import Group
from jagline.runs._layout import LossScale
from jagline.tables._tables import Tables
from jagline.training._feed import Step
from jagline.training._losses import SlicingError
from jagline.training.step._dense import dense_sum
from jagline.training.step._gradients import (
    Contribution,
    GradientSum,
    NamedLosses,
    SumGradients,
    Totals,
    has_hooks,
    run_slices,
    with_gradient_hooks,
)
from jagline.training.step._graphs import GraphReplayer, report_no_graphs
from jagline.training.step._model_state import Attributes, Buffers, Slicing
from jagline.training.step._objective import Objective
from jagline.training.step._padding_check import PaddedSteps, PaddingCheck
from jagline.training.step._update import DeviceUpdater, HostUpdater, Outcome, TrainedParameters, can_update_on_device
from jagline.training.step._whole_batch import WholeBatchSum
from jagline.util._numbers import has_graphs, is_asynchronous


class StepParts(NamedTuple):
    """The objects that a step is built from. They last for the whole job, whatever a hook freezes or adds."""

    objective: Objective
    slicing: Slicing
    buffers: Buffers
    attributes: Attributes
    tables: Tables
    group: Group  # the workers, which serve their rows of split tables while they wait
    dense_group: Group  # the same workers, for dense gradients
    loss_scale: LossScale | None
    padding: PaddingCheck | None  # if ragged batches may be padded to fixed shapes


def train_step(
    buffers: Buffers, sum_gradients: SumGradients, updater: HostUpdater | DeviceUpdater, step: Step
) -> Outcome:
    buffers.begin()
    totals = sum_gradients(step)  # `run_slices`, then `GradientSum.reduce` over all workers
    return updater.apply(totals, step)  # the norm, clipping, the decision to skip, and the optimiser


def build_step(parts: StepParts, cleanup: ExitStack) -> Callable[[Step], Outcome]:
    """`train_step` for the parameters that are trained now. It can be used until `cleanup` is closed."""
    objective, slicing, buffers, attributes, tables, group, dense_group, loss_scale, padding = parts
    job, device = objective.job, group.device
    trained, on_device = TrainedParameters(job, tables), None
    if is_asynchronous(device) and can_update_on_device(job.optimizer, trained):
        on_device = DeviceUpdater(job, trained, buffers, device, loss_scale)
        cleanup.callback(on_device.close)
    # Collectives stay out of CUDA graphs, and NCCL can deadlock if those of tables and buckets start out of order.
    overlap = not (device.type == "cuda" and (job.compile or tables.sharded))
    dense = dense_sum(trained.dense, dense_group, exact=job.exact, overlap=overlap)
    cleanup.callback(dense.close)
    scale = loss_scale if on_device is None else on_device.loss_scale
    gradients = GradientSum(dense, tables, buffers, attributes, group, objective.stopwatch, scale)

    # A CUDA graph holds the whole step if it can, and otherwise this worker's slices without the exchange and update.
    if (replays := job.compile and has_graphs(device)) and tables.sharded:
        report_no_graphs(group, "lookups in split tables are messages between processes")
        replays = False
    replays_all = replays and group.size == 1 and on_device is not None
    own_slices: Callable[[Step], Contribution] = partial(run_slices, objective, gradients)
    graphs: GraphReplayer[Any] | None = None
    if replays and not replays_all:
        own_slices = graphs = GraphReplayer(objective, gradients, own_slices, prepare=lambda: None)

    sum_gradients = gradient_sum(slicing, objective, gradients, own_slices)
    if job.is_sliced:
        sum_gradients = with_gradient_hooks(sum_gradients, list(filter(has_hooks, trained.dense)))
    if isinstance(job.optimizer, torch.optim.LBFGS):
        sum_gradients = partial(_on_a_copy, sum_gradients)
    updater = on_device or HostUpdater(job, trained, buffers, device, sum_gradients)

    take_step: Callable[[Step], Outcome] = partial(train_step, buffers, sum_gradients, updater)
    if on_device is not None and replays_all:
        graphs = GraphReplayer(objective, gradients, take_step, prepare=on_device.refresh_settings)
        take_step = partial(_with_stop_signal, graphs, group)
    return take_step if graphs is None or padding is None else PaddedSteps(job, padding, take_step, graphs.disable)


def _with_stop_signal(replay: Callable[[Step], Outcome], group: Group, step: Step) -> Outcome:
    return replay(step)._replace(stop_signal=group.status.stop_signal)


def gradient_sum(
    slicing: Slicing, objective: Objective, gradients: GradientSum, own_slices: Callable[[Step], Contribution]
) -> SumGradients:
    """Build the function that gives a step's gradients and losses, summed over all slices and workers."""
    attributes = gradients.attributes
    by_slices, whole = NamedLosses(objective, gradients, own_slices), WholeBatchSum(objective, gradients)
    methods: list[SumGradients] = [whole if name == "whole" else by_slices for name in slicing.methods]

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


def _on_a_copy(sum_gradients: SumGradients, step: Step) -> Totals:
    """Sum the gradients on a copy of the batches: LBFGS needs them again, and a model may edit its input."""
    return sum_gradients(step.copy())
