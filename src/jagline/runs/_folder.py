"""Claiming a run folder and setting it up."""

import itertools
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from jagline._errors import JaglineError
from jagline._files import PathLike, explaining_os_errors, read_versioned, write_json
from jagline._messages import say
from jagline.runs._run import CONFIG, HISTORY, REPORT_DATA, REPORT_PAGE, SUMMARY, VERSION, WEIGHTS
from jagline.store._manifest import is_store
from jagline.store._remote import copy_store

LOGS = "logs"
_OURS = (SUMMARY, WEIGHTS, "checkpoints", "best", "predictions", "exports", "tensorboard", HISTORY)
_LOCK_SECONDS = 2.0  # a job that was just killed may take a moment to let go


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Hold the folder against other jobs. The system drops the lock when its process dies."""
    lock = filelock.FileLock(path / ".lock")
    with explaining_os_errors(f"use {path} as a run folder"):
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=_LOCK_SECONDS)
        except filelock.Timeout:
            raise JaglineError(f"another job is running in {path}; wait for it, or choose another folder") from None
    try:
        yield
    finally:
        lock.release()


def read_config(path: Path) -> dict[str, Any] | None:
    """The config of the run in `path`, or None if no run was started there."""
    if (path / CONFIG).exists():
        return read_versioned(path / CONFIG, "run", VERSION)
    for name in _OURS:
        if (path / name).exists():
            raise JaglineError(f"{path} holds {name} but is not a jagline run; choose another folder")
    return None


def write_config(path: Path, config: dict[str, Any]) -> None:
    write_json(path / CONFIG, {"format": "jagline-run", "version": VERSION} | config)


def set_aside(path: Path, config: dict[str, Any]) -> Path:
    """Move the run in `path` to a folder inside it, where it is still a whole run."""
    target = next(folder for number in itertools.count(1) if not (folder := path / f"replaced-{number}").exists())
    with explaining_os_errors(f"move the run in {path} aside"):
        target.mkdir()
        for name in (*_OURS, LOGS, REPORT_PAGE, REPORT_DATA, *config["files"], CONFIG):
            if (path / name).exists():
                (path / name).rename(target / name)
    say(f"starting again; the earlier run is now in {target}")
    return target


def start_afresh(path: Path, old: dict[str, Any] | None, config: dict[str, Any], files: Mapping[str, PathLike]) -> None:
    """Set up a new run, over what an earlier one left before its first checkpoint."""
    stale = [*_OURS, *old["files"]] if old else []
    for name, source in files.items():
        if name in (*_OURS, LOGS, CONFIG, "..") or Path(name).name != name:
            raise JaglineError(f"an attached file cannot be named {name!r}")
        if not Path(source).exists() or Path(source).resolve().is_relative_to((path / name).resolve()):
            raise JaglineError(f"cannot attach {source}: it must exist, and not already be {path / name}")
        if (path / name).exists() and name not in stale:
            raise JaglineError(f"{path} holds {name}, which the run would overwrite; choose another folder")
    with explaining_os_errors(f"set up the run in {path}"):
        for name in stale:
            if (path / name).is_dir():
                shutil.rmtree(path / name)
            (path / name).unlink(missing_ok=True)
        write_config(path, config)
        for name, source in files.items():
            if is_store(source):
                copy_store(Path(source), path / name)
            elif Path(source).is_dir():
                shutil.copytree(source, path / name, copy_function=shutil.copy)
            else:
                shutil.copy(source, path / name)
