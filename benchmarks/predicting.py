"""Scoring a large file of Criteo-like lines with a default `ctr` run, against the model's bare forward pass.

The commands are timed after start-up, from the raw file to the written file or the printed scores, with an empty cache.
The bare pass runs the same model on batches that are already in memory: in torch, or for an export in onnxruntime.
"""

import contextlib
import io
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas
import torch
from _page import options, publish, ratio, rounded, take_turns

import jagline as jl
from jagline.cli import main as jagline
from jagline.recipes.ctr._synthetic import write_criteo_like
from jagline.training._products import fast_products

COLUMNS = ["label", *(f"I{number}" for number in range(1, 14)), *(f"C{number}" for number in range(1, 27))]
TORCH, ONNX = "The bare forward pass, in torch", "The bare forward pass, in onnxruntime"


def command(*arguments: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        if jagline(list(map(str, arguments))):
            raise SystemExit(errors.getvalue())


def bare_pass(model: Path, lines: Path) -> Callable[[], None]:
    """Over the very batches that the commands give the model."""
    scorer = jl.load(model)._scorer
    encoded = scorer.encode(lines)
    prepare, run = (encoded.arrays, scorer._onnx.on_arrays) if scorer.is_export else (encoded.batch, scorer.model)
    batches = [prepare(rows) for rows in scorer._batches(encoded)]

    def forward() -> None:
        with torch.no_grad(), fast_products(scorer.model, scorer._batch_size(encoded)):
            for batch in batches:
                run(batch)

    return forward


def rate(method: Callable[[], object], rows: int, cache: Path) -> float:
    shutil.rmtree(cache, ignore_errors=True)
    start = time.perf_counter()
    method()
    return rows / (time.perf_counter() - start)


def main() -> None:
    parser = options(__doc__, rounds=3)
    parser.add_argument("--rows", type=int, default=500_000)
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["JAGLINE_CACHE"] = str(cache := folder / "cache")
        train, lines = write_criteo_like(folder / "train.tsv", 50_000, 1), folder / "lines.tsv"
        run, export, out = folder / "run", folder / "export", folder / "scores.csv"
        command("train", "ctr", "--train", train, "--out", run, "--steps", 20)
        command("export", run, "--out", export)
        frame = pandas.read_csv(write_criteo_like(lines, chosen.rows), sep="\t", names=COLUMNS)
        methods = {
            TORCH: bare_pass(run, lines),
            "`jagline predict` of a run": partial(command, "predict", run, lines, "--out", out),
            "`jagline eval` of a run": partial(command, "eval", run, lines),
            "`jl.load(run).predict(frame)`": lambda: jl.load(run).predict(frame),
            ONNX: bare_pass(export, lines),
            "`jagline predict` of an export": partial(command, "predict", export, lines, "--out", out),
        }
        timed = {title: partial(rate, method, chosen.rows, cache) for title, method in methods.items()}
        rates = take_turns(timed, chosen.rounds)
    rows = []
    for title, found in rates.items():
        bare = rates[ONNX if title == ONNX or "export" in title else TORCH]
        rows.append((title, rounded(found), "" if found is bare else ratio(found, bare)))
    publish("predicting", ("Method", "Rows/s", "Share of the bare rate"), rows, write=chosen.write)


if __name__ == "__main__":
    main()
