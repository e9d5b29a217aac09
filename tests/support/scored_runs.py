"""A tiny run of each recipe, with awkward rows to score and the same rows as a file."""

import csv
import json
import random
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_encoders import tiny_encoder

from jagline.cli import main

NAN = float("nan")
WORDS = ["harbour", "boat", "rope", "wind", "gull", "tide", "mayor", "budget", "vote", "plan", "mia", "tom", "won"]


class Case(NamedTuple):
    run: Path
    rows: list  # as a program holds them
    file: Path  # as a file spells them
    labelled: list


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def train(recipe, data, out, *options, steps=8):
    assert main(list(map(str, ["train", recipe, "--train", data, "--out", out, "--steps", steps, *options]))) == 0
    shake(out / "model.safetensors")
    return out


def shake(path):
    """A few steps leave many weights near zero, where a wrong formula would give nearly the right numbers."""
    generator, weights = torch.Generator().manual_seed(0), load_file(path)
    for name, tensor in weights.items():
        if tensor.is_floating_point() and "running_" not in name:
            deviation = 0.3 if tensor.ndim < 2 or tensor[0].numel() < 32 else 0.3 / tensor[0].numel() ** 0.5
            weights[name] = tensor + deviation * torch.randn(tensor.shape, generator=generator)
    _replace_weights(path, weights)


def with_weights(run, out, value):
    """A copy of the run, whose every weight has this value."""
    weights = load_file(path := shutil.copytree(run, out) / "model.safetensors")
    _replace_weights(
        path, {name: each.fill_(value) if each.is_floating_point() else each for name, each in weights.items()}
    )
    return out


def _replace_weights(path, weights):
    path.unlink()
    save_file(weights, path)
    summary = json.loads((summary_path := path.with_name("summary.json")).read_text())
    summary.pop("checksum", None)
    summary_path.write_text(json.dumps(summary))


def sentence(rng, words=None):
    return " ".join(rng.choices(WORDS, k=words or rng.randint(5, 9))).capitalize() + "."


def ctr(folder, *options, tags=True):
    rng = random.Random(0)
    labelled = [
        {"user_id": str(user := rng.randrange(12)), "city": rng.choice(["Oslo", "Málaga", "Springfield West"])}
        | {"price": rng.choice([0.1, 0.7, 2.5, 40]), "label": (user + (rng.random() < 0.1)) % 2}
        | ({"tags": rng.sample("abcde", rng.randrange(4))} if tags else {})
        for _ in range(200)
    ]
    data = write_jsonl(folder / "train.jsonl", labelled)
    run = train("ctr", data, folder / "run", "--test", data, "--hidden", 8, "--dim", 4, "--lr", 0.2, *options)
    rows = [
        {"id": "a", "user_id": 3, "city": "Oslo", "price": np.float32(0.7), "tags": "a|e|a"},
        {"id": "b", "user_id": 4.0, "city": None, "price": NAN, "tags": []},
        {"id": "c", "user_id": np.int64(5), "city": "Málaga", "price": "2.5", "tags": ("b", "new")},
        {"id": "d", "user_id": "nobody", "city": " Springfield West", "unused": {"deep": 1}},
        {"id": "e", "user_id": NAN, "price": 1e9},
    ]
    cells = [["id", "user_id", "city", "price", "tags"], ["a", 3, "Oslo", 0.7, "a|e|a"], ["b", 4, "", "", ""]]
    cells += [["c", 5, "Málaga", 2.5, "b|new"], ["d", "nobody", "Springfield West", "", ""], ["e", "", "", 1e9, ""]]
    return Case(run, rows, write_csv(folder / "rows.csv", cells), labelled)


def din(folder, *options, categories=True):
    rng = random.Random(0)
    lines = (f"u{user} " + " ".join(map(str, rng.sample(range(user % 3, 60, 3), 6))) for user in range(40))
    (folder / "log.txt").write_text("\n".join(lines))
    (folder / "items.json").write_text(
        json.dumps({item: [f"c{item % 3}", f"d{item % 4}"][: item % 3] for item in range(60)})
    )
    small = ["--dim", 4, "--hidden", 8, "--attention-hidden", 8, "--lr", 0.05]
    items = ["--items", folder / "items.json"] * categories
    run = train("din", folder / "log.txt", folder / "run", "--test", folder / "log.txt", *small, *items, *options)
    rows = [
        {"history": "3 6 9", "item": 12},
        {"history": np.array([4.0, 999.0]), "item": 7.0},
        {"history": [], "item": "5"},
        {"history": None, "item": "new", "category": "c1|d2"},
        {"history": list(range(50)), "item": np.int32(8), "category": NAN},
        {"item": 1000},
    ]
    cells = [["history", "item", "category"], ["3 6 9", 12, ""], ["4 999", 7, ""], ["", 5, ""], ["", "new", "c1|d2"]]
    cells += [[" ".join(map(str, range(50))), 8, ""], ["", 1000, ""]]
    labelled = [{"user": row // 2, "history": [row, row + 3], "item": row + 6, "label": row % 2} for row in range(20)]
    return Case(run, rows, write_csv(folder / "rows.csv", cells), labelled)


def sasrec(folder, *options):
    """Its predictions are lists of items, so it is not among `MAKERS`."""
    rng = random.Random(0)
    histories = [rng.sample(range(30), rng.randint(4, 12)) for _ in range(40)]
    events = [[f"u{user}", f"i{item}", day] for user, items in enumerate(histories) for day, item in enumerate(items)]
    data = write_csv(folder / "log.csv", [["user", "item", "time"], *events])
    run = train("sasrec", data, folder / "run", "--dim", 8, "--layers", 1, "--batch-size", 16, *options, steps=3)
    rows = [{"history": "i3 i6 i9"}, {"history": "i4 new"}, {"history": []}]
    return Case(run, rows, write_csv(folder / "rows.csv", [["history"], ["i3 i6 i9"], ["i4 new"], [""]]), None)


def bertsum(folder, *options, kind="bert"):
    rng = random.Random(0)
    documents = [[sentence(rng) for _ in range(5)] for _ in range(16)]
    labelled = [{"text": " ".join(lines), "summary": rng.choice(lines)} for lines in documents]
    data, encoder = write_jsonl(folder / "train.jsonl", labelled), tiny_encoder(folder / "encoder", kind, WORDS)
    small = ["--encoder", encoder, "--max-tokens", 48, "--windows", "--batch-size", 4]
    run = train("bertsum", data, folder / "run", "--test", data, *small, *options, steps=3)
    texts = [" ".join(sentence(rng) for _ in range(count)) for count in (4, 1, 30)]
    rows = [{"id": 7.0, "text": texts[0]}, {"text": texts[1]}, {"text": None}, {"id": "x", "text": texts[2]}, {"id": 9}]
    cells = [["id", "text"], [7, texts[0]], ["2", texts[1]], ["3", ""], ["x", texts[2]], [9, ""]]
    return Case(run, rows, write_csv(folder / "rows.csv", cells), labelled)


def texts(folder, *options):
    rng = random.Random(0)
    labelled = [{"text": (text := sentence(rng)), "label": "sea" if "boat" in text else "town"} for _ in range(60)]
    data = write_jsonl(folder / "train.jsonl", labelled)
    run = train("classify", data, folder / "run", "--test", data, "--dim", 8, "--lr", 0.05, *options)
    long = sentence(rng, 70)
    rows = [{"id": 1, "text": "Boat"}, {"id": 2, "text": long}, {"id": 3, "text": NAN}, {"id": 4.0}]
    rows.append({"id": 5, "text": 'Zebra, "mayor"!\nrope'})
    cells = [["id", "text"], [1, "Boat"], [2, long], [3, ""], [4, ""], [5, rows[-1]["text"]]]
    return Case(run, rows, write_csv(folder / "rows.csv", cells), labelled)


def images(folder, *options):
    pixels = np.random.default_rng(0).integers(256, size=(36, 3, 8, 8), dtype=np.uint8)
    names = [f"pixel{number}" for number in range(pixels[0].size)]
    cells = [["label", *names], *([number % 3, *image.ravel()] for number, image in enumerate(pixels[6:]))]
    data = write_csv(folder / "train.csv", cells)
    run = train("classify", data, folder / "run", "--test", data, *(options or ["--model", "mnist"]), steps=3)
    last = pixels.transpose(0, 2, 3, 1)
    Image.fromarray(last[5]).save(folder / "five.png")
    given = [pixels[0], last[1], last[2] / 255, pixels[3].ravel().tolist(), Image.fromarray(last[4])]
    rows = [{"image": image} for image in (*given, (folder / "five.png").read_bytes())]
    labelled = [{"image": image, "label": number % 3} for number, image in enumerate(pixels[6:])]
    return Case(run, rows, write_csv(folder / "rows.csv", [names, *pixels[:6].reshape(6, -1)]), labelled)


def narrative(folder, *options, kind="bert"):
    rng = random.Random(0)
    labelled = [
        {"story": story, "line": line, "sentence": rng.choice(["", "Then ", "But "]) + sentence(rng)}
        | {"character": rng.choice(["Mia", "Tom"]), "labels": rng.sample(["glad", "upset"], rng.randrange(3))}
        for story in range(12)
        for line in range(1, 5)
    ]
    data, encoder = write_jsonl(folder / "train.jsonl", labelled), tiny_encoder(folder / "encoder", kind, WORDS)
    task = [] if "--task" in options else ["--labels", "glad,upset"]
    run = train("narrative", data, folder / "run", "--encoder", encoder, "--dim", 8, *task, *options, steps=3)
    rows = [
        {"story": 1.0, "line": 1, "sentence": "Mia won.", "character": "Mia"},
        {"story": "alone", "line": 1, "sentence": "Zebra.", "character": None},
        {"story": 1, "line": 2.0, "sentence": "Then Tom won the vote.", "character": "Tom"},
        {"story": "1", "line": 3, "sentence": "But the wind won."},
    ]
    cells = [["story", "line", "sentence", "character"], [1, 1, "Mia won.", "Mia"], ["alone", 1, "Zebra.", ""]]
    cells += [[1, 2, "Then Tom won the vote.", "Tom"], [1, 3, "But the wind won.", ""]]
    return Case(run, rows, write_csv(folder / "rows.csv", cells), labelled)


MAKERS = {maker.__name__: maker for maker in (ctr, din, bertsum, texts, images, narrative)}


def assert_same(found, wanted, tolerance=1e-6):
    assert found.columns == wanted.columns
    for name in wanted.columns:
        if wanted[name].dtype.kind == "f":
            assert found[name] == pytest.approx(wanted[name], abs=tolerance), name
        elif name != "weights":
            assert found.to_pydict()[name] == wanted.to_pydict()[name], name


def flat(scores):
    """What `eval` gives, without the dict in it, which `pytest.approx` refuses."""
    unknown = {f"unknown {name}": share for name, share in scores.get("unknown", {}).items()}
    return {name: value for name, value in scores.items() if name != "unknown"} | unknown


def onnx_outputs(folder, feed):
    """Through onnxruntime alone, which must agree with the description on every name, type and axis."""
    import onnxruntime

    description = json.loads((folder / "export.json").read_text())
    session = onnxruntime.InferenceSession(folder / description["model"], providers=["CPUExecutionProvider"])
    for found, ports in (
        (session.get_inputs(), description["inputs"]),
        (session.get_outputs(), description["outputs"]),
    ):
        types = (port["type"].removesuffix("32").replace("float64", "double") for port in ports)
        wanted = [(port["name"], f"tensor({kind})", port["shape"]) for port, kind in zip(ports, types, strict=True)]
        assert [(each.name, each.type, each.shape) for each in found] == wanted
    return dict(zip((port["name"] for port in description["outputs"]), session.run(None, feed), strict=True))
