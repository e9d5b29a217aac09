"""The example recipe, installed as a package of its own, under every command."""

import csv
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

import jagline as jl
from jagline.recipes import Preprocessor, Recipe, Scoring

EXAMPLE = Path(__file__).parents[2] / "examples" / "stars_recipe"
WORDS = {"awful": 1, "dull": 2, "fine": 3, "good": 4, "superb": 5}
REVIEWS = [{"text": "superb superb"}, {"text": "awful"}, {"text": ""}, {"text": "good unheard"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stars")
    source = shutil.copytree(EXAMPLE, folder / "source")
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "-t", folder / "site", source], check=True)
    rng = np.random.default_rng(0)
    for name, count in (("train", 600), ("test", 50)):
        texts = (rng.choice(list(WORDS), rng.integers(1, 4)) for _ in range(count))
        lines = (f"{' '.join(words)},{np.mean([WORDS[word] for word in words])}\n" for words in texts)
        (folder / f"{name}.csv").write_text("text,stars\n" + "".join(lines))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder / "site")
        patch.chdir(folder)
        jl.train("stars", train="train.csv", test="test.csv", out="run")
        yield folder


def test_the_example_is_short():
    assert len((EXAMPLE / "stars.py").read_text().splitlines()) < 80


def test_it_learns_and_scores_files_and_rows_alike(folder, command):
    scores = command("eval", "run", "--json").json
    assert scores["rows"] == 50 and scores["mae"] < 0.1
    assert command("eval", "run", "test.csv", "--json").json == scores
    command("predict", "run", "test.csv", "--out", "stars.csv")
    rows, written = (list(csv.DictReader(Path(name).read_text().splitlines())) for name in ("test.csv", "stars.csv"))
    model = jl.load("run")
    assert model(rows)["stars"] == pytest.approx([float(row["stars"]) for row in written])
    assert model.evaluate(rows) == pytest.approx(scores)
    assert "Some reviews" in Path("run/report.html").read_text()


def test_it_is_compared_by_its_first_metric(folder, command):
    jl.train("stars", train="train.csv", out="brief", steps=3, min_count=230)  # with another vocabulary
    found = command("compare", "run", "brief", "test.csv", "--json", status=1).json
    scores = jl.load("brief").evaluate("test.csv")
    assert (found["metric"], found["new"]) == ("mse", scores["mse"])
    rows = list(csv.DictReader(Path("test.csv").read_text().splitlines()))
    errors = (jl.load("brief")(rows)["stars"] - [float(row["stars"]) for row in rows]) ** 2
    margin = pytest.approx(2.2 * errors.std() / 50**0.5, rel=0.5)
    assert found["high"] - (found["new"] - found["old"]) == margin and scores["mse_high"] - scores["mse"] == margin
    assert not command("compare", "brief", "run", "test.csv", "--metric", "mae", "--json").json["worse"]
    copy = shutil.copy("train.csv", "copy.csv")
    assert "has learnt from 50%" in command("compare", "run", "brief", "test.csv", copy, status=2).err
    assert "has learnt from 100%" in command("eval", "run", copy).err
    assert "has learnt" not in command("eval", "run", "test.csv").err


def test_its_export_scores_as_its_run(folder, command):
    assert list(command("export", "run", "--out", "export", "--json").json["inputs"]) == [
        "words_values",
        "words_offsets",
    ]
    exported = jl.load("export")
    assert exported(REVIEWS)["stars"] == pytest.approx(jl.load("run")(REVIEWS)["stars"], abs=1e-5)
    assert exported.inputs(REVIEWS)["words_offsets"].tolist() == [0, 2, 3, 3, 5]
    assert not Path("export/preprocessing/example").exists()


def test_its_stores_stand_for_files(folder, command):
    command("pack", "stars", "test.csv", "--like", "run", "--out", "alike")
    assert command("eval", "run", "alike", "--json").json == command("eval", "run", "--json").json
    command("pack", "stars", "test.csv", "--min-count", 22, "--out", "other")
    assert "a vocabulary of its own" in command("eval", "run", "other", status=2).err
    assert "are held out" in command("train", "stars", "--train", "alike", "--out", "second", "--patience", 1).err


def test_no_rows_are_held_out_of_a_store_that_the_preprocessor_has_seen(folder, command):
    command("pack", "stars", "test.csv", "--out", "seen")
    job = ("train", "stars", "--train", "seen", "--out", "third", "--resume", "never")
    assert "has learnt from all its rows" in command(*job, status=2).err
    command(*job, "--epochs", 1)
    command(*job, "--valid", "train.csv", "--steps", 1)


def test_encoding_and_columns_serve_any_recipe(folder, command):
    Path("bare.csv").write_text("5,чудно\n1,ужасно\n" * 30, encoding="cp1251")
    job = {"train": "bare.csv", "columns": ["stars", "text"], "encoding": "cp1251", "steps": 150}
    run = jl.train("stars", **job, out="bare")
    assert jl.load(run)([{"text": "чудно"}, {"text": "ужасно"}])["stars"] == pytest.approx([5, 1], abs=0.2)
    Path("unicode.csv").write_text("5,чудно\n1,ужасно\n" * 30)
    scores = command("eval", "bare", "bare.csv", "--json").json  # the run knows the encoding and the columns
    assert scores["mae"] < 0.2 and command("eval", "bare", "unicode.csv", "--json").json == scores
    command("pack", "stars", "bare.csv", "--columns", "stars,text", "--encoding", "cp1251", "--out", "packed")
    assert jl.train("stars", train="packed", steps=1, out="of-store").settings["encoding"] == "cp1251"


def test_schedule_options_that_have_no_effect_are_named(folder, command):
    options = ["--steps", 1, "--schedule", "constant", "--lr-changes", "1:0.5", "--plateau-factor", 0.1]
    err = command("train", "stars", "--train", "test.csv", "--out", "constant", *options).err
    assert "not used: --lr-changes" in err and "not used: --plateau-factor" in err


def test_rows_are_packed_again_for_another_scoring_option(folder, monkeypatch):
    import stars

    @dataclass(frozen=True, kw_only=True)
    class OwnScoring(Scoring):
        rows: int = 1

    class FirstRows(stars.Words):
        def encode(self, source):
            return (batch.slice(0, source.options.rows) for batch in super().encode(source))

    parts = {"preprocessor": FirstRows, "task": stars.Stars, "Options": stars.Options, "Scoring": OwnScoring}
    monkeypatch.setattr(stars, "recipe", Recipe.from_parts("stars", summary="", **parts))
    for rows in (3, 5):
        assert jl.load("run", rows=rows).evaluate("test.csv")["rows"] == rows


def test_a_tasks_transform_serves_training_and_scoring(folder, monkeypatch):
    import stars

    class AllSuperb(stars.Stars):
        def transform(self, batch, ctx):
            words = batch["words"]
            return batch | {"words": words.with_values(words.values * 0 + self.preprocessor.known.index("superb"))}

    parts = {"preprocessor": stars.Words, "task": AllSuperb, "Options": stars.Options}
    monkeypatch.setattr(stars, "recipe", Recipe.from_parts("stars", summary="", **parts))
    run = jl.train("stars", train="train.csv", steps=60, out="transformed")
    assert jl.load(run)(REVIEWS[:2])["stars"] == pytest.approx([3, 3], abs=0.3)  # the mean, since all words are one


def test_keys_that_json_would_change_are_refused(tmp_path):
    @dataclass
    class Counts(Preprocessor):
        counts: list[dict]

    with pytest.raises(jl.JaglineError, match=r"Counts\.counts has keys that are not strings"):
        Counts([{7: 1}]).save(tmp_path)
    Counts([{"7": 1}]).save(tmp_path)


def test_a_recipe_of_ones_own_can_continue_a_run(folder, monkeypatch):
    import stars

    monkeypatch.setattr(stars, "recipe", replace(stars.recipe, continues=True))
    assert jl.train("stars", train="test.csv", out="next", continue_from="run", steps=2).step == 2


def test_train_takes_callbacks_and_checks_its_options(folder):
    def stop_at_three(event):
        if event.kind == "step" and event.step == 3:
            event.stop()

    Path("job.toml").write_text('train = "train.csv"\nepochs = 4\nmin-count = 3\n')
    run = jl.train("stars", train=[], out="short", callbacks=[stop_at_three], config="job.toml", steps=9, lr=1)
    assert (run.step, run.settings["options"]) == (3, {"min_count": 3})
    for options, message in [({"min_cuont": 1}, "did you mean 'min_count'"), ({"epochs": "3"}, "epochs must be int")]:
        with pytest.raises(jl.JaglineError, match=message):
            jl.train("stars", train="absent.csv", out="never", **options)
