"""Text that would pass for a table but is none, refused with its true cause."""

import re

from jagline.formats._csv_header import MAX_TITLE_ROWS
from jagline.formats._input_file import FirstLines
from jagline.util._errors import JaglineError

_NUMBER = r"[-+]?[0-9.]+(?:[eE][-+]?[0-9]+)?"
_VW_LABEL = rf"(?:{_NUMBER}(?:[ :,]{_NUMBER}){{0,20}} +[^\s|]*)?"  # with its weight and its tag
_VW_NAMESPACE = r"\w[^\s|]* +[^\s|]"
_VW_VALUES = rf" (?:[^\s|]* ){{0,20}}(?:[^\s|:]*[^\s|:0-9][^\s|:]*|[0-9]+:{_NUMBER} +[0-9]+):{_NUMBER}(?:\s|$)"
_VW_LINE = re.compile(rf"{_VW_LABEL}\|(?:{_VW_NAMESPACE}|{_VW_VALUES})")
_SLOT_LINE = re.compile(rf"(?=.*(?<![^ ])(?!qid:)[^\W\d][\w.-]*+:)({_NUMBER} +)?([\w.-]++:[^\s;|/]++ *+){{2,}}+")
_ARRAY_OF_OBJECTS = re.compile(r'(?m)^[ \t]*\[\s*\{\s*"[^"]')


def refuse_vowpal_wabbit(name: str, sample: FirstLines) -> None:
    """Lines such as `1 |user age:31 oslo`, whose bar would pass for a separator."""
    fits = [bool(_VW_LINE.match(line[:300])) for line in sample.lines[:100] if line.strip() and line[0] != "#"]
    if fits and fits[0] and 2 * sum(fits) > len(fits):
        raise JaglineError(
            f"{name} is in Vowpal Wabbit's format, which jagline does not read; convert it to a table with a header, "
            "or to libsvm lines such as '1 3:0.5 17:1'"
        )


def refuse_slots(name: str, sample: FirstLines) -> None:
    """Lines such as `click:1 user:31 tag:7 tag:9`, as PaddleRec writes them, which would pass for one column."""
    fits = [bool(_SLOT_LINE.fullmatch(line)) for line in sample.lines[:100] if line.strip()]
    if len(fits) > 1 and fits[0] and 2 * sum(fits) > len(fits):
        raise JaglineError(
            f"{name} has lines of slot:value, which jagline does not read; convert it to JSON Lines or to a table, "
            "with a column for each slot, and a list where a slot has several values"
        )


def refuse_titled_json(name: str, sample: FirstLines) -> None:
    """One JSON array under a title or a comment. Several are the cells of a table."""
    top = "\n".join(line[:200] for line in sample.lines[: 5 * MAX_TITLE_ROWS])
    starts = [top.count("\n", 0, match.start()) for match in _ARRAY_OF_OBJECTS.finditer(top)]
    if len(starts) == 1 and starts[0] <= MAX_TITLE_ROWS:
        raise JaglineError(
            f"{name} holds a JSON array from line {sample.first_line + starts[0]} on, but JSON cannot have a title "
            "or a comment; remove the lines above it"
        )
