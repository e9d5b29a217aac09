"""JSON Lines, and a JSON array of objects, as columns of strings or of lists of strings.

Numbers keep their text. pyarrow's JSON reader is not used, since it turns integers above 2^63 into floats and refuses
a column that holds both numbers and text.
"""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.formats._arrow import unwrapped_list
from jagline.formats._cells import FEW_CELLS, filled_lines, short_array
from jagline.formats._chunk import BadRows, Chunk, column_key
from jagline.formats._input_file import MAX_COLUMNS, MAX_NESTING, MAX_ROW_ENTRIES, InputFile, blocks
from jagline.util._errors import JaglineError

_ARRAY_ROWS = 16_384
_CHUNK_ROWS = 65_536
_CHUNK_CELLS = 6_000_000  # rows times keys, which is far more than the file's size suggests where rows share few keys
_SPARSE_RATIO = 10
_ENOUGH_FAULTS = 1000  # to know that a file is no JSON Lines, without reading on
TOO_DEEP = f"values are nested deeper than the limit of {MAX_NESTING}"
_decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str).decode


def parse_json(text: str, where: str) -> Any:
    """JSON that is no table, within the limits on nesting and entries. Numbers stay text, as in a table.

    Args:
        where: The file or the row, for messages.
    """
    try:
        return _check_limits(_decode(text), MAX_NESTING)
    except (ValueError, RecursionError) as error:
        line = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise JaglineError(f"{where}{line}: {_problem(error)}; correct it, or export it again") from None


def _check_limits(value: Any, levels: int) -> Any:
    if isinstance(value, str):
        return value if value.isascii() else unicodedata.normalize("NFC", _as_text(value))
    if not isinstance(value, (dict, list)):
        return value
    if not levels:
        raise ValueError(TOO_DEEP)
    if isinstance(value, dict):
        return {_check_limits(key, 0): _check_limits(item, levels - 1) for key, item in value.items()}
    if len(value) > MAX_ROW_ENTRIES:
        raise ValueError(f"a list has {len(value):,} entries, and the limit is {MAX_ROW_ENTRIES:,}")
    return [_check_limits(item, levels - 1) for item in value]


def read_json_lines(file: InputFile, bad_rows: BadRows, block_bytes: int) -> Iterator[Chunk]:
    order: dict[str, str] = {}
    for block in blocks(file, block_bytes):
        rows, lines, faults = [], [], []
        text, numbers = filled_lines(block.data)
        kept = pc.not_equal(text, ",").to_numpy(zero_copy_only=False)
        numbers = numbers[kept] + block.first_line
        for number, line in zip(numbers.tolist(), text.filter(kept).to_numpy(zero_copy_only=False), strict=True):
            try:
                may_nest = line.count("{") > 1 or line.count("[") > MAX_NESTING
                rows.append(flat_row(_decode(line.removesuffix(",")), may_nest=may_nest))
                lines.append(number)
            except (ValueError, RecursionError) as error:
                faults.append((number, _problem(error)))
                if not bad_rows.skip and len(faults) > len(rows) + _ENOUGH_FAULTS:
                    break
        for number, problem in faults:
            bad_rows.add(f"{file.name}, line {number}", problem, most_rows=len(faults) > len(rows))
        yield from object_chunks(file.name, rows, lines, "line", bad_rows, order)


def read_json_array(file: InputFile, bad_rows: BadRows) -> Iterator[Chunk]:
    try:
        values = _decode(file.read_text())
    except (ValueError, RecursionError) as error:
        raise JaglineError(
            f"{file.name}, line {getattr(error, 'lineno', 1)}: {_problem(error)}; "
            "a JSON table is one object on each line, or one array of objects"
        ) from None
    order: dict[str, str] = {}
    for start in range(0, len(values), _ARRAY_ROWS):
        rows, numbers, faults = [], [], []
        for number, value in enumerate(values[start : start + _ARRAY_ROWS], start + 1):
            try:
                rows.append(flat_row(value, may_nest=True))
                numbers.append(number)
            except ValueError as error:
                faults.append((number, _problem(error)))
        for number, problem in faults:
            bad_rows.add(f"{file.name}, row {number}", problem, most_rows=len(faults) > len(rows))
        yield from object_chunks(file.name, rows, numbers, "row", bad_rows, order)


def _problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"this is not valid JSON ({error.msg}: column {error.colno})"
    return TOO_DEEP if isinstance(error, RecursionError) else str(error)


def flat_row(value: Any, *, may_nest: bool) -> dict[str, Any]:
    """An object with inner objects spread into keys such as `user.age`. Any other value raises ValueError."""
    if not isinstance(value, dict):
        raise ValueError("a row must be a JSON object, in braces")
    if not may_nest:
        return value
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        children = chain.from_iterable(item.values() if isinstance(item, dict) else item for item in level)
        if not (level := [child for child in children if isinstance(child, (dict, list))]):
            return dict(_flattened(value, ""))
    raise ValueError(TOO_DEEP)


def _flattened(row: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        if not isinstance(value, dict):
            yield prefix + key, value
        elif (items := unwrapped_list(value)) is not None:
            yield prefix + key, items
        else:
            yield from _flattened(value, f"{prefix}{key}.")


def object_chunks(
    name: str,
    rows: list[dict[str, Any]],
    numbers: Sequence[int],
    unit: Literal["line", "row"],
    bad_rows: BadRows,
    order: dict[str, str],
) -> Iterator[Chunk]:
    """Flat JSON objects as chunks. `order` has the latest spelling of each of the file's columns, and is updated."""
    keys = _keys_by_column(name, rows)
    if len(order) < MAX_COLUMNS:
        order.update({column_key(column): column for column in keys})
    step = min(_CHUNK_CELLS // max(len(keys), 1), _CHUNK_ROWS)
    for start in range(0, len(rows), step):
        columns, lines = _Columns(rows[start : start + step], keys), np.array(numbers[start : start + step])
        yield Chunk(
            file=name,
            format="jsonl",
            columns=columns,
            lines=lines,
            unit=unit,
            bad_rows=bad_rows,
            key_order=list(order.values()),
        )


def _keys_by_column(name: str, rows: list[dict[str, Any]]) -> dict[str, list[str]]:
    """Each column's keys. It has several where rows spell its name in different ways."""
    keys = dict.fromkeys(chain.from_iterable(rows))
    if len(keys) > MAX_COLUMNS:
        raise JaglineError(f"{name} has over {MAX_COLUMNS:,} different keys, which is the limit on columns")
    first: dict[str, str] = {}
    known = {key: first.setdefault(column_key(key), key) for key in keys}
    respelled = {key for key in keys if known[key] != key}
    # Two spellings within one row are two columns.
    apart = {key for row in rows for key in respelled.intersection(row) if known[key] in row} if respelled else set()
    columns: dict[str, list[str]] = {}
    for key in keys:
        columns.setdefault(key if key in apart else known[key], []).append(key)
    return {_as_text(column): spellings for column, spellings in columns.items()}


class _Columns(Mapping[str, pa.Array]):
    """Columns that are built when they are first asked for, so that keys which no one reads cost nothing."""

    def __init__(self, rows: list[dict[str, Any]], keys: dict[str, list[str]]) -> None:
        self._rows = rows
        self._keys = keys
        self._built: dict[str, pa.Array] = {}

    def __getitem__(self, name: str) -> pa.Array:
        if name not in self._built:
            self._built[name] = self._build(self._keys[name])
        return self._built[name]

    def __contains__(self, name: object) -> bool:
        return name in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    @property
    def in_every_row(self) -> list[str]:
        if min(map(len, self._rows)) == len(self._keys):
            return list(self._keys)
        counts = Counter(chain.from_iterable(self._rows))
        return [name for name, keys in self._keys.items() if sum(counts[key] for key in keys) == len(self._rows)]

    def _build(self, keys: list[str]) -> pa.Array:
        if self._rows_by_key is None:
            return _column(_values(self._rows, keys))
        numbers = sorted({number for key in keys for number in self._rows_by_key.get(key, ())})
        places = np.full(len(self._rows), len(numbers))  # of the empty row that is added at the end
        places[numbers] = np.arange(len(numbers))
        return _column(_values([*(self._rows[number] for number in numbers), {}], keys)).take(places)

    @cached_property
    def _rows_by_key(self) -> dict[str, list[int]] | None:
        """The numbers of the rows that hold each key. None unless most cells are empty, when it saves time."""
        if _SPARSE_RATIO * sum(map(len, self._rows)) > len(self._rows) * len(self._keys):
            return None
        found: dict[str, list[int]] = {}
        for number, row in enumerate(self._rows):
            for key in row:
                found.setdefault(key, []).append(number)
        return found


def _values(rows: list[dict[str, Any]], keys: list[str]) -> list[Any]:
    first, *others = keys
    values = [row.get(first) for row in rows]
    for key in others:
        values = [old if (new := row.get(key)) is None else new for old, row in zip(values, rows, strict=True)]
    return values


def _column(values: list[Any]) -> pa.Array:
    kinds = set(map(type, values))
    if list in kinds:
        lists = list(map(_as_list, values))
        offsets = np.cumsum([0, *map(len, lists)], dtype=np.int32)
        return pa.ListArray.from_arrays(offsets, _strings(list(chain.from_iterable(lists))))
    return _strings(values)


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _strings(values: list[Any]) -> pa.Array:
    if len(values) <= FEW_CELLS:
        return short_array([_as_text(value).strip() for value in values])
    with suppress(pa.ArrowException, UnicodeError):
        return pc.utf8_trim_whitespace(pa.array(values, pa.string()).fill_null(""))
    return pc.utf8_trim_whitespace(pa.array(map(_as_text, values), pa.string()))


def _as_text(value: Any) -> str:
    """A JSON value as a cell. A nested value stays JSON, and half a surrogate pair stays an escape."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
