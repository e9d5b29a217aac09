"""The recipe's options: how the input is read, and the model. The data decides those that are left at None."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from jagline import JaglineError, recipes
from jagline.features import FeatureOptions
from jagline.features._options import listed_joins
from jagline.util._option_set import OR_CONTENT, OptionSet, widths

if TYPE_CHECKING:
    from jagline import Run


class ModelKind(NamedTuple):
    head: str | None  # its class, by name since options must load without torch
    has_wide_part: bool = False
    takes_pooling: bool = False
    own_option: str | None = None
    sizes: tuple[int, str, float] = (16, "256,128", 0.2)  # the defaults of --dim, --hidden and --dropout


MODELS = {
    "ensemble": ModelKind("Ensemble", own_option="members", sizes=(8, "128,128", 0.0)),
    "wide": ModelKind(None, has_wide_part=True),
    "deep": ModelKind("Deep", takes_pooling=True),
    "widedeep": ModelKind("Deep", has_wide_part=True, takes_pooling=True, own_option="combine"),
    "deepfm": ModelKind("DeepFM", has_wide_part=True),
    "dcnv2": ModelKind("CrossNetwork", own_option="cross_layers"),
    "finalmlp": ModelKind("FinalMLP"),
    "mmoe": ModelKind("MixtureOfExperts", has_wide_part=True, own_option="experts"),
}


@dataclass(frozen=True, kw_only=True)
class Options(FeatureOptions, OptionSet):
    model: str | None = None
    """ensemble, wide, deep, widedeep, deepfm, dcnv2, finalmlp, mmoe or module:Class. By default as the data suits."""
    dim: int | None = None
    """The width of each id's vector. By default 8 in ensemble, and otherwise 16."""
    hidden: str | None = None
    """The widths of the hidden layers, or none. By default 128,128 in ensemble, and otherwise 256,128."""
    dropout: float | None = None
    """The dropout after each hidden layer. By default 0 in ensemble, and otherwise 0.2."""
    batch_norm: bool = False
    """Normalise each hidden layer over the batch. Not for ensemble."""
    embedding_l2: float | None = None
    """Add half of this times the tables' squared norm to the mean loss. By default 60 / rows, up to 0.0003."""
    init_std: float | None = None
    """The standard deviation of the initial vectors. By default 0.01."""
    pooling: Literal["sum", "mean", "max", "attention", "field"] = "field"
    """How deep and widedeep make one vector of a row's entries; field sums each field and concatenates them."""
    field_embeddings: bool = False
    """In deep and widedeep, put a vector for its field beside each entry's before pooling over the row."""
    ignore_values: bool = False
    """Do not multiply each entry's vector by its value. The wide part always does."""
    combine: Literal["sum", "learned"] = "sum"
    """How widedeep joins its two logits."""
    members: int | None = None
    """The number of ensemble's perceptrons. By default 8, and above 30,000 rows 4."""
    cross_layers: int = 2
    """The number of dcnv2's cross layers."""
    experts: int = 4
    """The number of mmoe's experts."""
    statistics: bool | None = None
    """Give the model the counts and mean labels of ids and of their pairs. By default, ensemble has them."""
    no_statistics: bool = False
    """Do without those statistics."""
    unsampled: bool = field(default=False, metadata={"continued": "free"})
    """After --negative-rate: the rows to score have all their negatives, even if they look sampled."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.no_statistics:  # a run records only the one option
            if self.statistics:
                raise JaglineError("give --statistics or --no-statistics, not both")
            vars(self).update(statistics=False, no_statistics=False)
        widths("--hidden", self.hidden or "")
        self.require_at_least(1, "dim", "members", "cross_layers", "experts")
        self.require_at_least(0, "embedding_l2", "init_std")
        self.require_share("dropout")
        if self.model is not None and self.model not in MODELS and not self.has_own_model:
            raise JaglineError(f"--model is one of {', '.join(MODELS)}, or module:Class, and not {self.model!r}")
        if self.pooling != "field" and self.model is not None and not self.model_kind.takes_pooling:
            pooled = " and ".join(name for name, kind in MODELS.items() if kind.takes_pooling)
            raise JaglineError(f"--pooling is for --model {pooled}, not {self.model}")
        if self.batch_norm and self.model == "ensemble":
            raise JaglineError("--batch-norm is not for --model ensemble; leave out one of the two")
        if self.field_embeddings and self.pooling == "field":
            raise JaglineError("--field-embeddings needs --pooling sum, mean, max or attention, with deep or widedeep")

    @property
    def has_own_model(self) -> bool:
        return ":" in (self.model or "")

    @property
    def model_kind(self) -> ModelKind:
        return MODELS.get(self.model or "", ModelKind("OwnHead"))


def revision_of(run: "Run | None") -> int:
    """Of the model and its defaults. A run keeps the one that it began with, and jagline 0.1 began with 1.

    In 2, neighbouring buckets learn together, a pooled mean is scaled to the size of a sum, the batch size, the rates
    and the schedule adapt to the data, and the kept model has the lowest log loss instead of the highest AUC.
    """
    return 2 if run is None else run.settings["setup"].get("revision", 1)


def unnamed_class_error(run: "Run", trained: str) -> JaglineError:
    """A class name that is read from a run is never imported, since that would run whatever code the run names."""
    return JaglineError(
        f"{run.url or run.path} has a model of your own, which is imported only when you name it; "
        f"pass --model {trained}, or in Python model={trained!r}"
    )


@dataclass(frozen=True, kw_only=True)
class Scoring(recipes.Scoring):
    join: tuple[str, ...] = field(default=(), metadata=OR_CONTENT)
    """A newer side table, in place of the one with its columns that the model holds."""
    by: str | None = None
    """For eval: also give the scores for each value of this column."""
    importance: bool = False
    """For eval: also give how much worse the main metric is when each column is shuffled among the rows."""
    unsampled: bool = False
    """After --negative-rate: the rows to score have all their negatives, even if they look sampled."""
    model: str | None = None
    """The module:Class that the run was trained with. Importing it runs code, so it must be named again."""
    skip_bad_rows: bool = False
    """Leave out malformed rows, and say how many and where. Predictions then no longer line up with the input."""

    def __post_init__(self) -> None:
        vars(self)["join"] = listed_joins(self.join)
