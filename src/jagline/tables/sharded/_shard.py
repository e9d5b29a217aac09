"""One owner's rows of a split table, and the messages that workers send to it. Row `r` belongs to `r % owners`."""

from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from jagline.cluster._trees import message
from jagline.tables._allocation import allocating
from jagline.tables._embedding import Embedding
from jagline.tables._local import LocalTable
from jagline.tables._protocols import RowGradient, RowKernels
from jagline.tables._rules import RULES, Settings
from jagline.tables.cpu._memory import for_random_access
from jagline.util._safetensors import read_rows

WEIGHT = "weight"


@message
class Read(NamedTuple):
    table: int
    tensor: str  # `WEIGHT`, or a name in the optimiser's state
    local_rows: Tensor


@message
class Push(NamedTuple):
    table: int
    slice_number: int
    gradient: RowGradient  # merged, of local rows


@message
class Load(NamedTuple):
    """With no file, make the weight's first values."""

    tensor: str
    file: str | None
    key: str


@message
class CreateState(NamedTuple):
    rule: str
    start: float


@message
class Measure(NamedTuple):
    """Add up the pushed gradients and take their sum of squares."""

    gradient_scale: float


@message
class Update(NamedTuple):
    rule: str
    settings: Settings


Order = Load | CreateState | Measure | Update


class Shard:
    def __init__(
        self,
        module: Embedding,
        decay: Tensor | None,
        rows: range,
        kernels: RowKernels,
        device: torch.device,
        *,
        exact: bool,
    ) -> None:
        self._module, self._owner, self._owners = module, rows.start, rows.step
        self._decay = None if decay is None else decay[rows.start :: rows.step].to(device)
        self._kernels, self._device, self._exact = kernels, device, exact
        self._tensors: dict[str, Tensor] = {}
        self._pushed: list[Push] = []
        self.square_sum: float | Fraction = 0.0

    def read(self, request: Read) -> Tensor:
        return self._tensors[request.tensor].index_select(0, request.local_rows.to(self._device))

    def push(self, push: Push) -> None:
        self._pushed.append(push)

    def obey(self, order: Order) -> None:
        match order:
            case Load():
                self._load(order)
            case CreateState(rule, start):
                self._table.create_state(RULES[rule], self._tensors, start)
            case Measure(scale):
                pushed, self._pushed = sorted(self._pushed, key=lambda push: push.slice_number), []
                self._table.set_gradient([push.gradient for push in pushed], scale)
                self._kernels.forget_ids()
                squares = self._table.square_sum()
                self.square_sum = squares if isinstance(squares, Fraction) else float(squares)
            case Update(rule, settings):
                self._table.update(RULES[rule], self._tensors, settings)

    def _load(self, order: Load) -> None:
        module = self._module
        count = len(range(self._owner, module.rows, self._owners))
        with allocating("one process's share of a table", (count, module.dim), module.weight.dtype):
            if order.file is None:
                rows = module._first_values(self._owner, self._owners)
            else:
                rows = read_rows(Path(order.file), order.key, self._owner, self._owners)
            rows = self._tensors[order.tensor] = for_random_access(rows.to(self._device, module.weight.dtype))
        if order.tensor == WEIGHT:
            self._table = LocalTable(rows, self._kernels, self._decay, exact_norm=self._exact)
