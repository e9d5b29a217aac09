"""What a callback is told."""

import copy
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from torch import nn, optim

from jagline.runs._layout import WEIGHTS
from jagline.runs._weights import load_weights


@dataclass(kw_only=True)
class Event:
    """Given to each callback, on worker 0 alone, and to each hook, on every worker. Only a hook may change the model
    or the optimiser. Only hooks are told of the "start", on a resume too, and only callbacks of a "checkpoint".

    Args:
        kind: What just happened. A large checkpoint is written in the background, and reported once it is finished.
        step: The number of steps done; for a checkpoint, its own.
        model: As it was at `step`.
        scores: The step's losses, or the validation's scores.
        optimizer: Of several, one whose `param_groups` are all of theirs.
        path: The new checkpoint's folder, or else the run's.
    """

    kind: Literal["start", "step", "validation", "checkpoint", "end"]
    step: int
    model: nn.Module
    scores: dict[str, float]
    path: Path
    optimizer: optim.Optimizer = None  # type: ignore[assignment]
    _stopped: bool = field(default=False, init=False, repr=False)

    def stop(self) -> None:
        """After a step or a validation: finish the run here, with a last validation and checkpoint."""
        self._stopped = True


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
