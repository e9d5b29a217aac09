"""Makes an archive of all that jagline stores, on made-up data, with what a release computes from it.

    PYTHONPATH=tests/support python tests/compatibility/format_samples.py tests/compatibility/formats-N.tar.xz

An archive that was released is never made again: it is the proof that old files still open.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import added_samples
import numpy as np
import scored_runs
import toys

import jagline as jl
from jagline.cli import main

ROWS = [
    {
        "number": number,
        "share": number / 4,
        "flag": number % 3 == 0,
        "name": "é" * number,
        "grid": np.full((2, 2), number, np.uint8),
        "ids": list(range(number % 4)),
        "words": [["a", "b"][: number % 3], []],
    }
    for number in range(10)
]
RECIPES = ("ctr", "din", "bertsum", "texts", "narrative")
CTR_JOB = ["train", "ctr", "--train", "ctr/train.jsonl", "--hidden", "8", "--dim", "4", "--out", "ctr/unshaken"]


def fit(folder, out, steps):
    """Its result depends on the batch order, the table's first values, the seeds and the optimiser's state."""
    model = toys.Net()  # without dropout, whose draws differ between processors
    how = {"batch_size": 8, "slices": 2, "checkpoint_every": 3, "valid": folder / "toys", "metrics": ["auc"]}
    how["transform"] = lambda batch, ctx: batch | {"x": batch["x"] + ctx.rng.random()}
    run = jl.fit(model, toys.BCE, folder / "toys", out=folder / out, optimizer=toys.adam, steps=steps, **how)
    run.load_weights(model, checkpoint="last")
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


def make(folder):
    jl.write(folder / "store", ROWS, shard_rows=4)
    toys.store(folder / "toys", 30)
    fit(folder, "fit", 6)
    expected = {"weights after 12 steps": fit(folder, "longer", 12)}
    shutil.rmtree(folder / "longer")
    for name in RECIPES:
        (folder / name).mkdir()
        case = scored_runs.MAKERS[name](Path(name))
        expected[name] = jl.load(case.run).predict(case.file).to_pydict()
        for unused in ("run/checkpoints", "encoder"):
            shutil.rmtree(folder / name / unused, ignore_errors=True)
    assert main([*CTR_JOB, "--steps", "4"]) == 0
    assert main(["pack", "ctr", "ctr/train.jsonl", "--like", "ctr/run", "--out", "ctr/store"]) == 0
    jl.export("ctr/run", "ctr/export")
    expected["added"] = added_samples.make()
    shutil.rmtree(folder / "longer")
    (folder / "expected.json").write_text(json.dumps(expected))
    _forget_this_machine(folder)


def _forget_this_machine(folder):
    for path in [*folder.rglob("logs/*"), *folder.rglob("report.html")]:
        path.unlink()
    for path in folder.rglob("config.json"):
        if (config := json.loads(path.read_text())).get("train_store"):  # an export's has none, and has a checksum
            path.write_text(json.dumps(config | {"train_store": None}))


def _without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    with tarfile.open(sys.argv[1], "x:xz") as archive, tempfile.TemporaryDirectory() as scratch:
        os.environ["JAGLINE_CACHE"] = f"{scratch}/cache"
        Path(scratch, "samples").mkdir()
        os.chdir(Path(scratch, "samples"))
        make(Path())
        archive.add(".", filter=_without_owner)
