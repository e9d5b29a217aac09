"""What the readers yield, as a store's rows. Labels stay text and words become hashes, so no vocabulary is needed."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import cache, partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import jagline as jl
from jagline.formats import BadRows
from jagline.formats._keys import hash_text
from jagline.recipes.classify._pictures import UnreadableImage, common_shape, decoded, reshaped
from jagline.recipes.classify._reading import read_rows
from jagline.recipes.classify._rows import Form, ReadSettings, Rows

VERSION = 1
# Marks, and characters of the scripts that are written without spaces, are words of their own.
_OWN_WORD = r"([^\pL\pN\pM\s]|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}])"
_WHOLE_FLOAT = re.compile(r"-?[0-9]+(\.0+|,00?)|-?[0-9](\.[0-9]+)?[eE]\+0[0-9]")
_TRUTH = dict.fromkeys(("1", "+1", "true", "yes", "t", "y"), True) | dict.fromkeys(
    ("0", "-1", "false", "no", "f", "n"), False
)
_BATCH_BYTES = 16 << 20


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
