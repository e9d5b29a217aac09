"""What `eval` keeps of each row as it goes by, in a few bytes, and the scores by a column's values."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.features import Features
from jagline.features._targets import Target
from jagline.features.kinds import IdField, Slot
from jagline.formats._chunk import column_key
from jagline.pipeline._task import as_arrays
from jagline.util._blocks import BLOCK_ROWS, GrowingArray, Places, blocks, narrowed
from jagline.util._errors import JaglineError

_MOST_VALUES = 1000

Scores = dict[str, float]


class Values:
    """A column's `distinct` values, and each row's place among them."""

    def __init__(self) -> None:
        self.distinct: Any = None
        self._places, self._new, self._new_rows = GrowingArray(), list[pa.Array](), 0

    def add(self, cells: pa.Array) -> Self:
        self._new.append(cells.cast(pa.large_string()) if cells.type == pa.string() else cells)
        self._new_rows += len(cells)
        if self._new_rows >= max(BLOCK_ROWS, len(self.distinct or ())):  # each time hashes the known values again
            self._number_new()
        return self

    def places(self) -> np.ndarray:
        if self._new:
            self._number_new()
        return self._places.array()

    def _number_new(self) -> None:
        coded = pa.concat_arrays([self.distinct or self._new[0][:0], *self._new]).dictionary_encode()
        self._places.add(coded.indices.to_numpy()[-self._new_rows :].astype(np.min_scalar_type(len(coded.dictionary))))
        self.distinct, self._new, self._new_rows = coded.dictionary, [], 0


class FieldRows(NamedTuple):
    """A column's first field, and the text of each of its table rows: an id, or a bucket."""

    field: int
    names: dict[int, str]
    are_ordered: bool

    @classmethod
    def of(cls, features: Features, slots: list[Slot], column: str) -> Self | None:
        keys = list(map(column_key, features.field_columns))
        if column_key(column) not in keys:
            return None
        slot, kind = slots[field := keys.index(column_key(column))], features._schema.fields[field]
        if (names := kind.row_names(slot)) is None:
            return None
        return cls(field, names | {slot.missing: "", slot.unknown: "(unknown or rare)"}, not isinstance(kind, IdField))


def stored_field(features: Features, column: str) -> FieldRows:
    """For `--by` on rows that were encoded earlier, which have only each cell's id or bucket."""
    if (found := FieldRows.of(features, features._slots(), column)) is None:
        raise JaglineError(
            "encoded rows, such as a run's test split, keep the values of categorical and numeric columns alone, "
            f"and {column!r} is none of these; give the raw files"
        )
    return found


def table_rows(features: Features, arrays: Mapping[str, Any], field: int) -> np.ndarray:
    """Each row's table row for a field that is no list."""
    layout, index = features.layout, arrays["index"]
    if layout.one_per_field:
        return index.values[field :: layout.indexed_fields].copy()
    rows, is_own = np.full(len(index.lengths), 2 * field, np.int32), arrays["field"].values == field
    rows[index.row_ids[is_own]] = index.values[is_own]
    return rows


def user_rows(features: Features, arrays: Mapping[str, Any]) -> np.ndarray:
    """For `as_users`. Rows that were packed earlier have only their users' table rows."""
    return arrays["user"] if "user" in arrays else table_rows(features, arrays, features._schema.user or 0)


def as_users(features: Features, rows: np.ndarray) -> np.ndarray:
    """From the users' table rows, in place if it can be. A row whose user is unknown counts as a user of its own."""
    rows = rows if len(rows) < 2**31 else rows.astype(np.int64)
    for block in blocks(range(len(rows))):
        own = np.arange(*block.indices(len(rows)))  # type: ignore[union-attr]
        rows[block] = np.where(rows[block] >= features._encoder.first_id_row, rows[block], -1 - own)
    return rows


def as_table(columns: Mapping[str, Any]) -> pa.Table:
    def column(cells: Any) -> Any:
        is_matrix = getattr(cells, "ndim", 1) > 1
        return pa.FixedSizeListArray.from_arrays(cells.ravel(), cells.shape[1]) if is_matrix else cells

    return pa.table({name: column(cells) for name, cells in columns.items()})


def joined(tables: Iterable[pa.Table]) -> tuple[dict[str, np.ndarray], Values]:
    """The whole columns of numbers, and `by`."""
    columns, values = defaultdict[str, GrowingArray](GrowingArray), Values()
    for batch in (batch for table in tables for batch in table.to_batches()):
        if "by" in batch.schema.names:
            values.add(batch["by"])
            batch = batch.drop_columns("by")
        for name, cells in as_arrays(batch).items():
            columns[name].add(narrowed(cells) if name in ("label", "weight") else cells)
    return {name: column.array() for name, column in columns.items()}, values


def scores_by(
    target: Target, columns: Mapping[str, Any], values: Values, field: FieldRows | None = None
) -> dict[str, Scores]:
    """`rows` and the scores for each of the commonest values: numbers and ranges in order, others by count.

    The values are text, or else the table rows of `field`.
    """
    places = values.places()
    counts, every = np.zeros(len(values.distinct), np.int64), range(len(places))
    for block in blocks(every):
        np.add.at(counts, places[block], 1)
    table = pa.table({"count": counts, "value": values.distinct})
    chosen = pc.select_k_unstable(table, _MOST_VALUES, [("count", "descending"), ("value", "ascending")])
    shown = dict(zip(chosen.to_pylist(), values.distinct.take(chosen).to_pylist(), strict=True))
    names, order = {place: field.names[key] for place, key in shown.items()} if field else shown, list(shown)
    with suppress(ValueError):
        is_ordered = field and field.are_ordered
        order = sorted(order, key=lambda place: shown[place] if is_ordered else float(names[place] or "-inf"))
    rows = _rows_by_value(places, counts, order)
    return {names[place]: scores_on(target, columns, own) for place, own in zip(order, rows, strict=True)}


def _rows_by_value(places: np.ndarray, counts: np.ndarray, wanted: list[int]) -> list[np.ndarray]:
    """The rows of each wanted value, by a counting sort, since `argsort` would take 8 bytes for each row."""
    ranks = np.full(len(counts), len(wanted), np.int16)
    ranks[wanted] = np.arange(len(wanted))
    ends = counts[wanted].cumsum()
    rows, filled = np.empty(ends[-1], np.min_scalar_type(len(places))), ends - counts[wanted]
    for start in range(0, len(places), BLOCK_ROWS):
        own = ranks[places[start : start + BLOCK_ROWS]]
        sizes = np.bincount(own, minlength=len(wanted))[: len(wanted)]
        targets = np.repeat(filled - sizes.cumsum() + sizes, sizes) + np.arange(sizes.sum())
        rows[targets] = start + np.argsort(own, kind="stable")[: len(targets)]
        filled += sizes
    return np.split(rows, ends[:-1])


def scores_on(target: Target, columns: Mapping[str, Any], rows: Places) -> Scores:
    return {"rows": len(rows)} | {name: float(score) for name, score in target._scores(columns, rows).items()}
