"""What the tasks that recommend from a history share: repeats, popularity for new users, and the filters."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

import jagline as jl
from jagline.features._learnt import RowKeys
from jagline.formats._roles import is_position
from jagline.interactions._catalog import Catalog, open_store
from jagline.interactions._chain import events_of
from jagline.interactions._examples import unknown_shares
from jagline.interactions._filters import Filters, read_allowed
from jagline.interactions._histories import HISTORIES, Histories, HistoryRows
from jagline.interactions._lists import Lists
from jagline.interactions._popularity import POPULARITY, OwnItems, Popularity, Repeats
from jagline.interactions._split import NEW, known_rows
from jagline.loading._derived import derived
from jagline.pipeline._sketch import sample_of_events
from jagline.pipeline._task import Encoded, OptionsT
from jagline.recipes import Data, Setup, Task
from jagline.recipes._histories import Interactions
from jagline.recipes._stores import whole_column
from jagline.util._messages import say

TOP_SCHEMA = {"row": pa.int64(), "rank": pa.int64(), "item": pa.string(), "score": pa.float64()}
InteractionsT = TypeVar("InteractionsT", bound=Interactions)


class RecommendingTask(Task[InteractionsT, OptionsT]):
    """Its `setup` calls `study_training_rows` first, and passes its result through `with_records`.

    Attributes:
        popularity: None for a run up to jagline 0.2, whose model makes a new user's list too.
    """

    _answer_columns, _reads_any_store = (), True

    def __init__(
        self, preprocessor: InteractionsT, options: OptionsT, run: jl.Run | None = None, scoring: Any = None
    ) -> None:
        super().__init__(preprocessor, options, run, scoring)
        self.repeats, self.own_items = Repeats.recorded_in(run) if run else Repeats(), OwnItems()
        self.popularity: Popularity | None = None
        self._files: dict[str, Path] = {}
        if run:
            self._read_popularity(run.path / POPULARITY)
        self._listed = None
        if scoring is not None and scoring.allow is not None:
            self._listed = read_allowed(scoring.allow, self.candidates, preprocessor._training_inputs)

    @cached_property
    def candidates(self) -> Catalog:
        """The items that are ranked."""
        return self.preprocessor.vocabulary

    @cached_property
    def filters(self) -> Filters:
        given = self.scoring and self.scoring.keep_seen
        return Filters(self.candidates, self._listed, keep_seen=self.repeats.keep_seen if given is None else given)

    @cached_property
    def new_user_logits(self) -> np.ndarray | None:
        return None if self.popularity is None else self.popularity.logits(len(self.candidates))

    def study_training_rows(self, train: HistoryRows, data: Data) -> None:
        """Settle the options, and count the items. Each run of a chain decides anew, from all of the chain's rows."""
        options, vocabulary = options_to_keep(self.options, train.store, data.resumed), self.preprocessor.vocabulary
        if data.init and (new := int((vocabulary.find(train.histories.catalog.keys) < 0).sum())):
            say(f"{new:,} items are new to the run of --init, and count as unknown")
        earlier = data.resumed or data.continued
        recorded = Repeats.recorded_in(earlier) if earlier else Repeats()
        given = recorded.given if options.keep_seen is None else options.keep_seen
        # Of labelled rows, a chain keeps only the new ones and a few more, so a day that is given again tells nothing.
        is_repeated = "stage" in train.store.schema and not (train.column("stage") == NEW).any()
        kept = earlier if data.resumed or is_repeated else None
        self.repeats = replace(recorded, given=given) if kept else Repeats.measure(known_rows(train), given)
        self.options = replace(options, keep_seen=self.repeats.keep_seen)
        if kept:
            self._read_popularity(kept.path / POPULARITY)
            return
        say(describe_repeats(self.repeats))

        histories, before = train.histories, earlier_histories(data)

        def batches() -> list[pa.RecordBatch]:
            columns = asdict(Popularity.count(train, vocabulary, before))
            if self.repeats.weight:  # this enters the scores of held-out items, so it must not count them
                columns["demand"] = Popularity.count(known_rows(train), vocabulary, before, held_out=False).lately
            return [pa.record_batch(columns)]

        key = [vocabulary.store.fingerprint, histories.fingerprint, before and before.fingerprint, self.repeats.weight]
        self._read_popularity(derived(train.store, "the popularity of its items", batches, key).path)

    def _read_popularity(self, path: Path) -> None:
        if not path.is_dir():
            return
        self.popularity, self._files = Popularity.stored_in(store := open_store(path)), {POPULARITY: path}
        if self.repeats.weight:
            self.own_items = OwnItems(self.repeats.weight, np.pad(whole_column(store, "demand"), 1).astype(np.float32))

    def unknown_in(self, rows: HistoryRows, metadata: Mapping[str, Any]) -> Callable[[], dict[str, float]]:
        """Say what the model does not know in these rows, and return `Encoded.unknown`. `metadata` is from packing."""
        is_unknown = self.preprocessor.vocabulary.find(rows.histories.catalog.keys) < 0
        if unknown := int(is_unknown.sum()):
            say(f"unknown items: {unknown:,}; they are scored by their categories, if the rows or --items give any")
        if users := metadata.get("unknown_users"):
            say(f"rows with an unknown user: {users:,}; their history is empty")
        return lambda: unknown_shares(rows, is_unknown, metadata)

    def learnt_share(self, encoded: Encoded) -> float:
        chain = self.preprocessor.chain  # which an export without histories lacks
        return chain.learnt_share(HistoryRows.of(encoded.store)) if chain else 0.0

    def _learnt_keys(self) -> list[RowKeys]:
        return [sample_of_events(chain.learnt_events())] if (chain := self.preprocessor.chain) else []

    def _keys_of(self, encoded: Encoded) -> RowKeys:
        return sample_of_events(events_of(HistoryRows.of(encoded.store)))

    def with_records(self, setup: Setup) -> Setup:
        """The setup, with what scoring will read from the run."""
        settings = {**setup.settings, "repeats": asdict(self.repeats)}
        return replace(setup, files={**setup.files, **self._files}, settings=settings)


def top_columns(
    rows: pa.RecordBatch, copied: Iterable[str], start: int, best: Lists, scores: np.ndarray, catalog: Catalog
) -> dict[str, Any]:
    """What `predict` writes for a batch whose first row has the number `start`. `best` has numbers in `catalog`."""
    owners = best.row_ids
    return {
        "row": start + owners,
        **{name: rows[name].take(owners) for name in copied},
        "rank": best.positions + 1,
        "item": catalog.ids.take(best.values),
        "score": scores.astype(np.float64),
    }


def earlier_histories(data: Data) -> Histories | None:
    """Those of the run that this one continues."""
    path = data.continued and data.continued.path / HISTORIES
    return Histories.open(path) if path and path.is_dir() else None


def options_to_keep(options: Any, train: jl.Store, resumed: jl.Run | None) -> Any:
    """So that the run reads later files as its training rows were read, also when those were packed beforehand.

    A position in a table with a header becomes that column's name, since another table may have another order.
    """
    packed = dict(train.metadata.get("options", {}))
    if resumed:  # an earlier release did not take this one from a store
        packed["min_rating"] = resumed.settings["options"].get("min_rating")
    given = {name: getattr(options, name) for name in packed}
    left_open = [
        name for name in packed if given[name] is None or (name.endswith("_column") and is_position(given[name]))
    ]
    return replace(options, **{name: packed[name] for name in left_open})


def describe_repeats(repeats: Repeats) -> str:
    found = f"{repeats.share:.1%} of the interactions repeat an item of their user's"
    effect = "seen items may be recommended" if repeats.keep_seen else "seen items are not recommended"
    if repeats.given is not None:
        return f"{found}; {effect}, as --keep-seen{'' if repeats.given else '=false'} says"
    return f"{found}, so {effect}; --keep-seen{'=false' if repeats.keep_seen else ''} changes that"
