"""From scores to summaries, and how many sentences those should have."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jagline.recipes.bertsum._rouge import Rouge, plain_words

TEXT_COLUMNS = ["sentences", "eligible", "reference"]

_MOST_SENTENCES = 30
_COUNTS_PAST_THE_BEST = 2


@dataclass(frozen=True)
class Scored:
    """A document with its scores, which belong to the first of the `eligible` sentences."""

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


def scored_documents(columns: Mapping[str, Any], scores: Any) -> Iterator[Scored]:
    """`columns` is a batch or an Arrow record batch, and `scores` the model's output for it."""
    lists = [columns[name] if isinstance(columns[name], list) else columns[name].tolist() for name in TEXT_COLUMNS]
    return (Scored(*row) for row in zip(*lists, scores.tolist(), strict=True))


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
