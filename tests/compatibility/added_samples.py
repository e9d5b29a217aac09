"""What the archives hold from 0.2.0 on: the kinds of runs, exports and checkpoints that 0.1 could not write."""

import random
from pathlib import Path

import scored_runs
import torch
import toys

import jagline as jl
from jagline.features import Features

HISTORY_RECIPE = {"train": ["din/log.txt"], "items": "din/items.json", "steps": 4}
# Each run or export, and the file that it scores.
SCORED = {
    "monday": "tuesday.jsonl",
    "tuesday": "tuesday.jsonl",
    "tuesday-export": "tuesday.jsonl",
    "tuesday-raw": "tuesday.jsonl",
    "sasrec": "histories.jsonl",
    "sasrec-export": "histories.jsonl",
    "din-export": "din/rows.csv",
}


def day_of_clicks(path, day):
    """With every kind of column, and some new ids each day."""
    rng = random.Random(day)
    rows = [
        {"user": f"u{rng.randrange(8) + 3 * day}", "item": f"i{rng.randrange(9)}", "price": rng.random()}
        | {"tags": rng.sample("abcde", rng.randrange(3)), "seen": [f"i{item}" for item in rng.sample(range(9), 2)]}
        | {"picture": [rng.gauss() for _ in range(3)], "time": f"2024-01-0{day} {row % 24:02}:{row // 24:02}:00"}
        | {"click": rng.randrange(2), "buy": rng.randrange(2)}
        for row in range(80)
    ]
    return [scored_runs.write_jsonl(Path(path), rows)]


def next_day(out):
    run = jl.train("ctr", train=["tuesday.jsonl"], continue_from="monday", steps=2, out=out)
    return jl.load(run).predict("tuesday.jsonl")


def fit_with_parts(out, steps):
    """Its checkpoints hold the state of a scheduler and of hooks."""
    model, hooks = toys.Net(), [jl.Unfreeze({"table": 2}), jl.WeightAverage(0.9)]
    schedule = jl.Scheduler(lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5))
    how = {"batch_size": 8, "checkpoint_every": 3, "hooks": hooks, "schedule": schedule}
    jl.fit(model, toys.BCE, "toys", out=out, optimizer=toys.adam, steps=steps, **how).load_weights(model)
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


def encoded(features):
    (batch,) = jl.Loader(features.encode("tuesday.jsonl"), 80)
    return batch["index"].tolist()


def make():
    """In the current folder, which has the earlier samples. Returns what is expected of these."""
    columns = {"label": "click,buy", "history": "seen:item", "vector": "picture", "time_column": "time"}
    small = {"model": "mmoe", "hidden": "8", "dim": 4, "dropout": 0, "forget_after": 1, "steps": 4}
    jl.train("ctr", train=day_of_clicks("monday.jsonl", 1), out="monday", **columns, **small)
    day_of_clicks("tuesday.jsonl", 2)
    next_day("tuesday")
    jl.export("tuesday", "tuesday-export")
    jl.export("tuesday", "tuesday-raw", raw=True)
    jl.export(jl.train("sasrec", **HISTORY_RECIPE, dim=8, layers=1, out="sasrec"), "sasrec-export")
    scored_runs.write_jsonl(Path("histories.jsonl"), [{"history": [3, 6, 9]}, {"history": [4]}])
    jl.export("din/run", "din-export")
    (features := Features.fit("monday.jsonl", **columns)).save("features")
    fit_with_parts("parts", 6)
    return {name: jl.load(name).predict(file).to_pydict() for name, file in SCORED.items()} | {
        "encoded": encoded(features),
        "weights after 12 steps": fit_with_parts("longer", 12),
    }
