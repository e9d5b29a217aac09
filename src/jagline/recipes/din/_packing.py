"""The user's paths as a folder of rows. Raw files are read once, through the cache."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

import jagline as jl
from jagline.formats import BadRows, Chunk, InputFile, cache_folder, cached, input_files
from jagline.recipes import open_stores, say
from jagline.recipes.din._catalog import Catalog, Collector
from jagline.recipes.din._categories import read_categories
from jagline.recipes.din._examples import ExampleReader, Purpose, write_examples
from jagline.recipes.din._histories import HISTORIES, ITEMS, Histories, Rows, share_folder
from jagline.recipes.din._layouts import Kind, check_chosen_columns, recognise
from jagline.recipes.din._logs import EventReader, write_log
from jagline.recipes.din._options import Inputs, Options

VOCABULARY = "vocabulary"  # the folder in a run


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How paths are read.

    Args:
        like: Items to list beside those of the input, so that a log's negatives are drawn from them too.
        users: The histories of the users that rows for prediction may name.
    """

    inputs: Inputs
    purpose: Purpose = "labelled"
    like: Catalog | None = None
    users: Histories | None = None


def packed(paths: Sequence[str], reading: Reading) -> Rows:
    stores = [Rows.open(store.path) for store in open_stores(paths, "din")]
    logs = [rows for rows in stores if rows.from_log]
    if logs and len(logs) < len(stores):
        raise jl.JaglineError(f"{logs[0].store.path} holds a log and other stores hold labelled rows; give one kind")
    if logs and reading.purpose != "labelled":
        raise jl.JaglineError(f"{paths[0]} holds a log; predict takes a table with a history or a user in each row")
    if stores and reading.like is None and reading.inputs.min_rating is not None:
        say("a store keeps no ratings: --min-rating takes effect when it is packed")
    items = reading.inputs.items
    if len(stores) == 1 and items is None and (reading.like is None or not logs):
        return stores[0]
    settings = {
        "recipe": "din",
        "inputs": asdict(replace(reading.inputs, items=None)),
        "items": items and len(list(input_files(items))),
        "purpose": reading.purpose,
        "like": reading.like and reading.like.store.fingerprint,
        "users": reading.users and reading.users.fingerprint,
    }
    build = _Packer(paths, stores, reading).write
    entry = cached([*paths, *([items] if items else [])], settings, build, what=f"din rows of {', '.join(paths)}")
    return Rows.open(entry / "rows")


def pack(paths: Sequence[str], out: Path, options: Options, like: Path | None) -> jl.Store:
    rows = packed(paths, Reading(inputs=options.inputs, like=None if like is None else _catalog_at(like)))
    if rows.store.path.resolve() == out.resolve():
        return rows.store
    say(summary(rows))
    store = jl.write(out, rows.store, metadata=rows.store.metadata, overwrite=True)
    share_folder(rows.histories.store.path, out / HISTORIES)
    return store


def summary(rows: Rows) -> str:
    count, histories, catalog = len(rows.store), len(rows.histories.store), rows.histories.catalog
    held = f"{count:,} interactions of {histories:,} users"
    if not rows.from_log:
        held = f"{count:,} labelled rows over {histories:,} histories"
    return f"{held}, with {len(catalog):,} items and {len(catalog.category_names):,} categories"


def _catalog_at(store_or_run: Path) -> Catalog:
    vocabulary = store_or_run / VOCABULARY
    return Catalog(vocabulary) if vocabulary.is_dir() else Histories(store_or_run / HISTORIES).catalog


class _Packer:
    def __init__(self, paths: Sequence[str], stores: list[Rows], reading: Reading) -> None:
        self._paths, self._stores, self._reading, self._inputs = paths, stores, reading, reading.inputs
        self._named = ", ".join(paths)
        self._collector, self._bad_rows = Collector(), BadRows(skip=reading.inputs.skip_bad_rows)
        self._item_files: list[InputFile] = []
        self._counts: Chunk | None = None

    def write(self, entry: Path) -> None:
        try:
            self._write(entry)
        except OSError as error:
            raise jl.JaglineError(
                f"cannot pack {self._named} in {cache_folder()}: {error.strerror or error}; "
                "set JAGLINE_CACHE to a writable folder with more room"
            ) from error
        self._bad_rows.report()
        (entry / ITEMS).rename(entry / HISTORIES / ITEMS)
        (entry / HISTORIES).rename(entry / "rows" / HISTORIES)

    def _write(self, entry: Path) -> None:
        def write_catalog() -> Catalog:
            return self._write_catalog(entry / ITEMS)

        chunks = iter(()) if self._stores else self._chunks()
        first = next(chunks, None)
        if first is None and not self._stores:
            self._bad_rows.report()
            raise jl.JaglineError(f"{self._named} holds no interactions, sequences or rows with a history")
        chunks = chain([first] if first else [], chunks)
        if self._stores[0].from_log if first is None else self._is_log(first[0]):
            reader = EventReader(self._collector, self._inputs)
            events = chain(
                (some for rows in self._stores for some in reader.from_store(rows.histories)),
                (reader.from_log(chunk) if kind == "log" else reader.from_sequences(chunk) for kind, chunk in chunks),
            )
            write_log(entry / "rows", events, write_catalog)
            if first is not None and first[0] == "log" and not reader.timed:
                say(f"{self._named} has no column of times (see --time-column), so its rows count as oldest first")
            return
        reading = self._reading
        examples = ExampleReader(self._collector, self._inputs, reading.purpose, reading.users, reading.like)
        metadata: dict[str, Any] = {}

        def batches() -> Iterator[pa.RecordBatch]:
            yield from (batch for rows in self._stores for batch in examples.from_store(rows))
            yield from (batch for _, chunk in chunks for batch in examples.from_chunk(chunk))
            metadata["unknown_users"] = examples.unknown_users

        write_examples(entry / "rows", batches(), write_catalog, metadata)

    def _is_log(self, kind: Kind) -> bool:
        return self._reading.purpose == "labelled" and kind != "rows"

    def _chunks(self) -> Iterator[tuple[Kind, Chunk]]:
        """The rows of all data files. Files that describe items, and Paddle's counts, are set aside."""
        is_log = None
        for file in input_files(self._paths):
            kind, read = recognise(file, self._inputs)
            if kind == "items" and self._reading.purpose == "labelled":
                self._item_files.append(file)
            elif kind == "items":
                raise jl.JaglineError(f"{file.name} has neither histories nor users; to give categories, pass --items")
            elif kind == "counts":
                self._counts = next(read())
            elif kind != "empty":
                if is_log not in (None, is_log := self._is_log(kind)):
                    raise jl.JaglineError(f"{file.name}: a log and labelled rows cannot be mixed; give one kind")
                for chunk in read(bad_rows=self._bad_rows):
                    if self._reading.like is None and self._reading.purpose == "labelled":
                        check_chosen_columns(chunk, self._inputs)
                    yield kind, chunk

    def _write_catalog(self, path: Path) -> Catalog:
        collector, like = self._collector, self._reading.like
        if not len(collector) and like is None:
            raise jl.JaglineError(f"{self._named} holds no items")
        if like is not None:
            collector.keys_of(like.ids)
        for file in chain(self._item_files, input_files(self._inputs.items) if self._inputs.items else ()):
            matched = sum(map(collector.describe_known, read_categories(file, self._inputs, self._bad_rows)))
            if not matched and like is None:
                raise jl.JaglineError(f"{file.name} describes none of the items in {self._named}; do their ids differ?")
        catalog = collector.write(path)
        if self._counts is not None and like is None:
            _check_counts(self._counts, catalog)
        return catalog


def _check_counts(config: Chunk, catalog: Catalog) -> None:
    """Paddle numbers items and categories from 0, so a larger id means that config.txt is another data set's."""
    _, items, categories = map(int, config.text("line").to_pylist())
    for row, what, count, names in (
        (1, "item", items, catalog.ids),
        (2, "category", categories, catalog.category_names),
    ):
        numbers = names.filter(pc.match_substring_regex(names, "^[0-9]{1,18}$")).cast(pa.int64())
        if (largest := pc.max(numbers).as_py() or 0) >= count:
            raise jl.JaglineError(
                f"{config.where(row)}: the count is {count:,}, but the rows have the {what} {largest}; "
                "correct the file, or leave it out"
            )
