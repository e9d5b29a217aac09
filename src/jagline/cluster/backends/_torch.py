"""A group on torch.distributed: gloo for everything, except NCCL for GPU tensors when each member has its own GPU."""

import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from jagline.cluster._group import Connected, Group
from jagline.cluster._status import Activity, Status
from jagline.util._messages import say

# torch has no public call that aborts a group and also forgets it.
_abort = getattr(dist.distributed_c10d, "_abort_process_group", dist.destroy_process_group)


def connect(
    choose_device: Callable[[int, list[str]], torch.device], status: Status, timeout: timedelta
) -> "TorchGroup":
    """All processes of torch's default group. `choose_device` is given this one's rank and every one's host name."""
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


class TorchGroup(Connected):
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

        gloo's go first, since that is how the other members learn of a failure. NCCL's orderly end waits for all
        members, who after a failure may never come, so it is then aborted.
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
