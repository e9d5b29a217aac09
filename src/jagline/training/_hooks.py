"""Hooks: callbacks that run on every worker, and so may change the model and the optimiser."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jagline._optimizers import parameters_of
from jagline.cluster._status import Activity
from jagline.training._callbacks import Event
from jagline.training._feed import Step
from jagline.training._job import Job
from jagline.training._trainable import trainable
from jagline.training.step._graph import step_function
from jagline.training.step._results import Outcome

if TYPE_CHECKING:
    from jagline.training._state import TrainState


class Hooks:
    """Tells a job's hooks of events, and takes steps with parts that suit what the hooks have made trainable."""

    def __init__(self, state: "TrainState", folder: Path) -> None:
        self._state, self._job, self._folder = state, state.job, folder
        self._built_for = self._signature()
        self._take_step: Callable[[Step], Outcome] = step_function(state)

    def take_step(self, step: Step) -> Outcome:
        return self._take_step(step)

    def tell(self, kind: Any, scores: dict[str, float]) -> bool:
        """Returns whether a hook ends the run."""
        job, state = self._job, self._state
        if not job.hooks:
            return False
        step = state.progress.step
        event = Event(
            kind=kind, step=step, model=job.model, optimizer=job.optimizer, scores=dict(scores), path=self._folder
        )
        with state.group.status.doing(Activity.NO_TIMEOUT), state.rates.open_to_hooks():
            for hook in job.hooks:
                hook(event)
        if (now := self._signature()) != self._built_for:
            trainable(job.model, job.optimizer)  # which checks them
            state.rebuild()
            self._built_for, self._take_step = now, step_function(state)
        return event._stopped

    def _signature(self) -> list[Any]:
        flags = [(id(parameter), parameter.requires_grad) for parameter in self._job.model.parameters()]
        return [*flags, *map(id, parameters_of(self._job.optimizer))]


@contextmanager
def as_validated(job: Job) -> Iterator[None]:
    """In the block the model is as its hooks want it to be validated and kept."""
    with ExitStack() as stack:
        for hook in job.hooks:
            if hasattr(hook, "validating"):
                stack.enter_context(hook.validating(job.model))
        yield
