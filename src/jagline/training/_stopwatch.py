"""Where a step's time goes."""

import time
from typing import Literal, get_args

import torch

Phase = Literal["data", "forward", "backward", "communication", "update"]


class Stopwatch:
    """This base measures nothing, and is what `fit` uses."""

    def lap(self, phase: Phase) -> None:
        """The time since the last lap went to `phase`."""


class RunningStopwatch(Stopwatch):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.reset()

    def reset(self) -> None:
        self.seconds: dict[str, float] = dict.fromkeys(get_args(Phase), 0.0)
        self._last = time.perf_counter()

    def lap(self, phase: Phase) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        now = time.perf_counter()
        self.seconds[phase] += now - self._last
        self._last = now
