"""Saving beside training: a snapshot is taken at once, and one thread writes snapshots in the order of their taking."""

import contextvars
import copy
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn, optim

from jagline._memory import available_memory
from jagline._safetensors import Stream
from jagline.runs._checkpoints import Checkpoints, optimizer_tensors
from jagline.runs._progress import Best, Progress
from jagline.runs._storage import RunStorage
from jagline.runs._weights import model_tensors

LEAST_BYTES = 16 << 20  # less is written in about the time that a snapshot takes to hand over
_MEMORY_SHARE = 0.5  # of what is available; the rest is for the job to grow into


class Saved(NamedTuple):
    step: int
    path: Path


class Saver:
    """Call `take_saved` now and then: it tells of finished checkpoints, and raises what the thread met."""

    def __init__(self, storage: RunStorage, model: nn.Module, optimizer: optim.Optimizer, stream: Stream) -> None:
        self._storage, self._model, self._optimizer = storage, model, optimizer
        self._checkpoints = Checkpoints(storage.folder, stream)
        self._thread = ThreadPoolExecutor(1, "jagline-save")
        self._pending: dict[str, Future[None]] = {}  # at most one best model and one checkpoint
        self._saved: list[Saved] = []
        self._failure: BaseException | None = None

    def save_best(self, step: int, scores: dict[str, float]) -> Best:
        """Its checksum is filled in when it is written, which is before any checkpoint that names it."""
        best = Best(step, scores, checksum="")
        self._save("best", partial(self._checkpoints.write_best, best), [model_tensors(self._model)], at_once=False)
        return best

    def save_checkpoint(self, progress: Progress, keep: int, *, first: Callable[[], None], at_once: bool) -> None:
        """`first` puts on the disk what else the checkpoint counts on."""
        progress = replace(copy.deepcopy(progress), best=progress.best)
        layout, state = optimizer_tensors(self._optimizer)

        def write(weights: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None:
            first()
            path = self._checkpoints.write(progress, layout, weights, state, keep=keep)
            self._storage.push()
            self._saved.append(Saved(progress.step, path))

        self._save("checkpoint", write, [model_tensors(self._model), state], at_once=at_once)

    def take_saved(self, *, wait: bool) -> Saved | None:
        """The checkpoint that was finished since the last call, if any. With `wait`, none is under way afterwards."""
        if wait:
            self._wait_for("checkpoint")
        if self._failure is not None:
            raise self._failure
        return self._saved.pop() if self._saved else None

    def close(self) -> None:
        self._thread.shutdown()

    def _save(self, kind: str, write: Callable[..., None], files: list[dict[str, Tensor]], *, at_once: bool) -> None:
        self._wait_for(kind)
        if at_once or not _suits_a_snapshot(tensor for tensors in files for tensor in tensors.values()):
            for earlier in list(self._pending):
                self._wait_for(earlier)
            write(*files)
        else:
            snapshots = [_snapshot(tensors) for tensors in files]
            self._pending[kind] = self._thread.submit(contextvars.copy_context().run, self._write, write, snapshots)

    def _write(self, write: Callable[..., None], snapshots: list[dict[str, Tensor]]) -> None:
        try:
            if self._failure is None:  # or a checkpoint could name a best model that was never written
                write(*snapshots)
        except BaseException as error:
            self._failure = error
        finally:
            snapshots.clear()

    def _wait_for(self, kind: str) -> None:
        if kind in self._pending:
            self._pending.pop(kind).result()
        if self._failure is not None:
            raise self._failure


def _suits_a_snapshot(tensors: Iterable[Tensor]) -> bool:
    """A split table is a meta tensor here. Its rows come from their owners, which cannot train meanwhile."""
    distinct = {id(tensor): tensor for tensor in tensors}.values()
    size = sum(tensor.nbytes for tensor in distinct)
    return (
        size >= LEAST_BYTES
        and not any(tensor.is_meta for tensor in distinct)
        and size <= _MEMORY_SHARE * available_memory()
    )


def _snapshot(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    distinct = {id(tensor): tensor for tensor in tensors.values()}
    copies = {key: _host_copy(tensor.detach()) for key, tensor in distinct.items()}
    return {name: copies[id(tensor)] for name, tensor in tensors.items()}


def _host_copy(tensor: Tensor) -> Tensor:
    if not tensor.numel():
        return tensor.cpu()
    # numpy asks for huge pages, and most of a large copy's time goes to faulting pages in.
    return torch.from_numpy(np.empty(tensor.nbytes, np.uint8)).view(tensor.dtype).view(tensor.shape).copy_(tensor)
