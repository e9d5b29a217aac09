"""Time and private memory of packing Criteo-like lines, at two sizes and against pandas, and of training on them.

    python benchmarks/packing.py

Each measurement runs in a fresh process, after a small untimed run that loads the compiled kernels. Private memory is
the peak of RssAnon, so this needs Linux.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from jagline.recipes.ctr._synthetic import write_criteo_like


def pack_with_jagline(path: Path) -> None:
    from jagline.recipes.ctr._features import Features, Inputs

    Features.fit_and_pack([path], Inputs(), path.with_suffix(".store"))


def factorize_with_pandas(path: Path) -> None:
    import pandas

    frame = pandas.read_csv(path, sep="\t", header=None)
    for name in frame.columns[1:]:
        pandas.factorize(frame[name])


METHODS = {"jagline": pack_with_jagline, "pandas": factorize_with_pandas}


def private_bytes(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) << 10 for line in lines if line.startswith("RssAnon:")), 0)


def run_with_peak_memory(command: list[str]) -> tuple[str, int]:
    """A command's standard output, which must be short, and its peak private memory in bytes."""
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        while process.poll() is None:
            peak = max(peak, private_bytes(process.pid))
            time.sleep(0.01)
        output = process.communicate()[0]
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return output, peak


def measure(method: str, path: Path, warm_up: Path) -> tuple[float, int]:
    output, peak = run_with_peak_memory([sys.executable, __file__, "--time", method, str(warm_up), str(path)])
    for store in path.parent.glob("*.store"):
        shutil.rmtree(store)
    return json.loads(output), peak


def training_memory(path: Path) -> int:
    """The peak while `jagline train ctr` takes one epoch over a store of these lines."""
    command, store, run = (
        [sys.executable, "-m", "jagline"],
        str(path.with_suffix(".store")),
        str(path.with_suffix(".run")),
    )
    subprocess.run([*command, "pack", "ctr", str(path), "--out", store], check=True, capture_output=True)
    training = ["train", "ctr", "--train", store, "--out", run, "--epochs", "1", "--batch-size", "1024"]
    peak = run_with_peak_memory([*command, *training])[1]
    for folder in (store, run):
        shutil.rmtree(folder)
    return peak


def time_here(method: str, warm_up: str, path: str) -> None:
    METHODS[method](Path(warm_up))
    start = time.perf_counter()
    METHODS[method](Path(path))
    print(json.dumps(time.perf_counter() - start))


def compare(small: int, versus: int) -> None:
    results, training = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        warm_up = write_criteo_like(Path(folder) / "warm-up.tsv", 1000)
        # The first run may have to compile the kernels, which takes memory of its own.
        measure("jagline", write_criteo_like(Path(folder) / "lines.tsv", 1000), warm_up)
        for rows in dict.fromkeys((small, 10 * small, versus)):
            path = write_criteo_like(Path(folder) / "lines.tsv", rows)
            for method in METHODS if rows == versus else ["jagline"]:
                seconds, peak = results[method, rows] = measure(method, path, warm_up)
                print(
                    f"{method:8} {rows:>10,} lines {seconds:6.2f} s {rows / seconds:>9,.0f} lines/s {peak >> 20:5} MiB"
                )
            if rows in (small, 10 * small):
                training[rows] = training_memory(path)
                print(f"training {rows:>10,} lines {training[rows] >> 20:5} MiB")
    time_ratio, memory_ratio = np.divide(results["jagline", 10 * small], results["jagline", small])
    print(f"ten times the lines: {time_ratio:.1f} times the time, {memory_ratio:.2f} times the private memory")
    print(f"ten times the lines: {training[10 * small] / training[small]:.2f} times the private memory in training")
    ratio = results["jagline", versus][0] / results["pandas", versus][0]
    print(f"{versus:,} lines: {ratio:.2f} times the time of pandas.read_csv and factorize")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=200_000, help="the smaller size; the larger is ten times this")
    parser.add_argument("--pandas-rows", type=int, default=1_000_000, help="the size at which pandas is compared")
    parser.add_argument("--time", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.time:
        time_here(*arguments.time)
    else:
        compare(arguments.rows, arguments.pandas_rows)
