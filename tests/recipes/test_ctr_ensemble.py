"""The default model: its parts against plain code, and the rules that keep it from learning rows by heart."""

import numpy as np
import pandas as pd
import pytest
import torch

import jagline as jl
from jagline.features import Features, Layout, Statistics
from jagline.recipes.ctr._ensemble import Ensemble, Inputs
from jagline.recipes.ctr._model import MovedBuckets
from jagline.recipes.ctr._options import Options

SMALL = {"hidden": "16", "dim": 4, "members": 2}
LAYOUT = Layout(table_rows=30, indexed_fields=3, one_per_field=True, buckets=((0, 6, 2), (2, 8, 16)))


def batch_of(rows):
    return {"index": jl.Ragged.from_lengths(torch.tensor(rows).flatten(), [3] * len(rows))}


def copy(event):
    return {name: tensor.clone() for name, tensor in event.model.state_dict().items()}


def train(folder, rows, **options):
    rows.to_csv(folder / "rows.csv", index=False)
    return jl.train("ctr", train=folder / "rows.csv", out=folder / "run", **SMALL | options)


def plain_output(model, member, row):
    inputs = [model.vectors.weight[row[1]] * 4]
    for number, (field, first, count) in enumerate(LAYOUT.buckets):
        slopes = model.curves.slopes[:, number, member] * (10 * model.curves.gains[number, 0]).exp()
        covered = ((row[field] - first) / (count - 1) * 128 - torch.arange(128)).clamp(0, 1)
        inputs.append(4 * slopes[-1] if row[field] < first else (covered - 0.5) @ slopes[:-1] / 2**0.5)
    first, last = model.layers[0], model.layers[-1]
    hidden = torch.nn.functional.silu(torch.cat(inputs) @ first.weight[member] + first.bias[member, 0])
    return hidden @ last.weight[member] + last.bias[member, 0]


def test_each_member_equals_a_plain_perceptron_and_scoring_takes_their_mean():
    torch.manual_seed(0)
    model = Ensemble(Options(**SMALL, init_std=0.1), LAYOUT, 3, None, Inputs(unread=(0, 2)))
    torch.nn.init.normal_(model.curves.gains, std=0.1)
    rows = [[6, 25, 8], [7, 3, 23], [0, 29, 13], [7, 2, 4]]
    expected = torch.stack([torch.stack([plain_output(model, member, row) for member in range(2)]) for row in rows])
    torch.testing.assert_close(model(batch_of(rows)), expected)
    torch.testing.assert_close(model.eval()(batch_of(rows)), expected.mean(1))


def test_buckets_are_merged_always_and_moved_to_the_latest_only_in_training():
    rows = [[7, 25, row] for row in range(8, 24)]
    merged = MovedBuckets.merged(LAYOUT, 4).eval()(batch_of(rows))["index"].values.view(-1, 3)
    assert merged.tolist() == [[7, 25, middle] for middle in (10, 14, 18, 22) for _ in range(4)]

    torch.manual_seed(0)
    to_latest, batch = MovedBuckets.to_latest(LAYOUT, [2]), batch_of(rows * 100)
    before, after = batch["index"].values, to_latest(batch)["index"].values
    assert set(before[before != after].tolist()) == {20, 21, 22} and set(after[before != after].tolist()) == {23}
    assert to_latest.eval()(batch) is batch


def test_only_frequent_ids_learn_a_vector_beside_their_statistics(tmp_path):
    shops = ["large"] * 200 + [f"small{number % 20}" for number in range(200)]
    run = train(tmp_path, pd.DataFrame({"shop": shops, "click": [1] * 200 + [0] * 200}), steps=20, init_std=0)
    ids, table = Features.load(run.path).ids().to_pandas(), jl.load(run).module.deep.vectors.weight
    assert list(ids["id"][table[ids["row"].tolist()].any(1).numpy()]) == ["large"]


def test_without_times_ids_that_keep_changing_get_no_statistics(tmp_path):
    """A patient's next visit is the label, so counting it would give the label away."""
    rng = np.random.default_rng(0)
    patients = np.arange(3000) // 3 + rng.integers(20, size=3000)
    rows = pd.DataFrame({"patient": [f"p{each}" for each in patients], "ward": rng.choice(list("abc"), 3000)})
    rows["label"] = rows.duplicated("patient", keep="last")
    rows[2500:].to_csv(tmp_path / "valid.csv", index=False)
    run = train(tmp_path, rows[:2500], valid=tmp_path / "valid.csv", steps=2)
    assert Statistics.load(run.path)._terms.tolist() == [[Features.load(run.path).fields.index("ward")] * 2]


def test_fine_detail_of_a_number_is_learnt(tmp_path):
    place = np.random.default_rng(0).random(5000)
    run = train(tmp_path, pd.DataFrame({"place": place, "y": np.sin(40 * place)}), task="regression", epochs=12)
    assert np.abs(jl.load(run)(pd.DataFrame({"place": place}))["score"] - np.sin(40 * place)).mean() < 0.15


@pytest.mark.parametrize(
    ("options", "model"),
    [({}, "ensemble"), ({"history": "seen:item"}, "deepfm"), ({"batch_norm": True}, "deepfm")],
)
def test_the_default_model_follows_from_the_data_and_the_options(tmp_path, options, model):
    rows = pd.DataFrame({"item": ["a", "b"] * 20, "seen": ["a|b", "b"] * 20, "click": [0, 1] * 20})
    assert train(tmp_path, rows, steps=1, **options).settings["options"]["model"] == model


def test_the_kept_weights_are_an_average_of_recent_ones_and_the_last_table(tmp_path):
    steps = []
    rows = pd.DataFrame({"shop": list("ab") * 50, "price": np.arange(100) / 7, "click": [0, 1, 1, 1] * 25})
    run = train(tmp_path, rows, steps=10, callbacks=[lambda event: event.kind == "step" and steps.append(copy(event))])
    for name, kept in jl.load(run).module.state_dict().items():
        average = steps[0][name].lerp(steps[4][name], 1 / 1.25).lerp(steps[8][name], 1 / 1.5)
        torch.testing.assert_close(kept, steps[9][name] if name == "deep.vectors.weight" else average)


def test_a_continued_run_keeps_another_model_with_its_settings(tmp_path, capsys):
    rows = pd.DataFrame({"price": np.arange(2000) / 7, "click": [0, 1] * 1000})
    first = train(tmp_path, rows, steps=1, model="deepfm", members=None)
    rows.assign(price=rows["price"] + 0.01).to_csv(tmp_path / "next.csv", index=False)
    job = {"train": tmp_path / "next.csv", "continue_from": first, "accept": "repeated"}
    second = jl.train("ctr", out=tmp_path / "next", **job)
    assert second.settings["options"] == first.settings["options"] and second.settings["setup"]["buckets"] == 12
    assert "not used" not in capsys.readouterr().err
