"""How many cores this process may keep busy, and how its threads wait."""

import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

# For cgroups 2 and 1: the line in /proc/self/cgroup, the root, and the files that give the quota and its period.
_CGROUPS = (
    ("^0::/(.*)", Path("/sys/fs/cgroup"), ["cpu.max"]),
    ("^[0-9]+:cpu(?:,cpuacct)?:/(.*)", Path("/sys/fs/cgroup/cpu"), ["cpu.cfs_quota_us", "cpu.cfs_period_us"]),
)
_SPINS = 1000
_LOOKS, _SECONDS_BETWEEN = 5, 0.002
_LOAD = Path("/proc/loadavg")


@cache
def usable_cores() -> int:
    """Within its container's or its scheduler's limit, which torch's own count ignores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError):
        return min([cores, *_quotas(Path("/proc/self/cgroup").read_text())])
    return cores


def within_limit(threads: int) -> int:
    """More threads than the quota allows would be paused together, in the middle of a step. OMP_NUM_THREADS decides."""
    return threads if "OMP_NUM_THREADS" in os.environ else min(threads, usable_cores())


def brief_spinning() -> dict[str, str]:
    """The environment for a process that has yet to import torch, unless the user has chosen.

    Between two operations OpenMP's threads spin for milliseconds. Where jobs share cores, they then keep out the very
    thread that they wait for. A job that is alone gains a tenth by it, so this is only for a machine that is busy.
    """
    chosen = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys()
    return {"GOMP_SPINCOUNT": str(_SPINS)} if not chosen and _is_busy() else {}


def _is_busy() -> bool:
    """Whether, at most of a few moments, other threads leave too few cores for this process's."""
    crowded = 0
    with suppress(OSError, IndexError, ValueError):
        for _ in range(_LOOKS):
            others = int(_LOAD.read_text().split()[3].partition("/")[0]) - 1
            crowded += others + usable_cores() > (os.cpu_count() or 1)
            time.sleep(_SECONDS_BETWEEN)
    return crowded > _LOOKS // 2


def _quotas(membership: str) -> Iterator[int]:
    for line, root, files in _CGROUPS:
        for own in map(Path, re.findall(line, membership, re.MULTILINE)):
            for group in (own, *own.parents):
                with suppress(OSError, ValueError):  # it is not visible from a container, or its limit is "max"
                    quota, period = map(int, " ".join((root / group / name).read_text() for name in files).split())
                    if quota > 0:
                        yield math.ceil(quota / period)
