"""Files and rows in memory to the reader that their content calls for, and from there to a store's rows."""

import io
import math
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import jagline as jl
from jagline import JaglineError
from jagline.formats import (
    BadRows,
    InputFile,
    MemoryRows,
    column_key,
    hash_text,
    input_files,
    is_typed_table,
    read_table,
)
from jagline.recipes.classify._images import (
    IDX_IMAGES,
    IDX_LABELS,
    UnreadableImage,
    cifar_label_bytes,
    common_shape,
    decoded,
    is_picture,
    labels_beside,
    labels_for,
    read_cifar,
    read_idx_images,
    reshaped,
)
from jagline.recipes.classify._rows import Form, ReadSettings, Rows
from jagline.recipes.classify._tables import (
    PIXEL_LISTS,
    cells,
    id_column,
    label_among,
    listed_pictures,
    note_columns,
    read_any_table,
)
from jagline.util._messages import say

_CLASS_NAMES = re.compile(r"(batches\.meta|_label_names)\.txt$")  # these come with CIFAR's files
_PICTURES_AT_ONCE = 64

_FEWEST_PIXELS = 16

VERSION = 1
# Marks, and characters of the scripts that are written without spaces, are words of their own.
_OWN_WORD = r"([^\pL\pN\pM\s]|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}])"
_WHOLE_FLOAT = re.compile(r"-?[0-9]+(\.0+|,00?)|-?[0-9](\.[0-9]+)?[eE]\+0[0-9]")
_TRUTH = dict.fromkeys(("1", "+1", "true", "yes", "t", "y"), True) | dict.fromkeys(
    ("0", "-1", "false", "no", "f", "n"), False
)
_BATCH_BYTES = 16 << 20


def read_rows(paths: Sequence[str], settings: ReadSettings, *, quiet: bool = False) -> Iterator[Rows]:
    of_pictures = {path for path in paths if any(map(is_picture, input_files(path)))}
    idx_labels, idx_images = {}, 0
    for file in (file for path in paths if path not in of_pictures for file in input_files(path)):
        magic = _magic(file)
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
            if _magic(file) in IDX_IMAGES:
                only = idx_images == 1
                labels = labels_for(file, idx_labels, only_images=only) if settings.need_label else None
                yield from read_idx_images(file, labels)
            elif label_bytes := _cifar_label_bytes(file):
                yield from read_cifar(file, label_bytes)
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
                if _magic(file) in (*IDX_IMAGES, IDX_LABELS):
                    names.append(file.name)
                    further += [beside.name] if (beside := labels_beside(file)) else []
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
    return None if _magic(file) == IDX_LABELS or is_typed_table(file) else cifar_label_bytes(file)


def _is_table(file: InputFile) -> bool:
    return _magic(file) != IDX_LABELS and not _CLASS_NAMES.search(file.name)


def read_memory_rows(rows: MemoryRows, settings: ReadSettings) -> Iterator[Rows]:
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
                content[row] = _fitted(images[number - 1], settings.form)
            except UnreadableImage as error:
                settings.bad_rows.add(chunk.where(row), str(error))
                chunk.usable[row] = False
        key = id_column(chunk)
        label = label_among(chunk, settings, [other for other in chunk.columns if other not in (str(name), key)])
        note_columns(chunk, settings, [str(name), label])
        labels, ids = cells(chunk, label), cells(chunk, key)
        yield Rows(content=content, labels=labels, ids=ids, where=chunk.where, usable=chunk.usable)


def _image_column(rows: MemoryRows) -> Any:
    """The column of whole images, if any. The reader of tables takes paths, pixels as text and pixel columns."""
    for name in sorted(rows.names, key=lambda name: column_key(str(name)) not in PIXEL_LISTS):
        first = next((cell for cell in rows.cells(name) if cell is not None and not isinstance(cell, float)), None)
        named = column_key(str(name)) in PIXEL_LISTS
        if named and isinstance(first, (str, os.PathLike)):
            return None
        is_list = isinstance(first, (list, tuple)) and len(first) >= _FEWEST_PIXELS
        if named or is_list or isinstance(first, bytes) or _is_pillow(first) or getattr(first, "ndim", 0) > 0:
            return name
    return None


def _is_pillow(cell: Any) -> bool:
    return hasattr(cell, "getbands")


def _fitted(cell: Any, form: Form) -> np.ndarray:
    if isinstance(cell, dict):  # as Hugging Face's data sets hold an image
        cell = cell.get("bytes")
    if _is_pillow(cell):  # by way of a file, so that transparency and 16 bits are treated alike
        cell.save(content := io.BytesIO(), "TIFF")
        cell = content.getvalue()
    if isinstance(cell, bytes):
        return decoded(InputFile("the image", partial(pa.BufferReader, cell)), form.shape)
    return reshaped(_planes(_as_bytes(cell), form)[None], form.shape)[0]


def _as_bytes(cell: Any) -> np.ndarray:
    try:
        values = np.asarray(cell.detach().cpu() if hasattr(cell, "detach") else cell)
        values = np.asarray([np.asarray(row.tolist()) for row in values]) if values.dtype == object else values
    except (AttributeError, TypeError, ValueError):
        values = np.empty(0)
    if not values.ndim or not values.size or values.dtype.kind not in "buif":
        raise UnreadableImage("the image is missing, or is not an array of numbers")
    if values.dtype.kind in "bf" and values.max() <= 1:
        values = values * 255.0
    if not (values.min() >= 0 and values.max() <= 255):
        raise UnreadableImage("pixels run from 0 to 255, or as floats from 0 to 1, and this image has others")
    return values if values.dtype == np.uint8 else np.rint(values).astype(np.uint8)


def _planes(values: np.ndarray, form: Form) -> np.ndarray:
    """[channels, height, width], from that, [height, width, channels], [height, width] or a flat list."""
    if values.ndim == 1:
        sides = [form.shape[1:], *((math.isqrt(len(values) // planes),) * 2 for planes in (1, 3))]
        for channels, height, width in ((planes, *size) for size in sides for planes in (1, 3)):
            if channels * height * width == len(values) and form.interleaved:
                return values.reshape(height, width, channels).transpose(2, 0, 1)
            if channels * height * width == len(values):
                return values.reshape(channels, height, width)
    elif values.ndim == 2:
        return values[None]
    elif values.ndim == 3 and (values.shape == form.shape or (len(values) in (1, 3) and values.shape[2] > 4)):
        return values
    elif values.ndim == 3 and values.shape[2] in (1, 3):
        return values.transpose(2, 0, 1)
    raise UnreadableImage(f"an array of shape {values.shape} is no grey or RGB image; give [height, width, channels]")


def find_form(paths: Sequence[str], settings: ReadSettings) -> Form:
    """The form that suits these files, within what the user chose."""
    form = settings.form
    parts = read_rows(paths, replace(settings, bad_rows=BadRows(skip=settings.bad_rows.skip)), quiet=True)
    if (first := next(parts, None)) is None:
        raise jl.JaglineError(f"{', '.join(paths)} holds no rows")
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
        raise jl.JaglineError(f"none of the images in {', '.join(paths)} can be read, from {first.where(0)} on")
    return replace(form, channels=form.channels or shape[0], size=form.size or (shape[1], shape[2]))


def record_batches(
    parts: Iterable[Rows], settings: ReadSettings, classes: Sequence[str] | None
) -> Iterator[pa.RecordBatch]:
    """With `classes`, any other label is a bad row. Rows that need no label keep their ids, for predictions."""
    count = 0
    for rows in parts:
        if rows.kind != settings.form.kind:
            raise jl.JaglineError(f"{rows.where(0)} holds {rows.kind}, where {settings.form.kind} must be")
        for batch in _batches(rows, settings, classes):
            count += len(batch)
            yield batch
    if not count:
        settings.bad_rows.report()
        raise jl.JaglineError(f"{settings.source.name} holds no usable rows")


def word_keys(texts: pa.Array, max_words: int) -> pa.Array:
    """Each text as hashes of its lower-case words. An empty text has one, the empty word."""
    plain = pc.replace_substring_regex(pc.utf8_lower(_normalized(texts)), r"<br ?/?>", " ")
    spaced = pc.utf8_trim_whitespace(pc.replace_substring_regex(plain, _OWN_WORD, r" \1 "))
    words = pc.list_slice(pc.utf8_split_whitespace(spaced), 0, max_words)
    return pa.ListArray.from_arrays(words.offsets, hash_text(words.values).view(np.int64))


def _normalized(texts: pa.Array) -> pa.Array:
    """To Unicode's NFKC. pyarrow's own function differs between its versions, which would change the words' hashes."""
    wide = pc.invert(pc.string_is_ascii(texts))
    normal = [unicodedata.normalize("NFKC", text) for text in texts.filter(wide).to_pylist()]
    return pc.replace_with_mask(texts, wide, pa.array(normal, texts.type))


def _batches(rows: Rows, settings: ReadSettings, classes: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
    form, count = settings.form, len(rows.usable)
    about = {"label": _labels(rows, settings, classes)} if settings.need_label else {"id": rows.ids or [""] * count}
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


def _images(rows: Rows, part: slice, settings: ReadSettings) -> np.ndarray:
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


def _labels(rows: Rows, settings: ReadSettings, classes: Sequence[str] | None) -> list[str]:
    known = None if classes is None else set(classes)
    labels = list(map(cache(partial(_as_class_name, known=known)), rows.labels or [""] * len(rows.usable)))
    for row, label in enumerate(labels):
        if rows.usable[row] and (not label or (known is not None and label not in known)):
            problem = unknown_label(label, classes or []) if label else "the label is missing"
            settings.bad_rows.add(rows.where(row), problem)
            rows.usable[row] = False
    return labels


def unknown_label(label: str, classes: Sequence[str]) -> str:
    listed = ", ".join(classes if len(classes) <= 12 else [*classes[:12], "..."])
    return f"the label {label!r} is not among those of the training data ({listed})"


def _as_class_name(label: str, known: set[str] | None) -> str:
    """`7.0` is `7`, `Cat` is `cat` if training had that alone, and `yes` is `1` if it had 0 and 1."""
    if _WHOLE_FLOAT.fullmatch(label) and (number := Decimal(label.replace(",", "."))) == number.to_integral():
        label = f"{number.to_integral():f}"
    if known is None or label in known:
        return label
    alike = [name for name in known if name.casefold() == label.casefold()]
    by_truth = {_TRUTH.get(name.casefold()): name for name in known}
    if not alike and len(known) == 2 and by_truth.keys() == {True, False}:
        return by_truth.get(_TRUTH.get(label.casefold()), label)
    return alike[0] if len(alike) == 1 else label
