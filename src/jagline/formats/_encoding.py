"""Bytes to text: which encoding a file has, and its decoding piece by piece."""

import codecs
import math
import re
from collections.abc import Iterator
from itertools import chain
from typing import IO

from charset_normalizer import CharsetMatch, from_bytes

from jagline.formats._strings import shown
from jagline.util._errors import JaglineError
from jagline.util._messages import say_once

_HEAD_BYTES = 4096
_SAMPLE_BYTES = 64 << 10
_STRAY_CONTROLS = 8
_CONTROL = re.compile(r"[\0\2-\6\x0e-\x19]")  # without white space, and the characters that separate cells
_UTF_8, _WINDOWS_1252 = "utf_8", "cp1252"
_ENCODINGS = [_UTF_8, "utf_16", "utf_32", _WINDOWS_1252]
_UNMARKED = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]  # whose line ends and separators hold NULs
_NAME_IT = "name its encoding with --encoding, such as cp1251, shift_jis or gb18030"


def utf8_of(name: str, stream: IO[bytes], size: int, given: str | None) -> Iterator[bytes]:
    """The stream as valid UTF-8 without a byte-order mark, from about `size` bytes at a time.

    ASCII is passed on as it is, and the encoding is judged from the bytes that start at the first other one. So a file
    is read once, and reads the same however late its first accent comes. `given` is the value of `--encoding`.
    """
    head = stream.read(_HEAD_BYTES)
    pieces = _in_pieces(head + stream.read(max(0, size - len(head))), stream, size)
    has_nul, offset = head.count(0) > min(_STRAY_CONTROLS, len(head) // 4), 0
    passes_ascii = _extends_ascii(given) and not has_nul  # UTF-16 and UTF-32 can consist of bytes below 128 too
    while (piece := next(pieces, b"")) and passes_ascii and piece.isascii():
        offset += len(piece)
        yield piece
    if not piece:
        return
    start = max(0, _first_non_ascii(piece) - 1) if passes_ascii else 0  # or "ÿþ" would pass for a byte-order mark
    ahead, held = [piece], len(piece) - start
    while held <= _SAMPLE_BYTES and (piece := next(pieces, b"")):
        ahead.append(piece)
        held += len(piece)
    sample = _whole_characters(b"".join(ahead)[start:])
    encoding = _chosen_encoding(name, _best_match(sample, has_nul=has_nul), given, has_nul=has_nul)
    _tell_of_guess(name, encoding, given, sample)
    yield from _decoded(name, chain(ahead, pieces), encoding, offset)


def _tell_of_guess(name: str, encoding: str, given: str | None, sample: bytes) -> None:
    if given is None and encoding == _WINDOWS_1252:
        example = shown(sample[_first_non_ascii(sample) :][:40].decode(encoding).splitlines()[0])
        notice = f"{name} is not Unicode, and is read as Windows-1252: {example}. If that looks wrong, {_NAME_IT}"
        say_once(notice, topic="encoding")
    elif given is not None and given != encoding and not given.startswith("utf"):
        say_once(f"{name} is Unicode, so --encoding {given} is not used for it", topic="unicode")


def _in_pieces(start: bytes, stream: IO[bytes], size: int) -> Iterator[bytes]:
    yield from (start[at : at + size] for at in range(0, len(start), size))
    yield from iter(lambda: stream.read(size), b"")


def _first_non_ascii(data: bytes) -> int:
    return found.start() if (found := re.search(rb"[\x80-\xff]", data)) else 0


def _extends_ascii(encoding: str | None) -> bool:
    """False for UTF-16, EBCDIC, and encodings such as ISO-2022-JP that switch alphabets by escape sequences."""
    probe = bytes(range(128)) + b"\x1b$B!!"
    return encoding is None or probe.decode(encoding, "replace") == probe.decode()


def _whole_characters(data: bytes) -> bytes:
    """The sample, cut neither before a continuation byte of UTF-8 nor within a surrogate pair of UTF-16."""
    for end in range(_SAMPLE_BYTES, 0, -4) if len(data) > _SAMPLE_BYTES else ():
        if not 0x80 <= data[end] < 0xC0 and not re.search(rb"[\xd8-\xdb]", data[end - 2 : end]):
            return data[:end]
    return data[:_SAMPLE_BYTES]


def _best_match(sample: bytes, *, has_nul: bool) -> CharsetMatch | None:
    """The library judges by how much a reading looks like prose, which a table does not.

    So it rejects no reading as too messy. And where there is no byte order to find, it judges one character, which
    leaves only the question of whether the sample decodes: valid UTF-8 is then never taken for Windows-1252.
    """
    return from_bytes(
        sample,
        cp_isolation=_ENCODINGS + _UNMARKED if has_nul else _ENCODINGS,
        steps=1,
        chunk_size=512 if has_nul else 1,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()


def _chosen_encoding(name: str, match: CharsetMatch | None, given: str | None, *, has_nul: bool) -> str:
    """One `--encoding` is for all the files of a command, so it gives way in those that are plainly Unicode."""
    if given is not None:
        return match.encoding if match is not None and _is_plainly_unicode(match) else given
    if match is None and not has_nul:
        raise JaglineError(f"{name} is not text in Unicode or Windows-1252; if it is text, {_NAME_IT}")
    if match is None or (has_nul and not match.bom and _is_binary(str(match)[:_HEAD_BYTES])):
        raise JaglineError(f"{name} is not a text file; save it as CSV or Parquet or, if it is text, {_NAME_IT}")
    return match.encoding


def _is_binary(text: str) -> bool:
    """An array of numbers can be valid UTF-16 or UTF-32, but has control characters or no Latin ones at all."""
    return len(_CONTROL.findall(text)) > _STRAY_CONTROLS or not re.search(r"[\n\r -\xff]", text)


def _is_plainly_unicode(match: CharsetMatch) -> bool:
    text = str(match)
    return match.bom or (match.encoding == _UTF_8 and not text.isascii() and "\0" not in text)


def _decoded(name: str, pieces: Iterator[bytes], encoding: str, offset: int) -> Iterator[bytes]:
    decoder, at_top = codecs.getincrementaldecoder(encoding)(), offset == 0
    for piece in chain(pieces, [b""]):
        offset += len(piece)
        try:
            is_plain = encoding == _UTF_8 and piece.isascii() and not decoder.getstate()[0]
            text = piece if is_plain else decoder.decode(piece, final=not piece).encode()
        except UnicodeError as error:
            raise _undecodable(name, encoding, offset, error) from None
        if text:
            yield text.removeprefix(codecs.BOM_UTF8) if at_top else text
            at_top = False


def _undecodable(name: str, encoding: str, end: int, error: UnicodeError) -> JaglineError:
    """`end` is the place in the file after the bytes that the decoder was given."""
    place = f" ({error})"
    if isinstance(error, UnicodeDecodeError):
        near = error.object[max(0, error.start - 20) : error.start + 20].decode(encoding, "replace")
        place = f" at byte {end - len(error.object) + error.start + 1:,}, in {shown(near)}"
    return JaglineError(
        f"{name} is not valid {codecs.lookup(encoding).name}{place}. If it is cut, damaged or joined from files in "
        f"several encodings, correct it; otherwise {_NAME_IT}"
    )
