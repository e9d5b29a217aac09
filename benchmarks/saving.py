"""How long a checkpoint, or a new best model, holds up a job with a 1 GB table.

The time is that between two steps with the save between them. It is the job's first save, after 3,000 steps.
Beside it stands `torch.save` of the same state, flushed.
"""

import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from _page import options, publish, ratio, take_turns
from torch import Tensor, nn

import jagline as jl

ROWS, DIM, STEPS = 1 << 22, 64, 3000


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = jl.Embedding(ROWS, DIM)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return self.table(batch["id"]).sum(1)


def held_up(store: jl.Store, optimizer: type[torch.optim.Optimizer], *, best: bool) -> float:
    times: dict[int, float] = {}

    def clock(event: jl.Event) -> None:
        if event.kind == "step":
            times[event.step] = time.perf_counter()

    saving = {"valid": store, "validation": jl.Validation(every_steps=STEPS)} if best else {"checkpoint_every": STEPS}
    with tempfile.TemporaryDirectory(dir=store.path.parent) as run:
        how = {"batch_size": 1024, "steps": STEPS + 1, "device": "cpu", "logging": jl.Logging(progress=False)}
        jl.fit(Model(), nn.MSELoss(), store, out=run, optimizer=optimizer, callbacks=[clock], **how | saving)
    return times[STEPS + 1] - times[STEPS]


def torch_save(folder: Path, tensors: int) -> float:
    state = [torch.ones(ROWS, DIM) for _ in range(tensors)]
    with tempfile.TemporaryFile(dir=folder) as file:
        started = time.perf_counter()
        torch.save(state, file)
        os.fsync(file.fileno())
        return time.perf_counter() - started


def main() -> None:
    chosen, rows = options(__doc__, rounds=3).parse_args(), []
    cases = {
        "A best model": (1, torch.optim.SGD),
        "A checkpoint, Adagrad": (2, torch.optim.Adagrad),
        "A checkpoint, Adam": (3, torch.optim.Adam),
    }
    with tempfile.TemporaryDirectory() as folder:
        ids = np.random.default_rng(0).integers(ROWS, size=4096)
        store = jl.write(Path(folder, "store"), ({"id": int(id), "label": 1.0} for id in ids))
        for name, (tensors, optimizer) in cases.items():
            methods = {
                "ours": partial(held_up, store, optimizer, best=tensors == 1),
                "torch": partial(torch_save, Path(folder), tensors),
            }
            ours, theirs = take_turns(methods, chosen.rounds).values()
            rows.append(
                [
                    name,
                    f"{tensors} GB",
                    *(f"{statistics.median(found):.2f}" for found in (ours, theirs)),
                    ratio(ours, theirs),
                ]
            )
    publish("saving", ("Save", "Size", "Seconds held up", "`torch.save`", "Ratio"), rows, write=chosen.write)


if __name__ == "__main__":
    main()
