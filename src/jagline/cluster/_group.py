"""The few collectives that training needs. Every member of a group must call the same ones in the same order."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagline.cluster._status import Activity, Status
from jagline.cluster._trees import Packed, pack, unpack

_NOTHING = Packed(torch.empty(0, dtype=torch.uint8, device="cpu"), None)
_HEADER = np.dtype([(name, np.int64) for name in ("host", "device", "largest_host", "largest_device")])  # in bytes
_LEAST_CAPACITY = 256


class Group:
    """A process's rank and device in its job. This base is the job of one process, with nothing to send.

    The `_object` collectives carry trees of plain values and tensors. A tensor that is sent from a GPU arrives on the
    receiver's device; all else goes through the CPU. A collective that recurs with similar sizes should name a
    `topic`: its last size is then remembered, which saves a round trip.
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


class Connected(Group, ABC):
    """Several processes. A back end supplies three operations on dense tensors, and nothing else crosses the wire."""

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

    def _all_to_all_packed(self, messages: list[Packed], topic: str) -> list[Packed]:
        """Exchange messages whose sizes the receivers do not know, usually in a single collective.

        That carries a header and as much of each message as the topic's capacity, which all members know. A second
        carries what did not fit, and a third the tensors on GPUs, if the headers show that any member has some. Since
        the first is on the CPU, it is there that the host waits for a late member, where the watchdog can see it.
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
            return [Packed(host, None) for host in hosts]
        empty = torch.empty(0, dtype=torch.uint8, device=self.device)
        parts = [empty if message.device is None else message.device for message in messages]
        return list(map(Packed, hosts, self._all_to_all_bytes(parts, headers["device"].tolist())))

    def _all_to_all_starts(self, messages: list[Packed], capacity: int) -> tuple[np.ndarray, Tensor]:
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
