"""`load`: a run or an export as an object that scores raw rows, and the `Predictions` that it gives."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from jagline.exporting._folder import open_whole, run_of
from jagline.formats._chunk import ADVICE_TO_SKIP
from jagline.loading._memory_store import MemoryStore
from jagline.pipeline._candidates import as_candidates, checked_context
from jagline.pipeline._recipe import recipe_of
from jagline.pipeline._scorer import Scorer, quiet_in_memory
from jagline.runs._run import Run
from jagline.util._errors import JaglineError, require_count
from jagline.util._files import PathLike
from jagline.util._messages import quietly
from jagline.util._option_set import built, refuse_unknown

if TYPE_CHECKING:
    from torch import nn

_MOST_ROWS_KEPT = 1000  # with a request's predictions, so that its unknown ids are counted only if they are asked for


class Model:
    """A recipe's trained model with its preprocessing, made by `load`.

    `rows` is one dict, an iterable of dicts, a pandas or Polars frame, a pyarrow Table, a path or a list of paths.
    Rows in memory are read as they would be from a file, but nothing is cached and nothing is printed.
    """

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer

    @property
    def module(self) -> nn.Module:
        """The torch model, in evaluation mode. For an export, a module that calls onnxruntime."""
        return self._scorer.model

    def predict(self, rows: Any) -> Predictions:
        """The columns that `jagline predict` writes, in input order. The rows need no label."""
        return self._scorer._on_team(_predicted, rows)

    __call__ = predict

    def rank(self, context: Mapping[Any, Any], candidates: Any, top: int | None = 10) -> Predictions:
        """The best candidates for one user: `candidate`, its place among them from 0, and its `score`.

        The scores are those of `predict` on the joined rows, highest first, with ties in input order.

        Args:
            context: One dict of the columns that all the candidates share, such as the user's and the history.
            candidates: Rows that have the other columns.
            top: The most candidates to give. None gives all.
        """
        require_count("top", top)
        scorer = self._scorer
        with scorer._reading():
            candidates = as_candidates(candidates, scorer._training_columns.names)
        context, scores, unknown = checked_context(context, candidates), np.empty(0), None
        if len(candidates):
            try:
                with quietly():
                    scores, unknown = scorer.task.rank_scores(scorer, context, candidates)
            except JaglineError as error:  # skipping a row would shift the later candidates' numbers
                error.args = (str(error).replace(ADVICE_TO_SKIP, "Correct that row, or leave it out"),)
                raise
        if len(scores) != len(candidates):
            raise JaglineError(
                f"{len(candidates):,} candidates gave {len(scores):,} scores, and rank needs one for each; load the "
                "model without skip_bad_rows or top"
            )
        best = np.argsort(-scores, kind="stable")[:top]
        best = best[scores[best] != -np.inf]
        ranked = Predictions(pa.table({"candidate": best, "score": scores[best].astype(np.float64)}))
        ranked._count_unknown = unknown or dict
        return ranked

    def evaluate(self, rows: Any = None) -> dict[str, Any]:
        """What `jagline eval --json` gives, for labelled rows or else for the run's own test split."""
        return self._scorer.evaluate(rows)

    def inputs(self, rows: Any) -> dict[str, np.ndarray]:
        """The rows as one batch for the exported model: `session.run(None, model.inputs(rows))`."""
        return self._scorer.inputs(rows)

    def __repr__(self) -> str:
        run = self._scorer.run
        return f"Model({run.settings['recipe']}, {str(run.url or run.path)!r})"


def _predicted(scorer: Scorer, rows: Any) -> Predictions:
    encoded = scorer._encode(rows, streamed=True)
    with quiet_in_memory(encoded.store):
        first, *others = [*scorer.predict(encoded)] or [pa.table({})]  # only worker 0 gets any
    predictions = Predictions(pa.concat_tables([first, *others]) if others else first)
    predictions._count_unknown = encoded.unknown
    if len(first) > _MOST_ROWS_KEPT or others or not isinstance(encoded.store, MemoryStore):
        predictions._count_unknown = predictions.unknown.copy  # so that the encoded rows are let go
    return predictions


def load(run: PathLike | Run, *, checkpoint: int | PathLike | None = None, **options: Any) -> Model:
    """A recipe's run, or an export of one, ready to score raw rows.

    Args:
        checkpoint: A kept checkpoint's step, "last" or "best". By default the best by validation, once the run has
            finished.
        options: Those of `jagline predict RUN --help`, such as `device`, `batch_size` or `skip_bad_rows`.
    """
    source = open_whole(run)
    kind = recipe_of(run_of(source)).Scoring
    refuse_unknown(options, [kind], "this run has no scoring option")
    return Model(Scorer(source, built(kind, options | {"checkpoint": checkpoint})))


class Predictions(Sequence[dict[str, Any]]):
    """The rows that `jagline predict` would write: `[0]` is a dict, and `["score"]` a column as a numpy array."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table
        self._count_unknown: Callable[[], Mapping[str, float]] = dict

    @cached_property
    def unknown(self) -> dict[str, float]:
        """For each column of ids, the share of all the rows or candidates whose id the model does not know."""
        return dict(self._count_unknown())

    @property
    def columns(self) -> list[str]:
        """The columns' names."""
        return self._table.column_names

    def to_arrow(self) -> pa.Table:
        """A pyarrow Table."""
        return self._table

    def to_pandas(self) -> Any:
        """A pandas frame."""
        return self._table.to_pandas()

    def to_pylist(self) -> list[dict[str, Any]]:
        """A dict for each row."""
        return self._table.to_pylist()

    def to_pydict(self) -> dict[str, list[Any]]:
        """A list for each column."""
        return self._table.to_pydict()

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            if key not in self.columns:
                raise KeyError(f"the predictions have no column {key!r}; they have {', '.join(self.columns)}")
            return self._table[key].to_numpy().copy()  # Arrow's own memory is read-only
        if isinstance(key, slice):
            part = Predictions(self._table.take(pa.array(range(len(self))[key], pa.int64())))
            part._count_unknown = self._count_unknown
            return part
        return self._table.slice(range(len(self))[key], 1).to_pylist()[0]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (row for batch in self._table.to_batches(4096) for row in batch.to_pylist())

    def __contains__(self, item: object) -> bool:
        return item in self.columns if isinstance(item, str) else super().__contains__(item)

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, (Predictions, list)) else NotImplemented

    def __getstate__(self) -> dict[str, Any]:
        return {"_table": self._table, "_count_unknown": self.unknown.copy}

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self._table.__arrow_c_stream__(requested_schema)

    def __repr__(self) -> str:
        shown = [*map(repr, self[:5]), *([f"... {len(self):,} rows in all"] if len(self) > 5 else [])]
        return f"Predictions([{', '.join(shown)}])"
