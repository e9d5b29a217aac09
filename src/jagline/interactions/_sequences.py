"""Lines of `user item item ...`, which are no table, since each has its own length."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, takewhile
from typing import Any

import numpy as np
import pyarrow.compute as pc

from jagline.formats import Chunk, InputFile, read_lines
from jagline.interactions._lists import Lists, arrow_lists, lengths_of

_MAX_TITLE_LINES = 20


def read_sequences(file: InputFile, **options: Any) -> Iterator[Chunk]:
    """Chunks with the columns `user` and `history`."""
    for chunk in lines_below_titles(file, **options):
        words = pc.utf8_split_whitespace(chunk.text("line"))
        lengths = lengths_of(words)
        is_item = np.ones(lengths.sum(), bool)
        is_item[Lists(is_item, lengths).starts] = False
        history = arrow_lists(pc.list_flatten(words).filter(is_item), lengths - 1)
        yield replace(chunk, columns={"user": pc.list_element(words, 0), "history": history}, has_header=False)


def lines_below_titles(file: InputFile, **options: Any) -> Iterator[Chunk]:
    chunks = read_lines(file, **options)
    for first in islice(chunks, 1):
        start = _count_titles([line.split() for line in first.text("line")[: 5 * _MAX_TITLE_LINES].to_pylist()])
        if start < len(first):
            yield replace(first, columns={"line": first.columns["line"][start:]}, lines=first.lines[start:])
    yield from chunks


def _count_titles(lines: list[list[str]]) -> int:
    """Comments, and then lines of words that stand over lines whose ids all have digits."""
    comments = len(list(takewhile(lambda words: words[0] == "#", lines)))
    titles = comments + len(list(takewhile(lambda words: 2 * _without_digits(words) > len(words), lines[comments:])))
    if titles > _MAX_TITLE_LINES or len(lines) - titles < 2 or any(map(_without_digits, lines[titles:])):
        return comments
    if titles > comments and len(widths := set(map(len, lines[titles - 1 :]))) == 1 and min(widths) > 2:
        return titles - 1  # the last is the header of a table, whose columns must not be guessed
    return titles


def _without_digits(words: list[str]) -> int:
    return sum(not re.search(r"[0-9]", word) for word in words[:1000])
