"""The ctr recipe as a production ranker: its inputs, tasks, splits, models, and ways of looking at a model."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from click_logs import criteo_like
from ranking_logs import EVERY_INPUT, ranking_log, with_two_labels
from scored_runs import flat
from sklearn.metrics import log_loss, roc_auc_score

import jagline as jl
from jagline.features import Features
from jagline.recipes.ctr import _report, _training

pytestmark = pytest.mark.usefixtures("without_rank_graphs")

SMALL = {"hidden": "16", "dim": 8}


@pytest.fixture
def train(tmp_path):
    def run(frame, name="run", **options):
        frame.to_parquet(tmp_path / f"{name}.parquet")
        return jl.train("ctr", train=tmp_path / f"{name}.parquet", out=tmp_path / name, **SMALL | options)

    return run


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    """A run that uses every input, and its log."""
    folder, frame = tmp_path_factory.mktemp("full"), with_two_labels(1500)
    frame.to_parquet(folder / "log.parquet")
    times = {"valid_from": "2024-05-16", "test_from": "2024-05-18"}
    options = EVERY_INPUT | SMALL | times | {"epochs": 3, "batch_norm": True}
    return jl.train("ctr", train=folder / "log.parquet", out=folder / "run", **options), frame


@pytest.mark.parametrize(
    ("signal", "columns", "options"),
    [
        ("history", ["item", "seen"], {"history": ["seen:item"], "epochs": None}),
        ("vector", ["image"], {}),
        ("hour", ["time"], {}),
        ("weekday", ["time"], {"valid_from": "2024-05-15"}),
        ("tail", ["spend"], {}),
    ],
)
def test_a_signal_is_learnt_through_one_input_alone(train, signal, columns, options):
    frame, signals = ranking_log(3000)
    assert (
        train(frame[columns].assign(click=signals[signal]), **{"epochs": 4, "patience": 4} | options).metrics["auc"]
        > 0.95
    )


def test_weights_decide_between_rows_that_disagree(train):
    frame = pd.DataFrame({"shop": ["a", "a", "b", "b"], "click": [1, 0, 1, 0], "w": [9, 1, 1, 4]})
    run = train(pd.concat([frame] * 200), weight="w", epochs=8, embedding_l2=0)
    assert list(jl.load(run)([{"shop": "a"}, {"shop": "b"}])["score"]) == pytest.approx([0.9, 0.2], abs=0.03)


def test_soft_labels_are_learnt_as_shares(train):
    run = train(pd.DataFrame({"shop": ["a", "b"] * 400, "label": [0.15, 0.7] * 400}), epochs=8, embedding_l2=0)
    assert list(jl.load(run)([{"shop": "a"}, {"shop": "b"}])["score"]) == pytest.approx([0.15, 0.7], abs=0.02)


def test_a_negative_rate_gives_the_whole_logs_probabilities_for_every_task(train):
    rng = np.random.default_rng(0)
    shop = rng.integers(2, size=60_000)
    click = rng.random(len(shop)) < np.array([0.02, 0.1])[shop]
    frame = pd.DataFrame(
        {"shop": np.array(["a", "b"])[shop], "click": click, "like": click | (rng.random(len(shop)) < 0.2)}
    )
    run = train(frame[click | (rng.random(len(shop)) < 0.1)], label="click,like", negative_rate=0.1, embedding_l2=0)
    scores = jl.load(run)([{"shop": "a"}, {"shop": "b"}])
    assert list(scores["score_click"]) == pytest.approx([0.02, 0.1], abs=0.015)
    assert list(scores["score_like"]) == pytest.approx([0.216, 0.28], abs=0.03)
    assert run.metrics["calibration_error_click"] < 0.015  # on held-out rows, whose negatives were sampled too


def test_files_that_were_cut_from_the_sampled_log_score_as_the_whole_log(tmp_path, command):
    rng, whole = np.random.default_rng(0), {}
    for name in ("train", "valid", "test"):
        shop = rng.integers(2, size=10_000)
        whole[name] = frame = pd.DataFrame({"shop": shop, "click": rng.random(10_000) < np.array([0.02, 0.1])[shop]})
        frame[frame["click"] | (rng.random(10_000) < 0.1)].to_csv(tmp_path / f"{name}.csv", index=False)
    files = {name: tmp_path / f"{name}.csv" for name in whole}
    run = jl.train("ctr", **files, negative_rate=0.1, out=tmp_path / "run", epochs=2, **SMALL)
    model, wanted = jl.load(run), pytest.approx(whole["test"]["click"].mean(), abs=0.01)
    assert run.metrics["calibration_error"] < 0.03
    assert [model.evaluate(*rows)["mean_label"] for rows in ((), [files["test"]], [whole["test"]])] == [wanted] * 3
    assert model.evaluate(whole["test"])["mean_label"] == pytest.approx(whole["test"]["click"].mean())
    assert command("eval", run.path, files["test"], "--unsampled", "--json").json["mean_label"] > 0.3
    plain = jl.load(
        jl.train("ctr", **files, negative_rate=0.1, unsampled=True, out=tmp_path / "plain", steps=1, **SMALL)
    )
    assert [plain.evaluate(*rows)["mean_label"] for rows in ((), [files["test"]])] == [
        pytest.approx(pd.read_csv(files["test"])["click"].mean())
    ] * 2

    mild = jl.load(jl.train("ctr", train=files["train"], negative_rate=0.5, out=tmp_path / "mild", steps=1, **SMALL))
    assert mild.evaluate(files["test"])["mean_label"] == pytest.approx(pd.read_csv(files["test"])["click"].mean())

    target = Features.fit(files["train"], negative_rate=0.1).target  # for a model of one's own
    assert target.decode(np.zeros(1))["score"][0] == pytest.approx(1 / 11)
    assert target.decode_tensor(torch.zeros(1)).item() == pytest.approx(1 / 11)


def test_weighted_scores_and_loss_equal_scikit_learns(full):
    run, frame = full
    model = jl.load(run, unsampled=True)
    scores, predicted, sums = model.evaluate(frame), model(frame), []
    for label in ("click", "buy"):
        given = frame[label].notna().to_numpy()
        pair, weights = (frame[label][given], np.asarray(predicted[f"score_{label}"])[given]), frame["w"][given]
        assert scores[f"auc_{label}"] == pytest.approx(roc_auc_score(*pair, sample_weight=weights))
        assert scores[f"logloss_{label}"] == pytest.approx(log_loss(*pair, sample_weight=weights))
        sums.append((log_loss(*pair, sample_weight=weights, normalize=False), weights.sum()))
    features = Features.load(run.path)
    batch = jl.take(features.encode(frame, split="all"), range(len(frame)))
    assert [float(part) for part in features.loss(model.module(batch).detach(), batch)] == pytest.approx(
        np.sum(sums, 0), rel=1e-5
    )


def test_the_split_by_time_keeps_later_rows_out_of_training(full, train, capsys):
    run, frame = full
    days = np.searchsorted(pd.to_datetime(["2024-05-16", "2024-05-18"]), frame["time"], "right")
    assert jl.load(run).evaluate()["rows"] == (days == 2).sum()
    counts = Features.load(run.path).ids().to_pandas().groupby("field")["count"].sum()
    assert counts["device"] == (days == 0).sum()
    shuffled = (
        frame[["time", "click"]]
        .assign(era=np.where(frame.index < 1350, "early", "late"))
        .sample(frac=1, random_state=0)
    )
    assert Features.load(train(shuffled, epochs=1, patience=1).path).ids()["id"].to_pylist() == ["early"]
    assert "150 of the 1,500 rows, the latest from 2024-05-18" in capsys.readouterr().err


def test_rows_are_grouped_by_their_user_even_a_new_one_before_their_session(train, command, tmp_path):
    rows = pd.DataFrame({"session_id": np.arange(200), "user_id": np.arange(200) % 20, "click": np.arange(200) % 3 > 0})
    run = train(rows, steps=1, model="wide")
    rows.assign(user_id=(rows["user_id"] + 10).mask(rows.index < 3)).to_csv(tmp_path / "later.csv", index=False)
    assert command("compare", run.path, run.path, tmp_path / "later.csv", "--json").json["groups"] == 20 + 3


def test_a_job_with_every_input_passes_verify(command, full):
    options = ("--label", "click,buy", "--history", "seen:item", "--weight", "w", "--negative-rate", 0.5)
    job = ("--train", full[0].path.parent / "log.parquet", "--valid-from", "2024-05-16", "--batch-norm", "--hidden", 8)
    assert "all runs agree" in command("verify", "ctr", *job, *options).out


def test_scores_by_a_column_equal_those_of_its_rows(command, full):
    run, frame = full
    found = command("eval", run.path, run.path.parent / "log.parquet", "--by", "Device", "--json").json["by"]
    assert found.keys() == set(frame["device"])
    for name, rows in frame.groupby("device"):
        alone = jl.load(run).evaluate(rows)
        assert found[name] == pytest.approx(
            {key: alone[key] for key in alone.keys() - {"auc_low", "auc_high", "unknown"}}
        )
    own = command("eval", run.path, "--by", "device", "--json").json
    assert own["by"].keys() == found.keys() and sum(each["rows"] for each in own["by"].values()) == own["rows"]
    assert (
        "did you mean 'device'"
        in command("eval", run.path, run.path.parent / "log.parquet", "--by", "devise", status=2).err
    )


def test_importance_finds_the_column_that_matters_in_eval_and_in_the_report(command, full):
    found = command("eval", full[0].path, "--importance", "--json").json["importance"]
    assert next(iter(found)) == "image" and found["image"]["auc_drop"] > 0.1 > 3 * found["image"]["spread"] > 0
    assert abs(found["device"]["auc_drop"]) < 0.03
    titles = [panel["title"] for panel in json.loads((full[0].path / "report.json").read_text())["panels"]]
    assert {"ROC: buy", "Calibration: click", "Importance"} <= set(titles) and any(
        "Scores by" in title for title in titles
    )


@pytest.mark.parametrize("left_out", [[], ["tags"]])
def test_shuffling_encoded_rows_equals_shuffling_the_raw_column(left_out):
    frame, order = with_two_labels(50).drop(columns=left_out), np.random.default_rng(0).permutation(50)
    features = Features.fit(frame, **EVERY_INPUT)
    for column in set(features.field_columns):
        found = _report.shuffled(features, features.batch(frame), column, torch.from_numpy(order))
        expected = features.batch(frame.assign(**{column: frame[column].to_numpy()[order]}))
        assert {name: found[name].tolist() for name in found} == {name: expected[name].tolist() for name in expected}


def test_scores_that_are_all_alike_are_named(train, capsys):
    train(pd.DataFrame({"shop": list("abcd") * 50, "click": [0, 1] * 100}), min_count=1000, steps=3)
    assert "gives all rows the same score" in capsys.readouterr().err


@pytest.mark.parametrize("slices", [1, 3])
def test_embedding_l2_is_the_whole_table_term_once_in_a_step(train, slices):
    frame = pd.DataFrame({"shop": list("abcdefgh") * 4, "click": [0, 1] * 16})
    how = {"steps": 1, "batch_size": 3, "optimizer": "sgd", "slices": slices}
    start, plain, decayed = (
        jl.load(train(frame, str(number), lr=lr, embedding_l2=l2, **how)).module.deep.vectors.weight
        for number, (lr, l2) in enumerate([(1e-30, 0), (0.5, 0), (0.5, 0.2)])
    )
    torch.testing.assert_close(plain - decayed, 0.5 * 0.2 * start)


def test_embedding_l2_on_a_large_table_decays_rows_as_much_on_average(train, monkeypatch):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"shop": [f"s{number}" for number in rng.geometric(0.02, 2000)], "click": [0, 1] * 1000})
    # The rate is so low, and the term so strong, that only the term moves the vectors.
    how = {"epochs": 4, "batch_size": 20, "optimizer": "sgd", "lr": 1e-9, "model": "deep"}
    start = jl.load(train(frame, "start", embedding_l2=0, **how)).module.deep.vectors.weight[2:]
    monkeypatch.setattr(_training, "LARGEST_WHOLE", 0)
    decayed = jl.load(train(frame, embedding_l2=5e5, **how)).module.deep.vectors.weight[2:]
    assert (decayed / start).detach().numpy() == pytest.approx(np.exp(-400 * 5e-4), abs=0.03)


@pytest.mark.long
@pytest.mark.parametrize("pooling", ["mean", "attention"])
def test_a_pooled_mean_learns_with_every_seed(real_data, tmp_path, pooling):
    files = {split: real_data / "criteo" / f"{split}.tsv.gz" for split in ("train", "valid")}
    for seed in range(3):
        job = {"model": "deep", "pooling": pooling, "seed": seed, "out": tmp_path / str(seed), "steps": 70}
        assert jl.train("ctr", **files, **job, embedding_l2=0).metrics["auc"] > 0.68


def test_the_bars_settings_train(command, tmp_path):
    job = ("--train", criteo_like(tmp_path / "log.tsv", 300), "--out", tmp_path / "run", "--hidden", 8)
    assert "highest validation auc" in command("train", "ctr", *job, "--config", "bars").err
    assert jl.Run(tmp_path / "run").settings["options"]["embedding_l2"] == 0.05


def test_a_model_of_ones_own_is_imported_only_when_it_is_named(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_ranker.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Sequential):\n"
        "    def __init__(self, fields, dim):\n"
        "        super().__init__(nn.Flatten(), nn.Linear(fields * dim, 1))\n"
    )
    log, named = criteo_like(tmp_path / "log.tsv", 600), ("--model", "my_ranker:Net")
    trained = command(
        "train", "ctr", "--train", log, "--test", log, "--out", "run", "--epochs", 3, "--json", *named
    ).json
    assert trained["test"]["auc"] > 0.7
    del sys.modules["my_ranker"]
    again = ("train", "ctr", "--train", log, "--out", "next")
    later_runs = [(*again, "--init", "run"), (*again, "--continue-from", "run")]
    for unnamed in (("eval", "run"), ("export", "run", "--out", "export"), *later_runs):
        assert "--model my_ranker:Net" in command(*unnamed, status=2).err
    assert "my_ranker" not in sys.modules
    assert command("eval", "run", "--json", *named).json == trained["test"]
    command("export", "run", "--out", "export", *named)
    del sys.modules["my_ranker"]
    assert flat(jl.load("export").evaluate(log)) == pytest.approx(flat(trained["test"]), abs=1e-5)
    assert "my_ranker" not in sys.modules


def test_init_keeps_the_model_and_refuses_another_label(train):
    frame = pd.DataFrame({"shop": list("abcd") * 20, "click": [0, 1] * 40, "buy": [0, 0, 1, 1] * 20})
    first = train(frame, "first", model="widedeep", pooling="sum", steps=2, ignore=["buy"])
    assert (
        train(frame, init=first, steps=1).settings["options"].items() >= {"model": "widedeep", "pooling": "sum"}.items()
    )
    with pytest.raises(jl.JaglineError, match="--label is buy, but .* has click"):
        train(frame, "other", init=first, label="buy", steps=1)


def test_a_task_that_no_validation_row_has_leaves_the_others_to_pick_the_model(train, capsys):
    frame = with_two_labels(300)[["time", "image", "click", "buy"]]
    run = train(frame.assign(buy=frame["buy"].where(frame.index < 250)), label="click,buy", patience=1)
    assert (
        run.metrics["logloss"] == run.metrics["logloss_click"]
        and "no validation row has buy" in capsys.readouterr().err
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [({"model": "wide"}, "cannot use vectors"), ({"pooling": "sum"}, "only vectors"), ({"weight": "w"}, "weight of 0")],
)
def test_what_could_learn_nothing_is_refused(train, options, message):
    frame = with_two_labels(100)[["image", "click"]].assign(w=0)
    with pytest.raises(jl.JaglineError, match=message):
        train(frame if "weight" in options else frame.drop(columns="w"), **options)
