"""The recipe's options: how the input is read, and the model."""

from dataclasses import dataclass
from typing import Literal

from jagline import JaglineError, recipes
from jagline.recipes import widths
from jagline.recipes.ctr._inputs import Inputs


@dataclass(frozen=True, kw_only=True)
class Options(Inputs):
    model: Literal["wide", "deep", "widedeep", "deepfm", "dcnv2"] = "deepfm"
    """The model."""
    dim: int = 16
    """The width of each id's vector."""
    hidden: str = "256,128"
    """The widths of the hidden layers, or none."""
    dropout: float = 0.0
    """The dropout after each hidden layer."""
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

    def __post_init__(self) -> None:
        super().__post_init__()
        widths("--hidden", self.hidden)
        self.require_at_least(1, "dim", "cross_layers")
        self.require_share("dropout")
        if self.pooling != "field" and self.model not in ("deep", "widedeep"):
            raise JaglineError(f"--pooling is for --model deep and widedeep, not {self.model}")
        if self.field_embeddings and self.pooling == "field":
            raise JaglineError("--field-embeddings needs --pooling sum, mean, max or attention, with deep or widedeep")

    @property
    def inputs(self) -> Inputs:
        return Inputs.of(self)


@dataclass(frozen=True, kw_only=True)
class Scoring(recipes.Scoring):
    skip_bad_rows: bool = False
    """Leave out malformed rows, and say how many and where. Predictions then no longer line up with the input."""
