"""The forward pass of one slice: from its batch to its loss terms."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from jagline.loading._batches import Batch, to_device
from jagline.loading._seeds import Stream, derive_seed
from jagline.training._feed import Slice, Step
from jagline.training._job import Job
from jagline.training._randomness import seed_globals
from jagline.training._stopwatch import Stopwatch
from jagline.training.step._losses import Loss, LossReader
from jagline.training.step._precision import autocast


class Objective:
    def __init__(self, job: Job, device: torch.device, watch: Stopwatch) -> None:
        self._job, self._device, self._watch = job, device, watch
        self.loss = LossReader(job.loss, job.target)
        self.seed: Callable[[Step, Slice], None] = self._seed_globals

    def __call__(self, step: Step, piece: Slice) -> dict[str, Loss]:
        if piece.batch is None:
            return {}
        self.seed(step, piece)
        batch = to_device(piece.batch, self._device)
        with autocast(self._job.precision, self._device):
            terms = self.loss.terms(self._forward(step, batch), piece.rows)
        self._watch.lap("forward")
        return terms

    def seed_of(self, step: Step, piece: Slice) -> int:
        return derive_seed(self._job.seed, Stream.MODEL, step.number, piece.number)

    @contextmanager
    def seeding_with(self, function: Callable[[Step, Slice], None]) -> Iterator[None]:
        """In the block, `function` is called before each forward pass, in place of seeding the generators."""
        usual, self.seed = self.seed, function
        try:
            yield
        finally:
            self.seed = usual

    def _forward(self, step: Step, batch: Batch) -> Any:
        return self.loss.call(self._job.model(batch), batch)

    def _seed_globals(self, step: Step, piece: Slice) -> None:
        seed_globals(self.seed_of(step, piece), self._device)
