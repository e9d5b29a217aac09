"""One training step: this worker's slices forward and backward, one exchange, then the same update on every worker.

Losses, counts, the norm and the decision to skip are `Number`s: floats on a CPU, and tensors on a GPU, where the host
only queues the step and reads its outcome later.
"""

import gc
import random
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from jagline.cluster._group import Group
from jagline.loading import _progress
from jagline.loading._batches import StagedBatch
from jagline.runs._layout import LossScale
from jagline.tables._tables import Tables
from jagline.training._feed import Slice, Step
from jagline.training._job import Job
from jagline.training._losses import SlicingError
from jagline.training.objects._watch import Watch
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
from jagline.training.step._model_state import Attributes, Buffers, Slicing
from jagline.training.step._objective import Objective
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
from jagline.util._durations import Stopwatch
from jagline.util._messages import note, say
from jagline.util._numbers import has_graphs, is_asynchronous


@dataclass(frozen=True, kw_only=True)
class StepParts:
    """The objects that a step is built from. They last for the whole job, whatever a hook freezes or adds."""

    job: Job
    objective: Objective
    slicing: Slicing
    buffers: Buffers
    attributes: Attributes
    tables: Tables
    group: Group  # the workers, which serve their rows of split tables while they wait
    dense_group: Group  # the same workers, for dense gradients
    loss_scale: LossScale | None
    stopwatch: Stopwatch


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
    if replays and not replays_all:
        own_slices = GraphReplayer(parts, own_slices, prepare=lambda: None)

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

    take_step = partial(train_step, buffers, sum_gradients, updater)
    if on_device is None or not replays_all:
        return take_step
    graphed = GraphReplayer(parts, take_step, prepare=on_device.refresh_settings)
    return lambda step: graphed(step)._replace(stop_signal=group.status.stop_signal)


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


# --- Finding what a CUDA graph could not repeat. A replay runs the kernels again, but no Python.


@contextmanager
def finding_capture_obstacles(parts: StepParts, step: Step) -> Iterator[list[str]]:
    """Watch one eager step. After the block, the yielded list holds each reason why it must not be captured."""
    found = [
        f"the batch holds {name}, which is not a tensor; leave it out with jl.Batching(columns=...) or a transform"
        for piece in step.slices
        if isinstance(piece.batch, StagedBatch)
        for name in piece.batch.objects
    ]
    python, _progress.current.was_read = PythonState(parts.job), False
    with _watching_for_waits(parts.group.device, found), _watching_host_generators(parts, found):
        yield found
    if change := python.change() or next((f"{name} changes" for name in parts.attributes.changed), None):
        found.append(f"{change} in a step")
    if _progress.current.was_read:
        found.append("the model or the loss reads jl.progress()")


class PythonState:
    """The Python values that the forward pass can reach, which a graph treats as constants. GPU memory may change."""

    def __init__(self, job: Job) -> None:
        self._job, self._watch = job, Watch(job.reach().with_role("step"))
        self._tensors = self._places()

    def change(self) -> str | None:
        for change in self._watch.changes():
            is_on_device = change.in_place and isinstance(change.value, Tensor) and is_asynchronous(change.value.device)
            if not (is_on_device and change.value.data_ptr() == change.old.signature[-1]):
                return f"{change.name} changes"
        now = self._places()
        return next((f"{name} changes" for name in now if now[name] != self._tensors.get(name)), None)

    def _places(self) -> dict[str, tuple[int, bool]]:
        """Where each weight and buffer lies, and whether it is trained."""
        model = self._job.model
        named = (*model.named_parameters(prefix="model"), *model.named_buffers(prefix="model"))
        return {name: (each.data_ptr(), each.requires_grad) for name, each in named if each.layout == torch.strided}


@contextmanager
def _watching_for_waits(device: torch.device, found: list[str]) -> Iterator[None]:
    cuda = torch.get_device_module(device)
    mode = cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        cuda.set_sync_debug_mode(mode or "warn")
        try:
            yield
        finally:
            cuda.set_sync_debug_mode(mode)
    for each in caught:
        if "synchronizing CUDA operation" in str(each.message):
            found.append(
                f"the step waits for the GPU at {Path(each.filename).name}:{each.lineno}, to read or copy a value"
            )
        else:
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)


@contextmanager
def _watching_host_generators(parts: StepParts, found: list[str]) -> Iterator[None]:
    seed, after_seeding = parts.objective.seed, _generator_states()

    def check() -> None:
        if _generator_states() != after_seeding:
            found.append("the model or the loss draws random numbers on the CPU")

    def check_and_seed(step: Step, piece: Slice) -> None:
        nonlocal after_seeding
        check()
        seed(step, piece)
        after_seeding = _generator_states()

    with parts.objective.seeding_with(check_and_seed):
        yield
    check()


def _generator_states() -> tuple[Any, ...]:
    _, keys, *position = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), np.asarray(keys).tobytes(), *position


# --- CUDA graphs. With a replay, the host launches each slice and not each kernel.

T = TypeVar("T")

_WARM_UP, _CAPTURE = 2, 3  # counted over steps of equal shapes; the first compiles and creates state
_MOST_SHAPES = 16  # after this many shapes without a capture, the shapes count as varying


def can_replay(parts: StepParts) -> bool:
    if not parts.job.compile or not has_graphs(parts.group.device):
        return False
    if parts.tables.sharded:
        _report_no_graphs(parts, "lookups in split tables are messages between processes")
    return not parts.tables.sharded


def _report_no_graphs(parts: StepParts, reason: str) -> None:
    (say if parts.group.rank == 0 else note)(f"training without CUDA graphs, since {reason}")


class GraphReplayer(Generic[T]):
    """Calls `work(step)`, or replays it if the step has the shapes that were captured. Every call is a real step.

    A replay returns what the capture returned, whose tensors then hold the new values.
    """

    def __init__(self, parts: StepParts, work: Callable[[Step], T], *, prepare: Callable[[], None]) -> None:
        """`prepare` is the host's work that must precede each replay."""
        self._parts, self._work, self._prepare = parts, work, prepare
        self._cuda = torch.get_device_module(parts.group.device)
        self._stream = self._cuda.Stream(parts.group.device)
        self._seen: Counter[Hashable] = Counter()
        self._captured: _CapturedGraphs[T] | None = None
        self._disabled = False
        self._may_change = parts.job.runs_code_between_steps

    def __call__(self, step: Step) -> T:
        if self._disabled:
            return self._work(step)
        shapes = _shapes_of(step)
        if self._captured is None and step.slices:
            self._seen[shapes] += 1
            if self._seen[shapes] == _WARM_UP:
                return self._warm_up(step)
            if self._seen[shapes] == _CAPTURE:
                self._capture(step)
            elif len(self._seen) > _MOST_SHAPES:
                self._disable_graphs("the shapes of the batches, or Python values in them, vary")
        if self._captured is not None and self._may_change and (change := self._captured.python.change()):
            self._disable_graphs(f"{change} between steps")
        if self._captured is None or shapes != self._captured.shapes:
            return self._work(step)
        self._prepare()
        return self._captured.replay(step)

    def _warm_up(self, step: Step) -> T:
        """Run the step on the capture's stream, so that libraries set that up now, and watch for obstacles."""
        ours, theirs = self._stream, self._cuda.current_stream()
        for piece in step.slices:
            if isinstance(piece.batch, StagedBatch):
                piece.batch.as_bytes().record_stream(ours)
        self._prepare()
        ours.wait_stream(theirs)
        with self._cuda.stream(ours), finding_capture_obstacles(self._parts, step) as obstacles:
            result = self._work(step)
        ours.synchronize()  # so that no memory is in use on two streams
        if obstacles:
            self._disable_graphs(obstacles[0])
        return result

    def _capture(self, step: Step) -> None:
        self._prepare()
        try:
            self._captured = _CapturedGraphs(self._parts, self._work, step, self._stream)
            note(f"from step {step.number}, steps of its shapes are replayed as CUDA graphs")
        except RuntimeError as error:
            self._parts.tables.discard_gradients()
            self._parts.buffers.forget()
            self._disable_graphs(f"the capture failed: {str(error).splitlines()[0]}")

    def _disable_graphs(self, reason: str) -> None:
        self._disabled, self._captured = True, None
        _report_no_graphs(self._parts, reason)


class _CapturedGraphs(Generic[T]):
    """One graph for each forward pass and what follows it, since each needs its seed set first. They share memory."""

    def __init__(self, parts: StepParts, work: Callable[[Step], T], step: Step, stream: torch.cuda.Stream) -> None:
        self.shapes, self._parts = _shapes_of(step), parts
        self._cuda = torch.get_device_module(parts.group.device)
        self._pool = self._cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._seeded: list[Slice] = []  # the slice whose seed each graph needs
        static = step.copy()
        self._inputs = _bytes_of(static)
        gc.collect()  # an older graph that was freed during the capture would break it
        self._cuda.synchronize()
        self._cuda.empty_cache()  # the graphs' memory is apart from torch's cache, and the two may not both fit
        with self._cuda.stream(stream):
            self._result = self._record(work, static)
        self._gradients = [(each, each.grad) for each in parts.job.parameters().values() if each.grad is not None]
        self.python = PythonState(parts.job)

    def replay(self, step: Step) -> T:
        for static, new in zip(self._inputs, _bytes_of(step), strict=True):
            static.copy_(new)
        objective = self._parts.objective
        generator = self._cuda.default_generators[self._parts.group.device.index]
        for number, graph in enumerate(self._graphs):
            if self._seeded:
                generator.manual_seed(objective.seed_of(step, self._seeded[number]))
            graph.replay()
        for weight, gradient in self._gradients:  # a step of other shapes may have put its own there
            weight.grad = gradient
        self._parts.group.status.tick()
        self._parts.stopwatch.lap("device")
        return self._result

    def _record(self, work: Callable[[Step], T], step: Step) -> T:
        def next_graph(step: Step, piece: Slice) -> None:
            if self._seeded:
                self._graphs[-1].capture_end()
                self._begin()
            self._seeded.append(piece._replace(batch=None))

        self._begin()
        try:
            with self._parts.objective.seeding_with(next_graph):
                result = work(step)
            self._graphs[-1].capture_end()
        except BaseException:
            self._abandon()
            raise
        return result

    def _begin(self) -> None:
        self._graphs.append(self._cuda.CUDAGraph())
        self._graphs[-1].capture_begin(self._pool, capture_error_mode="thread_local")  # the loader's threads go on

    def _abandon(self) -> None:
        with suppress(RuntimeError):
            self._graphs[-1].capture_end()
        with suppress(RuntimeError, AttributeError):  # after a broken capture, torch still allocates from its pool
            torch._C._cuda_endAllocateToPool(self._cuda.current_device(), self._pool)
        # And its generator still counts as capturing, until some capture ends well.
        graph = self._cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device=self._parts.group.device)
        graph.capture_end()


def _shapes_of(step: Step) -> Hashable:
    layouts = [(piece.number, piece.rows, piece.batch and piece.batch.layout) for piece in step.slices]
    return len(step.rows), *step.shares, *layouts


def _bytes_of(step: Step) -> list[Tensor]:
    return [piece.batch.as_bytes() for piece in step.slices if piece.batch is not None]
