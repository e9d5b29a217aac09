"""A batch as the named tensors that ONNX takes, and batches of other sizes that are made from one example.

The other batches are cut and repeated from the example, so their values are ones that the model takes.
"""

from collections import Counter, UserDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jagline.loading._batches import like
from jagline.loading._ragged import Ragged
from jagline.util._errors import JaglineError

Axis = tuple[str, int]  # an input's name, and the number of one of its axes


class Leaf(NamedTuple):
    """One tensor of a column. A Ragged's levels count from the outside: 0 is its offsets, and `depth` its values."""

    column: str
    tensor: Tensor
    level: int = 0
    depth: int = 0

    @property
    def is_offsets(self) -> bool:
        return self.level < self.depth

    @property
    def name(self) -> str:
        if self.is_offsets:
            return f"{self.column}_offsets_{self.level + 1}" if self.level else f"{self.column}_offsets"
        return f"{self.column}_values" if self.depth else self.column


def map_columns(tree: Any, root: str, function: Callable[[str, Any], Any], path: str = "") -> Any:
    """Apply `function(name, column)` to all but the containers. What has no key is named `root`, `root_0` and so on."""
    if isinstance(tree, Mapping):
        prefix = f"{path}_" if path else ""
        items = {key: map_columns(value, root, function, f"{prefix}{key}") for key, value in tree.items()}
        return type(tree)(items) if isinstance(tree, UserDict) else items  # a tokenizer's output has attributes too
    if isinstance(tree, (tuple, list)) and any(isinstance(x, (Tensor, Ragged, Mapping, tuple, list)) for x in tree):
        fields = getattr(tree, "_fields", None)
        prefix = f"{path or root}_" if path or not fields else ""
        pairs = zip(fields or range(len(tree)), tree, strict=True)
        return like(type(tree), [map_columns(item, root, function, f"{prefix}{key}") for key, item in pairs])
    return function(path or root, tree)


def columns_of(tree: Any, root: str) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    map_columns(tree, root, lambda name, column: found.append((name, column)))
    return found


def is_numeric(column: Any) -> bool:
    return is_numeric(column.values) if isinstance(column, Ragged) else isinstance(column, Tensor)


def leaves_of(tree: Any, root: str) -> dict[str, Leaf]:
    """The tensors of the numeric columns, by name."""
    leaves: dict[str, Leaf] = {}
    for name, column in columns_of(tree, root):
        for leaf in _leaves(name, column) if is_numeric(column) else ():
            if leaves.setdefault(leaf.name, leaf) is not leaf:
                raise JaglineError(f"two of the model's {root}s would be named {leaf.name!r} in ONNX; rename one")
    return leaves


def with_tensors(batch: Any, tensors: Mapping[str, Tensor]) -> Any:
    """The batch with other tensors for its leaves."""

    def rebuilt(name: str, column: Any) -> Any:
        if not is_numeric(column):
            return column
        values, *levels = (tensors[leaf.name] for leaf in _leaves(name, column))
        column = values
        for offsets in reversed(levels):
            column = Ragged(column, offsets)
        return column

    return map_columns(batch, "input", rebuilt)


def _leaves(name: str, column: Any) -> list[Leaf]:
    """The values, and then the offsets from the outside in."""
    levels = []
    while isinstance(column, Ragged):
        levels.append(column.offsets)
        column = column.values
    depth = len(levels)
    return [Leaf(name, column, depth, depth), *(Leaf(name, x, level, depth) for level, x in enumerate(levels))]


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
