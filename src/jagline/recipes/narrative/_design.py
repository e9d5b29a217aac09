"""The label sets, and the options once settled: how stories become a store, and the shape of the model."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields
from functools import lru_cache
from typing import Any

import xxhash

import jagline as jl
from jagline import JaglineError
from jagline.formats._chunk import column_key
from jagline.recipes._stores import saved_settings
from jagline.recipes._text import PretrainedEncoder
from jagline.recipes.narrative._options import Options
from jagline.util._errors import import_extra

VERSION = 1  # of the stores' columns and metadata, and of a run's thresholds file
RUN_VERSION = 2  # of a run's settings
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
UNLABELLED = -1  # in a store, in the place of each flag of a node that has no labels
PRETRAINING = ("link", "sentiment")  # the tasks that need no labels in the input
NODE_COLUMNS = ("story", "line", "sentence", "character")
OTHER_SPELLINGS = {"independence": ("indep",)}

_DEFAULTS = {
    "task": "plutchik",
    "labels": (),
    "encoder": "sentence-transformers/all-MiniLM-L12-v2",
    "context": 0,
    "max_tokens": 160,
    "layers": 1,
    "direction": "both",
    "dim": 128,
}
_NO_LABEL = ("none", "na", "n/a")
_NEUTRAL_BAND = 0.05  # of VADER's compound score, as its authors advise


def own_labels(text: str) -> tuple[str, ...]:
    """The names in `--labels`. None may clash with another, or with a column that `predict` writes."""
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
        """A 0 or 1 for each label, by whether it is among `names`."""
        found = set(map(self.find, names))
        return [int(number in found) for number in range(len(self.labels))]


def sentiment_flags(score: float, band: float = 0.0) -> list[int]:
    """A 0 or 1 for neutral, positive and negative. A score within `band` of zero is neutral."""
    return [int(abs(score) <= band), int(score > band), int(score < -band)]


def lexicon_labeller() -> Callable[[str], list[int]]:
    """A function from a sentence to its sentiment flags.

    It uses VADER's compound score, since the largest of VADER's three shares is nearly always neutral.
    """
    vader = import_extra("vaderSentiment.vaderSentiment", "text").SentimentIntensityAnalyzer()
    return lru_cache(64)(lambda sentence: sentiment_flags(vader.polarity_scores(sentence)["compound"], _NEUTRAL_BAND))


@dataclass(frozen=True, kw_only=True)
class StoryReading:
    """The settings that decide a store's content, besides the files. `tokenizer` is a digest."""

    task: str
    labels: Sequence[str]
    tokenizer: str
    context: int
    max_tokens: int


@dataclass(frozen=True, kw_only=True)
class Design:
    """The settings of the store and of the model, as a run keeps them. `encoder` is the name that the user gave."""

    reading: StoryReading
    encoder: str
    freeze: bool
    layers: int
    direction: str
    dim: int
    dropout: float
    edge_score: str
    hide: float
    negatives: int

    @classmethod
    def of_run(cls, run: jl.Run) -> "Design":
        saved: Any = {"direction": "forward"} | saved_settings(run, "narrative", RUN_VERSION)  # version 1 had no other
        saved["reading"] = StoryReading(**saved["reading"])
        return cls(**{field.name: saved[field.name] for field in fields(cls)})


def digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def settle(
    options: Options, store: jl.Store | None, run: jl.Run | None, resumed: jl.Run | None = None
) -> tuple[Design, PretrainedEncoder]:
    """The design and its encoder. What the options leave open comes from `run`, else `store`, else the defaults.

    The exception is the task: a store's comes before the run's, and a pre-training run's is never taken. A
    `resumed` run keeps the defaults that it began with.
    """
    packed = {} if store is None else saved_settings(store, "narrative", VERSION)
    known: dict[str, Any] = dict(_DEFAULTS)
    if resumed is not None:
        began = Design.of_run(resumed)
        known |= {name: getattr(began, name) for name in ("encoder", "layers", "direction")}
        known["context"] = began.reading.context
    own = packed.get("reading", {})
    known |= own | ({"encoder": packed["encoder"]} if packed else {})
    if run is not None:
        earlier = Design.of_run(run)
        _refuse_changes(options, earlier, run)
        inherited = asdict(earlier) | asdict(earlier.reading)
        keeps_task = not own and earlier.reading.task not in PRETRAINING
        known |= {name: value for name, value in inherited.items() if keeps_task or name not in ("task", "labels")}
    known |= {name: value for name in known.keys() - {"labels"} if (value := getattr(options, name, None)) is not None}
    task = "custom" if options.labels is not None else known["task"]
    labels = own_labels(options.labels) if options.labels is not None else LABELS.get(task, known["labels"])
    if task == "custom" and not labels:
        raise jl.JaglineError("--task custom needs the names of its labels, as in --labels calm,tense")

    encoder = PretrainedEncoder(known["encoder"]) if run is None else PretrainedEncoder.load(run)
    if getattr(encoder.config, "is_encoder_decoder", False):
        raise jl.JaglineError(f"{encoder.source} also has a decoder; --encoder takes a model such as BERT or RoBERTa")
    reading = StoryReading(
        task=task,
        labels=list(labels),
        tokenizer=digest([encoder.tokenizer.get_vocab(), encoder.tokenizer("Mia's Café", "I (myself)")["input_ids"]]),
        context=known["context"],
        max_tokens=min(known["max_tokens"], _positions(encoder)),
    )
    design = Design(
        reading=reading,
        **{name: known[name] for name in ("encoder", "layers", "direction", "dim")},
        **{name: getattr(options, name) for name in ("freeze", "edge_score", "hide", "negatives")},
        dropout=(0.3 if options.freeze else 0.2) if options.dropout is None else options.dropout,
    )
    return design, encoder


def _refuse_changes(options: Options, earlier: Design, run: jl.Run) -> None:
    for name in ("encoder", "direction", "dim"):
        if getattr(options, name) not in (None, getattr(earlier, name)):
            raise jl.JaglineError(
                f"--{name} is {getattr(options, name)}, but {run.url or run.path} has {getattr(earlier, name)}; "
                f"leave --{name} out to use the run's"
            )


def _positions(encoder: PretrainedEncoder) -> int:
    """The most tokens that the encoder takes. RoBERTa reserves two positions, and XLNet gives -1 for no limit."""
    positions = getattr(encoder.config, "max_position_embeddings", -1)
    return min(encoder.tokenizer.model_max_length, positions - 2 if positions > 0 else 2**31)
