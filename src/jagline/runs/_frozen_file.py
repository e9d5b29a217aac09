"""Finding and checking the file of frozen weights that a saved model refers to. None of this needs torch."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError, safe_open

from jagline.remote import _objects
from jagline.remote._copies import local_path
from jagline.remote._location import locate, naming
from jagline.runs._layout import FROZEN
from jagline.util._errors import JaglineError
from jagline.util._files import check_files

FROZEN_CHECKSUM = "jagline.frozen"  # in the metadata of a file that leaves tensors to the frozen file

_LEVELS = 3  # from a checkpoint's folder up to the run's


@contextmanager
def reading_weights(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise JaglineError(f"cannot read the weights in {path}: {error}") from error


def metadata_of(path: Path) -> dict[str, str]:
    with reading_weights(path), safe_open(path, "np") as file:
        return file.metadata() or {}


def checked_frozen_file(path: Path) -> Path | None:
    """The frozen file that completes `path`, or None if `path` is whole. A remote one is downloaded."""
    if (digest := metadata_of(path).get(FROZEN_CHECKSUM)) is None:
        return None
    place = next(_frozen_files_near(path), None)
    if place is None:
        raise JaglineError(
            f"{path} lacks the frozen weights, which are in its run's {FROZEN}; put that file back in the run, or "
            "beside this one"
        )
    frozen = local_path(place)
    with naming(str(place), frozen):
        check_files(frozen.parent, {FROZEN: digest}, "restore it from a copy of this run")
    return frozen


def check_frozen_files(paths: Iterable[Path]) -> None:
    """For files of one run. Their frozen file may be large, so it is read only once."""
    for path in {metadata_of(path).get(FROZEN_CHECKSUM): path for path in paths}.values():
        checked_frozen_file(path)


def _frozen_files_near(path: Path) -> Iterator[Path | str]:
    """Nearest first, since a run that was set aside lies inside another."""
    for file in (path.resolve(), path.absolute()):
        yield from (folder / FROZEN for folder in file.parents[:_LEVELS] if (folder / FROZEN).is_file())
    if isinstance(url := locate(path.parent), str):  # the copy of a remote file, or of a run without its larger files
        scheme, _, folder = url.partition("://")
        folders = [folder.rsplit("/", level)[0] for level in range(_LEVELS)]
        yield from filter(_objects.stat, (f"{scheme}://{each}/{FROZEN}" for each in folders))
