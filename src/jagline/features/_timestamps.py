"""The one rule for times: which column orders the rows, how its cells are spelt, and what moment each one is."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import lru_cache
from itertools import chain
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.features._samples import ColumnSample, matches, share
from jagline.formats._cells import MISSING, as_ids, bytes_of, empty_to_null, parse_numbers, shown
from jagline.formats._chunk import Chunk, column_key
from jagline.formats._roles import TIME
from jagline.util._errors import JaglineError

HOUR, DAY = 3600, 86_400
SERIAL_OF_1970 = 25_569  # spreadsheets count days from the end of 1899
_UNITS = (1.0, 1e3, 1e6, 1e9)  # of counts since 1970, in a second
_RECENT = (631_152_000, 2_524_608_000)  # the years 1990 and 2050
_YEARS = (-30_610_224_000, 253_402_214_400)  # about those of four digits
_DATES_TRIED = 32
_DIGIT_DATES, _SERIAL_DATES = (19_900_101, 20_501_231), (32_874, 54_789)  # the same years

_NAME_OF_TIME = re.compile(
    r".*(time|timestamp|(?<!candi)date|createdat)(s|sec|ms|us|ns|utc)?|ts|dt|ds|day|hour|created"
)
_ENDING_OF_TIME = re.compile(r".*([_ -](?i:ts|dt|at)|[a-z](Ts|Dt|At))")
_NAME_OF_DATE = re.compile(r".*((?<!candi)date|datetime|timestamp|createdat)(utc)?|dt|ds|day")
# Names of the time at which the row itself happened, unlike `signup_date`, in order of preference.
_NAMES_OF_ORDER = (
    r"(event|click|impression|log|request|unix|unixreview|server)?(timestamp|time|datetime|ts)(s|sec|ms|us|ns|utc)?",
    r"(created|logged)(at)?|hour",
    r"(event|click|impression|log)?(date|day|dt|ds)",
)

_DIGIT_FORMATS = {8: ("%Y%m%d", "%y%m%d%H"), 10: ("%Y%m%d%H",), 12: ("%Y%m%d%H%M",), 14: ("%Y%m%d%H%M%S",)}
_DIGIT_PATTERN = re.compile(r"(?=.*%[Yy])(%[YymdHMS])+")
_ISO = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}([ T][0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]{1,6})?)?(Z|[-+][0-9:]{5})?)?")
_CLOCK = (
    r"(?P<hour>[0-9]{1,2}):(?P<minute>[0-5][0-9])(?::(?P<second>[0-6][0-9](?:[.,][0-9]+)?))? ?"
    r"(?:(?P<half>[AaPp])\.?[Mm]\.?)? ?(?:Z|UTC|GMT)? ?(?:(?P<zone>[-+][0-9]{2}):?(?P<zone_minute>[0-9]{2})?)?"
)
_DAY_AND_CLOCK = rf"^(?P<day>.*?)(?:(?:[ T_:,]|, | at ){_CLOCK}(?P<year> [0-9]{{4}})?)?$"
_MONTH_NAME = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_MONTH = rf"{_MONTH_NAME}\pL*"
_DATE = (
    r"^(\pL{3,9},? )?([0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2}|[0-9]{1,2}[-/.][0-9]{1,2}[-/.][0-9]{4}"
    rf"|[0-9]{{1,2}}/[0-9]{{1,2}}/[0-9]{{2}}|[0-9]{{2}}[-.][0-9]{{2}}[-.][0-9]{{2}}|[0-9]{{8}}[ T][0-9]+:[0-9]+"
    rf"|[0-9]{{1,4}}[-/. ]*{_MONTH}[-/., ]*[0-9]{{2,4}}|{_MONTH}[-. ]+[0-9]{{1,2}}[-, ]+[0-9]{{2,4}})"
    r"($|[ T_:,]|-[0-9]{2}$)"
)
_PART_OF_DATE = rf"[0-9][-/. T][0-9]|{_MONTH_NAME}"  # which rules most columns out, since `_DATE` is slow to compile
_NO_DAY = r"^(1899-12-3[01]|1900-01-01|1970-01-01)[ T]"  # what programs put before a time of day that has no date
_ZONES = {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "CET": 1, "CEST": 2}
_WEEKDAY = re.compile(r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*")
_SWAPPED = "and the day may come before or after the month"
_PLAIN_DAYS = ("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y")
_ORDERS = {"dmy": ("%d %m %Y", "%d %m %y"), "mdy": ("%m %d %Y", "%m %d %y"), "ymd": ("%y %m %d",)}


class UnclearDates(JaglineError):
    """A column holds dates whose format cannot be told."""


@dataclass(frozen=True, kw_only=True)
class TimeFormat:
    """How a column spells its times. Dates that can be read in one way only, as ISO dates can, are always read.

    Args:
        pattern: For `strptime`: the user's, or one for dates such as 20240520.
        order: Of the day, month and year in dates such as 05/06/2024: "dmy", "mdy" or "ymd".
        unit: How many of a number make a second. None tells it from each number's size, as jagline 0.2 did.
        serial: Numbers count days, as a spreadsheet's dates do.
        calendar: The times are dates, so a count since 1970 in another unit is known by its size. Otherwise they are
            any numbers that order the rows.
    """

    pattern: str | None = None
    order: str | None = None
    unit: float | None = 1.0
    serial: bool = False
    calendar: bool = True

    @classmethod
    def of(cls, sample: ColumnSample, *, named: bool = False, pattern: str | None = None) -> Self | None:
        """The column's format, or None if it holds no times. A column that is `named` as times may hold any numbers."""
        if pattern:
            return cls(pattern=pattern)
        cells, words = as_ids(sample.distinct[:1000]), pc.unique(sample.words)
        if sample.holds_lists or not len(cells):
            return cls(calendar=False) if named else None
        has_dates = (named or not sample.mostly_numbers) and all(
            share(words, each) > 0.9 for each in (_PART_OF_DATE, _DATE)
        )
        if not sample.mostly_numbers and not has_dates:
            return cls() if named else None
        found = cls._of_numbers(sample, cells, named=named or has_dates)
        if has_dates and found is not None:
            return replace(found, order=_order_of(sample, words), calendar=True)
        return found

    @classmethod
    def _of_numbers(cls, sample: ColumnSample, cells: pa.Array, *, named: bool) -> Self | None:
        name = sample.name
        if not (named or sounds_like_time(name)):
            return None
        if pattern := _digit_format(cells.filter(matches(cells, r"^[0-9]+$"))):
            return cls(pattern=pattern)
        if named and share(cells, "^[0-9]{3,4}(199|20[0-4])[0-9]$") == 1:  # such as 12302023
            fitting = [each for each in ("%d%m%Y", "%m%d%Y") if np.isfinite(cls(pattern=each).of_dates(cells)).all()]
            if len(fitting) > 1:
                raise _unclear(sample, "%d%m%Y", _SWAPPED)
            if fitting:
                return cls(pattern=fitting[0])
        numbers = parse_numbers(cells, "unknown").values
        numbers = numbers[np.isfinite(numbers)]
        if _are_recent(cls().of_counts(numbers)):
            return cls(unit=max(_UNITS, key=lambda unit: _is_recent(numbers / unit).sum()))
        is_date = _NAME_OF_DATE.fullmatch(column_key(name)) or (
            _rank_of(name) == 0 and (numbers != np.trunc(numbers)).any()
        )
        if is_date and _are_recent((numbers - SERIAL_OF_1970) * DAY, least=1):
            return cls(serial=True)
        if not named or not len(numbers):
            return cls() if named else None
        return cls(unit=_UNITS[np.searchsorted([1e11, 1e14, 1e17], np.median(numbers), "right")], calendar=False)

    @property
    def unit_ranges(self) -> list[tuple[float, float, float]]:
        """The least number, the limit and the unit of each range of numbers whose unit is known by their size."""
        if self.unit is None:
            return [(1e11, 1e14, 1e3), (1e14, 1e17, 1e6), (1e17, math.inf, 1e9)]
        return [(_RECENT[0] * unit, 2 * _RECENT[1] * unit, unit) for unit in _UNITS] if self.calendar else []

    def read(self, chunk: Chunk, name: str, *, required: bool = False) -> np.ndarray:
        """A column as float64 seconds since 1970. A missing time is NaN or, if one is `required`, a bad row."""
        times = _plain_times(chunk.columns[name]) if self.calendar and not self.pattern else None
        if times is not None and not (required and np.isnan(times).any()):
            return times
        values, is_word, _ = chunk.parse_numbers(name)
        times = self.of_counts(values)
        if self.pattern or is_word.any():
            text = chunk.text(name)
            asked = is_word | ~np.isnan(values) if self.pattern else is_word
            dates = self.of_dates(text.filter(asked))
            if self.pattern:  # a number that is no such date is a time only if its size shows that
                dates = np.where(~_is_recent(dates) & _is_recent(times[asked]), times[asked], dates)
            times[asked] = dates if self.calendar or self.unit is None else np.nan
        if (bad := ~np.isfinite(times)).any():
            text = chunk.text(name)
            if not required:
                bad &= ~pc.is_in(pc.ascii_lower(text), pa.array([*MISSING, "nat"])).to_numpy(zero_copy_only=False)
            wanted = f"a time in the format {self.pattern}" if self.pattern else "a time like those of the first rows"
            chunk.reject(
                bad, lambda row: f"{name} is {shown(text[row].as_py())}, which is not {wanted} (--time-format)"
            )
        return times

    def of_counts(self, numbers: np.ndarray) -> np.ndarray:
        """Numbers as seconds."""
        seconds = np.round((numbers - SERIAL_OF_1970) * DAY) if self.serial else numbers / (self.unit or 1)
        for least, limit, unit in self.unit_ranges:
            if (inside := (numbers >= least) & (numbers < limit)).any():
                seconds[inside] = numbers[inside] / unit
        if self.calendar and self.unit is not None:  # such as 20240520, where the first rows had counts
            seconds[(numbers >= _DIGIT_DATES[0]) & (numbers <= _DIGIT_DATES[1])] = np.nan
            if not self.serial:  # a spreadsheet's days would be a morning in 1970
                seconds[(numbers >= _SERIAL_DATES[0]) & (numbers < _SERIAL_DATES[1])] = np.nan
        return seconds

    def of_date(self, text: str) -> float:
        """A quicker `read` for one date in the column's pattern, or else in ISO's. NaN leaves the cell to `read`."""
        if self.pattern:
            return seconds if _is_recent(seconds := _by_pattern(text, self.pattern)) else math.nan
        return _by_iso(text) if self.calendar and _ISO.fullmatch(text) else math.nan

    def as_counts(self, seconds: np.ndarray) -> np.ndarray:
        """The inverse of `to_onnx`: these times as the numbers that the column would hold."""
        if _DIGIT_PATTERN.fullmatch(self.pattern or ""):
            moments = (datetime.fromtimestamp(each, UTC) for each in seconds.clip(*_RECENT))
            return np.array([float(moment.strftime(self.pattern or "")) for moment in moments])
        seconds = seconds.clip(_RECENT[0], _RECENT[1] - 1) if self.calendar else seconds
        return seconds / DAY + SERIAL_OF_1970 if self.serial else seconds * (self.unit or 1)

    def to_onnx(self, graph: Any, name: str) -> str:
        """Add a raw input, and nodes that give seconds as `read` does. ONNX cannot read a date from text."""
        op, is_digits = graph.op, _DIGIT_PATTERN.fullmatch(self.pattern or "")
        meaning = "A time, in seconds since 1970 (or milli-, micro- or nanoseconds)"
        if is_digits or self.serial or not self.calendar:
            example = f"{self.as_counts(np.array([1.7162e9]))[0]:.15g}"
            meaning = f"A time as training spelt it, such as {example}, or in seconds since 1970"
            meaning = meaning if self.calendar else "A number that orders the rows, as in training"
        numbers = graph.input(name, "float64", ("rows",), f"{meaning}. NaN is missing.")
        seconds = op("Div", numbers, float(self.unit or 1))
        if self.serial:
            seconds = op("Round", op("Mul", op("Sub", numbers, float(SERIAL_OF_1970)), float(DAY)))
        for least, limit, unit in self.unit_ranges:
            seconds = op("Where", _inside(graph, numbers, least, limit), op("Div", numbers, unit), seconds)
        if not is_digits:
            return seconds
        dates, fits = _digits_to_onnx(graph, numbers, self.pattern or "")
        is_count = op("And", _inside(graph, seconds, *_RECENT), op("Not", _inside(graph, dates, *_RECENT)))
        return op("Where", op("And", fits, op("Not", is_count)), dates, seconds)

    def of_dates(self, dates: pa.Array) -> np.ndarray:
        """Text as seconds, with NaN where it is no date. A date without a zone is in UTC."""
        seconds = np.full(len(dates), np.nan)
        if self.pattern:
            seconds = _each_distinct(dates, lambda date: _by_pattern(date, self.pattern))
        if (left := np.isnan(seconds)).any():
            seconds[left] = _usual_dates(dates.filter(left), self.order)
        return seconds

    def moment(self, flag: str, text: str) -> float:
        """A time that the user gave with `flag`: as the column spells it, as a usual date, or as a number."""
        cell = pa.array([text.strip()])
        is_number = re.fullmatch(r"-?[0-9]+(\.[0-9]*)?", text.strip()) is not None
        if is_number and not self.calendar:
            return float(text) / (self.unit or 1)
        pattern = self.pattern if np.isfinite(_by_pattern(text.strip(), self.pattern)) else _digit_format(cell)
        if is_number and not pattern:
            return float(self.of_counts(np.array([float(text)]))[0])
        if np.isfinite(seconds := replace(self, pattern=pattern).of_dates(cell)[0]):
            return float(seconds)
        raise JaglineError(f"{flag} takes a time such as 2024-05-20 or '2024-05-20 13:30', or a number, not {text!r}")


@dataclass(frozen=True)
class TimeColumn:
    """The column that orders the rows. `clock` is a second column, if the time of day stands apart from the date."""

    name: str
    format: TimeFormat
    clock: str | None = None

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        return cls(content["name"], TimeFormat(**content["format"]), content["clock"])

    def read(self, chunk: Chunk, *, required: bool = False) -> np.ndarray:
        """Each row's time in seconds, as `TimeFormat.read` gives it."""
        remedy = "It orders the rows; to do without, pass --time-column none"
        names = [name for name in (self.name, self.clock) if name]
        if chunk.has_optional_keys and not required and not all(map(chunk.find, names)):
            return np.full(len(chunk), np.nan)
        name, *clocks = (chunk.require(name, remedy=remedy) for name in names)
        seconds = self.format.read(chunk, name, required=required)
        if clocks:
            text = pc.replace_substring_regex(chunk.text(clocks[0]), _NO_DAY, "")
            of_day = _usual_dates(pc.binary_join_element_wise("1970-01-01", text, " "), None)
            of_day[pc.equal(text, "").to_numpy(zero_copy_only=False)] = 0
            chunk.reject(np.isnan(of_day), lambda row: f"{shown(text[row].as_py())} is not a time of day")
            seconds = seconds + of_day
        return seconds


def find_time_column(
    samples: Mapping[str, ColumnSample], chosen: str | None, pattern: str | None, *, needed: bool = False
) -> TimeColumn | None:
    """The column that orders the rows: the `chosen` one, or one whose name says that it is the rows' own time.

    Args:
        samples: By `column_key`, of the columns that may be it.
        chosen: `--time-column`, as the file spells it, or "none".
        pattern: `--time-format`.
        needed: The order matters, as in a history. Any numbers under a usual name then serve, and a column that may
            hold the times is an error rather than being passed over.
    """
    if chosen and chosen.lower() == "none" and "none" not in samples:
        return None
    with_colons = (each for each in samples.values() if ord(":") in bytes_of(each.cells))
    clocks = [each for each in with_colons if share(each.cells, f"({_NO_DAY}|^){_CLOCK}$") > 0.9]
    ranked = sorted((each for each in samples.values() if _rank_of(each.name) is not None), key=_preference)
    candidates = [samples[column_key(chosen)]] if chosen else ranked
    paired = samples.get(re.sub("date|day", "time", column_key(chosen or "")))  # as order_time is with order_date
    clock = next((each for each in (*candidates, paired, *ranked) if each in clocks), None)
    if clock is not None and candidates[0] is clock:
        pattern = pattern if pattern and re.search("%[dj]", pattern) else None
        dated = [each for each in samples.values() if each not in clocks and share(each.cells, _DATE) > 0.9]
        candidates = [*ranked, *(dated if len(dated) == 1 else ())]
    for sample in (each for each in candidates if each not in clocks):
        is_chosen = column_key(chosen or "") == column_key(sample.name)
        named = is_chosen or (needed and clock is None and TIME.is_usual(sample.name))
        if (found := TimeFormat.of(sample, named=named, pattern=pattern)) is not None:
            _check_readable(sample, found)
            if not found.calendar and not is_chosen:
                _check_against_dates(sample, ranked)
            whole_days = found.calendar and not (sampled_seconds(sample, found) % DAY > 0).any()
            return TimeColumn(sample.name, found, clock.name if clock and whole_days else None)
        if not sample.mostly_numbers and share(sample.cells, r"[0-9]+\PN+[0-9]+\PN+[0-9]") > 0.9:
            raise _unclear(sample, "%d/%m/%Y %H:%M")
    if clock is not None and (needed or chosen):
        raise JaglineError(
            f"{clock.name} holds times of day, such as {shown(clock.cells[0].as_py())}, and no column gives their day; "
            "name the column of dates with --time-column, or keep the order of the rows with --time-column none"
        )
    if pattern:
        raise JaglineError("--time-format is that of --time-column; name the column too")
    for sample in samples.values() if needed else ():
        if share(sample.cells, _DATE) > 0.9 or (sounds_like_time(sample.name) and share(sample.cells, "[0-9]") > 0.9):
            raise JaglineError(
                f"{sample.name!r} may hold the times. If it does, pass --time-column {sample.name}; if the rows are in "
                "order of time already, pass --time-column none"
            )
    return None


def sounds_like_time(name: str) -> bool:
    return bool(_NAME_OF_TIME.fullmatch(column_key(name)) or _ENDING_OF_TIME.fullmatch(name))


def looks_like_times(cells: pa.Array) -> np.ndarray:
    """True for each cell that is written as a date or as a time of day."""
    return matches(cells, f"{_DATE}|^{_CLOCK}$")


def sampled_seconds(sample: ColumnSample, format: TimeFormat) -> np.ndarray:
    """The first distinct cells as seconds, with NaN for those that are no times."""
    return _seconds_of_text(sample.distinct[:1000], format)


def _seconds_of_text(text: pa.Array, format: TimeFormat) -> np.ndarray:
    cells = as_ids(text)
    seconds = format.of_counts(parse_numbers(cells, "unknown").values)
    is_date = np.isnan(seconds) | bool(format.pattern)
    seconds[is_date] = format.of_dates(cells.filter(is_date))
    return np.where(np.isfinite(seconds), seconds, np.nan)


def shown_moment(seconds: float) -> str:
    if not _RECENT[0] <= seconds < 2 * _RECENT[1]:
        return f"{seconds:.15g}"
    return str(np.datetime64(int(seconds), "s")).replace("T", " ").removesuffix(" 00:00:00")


def _rank_of(name: str) -> int | None:
    return next((rank for rank, usual in enumerate(_NAMES_OF_ORDER) if re.fullmatch(usual, column_key(name))), None)


def _preference(sample: ColumnSample) -> tuple[int | None, bool, str]:
    return _rank_of(sample.name), column_key(sample.name) != "timestamp", column_key(sample.name)


def _check_readable(sample: ColumnSample, format: TimeFormat) -> None:
    """A stray cell is a bad row, which is reported with its line. Many of them are the column's own format."""
    if len(sample.words) and not sample.mostly_numbers and not format.pattern:
        words = pc.unique(sample.words)[:1000]
        if np.isnan(format.of_dates(words)).mean() > 0.5:
            raise _unclear(sample, "%d/%m/%Y %H:%M")


def _check_against_dates(sample: ColumnSample, others: list[ColumnSample]) -> None:
    """Plain numbers under a name such as `time` may be a time of day, such as 930, which alone orders nothing."""
    numbers = parse_numbers(sample.rows, "unknown").values
    for other in others:
        if len(other.rows) == len(numbers) and (format := TimeFormat.of(other)) is not None:
            days = _seconds_of_text(other.rows, format)
            if (np.diff(days[np.lexsort((days, numbers))]) < 0).any():
                raise JaglineError(
                    f"{sample.name} holds numbers such as {sample.cells[0]} that are no dates, and {other.name} puts "
                    f"the rows in another order. If they are times of day, write them as 09:30:00; otherwise choose "
                    f"with --time-column {other.name} or --time-column {sample.name}"
                )


def _order_of(sample: ColumnSample, dates: pa.Array) -> str | None:
    """The one order of day, month and year that fits the column. The first rows of a log often leave that open."""
    unclear = dates.filter(np.isnan(_usual_dates(dates, None)) & matches(dates, _DATE))
    fitting = [order for order in _ORDERS if np.isfinite(_usual_dates(unclear, order)).mean() > 0.9] if unclear else []
    if not fitting:
        return None
    first = unclear[0].as_py()
    if "." in first.split()[0]:  # with points, the month never comes first
        fitting = [order for order in fitting if order != "mdy"] or fitting
    later: Iterator[pa.Array] = chain([unclear], sample.whole_column())
    while len(fitting) > 1 and (cells := next(later, None)) is not None:
        read = [np.isfinite(_usual_dates(pc.unique(cells), order)).sum() for order in fitting]
        fitting = [order for order, count in zip(fitting, read, strict=True) if count == max(read)]
    if "ymd" in fitting and len(fitting) > 1:  # days taken for years would scatter a log over decades
        moments = {order: _usual_dates(unclear, order) for order in fitting}
        spans = {order: np.nanmax(each) - np.nanmin(each) for order, each in moments.items()}
        fitting = [order for order in fitting if spans[order] <= max(5 * min(spans.values()), 2 * 365 * DAY)]
    if len(fitting) > 1:
        day = re.match(r"[0-9]+(.)[0-9]+.([0-9]+)", first)
        pattern = (day[1] if day else "/").join(["%d", "%m", "%Y" if not day or len(day[2]) > 2 else "%y"])
        raise _unclear(sample, pattern, _SWAPPED, first)
    return fitting[0]


def _unclear(
    sample: ColumnSample, pattern: str, why: str = "whose format is not known", cell: str = ""
) -> UnclearDates:
    return UnclearDates(
        f"{sample.name} holds dates such as {shown(cell or sample.cells[0].as_py())}, {why}. Name the format, as in "
        f"--time-column {sample.name} --time-format '{pattern}'; or if the rows have no times, pass --time-column none"
    )


def _digit_format(cells: pa.Array) -> str | None:
    """The pattern of dates without marks, such as 20240520, if the cells are such."""
    lengths = pc.unique(pc.binary_length(cells)).to_pylist()
    for pattern in _DIGIT_FORMATS.get(lengths[0], ()) if len(lengths) == 1 else ():
        if all(_is_recent(_by_pattern(cell, pattern)) for cell in cells.to_pylist()):
            return pattern
    return None


def _is_recent(seconds: Any) -> Any:
    return (seconds >= _RECENT[0]) & (seconds < _RECENT[1])


def _are_recent(seconds: np.ndarray, least: float = 0.9) -> bool:
    return bool(len(seconds)) and bool(_is_recent(seconds).mean() >= least)


def _by_pattern(text: str, pattern: str | None) -> float:
    """Seconds, or NaN. A pattern for the day alone also reads a usual time of day after it."""
    if not pattern:
        return math.nan
    text = text if "." in pattern else text.removesuffix(".0")  # pandas writes 20240520.0 once a date is missing
    if text.isdigit() and _DIGIT_PATTERN.fullmatch(pattern):  # a column of numbers has lost the zero of 01052024
        text = text.zfill(len(pattern) + 2 * pattern.count("Y"))
    try:
        moment = datetime.strptime(text, pattern)
    except re.error:  # strptime makes a regular expression with a named group for each code
        raise JaglineError(
            f"--time-format {pattern} has a code twice; %m is the month and %M the minute, as in '%Y-%m-%d %H:%M:%S'"
        ) from None
    except ValueError:
        if "%M" in pattern or not (parts := re.fullmatch(r"(.+?)[ T,]+([0-9]{1,2}:[0-9]{2}.*)", text)):
            return math.nan
        return _by_pattern(parts[1], pattern) + _of_day(parts[2])
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


@lru_cache(maxsize=1 << 17)
def _of_day(clock: str) -> float:
    return float(_usual_dates(pa.array([f"1970-01-01 {clock}"]), None)[0])


def _plain_times(column: pa.Array) -> np.ndarray | None:
    """Seconds, if the cells are ISO dates or have a type for times, with NaN for an empty one. Otherwise None."""
    if column.type == pa.string():
        return None if column.null_count else _iso_dates(empty_to_null(column))
    is_typed = pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)
    seconds = _iso_dates(column) if is_typed else None
    return None if seconds is None or ((seconds < _YEARS[0]) | (seconds >= _YEARS[1])).any() else seconds


def _iso_dates(dates: pa.Array) -> np.ndarray | None:
    """Seconds, if all the cells are ISO dates, which Arrow reads quickly. The first are tried alone, to fail early."""
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            dates[:_DATES_TRIED].cast(pa.timestamp("us", zone))
            return dates.cast(pa.timestamp("us", zone)).cast(pa.int64()).to_numpy(zero_copy_only=False) / 1e6
    return None


def _usual_dates(dates: pa.Array, order: str | None) -> np.ndarray:
    """Seconds of dates in any usual format, or NaN. Arrow reads the clocks, so that Python reads each day only once."""
    if (seconds := _iso_dates(pc.replace_substring(pc.replace_substring(dates, "/", "-"), " UTC", "Z"))) is not None:
        return seconds
    for name, hours in _ZONES.items() if matches(dates, " [A-Z]{2,3}T$").any() else ():
        dates = pc.replace_substring(dates, f" {name}", f" {hours:+03}:00")
    parts = pc.extract_regex(pc.replace_substring_regex(dates, r"[\s\pZ]+", " "), _DAY_AND_CLOCK)

    def number(name: str) -> np.ndarray:
        return np.nan_to_num(parse_numbers(pc.replace_substring(parts.field(name), ",", "."), "point").values)

    days = pc.binary_join_element_wise(parts.field("day"), parts.field("year"), "")
    hour, morning, evening = number("hour"), *(matches(parts.field("half"), each) for each in ("[Aa]", "[Pp]"))
    hour = np.where(hour > 24, np.nan, np.where(morning | evening, hour % 12 + 12 * evening, hour))
    zone = number("zone") * HOUR + np.where(matches(parts.field("zone"), "-"), -60, 60) * number("zone_minute")
    clock = hour * HOUR + number("minute") * 60 - zone
    return _each_distinct(days, lambda day: _start_of_day(day, order)) + clock + number("second")


def _by_iso(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        return math.nan
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _start_of_day(text: str, order: str | None) -> float:
    if not math.isnan(seconds := _by_iso(text)):  # ISO also has forms without colons, such as 20240520T0930
        return seconds
    words = re.findall(r"[0-9]+|[^\W0-9]+", re.sub(r"(?<=[0-9])(st|nd|rd|th)\b", "", _WEEKDAY.sub("", text)))
    spaced = " ".join(word if word.isdigit() else word[:3] for word in words)
    order = "dmy" if re.fullmatch(r"[0-9]{1,2}\.[0-9]{1,2}\.[0-9]{4}", text) else order  # as is usual with points
    patterns = chain(_ORDERS.get(order or "", ()), _PLAIN_DAYS) if len(words) == 3 else ()
    return next((seconds for each in patterns if not math.isnan(seconds := _by_pattern(spaced, each))), math.nan)


def _inside(graph: Any, values: str, least: float, limit: float) -> str:
    return graph.op("And", graph.op("GreaterOrEqual", values, float(least)), graph.op("Less", values, float(limit)))


def _digits_to_onnx(graph: Any, numbers: str, pattern: str) -> tuple[str, str]:
    """Nodes for the seconds of dates such as 20240520, and for whether each number is such a date."""
    op = graph.op

    def over(value: Any, divisor: int) -> str:
        return op("Floor", op("Div", value, float(divisor)))

    def total(*terms: tuple[Any, int]) -> str:
        return op("Sum", *(op("Mul", value, float(factor)) for value, factor in terms))

    parts: dict[str, Any] = {"m": 1.0, "d": 1.0, "H": 0.0, "M": 0.0, "S": 0.0}
    for code in reversed(pattern[1::2]):
        size = 10_000 if code == "Y" else 100
        parts[code], numbers = op("Mod", numbers, float(size), fmod=1), over(numbers, size)
    fits = op("Equal", numbers, 0.0)
    for code, bounds in {"m": (1, 13), "d": (1, 32), "H": (0, 24), "M": (0, 60), "S": (0, 62)}.items():
        fits = op("And", fits, _inside(graph, parts[code], *bounds))
    if "y" in parts:
        parts["Y"] = op("Add", parts["y"], op("Where", op("Less", parts["y"], 69.0), 2000.0, 1900.0))
    # Howard Hinnant's days_from_civil, whose year starts in March so that the leap day comes last.
    months = total((parts["Y"], 12), (parts["m"], 1), (-3.0, 1))
    year, month = over(months, 12), op("Mod", months, 12.0, fmod=1)
    leap_days = total((over(year, 4), 1), (over(year, 100), -1), (over(year, 400), 1))
    day_of_year = op("Add", over(total((month, 153), (2.0, 1)), 5), parts["d"])
    days = total((year, 365), (leap_days, 1), (day_of_year, 1), (719_469.0, -1))
    return total((days, DAY), (parts["H"], HOUR), (parts["M"], 60), (parts["S"], 1)), fits


def _each_distinct(cells: pa.Array, parse: Any) -> np.ndarray:
    distinct = cells.dictionary_encode()
    return np.array([parse(cell) for cell in distinct.dictionary.to_pylist()], float)[distinct.indices.to_numpy()]
