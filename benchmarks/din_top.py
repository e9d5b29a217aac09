"""Users a second of `jagline predict --top 10` for din, from a run with the default sizes or from its export.

    python benchmarks/din_top.py --users 20
    python benchmarks/din_top.py sequences.txt.gz --items attributes.json --users 4000 --export

Without a file of sequences, the catalog has 100,000 items, and each history has 20 of them, drawn evenly. So those
histories share almost no items, which is the slowest case. The weights have no effect on the speed, so the run is
short. The time is that of the whole command in a warm process. This uses only the command, so it times any release.
"""

import argparse
import contextlib
import gzip
import io
import tempfile
import time
from pathlib import Path

import numpy as np

from jagline import cli

ITEMS, HISTORY = 100_000, 20


def command(*arguments: object) -> float:
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as messages:
        status = cli.main(list(map(str, arguments)))
    if status:
        raise SystemExit(messages.getvalue())
    return time.perf_counter() - started


def sequences(path: Path | None) -> list[str]:
    if path is None:
        histories = np.random.default_rng(0).permutation(ITEMS).reshape(-1, HISTORY)
        return [f"u{user} " + " ".join(f"i{item}" for item in items) for user, items in enumerate(histories)]
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        return file.read().splitlines()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log", type=Path, nargs="?", help="lines of a user and their items")
    parser.add_argument("--items", type=Path, help="the items' categories")
    parser.add_argument("--users", type=int, default=20, help="how many to recommend for, drawn at random")
    parser.add_argument("--export", action="store_true", help="time the export in place of the run")
    options = parser.parse_args()
    lines, categories = sequences(options.log), ["--items", options.items] if options.items else []
    asked = [
        lines[row].split(maxsplit=1)[1] for row in np.random.default_rng(1).permutation(len(lines))[: options.users]
    ]
    with tempfile.TemporaryDirectory() as name:
        log, model, served, rows, out = (
            Path(name, each) for each in ("log.txt", "run", "served", "in.csv", "out.jsonl")
        )
        log.write_text("\n".join(lines))
        command("train", "din", "--train", log, *categories, "--steps", 2, "--out", model)
        if options.export:
            command("export", model, "--out", model := served)
        for histories in (asked[:1], asked):  # the first loads the kernels
            rows.write_text("\n".join(["history", *histories]))
            seconds = command("predict", model, rows, "--top", 10, "--out", out)
    print(f"{len(asked):,} users in {seconds:.1f} s: {len(asked) / seconds:.2f} a second")


if __name__ == "__main__":
    main()
