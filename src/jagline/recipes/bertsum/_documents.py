"""Documents from stories, plain text, pairs of files, tables and BertSum's JSON shards."""

import re
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa

from jagline import JaglineError
from jagline.formats import BadRows, Chunk, InputFile, read_lines, read_table
from jagline.formats._chunk import ID_COLUMNS, column_key
from jagline.formats._input_file import MAX_ROW_ENTRIES
from jagline.formats._json import parse_json
from jagline.formats._tables import is_typed_table
from jagline.recipes import Source
from jagline.recipes.bertsum._mapping import story_names
from jagline.recipes.bertsum._options import Inputs
from jagline.recipes.bertsum._pairs import find_pairs
from jagline.util._messages import say

Text = str | list[str]  # a list is already split into sentences

_TEXT_NAMES = ("text", "article", "document", "src", "story", "body", "content", "source")
_SUMMARY_NAMES = ("summary", "highlights", "abstract", "tgt", "target", "reference", "summaries")
_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".feather")
_MAX_TITLE_LINES = 20
_MOST_WORDS_IN_A_NAME = 4
_POSITION = re.compile(r"column[0-9]+")
_COMPRESSION = re.compile(r"\.(gz|zst|bz2|xz)$", re.IGNORECASE)
_HIGHLIGHT = re.compile(r"^[ \t]*@highlight[ \t]*$", re.MULTILINE | re.IGNORECASE)


@dataclass(frozen=True)
class Document:
    id: str | None
    where: str
    text: Text
    summary: Text


def read_documents(source: Source, inputs: Inputs) -> Iterator[Document]:
    """A document for each row of a table, and for each other file that is not another's summary."""
    if source.rows is not None:
        yield from _table_documents(source.rows.file(), source, inputs)
        return
    pairs = find_pairs([file.name for file in source.files() if not _is_named_as_table(file)], inputs.summary_folder)
    summaries = {}
    if pairs.summary_of:  # in an archive, a summary may come long after its document
        summaries = {file.name: _text_of(file) for file in source.files() if file.name in pairs.summary_files}
    for file in _listed_files(source, pairs.summary_files):
        if file.name not in pairs.summary_of and _is_table(file, source, inputs):
            yield from _table_documents(file, source, inputs)
            continue
        text, *highlights = _HIGHLIGHT.split(_text_of(file))
        if file.name in pairs.summary_of:
            summary = summaries[pairs.summary_of[file.name]]
        else:
            summary = "\n".join(" ".join(part.split()) for part in highlights)
        yield Document(_plain_name(file).name, file.name, text, summary)


def has_named_columns(source: Source) -> bool:
    """Whether scoring was given `--columns` of its own. Those of the run need not be meant for these files."""
    return source.scoring and bool(source.options.columns)


def _listed_files(source: Source, left_out: Collection[str]) -> Iterator[InputFile]:
    """The files that `--mapping` lists, or all of them."""
    files, mapping = (file for file in source.files() if file.name not in left_out), source.options.mapping
    if mapping is None:
        yield from files
        return
    listed, found = story_names(mapping), set()
    for file in files:
        if (stem := _plain_name(file).stem) in listed:
            found.add(stem)
            yield file
    if not found:
        raise JaglineError(
            f"no file in {source.name} is named after a URL in {mapping}; "
            "a story's name is the SHA-1 of its URL, then .story"
        )
    if len(found) < len(listed):
        say(f"{len(listed) - len(found):,} of the {len(listed):,} stories in {mapping} are not in the input")


def _plain_name(file: InputFile) -> PurePath:
    return PurePath(_COMPRESSION.sub("", file.name))


def _text_of(file: InputFile) -> str:
    return _composed(file.read_text())


def _is_named_as_table(file: InputFile) -> bool:
    return _plain_name(file).suffix.lower() in _TABLE_SUFFIXES


def _is_table(file: InputFile, source: Source, inputs: Inputs) -> bool:
    """Prose with commas can pass for a table, so the file's name decides, then the options, and then a header."""
    if _plain_name(file).suffix.lower() == ".story":
        return False
    if _is_named_as_table(file) or is_typed_table(file):
        return True
    has_no_header = bool(file.columns) or _has_positions(inputs)
    if has_no_header and (source.labelled or has_named_columns(source)):
        return True
    for chunk in read_lines(file):
        lines = [line[:10_000] for line in chunk.text("line")[:_MAX_TITLE_LINES].to_pylist()]
        if re.match(r'(\[\s*)?\{\s*"|\[$|sep=.$', lines[0]) or (has_no_header and "\t" in lines[0]):
            return True
        # Below the first line it takes two known names, since any line of prose may have one between commas.
        return any(_is_header(line, inputs, known_names=2 if place else 1) for place, line in enumerate(lines))
    return False


def _is_header(line: str, inputs: Inputs, *, known_names: int) -> bool:
    if line.endswith((".", "!", "?")):
        return False
    keys = {column_key(cell.strip('" ')) for cell in re.split(r"[\t,;|]", line)}
    if len(keys) < 2 or keys.isdisjoint(column_key(name) for name in (*_TEXT_NAMES, inputs.text_column) if name):
        return False
    return len(keys.intersection(map(column_key, _column_names(inputs)))) >= known_names


def _column_names(inputs: Inputs) -> list[str]:
    chosen = [name for name in (inputs.text_column, inputs.summary_column) if name]
    return [*_TEXT_NAMES, *_SUMMARY_NAMES, *ID_COLUMNS, *chosen]


def _has_positions(inputs: Inputs) -> bool:
    return any(_POSITION.fullmatch(column_key(name or "")) for name in (inputs.text_column, inputs.summary_column))


def _table_documents(file: InputFile, source: Source, inputs: Inputs) -> Iterator[Document]:
    read = partial(read_table, file, expected=_column_names(inputs), keep_empty_rows=not source.labelled)
    header = True
    if _has_positions(inputs):  # the first line is then a header only if all its cells are short enough for names
        first = next(read(header=False, bad_rows=BadRows(skip=True)), None)
        if first is not None and first.format == "csv":
            header = all(len(first.text(name)[0].as_py().split()) <= _MOST_WORDS_IN_A_NAME for name in first.columns)
    text_names = [inputs.text_column] if inputs.text_column else _TEXT_NAMES
    summary_names = [inputs.summary_column] if inputs.summary_column else _SUMMARY_NAMES
    needs_summary = source.labelled and not source.packing
    chunk, has_text, has_summary = None, False, False
    for chunk in read(header=header, bad_rows=source.bad_rows):
        text, summary = chunk.find(*text_names), chunk.find(*summary_names)
        has_text, has_summary = has_text or text is not None, has_summary or summary is not None
        is_lacking = not has_text or (needs_summary and not has_summary)
        if is_lacking and not chunk.has_optional_keys:
            break
        yield from _rows(chunk, source, text, summary)
    # A stretch of a JSON file may lack a key that others have, so it is the whole file that must have the columns.
    if chunk is not None and not has_text:
        chunk.require(*text_names, remedy="Name the column of documents with --text-column")
    if chunk is not None and not has_summary and needs_summary:
        chunk.require(*summary_names, remedy="Name the column of summaries with --summary-column")


def _rows(chunk: Chunk, source: Source, text: str | None, summary: str | None) -> Iterator[Document]:
    if chunk.has_header and text is not None:
        usual = set(map(column_key, (*_SUMMARY_NAMES, *ID_COLUMNS)))
        expected = [text, summary, *(name for name in chunk.columns if column_key(name) in usual)]
        source.note_columns(chunk, chunk.columns, expected=expected)
    texts, summaries = (_cells(chunk, name) if name else [""] * len(chunk) for name in (text, summary))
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
