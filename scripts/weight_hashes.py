"""Print a hash of the weights and optimiser state that each of some small `exact` jobs ends with.

    PYTHONPATH=tests/support python scripts/weight_hashes.py > before.txt    # then again after a change, and compare

A change that is meant to keep every result must leave every line as it is. The bits depend on the processor and on
torch's build, so only two runs on one machine can be compared.
"""

import contextlib
import io
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import scored_runs
import torch
import toys
import xxhash
from click_logs import criteo_like
from torch import nn, optim

import jagline as jl
from jagline.cli import main as jagline
from jagline.runs._weights import load_tensors

OPTIMIZERS = {
    "sgd": toys.sgd,
    "momentum": partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01),
    "adagrad": partial(optim.Adagrad, lr=0.1, lr_decay=0.01),
    "adam": partial(optim.Adam, lr=0.02, weight_decay=0.01),
    "adamw": partial(optim.AdamW, lr=0.02),
    "adamax": partial(optim.Adamax, lr=0.02),
    "lbfgs": partial(optim.LBFGS, max_iter=3),
}


class Dense(nn.Sequential):
    def __init__(self) -> None:
        torch.manual_seed(0)
        super().__init__(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, batch: dict[str, Any]) -> torch.Tensor:
        return super().forward(batch["x"]).squeeze(1)


class TwoTables(toys.Net):
    def __init__(self, *, split: bool) -> None:
        super().__init__(split=split)
        self.wide = jl.Embedding(toys.IDS, 1, split=split)
        self.wide.row_decay = torch.linspace(0, 0.1, toys.IDS)

    def forward(self, batch: dict[str, Any]) -> torch.Tensor:
        return super().forward(batch) + self.wide.sum(batch["ids"], batch["ids"].values / 40).squeeze(1)


def named_loss(output: torch.Tensor, batch: dict[str, Any]) -> dict[str, Any]:
    return {"fit": (output - batch["label"]).square(), "size": output[output > 0]}


def counted_loss(output: torch.Tensor, batch: dict[str, Any]) -> jl.Loss:
    weights = batch["x"][:, 1].abs()
    return jl.Loss(((output - batch["label"]).square() * weights).sum(), weights.sum())


def awkward_steps(batch: dict[str, Any], ctx: jl.Context) -> dict[str, Any] | None:
    return None if ctx.step == 1 else batch | {"x": batch["x"] * (math.nan if ctx.step == 3 else 1)}


def fit_jobs() -> Iterator[tuple[str, Callable[[], nn.Module], dict[str, Any]]]:
    whole, split = partial(TwoTables, split=False), partial(TwoTables, split=True)
    for name, optimizer in OPTIMIZERS.items():
        yield f"dense, {name}", Dense, {"optimizer": optimizer}
        yield f"tables, {name}", whole, {"optimizer": optimizer}
    yield "tables, 2 workers", whole, {"workers": 2}
    yield "split", split, {}
    yield "split, 3 workers", split, {"workers": 3}
    yield "split, 2 workers and a server", split, {"workers": 2, "cluster": jl.Cluster(servers=1)}
    yield "named losses", whole, {"loss": named_loss}
    yield "named losses, split, 2 workers", split, {"loss": named_loss, "workers": 2}
    yield "a counted loss", whole, {"loss": counted_loss}
    yield "a counted loss, 1 slice", whole, {"loss": counted_loss, "slices": 1}
    yield "batchnorm", partial(toys.Net, noisy=True), {}
    yield "batchnorm, 1 slice", partial(toys.Net, noisy=True), {"slices": 1}
    yield "batchnorm, skipped steps", partial(toys.Net, noisy=True), {"transform": awkward_steps}
    yield "float16", whole, {"precision": "float16"}


def digest(run: Path) -> str:
    hasher, last = xxhash.xxh3_64(), max(run.glob("checkpoints/step-*"))
    for file in ("model.safetensors", "optimizer.safetensors"):
        # Sorted by content, since the optimiser's tensors are numbered in the order in which it made them.
        for content in sorted(tensor.numpy().tobytes() for tensor in load_tensors(last / file).values()):
            hasher.update(content)
    return hasher.hexdigest()


def runs(folder: Path) -> Iterator[tuple[str, Path]]:
    usual = {"loss": toys.BCE, "optimizer": toys.adam, "batch_size": 30, "steps": 12, "clip": 0.3, "device": "cpu"}
    usual |= {"train": toys.store(folder / "toys", 200), "exact": True, "schedule": jl.Schedule("cosine", warmup=2)}
    for name, build, options in fit_jobs():
        yield name, jl.fit(build(), out=folder / name, **usual | options).path
    for name, make in scored_runs.MAKERS.items():
        (folder / name).mkdir()
        model = ["--model", "mnist"] if name == "images" else []
        yield f"recipe {name}", make(folder / name, *model, "--exact", "--device", "cpu").run
    histories, small = str(folder / "din" / "log.txt"), "--exact --device cpu --steps 8 --dim 8"
    assert jagline(["train", "sasrec", "--train", histories, "--out", str(folder / "sasrec"), *small.split()]) == 0
    yield "recipe sasrec", folder / "sasrec"
    log, flags = criteo_like(folder / "clicks.tsv", 700), "--exact --device cpu --steps 20 --clip 0.3 --dropout 0.2"
    assert jagline(["train", "ctr", "--train", str(log), "--out", str(folder / "criteo"), *flags.split()]) == 0
    yield "recipe ctr, one id a field", folder / "criteo"


def main() -> None:
    results = sys.stdout
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        os.environ["JAGLINE_CACHE"] = f"{folder}/cache"
        for name, run in runs(Path(folder)):
            print(digest(run), name, file=results, flush=True)


if __name__ == "__main__":
    main()
