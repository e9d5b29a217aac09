"""What `eval` adds to a task's scores: an interval for the main one, and the shares of unknown ids."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jagline.loading._memory_store import MemoryStore
from jagline.pipeline._task import Encoded, Task
from jagline.util._estimates import Estimate, interval
from jagline.util._messages import quietly

if TYPE_CHECKING:
    from jagline.pipeline._scorer import Scorer

MOST_LEARNT = 0.01  # the share of rows that may be copies of training rows by chance
_FOLDS, _LEAST_IN_A_FOLD = 20, 5
_ROWS_SCORED_AGAIN = 2000  # or a tenth of the rows, if that is more


def evaluation(scorer: Scorer, encoded: Encoded) -> dict[str, Any]:
    """The task's scores as plain numbers, with `auc_low` and `auc_high` after a main metric `auc`, and `unknown`."""
    task, result = scorer.task, {}
    scores = task.evaluate(scorer, encoded)
    if scorer._team.rank:
        return {}
    main = next(iter(metric_names(task, scores)), None)
    for name, value in scores.items():
        result[name] = float(value) if isinstance(value, Estimate) else value
        if name != main:
            continue
        if isinstance(value, Estimate):
            low, high = np.clip(interval(value, encoded._groups()), 0, value.best or math.inf).tolist()
            if math.isnan(low) and not math.isnan(value):  # too few rows to rule anything out
                low, high = 0.0, float(value.best or math.inf)
        elif type(task).evaluate is Task.evaluate:  # an `evaluate` of the user's own is called just once
            rows = max(_ROWS_SCORED_AGAIN, len(encoded.store) // 10)
            low, high = interval(by_folds(name, [(scorer, encoded, value)], rows)[0])
        else:
            continue
        result |= {f"{name}_low": low, f"{name}_high": high}
    return result | ({"unknown": dict(unknown)} if (unknown := encoded.unknown()) or task._has_ids else {})


def metric_names(task: Task, scores: Mapping[str, Any]) -> list[str]:
    """The scores that can be compared, the main one first."""
    names = [name for name, value in scores.items() if isinstance(value, Estimate)]
    names = names or [name for name, value in scores.items() if isinstance(value, (float, np.floating))]
    return sorted(names, key=lambda name: name != task._main_metric)


def by_folds(name: str, scored: Sequence[tuple[Any, Encoded, float]], rows: float = math.inf) -> list[Estimate]:
    """For a metric that gives only a number: each (scorer, rows, score) as an estimate whose units are folds of rows.

    About `rows` rows are scored again, in twenty random folds of whole groups. All scorers get the same folds.
    """
    first = scored[0][1]
    groups = first._groups()
    units = np.arange(len(first.store)) if groups is None else np.unique(groups, return_inverse=True)[1]
    count = int(np.clip((units.max() + 1) // _LEAST_IN_A_FOLD, 2, _FOLDS))
    share = min(1, rows / len(units))
    folds = (np.random.default_rng(0).permutation(units.max() + 1) % round(count / share))[units]
    values = np.array(
        [[_score_on(scorer, encoded, folds == fold, name) for scorer, encoded, _ in scored] for fold in range(count)]
    )
    values = values[np.isfinite(values).all(1)]
    count = len(values)
    shifts = (values - values.mean(0)) * math.sqrt(share / count / (count - 1)) if count > 1 else values
    return [Estimate(score, own.__getitem__, count) for (_, _, score), own in zip(scored, shifts.T, strict=True)]


def _score_on(scorer: Scorer, encoded: Encoded, mask: np.ndarray, name: str) -> float:
    parts, start = [], 0
    for batch in encoded.store.batches():
        parts.append(batch.filter(mask[start : start + len(batch)]))
        start += len(batch)
    (fold := MemoryStore(parts)).metadata.update(encoded.store.metadata)
    alone = copy.copy(scorer)
    alone._scoring = replace(scorer._scoring, workers=1)
    # A metric may refuse a few rows, as AUC does those of one class.
    with quietly(), warnings.catch_warnings(action="ignore"), suppress(Exception):
        return float(scorer.task.evaluate(alone, replace(encoded, store=fold, _same_rows=()))[name])
    return math.nan
