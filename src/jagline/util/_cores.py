"""How many cores this process may keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from jagline.util._cgroups import own_cgroups

# By the version of cgroups: the files that give the CPU quota, and then its period.
_QUOTA_FILES = {2: ["cpu.max"], 1: ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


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


def _quotas() -> Iterator[int]:
    """Each limit on this process's CPU time, in whole cores."""
    for version, folder in own_cgroups("cpu"):
        with suppress(OSError, ValueError):  # it is not visible from a container, or its limit is "max"
            quota, period = map(int, " ".join((folder / name).read_text() for name in _QUOTA_FILES[version]).split())
            if quota > 0:
                yield math.ceil(quota / period)
