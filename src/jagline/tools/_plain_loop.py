"""The specification of `fit`: a plain PyTorch loop over the user's own objects.

It shares with `fit` only the batches, the seeds, and the reading of what the loss returns.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from jagline.cluster._devices import assign_devices
from jagline.cluster._group import Group
from jagline.cluster._status import Status
from jagline.loading import _progress
from jagline.loading._batches import to_device
from jagline.loading._seeds import Stream, derive_seed
from jagline.runs._weights import model_tensors
from jagline.tables._embedding import Embedding, local_tensors, split_tables
from jagline.training._feed import Feed
from jagline.training._job import make_job
from jagline.training._logged import without_logged
from jagline.training._options import Batching
from jagline.training._randomness import seed_globals
from jagline.training._trainable import restoring_afterwards
from jagline.training.objects._rehearsing import rehearsing
from jagline.training.step._precision import autocast
from jagline.util._optimizers import members_of

_UNSET = ("batch_size", "token_budget", "epochs", "shuffle", "forward", "schedule", "clip", "transform")
_USUAL: dict[str, Any] = {"target": "label", "exact": False, "compile": False, "precision": "float32", "servers": 0}


class PlainLoop:
    """`options` are those of `fit`, without any that a loop of this size would not have."""

    def __init__(self, options: dict[str, Any]) -> None:
        options = dict.fromkeys(_UNSET) | _USUAL | {"batching": Batching()} | options
        self._device = assign_devices(options.pop("device", "auto"), 1)[0]
        model = options["model"]
        self._tables = [
            each for each in model.modules() if isinstance(each, Embedding) or getattr(each, "sparse", 0) is True
        ]
        self.steps = 1 if self._tables else 3  # later steps would move the rows that a lazy Adam leaves
        self.is_possible = not split_tables(model) and options["precision"] != "float16"
        options["steps"] = self.steps
        self._job = make_job(**options)

    def first_difference(self, found: list[dict[str, Tensor]]) -> tuple[int, str] | None:
        """The step and the tensor in which `fit`'s weights, after each step, leave the loop's by more than rounding."""
        job = self._job
        with self._borrowing():
            start = {name: each.detach().to("cpu", copy=True) for name, each in model_tensors(job.model).items()}
            compared = {name: torch.tensor(True) for name in start}
            for step, theirs in enumerate(found):
                self._take_step(step, compared)
                ours = {name: each.detach().cpu() for name, each in model_tensors(job.model).items()}
                moved = sum(_square(ours[name], start[name], True) for name in compared)
                for name, where in compared.items():
                    if (
                        _square(ours[name], theirs[name], where)
                        > (30 * job.tolerance(self._device)) ** 2 * moved + 1e-14
                    ):
                        return step, name
        return None

    def _take_step(self, step: int, compared: dict[str, Tensor]) -> None:
        job, device = self._job, self._device
        epoch, number = job.train.position(step)
        feed = Feed(job.train, job.transform, job.seed, Group(device, Status()), total_steps=job.length.after)
        if (batch := feed.batch_of(job.train.rows(epoch, number), step, 0)) is None:
            return
        batch = to_device(batch, device)

        def closure() -> Tensor:
            job.optimizer.zero_grad()
            seed_globals(derive_seed(job.seed, Stream.MODEL, step, 0), device)
            with _progress.at(step, epoch, self.steps), autocast(job.precision, device):
                loss = self._loss(job.forward(job.model, batch), batch)
            if loss.requires_grad:
                loss.backward()
            self._finish_gradients(compared)
            return loss

        if isinstance(job.optimizer, torch.optim.LBFGS):
            job.optimizer.step(closure)
        elif closure().isfinite():
            job.optimizer.step()

    def _loss(self, output: Any, batch: Any) -> Tensor:
        reader = self._job.loss_reader()
        terms = reader.terms(reader.call(output, batch), batch, 1)
        means = [term for term in without_logged(terms).values() if term.count]
        return sum((total / count for total, count in means), torch.zeros((), device=self._device))

    def _finish_gradients(self, compared: dict[str, Tensor]) -> None:
        job = self._job
        is_torchs = all(type(each).__module__.startswith("torch.") for each in members_of(job.optimizer))
        takes_sparse = not is_torchs or any(
            isinstance(each, torch.optim.SparseAdam) for each in members_of(job.optimizer)
        )
        gradients = {name: each.grad.to_dense() for name, each in job.parameters().items() if each.grad is not None}
        tables = {id(table.weight): table for table in self._tables}
        size = sum(float(each.abs().square().sum()) for each in gradients.values()) ** 0.5
        for name, gradient in gradients.items():
            weight = job.parameters()[name]
            # Adam turns a gradient that is only rounding, such as a bias's before a BatchNorm, into a whole step.
            is_noise = (gradient != 0) & (gradient.abs() < 1e-7 * size)
            if (table := tables.get(id(weight))) is not None:
                touched = gradient.any(1, keepdim=True)
                is_noise = is_noise | ~touched
                if getattr(table, "row_decay", None) is not None:
                    gradient += table.row_decay[:, None] * weight.detach() * touched
            if name in compared:
                compared[name] = compared[name] & ~is_noise.cpu()
            if not (weight.grad is not None and weight.grad.is_sparse and takes_sparse):
                weight.grad = gradient
        if job.clip is not None:
            total = sum(float(each.abs().square().sum()) for each in gradients.values()) ** 0.5
            for weight in job.parameters().values():
                if weight.grad is not None:
                    weight.grad = weight.grad * min(1, job.clip / (total + 1e-6))

    @contextmanager
    def _borrowing(self) -> Iterator[None]:
        """Afterwards the user's objects are as they were."""
        job = self._job
        home, was_training = next(iter(local_tensors(job.model))).device, job.model.training
        job.move_to(self._device)
        states = [(each.state, dict(each.state)) for each in members_of(job.optimizer)]
        try:
            for state, before in states:
                state.update({weight: copy.deepcopy(own) for weight, own in before.items()})
            with (
                rehearsing(job.reach(with_weights=True), self._device),
                torch.enable_grad(),
                restoring_afterwards(job.parameters(), job.optimizer),
            ):
                if not was_training:
                    job.model.train()
                yield
        finally:
            for state, before in states:
                state.clear()
                state.update(before)
            job.move_to(home)


def _square(first: Tensor, second: Tensor, where: Any) -> float:
    if not (first.is_floating_point() and first.shape == second.shape):
        return 0.0
    return float(((first.double() - second.double()).nan_to_num(0, 0, 0) * where).square().sum())
