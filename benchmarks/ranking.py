"""`model.rank` beside `predict` on the joined rows: ctr's deepfm, 500 candidates and a history of 50.

python benchmarks/ranking.py [FOLDER to keep the run and its exports in]
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jagline as jl

ROWS, ITEMS, CANDIDATES, HISTORY, ROUNDS = 5000, 1000, 500, 50, 40
OF_THE_USER = ["user", "city", "age", "history"]


def log() -> pd.DataFrame:
    rng = np.random.default_rng(0)
    items = rng.permutation(ROWS) % ITEMS
    return pd.DataFrame(
        {
            "user": [f"u{n}" for n in rng.integers(500, size=ROWS)],
            "city": [f"c{n}" for n in rng.integers(30, size=ROWS)],
            "age": rng.uniform(18, 80, ROWS),
            "history": [[f"i{n}" for n in rng.choice(ITEMS, HISTORY, replace=False)] for _ in range(ROWS)],
            "item": [f"i{n}" for n in items],
            "brand": [f"b{n % 50}" for n in items],
            "price": np.sqrt(items),
        }
    )


def milliseconds(*calls: Callable[[], object]) -> list[float]:
    """The median processor time of each call, over rounds in turn."""

    def once(call: Callable[[], object]) -> float:
        start = time.process_time()
        call()
        return 1000 * (time.process_time() - start)

    return list(map(statistics.median, zip(*([*map(once, calls)] for _ in range(ROUNDS)), strict=True)))


def main(folder: Path, title: str, **options: Any) -> None:
    frame = log()
    if not (folder / "raw export").exists():
        folder.mkdir(parents=True, exist_ok=True)
        frame.assign(click=frame["price"] > 20).to_parquet(folder / "log.parquet")
        run = jl.train("ctr", train=folder / "log.parquet", out=folder / "run", model="deepfm", steps=20, **options)
        jl.export(run, folder / "export")
        jl.export(run, folder / "raw export", raw=True)
    context = frame[OF_THE_USER].to_dict("records")[0]
    candidates = frame.drop(columns=OF_THE_USER).drop_duplicates("item")[:CANDIDATES].to_dict("records")
    joined = [context | row for row in candidates]
    for name in ("run", "export", "raw export"):
        model = jl.load(folder / name)
        for kind, given in (("dicts", list), ("a frame", pd.DataFrame)):
            rank, predict = partial(model.rank, context, given(candidates)), partial(model.predict, given(joined))
            ranked = rank(top=CANDIDATES)
            difference = np.abs(ranked["score"] - predict()["score"][ranked["candidate"]]).max()
            ours, theirs = milliseconds(rank, predict)
            print(
                f"{title}, {name}, {kind}: rank {ours:.1f} ms, predict {theirs:.1f} ms, ratio {ours / theirs:.2f}; "
                f"largest difference {difference:.0e}"
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(sys.argv[1] if sys.argv[1:] else scratch)
        main(root / "history", "with --history", history=["history:item"])
        main(root / "list", "as a plain list")
