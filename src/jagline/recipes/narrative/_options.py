"""The recipe's options. Those left at None come from --init's run, else from a packed store, else from the defaults."""

from dataclasses import dataclass
from typing import Literal

from jagline import JaglineError, recipes
from jagline.util._option_set import OptionSet


@dataclass(frozen=True, kw_only=True)
class Options(OptionSet):
    task: Literal["plutchik", "maslow", "reiss", "custom", "sentiment", "link"] | None = None
    """Labels to learn, or pre-training on lexicon sentiment or on hidden edges. By default plutchik."""
    labels: str | None = None
    """The names of your own labels, such as calm,tense. This makes the task custom."""
    encoder: str | None = None
    """A Hugging Face model's name or folder. By default sentence-transformers/all-MiniLM-L12-v2."""
    freeze: bool = False
    """Do not train the encoder: compute its outputs once, and cache them."""
    encoder_lr_factor: float | None = None
    """The encoder's learning rate as a share of --lr. By default 0.2 at width 384, and less for wider encoders."""
    context: int | None = None
    """How many of a character's earlier sentences the encoder reads with each node. By default 0."""
    max_tokens: int | None = None
    """The most tokens in a node's text. By default 160."""
    layers: int | None = None
    """The number of R-GCN layers; 0 leaves the graph out. By default 1."""
    direction: Literal["both", "forward"] | None = None
    """Which way the graph passes information. By default both; with forward, no label depends on later sentences."""
    dim: int | None = None
    """The width of the R-GCN layers. By default 128."""
    dropout: float | None = None
    """The dropout after the encoder. By default 0.2, or 0.3 with --freeze."""
    edge_score: Literal["bilinear", "diagonal"] = "bilinear"
    """The link task's score: a full matrix for each relation, or a diagonal one (DistMult)."""
    hide: float = 0.2
    """The share of each graph's edges that the link task hides."""
    negatives: int = 5
    """Non-edges drawn for each hidden edge."""
    thresholds: Literal["shared", "each"] = "shared"
    """One threshold for the best micro-F1, or one for each label's own F1."""
    find_characters: str = "en_core_web_sm"
    """The spaCy model for stories that name no characters; none gives a node for each sentence."""
    skip_bad_rows: bool = False
    """Leave out rows and stories that cannot be read, and count them."""

    def __post_init__(self) -> None:
        self.require_at_least(0, "context", "layers")
        self.require_at_least(1, "dim", "negatives")
        self.require_at_least(8, "max_tokens")
        self.require_share("dropout")
        if not 0 < self.hide <= 1:
            raise JaglineError(f"--hide must be above 0 and at most 1, not {self.hide}")
        if self.encoder_lr_factor is not None and not self.encoder_lr_factor > 0:
            raise JaglineError("--encoder-lr-factor must be above 0; to leave the encoder as it is, pass --freeze")
        if self.labels is not None and self.task not in (None, "custom"):
            raise JaglineError(f"--task {self.task} has its own labels; for those of --labels, leave --task out")


@dataclass(frozen=True, kw_only=True)
class Scoring(recipes.Scoring):
    find_characters: str | None = None
    """The spaCy model for stories that name no characters, or none. By default en_core_web_sm, or the run's none."""
    skip_bad_rows: bool = False
    """Leave out rows and stories that cannot be read, and count them."""
