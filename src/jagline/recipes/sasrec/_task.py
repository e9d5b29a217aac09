"""The task: what `fit` is given, and what the model's outputs mean."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

import jagline as jl
from jagline.formats._keys import hash_text
from jagline.formats._roles import ITEM
from jagline.interactions._catalog import Catalog, TableRows, new_rows
from jagline.interactions._examples import copied_columns
from jagline.interactions._filters import as_files, item_ids
from jagline.interactions._histories import HISTORIES, FitTransform, HistoryRows, training_ends
from jagline.interactions._lists import Lists
from jagline.interactions._split import known_rows
from jagline.loading._memory_store import MemoryStore
from jagline.pipeline._scorer import Encoded, Scorer
from jagline.recipes import Data, Setup, Splits, Training
from jagline.recipes._histories import TimedHistories
from jagline.recipes._hold_out import TargetHoldOut
from jagline.recipes._recommending import TOP_SCHEMA, RecommendingTask, earlier_histories, top_columns
from jagline.recipes._stores import whole_column
from jagline.recipes.sasrec._baselines import COUNTS, Baselines, compared, count_items, metrics
from jagline.recipes.sasrec._batches import EVERY, Queries, TrainingBatches, windows
from jagline.recipes.sasrec._cpu_loss import MASKED_LOGIT
from jagline.recipes.sasrec._model import Candidates, NextItemModel, loss
from jagline.recipes.sasrec._options import Options
from jagline.util._messages import say

_PAIRS_IN_AN_ENTRY = 6
_ENTRIES_AT_ONCE = 1 << 16  # history entries in a batch, when scoring


class NextItemTask(RecommendingTask[TimedHistories, Options]):
    loss = staticmethod(loss)
    metrics = (lambda outputs, columns: metrics(outputs["rank"]),)
    schema = pa.schema(TOP_SCHEMA)

    def __init__(
        self, preprocessor: TimedHistories, options: Options, run: jl.Run | None = None, scoring: Any = None
    ) -> None:
        super().__init__(preprocessor, options, run, scoring)
        self._counts = jl.Store(run.path / COUNTS) if run and (run.path / COUNTS).is_dir() else None

    @cached_property
    def candidates(self) -> Catalog:
        return self.preprocessor.vocabulary if self.run is None else self.preprocessor.with_new_items()

    def build_model(self) -> NextItemModel:
        vocabulary = self.preprocessor.vocabulary
        candidates = Candidates(
            rows=TableRows.of(self.candidates, vocabulary),
            is_allowed=self.filters.is_allowed,
            new_user_logits=self.new_user_logits,
            own=self.own_items,
            are_fixed=self.run is not None,
        )
        return NextItemModel(self.options, len(vocabulary), len(vocabulary.category_names), candidates)

    def setup(self, splits: Splits, data: Data) -> Setup:
        targets, vocabulary = HistoryRows.of(splits.train), self.preprocessor.vocabulary
        valid = None if splits.valid is None else HistoryRows.of(splits.valid)
        self.study_training_rows(targets, data)
        options = self.options = _filled_in(self.options, targets, len(vocabulary), data.init)
        train = windows(targets, options.max_history)
        counts = count_items(known_rows(targets), vocabulary, earlier_histories(data))
        sizes = {"length": options.max_history, "negatives": options.negatives}
        batches = TrainingBatches(train, vocabulary, whole_column(counts, "count"), **sizes)
        fingerprints = [
            vocabulary.store.fingerprint,
            train.histories.fingerprint,
            valid and valid.histories.fingerprint,
        ]
        setup = replace(
            super().setup(replace(splits, train=train.store), data),
            transform=FitTransform(batches, self._queries(valid) if valid else None),
            defaults=_defaults(len(targets.store), len(train.store), self._batch_size),
            new_rows=new_rows(vocabulary, ["items"]),
            files={HISTORIES: train.histories.store.path, COUNTS: counts.path},
            settings={"data": fingerprints},
        )
        return self.with_records(setup)

    def encoded(self, store: jl.Store | MemoryStore) -> Encoded:
        rows = HistoryRows.of(store)
        top = None if rows.from_log else self.scoring.top
        if rows.from_log and not store.metadata.get("are_targets"):
            rows = TargetHoldOut.to_score(rows, "the log")

        def entries(batch: pa.RecordBatch) -> np.ndarray:
            """What each row costs: its items, the pairs of those that attend to one another, and its list."""
            lengths = batch["position"].to_numpy().astype(np.int64)
            pairs = np.minimum(lengths, self.options.max_history or 0) ** 2
            return lengths + pairs // _PAIRS_IN_AN_ENTRY + min(top or 0, len(self.candidates))

        return Encoded(
            rows.store,
            self._queries(rows, top),
            copied=copied_columns(rows),
            unknown=self.unknown_in(rows, store.metadata),
            batch_size=self._batch_size,
            entries=entries,
        )

    def evaluate(self, scorer: Scorer, encoded: Encoded) -> dict[str, Any]:
        ranks, count, top = scorer.outputs(encoded)["rank"].numpy(), len(encoded.store), self.scoring.top
        if missed := int((ranks == 0).sum()):
            causes = ["unknown items", *(["left out by --allow"] if self.scoring.allow is not None else [])]
            causes += [] if self.filters.keep_seen else ["in their history (to rank those too, pass --keep-seen)"]
            say(f"{missed:,} of {count:,} targets count as misses: they are {', or '.join(causes)}")
        of_baselines = {}
        if self._counts is None:
            say("the baselines are not scored: they need the run, or an export that was made with --with-histories")
        else:
            of_baselines = Baselines(self._counts, self.filters).ranks(map(encoded.batch, encoded.batches(256)))
        return {"rows": count} | compared(ranks, of_baselines, top, encoded._groups())

    def scores_before(self, scorer: Scorer, paths: Sequence[str]) -> dict[str, Any]:
        ranks = scorer.outputs(scorer.encode(paths, labelled=True))["rank"]
        return {"rows": len(ranks)} | metrics(ranks)

    def predictions(self, scorer: Scorer, encoded: Encoded) -> Iterator[dict[str, Any]]:
        start = 1
        for batch, found in scorer.stream(encoded):
            is_item = (items := found["item"].numpy()) >= 0
            best, scores = Lists(items[is_item], is_item.sum(1)), found["score"].numpy()[is_item]
            yield top_columns(batch, encoded.copied or (), start, best, scores, self.candidates)
            start += len(batch)

    def rank_scores(self, scorer: Scorer, context: dict[Any, Any], candidates: Any) -> tuple[np.ndarray, Any]:
        """The logits that `predict` gives, also for seen items. An item that the model does not know comes last."""
        encoded, ids = scorer.encode(context), item_ids(as_files(candidates), self.candidates, self.options)
        row, numbers = encoded._all_rows(), self.candidates.find(keys := hash_text(ids))
        queries = self._queries(HistoryRows.of(encoded.store), EVERY)
        no_items = Lists.empty(1).to_ragged()
        every = scorer.outputs(replace(encoded, transform=lambda batch, ctx: queries(batch) | {"seen": no_items}))
        scores = np.where(numbers >= 0, every["score"][0].numpy()[numbers], MASKED_LOGIT)
        names = candidates.column_names if isinstance(candidates, pa.Table) else list(candidates[0])
        name = next(filter(ITEM.is_usual, names), self.options.item_column or names[0])
        unknown = {name: float(np.mean(numbers < 0))}
        return np.where(self.filters.admits(keys, row), scores, -np.inf), lambda: {**encoded.unknown(), **unknown}

    @property
    def _batch_size(self) -> int:
        assert self.options.max_history is not None  # `setup` has filled it in
        return min(1024, _ENTRIES_AT_ONCE // self.options.max_history + 1)

    def _queries(self, rows: HistoryRows, top: int | None = None) -> Queries:
        return Queries(rows, self.preprocessor.vocabulary, self.filters, self.options.max_history or 0, top)


def _filled_in(options: Options, targets: HistoryRows, items: int, init: jl.Run | None) -> Any:
    """Fill in the options that are None: from the data or, where the weights depend on them, from `--init`'s run."""
    lengths = training_ends(targets) - 1
    chosen: dict[str, Any] = {
        "dim": 128 if items <= 50_000 else 64,
        "max_history": min(200, int(np.percentile(lengths[lengths > 0], 99)) + 1),
        "temperature": round(1 / max(9, math.log(items)), 2),
    }
    if init is not None:
        if init.settings["recipe"] != "sasrec":
            raise jl.JaglineError(f"--init takes a run of sasrec, and {init.url or init.path} is not one")
        chosen = {name: init.settings["options"][name] for name in chosen}
    chosen["negatives"] = 0 if items <= 10_000 else 4096
    chosen = {name: value for name, value in chosen.items() if getattr(options, name) is None}
    if chosen:
        say("chose " + " ".join(f"--{name.replace('_', '-')} {value}" for name, value in chosen.items()))
    return replace(options, **chosen)


def _defaults(targets: int, rows: int, valid_batch_size: int) -> Training:
    """A step has about 4 * sqrt(targets) targets. A run has 20 to 100 epochs, as near to 2,000 steps as that allows."""
    steps_per_epoch = targets / min(4 * math.sqrt(targets), 16_384)
    batch_size = math.ceil(rows / steps_per_epoch)
    return Training(
        optimizer="adam",
        # With a few long histories a step, the full rate leaves the model at ranking by popularity.
        lr=round(0.004 * math.sqrt(min(max(batch_size, 12), 200) / 200), 4),
        schedule="linear",
        warmup=0.03,
        batch_size=batch_size,
        epochs=min(100, max(20, round(2000 / steps_per_epoch))),
        valid_every_epochs=2,
        valid_batch_size=valid_batch_size,
        patience=5,
    )
