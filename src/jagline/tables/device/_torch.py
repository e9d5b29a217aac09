"""`RowKernels` in plain torch operations, for any device and type. Every shape is known in advance, so none waits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from jagline.tables._protocols import UNUSED, Bags, RowGradient, are_same_ids, refuse_id
from jagline.tables._rules import SKIP, Rule, Settings
from jagline.util._numbers import number_type, upload


class Repeats(NamedTuple):
    """Which entries have the same id. The ids [7, 3, 7] have the rows [7, 3, UNUSED] and the firsts [0, 1, 0]."""

    rows: Tensor
    firsts: Tensor  # an id outside the table is its own first, with the row `UNUSED`


class WholeTensor(NamedTuple):
    tensors: list[Tensor]  # the weights, then their state, all laid out alike
    line: int  # of the matrix of settings


class TorchKernels:
    """An id outside its table reads as NaN, so that the step is skipped, and is kept for `check_ids` to name."""

    def __init__(self, device: torch.device) -> None:
        self._wrong_id = torch.zeros(2, dtype=torch.int64, device=device)  # the id, and its table's rows
        self._searched: tuple[list[Tensor], int, Repeats] | None = None

    def read(self, table: Tensor, ids: Tensor, bags: Bags | None) -> Tensor:
        outside = (ids < 0) | (ids >= len(table))
        if len(ids):
            wrong = ids.gather(0, outside.int().argmax(0, keepdim=True)).long()
            found = torch.cat([wrong, torch.full_like(wrong, len(table))])
            self._wrong_id.copy_(found.where(outside.any(), self._wrong_id))
        vectors = table.index_select(0, ids.masked_fill(outside, 0)).masked_fill_(outside[:, None], math.nan)
        return vectors if bags is None else bags.add_up(vectors)

    def merge(self, parts: Sequence[RowGradient], rows: int) -> RowGradient:
        repeats, terms = self._repeats(parts, rows), []
        for part in parts:
            values = part.values if part.picks is None else part.values.index_select(0, part.picks)
            terms.append(values if part.weights is None else values * part.weights[:, None])
        joined = torch.cat(terms)
        # Unlike index_add_, this adds in a fixed order on CUDA.
        return RowGradient(repeats.rows, torch.zeros_like(joined).index_put_((repeats.firsts,), joined, True))

    def add(self, parts: Sequence[RowGradient], rows: int) -> RowGradient:
        repeats = self._repeats(parts, rows)
        sums = parts[0].values.new_zeros((len(repeats.rows), parts[0].values.shape[1]))
        for part, firsts in zip(parts, repeats.firsts.split([len(part.rows) for part in parts]), strict=True):
            sums.index_add_(0, firsts, part.values)  # no row is in a part twice, so the order is that of the parts
        return RowGradient(repeats.rows, sums)

    def square_sum(self, gradient: RowGradient) -> Tensor:
        used = gradient.values.where(gradient.rows[:, None] != UNUSED, 0)
        return torch.linalg.vector_norm(used, dtype=number_type(used.device)).square()

    def update(self, rule: Rule, tensors: list[Tensor], gradient: RowGradient, settings: Settings | Tensor) -> None:
        if not len(gradient.rows):
            return
        # Unused places cannot be dropped without a wait, so they repeat a used one and write the same values.
        used = gradient.rows != UNUSED
        places = torch.arange(len(used), device=used.device).where(used, used.int().argmax())
        rows = gradient.rows.index_select(0, places).clamp(min=0).long()
        numbers = Settings(*self._on_device(settings).unbind())
        numbers = numbers._replace(scale=numbers.scale.where(used.any(), SKIP))
        touched = [tensor.index_select(0, rows) for tensor in tensors]
        updated = rule.apply(numbers, gradient.values.index_select(0, places), touched)
        for tensor, values in zip(tensors, updated, strict=True):
            tensor.index_copy_(0, rows, values)

    def update_whole(self, rule: Rule, whole: Sequence[WholeTensor], gradients: Tensor, settings: Tensor) -> None:
        """Update every element of some dense tensors. `gradients` has theirs joined, each as it lies in memory."""
        parts = gradients.split([tensors[0].numel() for tensors, _ in whole])
        for (tensors, line), gradient in zip(whole, parts, strict=True):
            flat = [tensor.as_strided(gradient.shape, (1,)) for tensor in tensors]
            for tensor, values in zip(flat, rule.apply(Settings(*settings[line]), gradient, flat), strict=True):
                tensor.copy_(values)

    def forget_ids(self) -> None:
        self._searched = None

    def check_ids(self) -> None:
        wrong, rows = self._wrong_id.tolist()
        if rows:
            refuse_id(wrong, rows)

    def _on_device(self, settings: Settings | Tensor) -> Tensor:
        device = self._wrong_id.device
        return settings if isinstance(settings, Tensor) else upload(settings, number_type(device), device)

    def _repeats(self, parts: Sequence[RowGradient], rows: int) -> Repeats:
        ids = [part.rows for part in parts]
        if self._searched is None or self._searched[1] != rows or not are_same_ids(ids, self._searched[0]):
            self._searched = ids, rows, self._find_repeats(ids[0] if len(ids) == 1 else torch.cat(ids), rows)
        return self._searched[2]

    def _find_repeats(self, ids: Tensor, rows: int) -> Repeats:
        ids = ids.long()
        inside, entries = (ids >= 0) & (ids < rows), torch.arange(len(ids), device=ids.device)
        ordered, order = ids.sort(stable=True)
        firsts = order.index_select(0, torch.searchsorted(ordered, ids)).where(inside, entries)
        return Repeats(ids.where(inside & (firsts == entries), UNUSED), firsts)
