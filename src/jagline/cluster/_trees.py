"""Trees of Python values and tensors as JSON plus raw tensors, so that neither the wire nor the disk holds a pickle."""

import json
import math
from collections import namedtuple
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from jagline.loading._ragged import Ragged
from jagline.util._errors import JaglineError

Kind = TypeVar("Kind", bound=type)

_MESSAGES: dict[tuple[str, ...], type] = {}
_ALIGNMENT = 16
_DEVICE_ALIGNMENT = 256  # as a tensor of its own would have, since kernels are chosen by alignment


def flatten(tree: Any, tensors: list[Tensor]) -> Any:
    """JSON that describes `tree`, whose tensors are appended to `tensors`. Checkpoints depend on this form."""
    if tree is None or isinstance(tree, (bool, int, float, str)):
        return tree
    if isinstance(tree, Tensor):
        tensors.append(tree)
        return {"tensor": len(tensors) - 1}
    if isinstance(tree, list):
        return [flatten(item, tensors) for item in tree]
    if isinstance(tree, tuple):
        return {"tuple": flatten(list(tree), tensors), "fields": getattr(tree, "_fields", None)}
    if isinstance(tree, Mapping):
        return {"dict": [[flatten(key, tensors), flatten(value, tensors)] for key, value in tree.items()]}
    if isinstance(tree, Ragged):
        return {"ragged": flatten([tree.values, tree.offsets], tensors)}
    if isinstance(tree, bytes):
        return {"bytes": tree.hex()}
    if isinstance(tree, np.generic):
        return tree.item()
    if isinstance(tree, np.ndarray):
        return {"array": flatten(torch.tensor(tree), tensors)}
    raise JaglineError(
        f"a {type(tree).__name__} cannot be saved or sent to another worker; use tensors, numbers, strings, "
        "and lists, tuples and dicts of these"
    )


def unflatten(form: Any, tensors: Sequence[Tensor]) -> Any:
    if isinstance(form, list):
        return [unflatten(item, tensors) for item in form]
    if not isinstance(form, dict):
        return form
    if "tensor" in form:
        return tensors[form["tensor"]]
    if "tuple" in form:
        items = unflatten(form["tuple"], tensors)
        return tuple(items) if form["fields"] is None else _named_tuple(*form["fields"])(*items)
    if "dict" in form:
        return dict(unflatten(form["dict"], tensors))
    if "ragged" in form:
        return Ragged(*unflatten(form["ragged"], tensors))
    if "array" in form:
        return unflatten(form["array"], tensors).cpu().numpy()
    return bytes.fromhex(form["bytes"])


def message(kind: Kind) -> Kind:
    """Have a NamedTuple arrive as its own class. It is recognised by its field names, which must be unique."""
    registered = _MESSAGES.setdefault(kind._fields, kind)  # type: ignore[attr-defined]
    assert registered is kind
    return kind


@lru_cache(maxsize=256)  # making a class takes longer than a small model's step
def _named_tuple(*fields: str) -> Any:
    return _MESSAGES.get(fields) or namedtuple("Output", fields)


class Packed(NamedTuple):
    """A tree as bytes. Tensors on a GPU stay there, so packing them does not wait for the device."""

    host: Tensor  # its own length, the length of the JSON, the JSON, then each CPU tensor
    device: Tensor | None  # the other tensors, if there are any


def pack(tree: Any) -> Packed:
    """Checkpoints hold digests of the host part, so its form is fixed."""
    tensors: list[Tensor] = []
    form = flatten(tree, tensors)
    layouts = [
        [str(tensor.dtype).removeprefix("torch."), tensor.shape, *([] if tensor.is_cpu else ["device"])]
        for tensor in tensors
    ]
    header = json.dumps([form, layouts]).encode()
    on_host = [tensor for tensor in tensors if tensor.is_cpu]
    on_device = [tensor for tensor in tensors if not tensor.is_cpu]
    start = _aligned(_ALIGNMENT + len(header), _ALIGNMENT)
    size = start + _size(on_host, _ALIGNMENT)
    lengths = np.array([size, len(header)], np.int64).tobytes()
    host = torch.frombuffer(bytearray((lengths + header).ljust(size, b"\0")), dtype=torch.uint8)
    _copy_in(on_host, host[start:], _ALIGNMENT)
    if not on_device:
        return Packed(host, None)
    device = on_device[0].new_zeros(max(1, _size(on_device, _DEVICE_ALIGNMENT)), dtype=torch.uint8)
    _copy_in(on_device, device, _DEVICE_ALIGNMENT)
    return Packed(host, device)


def unpack(packed: Packed) -> Any:
    """The tree, with tensors that are views of `packed`."""
    end = _ALIGNMENT + int(packed.host[:_ALIGNMENT].numpy().view(np.int64)[1])
    form, layouts = json.loads(packed.host[_ALIGNMENT:end].numpy().tobytes())
    host, device = _Reader(packed.host, end, _ALIGNMENT), _Reader(packed.device, 0, _DEVICE_ALIGNMENT)
    return unflatten(form, [(device if marked else host).read(name, shape) for name, shape, *marked in layouts])


class _Reader:
    def __init__(self, buffer: Any, position: int, alignment: int) -> None:
        self._buffer, self._position, self._alignment = buffer, position, alignment

    def read(self, type_name: str, shape: list[int]) -> Tensor:
        dtype, start = getattr(torch, type_name), _aligned(self._position, self._alignment)
        self._position = start + math.prod(shape) * dtype.itemsize
        return self._buffer[start : self._position].view(dtype).view(shape)


def _copy_in(tensors: list[Tensor], buffer: Tensor, alignment: int) -> None:
    start = 0
    for tensor in tensors:
        buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
        start += _aligned(tensor.nbytes, alignment)


def _size(tensors: list[Tensor], alignment: int) -> int:
    return sum(_aligned(tensor.nbytes, alignment) for tensor in tensors)


def _aligned(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment
