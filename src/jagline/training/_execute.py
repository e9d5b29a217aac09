"""Running a job: in this process, in workers that we start, or as one process of a launcher's."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from jagline._errors import WorkerError
from jagline._files import PathLike
from jagline._messages import logging_to, say
from jagline.cluster._group import Group
from jagline.cluster._launch import launch
from jagline.cluster._status import Status, deferring_stop_signals, stop_exception
from jagline.cluster._worker import log_path
from jagline.training._folder import LOGS, claimed
from jagline.training._job import Job
from jagline.training._joining import SharedFolder, agree_on_start
from jagline.training._loop import train
from jagline.training._remote_run import push, working_folder
from jagline.training._resume import Beginning, Start, find_start
from jagline.training._run import WEIGHTS, Run
from jagline.training._weights import load_weights


def run_locally(job: Job, out: PathLike, beginning: Beginning, devices: list[torch.device]) -> Run:
    with working_folder(out) as path, claimed(path):
        start = find_start(job, path, beginning, len(devices))
        push(path)
        for restarts_left in range(job.recovery.max_restarts, -1, -1):
            try:
                _run_workers(job, path, start, devices)
                break
            except WorkerError as error:
                if not restarts_left:
                    raise
                say(f"{error}\nrestarting ({restarts_left - 1} more restarts allowed)")
                again = replace(beginning, resume="auto", slices=None if start.checkpoint else beginning.slices)
                start = find_start(job, path, again, len(devices))
        load_weights(job.model, path / WEIGHTS)
        return Run(path)


def run_as_member(job: Job, out: PathLike, beginning: Beginning, world: Group) -> Run:
    """Process 0 holds the folder and decides where to start. Restarts are the launcher's business."""
    with ExitStack() as cleanup:
        folder = SharedFolder(world, out, cleanup)
        path, start = folder.path, agree_on_start(world, job, folder, beginning)
        if not start.progress.finished:
            with deferring_stop_signals(world.status):
                stop_signal = _run_here(partial(train, job, path, start), world)
                # This also waits for the last checkpoint.
                _leave_if_stopped(
                    path, max(world.exchange(stop_signal or world.status.stop_signal)), quietly=world.rank > 0
                )
        run = folder.finished_run()
        load_weights(job.model, run.path / WEIGHTS)
        world.exchange(None)  # so that nobody moves on, and changes the folder, while another still reads it
    run._is_follower = world.rank > 0
    return run


def _run_workers(job: Job, path: Path, start: Start, devices: list[torch.device]) -> None:
    if start.progress.finished:
        return
    work, status = partial(train, job, path, start), Status()
    with deferring_stop_signals(status), logging_to(log_path(path / LOGS, 0)):
        if len(devices) == 1 and not job.servers and not job.recovery.max_restarts:
            stop_signal = _run_here(work, Group(devices[0], status))
        else:
            job.move_to(torch.device("cpu"))  # or every worker would unpickle it onto the same GPU
            stop_signal = launch(
                work,
                devices,
                servers=job.servers,
                timeout=job.recovery.timeout,
                caller=status,
                logs=path / LOGS,
                preload=["torch._dynamo", train.__module__],  # every optimiser imports the first, which takes seconds
            )
        _leave_if_stopped(path, stop_signal or status.stop_signal)


def _run_here(work: Callable[[Group], int], group: Group) -> int:
    try:
        return work(group)
    except Exception as error:
        error.add_note(f"jagline: raised at step {group.status.step}" + f" in process {group.rank}" * (group.size > 1))
        raise


def _leave_if_stopped(path: Path, stop_signal: int, *, quietly: bool = False) -> None:
    if stop_signal:
        if not quietly:
            say(f"interrupted; step {Run(path).step} is saved, and the same call or command goes on from there")
        raise stop_exception(stop_signal)
