"""`Statistics`: how often an id, or a pair of ids, came in training, and the mean of its labels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.numpy
import xxhash

from jagline.features._counts import (
    LEAST_ROWS,
    NO_KEY,
    TABLE_ROWS,
    Counts,
    Rows,
    countable_fields,
    fields_of_people,
    fields_with_hindsight,
    unseen_inputs,
)
from jagline.features._features import Features
from jagline.features._learnt import ROW_KEYS, RowKeys, load_keys, own_keys, repeats, save_keys
from jagline.features._vocabulary import FREE
from jagline.loading._derived import AnyStore, cached_for, derived
from jagline.loading._memory_store import MemoryStore
from jagline.remote._copies import local_path
from jagline.store._store import Store
from jagline.util._errors import JaglineError
from jagline.util._files import PathLike, explaining_os_errors, require_version

FILE = "statistics.safetensors"
COLUMN = "statistics"  # of the training rows
_VERSION = 2
_YEAR = 366 * 86_400


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Statistics:
    """For single columns of ids and for pairs of them: each value's count, and the mean of its labels.

    Made by `fit` or `load`. `StatisticsLookup` gives them to a model.
    """

    _terms: np.ndarray  # [terms, 2] field numbers
    _are_shares: np.ndarray  # for each of the target's signals
    _vocabulary: str  # the digest of the table whose rows the keys are made of
    _people: np.ndarray  # the fields whose rare keys a model is not told of
    _counts: Counts
    _held_out: Counts | None = None  # apart, since validation must not see them and the next run counts them itself
    _unit: float = 1.0  # the weight that counts as one row
    _latest: float = -np.inf  # the time of the latest row in `_counts`
    _since: float = -np.inf  # as `unseen_inputs` takes it
    _learnt: Sequence[RowKeys] = ()  # to tell rows that come again; the `ctr` recipe keeps its own

    @classmethod
    def fit(
        cls, features: Features, data: Any, *, earlier: Statistics | None = None, encoding: str | None = None
    ) -> tuple[Statistics, Store | MemoryStore]:
        """The statistics of the training rows, and those rows for `fit`, each with statistics without its own label.

        Args:
            data: Raw rows, as `Features.fit` takes them. Only those before any `valid_from` or `test_from` are used.
            earlier: Those of the run that this one continues, whose features have grown into `features`.
        """
        split = "train" if features._settings.get("valid_from") or features._settings.get("test_from") else None
        train: Any = features._encode(data, split, encoding, strict=False, allow_missing=False, timed=True)
        if "label" not in train.schema:
            raise JaglineError(f"statistics are fitted on the training rows, and these lack {features.labels[0]}")
        learnt = earlier._learnt if earlier else ()
        repeated, without = bool(repeats(features, train, learnt)), list(fields_with_hindsight(features, train))
        statistics = cls._counted(features, train, earlier, repeated=repeated, without=without)
        statistics = replace(statistics, _learnt=[*learnt, own_keys(train)])
        return statistics, statistics._training_rows(features, train)

    @property
    def width(self) -> int:
        """How many numbers a row gets. It is 0 if no column has ids that come again."""
        return len(self._terms) * (1 + len(self._are_shares))

    def save(self, folder: PathLike) -> None:
        """Add `statistics.safetensors` and `row-keys.safetensors` to a folder."""
        arrays = {"version": np.array([_VERSION]), "terms": self._terms, "are_shares": self._are_shares}
        arrays["vocabulary"] = np.frombuffer(self._vocabulary.encode(), np.uint8)
        arrays["numbers"] = np.array([self._unit, self._latest, self._since])
        arrays["people"] = self._people
        for prefix, counts in (("", self._counts), ("held_out_", self._held_out)):
            arrays |= {prefix + name: each for name, each in counts._asdict().items()} if counts else {}
        with explaining_os_errors(f"write {Path(folder, FILE)}"):
            Path(folder).mkdir(parents=True, exist_ok=True)
            content = safetensors.numpy.save({name: np.ascontiguousarray(each) for name, each in arrays.items()})
            Path(folder, FILE).write_bytes(content)
        if self._learnt:
            save_keys(Path(folder, ROW_KEYS), self._learnt)

    @classmethod
    def load(cls, folder: PathLike) -> Statistics:
        """From a folder that `save` wrote, or from a run of the `ctr` recipe."""
        if not (path := local_path(folder) / FILE).exists():
            raise JaglineError(f"{folder} has no {FILE}; give a folder that Statistics.save wrote, or a run with them")
        return replace(cls._read(path), _learnt=load_keys(path.parent))

    @classmethod
    def _read(cls, path: Path) -> Statistics:
        try:
            arrays = safetensors.numpy.load_file(path)
            require_version(path, "statistics", int(arrays["version"][0]), _VERSION)
            held_out = Counts(arrays["held_out_keys"], arrays["held_out_sums"]) if "held_out_keys" in arrays else None
            unit, latest, since = arrays["numbers"].tolist()
            return cls(
                _terms=arrays["terms"],
                _are_shares=arrays["are_shares"],
                _vocabulary=arrays["vocabulary"].tobytes().decode(),
                _counts=Counts(arrays["keys"], arrays["sums"]),
                _held_out=held_out,
                _unit=unit,
                _people=arrays.get("people", np.empty(0, np.int64)),  # which version 1 lacks
                _latest=latest,
                _since=since,
            )
        except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
            raise JaglineError(f"{path} is damaged; restore it, or train again") from error

    @classmethod
    def _counted(
        cls,
        features: Features,
        train: Store | MemoryStore,
        earlier: Statistics | None,
        *,
        repeated: bool = False,
        without: Sequence[int] = (),
    ) -> Statistics:
        """With `repeated`, the earlier statistics may have counted some of these rows. `without` are fields."""
        if (size := features.layout.table_rows) > TABLE_ROWS:
            raise JaglineError(
                f"statistics need a table of at most {TABLE_ROWS:,} rows, and this one has {size:,}; train without "
                "them, or with fewer ids"
            )

        def count() -> Statistics:
            start = cls._first(features, train, without) if earlier is None else earlier._grown(features)
            if not start.width:
                return start
            with start._rows(features, train) as rows:
                counts, latest = rows.counts(start._terms, start._counts), _latest(rows)
            since = np.inf if repeated and start._latest == -np.inf else start._latest
            return replace(start, _counts=counts, _latest=max(start._latest, latest), _since=since)

        if isinstance(train, MemoryStore):
            return count()
        settings = {"statistics": [_VERSION, features._identity, earlier and earlier._digest, repeated, without]}
        return cls._read(cached_for(train, settings, lambda folder: count().save(folder), what="its statistics") / FILE)

    @classmethod
    def _first(cls, features: Features, train: Store | MemoryStore, without: Sequence[int]) -> Statistics:
        """With the terms that suit these rows, and no counts yet."""
        terms, sums_per_key = np.empty((0, 2), np.int64), 1
        unit, people = _mean_weight(train), fields_of_people(features)
        if fields := [field for field in countable_fields(features) if field not in without]:
            with Rows(features, train, fields, unit, people) as rows:
                terms, sums_per_key = rows.choose_terms(), rows.sums_per_key
        return cls(
            _terms=terms,
            _people=people,
            _are_shares=np.asarray(features.target.signals_are_shares, bool),
            _vocabulary=features._lineage[-1],
            _counts=Counts.empty(np.array([NO_KEY]), sums_per_key),
            _unit=unit,
        )

    def _grown(self, features: Features) -> Statistics:
        """For features that have grown from these statistics' own. A table row that was freed starts empty."""
        *earlier, own = features._lineage
        counts, encoder = self._counts, features._encoder
        if self._vocabulary != own:
            if self._vocabulary not in earlier[-1:]:
                raise JaglineError(
                    "the earlier statistics are not of these features, nor of those that they grew from; fit "
                    "statistics after each call of grow, and give the latest"
                )
            free = np.flatnonzero(encoder.vocabulary == FREE) + encoder.first_id_row
            counts = counts.without(np.append(free, features.new_rows[0]))
        return replace(self, _vocabulary=own, _counts=counts, _held_out=None, _learnt=())

    def _emptied(self) -> Statistics:
        """The same terms, with nothing counted."""
        counts = Counts.empty(np.array([NO_KEY]), len(self._counts.sums))
        return replace(self, _counts=counts, _held_out=None, _latest=-np.inf)

    def _description(self, features: Features) -> str:
        singles = int((self._terms[:, 0] == self._terms[:, 1]).sum())
        pairs, keys = len(self._terms) - singles, len(self._counts.keys) - 1
        people = ", ".join(features.fields[field] for field in np.intersect1d(self._people, self._terms))
        hidden = f"; those with {people} count from {LEAST_ROWS} rows on" if people else ""
        return f"statistics of ids: {keys:,} values of single columns ({singles}) and of pairs ({pairs}){hidden}"

    def _training_rows(self, features: Features, train: AnyStore) -> AnyStore:
        """The rows that were counted last, with their column."""

        def batches() -> Iterator[pa.RecordBatch]:
            time, start = features._schema.time, 0
            how: dict[str, Any] = {"since": self._since, "calendar": bool(time and time.format.calendar)}
            with self._rows(features, train) as rows:
                inputs = unseen_inputs(rows, self._terms, self._counts, self._are_shares, **how)
                for batch in train.batches():
                    own = inputs[start : (start := start + len(batch))].flatten()
                    yield batch.append_column(COLUMN, pa.FixedSizeListArray.from_arrays(own, self.width))

        if not self.width:
            return train
        rows = derived(train, "its rows with their statistics", batches, [_VERSION, self._digest])
        if isinstance(rows, MemoryStore):
            rows.metadata.update(train.metadata)
        return rows

    def _with_held_out(self, features: Features, held_out: Store) -> Statistics:
        with self._rows(features, held_out) as rows:
            return replace(self, _held_out=rows.counts(self._terms))

    def _may_have_counted(self, held_out: Store) -> bool:
        """Whether an earlier run's counts may have some of these rows."""
        if "time" not in held_out.schema or self._since == -np.inf:
            return self._since > -np.inf
        return any((batch["time"].to_numpy() <= self._since).any() for batch in held_out.batches(["time"]))

    def _all_counts(self) -> Counts:
        return self._counts if self._held_out is None else self._counts.plus(self._held_out).within_budget()

    def _rows(self, features: Features, store: Store | MemoryStore) -> Rows:
        return Rows(features, store, np.unique(self._terms).tolist(), self._unit, self._people)

    @property
    def _digest(self) -> str:
        """Of all but the held-out rows."""
        digest = xxhash.xxh3_128(repr([self._vocabulary, self._unit, self._latest, self._since]).encode())
        for array in (self._terms, self._people, *self._counts):
            digest.update(np.ascontiguousarray(array).ravel().data)
        return digest.hexdigest()


def _mean_weight(store: Store | MemoryStore) -> float:
    if "weight" not in store.schema:
        return 1.0
    total = sum(batch["weight"].to_numpy().sum(dtype=np.float64) for batch in store.batches(["weight"]))
    return float(np.float32(total / len(store))) or 1.0  # rounded, so that the batches' sizes do not matter


def _latest(rows: Rows) -> float:
    """The time of the latest row. A stray date far in the future would hide these counts from all later runs."""
    if not len(sample := rows.sampled_times()):
        return float(np.fmax.reduce(rows.times, initial=-np.inf))
    early, late = np.quantile(sample, [0.01, 0.99], method="nearest")
    end = late + 10 * (late - early) + _YEAR
    return max(float(rows.times[some].max(where=rows.times[some] <= end, initial=-np.inf)) for some in rows.pieces(1))
