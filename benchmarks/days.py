"""Day after day: KuaiRand split by time, five ways of keeping a model current on it, and thirty made-up days.

JAGLINE_DATA=... python benchmarks/days.py
"""

import contextlib
import io
import os
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jagline as jl
from jagline.features import Features

SEEDS = 3
FIRST_DAYS = 3


def timed(**job: Any) -> tuple[jl.Run, float]:
    """With its seconds of CPU time, from raw files to the report."""
    start = time.process_time()
    with contextlib.redirect_stderr(io.StringIO()):
        return jl.train("ctr", **job), time.process_time() - start


def split_by_time(folder: Path) -> None:
    log, found = Path(os.environ["JAGLINE_DATA"], "kuairand", "log.csv.gz"), []
    rows = pd.read_csv(log)
    trains, precedes_test = (
        rows["time_ms"] < pd.Timestamp(day).timestamp() * 1000 for day in ("2022-04-18", "2022-04-20")
    )
    new = rows[~precedes_test & ~rows["video_id"].isin(rows["video_id"][trains])]
    for seed in range(SEEDS):
        times = {"valid_from": "2022-04-18", "test_from": "2022-04-20"}
        model = jl.load(timed(train=log, ignore="long_view", **times, seed=seed, out=folder / f"split-{seed}")[0])
        scores = model.evaluate()
        found.append((scores["auc"], scores["calibration_error"], model.predict(new)["score"].mean()))
    auc, error, mean = np.mean(found, axis=0)
    print(f"Split by time: test AUC {auc:.4f} {np.round(found, 4)[:, 0]}, calibration error {error:.4f}")
    print(f"New videos score {mean:.3f}, and {new['is_click'].mean():.3f} of them are clicked\n")


def kuairand(folder: Path) -> None:
    log = pd.read_csv(Path(os.environ["JAGLINE_DATA"], "kuairand", "log.csv.gz")).drop(columns="long_view")
    days = [folder / f"{date}.csv" for date in sorted(set(log["date"]))]
    for path in days:
        log[log["date"] == int(path.stem)].to_csv(path, index=False)
    found = defaultdict(list)
    for seed in range(SEEDS):
        job = {"epochs": 1, "seed": seed}
        first = timed(train=days[:FIRST_DAYS], out=folder / f"first-{seed}", **job)[0]
        runs = dict.fromkeys(["--continue-from", "--init", "Retraining on all days", "The first model"], first)
        runs["Without --epochs"] = timed(train=days[:FIRST_DAYS], out=folder / f"open-{seed}", seed=seed)[0]
        for today in range(FIRST_DAYS, len(days) - 1):
            ways = {
                "--continue-from": {"train": days[today], "continue_from": runs["--continue-from"]},
                "--init": {"train": days[today], "init": runs["--init"]},
                "Retraining on all days": {"train": days[: today + 1]},
                "Without --epochs": {"train": days[today], "continue_from": runs["Without --epochs"], "epochs": None},
            }
            for number, name in enumerate(runs):
                seconds = 0.0
                if name in ways:
                    runs[name], seconds = timed(**job | ways[name], out=folder / f"{seed}-{today}-{number}")
                scores = jl.load(runs[name]).evaluate(pd.read_csv(days[today + 1]))
                found[name].append((scores["auc"], scores["logloss"], seconds))
    print("| Way | Next day's AUC | On the last day | Log loss | CPU seconds a day | On the last day |")
    print("|---" * 6 + "|")
    for name, rows in found.items():
        by_day = np.reshape(rows, (SEEDS, -1, 3)).mean(0)
        (auc, loss, seconds), last = by_day.mean(0), by_day[-1]
        print(f"| {name} | {auc:.4f} | {last[0]:.4f} | {loss:.4f} | {seconds:.1f} | {last[2]:.1f} |")


def changing_ids(folder: Path, rows: int = 30_000, alive: int = 10_000) -> None:
    """Each day a fifth of the users and the items are replaced."""
    rng, run = np.random.default_rng(0), None
    print("\n| Day | Table rows | Ids on file | CPU seconds |\n|---|---|---|---|")
    for day in range(1, 31):
        user, item = day * alive // 5 + rng.integers(alive, size=(2, rows))
        click = rng.random(rows) < 0.1 + 0.3 * (item % 2)
        pd.DataFrame({"click": click, "user": user, "item": item}).to_csv(folder / "day.csv", index=False)
        job = {"epochs": 1, "batch_size": 1024, "forget_after": 3, "continue_from": run}
        run, seconds = timed(train=folder / "day.csv", out=folder / f"day-{day}", **job)
        if day in (2, 5, 10, 20, 30):
            on_file = len(pd.read_parquet(run.path / "features" / "ids.parquet"))
            print(f"| {day} | {Features.load(run.path).layout.table_rows:,} | {on_file:,} | {seconds:.1f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["JAGLINE_CACHE"] = f"{scratch}/cache"
        split_by_time(Path(scratch))
        kuairand(Path(scratch))
        changing_ids(Path(scratch))
