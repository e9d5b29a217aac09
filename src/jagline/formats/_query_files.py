"""LightGBM's `.query` files: beside `train.txt`, `train.txt.query` has each group's number of rows, one a line."""

import re
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from jagline.formats._cells import shown
from jagline.formats._chunk import BadRows, Chunk
from jagline.formats._input_file import InputFile, head
from jagline.util._errors import JaglineError

SUFFIX = ".query"
UNREAD_SUFFIXES = (".weight", ".init", ".position")  # LightGBM's other companions, with a number for each row
QUERY_ID = "qid"
_COMPRESSED = re.compile(r"\.(gz|zst|bz2|xz)$")


class QueryFile(NamedTuple):
    file: InputFile
    number: int  # of its data file, among the input files


def names_beside(data: str, suffix: str) -> list[str]:
    """Where a data file's companion may be: `a.txt.gz` has `a.txt.gz.query`, `a.txt.query` or `a.txt.query.gz`."""
    if packed := _COMPRESSED.search(data):
        return [data + suffix, *(data[: packed.start()] + suffix + end for end in ("", packed[0]))]
    return [data + suffix]


def refuse_in_archive(member: InputFile) -> None:
    if member.name.endswith((SUFFIX, *UNREAD_SUFFIXES)) and re.fullmatch(rb"[-+.eE0-9\s]+", head(member, 512)):
        raise JaglineError(f"{member.name} is a file of LightGBM's that cannot be read in an archive; unpack it first")


def with_query_ids(
    file: InputFile, read: Callable[[BadRows], Iterator[Chunk]], bad_rows: BadRows, column: str
) -> Iterator[Chunk]:
    """The chunks that `read` gives, where `column` has each row's group. Those of other files have other ids."""
    sizes, number = file._query
    ends = np.cumsum(_read_sizes(sizes))
    start = xxhash.xxh3_64_hexdigest(head(file, 1 << 16) + ends.tobytes(), seed=number)[:12] + "-"
    # Each row must be counted: no line can be skipped as malformed, and the `Source` filters the rows only afterwards.
    strict, filtered, file._each_chunk = BadRows(), file._each_chunk, None
    strict._has_option, count, total = False, 0, int(ends[-1]) if len(ends) else 0
    for chunk in read(strict):
        groups = np.searchsorted(ends, np.arange(count, count := count + len(chunk)), side="right")
        ids = pc.binary_join_element_wise(start, pa.array(groups + 1).cast(pa.string()), "")
        chunk.columns, chunk.bad_rows = ChainMap({column: ids}, chunk.columns), bad_rows  # type: ignore[arg-type]
        if count <= total and (chunk := chunk if filtered is None else filtered(chunk)):
            yield chunk
    if count != total:
        raise JaglineError(
            f"the group sizes in {sizes.name} add up to {total:,} rows, but {file.name} has {count:,}; "
            "correct one of the two"
        )


def _read_sizes(file: InputFile) -> np.ndarray:
    lines = [line.strip() for line in file.read_text().split("\n")]
    for number, line in enumerate(lines, 1):
        if not re.fullmatch(r"([0-9]{1,12}(\.0*)?)?|[0-9]\.[0-9]+e\+0[0-9]", line):  # the last as numpy's savetxt
            raise JaglineError(f"{file.name}, line {number}: {shown(line)} is not a group's number of rows")
    return np.array([round(float(line)) for line in lines if line], np.int64)
