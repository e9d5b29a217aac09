"""Ids, lists and times in logs of interactions follow the rules that all recipes share."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jagline as jl
from jagline.interactions._histories import HistoryRows, moment_in

NUMBERS = [[11, 12, 13], [12], [14, 11]]
NAMES = [["red wine", "figs", "salt, coarse"], ["red wine"], ["figs", "dark rye"]]
ORDER = ["a", "b", "c", "d"]
MOMENTS = pd.to_datetime(["2023-05-09 21:00", "2023-05-10 15:30", "2023-05-14 09:00", "2023-06-02 08:00"])
SECONDS = MOMENTS.as_unit("s").astype("int64").to_numpy()
each_recipe = pytest.mark.parametrize("recipe", ["din", "sasrec"])


@pytest.fixture
def table(tmp_path):
    def written(name="table.csv", **columns):
        pd.DataFrame(columns).to_csv(tmp_path / name, index=False)
        return tmp_path / name

    return written


@pytest.fixture
def log(table):
    """One user's items, the latest first, with these columns of times."""

    def written(name="log.csv", rows=slice(None), **times):
        return table(
            name, user="ann", **{key: list(cells)[rows][::-1] for key, cells in ({"item": ORDER} | times).items()}
        )

    return written


def as_text(lists):
    return sorted([str(item) for item in items] for items in lists)


@each_recipe
@pytest.mark.parametrize(
    ("lists", "spell"),
    [
        (NUMBERS, lambda items: "{" + ",".join(map(str, items)) + "}"),
        (NUMBERS, lambda items: "^".join(map(str, items))),
        (NUMBERS, lambda items: str(list(np.array(items)))),
        (NUMBERS, lambda items: str(np.array([*items, np.nan]))),
        (NUMBERS, lambda items: str(tuple(items))),
        (NAMES, str),
        (NAMES, json.dumps),
        (NAMES, "|".join),
        (NAMES, lambda items: repr(np.array(items))),
    ],
)
def test_every_spelling_of_a_list_gives_the_same_history(table, pack, recipe, lists, spell):
    assert pack(table(user=list("xyz"), history=list(map(spell, lists))), recipe=recipe)[1] == as_text(lists)


def test_a_history_and_a_candidate_are_spelt_alike(table, pack):
    rows = table(history=[str(list(np.array(items))) for items in NUMBERS], item=[12.0, 14.0, 13.0], label=[1, 0, 1])
    assert "with 4 items" in pack(rows)[0]


def test_a_stray_mark_does_not_become_the_separator(table, pack):
    histories = pack(table(user=range(200), history=["a b c"] * 199 + ["a b,c"]))[1]
    assert histories == [["a", "b", "c"]] * 199 + [["a", "b,c"]]


@each_recipe
def test_a_list_that_was_cut_is_refused(table, pack, tmp_path, recipe):
    histories = {"user": ["x", "y"], "history": [np.arange(2000), np.arange(3)]}
    said, _ = pack(table(**histories), recipe=recipe, status=2)
    assert "cut when it was saved" in said and "Parquet" in said
    pd.DataFrame(histories).to_parquet(tmp_path / "again.parquet")
    assert pack(tmp_path / "again.parquet", recipe=recipe)[1] == as_text(histories["history"])


def test_lists_of_objects_are_refused(table, pack):
    rows = table(history=[json.dumps([{"id": 1}])], item=[2], label=[1])
    assert "history lists objects" in pack(rows, status=2)[0]


@pytest.mark.parametrize("pattern", ["{} 0 0 0", "0 0 0 {}"])
def test_padding_is_left_out(table, pack, pattern):
    cells = [pattern.format(f"{n} {n + 1}") for n in (3, 5, 7)]
    said, histories = pack(table(user=list("xyz"), history=cells))
    assert "--padding none" in said and histories == as_text([[3, 4], [5, 6], [7, 8]])
    assert pack(table(user=list("xyz"), history=cells), "--padding", "none")[1] == sorted(map(str.split, cells))

    uneven = table(user=list("wxyz"), history=[*cells, "9 3"])
    assert "pass --padding=0" in pack(uneven)[0]
    assert pack(uneven, "--padding=0")[1] == [*histories, ["9", "3"]]


@each_recipe
def test_exponents_are_written_out_and_rounded_ids_refused(table, pack, recipe):
    ids = table(user=["2e+05", "200000"] * 2, item=["7", "7.0e+00", "3e+06", "3000000"], time=range(4))
    assert pack(ids, recipe=recipe)[1] == [["7", "7", "3000000", "3000000"]]
    for column in ("user", "item"):
        rounded = table(**{"user": "ann", "item": ["a", "b"], column: ["4.56789E+15"] * 2})
        assert f"{column} has the id '4.56789E+15', which lost digits" in pack(rounded, recipe=recipe, status=2)[0]


@each_recipe
@pytest.mark.parametrize(
    "times",
    [
        {"date": MOMENTS.strftime("%Y-%m-%d"), "time": MOMENTS.strftime("%H:%M:%S")},
        {"date": MOMENTS.strftime("%Y%m%d"), "time": MOMENTS.strftime("%I:%M %p")},
        {"date": MOMENTS.strftime("%d-%m-%Y")},
        {"click_time": MOMENTS.strftime("%m/%d/%Y %H:%M")},
        {"date": SECONDS // 86400 + 25569},
    ],
)
def test_usual_times_need_no_option(log, pack, recipe, times):
    said, histories = pack(log(**times), recipe=recipe)
    assert histories == [ORDER] and "not used" not in said


@each_recipe
def test_files_may_spell_their_times_differently(log, pack, recipe):
    spellings = [SECONDS * 1000, MOMENTS, SECONDS, SECONDS * 10**9]
    files = [log(f"{n}.csv", slice(n, n + 1), timestamp=times) for n, times in enumerate(spellings)]
    assert pack(*files, recipe=recipe)[1] == pack(*reversed(files), recipe=recipe)[1] == [ORDER]


def test_a_later_file_settles_whether_the_day_comes_first(log, pack):
    days = ["02/03/2024", "01/04/2024", "03/04/2024", "25/04/2024"]
    early, late = log("early.csv", slice(0, 3), date=days), log("late.csv", slice(3, 4), date=days)
    assert pack(early, late)[1] == [ORDER]
    assert "--time-format '%d/%m/%Y'" in pack(early, status=2)[0]
    assert pack(early, "--time-format", "%d/%m/%Y")[1] == [ORDER[:3]]


@each_recipe
@pytest.mark.parametrize(("name", "cells"), [("seen_on", MOMENTS), ("watchtime", [5, 30, 31, 90])])
def test_a_column_that_may_hold_the_times_is_never_passed_over(log, pack, recipe, name, cells):
    file = log(**{name: cells})
    said, _ = pack(file, recipe=recipe, status=2)
    assert f"--time-column {name}" in said and "--time-column none" in said
    assert pack(file, "--time-column", name, recipe=recipe)[1] == [ORDER]
    assert pack(file, "--time-column", "none", recipe=recipe)[1] == [ORDER[::-1]]


def test_a_far_date_in_old_parquet_comes_last(pack, tmp_path):
    times = pa.array(np.array(["9999-12-31", "2020-01-01", "1500-01-01"], "datetime64[s]"))
    rows = pa.table({"user": ["ann"] * 3, "item": list("cba"), "timestamp": times})
    pq.write_table(rows, tmp_path / "log.parquet", use_deprecated_int96_timestamps=True)
    assert pack(tmp_path / "log.parquet")[1] == [ORDER[:3]]


@pytest.mark.parametrize(
    "times",
    [
        SECONDS,
        SECONDS * 1000 + 7,
        SECONDS * 10**6 + 7,
        SECONDS * 10**9,
        MOMENTS.strftime("%Y%m%d").astype(int),
        SECONDS // 86400 + 25569,
    ],
    ids=["s", "ms", "us", "ns", "digits", "serial"],
)
def test_a_store_keeps_the_logs_own_numbers_and_is_cut_by_date(log, pack, tmp_path, times):
    pack(log(date=times), recipe="sasrec")
    histories = HistoryRows.of(jl.Store(tmp_path / "store")).histories
    assert histories.store[0]["times"] == list(map(float, times))
    for text in ("2023-05-12", "20230512", str(times[2])):
        assert moment_in(histories, "--test-from", text, None) == float(times[2])


def test_stores_in_different_units_are_joined_in_order_of_time(log, command, pack, tmp_path):
    for name, rows, times in (("early", slice(0, 2), SECONDS * 1000), ("late", slice(2, 4), SECONDS)):
        command("pack", "sasrec", log(rows=rows, time=times), "--out", tmp_path / name)
    assert pack(tmp_path / "late", tmp_path / "early", recipe="sasrec")[1] == [ORDER]


def test_na_is_an_item_only_among_codes_like_it(table, pack):
    assert pack(table(user="ann", item=["NA", "US", "DE"], time=range(3)))[1] == [["NA", "US", "DE"]]
    assert "means that it is missing" in pack(table(user="ann", item=["NA", "tea", "jam"], time=range(3)), status=2)[0]
