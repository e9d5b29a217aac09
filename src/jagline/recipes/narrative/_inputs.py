"""Any of the recipe's input files as stories, by the reader that its content calls for."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from jagline import JaglineError
from jagline.formats import BadRows, InputFile, is_hdf5, read_hdf5, read_table
from jagline.recipes.narrative._annotations import is_annotations, read_annotations
from jagline.recipes.narrative._design import Reading
from jagline.recipes.narrative._graph import Story
from jagline.recipes.narrative._imported import is_imported, is_needed, read_imported
from jagline.recipes.narrative._labels import PRETRAINING, LabelIndex
from jagline.recipes.narrative._node_table import NODE_TABLE_COLUMNS, is_node_table, read_node_table
from jagline.recipes.narrative._plain import TEXT_COLUMNS, PlainStories

_TABLE_NAME = re.compile(r"\.(csv|tsv|jsonl?|ndjson|parquet)(\.\w{2,4})?$", re.IGNORECASE)


def read_stories(
    file: InputFile, reading: Reading, *, vocabulary: int, plain: PlainStories, bad_rows: BadRows
) -> Iterator[Story]:
    index = LabelIndex(reading.labels) if reading.labels and reading.task not in PRETRAINING else None
    names = [*NODE_TABLE_COLUMNS, *TEXT_COLUMNS, "characters", *reading.labels]
    if is_hdf5(file):
        chunks = read_hdf5(file, wanted=is_needed, bad_rows=bad_rows)
    elif is_annotations(file):
        return read_annotations(file, reading.task, index, bad_rows)
    elif _is_table(file, names):
        chunks = read_table(file, expected=names, bad_rows=bad_rows)
    else:
        return plain.from_text(file)
    if (first := next(chunks, None)) is None:
        return iter(())
    chunks = chain([first], chunks)
    if is_imported(first):
        return read_imported(chunks, reading.task, len(reading.labels), vocabulary)
    return read_node_table(chunks, reading.task, index) if is_node_table(first) else plain.from_table(chunks)


def _is_table(file: InputFile, names: list[str]) -> bool:
    """Prose can pass for separated text, so a table must have a known column.

    The name counts too: a CSV file with other columns must get an error about them, and not be read as prose.
    """
    if _TABLE_NAME.search(file.name):
        return True
    with suppress(JaglineError):
        for chunk in read_table(file, expected=names, bad_rows=BadRows(skip=True)):
            known = is_node_table(chunk) or chunk.find(*TEXT_COLUMNS) is not None
            return chunk.format != "csv" or (known and len(chunk.columns) > 1)
    return False
