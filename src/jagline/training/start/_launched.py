"""Running as one process of a launcher's. Every process built its own job, so they must first agree on one."""

import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from jagline.cluster._group import Group
from jagline.cluster._status import deferring_stop_signals
from jagline.remote._cache import temporary_folder
from jagline.remote._copies import download_all
from jagline.remote._location import as_url, locate
from jagline.remote._objects import files_under, stat
from jagline.runs._checkpoints import Checkpoint
from jagline.runs._layout import CHECKPOINTS, FROZEN, step_name
from jagline.runs._progress import Progress
from jagline.runs._run import Run, weights_file
from jagline.runs._storage import LocalStorage, RunStorage, claimed_run
from jagline.runs._weights import is_extra_state
from jagline.tables._embedding import local_tensors, split_tables
from jagline.training._job import OF_THE_LOSS, Job
from jagline.training._loop import train
from jagline.training._options import Attachments
from jagline.training.start._local import hand_back, leave_if_stopped, run_here
from jagline.training.start._resume import Start, find_start
from jagline.training.start._settings import describe, differences
from jagline.util._errors import JaglineError
from jagline.util._files import PathLike, explaining_os_errors

T = TypeVar("T")

_VISIBLE_SECONDS = 10.0  # a network file system may show a new file late


def run_as_member(job: Job, out: PathLike, world: Group) -> Run:
    """Process 0 holds the folder and decides where to start. Restarts are the launcher's business."""
    with ExitStack() as cleanup:
        folder = _SharedFolder(world, out, cleanup)
        if not job.has_own_seed:  # a script may seed each of its processes otherwise
            job = job.with_seed(world.all_gather_object(job.seed)[0])
        path, start = folder.path, _agree_on_start(world, job, folder)
        job = start.settle(job, world.size - job.servers)
        if trains := not start.progress.finished:
            with deferring_stop_signals(world.status, job.deadline):
                stop_signal = run_here(partial(train, job, folder.storage, start), world)
                # This also waits for the last checkpoint.
                stop_signal = max(world.all_gather_object(stop_signal or world.status.stop_signal))
                finished = _on_rank_zero(world, lambda: Run(path).finished)
                leave_if_stopped(path, stop_signal, finished=finished, quietly=world.rank > 0)
        run = folder.finished_run()
        last = (
            start.checkpoint.path if start.checkpoint and not trains else run.path / CHECKPOINTS / step_name(run.step)
        )
        hand_back(job, run.path, last, trained_here=trains)
        world.all_gather_object(None)  # so that nobody moves on, and changes the folder, while another still reads it
    run._is_follower = world.rank > 0
    return run


def _on_rank_zero(world: Group, function: Callable[[], T]) -> T:
    """Call `function` on process 0 alone. Every process gets its result, or raises its `JaglineError`."""
    refusal, result = None, None
    try:
        result = function() if world.rank == 0 else None
    except JaglineError as error:
        refusal = str(error)
    refusal, result = world.all_gather_object((refusal, result))[0]
    if refusal is not None:
        raise JaglineError(refusal)
    return cast(T, result)


class _SharedFolder:
    """The run folder as one process sees it. Of a remote one, process 0 has the mirror and the rest download."""

    def __init__(self, world: Group, out: PathLike, cleanup: ExitStack) -> None:
        place = locate(out)
        self._url = place if world.rank and isinstance(place, str) else None
        self.storage: RunStorage = LocalStorage(Path(cleanup.enter_context(temporary_folder()) if self._url else place))

        def claim() -> None:
            self.storage = cleanup.enter_context(claimed_run(place))

        _on_rank_zero(world, claim)
        self.path, self.name = self.storage.folder, Path(out).name
        if isinstance(place, Path):
            _check_shared(world, self.path)

    def checkpoint(self, name: str) -> Checkpoint:
        if self._url:
            download_all(files_under(f"{self._url}/{CHECKPOINTS}/{name}"), self.path / CHECKPOINTS / name)
            if frozen := stat(f"{self._url}/{FROZEN}"):
                download_all({FROZEN: frozen}, self.path)
        return Checkpoint.read(self.path / CHECKPOINTS / name)

    def finished_run(self) -> Run:
        return Run(self._url or self.path)


def _agree_on_start(world: Group, job: Job, folder: _SharedFolder) -> Start:
    _check_same_job(world, job.with_interval("validation" if job.valid else "step"))  # the run may yet decide that
    remote_init = weights_file(job.init) if isinstance(job.init, str) and as_url(job.init) else None

    def find() -> dict[str, Any]:
        start = find_start(job, folder.path, world.size - job.servers, folder.name)
        folder.storage.push()
        return {
            "progress": asdict(start.progress),
            "seed": start.seed,
            "interval": start.interval,
            "checkpoint": None if start.checkpoint is None else start.checkpoint.path.name,
            "weights": None if start.weights is None else str(start.weights),
        }

    found = _on_rank_zero(world, find)
    progress = Progress.from_json(found["progress"])
    if found["checkpoint"] is not None:
        return Start(progress, found["seed"], folder.checkpoint(found["checkpoint"]), interval=found["interval"])
    _copy_first_model(world, job)
    return Start(
        progress, found["seed"], None, None if found["weights"] is None else remote_init or Path(found["weights"])
    )


def _check_same_job(world: Group, job: Job) -> None:
    first, *others = world.all_gather_object(describe(job, Attachments())["settings"] | {"steps": job.length.after(0)})
    for rank, settings in enumerate(others, 1):
        for difference in differences(first, settings):
            raise JaglineError(f"process {rank} was given another job than process 0: {difference}")


def _check_shared(world: Group, path: Path) -> None:
    def leave_token() -> str:
        name = f".shared-{secrets.token_hex(8)}"
        with explaining_os_errors(f"write to {path}"):
            (path / name).touch()
        return name

    token, deadline = path / _on_rank_zero(world, leave_token), time.monotonic() + _VISIBLE_SECONDS
    while token not in path.glob(".shared-*") and time.monotonic() < deadline:
        time.sleep(0.1)
    ranks = [str(rank) for rank, sees in enumerate(world.all_gather_object(token.exists())) if not sees]
    if not world.rank:
        token.unlink()
    if ranks:
        raise JaglineError(
            f"the run folder must be on storage that all processes share, and process {', '.join(ranks)} cannot see "
            "what process 0 writes there"
        )


def _copy_first_model(world: Group, job: Job) -> None:
    """Give every process the first weights of process 0. Their own differ, unless the script seeds torch."""
    model = job.model
    of_the_loss = [each for name, each in job.parameters().items() if name.startswith(OF_THE_LOSS)]
    for tensor in (*local_tensors(model), *of_the_loss):
        if tensor.layout == torch.strided:  # a sparse buffer is not saved either, so it must be a constant
            copy = tensor.detach().cpu().contiguous()
            world.broadcast(copy)
            tensor.data.copy_(copy)
    if extra := {name: value for name, value in model.state_dict().items() if is_extra_state(name)}:
        first = world.all_gather_object(extra)[0]
        if world.rank:
            model.load_state_dict(first, strict=False)
    tables = split_tables(model).values()
    for table, seed in zip(tables, world.all_gather_object([table._seed for table in tables])[0], strict=True):
        table._seed = seed
