"""A config file's options as flags."""

from collections.abc import Iterator
from typing import Any

from jagline.pipeline._config import config_options
from jagline.pipeline._options import flag


def with_config_file(tokens: list[str]) -> list[str]:
    """The command line, with the options of its `--config` added."""
    pairs = [token.split("=", 1) if token.startswith("--") else [token] for token in tokens]
    words = [word for pair in pairs for word in pair]
    if "--config" not in words[2:-1]:
        return tokens
    given = [word for word in words if word.startswith("--")]
    options = config_options(words[words.index("--config") + 1], tokens[1], given)
    return tokens + [token for name, value in options.items() for token in _flags(name, value)]


def _flags(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        yield from (f"{flag(name)}={item}" for item in value)
    elif isinstance(value, list):
        yield f"{flag(name)}={','.join(map(str, value))}"
    else:
        yield f"{flag(name)}={str(value).lower() if isinstance(value, bool) else value}"
