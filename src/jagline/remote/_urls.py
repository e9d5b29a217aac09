"""Telling URLs from paths, and finding the URL that a folder of the cache stands for."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jagline._cache_folder import cache_folder
from jagline._errors import JaglineError
from jagline._files import PathLike

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]+://")
_SQUEEZED_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]+):/(.+)")
CONTENT, ORIGIN = "content", "origin"
KEY = "[0-9a-f]{32}"
WILDCARD = re.compile(r"[*?\[]")


def as_url(path: PathLike) -> str | None:
    """The URL that `path` stands for, or None if it is local. pathlib makes `s3:/a` of `s3://a`, which is undone."""
    text = os.fspath(path)
    if _URL.match(text):
        return text.rstrip("/")
    if (squeezed := _SQUEEZED_URL.fullmatch(text)) and not os.path.isdir(f"{squeezed[1]}:"):  # noqa: PTH112
        return f"{squeezed[1]}://{'/' * (squeezed[1] == 'file')}{squeezed[2]}".rstrip("/")
    return None


def origin_of(folder: Path) -> str | None:
    """The URL that a local folder stands for, if it does."""
    if folder.name == CONTENT and re.fullmatch(KEY, folder.parent.name):
        with suppress(OSError):
            return (folder.parent / ORIGIN).read_text(encoding="utf-8")
    return None


def remote_place(path: PathLike) -> str | None:
    """The URL that `path` is or stands for, so that `store.path` and `run.path` can be given where their URLs can."""
    return as_url(path) or origin_of(Path(path).absolute())


def with_urls(message: str) -> str:
    """A message, with URLs in place of the local folders that stand for them."""
    if "/remote/" not in message:
        return message
    pattern = f"{re.escape(str(cache_folder()))}/remote/{KEY}/{CONTENT}"
    return re.sub(pattern, lambda found: origin_of(Path(found[0])) or found[0], message)


@contextmanager
def naming_urls() -> Iterator[None]:
    try:
        yield
    except JaglineError as error:
        error.args = (with_urls(str(error)),)
        raise
