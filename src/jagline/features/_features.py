"""`Features`: all that is learnt from the training rows before a model sees them, and encoding by it."""

from __future__ import annotations

import json
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, fields, replace
from functools import cache, cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jagline.features import _shifts as shifts
from jagline.features._encoder import Encoder, Layout
from jagline.features._joins import cache_inputs, with_newer
from jagline.features._options import FeatureOptions, listed_joins
from jagline.features._packing import Packed, Tallies, fit_and_pack, in_memory, pack, pack_held_out
from jagline.features._saving import DESCRIPTION, IDS, fingerprint_of, load, save
from jagline.features._splits import Part
from jagline.features._targets import Target
from jagline.features._turnover import IdCounts, Shares, observed, turnover, turnover_within
from jagline.features._vocabulary import Growth
from jagline.features.kinds import Slot
from jagline.features.kinds._field import IDS_IN_A_PIECE, in_pieces
from jagline.formats import reading_as
from jagline.formats._cache import cached
from jagline.formats._raw_input import Purpose, Source, paths_or_rows
from jagline.loading._memory_store import WHOLE_GROUPS, MemoryStore
from jagline.remote._cache import temporary_folder
from jagline.remote._copies import local_path, with_local_paths
from jagline.store._store import Store
from jagline.util._errors import JaglineError, require_count
from jagline.util._files import PathLike, checksum, explaining_os_errors
from jagline.util._messages import say
from jagline.util._option_set import built, refuse_unknown

if TYPE_CHECKING:
    from torch import Tensor

    from jagline.training._losses import Loss

FOLDER = "features"  # in a store or a run
# These options say how rows are used, and not how they are encoded, so they also apply with an inherited vocabulary.
USE_OF_ROWS = ("skip_bad_rows", "negative_rate", "valid_from", "test_from")
LINEAGE = "vocabulary_lineage"  # in the metadata of encoded rows, where `fit` checks it against an earlier run
_USUAL_BUCKETS = 50


class Features:
    """Turns raw rows into a model's inputs. Made by `fit` or `load`.

    Wherever `data` is taken, it is a path, a list of paths, a frame, a pyarrow Table, a dict or dicts.
    """

    def __init__(self, encoder: Encoder, settings: dict[str, Any], ids: Path | None) -> None:
        self._encoder, self._settings, self._ids = encoder, settings, ids
        self._schema = encoder.schema
        self._warned: set[str] = set()
        self._scratch: _Scratch | None = None  # the temporary folder of `ids`, if it has one

    @classmethod
    def fit(cls, data: Any, *, encoding: str | None = None, columns: Sequence[str] = (), **options: Any) -> Features:
        """Settle the columns' kinds, the buckets and the vocabulary from the training rows.

        Args:
            encoding: As `--encoding`.
            columns: As `--columns`: the names of the columns of files without a header.
            options: The fields of `FeatureOptions`, such as `label="click"`. With `valid_from` or `test_from`, only the
                rows before are fitted on.
        """
        refuse_unknown(options, [FeatureOptions], "Features.fit has no option")
        chosen = with_local_paths(built(FeatureOptions, options))
        times = {"valid_from": chosen.valid_from, "test_from": chosen.test_from}
        part = asdict(Part(side="train", **times)) if any(times.values()) else None
        source = _source(data, options=chosen, part=part)
        names = columns.split(",") if isinstance(columns, str) else list(columns)

        def fit_in(folder: Path) -> Features:
            fitted = cls._fit_and_pack(source, folder, {})[0]
            fitted._settings["columns"] = names
            return fitted

        files, joins = cache_inputs(chosen.join)
        settings = {"features": asdict(replace(chosen, feature_index=None, join=())), "joins": joins}
        with reading_as(encoding=encoding, columns=names):
            return _cached_features(fit_in, source, settings, [*files, *filter(None, [chosen.feature_index])])

    def with_tables(self, join: Any, *, skip_bad_rows: bool = False) -> Features:
        """The same features with newer side tables, given as to `fit`. Each replaces the one with its columns."""
        schema, joins = self._schema, list(self._schema.joins)
        for given in listed_joins(join):
            for place, newer in with_newer(joins, given, skip_bad_rows=skip_bad_rows).items():
                joins[place] = newer.checked(schema.fields, schema.group, skip_bad_rows=skip_bad_rows)
        encoder = replace(self._encoder, schema=replace(schema, joins=tuple(joins)))
        features = Features(encoder, dict(self._settings), self._ids)
        features._scratch = self._scratch
        return features

    def grow(
        self,
        data: Any,
        *,
        forget_after: int | None = None,
        encoding: str | None = None,
        accept: Literal["shifted"] | None = None,
    ) -> Features:
        """The features for a run that continues on these training rows: old ids keep their rows, and new ones get some.

        Give the result's `new_rows` to `jl.Continue`.

        Args:
            forget_after: Free the rows of ids that this many calls in a row have not seen, this one included.
            accept: With "shifted", rows whose ids or labels look broken are taken, and are no error.
        """
        require_count("forget_after", forget_after)
        if accept not in (None, "shifted"):
            raise JaglineError(f"accept is 'shifted' or None, not {accept!r}")
        kept = {name: self._settings.get(name) for name in ("skip_bad_rows", "negative_rate")}
        options = FeatureOptions(**kept, min_count=self._settings.get("options", {}).get("min_count", 2))  # type: ignore[arg-type]
        source = _source(data, options=options)
        settings = {"grown": self._identity, "forget_after": forget_after}
        with reading_as(encoding=encoding, columns=self._settings.get("columns", ())):
            grown = _cached_features(
                lambda out: self._grow_and_pack(source, out, {}, forget_after or 0)[0], source, settings, []
            )
        if (broken := grown.changes.get("broken")) and not accept:
            raise JaglineError(
                f"the new rows look broken: {'; '.join(broken)}. Mend what writes them or, if the change is real, "
                "pass accept='shifted'"
            )
        return grown

    @property
    def new_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The table rows that `grow` gave to new ids, and for each its field's row for unknown ids, to start from."""
        if self._ids is None:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        ids = _read_ids(self._ids, pc.field("new"), ["place", "field"])
        places, fields = (ids[name].to_numpy().astype(np.int64) for name in ("place", "field"))
        return places + self._encoder.first_id_row, 2 * fields + 1

    @property
    def changes(self) -> dict[str, Any]:
        """What `grow` found: how many ids were `added` and `forgotten`, and the columns that have `shifted`.

        If ids or labels have plainly broken, `broken` has a sentence about each such column.
        """
        return dict(self._settings.get("changes", {}))

    def encode(
        self,
        data: Any,
        *,
        split: Literal["train", "valid", "test", "all"] | None = None,
        encoding: str | None = None,
        strict: bool = False,
        allow_missing: bool = False,
    ) -> Store | MemoryStore:
        """The rows for `fit`, `evaluate` or `predict`, with `label` if they have labels. Files are encoded once.

        Args:
            split: Only the rows of this side of the times `valid_from` and `test_from` that `fit` was given. It must be
                named for labelled rows that lie on both sides, since training on them all would leak.
            strict: An unknown column, or a key that no dict has, is an error instead of a warning.
            allow_missing: A file or a frame may lack a column, which then counts as empty.
        """
        return self._encode(data, split, encoding, strict=strict, allow_missing=allow_missing)

    def _encode(
        self, data: Any, split: Any, encoding: str | None, *, strict: bool, allow_missing: bool, timed: bool = False
    ) -> Store | MemoryStore:
        """Rows get their column `time` if they are `timed`, or are divided by it."""
        times = {name: self._settings.get(name) for name in ("valid_from", "test_from")}
        is_divided, part = any(times.values()), None
        if split is not None and split != "all":
            if not (times.get(f"{split}_from") or (split == "train" and is_divided)):
                raise JaglineError(
                    f"split={split!r} needs features that were fitted with valid_from or test_from to match"
                )
            part = asdict(Part(side=split, **times))
        with reading_as(encoding=encoding, columns=self._settings.get("columns", ())):
            lenient = _source(data, options=SimpleNamespace(skip_bad_rows=True), purpose="predict")
            labelled = self._encoder.reader.has_labels(lenient)
            if labelled and is_divided and split is None:
                self._refuse_both_sides(lenient)
            skip = labelled and self._settings["skip_bad_rows"]
            options = SimpleNamespace(skip_bad_rows=skip, strict=strict, allow_missing=allow_missing)
            purpose: Purpose = "predict" if not labelled else "validate" if part or timed else "evaluate"
            source = replace(lenient, options=options, purpose=purpose, part=part, _warned=self._warned)
            if source.rows is not None:
                return self._in_memory(source)

            def build(folder: Path) -> None:
                self._pack(source, folder / "rows", {})
                source.bad_rows.report()

            settings = {"features": self.fingerprint, LINEAGE: self._lineage, "part": part} | vars(options)
            settings |= {"timed": True} if timed else {}
            return Store(cached(source.paths, settings, build, what=f"the encoded rows of {source.name}") / "rows")

    def batch(self, data: Any, *, strict: bool = False, allow_missing: bool = False) -> dict[str, Any]:
        """The rows as one batch for the model. They need no label. The options are those of `encode`."""
        options = SimpleNamespace(strict=strict, allow_missing=allow_missing)
        with reading_as(columns=self._settings.get("columns", ())):
            rows = self._in_memory(_source(data, options=options, purpose="predict", _warned=self._warned))
        return rows.collate(range(len(rows)))

    @property
    def loss(self) -> Callable[[Tensor, Mapping[str, Any]], Loss]:
        """For `fit`: the loss of the `task`, with the rows' weights, over the labels that each row has."""
        return self.target.loss

    @property
    def metrics(self) -> Callable[[Tensor, Mapping[str, Any]], dict[str, float]]:
        """For `fit`: those of the `task`, such as `auc` and `logloss`, or `rmse`; with several labels, for each."""
        return self.target.metrics

    @property
    def target(self) -> Target:
        """What is predicted. A model gives `width` outputs for each row, and `decode(outputs)` names their scores."""
        return replace(self._schema.target, shift=math.log(self._settings.get("negative_rate") or 1))

    @cached_property
    def layout(self) -> Layout:
        """The shape of the encoded rows."""
        return replace(
            self._encoder.layout, turnover=tuple(self._settings.get("turnover", ())), _lineage=tuple(self._lineage)
        )

    @property
    def fields(self) -> list[str]:
        """The fields' names, in order. A column that is read in a second way gives a name such as `time (hour)`."""
        return self._schema.field_names

    @property
    def field_columns(self) -> list[str]:
        """The column that each field is read from."""
        return [each.name for each in self._schema.fields]

    @property
    def labels(self) -> list[str]:
        """The label columns' names. With several, a batch's `label` is [rows, labels], and NaN where one is missing."""
        return self.target.names

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two `Features` that encode every row alike."""
        return fingerprint_of(self._encoder, self._settings)

    def ids(self) -> pa.Table:
        """The vocabulary in the order of its table rows: `row`, `field`, `id` and the training `count`."""
        with explaining_os_errors(f"read {self._ids}"):
            ids = _read_ids(self._ids_file(), pc.field("place").is_valid()).sort_by("place")
        rows = pc.add(ids["place"], self._encoder.first_id_row)
        return pa.table(
            {"row": rows, "field": pa.array(self.fields).take(ids["field"]), "id": ids["id"], "count": ids["count"]}
        )

    def _ids_file(self) -> Path:
        if self._ids is None:
            if self._encoder.hash_buckets:
                raise JaglineError("these features hash their ids, so their ids cannot be listed")
            if self._settings.get("kept_no_text"):
                raise JaglineError("these features are from a release that kept no ids' text, so it cannot be listed")
            raise JaglineError(
                "these features lack their ids' text, which an export leaves out; give the run instead, or export it "
                "with --with-histories"
            )
        return self._ids

    def row_frequencies(self) -> np.ndarray:
        """For each table row, about how often a training row holds it. Without counts, all ids are taken as alike."""
        layout, first = self.layout, self._encoder.first_id_row
        frequencies = np.full(layout.table_rows, layout.fields / max(1, layout.table_rows - first))
        frequencies[:first] = 1 / _USUAL_BUCKETS
        if self._ids is not None and "rows" in self._settings:
            ids = _read_ids(self._ids, pc.field("place").is_valid(), ["place", "recent"])
            frequencies[ids["place"].to_numpy() + first] = ids["recent"].to_numpy().clip(min=1) / self._settings["rows"]
        return frequencies

    def describe(self) -> str:
        """What was made of each column, and how to correct it."""
        return self._encoder.describe()

    def save(self, folder: PathLike) -> None:
        """Add `features.json`, `features.safetensors`, `ids.parquet` and any side tables to a folder."""
        save(Path(folder), self._encoder, self._settings, self._ids)

    @classmethod
    def load(cls, folder: PathLike) -> Features:
        """From a folder that `save` wrote, or from a run, a store or an export of the `ctr` recipe."""
        root = local_path(folder)
        places = (root, root / FOLDER, root / "preprocessing" / FOLDER)
        found = next((place for place in places if (place / DESCRIPTION).exists()), root)
        ids = found.absolute() / IDS
        return cls(*load(found), ids if ids.exists() else None)

    def __getstate__(self) -> dict[str, Any]:
        """A temporary file of ids goes with its owner, so a copy gets the content."""
        state = vars(self) | {"_scratch": None}
        if self._scratch is not None and self._ids is not None:
            del state["_ids"]
            state["_ids_content"] = self._ids.read_bytes()
        return state

    @cached_property
    def _ids(self) -> Path | None:
        """Only a copy lacks this attribute. It writes its file on first use, so scoring needs no writable cache."""
        self._scratch = _Scratch()
        self._scratch.ids.write_bytes(vars(self).pop("_ids_content"))
        return self._scratch.ids

    @classmethod
    def _fit_and_pack(cls, source: Source, out: Path, metadata: Mapping[str, Any]) -> tuple[Features, Store]:
        options = FeatureOptions(**{each.name: getattr(source.options, each.name) for each in fields(FeatureOptions)})
        settings = {name: getattr(options, name) for name in USE_OF_ROWS}
        settings["options"] = json.loads(json.dumps(asdict(replace(options, feature_index=None, join=()))))
        scratch = _Scratch()
        packed = fit_and_pack(source, options, out, scratch.ids, partial(_metadata, metadata, settings))
        fitted, encoder = cls._of(packed, settings, scratch), packed.encoder
        known = shifts.lasting_shares(encoder, packed.check.sample)
        fitted._settings["vitals"] = [shifts.vitals_of(encoder, packed.check, known)]
        if fitted._ids and encoder.schema.time and len(encoder.vocabulary):
            ids = IdCounts.read(fitted._ids, encoder)
            fitted._settings["turnover"] = turnover_within(packed.store, encoder, ids, options.min_count)
        return fitted, packed.store

    def _grow_and_pack(
        self, source: Source, out: Path, metadata: Mapping[str, Any], forget_after: int, carried: Path | None = None
    ) -> tuple[Features, Store]:
        for join in self._schema.joins:
            join.require_cells("count their ids", "call features.with_tables first")
        earlier, scratch, changes = self._encoder, _Scratch(), {"added": 0, "forgotten": 0}
        settings = self._settings | {
            "valid_from": None,
            "test_from": None,
            "negative_rate": source.options.negative_rate,
            "grown_from": self._lineage,
            "earlier_fingerprint": None,
        }

        def settle(tallies: Tallies) -> Encoder:
            kept = replace(earlier, schema=replace(earlier.schema, target=earlier.schema.target.grown(tallies.labels)))
            if (counter := tallies.ids) is None:
                if forget_after:
                    say("not used: --forget-after, since hashed ids share a fixed number of rows")
                return kept
            limits = {"min_count": source.options.min_count, "forget_after": forget_after}
            growth = Growth(earlier.vocabulary, self._ids, counter, earlier.fields_of, **limits)
            growth.write(scratch.ids)
            changes.update(added=growth.added, forgotten=growth.forgotten)
            return replace(kept, vocabulary=growth.vocabulary)

        described = partial(_metadata, metadata, settings)
        packed = pack(source, earlier, out, described, settle=settle, carried=carried)
        grown = self._of(packed, settings, scratch)
        grown._settings |= self._compared_with(packed, grown.new_rows[0])
        grown._settings["changes"] = changes | grown._settings["changes"]
        return grown, packed.store

    def _compared_with(self, today: Packed, new_rows: np.ndarray) -> dict[str, Any]:
        """The settings that follow from how the next run's rows differ from those of this run and the ones before."""
        encoder, sample, profile = today.encoder, today.check.sample, self._settings.get("profile", {})
        shares, earlier = observed(encoder, [sample], new_rows), self._settings.get("vitals", [])
        vitals = shifts.vitals_of(encoder, today.check, shifts.known_shares(encoder, sample, new_rows))
        found = dict[str, str | None](shifts.emptied(earlier, vitals, len(sample), encoder))
        found.update(shifts.broken_ids(earlier, vitals["known"], len(sample)))
        for label in self.target.labels:
            for name, sentence in shifts.moved_labels(earlier, vitals, label):
                found[name] = found.get(name) or sentence
        changes: dict[str, Any] = {
            "shifted": list(dict.fromkeys([*found, *shifts.shifted(profile, encoder, sample, new_rows)]))
        }
        if broken := list(filter(None, found.values())):
            changes["broken"], vitals["broken"] = broken, [name for name in found if found[name]]
        return {
            "vitals": [*earlier, vitals][-shifts.RUNS_COMPARED :],
            "changes": changes,
            "turnover": self._turnover(shares),
        }

    def _turnover(self, later: Shares) -> list[float]:
        """Each indexed field's turnover, given later rows. An earlier release's run goes on as it would have."""
        if self._ids is None or self._settings.get("earlier_fingerprint"):
            return []
        min_count = self._settings.get("options", {}).get("min_count", 2)
        return turnover(IdCounts.read(self._ids, self._encoder).expected(self._encoder, min_count), later)

    @classmethod
    def _of(cls, packed: Packed, settings: dict[str, Any], scratch: _Scratch) -> Features:
        found = {"rows": len(packed.store), "profile": shifts.profile_of(packed.encoder, packed.check.sample)}
        found["leaks"] = packed.check.leaks
        features = cls(packed.encoder, settings | found, scratch.ids if scratch.ids.exists() else None)
        features._scratch = scratch
        return features

    @property
    def _lineage(self) -> list[str]:
        return _lineage_of(self._encoder, self._settings)

    @cached_property
    def _identity(self) -> Any:
        """Unlike the fingerprint, this covers the counts and the settings too."""
        return [self.fingerprint, self._lineage, self._settings, self._ids and checksum(self._ids)]

    def _pack(self, source: Source, out: Path, metadata: Mapping[str, Any], **how: Any) -> Store:
        return pack(source, self._encoder, out, partial(_metadata, metadata, self._settings), **how).store

    def _pack_held_out(self, train: Store, out: Path, metadata: Mapping[str, Any]) -> Store:
        return pack_held_out(train, self._encoder, out, _metadata(metadata, self._settings, self._encoder))

    def _in_memory(self, source: Source) -> MemoryStore:
        store = in_memory(source, self._encoder)
        store.metadata.update({LINEAGE: self._lineage, WHOLE_GROUPS: self.target.whole_groups})
        return store

    def _ids_with_text(self) -> pa.Table:
        _require_text((ids := self.ids())["id"])
        return ids

    def _slots(self) -> list[Slot]:
        """Each field's place in the table, with its ids' text. The file is read once for all the small vocabularies."""

        def scan(numbers: list[int]) -> Iterator[pa.RecordBatch]:
            with explaining_os_errors(f"read {self._ids_file()}"), pq.ParquetFile(self._ids_file()) as file:
                for batch in file.iter_batches(IDS_IN_A_PIECE, columns=["field", "id", "place"], use_threads=False):
                    _require_text((batch := batch.filter(batch["place"].is_valid()))["id"])
                    yield batch.filter(np.isin(batch["field"].to_numpy(), numbers))

        @cache
        def sizes() -> np.ndarray:
            count = len(self.fields)
            return sum((np.bincount(each["field"], minlength=count) for each in scan([*range(count)])), np.zeros(count))

        @cache
        def small() -> list[pa.RecordBatch]:
            found = list(scan(np.flatnonzero(sizes() <= IDS_IN_A_PIECE).tolist()))
            return [pa.concat_batches(found)] if found else []

        def pieces(number: int) -> Iterator[dict[str, int]]:
            yield {}
            for batch in small() if sizes()[number] <= IDS_IN_A_PIECE else scan([number]):
                own = batch.filter(pc.equal(batch["field"], number))
                yield from in_pieces(own["id"], own["place"].to_numpy() + self._encoder.first_id_row)

        return self._encoder.slots(pieces)

    def _refuse_both_sides(self, source: Source) -> None:
        name = "valid_from" if self._settings["valid_from"] else "test_from"
        assert self._schema.time is not None
        start, sides = self._schema.time.format.moment(name, self._settings[name]), set[bool]()
        for rows in self._encoder.reader.times(source._again()):
            sides.update(np.unique(rows["time"].to_numpy() >= start).tolist())
            if len(sides) == 2:
                raise JaglineError(
                    f"{source.name} has rows from before and after {name}, {self._settings[name]}, and training on "
                    "them all would leak the held-out ones; pass split='train', 'valid' or 'test', or split='all'"
                )


class _Scratch:
    """A place for the ids' text until the features are saved. It is removed with this object."""

    def __init__(self) -> None:
        cleanup = ExitStack()
        self.ids = cleanup.enter_context(temporary_folder()) / IDS
        weakref.finalize(self, cleanup.close)


def _require_text(ids: pa.Array) -> None:
    if ids.null_count:
        raise JaglineError(
            "some of this run's ids are from a release that kept no ids' text, and have not been seen since; continue "
            "it with --forget-after, or train again"
        )


def _read_ids(file: Path, wanted: pc.Expression, columns: list[str] | None = None) -> pa.Table:
    """A folder above it named like `day=1` must not become a column."""
    return pq.read_table(file, columns=columns, filters=wanted, partitioning=None)


def _metadata(given: Mapping[str, Any], settings: dict[str, Any], encoder: Encoder) -> dict[str, Any]:
    marks = {"features": fingerprint_of(encoder, settings), LINEAGE: _lineage_of(encoder, settings)}
    return {**given, **marks} | ({WHOLE_GROUPS: True} if encoder.schema.target.whole_groups else {})


def _lineage_of(encoder: Encoder, settings: dict[str, Any]) -> list[str]:
    """The digests of the vocabularies that this one grew from, oldest first, and then its own."""
    return [*settings.get("grown_from", ()), encoder.table_digest]


def _cached_features(
    make: Callable[[Path], Features], source: Source, settings: dict[str, Any], files: list[PathLike]
) -> Features:
    """`make` is given a folder for the encoded rows. The features of files are made once, and kept in the cache."""

    def build() -> Features:
        with temporary_folder() as folder:
            features = make(folder / "rows")
        source.bad_rows.report()
        return features

    if source.rows is not None:
        return build()
    what, settings = f"the features of {source.name}", settings | {"files": len(source.paths)}
    return Features.load(cached([*source.paths, *files], settings, lambda folder: build().save(folder), what=what))


def _source(data: Any, **how: Any) -> Source:
    given = paths_or_rows(data)
    if isinstance(given, list):
        return Source(paths=given, **how)
    if not len(given):
        raise JaglineError("no rows were given")
    return Source(rows=given, **how)
