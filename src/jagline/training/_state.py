"""What a worker holds during a job: `TrainState`, the hooks that may change it, and the check for drift."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, is_tensor

from jagline.cluster._group import Group
from jagline.cluster._status import Activity
from jagline.loading import _progress
from jagline.loading._plan import Plan
from jagline.loading._progress import Stream, derive_seed, keeping_globals, seed_globals
from jagline.runs._checkpoints import Checkpoint, optimizer_tensors, plain_settings
from jagline.runs._weights import model_tensors, start_split_tables
from jagline.tables._protocols import row_rule_for, rule_for
from jagline.tables._tables import Tables, check_split_tables
from jagline.training._callbacks import Event, subscribers_of
from jagline.training._feed import Feed, Step
from jagline.training._job import KEPT_LOSS, Job
from jagline.training._optimizer import freeze_unoptimized, set_trainable, trainable_state
from jagline.training._products import fast_products, say_if_precision_is_slow
from jagline.training._rates import rates_for
from jagline.training._spinning import sharing_cores
from jagline.training.objects._reach import Reach
from jagline.training.objects._saved import SavedState, mark_lost, state_of
from jagline.training.objects._watch import UserGenerators, sum_of_bits
from jagline.training.start._resume import Start
from jagline.training.step._capacities import PaddingPlan, plan_padding
from jagline.training.step._gradients import has_hooks
from jagline.training.step._model_state import Attributes, Buffers, Slicing
from jagline.training.step._objective import has_fixed_shapes, objective_for
from jagline.training.step._padding_check import PaddingCheck
from jagline.training.step._slicing_check import choose_slicing, refuse_counting_data
from jagline.training.step._step import StepParts, build_step
from jagline.training.step._update import Outcome
from jagline.util._errors import JaglineError
from jagline.util._machine import keeping_freed_memory, within_limit
from jagline.util._numbers import has_graphs

_CUBLAS = "CUBLAS_WORKSPACE_CONFIG"


class TrainState:
    """One worker's model, optimiser, tables and step function. `group` holds the workers, without the servers."""

    def __init__(self, job: Job, start: Start, tables: Tables, workers: Group) -> None:
        self.job, self.progress, self.tables = job, start.progress, tables
        self.group = tables.group_for(workers)
        self.loss_scale = start.progress.loss_scale if job.precision == "float16" else None
        self.reach, is_shared = job.reach(), job.is_sliced or job.loaders or job.valid_loaders
        self.objects = SavedState(self.reach, has_hooks=bool(job.hooks))
        drawing = self.reach.with_role("step", "data") if job.is_sliced else self.reach.with_role("data")
        self.generators = UserGenerators(drawing if is_shared else ())
        self.rates = rates_for(job)
        self._padding: PaddingPlan | None = None
        if job.compile and has_graphs(workers.device) and not tables.sharded and not has_fixed_shapes(job):
            # Before a checkpoint changes the user's objects, so that a resume finds the same capacities.
            self._padding = plan_padding(job, self.feed(job.train), self.progress.slices)
        saved = {} if start.checkpoint is None else self._restore(start.checkpoint)
        if start.checkpoint is None:
            start_split_tables(job.model, tables, start.weights)
        self.group.all_gather_object(None)  # split tables' owners create their rows now, not in step 0
        self.kept_loss: dict[str, Tensor] = saved.get(KEPT_LOSS, {})
        feed = self.feed(job.train)
        if is_shared:
            refuse_counting_data(job, feed, self.progress.step)
        if "slicing" not in saved and job.is_sliced:  # a resume keeps its choice, to match an unbroken run bit for bit
            mine = choose_slicing(job, feed, tables, self.progress.step)
            saved["slicing"] = self.group.all_gather_object(mine._asdict())[0]
        slicing = Slicing(**saved.get("slicing", {"methods": ["slices"]}))
        self.buffers = Buffers(job.model, workers.device, slicing.added)
        self.attributes = Attributes(self.reach if job.is_sliced else Reach(()), workers.device, slicing)
        objective = objective_for(job, feed, reads_graph=slicing.reads_graph, may_pad=bool(self._padding))
        padding = self._padding and PaddingCheck(job, self._padding, feed, tables, slicing)
        self.stopwatch = objective.stopwatch
        self._parts = StepParts(
            objective, slicing, self.buffers, self.attributes, tables, self.group, workers, self.loss_scale, padding
        )
        self._cleanup = ExitStack()
        self._step: Callable[[Step], Outcome]

    def feed(self, plan: Plan, loaders: int = 0) -> Feed:
        job, capacities = self.job, self._padding.capacities if self._padding else ()
        return Feed(plan, job.transform, job.seed, self.group, loaders, job.length.after, self.generators, capacities)

    def take_step(self, step: Step) -> Outcome:
        return self._step(step)

    def rebuild(self) -> None:
        """Build the step for the parameters that are trained now."""
        self.close()
        check_split_tables(self.job.model, self.job.optimizer, self.job.servers)
        self.tables.reattach()
        self._step = build_step(self._parts, self._cleanup)

    def close(self) -> None:
        self._cleanup.close()

    def to_save(self) -> tuple[Any, dict[str, Tensor]]:
        """All that a checkpoint holds besides the weights and the progress."""
        job, parts = self.job, {"rates": self.rates.state_dict(), "objects": self.objects.state_dict()}
        parts[KEPT_LOSS] = self.kept_loss if self.progress.best else {}
        if self.progress.slices > 1 and not job.is_builtin_recipe():
            parts["slicing"] = self._parts.slicing._asdict()
        if job.hooks:
            parts["trainable"] = trainable_state(job.parameters(), job.optimizer)
            stateful = {number: hook for number, hook in enumerate(job.hooks) if hasattr(hook, "state_dict")}
            parts["hooks"] = {str(number): hook.state_dict() for number, hook in stateful.items()}
        return optimizer_tensors(job.optimizer, {name: part for name, part in parts.items() if part})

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
        return dict(parts)


@contextmanager
def train_state(job: Job, start: Start, everyone: Group) -> Iterator[TrainState | None]:
    """Put the job on its device, at its checkpoint, and afterwards leave the process's settings as they were.

    A server gets None, and does its serving as it leaves the block.
    """
    is_worker = everyone.rank < everyone.size - job.servers
    with ExitStack() as cleanup:
        cleanup.enter_context(_progress.at(start.progress.step, int(start.progress.epochs), start.progress.total_steps))
        cleanup.enter_context(job.restoring_optimizer())
        freeze_unoptimized(job.parameters(), job.optimizer)
        if is_worker:
            _set_up_process(job, everyone.device, cleanup)
        tables = Tables(job.model, job.optimizer, everyone, job.servers, exact=job.exact, frozen_too=bool(job.hooks))
        cleanup.callback(tables.close)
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
    if (threads := within_limit(torch.get_num_threads())) < torch.get_num_threads() or job.exact:
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1 if job.exact else threads)  # their number changes how sums are cut, and so the bits
    if job.exact and device.type != "cpu":
        _use_deterministic_algorithms(cleanup)
    cleanup.enter_context(sharing_cores())
    job.move_to(device)
    if device.type == "cpu":
        say_if_precision_is_slow(job.precision)
        cleanup.enter_context(fast_products(job.model, job.train.batch_size, threads if job.exact else 0))
        cleanup.enter_context(keeping_freed_memory())
    if not job.model.training:  # otherwise parts that the user put in evaluation mode stay so
        job.model.train()


def _use_deterministic_algorithms(restore: ExitStack) -> None:
    if _CUBLAS not in os.environ:
        os.environ[_CUBLAS] = ":4096:8"
        restore.callback(os.environ.pop, _CUBLAS)
    was_lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    was_enabled = torch.are_deterministic_algorithms_enabled()
    restore.callback(torch.use_deterministic_algorithms, was_enabled, warn_only=was_lenient)
    torch.use_deterministic_algorithms(True)
    # The first picks kernels by timing them. The second is a debugging aid, and slow.
    for owner, name in ((torch.backends.cudnn, "benchmark"), (torch.utils.deterministic, "fill_uninitialized_memory")):
        restore.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, False)


# --- Hooks: callbacks that run on every worker, and so may change the model and the optimiser.

_SEED_NUMBERS = {"start": 0, "step": 1, "validation": 2, "end": 3}


class Hooks:
    """Runs a job's hooks, and rebuilds the step's parts whenever they have changed what is trained, or how."""

    def __init__(self, state: TrainState, folder: Path) -> None:
        self._state, self._job, self._folder = state, state.job, folder
        self._built_for = self._signature()
        self._states_checked = False
        self._subscribers = {kind: subscribers_of(state.job.hooks, kind) for kind in _SEED_NUMBERS}

    def run(self, kind: Any, scores: dict[str, float]) -> bool:
        """Returns whether a hook ends the run."""
        has_stopped = bool(self._subscribers[kind]) and self._run(kind, scores)
        if kind == "start":
            self._state.objects.check_rebuilt()
        return has_stopped

    def _run(self, kind: Any, scores: dict[str, float]) -> bool:
        job, state = self._job, self._state
        step = state.progress.step
        event = Event(
            kind=kind, step=step, model=job.model, optimizer=job.optimizer, scores=dict(scores), path=self._folder
        )
        # Each worker's generators were last seeded for a slice of its own, and hooks must draw alike on all of them.
        seed_globals(seed := derive_seed(job.seed, Stream.HOOKS, step, _SEED_NUMBERS[kind]), state.group.device)
        state.generators.seed(seed)
        before = _state_tensors(job)
        with state.group.status.doing(Activity.NO_TIMEOUT), state.rates.open_to_hooks(), state.objects.open_to_hooks():
            for hook in self._subscribers[kind]:
                hook(event)
        if kind == "step" and not self._states_checked:
            self._states_checked = True
            for hook in (each for each in job.hooks if hasattr(each, "state_dict")):
                state_of(f"the hook {type(hook).__name__}", hook)  # raises now, and not at the first checkpoint
        if (now := self._signature()) != self._built_for or _state_tensors(job).keys() != before.keys():
            # This raises if a hook left a parameter that cannot be trained or saved.
            trainable_state(job.parameters(), job.optimizer)
            state.rebuild()
            self._built_for = now
        return event._stopped

    def _signature(self) -> list[Any]:
        """Everything that a built step treats as fixed: frozen and hooked parameters, groups, and update rules."""
        optimizer = self._job.optimizer
        flags = [(id(each), each.requires_grad, has_hooks(each)) for each in self._job.parameters().values()]
        groups = [
            (id(group), list(map(id, group["params"])), rule_for(optimizer, group), row_rule_for(optimizer, group))
            for group in optimizer.param_groups
        ]
        return [*flags, *groups]


def _state_tensors(job: Job) -> dict[int, Any]:
    """The optimiser's state tensors by `id`. A GPU step holds them, so it is rebuilt if a hook replaces them."""
    return {id(value): value for state in job.optimizer.state.values() for value in state.values() if is_tensor(value)}


@contextmanager
def validation_weights(job: Job) -> Iterator[None]:
    """In the block, the model has the weights to validate and keep, such as a hook's moving average."""
    with ExitStack() as stack:
        for hook in job.hooks:
            if hasattr(hook, "validating"):
                stack.enter_context(hook.validating(job.model))
        for optimizer in job.schedule_free_optimizers:
            optimizer.eval()
            stack.callback(optimizer.train)
        yield


# --- Checking that the workers still have one model and one optimiser.

DRIFTED = "the workers have drifted apart"

_ROUNDING = 1e-5  # of a tensor's norm; unlike processors or thread counts may round an update differently
_CHUNK = 1 << 22


def check_drift(job: Job, group: Group, step: int) -> None:
    """Raise, on every worker, if their weights or optimiser settings differ. All workers must call this."""
    if group.size == 1:
        return
    settings = {
        f"{name} of the optimiser's group {number}": json.dumps(value, default=lambda number: number.tolist())
        for number, each in enumerate(job.optimizer.param_groups)
        for name, value in plain_settings(each).items()
    }
    with group.status.doing(Activity.NO_TIMEOUT):
        tensors = {name: tensor.detach() for name, tensor in model_tensors(job.model).items() if not tensor.is_meta}
        sums = [sum_of_bits(tensor) for tensor in tensors.values()]
        digests = dict(zip(tensors, torch.stack(sums).tolist(), strict=True)) if sums else {}
    first, *others = group.all_gather_object(settings | digests)
    for rank, theirs in enumerate(others, 1):
        differing = [name for name in first | theirs if first.get(name) != theirs.get(name)]
        if differing and not job.exact and all(name in tensors for name in differing) and first.keys() == theirs.keys():
            differing = list(_beyond_rounding({name: tensors[name] for name in differing}, group, rank))
        for name in differing:
            values = f" ({first.get(name)} and {theirs.get(name)})" if name in settings else ""
            raise JaglineError(
                f"{DRIFTED}: at step {step}, {name} differs between workers 0 and {rank}{values}. The likely cause: "
                f"{_cause(job, is_setting=name in settings)}"
            )


def _beyond_rounding(tensors: dict[str, Tensor], group: Group, rank: int) -> Iterator[str]:
    with group.status.doing(Activity.NO_TIMEOUT):
        mine = {name: _sum_and_norm(tensor) for name, tensor in tensors.items()}
    everyones = group.all_gather_object(mine)
    for name, (total, norm) in everyones[0].items():
        their_total, their_norm = everyones[rank][name]
        if not max(abs(total - their_total), abs(norm - their_norm)) <= _ROUNDING * norm:
            yield name


def _sum_and_norm(tensor: Tensor) -> tuple[Any, float]:
    total = squares = 0.0
    for chunk in tensor.reshape(-1).split(_CHUNK):
        values = (chunk.abs() if chunk.is_complex() else chunk).cpu().double()
        total, squares = total + float(values.sum()), squares + float(values.square().sum())
    return total, squares**0.5


def _cause(job: Job, *, is_setting: bool) -> str:
    causes = []
    if job.callbacks:
        causes.append(
            "a callback changed it, and callbacks run on worker 0 alone; pass that function in hooks=, or a torch "
            "scheduler as schedule=jl.Scheduler(...)"
        )
    if job.hooks:
        causes.append("a hook changed it by something that workers do not share, such as the clock or a file")
    if not is_setting or not causes:
        causes.append(
            "the model or the loss changes it in place, from the rows that it sees; keep such a value in a buffer, and "
            "change that without .data"
        )
    return "; or else ".join(causes)
