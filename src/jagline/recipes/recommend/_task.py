"""The task: a funnel for the candidates, and `ctr`'s task for their order. Scoring an export needs no torch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

import jagline as jl
from jagline.features._timestamps import shown_moment
from jagline.formats._keys import hash_text
from jagline.formats._roles import ITEM, USER
from jagline.interactions._attributes import Attributes
from jagline.interactions._examples import has_text
from jagline.interactions._filters import as_files, item_ids, read_allowed
from jagline.interactions._histories import HISTORIES, HistoryRows
from jagline.interactions._lists import Lists
from jagline.interactions._windows import Events, Window, users_of, without_strays
from jagline.loading._derived import cached_for, derived
from jagline.loading._memory_store import MemoryStore
from jagline.pipeline._scorer import Scorer
from jagline.pipeline._task import Encoded, as_arrays
from jagline.recipes import Data, FeaturePreprocessor, OnnxForm, Setup, Splits, Task, ctr
from jagline.recipes._histories import VOCABULARY
from jagline.recipes._recommending import TOP_SCHEMA, top_columns
from jagline.recipes.ctr._task import ClickForm, ClickTask
from jagline.recipes.recommend._evaluation import ORDER, RANKER, funnel_scores, read_order
from jagline.recipes.recommend._funnel import Candidates, Funnel
from jagline.recipes.recommend._inputs import SERVED, TABLES, WINDOW, LogAndRequests, as_ctr_run
from jagline.recipes.recommend._options import Options
from jagline.recipes.recommend._sources import Snapshot
from jagline.util._durations import seconds_in
from jagline.util._messages import say

_ROWS_AT_ONCE = 4096
_MOST_LATE = 0.05  # of the events in a file of later ones


@dataclass(frozen=True, kw_only=True)
class Requests(Encoded):
    """A row for each user. The model's batches are their candidates."""

    task: "RecommendTask"
    funnel: Funnel
    learnt_share: float = 0.0
    arrays: Any = as_arrays

    def batches(self, *sizes: Any, **how: Any) -> Iterator[pa.RecordBatch]:
        parts = self.funnel.in_parts(self.store.batches())
        return (self.task.for_ranker(found)._all_rows() for _, found in parts if len(found.pairs.rows))

    def _all_rows(self) -> pa.RecordBatch:
        return pa.concat_batches(list(self.batches()))


class RecommendTask(Task[LogAndRequests, Options]):
    """A run keeps the snapshot that it serves. That of an earlier window is learnt again from its histories.

    Attributes:
        order: What orders the candidates: the ranker, or the source that it did not beat on validation.
        tables_id: Identifies the two tables in the cache. None if scoring was given newer ones.
    """

    schema = pa.schema({"row": pa.int64(), "user": pa.string()} | TOP_SCHEMA)
    _answer_columns, _reads_any_store = ("group", "relevant"), True
    _rival: "RecommendTask | None" = None  # in `compare`, the other model's task, which must score the same events

    def __init__(
        self, preprocessor: LogAndRequests, options: Options, run: jl.Run | None = None, scoring: Any = None
    ) -> None:
        super().__init__(preprocessor, options, run, scoring)
        self.users, self.items, self._listed = preprocessor.user_table, Attributes(), None
        self.tables_id: Any = None
        if run is None:
            return
        view, self.record = as_ctr_run(run), run.settings["setup"]
        ranking = ctr.recipe.Options(**view.settings["options"])
        self.ranker = ClickTask(FeaturePreprocessor.load(view, None), ranking, view, ctr.recipe.Scoring())
        self.items, self.order = (
            Attributes.load(run.path / TABLES / "items"),
            read_order(run, scoring.checkpoint)["order"],
        )
        inputs = replace(preprocessor._training_inputs, skip_bad_rows=scoring.skip_bad_rows)
        how = inputs, preprocessor.vocabulary.spellings
        self.tables_id = self.record["tables"] if scoring.users is scoring.items is None else None
        if scoring.users is not None:
            self.users = self.users.renewed(scoring.users, USER, *how)
        if scoring.items is not None:
            self.items = self.items.renewed(scoring.items, ITEM, *how)
        snapshot = Snapshot.load(run.path / SERVED, self.users, self.items)
        self.events = Events.of(preprocessor._users).until(snapshot.now) if preprocessor._users else None
        if scoring.users is not None and self.events:
            self.users.report("users", self.events.users)
        if scoring.items is not None and self.items.report("items", snapshot.catalog.keys) and scoring.allow is None:
            say("items that --items lacks can still be recommended; to prevent that, give the table to --allow too")
        if scoring.allow is not None:
            self._listed = read_allowed(scoring.allow, snapshot.all_items, inputs)
        self.served = self._funnel(snapshot, self.events)

    def setup(self, splits: Splits, data: Data) -> Setup:
        from jagline.recipes.recommend._training import setup

        return setup(self, splits, data)

    def build_model(self) -> Any:
        return self.ranker.build_model()

    @property
    def horizon(self) -> float:
        return seconds_in("--horizon", self.options.horizon or "")

    def funnel_of(self, past: Events) -> Funnel:
        """A funnel that knows these events and no others."""
        if self.tables_id is None:
            return self._funnel(Snapshot.learn(past, self.users, self.items, self.horizon), past)
        return self._funnel(Snapshot.load(self.snapshot_folder(past), self.users, self.items), past)

    def snapshot_folder(self, past: Events) -> Path:
        key = {"snapshot": [past.digest, self.tables_id, self.horizon, repr(past.catalog.spellings)]}
        what = f"the sources of candidates as of {shown_moment(past.times.max())}"
        learn = partial(Snapshot.learn, past, self.users, self.items, self.horizon)
        return cached_for(self.preprocessor.vocabulary.store, key, lambda folder: learn().save(folder), what=what)

    def _funnel(self, snapshot: Snapshot, events: Events | None) -> Funnel:
        given = self.scoring and self.scoring.keep_seen
        keep_seen = self.options.keep_seen if given is None else given
        return Funnel(snapshot, events, self._listed, keep_seen=bool(keep_seen))

    def encoded(self, store: Any) -> Requests:
        if "has_history" in store.schema:
            return Requests(store, unknown=partial(self._unknown, store), task=self, funnel=self.served)
        if WINDOW in store.metadata:
            return self.window(self.events, Window(*store.metadata[WINDOW]), store)
        tasks = self, self._rival or self
        horizon = min(each.horizon for each in tasks)
        given = without_strays(Events.of(HistoryRows.of(store).histories), horizon)
        first, last, known = given.times.min(), given.times.max(), self.events
        # Events after the run's are what it is to foresee, even if a few late ones came with them.
        after, start = max(each.served.snapshot.now for each in tasks), self.served.snapshot.now
        if np.mean(given.times <= after) > _MOST_LATE:  # of any other file, the last horizon is scored
            after = start = max(np.nextafter(first, -math.inf), last - horizon)
            if first <= start:
                known = known.joined(given) if known else given
        users = users_of(later := given.between(after, last))
        is_served = known is self.events and start == self.served.snapshot.now
        lists = "the served lists" if is_served else "lists that are built anew"
        say(f"scoring {lists} on the events of {len(users):,} users from {shown_moment(later.times.min())} on")
        if late := is_served * (len(given.times) - len(later.times)):
            say(f"{late:,} events from before that are not scored")
        digest = xxhash.xxh3_64_hexdigest(users.serialize())
        return self.window(known, Window(start, last), derived(store, "the users of a window", lambda: [users], digest))

    def _compare_with(self, other: Any) -> None:
        """An export without histories takes them from the other model, if that has the events up to its own last."""
        self._rival, snapshot = other, self.served.snapshot
        if self.events is None and other.events and other.served.snapshot.now >= snapshot.now:
            past = other.events.until(snapshot.now)
            self.events = past.where(self.served.catalog.find(past.catalog.keys)[past.items.values] >= 0)
            self.served = self._funnel(snapshot, self.events)

    def window(self, events: Any, window: Window, users: jl.Store | MemoryStore) -> Requests:
        """These users, with a funnel that knows the `events` up to the window's start."""
        start, end = window
        if events is None:
            raise jl.JaglineError(
                "this export holds no histories, and the log has no events before the window that is scored. Give the "
                "earlier events too, or export the run again with --with-histories"
            )
        if not len((past := events.until(start)).users):
            raise jl.JaglineError("no event comes before the window that is scored; give later events")
        funnel = self.served if events is self.events and start >= self.served.snapshot.now else self.funnel_of(past)
        learnt, now = np.clip((self.record["learnt_until"] - start) / (end - start), 0, 1), self.served.snapshot.now
        if self._rival and not learnt and now > end + 2 * self.horizon:
            raise jl.JaglineError(
                f"one model serves lists as of {shown_moment(now)}, and the events end at {shown_moment(end)}, so they "
                "cannot judge those lists. Give later events, or correct the times that it was trained on"
            )
        return Requests(users, task=self, funnel=funnel, learnt_share=float(learnt))

    def learnt_share(self, encoded: Any) -> float:
        return encoded.learnt_share

    def _unknown(self, store: jl.Store | MemoryStore) -> dict[str, float]:
        rows = pa.Table.from_batches(store.batches(["group", "has_history", "history"]))
        has_history, shares = rows["has_history"].to_numpy(), {}
        if self.events and not has_history.all():
            is_new = self.events.find(rows["group"].to_numpy().view(np.uint64)) < 0
            shares[self.options.user_column or "user"] = float((is_new & ~has_history).mean())
        if has_history.any():
            histories = Lists.from_arrow(rows["history"].combine_chunks())
            owners = histories.row_ids[self.served.catalog.find(histories.values) < 0]
            shares["history"] = len(np.unique(owners)) / len(rows)
        return shares

    def for_ranker(self, found: Candidates) -> Encoded:
        rows = self.ranker.features._encoder.encode_columns(found.inputs, len(found.pairs.columns))
        return Encoded(MemoryStore(rows), entries=self.ranker.entries, arrays=as_arrays, batch_size=_ROWS_AT_ONCE)

    def scores_of(self, scorer: Scorer, found: Candidates, order: str) -> np.ndarray:
        """Each candidate's score by the ranker, or by one source."""
        if order != RANKER or not len(found.pairs.rows):
            return found.by_source("popular" if order == RANKER else self.served.usable(order))
        scores = self.ranker.decode(scorer._array(self.for_ranker(found)))["score"].astype(np.float64)
        if self.record["ranks_untaken"] or "attributes" not in found.inputs:
            return scores
        # The ranker has hardly seen an item taken for the first time, so such items come last, by their attributes.
        return np.where(np.isnan(found.inputs["item_age"]), -2 - 1 / (1 + found.inputs["attributes"]), scores)

    def evaluate(self, scorer: Scorer, encoded: Any) -> dict[str, Any]:
        return funnel_scores(scorer, encoded, self.order, self.scoring.top)

    def predictions(self, scorer: Scorer, encoded: Any) -> Iterator[dict[str, Any]]:
        start, copied = 1, ["id", "user"] if has_text(encoded.store, "id") else ["user"]
        if isinstance(encoded.store, jl.Store) and (share := encoded.unknown().get(self.options.user_column or "user")):
            say(f"{share:.1%} of the rows name a user who has no events")
        for rows, found in self.served.in_parts(encoded.store.batches(), self.scoring.top):
            places = found.best(scores := self.scores_of(scorer, found, self.order), self.scoring.top)
            best = places.with_values(found.pairs.columns[places.values])
            yield top_columns(rows, copied, start, best, scores[places.values], self.served.catalog)
            start += len(rows)

    def rank_scores(self, scorer: Scorer, context: dict[Any, Any], candidates: Any) -> tuple[np.ndarray, Any]:
        """The scores of `predict`, also for seen items. An item that the model does not know comes last."""
        encoded, funnel = scorer.encode(context), self.served
        row, ids = next(encoded.store.batches()), item_ids(as_files(candidates), funnel.catalog, self.options)
        keys = hash_text(ids)
        numbers, scores = funnel.catalog.find(keys), np.full(len(keys), OnnxForm.LOWEST)
        distinct, copies = np.unique(numbers[numbers >= 0], return_inverse=True)
        scores[numbers >= 0] = self.scores_of(scorer, funnel.candidates(row, only=distinct), self.order)[copies]
        unknown = {self.options.item_column or "item": float(np.mean(numbers < 0))}
        return np.where(funnel.filters.admits(keys, row), scores, -np.inf), lambda: {**encoded.unknown(), **unknown}


class RankerForm(ClickForm):
    """The ONNX model is the ranker. The candidates and their inputs come from `jl.load`."""

    files = (*ClickForm.files, VOCABULARY, TABLES, SERVED, ORDER)  # type: ignore[assignment]
    history_files = (HISTORIES,)
    _ranking, _raw, vectors = None, OnnxForm._raw, OnnxForm.vectors  # type: ignore[assignment]

    def __init__(self, task: RecommendTask) -> None:
        super().__init__(task.ranker)
        first = "A row is one candidate of one user. jagline.load finds the candidates, and makes these rows."
        self.preprocessing = {**self.preprocessing, "steps": [first, *self.preprocessing["steps"]]}
        self.postprocessing = {**self.postprocessing, "order": task.order, "horizon": task.options.horizon}
