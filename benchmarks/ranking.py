"""`model.rank` beside `predict` on the joined rows: ctr's deepfm, 500 candidates and a history of 50."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from _page import options, publish, take_turns

import jagline as jl

ROWS, ITEMS, CANDIDATES, HISTORY = 5000, 1000, 500, 50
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


def seconds(call: Callable[[], object]) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def shares(folder: Path, rounds: int, **settings: Any) -> Iterator[str]:
    """`rank`'s processor time over `predict`'s: for the run and its export, on dicts and on a frame."""
    frame = log()
    frame.assign(click=frame["price"] > 20).to_parquet(folder / "log.parquet")
    run = jl.train("ctr", train=folder / "log.parquet", out=folder / "run", model="deepfm", steps=20, **settings)
    jl.export(run, folder / "export")
    context = frame[OF_THE_USER].to_dict("records")[0]
    candidates = frame.drop(columns=OF_THE_USER).drop_duplicates("item")[:CANDIDATES].to_dict("records")
    joined = [context | row for row in candidates]
    for model, given in product((jl.load(run), jl.load(folder / "export")), (list, pd.DataFrame)):
        rank, predict = partial(model.rank, context, given(candidates)), partial(model.predict, given(joined))
        ranked = rank(top=CANDIDATES)
        np.testing.assert_allclose(ranked["score"], predict()["score"][ranked["candidate"]], atol=1e-5)
        found = take_turns({"rank": partial(seconds, rank), "predict": partial(seconds, predict)}, rounds)
        yield f"{statistics.median(found['rank']) / statistics.median(found['predict']):.2f}"


def main() -> None:
    chosen, rows = options(__doc__, rounds=40).parse_args(), []
    for title, settings in (("A `--history`", {"history": ["history:item"]}), ("A plain list", {})):
        with tempfile.TemporaryDirectory() as folder:
            rows.append([title, *shares(Path(folder), chosen.rounds, **settings)])
    header = ("The 50 items are", "Run, dicts", "Run, frame", "Export, dicts", "Export, frame")
    publish("ranking", header, rows, write=chosen.write)


if __name__ == "__main__":
    main()
