"""The groups of further options that `fit` takes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import count, takewhile
from numbers import Real
from typing import Any, Literal

from jagline.loading._plan import Plan, Weights
from jagline.runs._trackers import Tracker
from jagline.util._durations import seconds_in
from jagline.util._errors import JaglineError, require_count
from jagline.util._files import PathLike


def require_positive(name: str, value: Any) -> None:
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= math.inf
    ):
        raise JaglineError(f"{name} must be a number above 0, not {value!r}")


def require_choice(name: str, value: Any, allowed: Sequence[Any]) -> None:
    if value not in allowed:
        raise JaglineError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")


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
        direction: Whether that score is best at its "max" or "min". By default as its metric or its name says,
            and otherwise "max", with a warning.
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
        tensorboard: Write TensorBoard events to the run's `tensorboard/` folder, as the tracker of that name does.
        trackers: "tensorboard", "mlflow", "wandb", or objects with `log(step, values)`. Each is given every line.
        progress: Show progress on standard error: a bar on a terminal or in a notebook, plain lines elsewhere.
    """

    every: int = 100
    valid_batch: bool = False
    tensorboard: bool = False
    trackers: Sequence[str | Tracker] = ()
    progress: bool = True

    def __post_init__(self) -> None:
        require_count("the logging interval", self.every)

    @property
    def _all_trackers(self) -> list[str | Tracker]:
        given = list(self.trackers) if isinstance(self.trackers, (list, tuple)) else [self.trackers]
        if self.tensorboard and "tensorboard" not in given:
            given.append("tensorboard")
        return given  # type: ignore[return-value]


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


# --- How many steps a run has.


@dataclass(frozen=True)
class Length:
    """Under a shuffled token budget each epoch has its own number of steps, and counting them takes a pass over the
    rows' lengths. So that training need not wait for that, the epochs to come are estimated by the current one.
    """

    plan: Plan
    epochs: int
    steps: int | None  # if they were given, or have been counted

    @classmethod
    def of(cls, plan: Plan, *, epochs: int | None, steps: int | None, must_be_known: bool) -> "Length":
        epochs = int(epochs or 1)
        if steps is None and (must_be_known or plan.has_even_epochs):
            steps = plan.first_step(epochs)
        return cls(plan, epochs, steps and int(steps))

    def exactly(self) -> int:
        """The true total, even if that takes a pass over the rows' lengths for each epoch."""
        return self.steps or self.plan.first_step(self.epochs)

    def after(self, done: int) -> int:
        """The total, as far as it is known after so many steps. It is exact from the last epoch's first step on."""
        if self.steps is not None:
            return self.steps
        epoch = min(self.plan.position(max(done - 1, 0))[0], self.epochs - 1)
        return self.plan.first_step(epoch) + (self.epochs - epoch) * self.plan.steps_in(epoch)

    def numbers(self, first: int) -> Iterator[int]:
        """The step numbers from `first` to the end of the run."""
        return takewhile(lambda number: number < self.after(number), count(first))

    def compared_with(self, total: int, done: int) -> int:
        """This run's total, to compare with a checkpoint's `total`: exact if that one was, and else an estimate."""
        estimate = self.after(done)
        return total if estimate != total and self.exactly() == total else estimate
