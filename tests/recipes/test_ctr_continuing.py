"""`--continue-from` for ctr."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import toys

import jagline as jl
from jagline.features import Features

SMALL = {"hidden": "8", "dim": 4, "epochs": 1, "batch_size": 50}


def day(folder, number, rows=300):
    """Each day has ten new users, and loses ten."""
    rng = np.random.default_rng(number)
    user, price = 10 * number + rng.integers(30, size=rows), rng.lognormal(2 * number, size=rows)
    click = rng.random(rows) < 0.1 + 0.8 * (user % 2)
    pd.DataFrame({"click": click, "user": [f"u{n}" for n in user], "price": price}).to_csv(
        folder / f"{number}.csv", index=False
    )
    return folder / f"{number}.csv"


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    return jl.train("ctr", train=day(folder, 0), out=folder / "monday", model="widedeep", min_count=3, lr=0.05, **SMALL)


def test_a_day_inherits_everything_reports_and_no_score_jumps(command, first, tmp_path):
    data = day(tmp_path, 1)
    result = command(
        "train", "ctr", "--train", data, "--continue-from", first.path, "--out", tmp_path / "next", "--json"
    )
    run, old = jl.Run(tmp_path / "next"), jl.load(first)
    assert result.json["continued"] == {"before": old.evaluate(data), "added": 10, "forgotten": 0, "shifted": ["price"]}
    assert "the earlier model on the new rows: auc" in result.err and "ids added: 10" in result.err
    assert all(run.settings[name] == first.settings[name] for name in ("options", "training")) and run.step == 6
    assert jl.load(run).evaluate(data)["auc"] > old.evaluate(data)["auc"] + 0.02
    still = jl.train("ctr", train=data, continue_from=first, out=tmp_path / "still", lr=1e-30)
    np.testing.assert_allclose(jl.load(still)(data)["score"], old(data)["score"], atol=1e-6)


def test_with_no_new_ids_two_days_equal_one_plain_loop_over_both(tmp_path):
    monday = pd.read_csv(day(tmp_path, 0))
    monday.assign(click=~monday["click"]).to_csv(tmp_path / "1.csv", index=False)
    how = SMALL | {
        "batch_size": 300,
        "epochs": 3,
        "dropout": 0,
        "embedding_l2": 0,
        "eps": 1e-4,
    }  # whole batches have no order
    plain = jl.load(jl.train("ctr", train=tmp_path / "0.csv", out=tmp_path / "start", **how, lr=1e-30)).module.train()
    first = jl.train("ctr", train=tmp_path / "0.csv", out=tmp_path / "first", **how)
    second = jl.train("ctr", train=tmp_path / "1.csv", out=tmp_path / "second", continue_from=first)
    features, optimizer = Features.load(first.path), torch.optim.Adagrad(plain.parameters(), lr=0.02, eps=1e-4)
    for name in ["0.csv"] * 3 + ["1.csv"] * 3:
        batch = jl.take(features.encode(tmp_path / name), range(300))
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(plain(batch), batch["label"]).backward()
        optimizer.step()
    toys.assert_close(second.path, plain, 1e-5)


def test_exact_gives_the_same_bits_on_two_workers_with_split_tables_through_a_kill(first, tmp_path):
    def kill(event):
        if event.kind == "step" and event.step == 4:
            toys.kill_once(tmp_path / "killed")

    job = {"train": day(tmp_path, 2), "continue_from": first, "forget_after": 1, "exact": True}
    one = jl.train("ctr", **job, out=tmp_path / "one")
    rough = {"workers": 2, "split_tables": True, "max_restarts": 1, "callbacks": [kill]}
    toys.assert_same_bits(one.path, jl.train("ctr", **job, out=tmp_path / "two", **rough).path)
    assert (tmp_path / "killed").exists() and one.settings["lineage"][-1]["forgotten"] == 20


def test_a_chain_forgets_needs_no_earlier_run_and_shows_in_the_report(command, first, tmp_path):
    earlier = shutil.copytree(first.path, tmp_path / "run-0")
    for number in (1, 2, 3, 4):
        job = (
            "train",
            "ctr",
            "--train",
            day(tmp_path, number),
            "--continue-from",
            earlier,
            "--out",
            tmp_path / f"run-{number}",
        )
        command(*job, *(("--forget-after", 2) if number == 1 else ()))
        shutil.rmtree(earlier)
        earlier = tmp_path / f"run-{number}"
    assert sorted(Features.load(earlier).ids()["id"].to_pylist()) == [f"u{n}" for n in range(30, 70)]
    assert Features.load(earlier).layout.table_rows == Features.load(first.path).layout.table_rows + 10
    assert "resumed from step 6" in command(*job, "--epochs", 2).err
    assert "did not continue" in command(*job[:5], first.path, *job[6:], status=2).err
    panels = {panel["title"]: panel for panel in json.loads((earlier / "report.json").read_text())["panels"]}
    assert [row[4:6] for row in panels["The chain of runs"]["rows"]] == [[None, None], [10, 0], *[[10, 10]] * 3]
    assert "Scores along the chain of runs" in (earlier / "report.html").read_text()


def test_the_same_rows_again_are_counted_again(first, tmp_path):
    run = jl.train("ctr", train=first.path.parent / "0.csv", continue_from=first, out=tmp_path / "run")
    assert sum(Features.load(run.path).ids()["count"].to_pylist()) == 600


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--dim", 16], "--dim: was 4, now 16"),
        (["--min-count", 2], "--min-count: was 3, now 2"),
        (["--model", "deepfm", "--ignore", "price"], '--model: was "widedeep", now "deepfm"'),
        (["--optimizer", "adam"], '--optimizer: was "adagrad", now "adam"'),
        (["--label", "price"], "--label is price, but the earlier run has click"),
        (["--eps", 0.1], "--eps: was null, now 0.1"),
        (["--init", "other"], "not both"),
    ],
)
def test_an_option_that_conflicts_is_shown_with_both_values(command, first, tmp_path, options, message):
    job = ("--train", day(tmp_path, 1), "--continue-from", first.path, "--out", tmp_path / "run", "--hidden", 8)
    assert message in command("train", "ctr", *job, *options, status=2).err
    assert not (tmp_path / "run").exists()


def test_the_earlier_run_cannot_be_the_output_and_other_recipes_refuse(command, first, tmp_path):
    job = ("--train", day(tmp_path, 1), "--continue-from", first.path, "--out")
    assert "a folder of its own" in command("train", "ctr", *job, first.path, "--resume", "never", status=2).err
    assert "cannot continue a run" in command("train", "classify", *job, tmp_path / "run", status=2).err


def test_init_says_what_it_leaves_out(command, first, tmp_path):
    said = command(
        "train", "ctr", "--train", day(tmp_path, 1), "--init", first.path, "--out", tmp_path / "run", "--steps", 1
    ).err
    assert (
        "the optimiser starts afresh, and new ids stay unknown" in said
        and "unknown or rare ids in 300 rows: user" in said
    )


def test_a_run_with_the_default_length_and_schedule_is_continued(tmp_path):
    first = jl.train("ctr", train=day(tmp_path, 0), out=tmp_path / "first", hidden="4", patience=1)
    second = jl.train("ctr", train=day(tmp_path, 1), continue_from=first, out=tmp_path / "second")
    third = jl.train("ctr", train=day(tmp_path, 2), continue_from=second, out=tmp_path / "third", epochs=1)
    assert second.finished and second.metrics["auc"] > 0.8 and third.finished


def test_the_options_of_packing_hold_for_the_run_and_for_the_next(command, tmp_path):
    options = ("--negative-rate", 0.1, "--min-count", 9, "--ignore", "price")
    command("pack", "ctr", day(tmp_path, 0), "--out", tmp_path / "store", *options)
    raw = jl.train(
        "ctr", train=tmp_path / "0.csv", out=tmp_path / "raw", negative_rate=0.1, min_count=9, ignore="price", **SMALL
    )
    packed = jl.train("ctr", train=tmp_path / "store", out=tmp_path / "packed", **SMALL)
    tuned = jl.train("ctr", train=tmp_path / "0.csv", out=tmp_path / "tuned", init=raw, steps=1, lr=1e-30)
    for run in (packed, tuned):
        assert run.settings["options"] == raw.settings["options"]
        np.testing.assert_allclose(*(jl.load(each)(tmp_path / "0.csv")["score"] for each in (run, raw)))
    command(
        "train",
        "ctr",
        "--train",
        day(tmp_path, 1),
        "--continue-from",
        packed.path,
        "--out",
        tmp_path / "next",
        *options,
    )
    assert min(Features.load(tmp_path / "next").ids()["count"].to_pylist()) >= 9
