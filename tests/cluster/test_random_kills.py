"""`jagline train ctr --exact` under SIGKILL. `make test-long` makes it 100 kills for each way of saving."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest
import warm_python
from click_logs import criteo_like
from toys import assert_same_bits, logged_steps, wait_for

KILLS = int(os.environ.get("JAGLINE_KILLS", "2"))
STEPS_PER_KILL = 40


def lines_in(run):
    return (run / "metrics.jsonl").read_bytes().count(b"\n") if (run / "metrics.jsonl").exists() else 0


@pytest.mark.timeout(200 + 60 * KILLS)
@pytest.mark.parametrize(
    "table_rows",
    [pytest.param(1000, marks=pytest.mark.long), 270_000],
    ids=["saved at once", "saved in the background"],
)
def test_a_run_killed_at_random_moments_ends_with_the_bits_of_an_unbroken_one(
    command, tmp_path, record_property, table_rows
):
    train, valid = criteo_like(tmp_path / "train.tsv", 700), criteo_like(tmp_path / "valid.tsv", 90, 1)
    steps = STEPS_PER_KILL * (KILLS + 1)
    job = ["train", "ctr", "--train", train, "--valid", valid, "--exact", "--steps", steps, "--schedule", "cosine"]
    job += ["--dropout", 0.2, "--clip", 0.5, "--hidden", 32, "--hash-buckets", table_rows, "--dim", 16]
    job += ["--checkpoint-every", 3, "--log-every", 1, "--valid-every-epochs", 1]
    command(*job, "--out", tmp_path / "unbroken")

    run, generator, workers, in_a_save = tmp_path / "run", random.Random(0), 1, 0
    saving = run / "checkpoints" / ".saving"
    for kill in range(KILLS):
        workers = generator.choice([count for count in (1, 2, 3, 4) if count != workers])
        arguments = [sys.executable, "-m", "jagline", *map(str, job), "--out", run, "--workers", str(workers)]
        with warm_python.Popen(arguments, stderr=subprocess.DEVNULL) as process:
            try:
                goal = lines_in(run) + generator.randint(7, 18)
                wait_for(lambda goal=goal: lines_in(run) >= goal or process.poll() is not None)
                if kill % 3 == 0:
                    while not saving.exists() and process.poll() is None:
                        pass
                else:
                    time.sleep(generator.uniform(0, 0.03))
            finally:
                process.kill()
        assert process.returncode == -signal.SIGKILL
        in_a_save += saving.exists()

    record_property("kills in a save", in_a_save)
    assert in_a_save or KILLS < 20  # a single try may come too late
    assert "resumed from step" in command(*job, "--out", run, "--workers", 2 if workers == 1 else 1).err
    assert logged_steps(run) == list(range(1, steps + 1))
    assert_same_bits(run, tmp_path / "unbroken")
    assert_same_bits(*(folder / "checkpoints" / f"step-{steps:09d}" for folder in (run, tmp_path / "unbroken")))


def test_two_jobs_that_want_one_file_pack_it_once(tmp_path):
    train = criteo_like(tmp_path / "train.tsv", 3000, seed=77)
    job = [sys.executable, "-m", "jagline", "train", "ctr", "--train", train, "--steps", "2", "--out"]
    jobs = [warm_python.Popen([*job, tmp_path / name], stderr=subprocess.PIPE, text=True) for name in "ab"]
    assert sum("packing" in process.communicate()[1] for process in jobs) == 1
    assert_same_bits(tmp_path / "a", tmp_path / "b")
