"""Rows of a file that know where they came from, and what happens to the bad ones."""

import re
import shlex
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.formats._cells import (
    BYTES_TYPES,
    Mark,
    Numbers,
    composed,
    has_either_point,
    is_number,
    null_to_empty,
    parse_numbers,
    shown,
    trimmed,
)
from jagline.formats._input_file import MAX_ROW_ENTRIES
from jagline.util._errors import JaglineError, choices
from jagline.util._messages import say

TYPE_SUFFIX = re.compile(r"(?<=.):(token|float)(?P<is_list>_seq)?$")
ADVICE_TO_SKIP = "Correct the file, or pass --skip-bad-rows to leave such rows out"
_EXAMPLES_KEPT = 5
_POSITION = re.compile(r"column([1-9][0-9]{0,8})")
FLAG_PAIRS = (("false", "true"), ("f", "t"), ("no", "yes"), ("n", "y"))
NO, YES = zip(*FLAG_PAIRS, strict=True)


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    """A column's name as it is compared: `User ID`, `user_id`, `userId` and RecBole's `user_id:token` are one."""
    name = TYPE_SUFFIX.sub("", name)
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


class BadRows:
    """Raises at the first bad row or, with `skip`, counts bad rows and keeps where the first few were."""

    def __init__(self, *, skip: bool = False) -> None:
        self.skip = skip
        self._has_option = True  # the command has --skip-bad-rows, so it may be advised
        self.count = 0
        self.examples: list[str] = []
        self._lines: dict[str, set[int]] = {}  # with `_keeps_lines`, those of the rejected rows, by file
        self._keeps_lines = False

    def add(self, where: str, problem: str, *, most_rows: bool = False, skippable: bool = True) -> None:
        """Report a bad row by its place and its fault.

        The error does not advise skipping if `most_rows` are bad. Nor does it without `skippable`, which is for good
        rows under a wrong option: `problem` then gives the remedy.
        """
        if not self.skip:
            if not (skippable and self._has_option):
                raise JaglineError(f"{where}: {problem}")
            advice = ADVICE_TO_SKIP
            if most_rows:
                advice = "Check the input and the options, since skipping such rows would leave few or none"
            raise JaglineError(f"{where}: {problem}. {advice}")
        self.count += 1
        if len(self.examples) < _EXAMPLES_KEPT:
            self.examples.append(f"{where}: {problem}")

    def _merge(self, count: int, examples: list[str]) -> None:
        """Add the bad rows of a later part of the input."""
        self.count, self.examples = self.count + count, (self.examples + examples)[:_EXAMPLES_KEPT]

    def report(self) -> None:
        """Tell the user how many rows were skipped, and where."""
        if self.count:
            more = [f"and {self.count - len(self.examples):,} more"] if self.count > len(self.examples) else []
            heading = "skipped 1 bad row:" if self.count == 1 else f"skipped {self.count:,} bad rows:"
            say("\n  ".join([heading, *self.examples, *more]))


@dataclass(kw_only=True, eq=False)
class Chunk:
    """Consecutive rows of one file.

    The methods that convert a column report cells that they cannot read to `bad_rows`. Where that skips, the row
    stays in the chunk and is cleared in `usable`, so that all columns keep one length: filter by it at the end.
    """

    file: str
    format: Literal["csv", "jsonl", "parquet", "arrow", "hdf5", "lines", "libsvm", "libffm", "feed"]
    """TSV and other separated text is `csv`. Chunks of one `jsonl` file can differ in their columns."""
    columns: Mapping[str, pa.Array]
    lines: np.ndarray
    """Where each row starts in the file, from 1, counted in `unit`."""
    bad_rows: BadRows
    unit: Literal["line", "row"] = "line"
    has_header: bool = True
    """Without one, the columns are named `column_1`, `column_2` and so on."""
    decimal_marks: Mapping[str, Mark] = field(default_factory=dict, repr=False)
    key_order: Sequence[str] = field(default=(), repr=False)
    """A JSON file's keys in the order of their first use, so that a position means one key in all its chunks."""

    def __len__(self) -> int:
        return len(self.lines)

    @cached_property
    def usable(self) -> np.ndarray:
        """False for each row that has been rejected."""
        return np.ones(len(self), bool)

    @property
    def has_optional_keys(self) -> bool:
        """Whether rows may leave out keys, as in JSON and dicts. A column that the chunk lacks is then empty."""
        return self.format == "jsonl"

    def never_seen(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that no row of the file has had so far. Ask the last chunk to learn what no row has."""
        seen = set(map(column_key, self.key_order))
        return [name for name in names if column_key(name) not in seen and self.find(name) is None]

    def empty_rows(self) -> np.ndarray:
        """True for each row whose cells are all empty."""
        empty = np.ones(len(self), bool)
        for name, column in self.columns.items():
            if not empty.any():
                break
            is_empty = pc.equal(self.text(name), "") if column.type == pa.string() else column.is_null(nan_is_null=True)
            empty &= is_empty.to_numpy(zero_copy_only=False)
        return empty

    def where(self, row: int) -> str:
        """A row's file and line, for a message."""
        return f"{self.file}, {self.unit} {self.lines[row]}"

    def reject(self, rows: np.ndarray, problem: Callable[[int], str], *, skippable: bool = True) -> None:
        """Report the rows of a boolean mask to `BadRows.add`. `problem(row)` says what is wrong with one of them."""
        if not np.count_nonzero(rows):
            return
        rejected = np.flatnonzero(rows & self.usable).tolist()
        most_rows = 2 * len(rejected) > len(self)
        for row in rejected:
            self.bad_rows.add(self.where(row), problem(row), most_rows=most_rows, skippable=skippable)
            self.usable[row] = False
        if rejected and self.bad_rows._keeps_lines:
            self.bad_rows._lines.setdefault(self.file, set()).update(self.lines[rejected].tolist())

    def find(self, *names: str) -> str | None:
        """The file's spelling of the first of `names` that it has, ignoring case, spaces and underscores.

        `column_2` finds the second column, unless a column has that very name.
        """
        for name in names:
            if name in self.columns:
                return name
            spellings = self._spellings.get(column_key(name), [])
            if len(spellings) > 1:
                raise JaglineError(f"{self.file}: {name!r} could be any of the columns {spellings}; rename one")
            if spellings:
                return spellings[0]
            if (found := self._at_position(name)) is not None:
                return found
        return None

    def require(self, *names: str, remedy: str = "") -> str:
        """As `find`, but a missing column is an error, which ends with `remedy`."""
        if (found := self.find(*names)) is not None:
            return found
        wanted = " or ".join(map(repr, names))
        there = choices(names[0], self.columns)
        if not self.has_header:
            there = "it seems to have no header line, so name its columns with --columns"
        elif self.format == "csv" and any(map(is_number, self.columns)):
            there += ". If its first line is a row and no header, name its columns with --columns"
        raise JaglineError(f"{self.file} has no column named {wanted}; {there}" + (f". {remedy}" if remedy else ""))

    def text(self, name: str) -> pa.Array:
        """The column as strings without nulls. A missing cell is empty, and a list's items are joined by `|`."""
        column = self.columns[name]
        if is_list(column.type):
            return pc.binary_join(self.lists(name), "|")
        return self._as_text(column, name)

    def lists(self, name: str, separator: str | None = None) -> pa.Array:
        """The column as lists of non-empty strings. Text is split at `separator`, where " " is any white space."""
        column = self.columns[name]
        if not is_list(column.type):
            column = self.text(name)
            if separator is None:
                column = pa.ListArray.from_arrays(np.arange(len(self) + 1, dtype=np.int32), column)
            else:
                column = pc.utf8_split_whitespace(column) if separator == " " else pc.split_pattern(column, separator)
        counts = pc.list_value_length(column).fill_null(0).to_numpy()
        if (too_long := counts > MAX_ROW_ENTRIES).any():
            self.reject(
                too_long, lambda row: f"{name} has {counts[row]:,} entries, and the limit is {MAX_ROW_ENTRIES:,}"
            )
            column = column.take(pa.array(np.arange(len(self)), mask=too_long))  # before the entries become text
        items = trimmed(self._as_text(pc.list_flatten(column), name))
        offsets = np.append(0, np.cumsum(np.where(too_long, 0, counts)))
        if not (filled := pc.binary_length(items).to_numpy() > 0).all():
            offsets, items = np.append(0, np.cumsum(filled))[offsets], items.filter(filled)
        return pa.ListArray.from_arrays(offsets.astype(np.int32), items)

    def numbers(self, name: str, *, remedy: str = "") -> np.ndarray:
        """The column as float64, with NaN where a cell is empty or says NA, null or the like.

        Decimal commas and thousands marks are read. `1,234` is refused if the file's first rows do not settle it.
        """
        values, unreadable, ambiguous = self.parse_numbers(name)
        advice = f" ({remedy})" if remedy else ""
        self.reject(unreadable, lambda row: f"{self.describe_cell(name, row)}, which is not a number{advice}")
        self.reject(
            ambiguous,
            lambda row: (
                f"{self.describe_cell(name, row)}, whose mark could be a decimal or a thousands mark "
                "(write numbers with a decimal point and no thousands marks, separated by commas or tabs)"
            ),
        )
        return values

    def is_number(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Two masks, the cells that are numbers and the cells that are other text. Nothing is rejected."""
        values, unreadable, ambiguous = self.parse_numbers(name)
        return ~np.isnan(values) | ambiguous, unreadable

    def labels(self, name: str, *, remedy: str = "Turn the grades into these, as ctr's --positive does") -> np.ndarray:
        """A column of 0/1, -1/1, true/false or yes/no, as float32 zeros and ones. `remedy` is for grades."""
        values, unreadable, _ = self.parse_numbers(name)
        yes, no = values == 1, (values == 0) | (values == -1)
        if unreadable.any():
            words = pc.ascii_lower(self.text(name))
            yes |= pc.is_in(words, pa.array(YES)).to_numpy(zero_copy_only=False)
            no |= pc.is_in(words, pa.array(NO)).to_numpy(zero_copy_only=False)
        wanted = "a label is 0/1, -1/1, true/false or yes/no"
        if np.count_nonzero(grades := values > 1) > 1:  # one may be a slip
            self.reject(grades, lambda row: f"{self.describe_cell(name, row)}, but {wanted}. {remedy}", skippable=False)
        self.reject(~(yes | no), lambda row: f"{self.describe_cell(name, row)}, but {wanted}")
        return yes.astype(np.float32)

    def describe_cell(self, name: str, row: int) -> str:
        """A cell for a message, such as "price is 'oops'"."""
        cell = self.columns[name][row]
        if pa.types.is_temporal(cell.type):  # Python has no nanoseconds
            cell = cell.cast(pa.string())
        cell = cell.as_py()
        return f"{name} is empty" if cell in (None, "") else f"{name} is {shown(cell)}"

    def parse_numbers(self, name: str) -> Numbers:
        """As `numbers`, but nothing is rejected: the values come with masks of the unreadable and ambiguous cells."""
        column = self.columns[name]
        if pa.types.is_integer(column.type) or pa.types.is_float64(column.type):
            nowhere = np.zeros(len(self), bool)
            return Numbers(column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False), nowhere, nowhere)
        # float32 goes through its shortest text too, so that 0.1 is the 0.1 of a CSV file.
        return parse_numbers(self.text(name), self.decimal_marks.get(name, "unknown"))

    def _meaning_of_point(self, name: str) -> str:
        """What a cell such as 1.234 is in this column: "thousands", "decimal", or "" if the column does not tell."""
        mark = self.decimal_marks.get(name, "unknown")
        if mark == "likely comma":  # whole numbers, among which a point can mean nothing else
            return "thousands"
        if mark == "unsure" or not has_either_point(self.text(name)).any():
            return ""
        return "thousands" if mark == "comma" else "decimal"

    def _require_meaning_of_point(self, name: str, trained: str) -> None:
        """Reject 1.234 where a guess would read it otherwise than in training, which had this `_meaning_of_point`."""
        guessed = {"likely comma": "thousands", "likely point": "decimal", "unknown": "decimal"}
        if trained and guessed.get(self.decimal_marks.get(name, ""), trained) != trained:
            self.reject(
                has_either_point(self.text(name)),
                lambda row: (
                    f"{self.describe_cell(name, row)}, whose point was a {trained} mark in the training rows, but does "
                    "not seem one in this file; write such numbers as 1234 or 1.2340"
                ),
                skippable=False,
            )

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for name in self.columns:
            spellings.setdefault(column_key(name), []).append(name)
        return spellings

    def _at_position(self, name: str) -> str | None:
        position = _POSITION.fullmatch(column_key(name))
        if position is None:
            return None
        order = self.key_order or list(self.columns)
        if int(position[1]) > len(order):
            return None
        found = order[int(position[1]) - 1]
        # Where `column_2` stands first, `column_1` has been left out, and no other column takes its place.
        return found if found in self.columns and not _POSITION.fullmatch(column_key(found)) else None

    def _as_text(self, column: pa.Array, name: str) -> pa.Array:
        try:
            if pa.types.is_floating(column.type):
                column = _floats_as_text(column)
            elif pa.types.is_decimal(column.type):
                column = _decimals_as_text(column)
            elif column.type in BYTES_TYPES or pa.types.is_fixed_size_binary(column.type):
                column = _bytes_as_text(column)
            column = column if column.type == pa.string() else column.cast(pa.string())
        except pa.ArrowException as error:
            raise JaglineError(
                f"{self.file}: column {name!r} holds {self.columns[name].type}, not text, numbers or lists of them; "
                f"write the file without it, or in ctr pass --ignore {shlex.quote(name)}"
            ) from error
        return composed(null_to_empty(column))


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _floats_as_text(column: pa.Array) -> pa.Array:
    """pandas stores whole-number ids as floats once one is missing; they must read as they did before."""
    values = column.to_numpy(zero_copy_only=False).astype(np.float64)
    whole = (np.trunc(values) == values) & (np.abs(values) < 2.0**63)
    digits = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.string())
    return pc.if_else(np.isnan(values), "", pc.if_else(whole, digits, column.cast(pa.string())))


def _decimals_as_text(column: pa.Array) -> pa.Array:
    """Databases export whole-number ids as decimals, which Arrow spells `7.000000000` and, for zero, `0E-9`."""
    text = pc.replace_substring_regex(column.cast(pa.string()), r"\.0+$|^(0)E-[0-9]+$", r"\1").fill_null("")
    has_exponent = pc.match_substring(text, "E")
    digits = [f"{Decimal(cell):f}" for cell in text.filter(has_exponent).to_pylist()]
    return pc.replace_with_mask(text, has_exponent, pa.array(digits, pa.string())) if digits else text


def _bytes_as_text(column: pa.Array) -> pa.Array:
    try:
        return column.cast(pa.string())
    except pa.ArrowInvalid:
        return pa.array([(cell or b"").decode(errors="backslashreplace") for cell in column.to_pylist()], pa.string())
