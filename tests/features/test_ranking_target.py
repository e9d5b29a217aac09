"""`task="ranking"`: its metric, its loss, its splits, and a user's own model."""

import numpy as np
import pandas as pd
import pytest
import torch
from graded_rows import graded_rows
from sklearn.metrics import ndcg_score
from torch import nn
from toys import Crash, assert_close, assert_same_bits, crash_after, plain_loop, sgd

import jagline as jl
from jagline.features import Features, FieldVectors

RANKING = {"task": "ranking", "label": "grade", "group": "query"}


@pytest.fixture(scope="module")
def frame():
    return graded_rows(40)


@pytest.fixture(scope="module")
def features(frame):
    return Features.fit(frame, **RANKING)


def model_for(features):
    torch.manual_seed(0)
    return nn.Sequential(FieldVectors(features.layout, 4), nn.Flatten(), nn.Linear(4 * len(features.fields), 1))


def test_ndcg_is_scikit_learns_with_exponential_gains_ties_and_weights(features):
    frame = graded_rows(60, most=25)
    frame["score"] = (frame["match"] + frame["noise"]).round(1)  # with many ties
    frame["weight"] = frame["noise"] + 0.1
    each = frame.groupby("query")[["grade", "score", "weight"]].apply(
        lambda rows: pd.Series(
            {
                "weight": rows["weight"].mean(),
                "ndcg": ndcg_score([2 ** rows["grade"] - 1], [rows["score"]], k=10)
                if len(rows) > 1 and rows["grade"].any()
                else 1,
            }
        )
    )
    assert not frame.groupby("query")["grade"].any().all()
    columns = {"label": frame["grade"], "group": pd.factorize(frame["query"])[0]}
    scores = torch.tensor(frame["score"].to_numpy())
    assert features.metrics(scores, columns)["ndcg@10"] == pytest.approx(each["ndcg"].mean())
    weighted = features.metrics(scores, columns | {"weight": frame["weight"]})
    assert weighted["ndcg@10"] == pytest.approx(np.average(each["ndcg"], weights=each["weight"]))


def test_a_constant_score_gains_nothing_from_rows_that_are_sorted_by_grade(features):
    found = features.metrics(torch.zeros(2), {"label": [1, 0], "group": [7, 7]})
    assert found["ndcg@10"] == pytest.approx((1 + 1 / np.log2(3)) / 2)


def test_the_loss_forgives_half_of_a_groups_mean_error_and_equals_the_criterion(features):
    label = features.target.labels[0]
    batch = {"label": torch.tensor([0.0, 3, 2, 1]), "group": torch.tensor([9, -4, 9, 5])}
    batch["weight"] = torch.tensor([1.0, 1, 3, 0])
    outputs = (batch["label"] - label.mean) / label.deviation + torch.tensor([4.0, 2, 0, 100])
    loss = features.loss(outputs, batch)
    assert loss.sum.item() == pytest.approx(3.5**2 + 1 + 3 * 0.5**2) and loss.count == 5
    assert features.metrics(outputs, batch)["ranking_loss"] == pytest.approx(loss.sum.item() / 5)
    members = torch.stack([outputs, -outputs], 1)[:, :, None]
    assert features.loss(members, batch).sum == pytest.approx((loss.sum + features.loss(-outputs, batch).sum) / 2)


def test_an_own_model_trains_as_in_a_plain_loop_whatever_the_slices_and_after_a_crash(features, frame, tmp_path):
    rows, job = features.encode(frame), {"optimizer": sgd, "batch_size": 32, "steps": 12, "seed": 0}
    plain, sliced, resumed = (model_for(features) for _ in range(3))

    def mean_loss(outputs, batch):
        loss = features.loss(outputs, batch)
        return loss.sum / loss.count

    def wrapped(outputs, batch):
        return features.loss(outputs, batch)

    plain_loop(plain, mean_loss, rows, sgd(plain.parameters()), steps=12, batch_size=32)
    checked = {
        "valid": rows,
        "metrics": features.metrics,
        "validation": jl.Validation(every_steps=12, write_predictions=True),
    }
    run = jl.fit(sliced, wrapped, rows, out=tmp_path / "sliced", slices=3, **checked, **job)
    assert_close(sliced, plain, 1e-5)
    assert run.metrics["loss"] == pytest.approx(run.metrics["ranking_loss"])
    written = pd.read_parquet(next((run.path / "predictions").iterdir()))
    assert written["label"].tolist() == frame["grade"].tolist()
    np.testing.assert_allclose(np.stack(written["output"]), jl.predict(sliced, rows), atol=1e-6)

    # Rows that were written again have lost their metadata, and the loss then asks for whole groups.
    copied = jl.write(tmp_path / "copied", rows.batches())
    job |= {"out": tmp_path / "resumed", "slices": 3, "checkpoint_every": 5}
    with pytest.raises(Crash):
        jl.fit(model_for(features), features.loss, copied, callbacks=[crash_after(7)], **job)
    jl.fit(resumed, features.loss, copied, **job)
    assert_same_bits(resumed, sliced)
    assert jl.evaluate(resumed, copied, loss=features.loss, batch_size=8)["loss"] == pytest.approx(run.metrics["loss"])


def test_the_group_is_a_feature_only_if_it_is_a_person_or_is_named(features, frame):
    assert features.fields == ["match", "noise"]
    assert "query" in Features.fit(frame, **RANKING, categorical="query").fields
    by_user = Features.fit(frame.rename(columns={"query": "user_id"}), **RANKING | {"group": "user_id"})
    assert "user_id" in by_user.fields


def test_a_group_that_goes_on_past_a_time_is_held_out_whole(frame, capsys):
    number = frame["query"].str.split("-").str[1].astype(int)
    timed = frame.assign(time=pd.Timestamp("2024-05-01") + pd.to_timedelta(12 * number + 30 * frame["noise"], "h"))
    features = Features.fit(timed, **RANKING, valid_from="2024-05-15", test_from="2024-05-19")
    assert "are held out with them" in capsys.readouterr().err
    ends = timed.groupby("query")["time"].transform("max")
    wanted = [(ends < "2024-05-15").sum(), ends.between("2024-05-15", "2024-05-19").sum(), (ends >= "2024-05-19").sum()]
    assert [len(features.encode(timed, split=split)) for split in ("train", "valid", "test")] == wanted
    assert wanted[0] < (timed["time"] < "2024-05-15").sum()
    with pytest.raises(jl.JaglineError, match="leaves only 0 rows.*--group a column of shorter groups"):
        Features.fit(timed.assign(query=number % 3), **RANKING, valid_from="2024-05-15")


def test_rows_without_a_group_or_a_grade_are_refused(frame):
    with pytest.raises(jl.JaglineError, match="--task ranking needs groups.*--group"):
        Features.fit(frame, task="ranking", label="grade")
    with pytest.raises(jl.JaglineError, match="row 1: the row has no query"):
        Features.fit(frame.assign(query=frame["query"].shift()), **RANKING)
    with pytest.raises(jl.JaglineError, match="grades from 0 to 30.*--task regression"):
        Features.fit(frame.assign(grade=frame["grade"] * 50), **RANKING)
