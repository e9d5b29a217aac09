"""Replaying steps as CUDA graphs. With a replay, the host launches each slice and not each kernel."""

import gc
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from jagline.cluster._group import Group
from jagline.loading._staging import StagedBatch
from jagline.training._feed import Slice, Step
from jagline.training.step._capacities import MOST_LAYOUTS
from jagline.training.step._gradients import GradientSum
from jagline.training.step._objective import Objective
from jagline.training.step._obstacles import PythonState, finding_capture_obstacles
from jagline.util._messages import note, say

T = TypeVar("T")

_WARM_UP, _CAPTURE = 2, 3  # counted over steps of equal shapes; the first compiles and creates state
_MOST_SHAPES = 16  # after this many shapes without a capture, the shapes count as varying


def report_no_graphs(group: Group, reason: str) -> None:
    (say if group.rank == 0 else note)(f"training without CUDA graphs, since {reason}")


class _Capture(NamedTuple):
    graphs: list[torch.cuda.CUDAGraph]  # one for each forward pass and what follows it, since each needs its seed set
    seeded: list[Slice]  # the slice whose seed each graph needs
    inputs: list[Tensor]  # where the graphs read their batches
    gradients: list[tuple[Tensor, Tensor]]  # each weight, and where the graphs write its gradient
    result: Any


class GraphReplayer(Generic[T]):
    """Calls `work(step)`, or replays it if the step has the shapes that were captured. Every call is a real step.

    A replay returns what the capture returned, whose tensors then hold the new values.
    """

    def __init__(
        self, objective: Objective, gradients: GradientSum, work: Callable[[Step], T], prepare: Callable[[], None]
    ) -> None:
        """`prepare` is the host's work that must precede each replay."""
        self._objective, self._gradients, self._work, self._prepare = objective, gradients, work, prepare
        self._job, self._group = objective.job, gradients.group
        self._cuda = torch.get_device_module(self._group.device)
        self._stream = self._cuda.Stream(self._group.device)
        # Steps of all shapes share their memory, since each step's results are used up before the next.
        self._pool = self._cuda.graph_pool_handle()
        self._seen: Counter[Hashable] = Counter()
        self._captured: dict[Hashable, _Capture] = {}
        self._python: PythonState | None = None  # at the first capture
        self._disabled = False
        self._may_change = self._job.runs_code_between_steps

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
        return self._replay(self._captured[shapes], step)

    def disable(self, reason: str) -> None:
        if not self._disabled:
            self._disabled, self._captured, self._python = True, {}, None
            report_no_graphs(self._group, reason)

    def _warm_up(self, step: Step) -> T:
        """Run the step on the capture's stream, so that libraries set that up now, and watch for obstacles."""
        ours, theirs = self._stream, self._cuda.current_stream()
        for piece in step.slices:
            if isinstance(piece.batch, StagedBatch):
                piece.batch.as_bytes().record_stream(ours)
        self._prepare()
        ours.wait_stream(theirs)
        with self._cuda.stream(ours), finding_capture_obstacles(self._objective, step) as obstacles:
            result = self._work(step)
        ours.synchronize()  # so that no memory is in use on two streams
        if obstacles := obstacles + [f"{name} changes in a step" for name in self._gradients.attributes.changed]:
            self.disable(obstacles[0])
        return result

    def _capture(self, step: Step, shapes: Hashable) -> None:
        self._prepare()
        try:
            static = step.copy()
            gc.collect()  # an older graph that was freed during the capture would break it
            self._cuda.synchronize()
            self._cuda.empty_cache()  # the graphs' memory is apart from torch's cache, and the two may not both fit
            with self._cuda.stream(self._stream):
                self._captured[shapes] = self._record(static)
            self._python = self._python or PythonState(self._job)
            note(f"from step {step.number}, steps of its shapes are replayed as CUDA graphs")
        except RuntimeError as error:
            self._gradients.tables.discard_gradients()
            self._gradients.buffers.forget()
            self.disable(f"the capture failed: {str(error).splitlines()[0]}")

    def _record(self, step: Step) -> _Capture:
        graphs: list[torch.cuda.CUDAGraph] = []
        seeded: list[Slice] = []
        inputs = _bytes_of(step)

        def begin() -> None:
            graphs.append(self._cuda.CUDAGraph())
            graphs[-1].capture_begin(self._pool, capture_error_mode="thread_local")  # the loader's threads go on

        def next_graph(step: Step, piece: Slice) -> None:
            if seeded:
                graphs[-1].capture_end()
                begin()
            seeded.append(piece._replace(batch=None))

        begin()
        try:
            with self._objective.seeding_with(next_graph):
                result = self._work(step)
            graphs[-1].capture_end()
        except BaseException:
            self._abandon(graphs[-1])
            raise
        gradients = [(each, each.grad) for each in self._job.parameters().values() if each.grad is not None]
        return _Capture(graphs, seeded, inputs, gradients, result)

    def _replay(self, capture: _Capture, step: Step) -> T:
        for static, new in zip(capture.inputs, _bytes_of(step), strict=True):
            static.copy_(new)
        generator = self._cuda.default_generators[self._group.device.index]
        for number, graph in enumerate(capture.graphs):
            if capture.seeded:
                generator.manual_seed(self._objective.seed_of(step, capture.seeded[number]))
            graph.replay()
        for weight, gradient in capture.gradients:  # a step of other shapes may have put its own there
            weight.grad = gradient
        self._group.status.tick()
        self._gradients.stopwatch.lap("device")
        return capture.result

    def _abandon(self, broken: torch.cuda.CUDAGraph) -> None:
        with suppress(RuntimeError):
            broken.capture_end()
        with suppress(RuntimeError, AttributeError):  # after a broken capture, torch still allocates from its pool
            torch._C._cuda_endAllocateToPool(self._cuda.current_device(), self._pool)
        # And its generator still counts as capturing, until some capture ends well.
        graph = self._cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device=self._group.device)
        graph.capture_end()


def _shapes_of(step: Step) -> Hashable:
    layouts = [(piece.number, piece.rows, piece.batch and piece.batch.layout) for piece in step.slices]
    return len(step.rows), *step.shares, *layouts


def _bytes_of(step: Step) -> list[Tensor]:
    return [piece.batch.as_bytes() for piece in step.slices if piece.batch is not None]
