"""Setting each step's learning rates: by a schedule's factor, or by a torch scheduler."""

import copy
import inspect
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import optim
from torch.optim.lr_scheduler import CosineAnnealingLR, CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from jagline.runs._checkpoints import storable
from jagline.training._job import Job
from jagline.training._options import Schedule, Scheduler
from jagline.training.objects._watch import undoing_changes
from jagline.util._errors import JaglineError, choices

_UNIT = re.compile("epoch|^ep$|step|iter|^it$|batch")


class Rates:
    """Sets the optimiser's learning rates before each step. This base, for a job with no schedule, does nothing."""

    def set_for(self, step: int, epoch: int) -> None:
        pass

    def score_in(self, scores: dict[str, float]) -> float:
        """The validation score that the rates follow, if any."""
        return 0.0

    def on_validation(self, scores: dict[str, float]) -> None:
        pass

    @contextmanager
    def open_to_hooks(self) -> Iterator[None]:
        """Hooks run in this block. A rate that they set becomes the base rate for the schedule's factor."""
        yield

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def is_past_minimum(self) -> bool:
        """Whether the rates have come to the end of their fall, and climb again."""
        return False

    def describe(self) -> dict[str, Any]:
        """The settings that must be the same on a resume. Call this before the first step."""
        return {}


def rates_for(job: Job) -> Rates:
    if isinstance(job.schedule, Scheduler):
        return _TorchRates(job, job.schedule)
    return Rates() if job.schedule is None else _FactorRates(job, job.schedule)


def check_lengthening(job: Job, old_total: int) -> None:
    """Raise if the schedule ends before the added steps do. It is run over those steps, and then undone."""
    if job.schedule is None or type(job.schedule) is Schedule:
        return
    fault, idle_steps = None, 0
    with job.restoring_optimizer(), undoing_changes(job.reach()):
        rates = rates_for(job)
        for step in job.length.numbers(old_total):
            try:
                rates.set_for(step, job.train.position(step)[0])
            except ValueError:  # as OneCycleLR raises
                fault = f"has no rate for step {step}"
            idle_steps += all((group.get("lr") or 0) <= 0 for group in job.optimizer.param_groups)
            if idle_steps > 1 or rates.is_past_minimum():
                fault = f"has ended by step {step}, and would {'stay at 0' if idle_steps > 1 else 'climb again'}"
            if fault:
                raise JaglineError(
                    f"the run cannot be lengthened, since its schedule {fault}. Train anew with a longer schedule, or "
                    "go on in another folder, with init=jl.Continue(run) and a schedule for the added steps"
                )


class _FactorRates(Rates):
    """Multiplies each group's base rate by `schedule(step, total_steps)`."""

    def __init__(self, job: Job, schedule: Callable[[int, int], float]) -> None:
        self._job, self._schedule = job, schedule
        self._bases, self._factor = self._read(), 1.0

    def set_for(self, step: int, epoch: int) -> None:
        self._factor = float(self._schedule(step, self._job.length.after(step)))
        self._write(self._factor)

    @contextmanager
    def open_to_hooks(self) -> Iterator[None]:
        self._write(1.0)
        yield
        self._bases = self._read()
        self._write(self._factor)

    def state_dict(self) -> dict[str, Any]:
        return {"bases": self._bases} if self._job.hooks else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._bases = state.get("bases", self._bases)

    def _read(self) -> list[Any]:
        return [group.get("lr") for group in self._job.optimizer.param_groups]

    def _write(self, factor: float) -> None:
        for group, rate in zip(self._job.optimizer.param_groups, self._bases, strict=True):
            group["lr"] = rate and rate * factor


class _TorchRates(Rates):
    """Drives a torch scheduler. It is stepped just before the step that needs it, so logs show the rate in use."""

    def __init__(self, job: Job, choice: Scheduler) -> None:
        self._job, self._monitor = job, choice.monitor
        self._scheduler: Any = _make_scheduler(choice, job.optimizer)
        self._follows_a_score = isinstance(self._scheduler, ReduceLROnPlateau)
        self._every = choice.every or _interval_of(self._scheduler, job)
        self._groups = len(job.optimizer.param_groups)
        self._done = 0  # how often it has been stepped
        self._scores: list[float] = []  # one for each validation that it has yet to be stepped for
        if self._follows_a_score and self._every != "validation":
            raise JaglineError("ReduceLROnPlateau follows a validation score; leave out every=, and set Validation's")
        if self._every == "validation" and job.valid is None:
            raise JaglineError(f"{type(self._scheduler).__name__} is stepped after each validation; pass valid=")

    def set_for(self, step: int, epoch: int) -> None:
        due = {"step": step, "epoch": epoch, "validation": self._done + len(self._scores)}
        while self._done < due[self._every]:
            score = self._scores.pop(0) if self._scores else None
            with warnings.catch_warnings():  # torch would warn that it has seen no `optimizer.step()`
                warnings.filterwarnings("ignore", ".*lr_scheduler.step|.*optimizer.step")
                if self._follows_a_score:
                    self._scheduler.step(score)
                else:
                    self._scheduler.step()
            self._done += 1

    def on_validation(self, scores: dict[str, float]) -> None:
        if self._every == "validation":
            self._scores.append(self.score_in(scores))

    @contextmanager
    def open_to_hooks(self) -> Iterator[None]:
        yield
        if len(self._job.optimizer.param_groups) != self._groups:
            raise JaglineError(
                "a hook added a parameter group, which the scheduler knows nothing of; give the optimiser all its "
                "groups at the start, frozen ones too"
            )

    def state_dict(self) -> dict[str, Any]:
        return {"scheduler": _saved_form(self._scheduler), "done": self._done, "scores": self._scores}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        _restore_state(self._scheduler, state["scheduler"])
        self._done, self._scores = state["done"], state["scores"]

    def describe(self) -> dict[str, Any]:
        chosen = {"every": self._every, "monitor": self._monitor}
        return {"type": type(self._scheduler).__name__} | _settings_in(self._scheduler.state_dict()) | chosen

    def is_past_minimum(self) -> bool:
        parts = _nested_schedulers(self._scheduler)
        return any(type(each) is CosineAnnealingLR and each.last_epoch > each.T_max for each in parts)

    def score_in(self, scores: dict[str, float]) -> float:
        if not self._follows_a_score:
            return 0.0
        name, direction = self._job.first_score(scores)
        if self._monitor is None and self._scheduler.mode == "max" and direction == "min":
            raise JaglineError(
                f"ReduceLROnPlateau has mode='max', and {name} is best when lowest; name the score that it follows "
                "with jl.Scheduler(monitor=...)"
            )
        name = self._monitor or (name if (direction or "max") == self._scheduler.mode else "loss")
        if name not in scores:
            raise JaglineError(f"validation has no score named {name!r} for the scheduler; {choices(name, scores)}")
        return scores[name]


def _interval_of(scheduler: Any, job: Job) -> str:
    """Whether a scheduler counts steps or epochs, if it shows that. Most do not, and a wrong guess ruins the run."""
    parts = _nested_schedulers(scheduler)
    if isinstance(scheduler, ReduceLROnPlateau):
        return "validation"
    if any(isinstance(each, (OneCycleLR, CyclicLR)) for each in parts):
        return "step"
    functions = (function for each in parts for function in getattr(each, "lr_lambdas", ()))
    units = {
        "epoch" if unit[0].startswith("ep") else "step"
        for function in functions
        if (unit := _UNIT.search(_first_parameter(function)))
    }
    if len(units) == 1:
        return units.pop()
    steps, last = job.length.exactly(), parts[-1]
    epochs = job.train.position(steps - 1)[0] + 1
    if length := getattr(last, "T_max", None) or getattr(last, "total_iters", None):
        length += max(getattr(scheduler, "_milestones", [0]))
        if length == epochs or steps / 2 <= length <= steps:
            return "epoch" if length == epochs else "step"
    if type(scheduler) in (optim.lr_scheduler.StepLR, optim.lr_scheduler.ExponentialLR):
        size = getattr(scheduler, "step_size", 1)
        if size <= epochs and scheduler.gamma ** (job.train.steps_in(0) // size) < 1e-3:  # no rate left after an epoch
            return "epoch"
    raise JaglineError(
        f"this {type(scheduler).__name__} does not show whether it counts steps or epochs. Say when your loop calls "
        'its step(): jl.Scheduler(..., every="step") or every="epoch"'
    )


def _nested_schedulers(scheduler: Any) -> list[Any]:
    """The scheduler, and those inside a SequentialLR or a ChainedScheduler."""
    return [scheduler, *(each for inner in getattr(scheduler, "_schedulers", ()) for each in _nested_schedulers(inner))]


def _first_parameter(function: Any) -> str:
    try:
        return next(iter(inspect.signature(function).parameters), "").lower()
    except ValueError:
        return ""


def _make_scheduler(choice: Scheduler, optimizer: optim.Optimizer) -> LRScheduler:
    was_wrapped = "step" in vars(optimizer)
    scheduler = choice.make(optimizer)
    if not was_wrapped:  # torch's wrapper serves only a warning, and would keep the update off the device
        vars(optimizer).pop("step", None)
    if not isinstance(scheduler, LRScheduler) or scheduler.optimizer is not optimizer:
        raise JaglineError(f"jl.Scheduler's function must return a torch scheduler of its argument, not {scheduler!r}")
    return scheduler


def _saved_form(value: Any) -> Any:
    """A scheduler's state with that of the schedulers inside it, and without functions and other such objects."""
    if isinstance(value, LRScheduler):
        value = value.state_dict()
    if isinstance(value, dict):
        return storable({name: _saved_form(item) for name, item in value.items()})
    return list(map(_saved_form, value)) if isinstance(value, list) else value


def _restore_state(fresh: Any, saved: Any) -> Any:
    """The reverse of `_saved_form`. `fresh` is the newly made value, which supplies whatever could not be saved."""
    if isinstance(fresh, LRScheduler):
        fresh.load_state_dict(_restore_state(fresh.state_dict(), saved))
        return fresh
    if isinstance(fresh, dict) and isinstance(saved, dict):
        merged = copy.copy(fresh)  # of its own class, since MultiStepLR needs its Counter
        for name, item in saved.items():
            merged[name] = _restore_state(fresh.get(name), item)
        return merged
    if isinstance(fresh, list) and isinstance(saved, list) and len(fresh) == len(saved):
        return list(map(_restore_state, fresh, saved))
    return saved


def _settings_in(state: dict[str, Any]) -> dict[str, str]:
    """A scheduler's settings as text, since some are infinite. Most private ones are left out, as torch's own."""
    settings = {
        name: str(value)
        for name, value in storable(state).items()
        if not name.startswith("_") or name in ("_milestones", "_schedule_phases")
    }
    for number, inner in enumerate(state.get("_schedulers", ())):  # those of a SequentialLR or a ChainedScheduler
        settings |= {f"{number}.{name}": value for name, value in _settings_in(inner).items()}
    return settings
