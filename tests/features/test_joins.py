"""Side tables give what rows that pandas has merged with them give, by every way in."""

import json
import pickle

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest
import torch

import jagline as jl
from jagline.features import Features
from jagline.features._joins import _parts
from jagline.features._side_table import SideTable

JOIN = ["users.csv", "items.parquet:item", "gates.csv:gate=number"]
SMALL = {"hidden": "8", "dim": 4, "epochs": 1, "batch_size": 64, "history": "liked:item"}


def made_up(seed=0, rows=600):
    """A log, its users and its items. Some keys are only in the log, and some only in a table."""
    rng = np.random.default_rng(seed)
    users = pd.DataFrame({"user": np.arange(5, 70), "city": rng.choice(["Oslo", "Rome", None], 65)})
    users["age"] = rng.uniform(18, 80, 65).round(1)
    users["visits"] = rng.integers(50, size=65)  # a number and an id
    users["date"] = (np.datetime64("2020-01-01") + rng.integers(900, size=65)).astype(str)
    users["liked"] = ["|".join(f"i{each}" for each in rng.integers(30, size=rng.integers(4))) for _ in range(65)]
    items = pd.DataFrame({"item": [f"i{each}" for each in range(2, 40)], "price": rng.lognormal(size=38)})
    items["tags"] = [list(rng.choice(list("abcde"), rng.integers(4))) for _ in range(38)]
    items["image"] = list(rng.normal(size=(38, 3)))
    log = pd.DataFrame({"user": rng.integers(60, size=rows), "item": [f"i{n}" for n in rng.integers(30, size=rows)]})
    log["gate"] = rng.integers(20, size=rows)  # a key that the model reads as a number
    return log.assign(price=rng.lognormal(size=rows), click=rng.integers(2, size=rows)), users, items


LOG, USERS, ITEMS = made_up()
GATES = pd.DataFrame({"number": range(18), "hall": list("abc" * 6)})
NEWER_USERS = made_up(1)[1]
NEW_ROWS = pd.DataFrame({"user": [7, 65, 999, 1, 30], "item": ["i3", "i35", "i4", "x", ""], "price": 1.5})
NEW_ROWS["gate"] = [1, 2, 2.5, None, 19]


def merged(log, users=USERS):
    log = log.assign(hall=log.gate.map(GATES.set_index("number").hall))
    return log.merge(users, how="left").merge(ITEMS.rename(columns={"price": "item.price"}), how="left")


def write_tables(folder):
    LOG.astype({"user": float}).to_csv(folder / "log.csv", index=False)  # 7.0 for the table's 7
    USERS.to_csv(folder / "users.csv", sep=";", decimal=",")
    GATES.to_csv(folder / "gates.csv", index=False)
    ITEMS.to_parquet(folder / "items.parquet")
    NEWER_USERS.to_json(folder / "newer.jsonl", orient="records", lines=True)
    made_up(2)[0].to_csv(folder / "next.csv", index=False)


@pytest.fixture(autouse=True)
def _in_a_folder_of_tables(tmp_path, monkeypatch):
    write_tables(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One that joins, and one on merged rows."""
    write_tables(folder := tmp_path_factory.mktemp("joins"))
    merged(LOG).to_parquet(folder / "merged.parquet")
    join = [f"{folder}/{name}" for name in JOIN]
    jl.train("ctr", train=folder / "log.csv", join=join, out=folder / "joined", **SMALL)
    jl.train("ctr", train=folder / "merged.parquet", time_column="none", out=folder / "plain", **SMALL)
    return folder / "joined", folder / "plain"


def columns(store):
    return {name: [cell for batch in store.batches() for cell in batch[name].to_pylist()] for name in store.schema}


def test_encoded_rows_equal_merged_ones(capsys):
    plain = Features.fit(merged(LOG), history="liked:item", time_column="none")
    Features.fit("log.csv", join=JOIN, history="liked:item").save("saved")
    unmatched = (LOG.user < 5).sum()
    assert f"users.csv: {unmatched} of the 600 rows of log.csv ({unmatched / 600:.1%})" in capsys.readouterr().err
    in_memory = Features.fit(
        LOG,
        join={"user": USERS.set_index("user"), "item": ITEMS, "gate=number": GATES.to_dict("records")},
        history="liked:item",
    )
    assert Features.load("saved").fingerprint != plain.fingerprint
    for features in (Features.load("saved"), pickle.loads(pickle.dumps(in_memory))):
        assert features.fields == plain.fields
        assert "ordered by" not in features.describe()  # the users' date is not the rows' time
        assert columns(features.encode("log.csv")) == columns(plain.encode(merged(LOG)))
        assert columns(features.encode(NEW_ROWS)) == columns(plain.encode(merged(NEW_ROWS)))


def test_a_run_scores_keys_as_another_scores_merged_rows(runs, command):
    joined, plain = map(jl.load, runs)
    wanted = plain.predict(merged(NEW_ROWS))["score"]
    for rows in (NEW_ROWS, NEW_ROWS.to_dict("records"), NEW_ROWS.to_dict("records"), merged(NEW_ROWS)):
        assert joined.predict(rows)["score"].tolist() == wanted.tolist()
    merged(pd.read_csv("next.csv")).to_parquet("next.parquet")
    flags = ["--by", "city", "--importance", "--json"]
    results = [
        command("eval", run, rows, *flags).out for run, rows in zip(runs, ["next.csv", "next.parquet"], strict=True)
    ]
    assert json.loads(results[0]) == json.loads(results[1])
    assert str(runs[0].parent) not in json.dumps(jl.Run(runs[0]).settings)


def test_a_row_s_own_cell_comes_first(runs):
    joined, plain = map(jl.load, runs)
    own = [
        {"city": "Rome", "tags": ["e"]},
        {"age": 21, "item.price": 9, "image": [0.5, 1, 2]},
        {"city": None, "tags": []},
    ]
    rows = [row | cells for row, cells in zip(NEW_ROWS.to_dict("records"), own, strict=False)]
    whole = [row | cells for row, cells in zip(merged(NEW_ROWS).to_dict("records"), [*own[:2], {}], strict=False)]
    for _ in range(2):  # the second time may take the fast path
        assert joined.predict(rows)["score"].tolist() == plain.predict(whole)["score"].tolist()


@pytest.mark.parametrize(
    ("more", "own"), [({}, {}), ({"city": "Rome"}, {}), ({"item.price": 3}, {}), ({}, {"age": 20})]
)
def test_rank_gives_the_scores_of_predict(runs, more, own):
    model, context = jl.load(runs[0]), {"user": 7, "price": 1.0, "gate": 3} | more
    candidates = [{"item": f"i{number}"} | own for number in range(0, 45, 4)]
    wanted = model.predict([context | row for row in candidates])["score"]
    for _ in range(2):
        ranked = model.rank(context, candidates, top=None)
        np.testing.assert_allclose(ranked["score"], wanted[ranked["candidate"]], atol=1e-6)


def test_a_newer_table_is_used_in_scoring_and_continuing(runs, command):
    wanted = jl.load(runs[1]).predict(merged(NEW_ROWS, NEWER_USERS))["score"]
    assert jl.load(runs[0], join=NEWER_USERS).predict(NEW_ROWS)["score"].tolist() == wanted.tolist()
    NEW_ROWS.to_csv("new.csv", index=False)
    for table in (USERS, NEWER_USERS):  # under one name, which the cache must not go by
        table.to_csv("today.csv", index=False)
        command("predict", runs[0], "new.csv", "--join", "today.csv", "--out", "scores.csv")
    np.testing.assert_allclose(pd.read_csv("scores.csv").score, wanted, atol=1e-6)

    merged(pd.read_csv("next.csv"), NEWER_USERS).to_parquet("next.parquet")
    joined = jl.train("ctr", train="next.csv", join="newer.jsonl", continue_from=runs[0], out="second", epochs=1)
    plain = jl.train("ctr", train="next.parquet", continue_from=runs[1], out="other", epochs=1)
    assert joined.settings["lineage"][-1]["before"] == plain.settings["lineage"][-1]["before"]
    assert jl.load(joined).predict(NEW_ROWS) == jl.load(plain).predict(merged(NEW_ROWS, NEWER_USERS))

    LOG[::-1].to_csv("again.csv", index=False)
    with pytest.raises(jl.JaglineError, match="--accept repeated"):
        jl.train("ctr", train="again.csv", join="newer.jsonl", continue_from=runs[0], out="third", epochs=1)
    merged(made_up(3)[0]).to_parquet("later.parquet")
    compared = command("compare", runs[1], runs[0], "later.parquet", "--join", "newer.jsonl", "--json")
    assert "OLD does not use --join newer.jsonl" in compared.err


@pytest.fixture(scope="module")
def served(runs):
    """A raw export with a newer table, whose last three cities are new."""
    users = NEWER_USERS.assign(city=NEWER_USERS.city.mask(NEWER_USERS.user > 66, "Street " + USERS.user.astype(str)))
    users.to_json(file := runs[0].parent / "newest.jsonl", orient="records", lines=True)
    return runs[0].parent / "served", users, jl.export(runs[0], runs[0].parent / "served", raw=True, join=file)


def test_exports_need_only_the_keys(runs, served):
    folder, users, described = served
    assert sorted(port["name"] for port in described["inputs"]) == ["gate", "item", "price", "user"]
    wanted = jl.load(runs[1]).predict(merged(NEW_ROWS, users))["score"]
    np.testing.assert_allclose(jl.load(folder).predict(NEW_ROWS)["score"], wanted, atol=1e-6)
    cells = {name: NEW_ROWS[name].astype(str).to_numpy(object) for name in ("user", "item")}
    cells |= {name: NEW_ROWS[name].to_numpy(float) for name in ("price", "gate")}
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    np.testing.assert_allclose(session.run(None, cells)[0], wanted, atol=1e-6)


def test_an_export_holds_only_the_model_s_inputs_of_its_tables(runs, served, command):
    folder, users, _ = served
    tables = [SideTable.load(file) for file in sorted(folder.glob("preprocessing/features/join-*"))]
    assert (tables[0].name, tables[0].keys.null_count) == ("newest.jsonl", 65)
    assert not any("string" in str(cells.type) for table in tables for cells in table.columns.values())
    assert len(set(tables[0].columns["city (categorical)"][-3:].to_pylist())) == 1  # all unknown to the model
    edges = next(each.edges for each in Features.load(folder)._schema.fields if each.name == "age")
    assert set(tables[0].columns["age (numeric)"].to_pylist()) <= {-np.inf, *edges}

    export, run = jl.load(folder), jl.load(runs[0], join=users)
    rows = pd.concat([NEW_ROWS, LOG.drop(columns="click")[:50].assign(user=range(20, 70))])
    for given in (rows, *[rows.to_dict("records")] * 2, rows.assign(city=["Rome", ""] * 27 + [""], tags="a|b")):
        np.testing.assert_allclose(export.predict(given)["score"], run.predict(given)["score"], atol=1e-6)
    assert "give that table to --join" in command("eval", folder, "next.csv", "--by", "city", status=2).err
    by_city = command("eval", folder, "next.csv", "--by", "city", "--join", "users.csv", "--json").json["by"]
    assert by_city.keys() == {"", "Oslo", "Rome"}
    with pytest.raises(jl.JaglineError, match="with_tables"):
        Features.load(folder).grow(LOG)


def test_an_export_keeps_the_groups_of_a_table_without_their_names():
    run = jl.train("ctr", train="log.csv", join="users.csv", group="city", out="run", model="wide", steps=3)
    jl.export(run, "served")
    assert jl.load("served").evaluate("next.csv")["gauc"] == pytest.approx(jl.load(run).evaluate("next.csv")["gauc"])
    assert "Oslo" not in str(Features.load("served")._schema.joins[0].table.columns["city"].to_pylist())


def test_a_day_with_half_a_table_is_broken():
    features = Features.fit(LOG, join=USERS[["user", "age"]])
    with pytest.raises(jl.JaglineError, match=r"look broken: \d+.\d% of the rows have age from <rows>"):
        features.with_tables(NEWER_USERS[:20]).grow("next.csv")
    assert "broken" not in features.with_tables(NEWER_USERS[:50]).grow("next.csv").changes


def test_a_url_is_not_cut_at_its_port():
    assert _parts("http://127.0.0.1:8000/shops.csv") == ("http://127.0.0.1:8000/shops.csv", "", "")
    signed = "http://127.0.0.1:8000/shops.csv?until=2030-01-01T00:00:00Z&sig=a"
    assert [_parts(signed), _parts(f"{signed}:shop")] == [(signed, "", ""), (signed, "shop", "")]
    assert _parts("http://127.0.0.1:8000/shops.csv:shop=id") == ("http://127.0.0.1:8000/shops.csv", "shop", "id")


def test_dates_are_keys_whether_typed_or_text():
    days = (np.datetime64("2024-05-01") + np.arange(20)).astype(str)
    weather = pd.DataFrame({"day": days, "rain": np.arange(20) / 7})
    log = LOG.assign(day=days[LOG.gate])
    features = Features.fit(log, join=weather.assign(day=pd.to_datetime(days)))
    assert columns(features.encode(log)) == columns(Features.fit(log.merge(weather)).encode(log.merge(weather)))


def test_packing_notices_a_changed_table(command):
    first = Features.fit("log.csv", join=JOIN)
    command("pack", "ctr", "log.csv", "--join", JOIN[0], "--join", *JOIN[1:], "--out", "store")
    assert Features.load("store").fingerprint == first.fingerprint
    before = jl.train("ctr", train="log.csv", join=JOIN, out="before", hidden="8", steps=1)
    NEWER_USERS.to_csv("users.csv", index=False)
    assert Features.fit("log.csv", join=JOIN).fingerprint != first.fingerprint
    after = jl.train("ctr", train="log.csv", join=JOIN, out="after", hidden="8", steps=1)
    assert before.settings["setup"]["features"] != after.settings["setup"]["features"]
    with pytest.raises(jl.JaglineError, match="packed with other side tables"):
        jl.load(before, join="users.csv").evaluate("store")
    with pytest.raises(jl.JaglineError, match="features"):  # a resume
        jl.train("ctr", train="log.csv", join=JOIN, out="before", hidden="8", steps=2)


def test_an_ignored_column_is_not_kept_and_an_ignored_key_still_finds_its_row(tmp_path):
    users = USERS[["user", "city"]].assign(email="someone@example.org").rename(columns={"user": "id"})
    Features.fit(LOG, join={"user": users}, ignore="email,user").save("saved")
    assert list(SideTable.load(tmp_path / "saved/join-0.arrow").columns) == ["city"]
    features, rows = Features.load("saved"), LOG[:20].drop(columns="click")
    assert set(features.field_columns) == {"city", "gate", "item", "price"}
    plain = Features.fit(LOG.merge(USERS[["user", "city"]], how="left"), ignore="user")
    assert torch.equal(
        features.batch(rows)["index"].values,
        plain.batch(rows.merge(USERS[["user", "city"]], how="left"))["index"].values,
    )


def test_one_table_may_be_joined_twice_and_zeros_come_back():
    log = LOG.assign(user=LOG.user.map("{:03}".format), seller=LOG.user[::-1].to_numpy())
    features = Features.fit(log, join=[(USERS[["user", "age"]], "user"), (USERS[["user", "age"]], "seller=user")])
    assert {"age", "seller.age"} <= set(features.fields)
    newer = features.with_tables(NEWER_USERS)
    assert [
        join.table.take(join.table.find(pa.array(["7"])), join.names).popitem()[1][0].as_py()
        for join in newer._schema.joins
    ] == [NEWER_USERS.age[2]] * 2


@pytest.mark.parametrize("typo", ["twelve", "about 12", "#DIV/0!"])
def test_a_typo_among_a_table_s_numbers_is_reported_however_common_its_key(tmp_path, typo):
    users = pd.DataFrame({"user": range(40), "spent": [typo, *(f"{number}.5" for number in range(39))]})
    users.to_csv(tmp_path / "users.csv", index=False)
    log = pd.DataFrame({"user": [*range(40), *[0] * 20], "click": [0, 1] * 30})
    with pytest.raises(jl.JaglineError, match=r"users\.csv, line 2: spent"):
        Features.fit(log, join=[str(tmp_path / "users.csv")])


def test_a_bad_cell_is_reported_by_the_table_s_line(tmp_path, capsys):
    USERS.astype({"age": object}).assign(age=lambda rows: rows.age.mask(rows.user == 68, "oops")).to_csv(
        "bad.csv", index=False
    )
    with pytest.raises(jl.JaglineError, match=r"bad\.csv, line 65: age is 'oops'"):
        Features.fit("log.csv", join="bad.csv")
    with (tmp_path / "bad.csv").open("a") as file:
        file.write("70,Oslo\n")
    assert len(Features.fit("log.csv", join="bad.csv", skip_bad_rows=True)._schema.joins[0].table) == 64
    assert capsys.readouterr().err.count("skipped 1 bad row") == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"join": USERS.assign(user=USERS.user + 100)}, r"no user of log.csv, such as '\d+.0', is in <rows>"),
        ({"join": pd.concat([USERS, USERS[:1]])}, "has the user '5' in rows 1 and 66"),
        ({"join": USERS.rename(columns={"user": "id"})}, "no column that could be a key; name the key"),
        ({"join": "users.csv:usr"}, "no column named 'usr'.*Correct --join"),
        ({"join": USERS.assign(Age=1)}, "differ only in case"),
        ({"join": "absent.csv:user"}, r"absent\.csv"),
        ({"join": ["users.csv", "users.csv", "users.csv"]}, "a second user.city"),
        ({"join": ["users.csv", "users.csv:city"]}, "a key must be in the rows"),
        ({"join": "users.csv", "time_column": "date"}, "--time-column must be a column of the rows"),
        ({"join": "users.csv", "label": "city"}, "--label must be a column of the rows"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(jl.JaglineError, match=message):
        Features.fit("log.csv", **options)


def test_a_newer_table_must_fit(runs):
    with pytest.raises(jl.JaglineError, match="<rows> lacks age"):
        jl.load(runs[0], join=USERS.drop(columns="age"))
    with pytest.raises(jl.JaglineError, match="trained without --join"):
        jl.load(runs[1], join="users.csv")
    with pytest.raises(jl.JaglineError, match="lacks 'user'"):
        jl.load(runs[0]).predict(NEW_ROWS.drop(columns="user"))
