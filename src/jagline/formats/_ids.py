"""The one rule for spelling ids, so that an id is the same whichever program saved it."""

import pyarrow as pa
import pyarrow.compute as pc

from jagline.formats._cells import composed, string_buffers

_POINT, _FIRST_NON_ASCII = ord("."), 0x80


def as_ids(text: pa.Array) -> pa.Array:
    """Strings as ids: trimmed, in Unicode NFC, and with `7` for the `7.0` that pandas writes once an id is missing."""
    data = string_buffers(text)[1]
    if data.min(initial=0xFF) <= ord(" ") or data.max(initial=0) >= _FIRST_NON_ASCII:
        text = composed(pc.utf8_trim_whitespace(text))
    if (data == _POINT).any():
        text = pc.replace_substring_regex(text, r"^(-?[0-9]+)\.0+$", r"\1")
    return text
