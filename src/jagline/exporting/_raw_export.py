"""Turning a staged export into one that takes raw columns, and checking it against the run."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.exporting._check import tolerance_for
from jagline.exporting._folder import ENCODED_MODEL, MODEL, RAW_VERSION
from jagline.exporting._form import OnnxForm
from jagline.exporting._raw import OPSET, SPELLING, RawGraph
from jagline.exporting._runtime import feed_for
from jagline.exporting._session import open_session
from jagline.formats import MemoryRows
from jagline.pipeline._scorer import Scorer
from jagline.util._errors import JaglineError
from jagline.util._messages import quietly

_ROWS = (1, 40)


def make_raw(
    form: OnnxForm, scorer: Scorer, graph: RawGraph, feeds: dict[str, str], folder: Path, description: dict[str, Any]
) -> None:
    """`feeds` are from `form.raw(graph)`. The model that `folder` has stays beside the new one, for `jl.load`."""
    (folder / MODEL).rename(folder / ENCODED_MODEL)
    names = graph.write(feeds, folder / ENCODED_MODEL, folder / MODEL)
    difference = _difference(form, scorer, folder)
    description |= {
        "version": RAW_VERSION,
        "opset": OPSET,
        "raw": True,
        "inputs": graph.described(),
        "outputs": [port | {"name": names[port["name"]]} for port in description["outputs"]],
        "preprocessing": {"steps": [SPELLING, "Each input's meaning says how its lists and missing values are given."]},
    }
    description["check"]["largest_difference"] += difference


def _difference(form: OnnxForm, scorer: Scorer, folder: Path) -> float:
    """The largest difference between the raw model, and the plain one on the same rows as jagline encodes them."""
    raw, encoded, largest = open_session(folder / MODEL), open_session(folder / ENCODED_MODEL), 0.0
    for count in _ROWS:
        columns = form.raw_sample(np.random.default_rng(count), count)
        table = pa.table({name: pa.array(column.tolist(), from_pandas=True) for name, column in columns.items()})
        with quietly():
            batch = scorer.encode_rows(MemoryRows(table)).batch(range(count))
        for found, wanted in zip(raw.run(None, columns), encoded.run(None, feed_for(form, batch)), strict=True):
            if not (difference := float(np.abs(found - wanted).max())) <= tolerance_for(np.abs(wanted).max()):
                raise JaglineError(
                    f"the raw model differs from jagline by {difference:.2g}, so it is not kept; leave out --raw"
                )
            largest = max(largest, difference)
    return largest
