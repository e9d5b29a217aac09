"""Batches and model outputs: trees of dicts, tuples and lists around tensors, `Ragged` and strings."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jagline.loading._ragged import Ragged
from jagline.store._columns import Column, split_text
from jagline.util._errors import JaglineError

Batch = dict[str, Any]


class Pair(NamedTuple):
    """A batch of a Dataset whose rows are an input and a target."""

    x: Any
    y: Any


def columns_of(batch: Any, target: str) -> Mapping[str, Any]:
    """A batch's named parts. The `y` of a pair or of a PyG graph also appears under the target's name."""
    if isinstance(batch, Mapping):
        return batch
    parts = batch._asdict() if isinstance(batch, Pair) else batch.to_dict() if hasattr(batch, "to_dict") else {}
    return {target: parts["y"]} | parts if "y" in parts else parts


def assemble(column: Column, buffers: Sequence[Tensor]) -> Any:
    """A column as a batch holds it, from its offset levels followed by its values."""
    value: Any = buffers[-1]
    if column.is_text:
        value = split_text(value.numpy().tobytes(), buffers[-2].tolist(), column.dtype)
    for level in range(column.depth - 1, -1, -1):
        value = Ragged(value, buffers[level])
    return value


def map_tensors(tree: Any, function: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, Ragged):
        return Ragged(map_tensors(tree.values, function), function(tree.offsets))
    if isinstance(tree, Mapping):
        return {key: map_tensors(value, function) for key, value in tree.items()}
    if is_branch(tree):
        return like(type(tree), [map_tensors(item, function) for item in tree])
    return tree


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(tree, lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return found


def joinable_outputs(output: Any) -> Any:
    """A dict of outputs without the entries that cannot be joined or sent, such as a transformer's cache."""
    if not isinstance(output, Mapping):
        return output
    kinds = (Tensor, Ragged, Mapping, tuple, list, type(None))
    return {name: joinable_outputs(value) for name, value in output.items() if isinstance(value, kinds)}


def to_device(tree: Any, device: torch.device) -> Any:
    """Move a batch to a device. An object with a `to` method, such as a tokenizer's output or a graph, moves itself."""
    if device.type == "cpu":
        return tree
    if isinstance(tree, (Tensor, Ragged)):
        return tree.to(device, non_blocking=True)
    if hasattr(tree, "to"):
        return tree.to(device)
    if isinstance(tree, Mapping):
        return {key: to_device(value, device) for key, value in tree.items()}
    return like(type(tree), [to_device(item, device) for item in tree]) if is_branch(tree) else tree


def pin_tensors(tree: Any) -> Any:
    def pin(tensor: Tensor) -> Tensor:
        return tensor.pin_memory() if tensor.is_cpu and tensor.layout == torch.strided else tensor

    return map_tensors(tree, pin) if isinstance(tree, (dict, Pair)) else tree


def is_branch(tree: Any) -> bool:
    is_text = isinstance(tree, list) and bool(tree) and isinstance(tree[0], (str, bytes))
    return isinstance(tree, (tuple, list)) and not is_text


def join(parts: Sequence[Any], *, padding: int | None = None, sizes: Sequence[int] | None = None) -> Any:
    """The rows of several batches or outputs, one after another.

    With `padding`, their second axes may differ. With the parts' `sizes` in rows, single numbers are averaged.
    """
    first = parts[0]
    if (
        isinstance(first, Tensor)
        and sizes is not None
        and first.is_floating_point()
        and not any(part.ndim for part in parts)
    ):
        return first + sum((part - first) * (size / sum(sizes)) for part, size in zip(parts, sizes, strict=True))
    if isinstance(first, Tensor):
        if padding is not None and all(part.ndim > 1 for part in parts):
            longest = max(part.shape[1] for part in parts)
            parts = [_pad(part, longest, padding if part.dtype.is_signed else 0) for part in parts]
        shapes = {tuple(part.shape[1:]) for part in parts}
        if len(shapes) > 1:
            raise JaglineError(
                f"the model's rows have different shapes in different batches, {sorted(shapes)[:4]}, so they cannot be "
                "joined; return a jl.Ragged in place of a padded tensor"
            )
        return torch.cat([torch.atleast_1d(part) for part in parts])
    if isinstance(first, Ragged):
        return Ragged.from_lengths(join([part.values for part in parts]), torch.cat([part.lengths for part in parts]))
    if isinstance(first, Mapping):
        return {key: join([part[key] for part in parts], padding=padding, sizes=sizes) for key in first}
    if isinstance(first, tuple):
        return like(type(first), [join(column, padding=padding, sizes=sizes) for column in zip(*parts, strict=True)])
    if isinstance(first, list):
        return [item for part in parts for item in part]
    if first is None:
        return None
    raise JaglineError(
        f"cannot join outputs of type {type(first).__name__}; return tensors, jl.Ragged, lists with an item per row, "
        "or dicts and tuples of these"
    )


def _pad(rows: Tensor, length: int, value: int) -> Tensor:
    if rows.shape[1] == length:
        return rows
    return torch.cat([rows, rows.new_full((len(rows), length - rows.shape[1], *rows.shape[2:]), value)], 1)


def like(kind: type, items: list[Any]) -> Any:
    """The items as a NamedTuple of this kind, or else as a plain tuple or list."""
    if hasattr(kind, "_fields"):
        return kind(*items)
    return tuple(items) if issubclass(kind, tuple) else items
