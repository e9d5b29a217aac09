"""The time of a call to `jl.load(export)` on raw dicts, for the default ctr model on ten columns."""

import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from _page import options, publish

import jagline as jl

ROWS = 20_000


def log(*, with_list: bool) -> pd.DataFrame:
    """Seven columns of ids and three of numbers. `with_list` makes one of the first a list."""
    rng = np.random.default_rng(0)
    columns = {f"c{number}": [f"id{n}" for n in rng.zipf(1.3, ROWS)] for number in range(7)}
    columns |= {f"x{number}": rng.lognormal(size=ROWS) for number in range(3)}
    if with_list:
        columns["c0"] = ["|".join(f"tag{n}" for n in rng.integers(50, size=rng.integers(1, 4))) for _ in range(ROWS)]
    return pd.DataFrame(columns)


def milliseconds(call: partial, calls: int) -> float:
    return 1000 * float(np.median(timeit.repeat(call, number=1, repeat=calls)))


def measure(frame: pd.DataFrame, rounds: int, **settings: str) -> list[str]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        frame.assign(click=frame["x0"] > 1).to_csv(folder / "log.csv", index=False)
        jl.export(jl.train("ctr", train=folder / "log.csv", out=folder / "run", steps=5, **settings), folder / "export")
        model, rows = jl.load(folder / "export"), frame[:500].to_dict("records")
        one, many = milliseconds(partial(model, rows[0]), 10 * rounds), milliseconds(partial(model, rows), rounds)
    return [f"{one:.2f}", f"{many:.1f}"]


def main() -> None:
    chosen = options(__doc__, rounds=200).parse_args()
    rows = [
        ["Seven of ids and three of numbers", *measure(log(with_list=False), chosen.rounds)],
        ["The same, with one of the first a list", *measure(log(with_list=True), chosen.rounds)],
        ["The first, with `--model deepfm`", *measure(log(with_list=False), chosen.rounds, model="deepfm")],
    ]
    publish("serving", ("Ten columns", "One row", "500 rows"), rows, write=chosen.write)


if __name__ == "__main__":
    main()
