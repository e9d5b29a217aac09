"""`StatisticsLookup`: a batch's statistics, from a hash table that runs on any device and traces to ONNX."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jagline.features._counts import NO_KEY, TABLE_ROWS, keys_of, least_rows
from jagline.features._encoder import Layout
from jagline.features._field_vectors import table_rows_with_context
from jagline.features._statistics import COLUMN, Statistics
from jagline.util._errors import JaglineError

_PRIMES = (1_632_899_959, 1_987_654_421)  # below 2^31, so that a remainder's square fits in an int64
_SLOTS_PER_KEY, _MOST_ROUNDS = 2.5, 300
_KEYS_AT_ONCE = 1 << 16


class StatisticsLookup(nn.Module):
    """Turns a batch of `Features` into its statistics: [rows, statistics.width], of about unit scale.

    For each column or pair, these are the log of the count and the smoothed mean labels, less the mean of all rows.
    All are 0 for a value that training did not meet. In training mode, it takes the rows that `Statistics.fit` gave.
    The tables are no part of the `state_dict`, so save the `Statistics` beside the weights.

    Args:
        layout: `features.layout`.
    """

    firsts: Tensor
    seconds: Tensor
    terms: Tensor
    primes: Tensor
    slots: Tensor
    keys: Tensor
    inputs: Tensor

    def __init__(self, layout: Layout, statistics: Statistics) -> None:
        super().__init__()
        if layout._lineage and layout._lineage[-1] != statistics._vocabulary:
            raise JaglineError("these statistics were fitted with other features, so their ids mean nothing here")
        self.layout, self.width = layout, statistics.width
        counts, (firsts, seconds) = statistics._all_counts(), statistics._terms.T
        if self.width:  # an export holds these tables, and a person's rare key would tell of a row by being there
            least = least_rows(statistics._terms, statistics._people)[counts.keys // TABLE_ROWS**2]
            counts = counts.where((counts.sums[0] >= least) | (counts.keys == NO_KEY))
        pieces = np.split(np.arange(len(counts.keys)), range(_KEYS_AT_ONCE, len(counts.keys), _KEYS_AT_ONCE))
        arrays = {"firsts": firsts, "seconds": seconds, "terms": np.arange(len(firsts)), "primes": np.array(_PRIMES)}
        if self.width:
            inputs = np.concatenate([counts.inputs(places, statistics._are_shares) for places in pieces])
            arrays |= {"slots": _cuckoo_table(counts.keys), "keys": counts.keys, "inputs": inputs}
        for name, array in arrays.items():
            self.register_buffer(name, torch.from_numpy(array.copy()), persistent=False)

    def forward(self, batch: Mapping[str, Any]) -> Tensor:
        if not self.width:
            return self.primes.new_zeros(len(batch["index" if "index" in batch else "vectors"]), 0).float()
        if self.training != (COLUMN in batch):
            raise JaglineError(_NOT_FITTED if self.training else _FITTED)
        if self.training and not any(self.layout.turnover):
            return batch[COLUMN].float()
        table_rows = table_rows_with_context(self.layout, batch)
        firsts, seconds = table_rows.index_select(1, self.firsts), table_rows.index_select(1, self.seconds)
        if self.training:  # an id that `Turnover` has hidden must look like a new one
            is_known = (firsts != 2 * self.firsts + 1) & (seconds != 2 * self.seconds + 1)
            return (batch[COLUMN].float().unflatten(1, (len(self.terms), -1)) * is_known[..., None]).flatten(1)
        keys = keys_of(firsts, seconds, self.terms).flatten()
        places = self.slots.index_select(0, _homes(keys, self.primes[:, None], len(self.slots)).flatten())
        is_found = self.keys.index_select(0, places).view(2, -1) == keys
        first, second = (places.view(2, -1) * is_found).unbind()
        return self.inputs.index_select(0, torch.maximum(first, second)).view(-1, self.width)


_NOT_FITTED = (
    "in training mode, statistics come from the rows that Statistics.fit gave, since a lookup would show each row its "
    "own label; train on those rows, or call model.eval() to score others"
)
_FITTED = (
    "these rows are among those that the statistics were fitted on, so outside training they would see their own "
    "labels; hold rows out before Statistics.fit, and take those to validate, score or export from features.encode"
)


def _homes(keys: Any, primes: Any, size: int) -> Any:
    """[2, keys]: the two slots in which each key may lie. The square keeps regular keys from colliding regularly."""
    remainders = keys % primes
    return remainders * remainders % primes % size


def _cuckoo_table(keys: np.ndarray) -> np.ndarray:
    """Slots that hold each key's place in one of its two homes (Pagh and Rodler, 2001). An empty slot holds 0.

    In each round, all keys without a slot claim one of their homes. Those that lose it try their other home next.
    """
    size = int(_SLOTS_PER_KEY * len(keys)) | 1
    while True:
        homes, slots = _homes(keys, np.array(_PRIMES)[:, None], size), np.zeros(size, np.int32)
        sides, waiting = np.zeros(len(keys), np.int8), np.arange(1, len(keys), dtype=np.int32)
        for _ in range(_MOST_ROUNDS):
            claimed = homes[sides[waiting], waiting]
            evicted = slots[claimed]
            slots[claimed] = waiting
            has_won = slots[claimed] == waiting
            waiting = np.where(has_won, evicted, waiting)
            if not len(waiting := waiting[waiting > 0]):
                return slots
            sides[waiting] ^= 1
        size += 2 * (size // 20 + 1)
