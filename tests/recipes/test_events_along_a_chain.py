"""A chain of `din` or `sasrec` runs keeps every history, and learns each event once."""

import shutil

import numpy as np
import pandas as pd
import pytest
from interaction_logs import histories_of, write
from safetensors.numpy import load_file

import jagline as jl
from jagline.interactions._histories import HistoryRows
from jagline.pipeline._packing import prepare
from jagline.pipeline._recipe import find_recipe
from jagline.recipes import Data

SMALL = {"din": {"dim": 4, "hidden": "4", "attention_hidden": "4"}, "sasrec": {"dim": 4, "layers": 1, "max_history": 3}}


def log(*events, header="user,item,time"):
    """Events such as `ann a1`, in which ann takes the item a at the time 1."""
    return [header] + [f"{user},{each[0]},{each[1:]}" for user, *some in map(str.split, events) for each in some]


MONDAY = log("ann a1 b2 c3 d4", "bob e1 f2 g3 h4")


def trained(folder, recipe, name, lines, after=None, **options):
    start = {"continue_from": after} if after else SMALL[recipe]
    return jl.train(
        recipe, train=write(folder, lines, f"{name}.csv"), out=folder / name, **{"steps": 1} | start | options
    )


def prepared(run, folder, *files, hold_out=False, valid=(), **options):
    """The setup of a run that continues `run` on files with these lines."""
    paths = [write(folder, lines, f"file-{number}.csv") for number, lines in enumerate(files)]
    recipe = find_recipe(run.settings["recipe"])
    data = Data(train=paths, valid=valid, continued=run, hold_out=hold_out, forget_after=options.pop("forget_after", 0))
    return prepare(recipe, data, recipe.Options(**run.settings["options"] | options))


def targets(store):
    """The positive rows, such as `ab>c`, sorted."""
    if store is None:
        return ""
    histories, ids = histories_of(rows := HistoryRows.of(store)), rows.histories.catalog.ids.to_pylist()
    found = [
        ("".join(histories[row["history"]]), row["position"], row.get("item")) for row in store if row.get("label", 1)
    ]
    return " ".join(sorted(f"{items[:at]}>{items[at] if item is None else ids[item]}" for items, at, item in found))


def parts(setup):
    return [targets(store) for store in (setup.train_in_full, setup.valid, setup.test)]


def histories(setup):
    return sorted(map("".join, histories_of(HistoryRows.of(setup.train))))


@pytest.fixture(scope="module", params=SMALL)
def monday(request, tmp_path_factory):
    return trained(tmp_path_factory.mktemp("chain"), request.param, "monday", MONDAY)


@pytest.mark.parametrize("overlap", [[], ["ann c3 d4"], ["ann a1 b2 c3 d4", "bob e1"]])
def test_held_out_events_train_next_and_only_new_ones_are_scored(monday, overlap, tmp_path):
    setup = prepared(monday, tmp_path, log("ann d5 x6 y7", *overlap))  # she takes d again
    assert histories(setup) == ["abcddxy", "efgh"]
    assert parts(setup) == ["ab>c abc>d abcd>d ef>g efg>h", "abcdd>x", "abcddx>y"]
    assert targets(jl.Store(*setup.scored_before)) == "abcddx>y"


def test_validating_on_what_the_chain_has_learnt_or_learns_now_is_refused(monday, tmp_path):
    recipe, day = monday.settings["recipe"], log("bob x5 y6")
    for events, share in (("ann a1 b2", 1), ("ann c3 d4", 1), ("ann a1 b9", None)):
        setup = prepared(monday, tmp_path, day, valid=[write(tmp_path, log(events), "valid.csv")])
        assert setup.changes.get("learnt_validation") == share
    with pytest.raises(jl.JaglineError, match=r"learnt 100% of the rows of --valid.*--accept repeated"):
        trained(tmp_path, recipe, "tuesday", day, monday, valid=write(tmp_path, log("ann a1 b2"), "valid.csv"))


@pytest.mark.parametrize("recipe", list(map(find_recipe, SMALL)), ids=list(SMALL))
def test_without_times_a_learnt_validation_file_is_told_from_habits(recipe, tmp_path):
    def prepare_with(train, valid):
        paths = [write(tmp_path, train, "train.txt")], [write(tmp_path, valid, "valid.txt")]
        return prepare(recipe, Data(train=paths[0], valid=paths[1]), recipe.Options(format="sequences"))

    with pytest.raises(jl.JaglineError, match="100% of the rows of --valid would be trained on"):
        prepare_with(["ann a b c d", "bob e f g h"], ["ann a b c", "bob f g"])
    habits = ["ann" + " a b" * 9, "bob" + " c d" * 9]
    assert prepare_with(habits, [line + line[-4:] for line in habits]).valid
    assert prepare_with(habits, ["ann a b", "bob d d"]).valid


def test_a_late_event_goes_where_it_belongs_and_single_events_validate_or_test(monday, tmp_path):
    train, *scored = parts(prepared(monday, tmp_path, log("ann x1.5 y5", "bob z5")))
    assert train == "a>x axb>c axbc>d ef>g efg>h" and sorted(" ".join(scored).split()) == ["axbcd>y", "efgh>z"]


def test_a_chain_ends_with_all_learnt_and_then_stands_still(monday, tmp_path, capsys):
    recipe, day = monday.settings["recipe"], log("ann x5 y6 z7")
    tuesday = trained(tmp_path, recipe, "tuesday", day, monday)
    candidate, model = {"item": "x"} if recipe == "din" else {}, jl.load(tuesday)
    by_user, by_history = (model(row | candidate) for row in ({"user": "bob"}, {"history": "e f g h"}))
    assert by_user["score"].tolist() == by_history["score"].tolist()

    whole = [write(tmp_path, MONDAY + day[1:], "whole.csv")]  # whose last events are z, which is held out, and h
    assert parts(prepared(tuesday, tmp_path, day)) == ["abcdx>y abcdxy>z", "", ""]
    again = trained(tmp_path, recipe, "again", day, tuesday, steps=None, patience=2)
    scorers = [jl.load(run)._scorer for run in (monday, tuesday, again)]
    assert [each.task.learnt_share(each.encode(whole, labelled=True)) for each in scorers] == [0, 0.5, 1]
    task = scorers[-1].task  # an export tells the same by these keys
    assert np.isin(task._keys_of(scorers[-1].encode(whole, labelled=True)).keys, task._learnt_keys()[0].keys).all()

    idle = trained(tmp_path, recipe, "idle", MONDAY, again)
    assert "nothing new to learn" in capsys.readouterr().err and idle.settings["lineage"][-1]["before"] == {}
    np.testing.assert_equal(*(load_file(run.path / "model.safetensors") for run in (again, idle)))
    shutil.rmtree(monday_gone := tuesday.path)
    assert trained(tmp_path, recipe, "again", day, monday_gone, steps=9, patience=2).step == 9
    with pytest.raises(jl.JaglineError, match="cannot resume"):
        trained(tmp_path, recipe, "again", log("ann x5 y6 z8"), monday_gone, steps=12)


def test_a_split_by_time_trains_on_nothing_later_and_scores_nothing_learnt(tmp_path):
    run = trained(tmp_path, "sasrec", "first", log("ann a1 b2 c5 d8", "bob e1 f2 g3 h4"), valid_from="4")
    day = log("ann x9", "bob y9")
    setup = prepared(run, tmp_path, day, valid_from="6", test_from="9")
    assert parts(setup) == ["ab>c efg>h", "abc>d", "abcd>x efgh>y"]
    assert parts(prepared(run, tmp_path, day, valid_from="2"))[1] == "ab>c abc>d abcd>x efg>h efgh>y"

    batch = setup.transform.train(jl.take(setup.train, [0, 1]), None)
    assert sorted(batch["history"].lengths.tolist()) == [2, 3] and len(batch["target"]) == 2
    assert batch["predicting"].tolist() == (batch["history"].offsets[1:] - 1).tolist()
    assert setup.build_model()(batch)["loss"].count == 2


@pytest.fixture(scope="module")
def untimed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("untimed")
    return trained(folder, "din", "first", ["user,history", "ann,a b c d", "bob,e f g h"])


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        ([["ann,x"]], "abcdx efgh"),
        ([["ann,c d x", "bob,h y", "cy,h"]], "abcdx efghy h"),
        ([["ann,q a b c d x"]], "abcdx efgh"),
        ([["ann,x"], ["ann,c d", "bob,g h"], ["ann,a b", "bob,f"]], "abcdx efgh"),
        ([["ann,b", "bob,e"]], "abcdb efghe"),
        ([["ann,b c x", "bob,y"]], "abcdbcx efghy"),
    ],
)
def test_overlap_without_times_counts_once_and_repeats_stay(untimed, tmp_path, files, wanted):
    sequences = [["user,history", *lines] for lines in files]
    rows = [[line.split(",") for line in lines] for lines in files]
    logs = [["user,item", *(f"{user},{item}" for user, items in each for item in items.split())] for each in rows]
    for given in (sequences, logs):
        assert histories(prepared(untimed, tmp_path, *given)) == wanted.split()


def test_a_long_overlap_of_one_user_counts_once_where_people_repeat_items(tmp_path):
    def day(items, *others):
        return ["user,history", f"ann,{items}", *(f"u{user},{each}" for each in others for user in range(20))]

    run = trained(tmp_path, "din", "first", day("a b c d e f", "a b a b"))
    assert histories(prepared(run, tmp_path, day("b c d e f x", "c")))[-1] == "abcdefx"


def test_times_can_begin_later_in_a_chain(untimed, tmp_path):
    timed = trained(tmp_path, "din", "timed", log("ann c3 d4 x5"), untimed)
    assert histories(prepared(timed, tmp_path, log("ann d4 x5 d6", "bob h4 y6"))) == ["abcdxd", "efghy"]


def test_without_times_only_new_events_show_that_users_return(tmp_path):
    def day(name, items):
        return ["user,history", *(f"{name}{user},{items}" for user in range(20))]

    first = trained(tmp_path, "din", "first", day("u", "a b c"))
    for items, is_broken in (("a b c", False), ("d", True)):
        second = trained(tmp_path, "din", items, day("u", items), first)
        assert bool(prepared(second, tmp_path, day("v", "a b c")).changes["broken"]) == is_broken


def test_histories_without_users_are_told_by_their_start(tmp_path):
    run = trained(tmp_path, "din", "first", ["history", "a b c d", "e f g h"])
    setup = prepared(run, tmp_path, ["history", "x y z", "a b c d e"])
    assert histories(setup) == ["abcde", "efgh", "xyz"]


def test_idle_users_are_forgotten_and_forgotten_items_are_no_negatives(monday, tmp_path):
    setup = prepared(monday, tmp_path, log("ann x5 y6 z7", "cy c5 h6"), forget_after=1)
    assert histories(setup) == ["abcdxyz", "ch", "efgh"]  # bob stays, since h has yet to be learnt
    assert targets(setup.train_in_full).removeprefix(">c ") == "ab>c abcd>x efg>h"
    catalog = HistoryRows.of(setup.train).histories.catalog
    assert sorted(catalog.ids[: catalog.drawn].to_pylist()) == list("chxyz")
    assert histories(prepared(monday, tmp_path, log("ann x5 y6 z7"), forget_after=1)) == ["abcdxyz"]


def test_a_day_that_is_given_again_brings_nobody_nearer_to_being_forgotten(monday, tmp_path):
    setup = prepared(monday, tmp_path, log("ann c3 d4"), forget_after=1)
    assert histories(setup) == ["abcd", "efgh"] and setup.changes["forgotten"] == 0


def test_a_run_on_a_store_knows_the_least_rating_that_it_was_packed_with(command, tmp_path):
    lines = log("ann a1,5 b2,1 c3,5 d4,5", "bob b1,5 e2,5 a3,5", header="user,item,time,rating")
    command("pack", "din", write(tmp_path, lines, "log.csv"), "--min-rating", 3, "--out", tmp_path / "store")
    run = jl.train("din", train=tmp_path / "store", out=tmp_path / "run", steps=1, **SMALL["din"])
    assert jl.load(run, top=5).predict({"user": "ann"})["item"].tolist() == ["e"]
    assert histories(prepared(run, tmp_path, [lines[0], "ann,e,5,1", "bob,c,5,4"])) == ["acd", "beac"]


def test_bad_ratings_last_until_a_good_one(tmp_path):
    header = "user,item,time,rating"
    events = ["ann a1,5 b2,1 c3,1 d4,5 e5,1 e6,5 f7,5", "bob a1,2 b2,5"]
    run = trained(tmp_path, "din", "first", log(*events, header=header), min_rating=3)
    setup = prepared(run, tmp_path, log("ann c3,1 d4,5 b8,4 d9,1", header=header))
    assert sorted(histories_of(HistoryRows.of(setup.train), "passed")) == [["a"], ["c", "d"]]


def labelled(*users, label=None):
    rows = (
        f"{user},{user} a,{item},{at if label is None else label}" for user in users for at, item in enumerate("xy")
    )
    return ["user,history,item,label", *rows]


def test_labelled_rows_count_once_and_held_out_ones_train_next(tmp_path):
    people = "ABCDEFGHIJKLMNOPQRSTUVW"
    first = trained(tmp_path, "din", "first", labelled(*people[:3]), patience=1)  # which holds B's history out
    assert parts(prepared(first, tmp_path, labelled(*"CDE")))[0] == "Ba>y Da>y Ea>y"
    assert parts(prepared(first, tmp_path, labelled(*"BDE"), hold_out=True))[:2] == ["Ba>y Ea>y", "Da>y"]
    second = trained(tmp_path, "din", "second", labelled(*"CD"), first)  # and this one D's
    assert parts(prepared(second, tmp_path, labelled(*"ABCDE")))[0] == "Da>y Ea>y"
    scorer = jl.load(second)._scorer
    assert scorer.task.learnt_share(scorer.encode([write(tmp_path, labelled(*"ABDE"))], labelled=True)) == 0.5
    again = prepared(second, tmp_path, labelled(*"C"))  # which must not count the popular items in a row or two
    assert again.files["popularity"] == second.path / "popularity"
    shutil.rmtree(first.path)
    assert trained(tmp_path, "din", "second", labelled(*"CD"), first.path, steps=2).step == 2
    usual = ["user,history,item,label", *(f"{user},a b,{'ab'[user % 2]},{user % 2}" for user in range(30))]
    third = trained(tmp_path, "din", "third", usual)
    for history, sentences in (("b a", 0), ("", 1), ("A B", 1)):
        found = prepared(third, tmp_path, [line.replace("a b", history) for line in usual]).changes["broken"]
        assert [sentence[:13] for sentence in found] == ["history: 0.0%"] * sentences
    (broken,) = prepared(second, tmp_path, labelled(*people, label=0)).changes["broken"]
    assert broken == "label: 0% of the rows are positive, against 50.0% before"


def test_a_day_whose_ids_or_labels_broke_is_named_and_an_ordinary_one_is_not(tmp_path):
    def day(number, user="u", item="i", click=None):
        draws = np.random.default_rng(number).integers([60, 40, 2], size=(300, 3)) + np.array([10, 10, 0]) * number
        rows = (
            f"{user}{u},{item}{i},{c if click is None else click},{300 * number + t}"
            for t, (u, i, c) in enumerate(draws)
        )
        return ["userId,movieId,is_click,time", *rows]

    run = trained(tmp_path, "din", "first", day(0))
    assert prepared(run, tmp_path, day(3)).changes["broken"] == []
    for column, change in {"userId": {"user": "x"}, "movieId": {"item": "x"}, "is_click": {"click": 0}}.items():
        (sentence,) = prepared(run, tmp_path, day(1, **change)).changes["broken"]
        assert sentence.startswith(f"{column}: 0") and "against" in sentence
    header, *rows = day(1)
    for sentence, change in {
        "is_click: 2": lambda user, item, click, time: [user, item, click if int(time) % 2 else "0", time],
        "userId: all 300 rows": lambda user, *others: ["0", *others],
        "movieId: all 300 rows": lambda user, item, *others: [user, "0", *others],
    }.items():
        (found,) = prepared(run, tmp_path, [header, *(",".join(change(*row.split(","))) for row in rows)]).changes[
            "broken"
        ]
        assert found.startswith(sentence)
    news = [day(number, item=f"n{number}-") for number in range(4)]  # no item outlives its day
    on_news = trained(tmp_path, "din", "news", news[0] + news[1][1:] + news[2][1:])
    assert prepared(on_news, tmp_path, news[3]).changes["broken"] == []
    with pytest.raises(jl.JaglineError, match="look broken: is_click: 0% .* pass --accept shifted"):
        trained(tmp_path, "din", "next", day(1, click=0), run)
    accepted = trained(tmp_path, "din", "next", day(1, click=0), run, accept="shifted")
    assert prepared(accepted, tmp_path, day(2)).changes["broken"] == []
    second = trained(tmp_path, "din", "second", day(1), run)
    assert prepared(second, tmp_path, day(2)).changes["broken"] == []
    only_positives = trained(tmp_path, "din", "positives", day(0, click=1))
    assert prepared(only_positives, tmp_path, day(1, click=1)).changes["broken"] == []


def test_times_that_only_count_stay_in_order_whatever_dates_they_look_like(tmp_path):
    run = trained(tmp_path, "din", "first", log("ann a45000 b45001 c45002 d45003"))  # as a spreadsheet's dates do
    run = trained(tmp_path, "din", "second", log("ann x90000000000"), run)
    setup = prepared(run, tmp_path, log("ann y110000000000"))  # as milliseconds do
    assert histories(setup) == ["abcdxy"] and setup.changes["broken"] == []


def test_a_day_that_has_lost_its_times_is_broken(tmp_path):
    run = trained(tmp_path, "din", "first", log("ann a1700000000 b1700000001 c1700000002 d1700000003"))
    for lines, problem in ((log("ann x0"), "their times end at"), (["user,item", "ann,x"], "they have no times")):
        (sentence,) = prepared(run, tmp_path, lines).changes["broken"]
        assert sentence.startswith(problem)
    assert prepared(run, tmp_path, log("ann x1690000000")).changes["broken"] == []  # an older log, given late


@pytest.mark.long
@pytest.mark.parametrize(
    ("file", "columns", "period"),
    [
        ("kuairand/log.csv.gz", ["user_id", "video_id", "is_click", "time_ms"], "D"),
        ("online-retail/transactions.parquet", ["CustomerID", "StockCode", "InvoiceDate"], "W"),
    ],
)
def test_no_ordinary_day_of_a_real_log_is_refused(real_data, tmp_path, file, columns, period):
    rows = (pd.read_csv if ".csv" in file else pd.read_parquet)(real_data / file)[columns].dropna()
    rows = rows.set_axis(["user", "item", *columns[2:-1], "time"], axis=1).astype({"time": "datetime64[ms]"})
    run = None
    for number, (_, day) in enumerate(rows.groupby(rows["time"].dt.to_period(period))):
        run = trained(tmp_path, "din", f"day-{number}", day.to_csv(index=False), run)
    taken = rows[rows["is_click"] == 1] if "is_click" in rows else rows
    kept = sum(len(each["items"]) for each in jl.Store(run.path / "histories"))
    assert kept == len(taken.drop_duplicates())
