"""Two `ctr` jobs at once on one machine, and one alone, by how their threads wait.

python benchmarks/sharing.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from _page import options, publish, ratio, take_turns

import jagline as jl
from jagline.recipes.ctr._synthetic import write_criteo_like

FLAGS = "--batch-size 1024 --steps 300 --log-every 50 --dropout 0 --embedding-l2 0 --hash-buckets 1000000"
FLAGS += " --model deepfm"
CHOICES = {"OMP_NUM_THREADS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}


def rate(log: Path, jobs: int, **settings: str) -> float:
    """Each job's rows a second, on average."""
    environment = {name: value for name, value in os.environ.items() if name not in CHOICES} | settings
    os.sync()  # or the last job's checkpoint would be written beside this one
    time.sleep(2)
    with tempfile.TemporaryDirectory() as folder:
        runs = [f"{folder}/{number}" for number in range(jobs)]
        command = [sys.executable, "-m", "jagline", "train", "ctr", "--train", log, *FLAGS.split(), "--out"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        for job in [subprocess.Popen([*command, run], env=environment, **quiet) for run in runs]:
            assert job.wait() == 0
        lines = [line for run in runs for line in jl.Run(run).history[1:-1]]
    return statistics.harmonic_mean([line["rows_per_second"] for line in lines])


def main() -> None:
    chosen = options(__doc__, rounds=5).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log = write_criteo_like(Path(folder, "clicks.tsv"), 200_000)
        spinning = {"GOMP_SPINCOUNT": "300000"}  # OpenMP's own default
        methods = {
            "pair": lambda: rate(log, 2),
            "pair, one thread": lambda: rate(log, 2, OMP_NUM_THREADS="1"),
            "alone": lambda: rate(log, 1),
            "alone, spinning": lambda: rate(log, 1, **spinning),
        }
        found = take_turns(methods, chosen.rounds)
    rows = [
        ("Two at once", "Two with one thread each", ratio(found["pair"], found["pair, one thread"])),
        ("One alone", "One whose threads spin as OpenMP's usually do", ratio(found["alone"], found["alone, spinning"])),
    ]
    publish("sharing", ("Jobs with default threads", "Compared with", "Share of that rate"), rows, write=chosen.write)


if __name__ == "__main__":
    main()
