"""What a callback is told."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

from torch import nn, optim

from jagline.runs._layout import WEIGHTS
from jagline.runs._weights import load_weights
from jagline.util._errors import JaglineError, choices

Kind = Literal["start", "step", "validation", "checkpoint", "end"]


@dataclass(kw_only=True)
class Event:
    """Given to each callback, on worker 0 alone, and to each hook, on every worker. Only a hook may change the model
    or the optimiser. Only hooks are told of the "start", on a resume too, and only callbacks of a "checkpoint".

    A function that has an attribute `events`, such as `["checkpoint"]`, is given only those kinds. Unless one wants
    every "step", a GPU need not wait for each step's end.

    Args:
        kind: What just happened. A large checkpoint is written in the background, and reported once it is finished.
        step: The number of steps done; for a checkpoint, its own.
        model: As it was at `step`.
        scores: The step's losses, or the validation's scores.
        optimizer: Of several, one whose `param_groups` are all of theirs.
        path: The new checkpoint's folder, or else the run's.
    """

    kind: Kind
    step: int
    model: nn.Module
    scores: dict[str, float]
    path: Path
    optimizer: optim.Optimizer = None  # type: ignore[assignment]
    _stopped: bool = field(default=False, init=False, repr=False)

    def stop(self) -> None:
        """After a step or a validation: finish the run here, with a last validation and checkpoint."""
        self._stopped = True


def wanting(functions: Iterable[Any], kind: str) -> list[Any]:
    """Those of the callbacks or hooks that want this kind of event."""
    return [function for function in functions if kind in _wanted_by(function)]


def _wanted_by(function: Any) -> Any:
    """An attribute of this name that holds no kinds is the object's own business, such as a list of what it saw."""
    events = getattr(function, "events", None)
    events = [events] if isinstance(events, str) else events
    if not (isinstance(events, (list, tuple, set, frozenset)) and events and all(isinstance(e, str) for e in events)):
        return get_args(Kind)
    for wrong in set(events) - set(get_args(Kind)):
        raise JaglineError(f"there is no event {wrong!r}; {choices(wrong, get_args(Kind))}")
    return events


class LateCheckpoint(Event):
    """A "checkpoint" event that arrives after training has moved on. Its `model` is a copy, loaded on first use."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        self._later_model = vars(self).pop("model")

    @cached_property
    def model(self) -> nn.Module:  # type: ignore[override]
        model = copy.deepcopy(self._later_model)
        load_weights(model, self.path / WEIGHTS)
        return model
