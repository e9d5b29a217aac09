"""Schedulers' signals and the time limit: the job saves, and says by its status why it left."""

import os
import signal
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial

import psutil
import pytest
import toys
from click_logs import criteo_like
from launched import JAGLINE, ctr_job, run_together, running
from toys import BCE, Net, adam, assert_same_bits, wait_for

import jagline as jl
from jagline.cli import main
from jagline.util._durations import seconds_in


def fit(out, **options):
    return jl.fit(
        Net(noisy=True), BCE, list(toys.rows(40)), out=out, optimizer=adam, batch_size=5, exact=True, **options
    )


def signalling(*numbers):
    def callback(event):
        for number in numbers if (event.kind, event.step) == ("step", 3) else ():
            os.kill(os.getpid(), number)
            time.sleep(0.02)

    return callback


@pytest.mark.parametrize(
    ("numbers", "workers"),
    [([signal.SIGUSR1], 1), ([signal.SIGHUP], 1), ([signal.SIGTERM] * 2, 1), ([signal.SIGUSR2], 2)],
)
def test_a_schedulers_signal_saves_a_checkpoint(tmp_path, numbers, workers, request):
    request.addfinalizer(partial(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.SIG_DFL)))  # nohup
    with pytest.raises(SystemExit) as left:
        fit(tmp_path / "run", callbacks=[signalling(*numbers)], workers=workers)
    assert (left.value.code, jl.Run(tmp_path / "run").step) == (128 + numbers[0], 4)
    assert_same_bits(fit(tmp_path / "run").path, fit(tmp_path / "unbroken").path)


@pytest.mark.parametrize("earlier", [[], [signal.SIGUSR1]])
def test_a_second_ctrl_c_leaves_at_once(tmp_path, earlier):
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, callbacks=[signalling(*earlier, signal.SIGINT, signal.SIGINT)])
    assert jl.Run(tmp_path).step == 0


def test_a_signal_to_workers_that_are_still_starting_is_not_a_failure(tmp_path):
    arguments = [*JAGLINE, *ctr_job(tmp_path), "--out", tmp_path / "run", "--workers", 2]

    def is_importing(process):
        with suppress(psutil.Error):
            return "-P" in process.cmdline() and any("torch" in part.path for part in process.memory_maps())

    with running((arguments, {})) as (job,):
        (worker,) = wait_for(lambda: list(filter(is_importing, psutil.Process(job.pid).children())))
        for process in (job, worker):
            process.send_signal(signal.SIGUSR1)
        _, errors = job.communicate()
    assert job.returncode == 128 + signal.SIGUSR1, errors


def test_under_nohup_a_hangup_is_still_ignored(tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert fit(tmp_path, callbacks=[signalling(signal.SIGHUP)]).finished
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_job_that_is_requeued_at_each_time_limit_ends_as_an_unbroken_one(tmp_path, capsys):
    options = {"recovery": jl.Recovery(time_limit=1e-3), "callbacks": [lambda event: time.sleep(0.05)]}
    statuses = []
    while not (tmp_path / "run").exists() or not jl.Run(tmp_path / "run").finished:
        try:
            fit(tmp_path / "run", **options)
            statuses.append(0)
        except SystemExit as left:
            statuses.append(left.code)
    assert statuses == [75] * (len(statuses) - 1) + [0]
    assert len(statuses) >= 4
    assert "the time limit is reached; step" in capsys.readouterr().err
    assert_same_bits(tmp_path / "run", fit(tmp_path / "unbroken").path)


def test_the_command_takes_a_time_limit(tmp_path, command):
    job = ["train", "ctr", "--train", criteo_like(tmp_path / "log.tsv", 200), "--out", tmp_path / "run"]
    assert "--time-limit must be a time" in command(*job, "--time-limit", "soon", status=2).err
    with pytest.raises(SystemExit) as left:
        main([*map(str, job), "--steps", "100000", "--time-limit", "0.01s"])
    assert left.value.code == 75
    assert 0 < jl.Run(tmp_path / "run").step < 100000


def test_one_ranks_time_limit_stops_all_with_the_same_status(tmp_path):
    """Ranks start at different times, and srun reports the highest status."""
    arguments = [*JAGLINE, *ctr_job(tmp_path, 100000), "--out", tmp_path / "run", "--time-limit"]
    ranks = (
        ([*arguments, limit], {"env": os.environ | {"SLURM_PROCID": rank, "SLURM_NTASKS": "2", "SLURM_NNODES": "1"}})
        for rank, limit in (("0", "1h"), ("1", "0.01s"))
    )
    (_, first), (_, second) = run_together(*ranks, status=75)
    assert f"the time limit is reached; step {jl.Run(tmp_path / 'run').step} is saved" in first
    assert "time limit" not in second


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        (90, 90),
        ("90", 90),
        ("1.5h", 5400),
        ("3H 45min", 13500),
        ("1d2s", 86402),
        ("1-02:03:04", 93784),
        (timedelta(1), 86400),
    ],
)
def test_durations_are_read(given, seconds):
    assert seconds_in("it", given) == seconds


@pytest.mark.parametrize("given", ["", "0", "-5", "3:45", "1h30", "two hours", True, float("nan")])
def test_an_unclear_duration_is_refused(given):
    with pytest.raises(jl.JaglineError, match="time_limit must be a time above 0"):
        jl.Recovery(time_limit=given)
