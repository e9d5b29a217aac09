"""The errors that jagline raises on purpose, and the checks of options that raise them."""

import difflib
import importlib
import math
import re
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from types import ModuleType
from typing import Any

# Control characters but tab and newline, and those that reorder the text around them.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_URL = re.compile(r"""(?<![a-z0-9+])[a-z][a-z0-9+]+:/[^\s'"]+""", re.IGNORECASE)  # pathlib leaves one slash of two
_PASSWORD = re.compile(r"^(https?:/+(?![^/@]*:)|[^:]+:/+[^/:@]*:)[^/]*(?=@)")  # on the web, a lone name is a token
_SIGNATURE = re.compile(
    r"([?&](?:[\w.-]*(?:sig|token|key|cred|secret|pass|auth)[\w.-]*=|[\w.-]+=(?=[^&]{16})))[^&]*[^&,.:;)]",
    re.IGNORECASE,
)


def without_secrets(text: str) -> str:
    """`text` with *** for each URL's password, and for the values in its query that are long or named like secrets."""
    return _URL.sub(lambda url: _SIGNATURE.sub(r"\1***", _PASSWORD.sub(r"\1***", url[0])), text)


def printable(text: str) -> str:
    """`text` without secrets, and with control characters escaped, so that a file cannot control the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda found: found[0].encode("unicode_escape").decode(), without_secrets(text))


class JaglineError(Exception):
    """Bad input, bad options or a failed job. The message names the cause and, where there is one, the remedy."""

    def __str__(self) -> str:
        return printable(super().__str__())


class WorkerError(JaglineError):
    """A worker process raised an exception, was killed or froze."""


def require_count(name: str, value: object, *, least: int = 1) -> None:
    """Refuse an option that is given and is not a whole number of at least `least`."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise JaglineError(f"{name} must be a whole number of at least {least}, not {value!r}")


def require_positive(name: str, value: Any) -> None:
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= math.inf
    ):
        raise JaglineError(f"{name} must be a number above 0, not {value!r}")


def require_choice(name: str, value: Any, allowed: Sequence[Any]) -> None:
    if value not in allowed:
        raise JaglineError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")


def choices(wrong: object, known: Iterable[str]) -> str:
    """The second half of a message about an unknown name: the nearest match, and what there is."""
    names = list(known)
    listed = ", ".join(names[:40]) + (f" and {len(names) - 40} more" if len(names) > 40 else "")
    begun = [name for name in names if len(str(wrong)) > 1 and name.startswith(str(wrong))]
    near = sorted(begun, key=len) or difflib.get_close_matches(str(wrong), names, n=1)
    return (f"did you mean {near[0]!r}? There are: " if near else "there are: ") + (listed or "none")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise JaglineError(
            f"this needs jagline's {extra} extra ({error}); in jagline's source folder, run: pip install '.[{extra}]'"
        ) from error
