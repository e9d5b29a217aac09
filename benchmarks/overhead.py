"""The cost of a step's bookkeeping: `fit`, Lightning and Accelerate against a bare PyTorch loop, on a tiny model.

A perceptron of 32, 64, 64 and 1 units under Adam, with shuffled batches of 64 rows and one thread. `fit` loads from a
store; the others index tensors in memory, with no DataLoader.
"""

import importlib.util
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from _page import options, publish, ratio, rounded, take_turns
from torch import nn

import jagline as jl

BATCH_SIZE, WARM_UP, STEPS = 64, 200, 1000
X, Y = torch.randn(BATCH_SIZE * (WARM_UP + STEPS), 32), torch.randn(BATCH_SIZE * (WARM_UP + STEPS))


class Perceptron(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, batch: dict) -> torch.Tensor:
        return super().forward(batch["x"]).squeeze(1)


class Batches:
    """Notes the time between the end of the warm-up and the last batch."""

    def __iter__(self) -> Iterator[dict]:
        for number, rows in enumerate(torch.randperm(len(X)).view(-1, BATCH_SIZE)):
            if number == WARM_UP:
                started = time.perf_counter()
            yield {"x": X[rows], "label": Y[rows]}
        self.seconds = time.perf_counter() - started


def loop(model: nn.Module, optimizer: torch.optim.Optimizer, backward: Callable[[torch.Tensor], None]) -> float:
    for batch in (batches := Batches()):
        optimizer.zero_grad()
        backward(nn.functional.mse_loss(model(batch), batch["label"]))
        optimizer.step()
    return batches.seconds


def bare(foreach: bool | None = None) -> float:
    model = Perceptron()
    return loop(model, torch.optim.Adam(model.parameters(), foreach=foreach), torch.Tensor.backward)


def accelerate() -> float:
    from accelerate import Accelerator

    model, accelerator = Perceptron(), Accelerator()
    return loop(*accelerator.prepare(model, torch.optim.Adam(model.parameters())), accelerator.backward)


def lightning() -> float:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = Perceptron()

        def training_step(self, batch: dict) -> torch.Tensor:
            return nn.functional.mse_loss(self.model(batch), batch["label"])

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(self.parameters())

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    lightning.Trainer(max_epochs=1, barebones=True).fit(Module(), batches := Batches())
    return batches.seconds


def fit(store: jl.Store) -> float:
    with tempfile.TemporaryDirectory() as out:
        quiet = jl.Logging(progress=False)
        run = jl.fit(
            Perceptron(), nn.MSELoss(), store, out=out, optimizer=torch.optim.Adam, batch_size=BATCH_SIZE, logging=quiet
        )
        return sum(quiet.every * BATCH_SIZE / line["rows_per_second"] for line in run.history if line["step"] > WARM_UP)


def main() -> None:
    chosen = options(__doc__, rounds=19).parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        store = jl.write(
            Path(folder, "rows"), ({"x": x, "label": y} for x, y in zip(X.numpy(), Y.numpy(), strict=True))
        )
        methods = {
            "A bare loop": bare,
            "`fit`": lambda: fit(store),
            "A bare loop with `foreach=True`": lambda: bare(True),
        }
        methods |= {
            peer.__name__.title(): peer for peer in (accelerate, lightning) if importlib.util.find_spec(peer.__name__)
        }
        seconds = take_turns(methods, chosen.rounds)
    rows = [
        (
            name,
            rounded([each / STEPS * 1e6 for each in spent]),
            "" if name == "A bare loop" else ratio(seconds["A bare loop"], spent),
        )
        for name, spent in seconds.items()
    ]
    publish("overhead", ("Method", "Microseconds a step", "Share of the bare loop's rate"), rows, write=chosen.write)


if __name__ == "__main__":
    main()
