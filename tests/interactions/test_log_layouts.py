"""What a file holds is read rightly, or refused with a remedy that is then followed."""

import re

import numpy as np
import pandas as pd
import pytest
from interaction_logs import START
from scored_runs import write_jsonl

import jagline as jl

HISTORIES = {
    str(user): [str(100 + item) for item in np.random.default_rng(user).permutation(20)[:5]] for user in range(1, 9)
}
EVENTS = [(user, item, START + 60 * place) for user, items in HISTORIES.items() for place, item in enumerate(items)]
WANTED = sorted(HISTORIES.values())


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


def test_columns_that_are_not_used_are_named(file, pack, tmp_path):
    log = file(["user,item,time,price,city", *(f"{user},{item},{time},3,Oslo" for user, item, time in EVENTS)])
    assert "not used: 'price', 'city'" in pack(log)[0]
    rows = [dict(zip(("user", "item", "time"), event, strict=True)) for event in EVENTS]
    first = write_jsonl(tmp_path / "a.jsonl", rows[:20])
    later = write_jsonl(tmp_path / "b.jsonl", [row | {"mood": "glad"} for row in rows[20:]])
    said, histories = pack(first, later)
    assert "'mood'" in said and histories == WANTED


@pytest.mark.parametrize(
    ("pattern", "why", "names"),
    [
        ("{n}\t{0}\t{3:%m/%d/%Y %I:%M:%S %p}\t{1}", "has no header line", "id,user,time,item"),
        ("{n},{0},{1},{2}", "column_3 has more", "id,user,item,time"),
        ("{n} {0} {1} {rating}", "numbers the rows", "id,user,item,rating"),
        ("e{n} {0} {2} {1}", "column_3 holds times", "id,user,time,item"),
        ("e{n} {0} {1} {rating}.5", "column_4 holds amounts", "id,user,item,rating"),
        ("{0},view,{1},{2}", "column_3 has more distinct values", "user,kind,item,time"),
        ("{3:%Y-%m-%d},{1},{0},{2}", "column_1 holds times", "day,item,user,time"),
        ("{0};{1};{rating};{2};1", "no user would have two items", "user,item,rating,time,label"),
        ("{0} {1} {rating}", "its users repeat", "user,item,rating"),
    ],
)
def test_a_guess_that_makes_no_sense_is_refused(file, pack, pattern, why, names):
    dated = ((*event, pd.Timestamp("2024-03-25") + pd.Timedelta(event[2] - START, "s")) for event in EVENTS)
    log = file(pattern.format(*event, n=n, rating=1 + n % 5) for n, event in enumerate(dated))
    said, _ = pack(log, status=2)
    assert why in said and "--columns" in said
    assert pack(log, "--columns", names)[1] == WANTED


@pytest.mark.parametrize(
    ("pattern", "why"), [("{n} u{n} {items}", "numbers the rows"), ("u{n} 7:{time} 8:{time}", "holds times")]
)
def test_uneven_lines_that_are_no_sequences_are_refused(file, pack, pattern, why):
    rows = enumerate(list(HISTORIES.values()) * 2)
    lines = (pattern.format(n=n, items=" ".join(items[n % 3 :]), time=START + n) for n, items in rows)
    assert why in pack(file(lines), status=2)[0]


def test_a_header_of_unusual_names_is_not_a_users_sequence(file, pack):
    log = file(["wer was wann", *(f"u{user} i{item} {user}" for user, item, _ in EVENTS[::5])])
    assert "its first line has names" in pack(log, status=2)[0]


def test_a_doubted_guess_can_be_insisted_on(file, pack):
    days = file(["ann 2024-03-01 2024-03-09", "bob 2024-03-09 2024-03-02 2024-03-01"])
    assert "--format sequences" in pack(days, status=2)[0]
    assert pack(days, "--format", "sequences")[1][0] == ["2024-03-01", "2024-03-09"]
    rows = file(f"{n};{n % 2};{n + 1};{n % 2};{n % 2}" for n in range(6))
    assert "--format paddle" in pack(rows, status=2)[0]
    assert "6 labelled rows" in pack(rows, "--format", "paddle")[0]


def test_sequences_of_long_numbers_are_not_taken_for_times(file, pack):
    wanted = [[f"15000000{user}{place}" for place in range(3)] for user in range(8)]
    assert pack(file(f"{user} {' '.join(items)}" for user, items in enumerate(wanted)))[1] == wanted


@pytest.mark.parametrize("recipe", ["din", "sasrec"])
def test_requests_that_each_list_the_history(file, pack, recipe):
    visits = [(user, items) for _ in range(3) for user, items in HISTORIES.items()]
    rows = (
        f"{n}\tU{user}\t6/{14 + n // 8}/2023 9:05:00 AM\t{' '.join(items)}\t7-1 8-0"
        for n, (user, items) in enumerate(visits)
    )
    log, names = file(rows), ["--columns", "id,user,time,history,shown"]
    assert "has no header line" in pack(log, recipe=recipe, status=2)[0]
    assert "--user-rows longest" in pack(log, *names, recipe=recipe, status=2)[0]
    assert pack(log, *names, "--user-rows", "longest", recipe=recipe)[1] == WANTED
    assert pack(log, *names, "--user-rows", "join", recipe=recipe)[1] == [items * 3 for items in WANTED]


@pytest.mark.parametrize("parts", [(slice(0, 2), slice(0, 5)), (slice(0, 5), slice(2, 5))], ids=["growing", "sliding"])
def test_histories_that_overlap_across_files_are_refused(file, pack, parts):
    days = [
        file((f"{user} {' '.join(items[part])}" for user, items in HISTORIES.items()), f"{n}.txt")
        for n, part in enumerate(parts)
    ]
    assert "users repeat" in pack(*days, status=2)[0]
    assert pack(*days, "--user-rows", "longest")[1] == WANTED


def test_a_users_baskets_are_joined_in_order_of_time(file, pack):
    parts = {"2024-02-01": slice(2, 5), "2024-01-01": slice(0, 2)}
    rows = [f"{user},{day},{' '.join(items[part])}" for day, part in parts.items() for user, items in HISTORIES.items()]
    assert pack(file(["user,date,items", *rows]))[1] == WANTED
    assert pack(file(["user,note,items", *reversed(rows)]))[1] == WANTED


@pytest.mark.parametrize("pattern", ["{0} {1} 4\t{n}", "{0}\t{1} 4 {n}", "{0} {1}\t4\t{n}"])
def test_spaces_and_tabs_both_separate_numbers(file, pack, pattern):
    log = file(pattern.format(*event, n=n) for n, event in enumerate(EVENTS))
    assert "--user-column column_1" in pack(log, status=2)[0]
    for remedy in (["--user-column=column_1", "--item-column=column_2"], ["--columns", "user,item,rating,time"]):
        assert pack(log, *remedy)[1] == WANTED


def test_further_lines_of_the_header_are_no_interactions(file, pack):
    rows = [f"u{user},i{item}" for user, item, _ in EVENTS]
    wanted = [[f"i{item}" for item in items] for items in WANTED]
    assert pack(file(["user,item", *rows[:12], "user,item", *rows[12:]]))[1] == wanted
    assert pack(file(["user,item", "string,string", *rows]))[1] == wanted


def test_a_column_of_labels_may_be_named_as_the_ratings(file, pack):
    log = file(["user,item,label,time", *(f"{u},{i},{1 + n % 5},{t}" for n, (u, i, t) in enumerate(EVENTS))])
    assert "--rating-column label" in pack(log, status=2)[0]
    assert pack(log, "--rating-column", "label", "--min-rating", 3)[1] == sorted(items[2:] for items in WANTED)
    assert pack(log, "--rating-column", "label")[1] == pack(log, "--label-column", "none")[1] == WANTED


def test_labelled_rows_may_have_ratings_for_labels(file, pack, tmp_path):
    pack(file(["history,item,label", "a b,c,5", "a b,d,3", "b,c,4"]), "--rating-column", "label", "--min-rating", 4)
    assert [row["label"] for row in jl.Store(tmp_path / "store")] == [1, 0, 1]


def test_one_column_is_not_both_the_user_and_the_item(file, pack):
    log = file(["user,thing", "a,b", "a,c"])
    assert "--user-column" in pack(log, "--item-column", "user", status=2)[0]
