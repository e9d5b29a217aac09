"""The option types that `fit` takes: groups of settings, schedules, and `Continue`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, get_args

from jagline.loading._plan import Weights
from jagline.remote._objects import locate
from jagline.runs._run import Run
from jagline.runs._trackers import Tracker
from jagline.util._durations import seconds_in
from jagline.util._errors import JaglineError, require_choice, require_count, require_positive
from jagline.util._files import PathLike


@dataclass(frozen=True, kw_only=True)
class Batching:
    """How batches are made, beyond their size.

    Args:
        columns: The columns to load; all by default. Metrics can still ask for any.
        length_column: The list column that `token_budget` and `group_by_length` measure; by default the largest.
        group_by_length: Put training rows of like length together.
        shuffle_shards: For a store larger than memory or the cache: shuffle the shards, and mix the rows of this many
            at a time.
        weights: A column, or a number for each row: draw each epoch's rows by these, with replacement.
        drop_last: Leave out an epoch's short last batch, in training.
        loaders: Processes, for each worker, that read a Dataset's rows. The batches are the same for any number.
    """

    columns: Sequence[str] | None = None
    length_column: str | None = None
    group_by_length: bool = False
    shuffle_shards: int | None = None
    weights: Weights | None = None
    drop_last: bool | None = None
    loaders: int | None = None

    def __post_init__(self) -> None:
        require_count("loaders", self.loaders, least=0)


@dataclass(frozen=True, kw_only=True)
class Validation:
    """When to validate, and what follows from it. There is always a validation after the last step.

    Args:
        every_steps: Steps between validations.
        every_epochs: Epochs between validations, such as 0.1. With neither interval, one epoch.
        at_start: Also validate before the first step.
        batch_size: Rows in a validation batch. By default, batches are sized as in training.
        best: The score that picks the best model; by default the first metric, else "loss".
        direction: Whether that score is best at its "max" or "min". By default as its metric or its name says.
            If they do not, the loss picks the best model, and a `best` is refused.
        patience: Stop after this many validations in a row without a better score.
        write_predictions: Keep each validation's outputs in `predictions/step-N.parquet`.
    """

    every_steps: int | None = None
    every_epochs: float | None = None
    at_start: bool = False
    batch_size: int | None = None
    best: str | None = None
    direction: Literal["max", "min"] | None = None
    patience: int | None = None
    write_predictions: bool = False
    _whole_epoch: bool = field(default=False, repr=False)  # a later model replaces one from within the first epoch

    def __post_init__(self) -> None:
        for name in ("every_steps", "batch_size", "patience"):
            require_count(f"validation's {name}", getattr(self, name))
        require_positive("validation's every_epochs", self.every_epochs)
        require_choice("validation's direction", self.direction, ["max", "min", None])
        if self.every_steps is not None and self.every_epochs is not None:
            raise JaglineError("give the validation interval in steps or in epochs, not both")


@dataclass(frozen=True, kw_only=True)
class Logging:
    """What is reported during training.

    Args:
        every: Steps between lines of `metrics.jsonl`.
        valid_batch: Add the loss of one validation batch, the next in turn, to each line.
        trackers: "tensorboard", "mlflow", "wandb", or objects with `log(step, values)`. Each is given every line.
        progress: Show progress on standard error: a bar on a terminal or in a notebook, plain lines elsewhere.
    """

    every: int = 100
    valid_batch: bool = False
    trackers: Sequence[str | Tracker] = ()
    progress: bool = True

    def __post_init__(self) -> None:
        require_count("the logging interval", self.every)

    @property
    def _all_trackers(self) -> list[str | Tracker]:
        return list(self.trackers) if isinstance(self.trackers, (list, tuple)) else [self.trackers]  # type: ignore[list-item]


@dataclass(frozen=True, kw_only=True)
class Recovery:
    """What protects a job against faults.

    Args:
        keep_checkpoints: How many of the newest checkpoints to keep.
        save_every: Save a checkpoint at least this often, besides `checkpoint_every`: in seconds, or as text such as
            "5m". None turns that off.
        max_restarts: How often to resume after a worker fails. Above 0, even one worker is a process of its own.
        timeout: Seconds that a worker process may spend on one slice or validation batch before it counts as frozen.
            Under a launcher it bounds every wait for the others, the rendezvous included.
        max_skipped_steps: Fail once this many steps in a row were skipped for a loss or gradient that is not finite.
        time_limit: After this long in `fit`, in seconds or as text such as "3h45m", save and raise `SystemExit(75)`,
            the status that asks a scheduler to run the job again.
    """

    keep_checkpoints: int = 2
    save_every: float | str | timedelta | None = "5m"
    max_restarts: int = 0
    timeout: float = 600.0
    max_skipped_steps: int = 20
    time_limit: float | str | timedelta | None = None

    def __post_init__(self) -> None:
        require_count("keep_checkpoints", self.keep_checkpoints)
        require_count("max_restarts", self.max_restarts, least=0)
        require_count("max_skipped_steps", self.max_skipped_steps)
        require_positive("timeout", self.timeout)
        self._deadline_from(0.0)  # raises if the time limit cannot be read
        self._save_seconds()

    def _save_seconds(self) -> float:
        return math.inf if self.save_every is None else seconds_in("save_every", self.save_every)

    def _deadline_from(self, start: float) -> float | None:
        return None if self.time_limit is None else start + seconds_in("time_limit", self.time_limit)


@dataclass(frozen=True, kw_only=True)
class Attachments:
    """Things of your own to keep in the run folder.

    Args:
        settings: JSON values, kept in `config.json`. A resume with other values is refused.
        files: Files or folders to copy into the run when it first starts, by their name there.
    """

    settings: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, PathLike] = field(default_factory=dict)


ScheduleShape = Literal["constant", "piecewise", "linear", "cosine", "noam"]


@dataclass(frozen=True)
class Schedule:
    """A factor on each learning rate: it rises evenly to 1 over `warmup` steps, then follows `shape`.

    A `warmup` below 1 is a share of the run.

    Args:
        shape: "linear" and "cosine" fall to `floor` at the end of the run. "noam" falls as sqrt(warmup / step), so the
            optimiser's rate is the peak. "piecewise" follows `changes`.
        changes: (step, factor) pairs; each factor holds from its step on.
    """

    shape: ScheduleShape = "constant"
    warmup: float = field(default=0, kw_only=True)
    floor: float = field(default=0.0, kw_only=True)
    changes: Sequence[tuple[int, float]] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        require_choice("the schedule", self.shape, get_args(ScheduleShape))
        if not (isinstance(self.warmup, float) and 0 < self.warmup < 1):
            require_count(f"the {self.shape} schedule's warmup", self.warmup, least=int(self.shape == "noam"))
        if (self.shape == "piecewise") != bool(self.changes):
            raise JaglineError("the piecewise schedule, and no other, takes changes: (step, factor) pairs")
        object.__setattr__(self, "changes", tuple(sorted((int(step), float(factor)) for step, factor in self.changes)))

    def __call__(self, step: int, total_steps: int) -> float:
        warmup = max(1, round(self.warmup * total_steps)) if 0 < self.warmup < 1 else self.warmup
        if step < warmup:
            return (step + 1) / warmup
        if self.shape == "noam":
            return max(self.floor, math.sqrt(warmup / (step + 1)))
        if self.shape in ("linear", "cosine"):
            done = min(1.0, (step - warmup) / max(1, total_steps - warmup))
            left = 1 - done if self.shape == "linear" else (1 + math.cos(math.pi * done)) / 2
            return self.floor + (1 - self.floor) * left
        return next((factor for start, factor in reversed(self.changes) if step >= start), 1.0)


@dataclass(frozen=True)
class Scheduler:
    """Any torch scheduler, as `fit`'s `schedule`. Every worker steps its own, and checkpoints keep its state.

    Args:
        make: From the optimiser, the scheduler: `lambda optimizer: StepLR(optimizer, 30)`.
        every: When it is stepped. It may be left out where the scheduler itself shows that, as `OneCycleLR` does.
        monitor: The score that `ReduceLROnPlateau` follows. By default the one that picks the best model, or the
            validation loss if that score is best when highest and the scheduler's `mode` is "min".
    """

    make: Callable[[Any], Any]
    every: Literal["step", "epoch", "validation"] | None = field(default=None, kw_only=True)
    monitor: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        require_choice("the scheduler's every", self.every, ["step", "epoch", "validation", None])
        if not callable(self.make):
            raise JaglineError(f"jl.Scheduler takes a function from the optimiser to a scheduler, not {self.make!r}")


ScheduleChoice = Callable[[int, int], float] | Scheduler | None


def needs_total(schedule: ScheduleChoice) -> bool:
    """Whether the rates may depend on the run's length."""
    if type(schedule) is Schedule:
        return schedule.shape in ("linear", "cosine") or 0 < schedule.warmup < 1
    return callable(schedule)


@dataclass(frozen=True)
class Continue:
    """For `fit(init=...)`: go on from a run's kept weights and its last optimiser state. Tables may have grown.

    The optimiser must be of the same kind, with the same groups in the same order; its rates and the schedule are the
    new run's own. Rows that a table has gained keep their first values, and have no optimiser state yet.
    The earlier run is only read.

    Args:
        run: A run, or its path or URL.
        new_rows: By a table's name in the model, `(rows, sources)`: rows that now stand for new ids, and for each the
            earlier row that it starts as a copy of, or -1 for zeros. Their optimiser state starts afresh.
    """

    run: PathLike | Run
    new_rows: Mapping[str, tuple[Any, Any]] = field(default_factory=dict, kw_only=True)

    @property
    def _place(self) -> PathLike:
        return (self.run.url or self.run.path) if isinstance(self.run, Run) else self.run

    def _refuse_same_folder(self, out: PathLike) -> None:
        places = [locate(each) for each in (self._place, out)]
        if len({place.resolve() if isinstance(place, Path) else place for place in places}) == 1:
            raise JaglineError(f"a continued run needs a folder of its own, and {out} is the earlier run; name another")
