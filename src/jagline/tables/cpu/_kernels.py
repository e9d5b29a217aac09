"""`RowKernels` for contiguous float32 and float64 tables on the CPU."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jagline.tables._protocols import Bags, RowGradient, are_same_ids, refuse_id
from jagline.tables._rules import SKIP, Rule, Settings
from jagline.tables._square_sums import square_sum
from jagline.tables.cpu import _numba
from jagline.tables.cpu._memory import for_random_access
from jagline.tables.cpu._threads import team_for
from jagline.util._errors import JaglineError

KERNEL_TYPES = (torch.float32, torch.float64)
_UPDATES = {"sgd": _numba.sgd, "adagrad": _numba.adagrad, "adam": _numba.adam, "adamax": _numba.adamax}


def suits_cpu_kernels(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in KERNEL_TYPES and tensor.is_contiguous()


def first_rows(rows: range, dim: int, seed: int, bound: float) -> Tensor:
    """The first values of some rows of a table. They are made here whatever its device, so that all devices agree."""
    values = for_random_access(torch.empty((len(rows), dim), dtype=torch.float32, device="cpu"), filled=False)
    _numba.fill_first_values(values.numpy(), seed, bound, rows.start, rows.step)
    return values


class CpuKernels:
    """In a merge, rows keep the order in which they first appear, and each sum keeps the order of its terms."""

    def __init__(self) -> None:
        self.forget_ids()

    def read(self, table: Tensor, ids: Tensor, bags: Bags | None) -> Tensor:
        rows, wanted = table.numpy(), ids.numpy()
        if (outside := _numba.first_outside(wanted, len(rows))) >= 0:
            refuse_id(int(wanted[outside]), len(rows))
        if bags is None:
            out = table.new_empty((len(wanted), rows.shape[1]))
            _numba.copy_rows(team_for(len(wanted)), rows, wanted, out.numpy())
            return out
        if _numba.first_outside(bags.groups.numpy(), bags.size) >= 0:
            raise JaglineError(f"groups must be at least 0 and less than the count, {bags.size}")
        out = table.new_zeros((bags.size, rows.shape[1]))
        weights = None if bags.weights is None else bags.weights.numpy()
        _numba.sum_rows(rows, wanted, bags.groups.numpy(), weights, out.numpy())
        return out

    def merge(self, parts: Sequence[RowGradient], rows: int) -> RowGradient:
        ids = [part.rows for part in parts]
        if not are_same_ids(ids, self._ids):
            self._number(ids)
        sums = parts[0].values.new_zeros((len(self._rows), parts[0].values.shape[1]))
        for places, (_, *terms) in zip(self._places, parts, strict=True):
            _numba.add_rows(sums.numpy(), places, *(None if term is None else term.numpy() for term in terms))
        return RowGradient(torch.from_numpy(self._rows), sums)

    add = merge

    def square_sum(self, gradient: RowGradient) -> float:
        return square_sum([gradient.values])

    def update(self, rule: Rule, tensors: list[Tensor], gradient: RowGradient, settings: Settings | Tensor) -> None:
        if settings[0] == SKIP:
            return
        weights, *state = (tensor.numpy() for tensor in tensors)
        update, typed = _UPDATES[rule.name], np.array(settings, weights.dtype)
        ids, values = gradient.rows.numpy(), gradient.values.numpy()
        update(team_for(len(ids)), weights, ids, values, typed, *state)

    def forget_ids(self) -> None:
        self._ids: list[Tensor] = []
        self._rows = np.empty(0, np.int64)
        self._places: list[np.ndarray] = []

    def check_ids(self) -> None:
        """`read` has refused them already."""

    def _number(self, ids: list[Tensor]) -> None:
        entries = sum(map(len, ids))
        number_type = np.uint32 if entries < 2**32 else np.uint64
        slots, rows = np.zeros(1 << (2 * entries).bit_length(), number_type), np.empty(entries + 1, np.int64)
        self._ids, self._places, count = ids, [np.empty(len(part), number_type) for part in ids], 0
        for part, places in zip(ids, self._places, strict=True):
            count = _numba.number_rows(part.numpy(), slots, rows, count, places)
        self._rows = rows[1 : 1 + count]
