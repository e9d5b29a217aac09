"""A `Table` whose rows are with their owners: lookups, gradients, updates and saving become messages to them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from jagline.tables._protocols import Bags, RowGradient, RowKernels, refuse_id
from jagline.tables._rules import Rule, Settings
from jagline.tables._square_sums import SquareSum
from jagline.tables.sharded._rounds import Rounds
from jagline.tables.sharded._shard import WEIGHT, CreateState, Load, Push, Read, Update
from jagline.util._numbers import Number
from jagline.util._safetensors import pieces


class ShardedTable:
    """In the optimiser's state, placeholders with a shape and no values stand for the owners' tensors."""

    def __init__(self, weight: Tensor, number: int, rounds: Rounds, kernels: RowKernels, device: torch.device) -> None:
        self.weight, self.device = weight, device
        self._number, self._rounds, self._kernels = number, rounds, kernels
        self._owners = len(rounds.owner_ranks)
        self._added: list[RowGradient] = []

    def read(self, ids: Tensor, bags: Bags | None) -> Tensor:
        for wrong in torch.stack(ids.aminmax()).tolist() if len(ids) else ():
            if not 0 <= wrong < len(self.weight):
                refuse_id(wrong, len(self.weight))
        return self._kernels.read(*self._fetch(WEIGHT, ids), bags)

    def add_gradient(self, gradient: RowGradient) -> None:
        self._added.append(gradient)

    def take_gradient(self, slice_number: int) -> RowGradient | None:
        """The rows go to their owners. The other workers need to know only that there were some."""
        parts, self._added = self._added, []
        if not parts:
            return None
        rows, values = self._kernels.merge(parts, len(self.weight)).compact()[:2]
        owners, order = (rows % self._owners).sort(stable=True)
        counts = owners.bincount(minlength=self._owners).tolist()
        shares = zip((rows[order] // self._owners).split(counts), values[order].split(counts), strict=True)
        for owner, share in enumerate(shares):
            self._rounds.push(owner, Push(self._number, slice_number, RowGradient(*share)))
        return RowGradient(torch.empty(0, device="cpu"), torch.empty(0, device="cpu"))

    def set_gradient(self, slices: Sequence[RowGradient], scale: Number) -> None:
        self._rounds.measure(self._number, float(scale))

    def square_sum(self) -> SquareSum:
        return self._rounds.square_sum(self._number)

    def create_state(self, rule: Rule, state: dict[str, Any], start: float) -> None:
        if missing := [name for name in rule.state_names if name not in state]:
            state.update({name: self.placeholder() for name in missing})
            self._rounds.order(self._number, CreateState(rule.name, start))

    def update(self, rule: Rule, state: dict[str, Any], settings: Settings | Tensor) -> None:
        numbers = Settings(*settings.tolist()) if isinstance(settings, Tensor) else settings
        self._rounds.order(self._number, Update(rule.name, numbers))

    def discard_gradient(self) -> None:
        self._added = []

    def placeholder(self) -> Tensor:
        return torch.empty_like(self.weight)

    def load(self, tensor: str, file: Path | None, key: str) -> None:
        """Have each owner read its rows of the weight or of a tensor of state, or with no file make the first ones."""
        self._rounds.order(self._number, Load(tensor, None if file is None else str(file), key))

    def stream(self, tensor: str) -> Iterator[Tensor]:
        """All rows of the weight or of a tensor of state, a piece at a time, on the CPU."""
        for rows in pieces(len(self.weight), self.weight[0].nbytes):
            fetched, places = self._fetch(tensor, torch.arange(rows.start, rows.stop, device=self.device))
            yield fetched[places].cpu()

    def _fetch(self, tensor: str, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The distinct rows that `ids` name, and each id's place among them."""
        ids, span = ids.long(), len(self.weight)
        # These keys sort by owner, which is the order in which the rows arrive.
        keys, places = (ids % self._owners * span + ids // self._owners).unique(return_inverse=True)
        keys = keys.cpu()
        counts = (keys // span).bincount(minlength=self._owners).tolist()
        reads = [Read(self._number, tensor, rows) for rows in (keys % span).split(counts)]
        dim, dtype = self.weight.shape[1], self.weight.dtype
        return self._rounds.read(reads, dim * dtype.itemsize).view(dtype).view(len(keys), dim), places
