"""The recipe through the command and `jl.load`."""

import json
import shutil
from collections import Counter
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load_file
from scored_runs import assert_same, flat, onnx_outputs

import jagline as jl

ITEMS, DAY, START = 40, 86400, 1_704_067_200  # 2024-01-01
SMALL = ["--dim", 16, "--layers", 1, "--dropout", 0.1, "--lr", 0.01]


def walk(rng):
    """Each item is 1, 2 or 3 after the one before it, and most often 1."""
    steps = rng.choice([1, 2, 3], rng.integers(2, 10), p=[0.7, 0.2, 0.1])
    return [f"i{item % ITEMS}" for item in rng.integers(ITEMS) + np.cumsum(steps)]


HISTORIES = {f"u{user}": walk(np.random.default_rng(user)) for user in range(120)}
EVENTS = pd.DataFrame(
    [(user, item, START + DAY * day) for user, items in HISTORIES.items() for day, item in enumerate(items)],
    columns=["user", "item", "time"],
).sample(frac=1, random_state=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sasrec")
    EVENTS.to_csv(folder / "log.csv", index=False)
    (folder / "items.json").write_text(
        json.dumps({f"i{item}": [item // 5, "all"][: 1 + item % 2] for item in range(ITEMS)})
    )
    return folder


@pytest.fixture(scope="module")
def run(folder):
    options = {"dim": 16, "layers": 1, "dropout": 0.1, "lr": 0.01, "epochs": 8, "max_history": 4}
    return jl.train(
        "sasrec", train=[folder / "log.csv"], items=folder / "items.json", out=folder / "run", **options
    ).path


@pytest.fixture(scope="module")
def export(run):
    jl.export(run, run.parent / "export", with_histories=True)
    return run.parent / "export"


@pytest.fixture
def train(command, folder, tmp_path):
    def trained(*options, data=folder / "log.csv", out="run", status=0):
        return command(
            "train", "sasrec", "--train", data, *SMALL, *options, "--out", tmp_path / out, "--json", status=status
        )

    return trained


def plain_metrics(cases, score_of, prefix=""):
    """`score_of(history)` maps each item to something that sorts."""
    ranks = []
    for history, target in cases:
        scores = {item: score for item, score in score_of(history).items() if item not in history}
        ranks.append(sum(score >= scores[target] for score in scores.values()) if target in scores else np.inf)
    ranks = np.array(ranks)
    found = {"hr@10": ranks <= 10, "ndcg@10": (ranks <= 10) / np.log2(ranks + 1), "mrr": 1 / ranks}
    return {prefix + name: values.mean() for name, values in found.items()}


def brute_force(run, cases, trained_on):
    items = [f"i{item}" for item in range(ITEMS)]
    ranked = jl.load(run, top=ITEMS, keep_seen=True)([{"history": history} for history, _ in cases]).to_pandas()
    by_model = {
        tuple(cases[row - 1][0]): dict(zip(rows["item"], rows["score"], strict=True))
        for row, rows in ranked.groupby("row")
    }
    counts = Counter(item for history in trained_on if len(history) > 1 for item in history)
    # A user counts once for an item, and half for each twentieth of the log, or 20 interactions, on later days.
    events = [(day, item) for history in trained_on if len(history) > 1 for day, item in enumerate(history)]
    lately = Counter()
    for day, item in events:
        lately[item] += 0.5 ** (sum(other > day for other, _ in events) / max(20, len(events) / 20))
    pairs = Counter(pair for history in trained_on for pair in pairwise(history))
    return (
        {"rows": len(cases)}
        | plain_metrics(cases, lambda history: by_model[tuple(history)])
        | plain_metrics(cases, lambda history: {item: counts[item] for item in items}, "popularity_")
        | plain_metrics(cases, lambda history: {i: (round(lately[i]), counts[i]) for i in items}, "popular_lately_")
        | plain_metrics(cases, lambda history: {i: (pairs[history[-1], i], counts[i]) for i in items}, "last_item_")
    )


def test_it_learns_and_its_metrics_equal_a_brute_force_ranking(command, run, folder):
    scores = command("eval", run, "--json").json
    assert scores["hr@10"] > 0.9 and scores["mrr"] > 0.6 > 3 * scores["popularity_mrr"]
    cases = [(items[:-1], items[-1]) for items in HISTORIES.values()]
    wanted = brute_force(run, cases, [items[:-2] for items in HISTORIES.values()])
    assert {name: scores[name] for name in wanted} == pytest.approx(wanted)
    assert command("eval", run, folder / "log.csv", "--json").json == scores
    model = jl.load(run)
    assert flat(model.evaluate(EVENTS)) == pytest.approx(flat(scores))
    rows = [{"history": history, "item": item, "label": 1} for history, item in cases]
    assert flat(model.evaluate([*rows, {"history": ["i1"], "item": "i9", "label": 0}])) == pytest.approx(flat(scores))
    assert jl.load(run, top=ITEMS).evaluate()[f"hr@{ITEMS}"] == 1
    assert "Hit rate by the length of the list" in (run / "report.html").read_text()


def test_repeated_and_unknown_targets_are_misses(command, run, tmp_path):
    cases = [(["i1", "i2", "i1"], "i2"), (["i1"], "new"), (["new", "i4", "i4"], "i5"), (["i4", "new"], "i5")]
    pd.DataFrame([(" ".join(h), item) for h, item in cases], columns=["history", "item"]).to_csv(tmp_path / "a.csv")
    result = command("eval", run, tmp_path / "a.csv", "--json")
    assert "unknown items: 1" in result.err
    assert "2 of 4 targets count as misses" in result.err and "--keep-seen" in result.err
    wanted = brute_force(run, cases, [items[:-2] for items in HISTORIES.values()])
    assert {name: result.json[name] for name in wanted} == pytest.approx(wanted)
    assert result.json["unknown"] == {"history": 0.5, "item": 0.25}
    assert command("eval", run, tmp_path / "a.csv", "--keep-seen", "--top", ITEMS, "--json").json["hr@40"] == 0.75


def test_a_log_of_repeats_is_recognised_unless_the_user_says_otherwise(train, tmp_path):
    (tmp_path / "log.txt").write_text("".join(f"u{user} " + f"{1 + user % 20} " * 6 + "\n" for user in range(60)))
    result = train("--steps", 1, "--keep-seen=false", data=tmp_path / "log.txt", out="first")
    assert "pass --keep-seen" in result.err and result.json["test"]["hr@10"] == 0
    assert jl.load(tmp_path / "first", keep_seen=True).evaluate()["hr@10"] > 0
    result = train("--steps", 1, data=tmp_path / "log.txt")
    assert "100.0% of the interactions repeat" in result.err and result.json["test"]["mrr"] > 0.9
    (warning,) = result.json["warnings"]
    assert "no better than its baselines" in warning and "1.0000 for own_items" in warning and warning in result.err
    assert "no better than its baselines" in (tmp_path / "run" / "report.html").read_text()


def test_the_split_by_time(train, command, folder, tmp_path):
    result = train("--steps", 3, "--valid-from", "2024-01-05", "--test-from", START + 6 * DAY)
    cases = [(items[:day], items[day]) for items in HISTORIES.values() for day in range(6, len(items))]
    wanted = brute_force(tmp_path / "run", cases, [items[:4] for items in HISTORIES.values()])
    assert {name: result.json["test"][name] for name in wanted} == pytest.approx(wanted)
    assert f"{sum(len(items[4:6]) for items in HISTORIES.values())} validate" in result.err

    for name, part in (("a", EVENTS[:300]), ("b", EVENTS[300:])):  # in milliseconds, and through two stores
        part.assign(time=1000 * part["time"]).to_csv(tmp_path / f"{name}.csv", index=False)
        command("pack", "sasrec", tmp_path / f"{name}.csv", "--out", tmp_path / name)
    times = ["--valid-from", "20240105", "--test-from", "2024-01-07"]
    again = train("--steps", 3, *times, "--train", tmp_path / "b", data=tmp_path / "a", out="stores")
    assert again.json["test"] == result.json["test"]

    said = train("--steps", 1, "--test-from", "2024-01-07", out="test alone").err
    assert f"{len(HISTORIES)} validate and {len(cases)} test" in said
    assert "test" not in train("--steps", 1, "--valid-from", "2024-01-07", out="valid alone").json


def test_files_for_validation_and_testing_leave_all_of_the_log_to_train(train, folder):
    said = train("--steps", 1, "--valid", folder / "log.csv", "--test", folder / "log.csv").err
    assert f"{len(EVENTS) - len(HISTORIES)} items train, 120 validate and 120 test" in said


def test_mistakes_get_a_remedy(train, folder, tmp_path):
    for options, message in (
        (["--test-from", "2030-01-01"], "give a time between those"),
        (["--test-from", "soon"], "takes a time such as"),
        (["--valid-from", "2024-01-06", "--test-from", "2024-01-03"], "must be before"),
        (["--test-from", "2024-01-06", "--test", folder / "log.csv"], "not both"),
        (["--heads", 3], "a multiple of --heads"),
    ):
        assert message in train(*options, status=2).err
    for text, options, message in (
        ("a 1 2 3 4 5\nb 2 3 4\n", ["--test-from", 3], "needs a log with times"),
        ("a 1 2 3\nb 2 3\n", [], "other files as --valid and --test"),
        ("history,item,label\n1 2,3,1\n", [], "Train on a log"),
    ):
        (tmp_path / "data.txt").write_text(text)
        assert message in train(*options, data=tmp_path / "data.txt", status=2).err


def test_users_and_histories_get_the_same_items_in_any_number_of_batches(command, run, tmp_path):
    users = ["u3", "nobody", "u7", "u8", "u3"]
    pd.DataFrame({"user": users}).to_csv(tmp_path / "users.csv", index=False)
    said = command(
        "predict", run, tmp_path / "users.csv", "--top", 3, "--batch-size", 2, "--out", tmp_path / "top.csv"
    ).err
    found = pd.read_csv(tmp_path / "top.csv")
    assert "unknown user: 1" in said and list(found) == ["row", "user", "rank", "item", "score"]
    wanted = jl.load(run, top=3)([{"history": HISTORIES.get(user, [])} for user in users]).to_pandas()
    pd.testing.assert_frame_equal(found.drop(columns="user"), wanted, atol=1e-5, check_dtype=False)
    assert found["user"].tolist() == np.repeat(users, 3).tolist()
    assert not set(found["item"][:3]) & set(HISTORIES["u3"])

    model = jl.load(run)
    assert model({"history": "i3 i4"})["item"][0] in ("i5", "i6", "i7") and len(model({"history": []})) == 10
    everything = [f"i{item}" for item in range(ITEMS)]
    assert model([{"history": everything}, {"history": everything[2:]}])["row"].tolist() == [2, 2]
    with pytest.warns(UserWarning, match="'item' of <rows> is not read"):
        model({"user": "u3", "item": "i4"})


def test_a_loaded_run_computes_its_items_vectors_once(run):
    model, looked_up = jl.load(run), []
    model.module.items.register_forward_hook(lambda table, inputs, vectors: looked_up.append(len(vectors)))
    assert_same(model({"history": "i3 i4"}), model({"history": "i3 i4"}), 0)
    assert looked_up == [2, ITEMS, 2]


def test_new_items_are_read_and_ranked_by_their_categories(run, export, tmp_path):
    (tmp_path / "new.json").write_text('{"new": [3], "other": [7], "odd": ["never heard of"]}')
    model = jl.load(run, top=100, items=tmp_path / "new.json")
    ranked = model({"history": "i14 i15"})["item"].tolist()
    assert len(ranked) == ITEMS and ranked.index("new") < ranked.index("other")
    after = model({"history": "new"})["item"].tolist()
    assert 15 <= int(after[0][1:]) <= 22 and "new" not in after
    with pytest.raises(jl.JaglineError, match="give the run"):
        jl.load(export, items=tmp_path / "new.json")


def test_an_export_gives_the_users_vector_and_the_same_items(run, export, folder):
    rows = [{"history": items} for items in (["i1"], [], ["i7", "new"], [f"i{item}" for item in range(38)])]
    for options in ({}, {"top": 100}, {"top": 1, "keep_seen": True}):
        assert_same(jl.load(export, **options)(rows), jl.load(run, **options)(rows), 1e-4)
    assert flat(jl.load(export).evaluate(folder / "log.csv")) == pytest.approx(flat(jl.load(run).evaluate()))

    model = jl.load(run)
    feed = model.inputs(rows)
    outputs = onnx_outputs(export, feed)
    vectors = model.module.vectors(outputs["item"][0] - 1, "cpu").detach().numpy()
    np.testing.assert_allclose(vectors @ outputs["user"][0], outputs["score"][0], atol=1e-4)

    # The graph itself cuts a long history, and takes an empty one.
    longer = {
        name: np.concatenate([feed[name][:, :2], feed[name]], 1)[3:] for name in ("history", "history_categories")
    }
    longer |= {"history_length": np.array([6]), "seen": feed["seen"][3:], "top": feed["top"]}
    np.testing.assert_allclose(onnx_outputs(export, longer)["user"], outputs["user"][3:], atol=1e-5)
    empty = feed | {"history_length": feed["history_length"] * [1, 0, 1, 1]}
    np.testing.assert_allclose(onnx_outputs(export, empty)["user"], outputs["user"], atol=1e-5)


def test_a_store_and_a_resume_give_the_same_weights(train, command, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("JAGLINE_CACHE", str(tmp_path / "cache"))
    options = ["--negatives", 8, "--checkpoint-every", 2, "--schedule", "constant", "--warmup", 0]
    scores = train(*options, "--steps", 4, out="whole").json["test"]
    command("pack", "sasrec", folder / "log.csv", "--out", tmp_path / "store")
    train(*options, "--steps", 2, data=tmp_path / "store")
    assert "resumed from step 2" in train(*options, "--steps", 4, data=tmp_path / "store").err
    whole, parts = (
        load_file(tmp_path / name / "checkpoints/step-000000004/model.safetensors") for name in ("whole", "run")
    )
    assert all(whole[name].equal(parts[name]) for name in whole)
    shutil.rmtree(tmp_path / "cache")
    assert command("eval", (tmp_path / "whole").rename(tmp_path / "moved"), "--json").json == scores


def test_sampled_softmax_learns_too(train):
    assert train("--negatives", 8, "--epochs", 8).json["test"]["mrr"] > 0.6


def test_init_keeps_the_first_runs_items_and_length(command, run, tmp_path):
    (tmp_path / "more.txt").write_text("a i3 i4 new i6 i7 i8 i9 i10 i11 i12\nb i4 i5 i6 i7\n")
    again = ["--train", tmp_path / "more.txt", "--init", run, "--steps", 1, "--lr", "1e-12", "--out", tmp_path / "run"]
    assert "1 items are new" in command("train", "sasrec", "--dim", 16, "--layers", 1, *again).err
    assert_same(jl.load(tmp_path / "run")({"history": "i1 i2"}), jl.load(run)({"history": "i1 i2"}), 1e-5)


@pytest.mark.parametrize("mode", ["train", "inference"])
def test_bench(command, mode):
    options = ["--generated-rows", 500, "--steps", 2, "--untimed-steps", 1, "--mode", mode, "--json"]
    assert command("bench", "sasrec", *SMALL, *options).json["rows_per_second"] > 0


@pytest.mark.long
@pytest.mark.parametrize("options", [[], ["--negatives", 8, "--split-tables"]])
def test_verify(command, folder, options):
    data = ["--train", folder / "log.csv", "--items", folder / "items.json"]
    assert command("verify", "sasrec", *data, *SMALL, *options, "--json").json["ok"]


def test_scoring_reads_ids_and_times_as_training_did(train, command, tmp_path):
    days = ["02/03/2024", "01/04/2024", "03/04/2024", "25/04/2024"]
    log = pd.DataFrame(
        [(-user, -10 - (user + n) % 5, day) for user in (1, 2, 3) for n, day in enumerate(days)],
        columns=["user", "item", "date"],
    )
    log.to_csv(tmp_path / "log.csv", index=False)
    train("--steps", 1, data=tmp_path / "log.csv")

    pd.DataFrame({"user": [-2]}).to_csv(tmp_path / "ask.csv", index=False)
    command("predict", tmp_path / "run", tmp_path / "ask.csv", "--top", 1, "--out", tmp_path / "top.csv")
    assert pd.read_csv(tmp_path / "top.csv")[["user", "item"]].to_numpy().tolist() == [[-2, -11]]

    model, early = jl.load(tmp_path / "run"), log[log["date"] != days[-1]]  # whose dates could have the month first
    with pytest.raises(jl.JaglineError, match="lacks 'date'.*allow_missing=True"):
        model.evaluate(early.drop(columns="date"))
    with pytest.warns(UserWarning, match="count as oldest first"):
        in_order = jl.load(tmp_path / "run", allow_missing=True).evaluate(early.drop(columns="date"))
    assert model.evaluate(early[::-1]) == in_order
