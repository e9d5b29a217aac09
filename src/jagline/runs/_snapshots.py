"""Copies of tensors in host memory, for a thread to write while training changes the originals."""

import mmap
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from jagline.util._memory import available_memory

LEAST_BYTES = 16 << 20  # a smaller model is written directly, which takes about as long as a snapshot would
_MEMORY_SHARE = 0.5  # of what is available; the rest is for the job to grow into
_ALIGNMENT = 64

Files = Sequence[Mapping[str, Tensor]]


class SnapshotMemory:
    """Room for one snapshot at a time. It is kept, since a copy into new pages takes several times as long."""

    def __init__(self) -> None:
        self._bytes = np.empty(0, np.uint8)

    def reserve(self, files: Files) -> bool:
        """Whether these tensors suit a snapshot, and now have room for one."""
        tensors = _distinct(files).values()
        size = sum(map(_room_for, tensors))
        # A split table is a meta tensor here. Its rows come from their owners, which cannot train meanwhile.
        if size < LEAST_BYTES or any(tensor.is_meta for tensor in tensors):
            return False
        if size > len(self._bytes):
            self._bytes = np.empty(0, np.uint8)
            if size > _MEMORY_SHARE * available_memory():
                return False
            self._bytes = np.empty(size, np.uint8)  # numpy asks for huge pages
        return True

    def touch(self) -> None:
        """Have the system supply the pages now."""
        self._bytes[:: mmap.PAGESIZE] = 0

    def copy(self, files: Files) -> list[dict[str, Tensor]]:
        """This overwrites the snapshot before it."""
        copies, start = {}, 0
        for key, tensor in _distinct(files).items():
            room = torch.from_numpy(self._bytes[start : start + tensor.nbytes])
            copies[key] = room.view(tensor.dtype).view(tensor.shape) if len(room) else tensor.detach().cpu()
            copies[key].copy_(tensor.detach())
            start += _room_for(tensor)
        return [{name: copies[id(tensor)] for name, tensor in tensors.items()} for tensors in files]


def _distinct(files: Files) -> dict[int, Tensor]:
    return {id(tensor): tensor for tensors in files for tensor in tensors.values()}


def _room_for(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % _ALIGNMENT
