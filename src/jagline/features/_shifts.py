"""How today's training rows differ from earlier days': columns whose values have shifted, and data that has broken."""

import math
from collections.abc import Iterator, Sequence
from statistics import median_low
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.features._encoder import Encoder
from jagline.features._label_checks import LabelCheck
from jagline.features.kinds import Bucketed, IdField

Profile = dict[str, Any]  # JSON, by field
_BINS = 10
_SHIFTED = 0.15  # the share of a column's values that must have moved, beyond what chance would move
_SHIFTED_DEVIATIONS = 0.5  # how far the entries of a vector must have moved, on average

# A run's vital signs, as JSON: its `labels`' sums and counts, each column's share of ids that were `known` to the run
# before, and the columns that were `varied` enough to judge by that.
Vitals = dict[str, Any]
RUNS_COMPARED = 7  # so that a day of the week is compared with its like
_SHIFTED_ODDS, _BROKEN_ODDS, _DEVIATIONS = 1.3, 1.6, 5
_FEWEST_IDS = 5  # fewer, such as an app's versions, may all change overnight
_USUALLY_KNOWN, _HARDLY_ANY, _FEWEST_ROWS = 0.1, 1 / 20, 20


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
    return {"labels": check.label_parts, "known": known, "varied": varied}


def moved_labels(earlier: Sequence[Vitals], today: Vitals) -> Iterator[tuple[str, str | None]]:
    """Each label whose mean is unlike that of every earlier run. If it has broken, also a sentence that says so."""
    for name, parts in today["labels"].items():
        now, before = np.array(parts), [np.array(each["labels"][name]) for each in earlier]
        before = [each for each in before if each[1].any()]
        if not before and now[1].sum() >= 10 * _FEWEST_ROWS and now[0].sum() in (0, now[1].sum()):
            yield name, f"every row has the same {name}"
        elif (odds := min((_odds_beyond_chance(each, now) for each in before), default=1)) > _SHIFTED_ODDS:
            usual = median_low([each[0].sum() / each[1].sum() for each in before])
            found = f"the mean of {name} is {now[0].sum() / now[1].sum():.3g}" if now[1].any() else f"no row has {name}"
            yield name, f"{found}, where {usual:.3g} is usual" if odds > _BROKEN_ODDS else None


def _odds_beyond_chance(before: np.ndarray, now: np.ndarray) -> float:
    """By what factor a label's odds differ between two runs' [sums, counts], or 1 if chance explains it.

    Chance is measured by the spread among the parts, since clicks come in bursts.
    """
    if not now[1].any():
        return math.inf
    pooled = (before[0].sum() + now[0].sum()) / (before[1].sum() + now[1].sum())
    means, variance = [], 0.0
    for sums, counts in (before, now):
        means.append(mean := sums.sum() / counts.sum())
        spread = np.square(sums - mean * counts).sum() / counts.sum() ** 2 * len(counts) / (len(counts) - 1)
        variance += max(spread, pooled * (1 - pooled) / counts.sum())
    # One class alone has no spread, and is a break as soon as the other class was clearly due.
    is_constant = means[1] in (0, 1) and abs(means[0] - means[1]) * min(now[1].sum(), before[1].sum()) >= _FEWEST_ROWS
    if not is_constant and abs(means[0] - means[1]) <= _DEVIATIONS * math.sqrt(variance):
        return 1
    low, high = sorted(means)
    return high * (1 - low) / (low * (1 - high)) if low * (1 - high) else math.inf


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
