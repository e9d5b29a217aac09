"""Time and private memory of packing Criteo-like lines: at two sizes, on two workers and against pandas.

Each measurement runs in a fresh process, after a small untimed run that loads the compiled kernels. Private memory is
the peak of RssAnon, so this needs Linux.
"""

import argparse
import gzip
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from _page import options, publish, ratio, take_turns

from jagline.recipes.ctr._synthetic import write_criteo_like


def pack_with_jagline(path: Path) -> None:
    from jagline.pipeline._packing import pack
    from jagline.recipes.ctr import recipe

    pack(recipe, [str(path)], path.with_suffix(".store"), recipe.Options(), None)


def factorize_with_pandas(path: Path) -> None:
    import pandas

    frame = pandas.read_csv(path, sep="\t", header=None)
    for name in frame.columns[1:]:
        pandas.factorize(frame[name])


def join_with_jagline(log: Path) -> None:
    from jagline.pipeline._packing import pack
    from jagline.recipes.ctr import recipe

    tables = tuple(str(log.with_name(name)) for name in ("users.csv", "items.csv"))
    pack(recipe, [str(log)], log.with_suffix(".store"), recipe.Options(join=tables), None)


def merge_with_pandas(log: Path) -> None:
    import pandas

    rows = pandas.read_csv(log)
    for name in ("users.csv", "items.csv"):
        rows = rows.merge(pandas.read_csv(log.with_name(name)), how="left")
    rows.to_parquet(merged := log.with_suffix(".parquet"))
    del rows
    pack_with_jagline(merged)


METHODS = {
    "jagline": pack_with_jagline,
    "pandas": factorize_with_pandas,
    "join": join_with_jagline,
    "merge": merge_with_pandas,
}


def write_joined_log(folder: Path, rows: int) -> Path:
    """Two keys a row, and tables of a tenth as many users and items, with five numbers and five categories each."""
    import pandas

    folder.mkdir()
    rng, keys = np.random.default_rng(0), rows // 10
    for key in ("user", "item"):
        numbers = {f"{key}_x{n}": rng.lognormal(size=keys).round(3) for n in range(5)}
        words = {
            f"{key}_w{n}": np.char.add("word", rng.integers(5 ** (n + 1), size=keys).astype(str)) for n in range(5)
        }
        pandas.DataFrame({key: np.arange(keys)} | numbers | words).to_csv(folder / f"{key}s.csv", index=False)
    log = {
        "user": rng.integers(keys, size=rows),
        "item": rng.zipf(1.1, rows) % keys,
        "click": rng.integers(2, size=rows),
    }
    pandas.DataFrame(log).to_csv(folder / "log.csv", index=False)
    return folder / "log.csv"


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
    for store in {*path.parent.glob("*.store"), *warm_up.parent.glob("*.store")}:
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
    training = [
        "train",
        "ctr",
        "--train",
        store,
        "--out",
        run,
        "--model",
        "deepfm",
        "--epochs",
        "1",
        "--batch-size",
        "1024",
    ]
    peak = run_with_peak_memory([*command, *training])[1]
    for folder in (store, run):
        shutil.rmtree(folder)
    return peak


def time_here(method: str, warm_up: str, path: str) -> None:
    METHODS[method](Path(warm_up))
    start = time.perf_counter()
    METHODS[method](Path(path))
    print(json.dumps(time.perf_counter() - start))


def against_pandas(table: str, titles: dict[str, str], path: Path, warm_up: Path, rounds: int, *, write: bool) -> None:
    """The first of the methods that `titles` names is the peer."""
    results, peer = (
        take_turns({name: partial(measure, name, path, warm_up) for name in titles}, rounds),
        next(iter(titles)),
    )
    seconds, peaks = ({name: [each[part] for each in found] for name, found in results.items()} for part in (0, 1))
    rows = [
        (
            title,
            f"{statistics.median(seconds[name]):.1f}",
            "" if name == peer else ratio(seconds[name], seconds[peer]),
            mebibytes(max(peaks[name])),
        )
        for name, title in titles.items()
    ]
    publish(table, ("Method", "Seconds", "Share of pandas' time", "Memory"), rows, write=write)


def growth(folder: Path, warm_up: Path, *, write: bool) -> None:
    rows = []
    for lines in (200_000, 2_000_000):
        path = write_criteo_like(folder / "lines.tsv", lines)
        seconds, peak = measure("jagline", path, warm_up)
        rows.append((f"{lines:,}", f"{seconds:.1f}", mebibytes(peak), mebibytes(training_memory(path))))
    publish(
        "growth", ("Lines", "Seconds to pack", "Memory in packing", "Memory in an epoch of training"), rows, write=write
    )


def joins(folder: Path, rounds: int, *, write: bool) -> None:
    titles = {"merge": "`pandas.merge`, a Parquet file, then packing", "join": "Packing with `--join`"}
    log, warm_up = write_joined_log(folder / "joins", 2_000_000), write_joined_log(folder / "few", 1000)
    against_pandas("joins", titles, log, warm_up, rounds, write=write)


def pack_on_workers(files: Path, workers: int) -> tuple[float, list[float], int]:
    """The command's seconds on a core for each worker, each process's CPU seconds, and the most memory of one."""
    cores, store = sorted(os.sched_getaffinity(0))[:workers], files.with_suffix(".store")
    command = [sys.executable, "-m", "jagline", "pack", "ctr", str(files), "--out", str(store), f"--workers={workers}"]
    quiet, spent, peak, start = subprocess.DEVNULL, {}, 0, time.perf_counter()
    with psutil.Popen(command, stdout=quiet, stderr=quiet, preexec_fn=lambda: os.sched_setaffinity(0, cores)) as main:
        while main.poll() is None:
            with suppress(psutil.Error, OSError):
                for process in (main, *main.children(recursive=True)):
                    spent[process.pid], peak = sum(process.cpu_times()[:2]), max(peak, private_bytes(process.pid))
            time.sleep(0.05)
    seconds = time.perf_counter() - start
    shutil.rmtree(store)  # which is absent if the command failed
    return seconds, [each for each in spent.values() if each > 0.1], peak


def sharing(folder: Path, warm_up: Path, lines: int, rounds: int, *, write: bool) -> None:
    """Gzipped files of half a million lines. Two take turns, since making the lines takes longer than packing them."""
    (files := folder / "gzipped").mkdir()
    for number in range(max(2, lines // 500_000)):
        if number < 2:
            text = write_criteo_like(folder / "lines.tsv", 500_000, seed=number).read_bytes()
            (files / f"{number}.tsv.gz").write_bytes(gzip.compress(text, 1))
        else:
            shutil.copy(files / f"{number % 2}.tsv.gz", files / f"{number}.tsv.gz")
    pack_on_workers(warm_up, 1)
    results = take_turns({str(workers): partial(pack_on_workers, files, workers) for workers in (1, 2)}, rounds)
    seconds = {workers: [each[0] for each in found] for workers, found in results.items()}
    rows = [
        (
            f"{lines:,}",
            workers,
            f"{statistics.median(seconds[workers]):.1f}",
            "" if workers == "1" else ratio(seconds["1"], seconds[workers]),
            ", ".join(f"{each:.1f}" for each in found[-1][1]),
            mebibytes(max(each[2] for each in found)),
        )
        for workers, found in results.items()
    ]
    header = (
        "Lines",
        "Workers",
        "Seconds",
        "Speed-up",
        "CPU seconds of the command and of each worker",
        "Memory of a process",
    )
    publish("packing workers", header, rows, write=write)


def mebibytes(size: int) -> str:
    return f"{size >> 20} MiB"


def main() -> None:
    parser = options(__doc__, rounds=5)
    parser.add_argument("--time", nargs=3, help=argparse.SUPPRESS)
    parser.add_argument("--only-workers", action="store_true", help="compare one worker with two, and nothing else")
    parser.add_argument("--gzipped-lines", type=int, default=16_000_000)
    chosen = parser.parse_args()
    if chosen.time:
        time_here(*chosen.time)
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        warm_up = write_criteo_like(folder / "warm-up.tsv", 1000)
        sharing(folder, warm_up, chosen.gzipped_lines, chosen.rounds, write=chosen.write)
        if chosen.only_workers:
            return
        # The first run may have to compile the kernels, which takes memory of its own.
        training_memory(write_criteo_like(folder / "lines.tsv", 1000))
        titles = {"pandas": "`pandas.read_csv`, then `factorize`", "jagline": "Packing for `ctr`"}
        lines = write_criteo_like(folder / "lines.tsv", 1_000_000)
        against_pandas("packing", titles, lines, warm_up, chosen.rounds, write=chosen.write)
        growth(folder, warm_up, write=chosen.write)
        joins(folder, chosen.rounds, write=chosen.write)


if __name__ == "__main__":
    main()
