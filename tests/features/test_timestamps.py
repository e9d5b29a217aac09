"""Which column orders the rows, and what moment each cell is."""

import re
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pyarrow as pa
import pytest

from jagline import JaglineError
from jagline.features._samples import SAMPLE_ROWS, take_samples
from jagline.features._timestamps import TimeFormat, find_time_column
from jagline.formats import MemoryRows, read_table

MOMENTS = [datetime(2024, 3, 4, 0, 5, tzinfo=UTC) + timedelta(hours=37 * step, minutes=step) for step in range(30)]
SECONDS = [moment.timestamp() for moment in MOMENTS]


def times_of(columns, chosen=None, pattern=None, needed=False):
    def read():
        return read_table(MemoryRows(pa.table(columns)).file())

    found = find_time_column(take_samples(read), chosen, pattern, needed=needed)
    return found and np.concatenate([found.read(chunk) for chunk in read()]).tolist()


def spelt(pattern):
    return [moment.strftime(pattern) for moment in MOMENTS]


@pytest.mark.parametrize("needed", [False, True])
@pytest.mark.parametrize(
    "cells",
    [
        *map(spelt, ["%Y-%m-%d %-H:%M", "%Y/%-m/%-d %H:%M:%S", "%d-%m-%Y %H:%M", "%-m/%-d/%y %-I:%M %p", "%Y%m%d%H%M"]),
        *map(spelt, ["%d.%m.%Y %H:%M", "%b %-d, %Y, %I:%M:%S %p", "%d %B %Y %H:%M", "%d/%b/%Y:%H:%M:%S %z"]),
        *map(spelt, ["%a %b %d %H:%M:%S %z %Y", "%a, %d %b %Y %H:%M:%S GMT", "%Y-%m-%dT%H:%M:%S.%fZ", "%d%b%Y:%H:%M"]),
        [moment.astimezone(timezone(-timedelta(hours=3.5))).strftime("%Y-%m-%d %-H:%M%z") for moment in MOMENTS],
        *([int(second * unit) for second in SECONDS] for unit in (1, 10**3, 10**6, 10**9)),
        [f"{second / 86_400 + 25_569:.8f}" for second in SECONDS],
        [str(int(second * 1000)) for second in SECONDS[:15]] + spelt("%Y-%m-%d %H:%M")[15:],
        [int(second * 1000) for second in SECONDS[:28]] + list(map(int, SECONDS[28:])),
        [int(second * 1000) for second in SECONDS[:15]] + list(map(int, SECONDS[15:])),
        *map(spelt, ["%y/%m/%d %H:%M", "%d/%m/%y %H:%M", "%y.%m.%d %H:%M", "%d.%m.%y %H:%M"]),
        [moment.astimezone(timezone(-timedelta(hours=5))).strftime("%Y-%m-%d %H:%M EST") for moment in MOMENTS],
        MOMENTS,
        *(pa.array(MOMENTS, pa.timestamp(unit, "+05:30")) for unit in ("s", "ns")),
    ],
    ids=lambda cells: str(cells[-1]),
)
def test_usual_spellings_give_the_same_moments(cells, needed):
    assert times_of({"timestamp": cells}, needed=needed) == SECONDS


@pytest.mark.parametrize(("chosen", "pattern"), [(None, None), ("date", None), ("time", None), (None, "%H:%M:%S")])
@pytest.mark.parametrize("day", ["%Y-%m-%d", "%Y%m%d", "%d/%m/%Y"])
def test_a_date_and_a_clock_are_joined(day, chosen, pattern):
    assert times_of({"date": spelt(day), "time": spelt("%H:%M:%S")}, chosen, pattern) == SECONDS


@pytest.mark.parametrize("kind", [pa.string(), pa.timestamp("ns"), pa.date32()], ids=str)
def test_an_empty_cell_among_dates_is_a_missing_time(kind):
    found = times_of({"timestamp": pa.array(["2024-03-04", None, "1969-12-31"]).cast(kind)})
    np.testing.assert_equal(found, [1_709_510_400, np.nan, -86_400])


def test_a_clock_alone_does_not_order_rows():
    columns = {"time": spelt("%H:%M:%S")}
    assert times_of(columns) is None and times_of(columns, "none", needed=True) is None
    with pytest.raises(JaglineError, match="no column gives their day"):
        times_of(columns, pattern="%H:%M:%S", needed=True)


def test_counts_keep_their_order_at_any_size():
    counts = [10**power + step for power in (9, 11, 14) for step in (-1, 0, 1)]
    assert np.all(np.diff(times_of({"step": [0, *counts]}, "step")) > 0)
    assert np.all(np.diff(times_of({"time": list(range(10**11 - 5, 10**11 + 5))}, needed=True)) > 0)


def test_later_rows_settle_the_order_of_day_and_month():
    assert (
        times_of({"date": ["12/1/2010"] * SAMPLE_ROWS + ["12/13/2010"]})[0]
        == datetime(2010, 12, 1, tzinfo=UTC).timestamp()
    )


@pytest.mark.parametrize("pattern", ["%d/%m/%Y %-H:%M", "%d-%m-%Y", "%d/%m/%y"])
def test_dates_that_stay_unclear_are_refused_with_a_format_that_reads_them(pattern):
    columns = {"date": spelt(pattern)[:5]}
    with pytest.raises(JaglineError, match="before or after the month") as error:
        times_of(columns)
    found = times_of(columns, "date", re.search("--time-format '(.*?)'", str(error.value))[1])
    assert found == [second if "%M" in pattern else second // 86_400 * 86_400 for second in SECONDS[:5]]
    assert times_of(columns, "none") is None


def test_times_in_an_unknown_format_are_refused():
    columns = {"click_time": spelt("%Y年%m月%d日%H時%M分")}
    with pytest.raises(JaglineError, match="format is not known"):
        times_of(columns)
    assert times_of(columns, None, "%Y年%m月%d日%H時%M分") == SECONDS


@pytest.mark.parametrize("name", ["last_seen_dt", "InvoiceDate", "when"])
def test_a_history_does_not_pass_over_a_column_of_dates(name):
    columns = {name: spelt("%Y-%m-%d %H:%M")}
    with pytest.raises(JaglineError, match=f"--time-column {name}"):
        times_of(columns, needed=True)
    assert times_of(columns, name, needed=True) == SECONDS and times_of(columns) is None


def test_a_time_format_with_the_month_for_the_minute_is_explained():
    with pytest.raises(JaglineError, match="has a code twice") as raised:
        TimeFormat(pattern="%Y-%m-%d %H:%m:%S").of_date("2024-01-02 00:05:00")
    assert TimeFormat(pattern=str(raised.value).split("'")[1]).of_date("2024-01-02 00:05:00") == 1_704_153_900


@pytest.mark.parametrize(("pattern", "step"), [("%Y-%m-%d-%H", 3600), ("%m%d%Y", 86_400), ("%-d%m%Y", 86_400)])
def test_coarser_spellings(pattern, step):
    assert times_of({"date": spelt(pattern)}, needed=True) == [second // step * step for second in SECONDS]


def test_other_clocks_beside_a_date():
    days = spelt("%Y-%m-%d")
    assert times_of({"date": days, "time": spelt("1899-12-30 %H:%M:%S")}) == SECONDS
    assert times_of({"order_date": days, "order_time": spelt("%H:%M")}, "order_date") == SECONDS
    columns = {"date": days, "time": spelt("%H%M")}
    with pytest.raises(JaglineError, match="write them as 09:30:00; otherwise choose with --time-column date"):
        times_of(columns, needed=True)
    assert (
        times_of(columns, "date", needed=True) == times_of(columns) == [second // 86_400 * 86_400 for second in SECONDS]
    )
    assert times_of({"date": days, "time": range(30)}, needed=True) == list(range(30))
