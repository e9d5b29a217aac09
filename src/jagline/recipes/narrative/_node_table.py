"""Tables with a row for each sentence and character."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow.compute as pc

from jagline import JaglineError
from jagline.formats import Chunk
from jagline.recipes.narrative._design import Reading
from jagline.recipes.narrative._graph import Node, Story, empty_story
from jagline.recipes.narrative._labels import OTHER_SPELLINGS, LabelIndex

STORY_IDS = ("story_id", "story", "id")
_LINES = ("line", "line_number", "linenum", "sentence_number", "sentence_index")
CHARACTER_COLUMNS = ("character", "char")
NODE_TABLE_COLUMNS = (*STORY_IDS, *_LINES, *CHARACTER_COLUMNS, "sentence", "labels")
_PACKED_ID = re.compile(r"(.+)__sent(\d{1,9})", re.IGNORECASE)

_Row = tuple[str, int | None, str, str]  # story, line, sentence, character


def is_node_table(chunk: Chunk) -> bool:
    return chunk.find(*CHARACTER_COLUMNS, "sentence") is not None or _packed_columns(chunk) is not None


def names_characters(chunk: Chunk) -> bool:
    return chunk.find(*CHARACTER_COLUMNS) is not None or _packed_columns(chunk) is not None


def node_columns(chunk: Chunk, reading: Reading) -> list[str | None]:
    """The chunk's columns that are read, or that hold labels."""
    spellings = [name for label in reading.labels for name in (label, *OTHER_SPELLINGS.get(label, ()))]
    names = [*NODE_TABLE_COLUMNS, "text", "label", reading.task, *spellings]
    return [*map(chunk.find, names), *(_packed_columns(chunk) or ())]


@dataclass
class _Draft:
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


def read_node_table(
    chunks: Iterable[Chunk], task: str, index: LabelIndex | None, *, keep_empty_rows: bool
) -> Iterator[Story]:
    """A story's rows may lie anywhere in the file. A row of empty cells is passed over, or kept as an empty node."""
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
    stories = chunk.text(chunk.require(*STORY_IDS, remedy="Rows need it to be joined into stories")).to_pylist()
    sentences = chunk.text(chunk.require("sentence", "text")).to_pylist()
    characters = chunk.text(name).to_pylist() if (name := chunk.find(*CHARACTER_COLUMNS)) else [""] * len(chunk)
    lines = [None] * len(chunk)
    if name := chunk.find(*_LINES):
        numbers = chunk.numbers(name)
        whole = (numbers >= 0) & (numbers < 2**31) & (np.trunc(numbers) == numbers)
        chunk.reject(~whole, lambda _: f"{name} must be the sentence's number in its story")
        lines = np.where(whole, numbers, 0).astype(int).tolist()
    return list(zip(stories, lines, sentences, characters, strict=True))


def _labels(chunk: Chunk, task: str, index: LabelIndex) -> list[list[int] | None] | None:
    """From a column of 0 and 1 for each label, or from one column of names. None if there is neither."""
    columns = [chunk.find(label, *OTHER_SPELLINGS.get(label, ())) for label in index.labels]
    if all(columns):
        return _from_flags(chunk, [name for name in columns if name])
    if name := chunk.find(task, "labels", "label"):
        return _from_names(chunk, name, index)
    if any(columns):
        missing = [label for label, name in zip(index.labels, columns, strict=True) if not name]
        raise JaglineError(f"{chunk.file} has no column for {', '.join(missing)}; name the labels it has with --labels")
    return None


def _from_flags(chunk: Chunk, names: list[str]) -> list[list[int] | None]:
    """A row whose flags are all empty is not labelled, and only gives context to the others."""
    filled = np.any([pc.binary_length(chunk.text(name)).to_numpy() > 0 for name in names], axis=0)
    columns = {name: chunk.columns[name].filter(filled) for name in names}
    labelled = replace(chunk, columns=columns, lines=chunk.lines[filled])
    labelled.usable[:] = chunk.usable[filled]
    flags = iter(np.stack([labelled.labels(name) for name in names], axis=1).astype(int).tolist())
    chunk.usable[filled] = labelled.usable
    return [next(flags) if has_flags else None for has_flags in filled]


def _from_names(chunk: Chunk, name: str, index: LabelIndex) -> list[list[int] | None]:
    labels: list[list[int] | None] = []
    problems = {}
    for row, cell in enumerate(chunk.text(name).to_pylist()):
        try:
            labels.append(index.flags(names_in(cell)))
        except ValueError as error:
            labels.append(None)
            problems[row] = str(error)
    chunk.reject(np.array([flags is None for flags in labels]), problems.__getitem__)
    return labels


def names_in(cell: str) -> list[str]:
    """The names in `a|b`, `a; b`, `a, b` or `["a", "b"]`."""
    return [name for part in re.split(r"[|;,]", cell.strip("[]")) if (name := part.strip(" \"'"))]
