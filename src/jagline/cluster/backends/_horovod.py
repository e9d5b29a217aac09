"""A group on Horovod."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from jagline.cluster._group import Connected, Group
from jagline.cluster._status import Status
from jagline.util._errors import JaglineError, import_extra

_GROUP_NUMBERS = itertools.count()


class HorovodGroup(Connected):
    """Horovod matches operations by name, so each group numbers its own."""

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
