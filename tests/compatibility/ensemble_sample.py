"""Writes the sample of a default `ctr` run with three kinds of label, statistics and a side table.

python tests/compatibility/ensemble_sample.py NEW.tar.xz
"""

import contextlib
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import jagline as jl


def write_day(day):
    rng = np.random.default_rng(day)
    columns = {"user": rng.integers(9, size=120), "item": rng.integers(5, size=120), "price": rng.random(120).round(3)}
    labels = {
        "click": rng.integers(2, size=120),
        "spent": rng.exponential(9, 120),
        "plan": rng.choice(list("abc"), 120),
    }
    times = 1_700_000_000 + 86_400 * day + 60 * np.arange(120)
    pd.DataFrame(columns | labels | {"time": times}).to_csv(f"{day}.csv", index=False)


def scores_of(run):
    return pd.DataFrame(list(jl.load(run).predict("2.csv"))).select_dtypes("float")


def next_day(out):
    return scores_of(jl.train("ctr", train="2.csv", continue_from="run", steps=5, out=out, device="cpu").path)


if __name__ == "__main__":
    from format_samples import _forget_this_machine, _without_owner

    with tarfile.open(sys.argv[1], "x:xz") as archive, tempfile.TemporaryDirectory() as scratch:
        with contextlib.chdir(scratch):
            write_day(1)
            write_day(2)
            pd.DataFrame({"user": range(9), "city": list("xyzxyzxyz")}).to_csv("users.csv", index=False)
            labels = {"label": "click,spent,plan", "task": "binary,regression,classes", "join": "users.csv"}
            jl.train("ctr", train="1.csv", out="run", steps=9, hidden="4", dim=2, members=2, **labels)
            scores_of("run").to_csv("scores.csv", index=False)
            next_day(Path(tempfile.mkdtemp(), "next")).to_csv("next-scores.csv", index=False)
            _forget_this_machine(Path())
        archive.add(scratch, ".", filter=_without_owner)
