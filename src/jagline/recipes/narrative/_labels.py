"""The label sets, in the column order of `*_inputs.h5` files."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from jagline import JaglineError
from jagline.formats._chunk import column_key
from jagline.util._errors import import_extra

LABELS = {
    "plutchik": ("disgust", "surprise", "anger", "trust", "sadness", "anticipation", "joy", "fear"),
    "maslow": ("spiritual growth", "esteem", "love", "stability", "physiological"),
    "reiss": (
        *("status", "idealism", "power", "family", "food", "independence", "belonging", "competition", "honor"),
        *("romance", "savings", "contact", "health", "serenity", "curiosity", "approval", "rest", "tranquility"),
        "order",
    ),
    "sentiment": ("neutral", "positive", "negative"),
    "link": (),
}
PRETRAINING = ("link", "sentiment")  # the tasks that need no labels in the input
NODE_COLUMNS = ("story", "line", "sentence", "character")
OTHER_SPELLINGS = {"independence": ("indep",)}

_NO_LABEL = ("none", "na", "n/a")
_NEUTRAL_BAND = 0.05  # of VADER's compound score, as its authors advise


def own_labels(text: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in text.split(","))
    columns = [*NODE_COLUMNS, *names, *(f"{name}_predicted" for name in names)]
    if not all(names) or len(set(map(column_key, columns))) < len(columns):
        raise JaglineError(
            f"--labels takes different names such as calm,tense, other than {', '.join(NODE_COLUMNS)}; not {text!r}"
        )
    return names


class LabelIndex:
    """Finds labels by name, whatever the case and spacing."""

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = labels
        self._numbers: dict[str, int | None] = dict.fromkeys(_NO_LABEL)
        for number, label in enumerate(labels):
            self._numbers |= {column_key(name): number for name in (label, *OTHER_SPELLINGS.get(label, ()))}

    def find(self, name: str) -> int | None:
        """The label's number, or None for a word that stands for no label. Any other name is a ValueError."""
        if column_key(name) not in self._numbers:
            raise ValueError(f"{name!r} is none of the labels {', '.join(self.labels)}")
        return self._numbers[column_key(name)]

    def flags(self, names: Sequence[str]) -> list[int]:
        found = set(map(self.find, names))
        return [int(number in found) for number in range(len(self.labels))]


def sentiment_flags(score: float, band: float = 0.0) -> list[int]:
    return [int(abs(score) <= band), int(score > band), int(score < -band)]


def lexicon_labeller() -> Callable[[str], list[int]]:
    """A sentence's sentiment by VADER's compound score. Its largest share would call nearly all sentences neutral."""
    vader = import_extra("vaderSentiment.vaderSentiment", "narrative").SentimentIntensityAnalyzer()
    return lru_cache(64)(lambda sentence: sentiment_flags(vader.polarity_scores(sentence)["compound"], _NEUTRAL_BAND))
