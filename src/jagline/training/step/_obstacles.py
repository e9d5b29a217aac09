"""Finding what a CUDA graph could not repeat. A replay runs the kernels again, but no Python."""

import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagline.loading import _progress
from jagline.loading._staging import StagedBatch
from jagline.training._feed import Slice, Step
from jagline.training._job import Job
from jagline.training.objects._watch import Watch
from jagline.training.step._objective import Objective
from jagline.util._numbers import is_asynchronous


@contextmanager
def finding_capture_obstacles(objective: Objective, step: Step) -> Iterator[list[str]]:
    """Watch one eager step. After the block, the yielded list holds each reason why it must not be captured."""
    found = [
        f"the batch holds {name}, which is not a tensor; leave it out with jl.Batching(columns=...) or a transform"
        for piece in step.slices
        if isinstance(piece.batch, StagedBatch)
        for name in piece.batch.objects
    ]
    python, _progress.current.was_read = PythonState(objective.job), False
    with _watching_for_waits(objective.device, found), _watching_host_generators(objective, found):
        yield found
    if change := python.change():
        found.append(f"{change} in a step")
    if _progress.current.was_read:
        found.append("the model or the loss reads jl.progress()")


class PythonState:
    """The Python values that the forward pass can reach, which a graph treats as constants. GPU memory may change."""

    def __init__(self, job: Job) -> None:
        self._job, self._watch = job, Watch(job.reach().with_role("step"))
        self._tensors = self._places()

    def change(self) -> str | None:
        for change in self._watch.changes():
            is_on_device = change.in_place and isinstance(change.value, Tensor) and is_asynchronous(change.value.device)
            if not (is_on_device and change.value.data_ptr() == change.old.signature[-1]):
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
            place = f"{Path(each.filename).name}:{each.lineno}"
            found.append(f"the step waits for the GPU at {place}, to read or copy a value")
        else:
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)


@contextmanager
def _watching_host_generators(objective: Objective, found: list[str]) -> Iterator[None]:
    seed, after_seeding = objective.seed, _generator_states()

    def check() -> None:
        if _generator_states() != after_seeding:
            found.append("the model or the loss draws random numbers on the CPU")

    def check_and_seed(step: Step, piece: Slice) -> None:
        nonlocal after_seeding
        check()
        seed(step, piece)
        after_seeding = _generator_states()

    with objective.seeding_with(check_and_seed):
        yield
    check()


def _generator_states() -> tuple[Any, ...]:
    _, keys, *position = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), np.asarray(keys).tobytes(), *position
