"""A story as a graph: which characters are in each sentence, and the edges between these nodes."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, product
from typing import Any

from jagline import JaglineError
from jagline.formats._chunk import column_key
from jagline.formats._input_file import MAX_ROW_ENTRIES
from jagline.util._errors import import_extra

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

NARRATOR = "I (myself)"  # as StoryCommonsense calls them

_PRONOUNS = {
    **dict.fromkeys(("i", "me", "my", "mine", "myself", "we", "us", "our", "ours", "ourselves"), "i"),
    **dict.fromkeys(("he", "him", "his", "himself"), "he"),
    **dict.fromkeys(("she", "her", "hers", "herself"), "she"),
    **dict.fromkeys(("they", "them", "their", "theirs", "themselves"), "they"),
}
_NOUNS = {
    "he": "man boy father dad son brother husband boyfriend uncle nephew grandfather grandpa king mr",
    "she": "woman girl mother mom mum daughter sister wife girlfriend aunt niece grandmother grandma lady queen mrs ms",
    "they": "people men women children kids parents friends family boys girls students neighbors team couple police",
    "": "friend child kid baby cousin neighbor neighbour teacher student doctor nurse boss coach officer stranger",
}
_PRONOUN_FOR = {noun: pronoun for pronoun, nouns in _NOUNS.items() for noun in nouns.split()}
_NARRATOR_NAMES = (NARRATOR.lower(), "i", "me", "myself", "narrator")
_WORD = re.compile(r"\w+")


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
    """A story's nodes, in the order of their lines. `edges` is given only by files that hold ready graphs."""

    name: str
    nodes: list[Node]
    partition: str = ""
    edges: list[Edge] | None = None


def empty_story(name: str, place: int | None = None) -> Story:
    """The story that stands for a row of empty cells in prediction, so that later rows keep their places."""
    return Story(name=name, nodes=[Node(line=1, sentence="", character="", place=place)])


def tidy(text: str) -> str:
    """The text with single plain spaces, and in Unicode NFC."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def check_size(nodes: Sequence[Node]) -> None:
    """Raise a ValueError if the story has too many nodes, in all or in one sentence."""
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
    """For each node, its character's last `most` nodes in earlier sentences, oldest first."""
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
    """The edges from each sentence's nodes to the next one's, and from a character's node to their later ones."""
    by_line: dict[int, list[int]] = defaultdict(list)
    for number, node in enumerate(nodes):
        by_line[node.line].append(number)
    appearances = enumerate(earlier_appearances(nodes, _CNEXT_REACH))
    edges = [(source, CNEXT, number) for number, sources in appearances for source in sources]
    for line, members in by_line.items():
        signalled = discourse_relation(nodes[members[0]].sentence)
        edges += product(by_line.get(line - 1, ()), [NEXT] if signalled is None else [NEXT, signalled], members)
    return sorted(edges)


def appearances(sentences: Sequence[str], cast: Sequence[str]) -> list[list[str]]:
    """The members of `cast` in each sentence, in the order of their first mention.

    He, she and they go to the latest character who can take that pronoun; of two in one sentence, to one known to
    take it, else to the first. A character keeps the first pronoun that went to them. With no plural character, they
    means all those of the sentence before.
    """
    narrator = next((name for name in cast if name.lower() in _NARRATOR_NAMES), None)
    patterns = {name: _pattern(name, cast, " ".join(sentences)) for name in cast if name != narrator}
    pronoun_of = {name: _usual_pronoun(name) for name in patterns}
    found: list[list[str]] = []
    for sentence in sentences:
        mentions = [(at.start(), name, "") for name, pattern in patterns.items() if (at := pattern.search(sentence))]
        words = ((word.start(), word[0].lower()) for word in _WORD.finditer(sentence))
        mentions += [(start, "", _PRONOUNS[word]) for start, word in words if word in _PRONOUNS]
        here: list[str] = []
        for _, name, pronoun in sorted(mentions):
            if not pronoun:
                here.append(name)
            elif pronoun == "i":
                here += [narrator] if narrator else []
            elif meant := _referent(pronoun, chain([here], reversed(found)), pronoun_of):
                pronoun_of[meant] = pronoun
                here.append(meant)
            elif pronoun == "they" and len(here) < 2 and found and len(found[-1]) > 1:
                here += found[-1]
        found.append(list(dict.fromkeys(here)))
    return found


def _referent(pronoun: str, sentences: Iterable[list[str]], pronoun_of: dict[str, str]) -> str | None:
    """The first character in `sentences`, which run backwards, who can take the pronoun."""
    allowed = (pronoun,) if pronoun == "they" else (pronoun, "")
    fitting = (name for names in sentences for kind in allowed for name in names if pronoun_of.get(name) == kind)
    return next(fitting, None)


def _usual_pronoun(name: str) -> str:
    words = _WORD.findall(name.lower()) or [""]
    return _PRONOUN_FOR.get(words[-1]) or ("" if "'" in name else _PRONOUN_FOR.get(words[0], ""))


def _pattern(name: str, cast: Sequence[str], story: str) -> re.Pattern[str]:
    """Matches the whole name, or its first or last word if no other character has that: `Mia Lopez`, `Mia's boss`."""
    words = name.split()
    others = {word.lower() for other in cast if other != name for word in other.split()}
    short = [words[-1], *([words[0]] if name.istitle() and not re.search(r"['.]|^(The|An?) ", name) else [])]
    spellings = dict.fromkeys([name, *(word for word in short if word.lower() not in others)])
    pattern = rf"(?<!\w)(?:{'|'.join(map(re.escape, spellings))})(?!\w)"
    # Where the story has `Will`, `will` is another word; where it has no `Boss`, `boss` is the character.
    proper = words[-1].istitle() and words[-1].lower() not in _PRONOUN_FOR and re.search(pattern, story) is not None
    return re.compile(pattern, re.NOFLAG if proper else re.IGNORECASE)


def find_cast(sentences: Sequence[str], model: str, where: str) -> list[str]:
    """A story's characters by a spaCy model: named people, proper nouns that act, nouns for people, the narrator."""
    if model.lower() == "none":
        return []
    remedy = "give each story's characters, or pass --find-characters none for a node for each sentence"
    try:
        language = _loaded(model)
    except JaglineError as error:
        raise JaglineError(f"{where} names no characters. To find them, {error}; or {remedy}") from error
    except (OSError, ValueError) as error:
        raise JaglineError(
            f"{where} names no characters, and spaCy cannot load {model!r} to find them; "
            f"run `python -m spacy download {model}`, or {remedy}"
        ) from error
    names = [name for sentence in language.pipe(sentences) for name in _names(sentence)]
    distinct = list({name.lower(): name for name in names}.values())
    longer = {word for name in distinct if " " in name and name != NARRATOR for word in name.split()}
    return [name for name in distinct if name not in longer]


@cache
def _loaded(model: str) -> Any:
    return import_extra("spacy", "spacy").load(model)


def _names(sentence: Any) -> list[str]:
    names = [re.sub(r"['\u2019]s$", "", span.text).strip() for span in sentence.ents if span.label_ == "PERSON"]
    for token in sentence:
        if _PRONOUNS.get(token.lower_) == "i" and token.text != "US":
            names.append(NARRATOR)
        elif token.ent_type_ == "PERSON":
            continue
        elif token.pos_ == "PROPN" and token.dep_ in ("nsubj", "nsubjpass"):
            names.append(token.text)
        elif token.lower_ in _PRONOUN_FOR and _is_own_character(token):
            names.append(token.text.capitalize())
    return [name for name in names if name]


def _is_own_character(noun: Any) -> bool:
    """False for the `friend` of `my friend Raj`, and for the `police` of `police car`."""
    named = any(following.ent_type_ == "PERSON" for following in noun.doc[noun.i + 1 : noun.i + 2])
    return noun.pos_ in ("NOUN", "") and noun.dep_ != "compound" and not named
