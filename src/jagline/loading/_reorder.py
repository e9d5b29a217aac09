"""Putting rows that were gathered in parts back in order."""

from collections.abc import Iterator, Sequence

import numpy as np

from jagline.loading._kernels import ENTRY_BITS, IS_OFFSETS, IS_OUTERMOST, IS_PACKED, aligned
from jagline.store._columns import offsets_of


def reordered(
    buffers: np.ndarray, parts: Sequence[Sequence[np.ndarray]], batches: Sequence[np.ndarray]
) -> Iterator[np.ndarray]:
    """What `gather` would give for each batch of places among the parts' rows. Each part is as `gather` gave it."""
    joined = [
        offsets_of(np.concatenate([np.diff(copy.view(np.int64)) for copy in copies]))
        if buffer[IS_OFFSETS]
        else np.concatenate(copies).reshape(-1, buffer[ENTRY_BITS] // (1 if buffer[IS_PACKED] else 8))
        for buffer, copies in zip(buffers, zip(*parts, strict=True), strict=True)
    ]
    for places in batches:
        for buffer, whole in zip(buffers, joined, strict=True):
            if buffer[IS_OUTERMOST]:
                items = places
            if buffer[IS_OFFSETS]:
                starts, lengths = whole[items], whole[items + 1] - whole[items]
                taken = offsets_of(lengths)
                items = np.repeat(starts - taken[:-1], lengths) + np.arange(taken[-1])
            else:
                taken = whole[items]
            copy = aligned(taken.nbytes)
            copy[:] = taken.reshape(-1).view(np.uint8)
            yield copy
