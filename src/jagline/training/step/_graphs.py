"""Replaying steps as CUDA graphs. With a replay, the host launches each slice and not each kernel."""

import gc
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from jagline.loading._staging import StagedBatch
from jagline.training._feed import Slice, Step
from jagline.training.step._capacities import MOST_LAYOUTS
from jagline.training.step._obstacles import PythonState, finding_capture_obstacles
from jagline.training.step._parts import StepParts
from jagline.util._messages import note, say
from jagline.util._numbers import has_graphs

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
        # Steps of all shapes share their memory, since each step's results are used up before the next.
        self._pool = self._cuda.graph_pool_handle()
        self._seen: Counter[Hashable] = Counter()
        self._captured: dict[Hashable, _CapturedGraphs[T]] = {}
        self._python: PythonState | None = None  # at the first capture
        self._disabled = False
        self._may_change = parts.job.runs_code_between_steps

    def __call__(self, step: Step) -> T:
        if self._python is not None and self._may_change and (change := self._python.change()):
            self.disable(f"{change} between steps")
        batches = [piece.batch for piece in step.slices if piece.batch is not None]
        if self._disabled or any(batch.is_outlier for batch in batches):
            return self._work(step)
        shapes, most = _shapes_of(step), MOST_LAYOUTS if any(batch.layout.capacities for batch in batches) else 1
        if shapes not in self._captured and len(self._captured) < most and step.slices:
            self._seen[shapes] += 1
            if self._seen[shapes] == _WARM_UP:
                return self._warm_up(step)
            if self._seen[shapes] == _CAPTURE:
                self._capture(step, shapes)
            elif len(self._seen) > _MOST_SHAPES and not self._captured:
                self.disable("the shapes of the batches, or Python values in them, vary")
        if shapes not in self._captured:
            return self._work(step)
        self._prepare()
        return self._captured[shapes].replay(step)

    def disable(self, reason: str) -> None:
        if not self._disabled:
            self._disabled, self._captured, self._python = True, {}, None
            _report_no_graphs(self._parts, reason)

    def _warm_up(self, step: Step) -> T:
        """Run the step on the capture's stream, so that libraries set that up now, and watch for obstacles."""
        ours, theirs = self._stream, self._cuda.current_stream()
        for piece in step.slices:
            if isinstance(piece.batch, StagedBatch):
                piece.batch.as_bytes().record_stream(ours)
        self._prepare()
        ours.wait_stream(theirs)
        parts = self._parts
        watching = finding_capture_obstacles(parts.job, parts.group.device, parts.objective, step)
        with self._cuda.stream(ours), watching as obstacles:
            result = self._work(step)
        ours.synchronize()  # so that no memory is in use on two streams
        if obstacles := obstacles + [f"{name} changes in a step" for name in parts.attributes.changed]:
            self.disable(obstacles[0])
        return result

    def _capture(self, step: Step, shapes: Hashable) -> None:
        self._prepare()
        try:
            self._captured[shapes] = _CapturedGraphs(self._parts, self._work, step, self._stream, self._pool)
            self._python = self._python or PythonState(self._parts.job)
            note(f"from step {step.number}, steps of its shapes are replayed as CUDA graphs")
        except RuntimeError as error:
            self._parts.tables.discard_gradients()
            self._parts.buffers.forget()
            self.disable(f"the capture failed: {str(error).splitlines()[0]}")


class _CapturedGraphs(Generic[T]):
    """One graph for each forward pass and what follows it, since each needs its seed set first. They share memory."""

    def __init__(
        self, parts: StepParts, work: Callable[[Step], T], step: Step, stream: torch.cuda.Stream, pool: Any
    ) -> None:
        self._parts, self._pool = parts, pool
        self._cuda = torch.get_device_module(parts.group.device)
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
