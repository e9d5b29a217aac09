"""One input file, from its stored bytes to blocks of whole lines of UTF-8."""

import bz2
import codecs
import io
import lzma
import mmap
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import chain, islice, pairwise
from typing import IO, Any, NamedTuple

import pyarrow as pa

from jagline.formats._cells import line_count, shown
from jagline.remote._cache import cache_folder
from jagline.util._errors import JaglineError
from jagline.util._files import explaining_os_errors
from jagline.util._messages import one_command, quietly, say_once, setting

# --- What input is refused as too large. docs/input-files.md states the same numbers.

MAX_LINE_BYTES = 16 << 20
MAX_ROW_ENTRIES = 100_000
MAX_COLUMNS = 10_000
MAX_NESTING = 32
_MAX_WHOLE_TEXT_BYTES = 1 << 30
MAX_DISTINCT_KEYS = 100_000_000

MAX_UNPACK_RATIO = 500
_ALWAYS_UNPACKED_BYTES = 256 << 20


def unpacked_limit(packed_bytes: int) -> int:
    return max(_ALWAYS_UNPACKED_BYTES, MAX_UNPACK_RATIO * packed_bytes)


# --- What the user says of input files: their encoding, and the names of their columns.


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
    with setting(_options, ReadOptions(_codec_name(encoding), _column_names(columns))), one_command():
        yield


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


# --- Lines.

BLOCK_BYTES = 2 << 20


class Block(NamedTuple):
    """Whole lines, each ending in LF. `first_line` counts from 1."""

    first_line: int
    line_count: int
    data: bytes


class Span(NamedTuple):
    """Some of a file's rows: whole lines of UTF-8 between two bytes, or Parquet's row groups between two numbers."""

    start: int
    stop: int
    first_line: int
    is_last: bool


def _with_lf(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """The pieces with CRLF and CR turned to LF."""
    after_cr = False
    for piece in filter(None, pieces):
        if after_cr:
            piece = piece.removeprefix(b"\n")
        after_cr = piece.endswith(b"\r")
        yield piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in piece else piece


def _whole_lines(name: str, pieces: Iterator[bytes], line: int = 1) -> Iterator[Block]:
    """A file that fits in one piece is one block, whether or not its last line is ended."""
    rest = b""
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
        if codecs.BOM_UTF8[:1] in data:  # in joined files, each part may start with a byte-order mark
            data = data.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
        count = line_count(data)
        yield Block(line, count, data)
        line += count


# --- Files, wherever they lie and however they are compressed.

_SAMPLE_BYTES = 256 << 10
_IN_MEMORY_BYTES = 8 << 20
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
        self._query: Any = None  # the `QueryFile` with the sizes of its groups, if it has one
        self._span: Span | None = None  # the rows that are read of it, if not all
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
            for piece in _with_lf(_utf8_of(self.name, stream, BLOCK_BYTES, self.encoding)):
                text += piece
                if len(text) > _MAX_WHOLE_TEXT_BYTES:
                    raise JaglineError(f"{self.name} is read whole, and is over the limit of 1 GiB for that; split it")
        return text.decode("utf-8-sig")


def member_file(name: str, content: IO[bytes]) -> InputFile:
    """What is left of a stream, as a file that can be read again and can seek.

    A large one is copied to a nameless file in the cache, which the system removes however the process ends.
    """
    data: bytes | mmap.mmap = content.read(_IN_MEMORY_BYTES)
    if len(data) == _IN_MEMORY_BYTES:
        with explaining_os_errors(f"unpack {name} in {cache_folder()}"):
            cache_folder().mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=cache_folder()) as copy:
                copy.write(data)
                shutil.copyfileobj(content, copy)
                copy.flush()
                data = mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)
    return InputFile(escaped_name(name), partial(pa.BufferReader, pa.py_buffer(data)))


@contextmanager
def open_seekable(file: InputFile) -> Iterator[IO[bytes]]:
    """As `InputFile.open`, for formats that are read out of order. A compressed file is unpacked first."""
    with ExitStack() as stack:
        stream = stack.enter_context(file.open())
        yield stream if stream.seekable() else stack.enter_context(member_file(file.name, stream).open())


def escaped_name(name: str) -> str:
    """A path with escapes for its bytes that are not UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def head(file: InputFile, size: int) -> bytes:
    with file.open() as stream:
        return stream.read(size)


def blocks(file: InputFile, size: int = BLOCK_BYTES) -> Generator[Block, None, None]:
    with file.open() as stream:
        yield from _whole_lines(file.name, _with_lf(_utf8_of(file.name, stream, size, file.encoding)))


def row_blocks(file: InputFile, size: int) -> Iterator[Block]:
    """As `blocks`, but only those of the file's span. Its layout is still found at its top."""
    span = file._span
    return (
        blocks(file, size) if span is None else _whole_lines(file.name, span_bytes(file, span, size), span.first_line)
    )


def span_bytes(file: InputFile, span: Span, size: int = BLOCK_BYTES) -> Iterator[bytes]:
    """With LF line ends."""
    with file.open() as stream:
        stream.seek(span.start)
        yield from _with_lf(stream.read(min(size, span.stop - at)) for at in range(span.start, span.stop, size))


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
        self._limit, self._done = limit, 0
        self._seekable = seekable

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._seekable

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._stream.seek(offset, whence) if self._seekable else super().seek(offset, whence)

    def tell(self) -> int:
        return self._stream.tell() if self._seekable else self._done

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._stream.readinto(buffer)
        except (OSError, EOFError, lzma.LZMAError, pa.ArrowException) as error:
            raise damaged(self._name, error) from error
        self._done += count
        if self._done > self._limit and not self._seekable:
            raise unpacks_too_far(self._name)
        return count


def damaged(name: str, error: object) -> JaglineError:
    return JaglineError(f"{name} is cut short or damaged ({error}); copy or download it again")


def unpacks_too_far(name: str) -> JaglineError:
    return JaglineError(f"{name} unpacks to over {MAX_UNPACK_RATIO} times its size; if that is right, unpack it first")


# --- Bytes to text. chardet says which encoding a file has.

_ENCODING_SAMPLE_BYTES = 64 << 10
# Not UTF-32 without a byte-order mark: such a file is more often an array of integers.
_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
SEVEN_BIT = ("iso2022", "hz", "utf-7")  # encodings whose bytes are all ASCII
# chardet would take a file with Hive's separators, which are control characters, for a binary one.
_HIVE_SEPARATORS = bytes.maketrans(b"\1\2\3", b"\t\t\t")
_NAME_IT = "name its encoding with --encoding, such as cp1251, shift_jis or gb18030"


def _utf8_of(name: str, stream: IO[bytes], size: int, given: str | None) -> Iterator[bytes]:
    """The stream as valid UTF-8, from `size` bytes at a time. `given` is `--encoding`, for files that are not Unicode.

    ASCII says nothing of the encoding, so chardet is asked where other bytes begin, however late in the file that is.
    """
    pieces, seven_bit = iter(partial(stream.read, size), b""), given if (given or "").startswith(SEVEN_BIT) else None
    for number, piece in enumerate(pieces):
        if piece.isascii() and b"\0" not in piece and not seven_bit:
            yield piece
            continue
        ahead = [piece, *islice(pieces, _ENCODING_SAMPLE_BYTES // size + 1)]
        # Only at the file's top can UTF-16 or UTF-32 begin.
        encoding = seven_bit or _encoding_of(name, b"".join(ahead), ["utf-8"] if number else _UNICODE, given)
        try:
            yield from map(str.encode, codecs.iterdecode(chain(waiting := iter(ahead), pieces), encoding))
        except UnicodeError as error:
            place = f" ({error})"
            if isinstance(error, UnicodeDecodeError):
                near = error.object[max(0, error.start - 20) : error.start + 20].decode(encoding, "replace")
                offset = stream.tell() - sum(map(len, waiting)) - len(error.object) + error.start
                place = f" at byte {offset + 1:,}, in {shown(near)}"
            raise JaglineError(
                f"{name} is not valid {encoding}{place}. If it is cut, damaged or joined from files in several "
                f"encodings, correct it; otherwise {_NAME_IT}"
            ) from None


def _encoding_of(name: str, sample: bytes, unicode: list[str], given: str | None) -> str:
    """chardet's verdict. It may guess one legacy encoding only, so that all files of a table spell an id alike."""
    import chardet  # most files are ASCII, and never need it

    first = next(re.finditer(rb"[^\x01-\x7f].{0,40}", sample))
    end = first.start() + _ENCODING_SAMPLE_BYTES  # so that the verdict does not depend on the size of the blocks
    found = chardet.detect(
        sample[:end].translate(_HIVE_SEPARATORS),
        max_bytes=end,
        include_encodings=unicode if given else [*unicode, "cp1252"],
        no_match_encoding=None,
        compat_names=False,
    )
    if (encoding := found["encoding"] or given) is None:
        raise JaglineError(
            f"{name} is not a text file in Unicode or Windows-1252; save it as CSV or Parquet, or {_NAME_IT}"
        )
    if found["encoding"] == "cp1252":
        example = shown(first[0].decode(encoding, "replace").rstrip())
        notice = f"{name} is not Unicode, and is read as Windows-1252: {example}. If that looks wrong, {_NAME_IT}"
        say_once(notice, topic="encoding")
    return encoding
