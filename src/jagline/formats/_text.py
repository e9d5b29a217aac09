"""UTF-8 to blocks of whole lines with LF line ends."""

from codecs import BOM_UTF8
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from jagline.formats._limits import MAX_LINE_BYTES
from jagline.util._errors import JaglineError

BLOCK_BYTES = 2 << 20


class Block(NamedTuple):
    """Whole lines, each ending in LF. `first_line` counts from 1."""

    first_line: int
    line_count: int
    data: bytes


def with_lf(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """The pieces with CRLF and CR turned to LF."""
    after_cr = False
    for piece in filter(None, pieces):
        if after_cr:
            piece = piece.removeprefix(b"\n")
        after_cr = piece.endswith(b"\r")
        yield piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in piece else piece


def whole_lines(name: str, pieces: Iterator[bytes]) -> Iterator[Block]:
    """A file that fits in one piece is one block, whether or not its last line is ended."""
    line, rest = 1, b""
    for piece, following in pairwise(chain(filter(None, pieces), [b""])):
        if not following:
            piece = piece.removesuffix(b"\x1a")  # DOS tools end a file with Ctrl-Z
            if not (piece or rest or b"\n").endswith(b"\n"):
                piece += b"\n"
        end = piece.rfind(b"\n") + 1
        if len(rest) + (piece.find(b"\n") if end else len(piece)) > MAX_LINE_BYTES:
            raise JaglineError(
                f"{name}, line {line}: the line is longer than the limit of {MAX_LINE_BYTES >> 20} MiB; "
                "put each row on a line of its own"
            )
        if not end:
            rest += piece
            continue
        data, rest = b"".join([rest, memoryview(piece)[:end]]), piece[end:]
        if BOM_UTF8[:1] in data:  # in joined files, each part may start with a byte-order mark
            data = data.removeprefix(BOM_UTF8).replace(b"\n" + BOM_UTF8, b"\n")
        count = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
        yield Block(line, count, data)
        line += count
