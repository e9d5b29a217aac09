"""The recipe through the command."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import log_loss, roc_auc_score

import jagline as jl
from jagline.cli import main
from jagline.pipeline._packing import prepare
from jagline.recipes import Data
from jagline.recipes.din import recipe

USERS, TASTES, ITEMS = 150, 6, 90
SMALL = ["--dim", "8", "--hidden", "16", "--attention-hidden", "8"]


def taste_of(item):
    return int(item.removeprefix("item-")) % TASTES


def write_data(folder):
    """Each user keeps to the items of one taste, which is also their category."""
    rng = np.random.default_rng(0)
    histories = {
        f"user-{user}": [f"item-{item}" for item in rng.permutation(range(user % TASTES, ITEMS, TASTES))[:length]]
        for user, length in enumerate(rng.integers(3, 9, USERS))
    }
    (folder / "log.txt").write_text("".join(f"{user} {' '.join(items)}\n" for user, items in histories.items()))
    (folder / "items.json").write_text(json.dumps({f"item-{item}": [item % TASTES] for item in range(ITEMS)}))
    return histories


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("din")


@pytest.fixture(scope="module")
def histories(folder):
    return write_data(folder)


@pytest.fixture(scope="module")
def train(folder, histories):
    return ["train", "din", "--train", str(folder / "log.txt"), "--items", str(folder / "items.json"), *SMALL]


@pytest.fixture(scope="module")
def run(folder, train):
    assert main([*train, "--epochs", "6", "--lr", "0.01", "--out", str(folder / "run")]) == 0
    return folder / "run"


@pytest.fixture
def predict(command, tmp_path):
    def predictions(run, rows, *options):
        pd.DataFrame(rows).to_csv(tmp_path / "in.csv", index=False)
        command("predict", run, tmp_path / "in.csv", "--out", tmp_path / "out.parquet", *options)
        return pd.read_parquet(tmp_path / "out.parquet")

    return predictions


def weights(run):
    return load_file(run / "model.safetensors")


def test_it_learns_and_scores_its_own_split_as_it_does_the_raw_log(command, run, folder):
    scores = command("eval", run, "--json").json
    assert scores["rows"] == 2 * USERS
    assert scores["auc"] > 0.85 and scores["gauc"] > 0.85
    assert command("eval", run, folder / "log.txt", "--json").json == scores


def test_eval_of_labelled_rows_agrees_with_predict(command, predict, run, histories, tmp_path):
    rows = [
        {"id": f"r{user}{item}", "history": " ".join(items), "item": f"item-{item}", "label": int(item < 3)}
        for user, items in histories.items()
        for item in range(6)
    ]
    found, labels = predict(run, rows), [row["label"] for row in rows]
    assert found["id"].tolist() == [row["id"] for row in rows]
    by_user = [roc_auc_score(labels[:6], each) for each in found["score"].to_numpy().reshape(-1, 6)]
    expected = {"auc": roc_auc_score(labels, found["score"]), "logloss": log_loss(labels, found["score"])}
    expected |= {"rows": len(rows), "gauc": np.mean(by_user), "mean_score": found["score"].mean(), "mean_label": 0.5}
    scores = command("eval", run, tmp_path / "in.csv", "--json").json
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert scores["unknown"] == {"history": 0, "item": 0}


def test_unknown_items_unknown_users_and_empty_histories(predict, run, histories, tmp_path):
    rows = {
        "history": ["", "new other", "item-0 item-6", "item-0 item-6"],
        "item": ["item-1", "item-1", "new", "other"],
    }
    scores = predict(run, rows)["score"]
    assert scores.between(0, 1, inclusive="neither").all() and scores[2] == pytest.approx(scores[3])
    (tmp_path / "new.json").write_text('{"new": 0, "other": 1}')
    described = predict(run, rows, "--items", tmp_path / "new.json")["score"]
    assert described[2] > 0.5 > described[3]

    by_user = predict(run, {"user": ["nobody", "user-7"], "item": ["item-1"] * 2})
    spelt_out = predict(run, {"history": ["", " ".join(histories["user-7"])], "item": ["item-1"] * 2})
    assert by_user["user"].tolist() == ["nobody", "user-7"]
    np.testing.assert_allclose(by_user["score"], spelt_out["score"], atol=1e-6)
    assert predict(run, {"user": ["nobody"], "item": ["item-1"]})["score"][0] == pytest.approx(scores[0], abs=1e-6)


def test_the_top_items_are_the_best_of_all_scores(predict, run, histories):
    history, items = histories["user-7"], sorted({item for items in histories.values() for item in items})
    every = predict(run, {"history": " ".join(history), "item": items}).assign(item=items)
    every = every.sort_values("score", ascending=False)
    top = predict(run, {"user": ["user-7", "nobody"]}, "--top", 4)
    assert top[["row", "rank"]].to_numpy().tolist() == [[row, rank] for row in (1, 2) for rank in (1, 2, 3, 4)]
    unseen = every[~every["item"].isin(history)][:4]
    assert top["item"][:4].tolist() == unseen["item"].tolist()
    np.testing.assert_allclose(top["score"][:4], unseen["score"], atol=1e-6)
    assert {taste_of(item) for item in top["item"][:4]} == {7 % TASTES}
    for because, shares in zip(top["because"][:4], top["weights"][:4], strict=True):
        assert sorted(because) == sorted(history)
        assert shares.sum() == pytest.approx(1, abs=1e-4) and (np.diff(shares) <= 0).all()
    assert not any(map(len, top["because"][4:]))

    everything = predict(run, {"history": [" ".join(history)]}, "--top", 999, "--keep-seen", "--explain", 2)
    np.testing.assert_allclose(everything["score"], every["score"], atol=1e-6)
    assert everything.set_index("item")["because"][top["item"][0]].tolist() == top["because"][0][:2].tolist()


def test_a_history_of_every_item_leaves_nothing_to_rank(predict, run):
    top = predict(run, {"history": [" ".join(f"item-{item}" for item in range(ITEMS)), "item-1"]}, "--top", 2)
    assert top["row"].tolist() == [2, 2]


def test_the_oldest_item_of_a_long_history_counts(predict, run):
    rest = " item-1" * 3000
    scores = predict(run, {"history": ["item-0" + rest, "item-1" + rest], "item": ["item-6"] * 2})["score"]
    assert scores[0] != scores[1]


def test_a_moved_run_needs_neither_the_files_nor_the_cache(command, predict, tmp_path, monkeypatch):
    monkeypatch.setenv("JAGLINE_CACHE", str(tmp_path / "cache"))
    (tmp_path / "data").mkdir()
    write_data(tmp_path / "data")
    trained = command("train", "din", "--train", tmp_path / "data", "--out", tmp_path / "a", "--steps", 3, "--json")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for name in ("a", "data", "cache"):
        shutil.rmtree(tmp_path / name)
    assert command("eval", tmp_path / "b", "--json").json == trained.json["test"]
    assert len(predict(tmp_path / "b", {"user": ["user-1"]}, "--top", 3)["because"][0]) >= 3


def test_a_store_and_a_resume_give_the_same_weights(command, train, folder, tmp_path):
    options = ["--activation", "dice", "--regularisation", "0.01", "--sample-history", "3"]
    command(*train, *options, "--steps", 8, "--out", tmp_path / "whole")
    command("pack", "din", folder / "log.txt", "--items", folder / "items.json", "--out", tmp_path / "store")
    from_store = ["train", "din", "--train", tmp_path / "store", *SMALL, *options, "--out", tmp_path / "parts"]
    command(*from_store, "--steps", 4)
    assert "resumed from step 4" in command(*from_store, "--steps", 8).err
    losses = [jl.Run(tmp_path / name).history[-1]["valid_loss"] for name in ("whole", "parts")]
    assert losses[0] == losses[1]
    by_store = command("eval", tmp_path / "whole", tmp_path / "store", "--json").json
    assert by_store == command("eval", tmp_path / "whole", "--json").json


def test_a_resume_may_bring_another_test_file(command, train, tmp_path):
    for rows in (2, 4):
        (tmp_path / "test.csv").write_text("history,item,label\n" + "item-1,item-7,1\nitem-1,new,0\n" * (rows // 2))
        command(*train, "--test", tmp_path / "test.csv", "--steps", 2, "--out", tmp_path / "run")
        assert command("eval", tmp_path / "run", "--json").json["rows"] == rows


def test_init_keeps_the_rows_of_the_first_run(command, predict, run, tmp_path):
    (tmp_path / "more.txt").write_text("a item-3 item-9 new item-15\nb item-4 item-10 item-16 item-22\n")
    again = ["--train", tmp_path / "more.txt", "--init", run, "--steps", 1, "--lr", "1e-12", "--out", tmp_path / "run"]
    assert "1 items are new" in command("train", "din", *SMALL, *again).err
    rows = {"history": ["item-2 item-8"] * 2, "item": ["item-14", "item-15"]}
    np.testing.assert_allclose(predict(tmp_path / "run", rows)["score"], predict(run, rows)["score"], atol=1e-6)


def test_regularisation_decays_a_row_by_its_occurrences(tmp_path):
    (tmp_path / "rows.txt").write_text("a b;x y;c;y;1\na;x;a;x;0\n")
    options = recipe.Options(regularisation=0.6, item_dropout=0)
    model = prepare(recipe, Data(train=[str(tmp_path / "rows.txt")]), options).build_model()
    torch.testing.assert_close(model.items.row_decay[1:], torch.tensor([0.6 / 3, 0.6, 0.6]))
    torch.testing.assert_close(model.categories.row_decay, torch.tensor([0.6 / 3, 0.6 / 2]))


def test_paddles_settings_on_paddles_rows(command, predict, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/config.txt").write_text("10\n20\n3\n")
    rows = [f"{n} {n + 1};{n % 3} {(n + 1) % 3};{n + k};{(n + k) % 3};{k % 2}\n" for n in range(10) for k in (2, 3)]
    (tmp_path / "data/train.txt").write_text("".join(rows))
    command("train", "din", "--train", tmp_path / "data", "--config", "paddle", "--steps", 2, "--out", tmp_path / "run")
    shapes = {name: tuple(weight.shape) for name, weight in weights(tmp_path / "run").items() if weight.ndim == 2}
    assert shapes == {
        "items.weight": (14, 64),
        "categories.weight": (3, 64),
        "item_bias.weight": (14, 1),
        "interest.weight": (128, 128),
        **{f"attention.layers.{2 * n}.weight": shape for n, shape in enumerate([(80, 512), (40, 80), (1, 40)])},
        **{f"head.{2 * n}.weight": shape for n, shape in enumerate([(80, 256), (40, 80), (1, 40)])},
    }
    settings = command("inspect", tmp_path / "run", "--json").json["settings"]
    assert settings["clip"] == 5 and "410000" in str(settings["schedule"])
    assert jl.Run(tmp_path / "run").history[-1]["lr"] == 0.85

    (tmp_path / "unlabelled.txt").write_text("1 2;1 2;19;1\n;;3;0\n")
    command("predict", tmp_path / "run", tmp_path / "unlabelled.txt", "--out", tmp_path / "scores.csv")
    assert pd.read_csv(tmp_path / "scores.csv").shape == (2, 1)


def test_a_handful_of_interactions_train_with_no_categories(command, predict, tmp_path):
    (tmp_path / "log.txt").write_text("a 1 2 3 4 5\nb 2 3 4\nc 1\nd 5 4\ne 1 2 3 4\n")
    options = ["--model", "base", "--attention", "unnormalised", "--no-item-bias", "--json"]
    result = command("train", "din", "--train", tmp_path / "log.txt", "--out", tmp_path / "run", *options)
    assert result.json["test"]["rows"] == 6  # a has no negative, and c no second item
    assert predict(tmp_path / "run", {"user": ["d"]}, "--top", 2)["weights"].map(list).tolist() == [[1, 1]] * 2


def test_mistakes_get_a_remedy(command, run, folder, tmp_path):
    out = ["--out", tmp_path / "out.csv"]
    assert "pass --top" in command("predict", run, folder / "log.txt", *out, status=2).err
    assert "--top must be at least 1" in command("predict", run, folder / "log.txt", "--top", 0, *out, status=2).err
    (tmp_path / "short.txt").write_text("a 1 2\nb 3 4\n")
    refused = command("train", "din", "--train", tmp_path / "short.txt", "--out", tmp_path / "run", status=2)
    assert "pass --valid, or --epochs" in refused.err


@pytest.mark.long
def test_verify(command, train):
    options = ["--activation", "dice", "--regularisation", "0.01", "--sample-history", "3", "--json"]
    assert command("verify", *train[1:], *options).json["ok"]


def test_real_files_train_as_they_are(command, real_data, tmp_path):
    movielens = ["--train", real_data / "movielens/ratings.csv.gz", "--items", real_data / "movielens/movies.csv"]
    short = ["--max-history", 20, "--batch-size", 512, "--lr", 0.03, "--steps", 25]
    result = command("train", "din", *movielens, *SMALL, *short, "--out", tmp_path / "movielens", "--json")
    assert result.json["test"]["rows"] == 1220 and result.json["test"]["auc"] > 0.75
    result = command("train", "din", "--train", real_data / "paddle-din", "--out", tmp_path / "paddle")
    assert "100 labelled rows" in result.err
