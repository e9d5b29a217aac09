"""Running a job on this machine: in this process, or in workers that it starts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from jagline.cluster._group import Group
from jagline.cluster._status import TIME_IS_UP, Status, deferring_stop_signals, stop_exception
from jagline.cluster.spawning._supervisor import launch
from jagline.cluster.spawning._worker import log_path
from jagline.loading import _progress
from jagline.runs._checkpoints import Checkpoint, Checkpoints
from jagline.runs._layout import LOGS, WEIGHTS
from jagline.runs._run import Run
from jagline.runs._storage import RunStorage, claimed_run
from jagline.runs._weights import load_weights
from jagline.tables._embedding import local_tensors
from jagline.training._job import Job
from jagline.training._loop import train
from jagline.training._trainable import restoring_afterwards, set_trainable
from jagline.training.objects._saved import restore
from jagline.training.objects._sent import with_module_values
from jagline.training.start._copy_check import Fingerprint, check_copy, fingerprint
from jagline.training.start._resume import Start, find_start
from jagline.util._errors import WorkerError
from jagline.util._files import PathLike
from jagline.util._messages import logging_to, say


def run_locally(job: Job, out: PathLike, devices: list[torch.device]) -> Run:
    with claimed_run(out) as storage:
        path, name = storage.folder, Path(out).name
        start = find_start(job, path, len(devices), name)
        storage.push()
        is_here = len(devices) == 1 and not job.servers and not job.recovery.max_restarts
        for restarts_left in range(job.recovery.max_restarts, -1, -1):
            try:
                _run_workers(start.settle(job, len(devices)), storage, start, devices, is_here=is_here)
                break
            except WorkerError as error:
                if not restarts_left:
                    raise
                say(f"{error}\nrestarting ({restarts_left - 1} more restarts allowed)")
                resume = job.resume if job.resume == "anyway" else "auto"
                again = replace(job, resume=resume, slices=None if start.checkpoint else job.slices)
                start = find_start(again, path, len(devices), name)
        hand_back(job, path, Checkpoints(path).paths()[-1], trained_here=is_here and not start.progress.finished)
        return Run(path)


def _run_workers(job: Job, storage: RunStorage, start: Start, devices: list[torch.device], *, is_here: bool) -> None:
    if start.progress.finished:
        return
    path, status = storage.folder, Status()
    with deferring_stop_signals(status, job.deadline), logging_to(log_path(path / LOGS, 0)):
        if is_here:
            stop_signal = run_here(partial(train, job, storage, start), Group(devices[0], status))
        else:
            job.move_to(torch.device("cpu"))  # or every worker would unpickle it onto the same GPU
            work = partial(_train_a_copy, job, storage, start, fingerprint(job, start.progress.step, devices[0]))
            stop_signal = launch(
                with_module_values(job.reach(), work),
                devices,
                servers=job.servers,
                timeout=job.recovery.timeout,
                caller=status,
                logs=path / LOGS,
                preload=["torch._dynamo", __name__],  # every optimiser imports dynamo, which takes seconds
            )
        if (stop_signal := stop_signal or status.stop_signal) and (path / WEIGHTS).exists():
            hand_back(job, path, Checkpoints(path).paths()[-1], trained_here=is_here)  # a notebook goes on
        leave_if_stopped(path, stop_signal, finished=Run(path).finished)


def _train_a_copy(job: Job, storage: RunStorage, start: Start, callers: Fingerprint | None, everyone: Group) -> int:
    if callers is not None and everyone.rank == 0:
        check_copy(job, start.progress.step, everyone.device, callers)
    return train(job, storage, start, everyone)


def hand_back(job: Job, run: Path, last: Path, *, trained_here: bool) -> None:
    """Give the caller's objects the kept weights, and all else as the `last` checkpoint has it."""
    checkpoint = Checkpoint.read(last)
    progress = checkpoint.progress
    _progress.after_fit[job.model] = _progress.Position(progress.step, int(progress.epochs), progress.total_steps)
    if not trained_here:
        parts, device = checkpoint.parts(), next(iter(local_tensors(job.model)), torch.empty(0)).device
        restore(job.reach(), parts.get("objects", {}), device)
        for number, state in parts.get("hooks", {}).items():
            job.hooks[int(number)].load_state_dict(state)
        if job.has_own_optimizer:
            with restoring_afterwards(job.parameters(), job.optimizer, settings=bool(job.schedule or job.hooks)):
                if "trainable" in parts:
                    set_trainable(job.parameters(), job.optimizer, parts["trainable"])
                checkpoint.restore_optimizer(job.optimizer)
    load_weights(job.model, run / WEIGHTS)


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
