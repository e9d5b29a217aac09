"""The recipe's options: how the input is read, and the model."""

from dataclasses import dataclass, fields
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
        if self.dim < 1 or self.cross_layers < 1:
            raise JaglineError("--dim and --cross-layers must be at least 1")
        if not 0 <= self.dropout < 1:
            raise JaglineError(f"--dropout must be at least 0 and below 1, not {self.dropout}")
        if self.pooling != "field" and self.model not in ("deep", "widedeep"):
            raise JaglineError(f"--pooling is for --model deep and widedeep, not {self.model}")
        if self.field_embeddings and self.pooling == "field":
            raise JaglineError("--field-embeddings needs --pooling sum, mean, max or attention, with deep or widedeep")

    @property
    def inputs(self) -> Inputs:
        return Inputs(**{field.name: getattr(self, field.name) for field in fields(Inputs)})


@dataclass(frozen=True, kw_only=True)
class Scoring(recipes.Scoring):
    skip_bad_rows: bool = False
    """Leave out malformed rows, and say how many and where. Predictions then no longer line up with the input."""
