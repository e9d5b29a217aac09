"""Registering a command's inputs, so that an output that would overwrite one is refused before the work."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from jagline.runs._layout import own_files
from jagline.runs._run import Run
from jagline.runs._storage import is_run
from jagline.util._errors import JaglineError
from jagline.util._files import PathLike, note_input


def note_inputs(paths: Iterable[PathLike | None]) -> None:
    """Files, folders, globs, stores, exports and runs. What a user keeps in a run is not read, and is not noted."""
    from jagline.formats._paths import expand

    for path in filter(None, paths):
        with suppress(JaglineError):  # whoever reads it says what is wrong
            if is_run(path):
                run = Run(path)
                for name in own_files(run.path, run._config):
                    note_input(f"{run.url}/{name}" if run.url else run.path / name)
            else:
                expand(path)  # which notes each file


def paths_among(options: object) -> list[Path]:
    return [value for value in vars(options).values() if isinstance(value, Path)]
