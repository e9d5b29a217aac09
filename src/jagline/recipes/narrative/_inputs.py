"""Any of the recipe's input files as stories, by the reader that its content calls for."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain

from jagline import JaglineError
from jagline.formats import BadRows, Chunk, InputFile, read_table
from jagline.formats._chunk import column_key
from jagline.formats._hdf5 import is_hdf5, read_hdf5
from jagline.formats._tables import is_typed_table
from jagline.recipes import Source
from jagline.recipes.narrative._annotations import is_annotations, read_annotations
from jagline.recipes.narrative._design import Reading
from jagline.recipes.narrative._graph import Story
from jagline.recipes.narrative._imported import is_imported, is_needed, read_imported
from jagline.recipes.narrative._labels import PRETRAINING, LabelIndex
from jagline.recipes.narrative._node_table import (
    CHARACTER_COLUMNS,
    NODE_TABLE_COLUMNS,
    is_node_table,
    names_characters,
    node_columns,
    read_node_table,
)
from jagline.recipes.narrative._plain import TEXT_COLUMNS, PlainStories, story_columns

_TABLE_NAME = re.compile(r"\.(csv|tsv|jsonl?|ndjson|parquet)(\.\w{2,4})?$", re.IGNORECASE)


def read_stories(
    file: InputFile, source: Source, reading: Reading, *, vocabulary: int, plain: PlainStories
) -> Iterator[Story]:
    labels, bad_rows = reading.labels if source.labelled else (), source.bad_rows
    index = LabelIndex(labels) if labels and reading.task not in PRETRAINING else None
    names = [*NODE_TABLE_COLUMNS, *TEXT_COLUMNS, "characters", *reading.labels]
    if is_hdf5(file):
        chunks = read_hdf5(file, wanted=is_needed, bad_rows=bad_rows)
    elif is_typed_table(file):
        chunks = read_table(file, bad_rows=bad_rows)
    elif is_annotations(file):
        return read_annotations(file, reading.task, index, bad_rows)
    elif _is_table(file, names):
        chunks = read_table(file, expected=names, keep_empty_rows=not source.labelled, bad_rows=bad_rows)
    else:
        return plain.from_text(file)
    if (first := next(chunks, None)) is None:
        return iter(())
    chunks = chain([first], chunks)
    if is_imported(first):
        return read_imported(chunks, reading.task, len(labels), vocabulary)
    keep_empty_rows = not source.labelled
    if not is_node_table(first):
        return plain.from_table(_noting_columns(chunks, source, story_columns), keep_empty_rows=keep_empty_rows)
    chunks = _noting_columns(chunks, source, partial(node_columns, reading=reading))
    return read_node_table(_noting_characters(chunks, source), reading.task, index, keep_empty_rows=keep_empty_rows)


def _noting_columns(
    chunks: Iterator[Chunk], source: Source, expected_in: Callable[[Chunk], list[str | None]]
) -> Iterator[Chunk]:
    for chunk in chunks:
        yield chunk  # first, so that a table that cannot be read gets its error and no warning
        if chunk.has_header:
            source.note_columns(chunk, chunk.columns, expected=expected_in(chunk))


def _noting_characters(chunks: Iterator[Chunk], source: Source) -> Iterator[Chunk]:
    """A table of nodes need not name characters, but a model that was trained with them scores otherwise without."""
    has_characters = False
    for chunk in chunks:
        has_characters = has_characters or names_characters(chunk)
        yield chunk
    if source.scoring and not has_characters:
        trained = [name for name in source.training_columns if column_key(name) in CHARACTER_COLUMNS]
        source.check_columns(chunk, missing=trained[:1])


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
