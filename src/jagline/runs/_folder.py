"""Setting up a run folder: its config, its attached files, and what an earlier run left."""

import itertools
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jagline.runs._layout import (
    APPENDED,
    CHECKPOINTS,
    CONFIG,
    LOGS,
    PLAIN_VERSION,
    RESERVED,
    STEP,
    VERSION,
    files_at,
    is_attached,
    own_files,
)
from jagline.store._manifest import checksums_of, is_store
from jagline.store._store import copy_store
from jagline.util._errors import JaglineError, without_secrets
from jagline.util._files import (
    PathLike,
    checksum,
    explaining_os_errors,
    files_in,
    read_versioned,
    remove_empty_folders,
    remove_files,
    scratch_folder,
    write_json,
)
from jagline.util._messages import say

_MOVING = ".jagline-replacing"  # holds a run that is being set aside, until all of it is there


def read_config(path: Path) -> dict[str, Any] | None:
    """The config of the run in `path`, or None if no run was started there."""
    if (path / CONFIG).exists():
        return read_versioned(path / CONFIG, "run", VERSION)
    for name in (*RESERVED, *filter(APPENDED.fullmatch, files_at(path, LOGS))):
        if (path / name).exists():
            raise JaglineError(f"{path} holds {name} but is not a jagline run; choose another folder")
    return None


def write_config(path: Path, config: dict[str, Any]) -> None:
    if store := config.get("train_store"):
        config = config | {"train_store": without_secrets(store)}
    write_json(path / CONFIG, {"format": "jagline-run", "version": PLAIN_VERSION} | config)


def has_frozen_file(path: Path) -> bool:
    """Whether the run in `path` writes its frozen weights once. That is settled when it starts."""
    return (path / CONFIG).exists() and read_versioned(path / CONFIG, "run", VERSION)["version"] > PLAIN_VERSION


def set_aside(path: Path, config: dict[str, Any]) -> Path:
    """Move the run in `path` to a folder inside it, where it is still a whole run. The user's own files stay."""
    target = next(folder for number in itertools.count(1) if not (folder := path / f"replaced-{number}").exists())
    with explaining_os_errors(f"move the run in {path} aside"):
        # A checkpoint moves whole, with whatever a callback put in it.
        names = [re.sub(f"^({CHECKPOINTS}/{STEP})/.*", r"\1", name) for name in own_files(path, config)]
        _move(dict.fromkeys(names), path, path / _MOVING)
        remove_empty_folders(path, names)
        (path / _MOVING).rename(target)
    say(f"starting again; the earlier run is now in {target}")
    return target


def undo_cut_move(path: Path) -> None:
    """Make the run in `path` whole again, if a job was stopped while it set that run aside."""
    if (moved := path / _MOVING).exists():
        _move([name for name in files_in(moved) if not (path / name).exists()], moved, path)
        shutil.rmtree(moved)


def _move(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source / name, target / name)


def check_attachments(path: Path, old: dict[str, Any] | None, files: Mapping[str, PathLike]) -> None:
    """Raise unless these files can be attached to the run in `path` without the loss of another."""
    for name, source in files.items():
        if name in (*RESERVED, LOGS, CONFIG, "..") or Path(name).name != name:
            raise JaglineError(f"an attached file cannot be named {name!r}")
        if not Path(source).exists():
            raise JaglineError(f"cannot attach {source}: it must exist")
        for found in files_at(path, name):
            if old is None or not is_attached(found, old):
                raise JaglineError(
                    f"{path} holds {found}, which the run would overwrite; move it, or choose another folder"
                )


def start_afresh(path: Path, old: dict[str, Any] | None, config: dict[str, Any], files: Mapping[str, PathLike]) -> None:
    """Set up a new run, over what an earlier one left before its first checkpoint. Its logs stay."""
    stale = [name for name in own_files(path, old) if name != CONFIG and not name.startswith(LOGS + "/")] if old else []
    _attach(path, config | {"checksums": {}}, files, stale)


def replace_attachment(path: Path, config: dict[str, Any], name: str, source: Path) -> None:
    check_attachments(path, config, {name: source})
    stale = files_at(path, name)
    if "checksums" in config:
        others = {file: digest for file, digest in config["checksums"].items() if file.partition("/")[0] != name}
        config = config | {"checksums": others}
    _attach(path, config | {"files": list(dict.fromkeys([*config["files"], name]))}, {name: source}, stale)


def _attach(path: Path, config: dict[str, Any], files: Mapping[str, PathLike], stale: list[str]) -> None:
    """Copy files into the run. The config lists them first, so a kill leaves none that looks like the user's own."""
    action = f"set up the run in {path}"
    with scratch_folder(path, action) as scratch, explaining_os_errors(action):
        (copies := scratch / "attached").mkdir()
        checksums: dict[str, str | None] = {}
        for name, source in files.items():
            checksums |= _copy(Path(source), copies / name)
        remove_files(path, stale)
        write_config(path, config | ({"checksums": config["checksums"] | checksums} if "checksums" in config else {}))
        for name in files:
            (copies / name).rename(path / name)


def _copy(source: Path, target: Path) -> dict[str, str | None]:
    """Copy a file or a folder, and return the checksums of the copy."""
    if not source.is_dir():
        shutil.copy(source, target)
        return {target.name: checksum(target)}
    if is_store(source):
        copy_store(source, target)
    else:
        shutil.copytree(source, target, copy_function=shutil.copy)
    return {f"{target.name}/{name}": digest for name, digest in checksums_of(target).items()}
