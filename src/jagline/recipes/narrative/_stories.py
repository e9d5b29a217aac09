"""Stories from each kind of input file: tables, plain text, StoryCommonsense's annotations and ENG's graphs."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, count, groupby, islice, takewhile
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow.compute as pc

from jagline import JaglineError
from jagline.features._spelling import Spelling
from jagline.formats import BadRows, Chunk, InputFile, read_lines, read_table
from jagline.formats._chunk import column_key
from jagline.formats._hdf5 import is_hdf5, read_hdf5
from jagline.formats._input_file import head
from jagline.formats._json import parse_json
from jagline.formats._roles import (
    CAST,
    CHARACTER,
    LABEL_LIST,
    SENTENCE,
    SENTENCE_NUMBER,
    SENTENCE_STORY,
    STORY_ID,
    STORY_TEXT,
)
from jagline.formats._tables import is_typed_table
from jagline.recipes import Source
from jagline.recipes._text import advice_for_prose, is_table, split_line, texts_or_lists, with_column
from jagline.recipes.narrative._design import (
    LABELS,
    OTHER_SPELLINGS,
    PRETRAINING,
    LabelIndex,
    StoryReading,
    sentiment_flags,
)
from jagline.recipes.narrative._graph import RELATIONS, Edge, Node, Story, appearances, empty_story, find_cast, tidy

_NODE_NAMES = (*SENTENCE_STORY.names, *SENTENCE_NUMBER.names, *CHARACTER.names, "sentence", "labels")
_PACKED_ID = re.compile(r"(.+)__sent(\d{1,9})", re.IGNORECASE)
_BETWEEN_NAMES = "|;,"
_MANY_ROWS = 20  # enough to tell a row's id from a story's
_Row = tuple[str, int | None, str, str]  # story, line, sentence, character

_ANNOTATIONS_START = re.compile(rb'\W*\{\s*"[^"]*"\s*:\s*\{.*?"lines"\s*:\s*\{', re.DOTALL)
_VOTES_NEEDED = 2
_NOT_CHOSEN, _MEAN_NEEDED = 1, 2  # on Plutchik's scale of 1 to 3

_EDGE_COLUMNS = ("edge_src", "edge_types", "edge_dest")


def read_stories(
    file: InputFile, source: Source, reading: StoryReading, *, vocabulary: int, plain: "PlainStories"
) -> Iterator[Story]:
    """A file's stories, by the reader that its content calls for. `vocabulary` is the encoder's number of tokens."""
    labels, bad_rows = reading.labels if source.labelled else (), source.bad_rows
    index = LabelIndex(labels) if labels and reading.task not in PRETRAINING else None
    texts, others = [*STORY_TEXT.names, "sentence", *CHARACTER.names], [*_NODE_NAMES, *CAST.names, *reading.labels]
    keep_empty_rows = not source.labelled
    if is_hdf5(file):
        # An encoder's output for every token is nearly all of an ENG file's size, and is not needed.
        chunks = read_hdf5(file, wanted=lambda column: not column.endswith("word_embeddings"), bad_rows=bad_rows)
    elif not is_typed_table(file) and _is_annotations(file):
        return _read_annotations(file, reading.task, index, bad_rows)
    elif is_table(file, source, texts, others):
        chunks = read_table(file, expected=[*texts, *others], keep_empty_rows=keep_empty_rows, bad_rows=bad_rows)
    else:
        return plain.from_text(file)
    if (first := next(chunks, None)) is None:
        return iter(())
    chunks = chain([first], chunks)
    if "edge_src" in first.columns:
        return _read_eng_graphs(chunks, reading.task, len(labels), vocabulary)
    if _names_characters(first) or first.find("sentence"):
        chunks = _noting_columns(chunks, source, partial(_node_columns, reading=reading))
        chunks = _noting_characters(chunks, source)
        return _read_node_table(chunks, reading.task, index, keep_empty_rows=keep_empty_rows)
    remedy = "A table has a row for each story, or for each `sentence`" + advice_for_prose(file, first)
    chunks = _noting_columns(chunks, source, _story_columns)
    return plain.from_table(chunks, remedy, keep_empty_rows=keep_empty_rows)


def _noting_columns(
    chunks: Iterator[Chunk], source: Source, expected_in: Callable[[Chunk], list[str | None]]
) -> Iterator[Chunk]:
    for chunk in chunks:
        yield chunk  # first, so that a table that cannot be read gets its error and no warning
        if chunk.has_header:
            source.note_columns(chunk, chunk.columns, expected=expected_in(chunk))


def _noting_characters(chunks: Iterator[Chunk], source: Source) -> Iterator[Chunk]:
    """Pass the chunks on, and report a scored table that lacks the column of characters that training had."""
    has_characters = False
    for chunk in chunks:
        has_characters = has_characters or _names_characters(chunk)
        yield chunk
    if source.scoring and not has_characters:
        trained = [name for name in source.training_columns if CHARACTER.is_usual(name)]
        source.check_columns(chunk, missing=trained[:1])


def _names_characters(chunk: Chunk) -> bool:
    return CHARACTER.find(chunk) is not None or _packed_columns(chunk) is not None


def _node_columns(chunk: Chunk, reading: StoryReading) -> list[str | None]:
    """The columns of a table of nodes that are read, or that hold labels."""
    spellings = [name for label in reading.labels for name in (label, *OTHER_SPELLINGS.get(label, ()))]
    names = [*_NODE_NAMES, *SENTENCE.names, *LABEL_LIST.names, reading.task, *spellings]
    return [*map(chunk.find, names), *(_packed_columns(chunk) or ())]


@dataclass
class _Draft:
    """A story whose rows are still being read."""

    nodes: list[Node] = field(default_factory=list)
    sentences: dict[int, str] = field(default_factory=dict)

    def add(self, line: int | None, node: Node) -> None:
        if line is None:  # rows are then in the story's order, and a new sentence starts a new line
            line = self.nodes[-1].line if self.nodes else 0
            if not self.nodes or self.nodes[-1].sentence != node.sentence:
                line += 1
        if self.sentences.setdefault(line, node.sentence) != node.sentence:
            raise ValueError(f"an earlier row gives sentence {line} of this story as {self.sentences[line][:60]!r}")
        self.nodes.append(replace(node, line=line))


def _read_node_table(
    chunks: Iterable[Chunk], task: str, index: LabelIndex | None, *, keep_empty_rows: bool
) -> Iterator[Story]:
    """Stories from a row for each sentence and character. A story's rows may lie anywhere in the file.

    A row of empty cells is passed over or, with `keep_empty_rows`, gives an empty node.
    """
    drafts: dict[str, _Draft] = {}
    place = 0
    packed = None
    for chunk in chunks:
        packed = packed or _packed_columns(chunk)
        empty = chunk.empty_rows()
        chunk.usable[empty] = False  # so that they are not reported as bad
        rows = _packed_rows(chunk, *packed) if packed else _plain_rows(chunk)
        labels = (None if index is None else _labels(chunk, task, index)) or [None] * len(chunk)
        for row in np.flatnonzero(chunk.usable | (empty & keep_empty_rows)).tolist():
            if empty[row]:
                yield empty_story("", place)
                place += 1
                continue
            story, line, sentence, character = rows[row]
            node = Node(line=0, sentence=sentence, character=character, labels=labels[row], place=place)
            try:
                if not story or not sentence:
                    raise ValueError(f"the {'sentence' if story else 'story id'} is empty")
                drafts.setdefault(story, _Draft()).add(line, node)
                place += 1
            except ValueError as error:
                chunk.bad_rows.add(chunk.where(row), str(error))
    has_lone_nodes = len(drafts) >= _MANY_ROWS and all(len(draft.nodes) == 1 for draft in drafts.values())
    if has_lone_nodes and not packed and column_key(column := SENTENCE_STORY.find(chunk) or "") == "id":
        raise JaglineError(
            f"{chunk.file} has no column `story`, and {column} never repeats, so it does not join rows into stories. "
            f"Add the stories' ids as `story`; if each row is a whole story, rename {column} to that"
        )
    for name, draft in drafts.items():
        yield Story(name=name, nodes=sorted(draft.nodes, key=lambda node: node.line))


def _packed_columns(chunk: Chunk) -> tuple[str, str] | None:
    """The columns of `STORY__sentN` and `sentence//earlier text//character`, which go by several names."""
    texts = [name for name, column in chunk.columns.items() if column.type == "string"]
    cells = {name: chunk.text(name)[:20].to_pylist() for name in texts}
    ids = next((name for name in texts if any(map(_PACKED_ID.fullmatch, cells[name]))), None)
    text = next((name for name in texts if any(cell.count("//") >= 2 for cell in cells[name])), None)
    return None if ids is None or text is None else (ids, text)


def _packed_rows(chunk: Chunk, ids: str, text: str) -> list[_Row]:
    matches = [_PACKED_ID.fullmatch(cell) for cell in chunk.text(chunk.require(ids)).to_pylist()]
    parts = [re.split(r"(?<!http:)(?<!https:)//", cell) for cell in chunk.text(chunk.require(text)).to_pylist()]
    chunk.reject(np.array([match is None for match in matches]), lambda _: f"{ids} does not look like STORY__sent1")
    chunk.reject(
        np.array([len(cells) < 3 for cells in parts]), lambda _: f"{text} is not sentence//earlier text//character"
    )
    return [
        (match[1], int(match[2]), _unquoted(cells[0].strip()), cells[-1].strip()) if match else ("", 0, "", "")
        for match, cells in zip(matches, parts, strict=True)
    ]


def _unquoted(part: str) -> str:
    """Each part of the packed text was itself a CSV cell, so one with quotes in it is quoted again."""
    quoted = '""' in part and re.fullmatch(r'"((?:[^"]|"")*)"', part)
    return quoted[1].replace('""', '"') if quoted else part


def _plain_rows(chunk: Chunk) -> list[_Row]:
    story = SENTENCE_STORY.require(chunk, remedy="Rows need it to be joined into stories")
    stories, sentences = Spelling().ids(chunk, story).to_pylist(), chunk.text(SENTENCE.require(chunk)).to_pylist()
    characters = chunk.text(name).to_pylist() if (name := CHARACTER.find(chunk)) else [""] * len(chunk)
    lines = [None] * len(chunk)
    if name := SENTENCE_NUMBER.find(chunk):
        numbers = chunk.numbers(name)
        whole = (numbers >= 0) & (numbers < 2**31) & (np.trunc(numbers) == numbers)
        chunk.reject(~whole, lambda _: f"{name} must be the sentence's number in its story")
        lines = np.where(whole, numbers, 0).astype(int).tolist()
    return list(zip(stories, lines, sentences, characters, strict=True))


def _labels(chunk: Chunk, task: str, index: LabelIndex) -> list[list[int] | None] | None:
    """Each row's labels, from a 0/1 column for each label or from one column of names. None without either."""
    columns = [chunk.find(label, *OTHER_SPELLINGS.get(label, ())) for label in index.labels]
    if all(columns):
        return _from_flags(chunk, [name for name in columns if name])
    if name := LABEL_LIST.find(chunk, trained=task):
        return _from_names(chunk, name, index)
    if any(columns):
        missing = [label for label, name in zip(index.labels, columns, strict=True) if not name]
        raise JaglineError(f"{chunk.file} has no column for {', '.join(missing)}; name the labels it has with --labels")
    return None


def _from_flags(chunk: Chunk, names: list[str]) -> list[list[int] | None]:
    """A row whose flags are all empty is not labelled, and only gives context to the others."""
    filled = np.any([pc.binary_length(chunk.text(name)).to_numpy() > 0 for name in names], axis=0)
    flags = [with_column(chunk, name, pc.if_else(filled, chunk.text(name), "0")).labels(name) for name in names]
    rows = np.stack(flags, 1).astype(int).tolist()
    return [row if has_flags else None for row, has_flags in zip(rows, filled, strict=True)]


def _from_names(chunk: Chunk, name: str, index: LabelIndex) -> list[list[int] | None]:
    labels: list[list[int] | None] = []
    problems = {}
    for row, names in enumerate(Spelling().items(chunk, name, _BETWEEN_NAMES).to_pylist()):
        try:
            labels.append(index.flags(names))
        except ValueError as error:
            labels.append(None)
            problems[row] = str(error)
    chunk.reject(np.array([flags is None for flags in labels]), problems.__getitem__)
    return labels


class PlainStories:
    """Reads stories without labels. Those that have no id are numbered from 1, through all the files."""

    def __init__(self, find_characters: str) -> None:
        self._model = find_characters
        self._numbers = count(1)

    def from_text(self, file: InputFile) -> Iterator[Story]:
        """Blank lines separate stories. Without any, each line is a story, unless each is just one sentence."""
        has_gaps = len(list(islice(_paragraphs(file), 2))) > 1
        if has_gaps or all(len(_sentences(line)) == 1 for line in chain.from_iterable(_paragraphs(file))):
            texts: Iterable[str] = map(" ".join, _paragraphs(file))
        else:
            texts = chain.from_iterable(_paragraphs(file))
        for text in texts:
            yield self._story("", _sentences(text), [], file.name)

    def from_table(self, chunks: Iterable[Chunk], remedy: str, *, keep_empty_rows: bool) -> Iterator[Story]:
        """A story for each row. `remedy` is the advice for a table without text."""
        for chunk in chunks:
            STORY_TEXT.require(chunk, remedy=remedy)
            stories, empty = _sentences_by_row(chunk), chunk.empty_rows()
            ids = chunk.text(name).to_pylist() if (name := STORY_ID.find(chunk)) else [""] * len(chunk)
            casts = texts_or_lists(chunk, name, _BETWEEN_NAMES) if (name := CAST.find(chunk)) else [[]] * len(chunk)
            chunk.usable[empty] = False  # so that they are not reported as bad
            chunk.reject(np.array([not story for story in stories]), lambda _: "the story has no text")
            for row in np.flatnonzero(chunk.usable | (empty & keep_empty_rows)).tolist():
                if empty[row]:
                    yield empty_story(str(next(self._numbers)))
                    continue
                try:
                    yield self._story(ids[row], stories[row], casts[row], chunk.where(row))
                except ValueError as error:
                    chunk.bad_rows.add(chunk.where(row), str(error))

    def _story(self, name: str, sentences: list[str], cast: Sequence[Any], where: str) -> Story:
        """A story's nodes. `cast` has its characters, or a list of them for each sentence, or nothing."""
        if lists := sum(isinstance(entry, list) for entry in cast):
            if not lists == len(cast) == len(sentences):
                raise ValueError(f"there are {len(sentences)} sentences and {lists} lists of characters")
            present = [list(map(tidy, entry)) for entry in cast]
        else:
            present = appearances(sentences, list(map(tidy, cast)) or find_cast(sentences, self._model, where))
        nodes = [
            Node(line=line, sentence=sentence, character=character)
            for line, (sentence, characters) in enumerate(zip(sentences, present, strict=True), 1)
            for character in dict.fromkeys(characters or [""])
        ]
        number = next(self._numbers)
        return Story(name=name or str(number), nodes=nodes)


def _story_columns(chunk: Chunk) -> list[str | None]:
    """The columns of a table of stories that are read."""
    return [*map(chunk.find, (*STORY_TEXT.names, *STORY_ID.names, *CAST.names)), *_numbered_columns(chunk)]


def _numbered_columns(chunk: Chunk) -> Iterator[str | None]:
    return takewhile(bool, (chunk.find(f"sentence{number}") for number in count(1)))


def _sentences_by_row(chunk: Chunk) -> list[list[str]]:
    """Each row's sentences, from the first text column that it fills, or else from `sentence1`, `sentence2`..."""
    rows: list[list[str]] = [[] for _ in range(len(chunk))]
    for name in filter(None, map(chunk.find, STORY_TEXT.names[:-1])):
        for row, cell in enumerate(texts_or_lists(chunk, name)):
            items = [cell] if isinstance(cell, str) else cell
            parts = [item if isinstance(item, str) else " ".join(item) for item in items]
            if (parts := list(filter(None, map(tidy, parts)))) and not rows[row]:
                rows[row] = parts if len(parts) > 1 else _sentences(parts[0])
    columns = [chunk.text(name).to_pylist() for name in _numbered_columns(chunk) if name]
    return [found or [tidy(cells[row]) for cells in columns if cells[row]] for row, found in enumerate(rows)]


def _sentences(text: str) -> list[str]:
    return [sentence for sentence in split_line(tidy(text), "en") if re.search(r"\w", sentence)] or [text]


def _paragraphs(file: InputFile) -> Iterator[Iterator[str]]:
    """The lines of each paragraph. Within one, the number of blank lines so far stays the same."""
    lines = (pair for chunk in read_lines(file) for pair in zip(chunk.lines, chunk.text("line").tolist(), strict=True))
    after_blanks = ((number - filled, line) for filled, (number, line) in enumerate(lines))
    return ((line for _, line in paragraph) for _, paragraph in groupby(after_blanks, itemgetter(0)))


def _is_annotations(file: InputFile) -> bool:
    start = head(file, 1 << 16).replace(b"\0", b"")  # UTF-16 has zeros between letters
    return _ANNOTATIONS_START.match(start) is not None


def _read_annotations(file: InputFile, task: str, index: LabelIndex | None, bad_rows: BadRows) -> Iterator[Story]:
    """Stories from StoryCommonsense's `annotations.json` (Rashkin et al., 2018), with votes turned into labels."""
    stories = parse_json(file.read_text(), file.name)
    if not isinstance(stories, dict):
        raise JaglineError(f"{file.name} must be one JSON object, with a key for each story; take it out of its list")
    for name, content in stories.items():
        try:
            yield _annotated_story(name, content, task, index)
        except KeyError as error:
            bad_rows.add(f"{file.name}, story {name!r}", f"the key {error} is missing")
        except (TypeError, AttributeError) as error:
            bad_rows.add(f"{file.name}, story {name!r}", f"it is not laid out as in StoryCommonsense ({error})")
        except ValueError as error:
            bad_rows.add(f"{file.name}, story {name!r}", str(error))


def _annotated_story(name: str, content: Any, task: str, index: LabelIndex | None) -> Story:
    partition = content.get("partition", "").strip().lower()
    nodes, answers = [], []
    for number, line in sorted(content["lines"].items(), key=lambda item: int(item[0])):
        if not 0 <= int(number) < 2**31:
            raise ValueError(f"{number!r} is not a sentence's number in its story")
        for character, notes in line["characters"].items():
            if notes["app"] and str(notes["app"]).lower() not in ("0", "false", "no"):
                nodes.append(Node(line=int(number), sentence=line["text"], character=character))
                annotators = notes.get("emotion" if task == "plutchik" else "motiv") or {}
                answers.append([annotator[task] for annotator in annotators.values() if task in annotator])
    # The train partition has free text alone. In the others, a character with no answers has no label that applies.
    if index is not None and (any(answers) or (partition in ("dev", "test") and task != "custom")):
        for node, votes in zip(nodes, answers, strict=True):
            node.labels = _rated(votes, index) if task == "plutchik" else _voted(votes, index)
    return Story(name=name, nodes=nodes, partition=partition)


def _voted(answers: list[list[str]], index: LabelIndex) -> list[int]:
    votes = sum((np.array(index.flags(names)) for names in answers), np.zeros(len(index.labels), int))
    return (votes >= _VOTES_NEEDED).astype(int).tolist()


def _rated(answers: list[list[str]], index: LabelIndex) -> list[int]:
    ratings = np.full((max(1, len(answers)), len(index.labels)), _NOT_CHOSEN)
    for annotator, entries in enumerate(answers):
        for entry in entries:
            name, _, rating = entry.partition(":")
            if (label := index.find(name)) is not None:
                if rating.strip() not in ("1", "2", "3"):
                    raise ValueError(f"{entry!r} is not an emotion with a rating from 1 to 3, such as joy:2")
                ratings[annotator, label] = int(rating)
    return (ratings.mean(0) >= _MEAN_NEEDED).astype(int).tolist()


def _read_eng_graphs(chunks: Iterable[Chunk], task: str, label_count: int, vocabulary: int) -> Iterator[Story]:
    """Stories from the `*_inputs.h5` files of ENG's code, already tokenised. Labels are read if `label_count` > 0."""
    for chunk in chunks:
        # Each task has its own tokens, since they end in a list of its labels. Pre-training can take any.
        group = next((name for name in (task, *LABELS) if f"{name}.input_ids" in chunk.columns), None)
        if group is None:
            raise JaglineError(f"{chunk.where(0)}: the story has edges, but no tokens such as {task}/input_ids")
        names = {name: f"{group}.{name}" for name in ("input_ids", "input_mask", "token_type_ids")}
        names |= {name: name for name in ("record", "sentiment", *_EDGE_COLUMNS)} | {"labels": f"{task}.labels"}
        columns = {key: chunk.columns[name] for key, name in names.items() if name in chunk.columns}
        for row in range(len(chunk)):
            record = {key: cell for key, column in columns.items() if (cell := column[row].as_py()) is not None}
            try:
                nodes = _eng_nodes(record, vocabulary)
                if label_count:
                    _add_eng_labels(nodes, record, task, label_count)
                name = record.get("record", str(chunk.lines[row]))
                yield Story(name=name, nodes=nodes, edges=_eng_edges(record, nodes))
            except (ValueError, TypeError) as error:
                chunk.bad_rows.add(f"{chunk.where(row)} ({record.get('record')})", str(error))


def _eng_nodes(record: dict[str, Any], vocabulary: int) -> list[Node]:
    if "input_ids" not in record:
        raise ValueError("it has no input_ids")
    ids = np.array(record["input_ids"], np.int64)
    if not ids.size:
        return []
    mask = np.array(record.get("input_mask", np.ones_like(ids))) > 0
    types = np.array(record.get("token_type_ids", np.zeros_like(ids)))
    if ids.ndim != 2 or not ids.shape == mask.shape == types.shape or not mask.any(1).all():
        raise ValueError("input_ids, input_mask and token_type_ids must be [nodes, tokens], with tokens for each node")
    if ids[mask].min() < 0 or ids[mask].max() >= vocabulary:
        raise ValueError(
            f"its token ids run from {ids[mask].min()} to {ids[mask].max()}, and the encoder has {vocabulary} tokens "
            "(--encoder must be the one that the file was made for)"
        )
    return [
        Node(line=0, sentence="", character="", tokens=row[real].tolist(), split=int((kinds[real] == 0).sum()))
        for row, real, kinds in zip(ids, mask, types, strict=True)
    ]


def _add_eng_labels(nodes: list[Node], record: dict[str, Any], task: str, label_count: int) -> None:
    name = "sentiment" if task == "sentiment" else "labels"
    if name not in record or not nodes:
        return
    values = np.array(record[name], np.float64)
    if values.shape != (len(nodes), label_count):
        raise ValueError(f"{name} has the shape {values.shape}, for {len(nodes)} nodes and {label_count} labels")
    if task != "sentiment" and not np.isin(values, (0, 1)).all():
        raise ValueError("labels must be 0 or 1")
    for node, row in zip(nodes, values, strict=True):  # sentiment holds VADER's neutral, positive and negative shares
        node.labels = sentiment_flags(row[1] - row[2]) if task == "sentiment" else row.astype(int).tolist()


def _eng_edges(record: dict[str, Any], nodes: list[Node]) -> list[Edge]:
    columns = [record.get(name, []) for name in _EDGE_COLUMNS]
    if len(set(map(len, columns))) > 1:
        raise ValueError(f"{', '.join(_EDGE_COLUMNS)} differ in length")
    edges = sorted({(int(source), int(kind), int(end)) for source, kind, end in zip(*columns, strict=True)})
    for source, kind, end in edges:
        if not (0 <= source < len(nodes) and 0 <= end < len(nodes) and 0 <= kind < len(RELATIONS)) or source == end:
            raise ValueError(
                f"an edge of type {kind} joins node {source} to node {end}; "
                f"it must join two of the {len(nodes)} nodes, with a type from 0 to {len(RELATIONS) - 1}"
            )
    return edges
