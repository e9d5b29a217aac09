"""The options of the model and of scoring."""

from dataclasses import dataclass
from typing import Literal

from jagline import JaglineError, recipes
from jagline.interactions._options import LogScoring, RecommendingOptions
from jagline.util._option_set import widths

Activation = Literal["sigmoid", "prelu", "dice"]


@dataclass(frozen=True, kw_only=True)
class Options(RecommendingOptions):
    model: Literal["din", "base"] = "din"
    """din weighs the history by attention; base weighs all its items alike."""
    dim: int = 32
    """The width of each item's and each category's vector."""
    hidden: str = "80,40"
    """The widths of the hidden layers, or none."""
    attention_hidden: str = "80,40"
    """The widths of the attention's hidden layers."""
    attention: Literal["softmax", "unnormalised"] = "softmax"
    """Whether a history's weights add up to 1. For base, softmax takes a mean, and unnormalised a sum."""
    activation: Activation = "prelu"
    """The activation of all hidden layers."""
    no_item_bias: bool = False
    """Do not add a learned bias for each candidate to its logit."""
    no_recency: bool = False
    """Do not add a learned bias for an item's age in the history to its attention score."""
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
    """In training, cut a longer history to its latest items and a weighted sample of the rest; 0 for never."""

    def __post_init__(self) -> None:
        widths("--hidden", self.hidden)
        if not widths("--attention-hidden", self.attention_hidden):
            raise JaglineError("--attention-hidden needs at least one width; for no attention, use --model base")
        self.require_at_least(1, "dim", "negatives")
        self.require_at_least(0, "regularisation", "max_history", "sample_history")
        self.require_share("item_dropout")


@dataclass(frozen=True, kw_only=True)
class Scoring(LogScoring, recipes.Scoring):
    explain: int = 10
    """With --top, how many of a history's items to list, by their attention weights; 0 for all."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(0, "explain")
