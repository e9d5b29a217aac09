"""`Features` as a recipe's preprocessor, its hold-out rule, and what a run records of the rows that it has learnt."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

import jagline as jl
from jagline.features import FeatureOptions, Features
from jagline.features._features import FOLDER, LINEAGE, USE_OF_ROWS
from jagline.features._joins import cache_inputs
from jagline.features._learnt import (
    CARRIED_ROWS,
    HELD_OUT_ROWS,
    ROW_KEYS,
    RowKeys,
    keeping,
    load_keys,
    repeats,
    save_keys,
    still_held_out,
)
from jagline.features._packing import EncodedRows, StreamEncoder
from jagline.features._saving import IDS, TABLE, VERSION
from jagline.features._splits import Part, Picker
from jagline.features._targets._target import tasks_of
from jagline.features._timestamps import shown_moment
from jagline.features.kinds import NotPlain
from jagline.formats._chunk import column_key
from jagline.loading._derived import cached_for, derived
from jagline.loading._memory_store import MemoryStore
from jagline.pipeline._preprocessor import Dependencies, HoldOut, Preprocessor, Splits, announce_held_out, refuse_stores
from jagline.pipeline._recipe import Data
from jagline.pipeline._run_records import TRAINING_FILES, file_digests
from jagline.recipes._stores import saved_folder
from jagline.remote._cache import temporary_folder
from jagline.store._manifest import is_store
from jagline.util._files import checksum, link_or_copy
from jagline.util._messages import say
from jagline.util._option_set import flag

if TYPE_CHECKING:
    from jagline.formats._raw_input import Source
    from jagline.pipeline._recipe import Data


class FeaturePreprocessor(Preprocessor):
    """A preprocessor around a `Features`, its attribute `features`. The recipe's options extend `FeatureOptions`."""

    Inputs = FeatureOptions

    def __init__(self, features: Features, *, run: jl.Run | None = None, carried: Path | None = None) -> None:
        """`carried` is a file of the earlier run's held-out rows, which train together with a continued run's own."""
        self.features, self._run, self._carried = features, run, carried
        self._keeps_copies_together = True
        self._train: jl.Store | None = None  # the store that it came with, if that has kept its held-out rows

    @classmethod
    def fit(cls, source: Source) -> Self:
        with temporary_folder() as scratch:
            return cls.fit_and_write(source, scratch / "rows", {})[0]

    @classmethod
    def fit_and_write(cls, source: Source, out: Path, metadata: Mapping[str, Any]) -> tuple[Self, jl.Store]:
        refuse_stores(source)
        if source.purpose == "pack" and (source.options.valid_from or source.options.test_from):
            say("a store keeps all its rows; give --valid-from and --test-from to train")
        features, store = Features._fit_and_pack(source, out, metadata)
        return cls(features), store

    def grow_and_write(
        self, source: Source, out: Path, metadata: Mapping[str, Any], forget_after: int
    ) -> tuple[Self, jl.Store]:
        self._check_label(source.options, "the earlier run")
        if source.stores:
            raise jl.JaglineError(
                f"{source.name} is a store, whose ids were settled when it was packed; a continued run counts "
                "the ids of its rows, so give the raw files"
            )
        assert self._run is not None
        carried = _existing(self._run.path / HELD_OUT_ROWS)
        features, store = self.features._grow_and_pack(source, out, metadata, forget_after, carried)
        by_files = {"share": 1.0} if are_training_files(self._run, source.paths) else {}
        if repeated := repeats(features, store, learnt_by(self._run)) or by_files:
            features._settings["changes"]["repeated"] = repeated
        if rows := store.metadata.get("carried"):
            features._settings["changes"]["carried"] = rows
        return type(self)(features, carried=carried), store

    @property
    def changes(self) -> Mapping[str, Any]:
        return self.features.changes

    @property
    def leaks(self) -> Mapping[str, str]:
        return self.features._settings.get("leaks", {})

    @property
    def cache_key(self) -> Any:
        of_run = [self._run.path / name for name in (ROW_KEYS, HELD_OUT_ROWS)] if self._run else []
        learnt = self._run and [self._run.finished, self._run.settings.get(TRAINING_FILES)]
        return [self.features._identity, checksums_of([self._carried, *of_run]), learnt]

    def encode(self, source: Source) -> Iterator[pa.RecordBatch]:
        return self.in_memory(source).batches()

    def in_memory(self, source: Source) -> MemoryStore:
        return self.features._in_memory(self._skipping(source))

    def write(self, source: Source, out: Path, metadata: Mapping[str, Any]) -> jl.Store:
        refuse_stores(source)
        is_held_out = source.part is not None and source.part["side"] == "valid"
        if is_held_out and self._train is not None:
            return self.features._pack_held_out(self._train, out, metadata)
        return self.features._pack(
            self._skipping(source),
            out,
            metadata,
            copies=self._keeps_copies_together,
            carried=self._carried if source.purpose == "train" else None,
            keep=is_held_out,
        )

    @classmethod
    def _shares_work(cls, source: Source, fitted: Self | None) -> bool:
        is_parsed = fitted is not None and fitted._train is not None and (source.part or {}).get("side") == "valid"
        return cls.__module__.startswith("jagline.") and not (is_parsed or source.stores or source._share)

    def _dict_encoder(self, keys: frozenset[Any], source: Source) -> Callable[..., MemoryStore | None]:
        encoder = self.features._encoder
        by_column = encoder.dict_keys(keys)

        def encode(rows: list[dict[Any, Any]]) -> MemoryStore | None:
            with suppress(NotPlain, ValueError, OverflowError):
                return None if by_column is None else EncodedRows(encoder.encode_values(rows, by_column), encoder)
            return None

        return encode

    def _stream_encoder(self, source: Source) -> StreamEncoder:
        self._skipping(source)
        return StreamEncoder(self.features._encoder)

    def _leave_users_out(self, folder: Path) -> None:
        """Any column may hold users' ids, and scoring needs only their hashes."""
        (folder / FOLDER / IDS).unlink(missing_ok=True)
        schema, slots = self.features._schema, self.features._encoder.field_slots
        for number, join in enumerate(schema.joins):
            join.for_export(schema.fields, slots, schema.group).save(folder / FOLDER / TABLE.format(number))

    def _save_tables(self, folder: Path) -> None:
        self.features.save(folder / FOLDER)

    def _with_tables(self, options: Any) -> Self:
        """With the newer side tables that the options name."""
        if join := getattr(options, "join", None):
            skip = getattr(options, "skip_bad_rows", False) or self.features._settings["skip_bad_rows"]
            self.features = self.features.with_tables(join, skip_bad_rows=skip)
        return self

    def reuse(self, source: Source) -> jl.Store | None:
        vocabulary = self.features._lineage
        for store in source.stores if self.features._schema.joins else ():
            if store.metadata.get(LINEAGE) == vocabulary and store.metadata.get("features") != self.fingerprint:
                raise jl.JaglineError(
                    f"{store.url or store.path} was packed with other side tables than the model has now; give the raw "
                    "files, or give the store's tables to --join"
                )
        return super().reuse(source)

    def save(self, folder: Path) -> None:
        self.features.save(folder / FOLDER)
        if self._carried is not None:
            link_or_copy(self._carried, folder / CARRIED_ROWS)

    @classmethod
    def load(cls, owner: jl.Store | jl.Run, options: Any) -> Self:
        run, carried = owner if isinstance(owner, jl.Run) else None, _existing(owner.path / CARRIED_ROWS)
        loaded = cls(Features.load(saved_folder(owner, FOLDER)), run=run, carried=carried)
        if isinstance(owner, jl.Store) and _existing(owner.path / HELD_OUT_ROWS):
            loaded._train = owner
        return loaded if run is None else loaded._with_tables(options)

    @classmethod
    def inherit(cls, source: Source, like: jl.Store | jl.Run | None, resumed: jl.Run | None) -> Self | None:
        if (owner := like if like is not None else next(iter(source.stores), None)) is not None:
            known = cls._like(owner, source.options)
            if like is not None:  # what was usual in its rows need not be in these
                known.features._settings.pop("vitals", None)
        elif resumed is not None:
            known = cls.load(resumed, None)
        else:
            return None
        is_older = bool(known.features._settings.get("earlier_fingerprint"))
        # A run of an earlier release held rows out by their numbers alone, and must be resumed on the same rows.
        known._keeps_copies_together = not (is_older and resumed and not (resumed.path / ROW_KEYS).exists())
        # Features of an earlier version can no longer be fitted, so a run that has them goes on with its own.
        return known if owner is not None or is_older else None

    @classmethod
    def _like(cls, owner: jl.Store | jl.Run, options: Any) -> Self:
        loaded, place = cls(cls.load(owner, None).features)._with_tables(options), owner.url or owner.path
        loaded._check_label(options, place)
        names = [
            each.name for each in fields(FeatureOptions) if each.name not in (*USE_OF_ROWS, "label", "task", "join")
        ]
        if given := [flag(name) for name in names if getattr(options, name) != getattr(FeatureOptions, name)]:
            say(f"not used: {', '.join(given)}. The columns and the vocabulary are those of {place}")
        settings = loaded.features._settings
        if options.negative_rate is not None:
            settings["negative_rate"] = options.negative_rate
        elif rate := settings.get("negative_rate"):
            say(f"--negative-rate is {rate}, as in {place}; for a log that is whole, pass 1")
        return loaded

    def _fitted_options(self, options: Any) -> Any:
        """`options`, with the input options replaced by those that the features were fitted with."""
        settings = self.features._settings
        fitted = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in settings.get("options", {}).items()
            if name not in (*USE_OF_ROWS, "feature_index")
        }
        return replace(
            options, **fitted | {"join": ()}, negative_rate=settings.get("negative_rate") or options.negative_rate
        )

    @property
    def fingerprint(self) -> str:
        return self.features.fingerprint

    @property
    def row_settings(self) -> dict[str, Any]:
        return {"features": self.fingerprint}

    @classmethod
    def depends_on(cls, source: Source, fitted: Self | None) -> Dependencies:
        usual, skipped = super().depends_on(source, fitted), fitted and fitted.features._settings["skip_bad_rows"]
        by = getattr(source.options, "by", None)
        # A fingerprint covers the side tables, but for the columns that only --by reads.
        tables, joins = cache_inputs(getattr(source.options, "join", ()) if fitted is None or by else ())
        usual = usual._replace(files=[*usual.files, *tables])
        settings = [VERSION, usual.settings | {"join": joins}, by, skipped]
        if fitted is None:
            return usual._replace(settings=settings)
        carried = [fitted._carried] if fitted._carried and source.purpose == "train" else []
        return Dependencies([*usual.files, *carried], [*settings, fitted._keeps_copies_together])

    def describe(self, store: jl.Store) -> str:
        return self.features.describe()

    def _check_label(self, options: Any, owner: object) -> None:
        given, own = [name.strip() for name in (options.label or "").split(",")], self.features.labels
        # In a file with a header, a position cannot be checked without that file. It may be given again, though.
        fitted = self.features._settings.get(
            "options", {"label": None if self.features._schema.positions else options.label}
        )
        is_position = all(name.startswith("column_") for name in given) and options.label == fitted["label"]
        if options.label and not is_position and list(map(column_key, given)) != list(map(column_key, own)):
            raise jl.JaglineError(
                f"--label is {options.label}, but {owner} has {','.join(own)}, and its columns are the ones that are "
                "used; leave out --label, or start from the raw files alone"
            )
        kinds = [label.kind for label in self.features.target.labels]
        if options.task and tasks_of(options.task, len(kinds)) != kinds:
            raise jl.JaglineError(
                f"--task is {options.task}, but {owner} has {','.join(kinds)}, and its labels are the ones that are "
                "used; leave out --task, or start from the raw files alone"
            )
        self.features.target.check_negative_rate(options.negative_rate)

    def _skipping(self, source: Source) -> Source:
        """If training skipped bad rows, so does evaluation. Prediction does not, so that it lines up with its input."""
        source.bad_rows.skip |= source.labelled and self.features._settings["skip_bad_rows"]
        return source


def _existing(file: Path) -> Path | None:
    return file if file.exists() else None


class FeatureHoldOut(HoldOut[FeaturePreprocessor]):
    """Splits one log at `--valid-from` and `--test-from`. By default the latest tenth validates; without times, any.

    Raw rows are divided before the features are fitted, so that validation meets unknown ids as later rows will.
    """

    def sources(self, given: dict[str, Source], data: Data) -> dict[str, Source]:
        train, options = given["train"], given["train"].options
        for side, files, start in (("valid", data.valid, options.valid_from), ("test", data.test, options.test_from)):
            if files and start:
                raise jl.JaglineError(f"give --{side} or --{side}-from, not both")
        share = self.share if data.hold_out and not options.valid_from else None
        self._part = part = Part(side="train", share=share, valid_from=options.valid_from, test_from=options.test_from)
        sides = {"valid": part.valid_from or part.share, "test": part.test_from}
        self._sides: list[Any] = [side for side, wanted in sides.items() if wanted]  # to take from the training rows
        if train.stores or not self._sides:
            return given
        named: list[Any] = ["train", *self._sides]
        parts = {side: replace(train._again(), part=asdict(replace(part, side=side))) for side in named}
        return given | parts

    def splits(self, packed: Splits, data: Data, preprocessor: FeaturePreprocessor) -> Splits:
        start = packed.train.metadata.get("valid_from")
        if self._sides and getattr(packed, self._sides[0]) is None:  # the user gave a store, which is still whole
            features = preprocessor.features
            is_drawn = features._schema.time is None and not (self._part.valid_from or self._part.test_from)
            is_drawn &= not features.target.whole_groups  # which are drawn by their ids
            if is_drawn and not (preprocessor._keeps_copies_together and self._has_copies(packed.train, features)):
                return super().splits(packed, data, preprocessor)
            packed, start = self._divided_store(packed, features, copies=is_drawn)
        if self._part.share:
            assert packed.valid is not None
            which = "the groups that end" if preprocessor.features.target.whole_groups else "the latest"
            latest = "rows" if start is None else f"rows, {which} from {shown_moment(start)} on,"
            announce_held_out(packed.train, packed.valid, latest)
        elif self._sides:
            sizes = (f"{len(store):,} {side}" for side, store in vars(packed).items() if store is not None)
            say(f"rows by time: {', '.join(sizes)}")
        return packed

    def _has_copies(self, store: jl.Store, features: Features) -> bool:
        def look(folder: Path) -> None:
            picker = Picker(self._part, None, tuple, copies=None)
            for batch in store.batches():
                picker.pick(batch, features._encoder.columns_of(batch))
            if picker.found_copies:
                (folder / "found").touch()

        return (cached_for(store, {"copies": True}, look, what="whether its rows have copies") / "found").exists()

    def _divided_store(self, packed: Splits, features: Features, *, copies: bool) -> tuple[Splits, float | None]:
        whole, by_group = packed.train, features.target.whole_groups

        def picker(side: Any) -> Picker:
            times = partial(whole.batches, ["time", "group"] if by_group else ["time"])
            return Picker(
                replace(self._part, side=side), features._schema.time, times, copies=copies, whole_groups=by_group
            )

        def rows(side: str) -> Iterator[pa.RecordBatch]:
            own, count = picker(side), 0
            for batch in whole.batches():
                yield (kept := batch.filter(own.pick(batch, features._encoder.columns_of(batch) if copies else ())))
                count += len(kept)
            own.finish(len(whole), count)

        start = picker("valid").valid_from
        stores = {
            side: derived(whole, f"its {side} rows", partial(rows, side), asdict(self._part))
            for side in ["train", *self._sides]
        }
        return replace(packed, **stores), start


# --- What a run records of its rows: those that its chain has learnt, and those that it has yet to.


def learnt_by(run: jl.Run) -> list[RowKeys]:
    """A sample for each run of its chain. A run that did not finish has not learnt its own rows."""
    samples = load_keys(run.path)
    return samples if not samples or run.finished else [*samples[:-1], RowKeys.joined([])]


def are_training_files(run: jl.Run, paths: Sequence[str]) -> bool:
    """Rows of few kinds cannot be told from a new day's, and an export has no keys. Their files can still be known."""
    learnt = run.settings.get(TRAINING_FILES, ())
    return bool(learnt and paths and run.finished) and set(file_digests(paths)) <= set(learnt)


def given_stores(splits: Splits, data: Data) -> list[jl.Store]:
    """The stores that have the keys of the training rows."""
    return [jl.Store(path) for path in data.train if is_store(path)] or [splits.train]


def records_for_run(features: Features, splits: Splits, data: Data) -> dict[str, Path]:
    """The files for `Setup.files`. A resumed run has them already."""
    if data.resumed:
        return {}
    train, earlier = splits.train, data.continued or data.init
    given = given_stores(splits, data)
    held_out = None if splits.valid is None or data.valid else splits.valid.path / HELD_OUT_ROWS
    carried = train.path / CARRIED_ROWS

    def build(folder: Path) -> None:
        own = RowKeys.joined([keys for store in given for keys in load_keys(store.path)])
        if len(train) < sum(map(len, given)) and "time" in train.schema:  # the later rows of a store were held out
            latest = np.fmax.reduce([np.fmax.reduce(batch["time"].to_numpy()) for batch in train.batches(["time"])])
            own = own.where(~(own.times > latest))
        save_keys(folder / ROW_KEYS, [*(learnt_by(earlier) if earlier else ()), own])
        waiting = still_held_out(features._encoder.reader, held_out, carried, train.metadata.get("waiting_after"))
        with keeping(folder / HELD_OUT_ROWS) as keep:
            for rows in waiting:
                keep(rows)

    sources = [held_out, carried, *(each.path / ROW_KEYS for each in (*given, earlier) if each is not None)]
    settings = {"records": checksums_of(sources), "finished": earlier and earlier.finished}
    return {path.name: path for path in sorted(cached_for(train, settings, build, what="its rows' keys").iterdir())}


def checksums_of(files: Sequence[Path | None]) -> list[str | None]:
    return [checksum(file) if file and file.exists() else None for file in files]
