"""Shuffled, padded batches from jl.Loader and from torch's DataLoader.

    python benchmarks/loading.py
    python benchmarks/loading.py --first-batch --rows 10000000    # needs 7.4 GB in the temporary folder

Rows have 20 to 99 entries in three list columns (int32, int32, float32) and a label. Batches hold 512 rows, and all
three columns are padded. DataLoader reads tensors already in memory, at each worker count up to the number of cores.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import jagline as jl

LISTS = ("index", "field", "value")
BATCH_SIZE = 512


def make_table(rows: int) -> pa.Table:
    rng = np.random.default_rng(0)
    offsets = np.concatenate([[0], rng.integers(20, 100, rows).cumsum()]).astype(np.int32)
    values = {
        "index": rng.integers(0, 1_000_000, offsets[-1], dtype=np.int32),
        "field": rng.integers(0, 100, offsets[-1], dtype=np.int32),
        "value": rng.random(offsets[-1], dtype=np.float32),
    }
    lists = {name: pa.ListArray.from_arrays(offsets, values[name]) for name in LISTS}
    return pa.table(lists | {"label": rng.integers(0, 2, rows).astype(np.float32)})


def rows_in_memory(table: pa.Table) -> list[tuple]:
    arrays = [table[name].chunk(0) for name in LISTS]
    lengths = np.diff(arrays[0].offsets.to_numpy()).tolist()
    columns = [torch.tensor(array.values.to_numpy()).split(lengths) for array in arrays]
    return list(zip(*columns, table["label"].to_pylist(), strict=True))


def collate(rows: list[tuple]) -> list[torch.Tensor]:
    *lists, labels = zip(*rows, strict=True)
    return [*(pad_sequence(list(column), batch_first=True) for column in lists), torch.tensor(labels)]


def padded(loader: jl.Loader) -> Iterator[list[torch.Tensor]]:
    for batch in loader:
        yield [*(batch[name].padded() for name in LISTS), batch["label"]]


def rate(batches: Iterable[list[torch.Tensor]]) -> float:
    started = time.perf_counter()
    rows = sum(len(batch[-1]) for batch in batches)
    return rows / (time.perf_counter() - started)


def compare_rates(folder: Path, rows: int, epochs: int) -> None:
    table = make_table(rows)
    loader = jl.Loader(jl.write(folder, table), BATCH_SIZE, shuffle=True)
    ours = statistics.median([rate(padded(loader)) for _ in range(epochs + 1)][1:])
    dataset = rows_in_memory(table)
    rates = {}
    for workers in range((os.cpu_count() or 1) + 1):
        theirs = DataLoader(
            dataset, BATCH_SIZE, shuffle=True, collate_fn=collate, num_workers=workers, persistent_workers=workers > 0
        )
        rates[workers] = statistics.median([rate(theirs) for _ in range(epochs + 1)][1:])
        print(f"DataLoader, {workers} workers: {rates[workers]:12,.0f} rows/s")
    print(f"jl.Loader:             {ours:12,.0f} rows/s, {ours / max(rates.values()):.1f} times DataLoader's best")


def seconds_to_first_batch(folder: Path) -> float:
    started = time.perf_counter()
    batches = padded(jl.Loader(jl.Store(folder), BATCH_SIZE, shuffle=True))
    next(batches)
    return time.perf_counter() - started


def time_first_batch(folder: Path, rows: int) -> None:
    """Each try is a new process that has imported torch and the loader. The first may also compile the kernels."""
    table = make_table(min(rows, 100_000))
    jl.write(folder, (table[: rows - done] for done in range(0, rows, len(table))))
    for _ in range(4):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(f"first batch of {rows:,} rows: {pool.apply(seconds_to_first_batch, [folder]):.2f} s after opening")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--epochs", type=int, default=3, help="timed epochs, after one to warm up; the median counts")
    parser.add_argument("--first-batch", action="store_true", help="time the first batch in place of the rates")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.first_batch:
            time_first_batch(Path(folder) / "store", options.rows)
        else:
            compare_rates(Path(folder) / "store", options.rows, options.epochs)


if __name__ == "__main__":
    main()
