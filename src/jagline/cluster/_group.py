"""The few collectives that training needs. Every member of a group must call the same ones in the same order."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jagline.cluster._nests import pack, unpack
from jagline.cluster._status import Activity, Status

_CPU = torch.device("cpu")


class Group:
    """A process's place in its job. This base is the job of one process, with nothing to send."""

    rank = 0
    size = 1

    def __init__(self, device: torch.device, status: Status) -> None:
        self.device = device
        self.status = status

    def exchange(self, nest: Any, topic: str = "") -> list[Any]:
        """Every member's nest, in order of rank. Exchanges that recur with a like size should share a `topic`."""
        return [nest]

    def send_each(self, nests: Sequence[Any]) -> list[Any]:
        """Give `nests[r]` to member r, through the CPU, and return what each member gave to this one."""
        return list(nests)

    def collect(self, nest: Any) -> list[Any]:
        """Every member's nest for member 0. The others get an empty list."""
        nests = self.send_each([nest, *[None] * (self.size - 1)])
        return [] if self.rank else nests

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite a contiguous tensor with member 0's."""

    def first(self, count: int) -> "Group | None":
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
    def _start_sum(self, tensor: Tensor) -> Callable[[], object]: ...

    @abstractmethod
    def _broadcast(self, tensor: Tensor) -> None: ...

    def exchange(self, nest: Any, topic: str = "") -> list[Any]:
        # Parcels are padded to a size guessed from the topic's last, which saves a round trip to agree on it.
        parcel, capacity = pack(nest, self.device), self._capacities.get(topic, 256)
        parcels = self._gather_padded(parcel[:capacity], capacity)
        largest = int(parcels[:, :8].view(torch.int64).max())
        if largest > capacity:
            parcels = torch.cat([parcels, self._gather_padded(parcel[capacity:], largest - capacity)], 1)
        self._capacities[topic] = ((largest + largest // 16) // 256 + 1) * 256
        return [nest if rank == self.rank else unpack(parcels[rank]) for rank in range(self.size)]

    def send_each(self, nests: Sequence[Any]) -> list[Any]:
        nothing = torch.empty(0, dtype=torch.uint8)
        with self.status.doing(Activity.PATIENT):  # a whole evaluation's outputs may be in here
            parcels = [
                nothing if nest is None or rank == self.rank else pack(nest, _CPU) for rank, nest in enumerate(nests)
            ]
        sent, ones = [len(parcel) for parcel in parcels], [1] * self.size
        with self.status.doing(Activity.WAITING):
            received = self._all_to_all(torch.tensor(sent), ones, ones).tolist()
            arrived = self._all_to_all(torch.cat(parcels), sent, received).split(received)
        with self.status.doing(Activity.PATIENT):
            found = [unpack(parcel) if len(parcel) else None for parcel in arrived]
        found[self.rank] = nests[self.rank]
        return found

    def broadcast(self, tensor: Tensor) -> None:
        with self.status.doing(Activity.WAITING):
            self._broadcast(tensor.view(-1).view(torch.uint8))

    def start_sum(self, tensor: Tensor) -> Callable[[], None]:
        """Begin to replace `tensor` with its sum over the members, and return a function that waits for it."""
        finish = self._start_sum(tensor)

        def wait() -> None:
            with self.status.doing(Activity.WAITING):
                finish()

        return wait

    def all_to_all(self, parts: Tensor, counts: list[int]) -> Tensor:
        """Send `parts[r]` to member r. Member r's parts have `counts[r]` rows; all that arrive are joined by rank."""
        with self.status.doing(Activity.WAITING):
            return self._all_to_all(parts.flatten(0, 1), [counts[self.rank]] * self.size, counts)

    def all_gather(self, part: Tensor) -> Tensor:
        """[members, length], from each member's flat tensor of that length."""
        # gloo's all-to-all is one round of messages; its all-gather passes them round a ring, with extra copies.
        return self.all_to_all(part.expand(self.size, 1, -1).contiguous(), [1] * self.size)

    def _gather_padded(self, part: Tensor, size: int) -> Tensor:
        return self.all_gather(torch.nn.functional.pad(part, (0, size - len(part))))
