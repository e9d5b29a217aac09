"""Input that is cut into parts gives the rows, and the line numbers, of the whole."""

import gzip
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jagline.formats import read_table
from jagline.formats._pieces import divided, share_of
from jagline.formats._raw_input import Source

ROWS = [f"{row},user{row % 7},{row % 2}" for row in range(400)]


def text(rows, end="\n"):
    return end.join(["n,user,label", *rows, ""])


def changed(every, cell):
    return [f"{row},{cell},1" if row % every == every - 1 else line for row, line in enumerate(ROWS)]


FILES = {  # and whether each is cut
    "plain": (text(ROWS).encode(), True),
    "windows": (b"\xef\xbb\xbf" + text(changed(9, "Zoë"), "\r\n").encode()[:-2], True),
    "titled": (("Report\n\n" + text(ROWS)).encode(), True),
    "quoted": (text(changed(5, '"a, ""b"""')).encode(), True),
    "empty rows": (text([*(each if row % 3 else ",," for row, each in enumerate(ROWS)), *[",,"] * 400]).encode(), True),
    "cells of two lines": (text(changed(2, '"a\nb"')).encode(), False),
    "escaped quotes": (text(changed(2, '"a\\"x\nb\\"y"')).encode(), False),
    "windows-1252": (text(changed(390, "Zoë")).encode("cp1252"), False),
    "utf-16": (text(ROWS).encode("utf-16"), False),
    "gzip": (gzip.compress(text(ROWS).encode()), False),
    "json": ("".join(f'{{"n": {row}}}\n' for row in range(400)).encode(), False),
}


def rows_of(source):
    chunks = (chunk for file in source.files() for chunk in read_table(file, keep_empty_rows=True, block_bytes=100))
    return [
        (chunk.file, line, row)
        for chunk in chunks
        for line, row in zip(chunk.lines.tolist(), pa.table(dict(chunk.columns)).to_pylist(), strict=True)
    ]


@pytest.mark.parametrize("kind", [*FILES, "parquet"])
def test_parts_have_the_rows_of_the_whole(kind, tmp_path):
    content, is_cut = FILES.get(kind, (b"", True))
    (file := tmp_path / "log").write_bytes(content)
    if kind == "parquet":
        pq.write_table(pa.table({"n": range(400), "tags": [[row] * (row % 3) for row in range(400)]}), file, 30)
    source = Source(paths=[str(file)] * 2)
    parts = divided(source.paths, least_bytes=300)
    assert (len(parts) > 2) == is_cut
    assert [row for part in parts for row in rows_of(source._of(part))] == rows_of(source)
    for workers in (1, 2, 3, 50):
        assert list(chain(*(share_of(parts, rank, workers) for rank in range(workers)))) == list(range(len(parts)))
