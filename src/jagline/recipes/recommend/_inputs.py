"""The preprocessor. A log is packed as `sasrec`'s is; a row to predict for becomes a request."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import jagline as jl
from jagline.features._spelling import Spelling, as_lists
from jagline.features.kinds import IdField
from jagline.formats._input_file import MAX_ROW_ENTRIES
from jagline.formats._keys import hash_text
from jagline.formats._roles import HISTORY, ROW_ID, USER
from jagline.interactions._attributes import Attributes
from jagline.interactions._catalog import Catalog
from jagline.interactions._filters import Exclusions, keys_of
from jagline.interactions._layouts import LogChunk, names_for
from jagline.interactions._lists import Lists, is_list, lengths_of
from jagline.interactions._packing import no_usable_row
from jagline.interactions._reading import CellReader, ChunkReader, Reading
from jagline.loading._memory_store import MemoryStore
from jagline.pipeline._preprocessor import Dependencies
from jagline.recipes import FeaturePreprocessor, Source
from jagline.recipes._histories import Interactions
from jagline.recipes._stores import saved_settings
from jagline.recipes.recommend._sources import VERSION, Snapshot

TABLES, SERVED = "tables", "served"  # folders in a run; the second has the snapshot of all the events
WINDOW = "window"  # in the metadata of a run's own test split
_TIMES = "times"


def as_ctr_run(run: jl.Run) -> jl.Run:
    """The run as `ctr` would have recorded it. Its weights and its `features` are the ranker's already."""
    view = copy(run)
    view.settings = run.settings | saved_settings(run, "recommend", VERSION)["ranker"] | {"recipe": "ctr"}
    return view


class LogAndRequests(Interactions):
    """A request has the columns below, and any of the user's attributes, by the numbers of their fields.

    id, user      as the input has them
    group         the user's key
    exclude       the keys of the items that must not be recommended
    has_history   whether the row brings a `history` of items' keys, with `times` that may be NaN
    """

    next_item, has_categories = True, False

    def __init__(self, vocabulary: Catalog, run: "jl.Run | None" = None, items: Path | None = None) -> None:
        super().__init__(vocabulary, run, items)
        self.user_table = Attributes.load(run.path / TABLES / "users") if run else Attributes()

    def _reading(self, source: Source) -> Reading:
        reading = replace(super()._reading(source), other_columns=(_TIMES, *self.user_table.columns))
        # The table of users serves as a file to predict for, also if it calls their column `id`.
        if source.name and not source.labelled and (table := self.user_table.table) and ROW_ID.is_usual(table.own_key):
            first = next(source._again().chunks([*names_for(reading.inputs, USER, HISTORY), table.own_key]), None)
            if first and not first.find(*names_for(reading.inputs, USER, HISTORY)):
                return replace(reading, inputs=replace(reading.inputs, user_column=table.own_key))
        return reading

    @classmethod
    def depends_on(cls, source: Source, fitted: Any) -> Dependencies:
        usual = super().depends_on(source, fitted)
        if fitted is None or source.labelled:
            return usual
        return usual._replace(settings=[usual.settings, repr(fitted.user_table.fields), fitted.user_table.hashes_ids])

    def describe(self, store: jl.Store) -> str:
        return super().describe(store).rpartition(" and ")[0]  # categories come from --items alone

    def write(self, source: Source, out: Path, metadata: Mapping[str, Any]) -> jl.Store:
        if source.labelled:
            return super().write(source, out, metadata)
        if source.stores:
            raise jl.JaglineError(
                f"{source.name} holds a log; predict takes a table with a user or a history in each row"
            )
        return jl.write(out, self._requests(source), metadata=metadata, overwrite=True)

    def reuse(self, source: Source) -> jl.Store | None:
        return source.stores[0] if WINDOW in source.stores[0].metadata and source.scoring else super().reuse(source)

    def in_memory(self, source: Source) -> MemoryStore:
        if source.labelled:
            return super().in_memory(source)
        batches = self._requests(source)
        return MemoryStore(batches if batches[1:] else batches[0])

    def _dict_encoder(self, keys: frozenset[Any], source: Source) -> Callable[..., MemoryStore | None]:
        """For one dict with a plain `user`, `history` or `exclude`, and nothing else."""
        cells = CellReader(reading := self._reading(source))
        exclusions, no_attributes = Exclusions(reading, cells), self.user_table.given_in(None)

        def encode(rows: list[dict[Any, Any]]) -> MemoryStore | None:
            history, exclude = (rows[0].get(name, []) for name in ("history", "exclude"))
            if rows[1:] or not type(history) is type(exclude) is list or len(history + exclude) > MAX_ROW_ENTRIES:
                return None
            users = [rows[0]["user"]] if "user" in keys else []
            if (ids := cells.plain_ids(users + history + exclude, len(users))) is None:
                return None
            user, lengths = ids[:1] if users else pa.array([""]), np.array([len(history)])
            items = hash_text(ids[len(users) :]).view(np.int64)
            request = {
                "id": [""],
                "user": user,
                "group": hash_text(cells.spellings.users.normalize(user)).view(np.int64),
                "exclude": as_lists(items[len(history) :], np.array([len(exclude)])),
                "has_history": ["history" in keys],
                "history": as_lists(items[: len(history)], lengths),
                _TIMES: as_lists(np.full(lengths, np.nan), lengths),
            }
            return MemoryStore(exclusions.add_bad_ratings(pa.record_batch(request | no_attributes)))

        is_quick = keys <= {"user", "history", "exclude"}
        if "user" in keys and reading.lacks_users:  # the usual way refuses a user who comes without what it lacks
            is_quick &= "history" in keys and ("exclude" in keys or not exclusions.lacks_ratings)
        return encode if is_quick else lambda rows: None

    def _requests(self, source: Source) -> list[pa.RecordBatch]:
        reader = ChunkReader(reading := self._reading(source))
        exclusions, batches = Exclusions(reading, reader.cells), []
        for columns in reader.chunks()[1]:
            chunk, user, has_history = columns.chunk, columns.find(USER), ~columns.lacks(columns.find(HISTORY))
            if not has_history.all():
                user = columns.require(USER, "Give each row a user, or a history")
            if user and is_list(chunk.columns[user]):
                raise jl.JaglineError(f"{chunk.file}: {user} holds lists; give one row for each user, or a frame")
            if reading.lacks_users:
                columns.require_history()
            blank = pa.repeat("", len(chunk))
            request = {
                "id": chunk.text(name) if (name := ROW_ID.find(chunk)) else blank,
                "user": chunk.text(user) if user else blank,
                "group": hash_text(reader.cells.spellings.users.ids(chunk, user) if user else blank).view(np.int64),
                "exclude": exclusions.read(columns),
                "has_history": has_history,
            }
            request |= _history(columns, reader.cells) | self.user_table.given_in(chunk)
            batches.append(pa.record_batch(request).filter(chunk.usable))
        if not any(map(len, batches)):
            raise no_usable_row(source)
        return list(map(exclusions.add_bad_ratings, batches))

    def _leave_users_out(self, folder: Path) -> None:
        """The table of users stays, since a request needs only the keys, but with no more than the model reads."""
        super()._leave_users_out(folder)
        run, users = self._run, self.user_table
        assert run is not None
        (ranker := FeaturePreprocessor.load(as_ctr_run(run), None))._leave_users_out(folder)
        encoder, snapshot = ranker.features._encoder, Snapshot.load(run.path / SERVED, users, Attributes())

        def rows_of(name: str, values: pa.Array) -> np.ndarray:
            (values,) = users.for_ranker("user", {name: values}, snapshot.now, snapshot.horizon).values()
            for each, slot in zip(encoder.schema.fields, encoder.field_slots, strict=True):
                if each.name == f"user_{name}":
                    is_id = isinstance(each, IdField)
                    return each.encode(hash_text(values) if is_id else each.derive(values.to_numpy()), slot)
            return np.zeros(len(values), np.int32)

        if users.table is not None:
            (folder / TABLES / "users.json").unlink()  # the copy of the run's
            users.coarsened(rows_of).save(folder / TABLES / "users")


def _history(columns: LogChunk, cells: CellReader) -> dict[str, pa.Array]:
    chunk, items = columns.chunk, pa.array([[]] * len(columns.chunk), pa.list_(pa.string()))
    if name := columns.find(HISTORY):
        items = cells.histories(chunk, name)
    wanted = lengths_of(items)
    seconds = np.full(wanted.sum(), np.nan)
    if name and (name := chunk.find(_TIMES)) and (time := cells.spellings.time):
        given = lengths_of(lists := Spelling().items(chunk, name, "|,;"))
        chunk.reject(
            (given > 0) & (given != wanted), lambda row: f"the history has {wanted[row]} items but {given[row]} times"
        )
        fits = given == wanted
        flat = replace(chunk, columns={name: lists.filter(fits).flatten()}, lines=chunk.lines.repeat(wanted * fits))
        seconds[fits.repeat(wanted)] = time.format.read(flat, name)
    return {"history": keys_of(items), _TIMES: Lists(seconds, wanted).to_arrow()}
