"""What a callback is told."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from torch import nn


@dataclass(kw_only=True)
class Event:
    """Given to each callback, on worker 0 alone. A callback may read the model, but must not change it.

    Args:
        kind: What just happened.
        step: The number of steps done.
        scores: The step's losses, or the validation's scores.
        path: The new checkpoint's folder, or else the run's.
    """

    kind: Literal["step", "validation", "checkpoint", "end"]
    step: int
    model: nn.Module
    scores: dict[str, float]
    path: Path
    _stopped: bool = field(default=False, init=False, repr=False)

    def stop(self) -> None:
        """After a step or a validation: finish the run here, with a last validation and checkpoint."""
        self._stopped = True
