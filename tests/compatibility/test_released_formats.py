"""Stores, checkpoints, runs and exports that a release wrote open whole, and give what they gave then."""

import json
import tarfile
from pathlib import Path

import added_samples
import numpy as np
import pytest
from format_samples import CTR_JOB, RECIPES, ROWS, fit

import jagline as jl
from jagline.features import Features

ARCHIVES = sorted(Path(__file__).parent.glob("formats-*.tar.xz"))

only_the_first = pytest.mark.parametrize("expected", ARCHIVES[:1], indirect=True, ids=lambda path: path.name)
after_the_first = pytest.mark.parametrize("expected", ARCHIVES[1:], indirect=True, ids=lambda path: path.name)


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def assert_predicts(found, wanted):
    assert found.columns == list(wanted)
    for name, values in wanted.items():
        is_float = found[name].dtype.kind == "f"
        assert found.to_pydict()[name] == (pytest.approx(values, abs=1e-4) if is_float else values), name


def test_version_1_is_kept():
    assert ARCHIVES[0].name == "formats-1.tar.xz"


def test_a_store_gives_its_rows(expected, command):
    store = jl.Store("store")
    np.testing.assert_equal([store[number] for number in range(len(store))], ROWS)
    (batch,) = jl.Loader(store, 10)
    assert batch["words"].tolist() == [row["words"] for row in ROWS]
    assert store.fingerprint == jl.write("again", ROWS).fingerprint  # which a resume compares
    assert command("inspect", "store", "--json").json["rows"] == 10


@pytest.mark.parametrize("out", ["fit", "afresh"])
def test_a_checkpoint_resumes_and_a_seed_means_what_it_did(expected, out, capsys):
    found = fit(Path(), out, 12)
    assert ("resumed from step 6" in capsys.readouterr().err) == (out == "fit")
    for name, wanted in expected["weights after 12 steps"].items():
        np.testing.assert_allclose(found[name], wanted, atol=1e-4, err_msg=name)


def test_a_run_opens(expected, command):
    run = jl.Run("fit")
    assert (run.step, run.finished, run.checkpoints, run.history[-1]["step"]) == (6, True, [3, 6], 6)
    assert 0 < run.metrics["auc"] <= 1
    command("report", "fit", *(f"{name}/run" for name in RECIPES))
    assert "ROC" in Path("report.html").read_text()


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipes_run_scores_raw_files(expected, name):
    assert_predicts(jl.load(f"{name}/run").predict(f"{name}/rows.csv"), expected[name])


def test_a_recipes_run_goes_on_and_its_store_and_export_score(expected, command):
    assert "resumed from step 4" in command(*CTR_JOB, "--steps", 6).err
    assert command("eval", "ctr/run", "ctr/store", "--json").json == command("eval", "ctr/run", "--json").json
    assert_predicts(jl.load("ctr/export").predict("ctr/rows.csv"), expected["ctr"])


@only_the_first
def test_a_ctr_run_is_continued_with_its_rows_and_settings_and_says_what_it_cannot_export(expected, command):
    rows = [json.loads(line) for line in Path("ctr/train.jsonl").read_text().splitlines()]
    column = next(name for name, cell in rows[0].items() if isinstance(cell, str))
    Path("next.jsonl").write_text("".join(json.dumps(row | {column: "new"}) + "\n" for row in rows))
    job = ("train", "ctr", "--train", "next.jsonl", "--continue-from", "ctr/unshaken", "--steps", 2, "--json")
    assert command(*job, "--out", "next").json["continued"]["added"] == 1
    assert jl.Run("next")._config["settings"]["optimizer"] == jl.Run("ctr/unshaken")._config["settings"]["optimizer"]
    command(*job, "--out", "still", "--lr", 1e-30)
    for file in ("next.jsonl", "ctr/train.jsonl"):
        np.testing.assert_allclose(*(jl.load(run)(file)["score"] for run in ("still", "ctr/unshaken")), atol=1e-6)
    assert "kept no ids' text" in command("export", "next", "--out", "raw", "--raw", status=2).err


@after_the_first
def test_continued_runs_sasrec_and_their_exports_score(expected):
    for name, file in added_samples.SCORED.items():
        assert_predicts(jl.load(name).predict(file), expected["added"][name])


@after_the_first
def test_a_run_on_histories_is_resumed(expected, capsys):
    jl.train("sasrec", **added_samples.HISTORY_RECIPE | {"steps": 5}, dim=8, layers=1, out="sasrec")
    assert "resumed from step 4" in capsys.readouterr().err


@after_the_first
def test_an_export_that_holds_histories_scores_a_user_alone(expected):
    row = {"user": Path("din/log.txt").read_text().split()[0]}
    assert_predicts(jl.load("sasrec-export")(row), jl.load("sasrec")(row).to_pydict())
    assert_predicts(jl.load("din-export")(row | {"item": 3}), jl.load("din/run")(row | {"item": 3}).to_pydict())


@after_the_first
def test_a_run_is_continued_as_it_was(expected):
    assert_predicts(added_samples.next_day("again"), expected["added"]["tuesday"])


@after_the_first
def test_saved_features_encode_as_they_did(expected):
    assert added_samples.encoded(Features.load("features")) == expected["added"]["encoded"]


@after_the_first
def test_a_checkpoint_with_a_scheduler_and_hooks_resumes(expected, capsys):
    found = added_samples.fit_with_parts("parts", 12)
    assert "resumed from step 6" in capsys.readouterr().err
    for name, wanted in expected["added"]["weights after 12 steps"].items():
        np.testing.assert_allclose(found[name], wanted, atol=1e-4, err_msg=name)
