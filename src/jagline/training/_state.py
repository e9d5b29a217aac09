"""`TrainState`: all that a worker holds for the length of a job."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from torch import Tensor

from jagline.cluster._group import Group
from jagline.loading import _progress
from jagline.loading._plan import Plan
from jagline.runs._checkpoints import Checkpoint, optimizer_tensors
from jagline.runs._weights import start_split_tables
from jagline.tables._tables import Tables, check_split_tables
from jagline.training._exact import exact_kernels
from jagline.training._feed import Feed, Step
from jagline.training._job import Job
from jagline.training._randomness import keeping_globals
from jagline.training._rates import rates_for
from jagline.training._spinning import sharing_cores
from jagline.training._stopwatch import Stopwatch
from jagline.training._trainable import freeze_the_rest, restoring_afterwards, set_trainable, trainable
from jagline.training.objects._generators import OwnGenerators
from jagline.training.objects._reach import Reach
from jagline.training.objects._saved import SavedState, mark_lost
from jagline.training.start._resume import Start
from jagline.training.step._attributes import Attributes
from jagline.training.step._buffers import Buffers
from jagline.training.step._compiled import objective_for
from jagline.training.step._results import Outcome
from jagline.training.step._slicing import Slicing
from jagline.training.step._step import StepParts, build_step
from jagline.training.step._trial import choose_slicing, refuse_counting_data
from jagline.util._cores import within_limit


class TrainState:
    """`group` has the workers, without the servers."""

    def __init__(self, job: Job, start: Start, tables: Tables, workers: Group) -> None:
        self.job, self.progress, self.tables = job, start.progress, tables
        self.group, self.watch = tables.group_for(workers), Stopwatch()
        self.loss_scale = start.progress.loss_scale if job.precision == "float16" else None
        self.reach, is_shared = job.reach(), job.is_cut or job.loaders or job.valid_loaders
        self.objects = SavedState(self.reach, has_hooks=bool(job.hooks))
        drawing = self.reach.with_role("step", "data") if job.is_cut else self.reach.with_role("data")
        self.generators = OwnGenerators(drawing if is_shared else ())
        self.rates = rates_for(job)
        saved = {} if start.checkpoint is None else self._restore(start.checkpoint)
        if start.checkpoint is None:
            start_split_tables(job.model, tables, start.weights)
        self.group.all_gather_object(None)  # the owners make their rows now, and not within the first step
        if is_shared:
            refuse_counting_data(job, self.feed(job.train), self.progress.step)
        slicing = self._slicing(saved.get("slicing"))
        self.buffers = Buffers(job.model, workers.device, slicing.added)
        self.attributes = Attributes(self.reach if job.is_cut else Reach(()), workers.device, slicing)
        self._parts = StepParts(
            job=job,
            objective=objective_for(job, self.group, self.watch, self.generators, reads_graph=slicing.reads_graph),
            slicing=slicing,
            buffers=self.buffers,
            attributes=self.attributes,
            tables=tables,
            group=self.group,
            dense_group=workers,
            loss_scale=self.loss_scale,
            watch=self.watch,
        )
        self._cleanup = ExitStack()
        self._step: Callable[[Step], Outcome]

    def feed(self, plan: Plan, loaders: int = 0) -> Feed:
        job = self.job
        return Feed(plan, job.transform, job.seed, self.group, loaders, job.length.after, self.generators)

    def take_step(self, step: Step) -> Outcome:
        return self._step(step)

    def rebuild(self) -> None:
        """Build the step for the parameters that are trained now."""
        self.close()
        check_split_tables(self.job.model, self.job.optimizer, self.job.servers)
        self.tables.follow_freezing()
        self._step = build_step(self._parts, self._cleanup)

    def close(self) -> None:
        self._cleanup.close()

    def to_save(self) -> tuple[Any, dict[str, Tensor]]:
        """All that a checkpoint holds besides the weights and the progress."""
        job, parts = self.job, {"rates": self.rates.state_dict(), "objects": self.objects.state_dict()}
        if self.progress.slices > 1 and not job.is_shipped():
            parts["slicing"] = self._parts.slicing._asdict()
        if job.hooks:
            parts["trainable"] = trainable(job.parameters(), job.optimizer)
            stateful = {number: hook for number, hook in enumerate(job.hooks) if hasattr(hook, "state_dict")}
            parts["hooks"] = {str(number): hook.state_dict() for number, hook in stateful.items()}
        return optimizer_tensors(job.optimizer, {name: part for name, part in parts.items() if part})

    def _slicing(self, saved: dict[str, Any] | None) -> Slicing:
        """A resume cuts its steps as before, so that its bits are those of an unbroken run."""
        if saved is not None or not self.job.is_cut:
            return Slicing(**saved or {"methods": ["slices"]})
        mine = choose_slicing(self.job, self.feed(self.job.train), self.tables, self.progress.step)
        return Slicing(**self.group.all_gather_object(mine._asdict())[0])

    def _restore(self, checkpoint: Checkpoint) -> dict[str, Any]:
        job, parts = self.job, checkpoint.parts()
        mark_lost(self.reach, parts.get("objects", {}))
        if "trainable" in parts:
            set_trainable(job.parameters(), job.optimizer, parts["trainable"])
        if "rates" in parts:  # first, since a scheduler may then set the rates
            self.rates.load_state_dict(parts["rates"])
        checkpoint.restore(job.model, job.optimizer, self.tables)
        self.objects.load_state_dict(parts.get("objects", {}), self.group.device)
        for number, state in parts.get("hooks", {}).items():
            job.hooks[int(number)].load_state_dict(state)
        return parts


@contextmanager
def train_state(job: Job, start: Start, everyone: Group) -> Iterator[TrainState | None]:
    """Put the job on its device, at its checkpoint, and afterwards leave the process's settings as they were.

    A server gets None, and does its serving as it leaves the block.
    """
    is_worker = everyone.rank < everyone.size - job.servers
    with ExitStack() as cleanup:
        cleanup.enter_context(_progress.at(start.progress.step, int(start.progress.epochs), start.progress.total_steps))
        cleanup.enter_context(
            restoring_afterwards(job.parameters(), job.optimizer, settings=bool(job.schedule or job.hooks))
        )
        freeze_the_rest(job.parameters(), job.optimizer)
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
