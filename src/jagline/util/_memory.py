"""How much memory is free, and hints to the system about it. No hint changes any content, and each may be ignored."""

import ctypes
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from jagline.util._cgroups import own_cgroups

_HUGE_PAGE = 2 << 20
_HUGE_PAGE_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_MADV_COLLAPSE = 25  # Linux 6.1 and later; older ones do the same slowly, in the background

# By the version of cgroups: the file of the limit, and the keys of `memory.stat` that count all but the file cache.
_LIMIT_FILE = {2: "memory.max", 1: "memory.limit_in_bytes"}
_USED_KEYS = {2: "anon|shmem", 1: "total_rss|total_shmem"}


def available_memory() -> int:
    """The bytes that this process could still take, within its container's or its scheduler's limit."""
    with suppress(OSError, IndexError):
        free = int(re.findall("MemAvailable: *([0-9]+)", Path("/proc/meminfo").read_text())[0]) << 10
        return min([free, *_room_in_cgroups()])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4  # macOS does not say, so this is a guess


def _room_in_cgroups() -> Iterator[int]:
    for version, folder in own_cgroups("memory"):
        with suppress(OSError, ValueError):  # it is not visible from a container, or its limit is "max"
            used = re.findall(
                f"^(?:{_USED_KEYS[version]}) ([0-9]+)", (folder / "memory.stat").read_text(), re.MULTILINE
            )
            yield int((folder / _LIMIT_FILE[version]).read_text()) - sum(map(int, used))


@cache
def reuse_freed_memory() -> None:
    """Have glibc keep freed memory, which it would hand back after each step for the next to fault in again.

    Freeing one block of nearly 32 MiB makes it keep twice that: see M_MMAP_THRESHOLD in mallopt(3). A user's own
    MALLOC_ settings turn this off. It lasts for the whole process, so only the command and jagline's workers call this.
    """
    bytes(31 << 20)  # never touched, so it costs nothing


def ask_for_huge_pages(address: int, size: int, *, filled: bool) -> None:
    """With small pages, most random reads first walk the page tables. Memory that is `filled` already is moved now."""
    start, stop = address + -address % _HUGE_PAGE, (address + size) // _HUGE_PAGE * _HUGE_PAGE
    if stop > start and _has_huge_pages():
        for advice in (mmap.MADV_HUGEPAGE, _MADV_COLLAPSE) if filled else (mmap.MADV_HUGEPAGE,):
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), advice)


@cache
def _has_huge_pages() -> bool:
    try:
        return "[never]" not in _HUGE_PAGE_SETTING.read_text()
    except OSError:
        return False
