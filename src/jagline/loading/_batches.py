"""Batches and model outputs: trees of dicts, tuples and lists around tensors, `Ragged` and strings."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagline.loading._kernels import copy_blocks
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
    if _is_branch(tree):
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
    return like(type(tree), [to_device(item, device) for item in tree]) if _is_branch(tree) else tree


def pin_tensors(tree: Any) -> Any:
    def pin(tensor: Tensor) -> Tensor:
        return tensor.pin_memory() if tensor.is_cpu and tensor.layout == torch.strided else tensor

    return map_tensors(tree, pin) if isinstance(tree, (dict, Pair)) else tree


def _is_branch(tree: Any) -> bool:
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


# --- Bringing batches to a GPU: all their tensors in one pinned buffer, and one copy on a stream of its own.

_ALIGNMENT = 256  # as for a separate tensor: alignment picks kernels, and so last bits


class _TensorAt(NamedTuple):
    start: int  # in bytes, within its batch
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]


class _RaggedOf(NamedTuple):
    values: Hashable
    offsets: Hashable
    longest: int


class _Branch(NamedTuple):
    kind: type
    keys: tuple[Any, ...] | None  # of a dict
    children: tuple[Hashable, ...]


class _Constant(NamedTuple):
    value: Any


class _Object(NamedTuple):
    """Text, or anything else that stays outside the buffer. It is moved, if it can be, when the batch is unpacked."""

    kind: type
    name: str


class _Transfer:
    """The bytes of some batches on the device, and the event that marks their arrival."""

    def __init__(self, buffer: Tensor, arrived: torch.cuda.Event | None = None) -> None:
        self._buffer, self._arrived = buffer, arrived

    def receive(self) -> Tensor:
        """The device buffer. The first call makes the current stream, and not the host, wait for the copy."""
        if self._arrived is not None:
            stream = torch.cuda.current_stream(self._buffer.device)
            stream.wait_event(self._arrived)
            self._buffer.record_stream(stream)
            self._arrived = None
        return self._buffer


class StagedBatch:
    """A batch on its way to the device. Batches with equal `layout` and no `objects` differ in their bytes alone."""

    def __init__(self, layout: Hashable, objects: dict[str, Any], transfer: _Transfer, start: int, size: int) -> None:
        self.layout, self.objects = layout, objects
        self._transfer, self._start, self._size = transfer, start, size

    def as_bytes(self) -> Tensor:
        return self._transfer.receive()[self._start : self._start + self._size]

    def to(self, device: torch.device) -> Any:
        """Unpack the batch, with tensors that lie in the device buffer."""
        return self._unpack(self.layout, self._transfer.receive())

    def __deepcopy__(self, memo: Any) -> "StagedBatch":
        return StagedBatch(self.layout, copy.deepcopy(self.objects), _Transfer(self.as_bytes().clone()), 0, self._size)

    def _unpack(self, layout: Any, buffer: Tensor) -> Any:
        match layout:
            case _TensorAt(start, dtype, shape, strides):
                # Views would share one version counter, so that editing one column would look like editing all.
                place = (self._start + start) // dtype.itemsize
                return buffer.new_empty(0, dtype=dtype).set_(buffer.untyped_storage(), place, shape, strides)
            case _RaggedOf(values, offsets, longest):
                return Ragged(self._unpack(values, buffer), self._unpack(offsets, buffer))._cache_longest(longest)
            case _Branch(kind, keys, children):
                items = [self._unpack(child, buffer) for child in children]
                return like(kind, items) if keys is None else dict(zip(keys, items, strict=True))
            case _Object(_, name):
                return to_device(self.objects[name], buffer.device)
        return layout.value


class _Packing:
    """One batch's layout, and the tensors to copy."""

    def __init__(self, batch: Any) -> None:
        self.size = 0
        self.tensors: list[tuple[int, Tensor]] = []
        self.objects: dict[str, Any] = {}
        self.layout = self._describe(batch, "batch")

    def _describe(self, tree: Any, name: str) -> Hashable:
        if type(tree) is Tensor and tree.is_cpu and _is_plain(tree):
            tensor, start = tree if tree.is_contiguous() else tree.clone(), self.size  # a clone has no gaps
            self.tensors.append((start, tensor))
            self.size += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
            return _TensorAt(start, tensor.dtype, tensor.shape, tensor.stride())
        if isinstance(tree, Ragged):
            return _RaggedOf(
                self._describe(tree.values, name), self._describe(tree.offsets, f"{name}.offsets"), tree._longest()
            )
        if type(tree) is dict:
            return _Branch(dict, tuple(tree), tuple(self._describe(tree[key], f"{name}[{key!r}]") for key in tree))
        if _is_branch(tree) and not hasattr(tree, "to"):
            children = (self._describe(item, f"{name}[{index}]") for index, item in enumerate(tree))
            return _Branch(type(tree), None, tuple(children))
        if tree is None or isinstance(tree, (bool, int, float, str)):
            return _Constant(tree)
        self.objects[name] = tree
        return _Object(type(tree), name)


def _is_plain(tensor: Tensor) -> bool:
    """Whether copying the tensor's bytes loses nothing."""
    special = tensor.requires_grad or tensor.is_conj() or tensor.is_neg() or tensor.is_nested or tensor.is_quantized
    return tensor.layout == torch.strided and not special


class Stager:
    """Copies batches to the device through one pinned buffer. Several threads may use it at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # torch hands out streams from a small pool for each priority, so a usual one may be capturing a CUDA graph.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def stage(self, batches: Sequence[Any]) -> list[StagedBatch]:
        packings = [_Packing(batch) for batch in batches]
        starts = np.cumsum([0, *(packing.size for packing in packings)]).tolist()
        blocks = [
            (start + place, tensor.data_ptr(), tensor.nbytes)
            for start, packing in zip(starts, packings, strict=False)
            for place, tensor in packing.tensors
        ]
        transfer = self._copy_to_device(np.array(blocks, np.int64).reshape(-1, 3), starts[-1])
        return [
            StagedBatch(packing.layout, packing.objects, transfer, start, packing.size)
            for start, packing in zip(starts, packings, strict=False)
        ]

    def _copy_to_device(self, blocks: np.ndarray, size: int) -> _Transfer:
        # Leaving a stream selects the one from before, which would make a context on GPU 0 if that were current.
        gpu = -1 if self._stream is None else self._device  # -1 changes nothing
        with torch.cuda.device(gpu), torch.cuda.stream(self._stream):
            pin_tensors = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._stream is not None)
            copy_blocks(blocks, pin_tensors.data_ptr())
            buffer = pin_tensors.to(self._device, non_blocking=True)
            return _Transfer(buffer, None if self._stream is None else self._stream.record_event())
