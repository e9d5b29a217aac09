"""`compare` and `eval` on click models. Other recipes are compared in the tests of their exports."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scored_runs import with_weights
from sklearn.metrics import log_loss, roc_auc_score

import jagline as jl
from jagline.features._learnt import RowKeys, load_keys
from jagline.formats import hash_integers
from jagline.pipeline._sketch import save_sketches, sketched_share


def clicks(rows, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"user_id": [f"u{user}" for user in rng.integers(40 + 4 * seed, size=rows)]})
    frame["site"], frame["price"] = rng.choice(list("abcd"), rows), rng.random(rows).round(3)
    frame["size"], frame["cost"] = rng.random(rows).round(3), rng.integers(1, 4, rows)
    frame["click"] = (rng.random(rows) < 0.1 + 0.6 * frame["site"].isin(["a", "b"])).astype(int)
    return frame


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`good` reads the site, and `blind` does not. Each ignores a number that the other reads."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("clicks"))
        clicks(600, 0).to_csv("train.csv", index=False)
        clicks(500, 1).to_csv("next.csv", index=False)
        usual = {"train": "train.csv", "model": "wide", "steps": 20, "lr": 0.3}
        jl.train("ctr", **usual, out="good", ignore=("size", "cost"))
        jl.train("ctr", **usual, out="blind", ignore=("site", "price"), weight="cost")
        jl.train("ctr", **usual | {"steps": 1}, out="sites", label="site", positive="a")
        clicks(600, 2).to_csv("other.csv", index=False)
        jl.train("ctr", **usual | {"train": "other.csv"}, out="elsewhere", ignore=("size", "cost"))
        yield folder


def test_the_status_says_whether_the_new_model_is_worse(folder, command):
    rows = pd.read_csv("next.csv")
    good, blind = (jl.load(run)("next.csv")["score"] for run in ("good", "blind"))
    for options, score in (((), roc_auc_score), (("--metric", "logloss"), log_loss)):
        worse = command("compare", "good", "blind", "next.csv", *options, "--json", status=1).json
        better = command("compare", "blind", "good", "next.csv", *options, "--json").json
        wanted = [score(rows["click"], each, sample_weight=rows["cost"]) for each in (good, blind)]  # both weighted
        assert [worse["old"], worse["new"]] == [better["new"], better["old"]] == pytest.approx(wanted)
        assert worse["low"] < worse["new"] - worse["old"] < worse["high"] == pytest.approx(-better["low"])
        assert (worse["worse"], better["worse"], worse["rows"]) == (True, False, 500)
    assert worse["metric"] == "logloss"
    assert worse["groups"] == rows["user_id"].nunique()
    same = command("compare", "good", "good", "next.csv", "--json").json
    assert (same["metric"], same["low"], same["high"], same["worse"]) == ("auc", 0, 0, False)


def test_a_row_that_one_model_cannot_read_is_left_out_for_both(folder, command):
    rows = pd.read_csv("next.csv", dtype=str)
    rows.drop([5, 300]).to_csv("clean.csv", index=False)
    rows.loc[5, "price"] = rows.loc[300, "size"] = "cheap"
    rows.to_csv("bad.csv", index=False)
    assert "--skip-bad-rows" in command("compare", "blind", "good", "bad.csv", status=2).err
    found = command("compare", "blind", "good", "bad.csv", "--skip-bad-rows", "--json").json
    assert found == command("compare", "blind", "good", "clean.csv", "--json").json


@pytest.mark.parametrize(("weight", "fault"), [(float("nan"), "NaN"), (0, "the same for every row")])
def test_a_broken_model_is_worse_than_any(folder, command, tmp_path, weight, fault):
    broken = with_weights(folder / "good", tmp_path / "broken", weight)
    result = command("compare", "blind", broken, "next.csv", "--json", status=1)
    assert fault in result.err and result.json["worse"]
    assert not command("compare", broken, "good", "next.csv", "--metric", "logloss", "--json").json["worse"]


def test_what_cannot_be_compared_is_an_error(folder, command, tmp_path):
    pd.read_csv("next.csv").assign(click=0).to_csv("quiet.csv", index=False)
    other = shutil.copytree("good", tmp_path / "other")
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config).replace('"recipe": "ctr"', '"recipe": "din"'))
    command("pack", "ctr", "next.csv", "--like", "good", "--out", "store")
    for arguments, message in (
        (["good", "blind", "store"], "no store suits both"),
        (["good", "sites", "next.csv"], "other labels"),
        (["good", other, "next.csv"], "two of one recipe"),
        (["good", "blind", "quiet.csv"], "auc cannot be compared"),
        (["good", "blind", "next.csv", "--metric", "loss"], "logloss"),
        (["good", "blind"], "PATHS"),
    ):
        result = command("compare", *arguments, status=2)
        assert message in result.err and not result.out


def test_an_export_knows_the_rows_that_it_has_learnt_in_any_file_and_holds_none(folder, command):
    jl.export("good", "served")
    pd.read_csv("train.csv").sample(400, random_state=0).to_parquet("again.parquet")
    assert "NEW has learnt from" in command("compare", "elsewhere", "served", "again.parquet", status=2).err
    assert "OLD has learnt from" in command("compare", "served", "elsewhere", "again.parquet", status=2).err
    assert "has learnt from" in command("eval", "served", "again.parquet").err
    assert "NEW is better" in command("compare", "blind", "served", "next.csv").err
    assert "NEW is worse" in command("compare", "served", "blind", "next.csv", status=1).err
    assert "the same auc" in command("compare", "served", "good", "next.csv").err
    content = b"".join(file.read_bytes() for file in Path("served").rglob("*") if file.is_file())
    assert not any(key.tobytes() in content for key in load_keys(Path("good"))[0].keys)


@pytest.mark.parametrize("kinds", [100, 5000, 2**40])
def test_a_sketch_tells_learnt_rows_from_those_that_only_look_alike(tmp_path, kinds):
    rng = np.random.default_rng(0)
    keys, (labels, next_labels) = hash_integers(rng.integers(kinds, size=8000)), rng.random((2, 8000)) < 0.3
    rows = RowKeys(keys, labels.astype(float), np.zeros(8000), np.uint64(2**64 - 1))
    is_learnt = np.arange(8000) < 4000
    save_sketches(tmp_path, [learnt := rows.where(is_learnt)])
    assert sketched_share(tmp_path, rows.where(~is_learnt)) == 0
    assert sketched_share(tmp_path, replace(rows, labels=next_labels.astype(float)).where(is_learnt)) == 0
    assert sketched_share(tmp_path, learnt) == pytest.approx(int(kinds > 100), abs=0.15)
    assert not any(sketched_share(tmp_path, rows.where(np.arange(8000) == row)) for row in range(50))


def test_the_verdict_claims_no_more_than_few_rows_show(folder, command):
    rows = pd.read_csv("next.csv")
    scores = [jl.load(run)(rows)["score"] for run in ("good", "elsewhere")]
    low, high = (np.flatnonzero(np.all([(each > 0.4) == side for each in scores], axis=0)) for side in (False, True))

    def compared(positives, negatives, *options, status=0):  # both models rank these rows rightly
        chosen = pd.concat([rows.iloc[high[:positives]].assign(click=1), rows.iloc[low[:negatives]].assign(click=0)])
        chosen.assign(user_id="").to_csv("few.csv", index=False)
        return command("compare", "good", "elsewhere", "few.csv", "--json", *options, status=status)

    for sizes in ((1, 1), (2, 2), (1, 50)):
        assert "no difference could show" in compared(*sizes, status=2).err
    found = compared(10, 30)
    assert (found.json["old"], found.json["new"]) == (1, 1) and found.json["low"] == pytest.approx(-0.3085, abs=1e-4)
    assert "do not show which is better: NEW may be worse by up to 0.31 of auc" in found.err
    rows.head(40).assign(user_id="", site="a", price=1).to_csv("alike.csv", index=False)
    assert not command("compare", "good", "elsewhere", "alike.csv", "--json").json["worse"]
    assert compared(2, 1, "--metric", "logloss").json["rows"] == 3


def test_training_files_among_those_that_validate_are_refused_or_warned_of(folder, command, tmp_path):
    for name in ("train.csv", "next.csv"):
        shutil.copy(name, tmp_path)
    job = ("train", "ctr", "--model", "wide", "--steps", 1, "--out", tmp_path.with_name("leaking"))
    for role in ("--valid", "--test"):
        refusal = command(*job, "--train", tmp_path, role, tmp_path / "next.csv", status=2).err
        assert f"next.csv is among the files of both --train and {role}" in refusal
    assert "learns the files of --valid" in command(*job, "--train", "next.csv", "--valid", "./next.csv").err


def test_eval_gives_an_interval_a_baseline_the_means_and_the_unknown_ids(folder, command):
    rows, found = pd.read_csv("next.csv"), command("eval", "good", "next.csv", "--json").json
    scores, labels = jl.load("good")("next.csv")["score"], rows["click"]
    assert (found["mean_score"], found["mean_label"]) == pytest.approx((scores.mean(), labels.mean()))
    assert found["baseline_logloss"] == pytest.approx(log_loss(labels, np.full(500, labels.mean())))
    assert found["unknown"] == {"user_id": (rows["user_id"].str[1:].astype(int) >= 40).mean(), "site": 0}
    draws = np.random.default_rng(0).integers(500, size=(100, 500))
    spread = np.std([roc_auc_score(labels[each], scores[each]) for each in draws])
    assert (found["auc_high"] - found["auc_low"]) / 2 == pytest.approx(1.96 * spread, rel=0.3)
