"""`Run`: a run folder, for reading."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jagline._errors import JaglineError
from jagline._files import PathLike, read_versioned
from jagline.remote._urls import as_url, origin_of
from jagline.training._remote_run import readable_run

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

    def load_weights(self, model: "nn.Module") -> None:
        """Copy the kept model's weights into `model`. Split tables become whole ones."""
        from jagline.training._weights import load_weights  # here, so that reading a run needs no torch

        if not (self.path / WEIGHTS).exists():
            raise JaglineError(f"{self.path} has no {WEIGHTS}: training stopped before its first checkpoint")
        load_weights(model, self.path / WEIGHTS, split_too=True)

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


def summarise_run(run: Run) -> dict[str, Any]:
    """What `jagline inspect` says about a run."""
    summary = {key: value for key, value in run._summary.items() if key not in ("format", "version")}
    checkpoints = sorted(path.name for path in run.path.glob("checkpoints/step-*"))
    settings = {key: value for key, value in run._config["settings"].items() if key != "parameters"}
    details = {"checkpoints": checkpoints, "settings": settings, "attached": run.settings}
    return {"kind": "run", "version": run._config["version"], "step": 0, "finished": False} | summary | details


def summarise_step(run: Run, step: int) -> dict[str, Any]:
    """A step's rows, by their number in the training store."""
    loader = run.loader()
    batch = {
        name: column if isinstance(column, list) else column.tolist() for name, column in loader.batch_at(step).items()
    }
    rows = loader.rows_at(step).tolist()
    content = {str(row): {name: column[place] for name, column in batch.items()} for place, row in enumerate(rows)}
    return {"step": step, "store": run._config["train_store"], "rows": content}
