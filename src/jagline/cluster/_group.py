"""The collectives that training needs, on torch.distributed or Horovod, and the encoding of what they carry.

Every member of a group must call the same collectives in the same order.
"""

import itertools
import json
import math
import socket
from abc import ABC, abstractmethod
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist
from torch import Tensor

from jagline.cluster._status import Activity, Status
from jagline.loading._ragged import Ragged
from jagline.util._errors import JaglineError, import_extra
from jagline.util._messages import say

# --- Encoding trees of values as JSON plus raw tensors, so that neither the wire nor the disk holds a pickle.

_MessageType = TypeVar("_MessageType", bound=type)

_MESSAGES: dict[tuple[str, ...], type] = {}
_ALIGNMENT = 16
_DEVICE_ALIGNMENT = 256  # as for a separate tensor, since alignment picks kernels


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
    if isinstance(tree, pa.RecordBatch):
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), tree.schema) as writer:
            writer.write_batch(tree)
        return {"batch": flatten(np.frombuffer(sink.getvalue(), np.uint8), tensors)}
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
    if "batch" in form:
        return pa.ipc.open_stream(pa.py_buffer(unflatten(form["batch"], tensors))).read_next_batch()
    return bytes.fromhex(form["bytes"])


def message(kind: _MessageType) -> _MessageType:
    """Register a NamedTuple, so that `unflatten` restores its class. It is known by its unique field names."""
    registered = _MESSAGES.setdefault(kind._fields, kind)  # type: ignore[attr-defined]
    assert registered is kind
    return kind


@lru_cache(maxsize=256)  # making a class takes longer than a small model's step
def _named_tuple(*fields: str) -> Any:
    return _MESSAGES.get(fields) or namedtuple("Output", fields)


class PackedTree(NamedTuple):
    """A tree as bytes. Tensors on a GPU stay there, so packing them does not wait for the device."""

    host: Tensor  # its own length, the length of the JSON, the JSON, then each CPU tensor
    device: Tensor | None  # the other tensors, if there are any


def pack(tree: Any) -> PackedTree:
    """Encode a tree as bytes. Checkpoints hold digests of the host part, so its form must not change."""
    tensors: list[Tensor] = []
    form = flatten(tree, tensors)
    layouts = [
        [str(tensor.dtype).removeprefix("torch."), tensor.shape, *([] if tensor.is_cpu else ["device"])]
        for tensor in tensors
    ]
    header = json.dumps([form, layouts]).encode()
    on_host = [tensor for tensor in tensors if tensor.is_cpu]
    on_device = [tensor for tensor in tensors if not tensor.is_cpu]
    start = _round_up(_ALIGNMENT + len(header), _ALIGNMENT)
    size = start + _size(on_host, _ALIGNMENT)
    lengths = np.array([size, len(header)], np.int64).tobytes()
    host = torch.frombuffer(bytearray((lengths + header).ljust(size, b"\0")), dtype=torch.uint8)
    _copy_in(on_host, host[start:], _ALIGNMENT)
    if not on_device:
        return PackedTree(host, None)
    device = on_device[0].new_zeros(max(1, _size(on_device, _DEVICE_ALIGNMENT)), dtype=torch.uint8)
    _copy_in(on_device, device, _DEVICE_ALIGNMENT)
    return PackedTree(host, device)


def unpack(packed: PackedTree) -> Any:
    """The tree, with tensors that are views of `packed`."""
    end = _ALIGNMENT + int(packed.host[:_ALIGNMENT].numpy().view(np.int64)[1])
    form, layouts = json.loads(packed.host[_ALIGNMENT:end].numpy().tobytes())
    host, device = _Reader(packed.host, end, _ALIGNMENT), _Reader(packed.device, 0, _DEVICE_ALIGNMENT)
    return unflatten(form, [(device if marked else host).read(name, shape) for name, shape, *marked in layouts])


class _Reader:
    def __init__(self, buffer: Any, position: int, alignment: int) -> None:
        self._buffer, self._position, self._alignment = buffer, position, alignment

    def read(self, type_name: str, shape: list[int]) -> Tensor:
        dtype, start = getattr(torch, type_name), _round_up(self._position, self._alignment)
        self._position = start + math.prod(shape) * dtype.itemsize
        return self._buffer[start : self._position].view(dtype).view(shape)


def _copy_in(tensors: list[Tensor], buffer: Tensor, alignment: int) -> None:
    start = 0
    for tensor in tensors:
        buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
        start += _round_up(tensor.nbytes, alignment)


def _size(tensors: list[Tensor], alignment: int) -> int:
    return sum(_round_up(tensor.nbytes, alignment) for tensor in tensors)


def _round_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


# --- Groups.

_NOTHING = PackedTree(torch.empty(0, dtype=torch.uint8, device="cpu"), None)
_HEADER = np.dtype([(name, np.int64) for name in ("host", "device", "largest_host", "largest_device")])  # in bytes
_LEAST_CAPACITY = 256


class Group:
    """A process's rank and device in its job. This base class is a job of one process, with nothing to send.

    The `_object` collectives carry trees of plain values and tensors. A tensor that is sent from a GPU arrives on the
    receiver's device; all else goes through the CPU. A collective that recurs with similar sizes should name a `topic`:
    its last size is then remembered, which saves a round trip.
    """

    rank = 0
    size = 1

    def __init__(self, device: torch.device, status: Status) -> None:
        self.device = device
        self.status = status

    def all_to_all_object(self, trees: Sequence[Any], topic: str = "") -> list[Any]:
        """Give `trees[r]` to member r, and return what each member gave to this one."""
        return list(trees)

    def all_gather_object(self, tree: Any, topic: str = "") -> list[Any]:
        """Every member's tree, in order of rank."""
        return self.all_to_all_object([tree] * self.size, topic)

    def gather_object(self, tree: Any) -> list[Any]:
        """Every member's tree for member 0. The others get an empty list."""
        trees = self.all_to_all_object([tree, *[None] * (self.size - 1)])
        return [] if self.rank else trees

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send `sent[r]` of the rows to each member r in turn, and return the `received[r]` rows from each, joined."""
        return rows

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite a contiguous CPU tensor with member 0's."""

    def subgroup(self, count: int) -> "Group | None":
        """The first members, as a group with its own order of collectives. All call this; the rest get None."""
        return self


class DistributedGroup(Group, ABC):
    """A group of several processes. A back end supplies three operations on dense tensors; the rest uses those."""

    def __init__(self, rank: int, size: int, device: torch.device, status: Status) -> None:
        super().__init__(device, status)
        self.rank, self.size = rank, size
        self._capacities: dict[str, int] = {}

    @abstractmethod
    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor: ...

    @abstractmethod
    def _all_reduce_async(self, tensor: Tensor) -> Callable[[], object]: ...

    @abstractmethod
    def _broadcast(self, tensor: Tensor) -> None: ...

    def all_to_all_object(self, trees: Sequence[Any], topic: str = "") -> list[Any]:
        with self.status.doing(Activity.NO_TIMEOUT):  # a whole evaluation's outputs may be in here
            others = [None if rank == self.rank else tree for rank, tree in enumerate(trees)]
            distinct = {id(tree): tree for tree in others}
            packed = {key: _NOTHING if tree is None else pack(tree) for key, tree in distinct.items()}
        arrived = self._all_to_all_packed([packed[id(tree)] for tree in others], topic)
        with self.status.doing(Activity.NO_TIMEOUT):
            found = [unpack(message) if len(message.host) else None for message in arrived]
        found[self.rank] = trees[self.rank]
        return found

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        with self.status.doing(Activity.WAITING):
            return self._all_to_all(rows, sent, received)

    def all_gather(self, part: Tensor) -> Tensor:
        """[members, length], from each member's flat tensor of that length."""
        # gloo's all-to-all is one round of messages; its all-gather passes them round a ring, with extra copies.
        ones = [1] * self.size
        return self.all_to_all(part.expand(self.size, -1).contiguous(), ones, ones)

    def all_reduce_async(self, tensor: Tensor) -> Callable[[], None]:
        """Begin to replace `tensor` with its sum over the members, and return a function that waits for it."""
        with self.status.doing(Activity.WAITING):  # NCCL's first operation waits for the others, to connect
            finish = self._all_reduce_async(tensor)

        def wait() -> None:
            with self.status.doing(Activity.WAITING):
                finish()

        return wait

    def broadcast(self, tensor: Tensor) -> None:
        with self.status.doing(Activity.WAITING):
            self._broadcast(tensor.view(-1).view(torch.uint8))

    def _all_to_all_packed(self, messages: list[PackedTree], topic: str) -> list[PackedTree]:
        """Exchange messages whose sizes the receivers do not know, usually in a single collective.

        The first collective carries a header, and each message's start up to the topic's capacity, which all members
        know. A second carries what did not fit, and a third any GPU tensors. The first runs on the CPU, so that is
        where the host waits for a late member, in sight of the watchdog.
        """
        capacity = self._capacities.get(topic, _LEAST_CAPACITY)
        headers, starts = self._all_to_all_starts(messages, capacity)
        hosts = [start[:size] for start, size in zip(starts, headers["host"].tolist(), strict=True)]
        if (largest := int(headers["largest_host"].max())) > capacity:
            sizes = (headers["host"] - capacity).clip(min=0).tolist()
            rests = self._all_to_all_bytes([message.host[capacity:] for message in messages], sizes)
            hosts = [torch.cat(parts) for parts in zip(hosts, rests, strict=True)]
        if topic:  # it shrinks slowly, since sizes vary from step to step
            self._capacities[topic] = (max(largest + largest // 8, capacity - capacity // 32) // 256 + 1) * 256
        if not headers["largest_device"].any():
            return [PackedTree(host, None) for host in hosts]
        empty = torch.empty(0, dtype=torch.uint8, device=self.device)
        parts = [empty if message.device is None else message.device for message in messages]
        return list(map(PackedTree, hosts, self._all_to_all_bytes(parts, headers["device"].tolist())))

    def _all_to_all_starts(self, messages: list[PackedTree], capacity: int) -> tuple[np.ndarray, Tensor]:
        """From each member, a header and the first `capacity` bytes of its message's host part."""
        sizes = [(len(host), 0 if device is None else len(device)) for host, device in messages]
        largest = tuple(map(max, zip(*sizes, strict=True)))
        outgoing = np.zeros((self.size, _HEADER.itemsize + capacity), np.uint8)
        outgoing[:, : _HEADER.itemsize].view(_HEADER)[:, 0] = [size + largest for size in sizes]
        for row, message in zip(outgoing, messages, strict=True):
            row[_HEADER.itemsize :][: len(message.host)] = message.host.numpy()[:capacity]
        ones = [1] * self.size
        arrived = self.all_to_all(torch.from_numpy(outgoing), ones, ones)
        return arrived.numpy()[:, : _HEADER.itemsize].view(_HEADER)[:, 0], arrived[:, _HEADER.itemsize :]

    def _all_to_all_bytes(self, parts: list[Tensor], received: list[int]) -> Sequence[Tensor]:
        return self.all_to_all(torch.cat(parts), [len(part) for part in parts], received).split(received)


# --- A group on torch.distributed: gloo for everything, except NCCL for GPU tensors when each member has its own GPU.

# torch has no public call that aborts a group and also forgets it.
_abort = getattr(dist.distributed_c10d, "_abort_process_group", dist.destroy_process_group)


def connect(
    choose_device: Callable[[int, list[str]], torch.device], status: Status, timeout: timedelta
) -> "TorchGroup":
    """A group of all processes in torch's default group. `choose_device` gets this rank and all host names."""
    with status.doing(Activity.WAITING):
        world = TorchGroup(torch.device("cpu"), status, timeout, dist.new_group(timeout=timeout, backend="gloo"))
    world.device = choose_device(world.rank, world.all_gather_object(socket.gethostname()))
    own_gpu = str(torch.cuda.get_device_properties(world.device).uuid) if world.device.type == "cuda" else None
    world.gpus = world.all_gather_object(own_gpu)
    world.nccl = world.nccl_for(world.size)
    gpus = [gpu for gpu in world.gpus if gpu]
    if len(set(gpus)) < len(gpus) and world.rank == 0:
        shared = "one GPU" if len(set(gpus)) == 1 else f"{len(set(gpus))} GPUs"
        say(f"{len(gpus)} workers share {shared} and talk through the CPU, which is slower than one worker a GPU")
    return world


class TorchGroup(DistributedGroup):
    def __init__(self, device: torch.device, status: Status, timeout: timedelta, gloo: Any, nccl: Any = None) -> None:
        super().__init__(dist.get_rank(gloo), dist.get_world_size(gloo), device, status)
        self._timeout, self._gloo, self.nccl = timeout, gloo, nccl
        self.gpus: list[str | None] = []  # an identifier of each member's GPU
        self._subgroups: list[TorchGroup] = []

    def nccl_for(self, count: int) -> Any:
        """An NCCL group of the first members, unless one has no GPU or shares it. All members call this."""
        gpus = self.gpus[:count]
        if count == 1 or None in gpus or len(set(gpus)) < count or not dist.is_nccl_available():
            return None
        with self.status.doing(Activity.WAITING):
            return dist.new_group(list(range(count)), timeout=self._timeout, backend="nccl")

    def subgroup(self, count: int) -> Group | None:
        with self.status.doing(Activity.WAITING):
            gloo = dist.new_group(list(range(count)), timeout=self._timeout, backend="gloo")
        nccl = self.nccl_for(count)
        if self.rank >= count:
            return None
        self._subgroups.append(TorchGroup(self.device, self.status, self._timeout, gloo, nccl))
        return self._subgroups[-1] if count > 1 else Group(self.device, self.status)

    def close(self, *, failed: bool) -> None:
        """Close this group's connections, and those of its subgroups.

        gloo's connections close first, since that is how the other members learn of a failure. NCCL's orderly end waits
        for all members, who after a failure may never come, so it is then aborted.
        """
        groups = [*self._subgroups, self]
        for group in groups:
            dist.destroy_process_group(group._gloo)
            del group._gloo  # its sockets close only when the last reference goes
        for group in groups:
            if group.nccl is not None:
                (_abort if failed else dist.destroy_process_group)(group.nccl)

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        members, outgoing = (self.nccl, rows) if rows.is_cuda and self.nccl is not None else (self._gloo, rows.cpu())
        arrived = outgoing.new_empty((sum(received), *rows.shape[1:]))
        dist.all_to_all_single(arrived, outgoing, received, sent, group=members)
        return arrived.to(rows.device)

    def _all_reduce_async(self, tensor: Tensor) -> Callable[[], object]:
        members = self.nccl if tensor.is_cuda and self.nccl is not None else self._gloo
        return dist.all_reduce(tensor, group=members, async_op=True).wait

    def _broadcast(self, tensor: Tensor) -> None:
        dist.broadcast(tensor, 0, group=self._gloo)


# --- A group on Horovod.

_GROUP_NUMBERS = itertools.count()


class HorovodGroup(DistributedGroup):
    """A group on Horovod, which matches operations by name, so each group numbers its own."""

    def __init__(self, device: torch.device, status: Status) -> None:
        self._horovod = import_extra("horovod.torch", "horovod")
        self._horovod.init()
        super().__init__(self._horovod.rank(), self._horovod.size(), device, status)
        self._names = map(f"jagline.{next(_GROUP_NUMBERS)}.{{}}".format, itertools.count())

    def subgroup(self, count: int) -> Group | None:
        if count < self.size:
            raise JaglineError(
                "parameter servers need torch.distributed; under horovodrun, split tables over the workers"
            )
        return HorovodGroup(self.device, self.status)

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        arrived, _ = self._horovod.alltoall(
            rows.view(torch.uint8) if rows.ndim > 1 else rows,
            torch.tensor(sent, dtype=torch.int32),
            name=next(self._names),
        )
        return arrived.view(rows.dtype)

    def _all_reduce_async(self, tensor: Tensor) -> Callable[[], object]:
        summed = tensor.float() if tensor.dtype == torch.bfloat16 else tensor  # Horovod has no bfloat16
        handle = self._horovod.allreduce_async_(summed, op=self._horovod.Sum, name=next(self._names))
        return lambda: tensor.copy_(self._horovod.synchronize(handle))

    def _broadcast(self, tensor: Tensor) -> None:
        self._horovod.broadcast_(tensor, 0, name=next(self._names))
