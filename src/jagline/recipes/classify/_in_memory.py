"""Rows in memory, whose images may be arrays, Pillow images or the bytes of a file."""

import io
import math
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.formats import InputFile, MemoryRows, read_table
from jagline.formats._chunk import column_key
from jagline.recipes.classify._columns import PIXEL_LISTS, cells, id_column, label_among, note_columns
from jagline.recipes.classify._pictures import UnreadableImage, decoded, reshaped
from jagline.recipes.classify._rows import Form, ReadSettings, Rows
from jagline.recipes.classify._tables import read_any_table

_FEWEST_PIXELS = 16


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
