"""Regression and classes in `Features`: what is fitted from the labels, the losses, the metrics and the errors."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics

import jagline as jl
from jagline.features import Features
from jagline.util._estimates import interval

ROWS = 600
RNG = np.random.default_rng(0)
SHOP = RNG.integers(6, size=ROWS)
NOISE = RNG.normal(size=ROWS)
AMOUNTS = {
    "tiny": 1e-6 * (SHOP + NOISE),
    "huge": 1e9 + SHOP + NOISE,
    "narrow": 2024.5 + 0.002 * (SHOP + NOISE),
    "negative": -50 * np.exp(SHOP / 2 + NOISE),
    "zeros": np.where(NOISE > 1, 20.0 * SHOP, 0),
    "tail": 1e7 * np.exp(SHOP / 2 + NOISE),
    "constant": np.full(ROWS, 7.25),
}


def table(**labels):
    return pd.DataFrame({"shop": [f"s{each}" for each in SHOP], **labels})


def batch_of(features, rows):
    store = features.encode(rows)
    return store.collate(range(len(store)))


@pytest.mark.parametrize("name", AMOUNTS)
def test_the_loss_is_lowest_at_the_mean_of_any_amounts(name):
    rows = table(y=AMOUNTS[name], w=RNG.integers(1, 4, ROWS))
    features = Features.fit(rows, task="regression", weight="w")
    batch, outputs = batch_of(features, rows), torch.zeros(6, requires_grad=True)
    optimizer = torch.optim.LBFGS([outputs], max_iter=100, line_search_fn="strong_wolfe", tolerance_grad=1e-9)

    def loss():
        optimizer.zero_grad()
        found = features.loss(outputs[SHOP], batch)
        (mean := found.sum / found.count).backward()
        return mean

    assert loss().item() == pytest.approx(0 if name == "constant" else 0.5, abs=1e-3)
    optimizer.step(loss)
    means = [np.average(own.y, weights=own.w) for _, own in rows.groupby("shop")]
    scores = features.target.decode(outputs.detach().numpy())["score"]
    np.testing.assert_allclose(scores, means, rtol=0, atol=0.01 * rows.y.std())
    assert features.target.labels[0].link == ("log" if name in ("zeros", "tail") else "identity")
    assert np.abs(features.target.signals(batch["label"].numpy())).max() <= 4


def test_a_long_tails_predictions_and_gradients_cannot_explode():
    features = Features.fit(rows := table(y=AMOUNTS["tail"]), task="regression")
    outputs = torch.tensor([-1e4, 1e4] * (ROWS // 2), requires_grad=True)
    features.loss(outputs, batch_of(features, rows)).sum.backward()
    assert outputs.grad.isfinite().all()
    assert (outputs.grad.sign() == outputs.sign()).all()
    scores = features.target.decode(outputs.detach().numpy())["score"]
    assert (scores.min(), scores.max()) == (0, pytest.approx(2 * rows.y.max()))


@pytest.fixture(scope="module")
def mixed():
    rows = table(click=NOISE > 0, spent=AMOUNTS["tail"], age=AMOUNTS["huge"], plan=np.array(list("abc"))[SHOP % 3])
    rows = rows.mask(RNG.random(rows.shape) < [0, 0, 0.2, 0.2, 0.2]).assign(w=RNG.integers(4, size=ROWS))
    return rows, {"label": "click,spent,age,plan", "task": "binary,regression,regression,classes"}


@pytest.mark.parametrize("weight", [None, "w"])
def test_every_metric_equals_scikit_learns(mixed, weight):
    rows, options = mixed
    features = Features.fit(rows, **options, weight=weight)
    outputs = torch.randn(ROWS, features.target.width, generator=torch.manual_seed(0))
    found, scores = features.metrics(outputs, batch_of(features, rows)), features.target.decode(outputs.numpy())
    scores["plans"] = np.stack([scores[f"score_plan_{name}"] for name in "abc"], 1)
    wanted = {}
    for name, column, metric in [
        ("auc_click", "score_click", metrics.roc_auc_score),
        ("logloss_click", "score_click", metrics.log_loss),
        ("rmse_spent", "score_spent", metrics.root_mean_squared_error),
        ("mae_spent", "score_spent", metrics.mean_absolute_error),
        ("rmse_age", "score_age", metrics.root_mean_squared_error),
        ("accuracy_plan", "class_plan", metrics.accuracy_score),
        ("logloss_plan", "plans", metrics.log_loss),
    ]:
        given = (truth := rows[name.split("_")[1]]).notna().to_numpy()
        weights = rows[weight][given] if weight else None
        wanted[name] = metric(truth[given].tolist(), scores[column][given], sample_weight=weights)
    assert {name: found[name] for name in wanted} == pytest.approx(wanted, rel=1e-9)


def test_an_ensembles_loss_is_the_mean_of_its_members_and_the_start_is_the_best_constant(mixed):
    rows, options = mixed
    features = Features.fit(rows, **options, weight="w")
    batch, outputs = batch_of(features, rows), torch.randn(ROWS, 3, features.target.width)
    members = [features.loss(outputs[:, member], batch).sum.item() for member in range(3)]
    assert features.loss(outputs, batch).sum.item() == pytest.approx(sum(members) / 3, rel=1e-5)
    start = torch.tensor(features.target.start(batch["label"].numpy(), batch["weight"].numpy()), requires_grad=True)
    loss = features.loss(start.expand(ROWS, -1), batch)
    (loss.sum / loss.count).backward()
    assert start.grad.abs().max() < 1e-3
    signals = features.target.signals(batch["label"].numpy())
    assert features.target.signals_are_shares.tolist() == [True, False, False, True, True, True]
    assert (np.isnan(signals) == rows[["click", "spent", "age", "plan", "plan", "plan"]].isna()).all(axis=None)
    with pytest.raises(jl.JaglineError, match="must give 6 outputs for each row"):
        features.loss(outputs[:, 0, :4], batch)


def test_the_interval_of_rmse_is_the_jackknifes():
    target = Features.fit(table(y=AMOUNTS["tiny"]), task="regression").target
    rmse = target._evaluate(NOISE, {"label": AMOUNTS["tiny"]}.get)["rmse"]
    squares = (target.decode(NOISE)["score"] - AMOUNTS["tiny"]) ** 2
    without = np.sqrt((squares.sum() - squares) / (ROWS - 1))
    assert interval(rmse)[1] - rmse == pytest.approx(1.96 * without.std() * (ROWS - 1) ** 0.5, rel=0.03)


def test_a_sorted_files_last_rows_are_fitted_too(tmp_path):
    count = 10_050
    rows = pd.DataFrame({"x": np.arange(count) % 7, "y": 0.0, "kind": "F"})
    rows.loc[count - 30 :, ["y", "kind"]] = [[900.0, "M"]] * 15 + [[-900.0, "N"]] * 15
    rows.to_csv(tmp_path / "rows.csv", index=False)
    features = Features.fit(tmp_path / "rows.csv", label="y,kind", task="regression,classes")
    amount, kind = features.target.labels
    assert (amount.link, amount.deviation) == ("identity", pytest.approx(rows.y.std(ddof=0), rel=1e-4))
    assert kind.classes == ("F", "M", "N")
    features.save(tmp_path)
    assert Features.load(tmp_path).target == features.target
    assert json.loads((tmp_path / "features.json").read_text())["version"] == 4


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["10", "2.0", " 2", "-1", "1e+01"], ("-1", "2", "10")),
        (["None", "Mild", "Severe"], ("Mild", "None", "Severe")),
        (["NA", "EU", "AS"], ("AS", "EU", "NA")),
        (["é", "e\u0301", "=1+1"], ("=1+1", "é")),
    ],
)
def test_classes_are_spelt_as_ids(cells, classes):
    target = Features.fit(table(y=cells * (ROWS // len(cells))), task="classes").target
    assert target.schema.names == ["class", *(f"score_{name}" for name in classes)]


def test_a_class_that_training_lacked_counts_as_wrong_and_is_not_learnt():
    features = Features.fit(table(y=["a", "b"] * (ROWS // 2)), task="classes")
    later = table(y=["a", "b", "new"] * (ROWS // 3))
    batch, outputs = batch_of(features, later), torch.randn(ROWS, 2, requires_grad=True)
    chances = np.pad(outputs.detach().double().softmax(1).numpy(), [(0, 0), (0, 1)])
    predicted = np.array(["a", "b"])[chances.argmax(1)]
    wanted = {"accuracy": metrics.accuracy_score(later.y, predicted), "logloss": metrics.log_loss(later.y, chances)}
    assert features.metrics(outputs.detach(), batch) == pytest.approx(wanted)
    features.loss(outputs, batch).sum.backward()
    assert (outputs.grad.any(1).numpy() == (later.y != "new")).all()


WORDS = ["cat", "dog", "eel"] * (ROWS // 3)


@pytest.mark.parametrize(
    ("labels", "options", "message", "remedy"),
    [
        (AMOUNTS["tail"], {}, "Pass --task regression to predict its number. For", "regression"),
        (SHOP + 1, {}, "--task regression to predict its number, or --task classes", "classes"),
        (WORDS, {}, "Pass --task classes to predict its class", "classes"),
        (WORDS, {"task": "regression"}, "holds 'cat', 'dog', 'eel'.*pass --task classes", "classes"),
        (AMOUNTS["tail"], {"task": "classes"}, "600 values.*pass --task regression", "regression"),
        (["a"] * ROWS, {"task": "classes"}, "--task classes needs two classes", None),
        ([*NOISE[1:], np.inf], {"task": "regression"}, "too large for --task regression", None),
        ([*NOISE[1:], np.nan], {"task": "regression"}, "but a label is needed", None),
        (SHOP, {"task": "regression", "positive": "3"}, "--positive .* --task regression", "regression"),
        (SHOP, {"task": "classes", "negative_rate": 0.1}, "--negative-rate .* --task classes", "classes"),
        (SHOP, {"task": "classes,binary"}, "names 2 tasks, but --label names 1", "classes"),
        (SHOP, {"task": "multiclass"}, "--task is one of binary, regression, classes", "classes"),
    ],
)
def test_a_label_that_does_not_fit_its_task_is_refused(labels, options, message, remedy):
    with pytest.raises(jl.JaglineError, match=message):
        Features.fit(table(y=labels), **options)
    assert not remedy or Features.fit(table(y=labels), task=remedy).target.labels[0].kind == remedy


def test_more_classes_than_the_limit_are_refused():
    with pytest.raises(jl.JaglineError, match="over 1,000 values, which is the limit"):
        Features.fit(pd.DataFrame({"x": 1, "y": [f"c{row // 3}" for row in range(3003)]}), task="classes")


@pytest.mark.parametrize(("task", "labels"), [("regression", AMOUNTS["tail"]), ("classes", SHOP % 3)])
def test_a_column_that_gives_the_label_away_is_named(task, labels):
    rows = table(y=labels, copy=labels * 2.5, one_class=SHOP % 3 == 0).drop(columns="shop")
    assert list(Features.fit(rows, task=task)._settings["leaks"]) == ["copy"]


@pytest.mark.parametrize("name", ["narrow", "tail", "zeros"])
def test_a_day_whose_amounts_change_their_unit_is_broken(name):
    first = Features.fit(table(y=AMOUNTS[name]), task="regression")
    usual = first.grow(table(y=RNG.choice(AMOUNTS[name], ROWS)))
    assert usual.target == first.target
    assert not usual.changes["shifted"]
    assert "the share of y above" in first.grow(table(y=AMOUNTS[name] / 1000), accept="shifted").changes["broken"][0]


def test_a_day_with_other_classes_or_first_negative_amounts_is_refused():
    first = Features.fit(table(y=WORDS), task="classes")
    assert (
        "the share of y 'cat' is 0,"
        in first.grow(table(y=["dog", "eel"] * (ROWS // 2)), accept="shifted").changes["broken"][0]
    )
    with pytest.raises(jl.JaglineError, match=r"y is 'fox', but this model's classes were settled.*Train a new model"):
        first.grow(table(y=[*WORDS[1:], "fox"]))
    with pytest.raises(jl.JaglineError, match="first trained without negative labels"):
        Features.fit(table(y=AMOUNTS["tail"]), task="regression").grow(table(y=AMOUNTS["negative"]))
    with pytest.raises(jl.JaglineError, match=r"first trained without any label but 7\.25"):
        Features.fit(table(y=AMOUNTS["constant"]), task="regression").grow(table(y=NOISE))


def test_a_long_tails_ceiling_rises_with_a_continued_runs_labels():
    first = Features.fit(table(y=AMOUNTS["tail"]), task="regression")
    grown, outputs = first.grow(table(y=AMOUNTS["tail"] * 10), accept="shifted"), np.array([1.0, 100])
    before, after = (each.target.decode(outputs)["score"] for each in (first, grown))
    np.testing.assert_allclose(after, before * [1, 10])
