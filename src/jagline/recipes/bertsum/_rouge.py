"""ROUGE, the oracle that maximises it, and the choice of a summary's sentences from their scores."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import combinations, islice, pairwise
from typing import Any

import numpy as np

from jagline.util._errors import import_extra

KINDS = {"rouge1": "rouge1", "rouge2": "rouge2", "rougeL": "rougeLsum"}  # papers report the summary-level ROUGE-L
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and ideographs count one by one
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0970-\u0dff])+")
_CELLS_AT_ONCE = 1 << 20
_TIE = 1e-12
_MOST_SENTENCES, _COUNTS_PAST_THE_BEST = 30, 2  # when a summary's length is chosen
TEXT_COLUMNS = ["sentences", "eligible", "reference"]
Words = Sequence[str]


def plain_words(text: str) -> list[str]:
    """Lower-case words of any script, without punctuation."""
    return _WORD.findall(text.casefold())


class Rouge:
    """ROUGE scores from rouge-score.

    English is stemmed, as published scores are. That library's tokenizer keeps only a to z and digits, so other
    languages get one that keeps every script.
    """

    def __init__(self, language: str) -> None:
        self._scorers = import_extra("rouge_score.rouge_scorer", "text")
        english = import_extra("rouge_score.tokenizers", "text").DefaultTokenizer(use_stemmer=True)
        split = english.tokenize if language == "en" else plain_words
        self._split = lru_cache(maxsize=1 << 18)(split)  # stemming is most of the cost, and words repeat

    def tokenize(self, text: str) -> list[str]:
        return [word for piece in text.split() for word in self._split(piece)]

    def each(
        self, references: Iterable[str], summaries: Iterable[Sequence[str]], names: Sequence[str] = tuple(KINDS)
    ) -> np.ndarray:
        """Each summary's F1 from 0 to 100, as [documents, names]. A reference has a sentence on each line."""
        scorer = self._scorers.RougeScorer([KINDS[name] for name in names], tokenizer=self)
        pairs = zip(references, summaries, strict=True)
        scores = (scorer.score(reference, "\n".join(summary)) for reference, summary in pairs)
        return 100 * np.array([[score[KINDS[name]].fmeasure for name in names] for score in scores], float)

    def mean(self, references: Iterable[str], summaries: Iterable[Sequence[str]]) -> dict[str, float]:
        return dict(zip(KINDS, self.each(references, summaries).mean(axis=0).tolist(), strict=True))


rouge_for = cache(Rouge)


class Overlap:
    """Finds the oracle: the set of a document's sentences that best matches its reference summary.

    A set's value is ROUGE-1 F1 plus ROUGE-2 F1, as rouge-score gives it for the sentences in document order.
    """

    def __init__(self, sentences: Sequence[Words], reference: Words) -> None:
        self._lengths = np.array([len(words) for words in sentences], np.int64)
        self._reference_length = len(reference)
        self._words = _Grams(reference, sentences)
        self._pairs = _Grams(pairwise(reference), [pairwise(words) for words in sentences])
        numbers = self._words.numbers
        other = len(numbers)  # stands for every word that the reference lacks
        self._firsts, self._lasts = (
            np.array([numbers.get(words[end], other) if words else other for words in sentences], np.int64)
            for end in (0, -1)
        )
        self._pair_numbers = np.full((other + 1, other + 1), -1, np.int32)
        for (first, second), number in self._pairs.numbers.items():
            self._pair_numbers[numbers[first], numbers[second]] = number
        # A sentence with no word of the reference only lengthens a summary.
        self._useful: list[int] = np.flatnonzero(self._words.counts.any(axis=1)).tolist()

    def of(self, sets: np.ndarray) -> np.ndarray:
        """The value of each row of `sets`, which holds sentence numbers in rising order."""
        lengths = self._lengths[sets].sum(axis=1)
        words, pairs = (grams.counts[sets].sum(axis=1) for grams in (self._words, self._pairs))
        for left, right in pairwise(sets.T):  # the pair of words that spans two sentences
            spanning = self._pair_numbers[self._lasts[left], self._firsts[right]]
            rows = np.flatnonzero(spanning >= 0)
            pairs[rows, spanning[rows]] += 1
        total = lengths + self._reference_length
        return self._words.f1(words, total) + self._pairs.f1(pairs, total - 2)

    def alone(self) -> np.ndarray:
        """The value of each sentence taken alone."""
        return self.of(np.arange(len(self._lengths))[:, None])

    def greedy(self, most: int) -> list[int]:
        """Add the sentence that raises the value most, until none does or `most` are taken."""
        chosen: list[int] = []
        value = 0.0
        for _ in range(most):
            chosen, value = self._best(
                (sorted([*chosen, number]) for number in self._useful if number not in chosen), chosen, value
            )
        return chosen

    def exhaustive(self, most: int) -> list[int]:
        """The best set of at most `most` sentences. Of sets with equal values, the smallest and earliest wins."""
        chosen: list[int] = []
        value = 0.0
        for size in range(1, most + 1):
            chosen, value = self._best(combinations(self._useful, size), chosen, value)
        return chosen

    def _best(self, sets: Iterable[Sequence[int]], chosen: list[int], value: float) -> tuple[list[int], float]:
        """The best of `sets` and its value, or `chosen` and `value` if none is better."""
        sets = iter(sets)
        while some := list(islice(sets, 1 + _CELLS_AT_ONCE // max(1, self._reference_length))):
            values = self.of(np.array(some))
            if values.max() > value + _TIE:
                first = int(np.argmax(values >= values.max() - _TIE))
                chosen, value = list(some[first]), float(values[first])
        return chosen, value


class _Grams:
    """How often each of the reference's n-grams occurs in it, and in each sentence."""

    def __init__(self, reference: Iterable[Hashable], sentences: Sequence[Iterable[Hashable]]) -> None:
        wanted = Counter(reference)
        self.numbers: dict = {gram: number for number, gram in enumerate(wanted)}
        self._wanted = np.array(list(wanted.values()), np.int32)
        self.counts = np.zeros((len(sentences), len(wanted)), np.int32)
        for row, grams in zip(self.counts, sentences, strict=True):
            for gram in grams:
                if gram in wanted:
                    row[self.numbers[gram]] += 1

    def f1(self, counts: np.ndarray, grams_in_both: np.ndarray) -> np.ndarray:
        return 2 * np.minimum(counts, self._wanted).sum(axis=1) / np.maximum(grams_in_both, 1)


@dataclass(frozen=True)
class Scored:
    """A document with the model's scores, which belong to its first `eligible` sentences."""

    sentences: Sequence[str]
    eligible: Sequence[int]
    reference: str
    scores: Sequence[float]

    def best(self, count: int, *, blocking: bool) -> list[int]:
        """The numbers of the best sentences, in document order. Blocking can leave fewer than `count`."""
        taken: list[int] = []
        seen: set[tuple[str, ...]] = set()
        for place in sorted(range(len(self.scores)), key=lambda place: -self.scores[place]):
            if len(taken) == count:
                break
            words = plain_words(self.sentences[self.eligible[place]]) if blocking else []
            trigrams = set(zip(words, words[1:], words[2:], strict=False))
            if seen.isdisjoint(trigrams):
                taken.append(self.eligible[place])
                seen |= trigrams
        return sorted(taken)

    def text(self, numbers: Sequence[int]) -> list[str]:
        return [self.sentences[number] for number in numbers]


def scored_documents(columns: Mapping[str, Any], scores: Any) -> list[Scored]:
    """The documents of a batch or an Arrow record batch, each with its row of the model's `scores`."""
    lists = [columns[name] if isinstance(columns[name], list) else columns[name].tolist() for name in TEXT_COLUMNS]
    return [Scored(*row) for row in zip(*lists, scores.tolist(), strict=True)]


def summaries(documents: Sequence[Scored], count: int, *, blocking: bool) -> list[list[str]]:
    return [document.text(document.best(count, blocking=blocking)) for document in documents]


def choose_count(documents: Sequence[Scored], rouge: Rouge, *, blocking: bool) -> tuple[int, dict[int, float]]:
    """The fewest sentences whose ROUGE-1 is within one standard error of the best, and the ROUGE-1 of each count tried.

    The curve is flat at its top, where noise alone would pick among the counts, and a reader prefers the shorter.
    """
    references = [document.reference for document in documents]
    each: dict[int, np.ndarray] = {}
    best = 1
    for count in range(1, _MOST_SENTENCES + 1):
        each[count] = rouge.each(references, summaries(documents, count, blocking=blocking), ["rouge1"])[:, 0]
        if each[count].mean() > each[best].mean():
            best = count
        if count >= best + _COUNTS_PAST_THE_BEST:
            break
    shortfalls = {count: each[best] - scores for count, scores in each.items()}
    chosen = min(count for count, gaps in shortfalls.items() if gaps.mean() <= gaps.std() / math.sqrt(len(gaps)))
    return chosen, {count: float(scores.mean()) for count, scores in each.items()}
