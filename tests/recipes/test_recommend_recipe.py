"""The `recommend` recipe, on a made-up shop: its metrics, its windows, what it learns, and its export."""

import json
import math
import subprocess
import sys
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from shop_logs import KINDS, START, WEEK, WEEKS, kind_of, launched, region_of, shop, staples

import jagline as jl
from jagline.interactions._attributes import Attributes
from jagline.interactions._catalog import Catalog, Spellings
from jagline.interactions._lists import Lists
from jagline.interactions._windows import Events, chosen_horizon, users_of
from jagline.recipes.recommend._sources import Snapshot

EVENTS, USERS, ITEMS = shop()
USERS["born"] = START - pd.to_timedelta(USERS.age * 365 + USERS.index, unit="D")
USERS["hobbies"] = ["chess|golf", "golf", ""] * 133 + ["kites"]
END = EVENTS.time.max()
PAST, LAST = EVENTS[EVENTS.time <= END - WEEK], EVENTS[EVENTS.time > END - WEEK]
NEWCOMERS = sorted(set(USERS.user) - set(EVENTS.user))
UNSOLD = [item for kind in range(KINDS) for item in launched(WEEKS, kind)]


def train(folder, out, events, **options):
    events.to_parquet(folder / f"{out}.parquet")
    tables = {"users": folder / "users.csv", "items": folder / "items.csv", "horizon": "7d"}
    return jl.train("recommend", train=folder / f"{out}.parquet", out=folder / out, **tables | options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`run` has all the events, and `earlier` lacks the last week. Each table has a column that sums up the log."""
    folder = tmp_path_factory.mktemp("recommend")
    USERS.assign(seen=USERS.user.map(EVENTS.groupby("user").time.max())).to_csv(folder / "users.csv", index=False)
    ITEMS.assign(n=ITEMS.item.map(EVENTS.drop_duplicates().item.value_counts())).to_csv(
        folder / "items.csv", index=False
    )
    LAST.to_csv(folder / "last.csv", index=False)
    train(folder, "run", EVENTS)
    train(folder, "earlier", PAST, test=folder / "last.csv")
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return jl.load(folder / "run")


def lists(model, rows):
    found = model.predict(rows).to_pandas()
    return found.groupby("row").item.agg(list).tolist()


def test_the_metrics_are_those_of_a_count_by_hand(folder):
    earlier, relevant = jl.load(folder / "earlier"), LAST.groupby("user").item.agg(set)
    tops = lists(earlier, [{"user": user} for user in relevant.index])
    ndcg, recall = [], []
    for top, wanted in zip(tops, relevant, strict=True):
        found = sum(1 / math.log2(rank + 2) for rank, item in enumerate(top) if item in wanted)
        ndcg.append(found / sum(1 / math.log2(rank + 2) for rank in range(min(10, len(wanted)))))
        recall.append(len(wanted.intersection(top)) / len(wanted))
    is_new = ~relevant.index.isin(PAST.user)
    counted = {"users": len(relevant), "ndcg@10": np.mean(ndcg), "recall@10": np.mean(recall)}
    counted |= {"new_users": is_new.sum(), "new_users_ndcg@10": np.array(ndcg)[is_new].mean()}
    counted["coverage"] = len({item for top in tops for item in top}) / len(ITEMS)
    for scores in (earlier.evaluate(), earlier.evaluate(LAST), earlier.evaluate(folder / "last.csv")):
        assert {name: scores[name] for name in counted} == pytest.approx(counted)
        assert scores["ndcg@10_low"] < scores["ndcg@10"] < scores["ndcg@10_high"]
        assert scores["recall@10"] <= scores["candidate_recall"] <= 1


def test_the_last_window_is_scored_as_if_the_log_had_ended_before_it(folder, model):
    """The other run has the same windows to train on, and has never seen the last one."""
    own, other = model.evaluate(), jl.load(folder / "earlier").evaluate()
    assert own == pytest.approx(other)
    assert model.evaluate(EVENTS) == pytest.approx(own) == model.evaluate(LAST)


def test_no_input_of_a_window_changes_with_later_events(folder, model, tmp_path):
    """The later events get other users, times and items, among them some that are new or sort first."""
    start, rng = START + 3 * WEEK, np.random.default_rng(0)
    later = EVENTS[EVENTS.time > start].sample(frac=0.7, random_state=0)
    later["item"] = rng.choice([*ITEMS.item, "0-first", "zzz"], len(later))
    later["user"] = rng.choice([*USERS.user, "stranger"], len(later))
    changed = pd.concat([later, EVENTS[EVENTS.time <= start]])
    tables = {"users": tmp_path / "users.csv", "items": tmp_path / "items.csv"}
    USERS.to_csv(tables["users"], index=False)
    ITEMS.to_csv(tables["items"], index=False)
    other = jl.load(train(folder, "changed", changed, steps=1, keep_seen=True, **tables))
    tasks, moment = (model._scorer.task, other._scorer.task), start.timestamp()
    users = users_of(tasks[0].events.between(moment, moment + 7 * 86400))
    found = []
    for task in tasks:
        task.tables_id = None  # so that neither takes the other's snapshot from the cache
        funnel = task.funnel_of(task.events.until(moment))
        candidates = funnel.candidates(users)
        items = funnel.catalog.ids.take(candidates.pairs.columns)
        found.append(
            pd.DataFrame({name: list(column) for name, column in candidates.inputs.items()}).assign(item=items)
        )
    assert len(found[0]) > 1000 and len(found[0].columns) > 30
    pd.testing.assert_frame_equal(*found, check_exact=True)


@pytest.mark.parametrize("name", ["run", "earlier"])
def test_the_report_has_its_panels_with_and_without_a_test_file(folder, name):
    assert "New and known users" in (folder / name / "report.html").read_text()


def test_the_columns_that_sum_up_the_log_are_left_out(model):
    task = model._scorer.task
    assert "seen" in task.users.columns and "n" in task.items.columns
    used = {each.name for each in task.users.fields + task.items.fields}
    assert used == {"region", "age", "born", "hobbies", "kind", "launch", "tags"}


def test_serving_encodes_candidates_as_training_does(model):
    task = model._scorer.task
    found = task.served.candidates(users_of(task.events)[:20])
    (quick,), (usual,) = (
        each.batches() for each in (task.for_ranker(found).store, task.ranker.features.encode(pa.table(found.inputs)))
    )
    assert quick == usual.drop_columns("group")


def test_a_signal_in_the_table_of_users_is_learnt_for_new_users(model):
    assert len(NEWCOMERS) > 20 and model.evaluate()["order"] == "ranker"
    for user, top in zip(NEWCOMERS, lists(model, [{"user": user} for user in NEWCOMERS]), strict=True):
        assert set(staples(region_of(int(user[1:])))) <= set(top)
    (top,) = lists(model, {"user": "not in any table", "region": "r3"})
    assert set(staples(3)) <= set(top)


def test_a_signal_in_the_table_of_items_is_learnt_for_new_items(folder):
    users = sorted(EVENTS.groupby("user").size().loc[lambda counts: counts >= 12].index)
    rows, wanted = [{"user": user} for user in users], [set(launched(WEEKS, kind_of(int(user[1:])))) for user in users]
    among_new = lists(jl.load(folder / "run", allow=UNSOLD, top=3), rows)
    assert np.mean([set(top) == own for top, own in zip(among_new, wanted, strict=True)]) > 0.95
    among_all = lists(jl.load(folder / "run", top=12), rows)  # twelve items are equally likely, and three of them new
    assert np.mean([own <= set(top) for top, own in zip(among_all, wanted, strict=True)]) > 0.95


def test_newer_tables_are_taken_at_scoring(folder, tmp_path):
    (tmp_path / "users.csv").write_text("USER;Region;age;born;hobbies\nfresh;r1;30;;golf\n")
    more = pd.DataFrame({"item": ["a", "b"], "kind": ["k0", "k1"], "launch": END, "tags": "a"})
    newer = {"users": tmp_path / "users.csv", "items": pd.concat([ITEMS, more])}
    assert set(staples(1)) <= set(lists(jl.load(folder / "run", **newer), {"user": "fresh"})[0])
    assert lists(jl.load(folder / "run", **newer, allow=["a", "b"]), [{"user": "u0"}, {"user": "u5"}]) == [
        ["a", "b"],
        ["b", "a"],
    ]


def test_the_filters_change_no_score_and_leave_full_lists(folder, model, command, tmp_path):
    every = {row["item"]: row["score"] for row in jl.load(folder / "run", top=1000).predict({"user": "u7"})}
    assert every.keys() == set(ITEMS.item)
    allowed, best = list(ITEMS.item[::3]), list(every)
    (tmp_path / "stock.csv").write_text("item\n" + "\n".join(allowed))
    (tmp_path / "rows.csv").write_text(f"user,exclude\nu7,{' '.join(best[:5])}\n")
    command(
        "predict",
        folder / "run",
        tmp_path / "rows.csv",
        "--allow",
        tmp_path / "stock.csv",
        "--out",
        tmp_path / "top.csv",
    )
    found = pd.read_csv(tmp_path / "top.csv")
    assert list(found.columns) == ["row", "user", "rank", "item", "score"]
    assert list(found.item) == [item for item in best[5:] if item in allowed][:10]
    assert list(found.score) == pytest.approx([every[item] for item in found.item], abs=1e-5)
    (unseen,) = lists(jl.load(folder / "run", keep_seen=False), {"user": "u7"})
    assert len(unseen) == 10 and not set(unseen) & set(EVENTS.item[EVENTS.user == "u7"])
    ranked = model.rank({"user": "u7"}, [{"item": item} for item in ("unknown", best[20], best[0])])
    assert ranked["candidate"].tolist() == [2, 1, 0]
    assert ranked["score"][:2] == pytest.approx([every[best[0]], every[best[20]]], abs=1e-5)


def test_a_history_with_its_times_gives_the_known_users_list(folder):
    model = jl.load(folder / "run", top=12)
    own = EVENTS[EVENTS.user == "u3"].drop_duplicates()
    given = {"user": "u3", "history": list(own.item), "times": list(own.time.astype(str))}
    known, same, untimed, new = lists(model, [{"user": "u3"}, given, {"history": given["history"]}, {"history": []}])
    assert set(same) == set(known) == set(untimed) and len(new) == 12
    assert model.predict([{"user": "u3"}, {"user": "stranger"}]).unknown == {"user": 0.5}


@pytest.mark.parametrize(
    "row",
    [
        {"user": "u3"},
        {"user": "NA"},
        {"user": 7, "history": ["staple-1", "7-0", "unknown"], "exclude": ["7-4", 5]},
        {"history": []},
        {"history": ["staple-1", "null", " 7-0"]},
        {"history": "staple-1 7-0"},
    ],
)
def test_a_services_later_dicts_give_what_a_frame_gives(model, row):
    assert model.predict(row) == model.predict(row) == model.predict(pd.DataFrame([row]))


def test_an_export_serves_without_torch_and_holds_no_more_of_a_user_than_the_model_reads(folder, model, tmp_path):
    jl.export(folder / "run", served := tmp_path / "served")
    rows = [{"user": user, "history": staples(3)[:2] + launched(7, 0)} for user in USERS.user[::10]]
    rows.append({"history": [], "region": "r2", "hobbies": "chess"})
    program = f"import json, sys, jagline; found = jagline.load(sys.argv[1]).predict({rows!r}).to_pydict()"
    program += "; assert 'torch' not in sys.modules; print(json.dumps(found))"
    found = json.loads(subprocess.check_output([sys.executable, "-c", program, served]))
    wanted = model.predict(rows).to_pydict()
    assert found["item"] == wanted["item"] and found["score"] == pytest.approx(wanted["score"], abs=1e-4)
    content = b"".join(file.read_bytes() for file in served.rglob("*") if file.is_file())
    assert not any(text in content for text in (b"u399", b"example.com", b"chess")) and not list(
        served.rglob("histories")
    )
    held, whole = (Attributes.load(each / "tables" / "users") for each in (served / "preprocessing", folder / "run"))
    assert "chess" not in str(held.table.columns)
    born = str([each.name for each in held.fields].index("born"))
    assert len(held.table.columns[born].unique()) <= 8 + 48 < len(whole.table.columns[born].unique())
    with pytest.raises(jl.JaglineError, match="--with-histories"):
        jl.load(served).predict({"user": "u3"})
    assert jl.load(served).evaluate(EVENTS)["ndcg@10"] == pytest.approx(model.evaluate()["ndcg@10"], abs=1e-3)


def test_a_table_with_many_traits_can_be_saved_again(folder, tmp_path):
    table = Attributes.load(folder / "run" / "tables" / "users")
    for count in (2000, 3000):
        replace(table, trait_keys=tuple(range(count))).save(tmp_path / "users")
    assert len(Attributes.load(tmp_path / "users").trait_keys) == 3000


def test_an_item_that_one_user_took_does_not_lead_to_their_other_items():
    histories = Lists.joined([np.array(items) for items in ([0, 1, 2], [0, 1], [1, 0])])
    catalog = Catalog.of_ids(pa.array(["a", "b", "rare"]), Spellings())
    events = Events(np.arange(3, dtype=np.uint64), histories, np.arange(7.0), catalog)
    matrices = Snapshot.learn(events, Attributes(), Attributes(), 7).matrices
    for name in ("similar", "next"):
        assert {*matrices[name].rows, *matrices[name].columns} == {0, 1}


def test_a_continued_run_has_the_events_of_both_and_can_be_compared(folder, command):
    last, out = folder / "last.csv", folder / "continued"
    result = command(
        "train", "recommend", "--train", last, "--continue-from", folder / "earlier", "--out", out, "--json"
    ).json
    before = jl.load(folder / "earlier").evaluate()
    assert result["continued"]["before"]["ndcg@10"] == pytest.approx(before["ndcg@10"])
    assert result["test"]["own_ndcg@10"] == pytest.approx(before["own_ndcg@10"])
    continued, whole = (jl.load(folder / name)._scorer.task.served.snapshot for name in ("continued", "run"))
    np.testing.assert_equal(continued.statistics, whole.statistics)
    compared = command("compare", folder / "earlier", out, last, "--json").json
    assert (compared["metric"], compared["old"]) == ("ndcg@10", pytest.approx(before["ndcg@10"]))
    assert compared["new"] == pytest.approx(result["test"]["ndcg@10"])
    assert command("compare", folder / "earlier", out, out / "test", "--json").json == pytest.approx(compared)
    jl.export(folder / "earlier", folder / "served")  # without histories, which it takes from the run
    assert command("compare", folder / "served", out, last, "--json").json == pytest.approx(compared, abs=1e-3)
    PAST[PAST.time < START + 4 * WEEK].to_csv(folder / "old.csv", index=False)
    assert "has learnt from 100%" in command("compare", folder / "run", out, folder / "old.csv", status=2).err


def test_a_ranker_that_loses_gives_way_to_the_best_source_and_a_horizon_is_chosen(folder, command):
    out = folder / "untrained"
    done = command(
        "train", "recommend", "--train", folder / "run.parquet", "--steps", 1, "--lr", 1e-9, "--out", out, "--json"
    )
    scores = done.json["test"]
    assert "chose --horizon 3d" in done.err and f"not used: {scores['order']} orders the lists" in done.err
    assert scores["ndcg@10"] == scores[f"{scores['order']}_ndcg@10"] > scores["ranker_ndcg@10"]
    page = (out / "report.html").read_text()
    assert all(title in page for title in ("each source alone", "New and known users", "The funnel"))


def test_a_run_that_stopped_before_it_chose_the_order_is_unfinished(folder, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("jagline.recipes.recommend._evaluation.funnel_scores", Mock(side_effect=KeyboardInterrupt))
        train(folder, "stopped", EVENTS, steps=1)
    for use in (jl.load, partial(jl.export, out=folder / "never")):
        with pytest.raises(jl.JaglineError, match=r"unfinished.*same training command again"):
            use(folder / "stopped")
    assert len(jl.load(train(folder, "stopped", EVENTS, steps=1)).predict({"user": "u3"})) == 10


def test_an_event_with_a_wrong_clock_changes_no_list_or_score(folder, model, capsys):
    stray = LAST[:1].assign(time=END + 52 * WEEK)
    skewed = jl.load(train(folder, "skewed", pd.concat([EVENTS, stray])))
    assert "1 events are left out" in capsys.readouterr().err
    users = [{"user": user} for user in (*stray.user, *USERS.user[::20])]
    assert lists(skewed, users) == lists(model, users)
    assert skewed.evaluate() == pytest.approx(model.evaluate()) == model.evaluate(pd.concat([LAST, stray]))
    events = model._scorer.task.events
    wrong = replace(events, times=np.concatenate([[0], events.times[1:-1], [4e9]]))
    assert chosen_horizon(wrong) == chosen_horizon(events)


def test_a_gate_refuses_events_from_long_before_the_served_lists(folder, command):
    ahead = train(folder, "ahead", pd.concat([EVENTS, LAST.assign(time=LAST.time + 52 * WEEK)]), steps=1)
    LAST.assign(time=LAST.time + WEEK).to_csv(folder / "next.csv", index=False)
    assert (
        "cannot judge those lists" in command("compare", folder / "run", ahead.path, folder / "next.csv", status=2).err
    )


def test_a_late_event_among_later_ones_is_not_scored(folder, model, command):
    later = LAST.assign(time=LAST.time + 2 * WEEK)
    pd.concat([LAST[:1], later]).to_csv(folder / "late.csv", index=False)  # which is late for `run` alone
    assert model.evaluate(folder / "late.csv") == pytest.approx(wanted := model.evaluate(later))
    compared = command("compare", folder / "earlier", folder / "run", folder / "late.csv", "--json").json
    before = jl.load(folder / "earlier").evaluate(later)
    assert (compared["old"], compared["new"]) == pytest.approx((before["ndcg@10"], wanted["ndcg@10"]))


@pytest.mark.parametrize(
    ("events", "options", "message"),
    [
        (EVENTS.drop(columns="time"), {}, "use the recipe sasrec"),
        (EVENTS, {"horizon": "60d"}, "covers 56 days, which is too little"),
        (EVENTS, {"valid": "x"}, "give the files of --valid to --train"),
        (EVENTS.assign(user="x" + EVENTS.user), {}, "--users has none of the log's users"),
    ],
)
def test_what_cannot_work_is_refused_by_name(folder, events, options, message):
    with pytest.raises(jl.JaglineError, match=message):
        train(folder, "refused", events, **options)
