"""A batch, or a model's output, as the named tensors that ONNX takes and gives."""

from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from jagline.loading._batches import like
from jagline.loading._ragged import Ragged
from jagline.util._errors import JaglineError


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
