"""The speed of the sasrec recipe: beside the same model written the usual way, and with large catalogs.

    python benchmarks/sasrec.py usual sequences.txt.gz
    python benchmarks/sasrec.py catalogs

`usual` trains both on the same 256 users a step, with the last 50 items of each, dropout, the full
cross-entropy and Adam. The usual model pads to 50, and computes logits for the real positions only. It is given padded
tensors in memory, while jagline's time covers fetching its histories too.

`catalogs` makes up logs of 100,000 and 1,000,000 items, with as many users and interactions in both, and times a
training step with the defaults. Then it times the whole command `jagline predict --top 10` for 1,000 histories.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from _timing import WARM_UP, Seconds, time_jagline
from torch import Tensor, nn

import jagline as jl
from jagline.pipeline._packing import prepare
from jagline.recipes import Data, Setup
from jagline.recipes.sasrec import recipe
from jagline.util._machine import reuse_freed_memory

USERS_PER_STEP, LONGEST, DROPOUT, TEMPERATURE = 256, 50, 0.15, 0.1
CATALOGS, USERS, LENGTH = (100_000, 1_000_000), 100_000, 20


class UsualModel(nn.Module):
    def __init__(self, items: int, dim: int) -> None:
        super().__init__()
        self.items, self.ages = nn.Embedding(items + 1, dim), nn.Embedding(LONGEST, dim)
        self.norm = nn.Sequential(nn.LayerNorm(dim), nn.Dropout(DROPOUT))
        layer = nn.TransformerEncoderLayer(dim, 2, 4 * dim, DROPOUT, "gelu", batch_first=True)
        layer.dropout = nn.Identity()  # the recipe has none inside the feed-forward part
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        for table in (self.items, self.ages):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, history: Tensor, targets: Tensor) -> Tensor:
        real = history > 0
        ages = (real.sum(1, keepdim=True) - 1 - torch.arange(LONGEST)).clamp(min=0)
        later = nn.Transformer.generate_square_subsequent_mask(LONGEST)
        vectors = nn.functional.normalize(self.items.weight)
        inputs = nn.functional.embedding(history, vectors) + self.ages(ages)
        states = nn.functional.normalize(self.layers(self.norm(inputs), later, is_causal=True)[real])
        return nn.functional.cross_entropy(states / TEMPERATURE @ vectors.T, targets[real])


def time_usual(setup: Setup, steps: int) -> Seconds:
    """The mean time of a step, after the warm-up."""
    batches = []
    for rows, _ in zip(jl.Loader(setup.train, USERS_PER_STEP, shuffle=True), range(WARM_UP + steps), strict=False):
        batch = setup.transform.train(rows, None)
        history, targets = batch["history"], batch["history"].with_values(batch["target"])
        batches.append((history.padded(width=LONGEST), targets.padded(width=LONGEST)))
    model = UsualModel(len(batch["items"]) - 1, setup.options.dim)
    optimizer, marks = torch.optim.Adam(model.parameters(), fused=True), []
    for padded in batches:
        optimizer.zero_grad()
        model(*padded).backward()
        optimizer.step()
        marks.append(Seconds.now())
    return marks[-1].per_step(marks[WARM_UP - 1], len(marks) - WARM_UP)


def show(rounds: list[dict[str, Seconds]]) -> None:
    """The medians, and the last one's time over the first's."""
    medians = {name: Seconds.median(each[name] for each in rounds) for name in rounds[0]}
    for name, (wall, processor) in medians.items():
        print(f"{name:20}{1000 * wall:7.0f} ms a step{1000 * processor:7.0f} ms of processor time")
    first, last = medians.values()
    print(f"{'ratio':20}{last.wall / first.wall:7.2f}{last.processor / first.processor:17.2f}")


def compare(log: Path, dim: int | None, steps: int, rounds: int) -> None:
    options = recipe.Options(max_history=LONGEST, dim=dim, dropout=DROPOUT, temperature=TEMPERATURE, negatives=0)
    setup = prepare(recipe, Data(train=[str(log)]), options)
    show(
        [
            {
                "jagline": time_jagline(setup, batch_size=USERS_PER_STEP, steps=steps),
                "the usual way": time_usual(setup, steps),
            }
            for _ in range(rounds)
        ]
    )


def write_log(path: Path, items: int) -> str:
    """Every item comes at least once. The other interactions favour the first items."""
    rng = np.random.default_rng(0)
    popular = (items ** rng.random(USERS * LENGTH - items)).astype(int)
    histories = rng.permutation(np.append(np.arange(items), popular)).reshape(USERS, LENGTH)
    np.savetxt(path, np.column_stack([np.arange(USERS), histories]), "%d")
    return str(path)


def catalogs(steps: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["JAGLINE_CACHE"] = str(folder / "cache")
        logs = {f"{items:,} items": write_log(folder / f"{items}.txt", items) for items in CATALOGS}
        setups = {name: prepare(recipe, Data(train=[log]), recipe.Options()) for name, log in logs.items()}
        show(
            [
                {
                    name: time_jagline(setup, batch_size=setup.defaults.batch_size, steps=steps)
                    for name, setup in setups.items()
                }
                for _ in range(rounds)
            ]
        )

        *_, largest = logs.values()
        lines = Path(largest).read_text().splitlines(keepends=True)
        for count in (10, 1000):
            (folder / f"first-{count}.txt").write_text("".join(lines[:count]))
        few = [folder / "first-10.txt"]
        jl.train("sasrec", train=[largest], valid=few, test=few, out=folder / "run", steps=1, device="cpu")
        command = ["predict", folder / "run", folder / "first-1000.txt", "--top", "10", "--out", folder / "top.csv"]
        before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        subprocess.run([sys.executable, "-m", "jagline", *command, "--device", "cpu"], check=True)
        wall, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
        processor = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        print(
            f"the top 10 of {CATALOGS[-1]:,} items for 1,000 users: {wall:.1f} s, {processor:.1f} s of processor time"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["usual", "catalogs"])
    parser.add_argument("log", type=Path, nargs="?")
    parser.add_argument("--dim", type=int, help="for usual; by default the recipe's")
    parser.add_argument("--steps", type=int, default=20, help="timed steps in each round")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    reuse_freed_memory()  # as the command does; both models gain
    print(f"{torch.get_num_threads()} threads; the median of {options.rounds} rounds of {options.steps} steps")
    if options.what == "catalogs":
        catalogs(options.steps, options.rounds)
    elif options.log is None:
        parser.error("usual needs a log")
    else:
        compare(options.log, options.dim, options.steps, options.rounds)


if __name__ == "__main__":
    main()
