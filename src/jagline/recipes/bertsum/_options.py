"""The recipe's options: how files are read, how documents are packed, the model, and the summary."""

import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal

from jagline import JaglineError, recipes
from jagline.util._option_set import OptionSet


@dataclass(frozen=True, kw_only=True)
class DocumentInputs(OptionSet):
    text_column: str | None = None
    """A table's column of documents. By default, one with a usual name such as text, article or document."""
    summary_column: str | None = None
    """A table's column of summaries. By default, one with a usual name such as summary, highlights or abstract."""
    summary_folder: str | None = None
    """The name of the folders whose files summarise those of the same names in a folder beside them. By default, a
    usual name such as summaries or abstracts."""
    mapping: Path | None = None
    """A list of URLs: only the stories named after them are read. For train, also a folder with mapping_train.txt,
    mapping_valid.txt and mapping_test.txt, which splits the stories."""
    skip_bad_rows: bool = False
    """Leave out a table's malformed rows, and say how many and where, instead of stopping at the first."""


@dataclass(frozen=True, kw_only=True)
class PackingOptions(OptionSet):
    max_tokens: int | None = None
    """The tokens in the encoder's window, markers included. By default all that the encoder takes, up to 4,096."""
    windows: bool = False
    """Read a longer document in several windows, so that late sentences can be chosen."""
    min_sentences: int = 2
    """Training leaves out documents with fewer sentences than this, not counting those under --min-words."""
    max_sentences: int = 100
    """The most sentences of a document that are scored."""
    min_words: int = 6
    """Shorter sentences are not chosen, unless a document has no others."""
    max_words: int = 200
    """The model reads this many words of a sentence at most."""
    lowercase: bool = False
    """Give the encoder lower-case text. Summaries keep their spelling."""
    language: str = "en"
    """The text's language code, for sentence splitting. Other than en, ROUGE counts words of any script, unstemmed."""
    oracle: Literal["greedy", "exhaustive"] = "greedy"
    """How the sentences that best match the summary are found."""
    oracle_sentences: int = 3
    """The most sentences that the oracle takes."""


@dataclass(frozen=True, kw_only=True)
class Options(PackingOptions, DocumentInputs):
    encoder: str | None = None
    """A Hugging Face model's name or folder. By default sentence-transformers/all-MiniLM-L6-v2."""
    freeze: bool = False
    """Train the head alone."""
    pooling: Literal["mean", "marker"] = "mean"
    """A sentence's vector is the mean over its tokens, or its marker's."""
    segments: Literal["interval", "none"] = "interval"
    """Give odd and even sentences different segment ids, if the encoder has two."""
    head: Literal["linear", "transformer", "lstm"] = "linear"
    """What turns a document's sentence vectors into scores."""
    head_layers: int | None = None
    """The number of the head's layers: by default 2 for transformer and 1 for lstm."""
    dropout: float = 0.1
    """The dropout in the transformer and lstm heads."""
    cues: Literal["all", "position", "none"] = "all"
    """Add a learned term for a sentence's position, or also for how often its words recur in the document."""
    targets: Literal["rouge", "oracle"] = "rouge"
    """Learn to rank sentences by their own ROUGE, or to tell the oracle's from the others."""
    head_lr: float | None = None
    """The learning rate of all but the encoder. By default it suits the head, and is at least --lr."""
    sentences: int | None = None
    """The number of sentences in a summary. By default each summary is chosen as a whole, with its length."""
    blocking: Literal["trigram", "none"] = "trigram"
    """Pass over a sentence that shares three words in a row with one already taken."""

    def __post_init__(self) -> None:
        self.require_at_least(1, *_counts(self))
        for unit in ("sentences", "words"):
            if (least := getattr(self, f"min_{unit}")) > (most := getattr(self, f"max_{unit}")):
                raise JaglineError(f"--min-{unit} is {least}, above --max-{unit} {most}; lower it")
        if not re.fullmatch(r"[a-z]{2,3}", self.language):
            raise JaglineError(f"--language takes a lower-case code such as en, de or zh, not {self.language!r}")
        self.require_share("dropout")
        if self.head_lr is not None and not 0 < self.head_lr < float("inf"):
            raise JaglineError(f"--head-lr must be above 0, not {self.head_lr}")
        if self.head_layers is not None and self.head == "linear":
            raise JaglineError("--head-layers is for --head transformer and lstm")


@dataclass(frozen=True, kw_only=True)
class Scoring(DocumentInputs, recipes.Scoring):
    sentences: int | None = None
    """The number of sentences in a summary. By default, as in the run."""
    blocking: Literal["trigram", "none"] | None = None
    """Pass over a sentence that shares three words in a row with one already taken. By default, as in the run."""
    windows: bool = False
    """Read long documents in several windows, even if training did not."""
    max_sentences: int | None = None
    """The most sentences of a document that are scored. By default the run's limit, or with --windows 5,000."""

    def __post_init__(self) -> None:
        self.require_at_least(1, *_counts(self))


def _counts(options: OptionSet) -> list[str]:
    return [field.name for field in fields(options) if field.type in (int, int | None)]
