"""What `din --top` and `sasrec` recommend: repeats, new users, the filters, and `rank`."""

import json
import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scored_runs import onnx_outputs

import jagline as jl

ITEMS = [f"{number:03}" for number in range(1, 41)]
OLD_HIT, NEW_HIT, DISLIKED = "038", "039", "040"
SMALL = {"din": {"dim": 4, "hidden": "8", "attention_hidden": "8"}, "sasrec": {"dim": 8, "layers": 1, "max_history": 4}}
both = pytest.mark.parametrize("recipe", SMALL)


def favourites(user):
    return [ITEMS[(user + 12 * place) % 37] for place in range(3)]


def events():
    """Users come back to three items each. All take an old hit at first, and half take a new one at the end."""
    rng = np.random.default_rng(0)
    for user in range(60):
        taken = [OLD_HIT, DISLIKED, *favourites(user), *rng.choice(favourites(user), 7).tolist()]
        taken += [NEW_HIT] if user % 2 else []
        for day, item in enumerate(taken):
            yield f"u{user}", item, 1 if item == DISLIKED and user < 50 else 5, day


LOG = pd.DataFrame(events(), columns=["customer", "sku", "rating", "time"])
ROWS = [{"history": items} for items in (["001", "013", "001"], [], ["new"], ["002"] * 3 + ITEMS[4:20] + ["new"])]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recommending")
    LOG.to_csv(folder / "log.csv", index=False)
    (folder / "items.json").write_text(json.dumps({item: ["a", "b"][: int(item) % 3] for item in ITEMS}))
    for recipe, small in SMALL.items():
        options = {"items": folder / "items.json", "min_rating": 3, "steps": 2} | small
        jl.export(jl.train(recipe, train=folder / "log.csv", out=folder / recipe, **options), folder / f"{recipe}.out")
    return folder


def lists(model, rows):
    found = model(rows).to_pandas()
    return [found["item"][found["row"] == row + 1].tolist() for row in range(len(rows))]


@both
def test_where_people_come_back_they_get_their_own_items(folder, recipe):
    run = jl.Run(folder / recipe)
    assert run.settings["options"]["keep_seen"] is True and run.settings["setup"]["repeats"]["weight"] == 0.5
    users = [{"user": f"u{user}"} for user in range(60)]
    for user, items in enumerate(lists(jl.load(run, top=6), users)):
        assert set(favourites(user)) < set(items)
    for user, items in enumerate(lists(jl.load(run, top=40, keep_seen=False), users)):
        assert set(items) == set(ITEMS) - set(LOG["sku"][LOG["customer"] == f"u{user}"])


def test_own_items_get_their_share_of_the_probability(folder):
    history = ROWS[3]["history"]
    model = jl.load(folder / "sasrec", top=40)
    user = onnx_outputs(folder / "sasrec.out", model.inputs(ROWS[3]))["user"][0]
    plain = np.exp(model.module.vectors(np.arange(40), "cpu").detach().numpy() @ user)
    weights = 0.5 ** (np.arange(len(history))[::-1] / 200)
    demand = dict(
        zip(ITEMS, next(jl.Store(folder / "sasrec" / "popularity").batches())["demand"].to_pylist(), strict=True)
    )
    assert demand[NEW_HIT] == 0 < demand["002"]  # the former is always held out
    weights *= [(1 + demand.get(item, 0)) ** 0.3 for item in history]
    own = np.array([weights[np.array(history) == item].sum() for item in ITEMS]) / weights.sum()
    found = model(ROWS[3]).to_pandas().sort_values("item")["score"]
    np.testing.assert_allclose(np.exp(found) / plain.sum(), plain / plain.sum() + own, rtol=1e-3)


def test_evaluation_ranks_as_predict_does_and_knows_the_users_own_items(folder):
    liked = LOG[LOG["rating"] > 3].groupby("customer")["sku"].agg(list)
    rows = [{"history": items[:-1], "item": items[-1], "label": 1} for items in liked]
    allow = ITEMS[5:]
    ranked = lists(jl.load(folder / "sasrec", top=40, allow=allow), [{"history": row["history"]} for row in rows])
    ranks = [
        items.index(row["item"]) + 1 if row["item"] in allow else np.inf
        for items, row in zip(ranked, rows, strict=True)
    ]
    scores = jl.load(folder / "sasrec", allow=allow).evaluate(rows)
    assert scores["mrr"] == pytest.approx(np.mean(1 / np.array(ranks)))
    assert jl.load(folder / "sasrec.out", allow=allow).evaluate(rows)["mrr"] == pytest.approx(scores["mrr"])

    def own_rank(row):
        weights = Counter()
        for age, item in enumerate(reversed(row["history"])):
            weights[item] += 0.5 ** (age / 200) * (item in allow)
        return sum(weight >= weights[row["item"]] for weight in list(weights.values()))

    repeats = [row for row in rows if row["item"] in row["history"] and row["item"] in allow]
    found = jl.load(folder / "sasrec", allow=allow).evaluate(repeats)["own_items_mrr"]
    assert found == pytest.approx(np.mean([1 / own_rank(row) for row in repeats]))


@both
def test_a_new_user_gets_what_has_been_popular_lately(folder, recipe):
    nobody, empty, unknown = lists(jl.load(folder / recipe, top=3), [{"user": "nobody"}, *ROWS[1:3]])
    assert nobody == empty == unknown and nobody[0] == NEW_HIT and OLD_HIT not in nobody
    assert lists(jl.load(folder / recipe, top=2), [{"history": [], "exclude": [NEW_HIT]}]) == [nobody[1:]]


@both
def test_an_export_without_histories_recommends_as_its_run_does(folder, recipe):
    rows = [*ROWS, {"history": ["001"], "exclude": "001 013 other"}]
    for options in ({"top": 3}, {"top": 50, "allow": ITEMS[::2]}, {"top": 50, "keep_seen": False}):
        found, wanted = (jl.load(folder / name, **options)(rows).to_pandas() for name in (f"{recipe}.out", recipe))
        pd.testing.assert_frame_equal(found, wanted[["row", "rank", "item", "score"]], atol=1e-4)


@both
def test_an_export_without_histories_asks_for_what_a_user_rated_badly(folder, recipe):
    export, row = jl.load(folder / f"{recipe}.out", top=40), {"user": "u1", "history": ["002"]}
    export(row | {"user": ""})  # so that the next dict could take the fast path
    for request in (row, [row | {"exclude": []}, row]):
        with pytest.raises(jl.JaglineError, match=r"below --min-rating.*--with-histories"):
            export(request)
    with pytest.raises(jl.JaglineError, match="below --min-rating"):
        jl.load(folder / f"{recipe}.out").rank(row, [{"item": DISLIKED}])
    assert lists(export, [row | {"exclude": [DISLIKED]}]) == lists(jl.load(folder / recipe, top=40), [row])


@both
def test_filters_remove_items_and_change_no_other(folder, recipe):
    rows = [{"user": "u1", "exclude": ["002", 14, "other"]}, {"user": "u55"}, {"history": ["003"], "exclude": ITEMS}]
    allow = ["002", 14, 26.0, "005", DISLIKED, "other"]
    everything = lists(jl.load(folder / recipe, top=40), [{"user": "u1"}, {"user": "u55"}])
    assert DISLIKED not in everything[0] and DISLIKED in everything[1]
    left = [{"026", "005"}, {"002", "014", "026", "005", DISLIKED}]
    wanted = [[item for item in items if item in kept] for items, kept in zip(everything, left, strict=True)]
    assert lists(jl.load(folder / recipe, top=10, allow=allow), rows) == [*wanted, []]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bare.txt", "7\n012\n\n30.0\n"),
        ("titled.txt", "in stock\n007\n012\n030\n"),
        ("quoted.csv", '"007"\n"012"\n"030"\n'),
        ("commas.txt", "a, b\n007\n012\n030\n"),
        ("table.csv", "count,sku\n1,007\n2,012\n3,030\n4,\n"),
        ("rows.jsonl", '{"id": 7, "count": 1}\n{"id": "012"}\n{"id": 30}\n'),
        ("typed.parquet", pd.DataFrame({"code": [7.0, 12, 30, None]})),
    ],
)
def test_allow_reads_an_ordinary_file(folder, tmp_path, name, content):
    (tmp_path / name).write_text(content) if isinstance(content, str) else content.to_parquet(tmp_path / name)
    assert sorted(jl.load(folder / "sasrec", allow=tmp_path / name)(ROWS[0])["item"]) == ["007", "012", "030"]


def test_allow_through_the_command(command, folder, tmp_path):
    (allow := tmp_path / "allow.csv").write_text("item\n001\nother\n")
    (users := tmp_path / "users.csv").write_text("user\nu0\n")
    predict = ["predict", folder / "din", users, "--allow", allow, "--out", tmp_path / "top.csv"]
    assert "1 of its 2 ids, such as 'other', are unknown" in command(*predict, "--top", 3).err
    assert pd.read_csv(tmp_path / "top.csv")["item"].tolist() == [1]
    assert "predict with --top" in command("eval", folder / "din", "--allow", allow, status=2).err
    result = command("eval", folder / "sasrec", "--allow", allow, "--json")
    assert "left out by --allow" in result.err
    assert result.json["hr@10"] == pytest.approx(np.mean(LOG.groupby("customer")["sku"].last() == "001"))
    for text, message in (("", "lists no items"), ("count,code\n1,001\n", "a column named item")):
        allow.write_text(text)
        assert message in command(*predict, "--top", 3, status=2).err


@both
def test_unknown_ids_are_counted_under_their_columns_names(folder, recipe):
    model, candidate = jl.load(folder / recipe), [{"sku": "new"}, {"sku": "001"}] if recipe == "din" else [{}, {}]
    of_items = {"sku": 0.5} if recipe == "din" else {}
    by_user = [{"customer": user} | item for user, item in zip(["u1", "nobody"], candidate, strict=True)]
    assert model(by_user).unknown == {"customer": 0.5} | of_items
    by_history = [{"hist": items} | item for items, item in zip(["001 new", "002"], candidate, strict=True)]
    assert model(by_history).unknown == model(by_history).unknown == {"hist": 0.5} | of_items


@pytest.mark.parametrize("name", ["din", "din.out"])
def test_din_ranks_candidates_as_it_scores_them(folder, name):
    model, candidates = jl.load(folder / name), [{"sku": item} for item in [*ITEMS[:6], "new"]]
    for context in [*ROWS, *([{"customer": "u3"}, {"customer": "nobody"}] if name == "din" else [])]:
        wanted = model([context | row for row in candidates])
        for given in (candidates, pa.Table.from_pylist(candidates)):
            found = model.rank(context, given, top=None)
            np.testing.assert_allclose(found["score"], np.sort(wanted["score"])[::-1], atol=1e-5)
            np.testing.assert_allclose(found["score"], wanted["score"][found["candidate"]], atol=1e-5)
        assert {name: found.unknown[name] for name in wanted.unknown} == wanted.unknown
    best = jl.load(folder / name, top=1)(ROWS[0])[0]
    assert model.rank(ROWS[0], [{"item": best["item"]}])["score"] == pytest.approx([best["score"]], abs=1e-5)


@pytest.mark.parametrize("name", ["sasrec", "sasrec.out"])
def test_sasrec_ranks_candidates_by_the_scores_of_predict(folder, name):
    candidates = ["new", *ITEMS[:15]]
    for context in ROWS:
        wanted = jl.load(folder / name, top=40, allow=candidates)(context)
        found = jl.load(folder / name).rank(context, pd.DataFrame({"sku": candidates}), top=None)
        assert [candidates[place] for place in found["candidate"]] == [*wanted["item"], "new"]
        np.testing.assert_allclose(found["score"][:-1], wanted["score"], atol=1e-4)
    assert found.unknown == {"history": 1, "sku": 1 / 16}


@both
def test_rank_leaves_out_what_may_not_be_recommended(folder, recipe):
    candidates = [{"item": item} for item in ("001", "002", "003", DISLIKED, "new")]
    model = jl.load(folder / recipe, allow=["001", "002", DISLIKED, "new"])
    assert sorted(model.rank({"user": "u1", "exclude": ["002"]}, candidates)["candidate"]) == [0, 4]
    assert sorted(model.rank({"history": ["001"]}, candidates)["candidate"]) == [0, 1, 3, 4]


def test_a_run_of_an_earlier_release_hides_seen_items_and_has_no_popular_ones(folder, tmp_path):
    run = shutil.copytree(folder / "din", tmp_path / "run")
    config = json.loads((run / "config.json").read_text())
    del config["attached"]["setup"]["repeats"], config["attached"]["options"]["keep_seen"], config["checksums"]
    (run / "config.json").write_text(json.dumps(config))
    shutil.rmtree(run / "popularity")
    assert "001" not in jl.load(run, top=40)(ROWS[0])["item"]
    best = jl.load(run, top=1)(ROWS[1])[0]
    assert jl.load(run)(ROWS[1] | {"item": best["item"]})["score"] == pytest.approx([best["score"]], abs=1e-5)


def test_a_chain_decides_anew_keeps_a_flag_and_follows_the_latest_favourites(command, tmp_path):
    def train(day, text, *options):
        (tmp_path / f"{day}.txt").write_text("".join(text.format(user=n, own=f"i{n % 9}") + "\n" for n in range(30)))
        files = ["--train", tmp_path / f"{day}.txt", "--out", tmp_path / day, "--steps", 1, "--dim", 4]
        said = command("train", "din", *files, *options).err
        return said, jl.Run(tmp_path / day).settings["options"]["keep_seen"]

    said, keeps = train("first", "u{user} old {own} a{user} b{user}")
    assert not keeps and "so seen items are not recommended" in said
    assert train("second", "u{user} {own} x{user} {own} {own} c{user} new", "--continue-from", tmp_path / "first")[1]
    assert set(jl.load(tmp_path / "second", top=1)({"history": []})["item"]) == {"new"}
    repeats = "u{user} {own} {own} {own} d{user} e{user}"
    assert not train("third", repeats, "--continue-from", tmp_path / "second", "--keep-seen=false")[1]
    assert not train("fourth", repeats.replace("d{user}", "{own} b{user}"), "--continue-from", tmp_path / "third")[1]
