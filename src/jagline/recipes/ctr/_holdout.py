"""Setting rows aside for validation, by a fixed hash of each row's number."""

from typing import Literal

import numpy as np

from jagline import JaglineError
from jagline.formats import hash_integers

Keep = tuple[Literal["train", "valid"], float] | None

_SEED = 0x686F6C64


class RowPicker:
    """Numbers rows across files. `("valid", 0.1)` picks a tenth of them, and `("train", 0.1)` all the others."""

    def __init__(self, keep: Keep) -> None:
        if keep is not None and (keep[0] not in ("train", "valid") or not 0 < keep[1] < 1):
            raise JaglineError(f"a hold-out is 'train' or 'valid' and a share between 0 and 1, not {keep!r}")
        self._keep = keep
        self._seen = 0

    def pick(self, count: int) -> np.ndarray:
        """A mask over the next `count` rows."""
        self._seen += count
        if self._keep is None:
            return np.ones(count, bool)
        side, share = self._keep
        held_out = hash_integers(np.arange(self._seen - count, self._seen), _SEED) < np.uint64(int(share * 2**64))
        return held_out if side == "valid" else ~held_out
