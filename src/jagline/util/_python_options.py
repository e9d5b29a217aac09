"""Options that were given in Python, checked as the command's parser would have checked them."""

import os
from collections.abc import Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np

from jagline.util._errors import JaglineError, choices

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
        if sequence in kinds and isinstance(value, (str, tuple, list)):
            return sequence([value] if isinstance(value, str) else value)
    if isinstance(value, int) and float in kinds and int not in kinds:
        return float(value)
    if str in kinds and isinstance(value, (tuple, list)):
        return ",".join(map(str, value))
    if str in kinds and (name == "device" or isinstance(value, (int, float, os.PathLike))):
        return str(value)
    return value
