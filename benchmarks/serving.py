"""The time of a call to `jl.load(export)` on raw dicts, for the default ctr model on ten columns.

python benchmarks/serving.py
"""

import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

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


def main(folder: Path) -> None:
    for name, frame in (("Ids and numbers", log(with_list=False)), ("With a list", log(with_list=True))):
        frame.assign(click=frame["x0"] > 1).to_csv(folder / "log.csv", index=False)
        jl.export(jl.train("ctr", train=folder / "log.csv", out=folder / name, steps=5), folder / "export")
        model, rows = jl.load(folder / "export"), frame[:500].to_dict("records")
        one, many = milliseconds(partial(model, rows[0]), 2000), milliseconds(partial(model, rows), 200)
        print(f"{name}: one row {one:.2f} ms, 500 dicts {many:.1f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
