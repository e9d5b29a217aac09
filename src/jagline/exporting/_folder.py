"""An export's folder: its files, and reading one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from jagline import __version__
from jagline.remote import _objects
from jagline.remote._copies import local_path
from jagline.remote._objects import as_url, naming
from jagline.runs._run import Run
from jagline.store._contents import checksums_of
from jagline.util._errors import JaglineError
from jagline.util._files import (
    PathLike,
    check_files,
    explaining_os_errors,
    files_in,
    read_versioned,
    refuse_strangers,
    remove_folder,
    staged_folder,
    write_json,
)

VERSION, RAW_VERSION = 1, 2  # a raw export is version 2, since its `model.onnx` takes other inputs
OPSET = 18
DESCRIPTION, MODEL, WEIGHTS = "export.json", "model.onnx", "model.onnx.data"
ENCODED_MODEL = "encoded.onnx"  # in a raw export, the model without the preprocessing
PREPROCESSING = "preprocessing"  # a run folder without weights, so that a recipe's scorer reads it as it is


class Export:
    def __init__(self, path: PathLike) -> None:
        self.path = local_path(path).absolute()
        self._name = as_url(path) or str(self.path)
        self.description = read_versioned(self.path / DESCRIPTION, "export", RAW_VERSION)
        self._run = Run(self.path / PREPROCESSING) if "recipe" in self.description else None

    @property
    def run(self) -> Run:
        if self._run is None:
            raise JaglineError(
                f"{self._name} is an export of your own model, and has no recipe to read raw rows with. Run it with "
                f"onnxruntime.InferenceSession({str(self.path / MODEL)!r}).run(None, inputs), where inputs is a dict "
                f"of numpy arrays with the names, types and shapes that {DESCRIPTION} lists"
            )
        return self._run

    @property
    def encoded_model(self) -> Path:
        """The ONNX file that takes encoded rows."""
        return self.path / (ENCODED_MODEL if self.description.get("raw") else MODEL)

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
        write_json(staging / DESCRIPTION, description | {"files": checksums_of(staging)})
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
    return lambda name: name.partition("/")[0] in (DESCRIPTION, MODEL, ENCODED_MODEL, WEIGHTS, PREPROCESSING)


def remove_export(folder: Path) -> None:
    """Remove the folder if it is an export and holds nothing else."""
    with suppress(JaglineError, OSError):
        if is_export(folder):
            check_target(folder)
            remove_folder(folder)
