"""Replaying a step's work on the GPU as CUDA graphs, so that the host launches each slice and not each kernel."""

import gc
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import TYPE_CHECKING, Generic, TypeVar

import torch
from torch import Tensor

from jagline.loading._staging import StagedBatch
from jagline.training._feed import Slice, Step
from jagline.training.step._rehearsal import PythonState, obstacles_in
from jagline.util._messages import note, say
from jagline.util._numbers import has_graphs

if TYPE_CHECKING:
    from jagline.training.step._step import StepParts

T = TypeVar("T")

_REHEARSAL, _CAPTURE = 2, 3  # at which step of the same shapes; the first compiles, and creates state
_MOST_SHAPES = 16  # once this many were seen, and none often enough, they count as varying


def can_replay(parts: "StepParts") -> bool:
    if not parts.job.compile or not has_graphs(parts.group.device):
        return False
    if parts.tables.sharded:
        _say_why_not(parts, "lookups in split tables are messages between processes")
    return not parts.tables.sharded


def _say_why_not(parts: "StepParts", reason: str) -> None:
    (say if parts.group.rank == 0 else note)(f"training without CUDA graphs, since {reason}")


class Graphed(Generic[T]):
    """Calls `work(step)`, or replays it if the step has the shapes that were captured. Every call is a real step.

    A replay returns what the capture returned, whose tensors then hold the new values.
    """

    def __init__(self, parts: "StepParts", work: Callable[[Step], T], *, prepare: Callable[[], None]) -> None:
        """`prepare` is the host's work that must precede each replay."""
        self._parts, self._work, self._prepare = parts, work, prepare
        self._cuda = torch.get_device_module(parts.group.device)
        self._stream = self._cuda.Stream(parts.group.device)
        self._seen: Counter[Hashable] = Counter()
        self._recording: _Recording[T] | None = None
        self._given_up = False
        self._may_change = parts.job.runs_code_between_steps

    def __call__(self, step: Step) -> T:
        if self._given_up:
            return self._work(step)
        shapes = _shapes_of(step)
        if self._recording is None and step.slices:
            self._seen[shapes] += 1
            if self._seen[shapes] == _REHEARSAL:
                return self._rehearse(step)
            if self._seen[shapes] == _CAPTURE:
                self._capture(step)
            elif len(self._seen) > _MOST_SHAPES:
                self._give_up("the shapes of the batches, or Python values in them, vary")
        if self._recording is not None and self._may_change and (change := self._recording.python.change()):
            self._give_up(f"{change} between steps")
        if self._recording is None or shapes != self._recording.shapes:
            return self._work(step)
        self._prepare()
        return self._recording.replay(step)

    def _rehearse(self, step: Step) -> T:
        """Run the step on the capture's stream, so that libraries set that up now, and watch for obstacles."""
        ours, theirs = self._stream, self._cuda.current_stream()
        for piece in step.slices:
            if isinstance(piece.batch, StagedBatch):
                piece.batch.as_bytes().record_stream(ours)
        self._prepare()
        ours.wait_stream(theirs)
        with self._cuda.stream(ours), obstacles_in(self._parts, step) as obstacles:
            result = self._work(step)
        ours.synchronize()  # so that no memory is in use on two streams
        if obstacles:
            self._give_up(obstacles[0])
        return result

    def _capture(self, step: Step) -> None:
        self._prepare()
        try:
            self._recording = _Recording(self._parts, self._work, step, self._stream)
            note(f"from step {step.number}, steps of its shapes are replayed as CUDA graphs")
        except RuntimeError as error:
            self._parts.tables.discard_gradients()
            self._parts.buffers.forget()
            self._give_up(f"the capture failed: {str(error).splitlines()[0]}")

    def _give_up(self, reason: str) -> None:
        self._given_up, self._recording = True, None
        _say_why_not(self._parts, reason)


class _Recording(Generic[T]):
    """A graph for each forward pass and what follows it, since each needs its seed set first. They share memory."""

    def __init__(self, parts: "StepParts", work: Callable[[Step], T], step: Step, stream: torch.cuda.Stream) -> None:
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
        self._parts.watch.lap("device")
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
