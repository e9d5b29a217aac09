"""Writes the manual's reference pages from the code's own signatures and docstrings. `make docs` runs it."""

import ast
import dataclasses
import importlib
import inspect
import re
import sys
import textwrap
import typing
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import jagline
from jagline.formats import ID_COLUMNS
from jagline.pipeline._options import Benching, Files, Running, flag
from jagline.pipeline._preprocessor import PackingSteps
from jagline.pipeline._recipe import find_recipe, recipe_names
from jagline.recipes import Scoring, Training

DOCS = Path(__file__).parents[1] / "docs"
MODULES = {
    "jagline": "Imported as `jl`. [Training](training.md), [data](data.md) and [export](export.md) show these in use.",
    "jagline.nn": "Operations on `Ragged`.",
    "jagline.features": "[Raw columns as a model's inputs](features.md).",
    "jagline.recipes": "The parts that [a recipe is written with](recipe-api.md).",
    "jagline.recipes.panels": "For a recipe's part of [the report](report.md#panels-for-your-own-recipe).",
    "jagline.formats": "Reading users' files, as [input files](input-files.md) describes.",
    "jagline.cli": "The [command](command.md), called from Python.",
}
_ONLY_RETURNED = ("Benchmark", "Chunk", "Features", "InputFile", "Model", "Predictions", "Recipe", "Source", "Verdict")
_FLAGS_UNDER = {"FeatureOptions": "ctr", "Scoring": "scoring", "Training": "training"}
_MADE_BY = "<!-- make docs writes this page from the code. -->\n"


def public_objects(module_name: str) -> Iterator[tuple[str, Any]]:
    """Each public name of a module, and after a class its public methods and properties."""
    module = importlib.import_module(module_name)
    for name in sorted(module.__all__, key=str.lower):
        if not inspect.ismodule(value := getattr(module, name)):
            yield name, value
            for member, found in vars(value).items() if inspect.isclass(value) else ():
                is_code = inspect.isroutine(found) or isinstance(found, (property, cached_property))
                is_internal = member.startswith("_") or (
                    issubclass(value, PackingSteps) and member in vars(PackingSteps)
                )
                if is_code and not is_internal and member not in ("forward", "extra_repr"):
                    yield f"{name}.{member}", getattr(value, member)


def parameters(value: Any) -> list[inspect.Parameter] | None:
    """None for what users do not call."""
    if not (inspect.isclass(value) or inspect.isfunction(value) or inspect.ismethod(value)):
        return None
    if inspect.isclass(value) and (issubclass(value, Exception) or value.__name__ in _ONLY_RETURNED):
        return None
    return [each for each in inspect.signature(value).parameters.values() if each.name != "self"]


def option_groups() -> dict[str, list[tuple[type, type | None]]]:
    """By section: the classes whose fields are flags, each with the class whose fields another section lists."""
    shared = {
        "Files": [(Files, None)],
        "Training": [(Training, None)],
        "Running": [(Running, None)],
        "Scoring": [(Scoring, None)],
        "Benchmarking": [(Benching, None)],
    }
    recipes = {name: find_recipe(name) for name in recipe_names()}
    return shared | {name: [(recipe.Options, None), (recipe.Scoring, Scoring)] for name, recipe in recipes.items()}


def own_fields(kind: type, listed: type | None) -> list[dataclasses.Field]:
    return [field for field in dataclasses.fields(kind) if not hasattr(listed, field.name)]


def api_page() -> str:
    parts = ["# The API\n", _MADE_BY, "Every public name. `help(name)` gives each one's whole text.\n"]
    for module, introduction in MODULES.items():
        rows = []
        for name, value in public_objects(module):
            owner = name.partition(".")[0]
            if module != "jagline" and getattr(jagline, owner, None) is getattr(sys.modules[module], owner):
                rows += [(f"`{name}`", f"The same as `jl.{name}`.")] if name == owner else []
            elif section := _FLAGS_UNDER.get(name):
                rows.append((f"`{name}`", f"{_summary(value)} Its fields are [flags](options.md#{section})."))
            elif value.__doc__:  # a method without a docstring overrides a listed method
                rows.append((f"`{name}{_call(value)}`", _summary(value)))
        parts += [f"## {module}\n", f"{introduction}\n", _table(("Name", "Is"), rows)]
    return "\n".join(parts)


def options_page() -> str:
    """An option that was described before in the same words is only named, with a link to that place."""
    introduction = (
        "`train`, `verify` and `bench` take the options under Files, Training and Running, and their recipe's own.\n"
        "`pack` takes the first and the last.\n"
        "`eval`, `predict` and `compare` take those under Scoring, and their recipe's for scoring.\n"
        "A value after a flag is its default. [The command](command.md) describes paths and config files.\n"
    )
    parts = ["# Options\n", _MADE_BY, introduction]
    homes: dict[tuple[str, str], str] = {}
    for title, kinds in option_groups().items():
        parts.append(f"## {title}\n")
        for kind, listed in kinds:
            hints, helps, rows, repeated = typing.get_type_hints(kind), _field_docs(kind), [], defaultdict(list)
            for field in own_fields(kind, listed):
                meaning = helps[field.name] + _choices(hints[field.name], helps[field.name], field.default)
                row = f"`{flag(field.name)}{_default(field.default)}`", meaning
                if row in homes:
                    repeated[homes[row]].append(f"`{flag(field.name)}`")
                else:
                    homes[row] = title
                    rows.append(row)
            for home, flags in repeated.items():
                rows.append((", ".join(flags), "As above." if home == title else f"See [{home}](#{home.lower()})."))
            parts.append(_table(("For scoring" if listed else "Option", "Meaning"), rows))
    return "\n".join(parts)


def _call(value: Any) -> str:
    if (found := parameters(value)) is None:
        return ""
    public = [each for each in found if not each.name.startswith("_")]
    plain = inspect.Signature([each.replace(annotation=each.empty, default=_shown(each.default)) for each in public])
    return str(plain)


class _Text(str):
    __repr__ = str.__str__


def _shown(default: Any) -> Any:
    if inspect.isclass(default):
        return default if default is inspect.Parameter.empty else _Text(default.__name__)
    if repr(default) == "<factory>":
        return {}
    return _Text(f"{type(default).__name__}()") if dataclasses.is_dataclass(default) else default


def _summary(value: Any) -> str:
    """The docstring's first paragraph, and the names of any attributes that it lists."""
    if value is ID_COLUMNS:  # a tuple has no docstring of its own
        return "The usual names of a column that identifies rows."
    first, *rest = inspect.cleandoc(value.__doc__).split("\n\n")
    listed = "".join(part for part in rest if part.startswith("Attributes:"))
    names = ", ".join(f"`{name}`" for name in re.findall(r"^    (\w+):", listed, re.MULTILINE))
    return " ".join(first.split()) + (f" It has {names}." if names else "")


def _field_docs(kind: type) -> dict[str, str]:
    docs = {}
    for base in reversed(kind.__mro__[:-1]):
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(base))).body
        for field, after in pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                docs[field.target.id] = " ".join(after.value.value.split())
    return docs


def _default(value: Any) -> str:
    return "" if value is None or value is False or value == () else f" {value}"


def _choices(hint: Any, meaning: str, default: Any) -> str:
    """The values that an option takes, unless its meaning names them all."""
    for option in (hint, *typing.get_args(hint)):
        values = typing.get_args(option) if typing.get_origin(option) is typing.Literal else ()
        if set(values) - {default, *re.findall(r"\w+", meaning)}:
            others = ", ".join(f"`{value}`" for value in values if value != default)
            return f" Also takes {others}." if default in values else f" One of {others}."
    return ""


def _table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |\n" for row in (header, *rows)]
    return "".join([lines[0], "|---" * len(header) + "|\n", *lines[1:]])


PAGES = {"api.md": api_page, "options.md": options_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (DOCS / name).write_text(page())
