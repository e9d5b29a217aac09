"""Where a run is kept. A job always works in a local folder; for a run in object storage, that is a mirror."""

import json
import re
import shutil
import socket
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jagline.remote import _objects
from jagline.remote._cache import Cache
from jagline.remote._copies import download_all, in_parallel, snapshot, sole_writer
from jagline.remote._objects import Object, as_url, locate, naming
from jagline.runs._folder import undo_cut_move
from jagline.runs._layout import APPENDED, CONFIG, FROZEN, STATE, SUMMARY, TRAINED, WEIGHTS
from jagline.util._errors import JaglineError
from jagline.util._files import (
    LOCK_SECONDS,
    PathLike,
    checksum,
    explaining_os_errors,
    files_in,
    scratch_folder,
    sweep,
    try_lock,
    write_json,
)

# --- Mirroring a run in object storage, so that a kill at any moment leaves a run that can be resumed.

_OWNER = ".owner"
_FROM_A_CHECKPOINT = (TRAINED, WEIGHTS, SUMMARY)
_TEMPORARY = re.compile(r"(^|/)(\.lock|\.owner|\.saving|\.[^/]*\.(partial|old|writing))(/|$)")
_CHECKPOINT = re.compile(r"(replaced-\d+/)?checkpoints/step-\d+/")
_NOT_FOR_READERS = re.compile(
    rf"(replaced-\d+|best|exports|logs|tensorboard|predictions)/|checkpoints/(?!.*/state\.json$)|{re.escape(FROZEN)}$"
)


def files_for_readers(url: str) -> dict[str, Object]:
    """The files needed to read and score a remote run. Its frozen file comes later, if the whole model is missing."""
    files = _objects.files_under(url)
    if CONFIG not in files:
        raise JaglineError(f"{url} is not a run folder: it has no {CONFIG}")
    return {name: files[name] for name in files if not (_NOT_FOR_READERS.match(name) or _TEMPORARY.search(name))}


class Mirror:
    """Syncs a local folder with a remote run.

    It records each remote file's version, if known, with the local file's stamp and checksum.
    """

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
        if (remote and CONFIG not in remote) or _objects.stat(self._url):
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
                self._record[name] = self._describe_file(name) | {"version": whole[name].version}
        write_json(self._record_path, self._record)

    def push(self) -> None:
        """Upload what has changed, in an order that leaves a run that can be resumed wherever it is interrupted."""
        self._claim()
        for name in self._overwritten():
            self._record[name] = {}
        local = self._local_names()
        changed, gone = {name for name in local if self._has_changed(name)}, self._record.keys() - local
        try:
            if CONFIG in changed:  # a new run: the old one is put aside, and its checkpoints go, before it shows
                self._upload({name for name in changed if name.startswith("replaced-")}, changed)
                self._delete(gone)
                self._upload({CONFIG}, changed)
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
        """Become the remote run's owner, or check that this job still is. The job that started last wins, at once."""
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
        self._require_owner()

    def _require_owner(self) -> None:
        """Raise if a later job has taken over. Called before each change to the remote run."""
        if (owner := _objects.read(f"{self._url}/{_OWNER}")) != self._token.read_bytes():
            if owner is None:
                raise JaglineError(f"{self._url} was removed while this job ran; start the job again")
            host = owner.decode(errors="replace").rpartition(" ")[0]
            raise JaglineError(f"a later job, on {host!r}, has taken over {self._url}; this one stops without saving")

    def _overwritten(self) -> list[str]:
        """The saved files that are no longer this job's, since an earlier job's last request arrived late."""
        versions = {name: file.version for name, file in self._listing().items()}
        saved = (name for name in self._record if name.endswith((".safetensors", STATE, SUMMARY)))
        return [name for name in saved if self._record[name].get("version") not in (None, versions.get(name))]

    def _upload(self, names: set[str], changed: set[str]) -> None:
        """Upload the changed files among `names`. A model that is in several files is sent once, and then copied."""
        described = {name: self._describe_file(name) for name in sorted(names & changed)}
        sources = {known["checksum"]: name for name, known in self._record.items() if known and name not in changed}
        for name in described:
            sources.setdefault(described[name]["checksum"], name)
        duplicates = {name: sources[described[name]["checksum"]] for name in described if name.endswith(".safetensors")}
        duplicates = {name: source for name, source in duplicates.items() if source != name}

        def upload(name: str) -> None:
            self._require_owner()
            self._record[name] = {}
            if name in duplicates:
                _objects.copy(f"{self._url}/{duplicates[name]}", f"{self._url}/{name}", self._folder / name)
            elif APPENDED.fullmatch(name):  # it may grow while it is sent
                with scratch_folder(self._folder.parent, f"upload {name}") as scratch:
                    _objects.upload(Path(shutil.copy(self._folder / name, scratch)), f"{self._url}/{name}")
            else:
                _objects.upload(self._folder / name, f"{self._url}/{name}")
            self._record[name] = described[name]
            changed.remove(name)

        in_parallel(upload, [name for name in described if name not in duplicates])
        in_parallel(upload, duplicates)

    def _delete(self, names: Iterable[str]) -> None:
        """Delete remote files: first the published model, then checkpoints' state files, then the rest."""
        known = [name for name in names if name in self._record]
        for name in sorted(known, key=lambda name: (name not in _FROM_A_CHECKPOINT, name != _state_of(name), name)):
            self._require_owner()
            _objects.delete(f"{self._url}/{name}")
            del self._record[name]

    def _listing(self) -> dict[str, Object]:
        return {name: file for name, file in _objects.files_under(self._url).items() if not _TEMPORARY.search(name)}

    def _local_names(self) -> set[str]:
        return {
            name for name in files_in(self._folder) if not _TEMPORARY.search(name) and (self._folder / name).is_file()
        }

    def _has_changed(self, name: str) -> bool:
        known, path = self._record.get(name), self._folder / name
        return not known or (known["stamp"] != _stamp(path) and known["checksum"] != checksum(path))

    def _describe_file(self, name: str) -> dict[str, Any]:
        return {"stamp": _stamp(self._folder / name), "checksum": checksum(self._folder / name)}


def _state_of(name: str) -> str | None:
    """The state file of the checkpoint that `name` is part of, or None."""
    return folder[0] + STATE if (folder := _CHECKPOINT.match(name)) else None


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


# --- Claiming a run for a job.


@dataclass(frozen=True)
class RunStorage:
    """A run's local folder, and the URL of which that is the mirror, if any. It is pickled to the workers."""

    folder: Path
    url: str | None = None

    def push(self) -> None:
        """Once this returns, what is in the folder outlasts the job."""
        if self.url is not None:
            with explaining_os_errors(f"upload {self.folder}"):
                Mirror(self.url, self.folder).push()


def claimed_run(out: PathLike) -> AbstractContextManager[RunStorage]:
    """Hold a run against other jobs. The system drops the lock when its process dies."""
    return _claim_remote(place) if isinstance(place := locate(out), str) else _claim_local(place)


@contextmanager
def _claim_local(folder: Path) -> Iterator[RunStorage]:
    with explaining_os_errors(f"use {folder} as a run folder"):
        folder.mkdir(parents=True, exist_ok=True)
        if (held := try_lock(folder / ".lock", seconds=LOCK_SECONDS)) is None:
            raise JaglineError(f"another job is running in {folder}; wait for it, or choose another folder")
    with held:
        sweep(folder)
        with explaining_os_errors(f"restore the run in {folder}"):
            undo_cut_move(folder)
        yield RunStorage(folder)


@contextmanager
def _claim_remote(url: str) -> Iterator[RunStorage]:
    """Claim a remote run. Its mirror is pulled at the start, and pushed once more at the end."""
    with sole_writer(url):
        cache = Cache()
        folder, _ = cache.entry(["mirror", url], f"the mirror of {url}", lambda _: {"url": url}, checked=False)
        storage = RunStorage(folder, url)
        Mirror(url, folder).pull()
        try:
            with naming(url, folder):
                yield storage
        except BaseException:
            if Mirror(url, folder).is_claimed:  # for the logs; a job that was refused changes nothing
                with suppress(JaglineError):
                    storage.push()
            raise
        else:
            storage.push()
        finally:
            with suppress(OSError):
                cache.count(folder.parent)


def readable_run(path: PathLike) -> Path:
    """A local run folder as it is, or a copy of what it takes to read and score a remote one."""
    url = as_url(path)
    return Path(path) if url is None else snapshot(url, lambda: files_for_readers(url))


def is_run(path: PathLike) -> bool:
    url = as_url(path)
    return _objects.stat(f"{url}/{CONFIG}") is not None if url else (Path(path) / CONFIG).is_file()
