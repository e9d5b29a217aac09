"""Batches and model outputs: trees of dicts, tuples and lists around tensors, `Ragged` and strings."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from jagline._errors import JaglineError
from jagline.loading._ragged import Ragged
from jagline.store._columns import Column, split_text

Batch = dict[str, Any]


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
    if _is_branch(tree):
        return like(type(tree), [map_tensors(item, function) for item in tree])
    return tree


def to_device(tree: Any, device: torch.device) -> Any:
    """An object that can move itself, such as a tokenizer's output or a graph, is asked to."""
    if device.type == "cpu":
        return tree
    if isinstance(tree, (Tensor, Ragged)):
        return tree.to(device, non_blocking=True)
    if hasattr(tree, "to"):
        return tree.to(device)
    if isinstance(tree, Mapping):
        return {key: to_device(value, device) for key, value in tree.items()}
    return like(type(tree), [to_device(item, device) for item in tree]) if _is_branch(tree) else tree


def pinned(tree: Any) -> Any:
    def pin(tensor: Tensor) -> Tensor:
        return tensor.pin_memory() if tensor.is_cpu and tensor.layout == torch.strided else tensor

    return map_tensors(tree, pin) if isinstance(tree, dict) else tree


def _is_branch(tree: Any) -> bool:
    is_text = isinstance(tree, list) and bool(tree) and isinstance(tree[0], (str, bytes))
    return isinstance(tree, (tuple, list)) and not is_text


def join(parts: Sequence[Any]) -> Any:
    """The rows of several batches or outputs, one after another."""
    first = parts[0]
    if isinstance(first, Tensor):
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
        return {key: join([part[key] for part in parts]) for key in first}
    if isinstance(first, tuple):
        return like(type(first), [join(column) for column in zip(*parts, strict=True)])
    if isinstance(first, list):
        return [item for part in parts for item in part]
    if first is None:
        return None
    raise JaglineError(
        f"cannot join outputs of type {type(first).__name__}; return tensors, jl.Ragged, lists with an item per row, "
        "or dicts and tuples of these"
    )


def like(kind: type, items: list[Any]) -> Any:
    """The items as a NamedTuple of this kind, or else as a plain tuple or list."""
    if hasattr(kind, "_fields"):
        return kind(*items)
    return tuple(items) if issubclass(kind, tuple) else items
