"""Batches of other sizes, cut and repeated from the example, so that their values are ones that the model takes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from jagline.exporting.own_model._trees import columns_of, is_numeric, leaves_of, map_columns, with_tensors
from jagline.loading._ragged import Ragged

Axis = tuple[str, int]  # an input's name, and the number of one of its axes


def row_count(batch: Any) -> int:
    """The commonest length of a column. Columns of another length, such as a graph's edges, are not cut by row."""
    lengths = Counter(len(column) for _, column in columns_of(batch, "input") if _has_rows(column))
    return lengths.most_common(1)[0][0] if lengths else 0


def with_rows(batch: Any, count: int, lengths: Sequence[int | None] | None = None) -> Any:
    """`count` of the batch's rows, the longest first, with as many repeats as it takes.

    With `lengths`, one for each row, that row of every Ragged column gets this length, unless it is None.
    """
    rows = row_count(batch)
    sizes = torch.zeros(rows, dtype=torch.int64)
    for _, column in columns_of(batch, "input"):
        if isinstance(column, Ragged) and len(column) == rows:
            sizes += column.lengths
    picked = list(islice(cycle(sizes.argsort(descending=True, stable=True).tolist()), count))

    def resized(name: str, column: Any) -> Any:
        if isinstance(column, list) and len(column) == rows:
            return [column[row] for row in picked]
        if not _has_rows(column) or len(column) != rows:
            return column
        return _with_lengths(column[picked], lengths) if lengths and isinstance(column, Ragged) else column[picked]

    return map_columns(batch, "input", resized)


def other_rows(batch: Any) -> Iterator[tuple[str, Any]]:
    """Batches of other numbers of rows and entries, each with a description for messages."""
    yield "one row", with_rows(batch, 1)
    yield "7 rows", with_rows(batch, 7)
    offsets = [leaf.tensor for leaf in leaves_of(batch, "input").values() if leaf.is_offsets]
    if offsets:
        longest = max(max(each.diff().tolist(), default=0) for each in offsets)
        yield "one entry", with_rows(batch, 1, [1])
        yield "no entries", with_rows(batch, 1, [0])
        yield "no entries", with_rows(batch, 3, [0, 0, 0])
        yield "empty rows", with_rows(batch, 5, [0, None, 0, 1, 0])
        yield f"a row of {longest + 5} entries", with_rows(batch, 2, [2, longest + 5])


def free_axes(batch: Any, works: Callable[[Any], bool]) -> dict[frozenset[Axis], list[Any]]:
    """Groups of axes, besides rows and entries, that can change size together, with batches that show it.

    Ids and their mask must change together, and only equal sizes hint at that. So each axis is tried alone, with
    those of the same size and number, and with all of the same size.
    """
    rows, leaves = row_count(batch), leaves_of(batch, "input")
    groups: dict[tuple[Any, ...], set[Axis]] = defaultdict(set)
    for name, leaf in leaves.items():
        for axis, size in enumerate(leaf.tensor.shape):
            if size > 1 and (axis > 0 or (not leaf.depth and size != rows)):
                for key in ((size, axis, name), (size, axis), (size,)):
                    groups[key].add((name, axis))
    found = {}
    for group, size in {frozenset(group): key[0] for key, group in groups.items()}.items():
        others = dict.fromkeys([1, size // 2, size - 1, size + 3])
        resized = (_with_size(batch, group, other) for other in others)
        if working := [each for each in resized if works(each)]:
            found[group] = working
    return found


def _with_size(batch: Any, axes: frozenset[Axis], size: int) -> Any:
    tensors = {name: leaf.tensor for name, leaf in leaves_of(batch, "input").items()}
    for name, axis in axes:
        tensors[name] = tensors[name].index_select(axis, torch.arange(size) % tensors[name].shape[axis])
    return with_tensors(batch, tensors)


def _with_lengths(rows: Ragged, lengths: Sequence[int | None]) -> Ragged:
    """A row grows by repeating itself. An empty one takes the column's first entries, or zeros if there are none."""
    values = rows.values if len(rows.values) else _one_entry(rows.values)
    own = rows.lengths
    wanted = [int(had) if length is None else length for had, length in zip(own, lengths, strict=True)]
    resized = Ragged.from_lengths(torch.empty(sum(wanted)), wanted)
    starts, spans = rows.offsets[:-1].where(own > 0, 0), own.where(own > 0, len(values))
    return resized.with_values(values[starts[resized.row_ids] + resized.positions % spans[resized.row_ids]])


def _one_entry(values: Tensor | Ragged) -> Tensor | Ragged:
    if isinstance(values, Ragged):
        return Ragged.from_lengths(_one_entry(values.values), [1])
    return values.new_zeros((1, *values.shape[1:]))


def _has_rows(column: Any) -> bool:
    return is_numeric(column) and (isinstance(column, Ragged) or column.ndim > 0)
