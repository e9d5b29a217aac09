"""`train`: the command as a Python call."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jagline.pipeline import _train
from jagline.pipeline._config import config_options
from jagline.pipeline._options import Files, Running, Training
from jagline.pipeline._recipe import find_recipe
from jagline.runs._run import Run
from jagline.store._store import Store
from jagline.training._callbacks import Event
from jagline.util._errors import JaglineError
from jagline.util._files import PathLike, guarding_inputs
from jagline.util._python_options import built, refuse_unknown

Paths = PathLike | Store | Sequence[PathLike | Store]


def train(
    recipe: str,
    *,
    train: Paths,
    out: PathLike,
    valid: Paths = (),
    test: Paths = (),
    callbacks: Sequence[Callable[[Event], None]] = (),
    config: PathLike | None = None,
    **options: Any,
) -> Run:
    """Do what `jagline train RECIPE` does, and return the run.

    Args:
        train: Files, folders, globs, archives or stores. So are `valid` and `test`.
        callbacks: As `fit` takes them. One can end the run early with `event.stop()`.
        config: A TOML file of options, or the name of one that the recipe ships.
        options: The command's flags, with `_` for `-`. Their names and types are checked before anything is read.
    """
    kinds = [find_recipe(recipe).Options, Training, Running, Files]
    paths = {"train": train, "valid": valid, "test": test}
    if config is not None:
        given = [*options, "out", *(role for role, named in paths.items() if _listed(named))]
        options = config_options(os.fspath(config), recipe, given) | options
        paths |= {role: options.pop(role) for role in paths if role in options}
    options |= {name: run.url or run.path for name, run in options.items() if isinstance(run, Run)}
    refuse_unknown(options, kinds, f"train {recipe} has no option")
    own: Any = built(kinds[0], options)
    shared = {name: value for name, value in options.items() if not hasattr(own, name)}
    request = _train.Request(
        recipe=recipe,
        train=_listed(paths["train"]),
        valid=_listed(paths["valid"]),
        test=_listed(paths["test"]),
        options=own,
        training=built(Training, shared),
        running=built(Running, shared),
        files=built(Files, shared),
        callbacks=callbacks,
        given=set(options),
    )
    with guarding_inputs():
        return _train.train(request, out).run


def _listed(paths: Paths) -> list[str]:
    given: Any = list(paths) if isinstance(paths, (list, tuple, set, Iterator)) else [paths]
    if not all(isinstance(path, (str, os.PathLike, Store)) for path in given):
        raise JaglineError(
            f"train takes files or stores, not a {type(paths).__name__}; save the rows, as Parquet or CSV"
        )
    return [str(path.url or path.path) if isinstance(path, Store) else os.fspath(path) for path in given]
