"""`Interactions`: the preprocessor, which learns the items and their categories."""

from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import jagline as jl
from jagline.formats import input_files
from jagline.recipes import Data, Dependencies, MemoryStore, Preprocessor, Source, say
from jagline.recipes._interactions._catalog import Catalog, stamp
from jagline.recipes._interactions._columns import is_position
from jagline.recipes._interactions._histories import HISTORIES, ITEMS, Histories, Rows
from jagline.recipes._interactions._in_memory import listed_items, rows_in_memory
from jagline.recipes._interactions._options import Inputs
from jagline.recipes._interactions._packing import APPLIED_IN_PACKING, write_rows
from jagline.recipes._interactions._reading import Reading

VOCABULARY = "vocabulary"  # the folder in a run


class Interactions(Preprocessor):
    """Each store lists its own items, so any run can score it; `TableRows` finds them in the `vocabulary`.

    A recipe's options must extend `Inputs`, and its scoring options `ScoringInputs`. A run that keeps its training
    histories in the folder `HISTORIES` knows its users.
    """

    def __init__(self, vocabulary: Catalog, run: "jl.Run | None" = None, items: Path | None = None) -> None:
        self.vocabulary, self._run, self._items = vocabulary, run, items

    @classmethod
    def fit_and_write(cls, source: Source, out: Path, metadata: Mapping[str, Any]) -> tuple[Self, jl.Store]:
        store = _write(Reading(source=source, inputs=Inputs.of(source.options)), out, metadata)
        return cls.load(store, source.options), store

    @classmethod
    def load(cls, owner: "jl.Store | jl.Run", options: Any) -> Self:
        if isinstance(owner, jl.Store):
            return cls(Rows.of(owner).histories.catalog)
        return cls(Catalog.open(owner.path / VOCABULARY), owner, options.items)

    @classmethod
    def inherit(cls, data: Data, source: Source) -> Self | None:
        """Several stores, or one with `--items`, have a new vocabulary."""
        if data.init is None and (len(source.stores) != 1 or source.options.items is not None):
            return None
        return super().inherit(data, source)

    def save(self, folder: Path) -> None:
        if not (folder / HISTORIES / ITEMS).exists():  # a store has its items there
            jl.write(folder / VOCABULARY, self.vocabulary.store, metadata=stamp())

    @property
    def fingerprint(self) -> str:
        return self.vocabulary.store.fingerprint

    def write(self, source: Source, out: Path, metadata: Mapping[str, Any]) -> jl.Store:
        return _write(self._reading(source), out, metadata)

    def in_memory(self, source: Source) -> MemoryStore:
        return rows_in_memory(self._reading(source), self._listed_items)

    def reuse(self, source: Source) -> jl.Store | None:
        """A log that is scored is packed again, so that its negatives are drawn from the vocabulary too."""
        store, *others = source.stores
        if others or source.options.items is not None or (Rows.of(store).from_log and not source.training):
            return None
        _say_what_stores_ignore(source)
        return store

    @classmethod
    def depends_on(cls, source: Source) -> Dependencies:
        return _dependencies(Reading(source=source, inputs=Inputs.of(source.options)))

    def encoding_depends_on(self, source: Source) -> Dependencies:
        return _dependencies(self._reading(source))

    def describe(self, store: jl.Store) -> str:
        rows = Rows.of(store)
        count, histories, catalog = len(store), len(rows.histories.store), rows.histories.catalog
        held = f"{count:,} interactions of {histories:,} users"
        if not rows.from_log:
            held = f"{count:,} labelled rows over {histories:,} histories"
        return f"{held}, with {len(catalog):,} items and {len(catalog.category_names):,} categories"

    def _reading(self, source: Source) -> Reading:
        options = source.options
        if not source.scoring:
            return Reading(source=source, inputs=Inputs.of(options), like=None if source.training else self.vocabulary)
        inputs = replace(
            self._training_inputs, items=options.items, format=options.format, skip_bad_rows=options.skip_bad_rows
        )
        if options.padding is not None:
            inputs = replace(inputs, padding=options.padding)
        users = None if source.labelled else self._users
        return Reading(source=source, inputs=inputs, like=self.vocabulary, users=users)

    @cached_property
    def _training_inputs(self) -> Inputs:
        assert self._run is not None
        options = self._run.settings["options"]
        return Inputs(**{field.name: options[field.name] for field in fields(Inputs) if field.name in options})

    @cached_property
    def _users(self) -> Histories | None:
        assert self._run is not None
        return Histories.open(path) if (path := self._run.path / HISTORIES).is_dir() else None

    @cached_property
    def _listed_items(self) -> Catalog | None:
        """Read once, for all the rows in memory that are to come."""
        return None if self._items is None else listed_items(replace(self._training_inputs, items=self._items))


def options_to_keep(options: Any, train: jl.Store) -> Any:
    """For `Setup.options`, so that the run reads files to score as its training rows were read.

    A position in a table with a header becomes that column's name, since another table may have another order.
    """
    packed = train.metadata.get("options", {})
    given = {name: getattr(options, name) for name in packed}
    left_open = [
        name for name in packed if given[name] is None or (name.endswith("_column") and is_position(given[name]))
    ]
    return replace(options, **{name: packed[name] for name in left_open if name not in ("min_rating", "ties")})


def _write(reading: Reading, out: Path, metadata: Mapping[str, Any]) -> jl.Store:
    _say_what_stores_ignore(reading.source)
    return write_rows(reading, out, metadata)


def _say_what_stores_ignore(source: Source) -> None:
    for name in APPLIED_IN_PACKING:
        given = getattr(source.options, name, getattr(Inputs, name))
        if given != getattr(Inputs, name) and any(
            store.metadata.get("options", {}).get(name) != given for store in source.stores
        ):
            say(f"--{name.replace('_', '-')} has no effect on a store; give it when {source.name} is packed")


def _dependencies(reading: Reading) -> Dependencies:
    items = reading.inputs.items
    settings = {
        "inputs": asdict(replace(reading.inputs, items=None)),
        "item files": items and len(list(input_files(items))),
        "purpose": reading.purpose,
        "users": reading.users and reading.users.fingerprint,
    }
    return Dependencies([items] if items else [], settings)
