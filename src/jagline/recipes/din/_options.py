"""The recipe's options: how the input is read, the model, and scoring."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from jagline import JaglineError, recipes

Format = Literal["auto", "log", "sequences", "paddle"]
Activation = Literal["sigmoid", "prelu", "dice"]


@dataclass(frozen=True, kw_only=True)
class Inputs(recipes.OptionSet):
    items: Path | None = None
    """Each item's categories: a JSON map, a table such as movies.csv, or Amazon metadata."""
    categories: Literal["all", "last"] = "all"
    """Use all the categories that are listed for an item, or the last alone."""
    format: Format = "auto"
    """What a file without a header holds. By default it is recognised from the content."""
    user_column: str | None = None
    """The column of users, if it has no usual name."""
    item_column: str | None = None
    """The column of items, if it has no usual name."""
    time_column: str | None = None
    """The column of times, if it has no usual name."""
    rating_column: str | None = None
    """The column of ratings, if it has no usual name."""
    category_column: str | None = None
    """The column of categories, if it has no usual name."""
    time_format: str | None = None
    """How to read times that are neither numbers nor ISO dates, such as %d/%m/%Y."""
    min_rating: float | None = None
    """Leave interactions with a lower rating out of histories and targets. By default all count."""
    skip_bad_rows: bool = False
    """Leave out malformed rows, and say how many and where, instead of stopping at the first."""


@dataclass(frozen=True, kw_only=True)
class Options(Inputs):
    model: Literal["din", "base"] = "din"
    """din weighs the history by attention; base weighs all its items alike."""
    dim: int = 32
    """The width of an item's vector, and of its categories'."""
    hidden: str = "80,40"
    """The widths of the hidden layers, or none."""
    attention_hidden: str = "80,40"
    """The widths of the attention's hidden layers."""
    attention: Literal["softmax", "unnormalised"] = "softmax"
    """Whether a history's weights add up to 1. For base, this is a mean against a sum."""
    activation: Activation = "prelu"
    """The activation of all hidden layers."""
    no_item_bias: bool = False
    """Do not add a learned number for each candidate to its logit."""
    no_recency: bool = False
    """Do not add a learned number for how far back an item lies to its attention score."""
    no_product: bool = False
    """Do not give the hidden layers the product of the pooled history and the candidate."""
    regularisation: float = 0.0
    """The lambda of mini-batch aware regularisation; the paper has 0.01."""
    item_dropout: float = 0.2
    """The share of a training batch's items that count as unknown, and keep only their categories."""
    negatives: int = 1
    """Negatives drawn for each training row of a log. Together they weigh as much as the positive."""
    max_history: int = 0
    """Use only this many of a history's latest items; 0 for all."""
    sample_history: int = 32
    """In training, a longer history is stood for by its latest items and a weighted sample of the rest; 0 for never."""

    def __post_init__(self) -> None:
        recipes.widths("--hidden", self.hidden)
        if not recipes.widths("--attention-hidden", self.attention_hidden):
            raise JaglineError("--attention-hidden needs at least one width; for no attention, use --model base")
        self.require_at_least(1, "dim", "negatives")
        self.require_at_least(0, "regularisation", "max_history", "sample_history")
        self.require_share("item_dropout")

    @property
    def inputs(self) -> Inputs:
        return Inputs.of(self)


@dataclass(frozen=True, kw_only=True)
class Scoring(recipes.OptionSet, recipes.Scoring):
    top: int | None = None
    """For predict: write this many best items for each user or history, with the attention weights behind each."""
    explain: int = 10
    """With --top, how many of a history's heaviest items to list; 0 for all."""
    keep_seen: bool = False
    """With --top, also rank the items that are in the history."""
    items: Path | None = None
    """The categories of items that are new to the run."""
    format: Format = "auto"
    """What a file without a header holds. By default it is recognised from the content."""
    skip_bad_rows: bool = False
    """Leave out malformed rows, and say how many and where, instead of stopping at the first."""

    def __post_init__(self) -> None:
        self.require_at_least(1, "top")
        self.require_at_least(0, "explain")
