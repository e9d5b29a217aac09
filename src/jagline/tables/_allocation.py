"""The error for a table that does not fit in memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from jagline.util._errors import JaglineError

_MAX_TENSOR_BYTES = 2**63 - 1


@contextmanager
def allocating(what: str, shape: Sequence[int], dtype: torch.dtype) -> Iterator[None]:
    """Around the making of one tensor of this size. `what` names it, as in "a table"."""
    rows, dim = shape
    size = rows * dim * dtype.itemsize
    too_large = JaglineError(
        f"{what} of {rows:,} rows of width {dim:,} takes {size / 2**30:,.1f} GiB, which does not fit in memory; "
        "give the table fewer rows or a smaller width, or split it among more machines "
        "(jl.Embedding(split=True), or --split-tables)"
    )
    if size > _MAX_TENSOR_BYTES:
        raise too_large
    try:
        yield
    except RuntimeError as error:
        # The CPU's allocator raises no error class of its own.
        if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise too_large from error
        raise
