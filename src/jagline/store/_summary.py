"""What `jagline inspect` says about a store."""

from collections import Counter
from typing import Any

import numpy as np

from jagline.store._columns import Column
from jagline.store._contents import check_contents
from jagline.store._manifest import VERSION
from jagline.store._store import Store


def summarise_store(store: Store) -> dict[str, Any]:
    """The store's schema, size and length distributions, after checking every checksum."""
    store.verify()
    check_contents(store.path)
    manifest = store._manifest
    return {
        "kind": "store",
        "version": VERSION,
        "rows": len(store),
        "shards": len(manifest.shards),
        "bytes": sum(shard.bytes for shard in manifest.shards),
        "checksums": "verified",
        "columns": {
            column.name: {"type": column.type_name, "lengths": _length_distribution(store, column)}
            for column in manifest.columns
        },
        "metadata": store.metadata,
    }


def _length_distribution(store: Store, column: Column) -> dict[str, float] | None:
    """Entries per row, or bytes for text."""
    if not column.levels or not len(store):
        return None
    rows_by_length: Counter[int] = Counter()
    for (data,) in store._chunks([column]):
        found, counts = np.unique(np.diff(data.offsets[0]), return_counts=True)
        rows_by_length.update(dict(zip(found.tolist(), counts.tolist(), strict=True)))
    lengths, rows = np.array(sorted(rows_by_length.items())).T
    median, p90, p99 = np.quantile(lengths, [0.5, 0.9, 0.99], weights=rows, method="inverted_cdf").tolist()
    mean = round(float(np.average(lengths, weights=rows)), 2)
    spread = {"min": int(lengths[0]), "median": median, "mean": mean, "p90": p90, "p99": p99, "max": int(lengths[-1])}
    return spread | {"empty": rows_by_length[0]}
