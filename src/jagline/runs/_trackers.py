"""A run's log: `metrics.jsonl`, and the trackers that also get its lines (TensorBoard, MLflow, W&B or the user's)."""

import json
import math
import os
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import copy_context
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from jagline.runs._folder import read_config
from jagline.runs._layout import HISTORY, TENSORBOARD, Progress
from jagline.util._errors import JaglineError, choices, import_extra
from jagline.util._files import explaining_os_errors
from jagline.util._messages import say

# --- Scalars for TensorBoard. `SummaryWriter` writes from a thread, which prints a traceback when the disk is full.


def import_tensorboard() -> tuple[ModuleType, ModuleType]:
    """TensorBoard's event and record modules, or an error that says how to install them."""
    return (
        import_extra("tensorboard.compat.proto.event_pb2", "tensorboard"),
        import_extra("tensorboard.summary.writer.record_writer", "tensorboard"),
    )


class EventFile:
    """A new TensorBoard event file in `folder`. It hides what earlier files say about `first_step` and later steps."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._events, records = import_tensorboard()
        # TensorBoard reads files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._path = folder / f"events.out.tfevents.{seconds}.{nanoseconds:09d}"
        with explaining_os_errors(f"write {self._path}"):
            folder.mkdir(exist_ok=True)
            self._records = records.RecordWriter(self._path.open("wb"))
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log={"status": "START"})

    def log(self, step: int, values: Mapping[str, float]) -> None:
        scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._write(step=step, summary={"value": scalars})

    def close(self) -> None:
        with suppress(OSError):  # every event was flushed, so a failure has been reported already
            self._records.close()

    def _write(self, **fields: Any) -> None:
        with explaining_os_errors(f"write {self._path}"):
            self._records.write(self._events.Event(wall_time=time.time(), **fields).SerializeToString())
            self._records.flush()


# --- Opening trackers, and the hosted ones.

TRACKED_AS = "tracked_as"  # the key in `config.json` by which a resume finds its tracked run

_NAMES = ("tensorboard", "mlflow", "wandb")
_START_SECONDS, _END_SECONDS = 5.0, 15.0  # how long a job waits for a tracker's server


class Tracker(Protocol):
    """An object that receives each log line. It may also have `close()`, which is called as the job ends."""

    def log(self, step: int, values: dict[str, float]) -> None: ...


def check_tracker(choice: str | Tracker) -> None:
    """Raise for an unknown or uninstalled tracker, before training and without reaching a server."""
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
    settings = dict(_flat(settings | config["attached"]))
    try:
        import_extra(choice, choice)  # on this thread, or a loader process might be forked in the middle of it
        if choice == "mlflow":
            return _Hosted(choice, lambda: _MLflow(config[TRACKED_AS], settings))
        started = _WandB(config[TRACKED_AS], settings)  # it may ask the user to log in, and has a timeout of its own
        return _Hosted(choice, lambda: started)
    except Exception as error:
        raise JaglineError(f"cannot start tracking with {choice}: {error}") from error


class _Line(NamedTuple):
    step: int
    values: dict[str, float]
    time: int  # in milliseconds since 1970


class _Hosted:
    """Makes all calls to a server on a thread of its own, since MLflow's client retries each one for minutes.

    A server that is slow or down then holds up the job for `_START_SECONDS` and `_END_SECONDS` at most.
    """

    def __init__(self, name: str, connect: Callable[[], "_MLflow | _WandB"]) -> None:
        self._name, self._warned, self._failed = name, False, False
        self._lines: queue.SimpleQueue[_Line | None] = queue.SimpleQueue()  # None ends them
        self._connected: Future[None] = Future()
        self._thread = threading.Thread(target=copy_context().run, args=(self._send, connect), daemon=True)
        self._thread.start()
        if wait([self._connected], _START_SECONDS).done:
            self._connected.result()  # a wrong setting shows at once, and is an error
        else:
            self._connected.add_done_callback(lambda late: self._warn(late.exception()))

    def log(self, step: int, values: dict[str, float]) -> None:
        if self._thread.is_alive():
            self._lines.put(_Line(step, values, time.time_ns() // 10**6))

    def finish(self, failed: bool) -> None:
        self._failed = failed
        self._lines.put(None)
        self._thread.join(_END_SECONDS)
        if self._thread.is_alive():
            say(
                f"warning: {self._name} did not take the last lines within {_END_SECONDS:g} s, and is not waited for; "
                "metrics.jsonl has every line"
            )

    def _send(self, connect: Callable[[], "_MLflow | _WandB"]) -> None:
        try:
            tracker = connect()
        except Exception as error:
            self._connected.set_exception(error)
            return
        self._connected.set_result(None)
        while True:
            # All that has piled up goes in one call, so a slow server does not fall ever further behind.
            waiting = [self._lines.get() for _ in range(max(1, self._lines.qsize()))]
            if lines := [line for line in waiting if line is not None]:
                self._try(tracker.log, lines)
            if None in waiting:
                self._try(tracker.finish, self._failed)
                return

    def _try(self, method: Callable[[Any], None], argument: Any) -> None:
        try:
            method(argument)
        except Exception as error:
            self._warn(error)

    def _warn(self, error: BaseException | None) -> None:
        if error is not None and not self._warned:
            say(f"warning: {self._name} failed, and training goes on; metrics.jsonl has every line: {error}")
            self._warned = True


class _MLflow:
    """An MLflow run. MLflow chooses its own run ids, so a resume finds its run by a tag that holds jagline's id."""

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
            params = [self._mlflow.entities.Param(_mlflow_name(name), str(value)) for name, value in settings.items()]
            client.log_batch(self._id, params=params)

    def log(self, lines: list[_Line]) -> None:
        metrics = [
            self._mlflow.entities.Metric(_mlflow_name(name), value, line.time, line.step)
            for line in lines
            for name, value in line.values.items()
        ]
        self._client.log_batch(self._id, metrics)

    def finish(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


class _WandB:
    def __init__(self, run: Mapping[str, str], settings: dict[str, Any]) -> None:
        wandb = import_extra("wandb", "wandb")
        # Without a limit, W&B keeps the process from exiting until all is uploaded.
        limit = None if "WANDB_FINISH_TIMEOUT" in os.environ else wandb.Settings(finish_timeout=_END_SECONDS)
        self._run = wandb.init(
            id=run["id"], name=run["name"], resume="allow", reinit="create_new", config=settings, settings=limit
        )
        self._run.define_metric("*", step_metric="step")  # W&B's own step counter cannot go back on a resume

    def log(self, lines: list[_Line]) -> None:
        for step, values, _ in lines:
            renamed = {_wandb_name(name): value for name, value in values.items()}
            # Unless two names would collide.
            self._run.log({"step": step} | (renamed if len(renamed) == len(values) else values))

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


def _mlflow_name(name: str) -> str:
    """The name without the punctuation that MLflow refuses."""
    return re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))


def _wandb_name(name: str) -> str:
    """The name in letters, digits and underscores, with no leading digit, so that W&B can sort and filter by it."""
    return re.sub(r"\W|^(?=[0-9])", "_", name.replace("@", "_at_"))


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", value


# --- `metrics.jsonl`.


class History:
    """Writes `metrics.jsonl` and feeds the trackers. A resume cuts the file back, so that no step is in it twice."""

    def __init__(self, run: Path, progress: Progress, trackers: Sequence[str | Tracker]) -> None:
        self._path = run / HISTORY
        self._trackers = [open_tracker(choice, run, progress.step + 1) for choice in trackers]
        with explaining_os_errors(f"write {self._path}"):
            self._file = self._path.open("ab+", buffering=0)
            self._file.seek(0)
            self._file.truncate(self._file.read(progress.log_bytes).rfind(b"\n") + 1)

    def add(self, line: dict[str, Any]) -> None:
        finite = {name: value if value is None or math.isfinite(value) else None for name, value in line.items()}
        with explaining_os_errors(f"write {self._path}"):
            self._file.write(json.dumps(finite).encode() + b"\n")
        for tracker in self._trackers:
            scalars = {name: value for name, value in finite.items() if name != "step" and value is not None}
            tracker.log(line["step"], scalars)

    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def sync(self) -> None:
        with explaining_os_errors(f"write {self._path}"):
            os.fsync(self._file.fileno())

    def close(self, *, failed: bool) -> None:
        with suppress(OSError):
            self._file.close()
        for tracker in self._trackers:
            if isinstance(tracker, _Hosted):
                tracker.finish(failed)
            elif hasattr(tracker, "close"):
                tracker.close()
