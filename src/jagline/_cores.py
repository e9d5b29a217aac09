"""How many cores this process may keep busy, and how its threads wait."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from jagline._cgroups import own_cgroups

# By the version of cgroups: the files that give the CPU quota, and then its period.
_QUOTA_FILES = {2: ["cpu.max"], 1: ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}
_SPINS = 1000
_LOOKS, _SECONDS_BETWEEN = 5, 0.002
_LOAD = Path("/proc/loadavg")


@cache
def usable_cores() -> int:
    """Within its container's or its scheduler's limit, which torch's own count ignores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_quotas()])


def within_limit(threads: int) -> int:
    """`threads`, but at most the usable cores, unless the user has set OMP_NUM_THREADS.

    With more threads than its quota, a process is paused as a whole in the middle of each step.
    """
    return threads if "OMP_NUM_THREADS" in os.environ else min(threads, usable_cores())


def brief_spinning() -> dict[str, str]:
    """Environment variables that shorten OpenMP's busy-waiting. They must be set before torch is imported.

    Between two operations OpenMP's threads spin for milliseconds. Where jobs share cores, they take the core from the
    very thread that they wait for. But spinning makes a lone job a tenth faster, so this is empty unless the machine is
    busy. It is also empty if the user has set such a variable.
    """
    chosen = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys()
    return {"GOMP_SPINCOUNT": str(_SPINS)} if not chosen and _is_busy() else {}


def _is_busy() -> bool:
    """Whether other processes' running threads leave too few cores, in the majority of a few quick samples."""
    crowded = 0
    with suppress(OSError, IndexError, ValueError):
        for _ in range(_LOOKS):
            others = int(_LOAD.read_text().split()[3].partition("/")[0]) - 1
            crowded += others + usable_cores() > (os.cpu_count() or 1)
            time.sleep(_SECONDS_BETWEEN)
    return crowded > _LOOKS // 2


def _quotas() -> Iterator[int]:
    """Each limit on this process's CPU time, in whole cores."""
    for version, folder in own_cgroups("cpu"):
        with suppress(OSError, ValueError):  # it is not visible from a container, or its limit is "max"
            quota, period = map(int, " ".join((folder / name).read_text() for name in _QUOTA_FILES[version]).split())
            if quota > 0:
                yield math.ceil(quota / period)
