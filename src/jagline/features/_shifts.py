"""How today's training rows differ from earlier days': columns whose values have shifted, and data that has broken."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.features._encoder import Encoder
from jagline.features._label_checks import LabelCheck
from jagline.features._targets import Label
from jagline.features.kinds import Bucketed, IdField

Profile = dict[str, Any]  # JSON, by field
_BINS = 10
_SHIFTED = 0.15  # the share of a column's values that must have moved, beyond what chance would move
_SHIFTED_DEVIATIONS = 0.5  # how far the entries of a vector must have moved, on average

# A run's vital signs, as JSON: its `labels`' sums and counts, each column's share of ids that were `known` to the run
# before and of cells that were `filled`, the columns that were `varied` enough to judge by their ids, those
# that were `broken`, and for each joined column its `table_rows`.
Vitals = dict[str, Any]
RUNS_COMPARED = 7  # so that a day of the week is compared with its like
_SHIFTED_ODDS, _BROKEN_ODDS, _DEVIATIONS = 1.3, 1.6, 5
_LEEWAY = 3  # an amount may move by those odds to this power, since a small shift moves the odds of its tail far
_FEWEST_IDS = 5  # fewer, such as an app's versions, may all change overnight
_USUALLY_KNOWN, _HARDLY_ANY, _FEWEST_ROWS = 0.1, 1 / 20, 20
_HALF_A_TABLE = 0.5


def profile_of(encoder: Encoder, sample: pa.RecordBatch) -> Profile:
    """For numbers, the shares of ten ranges; for ids, of the ten commonest; for vectors, the mean."""
    profile: Profile = {}
    for name, number, rows in _steady_fields(encoder, sample):
        distinct, counts = np.unique(rows[rows >= encoder.first_id_row], return_counts=True)
        commonest = distinct[np.argsort(-counts, kind="stable")[:_BINS]].tolist()
        profile[name] = {"ids": commonest, "counts": _counts(encoder, number, rows, commonest).tolist()}
    return profile | {
        name: {"mean": mean.round(3).tolist(), "rows": len(sample)} for name, mean in _means(encoder, sample)
    }


def shifted(earlier: Profile, encoder: Encoder, sample: pa.RecordBatch, new_rows: np.ndarray) -> list[str]:
    """The columns whose values differ from the `earlier` profile. `new_rows` stand for other ids than they did."""
    found = []
    for name, number, rows in _steady_fields(encoder, sample):
        if name in earlier and len(rows) and (before := np.array(earlier[name]["counts"])).any():
            now = _counts(encoder, number, np.where(np.isin(rows, new_rows), -1, rows), earlier[name]["ids"])
            by_chance = math.sqrt(len(now) * (1 / before.sum() + 1 / now.sum())) / 2
            if np.abs(before / before.sum() - now / now.sum()).sum() / 2 > _SHIFTED + by_chance:
                found.append(encoder.schema.fields[number].name)
    for name, mean in _means(encoder, sample):
        by_chance = 2 * math.sqrt(1 / earlier[name]["rows"] + 1 / len(sample)) if name in earlier else math.inf
        if np.abs(mean - earlier.get(name, {}).get("mean", 0)).mean() > _SHIFTED_DEVIATIONS + by_chance:
            found.append(name)
    return list(dict.fromkeys(found))


def _counts(encoder: Encoder, number: int, rows: np.ndarray, ids: list[int]) -> np.ndarray:
    """The first bin is of missing values, and for ids the second is of all that are not listed."""
    if isinstance(field := encoder.schema.fields[number], Bucketed):
        bins = 2 + (rows - encoder.field_slots[number].first) * _BINS // field.table_rows
    else:
        bins = 1 + ((rows[:, None] == np.array(ids, int)) * np.arange(1, len(ids) + 1)).sum(1)
    return np.bincount(np.where(rows == 2 * number, 0, bins), minlength=_BINS + 2)


def _steady_fields(encoder: Encoder, sample: pa.RecordBatch) -> Iterator[tuple[str, int, np.ndarray]]:
    """The name, number and table rows of each indexed field that is not expected to drift."""
    for number, rows in enumerate(encoder.rows_by_field(sample)):
        if not getattr(encoder.schema.fields[number], "drifts", False):
            yield encoder.schema.field_names[number], number, rows


def _means(encoder: Encoder, sample: pa.RecordBatch) -> Iterator[tuple[str, np.ndarray]]:
    if (widths := encoder.layout.vector_widths) and len(sample):
        means = sample["vectors"].flatten().to_numpy().reshape(len(sample), -1).mean(0, dtype=float)
        names = (field.name for field in encoder.schema.fields if field.place == "vectors")
        yield from zip(names, np.split(means, np.cumsum(widths)[:-1]), strict=True)


def known_shares(encoder: Encoder, sample: pa.RecordBatch, new_rows: np.ndarray) -> dict[str, float]:
    """For `Vitals`: each column of ids' share of known entries. `new_rows` were not known to the run before."""
    return {
        name: _share((rows >= encoder.first_id_row) & ~np.isin(rows, new_rows), len(sample))
        for name, rows in _ids_by_field(encoder, sample).items()
    }


def lasting_shares(encoder: Encoder, sample: pa.RecordBatch) -> dict[str, float]:
    """What a first run can expect of `known_shares`: how many of its last rows' ids its first rows have too.

    That tells ids which last, such as users, from those which do not, such as sessions.
    """
    count = len(sample)
    order = sample["time"].to_numpy().argsort(kind="stable") if "time" in sample.schema.names else np.arange(count)
    early, late = (sample.take(part) for part in (order[: count // 2], order[count * 3 // 4 :]))
    seen = _ids_by_field(encoder, early)
    return {
        name: _share((rows >= encoder.first_id_row) & np.isin(rows, seen[name]), len(late))
        for name, rows in _ids_by_field(encoder, late).items()
    }


def broken_ids(earlier: Sequence[Vitals], known: dict[str, float], rows: int) -> Iterator[tuple[str, str]]:
    """Each field that has next to no known ids, although it usually has, with a sentence that says so.

    A break that was accepted is usual from the next run on.
    """
    for name, share in known.items():
        shares = [each["known"][name] for each in earlier if name in each["known"]] or [0]
        usual, has_many = min(median_low(shares), shares[-1]), bool(earlier) and name in earlier[-1]["varied"]
        if has_many and usual >= max(_USUALLY_KNOWN, _FEWEST_ROWS / rows) and share < usual * _HARDLY_ANY:
            yield name, f"{share:.1%} of the rows have a known {name}, where at least {usual:.0%} are usual"


def vitals_of(encoder: Encoder, check: LabelCheck, known: dict[str, float]) -> Vitals:
    ids = _ids_by_field(encoder, check.sample).items()
    varied = [name for name, rows in ids if len(np.unique(rows[rows >= encoder.first_id_row])) >= _FEWEST_IDS]
    fields = zip(encoder.schema.indexed, encoder.rows_by_field(check.sample), strict=True)
    filled = {each.name: _share(rows != 2 * number, len(check.sample)) for number, (each, rows) in enumerate(fields)}
    vitals = {"labels": check.label_parts, "known": known, "filled": filled, "varied": varied, "broken": []}
    return vitals | {"table_rows": {name: len(join.table) for name, join in encoder.schema.joined.items()}}


def emptied(earlier: Sequence[Vitals], today: Vitals, rows: int, encoder: Encoder) -> Iterator[tuple[str, str]]:
    """As `broken_ids`, for columns that have lost nearly all their cells, or half with a smaller side table.

    A table that has not shrunk may match few rows on an ordinary day, such as one with many guests or new items.
    """
    for name, share in today["filled"].items():
        shares = [each["filled"][name] for each in earlier if "filled" in each] or [0]
        usual, join = min(median_low(shares), shares[-1]), encoder.schema.joined.get(name)
        has_shrunk = join and earlier and len(join.table) < earlier[-1].get("table_rows", {}).get(name, math.inf)
        least = usual * (_HALF_A_TABLE if has_shrunk else _HARDLY_ANY)
        if usual >= max(_HALF_A_TABLE, 5 * _FEWEST_ROWS / rows) and share < least:
            source = f" from {Path(join.table.name).name}" if join else ""
            yield name, f"{share:.1%} of the rows have {name}{source}, where at least {usual:.0%} are usual"


def moved_labels(earlier: Sequence[Vitals], today: Vitals, label: Label) -> Iterator[tuple[str, str | None]]:
    """Each outcome of a label whose mean is unlike that of every earlier run. If it has broken, also a sentence.

    A break that was accepted is usual only if the next run is like it, and one class alone never is.
    """
    sound = [each for each in earlier if each is earlier[-1] or label.name not in each["broken"]]
    for name in label.outcomes(np.empty(0)):
        now, mean = np.array(today["labels"][name]), "mean" if name == label.name else "share"
        before = [each for run in sound if 0 < (each := np.array(run["labels"][name]))[0].sum() < each[1].sum()]
        if not before:
            if name == label.name and now[1].sum() >= 10 * _FEWEST_ROWS and now[0].sum() in (0, now[1].sum()):
                yield label.name, f"every row has the same {name}"
            continue
        usual = median_low([each[0].sum() / each[1].sum() for each in before])
        burstiness = max(map(_burstiness, before))
        odds = min(_odds_beyond_chance(each, now, burstiness) for each in before) ** (
            1 / _LEEWAY if label.has_unit else 1
        )
        if odds > _BROKEN_ODDS:
            found = f"no row has {name}"
            if now[1].any():
                found = f"the {mean} of {name} is {now[0].sum() / now[1].sum():.3g}"
            yield label.name, f"{found}, where {usual:.3g} is usual"
        elif name == label.name and _has_lost_a_part(now, usual, burstiness):
            yield name, f"{name} is 0 throughout an eighth of the rows, where its mean is usually {usual:.3g}"
        elif odds > _SHIFTED_ODDS:
            yield label.name, None


def _has_lost_a_part(parts: np.ndarray, usual: float, burstiness: float) -> bool:
    """Whether a part of a run's [sums, counts] has no positives. In a sorted file, the other parts make up for it."""
    sums, counts = parts
    is_empty = (sums == 0) & (counts * usual > _DEVIATIONS**2 * burstiness)
    if not is_empty.any() or ((sums == counts) & (counts > _FEWEST_ROWS)).any():
        return False
    return bool(sums.sum() < usual * (counts.sum() - counts[is_empty].sum() / 2))


def _burstiness(parts: np.ndarray) -> float:
    """How many times the variance of independent rows a run's [sums, counts] show, since clicks come in bursts."""
    sums, counts = parts
    mean = sums.sum() / counts.sum()
    return max(1, np.square(sums - mean * counts).sum() / (mean * (1 - mean) * counts.sum() * (1 - 1 / len(counts))))


def _odds_beyond_chance(before: np.ndarray, now: np.ndarray, burstiness: float) -> float:
    """By what factor a label's odds differ between two runs' [sums, counts], or 1 if chance explains it."""
    sums, counts = np.stack([before.sum(1), now.sum(1)], axis=1)
    if not counts[1]:
        return math.inf
    (low, high), pooled = sorted(sums / counts), sums.sum() / counts.sum()
    if low == 0 or high == 1:  # one class alone is a break as soon as the other was clearly due
        return math.inf if (high - low) * counts.min() >= _FEWEST_ROWS else 1
    by_chance = _DEVIATIONS * math.sqrt(burstiness * pooled * (1 - pooled) * (1 / counts).sum())
    return high * (1 - low) / (low * (1 - high)) if high - low > by_chance else 1


def _ids_by_field(encoder: Encoder, sample: pa.RecordBatch) -> dict[str, np.ndarray]:
    """The table rows of each field of ids. A number's second reading is left out: a new price is no broken id."""
    rows = dict(enumerate(encoder.rows_by_field(sample)))
    rows |= {number: sample[name].flatten().to_numpy() for name, number in encoder._histories.items()}
    fields, names = encoder.schema.fields, encoder.schema.field_names
    return {
        names[n]: own for n, own in rows.items() if isinstance(fields[n], IdField) and fields[n].kind != "number-id"
    }


def _share(is_known: np.ndarray, rows: int) -> float:
    """Of the entries, or of the rows if those are more: an empty history has no entry."""
    return round(int(is_known.sum()) / max(len(is_known), rows, 1), 4)
