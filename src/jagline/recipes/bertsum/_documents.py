"""Documents from stories, plain text, twin folders, tables and BertSum's JSON shards."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from jagline import JaglineError
from jagline.formats import Chunk, InputFile, input_files, read_lines, read_table
from jagline.formats._chunk import column_key
from jagline.formats._roles import DOCUMENT, ROW_ID, SUMMARY, is_position
from jagline.recipes import Source
from jagline.recipes._text import advice_for_prose, is_named_as_table, is_table, texts_or_lists, uncompressed_name
from jagline.recipes.bertsum._options import DocumentInputs
from jagline.util._messages import say

Text = str | list[str]  # a list is already split into sentences
_Parts = tuple[str, ...]
_Folder = dict[str, str]  # the files below a folder: each one's path from there, and its whole name

_HIGHLIGHT = re.compile(r"^[ \t]*@highlight[ \t]*$", re.MULTILINE | re.IGNORECASE)
_ENDINGS = {"train": "train(ing)?", "valid": "val(id(ation)?)?", "test": "test"}
_SUMMARY_WORDS = "summary|summaries|highlights?|abstracts?|references?|targets?|tgt|gold"
_DOCUMENT_WORDS = "articles?|documents?|docs?|texts?|story|stories|sources?|src"
_WHOLE_WORDS = "(?<![a-z])(?i:{})(?![a-z])"
_OF_SUMMARIES, _OF_DOCUMENTS = (re.compile(_WHOLE_WORDS.format(words)) for words in (_SUMMARY_WORDS, _DOCUMENT_WORDS))
_ROLE = re.compile(_WHOLE_WORDS.format(f"{_SUMMARY_WORDS}|{_DOCUMENT_WORDS}|sum|ref"))
_SUFFIXES = re.compile(r"(\.[a-z]+)+$", re.IGNORECASE)


@dataclass(frozen=True)
class Document:
    """A text and its summary, which may be empty. `where` is its file and line, for messages."""

    id: str | None
    where: str
    text: Text
    summary: Text


def read_documents(source: Source, inputs: DocumentInputs) -> Iterator[Document]:
    """A document for each row of a table, and for each other file that is not another's summary."""
    if source.rows is not None:
        yield from _table_documents(source.rows.file(), source, inputs)
        return
    pairs = find_pairs([file.name for file in source.files() if not is_named_as_table(file)], inputs.summary_folder)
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


def _listed_files(source: Source, left_out: Collection[str]) -> Iterator[InputFile]:
    """The files whose names `--mapping` lists, or all files, but never those that are `left_out`."""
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
    return PurePath(uncompressed_name(file.name))


def _text_of(file: InputFile) -> str:
    """In Unicode NFC, as a table's cells are, so that ROUGE counts the same words in any layout."""
    return unicodedata.normalize("NFC", file.read_text())


def _is_table(file: InputFile, source: Source, inputs: DocumentInputs) -> bool:
    texts, others = DOCUMENT.known_names(inputs.text_column), _other_names(inputs)
    is_story = _plain_name(file).suffix.lower() == ".story"
    return not is_story and is_table(file, source, texts, others, by_position=_has_positions(inputs))


def _other_names(inputs: DocumentInputs) -> list[str]:
    return [*SUMMARY.known_names(inputs.summary_column), *ROW_ID.names]


def _has_positions(inputs: DocumentInputs) -> bool:
    return is_position(inputs.text_column) or is_position(inputs.summary_column)


def _table_documents(file: InputFile, source: Source, inputs: DocumentInputs) -> Iterator[Document]:
    """A document for each row. The table must have a text column, and for training or `eval` a summary column."""

    def require_columns(chunk: Chunk) -> None:
        if not has_text:
            remedy = "Name it with --text-column, or the columns of a file without a header with --columns"
            DOCUMENT.require(chunk, inputs.text_column, remedy=remedy + advice_for_prose(file, chunk))
        if not has_summary and source.labelled and source.purpose != "pack":
            SUMMARY.require(chunk, inputs.summary_column)

    chunk, has_text, has_summary = None, False, False
    for chunk in read_table(
        file,
        header=None if _has_positions(inputs) else True,  # only names can find the columns otherwise
        expected=[*DOCUMENT.known_names(inputs.text_column), *_other_names(inputs)],
        keep_empty_rows=not source.labelled,
        bad_rows=source.bad_rows,
    ):
        text = DOCUMENT.find(chunk, inputs.text_column)
        # Documents that are only to be summarised may lack the column that training was given.
        summary = chunk.find(inputs.summary_column) if inputs.summary_column else SUMMARY.find(chunk)
        has_text, has_summary = has_text or text is not None, has_summary or summary is not None
        if not chunk.has_optional_keys:
            require_columns(chunk)
        yield from _rows(chunk, source, text, summary)
    if chunk is not None:  # a stretch of a JSON file may lack a key, so it is the whole file that must have it
        require_columns(chunk)


def _rows(chunk: Chunk, source: Source, text: str | None, summary: str | None) -> Iterator[Document]:
    if chunk.has_header and text is not None:
        usual = [name for name in chunk.columns if SUMMARY.is_usual(name) or ROW_ID.is_usual(name)]
        source.note_columns(chunk, chunk.columns, expected=[text, summary, *usual])
    texts, summaries = (texts_or_lists(chunk, name) if name else [""] * len(chunk) for name in (text, summary))
    ids = chunk.text(name).tolist() if (name := ROW_ID.find(chunk)) else [None] * len(chunk)
    for row in chunk.usable.nonzero()[0].tolist():
        yield Document(ids[row], chunk.where(row), _as_text(texts[row]), _as_text(summaries[row]))


def _as_text(cell: str | list[Any]) -> Text:
    """Lists of words are sentences, as in BertSum's shards. Strings in a list are sentences or paragraphs."""
    if isinstance(cell, str):
        return cell
    parts = [" ".join(" ".join(item).split()) if isinstance(item, list) else item for item in cell]
    parts = [unicodedata.normalize("NFC", part) for part in parts if part]
    return parts if all(isinstance(item, list) for item in cell) else "\n\n".join(parts)


def story_names(mapping: Path) -> set[str]:
    """The file names, without `.story`, that one of CNN/DailyMail's lists of URLs stands for.

    A story's name is the SHA-1 of its URL. The list may also hold the names themselves.
    """
    if mapping.is_dir():
        raise JaglineError(f"--mapping {mapping} is a folder; here, name one list in it, such as mapping_test.txt")
    lines = (
        line for file in input_files(mapping) for chunk in read_lines(file) for line in chunk.text("line").tolist()
    )
    return {named[1] if (named := re.fullmatch(r"([0-9a-f]{40})(\.story)?", line)) else _sha1(line) for line in lines}


def _sha1(url: str) -> str:
    return hashlib.sha1(url.encode(), usedforsecurity=False).hexdigest()


def lists_by_split(mapping: Path | None) -> dict[str, Path]:
    """The list of URLs for each split that has one. A single file is the training list."""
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


@dataclass
class Pairs:
    """Which file summarises which: `summaries/town/7.txt` belongs to `articles/town/7.txt`.

    `summary_of` maps the names of documents to those of their summaries. `summary_files` has every file in a folder of
    summaries, paired or not.
    """

    summary_of: dict[str, str] = field(default_factory=dict)
    summary_files: set[str] = field(default_factory=set)


def find_pairs(names: Sequence[str], summary_folder: str | None) -> Pairs:
    """Pair documents with summaries in twin folders.

    A folder holds summaries if its name says so, and a folder beside it has files of the same names. The user is told
    of the folders that were paired, and of their files that were not.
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
    """For each parent of a folder that is named like summaries, all its subfolders and their files."""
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
    """A path's parts. An archive and its own folder inside it, as in `summaries.zip/summaries`, are one part."""
    first, *rest = PurePosixPath(name).parts
    parts = [first]
    for part in rest:
        if not parts[-1].startswith(f"{part}."):
            parts.append(part)
    return tuple(parts)


def _match(documents: _Folder, summaries: _Folder) -> dict[str, str]:
    """Each document's summary: the file with the same path, or else the only one like it, as `7.summary` is `7.txt`."""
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
