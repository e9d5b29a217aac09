"""Tables of texts, of pixels, of image paths or of whole image files, and which column holds what."""

import os
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain, compress, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline import JaglineError
from jagline.features._samples import share
from jagline.features._spelling import Spelling
from jagline.features._timestamps import looks_like_times
from jagline.formats import BadRows, Chunk, InputFile, input_files, read_lines, read_table
from jagline.formats._cells import parse_numbers
from jagline.formats._chunk import column_key
from jagline.formats._roles import CLASS, EXAMPLE_ID, PIXELS, TEXT
from jagline.formats._tables import is_typed_table
from jagline.recipes.classify._images import FEWEST_PIXELS, SUFFIX, Shape, flat_shape, from_flat
from jagline.recipes.classify._rows import ExampleRows, Form, ReadSettings

_ENDS = {"first": 0, "last": -1}
_NAME_THE_LABEL = "Name it with --label NAME, --label first or --label last"
_PATH_AND_LABEL = re.compile(rf"(.+?{SUFFIX})(?:\s+(.*))?")
_PIXEL_LIST = r"^(\w+\()?[\[{(]?\s*([0-9.e+-]+[\s,|]+){3}[0-9]"
_TWO_WORDS = r"\pL\S*\s+\S*\pL|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"
_MOST_LIST_COLUMNS = 100
_MANY_ROWS = 20  # enough to judge what a column holds
_CLEAR_GAP = 0.25  # between the two ends' Kolmogorov-Smirnov distances


def read_any_table(file: InputFile, settings: ReadSettings) -> Iterator[ExampleRows]:
    """A table's examples. Its first rows decide whether it holds pixels, image files or texts."""
    chunks = _chunks(file, settings)
    if (first := next(chunks, None)) is None:
        return
    chunks, may_be_pixels = chain([first], chunks), settings.form.kind != "text" and not _named_texts(first, settings)
    lists = PIXELS.find(first) if may_be_pixels else None
    if lists and share(first.text(lists)[:_MANY_ROWS], _PIXEL_LIST) >= 0.5:
        yield from _pixel_list_rows(first, chunks, lists, settings)
    elif pictures := _picture_column(first, settings):
        yield from (_picture_rows(chunk, pictures, settings) for chunk in chunks)
    elif may_be_pixels and _holds_pixels(first):
        yield from _pixel_column_rows(file, first, chunks, settings)
    else:
        yield from _text_rows(first, chunks, settings)


def listed_pictures(file: InputFile, settings: ReadSettings) -> Iterator[str]:
    """The images that a list names, or nothing for any other table."""
    chunks = _chunks(file, replace(settings, bad_rows=BadRows(skip=True)))
    first = next(chunks, None)
    if first is not None and (name := _picture_column(first, settings)) and not _holds_bytes(first, name):
        for chunk in chain([first], chunks):
            yield from filter(None, (_located(path, chunk, settings) for path in _paths_and_labels(chunk, name)[0]))


def _chunks(file: InputFile, settings: ReadSettings) -> Iterator[Chunk]:
    """The file's chunks, without the empty columns that separators at the end of rows make."""
    spare = None
    for chunk in _whole_chunks(file, settings):
        if spare is None:
            spare = list(takewhile(partial(_is_spare, chunk), list(chunk.columns)[:0:-1]))
        chunk.columns = {name: column for name, column in chunk.columns.items() if name not in spare}
        yield chunk


def _is_spare(chunk: Chunk, name: str) -> bool:
    return chunk.format == "csv" and name.startswith("column_") and not any(chunk.text(name).to_pylist())


def _whole_chunks(file: InputFile, settings: ReadSettings) -> Iterator[Chunk]:
    """The file's chunks.

    A first line that lacks the text's name is a row if training had no header, or if it is one text to predict.
    """
    form, header = settings.form, None
    predicts_texts = form.kind == "text" and not settings.need_label
    if (predicts_texts or form.seen.get("header") == "no") and not is_typed_table(file):
        if predicts_texts and _has_a_text_on_each_line(file, settings):
            return (replace(chunk, has_header=False) for chunk in read_lines(file, bad_rows=settings.bad_rows))
        first = _first_chunk(file, form)
        is_bare_text = predicts_texts and not (first and (_named_texts(first, settings) or len(first.columns) > 1))
        if is_bare_text or (first and form.seen.get("header") == "no" and not _usual_text(first, form)):
            header = False
    keep_empty_rows, bad_rows = not settings.need_label, settings.bad_rows
    return read_table(
        file, header=header, expected=_known_names(form), keep_empty_rows=keep_empty_rows, bad_rows=bad_rows
    )


def _first_chunk(file: InputFile, form: Form) -> Chunk | None:
    return next(read_table(file, expected=_known_names(form), bad_rows=BadRows(skip=True), block_bytes=1 << 16), None)


def _has_a_text_on_each_line(file: InputFile, settings: ReadSettings) -> bool:
    """Commas in a .txt file without tabs are punctuation, unless a header or this command's `--columns` names them."""
    if not file.name.lower().endswith(".txt") or settings.source.options.columns:
        return False
    lines = next(read_lines(file, block_bytes=4096), None)
    if lines is not None and share(lines.text("line"), r"\t"):
        return False
    unnamed = copy(file)
    unnamed.columns = ()  # without those that the run was trained with
    with suppress(JaglineError):  # prose need not parse as a table
        if first := _first_chunk(unnamed, settings.form):
            return first.format == "csv" and not _named_texts(first, settings)
    return True


def _known_names(form: Form) -> list[str]:
    """The names by which a header is known."""
    texts = TEXT.known_names(form.trained_column("text"), *(form.text or "").split(","))
    labels = CLASS.known_names(form.trained_column("label"), None if form.label in _ENDS else form.label)
    return [*labels, *texts, *EXAMPLE_ID.names, *PIXELS.names, "path"]


def _id_column(chunk: Chunk) -> str | None:
    """The column of the rows' ids. `column_1` under a header is the nameless index that pandas writes."""
    index = ["column_1"] if "column_1" in chunk.columns and "column_2" not in chunk.columns else []
    return chunk.find(*EXAMPLE_ID.names, *index) if chunk.has_header else None


def _named_texts(chunk: Chunk, settings: ReadSettings) -> list[str]:
    """The columns of `--text-column`, or else one with the training column's name or a usual one, if there is any.

    Of several columns that are joined, scoring needs only one. The others are then given as the user spelled them.
    """
    form = settings.form
    if form.text is None:
        return [found] if (found := _usual_text(chunk, form)) else []
    names = [form.text] if chunk.find(form.text) else [name.strip() for name in form.text.split(",")]
    if settings.source.scoring and chunk.has_header and chunk.find(*names):
        return [chunk.find(name) or name for name in names]
    return [chunk.require(name, remedy="Correct --text-column") for name in names]


def _usual_text(chunk: Chunk, form: Form) -> str | None:
    return TEXT.find(chunk, trained=form.trained_column("text")) if chunk.has_header else None


def _unnamed_text(chunk: Chunk, free: list[str], settings: ReadSettings) -> str:
    """Guess the text: the longest column of words. If training named the column, only a lone one stands in for it."""
    with_words = [name for name in free if chunk.is_number(name)[1].any()]
    if "text" not in settings.form.seen or not chunk.has_header:
        if not with_words:
            raise JaglineError(
                f"{chunk.file} holds no text or image paths, and too few columns for pixels; pass --text-column"
            )
        name = max(with_words, key=lambda name: pc.sum(pc.binary_length(chunk.text(name))).as_py())
        if settings.form.kind is None and len(chunk) >= _MANY_ROWS and share(chunk.text(name), _TWO_WORDS) < 0.2:
            raise JaglineError(
                f"{chunk.file} has no column with a usual name for text, and its longest, {name}, seldom has two "
                f"words. If that is the text, pass --text-column {shlex.quote(name)}; for features, use the ctr recipe"
            )
        return name
    trained = settings.form.trained_column("text")
    if len(with_words) != 1:
        return chunk.require(trained, remedy="It held the text in training")
    settings.source.check_columns(chunk, missing=[trained], consequence=f"{with_words[0]!r} is read in its place")
    return with_words[0]


def _named_label(chunk: Chunk, settings: ReadSettings) -> str | None:
    """The column of `--label`, or else one with the training column's name or a usual one, if there is any."""
    form = settings.form
    if not (settings.need_label or chunk.has_header):  # rows to predict may lack the label, so no position is sure
        return None
    if form.label is None:
        return CLASS.find(chunk, trained=form.trained_column("label")) if chunk.has_header else None
    if found := chunk.find(form.label):
        return found
    if not settings.need_label:
        return None
    if form.label in _ENDS:
        return list(chunk.columns)[_ENDS[form.label]]
    return chunk.require(form.label, remedy=_NAME_THE_LABEL)


def label_beside(chunk: Chunk, settings: ReadSettings, content: Collection[str]) -> str | None:
    """The label's column, if one is needed: a named one, or the only one beside the id and the example's `content`."""
    if not settings.need_label:
        return None
    if named := _named_label(chunk, settings):
        return named
    key = _id_column(chunk)
    others = [name for name in chunk.columns if name != key and name not in content]
    if len(others) == 1:
        return _checked_label(chunk, others[0], settings)
    if chunk.has_header:
        return CLASS.require(chunk, remedy=_NAME_THE_LABEL)
    if not others:
        raise JaglineError(f"{chunk.file} has no label column; add one")
    raise JaglineError(
        f"{chunk.file} has no header, and any of {', '.join(others)} may be the label. {_NAME_THE_LABEL}"
    )


def _checked_label(chunk: Chunk, name: str, settings: ReadSettings) -> str:
    """A column that is only guessed to be the training label must hold classes, and not times, ids or amounts."""
    text = chunk.text(name)
    if not settings.source.scoring and len(text) >= _MANY_ROWS:
        are_times = looks_like_times(text).mean() > 0.5
        if are_times or len(pc.unique(text)) > 0.75 * len(text):
            raise JaglineError(
                f"{chunk.file} has no column with a usual name for the label, and {name} "
                f"{'holds times' if are_times else 'seldom repeats'}. Add a column of classes; "
                f"if {name} is that, pass --label {shlex.quote(name)}"
            )
    return name


def note_columns(
    chunk: Chunk, settings: ReadSettings, read: Collection[str | None], *, pixels: Collection[str] = ()
) -> None:
    """Report the columns that are not `read`. Labels and ids are expected, and `pixels` are too many to record."""
    if chunk.has_header:
        names = [name for name in chunk.columns if name not in pixels]
        expected = {*read, _named_label(chunk, settings), _id_column(chunk)}
        expected.update(name for name in names if CLASS.is_usual(name) or EXAMPLE_ID.is_usual(name))
        settings.source.note_columns(chunk, names, expected=expected)


def _blank_rows(chunk: Chunk, settings: ReadSettings) -> np.ndarray:
    """In prediction, true for rows of empty cells. Each gets a black image, so that later rows do not shift."""
    return np.zeros(len(chunk), bool) if settings.need_label else chunk.empty_rows()


def _cells(chunk: Chunk, name: str | None) -> list[str] | None:
    """A column as text. A JSON key that the chunk lacks is empty."""
    if name is None:
        return None
    return chunk.text(name).to_pylist() if name in chunk.columns else [""] * len(chunk)


def chunk_rows(chunk: Chunk, content: np.ndarray | pa.Array, label: str | None, seen: Mapping[str, str]) -> ExampleRows:
    """A chunk's images or texts, with its labels and ids."""
    labels, ids = _cells(chunk, label), _cells(chunk, _id_column(chunk))
    return ExampleRows(content=content, labels=labels, ids=ids, where=chunk.where, usable=chunk.usable, seen=seen)


def _text_rows(first: Chunk, chunks: Iterator[Chunk], settings: ReadSettings) -> Iterator[ExampleRows]:
    if settings.form.kind == "images":
        raise JaglineError(f"{first.file} holds neither pixels nor image paths, and the model is for images")
    key, named = _id_column(first), _named_label(first, settings)
    free = [name for name in first.columns if name not in (key, named)]
    texts = _named_texts(first, settings) or [_unnamed_text(first, free, settings)]
    label = label_beside(first, settings, texts)
    seen = {"text": texts[0], "header": "yes" if first.has_header else "no"} | ({"label": label} if label else {})
    classes: set[str] = set()
    for chunk in chunks:
        found = [chunk.find(name) or name for name in texts]  # a JSON key may first come in a later chunk
        note_columns(chunk, settings, [*found, label])
        content = pc.binary_join_element_wise(*(pa.array(_cells(chunk, name), pa.string()) for name in found), " ")
        if (labels := _cells(chunk, label)) and settings.classes is None:
            _reject_totals(chunk, content, labels, classes)
        yield chunk_rows(chunk, content, label, seen)
    settings.source.check_columns(chunk, missing=chunk.never_seen(texts))


def _reject_totals(chunk: Chunk, texts: pa.Array, labels: list[str], classes: set[str]) -> None:
    """Keep a row of totals or units from becoming a class. `classes` gathers the labels of the rows with text."""
    empty = pc.equal(pc.utf8_trim_whitespace(texts), "").to_numpy(zero_copy_only=False)
    classes.update(compress(labels, ~empty))
    if empty.any():
        chunk.reject(
            empty & [bool(label) and label not in classes for label in labels],
            lambda row: f"the row has no text, and no row with text has its label {labels[row][:60]!r}",
        )


def _picture_column(chunk: Chunk, settings: ReadSettings) -> str | None:
    """The column that holds image files or their paths, if any."""
    if settings.form.kind == "text" or len(chunk.columns) > _MOST_LIST_COLUMNS:
        return None
    if settings.form.kind is None and _named_texts(chunk, settings):
        return None
    for name in chunk.columns:
        if _holds_bytes(chunk, name):
            return name
    pattern = f"{SUFFIX}$" if len(chunk.columns) > 1 else rf"{SUFFIX}(\s|$)"
    return next((name for name in chunk.columns if share(chunk.text(name), pattern) >= 0.5), None)


def _holds_bytes(chunk: Chunk, name: str) -> bool:
    return chunk.columns[name].type in (pa.binary(), pa.large_binary())


def _paths_and_labels(chunk: Chunk, name: str) -> tuple[list[str], list[str]]:
    """The images' paths, and their labels where lines such as `cat/a.jpeg 7` arrive as one column."""
    lines = chunk.text(chunk.require(name)).to_pylist()
    matches = [_PATH_AND_LABEL.fullmatch(line) if len(chunk.columns) == 1 else None for line in lines]
    paths = [match[1] if match else line for match, line in zip(matches, lines, strict=True)]
    return paths, [(match and match[2]) or "" for match in matches]


def _located(path: str, chunk: Chunk, settings: ReadSettings) -> str | None:
    """Where a listed image is on disk, or None."""
    roots = [root] if (root := settings.source.options.image_root) else [Path(chunk.file).parent, Path()]
    # A file system may keep accents apart from their letters, as cells never do.
    spellings = [each for one in (path, unicodedata.normalize("NFD", path)) for each in (one, one.replace("\\", "/"))]
    places = (root / spelling for root in roots for spelling in spellings)
    return next((str(place) for place in places if os.path.isfile(place)), None)  # noqa: PTH113 - Path raises on a long name


def _picture_rows(chunk: Chunk, name: str, settings: ReadSettings) -> ExampleRows:
    files: list[InputFile | None] = []
    ids, labels, label, blank = _cells(chunk, _id_column(chunk)), None, None, _blank_rows(chunk, settings)
    if _holds_bytes(chunk, name):
        for row, content in enumerate(chunk.columns[name].to_pylist()):
            files.append(None if blank[row] else InputFile(chunk.where(row), partial(pa.BufferReader, content or b"")))
    else:
        ids, labels = _paths_and_labels(chunk, name)
        for row, path in enumerate(ids):
            if (place := _located(path, chunk, settings)) is None and not blank[row]:
                settings.bad_rows.add(chunk.where(row), f"there is no image {path!r} (--image-root names its folder)")
                chunk.usable[row] = False
            files.append(next(input_files(place)) if place else None)
    if len(chunk.columns) > 1:
        label = label_beside(chunk, settings, [name])
        labels = _cells(chunk, label)
    note_columns(chunk, settings, [name, label, f"{name.removesuffix('.bytes')}.path"])  # as Hugging Face stores images
    return ExampleRows(content=files, labels=labels, ids=ids, where=chunk.where, usable=chunk.usable)


def _holds_pixels(chunk: Chunk) -> bool:
    names = list(chunk.columns)
    return len(names) >= FEWEST_PIXELS and all(chunk.is_number(name)[0].any() for name in names[2:-2][:12])


def _pixel_list_rows(first: Chunk, chunks: Iterable[Chunk], name: str, settings: ReadSettings) -> Iterator[ExampleRows]:
    """Images from a column whose every cell is a whole one, such as `[0, 7]`, `0|7`, `0,7` or `0 7`."""
    # Between spaces, `0,7` is one number.
    separators = "| " if share(first.text(name)[:_MANY_ROWS], r"[0-9]\s+[0-9]") else "|, "
    label, count = label_beside(first, settings, [name]), 0

    def read(chunk: Chunk) -> np.ndarray:
        nonlocal count
        lists = Spelling().items(chunk, chunk.require(name), separators)
        lengths, blank = pc.list_value_length(lists).to_numpy(), _blank_rows(chunk, settings)
        count = count or int(np.bincount(lengths[lengths > 0], minlength=1).argmax())
        whole, values = lengths == count, np.zeros((len(chunk), count))
        chunk.reject(~whole & ~blank, lambda row: f"{name} has {lengths[row]} pixels, and other rows have {count}")
        values[whole] = parse_numbers(lists.filter(whole).flatten(), "unknown").values.reshape(whole.sum(), count)
        unread: Any = np.isnan(values)
        chunk.reject(unread.any(1), lambda row: f"{name} has {lists[row][unread[row].argmax()].as_py()!r} for a pixel")
        note_columns(chunk, settings, [name, label])
        return values

    return _pixel_rows(chunks, read, lambda place: f"pixel {place + 1}", label, {}, settings.form)


def _pixel_column_rows(
    file: InputFile, first: Chunk, chunks: Iterable[Chunk], settings: ReadSettings
) -> Iterator[ExampleRows]:
    """Images from a column for each pixel."""
    form, key, label = settings.form, _id_column(first), _named_label(first, settings)
    names = [name for name in first.columns if name != key]
    are_words = first.has_header and share(pa.array(names), "[0-9]") < 0.5
    numbered = _numbered([name for name in names if name != label], form) if first.has_header else []
    if numbered:
        label = label_beside(first, settings, set(numbered))
    elif are_words and form.size is None:
        raise JaglineError(
            f"{file.name} has columns of numbers, but names such as {names[2]!r} are not those of pixels. If the rows "
            "are images, pass --size HEIGHTxWIDTH; for a table of features, use the ctr recipe"
        )
    elif label is None and flat_shape(len(names), form) is None and flat_shape(len(names) - 1, form):
        label = names[_ENDS[form.label if form.label in _ENDS else _label_end(file, names, form)]]
    elif label is None and settings.need_label:
        CLASS.require(first, remedy=_NAME_THE_LABEL)
    seen = {"label_end": "first" if label == names[0] else "last"} if label in (names[0], names[-1]) else {}
    pixels = numbered or [name for name in names if name != label]

    def read(chunk: Chunk) -> np.ndarray:
        note_columns(chunk, settings, [label], pixels=set(pixels))
        values = np.stack([chunk.numbers(chunk.require(name)) for name in pixels], 1)
        values[_blank_rows(chunk, settings)] = 0
        return values

    _pixel_shape(file.name, len(pixels), form)  # before any cell is called a bad row
    return _pixel_rows(chunks, read, pixels.__getitem__, label, seen, form)


def _pixel_rows(
    chunks: Iterable[Chunk],
    read: Callable[[Chunk], np.ndarray],
    pixel_name: Callable[[int], str],
    label: str | None,
    seen: dict[str, str],
    form: Form,
) -> Iterator[ExampleRows]:
    """Each chunk's images as bytes. `read` gives their values, [rows, pixels], and the first chunk sets the scale."""

    def problem(row: int) -> str:
        place = int(wrong[row].argmax())
        cell = "missing" if np.isnan(values[row, place]) else f"'{values[row, place]:g}'"
        return f"{pixel_name(place)} is {cell}, but this file's pixels run from 0 to {255 // scale}"

    scale = 0
    for chunk in chunks:
        values = read(chunk)
        shape, scale = _pixel_shape(chunk.file, values.shape[1], form), scale or _scale(values, form)
        wrong = ~((values >= 0) & (values * scale <= 255))
        chunk.reject(wrong.any(1), problem)
        seen |= ({"label": label} if label and chunk.has_header else {}) | ({"pixels": "0 to 1"} if scale > 1 else {})
        images = np.rint(np.where(wrong, 0, values) * scale).astype(np.uint8)
        yield chunk_rows(chunk, from_flat(images, shape, form), label, seen)


def _pixel_shape(file: str, pixels: int, form: Form) -> Shape:
    if not pixels or (shape := flat_shape(pixels, form)) is None:
        raise JaglineError(
            f"{file} has {pixels:,} pixels in a row, which make no square; check that no column is missing, or train "
            "with --size HEIGHTxWIDTH"
        )
    return shape


def _numbered(names: list[str], form: Form) -> list[str]:
    """Columns such as `pixel0` or `1x1` in the order of their numbers, if they are most columns and make an image."""
    patterns = {name: re.sub(r"[0-9]+", "#", column_key(name)) for name in names}
    ((usual, count),) = Counter(patterns.values()).most_common(1)
    if 2 * count <= len(names) or flat_shape(count, form) is None:
        return []
    alike = (name for name in names if patterns[name] == usual)
    return sorted(alike, key=lambda name: [digits.zfill(12) for digits in re.findall(r"[0-9]+", name)])


def _scale(values: np.ndarray, form: Form) -> int:
    """The factor from values to bytes: 255 if pixels run from 0 to 1. Only zeros and ones are read as in training."""
    fractions = ((values > 0) & (values < 1)).any() or form.seen.get("pixels") == "0 to 1"
    return 255 if fractions and not (values > 1).any() else 1


def _label_end(file: InputFile, names: list[str], form: Form) -> str:
    """Whether the label is the first column or the last.

    A pixel's values are spread much like its neighbour's, and a label's are not. The file is read until that shows:
    in a file sorted by label, the first rows may have 0 at both ends.
    """
    edges = np.empty((4, 0))
    for chunk in read_table(file, expected=_known_names(form), bad_rows=BadRows(skip=True)):
        worded = [end for end, place in _ENDS.items() if chunk.is_number(names[place])[1].mean() > 0.5]
        if len(worded) == 1:
            return worded[0]
        edges = np.hstack([edges, np.nan_to_num([chunk.numbers(names[place]) for place in (0, 1, -1, -2)])])
        gap = _distance(edges[0], edges[1]) - _distance(edges[2], edges[3])
        if abs(gap) > _CLEAR_GAP and (edges.shape[1] >= 20 or "label_end" not in form.seen):
            return "first" if gap > 0 else "last"
    if "label_end" in form.seen:
        return form.seen["label_end"]
    raise JaglineError(f"{file.name}: the label could be the first column or the last. {_NAME_THE_LABEL}")


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    """The Kolmogorov-Smirnov distance between two samples of one size."""
    points = np.union1d(one, other)
    below = [np.searchsorted(np.sort(sample), points, "right") for sample in (one, other)]
    return float(np.abs(below[0] - below[1]).max() / len(one))
