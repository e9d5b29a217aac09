"""The history of a chain of `--continue-from` runs: kept in each run's settings, and shown in its report."""

import math
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jagline as jl
from jagline.recipes.panels import Curves, Panel, Table
from jagline.util._messages import say

LINEAGE = "lineage"  # in `Run.settings`: the latest runs of the chain, oldest first, down to that run itself
_MOST_RUNS = 400


def lineage_after(earlier: jl.Run, out: Any, rows: int, changes: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The earlier run's chain, with an entry added for the new run `out`. `changes` is `Setup.changes`."""
    *older, last = earlier.settings.get(LINEAGE) or [{"run": Path(earlier.url or earlier.path).name}]
    own = {
        "run": Path(out).name,
        "date": f"{datetime.now(UTC):%Y-%m-%d %H:%M}",
        "rows": rows,
        "from": weights_id(earlier),
        "before": {},
    }
    from jagline.tools._report._panels import as_json  # here, so that packing needs no torch

    return as_json([*older, last | {"valid": earlier.metrics}, own | dict(changes)][-_MOST_RUNS:])


def weights_id(run: jl.Run) -> str:
    """A string that identifies the run's kept weights."""
    return run._summary.get("checksum") or f"step {run.step}"


def announce(changes: Mapping[str, Any]) -> None:
    before = changes.get("before", {})
    scores = ", ".join(f"{name} {value:.4f}" for name, value in before.items() if isinstance(value, float))
    say(f"the earlier model on the new rows: {scores or 'they cannot be scored'}")
    say(f"ids added: {changes.get('added', 0):,}; forgotten: {changes.get('forgotten', 0):,}")
    if changes.get("shifted"):
        say(f"warning: the values of these columns have shifted since the earlier run: {', '.join(changes['shifted'])}")


def panels(run: jl.Run) -> Iterator[Panel]:
    if not (chain := run.settings.get(LINEAGE)):
        return
    chain = [*chain[:-1], chain[-1] | {"valid": run.metrics}]
    if (metric := next((name for name in chain[-1]["before"] if name != "rows"), None)) is None:
        return

    def score(entry: Mapping[str, Any], when: str) -> float | None:
        value = entry.get(when, {}).get(metric)
        return round(value, 4) if value is not None and math.isfinite(value) else None

    names = {"before": "the earlier model, on this run's rows", "valid": "this run's model, on its validation rows"}
    lines = {
        name: [(number, value) for number, entry in enumerate(chain, 1) if (value := score(entry, when)) is not None]
        for when, name in names.items()
    }
    if lines := {name: points for name, points in lines.items() if points}:
        yield Curves(title="Scores along the chain of runs", x="run", y=metric, lines=lines)
    yield Table(
        title="The chain of runs",
        note="Before it trains, each run scores its rows with the model that it continues. Dates are in UTC.",
        columns=["run", "date", "rows", f"{metric} before", "ids added", "forgotten", "shifted columns"],
        rows=[
            [
                *(entry.get(name) for name in ("run", "date", "rows")),
                score(entry, "before"),
                *(entry.get(name) for name in ("added", "forgotten")),
                ", ".join(entry.get("shifted", ())),
            ]
            for entry in chain
        ],
    )
