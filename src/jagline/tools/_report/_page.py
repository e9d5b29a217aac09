"""`report`: reading the runs' folders, and putting the page together."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from jagline import __version__
from jagline.remote import _objects
from jagline.remote._copies import output_at
from jagline.remote._objects import as_url
from jagline.runs._layout import HISTORY, PAGE_SIGNATURE, REPORT_DATA, REPORT_PAGE
from jagline.runs._run import Run, summarise_run
from jagline.store._store import Store
from jagline.tools._report._charts import ABSENT, Chart, Line, drawable_number, duration, percentage, readable
from jagline.tools._report._panels import Card, Findings, card_of, grid, read_findings
from jagline.util._errors import JaglineError, without_secrets
from jagline.util._files import NewerFormatError, PathLike, explaining_os_errors, refuse_foreign_file

# --- What the page says about one run, read from its folder.

_TRAINED_SHAPE = re.compile(r"\[([\d, ]*)\], in group")
_DIGEST = re.compile("[0-9a-f]{16,}(-[0-9a-f]{16,})*")
_UNKNOWN_SHOWN = 3


class Score(NamedTuple):
    value: str
    interval: str = ""


class RunFacts:
    """A run, ready for the page.

    Attributes:
        history: For each key of `metrics.jsonl`, an array of (step, rows, value), with NaN for null.
        scores: The test and validation scores, where the run has them.
        rows: For each of those splits, a value that is equal for runs which were scored on the same rows.
        seconds: The time spent in each phase.
    """

    def __init__(self, run: Run, name: str, colour: int) -> None:
        self.name, self.colour, self.finished = name, colour, run.finished
        self.recipe = str(run.settings.get("recipe", ""))
        summary, self.history = summarise_run(run), _history(run)
        found, self.cards = _findings(run)
        scores = {"test": found.test, "validation": found.validation | run.metrics}
        self.scores = {split: flat for split, own in scores.items() if (flat := _single_scores(own))}
        rows = _encoded_rows(run) | found.rows
        self.rows = {split: str(known or f"those of {name}") for split, known in rows.items()}
        self.seconds = {
            key.removeprefix("seconds_"): spent
            for key, points in self.history.items()
            if key.startswith("seconds_") and (spent := float(np.nansum(points[:, 2]))) > 0
        }
        self.outline = list(_outline(summary, self.history, self.seconds))
        self.kept_step = drawable_number(summary.get("kept_step"))
        leaks = run.settings.get("leaks", {}) if self.recipe else {}
        self.warnings = list(dict.fromkeys(map(str, [*leaks.values(), *found.warnings])))
        attached = _recipe_settings(run.settings) if self.recipe else {"attached": run.settings}
        length = {"steps": summary.get("total_steps"), "trained parameters": _trained_parameters(run)}
        self.settings = dict(_flatten_settings(attached | length | summary["settings"]))


def _by_short_name(runs: Sequence[Run]) -> dict[str, Run]:
    """The distinct runs, each named by the shortest end of its path that tells it from the others."""
    by_path = {tuple(without_secrets(run.url or os.path.normpath(run.path)).split("/")): run for run in runs}

    def name(path: tuple[str, ...]) -> str:
        others = by_path.keys() - {path}
        ends = (path[-count:] for count in range(1, len(path) + 1))
        return "/".join(next((end for end in ends if all(other[-len(end) :] != end for other in others)), path))

    return {name(path): run for path, run in by_path.items()}


def _encoded_rows(run: Run) -> dict[str, str | None]:
    """For a run that has no record of its rows. These values are equal only if the rows were also encoded alike."""
    rows: dict[str, str | None] = {"test": None, "validation": json.dumps(run._config["settings"].get("valid"))}
    with suppress(JaglineError):
        rows["test"] = Store(run.path / "test").fingerprint
    return rows


def _history(run: Run) -> dict[str, np.ndarray]:
    points = defaultdict(list)
    path = run.path / HISTORY
    try:
        with explaining_os_errors(f"read {path}"):
            lines = run.history
        for line in lines:
            place = drawable_number(line["step"]), drawable_number(line.get("rows", line["step"]))
            for key, value in line.items():
                points[key].append((*place, drawable_number(value)))
    except (KeyError, TypeError, ValueError) as error:
        raise JaglineError(f"{path} is damaged ({error!r}); each line must be a JSON object with a step") from error
    arrays = {key: np.array(own) for key, own in points.items()}
    return {key: usable for key, own in arrays.items() if len(usable := own[np.isfinite(own[:, :2]).all(1)])}


def _findings(run: Run) -> tuple[Findings, list[Card]]:
    try:
        found = read_findings(run)
        cards = [card for panel in found.panels if (card := card_of(panel))]
    except NewerFormatError:
        raise
    except JaglineError as error:
        raise JaglineError(
            f"{error}; run the same `jagline train` again to rewrite {run.path / REPORT_DATA}, or remove that file"
        ) from error
    split, scores = ("test", found.test) if found.test else ("validation", found.validation)
    groups = {name: group for name, group in scores.items() if isinstance(group, dict) and name != "unknown"}
    return found, [*cards, *(_score_table(name, group, split) for name, group in groups.items())]


def _score_table(name: str, group: Mapping[str, Any], split: str) -> Card:
    """A group of scores, such as those of each label or baseline."""
    rows = {key: own if isinstance(own, dict) else {"score": own} for key, own in group.items()}
    columns = list(dict.fromkeys(column for own in rows.values() for column in own))
    cells = [[key, *map(own.get, columns)] for key, own in rows.items()]
    return Card(f"Scores of the {name}", "table", grid(["", *columns], cells), split=split)


def _single_scores(scores: Mapping[str, Any]) -> dict[str, Score]:
    """The scores that are single values, with their intervals; then the largest shares of unknown ids, and `rows`."""
    single = {name: value for name, value in scores.items() if not isinstance(value, (dict, list))}
    shown = {}
    while single:
        value = single.pop(name := next(iter(single)))
        has_interval = {f"{name}_low", f"{name}_high"} <= single.keys()
        ends = [readable(single.pop(f"{name}_{end}")) for end in ("low", "high") if has_interval]
        shown[name] = Score(readable(value), " to ".join(ends))
    shares = scores["unknown"] if isinstance(scores.get("unknown"), dict) else {}
    largest = sorted(((drawable_number(share), name) for name, share in shares.items()), reverse=True)
    shown |= {f"unknown {name}": Score(percentage(share)) for share, name in largest[:_UNKNOWN_SHOWN]}
    return {name: shown[name] for name in sorted(shown, key="rows".__eq__)}


def _outline(summary: Mapping[str, Any], history: Mapping[str, np.ndarray], seconds: dict[str, float]) -> Iterator[str]:
    last = {key: float(history[key][-1, 2]) if key in history else 0.0 for key in ("step", "epoch", "rows")}
    step, total = max(drawable_number(summary["step"]), last["step"]), drawable_number(summary.get("total_steps"))
    if not summary["finished"]:
        yield f"unfinished, at step {readable(step)}" + ("" if math.isnan(total) else f" of {readable(total)}")
    elif step < total:
        yield f"stopped early, at step {readable(step)} of {readable(total)}"
    else:
        yield f"finished at step {readable(step)}"
    if last["rows"]:
        epochs = round(last["epoch"], 2)
        yield from ("1 epoch" if epochs == 1 else f"{epochs:g} epochs", f"{readable(last['rows'])} rows")
    if seconds:
        yield duration(sum(seconds.values()))
    if summary.get("metrics"):
        yield f"kept the model of step {readable(summary.get('kept_step'))}"


def _trained_parameters(run: Run) -> int:
    shapes = (_TRAINED_SHAPE.search(str(text)) for text in run._config["settings"].get("parameters", {}).values())
    return sum(math.prod(map(int, re.findall(r"\d+", shape[1]))) for shape in shapes if shape)


def _recipe_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """What was chosen, without the records that a run keeps beside that."""
    chosen = {
        name: value
        for name, value in settings.items()
        if name in ("options", "setup", "training", "columns") or not isinstance(value, (dict, list))
    }
    chain = settings.get("lineage")
    return chosen | ({"continues": chain[-2]["run"]} if chain else {})


def _flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Nested settings as (dotted name, text), without unset ones or an optimiser's that are switched off."""
    for name, value in settings.items():
        if prefix.startswith("optimizer.") and not value:
            continue
        if isinstance(value, list) and any(isinstance(item, (dict, list)) for item in value):
            value = {str(number): item for number, item in enumerate(value, 1)}
        if isinstance(value, Mapping):
            yield from _flatten_settings(value, f"{prefix}{name}.")
        elif value not in (None, [], ""):
            yield prefix + name, str(value) if name == "seed" else _setting_text(value)


def _setting_text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_setting_text, value))
    if isinstance(value, str):
        return value[:8] if _DIGEST.fullmatch(value) else without_secrets(value)
    if value is None or isinstance(value, bool):
        return {None: "none", True: "yes", False: "no"}[value]
    return f"{value:,}" if isinstance(value, int) else f"{value:.6g}"


def _on_same_rows(runs: Sequence[RunFacts], split: str) -> list[list[RunFacts]]:
    """The runs, in groups that were scored on the same rows of this split."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.rows[split]].append(run)
    return list(groups.values())


# --- The charts of the runs' histories.

_LOSSES = {"loss": "training", "valid_loss": "validation", "valid_batch_loss": "validation batch"}
_PROGRESS = {
    "lr": "Learning rate",
    "rows_per_second": "Throughput, in rows a second",
    "gradient_norm": "Gradient norm",
    "skipped": "Skipped steps",
}
_FROM_ZERO = ("lr", "rows_per_second", "skipped")
_COUNTERS = ("step", "epoch", "rows")


def curves(runs: Sequence[RunFacts]) -> Iterator[Card]:
    """The history charts. One run has all its losses in one chart; several share a chart for each key."""
    by_rows = len({(run.settings.get("batch_size"), run.settings.get("token_budget")) for run in runs}) > 1
    alone, x_name = len(runs) == 1, "rows" if by_rows else "step"
    for title, keys in _charts(runs).items():
        having = [run for run in runs if run.history.keys() & keys]
        are_scores = all(key.startswith("valid_") for key in keys)
        for group in _on_same_rows(having, "validation") if are_scores else [having]:
            lines = [
                _line(run, key, name if alone else run.name, place if alone else run.colour, by_rows=by_rows)
                for run in group
                for place, (key, name) in enumerate(keys.items())
                if key in run.history
            ]
            from_zero = any(key in _FROM_ZERO for key in keys)
            if lines and ("skipped" not in keys or any((line.y > 0).any() for line in lines)):
                yield Card(title, "chart", Chart(lines, x_name, counted=True, from_zero=from_zero))


def _charts(runs: Sequence[RunFacts]) -> dict[str, Mapping[str, str]]:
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


def _repeats_the_loss(runs: Sequence[RunFacts], key: str) -> bool:
    """Whether this score equals the validation loss throughout, as `logloss` usually does."""
    pairs = [(run.history[key], run.history.get("valid_loss")) for run in runs if key in run.history]
    return all(loss is not None and loss.shape == own.shape and np.allclose(own, loss, atol=0) for own, loss in pairs)


def _line(run: RunFacts, key: str, name: str, colour: int, *, by_rows: bool) -> Line:
    steps, rows, values = run.history[key].T
    x = rows if by_rows else steps
    is_score = key.startswith("valid_") and key != "valid_batch_loss"
    return Line(name, x, values, colour, ringed=next(iter(x[steps == run.kept_step]), None) if is_score else None)


# --- Putting the page together, and writing it.

# In the order in which the style sheet colours them.
_PHASES = ("data", "forward", "backward", "update", "communication", "validation", "saving")


def report(runs: Run | PathLike | Sequence[Run | PathLike], *, out: PathLike | None = None) -> str:
    """Write one self-contained HTML page about a run, or several side by side, and return its path or URL.

    By default it is `report.html`: in the run, or for several runs in the current folder.
    """
    given = [runs] if isinstance(runs, (Run, str, os.PathLike)) else list(runs)
    if not given:
        raise JaglineError("a report needs at least one run")
    if out is not None and Path(out).suffix.lower() not in (".html", ".htm"):
        raise JaglineError(f"cannot write the report to {out}; name a file that ends in .html")
    opened = [run if isinstance(run, Run) else Run(run) for run in given]
    if out is not None:
        write_page(opened, out)
        return as_url(out) or os.fspath(out)
    if len(given) > 1:
        return write_own_page(opened, REPORT_PAGE)
    folder = opened[0].path if isinstance(given[0], Run) else Path(given[0])
    return write_own_page(opened, f"{opened[0].url}/{REPORT_PAGE}" if opened[0].url else folder / REPORT_PAGE)


def write_own_page(runs: Sequence[Run], place: PathLike) -> str:
    """Write the page under a name that the user did not choose, so it may replace only an earlier report."""
    if (url := as_url(place)) is None:
        refuse_foreign_file(Path(place), PAGE_SIGNATURE)
    elif PAGE_SIGNATURE not in (_objects.read(url) or PAGE_SIGNATURE):
        raise JaglineError(f"{url} is not one that jagline wrote, and would be lost; move or remove it first")
    write_page(runs, place)
    return url or os.fspath(place)


def write_page(runs: Sequence[Run], place: PathLike) -> None:
    facts = [RunFacts(run, name, colour) for colour, (name, run) in enumerate(_by_short_name(runs).items())]
    shared_cards, own_cards = _cards(facts)
    differing, same = _settings(facts)
    blocks = list(_score_blocks(facts))
    page = _template().render(
        runs=facts,
        score_blocks=blocks,
        are_comparable=any(len(group) == len(facts) for _, group, _ in blocks),
        curves=list(curves(facts)),
        phases=list(dict.fromkeys([*_PHASES, *(phase for run in facts for phase in run.seconds)])),
        shared_cards=shared_cards,
        own_cards=own_cards,
        differing=differing,
        same=same,
    )
    with output_at(place) as partial:
        partial.write_text(page, encoding="utf-8", errors="backslashreplace")  # a folder's name need not be UTF-8


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": duration, "percentage": percentage}
    environment.globals |= {"version": __version__, "absent": ABSENT}
    return environment.get_template("page.html")


def _score_blocks(runs: Sequence[RunFacts]) -> Iterator[tuple[str, list[RunFacts], list[str]]]:
    """Each split with some runs that were scored on the same rows of it, and the names of their scores."""
    for split in ("test", "validation"):
        for group in _on_same_rows([run for run in runs if split in run.scores], split):
            names = dict.fromkeys(name for run in group for name in run.scores[split])
            yield split, group, sorted(names, key="rows".__eq__)


def _settings(runs: Sequence[RunFacts]) -> tuple[dict[str, list[str]], dict[str, str]]:
    """The settings that differ between runs, those that most runs have first; and the settings that are equal."""
    names = dict.fromkeys(name for run in runs for name in run.settings)
    values = {name: [run.settings.get(name, ABSENT) for run in runs] for name in names}
    differing = sorted((name for name in names if len(set(values[name])) > 1), key=lambda n: values[n].count(ABSENT))
    equal = {name: values[name][0] for name in names if name not in differing}
    return {name: values[name] for name in differing}, equal


def _cards(runs: Sequence[RunFacts]) -> tuple[list[Card], dict[str, list[Card]]]:
    """The plots that several runs have of the same rows, each as one chart; and every run's other cards.

    Side by side, cards of training rows are left out: they would favour the run that has overfitted most.
    """
    cards = {run: [card for card in run.cards if len(runs) == 1 or card.split != "training"] for run in runs}
    alike: dict[Any, list[tuple[RunFacts, Card]]] = defaultdict(list)
    for run, own in cards.items():
        for card in own:
            if card.kind == "chart" and len(card.body.lines) == 1:
                rows = run.rows.get(card.split, run.name)
                alike[card.title, card.split, rows, card.body.x_name, card.body.y_name].append((run, card))
    groups = [group for group in alike.values() if len({run for run, _ in group}) > 1]
    joined = {id(card) for group in groups for _, card in group}
    others = {run.name: [card for card in own if id(card) not in joined] for run, own in cards.items()}
    return [_overlay(group) for group in groups], others


def _overlay(group: Sequence[tuple[RunFacts, Card]]) -> Card:
    lines = [replace(card.body.lines[0], name=run.name, colour=run.colour) for run, card in group]
    first, notes = group[0][1], [f"{run.name}: {note}" for run, card in group for note in card.notes]
    are_equal = all(card.notes == first.notes for _, card in group)
    return replace(first, body=replace(first.body, lines=lines), notes=first.notes if are_equal else notes)
