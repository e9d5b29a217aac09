"""Statistics of ids in the `ctr` recipe: in training and along a chain. Exports are scored in test_ctr_serving.py."""

import numpy as np
import pandas as pd
import pytest
import torch

import jagline as jl
from jagline.features import Statistics

SMALL = {"model": "deep", "statistics": True, "hidden": "8", "dim": 4, "batch_size": 100, "lr": 0.1}


def day(folder, number, rows=1000, *, timed=True):
    """Only the pair of the user and the item tells the label."""
    rng, likes = np.random.default_rng(number), np.random.default_rng(0).random((15, 15)) < 0.5
    user, item = rng.integers(15, size=(2, rows))
    frame = pd.DataFrame({"user": [f"u{n}" for n in user], "item": [f"i{n}" for n in item], "click": likes[user, item]})
    frame["tags"] = ["|".join(rng.choice(list("abcd"), 2)) for _ in range(rows)]
    if timed:
        frame["time"] = 1_700_000_000 + 10_000 * number + np.arange(rows)
    frame.to_csv(folder / f"{number}.csv", index=False)
    return folder / f"{number}.csv"


def rows_counted(run):
    statistics = Statistics.load(run.path)
    return [int(counts.sums[0, 0]) >> 20 for counts in (statistics._counts, statistics._all_counts())]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    return jl.train("ctr", train=day(folder, 0), out=folder / "run", epochs=3, patience=2, **SMALL)


def test_pairs_are_learnt_and_reach_rank_from_both_sides(first, tmp_path):
    later, model = pd.read_csv(day(tmp_path, 1, 100)), jl.load(first)
    assert first.metrics["auc"] > 0.95 and model.evaluate(later)["auc"] > 0.95
    context, candidates = {"user": "u3", "tags": "a|b", "time": 1_700_000_000}, later[["item"]]
    ranked, wanted = model.rank(context, candidates, top=None), model(candidates.assign(**context))["score"]
    np.testing.assert_allclose(ranked["score"], wanted[ranked["candidate"]], atol=1e-5)


def test_the_finished_model_counts_the_held_out_rows_and_the_next_run_counts_them_once(first, command, tmp_path):
    assert rows_counted(first) == [900, 1000]
    pd.read_csv(first.path.parent / "0.csv")[900:].to_csv(tmp_path / "held-out.csv", index=False)
    assert "has learnt from 100% of the rows" in command("eval", first.path, tmp_path / "held-out.csv").err
    second = jl.train("ctr", train=day(tmp_path, 1), continue_from=first, out=tmp_path / "next")
    assert rows_counted(second) == [1900, 2000] and second.metrics["auc"] > 0.95
    refused = command(
        "train", "ctr", "--train", tmp_path / "1.csv", "--continue-from", first.path, "--no-statistics",
        "--out", tmp_path / "without", status=2,
    )  # fmt: skip
    assert "--statistics: was true, now false" in refused.err


def test_validation_rows_that_come_again_do_not_see_the_earlier_counts(first, tmp_path):
    old, largest = pd.read_csv(first.path.parent / "0.csv")[:300], []
    old.to_csv(tmp_path / "old.csv", index=False)

    def note(event):
        largest.append(float(event.model.statistics[0].inputs[:, 0].max()))

    jl.train(
        "ctr",
        train=tmp_path / "old.csv",
        continue_from=first,
        accept="repeated",
        out=tmp_path / "again",
        callbacks=[note],
    )
    assert 0 < largest[0] < jl.load(first).module.statistics[0].inputs[:, 0].max()


def test_a_continued_run_resumes_to_the_same_bits_without_the_earlier_run(first, tmp_path):
    how = {"train": day(tmp_path, 1, 300), "valid": day(tmp_path, 2, 100)}
    whole = jl.train("ctr", **how, continue_from=first, out=tmp_path / "whole", steps=6, valid_every_steps=3)
    jl.train("ctr", **how, continue_from=first, out=tmp_path / "parts", steps=3, valid_every_steps=3)
    parts = jl.train("ctr", **how, out=tmp_path / "parts", steps=6, valid_every_steps=3)
    assert rows_counted(parts) == [1300, 1300]  # the rows of --valid are not counted
    weights = (jl.load(run, checkpoint="last").module.state_dict() for run in (whole, parts))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_with_shuffled_labels_there_is_nothing_to_learn_even_from_rows_that_come_again(tmp_path):
    frame = pd.read_csv(day(tmp_path, 0, 2000, timed=False)).drop(columns="tags")
    frame.assign(click=np.random.default_rng(0).permutation(frame["click"])).to_csv(tmp_path / "0.csv", index=False)
    how, earlier = {"train": tmp_path / "0.csv", "epochs": 2, "patience": 2}, SMALL
    for name in ("first", "again"):
        run = jl.train("ctr", **how, **earlier, out=tmp_path / name, log_every=1)
        losses = [line["loss"] for line in run.history if "loss" in line]
        assert abs(run.metrics["auc"] - 0.5) < 0.1 and np.mean(losses[-10:]) > 0.68
        earlier = {"continue_from": run, "accept": "repeated"}
    assert rows_counted(jl.train("ctr", **how, init=run, out=tmp_path / "tuned"))[1] == 2000


def test_a_random_hold_out_is_not_told_that_its_patients_come_again(tmp_path, capsys):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"patient_id": rng.integers(3000, size=4000), "ward": rng.choice(list("abc"), 4000)})
    how = {"batch_size": 200, "hidden": "8", "members": 1, "epochs": 4, "patience": 4}
    frame.assign(label=frame.duplicated("patient_id", keep="last")).to_csv(tmp_path / "visits.csv", index=False)
    run = jl.train("ctr", train=tmp_path / "visits.csv", out=tmp_path / "run", **how)
    assert "no statistics and no vectors of patient_id" in capsys.readouterr().err
    assert run.metrics["logloss"] > 0.66 and np.ptp(jl.load(run)(frame)["score"]) < 0.1
