"""The kinds whose cells are numbers: amounts and times, which are put in buckets, and vectors."""

import math
import re
import warnings
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from itertools import chain
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.features._options import FeatureOptions
from jagline.features._samples import ColumnSample, RowSample, matches, share
from jagline.features._spelling import (
    Spelling,
    are_vectors,
    sampled_lists,
    separator_of,
    with_column,
    without_nulls,
)
from jagline.features._timestamps import DAY, HOUR, TimeFormat, UnclearDates, sampled_seconds
from jagline.features.kinds._field import Field, NotPlain, Slot
from jagline.features.kinds._ids import Category, IdField, guess_list_separator, plain_texts
from jagline.formats._cells import parse_numbers
from jagline.formats._chunk import FLAG_PAIRS, Chunk, column_key
from jagline.util._errors import JaglineError
from jagline.util._jit import kernel
from jagline.util._messages import say

_LARGEST = float(np.finfo(np.float32).max)
_LARGEST_DEVIATIONS = 10.0  # of a vector's entry, so that one wild value cannot swamp a model
_FEWEST_BUCKETS, _MOST_BUCKETS = 12, 255
_FEWEST_IN_BUCKET = 50  # sampled rows, unless the user asks for more buckets
_WEEKDAY_OF_1970 = 3  # a Thursday, counted from Monday
_PLAIN_NUMBERS = {float, int, type(None), np.float64, np.float32, np.int64, np.int32}

_NAME_OF_CODE = re.compile(
    r".*(id|idx|code|zip|category|type)|(c|cat|cate|categorical|category|sparse)[0-9]+"
    r"|user|item|ad|doc|product|site|app|campaign|brand|customer|shop|store|seller|advertiser|publisher|author"
)
# Names that end in "id" by chance. `job_id` and `jobId` end in the word id, and so do not match.
_NAME_OF_AMOUNT = re.compile(r"(?i:.*(paid|valid|grid|acid)|(.*([\W_]|max|min|avg|win|ing|top|last|est))?bid)|.*Bid")
_AMOUNT_WITH_UNIT = r"^-?([$€£¥] ?-?[0-9][0-9,.]*|[0-9][0-9,.]*( ?[%$€£¥]| [A-Za-z]{1,3}))$"
# Such as V57 or ABC-123, among codes such as 428.
_CODE = r"^(([A-Za-z]{1,2}|[A-Za-z]{1,6}[-_])[0-9][0-9.]*[A-Za-z]?|[0-9]{4,}[A-Za-z]{1,2})$"
_CAPITALS = r"^[A-Z][A-Z0-9]{0,7}$"
_FEWEST_CODES = 3  # one or two may be slips of the hand
_SPARSE_VECTOR = r"^\(([0-9]{1,5}), ?\[([0-9, ]*)\], ?\[([^\[\]]*)\]\)$"  # as Spark prints one


class HoldsCodes(JaglineError):
    """A column that was taken for numbers has codes in its later rows."""

    def __init__(self, message: str, column: str = "") -> None:
        super().__init__(message)
        self.column = column


@dataclass(frozen=True, kw_only=True)
class Bucketed(Field):
    """A field whose `derive` gives numbers, with NaN where one is missing. Each has the table row of its bucket.

    Args:
        edges: Where each bucket but the first begins.
        float_type: What numbers are rounded to. With float32, a number is the same whichever width saved it.
    """

    edges: tuple[float, ...] = ()
    float_type: str = "float32"

    is_ordered: ClassVar[bool] = True  # neighbouring buckets are alike, so they may learn together
    drifts: ClassVar[bool] = False  # its values move on from day to day, which is no shift
    steps = (
        "A field that has edges is a number, rounded to its float_type. Its row is 2 * fields, plus len(edges) + 1 for "
        "each earlier field that has edges, plus how many of its own edges are at most the number."
    )

    def derive(self, parsed: np.ndarray) -> np.ndarray:
        return as_float32(parsed) if self.float_type == "float32" else parsed

    @property
    def sampled_width(self) -> int:
        return 1

    def tally(self, sampled_width: int) -> RowSample:
        return RowSample.within_budget(self.sampled_width, sampled_width)

    def fit(self, tally: RowSample, rows: int, options: FeatureOptions) -> Self:
        buckets = options.buckets or usual_buckets(rows)
        return replace(self, edges=self.edges or tuple(bucket_edges(tally.values()[0], buckets)))

    @property
    def table_rows(self) -> int:
        return len(self.edges) + 1

    def encode(self, values: np.ndarray, slot: Slot) -> np.ndarray:
        return _bucket_rows(self._edges, values, slot.first, slot.missing)

    def coarsened(self, values: np.ndarray, slot: Slot) -> np.ndarray:
        starts = np.insert(self._edges, 0, -np.inf)[bucket_numbers(self._edges, values)]
        return np.where(np.isnan(values), values, starts.astype(values.dtype))

    def numbers_to_onnx(self, graph: Any) -> str:
        """Add nodes from the raw column to float64 [rows], as `derive` gives them."""
        return super().to_onnx(graph, None)  # type: ignore[arg-type]

    def to_onnx(self, graph: Any, slot: Slot) -> str:
        op = graph.op
        values = op(
            "Unsqueeze", graph.cast(_clipped(graph, self.numbers_to_onnx(graph), _LARGEST), self.float_type), [1]
        )
        passed = op("GreaterOrEqual", values, np.insert(self._edges, 0, -np.inf))
        rows = op("Add", op("ReduceSum", graph.cast(passed, np.int64), [1]), slot.first - 1)
        return op("Where", op("IsNaN", values), slot.missing, rows)

    def row_names(self, slot: Slot) -> dict[int, str] | None:
        names = [f"below {self.edges[0]:g}" if self.edges else "any number", *(f"from {edge:g}" for edge in self.edges)]
        return None if self.drifts else dict(enumerate(names, slot.first))

    @cached_property
    def _edges(self) -> np.ndarray:
        return np.array(self.edges, self.float_type)


@dataclass(frozen=True, kw_only=True)
class Number(Bucketed):
    """An amount.

    Args:
        nulls: The column's own word for a missing number, in lower case.
        is_flag: Training had only 0 and 1, so words such as true and false stand for these.
        point: What the point of 1.234 was in training, if that had such a cell. No later file is read the other way.
    """

    nulls: tuple[str, ...] = ()
    is_flag: bool = False
    point: str = field(default="", compare=False)

    kind = "numeric"
    option = "numeric"
    precedence = 40

    @classmethod
    def guess(cls, sample: ColumnSample) -> list[Field]:
        """Whole numbers may be amounts or ids. Where nothing tells which, the model is given both readings."""
        number, cells = cls.named(sample), sample.cells
        if _has_codes(sample.words, whole=not sample.fractions):
            return []
        if not sample.mostly_numbers and not number.nulls:
            # Reading these as numbers fails with the line and the remedy, which beats a category for each price.
            return [number] if share(cells, _AMOUNT_WITH_UNIT) > 0.9 and len(sample.distinct) > 20 else []
        if sample.fractions:
            return [number]
        integers = cells.filter(matches(cells, r"^-?[0-9]+(\.0+)?$|^[0-9](\.[0-9]+)?[eE]\+[0-9]+$"))
        if len(integers) >= sample.numbers and _are_codes(sample.name, integers):  # no one writes a code as 1,200
            return [Category.named(sample)]
        if len(sample.distinct) > _FEWEST_BUCKETS:
            return [number, NumberId(name=sample.name)]
        return [] if number.nulls else [number]  # with so few values, each has a bucket of its own

    @classmethod
    def named(cls, sample: ColumnSample) -> Self:
        """A word that comes again and again among numbers, such as `unknown`, stands for the missing ones.

        Beside empty cells or a second word it may mean something else, as the grades K and PK do.
        """
        words = pc.unique(pc.utf8_lower(sample.words)).to_pylist()
        is_alone = len(words) == 1 and sample.numbers + len(sample.words) == len(sample.rows)
        is_null = not sample.mostly_numbers and sample.numbers >= 10 and is_alone and not re.search("[0-9]", words[0])
        return cls(
            name=sample.name,
            nulls=tuple(words) if is_null else (),
            is_flag=share(sample.distinct, r"^[01](\.0+)?$") == 1,
            point=sample.point,
        )

    def parse(self, chunk: Chunk, name: str) -> np.ndarray:
        chunk._require_meaning_of_point(name, self.point)
        values, is_word, ambiguous = chunk.parse_numbers(name)
        if not (is_word.any() or ambiguous.any()):
            return values
        text, remedy = chunk.text(name), f"train with --categorical {self.name}"
        has_codes = _has_codes(text.filter(is_word), whole=not (np.abs(np.modf(values)[0]) > 0).any())
        if (codes := is_word & matches(text, f"{_CODE}|{_CAPITALS}" if has_codes else _CODE)).any():

            def problem(row: int) -> str:
                return f"{chunk.describe_cell(name, row)}, a code among numbers; {remedy}"

            if has_codes and not chunk.bad_rows.skip:
                raise HoldsCodes(f"{chunk.where(row := int(codes.argmax()))}: {problem(row)}", self.name)
            chunk.reject(codes, problem, skippable=False)
        flags = {word: digit for pair in FLAG_PAIRS for word, digit in zip(pair, "01", strict=True) if self.is_flag}
        if words := dict.fromkeys(self.nulls, "") | flags:
            places = pc.index_in(pc.utf8_lower(text), pa.array(list(words)))
            chunk = with_column(chunk, name, pc.coalesce(pa.array(list(words.values())).take(places), text))
        return chunk.numbers(name, remedy=f"if it holds categories, {remedy}")

    def parse_values(self, cells: list[Any]) -> np.ndarray:
        return _plain_floats(cells)

    def numbers_to_onnx(self, graph: Any) -> str:
        return _number_input(graph, self.name)

    def raw_sample(self, rng: np.random.Generator, count: int, slot: Slot) -> np.ndarray:
        return rng.choice([*self.edges, np.nan, -0.5, 3], count)


@dataclass(frozen=True, kw_only=True)
class NumberId(IdField):
    """The second reading of a `Number`: each value is an id, so that `1,200` and `1200.0` are one.

    Args:
        float_type: What whole numbers are rounded to first. Fractions are always rounded to float32.
    """

    float_type: str = "float64"

    kind = "number-id"
    steps = "A number-id field has its column's number as an id: a whole one in digits, and any other as a float32."

    def derive(self, parsed: np.ndarray) -> pa.Array:
        small = as_float32(parsed) + np.float32(0)  # which makes -0 into 0
        distinct = pa.array(small, from_pandas=True).dictionary_encode("encode")  # printing a float is slow
        text = distinct.dictionary.cast(pa.string()).fill_null("").take(distinct.indices)
        if self.float_type == "float64" and (large := np.abs(parsed) > 2**24).any():
            large &= (np.abs(parsed) < 2.0**63) & (np.trunc(parsed) == parsed)
            text = pc.replace_with_mask(text, large, pa.array(parsed[large].astype(np.int64)).cast(pa.string()))
        return text

    def to_onnx(self, graph: Any, slot: Slot) -> str:
        def pieces(*, large: bool) -> Iterator[dict[Any, int]]:
            yield {"" if large else math.inf: slot.unknown}  # which tells the keys' type, if there are none
            for known in slot.id_pieces():
                yield {
                    text if large else float(text): row for text, row in known.items() if self._is_large(text) == large
                }

        op, values = graph.op, _number_input(graph, self.name)
        small = op("Add", graph.cast(_clipped(graph, values, _LARGEST), np.float32), np.float32(0))
        rows = graph.lookup(small, pieces(large=False), slot.unknown)
        if self.float_type == "float64":
            size = op("Abs", values)
            in_range = op("And", op("Greater", size, 2.0**24), op("Less", size, 2.0**63))
            is_large = op("And", in_range, op("Equal", op("Floor", values), values))
            digits = graph.cast(graph.cast(op("Where", is_large, values, 0.0), np.int64), object)
            rows = op("Where", is_large, graph.lookup(digits, pieces(large=True), slot.unknown), rows)
        return op("Unsqueeze", op("Where", op("IsNaN", values), slot.missing, rows), [1])

    def raw_sample(self, rng: np.random.Generator, count: int, slot: Slot) -> np.ndarray:
        return rng.choice([*map(float, slot.ids(50)), np.nan, -0.5, 2.0**24 + 1], count)

    def _is_large(self, text: str) -> bool:
        return self.float_type == "float64" and text.lstrip("-").isdigit() and abs(int(text)) > 2**24


@dataclass(frozen=True, kw_only=True)
class Time(Bucketed):
    """A moment, in seconds since 1970. `Weekday` and `Hour` are its further readings, in UTC."""

    format: TimeFormat = TimeFormat()

    kind = "time"
    precedence = 10
    drifts = True
    steps = "A time is in seconds since 1970, its hour is in UTC, and Monday is weekday 0. " + Bucketed.steps

    @classmethod
    def guess(cls, sample: ColumnSample) -> list[Field]:
        try:
            format = TimeFormat.of(sample)
        except UnclearDates as error:
            say(f"warning: {sample.name} is read as categories, and not as times. {error}")
            return []
        if format is None or (np.isnan(sampled_seconds(sample, format)).mean() > 0.1 and not sample.mostly_numbers):
            return []
        return cls.readings(sample, format)

    @staticmethod
    def readings(sample: ColumnSample, format: TimeFormat) -> list[Field]:
        """The time itself, and the weekday and the hour where the column has them."""
        kinds = [Time, Weekday, Hour] if (sampled_seconds(sample, format) % DAY > 0).any() else [Time, Weekday]
        return [kind(name=sample.name, format=format) for kind in (kinds if format.calendar else [Time])]

    def parse(self, chunk: Chunk, name: str) -> np.ndarray:
        return self.format.read(chunk, name)

    def parse_values(self, cells: list[Any]) -> np.ndarray:
        if np.float32 in (kinds := set(map(type, cells))):  # too coarse for a time, whose shortest text counts
            raise NotPlain
        if self.format.pattern is None and kinds <= _PLAIN_NUMBERS:
            seconds = self.format.of_counts(_plain_floats(cells))
        else:
            texts = plain_texts([str(cell) if isinstance(cell, date) else cell for cell in cells])
            seconds = np.array([self.format.of_date(text) if text else math.nan for text in texts])
        if np.count_nonzero(np.isnan(seconds)) > cells.count(None):
            raise NotPlain
        return seconds

    def numbers_to_onnx(self, graph: Any) -> str:
        return self.format.to_onnx(graph, self.name)

    def raw_sample(self, rng: np.random.Generator, count: int, slot: Slot) -> np.ndarray:
        seconds = rng.choice([*self.edges, 1.7e9], count) + rng.integers(-3, 4, count) * (DAY + 5 * HOUR)
        return np.where(rng.random(count) < 0.1, np.nan, self.format.as_counts(seconds))


@dataclass(frozen=True, kw_only=True)
class Hour(Time):
    edges: tuple[float, ...] = tuple(map(float, range(1, 24)))

    kind = "hour"
    precedence = 1000
    _cycle = (HOUR, 0, 24)  # the seconds in a step, the step of 1970's start, and the steps in a cycle

    def derive(self, parsed: np.ndarray) -> np.ndarray:
        length, shift, period = self._cycle
        return as_float32((parsed // length + shift) % period)

    def numbers_to_onnx(self, graph: Any) -> str:
        op, (length, shift, period) = graph.op, map(float, self._cycle)
        count = op("Add", op("Floor", op("Div", super().numbers_to_onnx(graph), length)), shift)
        return op("Sub", count, op("Mul", op("Floor", op("Div", count, period)), period))


@dataclass(frozen=True, kw_only=True)
class Weekday(Hour):
    edges: tuple[float, ...] = tuple(map(float, range(1, 7)))

    kind = "weekday"
    is_ordered = False
    _cycle = (DAY, _WEEKDAY_OF_1970, 7)


@dataclass(frozen=True, kw_only=True)
class Vector(Field):
    """A fixed number of numbers, such as a pretrained embedding. Each entry is standardised."""

    width: int = 1
    separator: str = "|"
    mean: tuple[float, ...] = ()
    deviation: tuple[float, ...] = ()

    kind = "vector"
    option = "vector"
    precedence = 20
    place = "vectors"
    steps = (
        "vectors has the vector fields side by side, each as float32, less its mean, over its deviation, clipped to 10 "
        "in size, and 0 where a number is missing."
    )

    @classmethod
    def guess(cls, sample: ColumnSample) -> list[Field]:
        separator = guess_list_separator(sample)
        is_vector = separator and (share(sample.cells, _SPARSE_VECTOR) or are_vectors(sampled_lists(sample, separator)))
        return [cls._split_at(sample, separator)] if is_vector else []

    @classmethod
    def named(cls, sample: ColumnSample) -> Self:
        if not len(sample.cells):
            raise JaglineError(
                f"{sample.name} is empty in the first rows, so its width is unknown; --ignore it instead"
            )
        return cls._split_at(sample, separator_of(sample) or "|")

    @classmethod
    def _split_at(cls, sample: ColumnSample, separator: str) -> Self:
        sparse = sample.cells.filter(matches(sample.cells, _SPARSE_VECTOR))
        widths = [len(items) for items in sampled_lists(sample, separator) if items] or [1]
        width = int(sparse[0].as_py()[1:].partition(",")[0]) if len(sparse) else int(np.bincount(widths).argmax())
        return cls(name=sample.name, separator=separator, width=width)

    def parse(self, chunk: Chunk, name: str) -> np.ndarray:
        """float32 [rows, width], with NaN for all that is missing."""
        column = chunk.columns[name]
        if pa.types.is_nested(column.type) and pa.types.is_floating(column.type.value_type):
            lengths = pc.list_value_length(column).fill_null(0).to_numpy()
            values = pc.list_flatten(column).to_numpy(zero_copy_only=False)
        else:
            if not pa.types.is_nested(column.type):
                chunk = with_column(chunk, name, _dense(without_nulls(chunk.text(name))))
            lists = Spelling().items(chunk, name, self.separator)
            values, unreadable, _ = parse_numbers(lists.flatten(), "point")
            lengths = lists.value_lengths().to_numpy()
            words = np.bincount(pc.list_parent_indices(lists).to_numpy()[unreadable], minlength=len(chunk)) > 0
            chunk.reject(words, lambda row: f"{chunk.describe_cell(name, row)}, and a vector holds numbers alone")
        whole = lengths == self.width
        chunk.reject(
            ~whole & (lengths > 0),
            lambda row: f"{name} has {lengths[row]} numbers, and the training rows' vectors have {self.width}",
        )
        matrix = np.full((len(chunk), self.width), np.nan, np.float32)
        matrix[whole] = as_float32(values[np.repeat(whole, lengths)]).reshape(-1, self.width)
        return matrix

    def parse_values(self, cells: list[Any]) -> np.ndarray:
        lists = [cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in cells]
        lists = [[None] * self.width if each is None else each for each in lists]
        if any(type(each) is not list or len(each) != self.width for each in lists):
            raise NotPlain
        values = _plain_floats(list(chain.from_iterable(lists))).reshape(len(cells), -1)
        if (np.isnan(values).any(1) != [cell is None for cell in cells]).any():
            raise NotPlain
        return as_float32(values)

    @property
    def sampled_width(self) -> int:
        return self.width

    def tally(self, sampled_width: int) -> RowSample:
        return RowSample.within_budget(self.width, sampled_width)

    def fit(self, tally: RowSample, rows: int, options: FeatureOptions) -> Self:
        with warnings.catch_warnings(action="ignore"):  # numpy warns of an entry that is always missing
            mean, deviation = (np.nan_to_num(each(tally.values(), 1)) for each in (np.nanmean, np.nanstd))
        return replace(self, mean=tuple(mean.tolist()), deviation=tuple(np.where(deviation > 0, deviation, 1).tolist()))

    def encode(self, values: np.ndarray, slot: Slot) -> np.ndarray:
        mean, deviation = self._scales
        scaled = np.nan_to_num((values.reshape(-1, self.width) - mean) / deviation)
        return scaled.clip(-_LARGEST_DEVIATIONS, _LARGEST_DEVIATIONS).astype(np.float32)

    def to_onnx(self, graph: Any, slot: Slot) -> str:
        op, (mean, deviation) = graph.op, self._scales
        values = graph.input(self.name, "float64", ("rows", self.width), "A vector. NaN is missing.")
        rounded = graph.cast(graph.cast(_clipped(graph, values, _LARGEST), np.float32), np.float64)
        scaled = _clipped(graph, op("Div", op("Sub", rounded, mean), deviation), _LARGEST_DEVIATIONS)
        return graph.cast(op("Where", op("IsNaN", values), 0.0, scaled), np.float32)

    def raw_sample(self, rng: np.random.Generator, count: int, slot: Slot) -> np.ndarray:
        return rng.normal(self.mean, self.deviation, size=(count, self.width))

    def describe(self) -> str:
        return f"{self.name} ({self.width} numbers)"

    @cached_property
    def _scales(self) -> np.ndarray:
        return np.array([self.mean, self.deviation])


def as_float32(values: np.ndarray) -> np.ndarray:
    """Rounded, with the largest float32 for any larger number."""
    return np.minimum(np.maximum(values.astype(np.float64, copy=False), -_LARGEST), _LARGEST).astype(np.float32)


def usual_buckets(rows: int, rows_per_bucket: int = _FEWEST_IN_BUCKET) -> int:
    return min(max(_FEWEST_BUCKETS, rows // rows_per_bucket), _MOST_BUCKETS)


def bucket_edges(values: np.ndarray, buckets: int) -> list[float]:
    """Where each bucket but the first begins.

    Buckets hold equal shares of the rows. A value that alone exceeds a share gets one bucket, and those that it leaves
    over go to the other values: a column that is 95% zeros has nearly all its buckets in its tail.
    """
    largest = np.finfo(np.float64).max
    # Adding zero turns -0.0 into 0.0, so that the edges do not depend on which of them came first.
    distinct, counts = np.unique(np.clip(values[~np.isnan(values)], -largest, largest) + 0.0, return_counts=True)
    if len(distinct) <= buckets:
        return list(map(float, distinct[1:]))
    total, below = int(counts.sum()), np.cumsum(counts) - counts

    def starts(shares: int) -> np.ndarray:
        return (np.diff(below * shares // total) > 0) | (counts[1:] * shares >= total)

    most = max(buckets, total // _FEWEST_IN_BUCKET)
    shares = bisect_left(range(1, most + 1), buckets, key=lambda shares: starts(shares).sum())
    return list(map(float, distinct[1:][starts(shares)]))


@kernel
def bucket_numbers(edges: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The bucket of each value, from 0. Unlike `searchsorted`, this search has no branch for the processor to guess."""
    buckets, left = np.zeros(len(values), np.int32), len(edges) + 1
    while left > 1:
        half = left // 2
        for row in range(len(values)):
            buckets[row] += half * (values[row] >= edges[np.uint64(buckets[row] + half - 1)])
        left -= half
    return buckets


@kernel
def _bucket_rows(edges: np.ndarray, values: np.ndarray, first: int, missing: int) -> np.ndarray:
    """One call for a column, since each call to numpy costs a single request as much as its work."""
    rows = bucket_numbers(edges, values)
    for row in range(len(values)):
        rows[row] = missing if values[row] != values[row] else rows[row] + first
    return rows


def _are_codes(name: str, integers: pa.Array) -> bool:
    if _NAME_OF_CODE.fullmatch(column_key(name)) and not _NAME_OF_AMOUNT.fullmatch(name):
        return True
    digits = integers.filter(~matches(integers, "[eE]"))
    return share(digits, r"^0[0-9]") > 0 or share(digits, r"[0-9]{7}") > 0.9 or share(digits, r"[0-9]{16}") > 0


def _has_codes(words: pa.Array, *, whole: bool) -> bool:
    """Among `whole` numbers, several words in capitals are codes too, as POST and DOT are among stock numbers."""
    codes = matches(words, f"{_CODE}|{_CAPITALS}" if whole and len(pc.unique(words)) > 1 else _CODE)
    return bool(codes.sum() >= _FEWEST_CODES and codes.mean() > 0.5)


def _dense(text: pa.Array) -> pa.Array:
    """With every entry of the vectors that Spark printed as `(size,[places],[values])`."""

    def written_out(cell: str) -> str:
        size, places, values = re.findall(_SPARSE_VECTOR, cell)[0]
        given = dict(zip(places.replace(" ", "").split(","), values.split(","), strict=False))
        return "[" + ",".join(given.get(str(place), "0") for place in range(int(size))) + "]"

    if not (sparse := matches(text, _SPARSE_VECTOR)).any():
        return text
    return pc.replace_with_mask(text, sparse, pa.array(map(written_out, text.filter(sparse).to_pylist()), pa.string()))


def _plain_floats(cells: list[Any]) -> np.ndarray:
    if not _PLAIN_NUMBERS.issuperset(map(type, cells)):
        raise NotPlain
    return np.array(cells, np.float64)


def _number_input(graph: Any, name: str) -> str:
    return graph.input(name, "float64", ("rows",), "A number. NaN is missing.")


def _clipped(graph: Any, values: str, size: float) -> str:
    """Clip to [-size, size] and keep NaN, which ONNX's own Clip does not promise to do."""
    values = graph.op("Where", graph.op("Greater", values, size), size, values)
    return graph.op("Where", graph.op("Less", values, -size), -size, values)
