"""Arrow string arrays as NumPy buffers, and back."""

import struct
import unicodedata
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

FEW_CELLS = 32  # up to this many, as when a service scores one row, plain Python is faster than calls to Arrow


def string_buffers(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The int32 offsets and the bytes of a `string` array, without a copy."""
    if not len(text):
        return np.frombuffer(bytes(4), np.int32), np.frombuffer(b"", np.uint8)
    _, offsets, data = text.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(text) + 1, 4 * text.offset)
    content = np.frombuffer(data or b"", np.uint8)
    bounds.flags.writeable = content.flags.writeable = False  # one array type, so that each kernel compiles once
    return bounds, content


def short_array(cells: list[str]) -> pa.Array:
    """A `string` array of a few cells, without the fixed cost of `pa.array`."""
    encoded = [cell.encode() for cell in cells]
    offsets = struct.pack(f"{len(cells) + 1}i", 0, *accumulate(map(len, encoded)))
    return pa.StringArray.from_buffers(len(cells), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))


def empty_to_null(text: pa.Array) -> pa.Array:
    offsets, data = string_buffers(text)
    filled = np.packbits(offsets[1:] != offsets[:-1], bitorder="little")
    return pa.StringArray.from_buffers(len(text), pa.py_buffer(offsets), pa.py_buffer(data), pa.py_buffer(filled))


def composed(text: pa.Array) -> pa.Array:
    """With each accent as part of its letter (NFC). Programs differ in that, which must not make another id."""
    data = text.buffers()[2]
    if len(text) <= FEW_CELLS and data is not None and data.size < 4096 and data.to_pybytes().isascii():
        return text
    if string_buffers(text)[1].max(initial=0) < 0xCC:  # no combining mark starts with a lower byte
        return text
    marked = pc.match_substring_regex(text, r"[\p{M}\x{1100}-\x{11FF}]")  # the range is Hangul's loose letters
    # In older releases of pyarrow, utf8_normalize takes letters apart even for NFC.
    cells = [unicodedata.normalize("NFC", cell) for cell in text.filter(marked).to_pylist()]
    return pc.replace_with_mask(text, marked, pa.array(cells, pa.string())) if cells else text


def line_ends(data: bytes) -> np.ndarray:
    """The position after each LF."""
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")).astype(np.int32)
    ends += 1
    return ends


def split_lines(data: bytes) -> pa.Array:
    """The lines of a block, each with its LF."""
    offsets = np.concatenate([[0], line_ends(data)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))


def filled_lines(data: bytes) -> tuple[pa.Array, np.ndarray]:
    """The lines of a block that are not blank, without surrounding white space, and their numbers from 0."""
    lines = split_lines(b"" if data.isspace() else data)
    numbers = np.flatnonzero(np.diff(string_buffers(lines)[0]) > 1)  # empty lines are not worth trimming
    text = pc.utf8_trim_whitespace(lines if len(numbers) == len(lines) else lines.take(numbers))
    filled = np.diff(string_buffers(text)[0]) > 0
    return (text, numbers) if filled.all() else (text.filter(filled), numbers[filled])


def shown(cell: object) -> str:
    """A cell as a message quotes it."""
    text = str(cell)
    return repr(text if len(text) <= 60 else text[:57] + "...")
