"""What the page says about one run, read from its folder."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jagline.runs._layout import HISTORY, REPORT_DATA
from jagline.runs._run import Run
from jagline.runs._summary import summarise_run
from jagline.tools._report._findings import read_findings
from jagline.tools._report._numbers import as_number, duration, readable
from jagline.tools._report._panels import Card, card_of, grid
from jagline.util._errors import JaglineError
from jagline.util._files import NewerFormatError, explaining_os_errors

_TRAINED_SHAPE = re.compile(r"\[([\d, ]*)\], in group")


@dataclass(frozen=True, kw_only=True)
class Facts:
    """A run, ready for the page.

    Args:
        history: For each key of `metrics.jsonl`, an array of (step, rows, value), with NaN for null.
        scores: Those of the test and of the validation, where the run has them.
        seconds: By phase.
    """

    name: str
    colour: int
    recipe: str
    finished: bool
    outline: list[str]
    kept_step: float
    history: dict[str, np.ndarray]
    scores: dict[str, dict[str, str]]
    seconds: dict[str, float]
    settings: dict[str, str]
    cards: list[Card]


def facts_of(runs: Sequence[Run]) -> list[Facts]:
    return [_facts(run, name, colour) for colour, (name, run) in enumerate(_named(runs).items())]


def _named(runs: Sequence[Run]) -> dict[str, Run]:
    """Each distinct run, by as little of the end of its path as tells it from the others."""
    by_path = {tuple((run.url or os.path.normpath(run.path)).split("/")): run for run in runs}

    def name(path: tuple[str, ...]) -> str:
        others = by_path.keys() - {path}
        ends = (path[-count:] for count in range(1, len(path) + 1))
        return "/".join(next((end for end in ends if all(other[-len(end) :] != end for other in others)), path))

    return {name(path): run for path, run in by_path.items()}


def _facts(run: Run, name: str, colour: int) -> Facts:
    summary, history = summarise_run(run), _history(run)
    test, cards = _findings(run)
    scores = {"Test": test, "Validation": run.metrics}
    seconds = {
        key.removeprefix("seconds_"): spent
        for key, points in history.items()
        if key.startswith("seconds_") and (spent := float(np.nansum(points[:, 2]))) > 0
    }
    recipe = str(run.settings.get("recipe", ""))
    attached = run.settings if recipe else {"attached": run.settings}
    length = {"steps": summary.get("total_steps"), "trained parameters": _trained_parameters(run)}
    return Facts(
        name=name,
        colour=colour,
        recipe=recipe,
        finished=run.finished,
        outline=list(_outline(summary, history, seconds)),
        kept_step=as_number(summary.get("kept_step")),
        history=history,
        scores={split: flat for split, own in scores.items() if (flat := _single_scores(own))},
        seconds=seconds,
        settings=dict(_flattened(attached | length | summary["settings"])),
        cards=cards,
    )


def _history(run: Run) -> dict[str, np.ndarray]:
    points = defaultdict(list)
    path = run.path / HISTORY
    try:
        with explaining_os_errors(f"read {path}"):
            lines = run.history
        for line in lines:
            place = as_number(line["step"]), as_number(line.get("rows", line["step"]))
            for key, value in line.items():
                points[key].append((*place, as_number(value)))
    except (KeyError, TypeError, ValueError) as error:
        raise JaglineError(f"{path} is damaged ({error!r}); each line must be a JSON object with a step") from error
    arrays = {key: np.array(own) for key, own in points.items()}
    return {key: usable for key, own in arrays.items() if len(usable := own[np.isfinite(own[:, :2]).all(1)])}


def _findings(run: Run) -> tuple[dict[str, Any], list[Card]]:
    try:
        test, panels = read_findings(run)
        cards = [card for panel in panels if (card := card_of(panel))]
    except NewerFormatError:
        raise
    except JaglineError as error:
        raise JaglineError(
            f"{error}; run the same `jagline train` again to rewrite {run.path / REPORT_DATA}, or remove that file"
        ) from error
    return test, [*cards, *(_score_table(name, group) for name, group in test.items() if isinstance(group, dict))]


def _score_table(name: str, group: Mapping[str, Any]) -> Card:
    """A group of test scores, such as those of each label or baseline."""
    rows = {key: own if isinstance(own, dict) else {"score": own} for key, own in group.items()}
    columns = list(dict.fromkeys(column for own in rows.values() for column in own))
    cells = [[key, *map(own.get, columns)] for key, own in rows.items()]
    return Card(f"Scores of the {name}", grid(["", *columns], cells), split="test")


def _single_scores(scores: Mapping[str, Any]) -> dict[str, str]:
    """`rows` is not a score, so it comes last."""
    names = sorted((name for name in scores if not isinstance(scores[name], (dict, list))), key="rows".__eq__)
    return {name: readable(scores[name]) for name in names}


def _outline(summary: Mapping[str, Any], history: Mapping[str, np.ndarray], seconds: dict[str, float]) -> Iterator[str]:
    last = {key: float(history[key][-1, 2]) if key in history else 0.0 for key in ("step", "epoch", "rows")}
    step, total = max(as_number(summary["step"]), last["step"]), as_number(summary.get("total_steps"))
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


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Settings that are not set are left out, as are an optimiser's many that are switched off."""
    for name, value in settings.items():
        if prefix.startswith("optimizer.") and not value:
            continue
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        elif isinstance(value, int) and abs(value) >= 1000 and name != "seed":
            yield prefix + name, f"{value:,}"
        elif value not in (None, [], ""):
            yield prefix + name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
