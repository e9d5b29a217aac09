"""Users' files as Arrow columns: the one way in which every recipe reads its input.

    bad_rows = BadRows(skip=False)
    for file in input_files(["clicks/*.csv.gz"]):
        for chunk in read_table(file, bad_rows=bad_rows):
            clicked = chunk.labels(chunk.require("click", "label"))

Nothing here imports torch, and names load on first use.
"""

from typing import TYPE_CHECKING

from jagline.util._lazy import lazy_exports

if TYPE_CHECKING:
    from jagline.formats._cache import cache_folder, cached
    from jagline.formats._chunk import ID_COLUMNS, BadRows, Chunk, column_key
    from jagline.formats._hdf5 import is_hdf5, read_hdf5
    from jagline.formats._ids import as_ids
    from jagline.formats._input_file import InputFile
    from jagline.formats._json import parse_json
    from jagline.formats._keys import KeyCounts, KeyIndex, hash_integers, hash_text
    from jagline.formats._limits import MAX_ROW_ENTRIES
    from jagline.formats._memory import MemoryRows
    from jagline.formats._reading import reading_as
    from jagline.formats._sources import input_files
    from jagline.formats._sparse import read_sparse, sparse_format
    from jagline.formats._tables import is_typed_table, read_lines, read_table
    from jagline.formats._times import read_times
    from jagline.formats._write import write_table

__all__ = [
    "ID_COLUMNS",
    "MAX_ROW_ENTRIES",
    "BadRows",
    "Chunk",
    "InputFile",
    "KeyCounts",
    "KeyIndex",
    "MemoryRows",
    "as_ids",
    "cache_folder",
    "cached",
    "column_key",
    "hash_integers",
    "hash_text",
    "input_files",
    "is_hdf5",
    "is_typed_table",
    "parse_json",
    "read_hdf5",
    "read_lines",
    "read_sparse",
    "read_table",
    "read_times",
    "reading_as",
    "sparse_format",
    "write_table",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "_cache": ["cache_folder", "cached"],
            "_chunk": ["ID_COLUMNS", "BadRows", "Chunk", "column_key"],
            "_hdf5": ["is_hdf5", "read_hdf5"],
            "_ids": ["as_ids"],
            "_times": ["read_times"],
            "_input_file": ["InputFile"],
            "_json": ["parse_json"],
            "_keys": ["KeyCounts", "KeyIndex", "hash_integers", "hash_text"],
            "_limits": ["MAX_ROW_ENTRIES"],
            "_memory": ["MemoryRows"],
            "_reading": ["reading_as"],
            "_sources": ["input_files"],
            "_sparse": ["read_sparse", "sparse_format"],
            "_tables": ["is_typed_table", "read_lines", "read_table"],
            "_write": ["write_table"],
        },
    )
