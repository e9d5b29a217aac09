"""Choosing a summary's sentences from the model's outputs: a fixed number of the best, or the summary as a whole.

For the second, the model gives each word's chances of being in the reference. Any set of sentences then has an expected
ROUGE, in which a word that the set repeats gains little and every word costs. A beam search finds the best set.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jagline.recipes.bertsum._packing import REPEATS
from jagline.recipes.bertsum._rouge import Rouge, plain_words

TEXT_COLUMNS = ["sentences", "eligible", "reference"]
CANDIDATES, BEAM = 30, 8
_LENGTH_FACTORS = (0.25, 0.35, 0.5, 0.7, 1, 1.4, 2)
_TRIED_PAST_THE_BEST = 2


class Expected:
    """The ROUGE-1 plus ROUGE-2 that sets of a document's sentences can expect.

    Args:
        words: For each token, the number of the word that it starts, or -1.
        logits: For each token, that the reference has its word once, twice and so on, and last the pair that it starts.
        lengths: The tokens of each sentence.
    """

    def __init__(self, words: np.ndarray, logits: np.ndarray, lengths: np.ndarray, candidates: Sequence[int]) -> None:
        is_word = words >= 0
        sentences = np.repeat(np.arange(len(lengths)), lengths)[is_word]
        words, logits = words[is_word].astype(np.int64), logits[is_word]
        starts = np.flatnonzero(sentences[1:] == sentences[:-1])
        pairs = words[starts] << 32 | words[starts + 1]
        self._grams = [
            _counts_and_gains(words, logits[:, :REPEATS], sentences, candidates),
            _counts_and_gains(pairs, logits[starts, REPEATS:], sentences[starts], candidates),
        ]

    def matches(self, sets: np.ndarray) -> np.ndarray:
        """The expected words and pairs in common with the reference. A row of `sets` has places in `candidates`."""
        words, pairs = (
            gains[np.arange(len(gains)), counts[sets].sum(1).clip(max=gains.shape[1] - 1)].sum(1)
            for counts, gains in self._grams
        )
        return words + pairs


def _counts_and_gains(
    grams: np.ndarray, logits: np.ndarray, sentences: np.ndarray, candidates: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """How often each candidate has each n-gram, and the expected matches of having that 0, 1, 2 or more times."""
    wanted = np.unique(grams[np.isin(sentences, candidates)])
    is_wanted = np.isin(grams, wanted)
    numbers, sentences = np.searchsorted(wanted, grams[is_wanted]), sentences[is_wanted]
    counts = np.array([np.bincount(numbers[sentences == each], minlength=len(wanted)) for each in candidates])
    sums = np.zeros((len(wanted), logits.shape[1]))
    np.add.at(sums, numbers, logits[is_wanted])
    chances = np.exp(-np.logaddexp(0, -sums / np.bincount(numbers, minlength=len(wanted))[:, None]))
    return counts, np.pad(chances.cumsum(1), [(0, 0), (1, 0)])


@dataclass(frozen=True)
class Scored:
    """A document with the model's scores, which belong to its first `eligible` sentences.

    Args:
        words: The first three arguments of `Expected`, if the model scores words.
    """

    sentences: Sequence[str]
    eligible: Sequence[int]
    reference: str
    scores: Sequence[float]
    words: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def best(self, count: int, *, blocking: bool) -> list[int]:
        """The numbers of the best sentences, in document order. Blocking can leave fewer than `count`."""
        taken: list[int] = []
        seen: set[tuple[str, ...]] = set()
        for place in self._ranked():
            if len(taken) == count:
                break
            if seen.isdisjoint(trigrams := self._trigrams(place) if blocking else set()):
                taken.append(self.eligible[place])
                seen |= trigrams
        return sorted(taken)

    def best_whole(self, reference_words: float, rouge: Rouge, *, blocking: bool) -> list[int]:
        """The numbers of the sentences that together expect the highest F1 against a reference of this length."""
        if not (places := self._ranked()[:CANDIDATES]):
            return []
        assert self.words is not None
        expected, numbers = Expected(*self.words, places), [self.eligible[place] for place in places]
        lengths = np.array([len(rouge.tokenize(text)) for text in self.text(numbers)])
        trigrams = [self._trigrams(place) if blocking else set() for place in places]
        clashes = np.array([[own is other or not own.isdisjoint(other) for other in trigrams] for own in trigrams])
        sets, best, best_value = np.arange(len(places))[:, None], [0], -1.0
        while len(sets):
            values = expected.matches(sets) / (lengths[sets].sum(1) + reference_words)
            if not values.max() > best_value:
                break
            beam = sets[np.argsort(-values, kind="stable")[:BEAM]]
            best, best_value = beam[0].tolist(), values.max()
            rows, added = np.nonzero(~clashes[beam].any(1))
            sets = np.unique(np.sort(np.column_stack([beam[rows], added])), axis=0)
        return sorted(numbers[each] for each in best)

    def text(self, numbers: Sequence[int]) -> list[str]:
        return [self.sentences[number] for number in numbers]

    def _ranked(self) -> list[int]:
        return sorted(range(len(self.scores)), key=lambda place: -self.scores[place])

    def _trigrams(self, place: int) -> set[tuple[str, ...]]:
        words = plain_words(self.sentences[self.eligible[place]])
        return set(zip(words, words[1:], words[2:], strict=False))


def scored_documents(columns: Mapping[str, Any], output: Mapping[str, Any]) -> list[Scored]:
    """The documents of a batch or an Arrow record batch, each with its rows of the model's `output`."""

    def rows(column: Any) -> list[Any]:
        return column if isinstance(column, list) else column.tolist()

    parts = [*(rows(columns[name]) for name in TEXT_COLUMNS), rows(output["scores"])]
    if "words" in output:
        words, lengths = ([np.array(row, np.int64) for row in rows(columns[name])] for name in ("words", "lengths"))
        parts.append(list(zip(words, (row.numpy() for row in output["words"]), lengths, strict=True)))
    return [Scored(*row) for row in zip(*parts, strict=True)]


@dataclass(frozen=True, kw_only=True)
class Selection:
    """How summaries are chosen: as a whole if `reference_words` is given, and otherwise as `sentences` of the best."""

    rouge: Rouge
    blocking: bool
    sentences: int = 0
    reference_words: float = 0

    def numbers(self, document: Scored) -> list[int]:
        if self.reference_words:
            return document.best_whole(self.reference_words, self.rouge, blocking=self.blocking)
        return document.best(self.sentences, blocking=self.blocking)

    def summaries(self, documents: Iterable[Scored]) -> list[list[str]]:
        return [document.text(self.numbers(document)) for document in documents]


def mean_words(documents: Sequence[Scored], rouge: Rouge) -> float:
    """The references' mean length."""
    return max(1.0, float(np.mean([len(rouge.tokenize(document.reference)) for document in documents])))


def choose_length(documents: Sequence[Scored], rouge: Rouge, *, blocking: bool) -> Selection:
    """The way to the shortest summaries whose ROUGE-1 is within one standard error of the best.

    The curve is flat at its top, where noise alone would pick among the lengths, and a reader prefers the shorter.
    """
    lengths: list[dict[str, Any]] = [{"sentences": count} for count in range(1, CANDIDATES + 1)]
    if documents[0].words is not None:
        lengths = [{"reference_words": round(factor * mean_words(documents, rouge), 2)} for factor in _LENGTH_FACTORS]
    ways = [Selection(rouge=rouge, blocking=blocking, **each) for each in lengths]
    references, tried = [document.reference for document in documents], list[np.ndarray]()
    for number, way in enumerate(ways):
        tried.append(rouge.each(references, way.summaries(documents), ["rouge1"])[:, 0])
        best = int(np.argmax(np.mean(tried, 1)))
        if way.sentences and number >= best + _TRIED_PAST_THE_BEST:
            break
    shortfalls = tried[best] - np.array(tried)
    return ways[np.argmax(shortfalls.mean(1) <= shortfalls.std(1) / math.sqrt(len(documents)))]
