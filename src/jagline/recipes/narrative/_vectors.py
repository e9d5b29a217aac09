"""A frozen encoder's outputs, computed once."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import xxhash

import jagline as jl
from jagline.formats._cache import cached
from jagline.loading._derived import derived
from jagline.recipes.narrative._design import VERSION
from jagline.recipes.narrative._reader import NodeReader
from jagline.remote._cache import temporary_folder
from jagline.util._messages import say_progress

_NODES_AT_ONCE = 1 << 16


def with_vectors(store: jl.Store, reader: NodeReader, **how: Any) -> jl.Store:
    """The store with the column `vectors`. `how` goes to `jl.predict`."""
    weights = xxhash.xxh3_128(reader.encoder.config.model_type.encode())
    for tensor in filter(torch.is_tensor, reader.state_dict().values()):
        weights.update(tensor.cpu().contiguous().numpy().data)
    settings = {"recipe": "narrative", "version": VERSION, "weights": weights.hexdigest()}

    def extended() -> Iterator[pa.Table]:
        for window in _windows(store):
            vectors = _vectors(window, reader, settings, how)
            rows = pa.FixedSizeListArray.from_arrays(vectors.ravel(), reader.width)
            offsets = np.cumsum([0, *map(len, window["splits"].to_pylist())])
            yield window.append_column("vectors", pa.LargeListArray.from_arrays(offsets, rows))

    return derived(store, "its stories with the encoder's outputs", extended, settings)


def _windows(store: jl.Store) -> Iterator[pa.Table]:
    batches, nodes = [], 0
    for batch in store.batches():
        batches.append(batch)
        nodes += len(batch["splits"].flatten())
        if nodes >= _NODES_AT_ONCE:
            yield pa.Table.from_batches(batches)
            batches, nodes = [], 0
    if nodes:
        yield pa.Table.from_batches(batches)


def _vectors(window: pa.Table, reader: NodeReader, settings: dict[str, Any], how: dict[str, Any]) -> np.ndarray:
    """Each distinct text is read once, in order of length. Cached by the texts alone, so that all tasks share them."""
    tokens, splits = (window[name].combine_chunks().flatten().to_pylist() for name in ("tokens", "splits"))
    texts = list(zip(map(len, tokens), map(tuple, tokens), splits, strict=True))
    numbers = {text: number for number, text in enumerate(sorted(set(texts)))}
    with temporary_folder() as scratch:
        distinct = jl.write(scratch / "texts", ({"tokens": ids, "splits": split} for _, ids, split in numbers))

        def build(folder: Path) -> None:
            say_progress(f"running the frozen encoder on {len(distinct):,} texts")
            np.save(folder / "vectors.npy", jl.predict(reader, distinct, batch_size=256, **how).numpy())

        entry = cached([distinct.path], settings, build, what=f"encoder outputs for {len(distinct):,} texts")
    return np.load(entry / "vectors.npy", allow_pickle=False)[[numbers[text] for text in texts]]
