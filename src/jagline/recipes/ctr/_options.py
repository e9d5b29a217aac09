"""The recipe's options: how the input is read, and the model. The data decides those that are left at None."""

from dataclasses import dataclass
from typing import Literal

from jagline import JaglineError, recipes
from jagline.features import FeatureOptions
from jagline.recipes import widths

MODELS = ("wide", "deep", "widedeep", "deepfm", "dcnv2", "finalmlp", "mmoe")


@dataclass(frozen=True, kw_only=True)
class Options(FeatureOptions, recipes.OptionSet):
    model: str | None = None
    """wide, deep, widedeep, deepfm, dcnv2, finalmlp, mmoe or module:Class. By default deepfm; for tasks, mmoe."""
    dim: int | None = None
    """The width of each id's vector. By default 16."""
    hidden: str | None = None
    """The widths of the hidden layers, or none. By default 256,128."""
    dropout: float | None = None
    """The dropout after each hidden layer. By default 0.2."""
    batch_norm: bool = False
    """Normalise each hidden layer over the batch."""
    embedding_l2: float | None = None
    """Add half of this, times the squared norm of the whole tables, to the mean loss. By default up to 0.0003."""
    init_std: float | None = None
    """The deviation of the first vectors. By default 0.01."""
    pooling: Literal["sum", "mean", "max", "attention", "field"] = "field"
    """How deep and widedeep make one vector of a row's entries; field sums each field and concatenates them."""
    field_embeddings: bool = False
    """In deep and widedeep, put a vector for its field beside each entry's before pooling over the row."""
    ignore_values: bool = False
    """Do not multiply each entry's vector by its value. The wide part always does."""
    combine: Literal["sum", "learned"] = "sum"
    """How widedeep joins its two logits."""
    cross_layers: int = 2
    """The cross layers of dcnv2."""
    experts: int = 4
    """The experts of mmoe."""

    def __post_init__(self) -> None:
        super().__post_init__()
        widths("--hidden", self.hidden or "")
        self.require_at_least(1, "dim", "cross_layers", "experts")
        self.require_at_least(0, "embedding_l2", "init_std")
        self.require_share("dropout")
        if self.model is not None and self.model not in MODELS and not self.has_own_model:
            raise JaglineError(f"--model is one of {', '.join(MODELS)}, or module:Class, and not {self.model!r}")
        if self.pooling != "field" and self.model not in (None, "deep", "widedeep"):
            raise JaglineError(f"--pooling is for --model deep and widedeep, not {self.model}")
        if self.field_embeddings and self.pooling == "field":
            raise JaglineError("--field-embeddings needs --pooling sum, mean, max or attention, with deep or widedeep")

    @property
    def has_own_model(self) -> bool:
        return ":" in (self.model or "")


@dataclass(frozen=True, kw_only=True)
class Scoring(recipes.Scoring):
    by: str | None = None
    """For eval: also give the scores for each value of this column."""
    importance: bool = False
    """For eval: also give how much the AUC falls when each column is shuffled among the rows."""
    model: str | None = None
    """The module:Class that the run was trained with. A run's own word for it is never imported."""
    skip_bad_rows: bool = False
    """Leave out malformed rows, and say how many and where. Predictions then no longer line up with the input."""
