"""`model.rank` on click models. Exports are ranked in test_ctr_serving.py."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from ranking_logs import EVERY_INPUT, check_ranking, with_two_labels

import jagline as jl

pytestmark = pytest.mark.filterwarnings("ignore:.*lacks")
LABELS = ["click", "buy", "w"]


def log(rows, seed):
    """Besides every kind of column, a history on the item's side, and a date whose time of day is another column."""
    frame, rng = with_two_labels(rows, seed), np.random.default_rng(seed)
    users = [f"u{number}" for number in rng.integers(9 + seed, size=rows)]
    fans = [users[row : row + row % 3] for row in range(rows)]
    return frame.assign(
        user=users, fans=fans, date=frame["time"].dt.date.astype(str), time=frame["time"].dt.time.astype(str)
    )


def trained(folder, frame, **options):
    """With random weights, since trained ones that are near zero would hide a wrong formula."""
    frame.to_parquet(folder / "log.parquet")
    model = jl.load(jl.train("ctr", train=folder / "log.parquet", out=folder / "run", steps=1, **options))
    for weights in model.module.parameters():
        weights.data.normal_(std=0.25, generator=torch.Generator().manual_seed(weights.numel()))
    return model


SMALL = {"dim": 4, "hidden": "8"}


@pytest.mark.parametrize(
    ("options", "dropped"),
    [
        (SMALL | {"model": "deepfm", "history": ["seen:item", "fans:user"]}, []),
        (SMALL | {"model": "mmoe", "hash_buckets": 50}, ["tags", "fans"]),
        (SMALL | {"model": "widedeep", "pooling": "attention"}, []),
        ({"model": "wide", "history": []}, ["image"]),
    ],
)
def test_rank_equals_predict_on_the_joined_rows(tmp_path, options, dropped):
    model = trained(tmp_path, log(200, 0).drop(columns=dropped), **EVERY_INPUT | options)
    check_ranking(model, log(30, 3).drop(columns=LABELS + dropped), rounds=12)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    frame = pd.DataFrame({"user.id": list("abc") * 20, "item": list("vwxyz") * 12, "price": np.arange(60) / 7})
    return trained(tmp_path_factory.mktemp("ranked"), frame.assign(click=[0, 1] * 30), **SMALL)


def test_candidates_come_in_any_form(model, tmp_path):
    frame, context = pd.DataFrame({"item": list("vwxyzq") * 2, "price": [1.001, *np.arange(11) / 2]}), {"user.id": "a"}
    scores = model.predict(frame.assign(**context))["score"]
    frame.to_csv(tmp_path / "a.csv", sep=";", decimal=",", index=False)
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    forms = [pa.table(frame), pl.from_pandas(frame), iter(frame.to_dict("records")), *tmp_path.iterdir()]
    for given, candidates in [*((context, each) for each in forms), ({"user": {"id": "a"}}, frame)]:
        ranked = model.rank(given, candidates)
        assert ranked["candidate"].tolist() == np.argsort(-scores)[:10].tolist()
        assert ranked["score"] == pytest.approx(np.sort(scores)[:1:-1], abs=1e-6)
        assert ranked.unknown == {"user.id": 0, "item": 1 / 6}
    assert model.rank({}, frame.assign(**context), top=None)["score"] == pytest.approx(np.sort(scores)[::-1])
    for count in (2, 7, 130):
        assert model.rank(context, [{"item": "new", "price": 1}] * count, 200)["candidate"].tolist() == [*range(count)]
    for nothing in ([], frame[:0]):
        assert model.rank(context, nothing).to_pydict() == {"candidate": [], "score": []}


def test_what_cannot_be_ranked_is_refused(model):
    context, candidates = {"user.id": "a"}, [{"item": "v", "price": 1}, {"item": "w", "price": "1 apple"}]
    for arguments, message in [
        ((context | {"Item": "v"}, candidates), "both have 'Item'"),
        ((context, {"item": ["v", "w"], "price": [1, 2]}), "a dict is one row"),
        (([context], candidates), "one dict"),
        ((context, candidates, 0), "top must be a whole number"),
        ((context, candidates), "line 2.*Correct that row, or leave it out"),
        ((context, pd.DataFrame({"item": ["v"]})), "lacks 'price'"),
    ]:
        with pytest.raises(jl.JaglineError, match=message):
            model.rank(*arguments)
    with pytest.raises(jl.JaglineError, match="2 candidates gave 1 scores"):
        jl.load(model._scorer.run, skip_bad_rows=True).rank(context, candidates)
