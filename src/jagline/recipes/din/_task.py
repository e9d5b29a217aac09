"""The task: what `fit` is given, and what the model's outputs mean.

An export's rows are scored without torch, so the model's modules are imported where they are used.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

import jagline as jl
from jagline.features._targets import Binary, Target, sigmoid
from jagline.interactions._catalog import TableRows, new_rows
from jagline.interactions._examples import copied_columns
from jagline.interactions._histories import HISTORIES, FitTransform, HistoryRows
from jagline.loading._memory_store import MemoryStore
from jagline.pipeline._scorer import Scorer
from jagline.pipeline._task import Encoded, as_arrays
from jagline.recipes import Data, Setup, Splits, Training
from jagline.recipes._histories import Interactions
from jagline.recipes._hold_out import PairHoldOut
from jagline.recipes._recommending import TOP_SCHEMA, RecommendingTask
from jagline.recipes.din._batches import Expander
from jagline.recipes.din._options import Options
from jagline.recipes.din._top import ExportRanker, TopItems, rank_candidates, rows_at_once

_SCORING_BATCH = 2048
_RANKED = pa.schema(TOP_SCHEMA | {"because": pa.list_(pa.string()), "weights": pa.list_(pa.float64())})


@dataclass(frozen=True, kw_only=True)
class _Expanded(Encoded):
    """Also keeps the rows' histories, which predictions need."""

    rows: HistoryRows


class InterestTask(RecommendingTask[Interactions, Options]):
    metrics = ("auc", "logloss", "gauc")
    schema = pa.schema({"score": pa.float64()})
    batch_size = _SCORING_BATCH
    _export_ranker: ExportRanker | None = None  # kept between requests, since it holds all items' vectors

    def __init__(
        self, preprocessor: Interactions, options: Options, run: jl.Run | None = None, scoring: Any = None
    ) -> None:
        super().__init__(preprocessor, options, run, scoring)
        self._vocabulary = preprocessor.vocabulary
        self._ranks = scoring is not None and scoring.top is not None
        if self._ranks:
            self.schema, self.batch_size = _RANKED, rows_at_once(scoring.top)

    def build_model(self) -> Any:
        from jagline.recipes.din._model import InterestModel

        items, categories = len(self._vocabulary), len(self._vocabulary.category_names)
        return InterestModel(self.options, items, categories, self.own_items)

    def setup(self, splits: Splits, data: Data) -> Setup:
        from jagline.recipes.din._model import loss, occurrences, regularise

        self.loss = loss
        train, valid = HistoryRows.of(splits.train), None if splits.valid is None else HistoryRows.of(splits.valid)
        self.study_training_rows(train, data)
        expander = self._expander(train)

        def initial_model() -> Any:
            model = self.build_model()
            if self.options.regularisation:
                regularise(model, expander.table_rows, occurrences(train, self.options), self.options.regularisation)
            return model

        setup = replace(
            super().setup(splits, data),
            build_model=initial_model,
            transform=FitTransform(expander, self._expander(valid) if valid else None),
            defaults=_defaults(len(train.store)),
            new_rows=new_rows(self._vocabulary, ["items"] if self.options.no_item_bias else ["items", "item_bias"]),
            files={HISTORIES: train.histories.store.path} if train.from_log else {},
            settings={
                "vocabulary": self.preprocessor.fingerprint,
                "histories": train.histories.fingerprint,
                "validation_histories": valid.histories.fingerprint if valid else None,
            },
        )
        return self.with_records(setup)

    def encoded(self, store: jl.Store | MemoryStore) -> Encoded:
        rows = PairHoldOut.to_score(HistoryRows.of(store), "the log")
        expander = self._expander(rows)
        return _Expanded(
            rows.store,
            expander,
            rows=rows,
            copied=copied_columns(rows),
            unknown=self.unknown_in(rows, store.metadata),
            entries=self._entries,
            arrays=lambda batch: expander.arrays(as_arrays(batch), rows.histories),
        )

    def decode(self, outputs: Any) -> dict[str, Any]:
        return {"score": sigmoid(outputs[:, 0])}

    def evaluate(self, scorer: Scorer, encoded: Encoded) -> dict[str, Any]:
        if self._ranks:
            raise jl.JaglineError("--top is an option of predict, not of eval")
        self._refuse_allow()
        logits = scorer._array(encoded)
        return {"rows": len(logits)} | Target(labels=(Binary(name="label"),))._evaluate(logits, encoded._column)

    def predictions(self, scorer: Scorer, encoded: Encoded) -> Iterator[Any]:
        if not self._ranks:
            self._refuse_allow()
            return super().predictions(scorer, encoded)
        if not scorer.is_export:
            from jagline.recipes.din._ranking import best_items

            return best_items(scorer, self._top_items, encoded, self.scoring.explain)
        if scorer._ranking_model is None:
            raise jl.JaglineError(
                "this export only scores given candidates; for --top, give its run or export it again"
            )
        self._export_ranker = self._export_ranker or ExportRanker(scorer._ranking_model, self._top_items)
        return self._export_ranker.predictions(encoded)

    def rank_scores(self, scorer: Scorer, context: dict[Any, Any], candidates: Any) -> tuple[np.ndarray, Any]:
        if self._ranks:
            raise jl.JaglineError("rank takes its own top; load the model without one")
        return rank_candidates(self, scorer, context, candidates)

    def _refuse_allow(self) -> None:
        if self.scoring.allow is not None:
            raise jl.JaglineError(
                "--allow limits what is recommended, and here din scores the candidates that it is given; leave it "
                "out, or predict with --top"
            )

    def _entries(self, rows: pa.RecordBatch) -> np.ndarray:
        """The items that the model reads. The rest of a history costs little, since it is only fetched."""
        lengths = rows["position"].to_numpy().astype(np.int64)
        entries = np.maximum(np.minimum(lengths, self.options.max_history or lengths), lengths // 16)
        return entries * 4 if self._ranks else entries  # ranking keeps several vectors for each

    @cached_property
    def _top_items(self) -> TopItems:
        items = TableRows.of(self._vocabulary, self._vocabulary)
        return TopItems(items, self.filters, self.new_user_logits, self.scoring.top, self.options)

    def _expander(self, rows: HistoryRows) -> Expander:
        return Expander(rows, self._vocabulary, self.options)


def _defaults(rows: int) -> Training:
    return Training(
        optimizer="adam",
        lr=0.003,
        batch_size=min(2048, max(16, 2 ** round(math.log2(math.sqrt(rows))))),
        epochs=20,
        valid_every_epochs=0.5,
        valid_batch_size=_SCORING_BATCH,
        patience=4,
    )
