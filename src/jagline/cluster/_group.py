"""The few collectives that training needs. Every worker must call the same ones in the same order."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from jagline.cluster._nests import pack, unpack
from jagline.cluster._status import Activity, Status


class Group:
    """A worker's place in its job. This base is the job of one worker, with nothing to send."""

    rank = 0
    size = 1

    def __init__(self, device: torch.device, status: Status) -> None:
        self.device = device
        self.status = status

    def exchange(self, nest: Any) -> list[Any]:
        """Every worker's nest, in order of rank."""
        return [nest]

    def collect(self, nest: Any) -> list[Any]:
        """As `exchange`, with tensors on the CPU, for worker 0 alone. The others get an empty list."""
        return [nest]


class TorchGroup(Group):
    """Workers joined by torch.distributed. Only dense tensors cross the wire."""

    def __init__(self, device: torch.device, status: Status) -> None:
        super().__init__(device, status)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._capacity = 256

    def exchange(self, nest: Any) -> list[Any]:
        # Parcels are padded to a size guessed from the last ones, which saves a round trip to agree on it.
        parcel = pack(nest, self.device)
        parcels = self._gather_padded(parcel[: self._capacity], self._capacity)
        largest = int(parcels[:, :8].view(torch.int64).max())
        if largest > self._capacity:
            parcels = torch.cat([parcels, self._gather_padded(parcel[self._capacity :], largest - self._capacity)], 1)
        self._capacity = (max(largest + largest // 8, self._capacity // 2) // 256 + 1) * 256
        return [nest if rank == self.rank else unpack(parcels[rank]) for rank in range(self.size)]

    def collect(self, nest: Any) -> list[Any]:
        with self.status.doing(Activity.PATIENT):
            parcel = pack(nest if self.rank else None, torch.device("cpu"))
        sizes = self.exchange(len(parcel))
        with self.status.doing(Activity.WAITING):
            if self.rank:
                dist.send(parcel, 0)
                return []
            parcels = [torch.empty(size, dtype=torch.uint8) for size in sizes[1:]]
            for rank, parcel in enumerate(parcels, 1):
                dist.recv(parcel, rank)
                self.status.tick(Activity.WAITING)
        return [nest, *map(unpack, parcels)]

    def start_sum(self, tensor: Tensor) -> Callable[[], None]:
        """Begin to replace `tensor` with its sum over the workers, and return a function that waits for it."""
        work = dist.all_reduce(tensor, async_op=True)

        def wait() -> None:
            with self.status.doing(Activity.WAITING):
                work.wait()

        return wait

    def all_to_all(self, parts: Tensor, counts: list[int]) -> Tensor:
        """Send `parts[w]` to worker w. Worker w's parts have `counts[w]` rows; all that arrive are joined by rank."""
        received = parts.new_empty((sum(counts), parts.shape[2]))
        with self.status.doing(Activity.WAITING):
            dist.all_to_all_single(received, parts.flatten(0, 1), counts, [counts[self.rank]] * self.size)
        return received

    def all_gather(self, part: Tensor) -> Tensor:
        """[workers, length], from each worker's flat tensor of that length."""
        # gloo's all-to-all is one round of messages; its all-gather passes them round a ring, with extra copies.
        return self.all_to_all(part.expand(self.size, 1, -1).contiguous(), [1] * self.size)

    def _gather_padded(self, part: Tensor, size: int) -> Tensor:
        return self.all_gather(torch.nn.functional.pad(part, (0, size - len(part))))
