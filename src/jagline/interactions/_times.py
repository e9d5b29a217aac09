"""Cutting timed histories at a point in time."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import jagline as jl
from jagline.formats import BadRows, MemoryRows, read_table, read_times
from jagline.interactions._histories import Histories
from jagline.interactions._lists import Lists

_UNITS_FROM = (1e11, 1e14, 1e17)  # times this large count milli-, micro- or nanoseconds since 1970


def moment_in(histories: Histories, flag: str, text: str | None, time_format: str | None) -> float | None:
    """The time that the user gave for `flag`, in the log's own unit. The log must have times before and after it."""
    if text is None:
        return None
    if "times" not in histories.store.schema:
        raise jl.JaglineError(f"{flag} needs a log with times; if it has such a column, pass --time-column")
    ranges = [pc.min_max(pc.list_flatten(batch["times"])) for batch in histories.store.batches(["times"])]
    first, last = (pc.min_max([each[end] for each in ranges])[end].as_py() or 0 for end in ("min", "max"))
    moment, is_number = _parsed(text, time_format)
    if np.isnan(moment):
        raise jl.JaglineError(
            f"{flag} takes a time such as 2024-05-20 or '2024-05-20 13:30', or a number, not {text!r}"
        )
    if is_number and not first < moment <= last and re.fullmatch(r"(19|20)[0-9]{6}", text):
        moment, is_number = _parsed(text, "%Y%m%d")
    if not is_number:
        moment *= 1000.0 ** np.searchsorted(_UNITS_FROM, last)
    if not first < moment <= last:
        raise jl.JaglineError(
            f"{flag} {text} is the time {moment:.15g}, and the log's are from {first:.15g} to {last:.15g}; give a time "
            "between those"
        )
    return float(moment)


def count_before(histories: pa.RecordBatch, time: float) -> np.ndarray:
    """How many of each history's items are earlier."""
    times = Lists.from_arrow(histories["times"])
    return times.filter(times.values < time).lengths


def _parsed(text: str, time_format: str | None) -> tuple[float, bool]:
    """The time in `time_format`, or else as a number or an ISO date; and whether it was a number."""
    (cell,) = read_table(MemoryRows({"time": text}).file(), bad_rows=BadRows(skip=True))
    if time_format and np.isfinite(seconds := read_times(cell, "time", time_format)[0]):
        return seconds, False
    return read_times(cell, "time")[0], cell.is_number("time")[0][0]
