"""The recipe through the command line."""

import json
import re
import shutil

import pytest
import torch
from bertsum_samples import WORDS, documents, read_jsonl, write_jsonl
from rouge_score.rouge_scorer import RougeScorer
from safetensors.torch import load_file
from tiny_encoders import tiny_encoder

import jagline as jl
from jagline.cli import main

TEST = documents(20, seed=2)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    tiny_encoder(folder / "bert", words=WORDS)
    for name, rows in (("train", documents(60)), ("valid", documents(12, seed=1)), ("test", TEST)):
        write_jsonl(folder / f"{name}.jsonl", rows)
    return folder


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    """A run that was moved, and whose encoder, raw files and cache are gone."""
    scratch = tmp_path_factory.mktemp("scratch") / "gone"
    shutil.copytree(data, scratch)
    splits = [f"--{name}={scratch / name}.jsonl" for name in ("train", "valid", "test")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAGLINE_CACHE", str(scratch / "cache"))
        assert not main(
            ["train", "bertsum", *splits, f"--encoder={scratch}/bert", "--epochs=3", f"--out={scratch}/run"]
        )
    moved = (scratch / "run").rename(scratch.with_name("run"))
    shutil.rmtree(scratch)
    return moved


@pytest.fixture
def train(command, data, tmp_path):
    def start(*options, on=data / "train.jsonl", encoder=data / "bert", out="run", status=0):
        options = (*options, *(["--encoder", encoder] if encoder else []))
        return command("train", "bertsum", "--train", on, "--out", tmp_path / out, "--json", *options, status=status)

    return start


@pytest.fixture
def predict(command, run, tmp_path):
    def start(*arguments, run=run):
        result = command("predict", run, *arguments, "--out", tmp_path / "out.jsonl")
        return read_jsonl(tmp_path / "out.jsonl"), result.err

    return start


def weights(folder):
    return load_file(folder / "model.safetensors")


def test_the_model_finds_the_key_sentence_and_validation_chooses_one(command, run):
    scores = command("eval", run, "--json").json
    assert (scores["rows"], scores["sentences"]) == (20, 1)
    assert scores["rouge1"] > 90
    assert scores["baselines"]["oracle"] == pytest.approx({"rouge1": 100, "rouge2": 100, "rougeL": 100})
    assert scores["baselines"]["lead-1"]["rouge1"] < 50


def test_eval_scores_what_predict_writes(command, predict, run, data):
    scores = command("eval", run, data / "test.jsonl", "--sentences", 3, "--blocking", "none", "--json").json
    rows, _ = predict(data / "test.jsonl", "--sentences", 3, "--blocking", "none")
    scorer = RougeScorer(["rouge1", "rouge2", "rougeLsum"], use_stemmer=True)
    plain = [scorer.score(test["summary"], row["summary"]) for test, row in zip(TEST, rows, strict=True)]
    for ours, theirs in (("rouge1", "rouge1"), ("rouge2", "rouge2"), ("rougeL", "rougeLsum")):
        assert scores[ours] == pytest.approx(sum(100 * score[theirs].fmeasure for score in plain) / len(plain))
    for test, row in zip(TEST, rows, strict=True):
        places = [test["text"].index(sentence) for sentence in row["summary"].split("\n")]
        assert len(places) == 3
        assert places == sorted(places)


def test_awkward_documents_each_get_a_row(predict, tmp_path):
    long = documents(1, sentences=6000, key_at=1)[0]
    contents = {
        "1-empty.txt": b"",
        "2-blank.story": b" \n\n",
        "3-one.txt": b"Closed.",
        "4-windows.txt": "The café in Köln has shut its doors.".encode("cp1252"),
        "5-wide.txt": "The café has shut, it seems, for good.".encode("utf-16"),
        "6-long.txt": long["text"].encode(),
        "7-one-word.txt": b"x" * 300_000,
        "8-marks.txt": b"???",
    }
    (tmp_path / "in").mkdir()
    for name, content in contents.items():
        (tmp_path / "in" / name).write_bytes(content)
    rows, messages = predict(tmp_path / "in")
    assert [row["id"] for row in rows] == list(contents)
    assert [row["summary"] for row in rows] == [
        "",
        "",
        "Closed.",
        "The café in Köln has shut its doors.",
        "The café has shut, it seems, for good.",
        long["summary"],
        "x" * 300_000,
        "???",
    ]
    empty, cut = (next(line for line in messages.splitlines() if word in line) for word in ("no text", "--windows"))
    assert "1-empty.txt" in empty
    assert "6-long.txt" in cut


def test_a_table_needs_no_summary_and_keeps_its_ids_and_empty_cells(predict, command, run, tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n007,Boat.\n008,\n009,Rope.\n")
    rows, messages = predict(tmp_path / "a.csv")
    assert rows == [{"id": "007", "summary": "Boat."}, {"id": "008", "summary": ""}, {"id": "009", "summary": "Rope."}]
    assert "a.csv, line 3" in messages
    assert "--summary-column" in command("eval", run, tmp_path / "a.csv", status=2).err


def test_an_empty_row_keeps_its_place_and_an_unknown_column_is_said(predict, command, run, tmp_path):
    (tmp_path / "a.csv").write_text("text,summary,txet\nBoat.,,x\n,,\nRope.,,y\n,,\n")
    for _ in ("cold", "warm"):
        rows, messages = predict(tmp_path / "a.csv")
        assert [row["summary"] for row in rows] == ["Boat.", "", "Rope."]
        assert messages.count("does not know: 'txet';") == 1
    with pytest.raises(jl.JaglineError, match="does not know: 'txet'. Correct"):
        jl.load(run, strict=True)({"id": 1, "text": "Boat.", "txet": "Rope."})


def test_twin_folders_score_as_their_table(command, run, tmp_path):
    for folder, key in (("articles", "text"), ("summaries", "summary")):
        (tmp_path / folder).mkdir()
        for number, row in enumerate(TEST):
            (tmp_path / folder / f"{number}.txt").write_text(row[key])
    assert command("eval", run, tmp_path, "--json").json == command("eval", run, "--json").json


def test_the_runs_own_test_split_follows_the_scoring_options(command, run, data):
    scores = command("eval", run, "--max-sentences", 1, "--json").json
    assert scores == command("eval", run, data / "test.jsonl", "--max-sentences", 1, "--json").json
    assert scores["rouge1"] < 50


def test_a_binary_file_is_named(command, run, tmp_path):
    (tmp_path / "a.txt").write_bytes(bytes(range(256)) * 50)
    assert "a.txt" in command("predict", run, tmp_path / "a.txt", "--out", tmp_path / "out.csv", status=2).err


def test_windows_let_a_late_sentence_be_chosen(predict, tmp_path):
    (row,) = documents(1, sentences=150, key_at=140)
    (tmp_path / "a.txt").write_text(row["text"])
    assert predict(tmp_path / "a.txt")[0][0]["summary"] != row["summary"]
    assert predict(tmp_path / "a.txt", "--windows")[0][0]["summary"] == row["summary"]


def test_training_leaves_out_what_it_cannot_use(train, tmp_path):
    unusable = [{"text": "", "summary": "Tax."}, *documents(1, sentences=2), {"text": TEST[0]["text"], "summary": ""}]
    path = write_jsonl(tmp_path / "a.jsonl", [*documents(4), *unusable])
    result = train("--min-sentences", 3, "--steps", 1, "--valid", path, "--test", path, on=path)
    assert "training on the 4 of 7 documents" in result.err
    assert "a.jsonl, line 7" in result.err
    assert result.json["test"]["rows"] == 6


def test_twenty_documents_train_until_validation_stops_improving(train, data):
    result = train(on=data / "test.jsonl")
    assert "held out for validation" in result.err
    assert result.json["valid"]["rouge1"] > 90


def test_a_run_resumes_bit_for_bit_after_its_encoder_is_gone(train, data, tmp_path):
    encoder = shutil.copytree(data / "bert", tmp_path / "bert")
    options = ["--schedule", "constant", "--warmup", 0, "--head", "lstm", "--sentences", 2]
    train(*options, "--steps", 6, encoder=encoder, out="whole")
    train(*options, "--steps", 3, encoder=encoder)
    shutil.rmtree(encoder)
    assert "resumed from step 3" in train(*options, "--steps", 6, encoder=encoder).err
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "whole"), rtol=0, atol=0)
    assert "cannot load the encoder" in train("--steps", 1, "--resume", "never", encoder=encoder, status=2).err


def test_init_takes_the_encoder_from_the_run_and_freeze_keeps_it(train, run, tmp_path):
    train("--init", run, "--freeze", "--steps", 3, encoder=None)
    before, after = weights(run), weights(tmp_path / "run")
    changed = {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"head", "cue_weights", "word_head"}
    assert "leave out --encoder" in train("--init", run, "--steps", 1, out="other", status=2).err


def test_a_store_stands_for_its_files_and_brings_its_options(command, train, predict, run, data, tmp_path):
    options = ["--max-tokens", 30, "--oracle", "exhaustive"]
    command("pack", "bertsum", data / "train.jsonl", "--out", tmp_path / "a", "--encoder", data / "bert", *options)
    assert "packing" not in train("--steps", 2, on=tmp_path / "a", encoder=None).err
    train("--steps", 2, *options, out="raw")
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "raw"), rtol=0, atol=0)
    rows, messages = predict(tmp_path / "a")
    assert "again" in messages
    assert rows == predict(data / "train.jsonl")[0]
    command("pack", "bertsum", data / "test.jsonl", "--out", tmp_path / "b", "--like", run)
    assert jl.Store(tmp_path / "b").fingerprint == jl.Store(run / "test").fingerprint


@pytest.mark.parametrize(("kind", "head"), [("roberta", "lstm"), ("xlnet", "transformer")])
def test_other_encoders_and_heads_learn(train, data, tmp_path, kind, head):
    encoder = tiny_encoder(tmp_path / kind, kind, WORDS)
    result = train("--head", head, "--steps", 20, "--test", data / "test.jsonl", encoder=encoder)
    assert result.json["test"]["rouge1"] > 90


def test_the_papers_settings(train, tmp_path):
    train("--config", "paper", "--steps", 2, "--max-tokens", 128, "--log-every", 1)
    run = jl.Run(tmp_path / "run")
    for line in run.history:
        assert line["lr"] == pytest.approx(2e-3 * min(line["step"] ** -0.5, line["step"] * 10_000**-1.5))
    assert len(run.history) == 2
    assert "cue_weights" not in weights(run.path)


@pytest.mark.long
def test_verify_passes_with_a_token_budget_on_three_workers(command, data):
    options = ["--encoder", data / "bert", "--head", "transformer", "--token-budget", 500, "--workers", 3, "--steps", 4]
    verdict = command("verify", "bertsum", "--train", data / "train.jsonl", *options, "--json").json
    assert verdict["checks"] == dict.fromkeys(
        ["one worker again", "3 workers", "killed and resumed", "a plain loop"], True
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--sentences", 0], "--sentences must be at least 1"),
        (["--min-words", 9, "--max-words", 8], "--min-words is 9, above --max-words 8"),
        (["--language", "English"], "--language takes a lower-case code"),
        (["--head-layers", 2], "--head-layers is for"),
        (["--min-words", 50], "train.jsonl has a summary and.*lower --min-sentences or --min-words"),
        (["--summary-column", "gist"], "train.jsonl has no column named 'gist'"),
        (["--mapping", "nowhere"], "nowhere does not exist"),
    ],
)
def test_bad_options_are_explained(train, options, message):
    assert re.search(message, train(*options, status=2).err)


def test_text_that_rouge_cannot_read_asks_for_its_language(train, tmp_path):
    sentences = ["Порт снова открыли после долгого зимнего ремонта.", "Жители города ждали этого дня целых полгода."]
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": " ".join(sentences), "summary": "Порт открыли."}] * 2)
    assert "--language" in train("--steps", 1, on=path, status=2).err
    assert train("--steps", 1, "--language", "ru", "--test", path, on=path).json["test"]["rouge1"] > 0


def test_a_run_from_a_later_version_is_refused(command, run, tmp_path):
    config = shutil.copytree(run, tmp_path / "run") / "config.json"
    content = json.loads(config.read_text())
    content["attached"]["setup"]["version"] += 1
    config.write_text(json.dumps(content))
    assert "upgrade jagline" in command("eval", config.parent, status=2).err
