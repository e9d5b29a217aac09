"""`fit` on unchanged models, beside a plain PyTorch loop, Accelerate and Lightning.

All train under Adam with shuffled batches. `fit` loads from a store, and its rate is read from its log; the others
index tensors in memory, with no DataLoader. The tiny model has one thread, which suits it, and the others have all.
"""

import importlib.util
import logging
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from _page import options, publish, ratio, rounded, take_turns
from torch import Tensor, nn

import jagline as jl


def perceptron(*sizes: int) -> list[nn.Module]:
    return [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())][:-1]


def convolutions() -> list[nn.Module]:
    blocks = [(nn.Conv2d(*pair, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for pair in pairwise((1, 32, 64))]
    return [nn.Unflatten(1, (1, 28, 28)), *blocks[0], *blocks[1], nn.Flatten(), *perceptron(64 * 7 * 7, 128, 1)]


def transformer() -> list[nn.Module]:
    layers = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(2)]
    return [nn.Unflatten(1, (32, 16)), nn.Linear(16, 128), *layers, nn.Flatten(), nn.Linear(32 * 128, 1)]


class Job(NamedTuple):
    layers: Callable[[], list[nn.Module]]
    width: int
    batch_size: int
    steps: int  # timed, after a fifth as many to warm up
    threads: int = torch.get_num_threads()

    @property
    def warm_up(self) -> int:
        return self.steps // 5


JOBS = {
    "A perceptron of 6,000 weights": Job(partial(perceptron, 32, 64, 64, 1), 32, 64, 1000, threads=1),
    "A perceptron of a million weights": Job(partial(perceptron, 512, 1024, 512, 1), 512, 1024, 20),
    "A convolutional net, 28 by 28 pixels": Job(convolutions, 28 * 28, 64, 20),
    "A transformer of two layers, 32 tokens": Job(transformer, 32 * 16, 32, 20),
}


class Model(nn.Sequential):
    def forward(self, batch: dict) -> Tensor:
        return super().forward(batch["x"]).squeeze(1)


class Batches:
    """Notes the time between the end of the warm-up and the last batch."""

    def __init__(self, job: Job) -> None:
        rows = job.batch_size * (job.warm_up + job.steps)
        self.job, self.x, self.y = job, torch.randn(rows, job.width), torch.randn(rows)

    def __iter__(self) -> Iterator[dict]:
        for number, rows in enumerate(torch.randperm(len(self.x)).view(-1, self.job.batch_size)):
            if number == self.job.warm_up:
                started = time.perf_counter()
            yield {"x": self.x[rows], "label": self.y[rows]}
        self.seconds = time.perf_counter() - started


def loop(batches: Batches, model: nn.Module, optimizer: torch.optim.Optimizer, backward: Callable) -> float:
    for batch in batches:
        optimizer.zero_grad()
        backward(nn.functional.mse_loss(model(batch), batch["label"]))
        optimizer.step()
    return batches.seconds


def plain(batches: Batches) -> float:
    model = Model(*batches.job.layers())
    return loop(batches, model, torch.optim.Adam(model.parameters()), Tensor.backward)


def accelerate(batches: Batches) -> float:
    from accelerate import Accelerator

    model, accelerator = Model(*batches.job.layers()), Accelerator()
    return loop(batches, *accelerator.prepare(model, torch.optim.Adam(model.parameters())), accelerator.backward)


def lightning(batches: Batches) -> float:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = Model(*batches.job.layers())

        def training_step(self, batch: dict) -> Tensor:
            return nn.functional.mse_loss(self.model(batch), batch["label"])

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(self.parameters())

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    lightning.Trainer(max_epochs=1, barebones=True).fit(Module(), batches)
    return batches.seconds


def fit(job: Job, store: jl.Store) -> float:
    with tempfile.TemporaryDirectory() as out:
        how = {"batch_size": job.batch_size, "logging": jl.Logging(every=job.warm_up, progress=False)}
        run = jl.fit(Model(*job.layers()), nn.MSELoss(), store, out=out, optimizer=torch.optim.Adam, **how)
        rate = statistics.harmonic_mean([line["rows_per_second"] for line in run.history[1:]])
    return job.steps * job.batch_size / rate


def main() -> None:
    parser = options(__doc__, rounds=9)
    parser.add_argument("only", nargs="?", default="", help="a part of a model's name")
    chosen, rows = parser.parse_args(), []
    peers = [peer for peer in (accelerate, lightning) if importlib.util.find_spec(peer.__name__)]
    for name, job in JOBS.items():
        if chosen.only not in name:
            continue
        torch.set_num_threads(job.threads)
        with tempfile.TemporaryDirectory() as folder:
            batches = Batches(job)
            pairs = zip(batches.x.numpy(), batches.y.numpy(), strict=True)
            store = jl.write(Path(folder, "rows"), ({"x": x, "label": y} for x, y in pairs))
            methods = {"fit": partial(fit, job, store)} | {
                way.__name__: partial(way, batches) for way in (plain, *peers)
            }
            seconds = take_turns(methods, chosen.rounds)
        loops = seconds.pop("plain")
        rate = rounded([job.steps * job.batch_size / each for each in loops])
        rows.append((name, str(job.batch_size), rate, *(ratio(loops, spent) for spent in seconds.values())))
    header = ("Model", "Batch", "Plain loop, rows/s", "`fit`", *(peer.__name__.title() for peer in peers))
    publish("overhead", header, rows, write=chosen.write)


if __name__ == "__main__":
    main()
