"""Files to histories, splits and batches."""

import gzip
import json
import subprocess
import sys
import tempfile
from collections import Counter
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jagline as jl
from jagline.formats._keys import hash_integers
from jagline.interactions._catalog import Catalog
from jagline.interactions._histories import Rows
from jagline.interactions._lists import Lists
from jagline.interactions._logs import EVENT, EventsByUser
from jagline.pipeline._packing import pack, prepare
from jagline.recipes import Data
from jagline.recipes.din import recipe
from jagline.recipes.din._batches import untouched
from jagline.recipes.din._model import occurrences
from jagline.recipes.din._options import Options

START = 1_500_000_000
SEQUENCES = {
    f"u{user}": [f"i{item}" for item in np.random.default_rng(user).permutation(30)[: 1 + user % 9]]
    for user in range(40)
}
EVENTS = [
    (user, item, 1 + place % 5, START + 86400 * place)
    for user, items in SEQUENCES.items()
    for place, item in enumerate(items)
]
EVENTS = [EVENTS[place] for place in np.random.default_rng(0).permutation(len(EVENTS))]


def write(folder, text, name="data.txt"):
    (folder / name).write_text(text if isinstance(text, str) else "".join(line + "\n" for line in text))
    return str(folder / name)


def lines(header, pattern):
    dated = ((*event, datetime.fromtimestamp(event[3], UTC)) for event in EVENTS)
    return [header] * bool(header) + [pattern.format(*event) for event in dated]


def sequences(content=SEQUENCES):
    return [" ".join([user, *items]) for user, items in content.items()]


def read(*paths, **options):
    """The rows as `pack` writes them, in a hidden folder, which is not read as data."""
    out = Path(tempfile.mkdtemp(prefix=".", dir=Path(paths[0]).parent)) / "store"
    return Rows.of(pack(recipe, [str(path) for path in paths], out, Options(**options), None))


def histories_of(rows, column="items"):
    ids, store = rows.histories.catalog.ids.to_pylist(), rows.histories.store
    return [[ids[item] for item in store[number][column]] for number in range(len(store))]


def categories_of(rows):
    catalog = rows.histories.catalog
    return {i: names for i, names in zip(catalog.ids.to_pylist(), catalog.categories.to_pylist(), strict=True) if names}


def transformed(setup, store, *, training, seed=0):
    """Each row's history and candidates, as the model gets them, by their ids."""
    context = jl.Context(np.random.default_rng(seed), step=0, epoch=0, training=training)
    batch = setup.transform(jl.take(store, np.arange(len(store))), context)
    ids = np.array(["?", *Catalog.open(setup.files["vocabulary"]).ids.to_pylist()])[batch["items"]]
    return [ids[row.numpy()].tolist() for row in batch["history"]], ids[batch["candidates"]].tolist()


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


@pytest.mark.parametrize("layout", LOGS)
def test_every_layout_of_a_log_gives_the_same_histories(tmp_path, layout):
    rows = read(write(tmp_path, LOGS[layout]))
    assert sorted(histories_of(rows)) == sorted(SEQUENCES.values())
    assert rows.histories.fingerprint == read(write(tmp_path, sequences())).histories.fingerprint


def test_parquet_compressed_parts_stores_and_named_columns_give_the_same_histories(tmp_path):
    expected = read(write(tmp_path, sequences())).histories.fingerprint
    frame = pd.DataFrame(EVENTS, columns=["user", "item", "rating", "time"])
    frame.assign(time=pd.to_datetime(frame["time"], unit="s")).to_parquet(tmp_path / "log.parquet")
    assert read(tmp_path / "log.parquet").histories.fingerprint == expected

    for name, part in (("a.gz", frame[:70]), ("b.gz", frame[70:])):
        (tmp_path / name).write_bytes(gzip.compress(part.to_csv(index=False).encode("utf-16")))
    assert read(tmp_path / "*.gz").histories.fingerprint == expected

    halves = [write(tmp_path, sequences()[start::2], f"half-{start}") for start in (0, 1)]
    assert read(*(read(half).store.path for half in halves)).histories.fingerprint == expected

    odd = write(tmp_path, lines("wer,was,wann", "{0},{1},{4:%d/%m/%Y}"))
    names = {"user_column": "wer", "item_column": "was", "time_column": "wann", "time_format": "%d/%m/%Y"}
    assert read(odd, **names).histories.fingerprint == expected


def test_ties_break_alike_in_any_order_of_rows_and_repeated_rows_count_once(tmp_path):
    rows = [f"{user},{item},{START + 86400 * (place // 4)}" for user in "ab" for place, item in enumerate("pqrstuvw")]
    first = histories_of(read(write(tmp_path, ["user,item,time", *rows])))
    assert first == histories_of(read(write(tmp_path, ["user,item,time", *reversed(rows), *rows])))
    assert all(sorted(history[:4]) == list("pqrs") and sorted(history[4:]) == list("tuvw") for history in first)
    assert first[0] != first[1]  # the order of ids would be a pattern to learn


def test_low_ratings_and_skipped_impressions_are_neither_history_nor_negatives(tmp_path):
    rated = read(write(tmp_path, LOGS["movielens"]), min_rating=3)
    clicks = ["user,item,click,time"] + [f"{u},{i},{int(rating >= 3)},{time}" for u, i, rating, time in EVENTS]
    assert read(write(tmp_path, clicks, "clicks")).histories.fingerprint == rated.histories.fingerprint
    liked = [[item for place, item in enumerate(items) if place % 5 >= 2] for items in SEQUENCES.values()]
    assert sorted(histories_of(rated)) == sorted(liked)

    setup = prepare(recipe, Data(train=[str(tmp_path / "data.txt")]), Options(min_rating=3, negatives=30))
    passed = histories_of(rated, "passed")
    for store, training in ((setup.train, True), (setup.test, False)):
        for row, candidates in enumerate(transformed(setup, store, training=training)[1]):
            assert not set(candidates) & set(passed[store[row]["history"]])


ITEM_FILES = {
    "map": '{"i1": ["a", "b"], "i2": "c", "i3": [], "other": ["z"]}',
    "indented map": json.dumps({"i1": ["a", "b"], "i2": ["c"]}, indent=1),
    "movies.csv": 'movieId,title,genres\ni1,"One, The",a|b\ni2,Two,c\ni3,Three,(no genres listed)\n',
    "movies.dat": "i1::One, The::a|b\ni2::Two::c\n",
    "long": "Item ID\tCategory\ni1\ta\ni2\tc\ni1\tb\n",
    "lists in cells": "id,categories\ni1,\"['a', 'b']\"\ni2,['c']\n",
    "amazon, python": "{'asin': 'i1', 'title': \"it's\", 'categories': [['a'], ['a', 'b']]}\n"
    "{'asin': 'i2', 'categories': [['c']]}\n{'asin': 'i3'}\n",
    "amazon, json": '{"asin": "i1", "categories": [["a"], ["a", "b"]]}\n{"asin": "i2", "categories": [["c"]]}\n',
}


@pytest.mark.parametrize("layout", ITEM_FILES)
def test_every_layout_of_items_gives_the_same_categories(tmp_path, layout):
    log = write(tmp_path, sequences())
    write(tmp_path, ITEM_FILES[layout], "items")
    assert categories_of(read(log, items=tmp_path / "items")) == {"i1": ["a", "b"], "i2": ["c"]}
    if layout != "long":
        assert categories_of(read(log, items=tmp_path / "items", categories="last")) == {"i1": ["b"], "i2": ["c"]}
    if layout not in ("movies.dat", "lists in cells"):
        assert categories_of(read(tmp_path)) == {"i1": ["a", "b"], "i2": ["c"]}


def test_metadata_is_never_run(tmp_path):
    write(tmp_path, f"{{'asin': 'i1', 'categories': open({str(tmp_path / 'ran')!r}, 'w')}}\n", "meta")
    with pytest.raises(jl.JaglineError, match="meta, line 1: this is not a record of plain values"):
        read(write(tmp_path, sequences()), items=tmp_path / "meta")
    assert not (tmp_path / "ran").exists()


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
    assert rows.histories.fingerprint == read(write(tmp_path, sequences())).histories.fingerprint


def test_nothing_later_is_in_a_history(tmp_path):
    """Each item is named after its user and its time, so a batch shows by itself where its entries came from."""
    events = [(user, time) for user in range(12) for time in range(1 + 7 * user)]
    rows = [
        f"{events[n][0]},{events[n][0]}@{events[n][1]},{events[n][1]}"
        for n in np.random.default_rng(0).permutation(474)
    ]
    data = Data(train=[write(tmp_path, ["user,item,time", *rows])])
    for options in (Options(sample_history=0), Options(sample_history=6), Options(sample_history=0, max_history=5)):
        setup, targets = prepare(recipe, data, options), {}
        for name, store in (("train", setup.train), ("valid", setup.valid), ("test", setup.test)):
            histories, candidates = transformed(setup, store, training=name == "train")
            if name != "train":
                assert histories[::2] == histories[1::2]
                histories, candidates = histories[::2], np.reshape(candidates, (-1, 2))
            for history, (target, *negatives) in zip(histories, candidates, strict=True):
                user, time = map(int, target.split("@"))
                earlier = [f"{user}@{before}" for before in range(time)][-options.max_history :]
                if name == "train" and options.sample_history:
                    assert set(history) <= set(earlier) and history[-3:] == earlier[-3:]
                else:
                    assert history == earlier
                assert name == "train" or not any(item.startswith(f"{user}@") for item in negatives)
                assert targets.setdefault((user, time), name) == name
        roles = {(u, t): "train" if u == 0 else {7 * u: "test", 7 * u - 1: "valid"}.get(t, "train") for u, t in events}
        assert targets == roles


def test_training_batches_do_not_depend_on_the_held_out_items(tmp_path):
    fixed = {"all": [f"i{item}" for item in range(30)] + ["i0", "i1"]}
    changed = {user: [*items[:-2], "i3", "i4"] if len(items) > 2 else items for user, items in SEQUENCES.items()}
    batches = []
    for content in (SEQUENCES, changed):
        setup = prepare(recipe, Data(train=[write(tmp_path, sequences(content | fixed))]), Options(negatives=5))
        batches.append(transformed(setup, setup.train, training=True))
    assert batches[0] == batches[1]
    assert batches[1][1] != transformed(setup, setup.train, training=True, seed=1)[1]


def test_a_log_holds_out_only_what_has_no_files(tmp_path):
    log = [write(tmp_path, sequences())]
    for given, held in (({}, 2), ({"valid": log}, 1), ({"test": log}, 1), ({"valid": log, "test": log}, 0)):
        train = prepare(recipe, Data(train=log, **given), Options()).train
        assert len(train) == sum(max(1, len(items) - held) for items in SEQUENCES.values())


def test_negatives_are_uniform_over_the_untouched_items():
    touched = [[1, 2], [], [5, 0, 5], [0, 1, 2, 3, 4, 5], [3]]
    lists = Lists(np.array([item for row in touched for item in row]), np.array([len(row) for row in touched]))
    also = Lists(np.array([4, 3]), np.array([0, 0, 0, 0, 2]))
    users, draws = np.array([4, 0, 1, 2, 3, 0]), np.tile((np.arange(60) + 0.5) / 60, (6, 1))
    for user, drawn in zip(users, untouched([lists, also], users, draws, 6), strict=True):
        free = set(range(6)) - set(touched[user]) - ({4} if user == 4 else set()) or {-1}
        assert Counter(drawn.tolist()) == dict.fromkeys(free, 60 // len(free))


def paddle_lines(users, length):
    rows = [
        f"{' '.join(map(str, items[:end]))};{' '.join(str(item % 7) for item in items[:end])};{item};{item % 7};{label}"
        for items in ([user, *np.random.default_rng(user).integers(0, 99, length)] for user in range(users))
        for end in range(len(items))
        for item, label in ((items[end], 1), (100 + end, 0))
    ]
    return [rows[place] for place in np.random.default_rng(0).permutation(len(rows))]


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


@pytest.mark.parametrize("max_history", [0, 3])
@pytest.mark.parametrize("text", [sequences(), paddle_lines(5, 6)], ids=["log", "labelled"])
def test_occurrences_equal_a_count_over_all_rows(tmp_path, text, max_history):
    data, options = Data(train=[write(tmp_path, text)]), Options(max_history=max_history, negatives=1)
    setup = prepare(recipe, data, options)
    train = Rows.of(setup.train)
    histories, candidates = transformed(setup, setup.train, training=True)
    counts = Counter(item for row in histories for item in row) + Counter(row[0] for row in candidates)
    ids = train.histories.catalog.ids.to_pylist()
    as_negative = len(train.store) / len(ids) if train.from_log else 0
    np.testing.assert_allclose(occurrences(train, options), [counts[item] + as_negative for item in ids])


def test_a_store_grows_with_the_log_and_not_with_its_square(tmp_path):
    def size(length):
        content = {f"u{user}": [str(place % 50) for place in range(length)] for user in range(4)}
        store = pack(recipe, [write(tmp_path, sequences(content))], tmp_path / f"store-{length}", Options(), None)
        assert len(Rows.of(store).store) == 4 * length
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


def test_a_mark_that_items_contain_does_not_part_a_history(tmp_path):
    rows = read(write(tmp_path, "history,item,label\na|1 b|2,c|3,1\n"))
    assert histories_of(rows) == [["a|1", "b|2"]]


@pytest.mark.parametrize(
    "items", ['{"7": %s}' % ("[" * 40 + "]" * 40), "{'asin': 0x%s}" % ("f" * 5000)], ids=["deep", "long"]
)
def test_item_files_past_a_limit_are_refused(tmp_path, items):
    with pytest.raises(jl.JaglineError, match=r"items.*limit"):
        read(write(tmp_path, "1 7 8 9\n2 8 7\n"), items=write(tmp_path, items, "items"))
