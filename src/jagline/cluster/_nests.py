"""Nested values as JSON and a list of tensors, so that neither the wire nor the disk holds a pickle."""

import json
import math
from collections import namedtuple
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagline._errors import JaglineError
from jagline.loading._ragged import Ragged

_ALIGNMENT = 16


def flatten(nest: Any, tensors: list[Tensor]) -> Any:
    """JSON that describes `nest`, whose tensors are appended to `tensors`. Checkpoints depend on this form."""
    if nest is None or isinstance(nest, (bool, int, float, str)):
        return nest
    if isinstance(nest, Tensor):
        tensors.append(nest.detach())
        return {"tensor": len(tensors) - 1}
    if isinstance(nest, list):
        return [flatten(item, tensors) for item in nest]
    if isinstance(nest, tuple):
        return {"tuple": flatten(list(nest), tensors), "fields": getattr(nest, "_fields", None)}
    if isinstance(nest, Mapping):
        return {"dict": [[flatten(key, tensors), flatten(value, tensors)] for key, value in nest.items()]}
    if isinstance(nest, Ragged):
        return {"ragged": flatten([nest.values, nest.offsets], tensors)}
    if isinstance(nest, bytes):
        return {"bytes": nest.hex()}
    if isinstance(nest, np.generic):
        return nest.item()
    if isinstance(nest, np.ndarray):
        return {"array": flatten(torch.tensor(nest), tensors)}
    raise JaglineError(
        f"a {type(nest).__name__} cannot be saved or sent to another worker; use tensors, numbers, strings, "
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
        return tuple(items) if form["fields"] is None else namedtuple("Output", form["fields"])(*items)
    if "dict" in form:
        return dict(unflatten(form["dict"], tensors))
    if "ragged" in form:
        return Ragged(*unflatten(form["ragged"], tensors))
    if "array" in form:
        return unflatten(form["array"], tensors).cpu().numpy()
    return bytes.fromhex(form["bytes"])


def pack(nest: Any, device: torch.device) -> Tensor:
    """One tensor of bytes: its own length, the length of the JSON, the JSON, then each tensor."""
    tensors: list[Tensor] = []
    form = flatten(nest, tensors)
    header = json.dumps(
        [form, [(str(tensor.dtype).removeprefix("torch."), tensor.shape) for tensor in tensors]]
    ).encode()
    sizes = [_aligned(_ALIGNMENT + len(header)), *(_aligned(tensor.nbytes) for tensor in tensors)]
    lengths = np.array([sum(sizes), len(header)], np.int64).tobytes()
    parcel = torch.frombuffer(bytearray((lengths + header).ljust(sum(sizes), b"\0")), dtype=torch.uint8).to(device)
    start = sizes[0]
    for tensor, size in zip(tensors, sizes[1:], strict=True):
        parcel[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        start += size
    return parcel


def unpack(parcel: Tensor) -> Any:
    """The nest, with tensors that are views of `parcel`."""
    start = _ALIGNMENT + int(parcel[:_ALIGNMENT].cpu().numpy().view(np.int64)[1])
    form, layouts = json.loads(parcel[_ALIGNMENT:start].cpu().numpy().tobytes())
    tensors = []
    for name, shape in layouts:
        dtype, start = getattr(torch, name), _aligned(start)
        stop = start + math.prod(shape) * dtype.itemsize
        tensors.append(parcel[start:stop].view(dtype).view(shape))
        start = stop
    return unflatten(form, tensors)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
