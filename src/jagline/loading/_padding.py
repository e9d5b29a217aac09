"""Padding, which gives the ragged batches of a job the same shapes, so that a CUDA graph can replay their steps.

A tensor whose first axis varies is lengthened to a fixed capacity, with copies of its real entries. With a capacity of
5, the rows [7, 8] and [9] have the values [7, 8, 9, 7, 8] and still the offsets [0, 2, 3]. Work on single entries goes
on as usual, and gives finite numbers. Whatever combines entries must leave the padding out, with the functions here.

Each capacity is a prime that no other axis of the batch has. So a tensor that a model derives from padded ones is known
by its length, as the logits of a loss for each entry are. `training/step/_padding_check.py` finds where that fails.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Padding(NamedTuple):
    """For each entry of one padded axis: whether it is real, and which real entry it copies or is."""

    is_real: Tensor
    sources: Tensor

    @classmethod
    def of(cls, capacity: int, count: Tensor, period: Tensor) -> "Padding":
        """After `count` real entries, the first `period` of them are repeated."""
        entries = torch.arange(capacity, device=count.device)
        is_real = entries < count
        return cls(is_real, entries.where(is_real, entries % period))


class Width(NamedTuple):
    """The fixed width of `padded()` for the rows with these offsets."""

    name: str
    offsets: Tensor
    width: int


class _Current:
    """The padding of the slice that is being run. It uses attributes, since torch.compile cannot trace a ContextVar."""

    def __init__(self) -> None:
        self.read_widths: set[str] = set()
        self.set({}, ())

    def set(self, by_capacity: dict[int, Padding], widths: Sequence[Width]) -> None:
        self.by_capacity, self.widths = by_capacity, widths


current = _Current()


def padding_at(length: int, device: torch.device) -> Padding | None:
    """The padding of a first axis of this length. A loader's thread has the next batches, on the CPU and unpadded."""
    padding = current.by_capacity.get(length) if current.by_capacity else None
    return padding if padding is not None and padding.is_real.device == device else None


def padding_of(values: Tensor) -> Padding | None:
    return padding_at(values.shape[0], values.device) if current.by_capacity and values.ndim else None


def without_padding(values: Tensor, fill: float = 0) -> Tensor:
    """The values, with `fill` in place of any padding, which then gets no gradient."""
    if (padding := padding_of(values)) is None:
        return values
    return values.masked_fill(~padding.is_real.view(-1, *[1] * (values.ndim - 1)), fill)


def real_count(values: Tensor) -> int | Tensor:
    """`values.numel()`, without the padding."""
    if (padding := padding_of(values)) is None:
        return values.numel()
    return padding.is_real.sum() * (values.numel() // values.shape[0])


def real_ids(ids: Tensor) -> Tensor:
    """The ids, with real ones in place of the padding. Even a gradient of 0 would move another row under Adam."""
    return ids if (padding := padding_of(ids)) is None else ids.index_select(0, padding.sources)


def fixed_width(offsets: Tensor) -> int | None:
    """The width that stands for the length of the longest row, if these are offsets of a padded batch."""
    for known in current.widths:
        if known.offsets is offsets:
            if not torch.compiler.is_compiling():
                current.read_widths.add(known.name)
            return known.width
    return None
