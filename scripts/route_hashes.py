"""Print a hash of each recipe's encoded rows and scores, through every way in.

    python scripts/route_hashes.py > before.txt    # then again after a change, and compare
    python scripts/route_hashes.py ctr din --no-export    # only the variants whose names start so, and without ONNX

A change that is meant to keep every result must leave every line as it is. Each line also has the sum of the floats,
which tells a change in rounding from a real one. Only names from the manual are used, so it runs on any release.
"""

import argparse
import contextlib
import csv
import io
import json
import os
import random
import string
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

import jagline as jl
from jagline.cli import main as jagline
from jagline.features import Features

WORDS = ["harbour", "boat", "rope", "wind", "gull", "tide", "mayor", "budget", "vote", "plan", "mia", "tom", "won"]
SMALL_CTR = "--hidden 8 --dim 4 --lr 0.2"
Rows = list[dict[str, Any]]


class Variant(NamedTuple):
    recipe: str
    train: Path
    rows: Rows  # to score
    reading: dict[str, str] = {}  # noqa: RUF012 - input options, for `pack`, `train` and `Features.fit`
    model: str = ""  # further flags of `train`
    raw: bool = False  # whether it has a raw export


def cell(value: Any) -> Any:
    return "|".join(map(str, value)) if isinstance(value, list) else value


def write_csv(path: str, rows: Rows) -> Path:
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([list(rows[0]), *([*map(cell, row.values())] for row in rows)])
    return Path(path)


def clicks(count: int, seed: int) -> Rows:
    """Every kind of column. Another seed has some ids that the first lacks."""
    rng = random.Random(seed)
    return [
        {
            "id": f"r{number}",
            "user_id": (user := rng.randrange(20 + seed)),
            "item": f"i{rng.randrange(15 + seed)}",
            "city": rng.choice(["Oslo", "Málaga", "Springfield West", None]),
            "zip": rng.choice(["007", "0420", "9000"]),
            "price": rng.choice([round(rng.lognormvariate(0, 1), 3)] * 5 + [None]),
            "visits": int(rng.expovariate(0.03)),
            "member": rng.random() < 0.4,
            "tags": rng.sample("abcde" + "z" * seed, rng.randrange(4)),
            "slots": [*rng.sample(range(1, 9), rng.randint(1, 3)), 0, 0, 0][:4],
            "seen": [f"i{rng.randrange(15 + seed)}" for _ in range(rng.randrange(6))],
            "place": [round(rng.gauss(0, 1), 4) for _ in range(3)],
            "timestamp": 1_700_000_000 + 3_700 * (number + 400 * seed),
            "weight": rng.choice([0.5, 1.0, 2.0]),
            "click": (user + (rng.random() < 0.1)) % 2,
            "buy": int(rng.random() < 0.3),
        }
        for number in range(count)
    ]


def ctr(columns: str, reading: dict[str, str], *, raw: bool = True) -> Variant:
    train, rows = ([{name: row[name] for name in columns.split()} for row in clicks(*of)] for of in ((300, 0), (24, 1)))
    return Variant("ctr", write_csv("train.csv", train), rows, reading, SMALL_CTR, raw)


def libsvm() -> Variant:
    rng = random.Random(0)
    entries = (sorted(rng.sample(range(1, 40), rng.randint(1, 5))) for _ in range(224))
    lines = [f"{row[0] % 2} " + " ".join(f"{key}:{rng.choice([1, 0.5, 3])}" for key in row) for row in entries]
    Path("train.txt").write_text("\n".join(lines[:200]))
    return Variant("ctr", Path("train.txt"), [{"line": line} for line in lines[200:]], model=SMALL_CTR)


def histories(recipe: str, model: str) -> Variant:
    rng = random.Random(0)
    log = [
        {"user": f"u{user}", "item": item, "timestamp": 1_700_000_000 + rng.randrange(20) * 86_400}
        for user in range(40)
        for item in rng.sample(range(1 + user % 3, 60, 3), rng.randint(4, 10))
    ]
    Path("items.json").write_text(
        json.dumps({item: [f"c{item % 3}", f"d{item % 4}"][: item % 3] for item in range(60)})
    )
    rows: Rows = [{"history": rng.sample(range(1, 64), 1 + number % 7)} for number in range(24)]
    if recipe == "din":
        rows = [row | {"item": rng.randint(1, 63), "label": number % 2} for number, row in enumerate(rows)]
    return Variant(recipe, write_csv("train.csv", log), rows, {"items": "items.json"}, model, raw=recipe == "din")


def sentence(rng: random.Random) -> str:
    return " ".join(rng.choices(WORDS, k=rng.randint(5, 9))).capitalize() + "."


def tiny_bert() -> str:
    import torch
    import transformers

    letters = string.ascii_lowercase + string.punctuation
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{each}" for each in letters), *WORDS]
    vocab = {token: number for number, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocab, model_max_length=128).save_pretrained("encoder")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(vocab_size=len(vocab), **sizes)).save_pretrained("encoder")
    return "encoder"


def bertsum() -> Variant:
    rng = random.Random(0)
    documents = [[sentence(rng) for _ in range(rng.randint(3, 9))] for _ in range(22)]
    rows = [{"id": f"d{n}", "text": " ".join(lines), "summary": rng.choice(lines)} for n, lines in enumerate(documents)]
    reading = {"encoder": tiny_bert(), "max_tokens": "48", "windows": ""}
    return Variant("bertsum", write_csv("train.csv", rows[:16]), rows[16:], reading, "--batch-size 4")


def narrative() -> Variant:
    rng = random.Random(0)
    rows = [
        {"story": story, "line": line, "sentence": rng.choice(["", "Then ", "But "]) + sentence(rng)}
        | {"character": rng.choice(["Mia", "Tom"]), "labels": rng.sample(["glad", "upset"], rng.randrange(3))}
        for story in range(15)
        for line in range(1, 5)
    ]
    reading = {"encoder": tiny_bert(), "labels": "glad,upset"}
    return Variant("narrative", write_csv("train.csv", rows[:48]), rows[48:], reading, "--dim 8")


def texts() -> Variant:
    rng = random.Random(0)
    lines = [sentence(rng) for _ in range(72)]
    rows = [{"id": n, "text": text, "label": "sea" if "boat" in text else "town"} for n, text in enumerate(lines)]
    return Variant("classify", write_csv("train.csv", rows[:60]), rows[60:], model="--dim 8 --lr 0.05")


def images() -> Variant:
    pixels = np.random.default_rng(0).integers(256, size=(36, 64)).tolist()
    rows = [{"label": n % 3} | {f"pixel{i}": value for i, value in enumerate(row)} for n, row in enumerate(pixels)]
    return Variant("classify", write_csv("train.csv", rows[:30]), rows[30:])


VARIANTS: dict[str, Callable[[], Variant]] = {
    "ctr, every kind": partial(
        ctr,
        "id user_id item city zip price visits member tags slots seen place timestamp click",
        {"history": "seen:item"},
    ),
    "ctr, several labels": partial(
        ctr, "user_id city price weight click buy", {"label": "click,buy", "weight": "weight", "group": "user_id"}
    ),
    "ctr, hashed": partial(ctr, "user_id city price tags click", {"hash_buckets": "64"}, raw=False),
    "ctr, libsvm": libsvm,
    "din": partial(histories, "din", "--dim 4 --hidden 8 --attention-hidden 8 --lr 0.05"),
    "sasrec": partial(histories, "sasrec", "--dim 8 --layers 1 --batch-size 16"),
    "bertsum": bertsum,
    "narrative": narrative,
    "classify, texts": texts,
    "classify, images": images,
}


def command(*arguments: Any) -> str:
    """Run jagline, and return what it prints."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as errors:
        if jagline(list(map(str, arguments))):
            raise RuntimeError(errors.getvalue().strip().rpartition("\n")[2])
    return out.getvalue()


def stored(store: Any) -> dict[str, list]:
    return pa.Table.from_batches(store.batches()).to_pydict()


def predicted(model: str, path: Path) -> dict[str, list]:
    command("predict", model, path, "--out", out := f"{model}-{path.suffix[1:]}.parquet")
    return pq.read_table(out).to_pydict()


def raw_scores(rows: Rows) -> list[np.ndarray]:
    """Through onnxruntime alone, with the rows spelt as the manual says."""
    import onnxruntime

    jl.export("run", "raw", raw=True)
    session, feed = onnxruntime.InferenceSession("raw/model.onnx"), {}
    for port in session.get_inputs():
        values = [row[port.name] for row in rows]
        if port.type != "tensor(string)":
            feed[port.name] = np.array(values, np.float64)
        else:
            cells = ("" if value is None else str(cell(value)) for value in values)
            feed[port.name] = np.array([text.replace("|", " ") if port.name == "history" else text for text in cells])
    return session.run(None, feed)


def routes(variant: Variant, *, export: bool) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Each route's name, and the function that takes it. Later routes use the files of earlier ones."""
    recipe, train, rows = variant.recipe, variant.train, variant.rows
    flags = [part for name, value in variant.reading.items() for part in (f"--{name.replace('_', '-')}", value) if part]
    if "line" in rows[0] and recipe == "ctr":
        Path("rows.txt").write_text("\n".join(row["line"] for row in rows))
        files = {"text": Path("rows.txt")}
    else:
        spaced = [row | {"history": " ".join(map(str, row["history"]))} if "history" in row else row for row in rows]
        pq.write_table(pa.Table.from_pylist(rows), "rows.parquet")
        files = {"csv": write_csv("rows.csv", spaced), "parquet": Path("rows.parquet")}
    text, load = next(iter(files.values())), cache(jl.load)

    def packed(path: Path, out: str, *options: str) -> dict[str, list]:
        command("pack", recipe, path, "--out", out, *options)
        return stored(jl.Store(out))

    def trained() -> Any:
        small = f"--steps 6 --exact --device cpu {variant.model}".split()
        command("train", recipe, "--train", train, "--out", "run", *flags, *small)
        return load("run").module.state_dict()

    def scoring(model: str) -> Iterator[tuple[str, Callable[[], Any]]]:
        for call in ("first", "later"):
            yield f"{model}: dicts, {call} call", lambda: load(model).predict(rows).to_pydict()
        yield f"{model}: one dict", lambda: load(model).predict(rows[1]).to_pydict()
        yield f"{model}: frame", lambda: load(model).predict(pd.DataFrame(rows)).to_pydict()
        yield f"{model}: path", lambda: load(model).predict(text).to_pydict()
        yield f"{model}: inputs", lambda: load(model).inputs(rows)
        for kind, path in files.items():
            yield f"{model}: predict {kind}", partial(predicted, model, path)
        yield (
            f"{model}: eval",
            lambda: json.loads(command("eval", model, train if recipe == "sasrec" else text, "--json")),
        )

    yield "pack", partial(packed, train, "store", *flags)
    if recipe == "ctr":
        for kind, path in files.items():
            yield f"pack --like, {kind}", partial(packed, path, f"store-{kind}", "--like", "store")
        options = {name: int(value) if value.isdigit() else value for name, value in variant.reading.items()}
        features = cache(partial(Features.fit, train, **options))
        yield "Features.encode, training file", lambda: stored(features().encode(train))
        yield "Features.encode, dicts", lambda: stored(features().encode(rows))
        yield "Features.batch, dicts", lambda: features().batch(rows)
    yield "weights", trained
    yield from scoring("run")
    if export:
        yield "export: ports", lambda: [port["name"] for port in jl.export("run", "export")["inputs"]]
        yield from scoring("export")
    if export and variant.raw:
        yield "raw: onnxruntime", partial(raw_scores, rows)
        yield "raw: dicts", lambda: load("raw").predict(rows).to_pydict()


def plain(value: Any, floats: list[float]) -> Any:
    """`value` as JSON, with its floats also added to `floats`."""
    if isinstance(value, jl.Ragged):
        value = [value.values, value.offsets]
    if isinstance(value, Mapping):
        return {name: plain(value[name], floats) for name in sorted(value)}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, (list, tuple)):
        return [plain(each, floats) for each in value]
    if isinstance(value, float):
        floats.append(value)
    return value.hex() if isinstance(value, bytes) else value


def digest(route: Callable[[], Any]) -> str:
    floats: list[float] = []
    try:
        text = json.dumps(plain(route(), floats))
    except Exception as error:  # so that one broken route does not hide the others
        return f"FAILED {type(error).__name__}: {str(error)[:200]!r}"
    return f"{xxhash.xxh3_64_hexdigest(text.encode())} {np.nansum(floats):<12.7g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("variants", nargs="*", default=[""])
    parser.add_argument("--no-export", action="store_true")
    given, results = parser.parse_args(), sys.stdout
    os.environ |= {"HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}
    warnings.simplefilter("ignore")
    for name in (name for name in VARIANTS if name.startswith(tuple(given.variants))):
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.chdir(folder),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            os.environ["JAGLINE_CACHE"] = f"{folder}/cache"
            for route, take in routes(VARIANTS[name](), export=not given.no_export):
                print(f"{digest(take)} {name} | {route}", file=results, flush=True)


if __name__ == "__main__":
    main()
