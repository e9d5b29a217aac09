"""Cells as Arrow strings: their buffers, their lines, and the numbers that they spell."""

import re
import struct
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.util._jit import kernel, word_at

TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
BYTES_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())
_CACHED = 1 << 18  # bytes whose mask stays in the cache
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


def bytes_of(text: pa.Array) -> np.ndarray:
    """The bytes of a `string` array's own cells, which may be a slice of its buffer."""
    offsets, data = string_buffers(text)
    return data[offsets[0] : offsets[-1]]


def short_array(cells: list[str]) -> pa.Array:
    """A `string` array of a few cells, without the fixed cost of `pa.array`."""
    encoded = [cell.encode() for cell in cells]
    offsets = struct.pack(f"{len(cells) + 1}i", 0, *accumulate(map(len, encoded)))
    return pa.StringArray.from_buffers(len(cells), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))


def empty_to_null(text: pa.Array) -> pa.Array:
    offsets, data = string_buffers(text)
    filled = np.packbits(offsets[1:] != offsets[:-1], bitorder="little")
    return pa.StringArray.from_buffers(len(text), pa.py_buffer(offsets), pa.py_buffer(data), pa.py_buffer(filled))


def null_to_empty(text: pa.Array) -> pa.Array:
    """`fill_null("")`, without its copy where the nulls have no bytes, as is usual."""
    if not text.null_count:
        return text
    offsets, data = string_buffers(text)
    if (text.is_null().to_numpy(zero_copy_only=False) & (offsets[1:] != offsets[:-1])).any():
        return text.fill_null("")
    return pa.StringArray.from_buffers(len(text), pa.py_buffer(offsets), pa.py_buffer(data))


def composed(text: pa.Array) -> pa.Array:
    """The text with each accent joined to its letter (NFC), so that one id has one spelling in every program."""
    data = text.buffers()[2]
    if len(text) <= FEW_CELLS and data is not None and data.size < 4096 and data.to_pybytes().isascii():
        return text
    if bytes_of(text).max(initial=0) < 0xCC:  # no combining mark starts with a lower byte
        return text
    marked = pc.match_substring_regex(text, r"[\p{M}\x{1100}-\x{11FF}]")  # the range is Hangul's loose letters
    # In older releases of pyarrow, utf8_normalize takes letters apart even for NFC.
    cells = [unicodedata.normalize("NFC", cell) for cell in text.filter(marked).to_pylist()]
    return pc.replace_with_mask(text, marked, pa.array(cells, pa.string())) if cells else text


def as_ids(text: pa.Array) -> pa.Array:
    """Strings as ids: trimmed, in Unicode NFC, and with `7` for the `7.0` that pandas writes once an id is missing."""
    data = bytes_of(text := composed(trimmed(text)))
    if (points := data[:-1] == ord(".")).any() and (points & (data[1:] == ord("0"))).any():
        text = pc.replace_substring_regex(text, r"^(-?[0-9]+)\.0+$", r"\1")
    return text


def trimmed(text: pa.Array) -> pa.Array:
    """Without the white space around each cell. Most columns have none, which a look at their bytes shows."""
    offsets, data = string_buffers(text)
    signed = data.view(np.int8)  # in which white space and all that is not ASCII lie below "!"
    if (lowest := signed[offsets[0] : offsets[-1]].min(initial=0x7F)) > ord(" "):
        return text
    if lowest >= 0 and min(signed.take(ends, mode="clip").min() for ends in (offsets[:-1], offsets[1:] - 1)) > ord(" "):
        return text
    return pc.utf8_trim_whitespace(text)


def line_count(data: bytes) -> int:
    text = np.frombuffer(data, np.uint8)
    return sum(int(np.count_nonzero(text[at : at + _CACHED] == ord("\n"))) for at in range(0, len(text), _CACHED))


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


# --- Numbers, as people and spreadsheets write them.

# What a column's first rows show about its decimal mark. A "likely" one is taken from the rest of the file. With
# "unsure" even 1.234 could be a thousand and more.
Mark = Literal["point", "comma", "likely point", "likely comma", "unknown", "unsure"]

MISSING = ("", "na", "n/a", "nan", "null", "none", "<na>", "#n/a", "\\n", "\\\\n", "-", "?")

_CELLS_TRIED = 100
_MINUS = ord("-")
_ZEROS, _ABOVE_NINE, _HIGH_BITS = (np.uint64(0x0101010101010101 * byte) for byte in (ord("0"), 0x80 - 10, 0x80))
_EMPTY_AS_NAN = np.array([0.0, np.nan])
_EXPONENT = r"([eE][-+]?[0-9]+)?"
_PLAIN = rf"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+){_EXPONENT}|inf|infinity)"
_GROUPED = r"[-+]?[1-9][0-9]{{0,2}}({0}[0-9]{{3}})+"
_EITHER = r"[-+]?[1-9][0-9]{{0,2}}{0}[0-9]{{3}}"  # such as 1,234, whose mark may be a decimal or a thousands mark
_WITH_POINT = _GROUPED.format(",") + r"(\.[0-9]*)?"
_WITH_COMMA = "(" + _GROUPED.format(r"\.") + rf"(,[0-9]*)?|[-+]?[0-9]*,[0-9]+{_EXPONENT})"
_SPACED = _GROUPED.format("[ '\u00a0\u202f\u2019]") + r"([.,][0-9]*)?"

_PLAIN_NUMBER = re.compile(_PLAIN)
_NUMBER = re.compile(f"{_PLAIN}|{_WITH_POINT}|{_WITH_COMMA}|{_SPACED}")
_NOT_EITHER = f"(?m)^(?!{_EITHER.format('[.,]')}$)"
_SHOWS_POINT = re.compile(rf"{_NOT_EITHER}([-+]?[0-9]*\.[0-9]+{_EXPONENT}|{_WITH_POINT})$")
_SHOWS_COMMA = re.compile(rf"{_NOT_EITHER}{_WITH_COMMA}$")
_WHOLE, _ROUND_THOUSANDS = re.compile(r"(?m)^-?[1-9][0-9]*$"), re.compile(r"(?m)^-?[1-9][0-9]{0,2}\.[0-9]{2}0$")

# By whether a column shows a decimal point, and a decimal comma.
_MARK_SHOWN: dict[tuple[bool, bool], Mark] = {(True, False): "point", (False, True): "comma", (True, True): "unknown"}


class Numbers(NamedTuple):
    values: np.ndarray
    unreadable: np.ndarray
    ambiguous: np.ndarray


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def decimal_marks(columns: Iterable[Sequence[str]], separator: str) -> list[Mark]:
    """Each column's decimal mark, from its first cells, else from the other columns and the separator."""
    marked = (cells if "." in (text := "".join(cells)) or "," in text else () for cells in columns)  # others show none
    texts = ["\n".join(cell for cell in cells if len(cell) < 40) for cells in marked]
    commas = [bool(_SHOWS_COMMA.search(text)) for text in texts]
    points = [bool(_SHOWS_POINT.search(text)) for text in texts]
    otherwise: Mark = "unknown"
    if separator == ";" and any(commas) and not any(points):
        otherwise = "likely comma"
    elif (separator == "," or any(points)) and not any(commas):
        otherwise = "likely point"
    elif separator == ";" or (any(commas) and not any(points) and separator != ","):
        otherwise = "unsure"
    elif any(_ROUND_THOUSANDS.search(text) and _WHOLE.search(text) for text in texts if "." in text):
        otherwise = "unsure"  # whatever writes 17 without decimals does not write 1.5 as 1.500
    return [_MARK_SHOWN.get(shown, otherwise) for shown in zip(points, commas, strict=True)]


def parse_numbers(text: pa.Array, mark: Mark) -> Numbers:
    """float64 values, with NaN for a missing, unreadable or ambiguous cell. Each cell is read on its own."""
    nowhere, is_point_decimal = np.zeros(len(text), bool), mark.endswith(("point", "unknown"))
    if len(text) <= FEW_CELLS and is_point_decimal:
        cells = text.to_pylist()
        if all(not cell or _PLAIN_NUMBER.fullmatch(cell) for cell in cells):
            return Numbers(np.array([float(cell or "nan") for cell in cells]), nowhere, nowhere)
    if _read_integers(*string_buffers(text), values := np.empty(len(text))):
        return Numbers(values, nowhere, nowhere)
    if is_point_decimal:
        with suppress(pa.ArrowInvalid):
            _floats(empty_to_null(text[:_CELLS_TRIED]))  # a cast goes on after a word, and each word is slow
            return Numbers(_floats(empty_to_null(text)), nowhere, nowhere)

    distinct = text.dictionary_encode("encode")  # the patterns below are slow, so each is tried once on equal cells
    places = distinct.indices.to_numpy()
    return Numbers(*(each.take(places) for each in _parse_written(distinct.dictionary, mark)))


def has_either_point(text: pa.Array) -> np.ndarray:
    """True for cells such as 1.234, whose point may be a decimal or a thousands mark."""
    return _matches(text, _EITHER.format(r"\."))


def _parse_written(text: pa.Array, mark: Mark) -> Numbers:
    """Numbers with any marks, among words."""
    text = pc.replace_substring(pc.ascii_lower(text), "\u2212", "-")
    text = _remove_where(text, _matches(text, _SPACED), "[ '\u00a0\u202f\u2019]")
    either_comma, either_point = _matches(text, _EITHER.format(",")), has_either_point(text)
    with_comma = _matches(text, _WITH_COMMA)
    if not mark.endswith("comma"):
        with_comma &= ~(either_comma | either_point)
    ambiguous = (either_comma & (mark in ("unknown", "unsure"))) | (either_point & (mark == "unsure"))
    text = pc.if_else(with_comma, pc.replace_substring(pc.replace_substring(text, ".", ""), ",", "."), text)
    text = _remove_where(text, _matches(text, _WITH_POINT), ",")
    readable = _matches(text, _PLAIN)
    missing = pc.is_in(text, pa.array(MISSING)).to_numpy(zero_copy_only=False)
    values = _floats(pc.if_else(readable & ~ambiguous, text, pa.scalar(None, pa.string())))
    return Numbers(values, ~(readable | missing), ambiguous)


@kernel
def _read_integers(offsets: np.ndarray, data: np.ndarray, values: np.ndarray) -> bool:
    """Parse short integers, the bulk of a click log, many times faster than a cast. Returns False at any other cell.

    A cell's eight or fewer digits are checked and added up within one word, so no branch depends on their number.
    """
    address = np.int64(data.ctypes.data)
    for row in range(len(values)):
        start, size = int(offsets[row]), int(offsets[row + 1] - offsets[row])
        word = word_at(address, start, len(data))
        negative = np.int64((size > 1) & (word & np.uint64(0xFF) == _MINUS))
        half_gap = np.uint64(4 * (8 - min(size, 8) + negative))  # a shift by all 64 bits at once is undefined
        digits = ((word ^ _ZEROS) >> np.uint64(8 * negative)) << half_gap << half_gap
        if size > 8 or (digits | (digits + _ABOVE_NINE)) & _HIGH_BITS:
            return False
        pairs = (digits * np.uint64(10) + (digits >> np.uint64(8))) & np.uint64(0x00FF00FF00FF00FF)
        fours = (pairs * np.uint64(100) + (pairs >> np.uint64(16))) & np.uint64(0x0000FFFF0000FFFF)
        number = np.int64((fours * np.uint64(10_000) + (fours >> np.uint64(32))) & np.uint64(0xFFFFFFFF))
        values[row] = number * (1 - 2 * negative) + _EMPTY_AS_NAN[np.uint64(size == 0)]
    return True


def _floats(text: pa.Array) -> np.ndarray:
    return text.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _matches(text: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, f"^({pattern})$").to_numpy(zero_copy_only=False)


def _remove_where(text: pa.Array, where: np.ndarray, pattern: str) -> pa.Array:
    return pc.if_else(where, pc.replace_substring_regex(text, pattern, ""), text) if where.any() else text
