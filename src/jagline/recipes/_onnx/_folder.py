"""An export's folder: its files, and reading one."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from jagline._errors import JaglineError
from jagline._files import PathLike, check_files, read_versioned, remove_folder
from jagline._ownership import files_in, refuse_strangers
from jagline.remote import _objects
from jagline.remote._copies import local_path
from jagline.remote._location import as_url, naming
from jagline.runs._run import Run

VERSION = 1
DESCRIPTION, MODEL, WEIGHTS = "export.json", "model.onnx", "model.onnx.data"
PREPROCESSING = "preprocessing"  # a run folder without weights, so that a recipe's scorer reads it as it is


class Export:
    def __init__(self, path: PathLike) -> None:
        self.path = local_path(path).absolute()
        self._name = as_url(path) or str(self.path)
        self.description = read_versioned(self.path / DESCRIPTION, "export", VERSION)
        self.run = Run(self.path / PREPROCESSING)

    def check(self) -> None:
        with naming(self._name, self.path):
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


def open_run(source: PathLike | Run) -> Run:
    """A run, or what an export keeps of one."""
    if isinstance(source, Run):
        return source
    return Export(source).run if is_export(source) else Run(source)


def check_target(folder: Path) -> None:
    """An export is replaced whole, so nothing else may be in the folder."""
    if is_export(folder):
        refuse_strangers(folder, files_in(folder), _own_names(folder), "export")
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise JaglineError(f"{folder} exists and is not an export, so it will not be replaced; choose another path")


def _own_names(folder: Path) -> Callable[[str], bool]:
    """An older export, or one whose description is damaged, has no list of its files."""
    with suppress(JaglineError, KeyError):
        return {DESCRIPTION, *read_versioned(folder / DESCRIPTION, "export", VERSION)["files"]}.__contains__
    return lambda name: name.partition("/")[0] in (DESCRIPTION, MODEL, WEIGHTS, PREPROCESSING)


def remove_export(folder: Path) -> None:
    """Unless it holds anything else."""
    with suppress(JaglineError, OSError):
        if is_export(folder):
            check_target(folder)
            remove_folder(folder)
