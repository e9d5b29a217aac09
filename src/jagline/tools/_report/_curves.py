"""The charts of the runs' histories."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jagline.tools._report._charts import Line, chart
from jagline.tools._report._panels import Card
from jagline.tools._report._runs import Facts

_LOSSES = {"loss": "training", "valid_loss": "validation", "valid_batch_loss": "validation batch"}
_PROGRESS = {
    "lr": "Learning rate",
    "rows_per_second": "Throughput, in rows a second",
    "gradient_norm": "Gradient norm",
    "skipped": "Skipped steps",
}
_FROM_ZERO = ("lr", "rows_per_second", "skipped")
_COUNTERS = ("step", "epoch", "rows")


def curves(runs: Sequence[Facts]) -> Iterator[Card]:
    """Alone, a run has its losses in one chart. Side by side, a chart has one key, and a colour is a run."""
    by_rows = len({(run.settings.get("batch_size"), run.settings.get("token_budget")) for run in runs}) > 1
    alone = len(runs) == 1
    for title, keys in _charts(runs).items():
        lines = [
            _line(run, key, name if alone else run.name, place if alone else run.colour, by_rows=by_rows)
            for run in runs
            for place, (key, name) in enumerate(keys.items())
            if key in run.history
        ]
        from_zero = any(key in _FROM_ZERO for key in keys)
        if lines and ("skipped" not in keys or any((line.y > 0).any() for line in lines)):
            yield Card(title, chart(lines, "rows" if by_rows else "step", counted=True, from_zero=from_zero))


def _charts(runs: Sequence[Facts]) -> dict[str, Mapping[str, str]]:
    """Each chart's title, and the keys in it with their names."""
    logged = dict.fromkeys(key for run in runs for key in run.history)
    others = [key for key in logged if key not in (*_LOSSES, *_PROGRESS, *_COUNTERS) and not key.startswith("seconds_")]
    scores = {key: key.removeprefix("valid_") for key in others if key.startswith("valid_")}
    charts: dict[str, Mapping[str, str]] = {"Loss": _LOSSES}
    if len(runs) > 1:
        charts = {f"{name.capitalize()} loss": {key: name} for key, name in _LOSSES.items()}
    charts |= {f"Validation {name}": {key: name} for key, name in scores.items() if not _repeats_the_loss(runs, key)}
    charts |= {f"Loss term {key}": {key: key} for key in others if key not in scores}
    return charts | {title: {key: key.replace("_", " ")} for key, title in _PROGRESS.items()}


def _repeats_the_loss(runs: Sequence[Facts], key: str) -> bool:
    """As `logloss` usually does."""
    pairs = [(run.history[key], run.history.get("valid_loss")) for run in runs if key in run.history]
    return all(loss is not None and loss.shape == own.shape and np.allclose(own, loss, atol=0) for own, loss in pairs)


def _line(run: Facts, key: str, name: str, colour: int, *, by_rows: bool) -> Line:
    steps, rows, values = run.history[key].T
    x = rows if by_rows else steps
    is_score = key.startswith("valid_") and key != "valid_batch_loss"
    return Line(name, x, values, colour, ringed=next(iter(x[steps == run.kept_step]), None) if is_score else None)
