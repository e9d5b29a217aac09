"""`--config FILE.toml`: options from a file, which those on the command line override."""

import inspect
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jagline._errors import JaglineError
from jagline.recipes._options import alternatives_to, flag
from jagline.recipes._registry import find_recipe


def with_config_file(tokens: list[str]) -> list[str]:
    """The command line, with the file's options added as flags."""
    pairs = [token.split("=", 1) if token.startswith("--") else [token] for token in tokens]
    words = [word for pair in pairs for word in pair]
    if "--config" not in words[2:-1]:
        return tokens
    path = _locate(words[words.index("--config") + 1], recipe=tokens[1])
    given = {other for word in words if word.startswith("--") for other in alternatives_to(_name(word))}
    options: dict[str, Any] = {}
    for key, value in _read(path).items():
        if _name(key) in options:
            raise JaglineError(f"{path} gives {flag(_name(key))} twice; keep one")
        options[_name(key)] = value
    return tokens + [
        token for name, value in options.items() if name not in given for token in _flags(path, name, value)
    ]


def _name(option: str) -> str:
    return option.removeprefix("--").replace("-", "_")


def _locate(name: str, recipe: str) -> Path:
    shipped = {
        path.stem: path for path in Path(inspect.getfile(find_recipe(recipe).Options)).parent.glob("configs/*.toml")
    }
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


def _flags(path: Path, name: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        raise JaglineError(f"{path} has a section [{name}]; write each option at the top level, such as lr = 0.01")
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        yield from (f"{flag(name)}={item}" for item in value)
    elif isinstance(value, list):
        yield f"{flag(name)}={','.join(map(str, value))}"
    else:
        yield f"{flag(name)}={str(value).lower() if isinstance(value, bool) else value}"
