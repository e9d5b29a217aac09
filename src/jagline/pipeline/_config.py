"""`--config FILE.toml`: options from a file, which those that are given directly override."""

import inspect
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jagline.pipeline._options import alternatives_to, flag
from jagline.pipeline._recipe import find_recipe
from jagline.util._errors import JaglineError


def config_options(name: str, recipe: str, given: Iterable[str]) -> dict[str, Any]:
    """The options of a file, or of one that the recipe ships, without those that the options `given` override."""
    path = _locate(name, recipe)
    overridden = {other for option in given for other in alternatives_to(option_name(option))}
    options: dict[str, Any] = {}
    for key, value in _read(path).items():
        if isinstance(value, dict):
            raise JaglineError(f"{path} has a section [{key}]; write each option at the top level, such as lr = 0.01")
        if option_name(key) in options:
            raise JaglineError(f"{path} gives {flag(option_name(key))} twice; keep one")
        options[option_name(key)] = value
    return {option: value for option, value in options.items() if option not in overridden}


def option_name(spelling: str) -> str:
    return spelling.removeprefix("--").replace("-", "_")


def _locate(name: str, recipe: str) -> Path:
    folder = Path(inspect.getfile(find_recipe(recipe).Options)).parent
    shipped = {path.stem: path for path in folder.glob("configs/*.toml")}
    if not Path(name).is_file() and name not in shipped:
        raise JaglineError(
            f"--config {name}: there is no such file; {recipe} ships with: {', '.join(shipped) or 'none'}"
        )
    return Path(name) if Path(name).is_file() else shipped[name]


def _read(path: Path) -> dict[str, Any]:
    from jagline.formats import input_files

    try:
        return tomllib.loads(next(input_files(path)).read_text())
    except (ValueError, RecursionError) as error:
        raise JaglineError(f"{path} is not TOML: {error}; write each option on a line, such as lr = 0.01") from error
