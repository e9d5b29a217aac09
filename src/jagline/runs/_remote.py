"""Run folders in object storage. A job works in a local mirror: pulled at its start, pushed at each checkpoint."""

import json
import re
import shutil
import socket
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from jagline._errors import JaglineError
from jagline._files import PathLike, checksum, explaining_os_errors, write_json
from jagline.remote import _objects
from jagline.remote._copies import download_all, in_parallel, local_path, snapshot, workspace
from jagline.remote._objects import Object
from jagline.remote._urls import as_url, origin_of, remote_place

_CONFIG, _STATE, _OWNER = "config.json", "state.json", ".owner"
_FROM_A_CHECKPOINT = ("model.safetensors", "summary.json")
_PASSING = re.compile(r"(^|/)(\.lock|\.owner|\.saving|\.[^/]*\.(partial|old|writing))(/|$)")
_CHECKPOINT = re.compile(r"(replaced-\d+/)?checkpoints/step-\d+/")
_NOT_FOR_READERS = re.compile(
    r"(replaced-\d+|best|exports|logs|tensorboard|predictions)/|checkpoints/(?!.*/state\.json$)"
)

_in_use: list[Path] = []  # the command holds a mirror around its call to `fit`


def readable_run(path: PathLike) -> Path:
    """A local run folder as it is, or a copy of what it takes to read and score a remote one."""
    if (url := as_url(path)) is None:
        return Path(path)

    def listing() -> dict[str, Object]:
        files = _objects.files_under(url)
        if _CONFIG not in files:
            raise JaglineError(f"{url} is not a run folder: it has no {_CONFIG}")
        return {name: files[name] for name in files if not (_NOT_FOR_READERS.match(name) or _PASSING.search(name))}

    return snapshot(url, listing)


def is_run(path: PathLike) -> bool:
    url = as_url(path)
    return _objects.stat(f"{url}/{_CONFIG}") is not None if url else (Path(path) / _CONFIG).is_file()


def readable_weights(path: PathLike) -> Path:
    """A run folder or a file of weights, at hand."""
    return readable_run(path) if is_run(path) else local_path(path)


@contextmanager
def working_folder(out: PathLike) -> Iterator[Path]:
    """A local run folder as it is, or the mirror of a remote one, which is pushed once more at the end."""
    if (url := remote_place(out)) is None or out in _in_use:
        yield Path(out).absolute()
        return
    with workspace(url, keep=True) as folder:
        _Mirror(url, folder).pull()
        _in_use.append(folder)
        try:
            yield folder
        except BaseException:
            if _Mirror(url, folder).is_claimed:  # for the logs; a job that was refused changes nothing
                with suppress(JaglineError):
                    push(folder)
            raise
        finally:
            _in_use.remove(folder)
        push(folder)


def push(folder: Path) -> None:
    """Bring the remote run up to date, if `folder` is the mirror of one."""
    if url := origin_of(folder):
        with explaining_os_errors(f"upload {folder}"):
            _Mirror(url, folder).push()


class _Mirror:
    """Its record says, for each remote file: its version if that is known, and the local file's stamp and checksum."""

    def __init__(self, url: str, folder: Path) -> None:
        self._url, self._folder = url, folder
        self._record_path, self._token = folder.with_name("synced.json"), folder.with_name("owner")
        self._record: dict[str, dict[str, Any]] = {}
        with suppress(OSError, ValueError):
            self._record = json.loads(self._record_path.read_bytes())

    @property
    def is_claimed(self) -> bool:
        return self._token.exists()

    def pull(self) -> None:
        """Make the mirror equal to the remote run, without the checkpoints whose upload was cut short."""
        remote = self._listing()
        if (remote and _CONFIG not in remote) or _objects.stat(self._url):
            raise JaglineError(f"{self._url} is not empty and is not a jagline run; choose another URL")
        whole = {name: file for name, file in remote.items() if (_state_of(name) or name) in remote}
        with explaining_os_errors(f"copy {self._url} to {self._folder}"):
            self._token.unlink(missing_ok=True)
            current = {
                name
                for name in self._local_names() & whole.keys() & self._record.keys()
                if self._record[name].get("version") == whole[name].version and not self._has_changed(name)
            }
            _remove_all_but(self._folder, {self._folder / name for name in current})
            download_all({name: whole[name] for name in whole.keys() - current}, self._folder)
            kept = {name: self._record[name] for name in current}
            self._record = {name: {} for name in remote} | kept
            for name in whole.keys() - current:
                self._record[name] = self._described(name) | {"version": whole[name].version}
        write_json(self._record_path, self._record)

    def push(self) -> None:
        """In an order that leaves a run to resume, wherever it is cut."""
        self._claim()
        local = self._local_names()
        changed, gone = {name for name in local if self._has_changed(name)}, self._record.keys() - local
        try:
            if _CONFIG in changed:  # a new run: the old one is put aside, and its checkpoints go, before it shows
                self._upload({name for name in changed if name.startswith("replaced-")}, changed)
                self._delete(gone)
                self._upload({_CONFIG}, changed)
            states = {name for name in local if name == _state_of(name)}
            rewritten = {_state_of(name) for name in changed - states} & states
            self._delete(state for state in states if state in rewritten)
            changed |= states & rewritten
            self._upload(changed - states - set(_FROM_A_CHECKPOINT), changed)
            for name in (*sorted(states), *_FROM_A_CHECKPOINT):
                self._upload({name}, changed)
            self._delete(gone)
            for name, file in self._listing().items():
                if self._record.get(name):
                    self._record[name].setdefault("version", file.version)
        finally:
            write_json(self._record_path, self._record)

    def _claim(self) -> None:
        """The job that started last has the run. No lease is left to expire, so a resume never waits."""
        if not self.is_claimed:
            remote = self._listing()
            if remote.keys() != self._record.keys() or any(
                known and known["version"] != remote[name].version for name, known in self._record.items()
            ):
                raise JaglineError(f"another job has just saved to {self._url}; stop it, or choose another URL")
            draft = self._token.with_suffix(".new")
            draft.write_text(f"{socket.gethostname()} {uuid.uuid4().hex}", encoding="utf-8")
            _objects.upload(draft, f"{self._url}/{_OWNER}")
            draft.replace(self._token)
        elif (owner := _objects.read(f"{self._url}/{_OWNER}")) != self._token.read_bytes():
            if owner is None:
                raise JaglineError(f"{self._url} was removed while this job ran; start the job again")
            host = owner.decode(errors="replace").rpartition(" ")[0]
            raise JaglineError(f"a later job, on {host!r}, has taken over {self._url}; this one stops without saving")

    def _upload(self, names: set[str], changed: set[str]) -> None:
        def upload(name: str) -> None:
            described = self._described(name)  # first, since a log may grow meanwhile
            self._record[name] = {}
            _objects.upload(self._folder / name, f"{self._url}/{name}")
            self._record[name] = described
            changed.remove(name)

        in_parallel(upload, sorted(names & changed))

    def _delete(self, names: Iterable[str]) -> None:
        """What was published goes first, then what makes a checkpoint count, and then the rest."""
        known = [name for name in names if name in self._record]
        for name in sorted(known, key=lambda name: (name not in _FROM_A_CHECKPOINT, name != _state_of(name), name)):
            _objects.delete(f"{self._url}/{name}")
            del self._record[name]

    def _listing(self) -> dict[str, Object]:
        return {name: file for name, file in _objects.files_under(self._url).items() if not _PASSING.search(name)}

    def _local_names(self) -> set[str]:
        names = (path.relative_to(self._folder).as_posix() for path in self._folder.rglob("*") if path.is_file())
        return {name for name in names if not _PASSING.search(name)}

    def _has_changed(self, name: str) -> bool:
        known, path = self._record.get(name), self._folder / name
        return not known or (known["stamp"] != _stamp(path) and known["checksum"] != checksum(path))

    def _described(self, name: str) -> dict[str, Any]:
        return {"stamp": _stamp(self._folder / name), "checksum": checksum(self._folder / name)}


def _state_of(name: str) -> str | None:
    """The file that makes a checkpoint count, if `name` is part of one."""
    return folder[0] + _STATE if (folder := _CHECKPOINT.match(name)) else None


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ino]


def _remove_all_but(folder: Path, kept: set[Path]) -> None:
    needed = {parent for path in kept for parent in path.parents}
    for path in folder.iterdir():
        if path in needed:
            _remove_all_but(path, kept)
        elif path.is_dir():
            shutil.rmtree(path)
        elif path not in kept:
            path.unlink()
