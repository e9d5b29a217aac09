"""Shuffled, padded batches from jl.Loader, torch's DataLoader, Hugging Face datasets and LitData.

Rows have 20 to 99 entries in three list columns (int32, int32, float32) and a label. Batches hold 512 rows, and all
three columns are padded. DataLoader reads tensors already in memory, and the others their own files. Each peer runs
at its best number of workers, up to the number of cores. A peer that is not installed is left out.
"""

import importlib.util
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from _page import options, publish_rates, take_turns
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import jagline as jl

LISTS = ("index", "field", "value")
BATCH_SIZE, ROWS = 512, 500_000
EPOCHS = 5  # of jl.Loader in each round, so that it is timed about as long as a peer
PEER_BATCHES = 200  # timed in each round, after a few that start the workers

Batches = Iterable[list[torch.Tensor]]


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


def rate(batches: Batches) -> float:
    started = time.perf_counter()
    rows = sum(len(batch[-1]) for batch in batches)
    return rows / (time.perf_counter() - started)


def peer_rate(loader: Batches, count: int = PEER_BATCHES) -> float:
    batches = iter(loader)
    rate(islice(batches, 10))
    return rate(islice(batches, count))


def at_best(loader_with: Callable[[int], Batches]) -> Callable[[], float]:
    loaders = map(loader_with, range((os.cpu_count() or 1) + 1))
    return partial(peer_rate, max(loaders, key=partial(peer_rate, count=PEER_BATCHES // 2)))


def data_loader(table: pa.Table, folder: Path) -> Callable[[int], Batches]:
    rows = rows_in_memory(table)
    return lambda workers: DataLoader(rows, BATCH_SIZE, shuffle=True, collate_fn=collate, num_workers=workers)


def hugging_face(table: pa.Table, folder: Path) -> Callable[[int], Batches]:
    """It fetches a whole batch as Arrow, which is several times faster than its torch format."""
    import datasets

    datasets.disable_progress_bars()
    datasets.Dataset(table).save_to_disk(folder / "datasets")
    dataset = datasets.load_from_disk(folder / "datasets").with_format("arrow")

    def pad(rows: pa.Table) -> list[torch.Tensor]:
        lists = [rows[name].combine_chunks() for name in LISTS]
        split = [torch.tensor(each.flatten().to_numpy()).split(each.value_lengths().to_pylist()) for each in lists]
        return [*(pad_sequence(column, batch_first=True) for column in split), torch.tensor(rows["label"].to_numpy())]

    sampler = BatchSampler(RandomSampler(dataset), BATCH_SIZE, drop_last=False)
    return lambda workers: DataLoader(dataset, None, sampler=sampler, collate_fn=pad, num_workers=workers)


def lit_data(table: pa.Table, folder: Path) -> Callable[[int], Batches]:
    """Its shuffle is by chunks, which is less than the others do."""
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming import Cache

    cache = Cache(str(folder / "litdata"), chunk_bytes="64MB")
    for number, row in enumerate(rows_in_memory(table)):
        cache[number] = row
    cache.done()
    cache.merge()
    return lambda workers: StreamingDataLoader(
        StreamingDataset(str(folder / "litdata"), shuffle=True),
        batch_size=BATCH_SIZE,
        collate_fn=collate,
        num_workers=workers,
    )


PEERS = {
    "DataLoader with `pad_sequence`": ("torch", data_loader),
    "Hugging Face datasets": ("datasets", hugging_face),
    "LitData": ("litdata", lit_data),
}


def main() -> None:
    chosen, table = options(__doc__, rounds=5).parse_args(), make_table(ROWS)
    with tempfile.TemporaryDirectory() as folder:
        loader = jl.Loader(jl.write(Path(folder, "store"), table), BATCH_SIZE, shuffle=True)
        methods = {"`jl.Loader`": lambda: rate(batch for _ in range(EPOCHS) for batch in padded(loader))}
        for name, (module, peer) in PEERS.items():
            if importlib.util.find_spec(module):
                methods[name] = at_best(peer(table, Path(folder)))
        rate(padded(loader))  # the first pass also checks the store's checksums
        publish_rates("loading", take_turns(methods, chosen.rounds), write=chosen.write)


if __name__ == "__main__":
    main()
