"""Intervals from rows' influences: against the plain jackknife, and how often they call a model worse."""

import numpy as np
import pytest

from jagline.features._targets import Binary, Target
from jagline.util._estimates import difference, interval, mean_of, of_totals

CLICKS = Target(labels=(Binary(name="click"),))


@pytest.mark.parametrize("metric", ["auc", "logloss", "gauc", "auc_buy", "logloss_click"])
def test_a_groups_influence_is_what_leaving_it_out_changes(metric):
    rng, target = np.random.default_rng(0), Target(labels=(Binary(name="click"), Binary(name="buy")))
    logits = rng.normal(size=(1500, 2)).round(1)  # with ties
    labels = np.where(rng.random((1500, 2)) < [0, 0.3], np.nan, rng.logistic(size=(1500, 2)) < logits)
    columns = {"label": labels, "weight": rng.integers(3, size=1500), "group": (groups := rng.integers(100, size=1500))}
    whole = target._evaluate(logits, columns.get)[metric]
    falls = [
        whole - target._evaluate(logits[kept], {name: each[kept] for name, each in columns.items()}.get)[metric]
        for kept in (groups != group for group in range(20))
    ]
    assert np.bincount(groups, whole.influence(slice(None)))[:20] == pytest.approx(
        falls, abs=0.05 * np.abs(falls).max()
    )


def test_the_interval_of_a_mean_is_students_and_so_is_that_of_a_ratio_of_totals():
    values = np.tile([0.0, 1.0], 200)
    margin = 1.9659 * values.std() / 20
    assert interval(mean_of(values)) == pytest.approx((0.5 - margin, 0.5 + margin), abs=1e-4)
    ratio = of_totals(lambda totals: totals[0] / totals[1], np.column_stack([values, np.ones(400)]))
    assert interval(ratio) == pytest.approx(interval(mean_of(values)))
    assert interval(mean_of(values), np.zeros(400)) == interval(mean_of(values))  # one group says nothing
    assert interval(mean_of(np.ones(5))) == (1, 1) and np.isnan(interval(mean_of(np.ones(1)))).all()


def changes(trials, rows, noise, users=0):
    """Each trial's change of AUC and its groups. A user's rows share most of the variance of all that is drawn."""
    rng = np.random.default_rng(0)

    def draw():
        return 0.3 * rng.normal(size=rows) + rng.normal(size=users)[groups] if users else rng.normal(size=rows)

    for _ in range(trials):
        groups = (users * rng.random(rows) ** 2).astype(int) if users else None
        logits = draw() - 1.5
        columns = {"label": (rng.logistic(size=rows) < logits).astype(float)}
        old, new = (CLICKS._evaluate(logits + each * draw(), columns.get)["auc"] for each in (0.5, noise))
        yield difference(new, old), groups


@pytest.mark.parametrize("users", [0, 30])
def test_an_equally_good_model_is_seldom_called_worse(users):
    trials = list(changes(200, 2000, 0.5, users))
    assert 0 < np.mean([interval(change, groups)[1] < 0 for change, groups in trials]) <= 0.05
    assert (np.mean([interval(change)[1] < 0 for change, _ in trials]) > 0.07) == bool(users)


def test_a_loss_of_a_hundredth_is_caught_on_fifty_thousand_rows():
    trials = [change for change, _ in changes(8, 50_000, 0.61)]
    assert np.mean(trials) == pytest.approx(-0.01, abs=0.002)
    assert all(interval(change)[1] < 0 for change in trials)
