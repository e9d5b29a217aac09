"""A group on torch.distributed: gloo for tensors on the CPU, and NCCL for those on a GPU."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from jagline.cluster._group import Connected, Group
from jagline.cluster._status import Activity, Status


def backend_for(device: torch.device) -> str:
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


class TorchGroup(Connected):
    def __init__(self, device: torch.device, status: Status, timeout: timedelta, members: Any = None) -> None:
        super().__init__(dist.get_rank(members), dist.get_world_size(members), device, status)
        self._timeout, self._members = timeout, members
        self._made: list[TorchGroup] = []

    def first(self, count: int) -> Group | None:
        with self.status.doing(Activity.WAITING):
            members = dist.new_group(list(range(count)), timeout=self._timeout, backend=backend_for(self.device))
        if self.rank >= count:
            return None
        self._made.append(TorchGroup(self.device, self.status, self._timeout, members))
        return self._made[-1] if count > 1 else Group(self.device, self.status)

    def close(self) -> None:
        """Close the connections of the groups that were made from this one."""
        for group in self._made:
            group.close()
            dist.destroy_process_group(group._members)
        self._made.clear()

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        arrived = rows.new_empty((sum(received), *rows.shape[1:]))
        dist.all_to_all_single(arrived, rows, received, sent, group=self._members)
        return arrived

    def _start_sum(self, tensor: Tensor) -> Callable[[], object]:
        return dist.all_reduce(tensor, group=self._members, async_op=True).wait

    def _broadcast(self, tensor: Tensor) -> None:
        dist.broadcast(tensor, 0, group=self._members)
