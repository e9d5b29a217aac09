"""Reading and writing checkpoints and the best model. Worker 0 writes them, in the background if they are large.

A checkpoint exists only once it is whole.
"""

import contextvars
import copy
import json
import math
import mmap
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn, optim

from jagline.cluster._group import flatten, unflatten
from jagline.loading._batches import map_tensors
from jagline.runs._folder import has_frozen_file
from jagline.runs._layout import (
    BEST,
    CHECKPOINT_FILES,
    CHECKPOINTS,
    OPTIMIZER,
    PLAIN_VERSION,
    PREDICTIONS,
    SAVING,
    STATE,
    SUMMARY,
    TRAINED,
    VERSION,
    WEIGHTS,
    Best,
    Progress,
    check_frozen_files,
    step_name,
    step_of,
)
from jagline.runs._storage import RunStorage
from jagline.runs._weights import (
    FrozenFile,
    as_file,
    frozen_names,
    load_tensors,
    load_weights,
    model_state,
    start_split_tables,
    tensor_places,
    write_whole,
)
from jagline.tables._embedding import split_tables
from jagline.tables._tables import Tables
from jagline.util._errors import JaglineError
from jagline.util._files import (
    NewerFormatError,
    checksum,
    dump_json,
    explaining_os_errors,
    link_or_copy,
    read_sealed,
    read_versioned,
    remove_files,
    replacing,
    seal,
    staged_folder,
    sweep,
)
from jagline.util._machine import available_memory
from jagline.util._messages import say
from jagline.util._optimizers import members_of, parameters_of
from jagline.util._safetensors import TensorFile, TensorStream, write_tensors

_SPEED_SETTINGS = ("fused", "foreach", "capturable")  # an optimiser's settings that follow the device
_PARTS = "jagline"


@dataclass(frozen=True)
class Checkpoint:
    """One saved step, for reading."""

    path: Path
    progress: Progress
    optimizer: Any  # JSON that refers to the tensors of the optimiser's file by number
    checksums: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        state = read_sealed(path / STATE, "checkpoint", VERSION)
        return cls(path, Progress.from_json(state["progress"]), state["optimizer"], state["checksums"])

    def check(self) -> None:
        for name in (WEIGHTS, OPTIMIZER):
            _check(self.path / name, self.checksums[name])
        check_frozen_files([self.path / WEIGHTS, self.path / OPTIMIZER])

    def parts(self) -> dict[str, Any]:
        """The state of the scheduler, the hooks and the user's objects, which is saved with the optimiser's."""
        return map_tensors(self._saved()[0].get(_PARTS, {}), Tensor.clone)

    def restore(self, model: nn.Module, optimizer: optim.Optimizer, tables: Tables) -> None:
        """Load the weights and the optimiser's state. Tables are saved whole, so they may now be split otherwise."""
        load_weights(model, self.path / WEIGHTS)
        start_split_tables(model, tables, self.path / WEIGHTS)
        self.restore_optimizer(optimizer, tables)

    def restore_optimizer(self, optimizer: optim.Optimizer, tables: Tables | None = None) -> None:
        """Load the optimiser's state and its groups' settings. Without `tables`, split tables are skipped."""
        saved, keys = self._saved()
        saved.pop(_PARTS, None)
        held = parameters_of(optimizer)
        split = {index: saved["state"].pop(index) for index in list(saved["state"]) if held[index].is_meta}
        passed_over = {weight: own for weight, own in optimizer.state.items() if weight.is_meta and tables is None}
        _load_state(optimizer, saved)
        optimizer.state.update(passed_over)
        for index, state in split.items():
            if tables is not None and (table := tables.sharded_with(held[index])):
                restored = optimizer.state[held[index]]
                for name, value in state.items():
                    restored[name] = value.clone() if name == "step" else table.placeholder(name, value.shape[1])
                    if name != "step":
                        table.load(name, *tensor_places(self.path / OPTIMIZER)[keys[id(value)]])

    def _saved(self) -> tuple[Any, dict[int, str]]:
        """The optimiser's state, and each tensor's key in the file by its `id`."""
        return read_optimizer(self.optimizer, self.path / OPTIMIZER)


def _load_state(optimizer: optim.Optimizer, saved: dict[str, Any]) -> None:
    """`load_state_dict`, with no second copy of any state on the device. `saved` is mapped from a file."""
    held = parameters_of(optimizer)
    taken = {parameter.data_ptr() for parameter in held if not parameter.is_meta}
    placed: dict[int, dict[str, Any]] = {index: {} for index in saved["state"]}
    for index, state in saved["state"].items():
        parameter = held[index]
        for name, value in state.items():
            if not isinstance(value, Tensor) or name == "step":
                placed[index][name] = map_tensors(value, Tensor.clone)  # the file is later pruned
                continue
            # Fused optimisers take for granted that the state is laid out like its parameter.
            like = parameter if value.shape == parameter.shape else value
            room = optimizer.state.get(parameter, {}).get(name)
            wanted = (value.shape, value.dtype, like.stride(), parameter.device)
            fits = isinstance(room, Tensor) and (room.shape, room.dtype, room.stride(), room.device) == wanted
            if not fits or room.data_ptr() in taken:  # an optimiser may start several entries as one tensor
                room = torch.empty_like(like, dtype=value.dtype, device=parameter.device)
            taken.add(room.data_ptr())
            placed[index][name] = room.detach().copy_(value)
    groups = zip(optimizer.state_dict()["param_groups"], saved["param_groups"], strict=True)
    settings = [ours | group_to_save(theirs) for ours, theirs in groups]
    others = {name: part for name, part in saved.items() if name not in ("state", "param_groups")}
    with keeping_groups(optimizer):
        optimizer.load_state_dict(map_tensors(others, Tensor.clone) | {"state": placed, "param_groups": settings})
    for index, state in placed.items():
        loaded = optimizer.state.get(held[index], {})  # a wrapper, such as Lookahead, may keep it elsewhere
        for name, value in state.items():
            if isinstance(value, Tensor) and name in loaded:  # torch has cast it to the parameter's type
                loaded[name] = value.to(loaded[name].device)


@contextmanager
def keeping_groups(optimizer: optim.Optimizer) -> Iterator[None]:
    """In the block, `load_state_dict` updates the list and the dicts of `param_groups`, which torch would replace.

    This is done in a hook, so that a subclass which then shares its groups with an inner optimiser shares the old ones.
    """

    def put_back(groups: list[dict[str, Any]], member: optim.Optimizer) -> None:
        for group, loaded in zip(groups, member.param_groups, strict=True):
            group.update(loaded)
        member.param_groups = groups

    with ExitStack() as hooks:
        for member in members_of(optimizer):
            with suppress(AttributeError):  # a wrapper that skips `Optimizer.__init__` takes no hooks
                hook = partial(put_back, member.param_groups)
                hooks.enter_context(member.register_load_state_dict_post_hook(hook, prepend=True))
        yield


def read_optimizer(layout: Any, file: Path) -> tuple[Any, dict[int, str]]:
    found = load_tensors(file)
    tensors = [found[str(number)] for number in range(len(found))]
    return unflatten(layout, tensors), {id(tensor): str(number) for number, tensor in enumerate(tensors)}


def optimizer_tensors(optimizer: optim.Optimizer, parts: dict[str, Any]) -> tuple[Any, dict[str, Tensor]]:
    """The optimiser's state, with `parts`, as JSON that refers to tensors by number, and those tensors."""
    state = optimizer.state_dict()
    state["param_groups"] = [group_to_save(group) for group in state["param_groups"]]
    return numbered_tensors(state | {_PARTS: parts} if parts else state)


def numbered_tensors(tree: Any) -> tuple[Any, dict[str, Tensor]]:
    """The tree as JSON that refers to tensors by number, and those tensors."""
    tensors: list[Tensor] = []
    layout = flatten(tree, tensors)
    return layout, {str(number): tensor for number, tensor in enumerate(tensors)}


class Checkpoints:
    """A run's `checkpoints/` and `best/` folders, and the kept model that is published from them."""

    has_split_tables: bool | None = None  # for the summary, which by default keeps what it says

    def __init__(self, run: Path, stream: TensorStream = lambda tensor: None) -> None:
        self._run, self._stream = run, stream
        self._folder = run / CHECKPOINTS
        self._unfinished = self._folder / SAVING
        self._has_frozen_file = has_frozen_file(run)

    def paths(self) -> list[Path]:
        """The checkpoints' folders, oldest first. A pruned folder that holds only the user's files is left out."""
        return [path for path in _by_step(self._folder, "") if any((path / name).exists() for name in CHECKPOINT_FILES)]

    def newest_whole(self) -> Checkpoint | None:
        """The newest checkpoint that matches its checksums, with a warning about each later one."""
        if self._unfinished.exists():
            say(f"warning: the last save in {self._folder} was cut short; the checkpoint before it is used, if any")
        faults, without_best = [], None  # the fallback if every best model's file is damaged
        for path in reversed(self.paths()):
            try:
                checkpoint = Checkpoint.read(path)
                checkpoint.check()
                without_best = without_best or replace(checkpoint, progress=replace(checkpoint.progress, best=None))
                if best := checkpoint.progress.best:
                    _check(self._best_path(best.step), best.checksum)
                return checkpoint
            except NewerFormatError:
                raise
            except JaglineError as error:
                faults.append(str(error))
                say(f"warning: the checkpoint {path.name} is passed over: {error}")
        if without_best is not None:
            say(f"warning: the best model so far is lost, so {without_best.path.name} is used without it")
        elif faults:
            raise JaglineError(
                f"no checkpoint in {self._folder} is whole: {faults[0]}. Restore one, or use resume='never'"
            )
        return without_best

    def return_to(self, checkpoint: Checkpoint) -> None:
        """Drop what was written after a checkpoint."""
        paths = self.paths()
        with explaining_os_errors(f"clean {self._folder}"):
            for path in paths[paths.index(checkpoint.path) + 1 :]:
                self._remove(path)
            for path in set(_by_step(self._folder, "")) - set(paths):  # a kill in pruning leaves an empty folder
                self._remove(path)
            for folder in (CHECKPOINTS, BEST, PREDICTIONS):
                sweep(self._run / folder)
            predictions = _by_step(self._run / PREDICTIONS, ".parquet")
            later = [path.name for path in predictions if (step_of(path) or 0) > checkpoint.progress.step]
            remove_files(self._run / PREDICTIONS, later)
            self._unfinished.unlink(missing_ok=True)
        self._publish(checkpoint, whole=checkpoint.progress.finished or (self._run / WEIGHTS).exists())

    def write(self, progress: Progress, layout: Any, weights: TensorFile, state: TensorFile, *, keep: int) -> Path:
        """Write a checkpoint and prune all but the newest `keep`. `layout` and `state` are from `optimizer_tensors`."""
        path = self._folder / step_name(progress.step)
        with explaining_os_errors(f"write {path}"):
            self._folder.mkdir(exist_ok=True)
            self._unfinished.touch()
            with staged_folder(path) as staging:
                if path.exists():  # a step may be saved twice, and a callback may have put files here
                    _link_all_but_the_checkpoint(path, staging)
                checksums = {
                    name: write_tensors(staging / name, file.tensors, self._stream, file.metadata)
                    for name, file in {WEIGHTS: weights, OPTIMIZER: state}.items()
                }
                self._write_state(staging, {"progress": asdict(progress), "optimizer": layout, "checksums": checksums})
            self._unfinished.unlink()
            self._publish(Checkpoint(path, progress, layout, checksums), whole=False)
            for old in self.paths()[:-keep]:
                self._remove(old)
            self._prune_best(progress.best)
        return path

    def _write_state(self, folder: Path, content: dict[str, Any]) -> None:
        # Indented, the optimiser's layout can be larger than the few weights that are trained.
        version, indent = (VERSION, None) if self._has_frozen_file else (PLAIN_VERSION, 1)
        sealed = seal({"format": "jagline-checkpoint", "version": version} | content)
        with replacing(folder / STATE) as draft:
            draft.write_text(json.dumps(sealed, indent=indent) + "\n", encoding="utf-8")

    def publish_whole(self, path: Path) -> None:
        """When a job ends, in a run with a frozen file: write the model that this checkpoint keeps as one file."""
        self._publish(Checkpoint.read(path), whole=True)

    def write_best(self, best: Best, weights: TensorFile) -> None:
        """Write a best model. Its file stays while any checkpoint names it, since a resume may return there."""
        with replacing(self._best_path(best.step)) as draft:
            best.checksum = write_tensors(draft, weights.tensors, self._stream, weights.metadata)
        with explaining_os_errors(f"clean {self._run / BEST}"):
            self._prune_best(best)

    def _best_path(self, step: int) -> Path:
        return self._run / BEST / f"{step_name(step)}.safetensors"

    def _publish(self, checkpoint: Checkpoint, *, whole: bool) -> None:
        """Update the run's own model and `summary.json`, which are what readers use.

        With a frozen file, `model.safetensors` costs a write of all the weights. Unless `whole`, it is removed instead,
        since other programs would take an old one or a part for the kept model. A run is not finished without it.
        """
        progress, best = checkpoint.progress, checkpoint.progress.best
        source = checkpoint.path / WEIGHTS if best is None else self._best_path(best.step)
        digest = best.checksum if best else checkpoint.checksums[WEIGHTS]
        with replacing(self._run / (TRAINED if self._has_frozen_file else WEIGHTS)) as draft:
            link_or_copy(source, draft)
        scores = {name: value if math.isfinite(value) else None for name, value in best.scores.items()} if best else {}
        summary = {"step": progress.step, "total_steps": progress.total_steps, "finished": progress.finished}
        if self.has_split_tables is None:
            with suppress(JaglineError):
                self.has_split_tables = read_versioned(self._run / SUMMARY, "summary", VERSION).get("split_tables")
        summary |= {"split_tables": True} if self.has_split_tables else {}
        kept = {"kept_step": best.step if best else progress.step, "metrics": scores, "checksum": digest}
        if self._has_frozen_file and whole:
            kept |= {"checksum": self._write_whole(digest), "trained_checksum": digest}
        elif self._has_frozen_file:
            remove_files(self._run, [WEIGHTS])
            kept |= {"trained_checksum": digest, "finished": False}
        with replacing(self._run / SUMMARY) as draft:
            dump_json(draft, {"format": "jagline-summary", "version": PLAIN_VERSION} | summary | kept)

    def _write_whole(self, trained_checksum: str) -> str:
        """Returns the checksum of `model.safetensors`, which is left alone if it already holds this model."""
        with suppress(JaglineError, KeyError):
            summary = read_versioned(self._run / SUMMARY, "summary", VERSION)
            if summary["trained_checksum"] == trained_checksum:
                _check(self._run / WEIGHTS, summary["checksum"])
                return summary["checksum"]
        with replacing(self._run / WEIGHTS) as draft:
            return write_whole(draft, self._run / TRAINED)

    def _remove(self, path: Path) -> None:
        remove_files(self._folder, [f"{path.name}/{name}" for name in CHECKPOINT_FILES])

    def _prune_best(self, best: Best | None) -> None:
        needed = [best]
        for path in self.paths():
            with suppress(JaglineError):
                needed.append(Checkpoint.read(path).progress.best)
        steps = {kept.step for kept in needed if kept}
        found = _by_step(self._run / BEST, ".safetensors")
        remove_files(self._run / BEST, [path.name for path in found if step_of(path) not in steps])


def _by_step(folder: Path, suffix: str) -> list[Path]:
    found = ((step_of(path), path) for path in folder.glob("step-*") if path.suffix == suffix)
    return [path for _, path in sorted(pair for pair in found if pair[0] is not None)]


def _link_all_but_the_checkpoint(source: Path, target: Path) -> None:
    def own(folder: str, names: list[str]) -> tuple[str, ...]:
        return CHECKPOINT_FILES if Path(folder) == source else ()

    shutil.copytree(source, target, symlinks=True, ignore=own, copy_function=link_or_copy, dirs_exist_ok=True)


def _check(file: Path, digest: str) -> None:
    with explaining_os_errors(f"read {file}"):
        if checksum(file) != digest:
            raise JaglineError(f"{file} is damaged: it does not match its checksum")


def storable(state: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that a checkpoint can hold. The resuming program supplies functions and other objects again."""
    kept = {}
    for name, value in state.items():
        with suppress(JaglineError):
            flatten(value, [])
            kept[name] = value
    return kept


def plain_settings(group: dict[str, Any]) -> dict[str, Any]:
    """The settings of a parameter group that can be compared."""
    plain = (bool, int, float, str, tuple, np.generic, Tensor, type(None))
    return {name: value for name, value in group.items() if isinstance(value, plain) and name not in _SPEED_SETTINGS}


def group_to_save(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in storable(group).items() if name not in _SPEED_SETTINGS}


# --- Snapshots: copies of tensors in host memory, which a thread writes while training changes the originals.

LEAST_BYTES = 16 << 20  # a smaller model is written directly, which takes about as long as a snapshot would
_MEMORY_SHARE = 0.5  # of what is available; the rest is for the job to grow into
_ALIGNMENT = 64

_TensorFiles = Sequence[Mapping[str, Tensor]]


class SnapshotMemory:
    """Memory for one snapshot at a time. It is reused, since copying into new pages takes several times as long."""

    def __init__(self) -> None:
        self._bytes = np.empty(0, np.uint8)

    def reserve(self, files: _TensorFiles) -> bool:
        """Whether these tensors suit a snapshot, and now have room for one."""
        tensors = _distinct(files).values()
        size = sum(map(_room_for, tensors))
        # A split table is a meta tensor here. Its rows come from their owners, which cannot train meanwhile.
        if size < LEAST_BYTES or any(tensor.is_meta for tensor in tensors):
            return False
        if size > len(self._bytes):
            self._bytes = np.empty(0, np.uint8)
            if size > _MEMORY_SHARE * available_memory():
                return False
            self._bytes = np.empty(size, np.uint8)  # numpy asks for huge pages
        return True

    def touch(self) -> None:
        """Have the system supply the pages now."""
        self._bytes[:: mmap.PAGESIZE] = 0

    def copy(self, files: _TensorFiles) -> list[dict[str, Tensor]]:
        """Copy the tensors into the reserved memory, overwriting the previous snapshot."""
        copies, start = {}, 0
        for key, tensor in _distinct(files).items():
            room = torch.from_numpy(self._bytes[start : start + tensor.nbytes])
            copies[key] = room.view(tensor.dtype).view(tensor.shape) if len(room) else tensor.detach().cpu()
            copies[key].copy_(tensor.detach())
            start += _room_for(tensor)
        return [{name: copies[id(tensor)] for name, tensor in tensors.items()} for tensors in files]


def _distinct(files: _TensorFiles) -> dict[int, Tensor]:
    return {id(tensor): tensor for tensors in files for tensor in tensors.values()}


def _room_for(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % _ALIGNMENT


# --- Saving in the background. A snapshot is taken at once, and one thread writes the snapshots in order.


class SavedCheckpoint(NamedTuple):
    step: int
    path: Path


class Saver:
    """Saves checkpoints and best models. Call `take_saved` regularly: it reports finished saves and raises errors."""

    def __init__(
        self,
        storage: RunStorage,
        model: nn.Module,
        state: Callable[[], tuple[Any, dict[str, Tensor]]],
        stream: TensorStream,
    ) -> None:
        """`state()` gives the optimiser's layout and tensors, as `optimizer_tensors` does."""
        self._storage, self._model, self._state = storage, model, state
        self._checkpoints = Checkpoints(storage.folder, stream)
        self._checkpoints.has_split_tables = bool(split_tables(model))
        self._frozen = FrozenFile(storage.folder, stream)
        self._thread = ThreadPoolExecutor(1, "jagline-save")
        self._pending: dict[str, Future[None]] = {}  # at most one best model and one checkpoint
        self._memory = {"best": SnapshotMemory(), "checkpoint": SnapshotMemory()}
        self._saved: list[SavedCheckpoint] = []
        self._failure: BaseException | None = None

    def prepare(self, kind: Literal["best", "checkpoint"]) -> None:
        """Get the memory for a snapshot ready beside training, so that the first save is as quick as the others."""
        frozen = set(frozen_names(self._model) if self._frozen.is_used else ())
        weights = as_file({name: value for name, value in model_state(self._model).items() if name not in frozen})
        files = [weights.tensors, *([self._state()[1]] if kind == "checkpoint" else [])]
        if kind not in self._pending and self._memory[kind].reserve(files):
            self._pending[kind] = self._thread.submit(self._memory[kind].touch)

    def save_best(self, step: int, scores: dict[str, float]) -> Best:
        """Save the best model. Its checksum is set once the file is written, before any checkpoint names it."""
        best = Best(step, scores, checksum="")
        self._save("best", partial(self._checkpoints.write_best, best), [self._weights()], at_once=False)
        return best

    def save_checkpoint(self, progress: Progress, keep: int, *, first: Callable[[], None], at_once: bool) -> None:
        """Save a checkpoint. `first` is called just before the writing, to flush other files that it refers to.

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
            self._saved.append(SavedCheckpoint(progress.step, path))

        self._save("checkpoint", write, [self._weights(), self._frozen.rest_of_state(state)], at_once=at_once)

    def take_saved(self, *, wait: bool) -> SavedCheckpoint | None:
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
