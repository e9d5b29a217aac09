"""Labels: what counts as positive, and cells as numbers from 0 to 1."""

import operator
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.features._samples import ColumnSample
from jagline.features._schema import Label
from jagline.formats import Chunk
from jagline.formats._cells import MISSING, as_ids, shown
from jagline.util._errors import JaglineError

_COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}
_THRESHOLD = re.compile(r"(>=|>|<=|<)?\s*(-?[0-9]+\.?[0-9]*)")
_YES, _NO = ("true", "yes", "t", "y"), ("false", "no", "f", "n")
_VALUES_SHOWN = 6


def settle_label(file: str, sample: ColumnSample, positive: str | None) -> Label:
    """From the column's first cells, and the user's `--positive` for it."""
    counts = pc.value_counts(_spelled(sample.cells)).to_pylist()
    values = {each["values"]: each["counts"] for each in counts if each["values"] not in MISSING}
    if positive and len(values) == 1 and not sample.mostly_numbers:  # as in click and none
        values |= {each["values"]: each["counts"] for each in counts if each["values"] == "none"}
    if not positive:
        _check_usual(file, sample, values)
        return Label(sample.name)
    wanted = _spelled(pa.array([positive]))[0].as_py()
    threshold = _THRESHOLD.fullmatch(wanted) if sample.mostly_numbers else None
    if threshold and (threshold[1] or len(values) > 2):
        return Label(sample.name, threshold[1] or ">=", threshold[2])
    if threshold and len(values) == 1:
        if _as_number(next(iter(values))) < float(threshold[2]):
            return Label(sample.name, ">=", threshold[2])
        raise JaglineError(
            f"{file}: {sample.name} is {_listed(values)} in all the first rows, so --positive {wanted} could be a "
            f"class or a threshold; pass --positive '={wanted}' or --positive '>={wanted}'"
        )
    wanted = wanted if wanted in values else wanted.removeprefix("=")
    if wanted not in values and len(values) > 1:
        raise JaglineError(f"--positive {positive} is none of the values of {sample.name} in {file}: {_listed(values)}")
    others = [value for value in values if value != wanted]
    return Label(sample.name, "=", wanted, others[0] if len(values) == 2 else None)


def _check_usual(file: str, sample: ColumnSample, values: dict[str, int]) -> None:
    """A stray cell is a bad row, and is reported with its line. Many of them are the column's own way."""
    if {"-1", "0", "1"} <= values.keys():
        raise JaglineError(
            f"{file}: {sample.name} holds -1, 0 and 1, but a label has two; use 0/1 or -1/1, or pass --positive 1"
        )
    unusual = sum(count for value, count in values.items() if not _is_usual(value))
    if (unusual > 1 and unusual > 0.1 * sum(values.values())) or 0 < unusual == sum(values.values()):
        middle = sorted(values, key=_as_number)[len(values) // 2]
        example = middle if sample.mostly_numbers else min(values, key=values.__getitem__)
        remedy = "the least value" if sample.mostly_numbers and len(values) > 2 else "the value"
        raise JaglineError(
            f"{file}: the label {sample.name} holds {_listed(values)}, and not 0/1, true/false, yes/no or shares from "
            f"0 to 1. Name {remedy} that counts as positive with --positive, such as --positive {shown(example)}"
        )


def read_label(chunk: Chunk, name: str, label: Label, *, soft: bool, required: bool) -> np.ndarray:
    """float32, with NaN for a missing cell unless one is `required`. With `soft`, any number from 0 to 1 is a label."""
    if label.test is None and required and not soft:
        return chunk.labels(name)
    numbers = chunk._parse_numbers(name)
    values = numbers.values
    missing = np.isnan(values) & ~numbers.unreadable & ~numbers.ambiguous
    if label.test is None:
        labels = np.where(values == -1, 0, np.where((values >= 0) & (values <= 1), values, np.nan))
        if numbers.unreadable.any():
            labels[_among(chunk, name, _YES)], labels[_among(chunk, name, _NO)] = 1, 0
        wanted = "a label is 0/1, -1/1, true/false, yes/no or a share from 0 to 1 (for others, see --positive)"
    elif label.test == "=":
        positive = _among(chunk, name, (label.positive,))
        known = ~missing if label.negative is None else _among(chunk, name, (label.negative,))
        labels = np.where(positive | known, positive, np.nan)
        wanted = f"the training labels are {label.positive!r} and {label.negative or 'others'!r}"
    else:
        labels = np.where(np.isnan(values), np.nan, _COMPARISONS[label.test](values, float(label.positive or 0)))
        wanted = "--positive compares numbers"
    bad = np.isnan(labels) if required else np.isnan(labels) & ~missing
    chunk.reject(bad, lambda row: f"{chunk._cell(name, row)}, but {wanted}")
    return labels.astype(np.float32)


def _among(chunk: Chunk, name: str, words: tuple[str | None, ...]) -> np.ndarray:
    return pc.is_in(_spelled(chunk.text(name)), pa.array(words, pa.string())).to_numpy(zero_copy_only=False)


def _spelled(cells: pa.Array) -> pa.Array:
    return pc.utf8_lower(as_ids(cells))


def _is_usual(value: str) -> bool:
    return value in (*_YES, *_NO) or _as_number(value) == -1 or 0 <= _as_number(value) <= 1


def _as_number(value: str) -> float:
    try:
        return float(value.replace(",", "."))
    except ValueError:
        return -np.inf


def _listed(values: dict[str, int]) -> str:
    more = f" and {len(values) - _VALUES_SHOWN:,} more" if len(values) > _VALUES_SHOWN else ""
    return ", ".join(map(shown, sorted(values)[:_VALUES_SHOWN])) + more
