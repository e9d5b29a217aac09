"""Files as public data sets have them: each is read rightly, or refused with a remedy that is then followed."""

import json
import re
import warnings

import numpy as np
import pandas as pd
import pytest
import scored_runs
from scored_runs import assert_same, write_csv, write_jsonl

import jagline as jl
from jagline.interactions._histories import Rows

START = 1_700_000_000
HISTORIES = {
    str(user): [str(100 + item) for item in np.random.default_rng(user).permutation(20)[:5]] for user in range(1, 9)
}
EVENTS = [(user, item, START + 60 * place) for user, items in HISTORIES.items() for place, item in enumerate(items)]
WANTED = sorted(HISTORIES.values())
SMALL = ["--dim", 4, "--hidden", 8, "--attention-hidden", 8, "--steps", 2]


@pytest.fixture
def file(tmp_path):
    def written(lines, name="data.csv"):
        (tmp_path / name).write_text("".join(line + "\n" for line in lines))
        return tmp_path / name

    return written


@pytest.fixture
def pack(command, tmp_path):
    """The command's messages, and the histories that it packed."""

    def packed(*arguments, status=0):
        said = command("pack", "din", *arguments, "--out", tmp_path / "store", "--overwrite", status=status).err
        if status:
            return said, None
        histories = Rows.of(jl.Store(tmp_path / "store")).histories
        ids = histories.catalog.ids.to_pylist()
        return said, sorted([ids[item] for item in row["items"]] for row in histories.store)

    return packed


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return scored_runs.din(tmp_path_factory.mktemp("din")).run


@pytest.mark.parametrize("missing", ["NA", "", "null"])
def test_missing_users_do_not_become_one_user(file, pack, missing):
    rows = (f"{user};{missing if int(user) > 2 else 'u' + user};{item};{time}" for user, item, time in EVENTS)
    views = file(["sessionId;userId;itemId;timestamp", *rows])
    said, _ = pack(views, status=2)
    assert "line 12: userId is" in said and "--user-column sessionId" in said
    assert pack(views, "--user-column", "sessionId")[1] == WANTED
    said, histories = pack(views, "--skip-bad-rows")
    assert "skipped 30 bad rows" in said and histories == sorted([HISTORIES["1"], HISTORIES["2"]])


@pytest.mark.parametrize("lines", [["user,item", "a,7", "a,n/a"], ["history,item,label", "7,n/a,1"]])
def test_a_missing_item_is_a_bad_row(file, pack, lines):
    assert "item is 'n/a', which means that it is missing" in pack(file(lines), status=2)[0]


@pytest.mark.parametrize(
    ("pattern", "positions", "names"),
    [
        ("{0},{1},900,view,{2}", (1, 2, 5), "user,item,category,kind,time"),
        ("{0},{3:%Y-%m-%dT%H:%M:%S}.120Z,{1},0", (1, 3, 2), "user,time,item,price"),
        ("{2}\t{1}\t{0}", (3, 2, 1), "time,item,user"),
    ],
)
def test_columns_without_a_header_are_named_in_any_order(file, pack, pattern, positions, names):
    log = file(pattern.format(*event, pd.Timestamp(event[2], unit="s")) for event in reversed(EVENTS))
    said, _ = pack(log, status=2)
    assert "--user-column column_1" in said and "--columns" in said
    flags = [f"--{role}-column=column_{n}" for role, n in zip(("user", "item", "time"), positions, strict=True)]
    assert pack(log, *flags)[1] == pack(log, "--columns", names)[1] == WANTED


@pytest.mark.parametrize("time", ["{2}", "{3:%Y-%m-%dT%H:%M:%S}Z"])
def test_a_time_is_never_an_item(file, pack, time):
    log = file(f"{{0}},{time},{{1}},0".format(*event, pd.Timestamp(event[2], unit="s")) for event in EVENTS)
    assert "column_2 holds times" in pack(log, "--format", "log", status=2)[0]


def test_labelled_rows_without_a_header(file, pack):
    rows = file(
        f"{user}\t1\t1\t{','.join(items[:4])}\t{items[4]}\t{int(user) % 2}" for user, items in HISTORIES.items()
    )
    assert "has no header line" in pack(rows, status=2)[0]
    by_position = ["--history-column", "column_4", "--item-column", "column_5", "--label-column", "column_6"]
    for remedy in (by_position, ["--columns", "user,age,sex,history,item,label"]):
        said, histories = pack(rows, *remedy)
        assert "8 labelled rows" in said and histories == [items[:4] for items in WANTED]


def test_headers_with_types_need_no_option(file, pack):
    log = file(["user_id:token\titem_id:token\ttimestamp:float", *("\t".join(map(str, row)) for row in EVENTS)])
    kinds = ["cold sweet", "hot", "sour hot sweet"]
    rows = (f"{item}\tSome title\t{kinds[item % 3]}" for item in range(100, 120))
    items = file(["item_id:token\ttitle:token_seq\tkind:token_seq", *rows], "shop.item")
    for arguments in ([log, items], [log, "--items", items]):
        said, histories = pack(*arguments)
        assert "4 categories" in said and histories == WANTED


def test_a_sessions_events_are_its_interactions(pack, tmp_path):
    sessions = [
        {"session": user, "events": [{"aid": int(item), "ts": START + n} for n, item in enumerate(items)][::-1]}
        for user, items in HISTORIES.items()
    ]
    pd.DataFrame(sessions).to_parquet(tmp_path / "sessions.parquet")
    for path in (write_jsonl(tmp_path / "sessions.jsonl", sessions), tmp_path / "sessions.parquet"):
        said, histories = pack(path)
        assert "40 interactions of 8 users" in said and histories == WANTED


def test_tied_times_are_counted_and_can_keep_the_files_order(file, pack):
    log = file(["user,item,date", *(f"{user},{item},2024-03-01" for user, item, _ in EVENTS), "9,100,2024-03-01"])
    said, histories = pack(log)
    assert re.search("40 interactions .* the same time.* --ties file", said) and histories[1:] != WANTED
    said, histories = pack(log, "--ties", "file")
    assert "same time" not in said and histories == [["100"], *WANTED]


@pytest.mark.parametrize("pattern", ["{} 0 0 0", "0 0 0 {}"])
def test_padding_is_pointed_out_and_can_be_left_out(command, file, pack, tmp_path, pattern):
    rows = (f"{pattern.format(' '.join(items))},{items[0]},{int(user) % 2}" for user, items in HISTORIES.items())
    padded = file(["history,item,label", *rows])
    assert "padded with 0" in pack(padded)[0]
    said, histories = pack(padded, "--padding=0")
    assert "padded" not in said and histories == WANTED

    command("train", "din", "--train", tmp_path / "store", *SMALL, "--out", tmp_path / "run")
    model = jl.load(tmp_path / "run")  # which leaves it out as its store did
    plain, filled = model([{"history": text, "item": 107} for text in ("103 105", pattern.format("103 105"))])["score"]
    assert plain == filled


def test_columns_that_are_not_used_are_named(file, pack, tmp_path):
    log = file(["user,item,time,price,city", *(f"{user},{item},{time},3,Oslo" for user, item, time in EVENTS)])
    assert "not used: 'price', 'city'" in pack(log)[0]
    rows = [dict(zip(("user", "item", "time"), event, strict=True)) for event in EVENTS]
    first = write_jsonl(tmp_path / "a.jsonl", rows[:20])
    later = write_jsonl(tmp_path / "b.jsonl", [row | {"mood": "glad"} for row in rows[20:]])
    said, histories = pack(first, later)
    assert "'mood'" in said and histories == WANTED


def test_a_row_of_empty_cells_never_shifts_the_scores(command, file, run, tmp_path):
    """A candidate is needed, so such a row is an error there; to rank, it is an empty history."""
    out = tmp_path / "out.csv"
    pairs = file(["history,item", "3 6,9", ",", "", "4 7,10", ","])
    assert "line 3: item is empty" in command("predict", run, pairs, "--out", out, status=2).err
    command("predict", run, file(["id,history", "a,3 6", ",", "", "c,4 7", ","]), "--top", 1, "--out", out)
    found = pd.read_csv(out, keep_default_na=False)
    assert found[["row", "id"]].to_numpy().tolist() == [[1, "a"], [2, ""], [3, "c"]]
    assert found["item"][1] == int(jl.load(run, top=1)({"history": []})["item"][0])


def test_an_unknown_column_warns_once_and_is_an_error_if_strict(command, file, run, tmp_path):
    row = {"history": [3, 6], "item": "new", "categroy": "c1"}
    model = jl.load(run)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model(row), model([row, row])
    assert ["'categroy'" in str(warning.message) for warning in caught] == [True]
    with pytest.raises(jl.JaglineError, match="'categroy'.*--strict"):
        jl.load(run, strict=True)(row)
    with pytest.raises(jl.JaglineError, match="no column named 'history'"):
        model({"histroy": [3, 6], "item": 9})

    predict = ["predict", run, file(["history,item,categroy", "3 6,new,c1"]), "--out", tmp_path / "out.csv"]
    assert [command(*predict).err.count("'categroy'") for _ in range(2)] == [1, 1]
    assert "'categroy'" in command(*predict, "--strict", status=2).err
    file(["history,item,category", "3 6,new,c1"])
    assert "warning" not in command(*predict, "--strict").err


def test_a_misspelt_history_is_not_replaced_by_the_users_in_silence(run):
    with pytest.warns(UserWarning, match="'histroy'"):
        jl.load(run)({"user": "u1", "histroy": [3, 6], "item": 9})


def test_random_rows_score_alike_through_every_way_in(run, tmp_path):
    jl.export(run, tmp_path / "export")
    model, exported = jl.load(run), jl.load(tmp_path / "export")
    for seed in range(4):
        rng = np.random.default_rng(seed)
        histories = [rng.integers(0, 70, length).tolist() for length in rng.integers(0, 9, 12)]  # some are unknown
        items, categories = rng.integers(0, 70, 12), rng.choice(["", "c1", "c2|d3", "other"], 12)
        categories = np.array([categories[list(items).index(item)] for item in items])  # the same for an item's rows
        dicts = [
            {"history": history, "item": item, "category": category}
            for history, item, category in zip(histories, items.tolist(), categories.tolist(), strict=True)
        ]
        wanted = model(dicts)
        assert len(set(wanted["score"])) > 6
        texts = [rng.choice([" ", "|", ", "]).join(map(str, history)) for history in histories]
        ways = [
            write_csv(tmp_path / f"{seed}.csv", [list(dicts[0]), *zip(texts, items, categories, strict=True)]),
            write_jsonl(tmp_path / f"{seed}.jsonl", dicts),
            pd.DataFrame(dicts),
            [row | {"history": json.dumps(row["history"]), "item": f"{row['item']}.0"} for row in dicts],
        ]
        for kind in (np.int32, np.float32, np.float64):
            frame = pd.DataFrame(dicts).assign(item=items.astype(kind), history=[np.array(h, kind) for h in histories])
            frame.to_parquet(path := tmp_path / f"{seed}-{kind.__name__}.parquet")
            ways += [frame, path]
        for rows in ways:
            assert_same(model(rows), wanted)
        assert_same(exported(dicts), wanted, 1e-5)
        assert_same(exported(ways[0]), wanted, 1e-5)
