"""Checkpoints and the best model. Worker 0 writes them; a checkpoint exists only once it is whole."""

import math
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn, optim

from jagline._errors import JaglineError
from jagline._files import (
    NewerFormatError,
    checksum,
    explaining_os_errors,
    link_or_copy,
    read_sealed,
    replacing,
    seal,
    staged_folder,
    write_json,
)
from jagline._messages import say
from jagline.cluster._trees import flatten, unflatten
from jagline.loading._batches import map_tensors
from jagline.runs._progress import Best, Progress
from jagline.runs._run import SUMMARY, VERSION, WEIGHTS, step_name
from jagline.runs._weights import Stream, load_tensors, load_weights, model_tensors, save_tensors, start_split_tables
from jagline.tables._tables import Tables

_OPTIMIZER, _STATE = "optimizer.safetensors", "state.json"
SPEED_SETTINGS = ("fused", "foreach", "capturable")  # an optimiser's settings that follow the device


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    progress: Progress
    optimizer: Any  # JSON that refers to the tensors of the optimiser's file by number
    checksums: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        state = read_sealed(path / _STATE, "checkpoint", VERSION)
        return cls(path, Progress.from_json(state["progress"]), state["optimizer"], state["checksums"])

    def restore(self, model: nn.Module, optimizer: optim.Optimizer, tables: Tables) -> None:
        """A table is saved whole, so it may have been split in any way, or not at all."""
        load_weights(model, self.path / WEIGHTS)
        start_split_tables(model, tables, self.path / WEIGHTS)
        found = load_tensors(self.path / _OPTIMIZER)
        tensors = [found[str(number)] for number in range(len(found))]
        keys = {id(tensor): str(number) for number, tensor in enumerate(tensors)}
        saved = unflatten(self.optimizer, tensors)
        held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        sharded = {index: table for index in saved["state"] if (table := tables.sharded_with(held[index]))}
        for_owners = {index: saved["state"].pop(index) for index in sharded}
        saved = map_tensors(saved, Tensor.clone)  # the tensors are mapped from a file that is later pruned
        groups = zip(optimizer.state_dict()["param_groups"], saved["param_groups"], strict=True)
        optimizer.load_state_dict(saved | {"param_groups": [ours | dict(_storable(theirs)) for ours, theirs in groups]})
        for index, state in saved["state"].items():
            parameter, loaded = held[index], optimizer.state[held[index]]
            for name, value in state.items():  # torch casts these to the parameter's type, and ignores its layout
                if isinstance(value, Tensor) and value.shape == parameter.shape and name != "step":
                    same_layout = value.stride() == parameter.stride()  # which fused optimisers take for granted
                    loaded[name] = (
                        value.to(parameter.device)
                        if same_layout
                        else torch.empty_like(parameter, dtype=value.dtype).copy_(value)
                    )
                elif isinstance(value, Tensor):
                    loaded[name] = value.to(loaded[name].device)
        for index, state in for_owners.items():
            table, restored = sharded[index], optimizer.state[held[index]]
            for name, value in state.items():
                restored[name] = value.clone() if name == "step" else table.placeholder()
                if name != "step":
                    table.load(name, self.path / _OPTIMIZER, keys[id(value)])


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self._run = run
        self._folder = run / "checkpoints"
        self._unfinished = self._folder / ".saving"

    def paths(self) -> list[Path]:
        """Oldest first."""
        numbered = [path for path in self._folder.glob("step-*") if path.name.removeprefix("step-").isdigit()]
        return sorted(numbered, key=lambda path: int(path.name.removeprefix("step-")))

    def newest_whole(self) -> Checkpoint | None:
        """The newest checkpoint that matches its checksums, with a warning about each later one."""
        if self._unfinished.exists():
            say(f"warning: the last save in {self._folder} was cut short; the checkpoint before it is used, if any")
        faults, without_best = [], None
        for path in reversed(self.paths()):
            try:
                checkpoint = Checkpoint.read(path)
                for name in (WEIGHTS, _OPTIMIZER):
                    _check(path / name, checkpoint.checksums[name])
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
            for path in [*paths[paths.index(checkpoint.path) + 1 :], *self._folder.glob(".step-*.partial")]:
                shutil.rmtree(path)
            for path in self._run.glob("predictions/step-*.parquet"):
                if path.stem > checkpoint.path.name:
                    path.unlink()
            self._unfinished.unlink(missing_ok=True)
        self._publish(checkpoint.path, checkpoint.progress)

    def save(self, model: nn.Module, optimizer: optim.Optimizer, progress: Progress, keep: int, stream: Stream) -> Path:
        path = self._folder / step_name(progress.step)
        state, tensors = optimizer.state_dict(), list[Tensor]()
        state["param_groups"] = [dict(_storable(group)) for group in state["param_groups"]]
        layout = flatten(state, tensors)
        with explaining_os_errors(f"write {path}"):
            self._folder.mkdir(exist_ok=True)
            self._unfinished.touch()
            with staged_folder(path) as staging:
                save_tensors(model_tensors(model), staging / WEIGHTS, stream)
                save_tensors(
                    {str(number): tensor for number, tensor in enumerate(tensors)}, staging / _OPTIMIZER, stream
                )
                checksums = {name: checksum(staging / name) for name in (WEIGHTS, _OPTIMIZER)}
                content = {"progress": asdict(progress), "optimizer": layout, "checksums": checksums}
                write_json(staging / _STATE, seal({"format": "jagline-checkpoint", "version": VERSION} | content))
            self._unfinished.unlink()
            self._publish(path, progress)
            self._prune(keep, progress.best)
        return path

    def save_best(self, model: nn.Module, step: int, scores: dict[str, float], stream: Stream) -> Best:
        """Kept apart from the checkpoints, which name it: a resume may have to return to an earlier best."""
        with replacing(self._best_path(step)) as partial:
            save_tensors(model_tensors(model), partial, stream)
            best = Best(step, scores, checksum(partial))
        self._prune_best(best)
        return best

    def _best_path(self, step: int) -> Path:
        return self._run / "best" / f"{step_name(step)}.safetensors"

    def _publish(self, checkpoint: Path, progress: Progress) -> None:
        best = progress.best
        with replacing(self._run / WEIGHTS) as partial:
            link_or_copy(checkpoint / WEIGHTS if best is None else self._best_path(best.step), partial)
        summary = {"step": progress.step, "total_steps": progress.total_steps, "finished": progress.finished}
        scores = {name: value if math.isfinite(value) else None for name, value in best.scores.items()} if best else {}
        kept = {"kept_step": best.step if best else progress.step, "metrics": scores}
        write_json(self._run / SUMMARY, {"format": "jagline-summary", "version": VERSION} | summary | kept)

    def _prune(self, keep: int, best: Best | None) -> None:
        for path in self.paths()[:-keep]:
            doomed = path.with_name(f".{path.name}.partial")  # so that a kill leaves no half of a checkpoint
            shutil.rmtree(path.rename(doomed))
        self._prune_best(best)

    def _prune_best(self, best: Best | None) -> None:
        needed = [best]
        for path in self.paths():
            with suppress(JaglineError):
                needed.append(Checkpoint.read(path).progress.best)
        for path in set(self._run.glob("best/step-*")) - {self._best_path(kept.step) for kept in needed if kept}:
            path.unlink()


def _check(file: Path, digest: str) -> None:
    with explaining_os_errors(f"read {file}"):
        if checksum(file) != digest:
            raise JaglineError(f"{file} is damaged: it does not match its checksum")


def _storable(group: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """A group's settings, without functions and other objects, which the resuming program supplies again."""
    for name, value in group.items():
        with suppress(JaglineError):
            flatten(value, [])
            if name not in SPEED_SETTINGS:
                yield name, value
