"""A validation's outputs as a Parquet file."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor

from jagline.loading._ragged import Ragged
from jagline.training.evaluation._evaluator import Evaluated
from jagline.util._files import replacing


def write_predictions(path: Path, evaluated: Evaluated, target: str) -> None:
    """The outputs, beside the row's number, its `id` and its target where there is one of them for each output."""
    outputs = dict(_named("output", evaluated.outputs))
    columns = evaluated.columns
    known = {"row": pa.array(columns.rows)} | {
        name: _array(columns[name]) for name in ("id", target) if name in list(columns)
    }
    length = len(next(iter(outputs.values()), known["row"]))
    with replacing(path) as partial:
        pq.write_table(
            pa.table({name: array for name, array in (known | outputs).items() if len(array) == length}), partial
        )


def _named(name: str, tree: Any) -> Iterator[tuple[str, pa.Array]]:
    if isinstance(tree, (Mapping, tuple)):
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _named(f"{name}_{key}", value)
    elif tree is not None:
        yield name, _array(tree)


def _array(values: Any) -> pa.Array:
    if isinstance(values, Ragged):
        return pa.LargeListArray.from_arrays(values.offsets.numpy(), _array(values.values))
    if isinstance(values, Tensor) and values.ndim > 1:
        return pa.FixedSizeListArray.from_arrays(_array(values.flatten(0, 1)), values.shape[1])
    return pa.array(values.numpy() if isinstance(values, Tensor) else values)
