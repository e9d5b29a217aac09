"""Bytes in any usual encoding to blocks of whole lines, in UTF-8 with LF line ends."""

import codecs
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import IO, NamedTuple

import numpy as np

from jagline._errors import JaglineError
from jagline.formats._limits import MAX_LINE_BYTES

BLOCK_BYTES = 2 << 20
_HEAD_BYTES = 4096
_WINDOWS_1252 = [bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(256)]
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Block(NamedTuple):
    """Whole lines, each ending in LF. `first_line` counts from 1."""

    first_line: int
    line_count: int
    data: bytes


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return _WINDOWS_1252[error.object[error.start]], error.start + 1


# Deciding byte by byte keeps the result independent of where in a large file the first accent comes.
codecs.register_error("jagline-windows-1252", _as_windows_1252)


def utf8_pieces(name: str, stream: IO[bytes], size: int, encoding: str | None) -> Iterator[bytes]:
    """The stream as valid UTF-8, without a byte-order mark, and with CRLF and CR turned to LF."""
    head = stream.read(_HEAD_BYTES)
    encoding = encoding or _encoding(name, head)
    decoder = codecs.getincrementaldecoder(encoding)("jagline-windows-1252" if encoding == "utf-8" else "strict")
    head = head.removeprefix(codecs.BOM_UTF8) + stream.read(max(0, size - len(head)))
    first = (head[start : start + size] for start in range(0, len(head), size))
    after_cr = False
    for raw in chain(first, iter(lambda: stream.read(size), b""), [b""]):
        try:
            plain = encoding == "utf-8" and raw.isascii() and not decoder.getstate()[0]
            piece = raw if plain else decoder.decode(raw, final=not raw).encode()
        except UnicodeError as error:
            raise JaglineError(f"{name} starts as {encoding.upper()} text, but is cut or damaged: {error}") from None
        if not piece:
            continue
        if after_cr:
            piece = piece.removeprefix(b"\n")
        after_cr = piece.endswith(b"\r")
        yield piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in piece else piece


def _encoding(name: str, head: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) <= len(head) / 50:
        return "utf-16-be" if even > odd else "utf-16-le"
    if even + odd > 8:
        raise JaglineError(f"{name} is not a text file; save it as text, such as CSV, or as Parquet")
    return "utf-8"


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
        count = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
        yield Block(line, count, data)
        line += count
