"""Putting the page together, and writing it."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from jagline import __version__
from jagline.remote import _objects
from jagline.remote._copies import output_at
from jagline.remote._location import as_url
from jagline.runs._layout import PAGE_SIGNATURE, REPORT_PAGE
from jagline.runs._run import Run
from jagline.tools._report._curves import curves
from jagline.tools._report._numbers import ABSENT, duration, percentage
from jagline.tools._report._panels import Card, Plot
from jagline.tools._report._runs import Facts, facts_of
from jagline.util._errors import JaglineError
from jagline.util._files import PathLike
from jagline.util._ownership import refuse_foreign_file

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
    """Under a name that the user did not choose, so it replaces only an earlier report."""
    if (url := as_url(place)) is None:
        refuse_foreign_file(Path(place), PAGE_SIGNATURE)
    elif PAGE_SIGNATURE not in (_objects.read(url) or PAGE_SIGNATURE):
        raise JaglineError(f"{url} is not one that jagline wrote, and would be lost; move or remove it first")
    write_page(runs, place)
    return url or os.fspath(place)


def write_page(runs: Sequence[Run], place: PathLike) -> None:
    facts = facts_of(runs)
    shared_cards, own_cards = _cards(facts)
    differing, same = _settings(facts)
    page = _template().render(
        runs=facts,
        score_names=_score_names(facts),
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


def _score_names(runs: Sequence[Facts]) -> dict[str, list[str]]:
    names = {
        split: list(dict.fromkeys(name for run in runs for name in run.scores.get(split, ())))
        for split in ("Test", "Validation")
    }
    return {split: sorted(own, key="rows".__eq__) for split, own in names.items() if own}


def _settings(runs: Sequence[Facts]) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Those that differ, led by the ones that most runs have; and those that are the same."""
    names = dict.fromkeys(name for run in runs for name in run.settings)
    values = {name: [run.settings.get(name, ABSENT) for run in runs] for name in names}
    differing = sorted((name for name in names if len(set(values[name])) > 1), key=lambda n: values[n].count(ABSENT))
    return {name: values[name] for name in differing}, {
        name: values[name][0] for name in names if name not in differing
    }


def _cards(runs: Sequence[Facts]) -> tuple[list[Card], dict[str, list[Card]]]:
    """The plots that several runs have, each as one chart; and every run's other cards."""
    alike: dict[Any, list[tuple[Facts, Card, Plot]]] = defaultdict(list)
    for run in runs:
        for card in run.cards:
            if isinstance(plot := card.body, Plot) and len(plot.lines) == 1:
                alike[card.title, card.split, plot.x_name, plot.y_name].append((run, card, plot))
    groups = [group for group in alike.values() if len({run.name for run, _, _ in group}) > 1]
    joined = {id(card) for group in groups for _, card, _ in group}
    own = {run.name: [card.laid_out() for card in run.cards if id(card) not in joined] for run in runs}
    return [_overlaid(group) for group in groups], own


def _overlaid(group: Sequence[tuple[Facts, Card, Plot]]) -> Card:
    lines = [replace(plot.lines[0], name=run.name, colour=run.colour) for run, _, plot in group]
    notes = [f"{run.name}: {note}" for run, card, _ in group for note in card.notes]
    _, first, plot = group[0]
    if all(card.notes == first.notes for _, card, _ in group):
        notes = list(first.notes)
    return replace(first, body=replace(plot, lines=lines).chart(), notes=notes)
