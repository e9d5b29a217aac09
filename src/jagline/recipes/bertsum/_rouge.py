"""ROUGE from rouge-score, and the words that it counts."""

import re
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache

import numpy as np

from jagline.util._errors import import_extra

_KINDS = {"rouge1": "rouge1", "rouge2": "rouge2", "rougeL": "rougeLsum"}  # papers report the summary-level ROUGE-L
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and ideographs count one by one
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0970-\u0dff])+")


def plain_words(text: str) -> list[str]:
    """Lower-case words of any script, without punctuation."""
    return _WORD.findall(text.casefold())


class Rouge:
    """English is stemmed, as published scores are. rouge-score's own tokenizer keeps a to z and digits alone, so other
    languages get one that keeps every script."""

    def __init__(self, language: str) -> None:
        self._scorers = import_extra("rouge_score.rouge_scorer", "bertsum")
        english = import_extra("rouge_score.tokenizers", "bertsum").DefaultTokenizer(use_stemmer=True)
        split = english.tokenize if language == "en" else plain_words
        self._split = lru_cache(maxsize=1 << 18)(split)  # stemming is most of the cost, and words repeat

    def tokenize(self, text: str) -> list[str]:
        return [word for piece in text.split() for word in self._split(piece)]

    def each(
        self, references: Iterable[str], summaries: Iterable[Sequence[str]], names: Sequence[str] = tuple(_KINDS)
    ) -> np.ndarray:
        """F1 from 0 to 100, as [documents, names]. A reference has a sentence on each line."""
        scorer = self._scorers.RougeScorer([_KINDS[name] for name in names], tokenizer=self)
        pairs = zip(references, summaries, strict=True)
        scores = (scorer.score(reference, "\n".join(summary)) for reference, summary in pairs)
        return 100 * np.array([[score[_KINDS[name]].fmeasure for name in names] for score in scores], float)

    def mean(self, references: Iterable[str], summaries: Iterable[Sequence[str]]) -> dict[str, float]:
        return dict(zip(_KINDS, self.each(references, summaries).mean(axis=0).tolist(), strict=True))


@cache
def rouge_for(language: str) -> Rouge:
    return Rouge(language)
