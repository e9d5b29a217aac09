"""Built-in learning-rate schedules."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from jagline.training._options import require_choice
from jagline.util._errors import JaglineError, require_count

Shape = Literal["constant", "piecewise", "linear", "cosine", "noam"]


@dataclass(frozen=True)
class Schedule:
    """A factor on each learning rate: it rises evenly to 1 over `warmup` steps, then follows `shape`.

    A `warmup` below 1 is a share of the run.

    Args:
        shape: "linear" and "cosine" fall to `floor` at the end of the run. "noam" falls as sqrt(warmup / step), so the
            optimiser's rate is the peak. "piecewise" follows `changes`.
        changes: (step, factor) pairs; each factor holds from its step on.
    """

    shape: Shape = "constant"
    warmup: float = field(default=0, kw_only=True)
    floor: float = field(default=0.0, kw_only=True)
    changes: Sequence[tuple[int, float]] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        require_choice("the schedule", self.shape, get_args(Shape))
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
