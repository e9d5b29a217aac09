"""`Task`: what a recipe does with encoded rows. `Encoded`: those rows, cut into batches. Neither imports torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

import jagline as jl
from jagline.features._learnt import RowKeys, load_keys, own_keys
from jagline.interactions._lists import Lists, is_list
from jagline.loading._memory_store import MemoryStore
from jagline.pipeline._candidates import Candidates, joined_rows
from jagline.pipeline._options import Training
from jagline.pipeline._preprocessor import PreprocessorT
from jagline.pipeline._recipe import Data, Setup
from jagline.pipeline._run_records import TRAINING_FILES, file_digests

if TYPE_CHECKING:
    from torch import nn

    from jagline.pipeline._preprocessor import Splits
    from jagline.pipeline._scorer import Scorer
    from jagline.pipeline._streams import Parts

OptionsT = TypeVar("OptionsT")
BATCH_ENTRIES = 1 << 20  # about 200 MB of working memory, if an entry is one small vector that is looked up


class Task(ABC, Generic[PreprocessorT, OptionsT]):
    """A model, its loss and metrics, and what its outputs mean.

    Write `build_model` and `decode`, and set `loss`, `metrics` and `schema`.

    Attributes:
        loss: As `fit` takes it.
        metrics: As `fit` takes them. The first picks the best model.
        transform: A method `transform(batch, ctx)`, as for `fit`. Scoring applies it too, with `ctx.training` false.
        defaults: As `Setup.defaults`.
        schema: The columns that `decode` gives.
        batch_size: Rows in a batch when scoring, unless the user names a number.
        options: The recipe's options. The run keeps them as `setup` leaves them, and scoring gets those.
        run: The trained run that is being scored. None in training.
        scoring: The options of `eval` or `predict`. None in training.
    """

    loss: Callable[..., Any]
    metrics: Sequence[Any] = ()
    transform: Any = None
    defaults = Training(optimizer="adam", lr=0.003, batch_size=128, epochs=20, patience=3)
    schema: pa.Schema
    batch_size = 512
    _ranked_by = "score"

    _main_metric: str | None = None  # by default the first that `evaluate` gives
    _has_ids = False  # so `eval` gives `unknown`, even if it is empty
    _answer_columns: Sequence[str] = ("label",)  # those that every run's preprocessor would write alike
    _streams = False  # it scores raw files as they are read, and workers share them: see `Encoded._parts`
    _reads_any_store = False  # whichever run's preprocessor wrote it

    def __init__(
        self, preprocessor: PreprocessorT, options: OptionsT, run: jl.Run | None = None, scoring: Any = None
    ) -> None:
        self.preprocessor, self.options, self.run, self.scoring = preprocessor, options, run, scoring

    @abstractmethod
    def build_model(self) -> nn.Module:
        """The model, with its initial weights."""

    def decode(self, outputs: Any) -> Mapping[str, Any]:
        """The columns of the predictions, from the model's outputs for one batch."""
        raise NotImplementedError(f"{type(self).__name__} needs decode or predictions")

    def setup(self, splits: Splits, data: Data) -> Setup:
        """The arguments of `fit`. To change some, call `dataclasses.replace` on `super().setup(splits, data)`."""
        return Setup(
            build_model=self.build_model,
            loss=self.loss,
            train=splits.train,
            valid=splits.valid,
            test=splits.test,
            metrics=self.metrics,
            transform=self.transform,
            defaults=self.defaults,
        )

    def encoded(self, store: jl.Store | MemoryStore) -> Encoded:
        """Rows that are about to be scored, with any transform that their batches need."""
        return Encoded(store, self.transform)

    def evaluate(self, scorer: Scorer, encoded: Encoded) -> dict[str, Any]:
        """What `eval` gives for labelled rows."""
        return scorer.scores(encoded, self.metrics)

    def learnt_share(self, encoded: Encoded) -> float:
        """The share of these labelled rows that the run, or one that it continues, has trained on.

        By default the share of their files that are training files.
        """
        learnt = set(self.run.settings.get(TRAINING_FILES, ())) if self.run else set()
        given = file_digests(encoded._paths) if learnt and encoded._paths else []
        return sum(digest in learnt for digest in given) / max(1, len(given))

    def _learnt_keys(self) -> list[RowKeys]:
        """Samples of the rows that the run's chain has learnt. An export holds only a sketch of them."""
        return load_keys(self.run.path) if self.run else []

    def _keys_of(self, encoded: Encoded) -> RowKeys:
        """The same for labelled rows, if the task has `_learnt_keys`."""
        return own_keys(encoded.store)

    def _fingerprint(self, store: jl.Store | MemoryStore) -> str | None:
        """Equal for the same labelled rows, whatever the vocabulary. None if no column can tell."""
        if not (names := [name for name in self._answer_columns if name in store.schema]):
            return None
        digest = xxhash.xxh3_64()
        for column in pa.Table.from_batches(store.batches(names)).columns:
            while pa.types.is_nested(column.type):
                column = pc.list_flatten(column)
            if not pa.types.is_floating(column.type):  # classes may be numbered in another way
                column = pc.index_in(column, pc.unique(column))
            digest.update(np.nan_to_num(column.to_numpy(), nan=-1).tobytes())
        return digest.hexdigest()

    def _compare_with(self, other: Task) -> None:
        """Called in `compare` before rows are encoded, for a task that chooses which of them it scores."""

    def scores_before(self, scorer: Any, paths: Sequence[str]) -> dict[str, Any]:
        """For `--continue-from`: this run's scores on the new run's training files, before that run trains."""
        return scorer.evaluate(paths)

    def predictions(self, scorer: Scorer, encoded: Encoded) -> Iterator[Any]:
        """What `predict` writes, as Arrow tables or dicts of columns: the `copied` columns and the decoded outputs."""
        for rows, outputs in scorer.stream(encoded):
            copied = {"id"}.intersection(rows.schema.names) if encoded.copied is None else encoded.copied
            table = pa.table({name: rows[name] for name in copied} | dict(self.decode(outputs)))
            if encoded.transform is not None and len(table) < len(rows):
                raise jl.JaglineError(
                    f"a batch of {len(rows)} rows gave {len(table)} predictions, which would not line up with the "
                    "input; let the transform drop rows only when ctx.training is true"
                )
            yield table

    def rank_scores(
        self, scorer: Scorer, context: dict[Any, Any], candidates: Candidates
    ) -> tuple[np.ndarray, Callable[[], Mapping[str, float]]]:
        """For `Model.rank`: each candidate's score, or -inf to leave it out, and `Encoded.unknown` of the joined rows.

        `candidates` is an Arrow table or a list of dicts. By default they are joined with the context, and predicted.
        """
        if self._ranked_by not in self.schema.names:
            raise jl.JaglineError(
                f"rank sorts by the column `score`, and this model predicts {', '.join(self.schema.names)}; call "
                "predict on the joined rows, and sort those"
            )
        encoded = scorer.encode(joined_rows(context, candidates))
        return pa.concat_tables(scorer.predict(encoded))[self._ranked_by].to_numpy(), encoded.unknown


def list_entries(rows: pa.RecordBatch) -> np.ndarray:
    """Each row's entries, over all its lists. A list of lists counts its innermost entries."""
    entries = np.zeros(len(rows), np.int64)
    for column in filter(is_list, rows.columns):
        offsets = column.offsets.to_numpy()
        while is_list(column := column.values):
            offsets = column.offsets.to_numpy()[offsets]
        entries += np.diff(offsets)
    return entries


@dataclass(frozen=True)
class Encoded:
    """Rows that are ready for the model, once `transform` has seen their batches.

    Args:
        copied: The store's columns that predictions repeat. By default `id`, if there is one.
        unknown: Gives, for each raw column of ids, the share of the rows whose id the model does not know.
        batch_size: Rows in a batch, if the task's own number does not suit these rows.
        entries: What each row of a record batch costs the model. A batch holds about a million entries at most.
        arrays: Makes the model's batch from a record batch with numpy alone, so that an export needs no torch.
    """

    store: jl.Store | MemoryStore
    transform: Callable[..., Any] | None = None
    _: KW_ONLY
    copied: Sequence[str] | None = None
    unknown: Callable[[], Mapping[str, float]] = dict
    batch_size: int | None = None
    entries: Callable[[pa.RecordBatch], np.ndarray] = list_entries
    arrays: Callable[[pa.RecordBatch], dict[str, Any]] | None = None
    _paths: Sequence[str] = ()  # from which labelled rows were read
    _same_rows: Sequence[jl.Store | MemoryStore] = ()  # in `compare`, each model's store
    _users: Callable[[], np.ndarray | None] = lambda: None  # a number for each row's user
    _parts: Parts | None = None  # if the rows go by once, and this worker gets only some
    _found: dict[str, Any] = field(default_factory=dict)  # `groups`, if `evaluate` has kept them as they went by

    def _in_order(self, own: Iterable[pa.Table]) -> Iterable[pa.Table]:
        """From the tables that each worker makes of its batches, those of all the rows, for worker 0."""
        return own if self._parts is None else self._parts.in_order(own)

    def _column(self, name: str) -> np.ndarray | None:
        """A whole column of numbers, if there is one. In `compare` both models get that of the first which has it."""
        for store in self._same_rows or [self.store]:
            if name in store.schema:
                parts = [as_arrays(batch).get(name) for batch in store.batches([name])]
                return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else None  # type: ignore[arg-type]
        return None

    def _groups(self) -> np.ndarray | None:
        """Each row's group or else its user, if it has one."""
        if self._found and not self._same_rows:
            return self._found["groups"]
        groups = self._column("group")
        if groups is None and "position" in self.store.schema:  # the rows of a log
            return self._column("history")
        return self._users() if groups is None else groups

    def batches(
        self, size: int, most_entries: int = BATCH_ENTRIES, *, padded: bool = False
    ) -> Iterator[pa.RecordBatch]:
        """The rows in order, `size` at a time, or fewer where they have too many entries."""
        parts = [self.store.batches()] if self._parts is None else map(self._parts.read, self._parts.own)
        for rows in chain.from_iterable(_regrouped(part, size) for part in parts):
            if len(rows) == 1:
                yield rows
            else:
                bounds = batch_bounds(self.entries(rows), size, most_entries, padded=padded)
                yield from (rows.slice(start, stop - start) for start, stop in pairwise(bounds))

    def batch(self, rows: pa.RecordBatch) -> Any:
        """These rows, as the model takes them."""
        return self._transformed(MemoryStore(rows).collate(np.arange(len(rows))))

    def _transformed(self, batch: dict[str, Any]) -> Any:
        if self.transform is None:
            return batch
        from jagline.loading._progress import Context, generator_from

        return self.transform(batch, Context(generator_from(0), step=0, epoch=0, training=False))

    def _all_rows(self) -> pa.RecordBatch:
        return next(_regrouped(self.store.batches(), len(self.store)))


def batch_bounds(
    entries: np.ndarray, size: int, most_entries: int = BATCH_ENTRIES, *, padded: bool = False
) -> list[int]:
    """Where to cut rows with these numbers of entries: every `size` rows, and then in half until each batch fits.

    With at most 10 entries, [1, 1, 9, 2] is cut at [0, 2, 3, 4]. With `padded`, each row counts as its batch's longest.
    """

    def ends(start: int, stop: int) -> list[int]:
        cost = int(entries[start:stop].max()) * (stop - start) if padded else entries[start:stop].sum()
        middle = (start + stop) // 2
        return [stop] if cost <= most_entries or middle == start else ends(start, middle) + ends(middle, stop)

    starts = range(0, len(entries), size)
    return [0, *(end for start in starts for end in ends(start, min(start + size, len(entries))))]


def as_arrays(rows: pa.RecordBatch) -> dict[str, Any]:
    """The numeric columns of a batch, with arrays in the place of tensors and `Lists` in the place of `Ragged`."""
    arrays: dict[str, Any] = {}
    for name, column in zip(rows.schema.names, rows.columns, strict=True):
        if is_list(column):
            offsets = column.offsets.to_numpy()  # `flatten` takes several times as long for a row or two
            arrays[name] = Lists(column.values.to_numpy()[offsets[0] : offsets[-1]], offsets[1:] - offsets[:-1])
        elif pa.types.is_fixed_size_list(column.type):
            arrays[name] = column.flatten().to_numpy().reshape(len(rows), -1)
        elif pa.types.is_primitive(column.type):
            arrays[name] = column.to_numpy(zero_copy_only=False)
    return arrays


def _regrouped(batches: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
    """The same rows `size` at a time, so that a row's neighbours do not depend on how its store was written."""
    parts: list[pa.RecordBatch] = []
    wanted = size
    for batch in batches:
        while len(batch) >= wanted:
            yield pa.concat_batches([*parts, batch.slice(0, wanted)]) if parts else batch.slice(0, wanted)
            batch, parts, wanted = batch.slice(wanted), [], size
        if len(batch):
            parts.append(batch)
            wanted -= len(batch)
    if parts:
        yield pa.concat_batches(parts) if len(parts) > 1 else parts[0]
