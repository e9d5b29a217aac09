"""What a continued run refuses, so that a daily job can be left alone. `--accept` lets each kind pass."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import median_low
from typing import Any

from jagline.features._shifts import RUNS_COMPARED
from jagline.pipeline._options import Running
from jagline.runs._run import Run, require_finished
from jagline.util._errors import JaglineError
from jagline.util._messages import say

_LEAST_OF_A_CLASS = 10
_LEAST_ROWS = 100  # a few rows that are all ranked wrongly have an interval of no width
_GOOD_AUC, _BACKWARDS_AUC, _SHARE_LEFT = 0.65, 0.45, 1 / 4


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
    if (high := before.get("auc_high")) is None or before["rows"] < _LEAST_ROWS:
        return
    if min(share := before.get("mean_label", 0.5), 1 - share) * before["rows"] < _LEAST_OF_A_CLASS:
        return
    earlier = [auc for entry in chain[-RUNS_COMPARED:] if (auc := entry.get("before", {}).get("auc")) is not None]
    usual = median_low(earlier or [chain[-1].get("valid", {}).get("auc") or 0])
    if usual >= _GOOD_AUC and high < (0.5 + (usual - 0.5) * _SHARE_LEFT if earlier else _BACKWARDS_AUC):
        yield f"the earlier model's AUC on them is {before['auc']:.3f}, where {usual:.3f} is usual"
