"""Two workers against DistributedDataParallel on one dense model, and the cost of `exact`.

The model is a perceptron of 512, 1024, 1024, 512 and 1 units under Adam, with global batches of 512 rows. DDP's loop
cuts its rows from tensors in memory, with no DataLoader. Each worker has one thread, and one process has them all.
"""

import os
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from _page import options, publish, ratio, rounded, take_turns
from torch import nn

import jagline as jl

BATCH_SIZE, WARM_UP, ROWS = 512, 20, 16_384
WIDTHS = (512, 1024, 1024, 512, 1)


class Perceptron(nn.Sequential):
    def __init__(self) -> None:
        torch.manual_seed(0)
        super().__init__(*[layer for pair in pairwise(WIDTHS) for layer in (nn.Linear(*pair), nn.ReLU())][:-1])

    def forward(self, batch: dict) -> torch.Tensor:
        return super().forward(batch["x"]).squeeze(1)


def make_data() -> dict[str, np.ndarray]:
    generator = np.random.default_rng(0)
    x = generator.standard_normal((ROWS, WIDTHS[0]), np.float32)
    return {"x": x, "label": generator.standard_normal(ROWS, np.float32)}


def ddp_worker(rank: int, folder: str, steps: int) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/meet", 2), rank=rank, world_size=2)
    data = {name: torch.from_numpy(column) for name, column in make_data().items()}
    model = nn.parallel.DistributedDataParallel(Perceptron(), gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    order = torch.randperm(ROWS).view(-1, 2, BATCH_SIZE // 2)
    for step in range(WARM_UP + steps):
        if step == WARM_UP:
            started = time.perf_counter()
        batch = {name: column[order[step % len(order), rank]] for name, column in data.items()}
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch), batch["label"]).backward()
        optimizer.step()
    if rank == 0:
        Path(folder, "seconds").write_text(str(time.perf_counter() - started))
    dist.destroy_process_group()


def ddp_seconds(folder: str, steps: int) -> float:
    torch.multiprocessing.spawn(ddp_worker, (folder, steps), nprocs=2)
    return float(Path(folder, "seconds").read_text())


def jagline_seconds(folder: str, steps: int, store: jl.Store, **settings: object) -> float:
    def clock(event: jl.Event) -> None:
        if event.kind == "step" and event.step in (WARM_UP, WARM_UP + steps):
            Path(folder, str(event.step)).write_text(str(time.perf_counter()))

    jl.fit(
        Perceptron(),
        nn.MSELoss(),
        store,
        out=Path(folder, "run"),
        optimizer=lambda parameters: torch.optim.Adam(parameters, fused=True),
        batch_size=BATCH_SIZE,
        steps=WARM_UP + steps,
        callbacks=[clock],
        logging=jl.Logging(progress=False),
        **settings,
    )
    return float(Path(folder, str(WARM_UP + steps)).read_text()) - float(Path(folder, str(WARM_UP)).read_text())


def rate(scratch: str, steps: int, store: jl.Store, settings: dict | None) -> float:
    folder = tempfile.mkdtemp(dir=scratch)
    seconds = ddp_seconds(folder, steps) if settings is None else jagline_seconds(folder, steps, store, **settings)
    return steps * BATCH_SIZE / seconds


def main() -> None:
    parser = options(__doc__, rounds=5)
    parser.add_argument("--steps", type=int, default=60)
    chosen, ddp = parser.parse_args(), "DistributedDataParallel, 2 workers"
    settings = {
        ddp: None,
        "`fit`, 2 workers": {"workers": 2},
        "`fit`, 2 workers, `exact`, 2 slices": {"workers": 2, "exact": True, "slices": 2},
        "`fit`, 2 workers, `exact`, 4 slices": {"workers": 2, "exact": True},
        "`fit`, 1 worker": {},
        "`fit`, 1 worker, 4 slices": {"slices": 4},
        "`fit`, 1 worker, `exact`, 1 slice": {"exact": True, "slices": 1},
        "`fit`, 1 worker, `exact`, 4 slices": {"exact": True},
    }
    with tempfile.TemporaryDirectory() as scratch:
        store = jl.write(
            Path(scratch, "rows"), ({"x": x, "label": y} for x, y in zip(*make_data().values(), strict=True))
        )
        methods = {name: partial(rate, scratch, chosen.steps, store, each) for name, each in settings.items()}
        rates = take_turns(methods, chosen.rounds)
    plain = {name: ddp if "2 workers" in name else "`fit`, 1 worker" for name in rates}
    rows = [
        (name, rounded(found), "" if name == plain[name] else ratio(found, rates[plain[name]]))
        for name, found in rates.items()
    ]
    publish("workers", ("Method", "Rows/s", "Share of DDP's rate, or of one plain worker's"), rows, write=chosen.write)


if __name__ == "__main__":
    main()
