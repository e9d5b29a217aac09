"""Cells as points in time."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.formats._cells import MISSING
from jagline.formats._chunk import Chunk
from jagline.util._errors import JaglineError

# Dates that can be read in one way only, as 01/02/2024 cannot.
_PLAIN_DATES = [day + hour for day in ("%d.%m.%Y", "%d %b %Y", "%b %d, %Y") for hour in ("", " %H:%M", " %H:%M:%S")]


def read_times(chunk: Chunk, name: str, time_format: str | None = None, *, required: bool = True) -> np.ndarray:
    """A column as float64: numbers as they are, and dates as seconds since 1970. A date without a zone is in UTC.

    Args:
        time_format: As `strptime` takes it, for cells that are neither numbers nor ISO dates.
        required: An empty cell is a bad row. Otherwise it is NaN.
    """
    text = chunk.text(name)
    numbers, words = chunk.is_number(name)
    is_date = numbers | words if time_format else words
    if time_format or is_date.sum() > numbers.sum():
        times = np.full(len(chunk), np.nan)
        times[is_date] = seconds_of_dates(text.filter(is_date), time_format)
    else:
        times = chunk.numbers(name)
    unreadable = ~np.isfinite(times)
    if not required and unreadable.any():
        unreadable &= ~pc.is_in(pc.ascii_lower(text), pa.array([*MISSING, "nat"])).to_numpy(zero_copy_only=False)
    wanted = (
        f"--time-format {time_format}" if time_format else "a number or an ISO date (for others, see --time-format)"
    )
    chunk.reject(unreadable, lambda row: f"{name} is {text[row].as_py()[:40]!r}, which is not {wanted}")
    return times


def seconds_of_dates(dates: pa.Array, time_format: str | None) -> np.ndarray:
    """Seconds since 1970, with NaN for text that is no date."""
    if time_format is None:
        dates = pc.replace_substring(pc.replace_substring(dates, "/", "-"), " UTC", "Z")
        for zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                return dates.cast(pa.timestamp("us", zone)).cast(pa.int64()).to_numpy() / 1e6
    distinct = dates.dictionary_encode()
    parsed = np.array([parse_date(date, time_format) for date in distinct.dictionary.to_pylist()])
    return parsed[distinct.indices.to_numpy()]


def parse_date(text: str, time_format: str | None) -> float:
    if time_format and "." not in time_format:  # pandas writes 20240520.0 once a date of the column is missing
        text = text.removesuffix(".0")
    for pattern in [time_format] if time_format else [None, *_PLAIN_DATES]:
        try:
            moment = datetime.strptime(text, pattern) if pattern else datetime.fromisoformat(text)
        except ValueError:
            continue
        except re.error:  # strptime makes a regular expression with a named group for each code
            raise JaglineError(
                f"--time-format {time_format} has a code twice; %m is the month and %M the minute, "
                "as in '%Y-%m-%d %H:%M:%S'"
            ) from None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return math.nan
