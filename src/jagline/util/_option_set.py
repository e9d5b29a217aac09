"""What the recipes' options share: their flags, and checks that name them."""

import math
from dataclasses import dataclass, fields
from typing import Any, Self

from jagline.util._errors import JaglineError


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
