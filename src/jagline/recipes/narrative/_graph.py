"""A story as nodes, and the edges between them."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from jagline.formats._chunk import column_key
from jagline.formats._input_file import MAX_ROW_ENTRIES

RELATIONS = ("next", "cnext", "before", "after", "simultaneous", "reason", "result", "contrast")
NEXT, CNEXT = 0, 1
Edge = tuple[int, int, int]  # source, relation, destination

_MAX_SENTENCE_NODES = 100  # the edges grow with its square
_CNEXT_REACH = 4  # every pair in a story of five sentences, without a square number of edges in a long one
_CONNECTIVES = {
    "before": ("then", "before", "until", "till", "finally", "later", "afterward", "afterwards", "eventually"),
    "after": ("after", "once", "earlier", "previously"),
    "simultaneous": ("while", "meanwhile", "when", "as soon as", "at the same time", "in the meantime"),
    "reason": ("because", "now that"),
    "result": ("thus", "therefore", "so", "so that", "as a result", "consequently", "hence"),
    "contrast": ("but", "however", "although", "though", "yet", "instead", "nevertheless", "on the other hand"),
}
_RELATION_OF = {word: RELATIONS.index(name) for name, words in _CONNECTIVES.items() for word in words}
# A bare "so" joins clauses only where one starts; elsewhere it is the "so" of "so tired".
_CONNECTIVE = re.compile(
    r"\b(?:" + "|".join(sorted(_RELATION_OF.keys() - {"so"}, key=len, reverse=True)) + r")\b|(?:^|(?<=[,;] ))so\b"
)


@dataclass(kw_only=True, slots=True)
class Node:
    """One character in one sentence.

    Args:
        line: The sentence's number in its story.
        character: Empty for a sentence with no known character.
        labels: A 0 or 1 for each label, or None if the node has not been labelled.
        place: Where the node is among those of its file, if stories are not listed one after another.
        tokens: Given only by files that are already tokenised, with `split`, how many belong to the sentence.
    """

    line: int
    sentence: str
    character: str
    labels: list[int] | None = None
    place: int | None = None
    tokens: list[int] | None = None
    split: int = 0

    def __post_init__(self) -> None:
        self.sentence, self.character = tidy(self.sentence), tidy(self.character)


@dataclass(kw_only=True, slots=True)
class Story:
    """Nodes are in the order of their lines. `edges` is given only by files that hold ready graphs."""

    name: str
    nodes: list[Node]
    partition: str = ""
    edges: list[Edge] | None = None


def empty_story(name: str, place: int | None = None) -> Story:
    """What a row of empty cells is in prediction, so that later rows keep their places and numbers."""
    return Story(name=name, nodes=[Node(line=1, sentence="", character="", place=place)])


def tidy(text: str) -> str:
    """With single plain spaces, and each accent as part of its letter."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def check_size(nodes: Sequence[Node]) -> None:
    """A ValueError for a story past the limits."""
    if len(nodes) > MAX_ROW_ENTRIES:
        raise ValueError(f"the story has {len(nodes):,} nodes, and the limit is {MAX_ROW_ENTRIES:,}")
    for line, count in Counter(node.line for node in nodes).most_common(1):
        if count > _MAX_SENTENCE_NODES:
            raise ValueError(f"sentence {line} has {count:,} characters, and the limit is {_MAX_SENTENCE_NODES}")


def discourse_relation(sentence: str) -> int | None:
    """The relation that the sentence's longest connective signals."""
    found = _CONNECTIVE.findall(sentence.lower())
    return _RELATION_OF[max(found, key=len)] if found else None


def earlier_appearances(nodes: Sequence[Node], most: int) -> list[list[int]]:
    """For each node, its character's last nodes in earlier sentences, oldest first."""
    seen: dict[str, list[int]] = defaultdict(list)
    earlier = []
    for number, node in enumerate(nodes):
        own = seen[column_key(node.character)]
        end = len(own)
        while end and nodes[own[end - 1]].line == node.line:
            end -= 1
        earlier.append(own[max(0, end - most) : end])
        if node.character:
            own.append(number)
    return earlier


def edges_between(nodes: Sequence[Node]) -> list[Edge]:
    by_line: dict[int, list[int]] = defaultdict(list)
    for number, node in enumerate(nodes):
        by_line[node.line].append(number)
    appearances = enumerate(earlier_appearances(nodes, _CNEXT_REACH))
    edges = [(source, CNEXT, number) for number, sources in appearances for source in sources]
    for line, members in by_line.items():
        signalled = discourse_relation(nodes[members[0]].sentence)
        edges += product(by_line.get(line - 1, ()), [NEXT] if signalled is None else [NEXT, signalled], members)
    return sorted(edges)
