"""The time from opening a large store to its first shuffled, padded batch.

The rows are those of loading.py; ten million need 7.4 GB in the temporary folder. Each round is a new process that has
imported torch and the loader. An untimed one comes first, since it may have to compile the kernels.
"""

import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

from _page import options, publish
from loading import BATCH_SIZE, make_table, padded

from jagline import Loader, Store, write


def seconds_to_first_batch(folder: Path) -> float:
    started = time.perf_counter()
    batches = padded(Loader(Store(folder), BATCH_SIZE, shuffle=True))
    next(batches)
    return time.perf_counter() - started


def main() -> None:
    parser = options(__doc__, rounds=5)
    parser.add_argument("--rows", type=int, default=10_000_000)
    chosen, table = parser.parse_args(), make_table(100_000)
    with tempfile.TemporaryDirectory() as folder:
        store = write(
            Path(folder, "store"), (table[: chosen.rows - done] for done in range(0, chosen.rows, len(table)))
        )
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            seconds = [pool.apply(seconds_to_first_batch, [store.path]) for _ in range(1 + chosen.rounds)][1:]
    row = f"{chosen.rows:,}", f"{statistics.median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"
    publish("first batch", ("Rows in the store", "Seconds to the first batch"), [row], write=chosen.write)


if __name__ == "__main__":
    main()
