"""Which rows a run has learnt from, whether other rows repeat them, and which it leaves for the next run to learn.

A row's key is a hash of its parsed inputs, so it does not depend on the file, the order or the vocabulary. Only the
rows with the lowest keys are kept, so two samples hold the same rows of whatever they have in common.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import safetensors.numpy

from jagline.cluster._team import Team
from jagline.features._reader import RowReader, label_matrix
from jagline.features._samples import RowSample
from jagline.features._splits import content_of
from jagline.formats._keys import KeyIndex, hash_integers
from jagline.loading._memory_store import MemoryStore
from jagline.store._store import Store
from jagline.util._errors import JaglineError
from jagline.util._files import explaining_os_errors, require_version

if TYPE_CHECKING:
    from jagline.features._features import Features

ROW_KEYS = "row-keys.safetensors"  # in a store of labelled rows, and in a run
_VERSION, _SEED = 1, 0x6C726E74
_MOST_ROWS, _MOST_IN_A_CHAIN = 1 << 17, 1 << 20
_DEVIATIONS = 4.5  # by which the rows in common must exceed chance
_FEWEST_DOUBLED = 100
_FEWEST_DISTINCT = 8  # fewer kinds of rows may come in the same numbers by chance
# The share of rows that may repeat in ordinary logs. Without times, a user who does the same again makes an equal row.
_USUAL_REPEATS, _USUAL_WITHOUT_TIMES = 0.01, 0.1

HELD_OUT_ROWS = "held-out.arrow"  # in a run, and in the stores of its training and validation rows
CARRIED_ROWS = "carried.arrow"  # in a continued run: the earlier run's held-out rows, which a resume needs again
_HELD_OUT_VERSION = 1


class KeySampler:
    """Watches parsed rows go by."""

    def __init__(self, reader: RowReader) -> None:
        self._reader, self.sample = reader, RowSample(2, _MOST_ROWS)

    def add(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        if "label" in rows.schema.names:
            labels = np.nan_to_num(label_matrix(rows), nan=-1)
            values = np.stack([labels @ 3.0 ** np.arange(labels.shape[1]), np.nan_to_num(_times(rows))], axis=1)
            self.sample.add(values, hash_integers(content_of(self._reader.inputs_of(rows)), _SEED))
        return rows

    def keys(self) -> "RowKeys":
        labels, times = self.sample.values()
        return RowKeys(self.sample.keys(), labels, times, self.sample.bound)


@dataclass(frozen=True)
class RowKeys:
    """All the rows whose key is at most `bound`. Several labels are kept as one number."""

    keys: np.ndarray
    labels: np.ndarray
    times: np.ndarray
    bound: np.uint64

    @classmethod
    def joined(cls, samples: Sequence[Self]) -> Self:
        """One sample of all their rows. With none, it is empty."""
        keys, labels, times = (
            np.concatenate([np.empty(0, kind), *(getattr(each, name) for each in samples)])
            for name, kind in (("keys", np.uint64), ("labels", float), ("times", float))
        )
        bound = min((each.bound for each in samples), default=np.uint64(0))
        return cls(keys, labels, times, bound).up_to(bound)

    def where(self, kept: np.ndarray, bound: np.uint64 | None = None) -> Self:
        return type(self)(self.keys[kept], self.labels[kept], self.times[kept], self.bound if bound is None else bound)

    def up_to(self, bound: np.uint64) -> Self:
        return self.where(self.keys <= bound, min(bound, self.bound))

    def are_doubled(self) -> bool:
        """Whether the rows are of many kinds, and nearly all of these come an even number of times."""
        counts = np.unique(hash_integers(self.keys, self.times.view(np.uint64)), return_counts=True)[1]
        return len(counts) >= _FEWEST_DOUBLED and bool((counts % 2 == 0).mean() > 0.9)

    def share_in(self, other: Self) -> float:
        """The share of these rows that are `other`'s own, and not just equal to some by chance."""
        mine, theirs = self.up_to(other.bound), other.up_to(self.bound)
        if not (len(mine.keys) and len(theirs.keys)):
            return 0.0
        keys, labels = np.append(mine.keys, theirs.keys), np.append(mine.labels, theirs.labels).view(np.uint64)
        is_mine, is_timed = np.arange(len(keys)) < len(mine.keys), mine.times.any() and theirs.times.any()
        # A row at the same time is the same row, even if its label has been corrected.
        second = np.append(mine.times, theirs.times).view(np.uint64) if is_timed else labels
        _, cells, sizes = np.unique(hash_integers(keys, second), return_inverse=True, return_counts=True)
        own = np.bincount(cells, is_mine)
        if len(sizes) >= _FEWEST_DISTINCT and (2 * own == sizes).all():
            return 1.0
        common, deviation = _in_common(own, sizes, is_mine.mean())
        common -= 0 if is_timed else _come_back(keys, labels, is_mine)
        return min(1.0, common / (own / np.maximum(sizes - 1, 1)).sum()) if common > _DEVIATIONS * deviation else 0.0


def _in_common(own: np.ndarray, sizes: np.ndarray, share: float) -> tuple[float, float]:
    """The rows that two samples have in common, and the deviation of that figure if they have none.

    A kind of row occurs `sizes` times, `own` of them in the first sample, which has `share` of all rows. By chance,
    equal rows are as likely within a sample as across the two; a row in common adds a pair across. A kind's pairs are
    divided by its size, so that the commonest kinds do not drown the rest.
    """
    others, odds, weights = sizes - own, share / (1 - share), 1 / np.maximum(sizes - 1, 1)
    excess = own * others - (own * (own - 1) / odds + others * (others - 1) * odds) / 2
    return float(weights @ excess), math.sqrt((sizes * weights)[sizes > 1].sum() / 2)


def _come_back(keys: np.ndarray, labels: np.ndarray, is_mine: np.ndarray) -> float:
    """A generous count of the inputs that occur once in each sample because they come back, as in a daily summary.

    They give themselves away by labels that differ, which those of a repeated row do not.
    """
    _, first, kinds, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    differ = (sizes == 2) & (np.bincount(kinds, labels != labels[first][kinds]) > 0)
    excess, deviation = _in_common(np.bincount(kinds, is_mine)[differ], sizes[differ], is_mine.mean())
    by_chance = 1 - np.square(np.unique(labels, return_counts=True)[1] / len(labels)).sum()
    return 3 * excess / by_chance if excess > 3 * deviation else 0.0


def own_keys(rows: Store | MemoryStore) -> RowKeys:
    """Of the rows that were read, without any that were carried."""
    return RowKeys.joined((load_keys(rows.path) if isinstance(rows, Store) else rows._row_keys)[:1])


def repeats(features: "Features", rows: Store | MemoryStore, learnt: Sequence[RowKeys]) -> dict[str, Any]:
    """The `share` of the rows that are among the learnt, and how many `runs_ago` most were. Empty if hardly any are."""
    own = own_keys(rows)
    least = _USUAL_WITHOUT_TIMES if features._schema.time is None else _USUAL_REPEATS
    shares = np.array([own.share_in(each) for each in learnt])
    for run in np.flatnonzero(shares).tolist():  # the few rows that come back daily must not add up over the runs
        if max(shares[run], learnt[run].share_in(own)) <= least:
            shares[run] = 0
    if shares.sum() <= least:
        return {}
    return {"share": min(1.0, float(shares.sum())), "runs_ago": len(shares) - int(shares.argmax())}


def save_keys(path: Path, samples: Sequence[RowKeys]) -> None:
    """A long chain's samples are thinned, the largest first, to a fixed total."""
    most = _MOST_ROWS
    while sum(min(len(each.keys), most) for each in samples) > _MOST_IN_A_CHAIN:
        most //= 2
    samples = [each.up_to(np.sort(each.keys)[most - 1]) if len(each.keys) > most else each for each in samples]
    arrays = {name: np.concatenate([getattr(each, name) for each in samples]) for name in ("keys", "labels", "times")}
    arrays["sizes"] = np.array([len(each.keys) for each in samples])
    arrays |= {"bounds": np.array([each.bound for each in samples], np.uint64), "version": np.array([_VERSION])}
    with explaining_os_errors(f"write {path}"):
        path.write_bytes(safetensors.numpy.save(arrays))


def load_keys(folder: Path) -> list[RowKeys]:
    """Those of a chain's runs, oldest first, or a store's: of the rows that were read, and of any that were carried.

    Exports and earlier releases have none.
    """
    if not (path := folder / ROW_KEYS).exists():
        return []
    try:
        arrays = safetensors.numpy.load_file(path)
        require_version(path, "row keys", int(arrays["version"][0]), _VERSION)
        parts = (np.split(arrays[name], arrays["sizes"].cumsum()[:-1]) for name in ("keys", "labels", "times"))
        return [RowKeys(*each) for each in zip(*parts, arrays["bounds"], strict=True)]
    except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
        raise JaglineError(f"{path} is damaged; restore it, or pack or train again") from error


# --- Held-out rows, which are kept as parsed rows with their ids' text, since the vocabulary has not counted them.


@contextmanager
def keeping(path: Path) -> Iterator[Callable[[pa.RecordBatch], None]]:
    """A function that writes batches to a file, which is made only if they have rows."""
    writer = None

    def keep(batch: pa.RecordBatch) -> None:
        nonlocal writer
        if not len(batch):
            return
        with explaining_os_errors(f"write {path}"):
            if writer is None:
                schema = batch.schema.with_metadata({"version": str(_HELD_OUT_VERSION)})
                options = pa.ipc.IpcWriteOptions(compression="zstd")
                writer = stack.enter_context(pa.ipc.new_stream(str(path), schema, options=options))
            writer.write_batch(batch)

    with ExitStack() as stack:
        yield keep


def read_kept(path: Path | None) -> Iterator[pa.RecordBatch]:
    if path is not None and path.exists():
        with explaining_os_errors(f"read {path}"), pa.ipc.open_stream(str(path)) as batches:
            require_version(path, "held-out rows", int(batches.schema.metadata[b"version"]), _HELD_OUT_VERSION)
            yield from (batch.replace_schema_metadata() for batch in batches)


class Carrying:
    """Puts an earlier run's held-out rows after today's own, except for those that today's files have too.

    If today's rows lie among the held-out ones in time, the held-out rows after them wait for a later run.

    Attributes:
        own, added: Samples of today's rows, and of those that were added.
        rows: How many were added.
    """

    def __init__(self, reader: RowReader, path: Path | None) -> None:
        self._reader, self._path = reader, path
        self.own, self.added, self.rows = KeySampler(reader), KeySampler(reader), 0
        self._waiting_after: float | None = None
        self._held, self._latest = KeySampler(reader), -np.inf
        self._keys = [_whole_row_keys(reader, self._held.add(rows)) for rows in read_kept(path)]
        distinct = np.unique(np.concatenate([np.empty(0, np.uint64), *self._keys]))
        self._index, self._is_given = KeyIndex(distinct), np.zeros(len(distinct) + 1, bool)

    @property
    def metadata(self) -> dict[str, Any]:
        """For the store of the rows."""
        return {"carried": self.rows, "waiting_after": self._waiting_after} if self._path else {}

    def watch(self, rows: pa.RecordBatch) -> None:
        """Is given today's rows."""
        self.own.add(rows)
        if self._keys:
            self._is_given[self._index.find(_whole_row_keys(self._reader, rows))] = True  # the last place is for -1
            self._latest = np.fmax.reduce(_times(rows), initial=self._latest)

    def rest(self, team: Team) -> Iterator[pa.RecordBatch]:
        """The rows to add, once each worker has watched its share of today's."""
        team.merged(self.own.sample)
        if not self._keys:
            return
        held, keys, index = self._held, self._keys, self._index
        given, latest = zip(*team.gathered((np.packbits(self._is_given), self._latest)), strict=True)
        is_given = np.unpackbits(np.bitwise_or.reduce(given), count=len(self._is_given)).view(bool)
        theirs, own = held.keys(), self.own.keys()
        # Rows that are equal by chance are not the same rows, unless their times are precise.
        is_given &= len(np.unique(theirs.times)) > max(1, len(theirs.times) / 2) or theirs.share_in(own) > 0
        if theirs.times.any() and own.times.any() and np.median(own.times) >= theirs.times.min():
            self._waiting_after = float(max(latest))
        for rows, own_keys in zip(read_kept(self._path), keys, strict=True):
            if len(rows := rows.filter(~is_given[index.find(own_keys)] & ~_is_after(rows, self._waiting_after))):
                self.rows += len(rows)
                if self._reader.schema.target.whole_groups:  # each day's queries may be numbered from 1
                    others = pa.array(~rows["group"].to_numpy())
                    rows = rows.set_column(rows.schema.get_field_index("group"), "group", others)
                yield self.added.add(rows)


def still_held_out(
    reader: RowReader, own: Path | None, carried: Path | None, waiting_after: float | None
) -> Iterator[pa.RecordBatch]:
    """A run's `own` held-out rows, and then those of the `carried` ones that `Carrying` left waiting."""
    keys = [np.empty(0, np.uint64)]
    for rows in read_kept(own):
        keys.append(_whole_row_keys(reader, rows))
        yield rows
    for rows in read_kept(carried):
        if len(rows := rows.filter(_is_after(rows, waiting_after))):
            yield rows.filter(~np.isin(_whole_row_keys(reader, rows), np.concatenate(keys)))


def _whole_row_keys(reader: RowReader, rows: pa.RecordBatch) -> np.ndarray:
    return content_of([*reader.inputs_of(rows), pa.array(_times(rows))])


def _times(rows: pa.RecordBatch) -> np.ndarray:
    return rows["time"].to_numpy() if "time" in rows.schema.names else np.zeros(len(rows))


def _is_after(rows: pa.RecordBatch, time: float | None) -> np.ndarray:
    return _times(rows) > (np.inf if time is None else time)
