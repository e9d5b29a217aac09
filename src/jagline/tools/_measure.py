"""What each process of a benchmark runs, and the raw numbers that it brings back."""

import itertools
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from jagline._files import replacing
from jagline.cluster._group import Group
from jagline.loading._batches import to_device
from jagline.loading._ragged import Ragged
from jagline.training._evaluation import evaluating
from jagline.training._feed import Feed, Step
from jagline.training._job import Job
from jagline.training._loss import LossReader, Totals, add_totals, mean_losses
from jagline.training._precision import autocast
from jagline.training._resume import Start
from jagline.training._step import Stepper
from jagline.training._stopwatch import STEP_PHASES, Stopwatch
from jagline.training._workplace import Workplace, workplace

Mode = Literal["train", "loader", "model", "inference"]

_HELD_STEPS = 8  # the model alone runs on this many batches, in turn
_LOSS_STEPS = 10  # the final loss is the mean of the last steps
_PROFILED_STEPS = 5


@dataclass
class Measured:
    """One worker's numbers. `rows` and `ends` have an item for each measured step; `ends` is in seconds."""

    first_step_at: float = 0.0
    rows: list[int] = field(default_factory=list)
    ends: list[float] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    entries: int = 0
    padded_entries: int = 0
    loss: float | None = None


def measure(job: Job, start: Start, mode: Mode, warmup: int, profile: Path | None, everyone: Group) -> list[Any]:
    """For process 0, each process's (numbers or None for a server, peak memory in bytes)."""
    with workplace(job, start, everyone) as place, ExitStack() as cleanup:
        measured = place and asdict(_Trial(job, start, mode, place, cleanup).run(warmup, profile))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    on_gpu = torch.cuda.max_memory_allocated(everyone.device) if everyone.device.type == "cuda" else 0
    return everyone.collect([measured, peak, on_gpu])


class _Trial:
    def __init__(self, job: Job, start: Start, mode: Mode, place: Workplace, cleanup: ExitStack) -> None:
        self._job, self._mode, self._place, self._cleanup = job, mode, place, cleanup
        self._slices = start.progress.slices
        self._watch = Stopwatch(place.group.device)
        self._losses: list[Totals] = []
        self._act: Callable[[Step], None] = lambda step: None
        if mode == "inference":
            cleanup.enter_context(evaluating(job.model))
            self._act = self._infer
        elif mode != "loader":
            loss = LossReader(job.loss, job.target)
            stepper = Stepper(job, place.group, loss, start.progress.loss_scale, place.split, self._watch)
            self._stepper, self._act = cleanup.enter_context(closing(stepper)), self._train

    def run(self, warmup: int, profile: Path | None) -> Measured:
        """The warm-up takes the first steps, and the measurement starts again from step 0, so epochs stay whole."""
        measured, group = Measured(), self._place.group
        for step in self._steps(warmup):
            for ragged in (value for piece in step.slices for value in _columns(piece.batch)):
                measured.entries += len(ragged.values)
                measured.padded_entries += len(ragged) * int(ragged.lengths.max())
            self._act(step)
            measured.first_step_at = measured.first_step_at or time.time()
        steps = self._steps(self._job.total_steps)
        self._place.split.settle()
        group.exchange(None)
        self._watch.restart()
        started = time.perf_counter()
        for step in steps:
            self._watch.lap("data")
            self._act(step)
            measured.rows.append(sum(piece.rows for piece in step.slices if piece.batch is not None))
            measured.ends.append(time.perf_counter() - started)
            group.status.tick()
        measured.seconds = {phase: self._watch.seconds[phase] for phase in STEP_PHASES}
        totals: Totals = {}
        for losses in self._losses[-_LOSS_STEPS:]:
            add_totals(totals, losses)
        measured.loss = mean_losses(totals).get("loss")
        if profile is not None:
            self._profile(profile)
        return measured

    def _steps(self, count: int) -> Iterator[Step]:
        feed = Feed(self._job.train, self._job.transform, self._job.seed, self._place.group)
        if self._mode == "model":
            return itertools.islice(itertools.cycle(list(feed.steps(0, _HELD_STEPS, self._slices))), count)
        return self._cleanup.enter_context(closing(feed.steps(0, count, self._slices)))

    def _train(self, step: Step) -> None:
        self._place.set_rates(step.number)
        self._losses.append(self._stepper.take(step).losses)
        self._watch.lap("update")

    def _infer(self, step: Step) -> None:
        device = self._place.group.device
        for piece in step.slices:
            if piece.batch is not None:
                with autocast(self._job.precision, device):
                    self._job.model(to_device(piece.batch, device))
        self._watch.lap("forward")

    def _profile(self, path: Path) -> None:
        """After the measurement, which the profiler would slow."""
        with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
            for step in self._steps(_PROFILED_STEPS):
                self._act(step)
        if self._place.group.rank == 0:
            with replacing(path) as partial:
                profiler.export_chrome_trace(str(partial))


def _columns(batch: Any) -> list[Ragged]:
    return [
        value
        for value in (batch.values() if isinstance(batch, dict) else ())
        if isinstance(value, Ragged) and len(value)
    ]
