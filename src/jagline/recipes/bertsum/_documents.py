"""Documents from stories, plain text, twin folders, tables and BertSum's JSON shards."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePath, PurePosixPath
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
from jagline.recipes import Source
from jagline.recipes.bertsum._options import Inputs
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

_ENDINGS = {"train": "train(ing)?", "valid": "val(id(ation)?)?", "test": "test"}

_Parts = tuple[str, ...]
_Folder = dict[str, str]  # the files below a folder: each one's path from there, and its whole name


_SUMMARY_WORDS = "summary|summaries|highlights?|abstracts?|references?|targets?|tgt|gold"
_DOCUMENT_WORDS = "articles?|documents?|docs?|texts?|story|stories|sources?|src"
_SUFFIXES = re.compile(r"(\.[a-z]+)+$", re.IGNORECASE)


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
        source.note_columns(chunk.file, chunk.columns, expected=expected)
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


def story_names(mapping: Path) -> set[str]:
    """The names, without `.story`, that a list stands for. It may hold the names themselves."""
    if mapping.is_dir():
        raise JaglineError(f"--mapping {mapping} is a folder; here, name one list in it, such as mapping_test.txt")
    lines = (
        line for file in input_files(mapping) for chunk in read_lines(file) for line in chunk.text("line").tolist()
    )
    return {named[1] if (named := re.fullmatch(r"([0-9a-f]{40})(\.story)?", line)) else _sha1(line) for line in lines}


def lists_by_split(mapping: Path | None) -> dict[str, Path]:
    """The list for each split that has one. A single file is the training list."""
    if mapping is None or not mapping.is_dir():
        return {} if mapping is None else {"train": mapping}
    lists = {}
    for split, ending in _ENDINGS.items():
        pattern = re.compile(rf"((mapping|all)_)?{ending}\.txt(\.\w+)?", re.IGNORECASE)
        found = sorted(path for path in mapping.iterdir() if pattern.fullmatch(path.name))
        if len(found) > 1:
            raise JaglineError(f"--mapping {mapping} has two lists for one split, {found[0].name} and {found[1].name}")
        if found:
            lists[split] = found[0]
    if "train" not in lists:
        raise JaglineError(f"--mapping {mapping} has no mapping_train.txt; name the folder with the lists of URLs")
    return lists


def _sha1(url: str) -> str:
    return hashlib.sha1(url.encode(), usedforsecurity=False).hexdigest()


def _whole_words(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?i:{words})(?![a-z])")


_OF_SUMMARIES, _OF_DOCUMENTS = _whole_words(_SUMMARY_WORDS), _whole_words(_DOCUMENT_WORDS)
_ROLE = _whole_words(f"{_SUMMARY_WORDS}|{_DOCUMENT_WORDS}|sum|ref")


@dataclass
class Pairs:
    """By the files' names. `summary_files` has all those in the folders of summaries, paired or not."""

    summary_of: dict[str, str] = field(default_factory=dict)
    summary_files: set[str] = field(default_factory=set)


def find_pairs(names: Sequence[str], summary_folder: str | None) -> Pairs:
    """A folder holds summaries if its name says so, and a folder beside it has files of the same names.

    The user is told of the folders that were paired, and of their files that were not.
    """
    if summary_folder is not None:
        wanted = column_key(_SUFFIXES.sub("", PurePosixPath(summary_folder).name))
        if (pairs := _pair_folders(names, lambda name: column_key(_SUFFIXES.sub("", name)) == wanted)).summary_of:
            return pairs
    return _pair_folders(names, lambda name: _OF_SUMMARIES.search(name) is not None)


def _pair_folders(names: Sequence[str], holds_summaries: Callable[[str], bool]) -> Pairs:
    pairs = Pairs()
    for parent, folders in _folders_beside_summaries(names, holds_summaries).items():
        others = {name: files for name, files in folders.items() if not holds_summaries(name)}
        for name in filter(holds_summaries, folders):
            place, summaries = PurePosixPath(*parent, name), folders[name]
            matches = {other: found for other, files in others.items() if (found := _match(files, summaries))}
            if not matches:
                continue
            twin = _folder_of_documents(list(matches), place)
            found = matches[twin]
            if not pairs.summary_of.keys().isdisjoint(found):
                raise JaglineError(
                    f"{place} is one of several folders of summaries for {place.with_name(twin)}; "
                    "give the folder of documents and just one of them"
                )
            pairs.summary_of |= found
            pairs.summary_files.update(summaries.values())
            say(f"{place} has the summaries of {place.with_name(twin)}; paired by name: {len(found):,}")
            _say_unpaired("documents with no summary of the same name", others[twin].values(), set(found))
            _say_unpaired("summaries with no document of the same name", summaries.values(), set(found.values()))
    return pairs


def _folders_beside_summaries(
    names: Sequence[str], holds_summaries: Callable[[str], bool]
) -> dict[_Parts, dict[str, _Folder]]:
    """For each folder that has one named like summaries in it, all its folders by name."""
    paths = {name: _parts(name) for name in names}
    folders = {parts[:depth] for parts in paths.values() for depth in range(1, len(parts))}
    parents = {folder[:-1] for folder in folders if holds_summaries(folder[-1])}
    found: dict[_Parts, dict[str, _Folder]] = defaultdict(lambda: defaultdict(dict))
    for name, parts in paths.items():
        for depth in range(len(parts) - 1):
            if parts[:depth] in parents:
                found[parts[:depth]][parts[depth]]["/".join(parts[depth + 1 :])] = name
    return found


def _parts(name: str) -> _Parts:
    """An archive and a folder of its own name inside it, as in `summaries.zip/summaries`, count as one folder."""
    first, *rest = PurePosixPath(name).parts
    parts = [first]
    for part in rest:
        if not parts[-1].startswith(f"{part}."):
            parts.append(part)
    return tuple(parts)


def _match(documents: _Folder, summaries: _Folder) -> dict[str, str]:
    """Equal paths first. Of the rest, `7.txt` also fits `7.summary` or `7_summary.txt`, unless others fit as well."""
    found = {documents[path]: summaries[path] for path in documents if path in summaries}
    alike: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, (own, other) in enumerate([(documents, summaries), (summaries, documents)]):
        for path in own.keys() - other.keys():
            alike[_without_role(path)][side].append(own[path])
    return found | {ours[0]: theirs[0] for ours, theirs in alike.values() if len(ours) == len(theirs) == 1}


def _without_role(path: str) -> str:
    return "/".join(part.strip("._- ") for part in _ROLE.sub("", _SUFFIXES.sub("", path)).split("/"))


def _folder_of_documents(candidates: list[str], summaries: PurePosixPath) -> str:
    likely = [name for name in candidates if _OF_DOCUMENTS.search(name)] or candidates
    if len(likely) > 1:
        raise JaglineError(
            f"{summaries} could hold the summaries of {likely[0]} or of {likely[1]} beside it; "
            "give that folder and just the one with the documents"
        )
    return likely[0]


def _say_unpaired(what: str, names: Iterable[str], paired: set[str]) -> None:
    if unpaired := [name for name in names if name not in paired]:
        say(f"warning: {what}: {len(unpaired):,}, such as {unpaired[0]}")
