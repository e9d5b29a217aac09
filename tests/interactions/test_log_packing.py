"""Logs, sequences and labelled rows in each of their formats become the same stored histories."""

import gzip
import subprocess
import sys
import tempfile
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from interaction_logs import (
    EVENTS,
    SEQUENCES,
    START,
    categories_of,
    histories_of,
    lines,
    paddle_lines,
    read,
    sequences,
    write,
)

import jagline as jl
from jagline.formats._keys import hash_integers
from jagline.interactions._histories import HistoryRows
from jagline.interactions._logs import EVENT, EventsByUser
from jagline.pipeline._packing import pack, prepare
from jagline.recipes import Data
from jagline.recipes.din import recipe
from jagline.recipes.din._options import Options

LOGS = {
    "movielens": lines("userId,movieId,rating,timestamp", "{0},{1},{2}.0,{3}"),
    "spreadsheet": ["Export", *lines("Date;Product ID;Customer", "{4:%Y-%m-%d %H:%M};{1};{0}")],
    "zones": lines("user\titem\ttime", "{0}\t{1}\t{4:%Y/%m/%dT%H:%M:%S}+02:00"),
    "month names": lines("user,item,date", "{0},{1},{4:%d %b %Y}"),
    "spaces": lines("user item time", "{0} {1} {3}"),
    "no header": lines("", "{0}\t{1}\t{2}\t{3}"),
    "no header, spaces": lines("", "{0} {1} {3}"),
    "no header, semicolons": lines("", "{0};{1};{2};{3}"),
    "colons": lines("", "{0}::{1}::{2}::{3}"),
    "amazon": lines(
        "", '{{"reviewerID": "{0}", "asin": "{1}", "reviewTime": "1 2, 2013", "overall": {2}, "unixReviewTime": {3}}}'
    ),
    "no times": ["user,item"] + [f"{user},{item}" for user, items in SEQUENCES.items() for item in items],
    "pairs": [f"{user} {item}" for user, items in SEQUENCES.items() for item in items],
    "sequences": sequences(),
    "sequences, tabs": [line.replace(" ", "\t") for line in sequences()],
    "sequences, table": ["user,history"] + [line.replace(" ", ",", 1) for line in sequences()],
}


def content(rows):
    """All but the times, which only some layouts have."""
    return list(rows.histories.store.batches(["user", "items", "passed"])), rows.histories.catalog.store.fingerprint


@pytest.mark.parametrize("layout", LOGS)
def test_every_layout_of_a_log_gives_the_same_histories(tmp_path, layout):
    rows = read(write(tmp_path, LOGS[layout]))
    assert sorted(histories_of(rows)) == sorted(SEQUENCES.values())
    assert content(rows) == content(read(write(tmp_path, sequences())))


def test_parquet_compressed_parts_stores_and_named_columns_give_the_same_histories(tmp_path):
    expected = content(read(write(tmp_path, sequences())))
    frame = pd.DataFrame(EVENTS, columns=["user", "item", "rating", "time"])
    frame.assign(time=pd.to_datetime(frame["time"], unit="s")).to_parquet(tmp_path / "log.parquet")
    assert content(read(tmp_path / "log.parquet")) == expected

    for name, part in (("a.gz", frame[:70]), ("b.gz", frame[70:])):
        (tmp_path / name).write_bytes(gzip.compress(part.to_csv(index=False).encode("utf-16")))
    assert content(read(tmp_path / "*.gz")) == expected

    halves = [write(tmp_path, sequences()[start::2], f"half-{start}") for start in (0, 1)]
    assert content(read(*(read(half).store.path for half in halves))) == expected

    odd = write(tmp_path, lines("wer,was,wann", "{0},{1},{4:%d/%m/%Y}"))
    names = {"user_column": "wer", "item_column": "was", "time_column": "wann", "time_format": "%d/%m/%Y"}
    assert content(read(odd, **names)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "# made in May\nuser items\n1 7 8 9\n2 8 7\n",
        "Shop's sequences\n\n1 7.0 8 9\n2 8 7",
        "Details,Values\nuser,history\n1,7|8|9\n2,\"['8', '7']\"\n",
        "1,7,1500000001,\n1,8,1500000002,\n1.0,9,1500000003,\n2,8,1500000001,\n2,7.0,1500000002,\n",
    ],
)
def test_titles_and_other_spellings_give_the_clean_histories(tmp_path, text):
    assert sorted(histories_of(read(write(tmp_path, text)))) == [["7", "8", "9"], ["8", "7"]]


def test_ties_break_alike_in_any_order_of_rows_and_repeated_rows_count_once(tmp_path):
    rows = [f"{user},{item},{START + 86400 * (place // 4)}" for user in "ab" for place, item in enumerate("pqrstuvw")]
    first = histories_of(read(write(tmp_path, ["user,item,time", *rows])))
    assert first == histories_of(read(write(tmp_path, ["user,item,time", *reversed(rows), *rows])))
    assert all(sorted(history[:4]) == list("pqrs") and sorted(history[4:]) == list("tuvw") for history in first)
    assert first[0] != first[1]  # the order of ids would be a pattern to learn


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("user,item,time\na,b,1\na,,2\n", {}, "line 3: item is empty"),
        ("user,item,time\na,b,1\na,c,\n", {}, "line 3: time is ''"),
        ("user,item,time\na,b,2024-01-05\na,c,01/02/2024\n", {}, "dates such as '01/02/2024'.*--time-format"),
        ("user,item,order_date\na,b,1\n", {}, "'order_date' may hold the times.* --time-column"),
        ("user,thing,time\na,b,1\n", {}, "no column named 'item'.*--item-column"),
        ("who,item,time\na,b,1\n", {}, "no column named 'user'.*--user-column"),
        ("user,item,time\na,b,1\n", {"time_column": "when"}, "no column named 'when'"),
        ("user,item,time\na,b,1\n", {"min_rating": 4}, "no column named 'rating'"),
        ("wer\twas\twann\na\tb\t1\na\tc\t2\n", {}, "cannot tell what .* holds.*--user-column"),
        ("history,item\na b,c\n", {}, "no column named 'label'"),
        ("1 2;5 6;3;7;1\n1 2;5;3;7;0\n", {}, "line 2: the history has 2 items but 1 categories"),
        ("1 2;5 6;3;7;1\n1 2;5 6;3;7;2\n", {}, "line 2: label is '2'"),
        ("", {}, "holds no interactions"),
        ("user,item,time\n", {}, "holds no interactions"),
    ],
)
def test_bad_input_is_named(tmp_path, content, options, message):
    with pytest.raises(jl.JaglineError, match=message) as refusal:
        read(write(tmp_path, content), **options)
    assert "data.txt" in str(refusal.value)


def test_files_that_do_not_belong_together_are_refused(tmp_path):
    log, paddle = write(tmp_path, sequences()), write(tmp_path, "1 2;5 6;3;7;1\n", "train.txt")
    write(tmp_path, '{"x": [1]}', "map.json")
    with pytest.raises(jl.JaglineError, match="map.json describes none of the items"):
        read(log, items=tmp_path / "map.json")
    with pytest.raises(jl.JaglineError, match="cannot be mixed"):
        read(log, paddle)
    with pytest.raises(jl.JaglineError, match="give times for all or for none"):
        read(log, write(tmp_path, LOGS["movielens"], "timed"))
    with pytest.raises(jl.JaglineError, match="config.txt, line 3: the count is 7, but the rows have the category 7"):
        read(paddle, write(tmp_path, "1\n4\n7\n", "config.txt"))


def test_bad_rows_can_be_skipped(tmp_path, capsys):
    path = write(tmp_path, [*LOGS["movielens"], "u1,stray,5,never", ",stray,5,1", "u1"])
    rows = read(path, skip_bad_rows=True)
    assert "skipped 3 bad rows" in capsys.readouterr().err
    assert content(rows) == content(read(write(tmp_path, sequences())))


def test_rows_that_repeat_a_history_store_it_once(tmp_path):
    text = paddle_lines(users=25, length=20)
    rows = read(write(tmp_path, text))
    stored, ids = histories_of(rows), rows.histories.catalog.ids.to_pylist()
    assert sorted(map(len, stored)) == [0] + [20] * 25
    assert categories_of(rows) == {item: [str(int(item) % 7)] for item in ids}
    for number, line in enumerate(text):
        row, (history, _, item, _, label) = rows.store[number], line.split(";")
        assert stored[row["history"]][: row["position"]] == history.split()
        assert (ids[row["item"]], row["label"]) == (item, int(label))

    splits = prepare(recipe, Data(train=[str(rows.store.path)], hold_out=True), Options())
    train, valid = ({row["history"] for row in part} for part in (splits.train, splits.valid))
    assert len(valid) == 3 and not train & valid

    for saved in ([line.replace(";", ",") for line in text], [line + ";" for line in text]):
        assert read(write(tmp_path, saved)).store.fingerprint == rows.store.fingerprint
    halves = [read(write(tmp_path, part, "half")).store.path for part in (text[:500], text[500:])]
    assert read(*halves).store.fingerprint == rows.store.fingerprint


def test_a_store_grows_with_the_log_and_not_with_its_square(tmp_path):
    def size(length):
        content = {f"u{user}": [str(place % 50) for place in range(length)] for user in range(4)}
        store = pack(recipe, [write(tmp_path, sequences(content))], tmp_path / f"store-{length}", Options(), None)
        assert len(HistoryRows.of(store).store) == 4 * length
        return sum(file.stat().st_size for file in store.path.rglob("*") if file.is_file())

    assert size(10_000) - size(1000) < 13 * 4 * 9000


def test_sorting_on_disk_keeps_each_user_whole():
    events = np.zeros(5000, EVENT)
    events["user"] = hash_integers(np.random.default_rng(0).zipf(1.3, len(events)))
    events["time"] = np.arange(len(events))
    with tempfile.TemporaryFile() as scratch:
        by_user = EventsByUser(scratch, run_events=200)
        for part in np.array_split(events, 77):
            by_user.add(part)
        groups = list(by_user.groups())
    assert len(groups) > 10
    assert all(first["user"].max() < second["user"].min() for first, second in pairwise(groups))
    assert np.array_equal(np.sort(np.concatenate(groups), order="time"), events)


PEAK = """
import sys, tracemalloc
from pathlib import Path
import pyarrow as pa
from jagline.pipeline._packing import pack, prepare
from jagline.recipes.din import recipe

for name in sys.argv[1:]:
    pack(recipe, [name], Path(name + ".store"), recipe.Options(), None)
    print(tracemalloc.get_traced_memory()[1] + pa.default_memory_pool().max_memory())
    tracemalloc.start()
"""


@pytest.mark.long
def test_packing_memory_does_not_grow_with_the_log(tmp_path):
    """The first file only loads the code. The peak counts all of numpy's and Arrow's buffers."""
    names = []
    for events in (100, 2_500_000, 7_500_000):
        rng = np.random.default_rng(0)
        columns = {"user": rng.integers(0, 1 + events // 20, events), "item": rng.integers(0, 500, events)}
        names.append(tmp_path / f"{events}.csv")
        jl.formats.write_table(names[-1], [columns | {"time": rng.integers(START, 2 * START, events)}])
    result = subprocess.run([sys.executable, "-c", PEAK, *names], capture_output=True, text=True, check=True)
    _, small, large = map(int, result.stdout.split())
    assert large < 1.2 * small and large < names[-1].stat().st_size
    assert len(jl.Store(f"{names[-1]}.store")) == 7_500_000


def test_a_mark_that_items_contain_does_not_part_a_history(tmp_path):
    rows = read(write(tmp_path, "history,item,label\na|1 b|2,c|3,1\n"))
    assert histories_of(rows) == [["a|1", "b|2"]]
