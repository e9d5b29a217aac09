"""An export's folder: its files, and reading one."""

from contextlib import suppress
from pathlib import Path

from jagline._errors import JaglineError
from jagline._files import PathLike, read_versioned
from jagline.remote import _objects
from jagline.remote._copies import local_path
from jagline.remote._urls import as_url
from jagline.runs._run import Run

VERSION = 1
DESCRIPTION, MODEL, WEIGHTS = "export.json", "model.onnx", "model.onnx.data"
PREPROCESSING = "preprocessing"  # a run folder without weights, so that a recipe's scorer reads it as it is


class Export:
    def __init__(self, path: PathLike) -> None:
        self.path = local_path(path).absolute()
        self.description = read_versioned(self.path / DESCRIPTION, "export", VERSION)
        self.run = Run(self.path / PREPROCESSING)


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
        for path in folder.iterdir():
            if path.name not in (DESCRIPTION, MODEL, WEIGHTS, PREPROCESSING, ".DS_Store"):
                raise JaglineError(f"{path} is no part of the export there, and would be lost; move it first")
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise JaglineError(f"{folder} exists and is not an export, so it will not be replaced; choose another path")
