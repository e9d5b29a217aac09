"""Bytes to text. chardet says which encoding a file has."""

import codecs
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import IO

from jagline.formats._strings import shown
from jagline.util._errors import JaglineError
from jagline.util._messages import say_once

_SAMPLE_BYTES = 64 << 10
# Not UTF-32 without a byte-order mark: such a file is more often an array of integers.
_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_SEVEN_BIT = ("iso2022", "hz", "utf-7")  # encodings whose bytes are all ASCII
_HIVE_SEPARATORS = bytes.maketrans(b"\1\2\3", b"\t\t\t")  # chardet takes control characters for a binary file
_NAME_IT = "name its encoding with --encoding, such as cp1251, shift_jis or gb18030"


def utf8_of(name: str, stream: IO[bytes], size: int, given: str | None) -> Iterator[bytes]:
    """The stream as valid UTF-8, from `size` bytes at a time. `given` is `--encoding`, for files that are not Unicode.

    ASCII needs no decoding, so the sample is taken where other bytes begin, however late in the file that is.
    """
    pieces, offset = iter(partial(stream.read, size), b""), 0
    if given is not None and given.startswith(_SEVEN_BIT):
        yield from _decoded(name, pieces, given, offset)
        return
    for piece in pieces:
        if piece.isascii() and b"\0" not in piece:
            offset += len(piece)
            yield piece
            continue
        ahead = [piece, *islice(pieces, _SAMPLE_BYTES // size + 1)]
        start = next(re.finditer(rb"[^\x01-\x7f]", piece)).start() // 4096 * 4096
        sample = b"".join(ahead)[start : start + _SAMPLE_BYTES]
        encoding = _encoding_of(name, sample, ["utf-8"] if offset + start else _UNICODE, given)
        yield from _decoded(name, chain(ahead, pieces), encoding, offset)


def _encoding_of(name: str, sample: bytes, unicode: list[str], given: str | None) -> str:
    """Windows-1252 is the only guess beside Unicode. Among several, two files of one table could get different ids."""
    import chardet  # most files are ASCII, and never need it

    found = chardet.detect(
        sample.translate(_HIVE_SEPARATORS),
        include_encodings=unicode if given else [*unicode, "cp1252"],
        no_match_encoding=None,
        compat_names=False,
    )
    if (encoding := found["encoding"] or given) is None:
        raise JaglineError(
            f"{name} is not a text file in Unicode or Windows-1252; save it as CSV or Parquet, or {_NAME_IT}"
        )
    if found["encoding"] == "cp1252":
        example = shown(next(re.finditer(rb"[^\x01-\x7f].{0,40}", sample))[0].decode(encoding, "replace").rstrip())
        notice = f"{name} is not Unicode, and is read as Windows-1252: {example}. If that looks wrong, {_NAME_IT}"
        say_once(notice, topic="encoding")
    return encoding


def _decoded(name: str, pieces: Iterator[bytes], encoding: str, offset: int) -> Iterator[bytes]:
    """`offset` is where the pieces start in the file."""
    decoder = codecs.getincrementaldecoder(encoding)()
    for piece in chain(pieces, [b""]):
        offset += len(piece)
        try:
            yield decoder.decode(piece, final=not piece).encode()
        except UnicodeError as error:
            place = f" ({error})"
            if isinstance(error, UnicodeDecodeError):
                near = error.object[max(0, error.start - 20) : error.start + 20].decode(encoding, "replace")
                place = f" at byte {offset - len(error.object) + error.start + 1:,}, in {shown(near)}"
            raise JaglineError(
                f"{name} is not valid {encoding}{place}. If it is cut, damaged or joined from files in several "
                f"encodings, correct it; otherwise {_NAME_IT}"
            ) from None
