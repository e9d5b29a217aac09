"""Cells that list the items of a history, and the padding in them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline import JaglineError
from jagline.formats import Chunk, as_ids
from jagline.formats._raw_input import Source
from jagline.interactions._lists import Lists, arrow_lists, lengths_of

HISTORY_MARKS = ",|;"
_USUAL_PADDING = pa.array(["0", "-1", "PAD", "[PAD]", "<PAD>", "<pad>"])
_LEAST_PADDED_SHARE = 0.05  # a real item that is named 0 may come twice at the end of a few histories


def id_lists(chunk: Chunk, name: str, marks: str = HISTORY_MARKS) -> pa.Array:
    """Cells such as `7 12`, or `['7', '12']` as pandas writes a list. Each of `marks` separates ids as a space does."""
    if not pa.types.is_nested(chunk.columns[name].type):
        text = chunk.text(name)
        if pc.any(listed := pc.match_substring_regex(text, r"(?s)^\[.*\]$")).as_py():
            text = pc.if_else(
                listed, pc.replace_substring_regex(text, r"""^\[['"]?|['"]?\]$|['"]?,?\s+['"]?|['"],['"]""", " "), text
            )
        for mark in marks:
            text = pc.replace_substring(text, mark, " ")
        chunk.columns = {**chunk.columns, name: text}
    lists = chunk.lists(name, " ")
    if len(lists.values) and lists.values[0].as_py().startswith('{"'):
        raise JaglineError(f"{chunk.file}: {name} lists objects; give each history as a list of its items' ids")
    return pa.ListArray.from_arrays(lists.offsets, as_ids(lists.values))


def marks_outside(items: pa.Array, marks: str = HISTORY_MARKS) -> str:
    """The marks that no id contains, and that can therefore separate ids."""
    return "".join(mark for mark in marks if not pc.any(pc.match_substring(items, mark)).as_py())


def without_padding(histories: pa.Array, padding: str | None, source: Source) -> pa.Array:
    """If the user named no padding, the histories stay as they are, with a warning if they seem to have some."""
    if padding is None:
        _warn_of_padding(histories, source)
        return histories
    items = histories.flatten()
    real = Lists(pc.not_equal(items, padding).to_numpy(zero_copy_only=False), lengths_of(histories))
    return arrow_lists(items.filter(real.values), np.bincount(real.row_ids[real.values], minlength=len(real)))


def _warn_of_padding(histories: pa.Array, source: Source) -> None:
    """Padded histories are all as long as the longest, and most repeat the padding at their start or their end."""
    items = histories.flatten()
    marked = pc.is_in(items, _USUAL_PADDING).to_numpy(zero_copy_only=False)
    if not marked.any():
        return
    lengths = lengths_of(histories)
    if (longest := lengths.max()) < 2:
        return
    starts = Lists(marked, lengths).starts[lengths == longest]
    for first in (starts + longest - 2, starts):
        padded = first[marked[first] & marked[first + 1]]
        if len(padded) >= _LEAST_PADDED_SHARE * len(histories):
            padding = items[int(padded[0])].as_py()
            source.warn(
                f"the histories of {source.name} seem to be padded with {padding}, which is read as an item. "
                f"To leave it out, pass --padding={padding}",
                kind="padding",
            )
            return
