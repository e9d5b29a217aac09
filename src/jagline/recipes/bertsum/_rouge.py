"""ROUGE, and the oracle that maximises it."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import cache, lru_cache
from itertools import combinations, islice, pairwise

import numpy as np

from jagline.util._errors import import_extra

KINDS = {"rouge1": "rouge1", "rouge2": "rouge2", "rougeL": "rougeLsum"}  # papers report the summary-level ROUGE-L
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and ideographs count one by one
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0970-\u0dff])+")
_ENGLISH_WORD = re.compile(r"[A-Za-z0-9]+")
_CELLS_AT_ONCE = 1 << 20
_TIE = 1e-12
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
        self._word = _ENGLISH_WORD if language == "en" else _WORD
        self._split = lru_cache(maxsize=1 << 18)(split)  # stemming is most of the cost, and words repeat

    def tokenize(self, text: str) -> list[str]:
        return [word for piece in text.split() for word in self._split(piece)]

    def words_at(self, text: str) -> dict[int, str]:
        """The words that `tokenize` gives, by their first character's place."""
        return {found.start(): word for found in self._word.finditer(text) for word in self._split(found[0])}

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
