"""Running a job on this machine: in this process, or in workers that it starts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from jagline._errors import WorkerError
from jagline._files import PathLike
from jagline._messages import logging_to, say
from jagline.cluster._group import Group
from jagline.cluster._status import TIME_IS_UP, Status, deferring_stop_signals, stop_exception
from jagline.cluster.spawning._supervisor import launch
from jagline.cluster.spawning._worker import log_path
from jagline.runs._layout import LOGS, WEIGHTS
from jagline.runs._run import Run
from jagline.runs._storage import RunStorage, claimed_run
from jagline.runs._weights import load_weights
from jagline.training._job import Job
from jagline.training._loop import train
from jagline.training.start._resume import Start, find_start


def run_locally(job: Job, out: PathLike, devices: list[torch.device]) -> Run:
    with claimed_run(out) as storage:
        path = storage.folder
        start = find_start(job, path, len(devices), Path(out).name)
        storage.push()
        for restarts_left in range(job.recovery.max_restarts, -1, -1):
            try:
                _run_workers(job, storage, start, devices)
                break
            except WorkerError as error:
                if not restarts_left:
                    raise
                say(f"{error}\nrestarting ({restarts_left - 1} more restarts allowed)")
                again = replace(job, resume="auto", slices=None if start.checkpoint else job.slices)
                start = find_start(again, path, len(devices), Path(out).name)
        load_weights(job.model, path / WEIGHTS)
        return Run(path)


def _run_workers(job: Job, storage: RunStorage, start: Start, devices: list[torch.device]) -> None:
    if start.progress.finished:
        return
    path, work, status = storage.folder, partial(train, job, storage, start), Status()
    with deferring_stop_signals(status, job.deadline), logging_to(log_path(path / LOGS, 0)):
        if len(devices) == 1 and not job.servers and not job.recovery.max_restarts:
            stop_signal = run_here(work, Group(devices[0], status))
        else:
            job.move_to(torch.device("cpu"))  # or every worker would unpickle it onto the same GPU
            stop_signal = launch(
                work,
                devices,
                servers=job.servers,
                timeout=job.recovery.timeout,
                caller=status,
                logs=path / LOGS,
                preload=["torch._dynamo", train.__module__],  # every optimiser imports dynamo, which takes seconds
            )
        if (stop_signal := stop_signal or status.stop_signal) and (path / WEIGHTS).exists():
            load_weights(job.model, path / WEIGHTS)  # in a notebook, the program goes on
        leave_if_stopped(path, stop_signal, finished=Run(path).finished)


def run_here(work: Callable[[Group], int], group: Group) -> int:
    try:
        return work(group)
    except Exception as error:
        where = f" in process {group.rank}" if group.size > 1 else ""
        error.add_note(f"jagline: raised at step {group.status.step}{where}")
        raise


def leave_if_stopped(path: Path, stop_signal: int, *, finished: bool, quietly: bool = False) -> None:
    if stop_signal and not (stop_signal == TIME_IS_UP and finished):
        if not quietly:
            cause = "the time limit is reached" if stop_signal == TIME_IS_UP else "interrupted"
            say(f"{cause}; step {Run(path).step} is saved, and the same call or command goes on from there")
        raise stop_exception(stop_signal)
