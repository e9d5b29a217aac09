"""Documents from stories, plain text, tables and BertSum's JSON shards."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa

from jagline import JaglineError
from jagline.formats import (
    ID_COLUMNS,
    MAX_ROW_ENTRIES,
    BadRows,
    Chunk,
    InputFile,
    column_key,
    input_files,
    is_typed_table,
    parse_json,
    read_lines,
    read_table,
)
from jagline.recipes import say
from jagline.recipes.bertsum._mapping import story_names
from jagline.recipes.bertsum._options import Reading

Text = str | list[str]  # a list is already split into sentences

_TEXT_NAMES = ("text", "article", "document", "src", "story", "body", "content", "source")
_SUMMARY_NAMES = ("summary", "highlights", "abstract", "tgt", "target", "reference", "summaries")
_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
_MAX_TITLE_LINES = 20
_COMPRESSION = re.compile(r"\.(gz|zst|bz2|xz)$", re.IGNORECASE)
_HIGHLIGHT = re.compile(r"^[ \t]*@highlight[ \t]*$", re.MULTILINE | re.IGNORECASE)


@dataclass(frozen=True)
class Document:
    id: str | None
    where: str
    text: Text
    summary: Text


def read_documents(
    paths: Sequence[str] | Sequence[InputFile], reading: Reading, *, need_summary: bool
) -> Iterator[Document]:
    bad_rows = BadRows(skip=reading.skip_bad_rows)
    listed = None if reading.mapping is None else story_names(reading.mapping)
    found = set()
    for file in input_files(paths):
        name = PurePath(_COMPRESSION.sub("", file.name))
        if listed is not None:
            if name.stem not in listed:
                continue
            found.add(name.stem)
        if _is_table(file, name.suffix.lower(), reading):
            for chunk in read_table(file, header=True, expected=_column_names(reading), bad_rows=bad_rows):
                yield from _rows(chunk, reading, need_summary)
        else:
            text, *highlights = _HIGHLIGHT.split(_composed(file.read_text()))
            yield Document(name.name, file.name, text, "\n".join(" ".join(part.split()) for part in highlights))
    bad_rows.report()
    if listed is not None and not found:
        raise JaglineError(
            f"no file in {', '.join(map(str, paths))} is named after a URL in {reading.mapping}; "
            "a story's name is the SHA-1 of its URL, then .story"
        )
    if listed is not None and len(found) < len(listed):
        say(f"{len(listed) - len(found):,} of the {len(listed):,} stories in {reading.mapping} are not in the input")


def _is_table(file: InputFile, suffix: str, reading: Reading) -> bool:
    """Prose with commas can pass for a table, so the name decides, and failing that a header."""
    if suffix == ".story" or suffix in _TABLE_SUFFIXES:
        return suffix != ".story"
    if is_typed_table(file):
        return True
    for chunk in read_lines(file):
        lines = [line[:10_000] for line in chunk.text("line")[:_MAX_TITLE_LINES].to_pylist()]
        if re.match(r'(\[\s*)?\{\s*"|\[$|sep=.$', lines[0]):
            return True
        # Below the first line it takes two known names, since any line of prose may have one between commas.
        return any(_is_header(line, reading, known_names=2 if place else 1) for place, line in enumerate(lines))
    return False


def _is_header(line: str, reading: Reading, *, known_names: int) -> bool:
    if line.endswith((".", "!", "?")):
        return False
    keys = {column_key(cell.strip('" ')) for cell in re.split(r"[\t,;|]", line)}
    if len(keys) < 2 or keys.isdisjoint(column_key(name) for name in (*_TEXT_NAMES, reading.text_column) if name):
        return False
    return len(keys.intersection(map(column_key, _column_names(reading)))) >= known_names


def _column_names(reading: Reading) -> list[str]:
    return [
        name
        for name in (*_TEXT_NAMES, *_SUMMARY_NAMES, *ID_COLUMNS, reading.text_column, reading.summary_column)
        if name
    ]


def _rows(chunk: Chunk, reading: Reading, need_summary: bool) -> Iterator[Document]:
    text_names = [reading.text_column] if reading.text_column else _TEXT_NAMES
    summary_names = [reading.summary_column] if reading.summary_column else _SUMMARY_NAMES
    texts = _cells(chunk, chunk.require(*text_names, remedy="Name the column of documents with --text-column"))
    if need_summary:
        chunk.require(*summary_names, remedy="Name the column of summaries with --summary-column")
    summaries = _cells(chunk, name) if (name := chunk.find(*summary_names)) else [""] * len(chunk)
    ids = chunk.text(name).tolist() if (name := chunk.find(*ID_COLUMNS)) else [None] * len(chunk)
    for row in chunk.usable.nonzero()[0].tolist():
        yield Document(ids[row], chunk.where(row), texts[row], summaries[row])


def _cells(chunk: Chunk, name: str) -> list[Any]:
    column = chunk.columns[name]
    if not isinstance(column, (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)):
        return chunk.text(name).tolist()
    lengths = np.array(column.value_lengths().fill_null(0))
    chunk.reject(
        lengths > MAX_ROW_ENTRIES,
        lambda row: f"{name} has {lengths[row]:,} entries, and the limit is {MAX_ROW_ENTRIES:,}",
    )
    return [_from_list([_decoded(item) for item in cell or [] if item]) for cell in column.to_pylist()]


def _decoded(item: Any) -> Any:
    """A list within a list comes from a JSON file as JSON text."""
    if isinstance(item, str) and item.startswith(('["', "[]")):
        with suppress(JaglineError):
            return parse_json(item, "")
    return item


def _from_list(items: list[Any]) -> Text:
    """Lists of words are sentences, as in BertSum's shards. Strings are sentences or paragraphs."""
    if all(isinstance(item, list) for item in items):
        return [_composed(sentence) for words in items if (sentence := " ".join(" ".join(map(str, words)).split()))]
    return _composed("\n\n".join(map(str, items)))


def _composed(text: str) -> str:
    """As a table's cells are, so that ROUGE counts the same words in any layout."""
    return unicodedata.normalize("NFC", text)
