"""Finding recipes: jagline's own, which need no installation, and other packages' by their entry points."""

from __future__ import annotations

from importlib import import_module
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

from jagline.util._errors import JaglineError, choices

if TYPE_CHECKING:
    from jagline.pipeline._protocol import Recipe
    from jagline.runs._run import Run

_GROUP = "jagline.recipes"
_OWN = ("bertsum", "classify", "ctr", "din", "narrative", "sasrec")


def recipe_names() -> list[str]:
    return sorted({*_OWN, *entry_points(group=_GROUP).names})


def find_recipe(name: str) -> Recipe:
    if name in _OWN:
        return import_module(f"{_GROUP}.{name}").recipe
    for entry in entry_points(group=_GROUP, name=name):
        return entry.load()
    raise JaglineError(f"unknown recipe {name!r}; {choices(name, recipe_names())}")


def recipe_of(run: Run) -> Recipe:
    if "recipe" not in run.settings:
        raise JaglineError(
            f"{run.url or run.path} was not trained by a recipe, and a run holds weights but no code. "
            "Build your model, call jl.Run(path).load_weights(model), and then jl.predict(model, data) or "
            "jl.export(model, out, example=batch)"
        )
    return find_recipe(run.settings["recipe"])
