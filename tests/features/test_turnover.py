"""New ids are scored as new ids turn out, whether or not they are like training's rare ones."""

import numpy as np
import pandas as pd
import pytest
import torch

import jagline as jl
from jagline.features import Features, FieldVectors

SMALL = {"hidden": "8", "dim": 4, "batch_size": 256, "lr": 0.05, "members": 2}


def log(born, rows=8000):
    """A fifth of the rows have an item that comes once, and is seldom clicked. Other items are `born`, or stay."""
    rng = np.random.default_rng(0)
    time = np.arange(rows)
    item = born * (time // 10) + rng.integers(100, size=rows)
    once = rng.random(rows) < 0.2
    click = rng.random(rows) < np.where(once, 0.1, 0.5 + 0.4 * (item % 2))
    item = np.where(once, [f"once{n}" for n in time], [f"i{n}" for n in item])
    user = [f"u{n}" for n in rng.integers(20, size=rows)]
    return pd.DataFrame({"click": click, "item": item, "user": user, "time": 1.7e9 + time})


@pytest.mark.parametrize(("born", "epochs"), [(True, None), (True, 4), (False, None)])
def test_the_mean_score_of_new_ids_is_their_click_rate(tmp_path, born, epochs):
    rows = log(born)
    past, future = rows[:7200], rows[7200:]
    past.to_csv(tmp_path / "past.csv", index=False)
    run = jl.train("ctr", train=tmp_path / "past.csv", out=tmp_path / "run", epochs=epochs, **SMALL)
    new = future[~future["item"].isin(Features.load(run.path).ids()["id"].to_pylist())]
    assert ("turnover" in run.settings["setup"]) == born and (new["click"].mean() > 0.4) == born
    assert jl.load(run)(new)["score"].mean() == pytest.approx(new["click"].mean(), abs=0.09)


def test_a_rise_in_ids_that_come_only_once_is_no_turnover():
    rows = log(False, 4000)
    visitors = rows.assign(item=np.where(rows.index % 3, rows["item"].str.replace("once", "other"), rows.index))
    assert not any(Features.fit(rows).grow(visitors).layout.turnover)


def test_rows_in_order_of_their_users_have_no_turnover_without_times():
    assert not any(Features.fit(log(True).drop(columns="time").sort_values("user")).layout.turnover)


@pytest.mark.parametrize("with_list", [False, True])
def test_a_model_of_ones_own_hides_ids_at_that_rate_in_training_alone_and_holds_their_row(with_list):
    rows = log(True, 4000).assign(**({"tags": "a|b"} if with_list else {}))
    features = Features.fit(rows)
    item, rates = features.fields.index("item"), features.layout.turnover
    assert rates[item] > 0.2 and sum(rates) == rates[item]
    torch.manual_seed(0)
    layer, batch = FieldVectors(features.layout, 4), features.batch(rows)
    plain, trained = layer.eval()(batch), layer.train()(batch)
    unknown = layer.weight[2 * item + 1]
    was, now = ((vectors[:, item] == unknown).all(1) for vectors in (plain, trained))
    assert now[was].all() and now[~was].float().mean() == pytest.approx(rates[item], abs=0.03)
    assert torch.equal(plain[~now], trained[~now])
    trained.sum().backward()
    assert not layer.weight.grad[2 * item + 1].any() and layer.weight.grad[-1].any()
