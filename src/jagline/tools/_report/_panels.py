"""A recipe's report panels: their file, and their conversion from JSON to what the templates draw."""

import json
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jagline.runs._layout import REPORT_DATA
from jagline.runs._run import Run
from jagline.tools._report._charts import Chart, Drawing, Line, drawable_number, drawing, percentage, readable
from jagline.util._errors import JaglineError
from jagline.util._files import JSON_SIGNATURE, json_safe, read_versioned, refuse_foreign_file, replacing

# --- `report.json`: the scores, the warnings and the recipe's panels, which a run's other files cannot give.

_VERSION = 1


@dataclass(kw_only=True)
class Findings:
    """What `train` found out about the kept model. Earlier releases saved only `test` and `panels`.

    Args:
        validation: What `eval` would give for the validation rows of a run that has no test rows.
        rows: For "test" and "validation", a value that is equal for the same rows. None if the model has learnt them.
    """

    test: dict[str, Any] = field(default_factory=dict)
    panels: list[dict[str, Any]] = field(default_factory=list)
    validation: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    rows: dict[str, str | None] = field(default_factory=dict)


def save_findings(run: Run, found: Findings) -> None:
    with suppress(JaglineError):  # a finished run that is started again without its test files still has those scores
        if not found.test and (earlier := read_findings(run)).test:
            warnings = list(dict.fromkeys(earlier.warnings + found.warnings))
            found = replace(found, test=earlier.test, warnings=warnings, rows=earlier.rows | found.rows)
    content = {"format": "jagline-report", "version": _VERSION, "step": run.step} | vars(found)
    refuse_foreign_file(run.path / REPORT_DATA, JSON_SIGNATURE)
    with replacing(run.path / REPORT_DATA) as partial:
        partial.write_text(json.dumps(json_safe(content), separators=(",", ":")) + "\n", encoding="utf-8")


def read_findings(run: Run) -> Findings:
    """The saved findings. They are empty if the run has been trained further since, and so has another model."""
    path, empty = run.path / REPORT_DATA, Findings()
    if not path.exists():
        return empty
    content: Any = {"validation": {}, "warnings": [], "rows": {}} | read_versioned(path, "report", _VERSION)
    if lacking := [name for name, usual in vars(empty).items() if not isinstance(content.get(name), type(usual))]:
        raise JaglineError(f"{path} is damaged: it lacks {', '.join(lacking)}")
    return Findings(**{name: content[name] for name in vars(empty)}) if content.get("step") == run.step else empty


# --- From a panel's JSON to a card. Every value becomes a string or a number on the way.


class Bar(NamedTuple):
    name: str
    value: str
    left: float
    width: float


class Cell(NamedTuple):
    text: str
    is_number: bool
    shade: float


@dataclass(frozen=True)
class Card:
    """One titled box on the page. `kind` names the template's macro that draws `body`, and `split` its rows."""

    title: str
    kind: str
    body: Any
    notes: Sequence[str] = ()
    split: str = ""


def card_of(panel: Any) -> Card | None:
    """The card for a panel's JSON, or None for a kind that a later release has added."""
    try:
        if panel["kind"] not in _BODIES:
            return None
        (kind, body_of), notes = _BODIES[panel["kind"]], [str(panel["note"])] if panel["note"] else []
        return Card(str(panel["title"]), kind, body_of(panel), notes, str(panel["split"]))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        title = panel.get("title") if isinstance(panel, dict) else None
        raise JaglineError(f"the panel {title!r} is malformed ({type(error).__name__}: {error})") from error


def checked_panel(panel: Mapping[str, Any]) -> dict[str, Any]:
    """The panel as JSON values, once it is known that it can be drawn."""
    card_of(plain := json_safe(panel))
    return plain


def grid(columns: Iterable[Any], rows: Sequence[Sequence[Any]], *, shaded: bool = False) -> list[list[Cell]]:
    """A table's header, and then its rows."""
    names = [str(name) for name in columns]
    numbers = np.array([[drawable_number(cell) for cell in row] for row in rows]).reshape(len(rows), len(names))
    sizes = np.abs(np.nan_to_num(numbers))
    shares = sizes / (sizes.max(initial=0) or 1) if shaded else np.zeros_like(sizes)
    shades = (shares**0.7).round(2).tolist()  # the power lets small values show
    numeric = np.isfinite(numbers).any(0).tolist()
    cells = [list(map(Cell, map(_cell_text, row), numeric, own)) for row, own in zip(rows, shades, strict=True)]
    return [[Cell(name, is_number, 0) for name, is_number in zip(names, numeric, strict=True)], *cells]


def _cell_text(value: Any) -> str:
    """A table cell's text. Fractions get three decimals, so that they line up."""
    return f"{value:.3f}" if isinstance(value, float) and (0.001 <= abs(value) < 1000 or not value) else readable(value)


def _chart(panel: Mapping[str, Any]) -> Chart:
    lines = []
    for colour, (name, points) in enumerate(panel["lines"].items()):
        pairs = np.array([(drawable_number(x), drawable_number(y)) for x, y in points]).reshape(-1, 2)
        pairs = pairs[np.isfinite(pairs[:, 0])]
        lines.append(Line(name, pairs[:, 0], pairs[:, 1], colour))
    return Chart(lines, str(panel["x"]), str(panel["y"]), bool(panel["diagonal"]))


def _bars(panel: Mapping[str, Any]) -> list[Bar]:
    pairs = [(str(name), drawable_number(value)) for name, value in panel["bars"]]
    ends = [0.0, *(value for _, value in pairs if not math.isnan(value))]
    low, span, text = min(ends), max(ends) - min(ends) or 1, percentage if panel["percent"] else readable
    bars = []
    for name, value in pairs:
        start, stop = sorted(100 * (end - low) / span for end in (0, 0 if math.isnan(value) else value))
        bars.append(Bar(name, text(value), round(start, 1), round(stop - start, 1)))
    return bars


def _texts(panel: Mapping[str, Any]) -> dict[str, list[tuple[str, float]]]:
    def strength(mark: Any) -> float:
        return round(min(drawable_number(mark), 1), 2) if drawable_number(mark) > 0 else 0

    texts = panel["texts"].items()
    return {name: [(str(piece), strength(mark)) for piece, mark in pieces] for name, pieces in texts}


def _graph(panel: Mapping[str, Any]) -> Drawing:
    def triples(name: str) -> list[tuple[int, int, str]]:
        found = [(operator.index(one), operator.index(other), str(text)) for one, other, text in panel[name]]
        if any(min(one, other) < 0 for one, other, _ in found):
            raise ValueError(f"its {name} hold a negative number")
        return found

    return drawing([str(caption) for caption in panel["rows"]], triples("nodes"), triples("edges"))


_BODIES: dict[str, tuple[str, Callable[[Mapping[str, Any]], Any]]] = {
    "curves": ("chart", _chart),
    "bars": ("bars", _bars),
    "table": ("table", lambda panel: grid(panel["columns"], panel["rows"], shaded=bool(panel["shaded"]))),
    "marked_text": ("texts", _texts),
    "graph": ("graph", _graph),
}
