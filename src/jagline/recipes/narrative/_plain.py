"""Stories without labels: plain text, and tables with a row for each story."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, takewhile

import numpy as np

from jagline import JaglineError
from jagline.formats import Chunk, InputFile, read_lines
from jagline.formats._json import parse_json
from jagline.recipes.narrative._characters import CastFinder, appearances
from jagline.recipes.narrative._graph import Node, Story, empty_story, tidy
from jagline.recipes.narrative._node_table import names_in
from jagline.util._errors import import_extra

TEXT_COLUMNS = ("sentences", "text", "story", "sentence1")


class PlainStories:
    """Stories that come with no id are numbered from 1, through all the files."""

    def __init__(self, find_characters: str) -> None:
        self._model = find_characters
        self._finder: CastFinder | None = None
        self._numbers = count(1)

    def from_text(self, file: InputFile) -> Iterator[Story]:
        """Blank lines part stories. Without any, each line is a story, unless each is just one sentence."""
        gaps, last = False, None
        for number, _ in _numbered_lines(file):
            gaps, last = gaps or (last is not None and number > last + 1), number
        if gaps or all(len(_sentences(line)) == 1 for _, line in _numbered_lines(file)):
            texts: Iterable[str] = _paragraphs(file)
        else:
            texts = (line for _, line in _numbered_lines(file))
        for text in texts:
            yield self._story("", _sentences(text), [], file.name)

    def from_table(self, chunks: Iterable[Chunk], *, keep_empty_rows: bool) -> Iterator[Story]:
        for chunk in chunks:
            chunk.require(*TEXT_COLUMNS, remedy="A table has a row for each story, or for each `sentence`")
            stories = self._rows(chunk)
            ids = chunk.text(name).to_pylist() if (name := chunk.find("story_id", "id")) else [""] * len(chunk)
            casts, empty = _casts(chunk), chunk.empty_rows()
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

    def _rows(self, chunk: Chunk) -> list[list[str]]:
        """Each row's sentences, from the first of the text columns that it fills."""
        rows: list[list[str]] = [[] for _ in range(len(chunk))]
        for name in filter(None, map(chunk.find, TEXT_COLUMNS[:-1])):
            whole = _holds_lists(chunk, name)
            for row, cells in enumerate(chunk.lists(name).to_pylist()):
                if cells and not rows[row]:
                    rows[row] = list(map(tidy, cells)) if whole and len(cells) > 1 else _sentences(cells[0])
        columns = [chunk.text(name).to_pylist() for name in _numbered_columns(chunk) if name]
        return [found or [tidy(cells[row]) for cells in columns if cells[row]] for row, found in enumerate(rows)]

    def _story(self, name: str, sentences: list[str], cast: Sequence[str], where: str) -> Story:
        if cast and all(entry.startswith("[") for entry in cast):  # inner JSON arrays arrive as text
            if len(cast) != len(sentences):
                raise ValueError(f"there are {len(sentences)} sentences and {len(cast)} lists of characters")
            present = [_members(entry, where) for entry in cast]
        else:
            present = appearances(sentences, list(map(tidy, cast)) or self._find_cast(sentences, where))
        nodes = [
            Node(line=line, sentence=sentence, character=character)
            for line, (sentence, characters) in enumerate(zip(sentences, present, strict=True), 1)
            for character in dict.fromkeys(characters or [""])
        ]
        number = next(self._numbers)
        return Story(name=name or str(number), nodes=nodes)

    def _find_cast(self, sentences: list[str], where: str) -> list[str]:
        if self._model.lower() == "none":
            return []
        self._finder = self._finder or CastFinder(self._model, where)
        return self._finder(sentences)


def story_columns(chunk: Chunk) -> list[str | None]:
    """The chunk's columns that are read."""
    return [*map(chunk.find, (*TEXT_COLUMNS, "story_id", "id", "characters")), *_numbered_columns(chunk)]


def _numbered_columns(chunk: Chunk) -> Iterator[str | None]:
    return takewhile(bool, (chunk.find(f"sentence{number}") for number in count(1)))


def _members(entry: str, where: str) -> list[str]:
    try:
        return [str(member).strip() for member in parse_json(entry, where)]
    except JaglineError:
        raise ValueError(f"{entry[:60]!r} is not a list of characters' names") from None


def _sentences(text: str) -> list[str]:
    parts = import_extra("sentencex", "narrative").segment("en", tidy(text))
    # The splitter can end a sentence with the quotation mark that opens the next.
    lines = re.sub(r" ([\"']+)\n(?=\S)", r"\n\1", "\n".join(parts)).split("\n")
    return [line.strip() for line in lines if re.search(r"\w", line)] or [text]


def _casts(chunk: Chunk) -> list[list[str]]:
    if (name := chunk.find("characters")) is None:
        return [[]] * len(chunk)
    if _holds_lists(chunk, name):
        return chunk.lists(name).to_pylist()
    return list(map(names_in, chunk.text(name).to_pylist()))


def _holds_lists(chunk: Chunk, name: str) -> bool:
    return re.match(r"(large_|fixed_size_)?list<", str(chunk.columns[name].type)) is not None


def _numbered_lines(file: InputFile) -> Iterator[tuple[int, str]]:
    for chunk in read_lines(file):
        yield from zip(chunk.lines.tolist(), chunk.text("line").to_pylist(), strict=True)


def _paragraphs(file: InputFile) -> Iterator[str]:
    lines: list[str] = []
    last = 0
    for number, line in _numbered_lines(file):
        if lines and number > last + 1:
            yield " ".join(lines)
            lines = []
        lines.append(line)
        last = number
    if lines:
        yield " ".join(lines)
