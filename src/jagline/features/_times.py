"""Timestamps: which columns hold them, and their hour and weekday, in UTC."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.features._samples import ColumnSample, share
from jagline.features._schema import Field, Kind
from jagline.formats import Chunk
from jagline.formats._cells import as_ids
from jagline.formats._chunk import column_key
from jagline.formats._times import read_times, seconds_of_dates
from jagline.util._errors import JaglineError
from jagline.util._messages import say

_NAME_OF_TIME = re.compile(
    r".*(time|timestamp|(?<!candi)date|createdat)(s|sec|ms|us|ns|utc)?|ts|dt|ds|day|hour|created"
)
_ENDING_OF_TIME = re.compile(r".*([_ -](?i:ts|dt|at)|[a-z](Ts|Dt|At))")
_PLAIN_DATE = (
    r"^[0-9]{4}[-/][0-9]{2}[-/][0-9]{2}|^[0-9]{2}\.[0-9]{2}\.[0-9]{4}|^([0-9]+ \pL{3}|\pL{3} [0-9]+,) [0-9]{4}"
)
_DAY_AND_MONTH = r"^[0-9]{1,2}[-/][0-9]{1,2}[-/][0-9]{4}"
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
# Names of the time at which the row itself happened, unlike `signup_date`, in order of preference.
_NAME_OF_ORDER = [
    re.compile(r"(event|click|impression|log|request|unix|server)?(timestamp|time|datetime|ts)(s|sec|ms|us|ns|utc)?"),
    re.compile(r"(created|logged)(at)?|hour"),
    re.compile(r"(event|click|impression|log)?(date|day|dt|ds)"),
]
_DIGIT_FORMATS = {8: ("%Y%m%d", "%y%m%d%H"), 10: ("%Y%m%d%H",), 12: ("%Y%m%d%H%M",), 14: ("%Y%m%d%H%M%S",)}
_EARLIEST, _LATEST = 631_152_000, 2_524_608_000  # the years 1990 and 2050
HOUR, DAY = 3600, 86_400
WEEKDAY_OF_1970 = 3  # a Thursday, counted from Monday
UNITS = {1e17: 1e9, 1e14: 1e6, 1e11: 1e3}  # in a second, for counts since 1970 of at least each size
EDGES = {"hour": [float(hour) for hour in range(1, 24)], "weekday": [float(day) for day in range(1, 7)]}


def time_fields(sample: ColumnSample, *, named: bool = False, time_format: str | None = None) -> list[Field]:
    """The column's fields if it holds times: the time itself, and the weekday and hour where it has them.

    Args:
        named: The user says that it does. It may then hold any numbers that order the rows.
    """
    cells = as_ids(sample.distinct[:1000])
    if time_format is None and share(cells, _DAY_AND_MONTH) > 0.9:
        time_format = _day_and_month_format(sample.name, cells)
        if time_format is None and not named:
            return []
    if time_format is None and sample.mostly_numbers:
        if not (named or _NAME_OF_TIME.fullmatch(column_key(sample.name)) or _ENDING_OF_TIME.fullmatch(sample.name)):
            return []
        digits = cells.filter(pc.match_substring_regex(cells, r"^[0-9]+(\.[0-9]*)?$"))
        time_format = _digit_format(digits)
        seconds = seconds_of_dates(digits, time_format) if time_format else in_seconds(digits.cast("f8").to_numpy())
        if not _are_recent(seconds):
            return [Field(sample.name, "time")] if named else []
    elif named or time_format or share(cells, _PLAIN_DATE) > 0.9:
        seconds = seconds_of_dates(cells, time_format)
        if not named and np.isnan(seconds).mean() > 0.1:
            return []
    else:
        return []
    kinds: list[Kind] = ["time", "weekday", "hour"] if (seconds % DAY > 0).any() else ["time", "weekday"]
    return [Field(sample.name, kind, time_format=time_format) for kind in kinds]


def ordering_column(fields: list[Field]) -> str | None:
    """The column of times whose name says that it is the rows' own."""
    timed = [each.name for each in fields if each.kind == "time"]
    return next((name for usual in _NAME_OF_ORDER for name in timed if usual.fullmatch(column_key(name))), None)


def read_seconds(chunk: Chunk, name: str, time_format: str | None, *, required: bool) -> np.ndarray:
    return in_seconds(read_times(chunk, name, time_format, required=required))


def reading_of(kind: Kind, seconds: np.ndarray) -> np.ndarray:
    if kind == "hour":
        return seconds // HOUR % 24
    return (seconds // DAY + WEEKDAY_OF_1970) % 7 if kind == "weekday" else seconds


def parse_moment(flag: str, text: str, time_format: str | None) -> float:
    """A time that the user gave, in the column's own spelling or as an ISO date."""
    cell = pa.array([text.strip()])
    if time_format and np.isfinite(seconds := seconds_of_dates(cell, time_format)[0]):
        return float(seconds)
    is_digit_date = _digit_format(cell) is not None and "." not in text
    if re.fullmatch(r"-?[0-9]+(\.[0-9]*)?", text.strip()) and not is_digit_date:
        return float(in_seconds(np.array([float(text)]))[0])
    if np.isfinite(seconds := seconds_of_dates(cell, _digit_format(cell))[0]):
        return float(seconds)
    raise JaglineError(f"{flag} takes a time such as 2024-05-20 or '2024-05-20 13:30', or a number, not {text!r}")


def shown_moment(seconds: float) -> str:
    if seconds < _EARLIEST:
        return f"{seconds:g}"
    return str(np.datetime64(int(seconds), "s")).replace("T", " ").removesuffix(" 00:00:00")


def _day_and_month_format(name: str, cells: pa.Array) -> str | None:
    """For dates such as 05/20/2024, if only one order of day and month fits them."""
    mark = "/" if "/" in cells[0].as_py() else "-"
    formats = (mark.join([*order, "%Y"]) + clock for order in (("%d", "%m"), ("%m", "%d")) for clock in _CLOCKS)
    fitting = [each for each in formats if np.isfinite(seconds_of_dates(cells, each)).all()]
    if len(fitting) == 1:
        return fitting[0]
    say(
        f"warning: {name} holds dates whose format cannot be told, so they are not read as times. Name it, as in "
        f"--time-column {name} --time-format '{fitting[0] if fitting else '%d/%m/%Y'}'"
    )
    return None


def _digit_format(cells: pa.Array) -> str | None:
    """For dates without marks, such as 20240520."""
    lengths = pc.unique(pc.binary_length(cells)).to_pylist()
    candidates = _DIGIT_FORMATS.get(lengths[0], ()) if len(lengths) == 1 else ()
    return next((each for each in candidates if _are_recent(seconds_of_dates(cells, each), least=1)), None)


def _are_recent(seconds: np.ndarray, least: float = 0.9) -> bool:
    return bool(len(seconds)) and bool(np.mean((seconds >= _EARLIEST) & (seconds < _LATEST)) >= least)


def in_seconds(times: np.ndarray) -> np.ndarray:
    """Counts of milliseconds, microseconds or nanoseconds since 1970 are told from seconds by their size."""
    return times / np.select([times >= least for least in UNITS], list(UNITS.values()), 1)
