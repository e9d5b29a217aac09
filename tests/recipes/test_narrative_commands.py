"""Training, scoring and prediction through the command, with a tiny encoder on made-up stories."""

import csv
import json
import random
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from tiny_encoders import tiny_encoder

import jagline as jl
from jagline.cli import main
from jagline.recipes.narrative._design import LABELS

NAMES = ["Mia", "Tom", "Ann"]
DEEDS = {"won": "glad", "lost": "upset", "walked": None}
OWN = ("--labels", "glad,upset,relieved")
QUICK = ("--dim", 32, "--dropout", 0, "--lr", 0.02, "--context", 0)


def made_up(stories, seed):
    """`relieved` holds in the sentence after a loss, so only the graph can tell it. Some stories have one node."""
    rng = random.Random(seed)
    for story in range(stories):
        name, last = rng.choice(NAMES), None
        for line in range(1, 2 if story % 4 == 0 else 6):
            deed = rng.choice(list(DEEDS))
            labels = [label for label in (DEEDS[deed], last == "lost" and "relieved") if label]
            sentence = f"{rng.choice(['', 'Then ', 'But '])}{name} {deed}."
            yield {"story": f"{seed}-{story}", "line": line, "sentence": sentence, "character": name, "labels": labels}
            last = deed


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def weights(run):
    return load_file(run / "model.safetensors")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("narrative")
    tiny_encoder(folder / "encoder", words=[*NAMES, *DEEDS, "then", "but"])
    write_rows(folder / "train.jsonl", made_up(120, 0))
    write_rows(folder / "test.jsonl", made_up(40, 1))
    return folder


@pytest.fixture
def train(command, folder, tmp_path):
    def run(name, *options, data=folder / "train.jsonl", status=0):
        encoder = () if "--init" in options else ("--encoder", folder / "encoder")
        arguments = ["--train", data, *encoder, "--out", tmp_path / name, "--json", *options]
        return command("train", "narrative", *arguments, status=status)

    return run


@pytest.fixture(scope="module")
def trained(folder):
    arguments = ["--train", folder / "train.jsonl", "--test", folder / "test.jsonl", "--encoder", folder / "encoder"]
    assert main(list(map(str, ["train", "narrative", *arguments, *OWN, *QUICK, "--out", folder / "run"]))) == 0
    return folder / "run"


def test_the_graph_carries_what_the_sentence_lacks(trained, train, command, folder):
    scores = command("eval", trained, "--json").json
    assert scores["rows"] == 160 and scores["f1"] > 0.97 and scores["labels"]["relieved"]["f1"] > 0.95
    alone = train(
        "alone", *OWN, *QUICK, "--freeze", "--layers", 0, "--steps", 40, "--test", folder / "test.jsonl"
    ).json["test"]
    assert alone["labels"]["glad"]["f1"] > 0.9 and alone["labels"]["relieved"]["f1"] < 0.7


def test_later_sentences_count_unless_the_direction_is_forward(trained, train, tmp_path):
    train("forward", *OWN, *QUICK, "--freeze", "--direction", "forward", "--steps", 3)
    story = list(made_up(2, 5))[1:]
    for run, changes in ((trained, True), (tmp_path / "forward", False)):
        whole, begun = (jl.load(run).predict(rows)["glad"][:2].tolist() for rows in (story, story[:2]))
        assert (whole != pytest.approx(begun, rel=1e-4)) == changes


def test_predictions_are_in_input_order_and_agree_with_eval(trained, command, tmp_path):
    rows = list(made_up(40, 1))
    random.Random(0).shuffle(rows)
    files = [write_rows(tmp_path / "a.jsonl", rows), write_rows(tmp_path / "b.jsonl", made_up(2, 2))]
    rows += made_up(2, 2)
    command("predict", trained, *files, "--out", tmp_path / "out.csv")
    found = read_rows(tmp_path / "out.csv")
    assert [(row["story"], int(row["line"])) for row in found] == [(row["story"], row["line"]) for row in rows]
    thresholds = json.loads((trained / "thresholds.json").read_text())["thresholds"]
    pairs = []
    for row, truth in zip(found, rows, strict=True):
        for label, threshold in thresholds.items():
            assert int(row[f"{label}_predicted"]) == (float(row[label]) >= threshold)
            pairs.append((int(row[f"{label}_predicted"]), label in truth["labels"]))
    f1 = 2 * sum(said and true for said, true in pairs) / sum(map(sum, pairs))
    assert command("eval", trained, *files, "--json").json["f1"] == pytest.approx(f1)

    for file in files:
        command("pack", "narrative", file, "--like", trained, "--out", file.with_suffix(""))
    command("predict", trained, tmp_path / "a", tmp_path / "b", "--out", tmp_path / "packed.csv")
    assert read_rows(tmp_path / "packed.csv") == found


def test_a_misspelt_column_is_said_once_or_refused(trained, command, tmp_path):
    (path := tmp_path / "a.csv").write_text("story,line,sentence,charcter,glad\na,1,Mia won.,Mia,1\n")
    for _ in ("cold", "warm"):
        said = command("predict", trained, path, "--out", tmp_path / "out.csv", "--allow-missing").err
        assert said.count("does not know: 'charcter';") == said.count("lacks 'character';") == 1
    assert "'charcter'" in command("predict", trained, path, "--out", tmp_path / "out.csv", "--strict", status=2).err
    model, strict = jl.load(trained), jl.load(trained, strict=True)
    row = {"story": "a", "sentence": "Mia won."}
    with pytest.warns(UserWarning, match="lacks 'character'") as caught:
        assert model(row).to_pydict() == model(row).to_pydict()
    assert len(caught) == 1
    with pytest.raises(jl.JaglineError, match="lacks 'character'. Correct"):
        strict(row)
    with pytest.raises(jl.JaglineError, match="does not know: 'cast'"):
        strict({"text": "Mia won.", "characters": ["Mia"], "cast": 1})
    assert strict(row | {"character": "Mia", "glad": 1})["glad_predicted"].tolist() == [1]


@pytest.mark.parametrize("header", ["story,sentence,character", "id,text,characters"])
def test_a_row_of_empty_cells_keeps_its_place_in_predictions(trained, tmp_path, header):
    rows = [["a", "Mia won.", "Mia"], [None] * 3, ["b", "Tom lost.", "Tom"]]
    (tmp_path / "a.csv").write_text(f"{header}\na,Mia won.,Mia\n,,\nb,Tom lost.,Tom\n,,\n")
    dicts = [dict(zip(header.split(","), row, strict=True)) for row in rows]
    pq.write_table(pa.Table.from_pylist(dicts), tmp_path / "a.parquet")
    model = jl.load(trained)
    found = [model(given).to_pydict() for given in (tmp_path / "a.csv", tmp_path / "a.parquet", dicts)]
    assert found[0] == found[1] == found[2] and found[0]["sentence"] == ["Mia won.", "", "Tom lost."]
    assert found[0]["upset"][::2] == pytest.approx(model(dicts[::2])["upset"], abs=1e-6)


def test_a_moved_frozen_run_needs_nothing_else(command, folder, tmp_path, monkeypatch):
    source = shutil.copytree(folder, tmp_path / "source", ignore=shutil.ignore_patterns("run"))
    options = ["--encoder", source / "encoder", "--test", source / "test.jsonl", *OWN]
    options += ["--freeze", "--context", 0, "--steps", 5, "--json"]
    first = command("train", "narrative", "--train", source / "train.jsonl", *options, "--out", tmp_path / "run")
    assert "thresholds are chosen on training stories" in first.err
    again = command("train", "narrative", "--train", source / "train.jsonl", *options, "--out", tmp_path / "again")
    assert "running the frozen encoder" not in again.err and again.json["test"] == first.json["test"]
    shutil.rmtree(source)
    monkeypatch.setenv("JAGLINE_CACHE", str(tmp_path / "empty"))
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    scored = command("eval", moved, "--json")
    assert scored.json == first.json["test"] and "running the frozen encoder on 27 texts" in scored.err
    plain = write_rows(tmp_path / "plain.jsonl", [{"text": "Mia won. Then she lost.", "characters": ["Mia"]}])
    command("predict", moved, plain, "--out", tmp_path / "out.csv")
    assert [row["sentence"] for row in read_rows(tmp_path / "out.csv")] == ["Mia won.", "Then she lost."]
    assert "has custom labels" in command("eval", moved, plain, status=2).err


@pytest.mark.parametrize("edge_score", ["bilinear", "diagonal"])
def test_links_are_learnt_and_scored_on_a_fixed_sample(train, command, folder, tmp_path, edge_score):
    options = ["--task", "link", "--freeze", "--edge-score", edge_score, "--steps", 80, "--test", folder / "test.jsonl"]
    scores = train("link", *options, *QUICK).json["test"]
    # A diagonal score cannot tell an edge from its reverse, and with one character each false cnext is a reverse.
    for name, margin in ({"next": 0.2, "cnext": 0.2} if edge_score == "bilinear" else {"next": 0.05}).items():
        assert scores["relations"][name]["f1"] > scores["relations"][name]["always_edge_f1"] + margin
    assert command("eval", tmp_path / "link", "--json", "--batch-size", 3).json == scores
    error = command("predict", tmp_path / "link", folder / "test.jsonl", "--out", tmp_path / "out.csv", status=2).err
    assert "--init" in error


def test_init_keeps_all_but_the_head(train, tmp_path):
    train("link", "--task", "link", "--steps", 4, *QUICK)
    for name, frozen in (("tuned", ()), ("frozen", ("--freeze",))):
        train(name, *OWN, "--init", tmp_path / "link", "--steps", 1, "--lr", 1e-9, *frozen)
        before, after = weights(tmp_path / "link"), weights(tmp_path / name)
        assert {key.split(".")[0] for key in before.keys() ^ after.keys()} == {"heads"}
        for key in before.keys() & after.keys():
            torch.testing.assert_close(after[key], before[key])
    assert "leave --dim out" in train("wide", *OWN, "--init", tmp_path / "link", "--dim", 8, status=2).err


def test_cached_outputs_are_those_of_the_inherited_encoder(trained, train, command, folder, tmp_path):
    train("frozen", "--init", trained, "--freeze", "--steps", 1, "--lr", 1e-9)
    columns = []
    for run in (trained, tmp_path / "frozen"):
        command("predict", run, folder / "test.jsonl", "--out", tmp_path / "out.csv")
        columns.append([float(row["relieved"]) for row in read_rows(tmp_path / "out.csv")])
    assert columns[1] == pytest.approx(columns[0], abs=1e-4)


def test_sentiment_is_learnt_and_gives_each_node_one_class(train, command, folder, tmp_path):
    scores = train("run", "--task", "sentiment", "--freeze", "--steps", 30, *QUICK, "--test", folder / "test.jsonl")
    assert scores.json["test"]["accuracy"] > 0.9
    command("predict", tmp_path / "run", folder / "test.jsonl", "--out", tmp_path / "out.csv")
    for row in read_rows(tmp_path / "out.csv"):
        assert sum(float(row[label]) for label in LABELS["sentiment"]) == pytest.approx(1, abs=1e-5)
        assert sum(int(row[f"{label}_predicted"]) for label in LABELS["sentiment"]) == 1


def test_the_partitions_of_annotations_stay_apart(train, tmp_path):
    stories = {}
    for number, partition in enumerate(["train"] * 5 + ["dev"] * 4 + ["test"] * 2):
        answer = {"text": ["to win"]} | ({} if partition == "train" else {"reiss": ["indep"]})
        characters = {"Mia": {"app": True, "motiv": {"ann0": answer, "ann1": answer}, "emotion": {}}}
        lines = {line: {"text": f"Mia won {number}.", "characters": characters} for line in "12345"}
        stories[f"s{number}"] = {"partition": partition, "lines": lines}
    path = tmp_path / "annotations.json"
    path.write_text(json.dumps(stories))
    result = train(
        "run", "--task", "reiss", "--test", path, "--freeze", *QUICK, "--steps", 20, "--patience", 1, data=path
    )
    assert "of the 4 stories are held out" in result.err and "warning" not in result.err
    assert (result.json["test"]["rows"], result.json["test"]["f1"]) == (10, 1)
    result = train("link", "--task", "link", "--steps", 1, "--valid", path, data=path)
    assert "link on 5 stories" in result.err and "valid: the 4 stories of the dev partition" in result.err
    others = write_rows(tmp_path / "others.jsonl", made_up(3, 0))
    result = train("mixed", "--task", "link", "--steps", 1, "--patience", 1, "--train", others, data=path)
    assert "link on 8 stories" in result.err and "valid: the 4 stories of the dev partition" in result.err


def test_a_store_stands_for_its_files_and_a_run_resumes(train, command, folder, tmp_path):
    options = ["--schedule", "constant", "--warmup", 0, "--dim", 8]
    command("pack", "narrative", folder / "train.jsonl", *OWN, "--encoder", folder / "encoder", "--out", tmp_path / "s")
    train("raw", *OWN, *options, "--steps", 6)
    for steps in (3, 6):
        result = command(
            "train", "narrative", "--train", tmp_path / "s", *options, "--steps", steps, "--out", tmp_path / "p"
        )
    assert "resumed from step 3" in result.err
    torch.testing.assert_close(weights(tmp_path / "p"), weights(tmp_path / "raw"), rtol=0, atol=0)
    assert (
        "packed with task custom, not maslow" in train("other", "--task", "maslow", data=tmp_path / "s", status=2).err
    )
    assert train("link", "--task", "link", "--steps", 1, data=tmp_path / "s").json["steps"] == 1


def test_a_job_that_was_stopped_before_its_thresholds_is_not_scored_until_it_has_run_again(
    train, command, folder, tmp_path
):
    scoring = ("eval", tmp_path / "run", folder / "train.jsonl", "--json")
    train("run", *OWN, "--steps", 1)
    whole = command(*scoring).json
    (tmp_path / "run/thresholds.json").unlink()
    assert "run the same training command again" in command(*scoring, status=2).err
    train("run", *OWN, "--steps", 1)
    assert command(*scoring).json == whole


def test_stories_that_cannot_be_trained_on_are_refused_or_warned_of(train, folder, tmp_path):
    single = write_rows(tmp_path / "single.jsonl", made_up(1, 0))
    assert "too few stories" in train("a", *OWN, data=single, status=2).err
    assert "hides none" in train("b", "--task", "link", "--steps", 1, data=single, status=2).err
    assert "has its own labels" in train("c", "--task", "link", *OWN, status=2).err
    same = train("d", *OWN, "--steps", 1, "--valid", folder / "train.jsonl")
    assert "120 of the 120 validation stories are also training stories" in same.err


def test_a_newer_format_is_refused(trained, command, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    config = json.loads((run / "config.json").read_text())
    config["attached"]["setup"]["version"] += 1
    (run / "config.json").write_text(json.dumps(config))
    assert jl.Run(run).finished and "upgrade jagline" in command("eval", run, status=2).err


@pytest.mark.long
def test_verify_passes_where_whole_slices_and_steps_have_nothing_to_hide(command, folder, tmp_path):
    rows = [row for row in made_up(24, 0) if row["line"] == 1 or row["story"] in ("0-1", "0-2")]
    options = ["--encoder", folder / "encoder", "--task", "link", "--batch-size", 8, "--dim", 8, "--json"]
    assert command("verify", "narrative", "--train", write_rows(tmp_path / "t.jsonl", rows), *options).json["ok"]
