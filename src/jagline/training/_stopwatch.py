"""Where a job's time goes."""

import time
from typing import Literal, get_args

import torch

Phase = Literal["data", "forward", "backward", "communication", "update", "validation", "saving"]
STEP_PHASES = get_args(Phase)[:5]


class Stopwatch:
    """Without `awaited`, a GPU's work counts where the host next waits for it, and measuring slows nothing."""

    def __init__(self, awaited: torch.device | None = None) -> None:
        self._gpu = awaited if awaited is not None and awaited.type == "cuda" else None
        self.restart()

    def restart(self) -> None:
        self.seconds: dict[str, float] = dict.fromkeys(get_args(Phase), 0.0)
        self._last = time.perf_counter()

    def lap(self, phase: Phase) -> None:
        """The time since the last lap went to `phase`."""
        if self._gpu is not None:
            torch.cuda.synchronize(self._gpu)
        now = time.perf_counter()
        self.seconds[phase] += now - self._last
        self._last = now
