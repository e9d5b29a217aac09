"""`bench`: how fast a job runs, and what limits it."""

import itertools
import pickle
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import nn

from jagline.cluster._group import Group
from jagline.cluster._launchers import Cluster
from jagline.cluster._pickling import dumps
from jagline.cluster._rendezvous import DeviceChoice, assign_devices
from jagline.cluster._spawning import launch
from jagline.cluster._status import Status, stop_exception
from jagline.loading._batches import to_device
from jagline.loading._ragged import Ragged
from jagline.runs._layout import Progress
from jagline.training._feed import Step, Transform, even_bounds
from jagline.training._job import Job, make_job
from jagline.training._loop import Loop
from jagline.training._losses import Forward, LossTotals, Precision, add_totals, autocast, mean_losses
from jagline.training._optimizer import OptimizerChoice
from jagline.training._options import Batching, ScheduleChoice, Scheduler
from jagline.training._recorder import Listener
from jagline.training._state import TrainState, train_state
from jagline.training.evaluation._evaluator import eval_mode
from jagline.training.objects._saved import with_module_values
from jagline.training.start._resume import Start, first_slices
from jagline.training.step._update import Outcome, StepVerdict
from jagline.util._durations import STEP_PHASES
from jagline.util._errors import JaglineError, require_choice, require_count
from jagline.util._files import PathLike, output_file

# --- What each process of a benchmark runs, and the raw numbers that it brings back.

Mode = Literal["train", "loader", "model", "inference"]

_HELD_STEPS = 8  # the model alone runs on this many batches, in turn
_LOSS_STEPS = 10  # the final loss is the mean of the last steps
_PROFILED_STEPS = 5
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


@dataclass
class Measured:
    """One process's numbers. A worker's `rows` and `ends`, in seconds, have an item for each measured step."""

    first_step_at: float = 0.0
    rows: list[int] = field(default_factory=list)
    ends: list[float] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    entries: int = 0
    padded_entries: int = 0
    loss: float | None = None
    peak_memory: int = 0
    peak_gpu_memory: int = 0


def measure(job: Job, start: Start, mode: Mode, warmup: int, profile: Path | None, everyone: Group) -> list[Any]:
    """Run this process's part of the benchmark. Process 0 gets the fields of every process's `Measured`."""
    with train_state(job, start, everyone) as state, ExitStack() as cleanup:
        measured = Measured() if state is None else _Measurement(state, mode, cleanup).run(warmup, profile)
    measured.peak_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT
    if everyone.device.type == "cuda":
        measured.peak_gpu_memory = torch.cuda.max_memory_allocated(everyone.device)
    return everyone.gather_object(asdict(measured))


class _Timer(Listener):
    """Notes when each step's outcome is known, which on a GPU is when the device has done it."""

    def __init__(self) -> None:
        self.started = time.perf_counter()
        self.ends: list[float] = []
        self.losses: list[LossTotals] = []

    def on_step(self, outcome: Outcome, verdict: StepVerdict) -> bool:
        self.ends.append(time.perf_counter() - self.started)
        self.losses.append(outcome.losses if verdict == "updated" else {})
        return False


class _Measurement:
    """Drives `fit`'s own loop, with nothing to validate or save."""

    def __init__(self, state: TrainState, mode: Mode, cleanup: ExitStack) -> None:
        self._state, self._job, self._mode, self._cleanup = state, state.job, mode, cleanup
        self._take_step: Callable[[Step], Outcome] = self._load_only
        if mode == "inference":
            cleanup.enter_context(eval_mode(state.job.model))
            self._take_step = self._infer
        elif mode != "loader":
            self._take_step = state.take_step

    def run(self, warmup: int, profile: Path | None) -> Measured:
        """Warm up, then measure. The measurement starts again from step 0, so that epochs stay whole."""
        measured, steps, started_at = Measured(), self._job.length.exactly(), time.time()

        def count_padding(step: Step) -> None:
            for batch in (self._on_device(piece.batch) for piece in step.slices):
                for column in batch.values() if isinstance(batch, dict) else ():
                    if isinstance(column, Ragged) and len(column):
                        measured.entries += len(column.values)
                        measured.padded_entries += len(column) * int(column.lengths.max())

        def count_rows(step: Step) -> None:
            measured.rows.append(sum(piece.rows for piece in step.slices if piece.batch is not None))

        measured.first_step_at = started_at + self._loop(warmup, count_padding, together=False).ends[0]
        timer = self._loop(steps, count_rows, together=True)
        measured.ends = timer.ends
        seconds = self._state.stopwatch.seconds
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
        """Run and time `count` steps. With `together`, the clock starts once all workers are ready."""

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
        self._state.stopwatch.lap("data")
        return Outcome({}, 0.0, 0)

    def _infer(self, step: Step) -> Outcome:
        device = self._state.group.device
        for piece in step.slices:
            if piece.batch is not None:
                with autocast(self._job.precision, device):
                    self._job.forward(self._job.model, self._on_device(piece.batch))
        self._state.stopwatch.lap("forward")
        queued_last = torch.zeros(1, device=device) if device.type != "cpu" else None  # the loop waits for it
        return Outcome({}, 0.0, 0, queued_last)

    def _profile(self, path: Path) -> None:
        """Profile a few more steps. This comes after the measurement, which the profiler would slow."""
        with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
            self._loop(_PROFILED_STEPS, lambda step: None, together=False)
        if self._state.group.rank == 0:
            with output_file(path) as partial:
                profiler.export_chrome_trace(str(partial))


# --- The call and its result.

_STEPS, _BLOCKS = 50, 5


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """The result of `bench`.

    Args:
        rows: The rows of the measured steps that reached the model, over all workers.
        spread: The lowest and highest rate among five parts of the measurement.
        first_step_seconds: From the call to the end of the first step, with the starting of workers.
        shares: The workers' time in waiting for data, forward, backward, communication and update. On a GPU
            these are the host's, and "device" is its waiting for the GPU.
        padding_waste: The share of padding if the slices' list columns were padded; None if there is none.
        imbalance: How much longer the busiest worker computes than the mean worker, as a share.
        peak_memory: The most resident bytes of any one process, mapped files included. `peak_gpu_memory` likewise.
        loss: The mean over the last ten steps.
    """

    mode: Mode
    workers: int
    servers: int
    batch_size: int | None
    token_budget: int | None
    steps: int
    rows: int
    seconds: float
    rows_per_second: float
    spread: tuple[float, float]
    first_step_seconds: float
    shares: dict[str, float]
    padding_waste: float | None
    imbalance: float
    peak_memory: int
    peak_gpu_memory: int
    loss: float | None
    limit: str

    def __str__(self) -> str:
        gpu = f", {self.peak_gpu_memory / 2**20:,.0f} MiB on the GPU" if self.peak_gpu_memory else ""
        lines = {
            "rate": "{:,.0f} rows/s ({:,.0f} to {:,.0f})".format(self.rows_per_second, *self.spread),
            "measured": f"{self.rows:,} rows in {self.steps} steps, {self.seconds:.2f} s, mode {self.mode}",
            "first step": f"after {self.first_step_seconds:.2f} s",
            "time": ", ".join(f"{phase} {share:.0%}" for phase, share in self.shares.items()),
            "padding": None if self.padding_waste is None else f"{self.padding_waste:.0%} of the lists, if padded",
            "imbalance": f"{self.imbalance:.0%} among {self.workers} workers" if self.workers > 1 else None,
            "peak memory": f"{self.peak_memory / 2**20:,.0f} MiB{gpu}",
            "final loss": None if self.loss is None else f"{self.loss:.6g}",
        }
        return "\n".join([*(f"{name + ':':13}{text}" for name, text in lines.items() if text), self.limit])


def bench(
    model: nn.Module,
    loss: Callable[..., Any],
    train: Any,
    *,
    optimizer: OptimizerChoice,
    forward: Forward | None = None,
    batch_size: int | None = None,
    token_budget: int | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    mode: Mode = "train",
    untimed_steps: int = 5,
    profile: PathLike | None = None,
    target: str = "label",
    schedule: ScheduleChoice = None,
    clip: float | None = None,
    transform: Transform | None = None,
    workers: int = 1,
    slices: int | None = None,
    exact: bool = False,
    seed: int | None = None,
    shuffle: bool | None = None,
    device: DeviceChoice = "auto",
    precision: Precision = "float32",
    compile: bool = False,
    batching: Batching = Batching(),
    cluster: Cluster = Cluster(),
) -> Benchmark:
    """Time `fit`'s own step on a copy of `model`, for `steps` (by default 50) or `epochs`. Nothing is saved.

    Args:
        mode: "loader" only fetches and transforms; "model" trains on a few batches held in memory; "inference" fetches
            and runs the forward pass in evaluation mode.
        untimed_steps: Steps that come first and are not timed.
        profile: Write a torch profiler trace of five further steps here. The other arguments are those of `fit`.
    """
    called_at = time.time()
    require_choice("mode", mode, get_args(Mode))
    require_count("untimed_steps", untimed_steps)
    if cluster.role is not None:
        raise JaglineError("bench starts its own processes, on this machine; leave out the role and the address")
    devices = assign_devices(device, workers)
    model, forward, loss, optimizer = pickle.loads(dumps((model, forward, loss, optimizer)))
    job = make_job(
        model,
        train,
        forward=forward,
        loss=loss,
        optimizer=optimizer,
        batch_size=batch_size,
        token_budget=token_budget,
        epochs=epochs,
        steps=_STEPS if steps is None and epochs is None else steps,
        slices=slices,
        target=target,
        schedule=None if isinstance(schedule, Scheduler) else schedule,  # a scheduler may refuse the extra steps
        clip=clip,
        transform=transform,
        exact=exact,
        seed=seed,
        shuffle=shuffle,
        precision=precision,
        compile=bool(compile),
        batching=batching,
        servers=cluster.servers,
    )
    slices, total = first_slices(job, workers), job.length.exactly()
    job = replace(job, length=replace(job.length, steps=total))
    start = Start(Progress(slices=slices, first_slices=slices, total_steps=total), job.seed)
    job = start.resolve_job(job, workers)
    work = partial(measure, job, start, mode, untimed_steps, None if profile is None else Path(profile).absolute())
    if workers + cluster.servers == 1:
        results = work(Group(devices[0], Status()))
    else:
        job.move_to(torch.device("cpu"))
        results = launch(
            with_module_values(job.reach(), work),
            devices,
            servers=cluster.servers,
            timeout=job.recovery.timeout,
            preload=["torch._dynamo", __name__],
        )
    return _summary(job, mode, called_at, [Measured(**each) for each in results])


def _summary(job: Job, mode: Mode, called_at: float, results: list[Measured]) -> Benchmark:
    workers = [result for result in results if result.rows]
    rows = np.sum([worker.rows for worker in workers], 0)
    ends = np.append(0, np.max([worker.ends for worker in workers], 0))
    blocks = itertools.pairwise(even_bounds(len(rows), min(_BLOCKS, len(rows))))
    rates = [float(rows[start:stop].sum() / (ends[stop] - ends[start])) for start, stop in blocks]
    seconds = {phase: sum(worker.seconds[phase] for worker in workers) for phase in workers[0].seconds}
    shares = {phase: spent / sum(seconds.values()) for phase, spent in seconds.items()}
    busy = [sum(worker.seconds[phase] for phase in ("data", "forward", "backward")) for worker in workers]
    imbalance = float(max(busy) / np.mean(busy) - 1)
    padded = sum(worker.padded_entries for worker in workers)
    return Benchmark(
        mode=mode,
        workers=len(workers),
        servers=job.servers,
        batch_size=job.train.batch_size,
        token_budget=job.train.token_budget,
        steps=len(rows),
        rows=int(rows.sum()),
        seconds=float(ends[-1]),
        rows_per_second=float(rows.sum() / ends[-1]),
        spread=(min(rates), max(rates)),
        first_step_seconds=workers[0].first_step_at - called_at,
        shares=shares,
        padding_waste=1 - sum(worker.entries for worker in workers) / padded if padded else None,
        imbalance=imbalance,
        peak_memory=max(result.peak_memory for result in results),
        peak_gpu_memory=max(result.peak_gpu_memory for result in results),
        loss=workers[0].loss,
        limit=_limit(mode, shares, imbalance, job.train.source.runs_user_code),
    )


def _limit(mode: Mode, shares: dict[str, float], imbalance: float, is_dataset: bool) -> str:
    if mode == "loader":
        return "This is the rate of loading alone: no job on this data and transform can be faster."
    model = shares["forward"] + shares["backward"] + shares.get("device", 0)
    loading = "lighten the transform, or load fewer columns"
    if is_dataset:
        loading = "write the Dataset to a store with jl.write"
    updating = "use a larger batch, a fused optimiser, or jl.Embedding for tables"
    talking = "use a larger batch or fewer workers"
    if imbalance > 0.2:
        talking = "the workers' loads differ, so group rows by length"
    causes = {
        "The model's own arithmetic": (model, "more devices, a lower precision or a smaller model would help"),
        "Waiting for data": (shares["data"], loading),
        "Waiting for other workers": (shares["communication"], talking),
        "The optimiser's update": (shares["update"], updating),
    }
    cause, (share, remedy) = max(causes.items(), key=lambda item: item[1][0])
    return f"{cause} limits this job, at {share:.0%} of the time: {remedy}."
