"""What split tables cost in memory, and what a step sends.

    python benchmarks/scale.py memory     # needs 12 GB of memory and 20 GB in the temporary folder
    unshare -n sh -c 'ip link set lo up && python benchmarks/scale.py traffic'

`memory` trains, saves and resumes a 4 GB table under Adagrad on two servers, and gives each process's peak resident
memory. `traffic` counts the bytes on the loopback interface, headers included, so it wants a network of its own. Its
model has 39 fields of Zipf(1.1) ids, 1,000,000 rows of width 16, and hidden layers of 256 and 128. Both need Linux.
"""

import argparse
import os
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import torch
from torch import nn

import jagline as jl

FIELDS, DIM = 39, 16
FIRST_STEP, LAST_STEP = 3, 13


class Model(nn.Module):
    def __init__(self, rows: int, *, split: bool) -> None:
        super().__init__()
        self.table = jl.Embedding(rows, DIM, split=split)
        self.layers = nn.Sequential(
            nn.Linear(FIELDS * DIM, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 1)
        )

    def forward(self, batch: dict) -> torch.Tensor:
        return self.layers(self.table(batch["ids"]).flatten(1)).squeeze(1)


def zipf_store(path: Path, rows: int, table_rows: int) -> jl.Store:
    generator, per_field = np.random.default_rng(0), table_rows // FIELDS
    ids = (generator.zipf(1.1, (rows, FIELDS)) - 1) % per_field + np.arange(FIELDS) * per_field
    columns = {"ids": pa.FixedSizeListArray.from_arrays(ids.astype(np.int32).ravel(), FIELDS), "label": ids[:, 0] % 2}
    return jl.write(path, pa.table(columns))


def fit(model: nn.Module, store: jl.Store, out: Path, **options: object) -> None:
    quiet = jl.Logging(progress=False)
    jl.fit(model, nn.BCEWithLogitsLoss(), store, out=out, optimizer=torch.optim.Adagrad, logging=quiet, **options)


def watch_peaks(peaks: dict[int, int]) -> None:
    while True:
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with suppress(OSError, IndexError):
                peaks[process.pid] = (
                    int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10
                )
        time.sleep(0.05)


def memory(folder: Path, gigabytes: float) -> None:
    rows, peaks = int(gigabytes * 1e9) // (4 * DIM), {}
    store, total = zipf_store(folder / "rows", 10_000, rows), 2 * rows * DIM * 4
    threading.Thread(target=watch_peaks, args=(peaks,), daemon=True).start()
    for phase, steps in (("start, train and save", 5), ("resume, train and save", 10)):
        peaks.clear()
        started, layout = time.perf_counter(), {"workers": 2, "cluster": jl.Cluster(servers=2)}
        fit(Model(rows, split=True), store, folder / "run", batch_size=1024, steps=steps, **layout)
        shares = [f"{'caller ' * (pid == os.getpid())}{peak / total:.0%}" for pid, peak in sorted(peaks.items())]
        print(
            f"{phase}, {time.perf_counter() - started:.0f} s: "
            f"peaks of the {total / 1e9:.0f} GB of table and state: {', '.join(shares)}"
        )


def bytes_per_step(store: jl.Store, folder: Path, *, split: bool, **options: object) -> float:
    def count(event: jl.Event) -> None:
        if event.kind == "step" and event.step in (FIRST_STEP, LAST_STEP):
            (folder / str(event.step)).write_text(str(psutil.net_io_counters(pernic=True)["lo"].bytes_sent))

    fit(Model(1_000_000, split=split), store, folder, steps=LAST_STEP, callbacks=[count], **options)
    return (int((folder / str(LAST_STEP)).read_text()) - int((folder / str(FIRST_STEP)).read_text())) / (
        LAST_STEP - FIRST_STEP
    )


def traffic(folder: Path) -> None:
    store = zipf_store(folder / "rows", 60_000, 1_000_000)
    layouts = {"replicated": (False, 0), "split over workers": (True, 0), "2 servers": (True, 2)}
    print("| Workers | Batch | " + " | ".join(layouts) + " |\n" + "|---" * (2 + len(layouts)) + "|")
    for workers, batch_size in ((2, 1024), (2, 4096), (4, 1024), (4, 4096)):
        options = {"workers": workers, "batch_size": batch_size}
        found = [
            bytes_per_step(
                store, Path(tempfile.mkdtemp(dir=folder)), split=split, cluster=jl.Cluster(servers=servers), **options
            )
            for split, servers in layouts.values()
        ]
        print(
            f"| {workers} | {batch_size:,} | " + " | ".join(f"{size / 1e6:.1f} MB" for size in found) + " |", flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["memory", "traffic"])
    parser.add_argument("--gigabytes", type=float, default=4.0, help="the table's size for `memory`")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.what == "memory":
            memory(Path(scratch), arguments.gigabytes)
        else:
            traffic(Path(scratch))
