"""Tables of texts, of pixels, of image paths or of whole image files, and which column holds what."""

import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain, compress, takewhile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline import JaglineError
from jagline.formats import (
    ID_COLUMNS,
    MAX_ROW_ENTRIES,
    BadRows,
    Chunk,
    InputFile,
    column_key,
    input_files,
    is_typed_table,
    read_lines,
    read_table,
)
from jagline.recipes.classify._images import SUFFIX
from jagline.recipes.classify._rows import Form, ReadSettings, Rows

_PATH_AND_LABEL = re.compile(rf"(.+?{SUFFIX})(?:\s+(.*))?")
_MOST_LIST_COLUMNS = 100

ENDS = {"first": 0, "last": -1}
LABELS = ("label", "class", "target", "category", "sentiment", "labels", "y", "digit", "topic", "intent")
TEXTS = ("text", "sentence", "review", "content", "body", "message", "comment", "document", "tweet")
PIXEL_LISTS = ("pixels", "image", "img")
_IDS = (*ID_COLUMNS, "image_id", "idx", "index", "Unnamed: 0")
NAME_THE_LABEL = "Name it with --label NAME, --label first or --label last"

_FEWEST_PIXELS = 16
_CLEAR_GAP = 0.25


def read_any_table(file: InputFile, settings: ReadSettings) -> Iterator[Rows]:
    chunks = _chunks(file, settings)
    if (first := next(chunks, None)) is None:
        return
    may_be_pixels = settings.form.kind != "text" and not named_texts(first, settings)
    if may_be_pixels and (lists := pixel_list_column(first)):
        chunks = spread_out(chain([first], chunks), lists, settings)
        yield from read_pixels(file, next(chunks), chunks, settings)
    elif pictures := _picture_column(first, settings):
        for chunk in chain([first], chunks):
            yield _picture_rows(chunk, pictures, settings)
    elif may_be_pixels and holds_pixels(first):
        yield from read_pixels(file, first, chunks, settings)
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
    """The file's chunks, with a first line that only looks like a header kept as a row."""
    form = settings.form
    read = partial(
        read_table,
        file,
        expected=column_names(form),
        keep_empty_rows=not settings.need_label,
        bad_rows=settings.bad_rows,
    )
    if is_typed_table(file):
        return read()
    predicts_texts = form.kind == "text" and not settings.need_label
    if predicts_texts and _has_a_text_on_each_line(file, settings):
        return (replace(chunk, has_header=False) for chunk in read_lines(file, bad_rows=settings.bad_rows))
    first = next(read(bad_rows=BadRows(skip=True), block_bytes=1 << 16), None)
    if first is not None and first.format != "csv":
        return read()
    names = list(first.columns) if first else []
    if predicts_texts and not (first and named_texts(first, settings)) and len(names) <= 1:
        return read(header=False)
    if first and form.seen.get("header") == "no" and not usual_text(first, form):
        return read(header=False)
    is_row = first is None or any(map(_PATH_AND_LABEL.fullmatch, names))
    return read(header=False if is_row and _names_a_picture(file) else None)


def _has_a_text_on_each_line(file: InputFile, settings: ReadSettings) -> bool:
    """Commas in a .txt file without tabs are punctuation, unless a header or this command's `--columns` names them."""
    if not file.name.lower().endswith(".txt") or settings.source.options.columns:
        return False
    lines = next(read_lines(file, block_bytes=4096), None)
    if lines is not None and any("\t" in line for line in lines.text("line").to_pylist()):
        return False
    unnamed = copy(file)
    unnamed.columns = ()  # without those that the run was trained with
    with suppress(JaglineError):  # prose need not parse as a table
        for first in read_table(unnamed, expected=column_names(settings.form), bad_rows=BadRows(skip=True)):
            return first.format == "csv" and not named_texts(first, settings)
    return True


def _names_a_picture(file: InputFile) -> bool:
    lines = next(read_lines(file, block_bytes=1 << 16), None)
    return lines is not None and bool(re.search(SUFFIX, lines.text("line")[0].as_py()))


def _picture_column(chunk: Chunk, settings: ReadSettings) -> str | None:
    if settings.form.kind == "text" or len(chunk.columns) > _MOST_LIST_COLUMNS:
        return None
    if settings.form.kind is None and named_texts(chunk, settings):
        return None
    for name in chunk.columns:
        if _holds_bytes(chunk, name):
            return name
    pattern = f"{SUFFIX}$" if len(chunk.columns) > 1 else rf"{SUFFIX}(\s|$)"
    shares = {name: pc.mean(pc.match_substring_regex(chunk.text(name), pattern)).as_py() for name in chunk.columns}
    return next((name for name, share in shares.items() if share >= 0.5), None)


def _holds_bytes(chunk: Chunk, name: str) -> bool:
    return chunk.columns[name].type in (pa.binary(), pa.large_binary())


def _paths_and_labels(chunk: Chunk, name: str) -> tuple[list[str], list[str]]:
    """Lines such as `cat/a.jpeg 7` arrive as one column."""
    lines = chunk.text(chunk.require(name)).to_pylist()
    matches = [_PATH_AND_LABEL.fullmatch(line) if len(chunk.columns) == 1 else None for line in lines]
    paths = [match[1] if match else line for match, line in zip(matches, lines, strict=True)]
    return paths, [(match and match[2]) or "" for match in matches]


def _located(path: str, chunk: Chunk, settings: ReadSettings) -> str | None:
    roots = [settings.image_root] if settings.image_root else [Path(chunk.file).parent, Path()]
    # A file system may keep accents apart from their letters, as cells never do.
    spellings = [each for one in (path, unicodedata.normalize("NFD", path)) for each in (one, one.replace("\\", "/"))]
    places = (root / spelling for root in roots for spelling in spellings)
    return next((str(place) for place in places if os.path.isfile(place)), None)  # noqa: PTH113 - Path raises on a long name


def _picture_rows(chunk: Chunk, name: str, settings: ReadSettings) -> Rows:
    key, files = id_column(chunk), list[InputFile | None]()
    ids, labels, label, blank = cells(chunk, key), None, None, blank_rows(chunk, settings)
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
        others = [other for other in chunk.columns if other not in (name, key)]
        label = label_among(chunk, settings, others)
        labels = cells(chunk, label)
    note_columns(chunk, settings, [name, label, f"{name.removesuffix('.bytes')}.path"])  # as Hugging Face stores images
    return Rows(content=files, labels=labels, ids=ids, where=chunk.where, usable=chunk.usable)


def _unnamed_text(chunk: Chunk, free: list[str], settings: ReadSettings) -> str:
    """Once training has named the text's column, another stands in only if it is the one column of words."""
    if "text" not in settings.form.seen or not chunk.has_header:
        return longest_text(chunk, free)
    trained = settings.form.trained_column("text")
    with_words = [name for name in free if chunk.is_number(name)[1].any()]
    if len(with_words) != 1:
        return chunk.require(trained, remedy="It held the text in training")
    settings.source.check_columns(chunk.file, stand_ins={trained: with_words[0]})
    return with_words[0]


def _reject_totals(chunk: Chunk, texts: pa.Array, labels: list[str], classes: set[str]) -> None:
    """Keep a row of totals or units from becoming a class. `classes` gathers the labels of the rows with text."""
    empty = pc.equal(pc.utf8_trim_whitespace(texts), "").to_numpy(zero_copy_only=False)
    classes.update(compress(labels, ~empty))
    if empty.any():
        chunk.reject(
            empty & [bool(label) and label not in classes for label in labels],
            lambda row: f"the row has no text, and no row with text has its label {labels[row][:60]!r}",
        )


def _text_rows(first: Chunk, rest: Iterator[Chunk], settings: ReadSettings) -> Iterator[Rows]:
    if settings.form.kind == "images":
        raise JaglineError(f"{first.file} holds neither pixels nor image paths, and the model is for images")
    key, named = id_column(first), named_label(first, settings)
    free = [name for name in first.columns if name not in (key, named)]
    texts = named_texts(first, settings) or [_unnamed_text(first, free, settings)]
    label = label_among(first, settings, [name for name in free if name not in texts])
    seen = {"text": texts[0], "header": "yes" if first.has_header else "no"}
    if label:
        seen["label"] = label
    classes: set[str] = set()
    for chunk in chain([first], rest):
        found = [chunk.find(name) or name for name in texts]  # a JSON key may first come in a later chunk
        note_columns(chunk, settings, [*found, label])
        content = pc.binary_join_element_wise(*(pa.array(cells(chunk, name), pa.string()) for name in found), " ")
        if (labels := cells(chunk, label)) and not settings.classes_known:
            _reject_totals(chunk, content, labels, classes)
        yield Rows(
            content=content,
            labels=labels,
            ids=cells(chunk, id_column(chunk)),
            where=chunk.where,
            usable=chunk.usable,
            seen=seen,
        )
    settings.source.check_columns(chunk.file, missing=chunk.never_seen(texts))


def column_names(form: Form) -> list[str]:
    """The names by which a header is known."""
    chosen: list[str | None] = [form.trained_column("label"), form.trained_column("text")]
    chosen += (form.text or "").split(",")
    if form.label not in ENDS:
        chosen.append(form.label)
    return [*LABELS, *TEXTS, *_IDS, *PIXEL_LISTS, "path", *filter(None, chosen)]


def named_label(chunk: Chunk, settings: ReadSettings) -> str | None:
    form = settings.form
    if not (settings.need_label or chunk.has_header):  # rows to predict may lack the label, so no position is sure
        return None
    if form.label is None:
        return chunk.find(form.trained_column("label"), *LABELS) if chunk.has_header else None
    if found := chunk.find(form.label):
        return found
    if not settings.need_label:
        return None
    if form.label in ENDS:
        return list(chunk.columns)[ENDS[form.label]]
    return chunk.require(form.label, remedy=NAME_THE_LABEL)


def label_among(chunk: Chunk, settings: ReadSettings, others: list[str]) -> str | None:
    """The label, where `others` are the columns that are neither the example nor its id."""
    if not settings.need_label:
        return None
    if named := named_label(chunk, settings):
        return named
    if len(others) == 1:
        return others[0]
    if chunk.has_header:
        return chunk.require(*LABELS[:3], remedy=NAME_THE_LABEL)
    if not others:
        raise JaglineError(f"{chunk.file} has no label column; add one")
    raise JaglineError(f"{chunk.file} has no header, and any of {', '.join(others)} may be the label. {NAME_THE_LABEL}")


def id_column(chunk: Chunk) -> str | None:
    """`column_1` under a header is the nameless index that pandas writes."""
    index = ["column_1"] if "column_1" in chunk.columns and "column_2" not in chunk.columns else []
    return chunk.find(*_IDS, *index) if chunk.has_header else None


def named_texts(chunk: Chunk, settings: ReadSettings) -> list[str]:
    """The columns of `--text-column`, or else one with the training column's name or a usual one, if there is any.

    Of several columns that are joined, scoring needs only one. The others are then given as the user spelled them.
    """
    form = settings.form
    if form.text is None:
        return [found] if (found := usual_text(chunk, form)) else []
    names = [form.text] if chunk.find(form.text) else [name.strip() for name in form.text.split(",")]
    if settings.source.scoring and chunk.has_header and chunk.find(*names):
        return [chunk.find(name) or name for name in names]
    return [chunk.require(name, remedy="Correct --text-column") for name in names]


def usual_text(chunk: Chunk, form: Form) -> str | None:
    return chunk.find(form.trained_column("text"), *TEXTS) if chunk.has_header else None


def note_columns(
    chunk: Chunk, settings: ReadSettings, read: Collection[str | None], *, pixels: Collection[str] = ()
) -> None:
    """Have the columns that are not read reported. Labels and ids are expected, and `pixels` are too many to record."""
    if chunk.has_header:
        usual = set(map(column_key, (*LABELS, *_IDS)))
        names = [name for name in chunk.columns if name not in pixels]
        expected = {*read, named_label(chunk, settings), id_column(chunk)}
        expected.update(name for name in names if column_key(name) in usual)
        settings.source.note_columns(chunk.file, names, expected=expected)


def blank_rows(chunk: Chunk, settings: ReadSettings) -> np.ndarray:
    """In prediction, the rows whose cells are all empty. Each gets a black image, so that later ones do not shift."""
    return np.zeros(len(chunk), bool) if settings.need_label else chunk.empty_rows()


def longest_text(chunk: Chunk, names: list[str]) -> str:
    worded = [name for name in names if chunk.is_number(name)[1].any()]
    if not worded:
        raise JaglineError(
            f"{chunk.file} holds no text or image paths, and too few columns for pixels; pass --text-column"
        )
    return max(worded, key=lambda name: pc.sum(pc.binary_length(chunk.text(name))).as_py())


def cells(chunk: Chunk, name: str | None) -> list[str] | None:
    if name is None:
        return None
    return chunk.text(name).to_pylist() if name in chunk.columns else [""] * len(chunk)


def holds_pixels(chunk: Chunk) -> bool:
    names = list(chunk.columns)
    return len(names) >= _FEWEST_PIXELS and all(chunk.is_number(name)[0].any() for name in names[2:-2][:12])


def pixel_list_column(chunk: Chunk) -> str | None:
    """A column whose every cell is a whole image: a list, or numbers between spaces."""
    if name := chunk.find(*PIXEL_LISTS):
        fitting = pc.match_substring_regex(_spaced(chunk.text(name)[:20]), r"^[0-9.,e+-]+( [0-9.,e+-]+){3,}$")
        return name if pc.mean(fitting).as_py() >= 0.5 else None
    return None


def _spaced(lists: pa.Array) -> pa.Array:
    """`[0, 7]`, `0|7` and `0,7` as `0 7`. Between spaces, `0,7` is one number."""
    text = pc.replace_substring_regex(pc.utf8_trim(lists, "[] "), r",?[\s|]+", " ")
    return pc.if_else(pc.match_substring(text, " "), text, pc.replace_substring(text, ",", " "))


def spread_out(chunks: Iterator[Chunk], name: str, settings: ReadSettings) -> Iterator[Chunk]:
    """The chunks with a column for each pixel in place of the list, beside the id and the label."""
    count = 0
    for chunk in chunks:
        lists = pc.split_pattern(_spaced(chunk.text(chunk.require(name))), " ")
        lengths, blank = pc.list_value_length(lists).to_numpy(), blank_rows(chunk, settings)
        count = count or int(np.bincount(lengths[~blank], minlength=1).argmax()) or math.prod(settings.form.shape)
        if count > MAX_ROW_ENTRIES:
            raise JaglineError(
                f"{chunk.file}: {name} has {count:,} entries, and the limit is {MAX_ROW_ENTRIES:,}; give image files"
            )
        if blank.any():
            lists = pc.if_else(blank, pa.scalar(["0"] * count, lists.type), lists)
            lengths = np.where(blank, count, lengths)
        for row in np.flatnonzero(lengths != count).tolist():
            chunk.bad_rows.add(chunk.where(row), f"{name} has {lengths[row]} pixels, and other rows have {count}")
        key, whole = id_column(chunk), lengths == count
        label = label_among(chunk, settings, [other for other in chunk.columns if other not in (name, key)])
        note_columns(chunk, settings, [name, label])
        kept = {new: chunk.columns[old] for new, old in (("id", key), (settings.form.label or "label", label)) if old}
        columns = {new: column.filter(whole) for new, column in kept.items()}
        lists = lists.filter(whole)
        columns |= {f"pixel {place + 1}": pc.list_element(lists, place) for place in range(count)}
        if whole.any():
            yield replace(chunk, columns=columns, lines=chunk.lines[whole])


def read_pixels(file: InputFile, first: Chunk, rest: Iterator[Chunk], settings: ReadSettings) -> Iterator[Rows]:
    form, key = settings.form, id_column(first)
    names = [name for name in first.columns if name != key]
    label = named_label(first, settings)
    numbered = _numbered([name for name in names if name != label], form) if first.has_header else []
    if numbered:
        pixel_names = set(numbered)
        label = label_among(first, settings, [name for name in names if name not in pixel_names])
    elif label is None and _shape(len(names), form) is None and _shape(len(names) - 1, form):
        end = form.label if form.label in ENDS else _label_end(file, names, form)
        label = names[ENDS[end]]
    elif label is None and settings.need_label:
        first.require(*LABELS[:3], remedy=NAME_THE_LABEL)
    seen = {"label_end": "first" if label == names[0] else "last"} if label in (names[0], names[-1]) else {}
    seen |= {"label": label} if label and first.has_header else {}
    names = numbered or [name for name in names if name != label]
    if (shape := _shape(len(names), form)) is None:
        raise JaglineError(
            f"{file.name} has {len(names):,} columns of pixels, which make no square; give --size HEIGHTxWIDTH"
        )
    scale, pixel_names = None, set(names)
    for chunk in chain([first], rest):
        note_columns(chunk, settings, [label], pixels=pixel_names)
        values = np.stack([chunk.numbers(chunk.require(name)) for name in names], 1)
        values[blank_rows(chunk, settings)] = 0
        scale = scale or _scale(values, form)
        pixels = _as_bytes(chunk, names, values, scale)
        if form.interleaved:
            pixels = pixels.reshape(len(chunk), -1, shape[0]).transpose(0, 2, 1)
        yield Rows(
            content=pixels.reshape(len(chunk), *shape),
            labels=cells(chunk, label),
            ids=cells(chunk, id_column(chunk)),
            where=chunk.where,
            usable=chunk.usable,
            seen=seen | ({"pixels": "0 to 1"} if scale > 1 else {}),
        )


def _numbered(names: list[str], form: Form) -> list[str]:
    """Names such as `pixel0` or `1x1` in the order of their numbers, if they make an image and few others are there."""
    patterns = {name: re.sub(r"[0-9]+", "#", column_key(name)) for name in names}
    ((usual, count),) = Counter(patterns.values()).most_common(1)
    if 2 * count <= len(names) or _shape(count, form) is None:
        return []
    alike = (name for name in names if patterns[name] == usual)
    return sorted(alike, key=lambda name: [digits.zfill(12) for digits in re.findall(r"[0-9]+", name)])


def _shape(pixels: int, form: Form) -> tuple[int, int, int] | None:
    sizes = [*([form.size] if form.size else []), *((math.isqrt(pixels // planes),) * 2 for planes in (1, 3))]
    shapes = ((channels, height, width) for height, width in sizes for channels in (1, 3))
    return next((shape for shape in shapes if math.prod(shape) == pixels), None)


def _scale(values: np.ndarray, form: Form) -> int:
    """255 if pixels run from 0 to 1. Zeros and ones alone mean what they did in training."""
    fractions = ((values > 0) & (values < 1)).any() or form.seen.get("pixels") == "0 to 1"
    return 255 if fractions and not (values > 1).any() else 1


def _as_bytes(chunk: Chunk, names: list[str], values: np.ndarray, scale: int) -> np.ndarray:
    wrong = ~((values >= 0) & (values * scale <= 255))

    def problem(row: int) -> str:
        name = names[wrong[row].argmax()]
        return f"{name} is {chunk.text(name)[row].as_py()!r}, but this file's pixels run from 0 to {255 // scale}"

    chunk.reject(wrong.any(1), problem)
    return np.rint(np.where(wrong, 0, values) * scale).astype(np.uint8)


def _label_end(file: InputFile, names: list[str], form: Form) -> str:
    """Whether the label is the first column or the last.

    A pixel's values are spread much like its neighbour's, and a label's are not. The file is read until that shows:
    in a file sorted by label, the first rows may have 0 at both ends.
    """
    edges = np.empty((4, 0))
    for chunk in read_table(file, expected=column_names(form), bad_rows=BadRows(skip=True)):
        worded = [end for end, place in ENDS.items() if chunk.is_number(names[place])[1].mean() > 0.5]
        if len(worded) == 1:
            return worded[0]
        edges = np.hstack([edges, np.nan_to_num([chunk.numbers(names[place]) for place in (0, 1, -1, -2)])])
        gap = _distance(edges[0], edges[1]) - _distance(edges[2], edges[3])
        if abs(gap) > _CLEAR_GAP and (edges.shape[1] >= 20 or "label_end" not in form.seen):
            return "first" if gap > 0 else "last"
    if "label_end" in form.seen:
        return form.seen["label_end"]
    raise JaglineError(f"{file.name}: the label could be the first column or the last. {NAME_THE_LABEL}")


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    """The Kolmogorov-Smirnov distance between two samples of one size."""
    points = np.union1d(one, other)
    below = [np.searchsorted(np.sort(sample), points, "right") for sample in (one, other)]
    return float(np.abs(below[0] - below[1]).max() / len(one))
