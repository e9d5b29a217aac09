"""What the user says of input files where their content does not tell: the encoding, and the names of columns."""

import codecs
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from jagline.util._errors import JaglineError
from jagline.util._messages import one_command


class ReadOptions(NamedTuple):
    encoding: str | None = None
    columns: tuple[str, ...] = ()


_options = ContextVar("read_options", default=ReadOptions())  # noqa: B039 - a tuple cannot be changed


def read_options() -> ReadOptions:
    return _options.get()


@contextmanager
def reading_as(*, encoding: str | None = None, columns: Sequence[str] = ()) -> Iterator[None]:
    """Set `--encoding` and `--columns` for the files that `input_files` yields in this block and this thread.

    Both are part of the key of what `cached` keeps. An inner block replaces both values of an outer one.
    A notice about a file is given once in the outermost block, however often the file is read.

    Args:
        encoding: Python's name for the encoding of text files, such as `cp1251` or `shift_jis`.
        columns: The names, in order, of the columns of separated text without a header. A file keeps its own header
            if that has two of these names, or two that its reader expects.
    """
    token = _options.set(ReadOptions(_codec_name(encoding), _column_names(columns)))
    try:
        with one_command():
            yield
    finally:
        _options.reset(token)


def _codec_name(encoding: str | None) -> str | None:
    if encoding is None:
        return None
    try:
        "a".encode(encoding)  # `codecs.lookup` also knows codecs that are not for text, such as base64
    except (LookupError, ValueError):
        raise JaglineError(
            f"--encoding {encoding!r} is not a known text encoding; give a name such as utf-8, cp1251 or shift_jis"
        ) from None
    return codecs.lookup(encoding).name


def _column_names(columns: Sequence[str]) -> tuple[str, ...]:
    if isinstance(columns, str):
        raise JaglineError(f"columns is a list of names, not one string; pass {columns.split(',')!r}")
    names = tuple(name.strip() for name in columns)
    if "" in names:
        raise JaglineError(f"name {names.index('') + 1} of --columns is empty; give every column a name")
    for name, count in Counter(names).items():
        if count > 1:
            raise JaglineError(f"--columns has the name {name!r} twice; give each column its own")
    return names
