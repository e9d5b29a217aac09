"""Watching one ordinary step for what a CUDA graph could not repeat. A replay runs the kernels again, and no Python."""

import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from jagline.loading._staging import StagedBatch
from jagline.training._feed import Slice, Step
from jagline.training._job import Job

if TYPE_CHECKING:
    from jagline.training._state import TrainState


@contextmanager
def obstacles_in(state: "TrainState", step: Step) -> Iterator[list[str]]:
    """After the block, the list holds each reason why its work must not be captured."""
    found = [
        f"the batch holds {name}, which is not a tensor; leave it out with jl.Batching(columns=...) or a transform"
        for piece in step.slices
        if isinstance(piece.batch, StagedBatch)
        for name in piece.batch.objects
    ]
    python = PythonState(state.job)
    with _watching_for_waits(found), _watching_host_generators(state, found):
        yield found
    if change := python.change():
        found.append(f"{change} in a step")


class PythonState:
    """The attributes of the model's and the loss's modules, which a graph takes for constants."""

    def __init__(self, job: Job) -> None:
        roots = {"model": job.model, "loss": job.unwrapped_loss}
        self._roots = {name: root for name, root in roots.items() if isinstance(root, nn.Module)}
        self._before = self._snapshot()

    def change(self) -> str | None:
        now = self._snapshot()
        changed = (name for name in now if name not in self._before or now[name][0] != self._before[name][0])
        return next((f"{name} changes" for name in changed), None)

    def _snapshot(self) -> dict[str, tuple[Any, Any]]:
        """Each value is kept beside its summary, so that a new one cannot get its address."""
        return {
            f"{path}.{name}": (_summary(value), value)
            for prefix, root in self._roots.items()
            for path, module in root.named_modules(prefix=prefix)
            for name, value in (vars(module) | module._parameters | module._buffers).items()
        }


def _summary(value: Any) -> Any:
    if isinstance(value, Tensor):
        address = value.data_ptr() if value.layout == torch.strided else None
        return id(value), address, value.requires_grad, value._version if value.is_cpu else None
    if isinstance(value, (list, dict, set)):
        return len(value)
    return repr(value) if isinstance(value, (int, float, str, np.generic)) else type(value)


@contextmanager
def _watching_for_waits(found: list[str]) -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode(mode or "warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    for each in caught:
        if "synchronizing CUDA operation" in str(each.message):
            found.append(
                f"the step waits for the GPU at {Path(each.filename).name}:{each.lineno}, to read or copy a value"
            )
        else:
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)


@contextmanager
def _watching_host_generators(state: "TrainState", found: list[str]) -> Iterator[None]:
    seed, after_seeding = state.objective.seed, _generator_states()

    def check() -> None:
        if _generator_states() != after_seeding:
            found.append("the model or the loss draws random numbers on the CPU")

    def check_and_seed(step: Step, piece: Slice) -> None:
        nonlocal after_seeding
        check()
        seed(step, piece)
        after_seeding = _generator_states()

    with state.objective.seeding_with(check_and_seed):
        yield
    check()


def _generator_states() -> tuple[Any, ...]:
    _, keys, *position = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), np.asarray(keys).tobytes(), *position
