"""Each of the user's files to the reader that its content calls for."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from jagline import JaglineError
from jagline.formats import InputFile, input_files
from jagline.formats._tables import is_typed_table
from jagline.recipes.classify import _binary
from jagline.recipes.classify._pictures import is_picture
from jagline.recipes.classify._rows import ReadSettings, Rows
from jagline.recipes.classify._tables import listed_pictures, read_any_table
from jagline.util._messages import say

_CLASS_NAMES = re.compile(r"(batches\.meta|_label_names)\.txt$")  # these come with CIFAR's files
_PICTURES_AT_ONCE = 64


def read_rows(paths: Sequence[str], settings: ReadSettings, *, quiet: bool = False) -> Iterator[Rows]:
    of_pictures = {path for path in paths if any(map(is_picture, input_files(path)))}
    idx_labels, idx_images = {}, 0
    for file in (file for path in paths if path not in of_pictures for file in input_files(path)):
        magic = _magic(file)
        if magic in _binary.IDX_IMAGES:
            idx_images += 1
        elif magic == _binary.IDX_LABELS:
            idx_labels[file.name] = file
    if idx_labels and not idx_images:
        raise JaglineError(f"{next(iter(idx_labels))} holds labels alone; give the images file")
    for path in paths:
        if path in of_pictures:
            yield from _folder_rows(path, quiet=quiet)
            continue
        for file in input_files(path):
            if _magic(file) in _binary.IDX_IMAGES:
                only = idx_images == 1
                labels = _binary.labels_for(file, idx_labels, only_images=only) if settings.need_label else None
                yield from _binary.read_idx_images(file, labels)
            elif label_bytes := _cifar_label_bytes(file):
                yield from _binary.read_cifar(file, label_bytes)
            elif _is_table(file):
                yield from read_any_table(file, settings)


def dependencies(paths: Sequence[str], settings: ReadSettings) -> tuple[list[str], list[str]]:
    """What decides the rows besides the content of `paths`: further files, and names, which label and pair files."""
    further, names = [], []
    for path in paths:
        if Path(path).is_file() and next(input_files(path)).name != str(Path(path)):
            names.append(path)  # an archive holds all that it needs
        elif any(map(is_picture, input_files(path))):
            names += [f"{_folder_name(file)} {file.name}" for file in input_files(path)]
        else:
            for file in input_files(path):
                if _magic(file) in (*_binary.IDX_IMAGES, _binary.IDX_LABELS):
                    names.append(file.name)
                    further += [beside.name] if (beside := _binary.labels_beside(file)) else []
                elif not _cifar_label_bytes(file) and _is_table(file):
                    further += listed_pictures(file, settings)
    return further, names + further


def _folder_rows(path: str, *, quiet: bool) -> Iterator[Rows]:
    """Images, each labelled by the folder that it lies in."""
    files, passed_over = input_files(path), []
    while some := list(islice(files, _PICTURES_AT_ONCE)):
        pictures = [file for file in some if is_picture(file)]
        passed_over += [file.name for file in some if file not in pictures]
        names = [file.name for file in pictures]
        labels, usable = list(map(_folder_name, pictures)), np.ones(len(pictures), bool)
        yield Rows(content=list(pictures), labels=labels, ids=names, where=names.__getitem__, usable=usable)
    if passed_over and not quiet:
        say(f"files that are not images were passed over: {len(passed_over):,}, such as {passed_over[0]}")


def _folder_name(file: InputFile) -> str:
    return Path(file.name).parent.resolve().name if "/" not in file.name else Path(file.name).parent.name


def _magic(file: InputFile) -> bytes:
    with file.open() as stream:
        return stream.read(4)


def _cifar_label_bytes(file: InputFile) -> int | None:
    if re.match(rb"\x80[\x02-\x05][}\x95]", _magic(file)):
        raise JaglineError(f"{file.name} is a pickle, which is never loaded; for CIFAR, use the binary version")
    return None if _magic(file) == _binary.IDX_LABELS or is_typed_table(file) else _binary.cifar_label_bytes(file)


def _is_table(file: InputFile) -> bool:
    return _magic(file) != _binary.IDX_LABELS and not _CLASS_NAMES.search(file.name)
