"""The ctr recipe from the command line, as a user runs it."""

import gzip
import shutil

import numpy as np
import pandas as pd
import pytest
from click_logs import criteo_like, libffm_like
from sklearn.metrics import log_loss, roc_auc_score
from toys import assert_same_bits

import jagline as jl

SMALL = ("--hidden", "16", "--dim", "4")


@pytest.fixture
def logs(tmp_path):
    return [
        criteo_like(tmp_path / f"{name}.tsv", rows, rows)
        for name, rows in (("train", 900), ("valid", 300), ("test", 301))
    ]


def labels_of(path):
    return pd.read_csv(path, sep="\t", header=None)[0]


def test_from_raw_files_to_scores_in_a_run_that_can_be_moved(command, logs, tmp_path):
    train, valid, test = logs
    labels, unlabelled = labels_of(test), tmp_path / "new.tsv"
    unlabelled.write_text(
        "".join(
            line.partition("\t")[2].replace("000000a3", "never-seen") + "\n" for line in test.read_text().splitlines()
        )
    )
    trained = command(
        "train", "ctr", "--train", train, "--valid", valid, "--test", test, "--out", tmp_path / "run", "--json"
    ).json
    command("cache", "clear")
    run = shutil.move(tmp_path / "run", tmp_path / "moved")
    scores = command("eval", run, "--json").json
    assert scores == trained["test"] == command("eval", run, test, "--json").json
    assert scores["auc"] > 0.75
    for name, read in (
        ("p.csv", pd.read_csv),
        ("p.parquet", pd.read_parquet),
        ("p.jsonl", lambda path: pd.read_json(path, lines=True)),
    ):
        command("predict", run, test, "--out", tmp_path / name)
        predicted = read(tmp_path / name)["score"]
        assert {name: scores[name] for name in ("rows", "auc", "logloss")} == pytest.approx(
            {"rows": 301, "auc": roc_auc_score(labels, predicted), "logloss": log_loss(labels, predicted)}
        )
    assert (
        "unknown or rare ids in 301 rows: C" in command("predict", run, unlabelled, "--out", tmp_path / "new.csv").err
    )
    assert pd.read_csv(tmp_path / "new.csv")["score"].between(0, 1).sum() == 301
    assert command("inspect", run, "--json").json["metrics"] == trained["valid"]


@pytest.mark.parametrize("model", ["wide", "deep", "widedeep", "deepfm", "dcnv2", "finalmlp", "mmoe"])
def test_each_model_learns_from_rows_that_omit_and_repeat_fields(command, tmp_path, model):
    train = libffm_like(tmp_path / "train.ffm", 1500)
    result = command("train", "ctr", "--train", train, "--out", tmp_path / "run", "--model", model, "--json", *SMALL)
    assert "rows are held out" in result.err
    assert result.json["valid"]["auc"] > 0.9


def test_the_defaults_learn_a_signal_that_lies_in_pairs_of_fields_alone(command, tmp_path):
    generator = np.random.default_rng(0)
    user, item = generator.integers(30, size=(2, 6000))
    clicked = ((user + item) % 2 == 0) ^ (generator.random(6000) < 0.1)
    pd.DataFrame(
        {"clicked": clicked, "user": [f"u{number}" for number in user], "item": [f"i{number}" for number in item]}
    ).to_csv(tmp_path / "log.csv", index=False)
    result = command(
        "train",
        "ctr",
        "--train",
        tmp_path / "log.csv",
        "--label",
        "clicked",
        "--group",
        "user",
        "--out",
        tmp_path / "run",
        "--json",
    ).json
    assert result["valid"]["auc"] > 0.85
    assert result["valid"]["gauc"] > 0.85


def test_packed_stores_stand_for_their_files(command, logs, tmp_path):
    train, valid, _ = logs
    command("pack", "ctr", train, "--out", tmp_path / "train")
    command("pack", "ctr", valid, "--out", tmp_path / "valid")
    summary = command("inspect", tmp_path / "train", "--json").json
    assert (summary["rows"], summary["checksums"], summary["columns"]["index"]["lengths"]["max"]) == (
        900,
        "verified",
        39,
    )
    stores = ("train", "ctr", "--train", tmp_path / "train", "--valid", tmp_path / "valid", "--epochs", 1, *SMALL)
    assert "--like" in command(*stores, "--out", tmp_path / "packed", status=2).err
    assert "--overwrite" in command("pack", "ctr", valid, "--out", tmp_path / "valid", status=2).err
    command("pack", "ctr", valid, "--out", tmp_path / "valid", "--like", tmp_path / "train", "--overwrite")
    command(*stores, "--out", tmp_path / "packed")
    command("train", "ctr", "--train", train, "--valid", valid, "--epochs", 1, "--out", tmp_path / "raw", *SMALL)
    assert_same_bits(tmp_path / "packed", tmp_path / "raw")
    assert command("eval", tmp_path / "raw", tmp_path / "train", tmp_path / "valid", "--json").json["rows"] == 1200
    assert (
        "of the 900 rows are held out"
        in command(
            "train", "ctr", "--train", tmp_path / "train", "--out", tmp_path / "held", "--patience", 1, *SMALL
        ).err
    )


def test_a_run_resumes_only_with_its_own_options_and_can_start_another(command, logs, tmp_path):
    train, valid, test = logs
    start = ("train", "ctr", "--train", train, "--out", tmp_path / "run", "--model", "deepfm", *SMALL)
    command("cache", "clear")
    assert "packing" in command(*start, "--steps", 5).err
    again = command(*start, "--steps", 8, "--test", test)
    assert "resumed from step 5" in again.err
    assert f"packing {train}" not in again.err
    assert command("eval", tmp_path / "run", "--json").json["rows"] == 301
    assert "options.dropout: was 0.2, now 0.5" in command(*start, "--steps", 9, "--dropout", 0.5, status=2).err
    command(
        "train",
        "ctr",
        "--train",
        valid,
        "--out",
        tmp_path / "next",
        "--init",
        tmp_path / "run",
        "--steps",
        1,
        "--lr",
        1e-30,
        *SMALL,
    )
    assert command("eval", tmp_path / "next", test, "--json").json == command("eval", tmp_path / "run", "--json").json
    batch = command("inspect", tmp_path / "run", "--step", 3, "--json").json["rows"]
    assert [row["label"] for row in batch.values()] == labels_of(train)[list(map(int, batch))].tolist()


def test_a_config_file_gives_options_that_the_command_line_overrides(command, logs, tmp_path):
    config = tmp_path / "job.toml"
    config.write_text(
        f'train = ["{logs[0]}"]\nhidden = [8, 4]\nepochs = 3\nexact = true\nignore = ["C2", "I3"]\noptimizer = "sgd"\n'
        'lr = 0.5\nlr-changes = "2:0.1"\nlog_every = 1\n'
    )
    command("train", "ctr", "--config", config, "--steps", 4, "--lr=0.4", "--out", tmp_path / "run")
    run = jl.Run(tmp_path / "run")
    assert [line["lr"] for line in run.history] == pytest.approx([0.4, 0.4, 0.1, 0.1])
    assert (run.settings["options"]["hidden"], run.settings["options"]["ignore"]) == ("8,4", ["C2", "I3"])
    assert command("inspect", run.path, "--json").json["settings"]["exact"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "deepfn"], "deepfm"),
        (["--hidden", "a,b"], "--hidden takes widths"),
        (["--epochs", "0"], "--epochs must be above 0"),
        (["--epochs", "1", "--steps", "1"], "not both"),
        (["--lr", "nan"], "--lr must be above 0"),
        (["--workers", "0"], "workers must be"),
        (["--seed", "-1"], "seed must be"),
        (["--optimizer", "adm"], "did you mean 'adam'"),
        (["--momentum", "0.9"], "does not take --momentum"),
        (["--lr-changes", "soon"], "--lr-changes takes pairs"),
        (["--valid", "absent.tsv"], "absent.tsv"),
        (["--config", "absent.toml"], "absent.toml"),
        (["--init", "absent"], "not a run folder"),
        (["--colour"], "--colour"),
    ],
)
def test_bad_options_end_with_status_2_and_a_message(command, logs, tmp_path, arguments, message):
    result = command("train", "ctr", "--train", logs[0], "--out", tmp_path / "run", *arguments, status=2)
    assert message in result.err.splitlines()[-1]
    assert not result.out


def test_a_malformed_line_is_named_and_leaves_nothing(command, logs, tmp_path):
    lines = logs[0].read_text().splitlines()
    bad = tmp_path / "bad.tsv.gz"
    bad.write_bytes(gzip.compress("\n".join([*lines[:700], "1\t2\t3", *lines[700:]]).encode()))
    before = set(tmp_path.iterdir())
    for arguments in (("pack", "ctr", bad), ("train", "ctr", "--train", bad)):
        assert f"{bad}, line 701" in command(*arguments, "--out", tmp_path / "out", status=2).err
    assert set(tmp_path.iterdir()) == before
    command("train", "ctr", "--train", logs[0], "--out", tmp_path / "run", "--steps", 1, *SMALL)
    assert "line 701" in command("eval", tmp_path / "run", bad, status=2).err
    assert command("eval", tmp_path / "run", bad, "--skip-bad-rows", "--json").json["rows"] == 900


def test_verify_passes(command, logs):
    assert (
        "all runs agree"
        in command(
            "verify",
            "ctr",
            "--train",
            logs[0],
            "--valid",
            logs[1],
            "--dropout",
            0.2,
            "--hidden",
            "16,8",
            "--members",
            2,
        ).out
    )


@pytest.mark.long
@pytest.mark.parametrize("seed", range(3))
def test_criteo_with_the_defaults(command, real_data, tmp_path, seed):
    files = {name: real_data / "criteo" / f"{name}.tsv.gz" for name in ("train", "valid", "test")}
    data = [part for name, path in files.items() for part in (f"--{name}", path)]
    auc = command("train", "ctr", *data, "--seed", seed, "--out", tmp_path / "run", "--json").json["test"]["auc"]
    assert auc >= 0.747
    command("predict", tmp_path / "run", files["test"], "--out", tmp_path / "scores.csv")
    scores = pd.read_csv(tmp_path / "scores.csv")["score"]
    assert auc == pytest.approx(roc_auc_score(labels_of(files["test"]), scores), abs=1e-12)


@pytest.mark.parametrize(
    "name", ["criteo/train.libsvm.gz", "criteo/train.libffm", "criteo/with-header.csv.gz", "avazu/train.csv.gz"]
)
def test_the_other_real_samples_train(command, real_data, tmp_path, name):
    command("train", "ctr", "--train", real_data / name, "--out", tmp_path, "--epochs", 2, "--hidden", 32)
    assert command("eval", tmp_path, real_data / name, "--json").json["auc"] > 0.7


def test_bad_rows_are_skipped_and_unused_options_named_with_an_earlier_vocabulary(command, tmp_path):
    rows = "label,city\n" + "0,Oslo\n1,Rome\n" * 10
    (tmp_path / "good.csv").write_text(rows)
    (tmp_path / "bad.csv").write_text(rows + "maybe,Oslo\n")
    command("pack", "ctr", tmp_path / "good.csv", "--out", tmp_path / "first")
    options = ("--skip-bad-rows", "--min-count", 5, "--json")
    packed = command(
        "pack", "ctr", tmp_path / "bad.csv", "--like", tmp_path / "first", "--out", tmp_path / "b", *options
    )
    assert packed.json["rows"] == 20 and "not used: --min-count." in packed.err
    job = ("--train", tmp_path / "first", "--test", tmp_path / "bad.csv", "--steps", 1, "--out", tmp_path / "run")
    assert command("train", "ctr", *job, *options).json["test"]["rows"] == 20
