"""Saving beside training: a snapshot is taken at once, and one thread writes snapshots in the order of their taking."""

import contextvars
import copy
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from jagline.runs._checkpoints import Checkpoints
from jagline.runs._frozen import FrozenFile, frozen_names
from jagline.runs._progress import Best, Progress
from jagline.runs._snapshots import SnapshotMemory
from jagline.runs._storage import RunStorage
from jagline.runs._weights import as_file, model_state
from jagline.util._safetensors import Stream, TensorFile


class Saved(NamedTuple):
    step: int
    path: Path


class Saver:
    """Call `take_saved` now and then: it tells of finished checkpoints, and raises what the thread met."""

    def __init__(
        self, storage: RunStorage, model: nn.Module, state: Callable[[], tuple[Any, dict[str, Tensor]]], stream: Stream
    ) -> None:
        """`state()` gives the optimiser's layout and tensors, as `optimizer_tensors` does."""
        self._storage, self._model, self._state = storage, model, state
        self._checkpoints = Checkpoints(storage.folder, stream)
        self._frozen = FrozenFile(storage.folder, stream)
        self._thread = ThreadPoolExecutor(1, "jagline-save")
        self._pending: dict[str, Future[None]] = {}  # at most one best model and one checkpoint
        self._memory = {"best": SnapshotMemory(), "checkpoint": SnapshotMemory()}
        self._saved: list[Saved] = []
        self._failure: BaseException | None = None

    def prepare(self, kind: Literal["best", "checkpoint"]) -> None:
        """Get the memory for a snapshot ready beside training, so that the first save is as quick as the others."""
        frozen = set(frozen_names(self._model) if self._frozen.is_used else ())
        weights = as_file({name: value for name, value in model_state(self._model).items() if name not in frozen})
        files = [weights.tensors, *([self._state()[1]] if kind == "checkpoint" else [])]
        if kind not in self._pending and self._memory[kind].reserve(files):
            self._pending[kind] = self._thread.submit(self._memory[kind].touch)

    def save_best(self, step: int, scores: dict[str, float]) -> Best:
        """The result's checksum is filled in once the file is written, which is before any checkpoint that names it."""
        best = Best(step, scores, checksum="")
        self._save("best", partial(self._checkpoints.write_best, best), [self._weights()], at_once=False)
        return best

    def save_checkpoint(self, progress: Progress, keep: int, *, first: Callable[[], None], at_once: bool) -> None:
        """`first` is called just before the writing, to flush other files that the checkpoint refers to.

        `at_once` is for a job's last checkpoint. It also leaves the whole kept model in the run's `model.safetensors`.
        """
        progress = replace(copy.deepcopy(progress), best=progress.best)
        layout, state = self._state()

        def write(weights: TensorFile, state: TensorFile) -> None:
            first()
            path = self._checkpoints.write(progress, layout, weights, state, keep=keep)
            self._storage.push()
            if self._frozen.is_used and (at_once or progress.finished):  # second, since a stopped job has little time
                self._checkpoints.publish_whole(path)
                self._storage.push()
            self._saved.append(Saved(progress.step, path))

        self._save("checkpoint", write, [self._weights(), self._frozen.rest_of_state(state)], at_once=at_once)

    def take_saved(self, *, wait: bool) -> Saved | None:
        """The checkpoint that was finished since the last call, if any. With `wait`, none is under way afterwards."""
        if wait:
            self._wait_for("checkpoint")
        if self._failure is not None:
            raise self._failure
        return self._saved.pop() if self._saved else None

    def close(self) -> None:
        self._thread.shutdown()

    def _weights(self) -> TensorFile:
        weights = model_state(self._model)
        self._frozen.write_once(weights, frozen_names(self._model), lambda: self._state()[1])
        return self._frozen.rest_of_weights(weights)

    def _save(self, kind: str, write: Callable[..., None], files: list[TensorFile], *, at_once: bool) -> None:
        self._wait_for(kind)
        tensors = [file.tensors for file in files]
        if at_once or not self._memory[kind].reserve(tensors):
            for earlier in list(self._pending):
                self._wait_for(earlier)
            write(*files)
        else:
            snapshots = list(map(TensorFile, self._memory[kind].copy(tensors), (file.metadata for file in files)))
            self._pending[kind] = self._thread.submit(contextvars.copy_context().run, self._write, write, snapshots)

    def _write(self, write: Callable[..., None], snapshots: list[TensorFile]) -> None:
        try:
            if self._failure is None:  # or a checkpoint could name a best model that was never written
                write(*snapshots)
        except BaseException as error:
            self._failure = error

    def _wait_for(self, kind: str) -> None:
        if kind in self._pending:
            self._pending.pop(kind).result()
        if self._failure is not None:
            raise self._failure
