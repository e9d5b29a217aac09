"""What each process of a benchmark runs, and the raw numbers that it brings back."""

import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from jagline.cluster._group import Group
from jagline.cluster._status import stop_exception
from jagline.cluster._trees import message
from jagline.loading._batches import to_device
from jagline.loading._ragged import Ragged
from jagline.training._feed import Step
from jagline.training._job import Job
from jagline.training._loop import Loop
from jagline.training._recorder import Listener
from jagline.training._state import TrainState, train_state
from jagline.training._stopwatch import STEP_PHASES
from jagline.training.evaluation._evaluator import evaluating
from jagline.training.start._resume import Start
from jagline.training.step._losses import LossTotals, add_totals, mean_losses
from jagline.training.step._precision import autocast
from jagline.training.step._results import Outcome, Verdict
from jagline.util._files import output_file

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


@message
class ProcessReport(NamedTuple):
    measured: dict[str, Any] | None  # the fields of `Measured`; None from a server
    peak_memory: int
    peak_gpu_memory: int


def measure(
    job: Job, start: Start, mode: Mode, warmup: int, profile: Path | None, everyone: Group
) -> list[ProcessReport]:
    """Process 0 gets every process's report."""
    with train_state(job, start, everyone) as state, ExitStack() as cleanup:
        measured = None if state is None else asdict(_Trial(state, mode, cleanup).run(warmup, profile))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    on_gpu = torch.cuda.max_memory_allocated(everyone.device) if everyone.device.type == "cuda" else 0
    return everyone.gather_object(ProcessReport(measured, peak, on_gpu))


class _Timer(Listener):
    """Notes when each step's outcome is known, which on a GPU is when the device has done it."""

    def __init__(self) -> None:
        self.started = time.perf_counter()
        self.ends: list[float] = []
        self.losses: list[LossTotals] = []

    def stepped(self, outcome: Outcome, verdict: Verdict) -> bool:
        self.ends.append(time.perf_counter() - self.started)
        self.losses.append(outcome.losses if verdict == "updated" else {})
        return False


class _Trial:
    """Drives `fit`'s own loop, with nothing to validate or save."""

    def __init__(self, state: TrainState, mode: Mode, cleanup: ExitStack) -> None:
        self._state, self._job, self._mode, self._cleanup = state, state.job, mode, cleanup
        self._take_step: Callable[[Step], Outcome] = self._load_only
        if mode == "inference":
            cleanup.enter_context(evaluating(state.job.model))
            self._take_step = self._infer
        elif mode != "loader":
            self._take_step = state.take_step

    def run(self, warmup: int, profile: Path | None) -> Measured:
        """The warm-up takes the first steps, and the measurement starts again from step 0, so epochs stay whole."""
        measured, steps, started_at = Measured(), self._job.length.exactly(), time.time()

        def count_padding(step: Step) -> None:
            for ragged in (value for piece in step.slices for value in _columns(self._on_device(piece.batch))):
                measured.entries += len(ragged.values)
                measured.padded_entries += len(ragged) * int(ragged.lengths.max())

        def count_rows(step: Step) -> None:
            measured.rows.append(sum(piece.rows for piece in step.slices if piece.batch is not None))

        measured.first_step_at = started_at + self._loop(warmup, count_padding, together=False).ends[0]
        timer = self._loop(steps, count_rows, together=True)
        measured.ends = timer.ends
        seconds = self._state.watch.seconds
        if self._mode in ("loader", "inference"):  # what is left of the loop is not worth a share
            seconds["data"], seconds["update"] = seconds["data"] + seconds["update"], 0.0
        measured.seconds = {phase: seconds[phase] for phase in STEP_PHASES if phase != "device" or seconds[phase]}
        totals: LossTotals = {}
        for losses in timer.losses[-_LOSS_STEPS:]:
            add_totals(totals, losses)
        measured.loss = mean_losses(totals).get("loss")
        if profile is not None:
            self._profile(profile)
        return measured

    def _loop(self, count: int, look_at: Callable[[Step], None], *, together: bool) -> _Timer:
        """With `together`, the clock starts once all workers are ready."""

        def take_step(step: Step) -> Outcome:
            look_at(step)
            self._state.group.status.tick()
            return self._take_step(step)

        progress, timer, steps = self._state.progress, _Timer(), self._steps(count)
        progress.step, progress.total_steps, progress.finished = 0, count, False
        if together:
            self._state.group.all_gather_object(None)
            timer = _Timer()
        if stop_signal := Loop(self._state, timer, None, take_step).run(steps):
            raise stop_exception(stop_signal)
        return timer

    def _steps(self, count: int) -> Iterator[Step]:
        feed = self._state.feed(self._job.train, self._job.loaders)
        if self._mode == "model":
            held = list(feed.steps(range(_HELD_STEPS), self._state.progress.slices))
            return (held[number % _HELD_STEPS]._replace(number=number) for number in range(count))
        return self._cleanup.enter_context(closing(feed.steps(range(count), self._state.progress.slices)))

    def _on_device(self, batch: Any) -> Any:
        return to_device(batch, self._state.group.device)

    def _load_only(self, step: Step) -> Outcome:
        self._state.watch.lap("data")
        return Outcome({}, 0.0, 0)

    def _infer(self, step: Step) -> Outcome:
        device = self._state.group.device
        for piece in step.slices:
            if piece.batch is not None:
                with autocast(self._job.precision, device):
                    self._job.forward(self._job.model, self._on_device(piece.batch))
        self._state.watch.lap("forward")
        queued_last = torch.zeros(1, device=device) if device.type != "cpu" else None  # the loop waits for it
        return Outcome({}, 0.0, 0, queued_last)

    def _profile(self, path: Path) -> None:
        """After the measurement, which the profiler would slow."""
        with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
            self._loop(_PROFILED_STEPS, lambda step: None, together=False)
        if self._state.group.rank == 0:
            with output_file(path) as partial:
                profiler.export_chrome_trace(str(partial))


def _columns(batch: Any) -> list[Ragged]:
    return [
        value
        for value in (batch.values() if isinstance(batch, dict) else ())
        if isinstance(value, Ragged) and len(value)
    ]
