"""What a continued run refuses, so that a daily job can be left alone. `--accept` lets each kind pass."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jagline.features._shifts import RUNS_COMPARED
from jagline.pipeline._options import Running
from jagline.runs._run import Run, require_finished
from jagline.util._errors import JaglineError
from jagline.util._messages import say

_LEAST_OF_A_CLASS = 10
_LEAST_ROWS = 100  # a few rows that are all ranked wrongly have an interval of no width
# For each main metric, the least gain over a constant from which a model can be seen to collapse: for AUC, 0.65.
_COLLAPSING = {"auc": 0.3, "accuracy": 0.2, "rmse": 0.1, "relative_error": 0.1}
_BACKWARDS, _SHARE_LEFT = -0.1, 1 / 4


def refuse_unfinished(earlier: Run, running: Running) -> None:
    if "unfinished" not in running.accepted or not earlier._summary:
        require_finished(earlier, "To continue it as it is, without the rest of its rows, pass --accept unfinished")


def refuse_bad_rows(changes: Mapping[str, Any], chain: Sequence[Mapping[str, Any]], running: Running) -> None:
    """`changes` are the new run's, and `chain` has the earlier runs, oldest first."""
    found = {}
    if repeated := changes.get("repeated"):
        by = chain[-ago]["run"] if 0 < (ago := repeated.get("runs_ago", 0)) <= len(chain) else None
        found["repeated"] = (
            f"the chain has already learnt {repeated['share']:.0%} of these rows"
            + (f", the most in {by}" if by else ""),
            "Give only the new rows or, to learn these twice,",
        )
    elif share := changes.get("learnt_validation"):
        found["repeated"] = (
            f"the chain has learnt {share:.0%} of the rows of --valid, or learns them now as rows that it held out",
            "Validate on later rows or, to validate on these,",
        )
    if broken := list(changes.get("broken") or _collapse(changes.get("before", {}), chain)):
        found["shifted"] = (
            f"the new rows look broken: {'; '.join(broken)}",
            "Mend what writes them or, if the change is real,",
        )
    if refused := {kind: parts for kind, parts in found.items() if kind not in running.accepted}:
        accept = ",".join(sorted({*running.accepted, *refused}))
        problems, remedies = zip(*refused.values(), strict=True)
        remedy = remedies[0] if len(remedies) == 1 else "Give the right rows or, to train on these,"
        raise JaglineError(f"{'; and '.join(problems)}. {remedy} pass --accept {accept}")
    for problem, _ in found.values():
        say(f"warning: {problem}")


def _collapse(before: Mapping[str, Any], chain: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Ids that were renumbered, or labels that were shuffled or swapped, show only in the earlier model's score.

    A validation score may be far better than the next day's, so it can only show that the labels were swapped.
    """
    if (metric := next((name for name in _COLLAPSING if f"{name}_high" in before), None)) is None:
        return
    if before["rows"] < _LEAST_ROWS:
        return
    if metric == "auc" and min(share := before.get("mean_label", 0.5), 1 - share) * before["rows"] < _LEAST_OF_A_CLASS:
        return
    earlier = [entry["before"] for entry in chain[-RUNS_COMPARED:] if entry.get("before", {}).get(metric) is not None]
    # Validation gives no baseline, so it is measured against today's.
    validated = {f"baseline_{metric}": before.get(f"baseline_{metric}")} | chain[-1].get("valid", {})
    scores = sorted(earlier or [validated], key=lambda each: _gain(metric, each.get(metric), each))
    usual = scores[(len(scores) - 1) // 2]
    good = _gain(metric, usual.get(metric), usual)
    at_best = max(_gain(metric, before[f"{metric}_{end}"], before) for end in ("low", "high"))
    if good >= _COLLAPSING[metric] and at_best < (good * _SHARE_LEFT if earlier else _BACKWARDS):
        now, then = (f"{each[metric]:{'.3f' if metric == 'auc' else '.3g'}}" for each in (before, usual))
        yield f"the earlier model's {'AUC' if metric == 'auc' else metric} on them is {now}, where {then} is usual"


def _gain(metric: str, score: float | None, beside: Mapping[str, Any]) -> float:
    """How much of the way from a constant's score to a perfect one a score has come. `beside` has its references."""
    baseline = {"auc": 0.5, "relative_error": 1.0}.get(metric) or beside.get(f"baseline_{metric}")
    best = 1 if metric in ("auc", "accuracy") else 0
    if score is None or baseline in (None, best):
        return 0
    if metric == "rmse":  # labels that have all moved alike are judged by their mean, and not here
        bias = (beside.get("mean_score") or 0) - (beside.get("mean_label") or 0)
        score = math.sqrt(max(0, score**2 - bias**2))
    return (score - baseline) / (best - baseline)
