"""Which of a document's sentences match its summary best."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from itertools import combinations, islice, pairwise

import numpy as np

Words = Sequence[str]

_CELLS_AT_ONCE = 1 << 20
_TIE = 1e-12


class Overlap:
    """ROUGE-1 F1 plus ROUGE-2 F1 of sets of sentences, as rouge-score gives it for their text in document order."""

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
        """Each sentence's own value."""
        return self.of(np.arange(len(self._lengths))[:, None])

    def greedy(self, most: int) -> list[int]:
        """Add the sentence that helps most, until none does."""
        chosen: list[int] = []
        value = 0.0
        for _ in range(most):
            chosen, value = self._best(
                (sorted([*chosen, number]) for number in self._useful if number not in chosen), chosen, value
            )
        return chosen

    def exhaustive(self, most: int) -> list[int]:
        """The best set of at most `most` sentences; of equals, the smallest and earliest."""
        chosen: list[int] = []
        value = 0.0
        for size in range(1, most + 1):
            chosen, value = self._best(combinations(self._useful, size), chosen, value)
        return chosen

    def _best(self, sets: Iterable[Sequence[int]], chosen: list[int], value: float) -> tuple[list[int], float]:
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
