"""Telling URLs from paths."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jagline.remote._cache import description_of
from jagline.util._errors import JaglineError
from jagline.util._files import PathLike

Location = Path | str  # a URL is text, and a local path never is

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]+://")
_SQUEEZED_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]+):/(.+)")
WILDCARD = re.compile(r"[*?\[]")


def as_url(path: PathLike) -> str | None:
    """The URL that `path` spells, or None if it is local. pathlib makes `s3:/a` of `s3://a`, which is undone."""
    text = os.fspath(path)
    if _URL.match(text):
        return text.rstrip("/")
    if (squeezed := _SQUEEZED_URL.fullmatch(text)) and not os.path.isdir(f"{squeezed[1]}:"):  # noqa: PTH112
        scheme, rest = squeezed.groups()
        return (f"file:///{rest}" if scheme == "file" else f"{scheme}://{rest}").rstrip("/")
    return None


def locate(place: PathLike) -> Location:
    """Where a store or a run is, from what a user gave.

    That may be the `.path` of a remote one, which is a copy in the cache. Its entry's description has the URL.
    """
    path = Path(place).absolute()
    return as_url(place) or description_of(path).get("url") or path


@contextmanager
def naming(url: str, copy: Path) -> Iterator[None]:
    """Errors in the block speak of a URL, and not of its local copy."""
    try:
        yield
    except JaglineError as error:
        error.args = (str(error).replace(str(copy), url),)
        raise
