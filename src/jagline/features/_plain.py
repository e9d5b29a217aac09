"""A short way from dicts to encoded rows, for serving, where reading column by column would take longer than the model.

It takes plain cells alone: text or whole numbers for ids, numbers for numbers, and so on. Anything else, and so every
mistake, is left to `RowReader`, whose result this must equal.
"""

import math
import re
from collections.abc import Sequence
from datetime import date
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.features import _cells
from jagline.features._encoder import Encoder
from jagline.features._kinds import ITEM_MARKS
from jagline.features._rows import MISSING_KEY
from jagline.features._schema import BUCKETED_KINDS, ID_KINDS, SPARSE_FORMATS, Field
from jagline.features._times import in_seconds, reading_of
from jagline.formats._chunk import ID_COLUMNS, column_key
from jagline.formats._keys import hash_parts
from jagline.formats._memory import json_value
from jagline.formats._times import parse_date

_NUMBERS = {float, int, type(None), np.float64, np.float32, np.int64, np.int32}
_BARE_ITEMS = re.compile(r"[\w.:/-]+(?:\n[\w.:/-]+)*")
_MOST_CHARACTERS = 1 << 20


class _NotPlain(Exception):
    pass


class PlainEncoder:
    """For dicts that have, between them, these `keys`."""

    def __init__(self, encoder: Encoder, seeds: list[int], keys: frozenset[Any]) -> None:
        self._encoder, schema = encoder, encoder.schema
        given = {column_key(str(key)): key for key in keys}
        self._keys = [given.get(column_key(field.name)) for field in schema.fields]
        self._id_key = next((given[key] for key in map(column_key, ID_COLUMNS) if key in given), None)
        self._ids = [number for number, field in enumerate(schema.fields) if field.kind in ID_KINDS]
        self._seeds = np.array([seeds[number] for number in self._ids], np.uint64)
        owners = (schema.item_of(schema.fields[n]) if schema.fields[n].kind == "history" else n for n in self._ids)
        self._missing_rows = 2 * np.fromiter(owners, np.int32)
        # A name that no key matches may still be that of a nested key, or a position.
        absent = [field.name for field, key in zip(schema.fields, self._keys, strict=True) if key is None]
        self._suits = not (
            schema.version == 1
            or schema.format in SPARSE_FORMATS
            or schema.positions[:1] == ("column_1",)
            or len(given) < len(keys)
            or any(field.times for field in schema.fields)
            or any("." in name for name in absent)
        )

    def encode(self, rows: Sequence[dict[Any, Any]]) -> pa.RecordBatch | None:
        """As `Encoder.encode` gives, or None if a cell is not plain."""
        try:
            return self._encode(rows) if self._suits else None
        except (_NotPlain, ValueError, OverflowError):
            return None

    def _encode(self, rows: Sequence[dict[Any, Any]]) -> pa.RecordBatch:
        encoder, texts, vectors = self._encoder, [], []
        table_rows: dict[int, np.ndarray] = {}
        lengths: dict[int, np.ndarray] = {}
        numbers: dict[str, np.ndarray] = {}
        for number, (field, key) in enumerate(zip(encoder.schema.fields, self._keys, strict=True)):
            cells = [row.get(key) for row in rows]
            if field.kind in BUCKETED_KINDS:
                if field.name not in numbers:
                    numbers[field.name] = _floats(cells) if field.kind == "numeric" else _seconds(cells, field)
                values = reading_of(field.kind, numbers[field.name]).astype(np.float32)
                table_rows[number] = encoder.bucket_rows(number, values)
            elif field.kind == "vector":
                vectors.append(_vectors(cells, field))
            elif field.kind != "categorical":
                lists = _lists(cells, field)
                lengths[number] = np.array(list(map(len, lists)), np.int32)
                texts.append(list(chain.from_iterable(lists)))
            elif field.name in numbers:
                texts.append(_cells.number_ids(numbers[field.name].astype(np.float32)).to_pylist())
            else:
                texts.append(
                    [text.lower() for text in _texts(cells, only_ascii=True)] if field.booleans else _texts(cells)
                )
        table_rows |= self._id_rows(texts)
        columns = encoder.joined(table_rows, lengths, np.concatenate(vectors, axis=1) if vectors else None, len(rows))
        if self._id_key is not None:
            columns["id"] = pa.array(
                [text.strip() for text in _texts([row.get(self._id_key) for row in rows], only_ascii=True)]
            )
        return pa.record_batch(columns)

    def _id_rows(self, texts: list[list[str]]) -> dict[int, np.ndarray]:
        """All the fields' ids at once."""
        text, sizes = (
            pa.array(list(chain.from_iterable(texts)), pa.string()),
            np.fromiter(map(len, texts), np.int64, len(texts)),
        )
        if text.get_total_buffer_size() > _MOST_CHARACTERS:
            raise _NotPlain
        keys = hash_parts(_cells.spelled(text, 2), sizes, self._seeds, empty=MISSING_KEY)
        rows, start, found = self._encoder.id_rows(keys, self._missing_rows.repeat(sizes)), 0, {}
        for number, size in zip(self._ids, sizes.tolist(), strict=True):
            found[number] = rows[start : (start := start + size)]
        return found


def _texts(cells: list[Any], *, only_ascii: bool = False) -> list[str]:
    kinds = set(map(type, cells))
    texts = cells if kinds <= {str} else list(map(str if kinds == {int} else _text, cells))
    if only_ascii and not all(map(str.isascii, texts)):
        raise _NotPlain
    return texts


def _text(cell: Any) -> str:
    value = cell if type(cell) is str else json_value(cell)
    if isinstance(value, (str, int)):
        return str(value).lower() if isinstance(value, bool) else str(value)
    if value is not None:
        raise _NotPlain
    return ""


def _floats(cells: list[Any]) -> np.ndarray:
    if not _NUMBERS.issuperset(map(type, cells)):
        raise _NotPlain
    values = np.array(cells, np.float64)
    if np.fmax.reduce(np.abs(values), initial=0) > _cells.LARGEST:
        raise _NotPlain
    return values


def _seconds(cells: list[Any], field: Field) -> np.ndarray:
    if field.time_format is None and _NUMBERS.issuperset(map(type, cells)):
        if np.float32 in map(type, cells):  # too coarse for a time, whose shortest text is what counts
            raise _NotPlain
        return in_seconds(_floats(cells))
    seconds = np.full(len(cells), np.nan)
    for row, text in enumerate(str(cell) if isinstance(cell, date) else _text(cell) for cell in cells):
        if text:
            seconds[row] = parse_date(text, field.time_format) if field.time_format or text[4:5] == "-" else math.nan
            if math.isnan(seconds[row]):
                raise _NotPlain
    return in_seconds(seconds)


def _vectors(cells: list[Any], field: Field) -> np.ndarray:
    lists = [
        [None] * field.width if cell is None else cell.tolist() if isinstance(cell, np.ndarray) else cell
        for cell in cells
    ]
    if any(type(each) is not list or len(each) != field.width for each in lists):
        raise _NotPlain
    values = _floats(list(chain.from_iterable(lists))).reshape(len(cells), -1)
    if (np.isnan(values).any(1) != [cell is None for cell in cells]).any():
        raise _NotPlain
    return values.astype(np.float32)


def _lists(cells: list[Any], field: Field) -> list[list[str]]:
    """Most columns have nothing to trim or drop, which one search shows."""
    if field.padding is None and set(map(type, cells)) == {str}:
        lists = [cell.split(field.separator) for cell in cells]
        if _BARE_ITEMS.fullmatch("\n".join(chain.from_iterable(lists))) and "\n" not in "".join(cells):
            return lists
    return [_items(cell, field) for cell in cells]


def _items(cell: Any, field: Field) -> list[str]:
    """Only a history may be empty: any other list then has the missing id."""
    if type(cell) is str and "[" not in cell:
        texts = cell.split(None if field.separator == " " else field.separator)
    elif cell is None or type(cell) is list:
        texts = _texts(cell or [])
    else:
        raise _NotPlain
    items = [item for text in texts if (item := text.strip().strip(ITEM_MARKS)) and item != field.padding]
    if not all(item.isprintable() and not (field.padding and "." in item) for item in items):
        raise _NotPlain
    return items or ([] if field.kind == "history" else [""])
