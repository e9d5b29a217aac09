"""The options of the split, the model and scoring."""

from dataclasses import dataclass, field

from jagline import JaglineError, recipes
from jagline.interactions._options import MAY_CHANGE, NOT_INHERITED, LogScoring, RecommendingOptions


@dataclass(frozen=True, kw_only=True)
class Options(RecommendingOptions):
    valid_from: str | None = field(default=None, metadata=NOT_INHERITED)
    """Validate on the interactions from this time on, such as 2024-05-20. By default, on one item of each user."""
    test_from: str | None = field(default=None, metadata=NOT_INHERITED)
    """Test on the interactions from this time on. By default, on each user's last item."""
    dim: int | None = None
    """The width of an item's vector, and of the transformer. By default 128, or 64 for over 50,000 items."""
    layers: int = 2
    """The number of transformer layers."""
    heads: int = 2
    """The number of attention heads."""
    dropout: float = 0.15
    """The dropout in the transformer."""
    temperature: float | None = None
    """A logit is a cosine divided by this. By default 1 over the log of the number of items, and at most 0.11."""
    item_dropout: float = 0.05
    """The share of a training batch's items that count as unknown, and keep only their categories."""
    max_history: int | None = None
    """How many of a history's latest items the model reads. By default enough for 99% of the users, up to 200."""
    negatives: int | None = field(default=None, metadata=MAY_CHANGE)
    """Items drawn for each step's softmax, or 0 for all. By default all of up to 10,000, and otherwise 4,096."""

    def __post_init__(self) -> None:
        self.require_at_least(1, "dim", "layers", "heads", "max_history")
        self.require_at_least(0, "negatives")
        self.require_share("dropout")
        self.require_share("item_dropout")
        self.require_at_least(0.001, "temperature")
        if self.dim is not None and self.dim % self.heads:
            raise JaglineError(f"--dim {self.dim} must be a multiple of --heads {self.heads}")


@dataclass(frozen=True, kw_only=True)
class Scoring(LogScoring, recipes.Scoring):
    top: int = 10
    """How many best items predict writes for each user or history, and the K of eval's hr@K and ndcg@K."""
