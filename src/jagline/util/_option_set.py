"""Dataclasses of options: their flags, checks that name those, and values from Python checked as the parser would."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Self, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np

from jagline.util._errors import JaglineError, choices

OR_CONTENT = {"content": True}  # field metadata: Python may give a file's content in the place of its path


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def widths(option: str, text: str) -> list[int]:
    """Layer widths from an option such as `--hidden 256,128`. "", "0" and "none" mean no layer."""
    parts = [] if text.strip().lower() in ("", "0", "none") else [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise JaglineError(f"{option} takes widths such as 256,128, or none, not {text!r}")
    return [int(part) for part in parts]


@dataclass(frozen=True, kw_only=True)
class OptionSet:
    """A base for a recipe's options. The checks are for `__post_init__`, and let None pass."""

    @classmethod
    def of(cls, options: Any) -> Self:
        """An instance of this class, with the fields of the same names in `options`."""
        return cls(**{field.name: getattr(options, field.name) for field in fields(cls)})

    def require_at_least(self, least: float, *names: str) -> None:
        """Refuse a named field that is below `least`, or not finite."""
        for name in names:
            if (value := getattr(self, name)) is not None and not least <= value < math.inf:
                raise JaglineError(f"{flag(name)} must be at least {least}, not {value}")

    def require_share(self, name: str) -> None:
        """Refuse a field that is not in [0, 1)."""
        if (value := getattr(self, name)) is not None and not 0 <= value < 1:
            raise JaglineError(f"{flag(name)} must be at least 0 and below 1, not {value}")


T = TypeVar("T")


def refuse_unknown(options: Mapping[str, Any], kinds: list[type], owner: str) -> None:
    """`owner` begins the message, as in "this run has no scoring option"."""
    known = [name for kind in kinds for name in _field_types(kind)]
    for name in options:
        if name not in known:
            raise JaglineError(f"{owner} {name!r}; {choices(name, known)}")


def built(kind: type[T], options: Mapping[str, Any]) -> T:
    """The dataclass `kind`, from those of `options` that are its fields."""
    types = _field_types(kind)
    for field in fields(kind):  # type: ignore[arg-type]
        if field.metadata.get("content") and not isinstance(options.get(field.name), (str, os.PathLike)):
            types[field.name] = object  # whoever reads it checks it
    return kind(**{name: _checked(name, value, types[name]) for name, value in options.items() if name in types})


def _field_types(kind: type) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {name: hints[name] for name in kind.__dataclass_fields__}  # type: ignore[attr-defined]


def _checked(name: str, value: Any, hint: Any) -> Any:
    kinds = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    words = [word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)]
    plain = [get_origin(kind) or kind for kind in kinds if get_origin(kind) is not Literal]
    value = _converted(name, value, plain)
    is_number_for_flag = isinstance(value, bool) and bool not in plain
    if value in words or (isinstance(value, tuple(plain)) and not is_number_for_flag):
        return value
    wanted = [*map(repr, words), *(kind.__name__ for kind in plain if kind is not NoneType)]
    raise JaglineError(f"{name} must be {' or '.join(wanted)}, not {value!r}")


def _converted(name: str, value: Any, kinds: list[Any]) -> Any:
    """Python's natural spelling of a value, such as a list of widths, in the type of its option."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, (str, os.PathLike)) and Path in kinds:
        return Path(value)
    for sequence in (tuple, list):
        if sequence in kinds and isinstance(value, (str, os.PathLike, tuple, list)):
            return sequence(value if isinstance(value, (tuple, list)) else [os.fspath(value)])
    if isinstance(value, int) and float in kinds and int not in kinds:
        return float(value)
    if str in kinds and isinstance(value, (tuple, list)):
        return ",".join(map(str, value))
    if str in kinds and (name == "device" or isinstance(value, (int, float, os.PathLike))):
        return str(value)
    return value
