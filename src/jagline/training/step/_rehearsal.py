"""Watching one ordinary step for what a CUDA graph could not repeat. A replay runs the kernels again, and no Python."""

import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from jagline.loading import _progress
from jagline.loading._staging import StagedBatch
from jagline.training._feed import Slice, Step
from jagline.training._job import Job
from jagline.training.objects._watch import Watch
from jagline.util._numbers import is_asynchronous

if TYPE_CHECKING:
    from jagline.training.step._step import StepParts


@contextmanager
def obstacles_in(parts: "StepParts", step: Step) -> Iterator[list[str]]:
    """After the block, the list holds each reason why its work must not be captured."""
    found = [
        f"the batch holds {name}, which is not a tensor; leave it out with jl.Batching(columns=...) or a transform"
        for piece in step.slices
        if isinstance(piece.batch, StagedBatch)
        for name in piece.batch.objects
    ]
    python, _progress.current.was_read = PythonState(parts.job), False
    with _watching_for_waits(parts.group.device, found), _watching_host_generators(parts, found):
        yield found
    if change := python.change() or next((f"{name} changes" for name in parts.attributes.changed), None):
        found.append(f"{change} in a step")
    if _progress.current.was_read:
        found.append("the model or the loss reads jl.progress()")


class PythonState:
    """All that the forward pass can reach, which a graph takes for constants, but the values in the GPU's memory."""

    def __init__(self, job: Job) -> None:
        self._job, self._watch = job, Watch(job.reach().with_role("step"))
        self._tensors = self._places()

    def change(self) -> str | None:
        for change in self._watch.changes():
            is_on_device = change.in_place and isinstance(change.value, Tensor) and is_asynchronous(change.value.device)
            if not (is_on_device and change.value.data_ptr() == change.old.mark[-1]):
                return f"{change.name} changes"
        now = self._places()
        return next((f"{name} changes" for name in now if now[name] != self._tensors.get(name)), None)

    def _places(self) -> dict[str, tuple[int, bool]]:
        """Where each weight and buffer lies, and whether it is trained."""
        model = self._job.model
        named = (*model.named_parameters(prefix="model"), *model.named_buffers(prefix="model"))
        return {name: (each.data_ptr(), each.requires_grad) for name, each in named if each.layout == torch.strided}


@contextmanager
def _watching_for_waits(device: torch.device, found: list[str]) -> Iterator[None]:
    cuda = torch.get_device_module(device)
    mode = cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        cuda.set_sync_debug_mode(mode or "warn")
        try:
            yield
        finally:
            cuda.set_sync_debug_mode(mode)
    for each in caught:
        if "synchronizing CUDA operation" in str(each.message):
            found.append(
                f"the step waits for the GPU at {Path(each.filename).name}:{each.lineno}, to read or copy a value"
            )
        else:
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)


@contextmanager
def _watching_host_generators(parts: "StepParts", found: list[str]) -> Iterator[None]:
    seed, after_seeding = parts.objective.seed, _generator_states()

    def check() -> None:
        if _generator_states() != after_seeding:
            found.append("the model or the loss draws random numbers on the CPU")

    def check_and_seed(step: Step, piece: Slice) -> None:
        nonlocal after_seeding
        check()
        seed(step, piece)
        after_seeding = _generator_states()

    with parts.objective.seeding_with(check_and_seed):
        yield
    check()


def _generator_states() -> tuple[Any, ...]:
    _, keys, *position = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), np.asarray(keys).tobytes(), *position
