"""A file or a frame is not scored without a column that training always had."""

import json

import pandas as pd
import pytest
from scored_runs import flat

import jagline as jl

ROW = {"click": 1, "shop": "north", "size": 2.5, "coupon": "spring", "w": 2}


def without(*names):
    return [{name: value for name, value in ROW.items() if name not in names} | {"click": n % 2} for n in range(2)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Every row has a shop, and only some have a coupon."""
    folder = tmp_path_factory.mktemp("columns")
    rows = [without(*["coupon"] * (n % 3 > 0))[n % 2] | {"size": n / 7, "shop": f"s{n % 4}"} for n in range(60)]
    (folder / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return jl.train("ctr", train=folder / "log.jsonl", out=folder / "run", model="deepfm", weight="w", steps=2).path


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_file_is_refused_unless_that_is_allowed(run, suffix, tmp_path, command):
    for name, rows in {"lacking": without("shop"), "empty": [row | {"shop": ""} for row in without()]}.items():
        getattr(pd.DataFrame(rows), f"to_{suffix}")(tmp_path / name, index=False)
    predict = ("predict", run, tmp_path / "lacking", "--out", tmp_path / "lacking.csv")
    assert "lacks 'shop'" in command(*predict, "--allow-missing").err
    for refused in (predict, ("eval", run, tmp_path / "lacking")):  # although its rows are in the cache by now
        assert "lacks 'shop', which training always had" in command(*refused, status=2).err
    command("predict", run, tmp_path / "empty", "--out", tmp_path / "empty.csv")
    assert (tmp_path / "lacking.csv").read_text() == (tmp_path / "empty.csv").read_text()


@pytest.mark.filterwarnings("ignore:<rows> lacks")
def test_a_frame_is_refused_where_dicts_and_json_lines_are_not(run, tmp_path):
    rows, model = without("shop"), jl.load(run)
    mixed = pd.DataFrame(rows).assign(coupon=["spring", 7])  # which Arrow cannot hold
    for frame in (pd.DataFrame(rows), mixed):
        with pytest.raises(jl.JaglineError, match="lacks 'shop'.*allow_missing=True"):
            model(frame)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    allowed = jl.load(run, allow_missing=True)(pd.DataFrame(rows))["score"].tolist()
    assert model(rows)["score"].tolist() == pytest.approx(allowed) == model(tmp_path / "rows.jsonl")["score"].tolist()


def test_a_column_that_training_sometimes_lacked_may_be_missing(run):
    model = jl.load(run)
    with pytest.warns(match="lacks 'coupon'"):
        scores = model(pd.DataFrame(without("coupon")))["score"].tolist()
    assert scores == model([row | {"coupon": None} for row in without()])["score"].tolist()


def test_the_weights_are_needed_to_evaluate_but_not_to_predict(run):
    frame = pd.DataFrame(without("w"))
    assert len(jl.load(run, strict=True)(frame)) == 2
    with pytest.raises(jl.JaglineError, match="lacks 'w'.*all rows count alike"):
        jl.load(run).evaluate(frame)
    with pytest.warns(match="lacks 'w'"):
        assert flat(jl.load(run, allow_missing=True).evaluate(frame)) == pytest.approx(
            flat(jl.load(run).evaluate(without()))
        )


def test_a_log_needs_the_ratings_that_min_rating_reads(tmp_path):
    log = pd.DataFrame(
        [(n % 9, n * 7 % 20, n, 1 + n % 5) for n in range(90)], columns=["user", "item", "time", "rating"]
    )
    log.to_csv(tmp_path / "log.csv", index=False)
    run = jl.train("din", train=tmp_path / "log.csv", out=tmp_path / "run", min_rating=3, steps=1)
    with pytest.raises(jl.JaglineError, match="lacks 'rating'"):
        jl.load(run).evaluate(log.drop(columns="rating"))
    with pytest.warns(match="lacks 'rating'"):
        scores = jl.load(run, allow_missing=True).evaluate(log.drop(columns="rating"))
    assert scores == jl.load(run).evaluate(log.assign(rating=5))


def test_labelled_rows_that_lack_their_history_are_not_read_as_a_log(tmp_path):
    rows = pd.DataFrame({"user": range(40), "history": "1 2", "item": [3, 4] * 20, "label": [0, 1] * 20})
    rows.to_csv(tmp_path / "rows.csv", index=False)
    run = jl.train("din", train=tmp_path / "rows.csv", out=tmp_path / "run", steps=1)
    with pytest.raises(jl.JaglineError, match="lacks 'history'"):
        jl.load(run).evaluate(rows.drop(columns="history"))
