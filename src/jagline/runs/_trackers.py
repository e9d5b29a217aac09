"""Where a run's log lines go besides `metrics.jsonl`: TensorBoard, MLflow, Weights & Biases, or the user's own."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from jagline._errors import JaglineError, choices, import_extra
from jagline._messages import say
from jagline._tensorboard import EventFile, import_tensorboard
from jagline.runs._folder import read_config
from jagline.runs._layout import TENSORBOARD

TRACKED_AS = "tracked_as"  # the key in `config.json` by which a resume finds its tracked run

_NAMES = ("tensorboard", "mlflow", "wandb")
_PAUSE_FACTOR = 20  # after a failed call, a tracker is left alone for this many times as long as the call took


class Tracker(Protocol):
    """It may also have `close()`, which is called as the job ends."""

    def log(self, step: int, values: dict[str, float]) -> None: ...


def check_tracker(choice: str | Tracker) -> None:
    """Before any work is done, and without reaching a server."""
    if not isinstance(choice, str):
        if not callable(getattr(choice, "log", None)):
            raise JaglineError(f"a tracker must be a name, or have a method log(step, values); {choice!r} is neither")
    elif choice not in _NAMES:
        raise JaglineError(f"unknown tracker {choice!r}; {choices(choice, _NAMES)}")
    elif choice == "tensorboard":
        import_tensorboard()
    else:
        import_extra(choice, choice)


def open_tracker(choice: str | Tracker, run: Path, first_step: int) -> Tracker:
    if not isinstance(choice, str):
        return choice
    if choice == "tensorboard":
        return EventFile(run / TENSORBOARD, first_step)
    config = read_config(run) or {}
    settings = {name: value for name, value in config["settings"].items() if name != "parameters"}
    kind = _MLflow if choice == "mlflow" else _WandB
    try:
        return _Hosted(choice, kind(config[TRACKED_AS], dict(_flat(settings | config["attached"]))))
    except Exception as error:
        raise JaglineError(f"cannot start tracking with {choice}: {error}") from error


def close_tracker(tracker: Tracker, *, failed: bool) -> None:
    if isinstance(tracker, _Hosted):
        tracker.finish(failed)
    elif hasattr(tracker, "close"):
        tracker.close()


class _Hosted:
    """A server that fails must not end the training, or stall it: MLflow's client retries each call for minutes."""

    def __init__(self, name: str, tracker: "_MLflow | _WandB") -> None:
        self._name, self._tracker, self._warned = name, tracker, False
        self._paused_until = 0.0

    def log(self, step: int, values: dict[str, float]) -> None:
        if time.monotonic() >= self._paused_until:
            self._try(self._tracker.log, step, values)

    def finish(self, failed: bool) -> None:
        self._try(self._tracker.finish, failed)

    def _try(self, method: Any, *arguments: Any) -> None:
        started = time.monotonic()
        try:
            method(*arguments)
        except Exception as error:
            self._paused_until = time.monotonic() + _PAUSE_FACTOR * (time.monotonic() - started)
            if not self._warned:
                say(f"warning: {self._name} failed, and training goes on; metrics.jsonl has every line: {error}")
            self._warned = True


class _MLflow:
    """MLflow chooses its own run ids, so a resume finds its run by a tag that holds jagline's id."""

    def __init__(self, run: Mapping[str, str], settings: dict[str, Any]) -> None:
        self._mlflow = import_extra("mlflow", "mlflow")
        client = self._client = self._mlflow.MlflowClient()
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID")
        if not experiment:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
            found = client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else client.create_experiment(name)
        if earlier := client.search_runs([experiment], f"tags.jagline_run = '{run['id']}'"):
            self._id = earlier[0].info.run_id
            client.update_run(self._id, "RUNNING")
        else:
            self._id = client.create_run(experiment, tags={"jagline_run": run["id"]}, run_name=run["name"]).info.run_id
            client.log_batch(
                self._id,
                params=[self._mlflow.entities.Param(_key(name), str(value)) for name, value in settings.items()],
            )

    def log(self, step: int, values: dict[str, float]) -> None:
        now = time.time_ns() // 10**6
        metrics = [self._mlflow.entities.Metric(_key(name), value, now, step) for name, value in values.items()]
        self._client.log_batch(self._id, metrics)

    def finish(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


class _WandB:
    def __init__(self, run: Mapping[str, str], settings: dict[str, Any]) -> None:
        wandb = import_extra("wandb", "wandb")
        self._run = wandb.init(id=run["id"], name=run["name"], resume="allow", reinit="create_new", config=settings)
        self._run.define_metric("*", step_metric="step")  # W&B's own step counter cannot go back on a resume

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step} | values)

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


def _key(name: str) -> str:
    """MLflow allows little punctuation in a name."""
    return re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", value
