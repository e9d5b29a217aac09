"""`TrainState`: the parts of a step, built in each worker for the length of a job."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from torch import Tensor

from jagline._cores import within_limit
from jagline._numbers import is_asynchronous
from jagline.cluster._group import Group
from jagline.runs._checkpoints import Checkpoint, optimizer_tensors
from jagline.runs._weights import start_split_tables
from jagline.tables._tables import Tables, check_split_tables
from jagline.training._exact import exact_kernels
from jagline.training._feed import Step
from jagline.training._job import Job
from jagline.training._randomness import keeping_globals
from jagline.training._rates import rates_for
from jagline.training._spinning import sharing_cores
from jagline.training._stopwatch import Stopwatch
from jagline.training._trainable import freeze_the_rest, restoring_afterwards, set_trainable, trainable
from jagline.training.start._resume import Start
from jagline.training.step._buffers import Buffers
from jagline.training.step._compiled import objective_for
from jagline.training.step._dense import dense_sum
from jagline.training.step._device_update import DeviceUpdater, can_update_on_device
from jagline.training.step._gradients import GradientSum, Totals
from jagline.training.step._named_losses import NamedLosses
from jagline.training.step._precision import NoScaling
from jagline.training.step._update import ClosureUpdater, HostUpdater, Trained, Updater
from jagline.training.step._whole_batch import WholeBatchSum


class TrainState:
    """`group` has the workers, without the servers."""

    def __init__(self, job: Job, start: Start, tables: Tables, workers: Group) -> None:
        self.job, self.progress, self.tables, self._workers = job, start.progress, tables, workers
        self.group, self.watch = tables.group_for(workers), Stopwatch()
        self.loss_scale = start.progress.loss_scale if job.precision == "float16" else None
        self.rates = rates_for(job)
        if start.checkpoint is not None:
            self._restore(start.checkpoint)
        else:
            start_split_tables(job.model, tables, start.weights)
        self.group.all_gather_object(None)  # the owners make their rows now, and not within the first step
        self.buffers = Buffers(job.model, workers.device, warns=workers.rank == 0)
        self.objective = objective_for(job, self.group, self.watch)
        self._parts = ExitStack()

    def rebuild(self) -> None:
        """Make the parts that depend on which parameters are trained."""
        self.close()
        job, group, tables, buffers, device = self.job, self.group, self.tables, self.buffers, self.group.device
        check_split_tables(job.model, job.optimizer, job.servers)
        tables.follow_freezing()
        trained, on_device = Trained(job, tables), None
        if is_asynchronous(device) and can_update_on_device(job.optimizer, trained):
            on_device = DeviceUpdater(job, trained, buffers, device, self.loss_scale)
        scaling = (self.loss_scale if on_device is None else on_device.loss_scale) or NoScaling()
        # Collectives stay out of CUDA graphs, and NCCL can deadlock if those of tables and buckets start out of order.
        overlap = not (device.type == "cuda" and (job.compile or tables.sharded))
        dense = dense_sum(trained.dense, self._workers, exact=job.exact, overlap=overlap)
        self._parts.callback(dense.close)
        gradients = GradientSum(dense, tables, buffers, group, scaling, self.watch)
        self.named_losses = NamedLosses(self.objective, gradients, buffers, group)
        self.sum_gradients: Callable[[Step], Totals] = self.named_losses
        if self.objective.loss.is_whole:
            self.sum_gradients = WholeBatchSum(self.named_losses, self.objective, gradients, buffers, group)
        self.updater: Updater
        if isinstance(job.optimizer, torch.optim.LBFGS):
            self.updater = closure = ClosureUpdater(job, trained, buffers, device, sum_gradients=self.sum_gradients)
            self.sum_gradients = closure.sum_gradients
        else:
            self.updater = on_device or HostUpdater(job, trained, buffers, device)
        self._parts.callback(self.updater.close)

    def close(self) -> None:
        self._parts.close()

    def to_save(self) -> tuple[Any, dict[str, Tensor]]:
        """All that a checkpoint holds besides the weights and the progress."""
        job, parts = self.job, {"rates": self.rates.state_dict()}
        if job.hooks:
            parts["trainable"] = trainable(job.model, job.optimizer)
            stateful = {number: hook for number, hook in enumerate(job.hooks) if hasattr(hook, "state_dict")}
            parts["hooks"] = {str(number): hook.state_dict() for number, hook in stateful.items()}
        return optimizer_tensors(job.optimizer, {name: part for name, part in parts.items() if part})

    def _restore(self, checkpoint: Checkpoint) -> None:
        job, parts = self.job, checkpoint.parts()
        if "trainable" in parts:
            set_trainable(job.model, job.optimizer, parts["trainable"])
        if "rates" in parts:  # first, since a scheduler may then set the rates
            self.rates.load_state_dict(parts["rates"])
        checkpoint.restore(job.model, job.optimizer, self.tables)
        for number, state in parts.get("hooks", {}).items():
            job.hooks[int(number)].load_state_dict(state)


@contextmanager
def train_state(job: Job, start: Start, everyone: Group) -> Iterator[TrainState | None]:
    """Put the job on its device, at its checkpoint, and afterwards leave the process's settings as they were.

    A server gets None, and does its serving as it leaves the block.
    """
    is_worker = everyone.rank < everyone.size - job.servers
    with ExitStack() as cleanup:
        cleanup.enter_context(restoring_afterwards(job.model, job.optimizer, settings=bool(job.schedule or job.hooks)))
        freeze_the_rest(job.model, job.optimizer)
        if is_worker:
            _set_up_process(job, everyone.device, cleanup)
        tables = cleanup.enter_context(
            closing(
                Tables(job.model, job.optimizer, everyone, job.servers, exact=job.exact, frozen_too=bool(job.hooks))
            )
        )
        workers = everyone.subgroup(everyone.size - job.servers) if tables.sharded else everyone
        state = None if workers is None else cleanup.enter_context(closing(TrainState(job, start, tables, workers)))
        if state is not None:
            state.rebuild()
        yield state
        tables.serve_until_finished()


def _set_up_process(job: Job, device: torch.device, cleanup: ExitStack) -> None:
    cleanup.enter_context(keeping_globals(device))
    cleanup.enter_context(torch.enable_grad())
    if device.type == "cuda":
        cleanup.enter_context(torch.cuda.device(device))
    if (threads := within_limit(torch.get_num_threads())) < torch.get_num_threads():
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
    if job.exact:
        cleanup.enter_context(exact_kernels(device))
    cleanup.enter_context(sharing_cores())
    job.move_to(device)
    if not job.model.training:  # otherwise parts that the user put in evaluation mode stay so
        job.model.train()
