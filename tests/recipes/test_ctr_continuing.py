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
        "model": "deepfm",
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


def test_exact_gives_the_same_bits_on_two_workers_with_split_tables_through_a_kill(tmp_path):
    def kill(event):
        if event.kind == "step" and event.step == 4:
            toys.kill_once(tmp_path / "killed")

    first = jl.train("ctr", train=day(tmp_path, 0), out=tmp_path / "first", model="widedeep", statistics=True, **SMALL)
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


def test_rows_that_the_chain_has_learnt_are_refused_in_any_file_and_order(command, first, tmp_path):
    second = jl.train("ctr", train=day(tmp_path, 1), continue_from=first, out=tmp_path / "tuesday")
    mixed = pd.concat([pd.read_csv(first.path.parent / "0.csv"), pd.read_csv(day(tmp_path, 2))])
    mixed.sample(frac=1, random_state=0).to_parquet(tmp_path / "mixed.parquet", index=False)
    job = (
        "train",
        "ctr",
        "--train",
        tmp_path / "mixed.parquet",
        "--continue-from",
        second.path,
        "--out",
        tmp_path / "run",
    )
    refusal = command(*job, status=2).err
    assert "already learnt 50% of these rows, the most in monday" in refusal and not (tmp_path / "run").exists()
    assert (
        "has learnt from 50%" in command("compare", first.path, second.path, tmp_path / "mixed.parquet", status=2).err
    )
    assert command(*job, *refusal.split()[-2:], "--json").json["continued"]["repeated"] == {"share": 0.5, "runs_ago": 2}
    assert sum(Features.load(tmp_path / "run").ids()["count"].to_pylist()) == 1200


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda rows: rows.assign(click=False), "the mean of click is 0"),
        (lambda rows: rows.assign(user="x" + rows["user"]), "0.0% of the rows have a known user"),
    ],
)
def test_a_broken_day_is_refused_until_it_is_accepted(command, first, tmp_path, damage, said):
    damage(pd.read_csv(day(tmp_path, 1))).to_csv(tmp_path / "1.csv", index=False)
    job = ("train", "ctr", "--train", tmp_path / "1.csv", "--continue-from", first.path, "--out", tmp_path / "run")
    refusal = command(*job, "--accept", "unfinished", status=2).err
    assert said in refusal and refusal.endswith("--accept shifted,unfinished\n") and not (tmp_path / "run").exists()
    assert said in command(*job, *refusal.split()[-2:], "--json").json["continued"]["broken"][0]


def test_an_earlier_run_that_did_not_finish_is_refused_and_its_rows_may_be_given_again(command, first, tmp_path):
    def crash(event):
        raise RuntimeError("crashed")

    with pytest.raises(RuntimeError, match="crashed"):
        jl.train("ctr", train=day(tmp_path, 1), continue_from=first, out=tmp_path / "dead", callbacks=[crash])
    job = (
        "train",
        "ctr",
        "--train",
        tmp_path / "1.csv",
        "--continue-from",
        tmp_path / "dead",
        "--out",
        tmp_path / "run",
    )
    refusal = command(*job, status=2).err
    assert "has not finished training" in refusal
    command(*job, *refusal.split()[-2:])
    assert jl.Run(tmp_path / "run").step == 6


def test_the_rows_that_one_run_holds_out_are_learnt_once_by_a_later_one(tmp_path):
    def log(name, start, stop):
        """The user `late` comes only at the end of the first day, and always clicks."""
        time = np.arange(start, stop)
        user = np.where((time >= 360) & (time < 400), "late", [f"u{n % 10}" for n in time])
        rows = {"click": (user == "late") | (time % 10 < 3), "user": user, "time": 1.7e9 + 3600 * time}
        pd.DataFrame(rows).to_csv(tmp_path / name, index=False)
        return tmp_path / name

    def counts(run):
        ids = Features.load(run.path).ids().to_pydict()
        return sum(ids["count"]), dict(zip(ids["id"], ids["count"], strict=True)).get("late")

    small = {"hidden": "16", "dim": 4, "batch_size": 100, "lr": 0.1, "patience": 1, "epochs": 3}
    monday = jl.train("ctr", train=log("a.csv", 0, 400), out=tmp_path / "monday", **small)
    job = {"train": log("b.csv", 400, 800), "continue_from": shutil.copytree(monday.path, tmp_path / "copy")}
    tuesday = jl.train("ctr", **job, out=tmp_path / "tuesday")
    assert counts(monday) == (360, None) and counts(tuesday) == (760, 40)
    assert tuesday.settings["lineage"][-1]["before"]["rows"] == 400
    before, after = (jl.load(run)({"user": "late", "time": 1.7e9})["score"][0] for run in (monday, tuesday))
    assert after > before + 0.1
    shutil.rmtree(tmp_path / "copy")
    assert jl.train("ctr", **job, out=tmp_path / "tuesday", epochs=4, patience=5).step > tuesday.step

    # Half of Monday's held-out rows come again. The last two of those validate, and the other half must wait.
    part = jl.train("ctr", train=log("c.csv", 360, 380), continue_from=monday, out=tmp_path / "part", accept="shifted")
    last = jl.train("ctr", train=tmp_path / "b.csv", continue_from=part, out=tmp_path / "last")
    assert counts(part) == (378, 18) and counts(last) == (760, 40)


@pytest.mark.parametrize("times", [[20240501], np.arange(1, 1000) + 1.7e9], ids=["one date", "times that start again"])
def test_held_out_rows_of_few_kinds_are_all_carried_and_the_same_file_is_still_known(tmp_path, times):
    for number in range(2):
        rng = np.random.default_rng(number)
        rows = {"click": rng.integers(2, size=300), "user": rng.choice(list("abc"), 300)}
        moments = rng.choice(times, 300) + rng.random(300) * (len(times) > 1)
        pd.DataFrame(rows | {"time": moments}).to_csv(tmp_path / f"{number}.csv", index=False)
    small = {"model": "wide", "epochs": 1, "patience": 1, "time_column": "time", "ignore": "time"}
    first = jl.train("ctr", train=tmp_path / "0.csv", out=tmp_path / "first", **small)
    job = {"continue_from": first, "out": tmp_path / "second"}
    with pytest.raises(jl.JaglineError, match="already learnt 100%"):
        jl.train("ctr", train=tmp_path / "0.csv", **job)
    carried = jl.train("ctr", train=tmp_path / "1.csv", **job).settings["lineage"][-1]["carried"]
    assert carried + sum(Features.load(first.path).ids()["count"].to_pylist()) == 300


def test_validation_on_learnt_rows_is_refused_and_the_kept_model_has_seen_every_row(first, tmp_path):
    monday = pd.read_csv(first.path.parent / "0.csv")
    job = {"train": day(tmp_path, 1), "continue_from": first, "out": tmp_path / "run", "valid": tmp_path / "valid.csv"}
    monday.to_csv(job["valid"], index=False)
    with pytest.raises(jl.JaglineError, match="learnt 100% of the rows of --valid"):
        jl.train("ctr", **job)
    pd.read_csv(job["train"]).assign(click=lambda rows: ~rows["click"], price=1).to_csv(job["valid"], index=False)
    run = jl.train("ctr", **job, epochs=3, valid_every_steps=1, patience=1)
    assert run.history[0]["valid_logloss"] < run.metrics["logloss"] == run.history[5]["valid_logloss"]


def test_a_leaking_column_is_named_in_the_result_and_the_report(command, tmp_path):
    rows = pd.read_csv(day(tmp_path, 0))
    rows.assign(flag=rows["click"] & (rows.index % 2 == 0)).to_csv(tmp_path / "0.csv", index=False)
    result = command("train", "ctr", "--train", tmp_path / "0.csv", "--steps", 1, "--out", tmp_path / "run", "--json")
    assert list(result.json["leaks"]) == ["flag"]
    assert "flag looks like a later outcome of click" in (tmp_path / "run" / "report.html").read_text()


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
        (["--accept", "repeated,shfited"], "shifted"),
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
    first = jl.train("ctr", train=day(tmp_path, 0), out=tmp_path / "first", hidden="4", patience=1, split_tables=True)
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
