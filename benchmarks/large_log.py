"""A made-up click log goes through `pack`, `train`, `eval --by`, `predict` and `export --raw`, each in a fresh process.

Each one's time and peak memory are taken at the given size and at a tenth of it. Every id is in the log, and is kept
however rare. This needs Linux.

    python benchmarks/large_log.py --rows 30000000 --ids 10000000 --folder /scratch
"""

import gzip
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from _page import options, publish

FILES, ROWS_AT_ONCE = 12, 200_000
DEVICES = pa.array(["phone", "desktop", "tablet", "television"])
# A child's own ru_maxrss would count its parent's memory too.
COMMAND = """
import sys
from jagline.cli import main
if not (status := main()):
    print(next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if line.startswith("VmHWM")))
sys.exit(status)
"""


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int


def write_log(folder: Path, rows: int, ids: int) -> Path:
    """Gzipped CSV files. Half of the ids are users and half are items, some far commoner than others."""
    folder.mkdir()
    rng, each = np.random.default_rng(0), ids // 2
    for number, (first, last) in enumerate((rows * np.array([n, n + 1]) // FILES) for n in range(FILES)):
        with gzip.open(folder / f"{number:02}.csv.gz", "wb", compresslevel=1) as file:
            for start in range(first, last, ROWS_AT_ONCE):
                places = np.arange(start, min(start + ROWS_AT_ONCE, last))
                user, item = (
                    np.where(places < each, places * step % each, (each * rng.random(len(places)) ** 4).astype(int))
                    for step in (1, 1_000_003)
                )
                device, price = rng.choice(4, len(places), p=[0.6, 0.25, 0.1, 0.05]), rng.lognormal(2, 1, len(places))
                logit = np.sin(user) + np.cos(item) + 0.3 * device - 0.3 * np.log(price) - 1
                columns = {"user": _as_ids("u", user), "item": _as_ids("i", item), "device": DEVICES.take(device)}
                columns |= {"price": price.round(2), "click": 1 * (rng.logistic(size=len(places)) < logit)}
                pyarrow.csv.write_csv(pa.table(columns), file, pyarrow.csv.WriteOptions(include_header=start == first))
    return folder


def _as_ids(prefix: str, numbers: np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "")


def jagline(folder: Path, *arguments: object, **environment: str) -> Cost:
    """The peak is that of the first process alone."""
    environment = os.environ | environment | {"JAGLINE_CACHE": str(folder / "cache"), "ORT_DISABLE_TELEMETRY": "1"}
    start, command = time.perf_counter(), [sys.executable, "-c", COMMAND, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=folder, check=False)
    if done.returncode:
        raise SystemExit(f"{arguments[0]} ended with status {done.returncode}:\n{done.stderr}")
    return Cost(time.perf_counter() - start, int(done.stdout.split()[-1]))


def costs(folder: Path, rows: int, ids: int, steps: int | None) -> dict[str, Cost]:
    log, length = write_log(folder / "log", rows, ids), ["--epochs", 1] if steps is None else ["--steps", steps]
    training = ["--model", "deepfm", "--no-statistics", "--optimizer", "rowwise-adagrad", "--batch-size", 4096]
    commands = {
        "pack": ["pack", "ctr", log, "--out", "store", "--min-count", 1],
        "train": ["train", "ctr", "--train", "store", "--out", "run", *training, *length],
        "eval --by": ["eval", "run", log, "--by", "device"],
        "predict": ["predict", "run", log, "--out", "scores.parquet"],
        "export --raw": ["export", "run", "--raw", "--out", "served"],
    }
    found = {}
    for name, arguments in commands.items():
        found[name] = cost = jagline(folder, *arguments)
        print(f"{rows:,} rows, {name}: {cost.seconds:.0f} s, {cost.peak_bytes / 1e6:,.0f} MB", file=sys.stderr)
    return found


def main() -> None:
    parser = options(__doc__, rounds=1)
    parser.add_argument("--rows", type=int, default=30_000_000)
    parser.add_argument("--ids", type=int, default=10_000_000)
    parser.add_argument("--steps", type=int, help="train for this many steps, and not for an epoch")
    parser.add_argument("--folder", help="where the files go: about 100 bytes a row and 500 an id")
    chosen, found = parser.parse_args(), []
    for share in (10, 1):
        with tempfile.TemporaryDirectory(dir=chosen.folder) as name:
            found.append(costs(Path(name), chosen.rows // share, chosen.ids // share, chosen.steps))
    sizes = [f"{chosen.rows // share:,} rows" for share in (10, 1)]
    header = ["Command", *(f"{size}: {unit}" for size in sizes for unit in ("s", "MB"))]
    rows = [
        [f"`{name}`", *(f"{n:,.0f}" for own in found for n in (own[name].seconds, own[name].peak_bytes / 1e6))]
        for name in found[0]
    ]
    publish("large log", header, rows, write=chosen.write)


if __name__ == "__main__":
    main()
