"""`TrainState`: the parts of a step, built in each worker for the length of a job."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from jagline._numbers import is_asynchronous
from jagline.cluster._group import Group
from jagline.runs._progress import LossScale, Progress
from jagline.runs._weights import start_split_tables
from jagline.tables._tables import Tables
from jagline.training._exact import exact_kernels
from jagline.training._feed import Step
from jagline.training._job import Job
from jagline.training._randomness import keeping_globals
from jagline.training._stopwatch import Stopwatch
from jagline.training.start._resume import Start
from jagline.training.step._buffers import Buffers
from jagline.training.step._compiled import objective_for
from jagline.training.step._dense import dense_sum
from jagline.training.step._device_update import DeviceUpdater, can_update_on_device
from jagline.training.step._gradients import GradientSum, Totals
from jagline.training.step._named_losses import NamedLosses
from jagline.training.step._objective import Objective
from jagline.training.step._precision import NoScaling
from jagline.training.step._update import ClosureUpdater, HostUpdater, Trained, Updater


@dataclass(frozen=True, kw_only=True)
class TrainState:
    job: Job
    progress: Progress
    group: Group  # the workers, without the servers
    tables: Tables
    buffers: Buffers
    objective: Objective
    named_losses: NamedLosses
    sum_gradients: Callable[[Step], Totals]
    updater: Updater
    loss_scale: LossScale | None
    set_rates: Callable[[int | None], None]
    watch: Stopwatch


@contextmanager
def train_state(job: Job, start: Start, everyone: Group) -> Iterator[TrainState | None]:
    """Put the job on its device, at its checkpoint, and afterwards leave the process's settings as they were.

    A server gets None, and does its serving as it leaves the block.
    """
    is_worker = everyone.rank < everyone.size - job.servers
    with ExitStack() as cleanup:
        cleanup.enter_context(_training_only_what_the_optimizer_has(job))
        if is_worker:
            _set_up_process(job, everyone.device, cleanup)
        tables = cleanup.enter_context(
            closing(Tables(job.model, job.optimizer, everyone, job.servers, exact=job.exact))
        )
        workers = everyone.subgroup(everyone.size - job.servers) if tables.sharded else everyone
        yield None if workers is None else _build(job, start, tables, workers, cleanup)
        tables.serve_until_finished()


def _set_up_process(job: Job, device: torch.device, cleanup: ExitStack) -> None:
    cleanup.enter_context(keeping_globals(device))
    cleanup.enter_context(torch.enable_grad())
    if device.type == "cuda":
        cleanup.enter_context(torch.cuda.device(device))
    if job.exact:
        cleanup.enter_context(exact_kernels(device))
    job.move_to(device)
    if not job.model.training:  # otherwise parts that the user put in evaluation mode stay so
        job.model.train()


def _build(job: Job, start: Start, tables: Tables, workers: Group, cleanup: ExitStack) -> TrainState:
    device, group, watch = workers.device, tables.group_for(workers), Stopwatch()
    set_rates = _rate_setter(job)
    cleanup.callback(set_rates, None)
    if start.checkpoint is not None:
        start.checkpoint.restore(job.model, job.optimizer, tables)
    else:
        start_split_tables(job.model, tables, start.weights)
    group.all_gather_object(None)  # the owners make their rows now, and not within the first step

    trained, buffers = Trained(job, tables), Buffers(job.model, device)
    loss_scale = start.progress.loss_scale if job.precision == "float16" else None
    on_device = None
    if is_asynchronous(device) and can_update_on_device(job.optimizer, trained):
        on_device = DeviceUpdater(job, trained, buffers, device, loss_scale)
    scaling = (loss_scale if on_device is None else on_device.loss_scale) or NoScaling()
    # Collectives stay out of CUDA graphs, and NCCL can deadlock if those of tables and buckets start out of order.
    overlap = not (device.type == "cuda" and (job.compile or tables.sharded))
    dense = cleanup.enter_context(closing(dense_sum(trained.dense, workers, exact=job.exact, overlap=overlap)))
    objective = objective_for(job, group, watch)
    named_losses = NamedLosses(objective, GradientSum(dense, tables, buffers, group, scaling, watch), buffers, group)
    sum_gradients: Callable[[Step], Totals] = named_losses
    updater: Updater
    if isinstance(job.optimizer, torch.optim.LBFGS):
        updater = closure = ClosureUpdater(job, trained, buffers, device, sum_gradients=named_losses)
        sum_gradients = closure.sum_gradients
    else:
        updater = on_device or HostUpdater(job, trained, buffers, device)
    cleanup.callback(updater.close)
    return TrainState(
        job=job,
        progress=start.progress,
        group=group,
        tables=tables,
        buffers=buffers,
        objective=objective,
        named_losses=named_losses,
        sum_gradients=sum_gradients,
        updater=updater,
        loss_scale=loss_scale,
        set_rates=set_rates,
        watch=watch,
    )


@contextmanager
def _training_only_what_the_optimizer_has(job: Job) -> Iterator[None]:
    held = {id(parameter) for group in job.optimizer.param_groups for parameter in group["params"]}
    others: list[Tensor] = [each for each in job.model.parameters() if each.requires_grad and id(each) not in held]
    job.optimizer.zero_grad()
    try:
        for parameter in others:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in others:
            parameter.requires_grad_(True)
        job.optimizer.zero_grad()


def _rate_setter(job: Job) -> Callable[[int | None], None]:
    """A function that sets the schedule's rates for a step, or for None the ones that the optimiser was given."""
    rates = [group.get("lr") for group in job.optimizer.param_groups]

    def set_rates(step: int | None) -> None:
        if job.schedule is not None:
            factor = 1.0 if step is None else float(job.schedule(step, job.length.after(step)))
            for group, rate in zip(job.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate and rate * factor

    return set_rates
