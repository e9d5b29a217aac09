"""Files and rows in memory to the reader that their content calls for, and from there to a store's rows."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline import JaglineError
from jagline.features._spelling import NULLS, Spelling
from jagline.formats import BadRows, InputFile, MemoryRows, input_files, read_table
from jagline.formats._chunk import FLAG_PAIRS
from jagline.formats._input_file import head
from jagline.formats._keys import hash_text
from jagline.formats._roles import PIXELS
from jagline.recipes.classify._images import (
    FEWEST_PIXELS,
    IDX_IMAGES,
    IDX_LABELS,
    UnreadableImage,
    cifar_label_bytes,
    common_shape,
    decoded,
    image_in_memory,
    is_picture,
    is_pillow,
    labels_beside,
    labels_for,
    read_cifar,
    read_idx_images,
    reshaped,
)
from jagline.recipes.classify._rows import ExampleRows, Form, ReadSettings
from jagline.recipes.classify._tables import (
    chunk_rows,
    label_beside,
    listed_pictures,
    note_columns,
    read_any_table,
)
from jagline.util._messages import say

_CLASS_NAMES = re.compile(r"(batches\.meta|_label_names)\.txt$")  # these come with CIFAR's files
_PICTURES_AT_ONCE = 64
# Marks, and characters of the scripts that are written without spaces, are words of their own.
_OWN_WORD = r"([^\pL\pN\pM\s]|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}])"
_TRUTH = {word: bool(truth) for pair in (*FLAG_PAIRS, ("0", "1"), ("-1", "+1")) for truth, word in enumerate(pair)}
_NO_LABEL = set(NULLS) - {"null", "nan"}  # which are also a usual class of activities, and a language's code
_BATCH_BYTES = 16 << 20


def read_rows(paths: Sequence[str], settings: ReadSettings, *, quiet: bool = False) -> Iterator[ExampleRows]:
    """The examples in the files, each file by the reader that its content calls for."""
    of_pictures = {path for path in paths if any(map(is_picture, input_files(path)))}
    idx_labels, idx_images = {}, 0
    for file in (file for path in paths if path not in of_pictures for file in input_files(path)):
        magic = head(file, 4)
        if magic in IDX_IMAGES:
            idx_images += 1
        elif magic == IDX_LABELS:
            idx_labels[file.name] = file
    if idx_labels and not idx_images:
        raise JaglineError(f"{next(iter(idx_labels))} holds labels alone; give the images file")
    for path in paths:
        if path in of_pictures:
            yield from _folder_rows(path, quiet=quiet)
            continue
        for file in input_files(path):
            if head(file, 4) in IDX_IMAGES:
                labels = labels_for(file, idx_labels, only_images=idx_images == 1) if settings.need_label else None
                yield from read_idx_images(file, labels)
            elif file.name in idx_labels:
                continue
            elif label_bytes := cifar_label_bytes(file):
                yield from read_cifar(file, label_bytes)
            elif not _CLASS_NAMES.search(file.name):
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
                if head(file, 4) in (*IDX_IMAGES, IDX_LABELS):
                    names.append(file.name)
                    further += [beside.name] if (beside := labels_beside(file)) else []
                elif not cifar_label_bytes(file) and not _CLASS_NAMES.search(file.name):
                    further += listed_pictures(file, settings)
    return further, names + further


def _folder_rows(path: str, *, quiet: bool) -> Iterator[ExampleRows]:
    """Images, each labelled by the folder that it lies in."""
    files, passed_over = input_files(path), []
    while some := list(islice(files, _PICTURES_AT_ONCE)):
        pictures = [file for file in some if is_picture(file)]
        passed_over += [file.name for file in some if file not in pictures]
        names = [file.name for file in pictures]
        labels, usable = list(map(_folder_name, pictures)), np.ones(len(pictures), bool)
        yield ExampleRows(content=list(pictures), labels=labels, ids=names, where=names.__getitem__, usable=usable)
    if passed_over and not quiet:
        say(f"files that are not images were passed over: {len(passed_over):,}, such as {passed_over[0]}")


def _folder_name(file: InputFile) -> str:
    return Path(file.name).parent.resolve().name if "/" not in file.name else Path(file.name).parent.name


def read_memory_rows(rows: MemoryRows, settings: ReadSettings) -> Iterator[ExampleRows]:
    """The examples in rows in memory, whose images may be arrays, Pillow images or the bytes of a file."""
    name = _image_column(rows) if settings.form.kind == "images" else None
    if name is None:
        rows.refuse_columns()
        yield from read_any_table(rows.file(), settings)
        return
    images = rows.cells(name)
    for chunk in read_table(rows.replaced(name, [""] * len(rows)).file(), bad_rows=settings.bad_rows):
        content = np.zeros((len(chunk), *settings.form.shape), np.uint8)
        for row, number in enumerate(chunk.lines.tolist()):
            try:
                content[row] = image_in_memory(images[number - 1], settings.form)
            except UnreadableImage as error:
                settings.bad_rows.add(chunk.where(row), str(error))
                chunk.usable[row] = False
        label = label_beside(chunk, settings, [str(name)])
        note_columns(chunk, settings, [str(name), label])
        yield chunk_rows(chunk, content, label, {})


def _image_column(rows: MemoryRows) -> Any:
    """The column of whole images, if any. Paths, pixels as text and pixel columns are left to the table reader."""
    for name in sorted(rows.names, key=lambda name: not PIXELS.is_usual(str(name))):
        first = next((cell for cell in rows.cells(name) if cell is not None and not isinstance(cell, float)), None)
        named = PIXELS.is_usual(str(name))
        if named and isinstance(first, (str, os.PathLike)):
            return None
        is_list = isinstance(first, (list, tuple)) and len(first) >= FEWEST_PIXELS
        if named or is_list or isinstance(first, bytes) or is_pillow(first) or getattr(first, "ndim", 0) > 0:
            return name
    return None


def find_form(paths: Sequence[str], settings: ReadSettings) -> Form:
    """The form that suits these files, within what the user chose."""
    form = settings.form
    parts = read_rows(paths, replace(settings, bad_rows=BadRows(skip=settings.bad_rows.skip)), quiet=True)
    if (first := next(parts, None)) is None:
        raise JaglineError(f"{', '.join(paths)} holds no rows")
    form = replace(form, kind=first.kind, seen=first.seen)
    if first.kind == "text":
        return form
    shape: Sequence[int] | None
    if isinstance(first.content, np.ndarray):
        shape = first.content.shape[1:]
    else:
        lists = (rows.content for rows in chain([first], parts) if isinstance(rows.content, list))
        shape = common_shape(file for files in lists for file in files if file)
    if shape is None:
        raise JaglineError(f"none of the images in {', '.join(paths)} can be read, from {first.where(0)} on")
    return replace(form, channels=form.channels or shape[0], size=form.size or (shape[1], shape[2]))


def record_batches(parts: Iterable[ExampleRows], settings: ReadSettings) -> Iterator[pa.RecordBatch]:
    """The examples as a store's rows. Labels stay text and words become hashes, so no vocabulary is needed.

    Rows that need no label keep their ids, for predictions.
    """
    count = 0
    for rows in parts:
        if rows.kind != settings.form.kind:
            raise JaglineError(f"{rows.where(0)} holds {rows.kind}, where {settings.form.kind} must be")
        for batch in _batches(rows, settings):
            count += len(batch)
            yield batch
    if not count:
        settings.bad_rows.report()
        raise JaglineError(f"{settings.source.name} holds no usable rows")


def word_keys(texts: pa.Array, max_words: int) -> pa.Array:
    """Each text as hashes of its lower-case words. An empty text has one, the empty word."""
    plain = pc.replace_substring_regex(pc.utf8_lower(_normalized(texts)), r"<br ?/?>", " ")
    spaced = pc.utf8_trim_whitespace(pc.replace_substring_regex(plain, _OWN_WORD, r" \1 "))
    words = pc.list_slice(pc.utf8_split_whitespace(spaced), 0, max_words)
    return pa.ListArray.from_arrays(words.offsets, hash_text(words.values).view(np.int64))


def _normalized(texts: pa.Array) -> pa.Array:
    """The texts in Unicode NFKC. pyarrow's own function differs between versions, which would change the hashes."""
    wide = pc.invert(pc.string_is_ascii(texts))
    normal = [unicodedata.normalize("NFKC", text) for text in texts.filter(wide).to_pylist()]
    return pc.replace_with_mask(texts, wide, pa.array(normal, texts.type))


def _batches(rows: ExampleRows, settings: ReadSettings) -> Iterator[pa.RecordBatch]:
    form, count = settings.form, len(rows.usable)
    about = {"label": _labels(rows, settings)} if settings.need_label else {"id": rows.ids or [""] * count}
    at_once = max(1, count if form.kind == "text" else _BATCH_BYTES // int(np.prod(form.shape)))
    for start in range(0, count, at_once):
        part = slice(start, min(count, start + at_once))
        if isinstance(rows.content, pa.Array):
            columns = {"words": word_keys(rows.content[part], form.max_words)}
        else:
            images = np.ascontiguousarray(_images(rows, part, settings)).reshape(-1)
            flat = pa.FixedSizeListArray.from_arrays(images, int(np.prod(form.shape)))
            columns = {"image": pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.uint8(), form.shape), flat)}
        columns |= {name: pa.array(values[part], pa.string()) for name, values in about.items()}
        if rows.usable[part].any():
            yield pa.record_batch(columns).filter(rows.usable[part])


def _images(rows: ExampleRows, part: slice, settings: ReadSettings) -> np.ndarray:
    shape = settings.form.shape
    if isinstance(rows.content, np.ndarray):
        return reshaped(rows.content[part], shape)
    images = np.zeros((part.stop - part.start, *shape), np.uint8)
    for place, file in enumerate(rows.content[part]):
        if file and rows.usable[row := part.start + place]:
            try:
                images[place] = decoded(file, shape)
            except UnreadableImage as error:
                settings.bad_rows.add(file.name, str(error))
                rows.usable[row] = False
    return images


def _labels(rows: ExampleRows, settings: ReadSettings) -> list[str]:
    known = None if settings.classes is None else set(settings.classes)
    labels = list(map(cache(partial(_as_class_name, known=known)), rows.labels or [""] * len(rows.usable)))
    for row, label in enumerate(labels):
        if rows.usable[row] and (not label or (known is not None and label not in known)):
            problem = unknown_label(label, settings.classes or []) if label else "the label is missing"
            settings.bad_rows.add(rows.where(row), problem)
            rows.usable[row] = False
    return labels


def unknown_label(label: str, classes: Sequence[str]) -> str:
    listed = ", ".join(classes if len(classes) <= 12 else [*classes[:12], "..."])
    return f"the label {label!r} is not among those of the training data ({listed})"


def _as_class_name(label: str, known: set[str] | None) -> str:
    """The class that a label stands for, or "" if it is missing.

    `7.0` is `7`, `Cat` is `cat` if training had that alone, and `yes` is `1` if training had 0 and 1.
    """
    number = Spelling().normalize(pa.array([re.sub(r"(?<=[0-9]),00?$", "", label)]))[0].as_py()
    label = number if re.fullmatch(r"-?[0-9]+", number) else label
    if known is not None and label in known:
        return label
    if label in _NO_LABEL:
        return ""
    if known is None:
        return label
    alike = [name for name in known if name.casefold() == label.casefold()]
    by_truth = {_TRUTH.get(name.casefold()): name for name in known}
    if not alike and len(known) == 2 and by_truth.keys() == {True, False}:
        return by_truth.get(_TRUTH.get(label.casefold()), label)
    return alike[0] if len(alike) == 1 else label
