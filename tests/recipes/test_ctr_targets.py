"""`ctr` with regression, classes and labels of several kinds, from training to the export."""

import numpy as np
import pandas as pd
import pytest
from scored_runs import onnx_outputs
from sklearn import metrics
from toys import assert_close

import jagline as jl
from jagline.cli import main

PLANS = np.array(["basic", "<b>pro</b>", "team"])
LABELS = ["--label", "plan,spent,year,click", "--task", "classes,regression,regression,binary"]
SMALL = ["--hidden", 16, "--dim", 4, "--batch-size", 64, "--patience", 4]


def day(folder, seed, change=lambda rows: rows, count=900):
    rng = np.random.default_rng(seed)
    shop, size = rng.integers(6, size=count), rng.random(count)
    rows = {
        "shop": [f"s{each}" for each in shop],
        "size": size,
        "plan": PLANS[(shop + (rng.random(count) < 0.2)) % 3],
        "spent": 40 * np.exp(shop / 2 + rng.normal(0, 0.4, count)),
        "year": 1e9 + 0.123 + shop + rng.normal(0, 0.5, count),
        "click": (rng.random(count) < size).astype(int),
    }
    change(pd.DataFrame(rows)).to_csv(path := folder / f"{seed}.csv", index=False)
    return path


def train(out, file, *options):
    assert main(list(map(str, ["train", "ctr", "--train", file, "--out", out, *SMALL, *options]))) == 0
    return out


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("targets")


@pytest.fixture(scope="module")
def later(folder):
    return day(folder, 1)


@pytest.fixture(scope="module")
def mixed(folder):
    first = day(folder, 0, lambda rows: rows.assign(spent=rows.spent.mask(rows.index % 5 == 0)))
    return train(folder / "mixed", first, *LABELS, "--epochs", 8)


def alone(folder, label, task, seed, *options, change=lambda rows: rows):
    others = ",".join({"plan", "spent", "year", "click"} - {label})
    options = ["--label", label, "--task", task, "--ignore", others, *options]
    return train(folder / f"{label}-{seed}", day(folder, seed, change), *options)


def test_labels_of_several_kinds_are_learnt_and_eval_agrees_with_predict(mixed, later, command, tmp_path):
    command("predict", mixed, later, "--out", tmp_path / "out.csv")
    rows, out, scores = (
        pd.read_csv(later),
        pd.read_csv(tmp_path / "out.csv"),
        command("eval", mixed, later, "--json").json,
    )
    plans = [f"score_plan_{name}" for name in sorted(PLANS)]
    assert list(out) == ["class_plan", *plans, "score_spent", "score_year", "score_click"]
    assert scores["accuracy_plan"] == metrics.accuracy_score(rows.plan, out.class_plan) > 0.7
    assert scores["rmse_year"] == pytest.approx(metrics.root_mean_squared_error(rows.year, out.score_year), rel=1e-5)
    assert scores["rmse_year"] < 0.7
    assert out.score_spent.sum() == pytest.approx(rows.spent.sum(), rel=0.15)
    each = ["logloss_plan", "rmse_spent", "rmse_year", "logloss_click"]
    assert scores["relative_error"] == pytest.approx(np.mean([scores[own] / scores[f"baseline_{own}"] for own in each]))
    assert scores["relative_error_low"] < scores["relative_error"] < scores["relative_error_high"] < 1


def test_the_raw_export_equals_predict(mixed, later, command, tmp_path):
    command("export", mixed, "--out", served := tmp_path / "served", "--raw")
    rows, model = pd.read_csv(later)[:50], jl.load(mixed)
    wanted = model.predict(rows).to_pandas()
    pd.testing.assert_frame_equal(jl.load(served).predict(rows).to_pandas(), wanted, rtol=0, atol=1e-3)
    found = onnx_outputs(served, {"shop": rows.shop.to_numpy(object), "size": rows["size"].to_numpy()})
    np.testing.assert_allclose(found["score"], wanted.drop(columns="class_plan"), rtol=0, atol=1e-3)
    ranked = model.rank({"size": 0.5}, [{"shop": f"s{shop}"} for shop in (0, 5, 3)])
    assert list(ranked["candidate"]) == [1, 2, 0]  # by spent, since classes have no order


def test_a_continued_run_keeps_its_labels_and_refuses_a_broken_day(mixed, later, command, tmp_path):
    job = ["train", "ctr", "--continue-from", mixed, "--out", tmp_path / "next", "--train"]
    renamed = day(tmp_path, 2, lambda rows: rows.assign(shop=rows.shop.map(lambda shop: f"s{5 - int(shop[1])}")))
    assert "the earlier model's relative_error on them" in command(*job, renamed, status=2).err
    assert "leave out --task" in command(*job, later, "--task", "classes", status=2).err
    with_new = day(tmp_path, 3, lambda rows: rows.assign(plan=rows.plan.mask(rows.index == 7, "gold")))
    assert "line 9: plan is 'gold'" in command(*job, with_new, status=2).err
    command(*job, with_new, "--skip-bad-rows", *LABELS)
    first, second = (
        jl.features.Features.load(run).target.decode(np.ones((1, 6))) for run in (mixed, tmp_path / "next")
    )
    assert first == second


def test_models_that_know_different_classes_are_compared(folder, later, command, capsys):
    options = ["--epochs", 4, "--valid", day(folder, 6)]
    old = alone(folder, "plan", "classes", 4, *options, change=lambda rows: rows[rows.plan != "<b>pro</b>"])
    assert "validation rows have a plan that training lacks" in capsys.readouterr().err
    # Most of the rare classes' single rows train, and some are held out.
    rare = lambda rows: rows.assign(plan=rows.plan.mask(rows.index < 30, rows.index.map("r{}".format)))  # noqa: E731
    new = alone(folder, "plan", "classes", 5, "--epochs", 4, change=rare)
    assert jl.features.Features.load(new).target.width == 33
    before, after = (command("eval", run, later, "--json").json for run in (old, new))
    assert before["unknown_class"] == (pd.read_csv(later).plan == "<b>pro</b>").mean()
    result = command("compare", new, old, later, "--json", status=1).json
    assert (result["metric"], result["old"], result["new"]) == ("accuracy", after["accuracy"], before["accuracy"])
    assert result["low"] < before["accuracy"] - after["accuracy"] < result["high"] < 0
    with pytest.raises(jl.JaglineError, match="call predict on the joined rows"):
        jl.load(new).rank({"size": 0.5}, [{"shop": "s0"}])


def test_exact_gives_the_same_bits_on_two_workers(folder, later):
    options = [*LABELS, "--steps", 6, "--exact", "--slices", 2, "--workers"]
    assert_close(*(train(folder / f"workers-{count}", later, *options, count) for count in (1, 2)), 0)


@pytest.mark.parametrize(("task", "metric"), [("regression", "rmse"), ("classes", "logloss")])
def test_libsvm_rows_take_each_task(tmp_path, command, task, metric):
    (rows := tmp_path / "rows.libsvm").write_text(
        "".join(f"{row % 3 * 4 - 4} {row % 3}:1 {9 + row}:1\n" for row in range(300))
    )
    scores = command("eval", train(tmp_path / "run", rows, "--task", task, "--epochs", 8), rows, "--json").json
    assert scores[metric] < scores[f"baseline_{metric}"] / 2
