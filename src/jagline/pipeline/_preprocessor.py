"""How a recipe's raw rows become stores: its `Preprocessor`, the steps built on that, and its `HoldOut`."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa
import xxhash

import jagline as jl
from jagline.formats._raw_input import RowShare, Source
from jagline.loading._derived import derived, joined_stores
from jagline.loading._memory_store import MemoryStore
from jagline.pipeline._options import Scoring
from jagline.pipeline._recipe import Data, Setup
from jagline.pipeline._run_records import HELD_OUT, recorded_settings
from jagline.store._store import Store
from jagline.util._errors import JaglineError
from jagline.util._files import read_versioned, write_json
from jagline.util._messages import say

_FILE, _VERSION = "preprocessor.json", 1
_FITTED_ON_IT = "fitted_on_these_rows"  # in the metadata of a store
PreprocessorT = TypeVar("PreprocessorT", bound="Preprocessor")


class Dependencies(NamedTuple):
    """What decides the packed rows, besides the content of the input. A change to any of it packs them again.

    Args:
        files: Further files that are read.
        settings: JSON values.
        names: Whether the names of the files matter too, with their folders below the one that holds them all.
    """

    files: Sequence[str | Path] = ()
    settings: Any = None
    names: bool = False


class PackingSteps:
    """The steps that the pipeline takes with a `Preprocessor`, written with its `fit`, `encode` and `load`.

    They are internal. A shipped recipe overrides one to read its files only once, to grow its vocabulary, or because
    its input is not a plain series of rows.
    """

    Inputs: ClassVar[type | None]
    fit: Any
    encode: Any
    load: Any
    fingerprint: Any

    @classmethod
    def inherit(cls, source: Source, like: Store | jl.Run | None, resumed: jl.Run | None) -> Self | None:
        """The preprocessor to use in place of fitting one: that of `--like` or `--init`, or of the training store."""
        owner = like if like is not None else next(iter(source.stores), None)
        return None if owner is None else cls.load(owner, source.options)

    @classmethod
    def fit_and_write(cls, source: Source, out: Path, metadata: Mapping[str, Any]) -> tuple[Self, Store]:
        with (first_pass := source._again())._dividing(must_read=False):
            fitted = cls.fit(first_pass)
        return fitted, fitted.write(source, out, {**metadata, _FITTED_ON_IT: source.purpose == "pack"})

    def grow_and_write(
        self, source: Source, out: Path, metadata: Mapping[str, Any], forget_after: int
    ) -> tuple[Self, Store]:
        """For `--continue-from`: return a preprocessor that adds the rows' ids to this one's, and the store.

        Ids that `forget_after` runs have not seen are dropped; 0 means never. By default no id is added.
        """
        return self, self.write(source, out, metadata)

    @property
    def changes(self) -> Mapping[str, Any]:
        """What `grow_and_write` found: how many ids were `added` and `forgotten`, and which columns `shifted`.

        The run is refused if there are sentences under `broken`, or a `share` of rows that are `repeated`.
        """
        return {}

    @property
    def leaks(self) -> Mapping[str, str]:
        """A sentence for each column that looks like a later outcome of the label."""
        return {}

    def write(self, source: Source, out: Path, metadata: Mapping[str, Any]) -> Store:
        """Write the encoded rows as a store, whose metadata must include `metadata`."""
        refuse_stores(source)
        return jl.write(out, self.encode(source), metadata={**metadata, **self.row_settings}, overwrite=True)

    def in_memory(self, source: Source) -> MemoryStore:
        """Encode rows in memory. A service calls this for each request, so it should be quick and write nothing."""
        batches = list(self.encode(source))
        if not any(map(len, batches)):
            raise JaglineError(f"no row of {source.name} is usable; {'; '.join(source.bad_rows.examples[:1])}")
        return MemoryStore(batches)

    def reuse(self, source: Source) -> Store | None:
        """Join the stores that the user gave, or refuse them. Return None to have `write` pack them again."""
        for store in source.stores:
            if not self.row_settings.items() <= store.metadata.items():
                raise JaglineError(
                    f"{store.url or store.path} was packed with a vocabulary of its own, so its ids mean nothing to "
                    "this model. Give the raw files instead, or pack them with --like and the training store or run"
                )
        return joined_stores(source.stores)

    @property
    def row_settings(self) -> dict[str, Any]:
        """What the metadata of a store says if its rows are as this preprocessor would write them."""
        return {"preprocessor": self.fingerprint}

    @property
    def cache_key(self) -> Any:
        """A JSON value that is equal for two preprocessors that save the same files."""
        return self.fingerprint

    @classmethod
    def depends_on(cls, source: Source, fitted: Self | None) -> Dependencies:
        """What decides the packed rows, besides the fingerprint of `fitted`, which is None if they are to be fitted on.

        By default the options, and the files that they name.
        """
        names = [field.name for field in fields(cls.Inputs or source.options)]
        if source.scoring and cls.Inputs is None:  # a change of --workers or --batch-size need not pack the rows again
            names = [name for name in names if not hasattr(Scoring, name)]
        values = {name: getattr(source.options, name, None) for name in names}
        paths = {name: value for name, value in values.items() if isinstance(value, Path)}
        return Dependencies(list(paths.values()), values | dict.fromkeys(paths, "a file"))

    @classmethod
    def _shares_work(cls, source: Source, fitted: Self | None) -> bool:
        """Whether all the workers of `source._team` may be asked to write its rows. Otherwise one process does."""
        return False

    def _dict_encoder(self, keys: frozenset[Any], source: Source) -> Callable[..., MemoryStore | None]:
        """A fast path of `in_memory` for dicts with these keys. It returns None for rows that it cannot encode."""
        return lambda rows: None

    def _stream_encoder(self, source: Source) -> Any:
        """For a task that `_streams`: an object like `StreamEncoder`."""
        raise NotImplementedError

    def _save_tables(self, folder: Path) -> None:
        """Put the newer side tables of `export --join` into an export's copy of the run's files."""

    def _leave_users_out(self, folder: Path) -> None:
        """Change an export's copy of the run's files, which has no `history_files`, so that it names no user."""


class Preprocessor(PackingSteps):
    """What is learnt from the training rows before the model, and the encoding of any rows by it.

    Write `fit` and `encode`. A dataclass of JSON values needs no more; any other class also writes `save`, `load` and
    `fingerprint`.

        @dataclass
        class Scaled(Preprocessor):
            largest: float

            @classmethod
            def fit(cls, source):
                return cls(max(float(chunk.numbers("price").max()) for chunk in source.chunks(["price"])))

            def encode(self, source):
                for chunk in source.chunks(["price"]):
                    labels = {"label": chunk.labels("sold")} if source.labelled else {}
                    yield pa.record_batch({"price": chunk.numbers("price") / self.largest} | labels)

    Attributes:
        Inputs: A dataclass that the recipe's options extend. Only a change to one of its fields packs the rows again.
            By default a change to any of the recipe's options does.
    """

    Inputs: ClassVar[type | None] = None

    @classmethod
    def fit(cls, source: Source) -> Self:
        """Learn from the raw training rows."""
        raise NotImplementedError(f"{cls.__name__} needs fit")

    def encode(self, source: Source) -> Iterable[pa.RecordBatch]:
        """Yield the encoded rows as Arrow record batches, in input order."""
        raise NotImplementedError(f"{type(self).__name__} needs encode")

    def save(self, folder: Path) -> None:
        """Write what was learnt as files in `folder`. They end up in a store or a run."""
        write_json(folder / _FILE, {"format": "jagline-preprocessor", "version": _VERSION, "values": self._values()})

    @classmethod
    def load(cls, owner: Store | jl.Run, options: Any) -> Self:
        """Read what `save` wrote in a store or a run. `options` are the recipe's, or in scoring its scoring options."""
        return cls(**read_versioned(owner.path / _FILE, "preprocessor", _VERSION)["values"])

    @property
    def fingerprint(self) -> str:
        """A string that is equal for two preprocessors that encode all rows alike."""
        return xxhash.xxh3_64_hexdigest(json.dumps(self._values(), sort_keys=True).encode())

    def describe(self, store: Store) -> str:
        """The text in which `train` and `pack` tell the user how the input was understood."""
        return f"{len(store):,} rows"

    def _values(self) -> dict[str, Any]:
        if not is_dataclass(self):
            raise JaglineError(f"{type(self).__name__} is no dataclass, so it needs save, load and fingerprint")
        values = asdict(self)
        for name, value in values.items():
            if not _has_string_keys(value):
                raise JaglineError(
                    f"{type(self).__name__}.{name} has keys that are not strings, and JSON would turn them into "
                    "strings; use strings as keys, or write save, load and fingerprint"
                )
        return values


def refuse_stores(source: Source) -> None:
    if source.stores:
        raise JaglineError(f"{source.name} is already a store; pack takes raw files")


def _has_string_keys(value: Any) -> bool:
    """Whether every dict in the value, at any depth, has only strings as keys."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and _has_string_keys(item) for key, item in value.items())
    return not isinstance(value, (list, tuple)) or all(map(_has_string_keys, value))


class HoldOut(Generic[PreprocessorT]):
    """Decides which rows train, validate and test.

    If training needs validation rows and was given none, this one draws a `share` of the raw rows before the
    preprocessor is fitted. Another rule overrides `sources`, to divide the input, or `splits`, to divide the packed
    rows. The preprocessor has then seen them all, which suits only one that learns nothing from their values.

    Attributes:
        share: The share of the rows that is held out.
        noun: What messages call the rows.
        whole_files: Hold out files and not rows, for a preprocessor that reads each file as one example.
    """

    share = 0.1
    noun = "rows"
    whole_files = False

    def sources(self, given: dict[str, Source], data: Data) -> dict[str, Source]:
        """What to pack for "train", and perhaps for "valid" and "test"."""
        train, divides_packed_rows = given["train"], type(self).splits is not HoldOut.splits
        if data.resumed is not None and recorded_settings(data.resumed)["setup"][HELD_OUT] is None:
            divides_packed_rows = True  # as that run did
        if data.hold_out and not divides_packed_rows and any(each.metadata.get(_FITTED_ON_IT) for each in train.stores):
            raise JaglineError(
                f"the preprocessor of {train.name} has learnt from all its rows, so none can be held out from it. "
                "Train on the raw files; or pass --valid, with files or a store packed --like it; or pass --epochs"
            )
        if not data.hold_out or train.stores or divides_packed_rows:
            return given
        sides = {"train": False, "valid": True}
        return given | {
            side: replace(train, _share=RowShare(self.share, held, self.whole_files)) for side, held in sides.items()
        }

    def splits(self, packed: Splits, data: Data, preprocessor: PreprocessorT) -> Splits:
        """From the packed stores, those to train, validate and test on."""
        if not data.hold_out:
            return packed
        train, valid = packed.train, packed.valid
        if valid is None:
            train, valid = held_out(train, self.share_of(len(train)))
        announce_held_out(train, valid, self.noun)
        return replace(packed, train=train, valid=valid)

    def _adjusted(self, setup: Setup, data: Data) -> Setup:
        """The task's setup, with what the run must record of the split. Called after `splits`."""
        return setup

    def _scored_before(self, data: Data) -> Sequence[str]:
        """For `--continue-from`: the paths that the earlier model scores, if there are any. Called after `splits`."""
        return data.train

    def share_of(self, rows: int) -> float:
        """The share to hold out of this many rows that are packed already."""
        return self.share


@dataclass(frozen=True)
class Splits:
    """The stores to train, validate and test on."""

    train: Store
    valid: Store | None
    test: Store | None


def held_out(store: Store, share: float) -> tuple[Store, Store]:
    """A store's rows as (train, valid), with about `share` of them in the second, picked by their numbers."""

    def side(*, valid: bool) -> Iterator[pa.RecordBatch]:
        start = 0
        for batch in store.batches():
            yield batch.filter(RowShare(share, valid).has(np.arange(start, start + len(batch))))
            start += len(batch)

    return (
        derived(store, "the rows that are not held out", partial(side, valid=False), share),
        derived(store, "the held-out rows", partial(side, valid=True), share),
    )


def announce_held_out(train: Store, valid: Store, noun: str) -> None:
    """Say how many of the user's rows, which `noun` names, were set aside. An empty side is an error."""
    count = len(train) + len(valid)
    if not len(train) or not len(valid):
        raise JaglineError(f"{count} {noun} are too few to hold some out; pass --valid, or --epochs")
    say(f"no --valid: {len(valid):,} of the {count:,} {noun} are held out for validation")
