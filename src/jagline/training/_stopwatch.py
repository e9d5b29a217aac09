"""Where a job's time goes."""

import time
from typing import Literal, get_args

Phase = Literal["data", "forward", "backward", "communication", "update", "device", "validation", "saving"]
STEP_PHASES = get_args(Phase)[:6]


class Stopwatch:
    """The host's time. On a GPU the phases only queue their work, and "device" is the time spent waiting for it."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.seconds: dict[str, float] = dict.fromkeys(get_args(Phase), 0.0)
        self._last = time.perf_counter()

    def lap(self, phase: Phase) -> None:
        """The time since the last lap went to `phase`."""
        now = time.perf_counter()
        self.seconds[phase] += now - self._last
        self._last = now
