"""One column of a chunk as a field's cells: numbers, vectors, or the text of ids."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.features._kinds import ITEM_MARKS
from jagline.features._schema import Field
from jagline.formats import Chunk
from jagline.formats._cells import as_ids, parse_numbers, string_buffers

_BETWEEN = "\x01"  # which no id holds
LARGEST = float(np.finfo(np.float32).max)
_TIME_SPELLINGS = (
    (r"^(.{10})T([0-9])", r"\1 \2"),
    (r"( [0-9:.]+[-+][0-9]{2}):([0-9]{2})$", r"\1\2"),
    (r"( [0-9:.]+)(Z|\+0000)$", r"\1"),
    (r"(:[0-9]{2}(\.[0-9]*[1-9])?)\.?0*([-+][0-9]{4})?$", r"\1\3"),
    (r"( [0-9]{2}:[0-9]{2}):00([-+]|$)", r"\1\2"),
    (r" 00:00$", ""),
)


def category_ids(chunk: Chunk, name: str, field: Field, version: int) -> pa.Array:
    """Each cell's id. An empty one is missing."""
    text = pc.ascii_lower(chunk.text(name)) if field.booleans else chunk.text(name)
    if field.times:
        for pattern, replacement in _TIME_SPELLINGS:
            text = pc.replace_substring_regex(text, pattern, replacement)
    return spelled(text, version, whole_numbers=field.integer_codes)


def number_ids(numbers: np.ndarray) -> pa.Array:
    """float32 numbers as ids, so that `1,200` and `1200.0` are one, and `NA` is missing."""
    return pa.array(numbers + np.float32(0), from_pandas=True).cast(pa.string()).fill_null("")


def list_ids(chunk: Chunk, name: str, field: Field, version: int) -> pa.Array:
    """Each cell's ids, as a list. Only a history's may be empty: any other then has the missing id."""
    lists = _lists(chunk, name, field.separator) if version > 1 else chunk.lists(name, field.separator)
    lengths = lists.value_lengths().to_numpy()
    items = spelled(pc.utf8_trim(lists.flatten(), ITEM_MARKS), version)
    if version > 1:
        real = ~pc.is_in(items, pa.array(["", field.padding or ""])).to_numpy(zero_copy_only=False)
        if not real.all():
            lengths = np.bincount(np.repeat(np.arange(len(lengths)), lengths)[real], minlength=len(lengths))
            items = items.filter(real)
    if field.kind != "history" and not lengths.all():
        places = np.insert(np.arange(len(items)), np.cumsum(lengths)[lengths == 0], len(items))
        items, lengths = pa.concat_arrays([items, pa.array([""])]).take(places), np.maximum(lengths, 1)
    return as_lists(items, lengths)


def _lists(chunk: Chunk, name: str, separator: str) -> pa.Array:
    """A cell in brackets is a list as pandas or numpy prints it, whichever separator the training rows had."""
    if not pa.types.is_nested(chunk.columns[name].type):
        text = chunk.text(name)
        if pc.any(printed := pc.and_(pc.starts_with(text, "["), pc.ends_with(text, "]"))).as_py():
            gaps = (r"""['"][,\s]+['"]""", r"[,\s]+", r"[\s\pZ]+" if separator == " " else rf"\Q{separator}\E")
            quoted, bare, plain = (pc.replace_substring_regex(text, gap, _BETWEEN) for gap in gaps)
            marked = pc.if_else(printed, pc.if_else(pc.match_substring_regex(text, "['\"]"), quoted, bare), plain)
            return replace(chunk, columns={name: marked}).lists(name, _BETWEEN)
    return chunk.lists(name, separator)


def spelled(text: pa.Array, version: int, *, whole_numbers: bool = False) -> pa.Array:
    """As `as_ids`, with no-break spaces as spaces. Version 1 took accents apart, and kept `7.0` in most fields."""
    if version > 1 or whole_numbers:
        text = as_ids(text)
    if string_buffers(text)[1].max(initial=0) < 0x80:
        return text
    return pc.replace_substring(text if version > 1 else pc.utf8_normalize(text, "NFD"), "\u00a0", " ")


def vectors(chunk: Chunk, name: str, field: Field) -> pa.Array:
    """float32 lists of the field's width, with NaN for all that is missing."""
    column = chunk.columns[name]
    if pa.types.is_nested(column.type) and pa.types.is_floating(column.type.value_type):
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        values = pc.list_flatten(column).to_numpy(zero_copy_only=False)
    else:
        lists = _lists(chunk, name, field.separator)
        items = pc.utf8_trim(lists.flatten(), ITEM_MARKS)
        real = pc.not_equal(items, "").to_numpy(zero_copy_only=False)
        rows = pc.list_parent_indices(lists).to_numpy()[real]
        values, unreadable, _ = parse_numbers(items.filter(real), "point")
        lengths = np.bincount(rows, minlength=len(chunk))
        words = np.bincount(rows[unreadable], minlength=len(chunk)) > 0
        chunk.reject(words, lambda row: f"{chunk._cell(name, row)}, and a vector holds numbers alone")
    whole = lengths == field.width
    chunk.reject(
        ~whole & (lengths > 0),
        lambda row: f"{name} has {lengths[row]} numbers, and the training rows' vectors have {field.width}",
    )
    matrix = np.full((len(chunk), field.width), np.nan, np.float32)
    matrix[whole] = as_float32(values[np.repeat(whole, lengths)]).reshape(-1, field.width)
    return pa.FixedSizeListArray.from_arrays(matrix.ravel(), field.width)


def as_float32(values: np.ndarray) -> np.ndarray:
    """The one rule for numbers: each is rounded to float32, so that it is the same whichever width saved it."""
    return np.clip(values.astype(np.float64, copy=False), -LARGEST, LARGEST).astype(np.float32)


def as_lists(values: pa.Array | np.ndarray, lengths: np.ndarray) -> pa.Array:
    offsets = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=offsets[1:])
    return pa.ListArray.from_arrays(offsets, values)
