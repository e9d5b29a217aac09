"""Tables with a column for each pixel, or a list of them in one column."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline import JaglineError
from jagline.formats import BadRows, Chunk, InputFile, read_table
from jagline.formats._chunk import column_key
from jagline.formats._input_file import MAX_ROW_ENTRIES
from jagline.recipes.classify._columns import (
    ENDS,
    LABELS,
    NAME_THE_LABEL,
    PIXEL_LISTS,
    blank_rows,
    cells,
    column_names,
    id_column,
    label_among,
    named_label,
    note_columns,
)
from jagline.recipes.classify._rows import Form, ReadSettings, Rows

_FEWEST_PIXELS = 16
_CLEAR_GAP = 0.25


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
