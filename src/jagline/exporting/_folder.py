"""An export's folder: its files, writing it whole, and opening it whole."""

import os
import shutil
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from jagline import __version__
from jagline.remote import _objects
from jagline.remote._cache import temporary_folder
from jagline.remote._copies import local_path
from jagline.remote._objects import as_url, naming
from jagline.runs._run import Run
from jagline.util._errors import JaglineError
from jagline.util._files import (
    PathLike,
    check_files,
    checksum,
    explaining_os_errors,
    files_in,
    read_versioned,
    refuse_strangers,
    remove_files,
    remove_folder,
    staged_folder,
    write_json,
)

VERSION, RAW_VERSION = 1, 2  # a raw export is version 2, since its `model.onnx` takes other inputs
OPSET = 18
DESCRIPTION, MODEL, WEIGHTS = "export.json", "model.onnx", "model.onnx.data"
ENCODED_MODEL = "encoded.onnx"  # in a raw export, the model without the preprocessing
RANKING_MODEL = "ranking.onnx"  # the model for many candidates of one context; it reads its tables from the others
PREPROCESSING = "preprocessing"  # a run folder without weights, so that a recipe's scorer reads it as it is
_SETTLED_SECONDS, _MOST_SECONDS, _PAUSE_SECONDS = 1, 60, 0.02  # for waiting on a folder that is being replaced


class Export:
    """`path` is where its files are read, and `name` what messages call it."""

    def __init__(self, path: PathLike, name: str | None = None) -> None:
        self.path = local_path(path).absolute()
        self.name = name or as_url(path) or str(self.path)
        with naming(self.name, self.path):
            self.description = read_versioned(self.path / DESCRIPTION, "export", RAW_VERSION)
            self._run = Run(self.path / PREPROCESSING) if "recipe" in self.description else None
        if self._run is not None and name is not None:
            self._run.url = f"{name}/{PREPROCESSING}"  # for messages

    @property
    def run(self) -> Run:
        if self._run is None:
            raise JaglineError(
                f"{self.name} is an export of your own model, and has no recipe to read raw rows with. Run it with "
                f"onnxruntime.InferenceSession({self.name + '/' + MODEL!r}).run(None, inputs), where inputs is a dict "
                f"of numpy arrays with the names, types and shapes that {DESCRIPTION} lists"
            )
        return self._run

    @property
    def encoded_model(self) -> Path:
        """The ONNX file that takes encoded rows."""
        return self.path / (ENCODED_MODEL if self.description.get("raw") else MODEL)

    @property
    def origin(self) -> dict[str, Any]:
        """Which model this is, and when it was exported, as far as the export says."""
        keys = ("run", "step", "model_version", "exported")
        return {key: self.description[key] for key in keys if key in self.description}

    def check(self) -> None:
        with naming(self.name, self.path):
            check_files(self.path, self.description.get("files", {}), "copy or export it again")


def is_export(path: PathLike) -> bool:
    """Whether `path` is an export, even a damaged one."""
    start = b""
    if url := as_url(path):
        start = _objects.read(f"{url}/{DESCRIPTION}") or b""
    else:
        with suppress(OSError), Path(path, DESCRIPTION).open("rb") as file:
            start = file.read(200)
    return b'"jagline-export"' in start[:200]


def open_whole(source: PathLike | Run) -> Run | Export:
    """A run, or a checked copy of an export that no later replacement can touch.

    While an export is replaced, its folder is briefly absent or incomplete. So an error counts only once the folder
    has stayed the same for a second.
    """
    if isinstance(source, Run):
        return source
    started = changed = time.monotonic()
    while True:
        state = _state_of(source)
        try:
            return _private_copy(source, state) if is_export(source) else Run(source)
        except JaglineError:
            if as_url(source) or time.monotonic() > started + _MOST_SECONDS:
                raise
            while _state_of(source) == state:
                if time.monotonic() > changed + _SETTLED_SECONDS:
                    raise
                time.sleep(_PAUSE_SECONDS)
            changed = time.monotonic()


def run_of(source: Run | Export) -> Run:
    return source.run if isinstance(source, Export) else source


def _state_of(folder: PathLike) -> list[Any]:
    """Differs whenever the folder, or anything in it, was replaced or changed."""
    state = []
    for name in ["", *files_in(Path(folder))] if Path(folder, DESCRIPTION).exists() else [""]:
        with suppress(OSError):
            status = Path(folder, name).stat()
            state.append((name, status.st_ino, status.st_ctime_ns, status.st_size))
    return state


def _private_copy(source: PathLike, state: list[Any]) -> Export:
    """The copy lies in the cache for as long as the result lives. Its checksums show that it is of one export."""
    folder = local_path(source).absolute()
    with ExitStack() as cleanup:
        try:
            _copy_export(folder, copy := cleanup.enter_context(temporary_folder()))
        except (JaglineError, OSError):  # the cache is read-only or full; `Scorer` notices a replacement as it loads
            cleanup.close()
            copy = folder
        export = Export(copy, as_url(source) or str(folder))
        export.check()
        lacks_checksums = None in export.description.get("files", {"": None}).values()  # as older exports do
        if lacks_checksums and _state_of(source) != state:
            raise JaglineError(f"{source} was replaced while it was read; load it again")
        if copy != folder:  # an export that was copied over another may have that one's files too
            is_own = _own_names(copy)
            remove_files(copy, [name for name in files_in(copy) if not is_own(name)])
        weakref.finalize(export, cleanup.pop_all().close)
    return export


def _copy_export(folder: Path, copy: Path) -> None:
    """Files are opened through their open folders, so a rename on the way does not mix two exports."""
    with suppress(FileNotFoundError):  # the checksums then say what is missing
        for parent, _, names, descriptor in os.fwalk(folder, follow_symlinks=True):
            for name in names:
                if _is_usual_name(relative := Path(parent, name).relative_to(folder).as_posix()):
                    (copy / relative).parent.mkdir(parents=True, exist_ok=True)
                    opened = os.open(name, os.O_RDONLY, dir_fd=descriptor)
                    with os.fdopen(opened, "rb") as file, (copy / relative).open("wb") as target:
                        shutil.copyfileobj(file, target, 1 << 20)


def _is_usual_name(name: str) -> bool:
    return name.partition("/")[0] in (DESCRIPTION, MODEL, ENCODED_MODEL, RANKING_MODEL, WEIGHTS, PREPROCESSING)


@contextmanager
def staged_export(folder: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield an empty folder and a description to fill. They take the place of `folder` if the block succeeds."""
    description = {
        "format": "jagline-export",
        "version": VERSION,
        "jagline": __version__,
        "model": MODEL,
        "opset": OPSET,
    }
    with staged_folder(folder) as staging, explaining_os_errors(f"write {folder}"):
        yield staging, description
        files = {name: checksum(staging / name) for name in files_in(staging)}  # stores too, which ties them to it
        weights = files[WEIGHTS if WEIGHTS in files else MODEL]
        description.setdefault("model_version", weights)  # for a model that comes from no run
        description["exported"] = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        write_json(staging / DESCRIPTION, description | {"files": files})
        check_target(folder)  # something may have been put there in the meantime


def check_target(folder: Path) -> None:
    """An export is replaced whole, so nothing else may be in the folder."""
    if is_export(folder):
        refuse_strangers(folder, files_in(folder), _own_names(folder), "export")
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise JaglineError(f"{folder} exists and is not an export, so it will not be replaced; choose another path")


def _own_names(folder: Path) -> Callable[[str], bool]:
    """An older export, or one whose description is damaged, has no list of its files."""
    with suppress(JaglineError, KeyError):
        return {DESCRIPTION, *read_versioned(folder / DESCRIPTION, "export", RAW_VERSION)["files"]}.__contains__
    return _is_usual_name


def remove_export(folder: Path) -> None:
    """Remove the folder if it is an export and holds nothing else."""
    with suppress(JaglineError, OSError):
        if is_export(folder):
            check_target(folder)
            remove_folder(folder)
