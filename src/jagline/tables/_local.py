"""A `Table` whose rows are all in this process."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jagline.tables._allocation import allocating
from jagline.tables._protocols import Bags, RowGradient, RowKernels
from jagline.tables._rules import Rule, Settings
from jagline.tables._square_sums import SquareSum, exact_square_sum
from jagline.tables.cpu._memory import for_random_access
from jagline.util._numbers import Number


class LocalTable:
    """Each worker has a copy, and applies every slice's gradient to it. An owner's part of a split table is one too.

    Args:
        decay: The module's `row_decay`.
        exact_norm: Give `exact_square_sum`, so that the norm is the same whether or not the table is split.
    """

    gradient: RowGradient  # the step's, from `set_gradient` on

    def __init__(self, weight: Tensor, kernels: RowKernels, decay: Tensor | None, *, exact_norm: bool) -> None:
        self.weight, self.device = for_random_access(weight), weight.device
        self._kernels, self._decay, self._exact_norm = kernels, decay, exact_norm
        self._added: list[RowGradient] = []

    def read(self, ids: Tensor, bags: Bags | None) -> Tensor:
        return self._kernels.read(self.weight.detach(), ids, bags)

    def add_gradient(self, gradient: RowGradient) -> None:
        self._added.append(gradient)

    def take_gradient(self, slice_number: int) -> RowGradient | None:
        parts, self._added = self._added, []
        if self.weight.grad is not None:  # from torch's own lookup, or a use of the whole weight
            parts.append(RowGradient.of(self.weight.grad))
            self.weight.grad = None
        return self._kernels.merge(parts, len(self.weight)) if parts else None

    def set_gradient(self, slices: Sequence[RowGradient], scale: Number) -> None:
        self.gradient = slices[0] if len(slices) == 1 else self._kernels.add(slices, len(self.weight))
        if self._decay is not None:
            rows, values = self.gradient[:2]
            factors = self._decay[rows].to(values.dtype) / scale
            self.gradient = RowGradient(rows, values + self.weight.detach()[rows] * factors[:, None])

    def square_sum(self) -> SquareSum:
        if self._exact_norm:
            return exact_square_sum(self.gradient.compact().values)
        return self._kernels.square_sum(self.gradient)

    def create_state(self, rule: Rule, state: dict[str, Any], start: float) -> None:
        for name in rule.state_names:
            if name not in state:
                with allocating("the optimiser's state for a table", self.weight.shape, self.weight.dtype):
                    state[name] = for_random_access(torch.empty_like(self.weight), filled=False).fill_(start)

    def update(self, rule: Rule, state: dict[str, Any], settings: Settings | Tensor) -> None:
        tensors = [self.weight.detach(), *(state[name] for name in rule.state_names)]
        self._kernels.update(rule, tensors, self.gradient, settings)

    def discard_gradient(self) -> None:
        self._added, self.weight.grad = [], None
