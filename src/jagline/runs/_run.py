"""`Run`: a run folder, for reading."""

import json
import math
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jagline._errors import JaglineError
from jagline._files import PathLike, checksum, explaining_os_errors, read_sealed, read_versioned, write_json
from jagline.remote._copies import local_path
from jagline.remote._urls import as_url, origin_of
from jagline.runs._remote import readable_run

if TYPE_CHECKING:
    from torch import nn

    from jagline.loading._loader import Loader

VERSION = 1  # of the run folder and its checkpoints
CONFIG, HISTORY, SUMMARY, WEIGHTS = "config.json", "metrics.jsonl", "summary.json", "model.safetensors"
REPORT_PAGE, REPORT_DATA = "report.html", "report.json"


def step_name(step: int) -> str:
    return f"step-{step:09d}"


class Run:
    """What `fit` returns, or any run folder opened by its path.

    Attributes:
        path: Its folder. For a run in object storage, a local copy.
        url: Where it lies in object storage, or None.
        step: The number of steps done, as of the last checkpoint.
        finished: Whether the run reached its end.
        metrics: The validation scores of the kept model; empty without validation.
        settings: What `fit` was given as `Attachments.settings`.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = readable_run(path).absolute()
        self.url = origin_of(self.path)
        if not (self.path / CONFIG).is_file():
            raise JaglineError(f"{path} is not a run folder: it has no {CONFIG}")
        self._config = read_versioned(self.path / CONFIG, "run", VERSION)
        saved = (self.path / SUMMARY).exists()
        self._summary = read_versioned(self.path / SUMMARY, "summary", VERSION) if saved else {}
        self._is_follower = False  # under a launcher, in every process but the first
        self.step: int = self._summary.get("step", 0)
        self.finished: bool = self._summary.get("finished", False)
        self.metrics: dict[str, float] = {
            name: math.nan if value is None else value for name, value in self._summary.get("metrics", {}).items()
        }
        self.settings: dict[str, Any] = self._config["attached"]

    @property
    def history(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`."""
        path = self.path / HISTORY
        lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    @property
    def checkpoints(self) -> list[int]:
        """The steps of the checkpoints that are kept, oldest first."""
        names = (path.name.removeprefix("step-") for path in self.path.glob("checkpoints/step-*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def _step_of(self, checkpoint: int | PathLike | None) -> int:
        """The step of "best" or None (the kept model), of "last", or of a kept checkpoint's number, name or folder."""
        if checkpoint in (None, "best"):
            return self._summary.get("kept_step", 0)
        steps, name = self.checkpoints, Path(str(checkpoint)).name
        if name == "last" and steps:
            return steps[-1]
        if (number := re.fullmatch(r"(?:step-)?([0-9]{1,18})", name)) and int(number[1]) in steps:
            return int(number[1])
        kept = "".join(f"{step}, " for step in steps) + "last or " * bool(steps)
        raise JaglineError(
            f"{self.url or self.path} has no checkpoint {str(checkpoint)!r}; choose {kept}best. "
            "--keep-checkpoints says how many training keeps"
        )

    def load_weights(self, model: "nn.Module", *, checkpoint: int | PathLike | None = None) -> None:
        """Copy the kept model's weights, or a checkpoint's, into `model`. Split tables become whole ones."""
        from jagline.runs._weights import load_weights  # here, so that reading a run needs no torch

        if checkpoint not in (None, "best"):
            load_weights(model, self._checked_weights(self._step_of(checkpoint)), split_too=True)
        elif (self.path / WEIGHTS).exists():
            load_weights(model, self.path / WEIGHTS, split_too=True)
        else:
            raise JaglineError(f"{self.path} has no {WEIGHTS}: training stopped before its first checkpoint")

    def _checked_weights(self, step: int) -> Path:
        folder = f"checkpoints/{step_name(step)}"
        path = self.path / folder / WEIGHTS
        if self.url and not path.exists():  # the copy of a remote run lacks its checkpoints' tensors
            path = local_path(f"{self.url}/{folder}/{WEIGHTS}")
        state = read_sealed(self.path / folder / "state.json", "checkpoint", VERSION)
        with explaining_os_errors(f"read {path}"):
            if checksum(path) != state["checksums"][WEIGHTS]:
                raise JaglineError(f"{path} is damaged: it does not match its checksum; choose another checkpoint")
        return path

    def loader(self, train: Any = None) -> "Loader":
        """The run's training batches, before any transform: `run.loader().batch_at(step)` is that step's.

        `train` is needed if the run was trained on a Dataset, or if its store has moved.
        """
        from jagline.loading._loader import Loader

        settings, store = self._config["settings"], self._config["train_store"]
        if train is None and (store is None or not (as_url(store) or Path(store).exists())):
            raise JaglineError(f"the training data of {self.path} is not at hand; in Python, call run.loader(train)")
        names = ("batch_size", "token_budget", "shuffle", "seed", "length_column", "group_by_length", "shuffle_shards")
        loader = Loader(store if train is None else train, **{name: settings.get(name) for name in names})
        if loader._source.identity() != settings["train"]:
            raise JaglineError(f"{self.path} was trained on other data: {settings['train']}")
        if (by_shards := loader._plan.by_shards) and by_shards.layout != settings["shards"]:
            raise JaglineError(f"{self.path} was trained on these rows in other shards: {settings['shards']}")
        return loader

    def __repr__(self) -> str:
        return f"Run({str(self.url or self.path)!r}, step={self.step}, metrics={self.metrics})"


def write_weightless_run(run: Run, folder: Path, names: Iterable[str]) -> None:
    """A run folder with the attached settings and, as far as `run` has them, the named files."""
    write_json(folder / CONFIG, run._config | {"settings": {}, "files": [], "train_store": None})
    for name in (SUMMARY, *names):
        if (run.path / name).is_dir():
            shutil.copytree(run.path / name, folder / name, copy_function=shutil.copyfile)
        elif (run.path / name).exists():
            shutil.copyfile(run.path / name, folder / name)
