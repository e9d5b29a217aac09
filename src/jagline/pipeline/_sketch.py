"""How an export knows the rows that its model has learnt, without holding any of them.

It holds a count sketch. Each distinct row adds +1 or -1, chosen by its hash, to a cell that it shares with about four
others. A learnt row then agrees with its cell's sum a little more often than any other row does. That is too faint to
tell of one row, and plain over some hundreds.
"""

import base64
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np

from jagline.features._learnt import RowKeys
from jagline.features._samples import RowSample
from jagline.formats._keys import hash_integers
from jagline.util._files import read_versioned, write_json

SKETCHES, _VERSION = "learnt-rows.json", 1  # among an export's files of the run
_ROWS_IN_A_CELL, _FEWEST_ROWS, _MOST_EVENTS = 4, 64, 1 << 17
_VAGUEST = 0.16  # the deviation of about 150 rows
_FALSE_ALARMS = 0.0005  # how often new rows may look learnt by chance
_USUAL_REPEATS, _USUAL_WITHOUT_TIMES = 0.01, 0.1  # the share of rows that may repeat in ordinary logs


def sample_of_events(parts: Iterable[tuple[np.ndarray, np.ndarray]]) -> RowKeys:
    """From pairs of arrays: each event's uint64 hash, and its time or else 0."""
    sample = RowSample(1, _MOST_EVENTS)
    for keys, times in parts:
        sample.add(times, keys)
    return RowKeys(sample.keys(), np.zeros(len(sample.keys())), sample.values()[0], sample.bound)


def save_sketches(folder: Path, samples: Sequence[RowKeys]) -> None:
    """One for each run of a chain."""
    sketches = []
    for rows in samples:
        is_timed = bool(rows.times.any())
        hashes, counts = np.unique(_hashes(rows.keys, rows.times if is_timed else rows.labels), return_counts=True)
        if len(hashes) >= _FEWEST_ROWS:
            cells = _cells(hashes, len(hashes) // _ROWS_IN_A_CELL).astype(np.int8)
            # Good and Turing's estimate: a new row equals an old one as often as the old ones equal each other.
            chance = 1 - (counts == 1).sum() / len(rows.keys)
            about = {"rows": len(rows.keys), "bound": int(rows.bound), "timed": is_timed, "chance": chance}
            sketches.append(about | {"cells": base64.b64encode(cells.tobytes()).decode()})
    if sketches:
        write_json(folder / SKETCHES, {"format": "jagline-learnt-rows", "version": _VERSION, "sketches": sketches})


def sketched_share(folder: Path, rows: RowKeys) -> float:
    """The share of these rows that the export has learnt, as far as its sketches show it beyond doubt."""
    sketches = read_versioned(folder / SKETCHES, "learnt-rows", _VERSION)["sketches"]
    deviations = NormalDist().inv_cdf(1 - _FALSE_ALARMS / len(sketches))
    return min(1.0, sum(_share_in(each, rows.up_to(np.uint64(each["bound"])), deviations) for each in sketches))


def _share_in(sketch: Mapping[str, Any], rows: RowKeys, deviations: float) -> float:
    cells, chance = np.frombuffer(base64.b64decode(sketch["cells"]), np.int8), sketch["chance"]
    if not len(rows.keys):
        return 0.0
    found, deviation = _agreement(cells, _hashes(rows.keys, rows.times if sketch["timed"] else rows.labels))
    deviation = math.sqrt(deviation**2 + chance * (1 - chance) * (1 / len(rows.keys) + 2 / sketch["rows"]))
    if found - chance <= deviations * deviation or (not sketch["timed"] and _come_back(cells, rows, chance)):
        return 0.0
    share = (found - chance) / max(1 - chance, deviation)
    return share if share > (_USUAL_REPEATS if sketch["timed"] else _USUAL_WITHOUT_TIMES) else 0.0


def _come_back(cells: np.ndarray, rows: RowKeys, chance: float) -> bool:
    """Whether the same inputs may just have come again with new labels, as in a daily summary.

    Rows with the usual label would agree with the sketch anyway. The others then do not, or rows agree with it when
    they are given another label. Where the rows are too few to tell, they may have.
    """
    labels, counts = np.unique(rows.labels, return_counts=True)
    usual = labels[counts.argmax()]
    if not (is_rare := rows.labels != usual).any():
        return False
    own, deviation = _agreement(cells, _hashes(rows.keys, rows.labels)[is_rare])
    swapped = _hashes(rows.keys, np.where(is_rare, usual, rows.labels[is_rare][0]))
    others = [_agreement(cells, some) for some in (swapped, swapped[is_rare])]
    return (
        deviation > _VAGUEST
        or own < 2 * deviation
        or any(share - chance > max(2 * spread, own / 8) for share, spread in others)
    )


def _agreement(cells: np.ndarray, hashes: np.ndarray) -> tuple[float, float]:
    """An estimate of the share of the distinct hashes that are in the sketch, and its standard deviation."""
    own = _cells(hashes := np.unique(hashes), len(cells)) / len(hashes)
    return float(own @ cells), math.sqrt(_ROWS_IN_A_CELL * own @ own)


def _hashes(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    return hash_integers(keys, np.ascontiguousarray(values, np.float64).view(np.uint64))


def _cells(hashes: np.ndarray, count: int) -> np.ndarray:
    places, signs = np.divmod(hash_integers(hashes, count) % np.uint64(2 * count), np.uint64(2))
    return np.bincount(places.astype(np.int64), 2.0 * signs - 1, count)
