"""`read_table` and `read_lines`: a file as chunks, by the reader that its content calls for."""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Literal

from jagline.formats._arrow import arrow_format, read_arrow
from jagline.formats._cells import filled_lines
from jagline.formats._chunk import BadRows, Chunk
from jagline.formats._csv import DOUBLE_COLON, WHITE_SPACE, read_csv, require_no_rows
from jagline.formats._csv_layout import MAX_TITLE_ROWS, find_layout
from jagline.formats._hdf5 import is_hdf5, read_hdf5
from jagline.formats._input_file import BLOCK_BYTES, FirstLines, InputFile, first_lines, row_blocks
from jagline.formats._json import read_json_array, read_json_lines
from jagline.formats._memory import MemoryFile
from jagline.formats._paths import with_partitions
from jagline.util._errors import JaglineError


def is_typed_table(file: InputFile) -> bool:
    """Whether the file is Parquet, Arrow, HDF5 or rows in memory: a table that is not read from lines of text."""
    return isinstance(file, MemoryFile) or arrow_format(file) is not None or is_hdf5(file)


def read_table(
    file: InputFile,
    *,
    header: bool | None = None,
    expected: Collection[str] = (),
    separator: str | None = None,
    keep_empty_rows: bool = False,
    bad_rows: BadRows | None = None,
    block_bytes: int = BLOCK_BYTES,
) -> Iterator[Chunk]:
    """The rows of a CSV, TSV, JSON Lines, Parquet, Arrow or HDF5 file, in chunks that are never empty.

    Text formats give strings without surrounding white space, so `007` and `NA` stay what they are; JSON arrays give
    lists of strings, and nested objects columns such as `user.age`. The others keep their types.

    Separated text without a header takes its column names from `reading_as`, and then counts as having one. A
    header one name short has an index first, `Unnamed: 0`. In RecBole's headers, `Chunk.find("tags")` finds
    `tags:token_seq`, and such a column, like a `float_seq`, holds lists.

    Args:
        header: Whether separated text has a line of names. By default the content decides.
        expected: Names that columns may have. A line near the top with two of them, or with one and nothing else, is
            the header, whatever `header` says.
        separator: What lies between the cells of separated text: one ASCII character, `::`, or " " for any run of
            white space. By default the content decides, and chooses white space only under a header with two expected
            names, or if it gives as many cells as `reading_as` has names. Titles above the table are passed over.
        keep_empty_rows: Give a line of separators alone as a row of empty cells if a filled row comes after it, so
            that scores line up with the file's rows. An empty line is never a row.
        bad_rows: Receives malformed rows. By default the first one is an error.
        block_bytes: About how much of the file goes into one chunk. The rows do not depend on it.
    """
    bad_rows = bad_rows or BadRows()
    if separator not in (None, DOUBLE_COLON) and not re.fullmatch(r'(?![\r\n"])[\x01-\x7f]', separator or ""):
        raise JaglineError(
            f"the separator {separator!r} cannot be read; give one ASCII character other than a quote, or '::'"
        )
    if isinstance(file, MemoryFile):
        return file.chunks(bad_rows, block_bytes)
    if format := arrow_format(file):
        chunks = read_arrow(file, format, bad_rows, block_bytes)
    elif is_hdf5(file):
        chunks = read_hdf5(file, bad_rows=bad_rows, block_bytes=block_bytes)
    elif (kind := text_kind(file.name, sample := first_lines(file))) == "json array":
        chunks = read_json_array(file, bad_rows)
    elif kind == "json lines":
        chunks = read_json_lines(file, bad_rows, block_bytes)
    elif layout := find_layout(file, sample, header=header, expected=expected, separator=separator):
        if layout.separator != WHITE_SPACE:
            _refuse_slots(file.name, sample)
        chunks = read_csv(file, layout, bad_rows, block_bytes, keep_empty_rows=keep_empty_rows)
    else:
        require_no_rows(file, sample)
        chunks = iter(())
    chunks = file._passed_on(chunks)
    return with_partitions(chunks, file._partitions) if file._partitions else chunks


def text_kind(name: str, sample: FirstLines) -> Literal["json array", "json lines", "separated"]:
    start = "".join(line[:200] for line in sample.lines)
    if re.match(r"\s*\[\s*[{\]]", start):
        return "json array"
    if re.match(r'\s*\{\s*["}]', start):
        return "json lines"
    _refuse_titled_json(name, sample)
    whole_objects = sum(line.startswith('{"') and line.rstrip().endswith("}") for line in sample.lines)
    if 2 * whole_objects > len(sample.lines):
        return "json lines"
    refuse_vowpal_wabbit(name, sample)
    return "separated"


def read_lines(file: InputFile, *, bad_rows: BadRows | None = None, block_bytes: int = BLOCK_BYTES) -> Iterator[Chunk]:
    """The lines that are not blank, without surrounding white space, as chunks with the one column `line`."""
    return file._passed_on(_line_chunks(file, bad_rows or BadRows(), block_bytes))


def _line_chunks(file: InputFile, bad_rows: BadRows, block_bytes: int) -> Iterator[Chunk]:
    for block in row_blocks(file, block_bytes):
        text, numbers = filled_lines(block.data)
        if len(numbers):
            columns, lines = {"line": text}, numbers + block.first_line
            yield Chunk(file=file.name, format="lines", columns=columns, lines=lines, bad_rows=bad_rows)


# --- Text that would pass for a table but is none, refused with its true cause.

_NUMBER = r"[-+]?[0-9.]+(?:[eE][-+]?[0-9]+)?"
_VW_LABEL = rf"(?:{_NUMBER}(?:[ :,]{_NUMBER}){{0,20}} +[^\s|]*)?"  # with its weight and its tag
_VW_NAMESPACE = r"\w[^\s|]* +[^\s|]"
_VW_VALUES = rf" (?:[^\s|]* ){{0,20}}(?:[^\s|:]*[^\s|:0-9][^\s|:]*|[0-9]+:{_NUMBER} +[0-9]+):{_NUMBER}(?:\s|$)"
_VW_LINE = re.compile(rf"{_VW_LABEL}\|(?:{_VW_NAMESPACE}|{_VW_VALUES})")
_SLOT_LINE = re.compile(rf"(?=.*(?<![^ ])(?!qid:)[^\W\d][\w.-]*+:)({_NUMBER} +)?([\w.-]++:[^\s;|/]++ *+){{2,}}+")
_ARRAY_OF_OBJECTS = re.compile(r'(?m)^[ \t]*\[\s*\{\s*"[^"]')


def _most_lines(sample: FirstLines, match: Callable[[str], object]) -> bool:
    """Whether the first line and most others match, comments apart."""
    fits = [bool(match(line)) for line in sample.lines[:100] if line.strip() and line[0] != "#"]
    return bool(fits) and fits[0] and 2 * sum(fits) > len(fits)


def refuse_vowpal_wabbit(name: str, sample: FirstLines) -> None:
    """Refuse lines such as `1 |user age:31 oslo`, whose bar would pass for a separator."""
    if _most_lines(sample, lambda line: _VW_LINE.match(line[:300])):
        raise JaglineError(
            f"{name} is in Vowpal Wabbit's format, which jagline does not read; convert it to a table with a header, "
            "or to libsvm lines such as '1 3:0.5 17:1'"
        )


def _refuse_slots(name: str, sample: FirstLines) -> None:
    """Refuse lines such as `click:1 user:31 tag:7 tag:9`, as PaddleRec writes them, which would pass for one column."""
    if len(sample.lines) > 1 and _most_lines(sample, _SLOT_LINE.fullmatch):
        raise JaglineError(
            f"{name} has lines of slot:value, which jagline does not read; convert it to JSON Lines or to a table, "
            "with a column for each slot, and a list where a slot has several values"
        )


def _refuse_titled_json(name: str, sample: FirstLines) -> None:
    """Refuse one JSON array under a title or a comment. Several are the cells of a table."""
    top = "\n".join(line[:200] for line in sample.lines[: 5 * MAX_TITLE_ROWS])
    starts = [top.count("\n", 0, match.start()) for match in _ARRAY_OF_OBJECTS.finditer(top)]
    if len(starts) == 1 and starts[0] <= MAX_TITLE_ROWS:
        raise JaglineError(
            f"{name} holds a JSON array from line {sample.first_line + starts[0]} on, but JSON cannot have a title "
            "or a comment; remove the lines above it"
        )
