"""`LocalTable`, whose rows are all in this process, and `RowKernels` in plain torch operations."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jagline.tables._protocols import (
    SKIP,
    UNUSED,
    Bags,
    Decay,
    RowGradient,
    RowKernels,
    Rule,
    SquareSum,
    UpdateSettings,
    are_same_ids,
    exact_square_sum,
    refuse_id,
)
from jagline.util._errors import JaglineError
from jagline.util._machine import ask_for_huge_pages
from jagline.util._numbers import Number, number_type, upload

# --- Allocating a table's memory.

_MAX_TENSOR_BYTES = 2**63 - 1


@contextmanager
def allocating(what: str, shape: Sequence[int], dtype: torch.dtype) -> Iterator[None]:
    """Explain an out-of-memory error in the block, which allocates one tensor. `what` names it, as in "a table"."""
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


def use_huge_pages(tensor: Tensor, *, filled: bool = True) -> Tensor:
    """Ask for huge pages under a contiguous CPU tensor that is read at random. Returns the tensor."""
    if tensor.is_cpu and tensor.layout == torch.strided and tensor.is_contiguous():
        ask_for_huge_pages(tensor.data_ptr(), tensor.nbytes, filled=filled)
    return tensor


# --- The table.


class LocalTable:
    """A `Table` in this process. Each worker applies every slice's gradient to its copy. A shard holds one too.

    Args:
        exact_norm: Give `exact_square_sum`, so that the norm is the same whether or not the table is split.
    """

    gradient: RowGradient  # the step's summed gradient, set by `set_gradient`

    def __init__(self, weight: Tensor, kernels: RowKernels, decay: Decay | None, *, exact_norm: bool) -> None:
        self.weight, self.device = use_huge_pages(weight), weight.device
        self._kernels, self._exact_norm = kernels, exact_norm
        self._decay = use_huge_pages(decay) if isinstance(decay, Tensor) else decay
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
            self.gradient = self._kernels.decayed(self.weight.detach(), self.gradient, self._decay, scale)

    def square_sum(self) -> SquareSum:
        if self._exact_norm:
            return exact_square_sum(self.gradient.compact().values)
        return self._kernels.square_sum(self.gradient)

    def create_state(self, rule: Rule, state: dict[str, Any], start: float) -> None:
        like = self.weight.detach()[:, :1] if rule.by_row else self.weight
        for name in rule.state_names:
            if name not in state:
                with allocating("the optimiser's state for a table", like.shape, like.dtype):
                    state[name] = use_huge_pages(torch.empty_like(like), filled=False).fill_(start)

    def update(self, rule: Rule, state: dict[str, Any], settings: UpdateSettings | Tensor) -> None:
        tensors = [self.weight.detach(), *(state[name] for name in rule.state_names)]
        self._kernels.update(rule, tensors, self.gradient, settings)

    def discard_gradient(self) -> None:
        self._added, self.weight.grad = [], None


# --- Kernels in plain torch operations, for any device and dtype. Shapes are known in advance, so none waits.


class Uploads:
    """A cache of small host values on the device: `get(key)` uploads `make(key)` once.

    A key's first use must not be inside a CUDA graph's capture.
    """

    def __init__(self, make: Callable[[Any], Any], dtype: torch.dtype, device: torch.device) -> None:
        self._cached = lru_cache(maxsize=64)(lambda key: upload(make(key), dtype, device))
        self._in_graphs: list[Tensor] = []  # a graph holds addresses alone, so these must outlive the cache

    def get(self, key: Hashable) -> Tensor:
        tensor = self._cached(key)
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            self._in_graphs.append(tensor)
        return tensor


class Repeats(NamedTuple):
    """Which entries have the same id. The ids [7, 3, 7] have the rows [7, 3, UNUSED] and the firsts [0, 1, 0]."""

    rows: Tensor
    firsts: Tensor  # an id outside the table is its own first, with the row `UNUSED`


class WholeTensor(NamedTuple):
    tensors: list[Tensor]  # the weights, then their state, all laid out alike
    line: int  # its row in the matrix of settings


class TorchKernels:
    """`RowKernels` in torch. A wrong id reads as NaN, which skips the step, and `check_ids` reports it later."""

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

    def decayed(self, table: Tensor, gradient: RowGradient, decay: Decay, scale: Number) -> RowGradient:
        if not isinstance(decay, Tensor):
            return RowGradient.of(gradient.dense(table) + table * (decay / scale))
        rows, values = gradient[:2]
        return RowGradient(rows, values + table[rows] * (decay[rows].to(values.dtype) / scale)[:, None])

    def square_sum(self, gradient: RowGradient) -> Tensor:
        used = gradient.values.where(gradient.rows[:, None] != UNUSED, 0)
        return torch.linalg.vector_norm(used, dtype=number_type(used.device)).square()

    def update(
        self, rule: Rule, tensors: list[Tensor], gradient: RowGradient, settings: UpdateSettings | Tensor
    ) -> None:
        if not len(gradient.rows):
            return
        # Unused places cannot be dropped without a wait, so they repeat a used one and write the same values.
        used = gradient.rows != UNUSED
        places = torch.arange(len(used), device=used.device).where(used, used.int().argmax())
        rows = gradient.rows.index_select(0, places).clamp(min=0).long()
        numbers = UpdateSettings(*self._on_device(settings).unbind())
        numbers = numbers._replace(scale=numbers.scale.where(used.any(), SKIP))
        touched = [tensor.index_select(0, rows) for tensor in tensors]
        updated = rule.apply(numbers, gradient.values.index_select(0, places), touched)
        for tensor, values in zip(tensors, updated, strict=True):
            tensor.index_copy_(0, rows, values)

    def update_whole(self, rule: Rule, whole: Sequence[WholeTensor], gradients: Tensor, settings: Tensor) -> None:
        """Update every element of some dense tensors. `gradients` concatenates their gradients in memory order."""
        parts = gradients.split([tensors[0].numel() for tensors, _ in whole])
        for (tensors, line), gradient in zip(whole, parts, strict=True):
            flat = [tensor.as_strided(gradient.shape, (1,)) for tensor in tensors]
            for tensor, values in zip(flat, rule.apply(UpdateSettings(*settings[line]), gradient, flat), strict=True):
                tensor.copy_(values)

    def forget_ids(self) -> None:
        self._searched = None

    def check_ids(self) -> None:
        wrong, rows = self._wrong_id.tolist()
        if rows:
            refuse_id(wrong, rows)

    def _on_device(self, settings: UpdateSettings | Tensor) -> Tensor:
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
