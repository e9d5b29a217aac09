"""Durations: parsing them as people and schedulers write them, and timing the phases of a job."""

import math
import re
import time
from datetime import timedelta
from numbers import Real
from typing import Literal, get_args

from jagline.util._errors import JaglineError

_NUMBER = r"([0-9]+(?:\.[0-9]+)?)"
_WITH_UNITS = re.compile(rf"(?:{_NUMBER}d)?(?:{_NUMBER}h)?(?:{_NUMBER}m(?:in)?)?(?:{_NUMBER}s|^{_NUMBER})?")
_AS_A_CLOCK = re.compile(r"(?:([0-9]+)-)?([0-9]+):([0-9]{2}):([0-9]{2})")
_SECONDS = (86400, 3600, 60, 1, 1)


def seconds_in(name: str, duration: float | str | timedelta) -> float:
    """A duration in seconds, from a number, a `timedelta`, or text such as "90s", "3h45m" or "1-12:00:00"."""
    seconds = math.nan
    if isinstance(duration, timedelta):
        seconds = duration.total_seconds()
    elif isinstance(duration, str):
        text = duration.replace(" ", "").lower()
        if parts := _AS_A_CLOCK.fullmatch(text) or _WITH_UNITS.fullmatch(text):
            seconds = sum(float(part or 0) * unit for part, unit in zip(parts.groups(), _SECONDS, strict=False))
    elif isinstance(duration, Real) and not isinstance(duration, bool):
        seconds = float(duration)
    if not seconds > 0:
        raise JaglineError(f"{name} must be a time above 0, such as 90s, 45m, 3h30m or 1-12:00:00, not {duration!r}")
    return seconds


# --- Where a job's time goes.

Phase = Literal["data", "forward", "backward", "communication", "update", "device", "validation", "saving"]
STEP_PHASES = get_args(Phase)[:6]


class Stopwatch:
    """Adds up the host's time by phase. On a GPU the phases only queue work, and "device" is the wait for it."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.seconds: dict[str, float] = dict.fromkeys(get_args(Phase), 0.0)
        self._last = time.perf_counter()

    def lap(self, phase: Phase) -> None:
        """Add the time since the last lap to `phase`."""
        now = time.perf_counter()
        self.seconds[phase] += now - self._last
        self._last = now
