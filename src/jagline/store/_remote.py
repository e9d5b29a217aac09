"""A store in object storage as a folder: finding it, copying it, and publishing it."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from jagline.remote import _objects
from jagline.remote._copies import in_parallel, snapshot, sole_writer, workspace
from jagline.remote._downloads import Downloads
from jagline.remote._location import locate
from jagline.remote._objects import Object
from jagline.store._contents import CONTENTS, own_names
from jagline.store._manifest import MANIFEST, Manifest, is_store
from jagline.store._remote_shards import wanted_shards
from jagline.util._errors import JaglineError
from jagline.util._files import link_or_copy, write_json
from jagline.util._ownership import refuse_input, refuse_strangers

_UNFINISHED = ".jagline-writing"  # lists what a killed writer may have left, which is ours to replace


def open_remote(url: str) -> tuple[Path, dict[str, Object]]:
    """A local copy of all but the shards, and a list of all the store's files."""
    files: dict[str, Object] = {}

    def listing() -> dict[str, Object]:
        nonlocal files
        files = _objects.files_under(url)
        if MANIFEST not in files:
            reason = f"it has no {MANIFEST}" if files else "there is nothing there"
            reason = "its upload is not finished" if _UNFINISHED in files else reason
            raise JaglineError(f"{url} is not a store: {reason}; make one with jl.write or jagline pack")
        return {name: file for name, file in files.items() if "/" in name or not name.endswith(".arrow")}

    return snapshot(url, listing), files


def copy_store(source: Path, target: Path) -> None:
    """Copy a store's folder, by links where possible. A remote store's copy gets the shards too."""
    shutil.copytree(source, target, copy_function=link_or_copy, dirs_exist_ok=True)
    if isinstance(url := locate(source), str):
        manifest, downloads = Manifest.load(source), Downloads()
        for wanted in wanted_shards(url, manifest, _objects.files_under(url)):
            copy = target / wanted.source.name
            downloads.open(wanted, lambda path, copy=copy: shutil.copyfile(path, copy))  # type: ignore[misc]


def check_remote_target(url: str, *, overwrite: bool) -> Mapping[str, Object]:
    """Returns the files that a new store would replace."""
    refuse_input(url)
    files = _objects.files_under(url)
    if MANIFEST in files and is_store(url):
        if not overwrite:
            raise JaglineError(f"{url} is already a store; pass overwrite=True (--overwrite) to replace it")
    elif _UNFINISHED not in files and (files or _objects.stat(url)):
        raise JaglineError(f"{url} exists and is not a store, so it will not be replaced; choose another path")
    listing = next((name for name in (_UNFINISHED, CONTENTS) if name in files), None)
    others = [name for name in files if name != _UNFINISHED and not _objects.is_leftover(name)]
    refuse_strangers(url, others, own_names(_objects.read(f"{url}/{listing}") if listing else None), "store")
    return files


@contextmanager
def publishing(url: str, *, overwrite: bool) -> Iterator[Path]:
    """Yield a path at which to write a store, which is uploaded if the block succeeds: the manifest last."""
    check_remote_target(url, overwrite=overwrite)
    with sole_writer(url), workspace(url) as folder:
        yield folder
        old = check_remote_target(url, overwrite=overwrite)  # something may have been put there in the meantime
        new = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
        write_json(marker := folder.with_name(_UNFINISHED), {"files": sorted({*old, *new})})
        _objects.upload(marker, f"{url}/{_UNFINISHED}")
        if MANIFEST in old:
            _objects.delete(f"{url}/{MANIFEST}")
        in_parallel(lambda name: _objects.upload(folder / name, f"{url}/{name}"), sorted(new - {MANIFEST}))
        in_parallel(_objects.delete, [old[name].url for name in old.keys() - new - {_UNFINISHED}])
        _objects.upload(folder / MANIFEST, f"{url}/{MANIFEST}")
        _objects.delete(f"{url}/{_UNFINISHED}")
