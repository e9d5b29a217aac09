"""Hints to the system about memory. None changes any content, and each may be ignored."""

import ctypes
import mmap
from functools import cache
from pathlib import Path

_HUGE_PAGE = 2 << 20
_HUGE_PAGE_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_MADV_COLLAPSE = 25  # Linux 6.1 and later; older ones do the same slowly, in the background


@cache
def reuse_freed_memory() -> None:
    """Otherwise glibc hands a step's few megabytes back to the system, and the next step faults each page in again.

    Freeing one block of nearly 32 MiB makes it keep twice that: see M_MMAP_THRESHOLD in mallopt(3). A user's own
    MALLOC_ settings turn this off. It lasts for the whole process, so only the command and jagline's own workers ask.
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
