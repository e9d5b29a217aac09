"""The options of training and of scoring."""

from dataclasses import dataclass, field
from pathlib import Path

from jagline import recipes
from jagline.interactions._options import NOT_INHERITED, LogScoring, RecommendingOptions
from jagline.util._durations import seconds_in
from jagline.util._option_set import OR_CONTENT


@dataclass(frozen=True, kw_only=True)
class Options(RecommendingOptions):
    items: Path | None = field(default=None, metadata=NOT_INHERITED)
    """A table with a row for each item: its id, and any attributes. Items with no events may be recommended too."""
    users: Path | None = field(default=None, metadata=NOT_INHERITED)
    """A table with a row for each user: their id, and any attributes."""
    horizon: str | None = None
    """How far ahead a list is meant for, such as 14d or 12h. By default it is chosen from the log."""

    def __post_init__(self) -> None:
        if self.horizon is not None:
            seconds_in("--horizon", self.horizon)


@dataclass(frozen=True, kw_only=True)
class Scoring(LogScoring, recipes.Scoring):
    top: int = 10
    """How many best items predict writes for each user, and the K of eval's ndcg@K and recall@K."""
    items: Path | None = field(default=None, metadata=OR_CONTENT)
    """A newer table of items, in place of the run's."""
    users: Path | None = field(default=None, metadata=OR_CONTENT)
    """A newer table of users, in place of the run's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["workers"] = min(self.workers, 1)  # the work is in the candidates, which one process finds
