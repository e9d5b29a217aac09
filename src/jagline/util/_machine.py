"""The cores and memory that this process may use, and hints to the system about memory."""

import ctypes
import math
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Literal

# --- Linux's control groups, by which a container or a scheduler limits a process's cores and memory.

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


# --- Cores.

# By the version of cgroups: the files that give the CPU quota, and then its period.
_QUOTA_FILES = {2: ["cpu.max"], 1: ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


@cache
def usable_cores() -> int:
    """The cores within this process's container or scheduler limit, which torch's own count ignores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_quotas()])


def within_limit(threads: int) -> int:
    """`threads`, but at most the usable cores, unless the user has set OMP_NUM_THREADS.

    With more threads than its quota, a process is paused as a whole in the middle of each step.
    """
    return threads if "OMP_NUM_THREADS" in os.environ else min(threads, usable_cores())


def threads_for_each(workers: int, threads: int) -> int:
    """A worker's share of `threads`."""
    return max(1, within_limit(threads) // workers)


def _quotas() -> Iterator[int]:
    """Each limit on this process's CPU time, in whole cores."""
    for version, folder in own_cgroups("cpu"):
        with suppress(OSError, ValueError):  # it is not visible from a container, or its limit is "max"
            quota, period = map(int, " ".join((folder / name).read_text() for name in _QUOTA_FILES[version]).split())
            if quota > 0:
                yield math.ceil(quota / period)


# --- Memory. No hint changes any content, and the system may ignore each.

_KEPT_MEMORY, _HEAP_BLOCK = 256 << 20, 120 << 10  # glibc may map a larger block apart from its heap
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


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """In the block, a step's tensors reuse the last step's memory, and do not fault in new pages. No setting changes.

    glibc gives back only the top of its heap, and maps a large block afresh only if no free one fits. So the heap is
    grown, untouched, and its top block is held.
    """
    library = ctypes.CDLL(None)
    library.malloc.restype, library.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    *others, top = sorted(library.malloc(_HEAP_BLOCK) or 0 for _ in range(_KEPT_MEMORY // _HEAP_BLOCK))
    for block in others:
        library.free(block)
    try:
        yield
    finally:
        library.free(top)


def ask_for_huge_pages(address: int, size: int, *, filled: bool) -> None:
    """Ask for huge pages, which spare random reads most page-table walks. Memory that is `filled` is moved now."""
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


def return_free_memory() -> None:
    """Give the system what Arrow and glibc's heap have freed. Small blocks that live on keep it resident otherwise."""
    import pyarrow as pa

    pa.default_memory_pool().release_unused()
    with suppress(AttributeError):  # other C libraries have no such call
        ctypes.CDLL(None).malloc_trim(0)
