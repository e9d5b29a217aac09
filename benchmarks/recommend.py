"""The `recommend` recipe with its defaults: its scores, how its cost grows with the log, and the time of a request.

    python benchmarks/recommend.py scores DATA_FOLDER    # with online-retail/ and movielens/
    python benchmarks/recommend.py scale [EVENTS]        # a made-up log of this size, and one of a tenth

Each training is a process of its own with an empty cache. Run it twice, since the first job also compiles kernels.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import jagline as jl

ITEMS, KINDS, DAYS, REQUESTS = 100_000, 200, 364, 300
RETAIL = "--user-column CustomerID --item-column StockCode --time-column InvoiceDate --skip-bad-rows --horizon 14d"


def train(title: str, folder: Path, *arguments: object) -> None:
    command = [sys.executable, "-m", "jagline", "train", "recommend", "--out", folder / "run", "--json", *arguments]
    environment, start = os.environ | {"JAGLINE_CACHE": str(folder / "cache")}, time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, env=environment) as job:
        printed, usage = job.stdout.read(), os.wait4(job.pid, 0)[2]
    scores, seconds = json.loads(printed)["test"], usage.ru_utime + usage.ru_stime
    print(f"{title}: {time.perf_counter() - start:.0f} s, {seconds:.0f} processor s, {usage.ru_maxrss / 2**20:.2f} GB")
    print(f"  {scores['users']:,} users, {scores['new_users']:,} of them new; ordered by {scores['order']}")
    shown = (name for name in scores if "ndcg" in name or name in ("recall@10", "candidate_recall", "coverage"))
    print("  " + "  ".join(f"{name} {scores[name]:.4f}" for name in shown), flush=True)


def scores(folder: Path, data: Path) -> None:
    train("online-retail", folder / "a", "--train", data / "online-retail/transactions.parquet", *RETAIL.split())
    ratings = ["--train", data / "movielens/ratings.csv.gz", "--horizon", "730d"]
    train("movielens", folder / "b", *ratings)
    train("movielens with movies.csv", folder / "c", *ratings, "--items", data / "movielens/movies.csv")


def made_up(folder: Path, events: int) -> list[object]:
    """A hundred events a user, in baskets of five. Half repeat the user's habits; the rest are of a favourite kind."""
    rng, users = np.random.default_rng(0), events // 100
    owners = (users * rng.random(events // 5) ** 2).astype(int).repeat(5)  # so a few users have very long histories
    ranks = ((ITEMS // KINDS) ** rng.random(events)).astype(int) - 1
    habits = (ITEMS ** rng.random((users, 20))).astype(int) - 1
    items = np.where(rng.random(events) < 0.5, habits[owners, ranks % 20], ranks * KINDS + owners % KINDS)
    times = 1_700_000_000 + rng.integers(DAYS * 86_400, size=events // 5).repeat(5)
    people, goods = np.arange(users), np.arange(ITEMS)
    tables = {
        "train": {"user": owners, "item": items, "time": times},
        "users": {"user": people, "city": [f"c{each % 40}" for each in people], "age": rng.uniform(18, 80, users)},
        "items": {"item": goods, "kind": [f"k{each % KINDS}" for each in goods], "price": rng.lognormal(size=ITEMS)},
    }
    folder.mkdir(parents=True)
    for name, columns in tables.items():
        pd.DataFrame(columns).to_parquet(folder / f"{name}.parquet")
    return ["--horizon", "14d", *(part for name in tables for part in (f"--{name}", folder / f"{name}.parquet"))]


def scale(folder: Path, events: int) -> None:
    for count in (events // 10, events):
        train(f"{count:,} events", folder / str(count), *made_up(folder / str(count), count))
    jl.export(folder / str(events) / "run", folder / "export", with_histories=True)
    serve(folder / "export", events // 100)


def serve(export: Path, users: int) -> None:
    model, rng = jl.load(export), np.random.default_rng(0)
    requests = {
        "a known user": lambda: {"user": int(rng.integers(users))},
        "a new user": lambda: {"user": "new", "city": "c3"},
        "a history of 50": lambda: {"history": (ITEMS ** rng.random(50)).astype(int).tolist()},
    }
    for title, request in requests.items():
        seconds = []
        for row in [request() for _ in range(REQUESTS)]:
            start = time.process_time()
            model.predict(row)
            seconds.append(time.process_time() - start)
        median, slow = 1000 * np.percentile(seconds, [50, 99])
        print(f"the top ten of {title}: {median:.1f} processor ms; 99th percentile {slow:.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1] == "scores":
            scores(Path(scratch), Path(sys.argv[2]))
        else:
            scale(Path(scratch), int(sys.argv[2]) if sys.argv[2:] else 1_500_000)
