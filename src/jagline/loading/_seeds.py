"""Seeds derived from a position, so that no generator's state has to be carried or saved."""

import enum
import struct

import xxhash


class Stream(enum.IntEnum):
    """Independent uses of one seed. Stored runs depend on these numbers."""

    ROW_ORDER = 0
    BATCH_ORDER = 1
    MODEL = 2
    TRANSFORM = 3
    DATASET = 4
    SHARD_ORDER = 5
    WEIGHTED_ROWS = 6
    HOOKS = 7


def torch_seed() -> int | None:
    """What the script last gave to `torch.manual_seed`. None if it did not: torch then takes 64 random bits."""
    import torch  # here, so that packing needs no torch

    return seed if (seed := torch.initial_seed()) < 1 << 48 else None


def derive_seed(seed: int, stream: Stream, *position: int) -> int:
    """A 63-bit seed for one place in a job, such as a (step, slice)."""
    return xxhash.xxh3_64_intdigest(struct.pack(f"<Q{1 + len(position)}q", seed % 2**64, stream, *position)) >> 1
