"""Linux's control groups, by which a container or a scheduler limits a process's cores and memory."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

_MEMBERSHIP = Path("/proc/self/cgroup")
_ROOT = Path("/sys/fs/cgroup")


def own_cgroups(controller: Literal["cpu", "memory"]) -> Iterator[tuple[int, Path]]:
    """The version (1 or 2) and folder of this process's group, and of each group above it, whose limits apply too.

    A container may not see all of these folders. Without control groups, as on macOS, there are none.
    """
    try:
        membership = _MEMBERSHIP.read_text()
    except OSError:
        return
    layouts = [(2, "^0::/(.*)", _ROOT), (1, f"^[0-9]+:{controller}(?:,cpuacct)?:/(.*)", _ROOT / controller)]
    for version, line, root in layouts:
        for own in map(Path, re.findall(line, membership, re.MULTILINE)):
            for group in (own, *own.parents):
                yield version, root / group
