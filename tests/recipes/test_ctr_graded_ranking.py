"""`train ctr --task ranking`, and all that follows from its run."""

import json

import numpy as np
import pandas as pd
import pytest
from graded_rows import graded_rows
from toys import assert_same_bits

import jagline as jl

RANKING = {"task": "ranking", "label": "grade", "group": "query", "hidden": "16", "dim": 4}
FLAGS = [str(each) for name, value in RANKING.items() for each in (f"--{name}", value)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graded")
    for seed, name in enumerate(["train", "test", "next"]):
        frame = graded_rows(100, seed)
        frame.assign(site=np.where(frame["query"].str[-1] < "5", "a", "b")).to_csv(folder / f"{name}.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def run(folder):
    return jl.train("ctr", train=folder / "train.csv", test=folder / "test.csv", out=folder / "run", **RANKING)


def test_eval_gives_ndcg_with_an_interval_by_value_and_for_each_column(run, folder, command):
    found = command("eval", run.path, folder / "test.csv", "--by", "site", "--importance", "--json").json
    assert found["baseline_ndcg@10"] + 0.1 < found["ndcg@10_low"] < found["ndcg@10"] < found["ndcg@10_high"] <= 1
    assert found["ndcg@10"] == pytest.approx(np.mean([each["ndcg@10"] for each in found["by"].values()]))
    drops = {name: each["ndcg@10_drop"] for name, each in found["importance"].items()}
    assert drops["match"] == pytest.approx(found["ndcg@10"] - found["baseline_ndcg@10"], abs=0.04)
    assert abs(drops["noise"]) < 0.02
    panels = {each["title"]: each for each in json.loads((run.path / "report.json").read_text())["panels"]}
    assert dict(panels["NDCG by depth"]["lines"]["the model"])[10] == pytest.approx(found["ndcg@10"])
    assert panels["Importance"]["columns"][1] == "NDCG@10 drop"
    (by_value,) = (panels[title] for title in panels if title.removeprefix("Scores by ") in drops)
    assert by_value["columns"][1:3] == ["rows", "NDCG@10"]


def test_every_way_of_scoring_agrees_and_needs_no_group(run, folder, command):
    import onnxruntime

    rows = pd.read_csv(folder / "test.csv")
    (inputs := rows[["match", "noise", "site"]]).to_csv(folder / "new.csv", index=False)
    command("predict", run.path, folder / "new.csv", "--out", folder / "scores.csv")
    scores, model = pd.read_csv(folder / "scores.csv")["score"].to_numpy(), jl.load(run.path)
    assert np.corrcoef(scores, rows["grade"])[0, 1] > 0.8
    np.testing.assert_allclose(model.predict(rows)["score"], scores, atol=1e-5)
    own = np.flatnonzero(rows["site"] == "a")[:20]
    ranked = model.rank({"site": "a"}, inputs.iloc[own, :2], top=3)
    np.testing.assert_allclose(ranked["score"], np.sort(scores[own])[::-1][:3], atol=1e-5)
    command("export", run.path, "--raw", "--out", folder / "export")
    session = onnxruntime.InferenceSession(folder / "export/model.onnx", providers=["CPUExecutionProvider"])
    (exported,) = session.run(["score"], {name: inputs[name].to_numpy() for name in inputs})
    np.testing.assert_allclose(exported, scores, atol=1e-4)


def test_a_continued_run_learns_the_held_out_groups_and_is_compared_by_group(run, folder, command):
    job = ["train", "ctr", "--train", folder / "next.csv", "--continue-from", run.path, "--out", folder / "next"]
    assert command(*job, "--json").json["continued"]["carried"] > 0
    jl.train("ctr", train=folder / "train.csv", out=folder / "blind", ignore=["match"], steps=2, **RANKING)
    found = command("compare", folder / "next", folder / "blind", folder / "test.csv", "--json", status=1).json
    assert (found["metric"], found["groups"]) == ("ndcg@10", 100) and found["high"] < -0.05


def test_exact_gives_the_same_bits_on_one_and_two_workers_beside_a_click_label(folder, tmp_path):
    frame = graded_rows(40)
    frame.assign(click=frame["noise"] > 0.5, grade=frame["grade"].where(frame.index % 9 > 0)).to_csv(tmp_path / "a.csv")
    options = RANKING | {"label": "grade,click", "task": "ranking,binary", "steps": 6, "batch_size": 24, "exact": True}
    one, two = (
        jl.train("ctr", train=tmp_path / "a.csv", valid=tmp_path / "a.csv", out=tmp_path / str(n), workers=n, **options)
        for n in (1, 2)
    )
    assert_same_bits(one.path, two.path)
    assert one.metrics == two.metrics and {"ndcg@10_grade", "auc_click"} < one.metrics.keys()


@pytest.mark.parametrize(("queries", "is_timed"), [(3, False), (60, False), (60, True)])
def test_the_hold_out_divides_no_group_of_a_file_or_a_store(tmp_path, command, queries, is_timed):
    from jagline.pipeline._packing import prepare
    from jagline.pipeline._recipe import Data
    from jagline.recipes import Training, ctr

    frame = graded_rows(queries)
    if is_timed:
        frame["time"] = 1_700_000_000 + 1000 * frame["query"].str[3:].astype(int) + (5000 * frame["noise"]).astype(int)
    frame.to_csv(tmp_path / "rows.csv", index=False)
    command("pack", "ctr", tmp_path / "rows.csv", *FLAGS[:6], "--out", tmp_path / "store")
    held = []
    for path, options in (("rows.csv", ctr.recipe.Options(**RANKING)), ("store", ctr.recipe.Options())):
        data = Data(train=[str(tmp_path / path)], valid=(), test=(), hold_out=True, training=Training())
        setup = prepare(ctr.recipe, data, options)
        train, valid = (jl.take(store, range(len(store))) for store in (setup.train_in_full, setup.valid))
        held.append(set(valid["group"].tolist()))
        assert held[-1].isdisjoint(train["group"].tolist()) and 0 < len(held[-1]) <= max(1, queries / 4)
        assert len(train["group"]) + len(valid["group"]) == len(frame)
    assert held[0] == held[1]
