"""The idle threads that shorten OpenMP's busy-waiting. `benchmarks/sharing.py` shows what they gain."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import toys

import jagline as jl
from jagline.training import _spinning
from jagline.util._threads import gomp_parallel

pytestmark = pytest.mark.skipif(
    not (Path("/proc/self/schedstat").exists() and gomp_parallel()), reason="needs Linux and GCC's OpenMP"
)


@pytest.fixture
def two_threads(monkeypatch):
    for name in _spinning._USERS_CHOICES:
        monkeypatch.delenv(name, raising=False)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def running(name):
    return any(thread.name.startswith(name) for thread in threading.enumerate())


def test_idle_threads_outnumber_the_cores_from_a_crowded_sample_until_a_calm_spell():
    calm, seen, added = [False] * _spinning._CALM_SAMPLES, [], []
    before = set(Path("/proc/self/task").iterdir())

    def samples():
        for crowded in [False, True, *calm[1:], True, *calm, False, True]:
            yield crowded
            seen.append(running("jagline-idle"))
            added.append(len(set(Path("/proc/self/task").iterdir()) - before))

    _spinning._watch(samples())
    assert seen == [False, *[True] * (2 * len(calm)), False, False, True]
    assert added[1] > len(os.sched_getaffinity(0))
    assert not running("jagline-idle")


def test_a_process_on_the_same_core_is_noticed(two_threads):
    cores = os.sched_getaffinity(0)
    with _spinning.sharing_cores():
        os.sched_setaffinity(0, [min(cores)])  # of this thread, and so of its child
        rival = subprocess.Popen([sys.executable, "-c", "while True: pass"])
        try:
            deadline = time.monotonic() + 30
            while not running("jagline-idle"):
                assert time.monotonic() < deadline
        finally:
            os.sched_setaffinity(0, cores)
            rival.kill()
            rival.wait()
    assert not running("jagline-idle")
    assert not running("jagline-cores")


@pytest.mark.parametrize("chosen", [None, "OMP_WAIT_POLICY"])
def test_fit_watches_unless_the_user_has_chosen_how_threads_wait(tmp_path, monkeypatch, two_threads, chosen):
    if chosen:
        monkeypatch.setenv(chosen, "ACTIVE")
    seen = set()
    how = {"optimizer": toys.adam, "batch_size": 4, "callbacks": [lambda event: seen.add(running("jagline-cores"))]}
    jl.fit(toys.Net(), toys.BCE, toys.store(tmp_path / "rows", 8), out=tmp_path / "run", **how)
    assert seen == {not chosen}
