"""Writes the samples of `bertsum` and `narrative` runs with their defaults, which can be resumed, and of their exports.

PYTHONPATH=tests/support python tests/compatibility/text_sample.py NEW.tar.xz
"""

import contextlib
import json
import random
import sys
import tarfile
import tempfile
from pathlib import Path

import jagline as jl

OPTIONS = {"bertsum": {}, "narrative": {"labels": "glad,sad", "dim": 4}}
WORDS = ["rain", "port", "boat", "tide", "crew", "dawn", "gale", "rope", "sail"]


def train(recipe, steps):
    files = {"train": f"{recipe}.jsonl", "valid": f"{recipe}.jsonl", "encoder": "encoder", "out": recipe}
    return jl.train(recipe, **files, **OPTIONS[recipe], steps=steps, device="cpu")


def write_rows():
    rng = random.Random(0)
    texts = [[" ".join(rng.choices(WORDS, k=7)).capitalize() + "." for _ in range(4)] for _ in range(8)]
    nodes = [
        {"story": story, "sentence": sentence, "character": "Mia", "labels": ["glad" if "sail" in sentence else "sad"]}
        for story, text in enumerate(texts)
        for sentence in text
    ]
    documents = [{"text": " ".join(text), "summary": " ".join(rng.sample(text, 2))} for text in texts]
    for recipe, rows in (("bertsum", documents), ("narrative", nodes)):
        Path(f"{recipe}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    from format_samples import _forget_this_machine, _without_owner
    from tiny_encoders import tiny_encoder

    with tarfile.open(sys.argv[1], "x:xz") as archive, tempfile.TemporaryDirectory() as scratch:
        with contextlib.chdir(scratch):
            write_rows()
            tiny_encoder("encoder", words=WORDS)
            for name in OPTIONS:
                jl.export(train(name, 3), f"{name}-export")
            predicted = {name: jl.load(name).predict(f"{name}.jsonl").to_pydict() for name in OPTIONS}
            Path("expected.json").write_text(json.dumps(predicted))
            _forget_this_machine(Path())
        archive.add(scratch, ".", filter=_without_owner)
