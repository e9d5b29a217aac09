"""Bringing batches to a GPU: all their tensors in one pinned buffer, and one copy on a stream of its own.

Padding follows a tensor's real entries in the buffer, so the same bytes can be unpacked with it or without.
"""

import copy
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagline.loading import _padding
from jagline.loading._batches import is_branch, like, to_device
from jagline.loading._kernels import copy_blocks
from jagline.loading._ragged import Ragged

Capacities = Mapping[str, int]  # the length that each tensor is padded to, by name

_ALIGNMENT = 256  # as for a separate tensor: alignment picks kernels, and so last bits
_COUNTS = "counts"  # a padded batch's last tensor, with the arguments of `Padding.of` for each capacity


class _TensorForm(NamedTuple):
    name: str  # offsets have the name of their Ragged
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    length: int | None  # of the first axis, or for offsets the number of rows. None if it cannot be padded.

    @property
    def room(self) -> int:
        """The bytes that it takes in the buffer."""
        return -(-math.prod(self.shape) * self.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT

    def lengthened(self, length: int) -> "_TensorForm":
        shape = (self.shape[0] + length - (self.length or 0), *self.shape[1:])
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return self._replace(shape=shape, strides=strides, length=length)


class _RaggedOf(NamedTuple):
    values: Hashable
    name: str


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


class BatchLayout(NamedTuple):
    """All that there is to a batch besides its bytes and its objects."""

    tree: Hashable  # with each tensor's name in its place
    tensors: tuple[_TensorForm, ...]
    longest: tuple[tuple[str, int], ...]  # each Ragged's name and longest row; in a padded batch, its fixed width
    capacities: tuple[int, ...] = ()  # of the axes that are padded

    @property
    def lengths(self) -> dict[str, int]:
        return {each.name: each.length for each in self.tensors if each.length is not None}

    def padded(self, choices: Sequence[Capacities]) -> "BatchLayout | None":
        """The layout at the first capacities that hold this batch. An empty axis has nothing to copy, and stays so."""
        for capacities in choices:
            # Tensors with one capacity share its padding, so they must have one length.
            pairs = {(capacities[name], length) for name, length in self.lengths.items() if name in capacities}
            if len(dict(pairs)) < len(pairs) or not any(length for _, length in pairs):
                return None
            if all(length <= capacity for capacity, length in pairs):
                tensors = [
                    each.lengthened(capacities[each.name]) if each.length and each.name in capacities else each
                    for each in self.tensors
                ]
                used = tuple(sorted(capacity for capacity, length in pairs if length))
                counts = _TensorForm(_COUNTS, torch.int64, (len(used), 2), (2, 1), None)
                return BatchLayout(self.tree, (*tensors, counts), (), used)
        return None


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


@dataclass(frozen=True)
class StagedBatch:
    """A batch on its way to the device. Batches with equal `layout` and no `objects` differ in their bytes alone."""

    layout: BatchLayout
    padded_layout: BatchLayout | None  # if the bytes hold padding
    objects: dict[str, Any]
    transfer: _Transfer
    bounds: Sequence[int]  # where each tensor starts in the buffer, and where the last ends
    is_outlier: bool = False  # its job's usual batches are padded, and this one is not

    def as_bytes(self) -> Tensor:
        return self.transfer.receive()[self.bounds[0] : self.bounds[-1]]

    def with_padding(self, widths: Mapping[str, int]) -> "StagedBatch":
        """The batch that unpacks with its padding, and with these fixed widths of its Ragged columns."""
        assert self.padded_layout is not None
        return replace(self, layout=self.padded_layout._replace(longest=tuple(widths.items())))

    def to(self, device: torch.device) -> Any:
        """Unpack the batch, with tensors that lie in the device buffer. Its padding becomes the current one."""
        buffer, layout = self.transfer.receive(), self.layout
        # Views would share one version counter, so that editing one column would look like editing all.
        tensors = {
            name: buffer.new_empty(0, dtype=dtype).set_(buffer.untyped_storage(), start // dtype.itemsize, *place)
            for (name, dtype, *place, _), start in zip(layout.tensors, self.bounds, strict=False)
        }
        axes = zip(layout.capacities, tensors.get(_COUNTS, ()), strict=True)
        widths = [_padding.Width(name, tensors[name], width) for name, width in layout.longest if name in tensors]
        _padding.current.set(
            {capacity: _padding.Padding.of(capacity, *counts) for capacity, counts in axes},
            widths if layout.capacities else (),
        )
        return self._unpack(layout.tree, tensors, {} if layout.capacities else dict(layout.longest), buffer.device)

    def __deepcopy__(self, memo: Any) -> "StagedBatch":
        transfer, bounds = _Transfer(self.as_bytes().clone()), [each - self.bounds[0] for each in self.bounds]
        return replace(self, objects=copy.deepcopy(self.objects), transfer=transfer, bounds=bounds)

    def _unpack(self, tree: Any, tensors: dict[str, Tensor], longest: dict[str, int], device: torch.device) -> Any:
        match tree:
            case str():
                return tensors[tree]
            case _RaggedOf(values, name):
                offsets = tensors[name] if name in tensors else to_device(self.objects[name], device)
                rows = Ragged(self._unpack(values, tensors, longest, device), offsets)
                return rows._cache_longest(longest[name]) if name in longest else rows
            case _Branch(kind, keys, children):
                items = [self._unpack(child, tensors, longest, device) for child in children]
                return like(kind, items) if keys is None else dict(zip(keys, items, strict=True))
            case _Object(_, name):
                return to_device(self.objects[name], device)
        return tree.value


class Packing:
    """One batch's layout, and the tensors to copy."""

    def __init__(self, batch: Any) -> None:
        self.objects: dict[str, Any] = {}
        self.tensors: list[Tensor] = []
        self._forms: list[_TensorForm] = []
        self._longest: dict[str, int] = {}
        tree = self._describe(batch, "batch")
        self.layout = BatchLayout(tree, tuple(self._forms), tuple(self._longest.items()))

    def padding(self, padded: BatchLayout, bounds: Sequence[int], *, poisoned: bool) -> list[tuple[int, Tensor]]:
        """The further tensors to copy for a padded layout, each with its start in the buffer."""
        parts, counts = [], {}
        for tensor, real, form, start in zip(self.tensors, self._forms, padded.tensors, bounds, strict=False):
            if real.length and form.length in padded.capacities:
                counts[form.length] = real.length, (period := 1 if poisoned else real.length)
                sources = np.arange(real.length, form.length) % period
                if form.name in self._longest:  # the further rows of a Ragged are empty
                    sources[:] = real.length
                parts.append((start + tensor.nbytes, tensor.index_select(0, torch.from_numpy(sources))))
        return [*parts, (bounds[-2], torch.tensor([counts[capacity] for capacity in padded.capacities], device="cpu"))]

    def _describe(self, tree: Any, name: str) -> Hashable:
        if type(tree) is Tensor and tree.is_cpu and _is_plain(tree):
            self.tensors.append(tensor := tree if tree.is_contiguous() else tree.clone())  # a clone has no gaps
            length = tensor.shape[0] - (name in self._longest) if tensor.ndim and tensor.is_contiguous() else None
            self._forms.append(_TensorForm(name, tensor.dtype, tensor.shape, tensor.stride(), length))
            return name
        if isinstance(tree, Ragged):
            self._longest[name] = tree._longest()
            self._describe(tree.offsets, name)
            return _RaggedOf(self._describe(tree.values, f"{name}.values"), name)
        if type(tree) is dict:
            return _Branch(dict, tuple(tree), tuple(self._describe(tree[key], f"{name}[{key!r}]") for key in tree))
        if is_branch(tree) and not hasattr(tree, "to"):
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

    def stage(
        self, batches: Sequence[Any], capacities: Sequence[Capacities] = (), *, poisoned: bool = False
    ) -> list[StagedBatch]:
        """Each batch is padded to the first `capacities` that hold it. `poisoned` padding repeats one entry alone."""
        staged, end = [], 0
        parts: list[tuple[int, Tensor]] = []
        for packing in map(Packing, batches):
            padded = packing.layout.padded(capacities)
            bounds = list(accumulate((form.room for form in (padded or packing.layout).tensors), initial=end))
            parts += zip(bounds, packing.tensors, strict=False)
            if padded is not None:
                parts += packing.padding(padded, bounds, poisoned=poisoned)
            staged.append((packing.layout, padded, packing.objects, bounds))
            end = bounds[-1]
        blocks = np.array([(start, tensor.data_ptr(), tensor.nbytes) for start, tensor in parts], np.int64)
        transfer = self._copy_to_device(blocks.reshape(-1, 3), end)
        return [StagedBatch(layout, padded, objects, transfer, bounds) for layout, padded, objects, bounds in staged]

    def _copy_to_device(self, blocks: np.ndarray, size: int) -> _Transfer:
        # Leaving a stream selects the one from before, which would make a context on GPU 0 if that were current.
        gpu = -1 if self._stream is None else self._device  # -1 changes nothing
        with torch.cuda.device(gpu), torch.cuda.stream(self._stream):
            pinned = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._stream is not None)
            copy_blocks(blocks, pinned.data_ptr())
            buffer = pinned.to(self._device, non_blocking=True)
            return _Transfer(buffer, None if self._stream is None else self._stream.record_event())
