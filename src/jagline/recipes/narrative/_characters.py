"""Who is in each sentence: by name, and by a rule for pronouns."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain
from typing import Any

from jagline import JaglineError
from jagline.util._errors import import_extra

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
    allowed = (pronoun,) if pronoun == "they" else (pronoun, "")
    fitting = (name for names in sentences for kind in allowed for name in names if pronoun_of.get(name) == kind)
    return next(fitting, None)


def _usual_pronoun(name: str) -> str:
    words = _WORD.findall(name.lower()) or [""]
    return _PRONOUN_FOR.get(words[-1]) or ("" if "'" in name else _PRONOUN_FOR.get(words[0], ""))


def _pattern(name: str, cast: Sequence[str], story: str) -> re.Pattern[str]:
    """The whole name, or its last or first word if that is no other character's: `Mia Lopez`, `Mia's boss`."""
    words = name.split()
    others = {word.lower() for other in cast if other != name for word in other.split()}
    short = [words[-1], *([words[0]] if name.istitle() and not re.search(r"['.]|^(The|An?) ", name) else [])]
    spellings = dict.fromkeys([name, *(word for word in short if word.lower() not in others)])
    pattern = rf"(?<!\w)(?:{'|'.join(map(re.escape, spellings))})(?!\w)"
    # Where the story has `Will`, `will` is another word; where it has no `Boss`, `boss` is the character.
    proper = words[-1].istitle() and words[-1].lower() not in _PRONOUN_FOR and re.search(pattern, story) is not None
    return re.compile(pattern, re.NOFLAG if proper else re.IGNORECASE)


class CastFinder:
    """A story's characters by spaCy: named people, proper nouns that act, common nouns for people, the narrator."""

    def __init__(self, model: str, where: str) -> None:
        remedy = "give each story's characters, or pass --find-characters none for a node for each sentence"
        try:
            self._language = _loaded(model)
        except JaglineError as error:
            raise JaglineError(f"{where} names no characters. To find them, {error}; or {remedy}") from error
        except (OSError, ValueError) as error:
            raise JaglineError(
                f"{where} names no characters, and spaCy cannot load {model!r} to find them; "
                f"run `python -m spacy download {model}`, or {remedy}"
            ) from error

    def __call__(self, sentences: Sequence[str]) -> list[str]:
        names = [name for sentence in self._language.pipe(sentences) for name in _names(sentence)]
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
    """Not the `friend` of `my friend Raj`, nor the `police` of `police car`."""
    named = any(following.ent_type_ == "PERSON" for following in noun.doc[noun.i + 1 : noun.i + 2])
    return noun.pos_ in ("NOUN", "") and noun.dep_ != "compound" and not named
