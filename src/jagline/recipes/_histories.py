"""The preprocessor of the recipes that learn from histories. It learns the items and their categories."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

import jagline as jl
from jagline.formats import input_files
from jagline.formats._roles import CATEGORY
from jagline.interactions._catalog import UNKNOWN, Catalog, Forgetting, TableRows, write_grown
from jagline.interactions._chain import ROWS, LabelledChain, LogChain, fingerprint_of
from jagline.interactions._histories import HISTORIES, ITEMS, Histories, HistoryRows
from jagline.interactions._layouts import without_positions
from jagline.interactions._options import LogOptions
from jagline.interactions._packing import APPLIED_IN_PACKING, dict_encoder, listed_items, rows_in_memory, write_rows
from jagline.interactions._reading import Reading
from jagline.interactions._shifts import shifts_of
from jagline.interactions._split import SPLIT, Split
from jagline.loading._memory_store import MemoryStore
from jagline.pipeline._preprocessor import Dependencies
from jagline.recipes import Preprocessor, Source
from jagline.store._store import copy_store
from jagline.util._files import scratch_folder
from jagline.util._messages import say

VOCABULARY = "vocabulary"  # the folder in a run
_TRAINING_ITEMS = "items"  # in an export that leaves the histories out: their catalog, for its categories
EXPORT_STEPS = [
    "preprocessing/vocabulary/shard-*.arrow are Arrow IPC files with each item's id and categories. An item's row is "
    "its place there, counted from 1. A row with an empty id is free. Every other item has row 0.",
    "A category's row is its place among all the names in those files, sorted by their UTF-8 bytes, counted from 0. "
    "If the manifest beside them has category_names in its metadata, it is its place in that list. Other names are "
    "left out. An item that is given no known category has those in the vocabulary.",
    "If padding is not null, leave that id out of each history.",
]


class Interactions(Preprocessor):
    """Packs interactions. Each store lists its own items, which `TableRows` finds in the `vocabulary` of any run.

    A recipe's options must extend `LogOptions`, and its scoring options `LogScoring`. A run that keeps its training
    histories in the folder `HISTORIES` knows its users.
    """

    next_item = False  # as `Reading` takes it
    has_categories = True  # whether `--items` lists categories for the log, and is not a table of the recipe's own

    def __init__(self, vocabulary: Catalog, run: "jl.Run | None" = None, items: Path | None = None) -> None:
        self.vocabulary, self._run, self._items = vocabulary, run, items if self.has_categories else None
        # All are opened now, since a run or an export may be replaced while it is served.
        self._users = Histories.open(path) if run and (path := run.path / HISTORIES).is_dir() else None
        self._training_items = self._users.catalog if self._users else None
        if run and (path := run.path / _TRAINING_ITEMS).is_dir():
            self._training_items = Catalog.open(path)
        for part in filter(None, (vocabulary, self._users, self._training_items)) if run else ():
            part.store._mapped.hold()  # type: ignore[attr-defined]

    @classmethod
    def fit_and_write(cls, source: Source, out: Path, metadata: Mapping[str, Any]) -> tuple[Self, jl.Store]:
        store = _write(cls._first_reading(source), out, metadata)
        return cls.load(store, source.options), store

    def grow_and_write(
        self, source: Source, out: Path, metadata: Mapping[str, Any], forget_after: int
    ) -> tuple[Self, jl.Store]:
        spellings = self.vocabulary.spellings  # an earlier release's spellings give way to today's
        reading = replace(self._first_reading(source), spellings=None if spellings.has_older_ids else spellings)
        earlier, changes = self.chain, {}
        with _packed_alone(replace(reading, continues=isinstance(earlier, LogChain)), out, metadata) as day:
            if earlier is not None and day.from_log != isinstance(earlier, LogChain):
                say("one of the two runs has a log and the other labelled rows, so only the model is carried over")
                earlier = None
            if earlier is not None:
                changes = shifts_of(day, earlier, reading.inputs)
            shares, path = changes.pop("shares", None), day.store.path.with_name(VOCABULARY)
            is_repeated = forget_after and earlier and earlier.holds(day)  # so no day has passed
            forget = Forgetting(forget_after, step=0 if is_repeated else 1)
            vocabulary = write_grown(self.vocabulary, day.histories.catalog, forget, path, **changes)
            if earlier is None:
                copy_store(day.store.path, out)
            else:
                earlier.write_with(day, vocabulary, forget, out, shares=shares)
            path.rename(out / VOCABULARY)
        return type(self)(Catalog.open(out / VOCABULARY)), jl.Store(out)

    @cached_property
    def chain(self) -> LogChain | LabelledChain | None:
        """What the run holds of the events that it and the runs before it were given."""
        if (run := self._run) and self._users:
            has_ratings = self._training_inputs.min_rating is not None
            return LogChain(self._users, Split.of_run(run, self._users), has_ratings=has_ratings)
        if run and (run.path / ROWS).is_dir():
            return LabelledChain(rows := HistoryRows.of(jl.Store(run.path / ROWS)), Split.of_run(run, rows.histories))
        return None

    @cached_property
    def changes(self) -> dict[str, Any]:
        return dict(self.vocabulary.store.metadata.get("changes", {}))

    @property
    def cache_key(self) -> Any:
        chain = self.chain
        return [
            self.fingerprint,
            self.vocabulary.store.metadata,
            chain and [chain.fingerprint, chain.metadata, asdict(chain.split)],
        ]

    @classmethod
    def load(cls, owner: "jl.Store | jl.Run", options: Any) -> Self:
        if isinstance(owner, jl.Store):
            grown = owner.path / VOCABULARY
            return cls(Catalog.open(grown) if grown.is_dir() else HistoryRows.of(owner).histories.catalog)
        return cls(Catalog.open(owner.path / VOCABULARY), owner, options.items)

    @classmethod
    def inherit(cls, source: Source, like: jl.Store | jl.Run | None, resumed: jl.Run | None) -> Self | None:
        """Several stores, or one store with `--items`, get a new vocabulary."""
        if resumed is not None and not source.stores:
            earlier = cls.load(resumed, source.options)
            if earlier.vocabulary.spellings.has_older_ids or earlier._is_older:  # to read its rows as it did
                return earlier
        if like is None and (len(source.stores) != 1 or source.options.items is not None):
            return None
        inherited = super().inherit(source, like, resumed)
        return inherited and cls(inherited.vocabulary)  # without the histories of that run

    def save(self, folder: Path) -> None:
        if not (folder / HISTORIES / ITEMS).exists():  # a store has its items there
            jl.write(folder / VOCABULARY, self.vocabulary.store, metadata=self.vocabulary.store.metadata)

    @property
    def fingerprint(self) -> str:
        return self.vocabulary.store.fingerprint

    def write(self, source: Source, out: Path, metadata: Mapping[str, Any]) -> jl.Store:
        if (own := self._resumed_chain(source)) is None:
            return _write(self._reading(source), out, metadata)
        with _packed_alone(replace(self._reading(source), continues=isinstance(own, LogChain)), out, metadata) as day:
            if fingerprint_of(day) == own.metadata["day"]:
                own.write_again(day, out)
            else:  # `fit` refuses to resume on other rows
                copy_store(day.store.path, out)
        return jl.Store(out)

    def _resumed_chain(self, source: Source) -> LogChain | LabelledChain | None:
        """A continued run that is resumed holds its own training rows, so the run before it may be gone."""
        return self.chain if source.purpose == "train" and self.chain and "day" in self.chain.metadata else None

    def in_memory(self, source: Source) -> MemoryStore:
        return rows_in_memory(self._reading(source), self._listed_items)

    def _dict_encoder(self, keys: frozenset[Any], source: Source) -> Callable[..., MemoryStore | None]:
        return dict_encoder(self._reading(source), self._listed_items, keys)

    def reuse(self, source: Source) -> jl.Store | None:
        """A log that is scored is packed again, so that its negatives are drawn from the vocabulary too."""
        store, *others = source.stores
        if store.metadata.get("are_targets") and source.purpose == "evaluate" and not others:  # a hold-out made it
            return store
        if self._resumed_chain(source):
            return None
        if others or source.options.items is not None or (HistoryRows.of(store).from_log and source.purpose != "train"):
            return None
        _say_what_stores_ignore(source)
        return store

    @classmethod
    def depends_on(cls, source: Source, fitted: Self | None) -> Dependencies:
        if fitted is None:
            return _dependencies(cls._first_reading(source))
        return _dependencies(fitted._reading(source), fitted._resumed_chain(source) and fitted.cache_key)

    def describe(self, store: jl.Store) -> str:
        rows = HistoryRows.of(store)
        count, histories, catalog = len(store), len(rows.histories.store), rows.histories.catalog
        held = f"{count:,} interactions of {histories:,} users"
        if not rows.from_log:
            held = f"{count:,} labelled rows over {histories:,} histories"
        return f"{held}, with {len(catalog):,} items and {len(catalog.category_names):,} categories"

    @classmethod
    def _first_reading(cls, source: Source) -> Reading:
        inputs = replace(LogOptions.of(source.options), items=source.options.items if cls.has_categories else None)
        return Reading(source=source, inputs=inputs, next_item=cls.next_item)

    def _reading(self, source: Source) -> Reading:
        options, spellings = source.options, self.vocabulary.spellings
        if not source.scoring:
            return replace(
                self._first_reading(source),
                spellings=spellings,
                like=None if source.purpose == "train" else self.vocabulary,
                is_older=self._is_older,
            )
        inputs, items = self._training_inputs, options.items if self.has_categories else None
        if inputs.items and not items:  # a position of the categories was in that file
            inputs = without_positions(inputs, [CATEGORY])
        inputs = replace(
            inputs,
            items=items,
            format=options.format,
            skip_bad_rows=options.skip_bad_rows,
            padding=options.padding or inputs.padding,
            user_rows=options.user_rows or inputs.user_rows,
        )
        reading = Reading(
            source=source, inputs=inputs, spellings=spellings, like=self.vocabulary, next_item=self.next_item
        )
        return reading if source.labelled else replace(reading, users=self._users, training_items=self._training_items)

    @property
    def _is_older(self) -> bool:
        """Whether the run's histories are from before splits were recorded. A resume must make the same ones."""
        return self._run is not None and self._users is not None and SPLIT not in self._run.settings["setup"]

    def _leave_users_out(self, folder: Path) -> None:
        if self._users is not None:
            shutil.copytree(self._users.catalog.store.path, folder / _TRAINING_ITEMS, copy_function=shutil.copyfile)

    @cached_property
    def _training_inputs(self) -> LogOptions:
        assert self._run is not None
        options = self._run.settings["options"]
        return LogOptions(**{field.name: options[field.name] for field in fields(LogOptions) if field.name in options})

    @cached_property
    def _listed_items(self) -> Catalog | None:
        """The catalog of `--items`, read once for all later requests."""
        if self._items is None:
            return None
        return listed_items(replace(self._training_inputs, items=self._items), self.vocabulary.spellings)


class TimedHistories(Interactions):
    """The preprocessor of a recipe that predicts the next item."""

    next_item = True

    def with_new_items(self) -> Catalog:
        """The vocabulary, and then the other items of `--items` that have a category which it knows."""
        if (listed := self._listed_items) is None:
            return self.vocabulary
        found = TableRows.of(listed, self.vocabulary)
        new = (found.items == UNKNOWN) & (found.categories.lengths > 0)
        if new.any():
            say(f"{new.sum():,} items of --items are new to the run, and are ranked by their categories")
        return Catalog.of(
            pa.concat_tables([self.vocabulary.table, listed.table.filter(new)]), self.vocabulary.spellings
        )


def _write(reading: Reading, out: Path, metadata: Mapping[str, Any]) -> jl.Store:
    _say_what_stores_ignore(reading.source)
    return write_rows(reading, out, metadata)


@contextmanager
def _packed_alone(reading: Reading, out: Path, metadata: Mapping[str, Any]) -> Iterator[HistoryRows]:
    """A continued run's own files, in a scratch folder beside `out`."""
    with scratch_folder(out.parent, f"pack {reading.source.name} in {out.parent}") as scratch:
        yield HistoryRows.of(_write(reading, scratch / "day", metadata))


def _say_what_stores_ignore(source: Source) -> None:
    for name in APPLIED_IN_PACKING:
        given = getattr(source.options, name, getattr(LogOptions, name))
        if given != getattr(LogOptions, name) and any(
            store.metadata.get("options", {}).get(name) != given for store in source.stores
        ):
            say(f"--{name.replace('_', '-')} has no effect on a store; give it when {source.name} is packed")


def _dependencies(reading: Reading, chain: Any = None) -> Dependencies:
    items = reading.inputs.items
    settings = {
        "inputs": asdict(replace(reading.inputs, items=None)),
        "item files": items and len(list(input_files(items))),
        "purpose": reading.purpose,
        "run": [reading.is_older, chain],
        "users": reading.users and reading.users.fingerprint,
        "training items": reading.training_items and reading.training_items.store.fingerprint,
    }
    return Dependencies([items] if items else [], settings)


def generate_sequences(folder: Path, options: object, rows: int | None) -> list[Path]:
    """For `bench`: sequences of 5 to 50 items of 10,000, the first of which are the most popular."""
    generator = np.random.default_rng(0)
    lengths = generator.integers(5, 51, max(1, (rows or 100_000) // 25))
    histories = ((10_000 ** generator.random(length)).astype(int) for length in lengths)
    path = folder / "sequences.txt"
    path.write_text("".join(f"u{user} {' '.join(map(str, items))}\n" for user, items in enumerate(histories)))
    return [path]
