"""Separated text without quotes to columns, which is the bulk of a large log.

pyarrow's CSV reader could do this, but packing Criteo-like lines (benchmarks/packing.py) then takes more processor
time than pandas needs to read and factorize them, and about twice as much as with this kernel.
"""

import numpy as np
import pyarrow as pa

from jagline.util._jit import byte_mask, copy_bytes, kernel, lowest_bit, pointer

_NEWLINE = ord("\n")
_WINDOW = 64  # the bytes that `byte_mask` looks at
_SHORT = 16  # a cell up to this size is copied as this many bytes, so that no branch depends on its size
_TILE_ROWS = 64  # turned into columns together, while they are in the cache


def split_cells(data: bytes, lines: int, separator: str, width: int) -> list[pa.Array] | None:
    """`data` is that many whole lines, and the separator is ASCII. None unless each line has `width` cells."""
    if len(data) < lines * width:
        return None
    text, starts = np.frombuffer(data, np.uint8), np.empty(lines * width + 1 + _WINDOW, np.int32)
    if _find_cells(text, ord(separator), starts) != lines * width:
        return None
    if (text[starts[width : lines * width + 1 : width] - 1] != _NEWLINE).any():
        return None
    offsets, cells, places = _as_columns(text, starts, lines, width)
    return [
        pa.StringArray.from_buffers(lines, pa.py_buffer(ends), pa.py_buffer(cells[place : place + ends[-1]]))
        for ends, place in zip(offsets, places.tolist(), strict=False)
    ]


@kernel
def _find_cells(text: np.ndarray, separator: int, starts: np.ndarray) -> int:
    """Fill `starts` with where each cell starts, then the text's end. Returns the cells' number, or -1 if too many."""
    address, out, count = np.int64(text.ctypes.data), pointer(np.int64(starts.ctypes.data), np.int32), 0
    out[0] = 0
    for window in range(0, len(text), _WINDOW):
        if count + _WINDOW >= len(starts):
            return -1
        if len(text) - window >= _WINDOW:
            marks = byte_mask(address + window, separator) | byte_mask(address + window, _NEWLINE)
        else:
            marks = np.uint64(0)
            for at in range(window, len(text)):
                marks |= np.uint64(text[at] == separator or text[at] == _NEWLINE) << np.uint64(at - window)
        while marks:
            count += 1
            out[count] = window + lowest_bit(marks) + 1
            marks &= marks - np.uint64(1)
    return count


@kernel
def _as_columns(text: np.ndarray, starts: np.ndarray, lines: int, width: int) -> tuple[np.ndarray, ...]:
    """Each column's offsets, the bytes of all columns, and where each column's begin."""
    start, sizes = pointer(np.int64(starts.ctypes.data), np.int32), np.zeros(width + 1, np.int32)
    for row in range(lines):
        for column in range(width):
            sizes[column + 1] += start[row * width + column + 1] - start[row * width + column] - 1
    places = np.full(width + 1, _SHORT, np.int64)
    for column in range(width):  # not `np.cumsum`, with which loading the cached kernel imports SciPy
        places[column + 1] += places[column] + sizes[column + 1]
    offsets, cells = np.empty((width, lines + 1), np.int32), np.empty(places[-1], np.uint8)
    offsets[:, 0] = 0
    source, last_whole = np.int64(text.ctypes.data), len(text) - _SHORT
    for first in range(0, lines, _TILE_ROWS):
        for column in range(width):
            ends = pointer(np.int64(offsets.ctypes.data) + column * offsets.strides[0], np.int32)
            target, done = np.int64(cells.ctypes.data) + places[column], np.int64(ends[first])
            for row in range(first, min(first + _TILE_ROWS, lines)):
                at = start[row * width + column]
                size = start[row * width + column + 1] - at - 1
                if size <= _SHORT and at <= last_whole:
                    copy_bytes(target + done, source + at, _SHORT)
                else:
                    copy_bytes(target + done, source + at, size)
                done += size
                ends[row + 1] = done
    return offsets, cells, places
