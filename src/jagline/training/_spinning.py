"""Keeping torch's threads from busy-waiting while other jobs need the cores.

Between two operations OpenMP's threads spin for milliseconds, which makes a lone job a tenth faster. Where jobs share
cores, they take the core from the very thread that they wait for, and each job becomes several times slower.

The length of the spin cannot be set once torch is imported. But GCC's OpenMP cuts it short whenever the process has
more OpenMP threads than cores (see GOMP_SPINCOUNT in its manual). So while the job has to queue for a core, it keeps
that many extra threads, asleep. No work goes to them, so no result changes.
"""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import torch

from jagline.util._threads import gomp_parallel

_USERS_CHOICES = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")
_SAMPLE_SECONDS = 0.1
_CROWDED = 0.2  # the share of a sample spent queueing; the job's own loading thread causes less
_CALM_SAMPLES = 10  # in a row, before the threads may spin again

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_Parallel = ctypes.CFUNCTYPE(None, _Task, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)


@contextmanager
def sharing_cores() -> Iterator[None]:
    """In the block, torch's threads spin only while the calling thread gets a core when it needs one. Linux only."""
    statistics = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
    chosen = any(name in os.environ for name in _USERS_CHOICES)
    if chosen or torch.get_num_threads() == 1 or not (gomp_parallel() and statistics.exists()):
        yield
        return
    done = threading.Event()
    watcher = threading.Thread(target=_watch, args=[_crowding(statistics, done)], name="jagline-cores", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _crowding(statistics: Path, done: threading.Event) -> Iterator[bool]:
    """For each sample until `done`, whether the thread spent much of it in the kernel's queue for a core."""

    def read() -> tuple[int, int]:
        return int(statistics.read_text().split()[1]), time.monotonic_ns()

    queued, now = read()
    while not done.wait(_SAMPLE_SECONDS):
        queued_before, before = queued, now
        queued, now = read()
        yield queued - queued_before > _CROWDED * (now - before)


def _watch(crowding: Iterator[bool]) -> None:
    while any(crowding):
        with ThreadPoolExecutor(1, "jagline-idle") as owner:  # OpenMP keeps a team until the thread that made it ends
            owner.submit(_start_idle_team).result()
            while any(islice(crowding, _CALM_SAMPLES)):
                pass


def _start_idle_team() -> None:
    _Parallel(gomp_parallel())(_Task(lambda data: None), None, len(os.sched_getaffinity(0)) + 1, 0)
