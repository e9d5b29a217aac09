"""`compare`: two models on the same rows, and whether the new one is worse."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jagline.pipeline._evaluation import MOST_LEARNT, by_folds, metric_names
from jagline.pipeline._scorer import Scorer
from jagline.pipeline._task import Encoded, Task
from jagline.remote._cache import temporary_folder
from jagline.store._manifest import is_store
from jagline.store._store import Store
from jagline.util._errors import JaglineError, choices
from jagline.util._estimates import Estimate, difference, interval
from jagline.util._messages import quietly, say

_ROUNDING = 1e-5  # relative. A run and its export may differ by this much, and do so on every row alike.
_NO_WIDTH = 1e-12
_CONSTANT = "are the same for every row"
_FEWEST_UNITS = 6  # fewer all favour one of two equal models more than 5% of the time


def compare(old: Scorer, new: Scorer, paths: Sequence[str], metric: str | None = None) -> dict[str, Any]:
    """What `jagline compare --json` gives. The scorers are of one recipe."""
    with temporary_folder() as scratch:
        old_rows, new_rows = _same_rows(old, new, paths, scratch)
        for role, scorer, rows in (("OLD", old, old_rows), ("NEW", new, new_rows)):
            if (share := scorer._learnt_share(rows)) > MOST_LEARNT:
                raise JaglineError(
                    f"{role} has learnt from {share:.0%} of the rows of {', '.join(paths)}, which would favour it. "
                    "Compare on rows that neither model has trained on, such as the next day's"
                )
        old_scores, new_scores = old.task.evaluate(old, old_rows), new.task.evaluate(new, new_rows)
        names = [name for name in metric_names(new.task, new_scores) if name in old_scores]
        metric = metric or next(iter(names), "")
        if metric not in names:
            raise JaglineError(f"these models have no metric {metric!r} in common; {choices(metric, names)}")
        before, after = old_scores[metric], new_scores[metric]
        found = [groups for rows in (old_rows, new_rows) if (groups := rows._groups()) is not None]
        groups = min(found, key=lambda each: len(np.unique(each)), default=None)  # one model may know more users
        sign = 1 if _higher_is_better(new.task, metric, after) else -1
        units = _independent_units(metric, new_rows, groups)
        if not math.isfinite(after - before) or units < 2:
            low = high = math.nan
        elif isinstance(before, Estimate) and isinstance(after, Estimate):
            low, high = interval(difference(after, before), groups)
        else:
            low, high = interval(difference(*by_folds(metric, [(new, new_rows, after), (old, old_rows, before)])))
        if high - low < _NO_WIDTH and len(new_rows.store) < _FEWEST_UNITS:
            low = high = math.nan
        elif high - low < _NO_WIDTH:
            low, high = _when_all_units_agree(before, after, units, is_one_model=old._version == new._version)
        elif (best := _top_of_scale(after)) and low <= -before and high >= best - before:  # it rules nothing out
            low = high = math.nan
        fault = _fault(new, new_rows) or (math.isfinite(before) and not math.isfinite(after) and "are not finite")
        if fault == _CONSTANT and _fault(old, old_rows) == _CONSTANT:  # the rows may be all alike
            fault = False

    if fault:
        say(f"NEW is worse: its scores {fault}")
    elif math.isfinite(after) and not math.isfinite(before):
        say("warning: OLD's scores are not finite, so NEW cannot be worse")
    elif math.isnan(low):
        raise JaglineError(
            f"{metric} cannot be compared on {', '.join(paths)}: no difference could show in so few rows. Give more, "
            "with all their labels"
        )
    least, most = sorted([sign * low, sign * high])  # of NEW's gain
    result = {"metric": metric, "old": float(before), "new": float(after), "low": low, "high": high}
    result["worse"] = bool(fault or most < -_ROUNDING * abs(before))
    result["rows"] = old_scores.get("rows", len(old_rows.store))
    if not (fault or math.isnan(low)):
        say(_verdict(metric, least, most, _ROUNDING * abs(before)))
    return result | ({} if groups is None else {"groups": len(np.unique(groups))})


def _verdict(metric: str, least: float, most: float, rounding: float) -> str:
    """What the interval of NEW's gain shows, and no more."""
    if most < -rounding:
        return f"NEW is worse, by {-most:.2g} to {-least:.2g} of {metric}"
    if least > rounding:
        return f"NEW is better, by {least:.2g} to {most:.2g} of {metric}"
    if max(-least, most) <= rounding:
        return f"OLD and NEW have the same {metric} on these rows"
    return f"these rows do not show which is better: NEW may be worse by up to {max(0, -least):.2g} of {metric}"


def _independent_units(metric: str, rows: Encoded, groups: np.ndarray | None) -> int:
    """The number of groups, or else of rows. An AUC rests on no more than the rows of its rarer label."""
    count = len(rows.store)
    units = count if groups is None or groups.min() == groups.max() else len(np.unique(groups))
    if metric == "auc" and (labels := rows._column("label")) is not None and labels.size == count:
        units = min(units, (labels > 0).sum(), (labels <= 0).sum())
    return int(units)


def _when_all_units_agree(before: float, after: float, units: int, *, is_one_model: bool) -> tuple[float, float]:
    """The jackknife gives no width if every unit shows the same change. Yet some share of further ones might not."""
    change, unseen = after - before, 1 - 0.025 ** (1 / units)  # the exact binomial bound
    if units < _FEWEST_UNITS and abs(change) > _NO_WIDTH:
        return math.nan, math.nan
    if is_one_model or not (best := _top_of_scale(after)):
        return change, change
    return change - unseen * (best + change), change + unseen * (best - change)


def _top_of_scale(score: float) -> float:
    """For a score that runs from 0 to this number. 0 for any other, such as a loss."""
    return score.best if isinstance(score, Estimate) else 0


def _same_rows(old: Scorer, new: Scorer, paths: Sequence[str], scratch: Path) -> tuple[Encoded, Encoded]:
    """The rows that both models can read, as each encodes them. They get the same weights and groups."""
    are_alike = old.task._reads_any_store or old.task.preprocessor.row_settings == new.task.preprocessor.row_settings
    if not are_alike and any(map(is_store, paths)):
        raise JaglineError("OLD and NEW encode rows differently, so no store suits both; give the raw files")
    first, skipped = _packed(old, paths, scratch / "old", {})
    second, others = (first, skipped) if old.task._reads_any_store else _packed(new, paths, scratch / "new", {})
    if skipped != others:
        both = {file: skipped.get(file, set()) | others.get(file, set()) for file in skipped | others}
        say("rows that either model cannot read are left out for both")
        with quietly():
            first, second = (
                _packed(old, paths, scratch / "old-", both)[0],
                _packed(new, paths, scratch / "new-", both)[0],
            )
    old.task._compare_with(new.task)
    new.task._compare_with(old.task)
    old_rows, new_rows = old.task.encoded(first), new.task.encoded(second)
    sizes = len(old_rows.store), len(new_rows.store)
    if sizes[0] != sizes[1] or old.task._fingerprint(old_rows.store) != new.task._fingerprint(new_rows.store):
        found = "other labels" if sizes[0] == sizes[1] else f"{sizes[0]:,} and {sizes[1]:,} rows"
        raise JaglineError(
            f"OLD and NEW read {found} from {', '.join(paths)}, so their scores cannot be compared. Train both for the "
            "same task, with the same options for the labels"
        )
    shared: dict[str, Any] = {"_paths": paths, "_same_rows": (old_rows.store, new_rows.store)}
    return replace(old_rows, **shared), replace(new_rows, **shared)


def _packed(
    scorer: Scorer, paths: Sequence[str], out: Path, left_out: Mapping[str, set[int]]
) -> tuple[Store, dict[str, set[int]]]:
    """The labelled rows without the lines `left_out`, and the lines that were bad, which the cache does not keep."""
    packer, preprocessor, scoring = scorer._packer, scorer.task.preprocessor, scorer._scoring
    with scoring._or(scorer.run.settings)._reading():
        how = {"purpose": "evaluate", "training_columns": scorer._training_columns, "_left_out": left_out}
        if (source := packer.source(paths, scoring, **how)).stores:
            return packer.rows(source, preprocessor), {}
        store = preprocessor.write(source, out, packer._metadata_for(source))
    source.bad_rows.report()
    return store, source.bad_rows._lines


def _higher_is_better(task: Task, metric: str, score: float) -> bool:
    if isinstance(score, Estimate):
        return score.best > 0
    from jagline.training.evaluation._metrics import as_metrics, direction_of

    if (direction := direction_of(metric, as_metrics(task.metrics))) is None:
        raise JaglineError(
            f"nothing says whether a higher {metric} is better. Choose another --metric, or in the recipe give this "
            "one a name with `error`, `loss` or `accuracy` in it"
        )
    return direction == "max"


def _fault(scorer: Scorer, encoded: Encoded) -> str | None:
    """What is wrong with a model whose outputs are NaN or all alike. A sound one is cleared by its first batch."""
    first: list[np.ndarray] = []
    count = 0
    for _, outputs in scorer.stream(encoded):
        if not (arrays := list(_numbers(outputs))):
            return None
        if any(np.isnan(array).any() for array in arrays):
            return "are not numbers (NaN)"
        first = first or [array[0] for array in arrays]
        count += len(arrays[0])
        for array, row in zip(arrays, first, strict=False):
            if array.shape[1:] != row.shape or not np.allclose(array, row, rtol=1e-6, atol=1e-7):
                return None
    return _CONSTANT if count >= _FEWEST_UNITS else None


def _numbers(outputs: Any) -> Iterator[np.ndarray]:
    """The arrays of floats in a model's outputs."""
    if isinstance(outputs, (Mapping, tuple)):
        for part in outputs.values() if isinstance(outputs, Mapping) else outputs:
            yield from _numbers(part)
    elif hasattr(outputs, "offsets"):  # a Ragged
        yield from _numbers(outputs.values)
    elif getattr(outputs, "ndim", 0) and len(outputs) and "float" in str(outputs.dtype):
        yield outputs if isinstance(outputs, np.ndarray) else outputs.double().numpy()
