"""One file's content, wherever it lies and however it is compressed."""

import bz2
import io
import lzma
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import IO, Any, NamedTuple

import pyarrow as pa

from jagline.formats._encoding import utf8_of
from jagline.formats._limits import MAX_UNPACK_RATIO, MAX_WHOLE_TEXT_BYTES, unpacked_limit
from jagline.formats._text import BLOCK_BYTES, Block, whole_lines, with_lf
from jagline.util._errors import JaglineError
from jagline.util._files import explaining_os_errors
from jagline.util._messages import quietly

_SAMPLE_BYTES = 256 << 10
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": lambda packed: pa.CompressedInputStream(packed, "gzip"),
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda packed: pa.CompressedInputStream(packed, "zstd"),
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.BZ2File,
    rb"\xfd7zXZ\x00": lzma.LZMAFile,
}


class InputFile:
    """A file on disk or in an archive, as `input_files` yields it. It can be read any number of times."""

    def __init__(self, name: str, open_stored: Callable[[], pa.NativeFile]) -> None:
        self.name = name
        """The name for messages: `data/train.csv`, or `stories.tar.gz/cnn/1.story` for a member of an archive."""
        self.encoding: str | None = None
        """The encoding that `reading_as` gave when the file was listed."""
        self.columns: tuple[str, ...] = ()
        """The column names that `reading_as` gave when the file was listed."""
        self._open_stored = open_stored
        self._partitions: tuple[str, ...] = ()  # its folders that stand for columns, such as `shop=north`
        self._each_chunk: Callable[[Any], Any] | None = None  # with which a `Source` sees and divides the rows

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"InputFile({self.name!r})"

    def _passed_on(self, chunks: Iterator[Any]) -> Iterator[Any]:
        """What a reader yields of the file's chunks."""
        return chunks if self._each_chunk is None else (kept for chunk in chunks if (kept := self._each_chunk(chunk)))

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The decompressed bytes. The stream can seek only if the file is not compressed."""
        with ExitStack() as stack:
            with explaining_os_errors(f"read {self.name}"):
                stored = stack.enter_context(self._open_stored())
                magic = stored.read(10)
                stored.seek(0)
            stream, limit = stored, stored.size()
            for pattern, decompressor in _DECOMPRESSORS.items():
                if re.match(pattern, magic):
                    stream, limit = stack.enter_context(decompressor(stored)), unpacked_limit(limit)
            yield io.BufferedReader(_BoundedStream(self.name, stream, limit, seekable=stream is stored))

    def read_text(self) -> str:
        """The whole text, with LF line ends."""
        text = bytearray()
        with self.open() as stream:
            for piece in with_lf(utf8_of(self.name, stream, BLOCK_BYTES, self.encoding)):
                text += piece
                if len(text) > MAX_WHOLE_TEXT_BYTES:
                    raise JaglineError(f"{self.name} is read whole, and is over the limit of 1 GiB for that; split it")
        return text.decode("utf-8-sig")


def head(file: InputFile, size: int) -> bytes:
    with file.open() as stream:
        return stream.read(size)


def blocks(file: InputFile, size: int = BLOCK_BYTES) -> Generator[Block, None, None]:
    with file.open() as stream:
        yield from whole_lines(file.name, with_lf(utf8_of(file.name, stream, size, file.encoding)))


class FirstLines(NamedTuple):
    first_line: int
    """The number of the first one in the file, from 1."""
    lines: list[str]


def first_lines(file: InputFile) -> FirstLines:
    """The lines from which a format is recognised: up to 1,000, and 20 or more even where they are long.

    Blank lines at the top are not among them.
    """
    lines: list[str] = []
    first_line, size = 1, 0
    with closing(blocks(file, _SAMPLE_BYTES)) as found, quietly():  # reading the rows will tell of the encoding
        for block in found:
            text, blank = block.data.decode(), 0
            if not lines:
                blank = text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1
                first_line += text.count("\n", 0, blank)
            lines += text[blank:].split("\n", 1000)[:-1]
            size += len(block.data) - blank if lines else 0
            if len(lines) >= 1000 or size > (_SAMPLE_BYTES if len(lines) >= 20 else 16 * _SAMPLE_BYTES):
                break
    return FirstLines(first_line, lines[:1000])


class _BoundedStream(io.RawIOBase):
    """Turns a decompressor's failures into errors that name the file, and bounds what it may unpack."""

    def __init__(self, name: str, stream: Any, limit: int, *, seekable: bool) -> None:
        self._name = name
        self._stream = stream
        self._left = limit
        self._seekable = seekable

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._seekable

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._stream.seek(offset, whence) if self._seekable else super().seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._stream.readinto(buffer)
        except (OSError, EOFError, lzma.LZMAError, pa.ArrowException) as error:
            raise damaged(self._name, error) from error
        self._left -= count
        if self._left < 0 and not self._seekable:
            raise unpacks_too_far(self._name)
        return count


def damaged(name: str, error: object) -> JaglineError:
    return JaglineError(f"{name} is cut short or damaged ({error}); copy or download it again")


def unpacks_too_far(name: str) -> JaglineError:
    return JaglineError(f"{name} unpacks to over {MAX_UNPACK_RATIO} times its size; if that is right, unpack it first")
