"""What the commands share: a recipe's flags, printing a result, and registering inputs against overwriting."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any

from cyclopts import Group, Parameter

from jagline.runs._layout import own_files
from jagline.runs._run import Run
from jagline.runs._storage import is_run
from jagline.util._errors import JaglineError
from jagline.util._files import PathLike, json_safe, note_input

JsonFlag = Annotated[bool, Parameter(name="--json", help="Print the result as one JSON object.")]


def with_options(command: Callable[..., Any], kind: type, group: Group | None = None) -> Callable[..., Any]:
    """Give the command's parameter `options` a recipe's class, whose fields the parser turns into flags."""
    command.__annotations__["options"] = Annotated[kind, Parameter(name="*", group=group)]
    command.__kwdefaults__ = (command.__kwdefaults__ or {}) | {"options": kind()}
    return command


def show(result: Mapping[str, Any], *, as_json: bool) -> None:
    print(json.dumps(json_safe(result)) if as_json else "\n".join(_lines(result, "")))


def _lines(result: Mapping[str, Any], indent: str) -> Iterator[str]:
    for name, value in result.items():
        if isinstance(value, Mapping) and any(isinstance(item, Mapping) for item in value.values()):
            yield f"{indent}{_text(name)}:"
            yield from _lines(value, indent + "  ")
        elif value is not None and value != {}:
            yield f"{indent}{_text(name)}: {_text(value)}"


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return "  ".join(f"{_text(name)} {_text(item)}" for name, item in value.items() if item not in (None, []))
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, float):
        return f"{value:.4f}" if 0.1 <= abs(value) < 1 else f"{value:{'.0f' if 1e3 <= abs(value) < 1e12 else '.4g'}}"
    return str(value) if str(value).isprintable() else repr(value)  # a column's name must not steer the terminal


def note_inputs(paths: Iterable[PathLike | None]) -> None:
    """Files, folders, globs, stores, exports and runs. What a user keeps in a run is not read, and is not noted."""
    from jagline.formats._paths import expand

    for path in filter(None, paths):
        with suppress(JaglineError):  # whoever reads it says what is wrong
            if is_run(path):
                run = Run(path)
                for name in own_files(run.path, run._config):
                    note_input(f"{run.url}/{name}" if run.url else run.path / name)
            else:
                expand(path)  # which notes each file
