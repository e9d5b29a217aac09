"""How scoring gzipped files grows: its memory with the rows, and its rate with single-threaded workers.

One default `ctr` model scores a made-up log, and one that is four times as long. The figures are the differences
between the two, so start-up and the model's own memory are left out. This needs Linux, and a free core for each worker.
"""

import os
import tempfile
from functools import partial
from pathlib import Path

from _page import options, publish, ratio, rounded, take_turns
from large_log import jagline, write_log

IDS = 100_000
COMMANDS = {"predict": ["--out", "scores.parquet"], "eval": ["--by", "device"]}


def growth(folder: Path, rows: int, command: str, workers: int) -> tuple[float, float]:
    """Rows a second, and bytes a row, for the `rows` that the long log has beyond the short one."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[:workers])  # or one worker would parse on a second core
    try:
        arguments = [*COMMANDS[command], "--workers", workers]
        short, long = (
            jagline(folder, command, "run", log, *arguments, OMP_NUM_THREADS="1") for log in ("short", "long")
        )
    finally:
        os.sched_setaffinity(0, cores)
    return rows / (long.seconds - short.seconds), (long.peak_bytes - short.peak_bytes) / rows


def main() -> None:
    parser = options(__doc__, rounds=1)
    parser.add_argument("--rows", type=int, default=6_000_000, help="in the long log; the short one has a quarter")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_log((folder := Path(name)) / "long", chosen.rows, IDS)
        log = write_log(folder / "short", chosen.rows // 4, IDS)
        jagline(folder, "train", "ctr", "--train", min(log.iterdir()), "--out", "run", "--steps", 20)
        more = chosen.rows - chosen.rows // 4
        methods = {
            (each, count): partial(growth, folder, more, each, count) for each in COMMANDS for count in chosen.workers
        }
        found = {key: list(zip(*own, strict=True)) for key, own in take_turns(methods, chosen.rounds).items()}
    rows = []
    for (command, workers), (rates, sizes) in found.items():
        first = found[command, chosen.workers[0]][0]
        figures = (
            rounded(rates),
            "" if rates is first else ratio(rates, first),
            rounded(sizes) if workers == 1 else "",
        )
        rows.append((f"`{command}{' --by' * (command == 'eval')}`", str(workers), *figures))
    header = ("Command", "Workers", "Rows/s", "Over one worker's", "Bytes of memory a row")
    publish("scoring at scale", header, rows, write=chosen.write)


if __name__ == "__main__":
    main()
