"""`Run`: a run folder, for reading."""

import json
import math
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jagline.remote._copies import local_path
from jagline.remote._objects import as_url, locate, naming
from jagline.runs._layout import (
    BEST,
    CHECKPOINTS,
    CONFIG,
    HISTORY,
    PLAIN_VERSION,
    STATE,
    SUMMARY,
    TRAINED,
    VERSION,
    WEIGHTS,
    checked_frozen_file,
    step_name,
    step_of,
)
from jagline.runs._storage import is_run, readable_run
from jagline.util._errors import JaglineError, without_secrets
from jagline.util._files import (
    NewerFormatError,
    PathLike,
    check_files,
    checksum,
    explaining_os_errors,
    read_sealed,
    read_versioned,
    write_json,
)

if TYPE_CHECKING:
    from torch import nn

    from jagline.loading._loader import Loader

HOW_TO_FINISH = "If its job is still running, wait for it; if not, run the same training command again"


class Run:
    """What `fit` returns, or any run folder opened by its path.

    Attributes:
        path: Its folder. For a run in object storage, a local copy.
        url: Where it lies in object storage, or None.
        step: The number of steps done, as of the last checkpoint.
        finished: Whether the run reached its end, or stopped early by patience or `event.stop()`. False while a job
            trains it further, and if that job was stopped.
        metrics: The validation scores of the kept model; empty without validation.
        settings: What `fit` was given as `Attachments.settings`.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = readable_run(path).absolute()
        self.url = place if isinstance(place := locate(self.path), str) else None
        if not (self.path / CONFIG).is_file():
            raise JaglineError(f"{path} is not a run folder: it has no {CONFIG}")
        with self._naming():
            self._config = read_versioned(self.path / CONFIG, "run", VERSION)
            self._summary = self._read_summary()
        self._is_follower = False  # under a launcher, in every process but the first
        self.step: int = self._summary.get("step", 0)
        self.finished: bool = self._summary.get("finished", False)
        self.metrics: dict[str, float] = {
            name: math.nan if value is None else value for name, value in self._summary.get("metrics", {}).items()
        }
        self.settings: dict[str, Any] = self._config["attached"]

    def _read_summary(self) -> dict[str, Any]:
        return read_versioned(self.path / SUMMARY, "summary", VERSION) if (self.path / SUMMARY).exists() else {}

    def _naming(self) -> AbstractContextManager[None]:
        return naming(self.url or str(self.path), self.path)

    @property
    def history(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`."""
        path = self.path / HISTORY
        lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    @property
    def checkpoints(self) -> list[int]:
        """The steps of the checkpoints that are kept, oldest first."""
        steps = (step_of(path.parent) for path in self.path.glob(f"{CHECKPOINTS}/step-*/{STATE}"))
        return sorted(step for step in steps if step is not None)

    def _step_of(self, checkpoint: int | PathLike | None) -> int:
        """The step of "best" or None (the kept model), of "last", or of a kept checkpoint's number, name or folder."""
        if checkpoint in (None, "best"):
            return self._summary.get("kept_step", 0)
        steps, name = self.checkpoints, Path(str(checkpoint)).name
        if name == "last" and steps:
            return steps[-1]
        if (number := re.fullmatch(r"(?:step-)?([0-9]{1,18})", name)) and int(number[1]) in steps:
            return int(number[1])
        kept = f"{', '.join(map(str, steps))}, last or " if steps else ""
        raise JaglineError(
            f"{self.url or self.path} has no checkpoint {str(checkpoint)!r}; choose {kept}best. "
            "--keep-checkpoints says how many training keeps"
        )

    def load_weights(self, model: "nn.Module", *, checkpoint: int | PathLike | None = None) -> None:
        """Copy the kept model's weights, or a checkpoint's, into `model`. Split tables become whole ones."""
        from jagline.loading._progress import Position, after_fit  # here, so that reading a run needs no torch
        from jagline.runs._weights import load_weights

        load_weights(model, self._checked_weights(checkpoint), split_too=True)
        step = self._step_of(checkpoint)
        position = Position(step, int(self._epochs_at(step)), self._summary.get("total_steps", 1))
        after_fit.update(dict.fromkeys(model.modules(), position))

    def _epochs_at(self, step: int) -> float:
        with suppress(JaglineError):  # a best step may have no checkpoint, but it was validated, and so logged
            return self._state(step)["progress"]["epochs"]
        return next((line["epoch"] for line in self.history if line["step"] == step), 0)

    def _checked_weights(self, checkpoint: int | PathLike | None) -> Path:
        is_kept_model = checkpoint in (None, "best")
        return self._checked_model() if is_kept_model else self._checked_file(self._step_of(checkpoint), WEIGHTS)

    def _checked_model(self) -> Path:
        """The kept model's file. Whoever reads one that refers to the frozen file checks that too."""
        with self._naming(), explaining_os_errors(f"read the model in {self.path}"):
            path = self.path / (TRAINED if self._lacks_whole_model() else WEIGHTS)
            if not path.exists():
                raise JaglineError(f"{self.path} has no {WEIGHTS}: training stopped before its first checkpoint")
            key = "trained_checksum" if path.name == TRAINED else "checksum"
            expected = self._summary.get(key)
            if expected and (found := checksum(path)) != expected and found not in self._saved_models():
                raise JaglineError(
                    f"{path} is damaged: it does not match its checksum; restore it from a copy. "
                    f'If you replaced it on purpose, remove "{key}" from {SUMMARY}'
                )
        return path

    def _lacks_whole_model(self) -> bool:
        """In a run with a frozen file: whether `model.safetensors` is missing, or is not the one in the summary."""
        if not (self.path / TRAINED).exists():
            return False
        named = self._summary.get("trained_checksum")
        if not (self.path / WEIGHTS).exists() or self._summary.get("checksum") == named:
            return True
        found = checksum(self.path / TRAINED)
        return found != named and found in self._saved_models()  # a job has gone on since the summary was read

    def _saved_models(self) -> Iterator[str]:
        """The checksums of the checkpoints' kept models. A job publishes one just before it updates the summary."""
        for step in self.checkpoints:
            with suppress(JaglineError):
                state = self._state(step)
                yield best["checksum"] if (best := state["progress"]["best"]) else state["checksums"][WEIGHTS]

    def _state(self, step: int) -> dict[str, Any]:
        return read_sealed(self.path / CHECKPOINTS / step_name(step) / STATE, "checkpoint", VERSION)

    def _checked_file(self, step: int, file: str) -> Path:
        name = f"{CHECKPOINTS}/{step_name(step)}/{file}"
        path = self.path / name
        if self.url and not path.exists():  # the copy of a remote run lacks its checkpoints' tensors
            path = local_path(f"{self.url}/{name}")
        with self._naming(), naming(f"{self.url or self.path}/{name}", path):
            check_files(path.parent, {path.name: self._state(step)["checksums"][file]}, "choose another checkpoint")
        return path

    def _check_attachments(self) -> None:
        """Check the attached files' checksums. One that was removed whole, such as a test split, is skipped."""
        listed = self._config.get("checksums", {})
        present = {name: digest for name, digest in listed.items() if (self.path / name.partition("/")[0]).exists()}
        with self._naming():
            check_files(self.path, present, "restore it from a copy, or train again with --resume never")

    def loader(self, train: Any = None) -> "Loader":
        """The run's training batches, before any transform: `run.loader().batch_at(step)` is that step's.

        `train` is needed if the run was trained on a Dataset or a DataLoader, or if its store has moved.
        """
        from jagline.loading._loader import Loader

        settings, store = self._config["settings"], self._config["train_store"]
        if train is None and (store is None or "***" in store or not (as_url(store) or Path(store).exists())):
            raise JaglineError(f"the training data of {self.path} is not at hand; in Python, call run.loader(train)")
        names = ("batch_size", "token_budget", "shuffle", "seed", "length_column", "group_by_length", "shuffle_shards")
        if isinstance(settings.get("weights"), dict):
            raise JaglineError("a run does not keep weights that were given as numbers; give them to jl.Loader")
        options = {name: settings.get(name) for name in (*names, "weights", "drop_last")}
        options["drop_last"], sampler = bool(options["drop_last"]), settings.get("sampler")
        if sampler and not hasattr(train, "batch_sampler"):
            raise JaglineError(f"{self.path} was trained with a {sampler['type']}; give the DataLoader that has it")
        loader = Loader(store if train is None else train, **options)
        if (given := loader._plan.sampler_identity) != sampler:
            raise JaglineError(f"{self.path} was trained with the sampler {sampler}, and this data has {given}")
        if loader._source.identity() != settings["train"]:
            raise JaglineError(f"{self.path} was trained on other data: {settings['train']}")
        if (by_shards := loader._plan.by_shards) and by_shards.layout != settings["shards"]:
            raise JaglineError(f"{self.path} was trained on these rows in other shards: {settings['shards']}")
        return loader

    def __repr__(self) -> str:
        return f"Run({without_secrets(str(self.url or self.path))!r}, step={self.step}, metrics={self.metrics})"


class ResumableRun(Run):
    """A run that is about to be resumed. Its summary may be damaged, since the resume writes that file again."""

    def _read_summary(self) -> dict[str, Any]:
        try:
            return super()._read_summary()
        except NewerFormatError:
            raise
        except JaglineError:
            return {"step": max(self.checkpoints, default=0)}


def how_unfinished(run: Run) -> str:
    """The first sentence of every message about a run that has not finished."""
    total = run._summary.get("total_steps")
    place = f"saved step {run.step:,} of {total:,}" if total else "saved nothing"
    return f"{run.url or run.path} has not finished training: it has {place}"


def require_finished(run: Run, otherwise: str) -> None:
    """Refuse a run that crashed, was stopped or is still training. `otherwise` says how to take it as it is."""
    if not run.finished:
        raise JaglineError(f"{how_unfinished(run)}. {HOW_TO_FINISH}" + (f". {otherwise}" if run._summary else ""))


def weights_file(source: PathLike) -> Path:
    """The local path of a run's kept model or of a weights file. A remote one is downloaded."""
    if is_run(source):
        return Run(source)._checked_model()
    path = local_path(source).absolute()
    return path / WEIGHTS if path.is_dir() else path


def write_weightless_run(run: Run, folder: Path, names: Iterable[str]) -> None:
    """Write a run folder that has only the attached settings, the summary, and those of the named files that exist."""
    emptied = {"version": PLAIN_VERSION, "settings": {}, "files": [], "checksums": {}, "train_store": None}
    write_json(folder / CONFIG, run._config | emptied | {"objects": {}})
    for name in (SUMMARY, *names):
        if (run.path / name).is_dir():
            shutil.copytree(run.path / name, folder / name, copy_function=shutil.copyfile)
        elif (run.path / name).exists():
            shutil.copyfile(run.path / name, folder / name)


# --- What `inspect` and the report say about a run.


def summarise_run(run: Run) -> dict[str, Any]:
    left_out = ("format", "version", "checksum", "trained_checksum")
    summary = {key: value for key, value in run._summary.items() if key not in left_out}
    checkpoints = list(map(step_name, run.checkpoints))
    settings = {key: value for key, value in run._config["settings"].items() if key != "parameters"}
    details = {"checkpoints": checkpoints, "settings": settings, "attached": run.settings}
    return {"kind": "run", "version": run._config["version"], "step": 0, "finished": False} | summary | details


def check_run(run: Run) -> None:
    """Check every checksum. A remote run's checkpoints are checked only by a resume."""
    run._check_attachments()
    if run.step:
        is_needed = run._checked_model().name == TRAINED or (run.checkpoints and not run.url)
        if is_needed and (run.path / TRAINED).exists():
            with run._naming():
                checked_frozen_file(run.path / TRAINED)
    for step in [] if run.url else run.checkpoints:
        _check_checkpoint(run, step)


def _check_checkpoint(run: Run, step: int) -> None:
    try:
        state = run._state(step)
        files = {f"{CHECKPOINTS}/{step_name(step)}/{name}": digest for name, digest in state["checksums"].items()}
        if best := state["progress"]["best"]:
            files[f"{BEST}/{step_name(best['step'])}.safetensors"] = best["checksum"]
        check_files(run.path, files, "a resume passes over this checkpoint")
    except JaglineError:
        if step in run.checkpoints:  # or else a running job has just pruned it
            raise


def summarise_step(run: Run, step: int) -> dict[str, Any]:
    """A step's rows, by their number in the training store."""
    loader = run.loader()
    batch = {
        name: column if isinstance(column, list) else column.tolist() for name, column in loader.batch_at(step).items()
    }
    rows = loader.rows_at(step).tolist()
    content = {str(row): {name: column[place] for name, column in batch.items()} for place, row in enumerate(rows)}
    return {"step": step, "store": run._config["train_store"], "rows": content}
