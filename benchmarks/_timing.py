"""The time that a recipe's training steps take."""

import math
import statistics
import tempfile
import time
from collections.abc import Iterable
from typing import NamedTuple

import torch

import jagline as jl
from jagline.recipes import Setup

WARM_UP = 3
_STEPS_AFTER = 20  # so that batches are still being made ahead at the last timed step


class Seconds(NamedTuple):
    wall: float
    processor: float

    @classmethod
    def now(cls) -> "Seconds":
        return cls(time.perf_counter(), time.process_time())

    @classmethod
    def median(cls, rounds: Iterable["Seconds"]) -> "Seconds":
        return cls(*map(statistics.median, zip(*rounds, strict=True)))

    def per_step(self, start: "Seconds", steps: int) -> "Seconds":
        """The mean time of the steps between `start` and this moment."""
        return Seconds((self.wall - start.wall) / steps, (self.processor - start.processor) / steps)


def time_jagline(setup: Setup, *, batch_size: int, steps: int) -> Seconds:
    """The mean time of a step under Adam on the CPU, after the warm-up."""
    marks, model = {}, setup.build_model()

    def mark(event: jl.Event) -> None:
        if event.kind == "step":
            marks[event.step] = Seconds.now()

    with tempfile.TemporaryDirectory() as folder:
        jl.fit(
            model,
            setup.loss,
            setup.train,
            out=folder,
            optimizer=torch.optim.Adam(model.parameters(), fused=True),
            batch_size=batch_size,
            steps=WARM_UP + steps + _STEPS_AFTER,
            transform=setup.transform,
            device="cpu",
            callbacks=[mark],
            logging=jl.Logging(progress=False),
        )
    return marks[WARM_UP + steps].per_step(marks[WARM_UP], steps)


def best_product_rate() -> float:
    """Float32 operations a second in a large square product, by the faster of torch's two libraries."""
    square, best = torch.randn(1024, 1024), math.inf
    products = [torch.mm]
    if torch.backends.mkldnn.is_available():
        products.append(lambda left, right: torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], ""))
    for product in products * 8:
        started = time.perf_counter()
        product(square, square)
        best = min(best, time.perf_counter() - started)
    return 2 * len(square) ** 3 / best
