"""What the commands share: a recipe's flags, printing a result, guarding the inputs, and starting quickly."""

import atexit
import gc
import inspect
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial, wraps
from typing import Annotated, Any

from cyclopts import Group, Parameter

from jagline.pipeline._recipe import Recipe
from jagline.runs._layout import own_files
from jagline.runs._run import Run
from jagline.runs._storage import is_run
from jagline.util._errors import JaglineError, without_secrets
from jagline.util._files import PathLike, json_safe, note_input

JsonFlag = Annotated[bool, Parameter(name="--json", help="Print the result as one JSON object.")]


def with_options(command: Callable[..., Any], kind: type, *bound: Any, group: Group | None = None) -> Any:
    """The command with its first arguments `bound`, and with the fields of a recipe's class as its `options`."""

    @wraps(command)
    def with_flags(*arguments: Any, **flags: Any) -> Any:
        return command(*bound, *arguments, **{"options": kind()} | flags)

    hint, signature = Annotated[kind, Parameter(name="*", group=group)], inspect.signature(partial(command, *bound))
    parameters = dict(signature.parameters)
    parameters["options"] = parameters["options"].replace(annotation=hint, default=kind())
    with_flags.__signature__ = signature.replace(parameters=list(parameters.values()))  # type: ignore[attr-defined]
    with_flags.__annotations__ = {name: each.annotation for name, each in parameters.items()}
    return with_flags


def show(result: Mapping[str, Any], *, as_json: bool) -> None:
    print(json.dumps(_without_secrets(json_safe(result))) if as_json else "\n".join(_lines(result, "")))


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_secrets(item) for name, item in value.items()}
    return without_secrets(value) if isinstance(value, str) else value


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
    text = without_secrets(str(value))
    return text if text.isprintable() else repr(text)  # a column's name must not steer the terminal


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


# --- What the command does to its own process to start sooner. A program that calls `main` keeps its process as it is.

_owns_process = False


def own_process() -> None:
    """Full collections walk all of torch's objects, which costs a short command two seconds in imports and at exit."""
    global _owns_process
    _owns_process = True
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)


def spare_imports(recipe: Recipe, *, trains: bool = False) -> None:
    """Keep libraries from importing what a shipped recipe does not use. A user's own recipe may use anything."""
    if not (_owns_process and recipe._is_shipped):
        return
    if "pandas" not in sys.modules:
        _hide_pandas_from_arrow()
    if trains and "torch._dynamo" not in sys.modules:
        _unwrap_optimizers()


def _hide_pandas_from_arrow() -> None:
    """pyarrow imports pandas for its first array, in a third of a second. If that fails, it goes on without it."""
    import pyarrow as pa

    class Refusal:
        def find_spec(self, name: str, *where: object) -> None:
            if name == "pandas":
                raise ModuleNotFoundError(name)

    sys.meta_path.insert(0, refusal := Refusal())
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(refusal)


def _unwrap_optimizers() -> None:
    """Take off the wrappers that hide an optimiser from torch's compiler, since they import it, in over a second.

    jagline never compiles an optimiser. A wrapper that torch has renamed stays on.
    """
    import torch
    from torch.optim import Optimizer

    for kind in (each for each in vars(torch.optim).values() if isinstance(each, type) and issubclass(each, Optimizer)):
        for name, method in list(vars(kind).items()):
            wrapper = getattr(getattr(method, "__code__", None), "co_qualname", "").partition(".")[0]
            if wrapper == "_disable_dynamo":
                setattr(kind, name, method.__wrapped__)
            elif wrapper == "_use_grad_for_differentiable":  # no recipe differentiates through an update
                setattr(kind, name, torch.no_grad()(method.__wrapped__))
