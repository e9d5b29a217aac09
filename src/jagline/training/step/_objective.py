"""The forward pass of one slice: from its batch to its loss terms."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from jagline.loading._batches import Batch, to_device
from jagline.loading._seeds import Stream, derive_seed
from jagline.training._feed import Slice, Step
from jagline.training._forward import Forward, add_hint
from jagline.training._job import Job
from jagline.training._logged import collecting
from jagline.training._randomness import seed_globals
from jagline.training._stopwatch import Stopwatch
from jagline.training.objects._generators import OwnGenerators
from jagline.training.step._losses import Loss, LossReader, logged_terms
from jagline.training.step._precision import autocast


class Objective:
    def __init__(self, job: Job, device: torch.device, watch: Stopwatch, generators: OwnGenerators) -> None:
        self._job, self._device, self._watch, self._generators = job, device, watch, generators
        self.loss = job.loss_reader()
        self.seed: Callable[[Step, Slice], None] = self.seed_globals

    def __call__(self, step: Step, piece: Slice) -> dict[str, Loss]:
        if piece.batch is None:
            return {}
        batch = self.batch_of(piece)
        result, logged = self._run(step, piece, batch, model_and_loss, self._job.model, self._job.forward, self.loss)
        return self.loss.terms(result, batch, piece.rows, None if step.is_one_slice else len(step.rows)) | logged

    def output_of(self, step: Step, piece: Slice) -> tuple[Any, dict[str, Loss]]:
        """The model alone, and what it logged."""
        return self._run(step, piece, self.batch_of(piece), model_alone, self._job.model, self._job.forward)

    def loss_of(self, step: Step, whole: Slice, output: Any) -> dict[str, Loss]:
        """The loss alone."""
        result, logged = self._run(step, whole, whole.batch, self.loss.call, output)
        return self.loss.terms(result, whole.batch, whole.rows) | logged

    def batch_of(self, piece: Slice) -> Any:
        return to_device(piece.batch, self._device)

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

    def _run(
        self, step: Step, piece: Slice, batch: Any, function: Callable[..., Any], *arguments: Any
    ) -> tuple[Any, dict[str, Loss]]:
        self.seed(step, piece)
        try:
            with collecting() as logged, autocast(self._job.precision, self._device):
                result = self._call(step, function, *arguments, batch)
        except Exception as error:
            add_hint(error, self._job.forward, batch)
            raise
        self._watch.lap("forward")
        return result, logged_terms(logged, piece.rows, self._device)

    def _call(self, step: Step, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    def seed_globals(self, step: Step, piece: Slice) -> None:
        seed_globals(seed := self.seed_of(step, piece), self._device)
        self._generators.seed(seed)


def model_and_loss(model: nn.Module, forward: Forward, loss: LossReader, batch: Batch) -> Any:
    return loss.call(forward(model, batch), batch)


def model_alone(model: nn.Module, forward: Forward, batch: Batch) -> Any:
    return forward(model, batch)
