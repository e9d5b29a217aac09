"""Hooks: callbacks that run on every worker, and so may change the model and the optimiser."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import is_tensor

from jagline.cluster._status import Activity
from jagline.cluster._trees import flatten
from jagline.loading._seeds import Stream, derive_seed
from jagline.tables._rules import row_rule_for, rule_for
from jagline.training._callbacks import Event, wanting
from jagline.training._job import Job
from jagline.training._randomness import seed_globals
from jagline.training._trainable import trainable
from jagline.training.step._gradient_hooks import has_hooks
from jagline.util._errors import JaglineError
from jagline.util._optimizers import members_of

if TYPE_CHECKING:
    from jagline.training._state import TrainState

_SEED_NUMBERS = {"start": 0, "step": 1, "validation": 2, "end": 3}


class Hooks:
    """Runs a job's hooks, and rebuilds the step's parts whenever they have changed what is trained, or how."""

    def __init__(self, state: "TrainState", folder: Path) -> None:
        self._state, self._job, self._folder = state, state.job, folder
        self._built_for = self._signature()
        self._states_checked = False
        self._wanting = {kind: wanting(state.job.hooks, kind) for kind in _SEED_NUMBERS}

    def run(self, kind: Any, scores: dict[str, float]) -> bool:
        """Returns whether a hook ends the run."""
        has_stopped = bool(self._wanting[kind]) and self._run(kind, scores)
        if kind == "start":
            self._state.objects.check_rebuilt()
        return has_stopped

    def _run(self, kind: Any, scores: dict[str, float]) -> bool:
        job, state = self._job, self._state
        step = state.progress.step
        event = Event(
            kind=kind, step=step, model=job.model, optimizer=job.optimizer, scores=dict(scores), path=self._folder
        )
        # Each worker's generators were last seeded for a slice of its own, and hooks must draw alike on all of them.
        seed_globals(seed := derive_seed(job.seed, Stream.HOOKS, step, _SEED_NUMBERS[kind]), state.group.device)
        state.generators.seed(seed)
        before = _state_tensors(job)
        with state.group.status.doing(Activity.NO_TIMEOUT), state.rates.open_to_hooks(), state.objects.open_to_hooks():
            for hook in self._wanting[kind]:
                hook(event)
        if kind == "step" and not self._states_checked:
            self._states_checked = True
            _check_states(job)
        if (now := self._signature()) != self._built_for or _state_tensors(job).keys() != before.keys():
            # This raises if a hook left a parameter that cannot be trained or saved.
            trainable(job.parameters(), job.optimizer)
            state.rebuild()
            self._built_for = now
        return event._stopped

    def _signature(self) -> list[Any]:
        """All that the step's parts take as fixed: what is frozen or hooked, the groups, and their update rules."""
        optimizer = self._job.optimizer
        flags = [(id(each), each.requires_grad, has_hooks(each)) for each in self._job.parameters().values()]
        groups = [
            (id(group), list(map(id, group["params"])), rule_for(optimizer, group), row_rule_for(optimizer, group))
            for group in optimizer.param_groups
        ]
        return [*flags, *groups]


def _state_tensors(job: Job) -> dict[int, Any]:
    """By their `id`. A step on a GPU holds on to them, so it must be rebuilt if a hook clears or replaces them."""
    return {id(value): value for state in job.optimizer.state.values() for value in state.values() if is_tensor(value)}


def _check_states(job: Job) -> None:
    """Raise now if a hook's state cannot be saved. At the first checkpoint it would cost all the training before it."""
    for hook in job.hooks:
        if hasattr(hook, "state_dict"):
            try:
                flatten(hook.state_dict(), [])
            except JaglineError as error:
                raise JaglineError(f"in the state_dict of the hook {type(hook).__name__}, {error}") from None


@contextmanager
def as_validated(job: Job) -> Iterator[None]:
    """In the block the model is as its hooks want it to be validated and kept."""
    with ExitStack() as stack:
        for hook in job.hooks:
            if hasattr(hook, "validating"):
                stack.enter_context(hook.validating(job.model))
        for optimizer in _with_modes(job):
            optimizer.eval()
            stack.callback(optimizer.train)
        yield


def changes_when_validated(job: Job) -> bool:
    return bool(_with_modes(job)) or any(hasattr(hook, "validating") for hook in job.hooks)


def _with_modes(job: Job) -> list[Any]:
    """A schedule-free optimiser trains at other weights than those that it gives for use."""
    return [each for each in members_of(job.optimizer) if hasattr(each, "eval") and hasattr(each, "train")]
