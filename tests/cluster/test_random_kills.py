"""`jagline train ctr --exact` under SIGKILL. `make test-long` makes it 100 kills for each way of saving."""

import os
import random
import signal
import subprocess
import sys
import time

import psutil
import pytest
import warm_python
from click_logs import criteo_like
from toys import assert_same_bits, logged_steps, wait_for

KILLS = int(os.environ.get("JAGLINE_KILLS", "2"))
STEPS_PER_KILL = 40


def lines_in(run):
    return (run / "metrics.jsonl").read_bytes().count(b"\n") if (run / "metrics.jsonl").exists() else 0


def freeze_inside_a_save(process, marker):
    """Stop all of a job's processes while the marker of an unfinished save exists. A late stop is tried again."""
    family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
    while process.poll() is None:
        if marker.exists():
            for member in family:
                member.suspend()
            wait_for(lambda: all(map(is_stopped, family)))
            if marker.exists():
                return
            for member in family:
                member.resume()


def is_stopped(process):
    """Linux shows each thread's state, and the thread that saves may stop after the main one."""
    threads = [psutil.Process(thread.id) for thread in process.threads()] if sys.platform == "linux" else [process]
    return all(thread.status() == psutil.STATUS_STOPPED for thread in threads)


@pytest.mark.timeout(200 + 60 * KILLS)
@pytest.mark.parametrize(
    "table_rows",
    [pytest.param(1000, marks=pytest.mark.long), 270_000],
    ids=["saved at once", "saved in the background"],
)
def test_a_run_killed_at_random_moments_ends_with_the_bits_of_an_unbroken_one(command, tmp_path, table_rows):
    train, valid = criteo_like(tmp_path / "train.tsv", 700), criteo_like(tmp_path / "valid.tsv", 90, 1)
    steps = STEPS_PER_KILL * (KILLS + 1)
    job = ["train", "ctr", "--train", train, "--valid", valid, "--exact", "--steps", steps, "--schedule", "cosine"]
    job += ["--dropout", 0.2, "--clip", 0.5, "--hidden", 32, "--hash-buckets", table_rows, "--dim", 16]
    job += ["--log-every", 1, "--valid-every-epochs", 1]
    command(*job, "--out", tmp_path / "unbroken")

    run, generator, workers = tmp_path / "run", random.Random(0), 1
    saving = run / "checkpoints" / ".saving"
    for kill in range(KILLS):
        workers = generator.choice([count for count in (1, 2, 3, 4) if count != workers])
        arguments = [sys.executable, "-m", "jagline", *map(str, job), "--out", run, "--workers", str(workers)]
        arguments += ["--checkpoint-every", "3"]
        in_a_save = kill % 3 == 0
        with warm_python.Popen(arguments, stderr=subprocess.DEVNULL) as process:
            try:
                goal = lines_in(run) + generator.randint(7, 18)
                wait_for(lambda goal=goal: lines_in(run) >= goal or process.poll() is not None)
                if in_a_save:
                    freeze_inside_a_save(process, saving)
                else:
                    time.sleep(generator.uniform(0, 0.03))
            finally:
                process.kill()
        assert process.returncode == -signal.SIGKILL
        assert saving.exists() or not in_a_save

    assert "resumed from step" in command(*job, "--out", run, "--workers", 2 if workers == 1 else 1).err
    assert logged_steps(run) == list(range(1, steps + 1))
    assert_same_bits(run, tmp_path / "unbroken")
    assert_same_bits(*(folder / "checkpoints" / f"step-{steps:09d}" for folder in (run, tmp_path / "unbroken")))


def test_two_jobs_that_want_one_file_pack_it_once(tmp_path):
    train = criteo_like(tmp_path / "train.tsv", 3000, seed=77)
    job = [
        sys.executable,
        "-m",
        "jagline",
        "train",
        "ctr",
        "--train",
        train,
        "--steps",
        "2",
        "--hidden",
        "8",
        "--dim",
        "2",
        "--out",
    ]
    jobs = [warm_python.Popen([*job, tmp_path / name], stderr=subprocess.PIPE, text=True) for name in "ab"]
    assert sum("packing" in process.communicate()[1] for process in jobs) == 1
    assert_same_bits(tmp_path / "a", tmp_path / "b")
