"""The compiled parser of libsvm, libffm and feed rows. Every line that it is given ends in LF."""

import numpy as np

from jagline.util._jit import kernel

LIBSVM, LIBFFM, FEED = range(3)
BLANK, GOOD, BAD_TOKEN, TOO_FEW_CELLS = range(4)
LABEL, GROUP, ITEM, FAULT = range(4)

_TAB, _LF, _SPACE, _HASH, _PLUS, _MINUS, _POINT, _ZERO, _NINE, _COLON = b"\t\n #+-.09:"
_LOWER_D, _LOWER_E, _UPPER_E, _LOWER_I, _LOWER_Q = b"deEiq"
_TENTH_OF_LARGEST, _LAST_DIGIT_OF_LARGEST = map(np.uint64, divmod(2**64 - 1, 10))
_POWERS_OF_TEN = np.array([float(f"1e{power}") for power in range(309)])


@kernel
def _read_id(data: np.ndarray, at: int) -> tuple[np.uint64, int]:
    """An unsigned 64-bit number and the position after its colon, which is -1 if there is no such thing."""
    number, start = np.uint64(0), at
    while _ZERO <= data[at] <= _NINE:
        digit = np.uint64(data[at] - _ZERO)
        if number > _TENTH_OF_LARGEST or (number == _TENTH_OF_LARGEST and digit > _LAST_DIGIT_OF_LARGEST):
            return number, -1
        number = number * np.uint64(10) + digit
        at += 1
    return number, at + 1 if at > start and data[at] == _COLON else -1


@kernel
def _read_value(data: np.ndarray, at: int) -> tuple[float, int]:
    """A finite decimal number and the position after it, which is -1 if there is none."""
    sign = -1.0 if data[at] == _MINUS else 1.0
    if data[at] == _MINUS or data[at] == _PLUS:
        at += 1
    mantissa, power, digits, in_fraction = 0, 0, 0, False
    while _ZERO <= data[at] <= _NINE or (data[at] == _POINT and not in_fraction):
        if data[at] == _POINT:
            in_fraction = True
        elif mantissa < 10**17:
            mantissa = mantissa * 10 + (int(data[at]) - _ZERO)
            power -= in_fraction
            digits += 1
        else:
            power += not in_fraction
        at += 1
    if digits and (data[at] == _LOWER_E or data[at] == _UPPER_E):
        direction = -1 if data[at + 1] == _MINUS else 1
        at += 2 if data[at + 1] == _MINUS or data[at + 1] == _PLUS else 1
        exponent, digits = 0, 0
        while _ZERO <= data[at] <= _NINE:
            exponent = min(exponent * 10 + (int(data[at]) - _ZERO), 10**9)
            digits += 1
            at += 1
        power += direction * exponent
    if mantissa == 0 or power < -308:
        value = 0.0
    elif power > 308:
        value = np.inf
    else:
        value = mantissa * _POWERS_OF_TEN[power] if power >= 0 else mantissa / _POWERS_OF_TEN[-power]
    return sign * value, at if digits and value < np.inf else -1


@kernel
def _ends_token(byte: int) -> bool:
    return byte in (_SPACE, _TAB, _LF, _HASH)


@kernel
def _token_end(data: np.ndarray, at: int) -> int:
    while not _ends_token(data[at]):
        at += 1
    return at


@kernel
def _skip_blanks(data: np.ndarray, at: int) -> int:
    while data[at] == _SPACE or data[at] == _TAB:
        at += 1
    return at


@kernel
def _read_label_and_query(data: np.ndarray, at: int, spans: np.ndarray) -> int:
    end = at
    while not _ends_token(data[end]) and data[end] != _COLON:
        end += 1
    if data[end] != _COLON:
        spans[LABEL, 0], spans[LABEL, 1] = at, end
        at = _skip_blanks(data, end)
    if data[at] == _LOWER_Q and data[at + 1] == _LOWER_I and data[at + 2] == _LOWER_D and data[at + 3] == _COLON:
        end = _token_end(data, at)
        spans[GROUP, 0], spans[GROUP, 1] = at + 4, end
        return end
    return at


@kernel
def _read_feed_cells(data: np.ndarray, at: int, spans: np.ndarray) -> int:
    """Label, an ignored number, user and document; without a label, the fourth cell is already a feature."""
    starts = np.empty(5, np.int64)
    for cell in range(4):
        starts[cell] = at
        while data[at] != _TAB and data[at] != _LF:
            at += 1
        if data[at] == _LF and cell < 3:
            return -1
        at += 1
    starts[4] = at
    after = _read_id(data, starts[3])[1]
    first = 0 if after >= 0 and _read_value(data, after)[1] == at - 1 else 1
    if first:
        spans[LABEL, 0], spans[LABEL, 1] = starts[0], starts[1] - 1
    spans[GROUP, 0], spans[GROUP, 1] = starts[first + 1], starts[first + 2] - 1
    spans[ITEM, 0], spans[ITEM, 1] = starts[first + 2], starts[first + 3] - 1
    return starts[first + 3] - 1


@kernel
def parse_rows(
    data: np.ndarray,
    dialect: int,
    status: np.ndarray,
    spans: np.ndarray,
    ends: np.ndarray,
    fields: np.ndarray,
    ids: np.ndarray,
    values: np.ndarray,
) -> None:
    """Fill, for each line, its `status`, the byte `spans` of its text cells and where its entries end."""
    at, count = 0, 0
    for line in range(len(status)):
        first_entry, start = count, at
        at = _skip_blanks(data, at)
        if data[at] != _LF and data[at] != _HASH:
            status[line] = GOOD
            if dialect == FEED:
                at = _read_feed_cells(data, start, spans[line])
            else:
                at = _read_label_and_query(data, at, spans[line])
            if at < 0:
                status[line], at = TOO_FEW_CELLS, start
        while status[line] == GOOD:
            at = _skip_blanks(data, at)
            if data[at] == _LF or data[at] == _HASH:
                break
            field, index, value, after = np.uint64(0), np.uint64(0), 0.0, at
            if dialect == LIBFFM:
                field, after = _read_id(data, after)
            if after >= 0:
                index, after = _read_id(data, after)
            if after >= 0:
                value, after = _read_value(data, after)
            if after < 0 or not _ends_token(data[after]):
                status[line], count = BAD_TOKEN, first_entry
                spans[line, FAULT, 0], spans[line, FAULT, 1] = at, _token_end(data, at)
            else:
                fields[count], ids[count], values[count] = field, index, value
                count, at = count + 1, after
        ends[line] = count
        while data[at] != _LF:
            at += 1
        at += 1
