"""Sharing a kernel's rows among torch's own threads.

They spin between torch's operations, so a thread of ours would have to fight them for a core.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

_LEAST_ROWS = 4096  # for each thread: below this, taking turns at the GIL costs more than the thread saves
_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def in_parts(work: Callable[[slice], Any], rows: int) -> None:
    """Call `work` on ranges that make up `range(rows)`, at once if there are many. It must release the GIL."""
    threads = torch.get_num_threads()
    if threads == 1 or rows < threads * _LEAST_ROWS or (run_on_team := _openmp()) is None:
        work(slice(0, rows))
        return
    waiting = iter([slice(rows * part // threads, rows * (part + 1) // threads) for part in range(threads)])
    errors: list[BaseException] = []

    def take_parts(_: Any) -> None:
        try:
            for part in waiting:
                work(part)
        except BaseException as error:  # ctypes would print it and go on
            errors.append(error)

    run_on_team(_Task(take_parts), None, threads, 0)
    take_parts(None)  # in case a signal's handler cut a thread short before it began
    if errors:
        raise errors[0]


@cache
def _openmp() -> Any:
    """`#pragma omp parallel` as GCC compiles it, from the library that torch is linked to, or None."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
