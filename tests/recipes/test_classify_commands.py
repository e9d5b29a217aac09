import csv
import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import feather

import jagline as jl
from jagline.pipeline._packing import prepare
from jagline.recipes import Data
from jagline.recipes.classify import recipe
from jagline.remote._cache import Cache


def write_bars(path, rows, *, seed=0, labelled=True):
    """Noisy images of a lying or a standing bar, sorted by label."""
    images, labels = np.random.default_rng(seed).integers(60, 120, (rows, 8, 8)), np.arange(rows) * 2 // rows
    images[labels == 0, 3:5, 1:7] = images[labels == 1, 1:7, 3:5] = 255
    np.savetxt(path, np.column_stack([images.reshape(rows, -1), *[labels] * labelled]), "%d", ",")
    return images.astype(np.uint8), labels


def write_reviews(path, rows, seed=0):
    generator = np.random.default_rng(seed)
    with path.open("w", newline="") as file:
        (writer := csv.writer(file)).writerow(["id", "review", "label"])
        for row in range(rows):
            words = [*generator.choice(["the", "film,", "was", "long"], row % 5), ["dull", "fine"][row % 2]]
            writer.writerow([f"r{row}", " ".join(generator.permutation(words)), ["Thumbs down", "up"][row % 2]])


def read(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_images_from_a_raw_file_to_a_moved_run(command, tmp_path):
    write_bars("train.csv", 20)
    images, labels = write_bars("test.csv", 10, seed=1)
    write_bars("new.csv", 10, seed=1, labelled=False)
    result = command("train", "classify", "--train", "train.csv", "--test", "test.csv", "--out", "run", "--json")
    assert "held out" in result.err and "model mnist, augmentation warp" in result.err
    shutil.move("run", "moved")
    (tmp_path / "train.csv").unlink()
    Cache().clear()
    scores = command("eval", "moved", "--json").json
    assert scores == result.json["test"] == command("eval", "moved", "test.csv", "--json").json
    assert (scores["rows"], scores["accuracy"], scores["baseline_accuracy"]) == (10, 1, 0.5)
    assert scores["mean_score"] == pytest.approx(np.exp(-scores["logloss"]), abs=0.05)

    for source in ("new.csv", "test.csv"):
        command("predict", "moved", source, "--out", "out.csv")
        rows = read(tmp_path / "out.csv")
        assert list(rows[0]) == ["label", "score"] and [int(row["label"]) for row in rows] == labels.tolist()
        assert -np.log([float(row["score"]) for row in rows]).mean() == pytest.approx(scores["logloss"], abs=1e-6)
    Image.fromarray(images[-1]).resize((40, 40)).convert("RGB").save("photo.jpg")
    command("predict", "moved", "photo.jpg", "--out", "out.csv")
    assert [(row["id"], row["label"]) for row in read(tmp_path / "out.csv")] == [("photo.jpg", "1")]


def test_statistics_come_from_the_training_rows(tmp_path):
    write_bars("train.csv", 40)
    setup = prepare(recipe, Data(train=["train.csv"], hold_out=True), recipe.Options())
    pixels = jl.take(setup.train, range(len(setup.train)))["image"].numpy()
    saved = json.loads(setup.files["classify.json"].read_text())
    assert len(setup.train) + len(setup.valid) == 40 > len(setup.train)
    assert saved["mean"] + saved["deviation"] == pytest.approx([pixels.mean(), pixels.std()], abs=1e-5)


def test_stores_resume_and_init(command, tmp_path):
    write_bars("train.csv", 30)
    command("pack", "classify", "train.csv", "--out", "store")
    how = ("train", "classify", "--model", "resnet32", "--batch-size", 4, "--schedule", "constant", "--warmup", 0)
    command(*how, "--train", "train.csv", "--steps", 2, "--out", "raw")
    command(*how, "--train", "store", "--steps", 1, "--out", "run")
    assert "resumed from step 1" in command(*how, "--train", "store", "--steps", 2, "--out", "run").err
    assert (tmp_path / "raw/model.safetensors").read_bytes() == (tmp_path / "run/model.safetensors").read_bytes()

    again = command("train", "classify", "--train", "store", "--init", "run", "--steps", 1, "--out", "next")
    assert "model resnet32" in again.err
    command("pack", "classify", "train.csv", "--size", 4, "--out", "small")
    assert "--like" in command("eval", "run", "small", status=2).err
    command("pack", "classify", "train.csv", "--like", "small", "--out", "alike")
    assert jl.Store("alike").fingerprint == jl.Store("small").fingerprint


def test_texts_are_learnt_and_predicted_from_tables_or_lines(command, tmp_path):
    write_reviews(tmp_path / "train.csv", 60)
    write_reviews(tmp_path / "test.csv", 10, seed=1)
    how = ("train", "classify", "--train", "train.csv", "--out", "run")
    assert "cannot read text" in command(*how, "--model", "vgg16", status=2).err
    assert (
        command(*how, "--test", "test.csv", "--dim", 16, "--lr", 0.03, "--steps", 15, "--json").json["test"]["accuracy"]
        == 1
    )

    command("predict", "run", "test.csv", "--out", "out.csv")
    assert [row["id"] for row in read(tmp_path / "out.csv")] == [f"r{row}" for row in range(10)]
    for name, content in (("new.txt", "dull, long film\nfine, unheard of\n"), ("new.csv", "dull\nfine\n")):
        (tmp_path / name).write_text(content)
        command("predict", "run", name, "--out", "out.csv")
        assert [row["label"] for row in read(tmp_path / "out.csv")] == ["Thumbs down", "up"]

    (tmp_path / "odd.csv").write_text("LABEL;REVIEW\nUP;fine\nsideways;long\n")
    assert "odd.csv, line 3: the label 'sideways'" in command("eval", "run", "odd.csv", status=2).err
    assert command("eval", "run", "odd.csv", "--skip-bad-rows", "--json").json["rows"] == 1


@pytest.mark.parametrize("kind", ["image", "words"])
def test_copies_of_a_row_are_held_out_together_but_a_common_value_is_divided(kind, tmp_path):
    numbers = [*range(200)] * 3 + [0] * 100
    lines = [f"{'7,' * 15}{number}" if kind == "image" else f"about {number}" for number in numbers]
    header = ",".join(f"pixel{place}" for place in range(16)) if kind == "image" else "text"
    rows = [f"{line},{number % 2}" for line, number in zip(lines, numbers, strict=True)]
    (tmp_path / "rows.csv").write_text("\n".join([f"{header},label", *rows]))
    prepared = prepare(recipe, Data(train=["rows.csv"], hold_out=True), recipe.Options())
    train, valid = ({str(side[row][kind]) for row in range(len(side))} for side in (prepared.train, prepared.valid))
    assert len(train | valid) == 200 and len(valid) > 10 and len(train & valid) == 1


def test_a_folder_with_both_splits_is_pointed_out(command, tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("train", "test"):
        write_bars(f"data/{name}.csv", 22)
    assert "seems to hold test data too" in command("pack", "classify", "data", "--out", "store").err


def test_every_notice_comes_again_from_a_warm_cache(command, tmp_path):
    for number in range(8):
        path = tmp_path / "photos" / ("train" if number < 6 else "test") / ("leaf", "stone")[number % 2]
        path.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 30 * number).save(path / f"{number}.png")
    (tmp_path / "photos/notes.txt").write_text("taken in May")
    (tmp_path / "photos/train/leaf/broken.png").write_bytes(b"")
    how = ("train", "classify", "--train", "photos", "--skip-bad-rows", "--steps", 1, "--out")
    cold, warm = command(*how, "first").err, command(*how, "second").err
    assert "packing" in cold and "packing" not in warm
    for notice in ("seems to hold test data too", "not images were passed over: 1", "skipped 1 bad row"):
        assert cold.count(notice) == warm.count(notice) == 1


def test_scoring_checks_the_columns_against_those_of_training(command, tmp_path):
    rows = [{"title": "so", "body": word, "shop": "a", "mood": word[0]} for word in ("dull", "fine") * 4]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "b.jsonl").write_text(json.dumps(rows[0] | {"remark": "late"}))
    how = ("--text-column", "title,body", "--label", "mood", "--dim", 4, "--steps", 1, "--out", "run")
    trained = command("train", "classify", "--train", "a.jsonl", "b.jsonl", *how)
    assert "b.jsonl has columns that a.jsonl lacks: 'remark'; they are not read" in trained.err
    strict = jl.load("run", strict=True)
    assert len(strict(rows[0] | {"id": 7, "remark": ""})) == 1
    with pytest.raises(jl.JaglineError, match="does not know: 'bdoy'"):
        strict({"title": "so", "body": "", "bdoy": "fine"})
    lenient = jl.load("run")
    with pytest.warns(UserWarning, match="lacks 'body'") as warned:
        assert lenient({"title": "so"}) == lenient({"title": "so"}) == lenient({"title": "so", "body": ""})
    assert len(warned) == 1
    (tmp_path / "c.csv").write_text("title,shop\nso,a\n")
    for _ in ("cold", "warm"):
        assert command("predict", "run", "c.csv", "--out", "out.csv", "--allow-missing").err.count("lacks 'body'") == 1
    assert "--allow-missing" in command("predict", "run", "c.csv", "--out", "out.csv", status=2).err
    with pytest.raises(jl.JaglineError, match="lacks 'body'.*leave out --strict"):
        strict({"title": "so"})


def test_a_file_without_a_header_by_names_or_by_positions(command, tmp_path):
    (tmp_path / "bare.csv").write_text("\n".join(["да,чудно,тут", "нет,ужасно,там", "да,чудно,там"] * 3), "cp1251")
    how = ("train", "classify", "--train", "bare.csv", "--encoding", "cp1251", "--dim", 8, "--lr", 0.05, "--steps", 20)
    command(*how, "--columns", "label,text,place", "--out", "named")
    command(*how, "--label", "column_1", "--text-column", "column_2", "--out", "placed")
    assert (tmp_path / "named/model.safetensors").read_bytes() == (tmp_path / "placed/model.safetensors").read_bytes()
    (tmp_path / "gap.csv").write_text("\n".join(["да,чудно,тут", ",,", "нет,ужасно,там", ",,"]), "cp1251")
    for run in ("named", "placed"):
        first, _, last = jl.load(run, encoding="cp1251")("gap.csv")["label"]
        assert (first, last) == ("да", "нет")
    (tmp_path / "lines.txt").write_text("\n".join(["чудно, чудно", "ужасно"]))
    feather.write_feather(pa.table({"text": ["чудно", "ужасно"]}), "texts.arrow")
    named = jl.load("named")
    assert named("lines.txt")["label"].tolist() == named("texts.arrow")["label"].tolist() == ["да", "нет"]
    with pytest.warns(UserWarning, match="lacks 'text'; 'txet' is read in its place"):
        assert named({"txet": "ужасно"})[0]["label"] == "нет"


def test_the_real_test_images(command, real_data):
    command("pack", "classify", real_data / "mnist/t10k-images-idx3-ubyte.gz", "--out", "store")
    store = jl.Store("store")
    assert (len(store), store.schema["image"]) == (10_000, "uint8[1, 28, 28]")


@pytest.mark.parametrize("slip", ["Town", "town.", "\uff54own", "town"])
def test_a_label_in_two_spellings_is_said(command, tmp_path, slip):
    (path := tmp_path / "a.csv").write_text(f"text,label\nA boat.,sea\nThe mayor.,town\nA vote.,{slip}\n")
    said = command("pack", "classify", path, "--out", tmp_path / "store").err
    assert ("are two classes; if they are one" in said) == (slip != "town")
