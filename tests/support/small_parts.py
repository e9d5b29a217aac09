"""A log of a few thousand rows, and a way to pack it in many parts and segments, as one of gigabytes would be."""

import gzip
import sys

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
from launched import run_together

import jagline as jl

SHRINK = """
from importlib import import_module

def shrink(set=setattr):
    for module, name, value in [
        ("formats._pieces", "LEAST_BYTES", 12_000),
        ("features._reader", "BLOCK_BYTES", 4_000),
        ("features._parts", "SEGMENT_IDS", 300),
        ("features._vocabulary", "IDS_MERGED_AT_ONCE", 1000),
        ("features._samples", "_MOST_KEPT_ROWS", 500),
        ("pipeline._packing", "WORTH_WORKERS", 0),
    ]:
        set(import_module(f"jagline.{module}"), name, value)

def shrink_everywhere(set=setattr):
    from jagline.cluster._team import Workers

    def run(self, job, shared=None, usual=Workers.run):
        return usual(self, lambda team: (team.size > 1 and shrink()) or job(team), shared)

    set(Workers, "run", run)
    shrink(set)
"""
MAIN = "import sys; from jagline.cli import main; shrink_everywhere(); sys.exit(main(sys.argv[1:]))"
IN_SMALL_PARTS = [sys.executable, "-c", SHRINK + MAIN]


def use_small_parts(monkeypatch):
    exec(SHRINK, names := {"__name__": "__main__"})  # so that the functions are sent to workers by value
    names["shrink_everywhere"](monkeypatch.setattr)


def log_in_files(folder, day=0, repeats=1):
    """Plain text, gzip and Parquet, of which the first and the last can be cut."""
    folder.mkdir()
    rng, header = np.random.default_rng(day), "user,item,tags,price,when,session,share,spent,click\n"
    lines = [
        f"u{rng.zipf(1.2) % 900},i{rng.integers(300)},t{row % 5}|t{rng.integers(40)},{rng.lognormal():.3f},"
        f"{1_700_000_000 + 86_400 * day + 10 * row},s{row // 9},"
        f"{rng.random():.3f},{rng.lognormal():.2f},{rng.integers(2)}\n"
        for row in range(3000 // repeats)
    ] * repeats
    (folder / "a.csv").write_text(header + "".join(lines[:1500]))
    (folder / "b.csv.gz").write_bytes(gzip.compress((header + "".join(lines[1500:2000])).encode()))
    rest = pyarrow.csv.read_csv(pyarrow.BufferReader((header + "".join(lines[2000:])).encode()))
    pq.write_table(rest, folder / "c.parquet", 200)
    return folder


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def predicting(folder):
    """A command that lacks only its output file, whose result in one process is `alone.csv`."""
    log = log_in_files(folder / "log")
    jl.train("ctr", train=log, label="click", steps=3, model="deepfm", no_statistics=True, out=folder / "run")
    job = [*IN_SMALL_PARTS, "predict", folder / "run", log, "--out"]
    run_together(([*job, folder / "alone.csv"], {}))
    return job
