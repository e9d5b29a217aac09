"""`Embedding`: a table whose training step costs what the batch touches."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from jagline._errors import JaglineError, require_count
from jagline.loading._ragged import Ragged, _is_eager
from jagline.nn import _kernels
from jagline.nn._row_gradients import RowGradient
from jagline.nn._table_memory import for_random_access
from jagline.nn._threads import in_parts

_split_by_default = ContextVar("split_by_default", default=False)


@contextmanager
def splitting_tables(split: bool) -> Iterator[None]:
    """Split every table that is built in the block, so that a recipe's model needs no option for it."""
    token = _split_by_default.set(split)
    try:
        yield
    finally:
        _split_by_default.reset(token)


class Embedding(nn.Module):
    """A table of `rows` vectors of width `dim`. Call it with a tensor or a `Ragged` of ids.

    Inside `fit` its gradient is collected by row, and the optimiser updates those rows alone. Elsewhere it behaves as
    `torch.nn.Embedding` does. A row's first value is uniform with deviation `std`, and depends only on the row's number
    and on a seed that the table draws from torch's generator.

    With `split`, `weight` is a meta tensor, and in `fit` the rows are shared among the workers or parameter servers.
    Loading weights into it makes it an ordinary table.

    `row_decay` may be set to a tensor with a number for each row. `fit` then adds `row_decay[i] * weight[i]` to the
    gradient of each row that a step touches: once, however many entries and slices hold it, and before any clipping.
    """

    row_decay: Tensor | None

    def __init__(self, rows: int, dim: int, *, split: bool = False, std: float = 0.05) -> None:
        super().__init__()
        require_count("an Embedding's rows", rows)
        require_count("an Embedding's dim", dim)
        self.rows, self.dim = int(rows), int(dim)
        self._seed, self._bound = int(torch.randint(2**62, (), device="cpu")), std * math.sqrt(3)
        self._split = split or _split_by_default.get()
        self.weight = nn.Parameter(torch.empty((self.rows, self.dim), device="meta"))
        if not self._split:
            self.weight = nn.Parameter(self._first_values().to(torch.get_default_device()))
        self._fetch: Callable[[Tensor], Tensor] | None = None  # how `fit` gets rows of a split table from their owners
        self.register_buffer("row_decay", None, persistent=False)
        self._sink: list[RowGradient] | None = None  # where `fit` collects gradients

    @property
    def split(self) -> bool:
        """Whether the rows are with their owners, and not in `weight`."""
        return self._split and self.weight.is_meta

    def forward(self, ids: Any) -> Any:
        if isinstance(ids, Ragged):
            return ids.with_values(self.forward(ids.values))
        ids = _as_ids(ids)
        if self.split:
            rows, places = self._fetched(ids.cpu())
            return _Lookup.apply(rows, self, ids.cpu(), places).to(ids.device)
        if self._uses_kernels():
            return _Lookup.apply(self.weight, self, ids, ids)
        if _is_eager() and ids.is_cpu:  # on a GPU the check would wait for the device, which has its own
            for wrong in ids[(ids < 0) | (ids >= self.rows)][:1]:
                self._refuse(wrong)
        return nn.functional.embedding(ids, self.weight, sparse=self._sink is not None)

    def sum(self, ids: Ragged, weights: Ragged | Tensor | None = None) -> Tensor:
        """The sum of each row's vectors, [rows, dim], each times its entry's weight if there are weights."""
        entry_weights = weights.values if isinstance(weights, Ragged) else weights
        return self.sum_by(ids.values, ids.row_ids, len(ids), entry_weights)

    def sum_by(self, ids: Tensor, groups: Tensor, count: int, weights: Tensor | None = None) -> Tensor:
        """[count, dim], where the vector of `ids[i]`, times `weights[i]`, is added to row `groups[i]`."""
        ids, groups = _as_ids(ids), _as_ids(groups)
        if ids.ndim != 1 or groups.shape != ids.shape or (weights is not None and weights.shape != ids.shape):
            raise JaglineError(f"ids of shape {tuple(ids.shape)} must be flat, with one group and one weight each")
        if (ids.is_cpu if self.split else self._uses_kernels()) and not (weights is not None and weights.requires_grad):
            if _kernels.first_outside(groups.numpy(), count) >= 0:
                raise JaglineError(f"groups must be at least 0 and less than the count, {count}")
            weights = None if weights is None else weights.to(self.weight.dtype).contiguous()
            rows, places = self._fetched(ids) if self.split else (self.weight, ids)
            return _SumBy.apply(rows, self, ids, places, groups, count, weights)
        vectors = self.forward(ids) if weights is None else self.forward(ids) * weights[:, None]
        return vectors.new_zeros((count, vectors.shape[1])).index_add(0, groups, vectors)

    def extra_repr(self) -> str:
        return f"{self.rows}, {self.dim}"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "_sink": None,
            "_fetch": None,
        }  # a copy made during `fit` is an ordinary module

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Embedding":
        """A split table takes a new type, and stays where it is."""

        def convert(tensor: Tensor) -> Tensor:
            return (
                tensor.to(fn(torch.empty(0, dtype=tensor.dtype, device="cpu")).dtype) if tensor.is_meta else fn(tensor)
            )

        return super()._apply(convert if self.split else fn, recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        given = state.get(f"{prefix}weight")
        if self.split and isinstance(given, Tensor) and not given.is_meta and given.shape == self.weight.shape:
            real = nn.Parameter(torch.empty_like(self.weight, device=given.device), self.weight.requires_grad)
            torch.utils.swap_tensors(self.weight, real)  # the same object, which other modules may share
        super()._load_from_state_dict(state, prefix, *arguments)

    def _first_values(self, first: int = 0, stride: int = 1) -> Tensor:
        rows = torch.empty((len(range(first, self.rows, stride)), self.dim), dtype=torch.float32, device="cpu")
        for_random_access(rows, filled=False)
        _kernels.fill_first_values(rows.numpy(), self._seed, self._bound, first, stride)
        return rows.to(self.weight.dtype)

    def _fetched(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The distinct rows of a split table that `ids` name, and each id's place among them."""
        if self._fetch is None:
            raise JaglineError(
                "a split Embedding has rows only inside fit; run.load_weights(model) gives it all of them"
            )
        self._check(ids.view(-1).numpy(), self.rows)
        distinct, places = ids.long().unique(return_inverse=True)
        return self._fetch(distinct).requires_grad_(self.weight.requires_grad), places

    def _uses_kernels(self) -> bool:
        collected = self._sink is not None or not torch.is_grad_enabled()
        return collected and _is_eager() and _kernels.suits_kernels(self.weight)

    def _check(self, ids: np.ndarray, limit: int) -> None:
        if (outside := _kernels.first_outside(ids, limit)) >= 0:
            self._refuse(ids[outside])

    def _refuse(self, wrong: Any) -> NoReturn:
        raise JaglineError(f"id {int(wrong)} is outside an Embedding of {self.rows} rows")


def _as_ids(ids: Any) -> Tensor:
    if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.dtype == torch.bool:
        kind = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
        raise JaglineError(f"an Embedding takes a tensor or Ragged of whole numbers, not {kind}")
    return (ids if ids.dtype in (torch.int32, torch.int64) else ids.long()).contiguous()


class _Lookup(torch.autograd.Function):
    """Reads `weight[places]`, and files the gradient under `ids`. They differ where `weight` holds fetched rows."""

    @staticmethod
    def forward(context: Any, weight: Tensor, table: Embedding, ids: Tensor, places: Tensor) -> Tensor:
        out = torch.empty((*ids.shape, weight.shape[1]), dtype=weight.dtype)
        rows, flat = weight.detach().numpy(), places.numpy().reshape(-1)
        table._check(flat, len(rows))
        copies = out.numpy().reshape(-1, rows.shape[1])
        in_parts(lambda part: _kernels.copy_rows(rows, flat[part], copies[part]), len(flat))
        context.sink = table._sink
        context.save_for_backward(ids)
        return out

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, ...]:
        (ids,), (gradient,) = context.saved_tensors, gradients
        context.sink.append(RowGradient(ids.view(-1), gradient.detach().contiguous().view(-1, gradient.shape[-1])))
        return (None,) * 4


class _SumBy(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        weight: Tensor,
        table: Embedding,
        ids: Tensor,
        places: Tensor,
        groups: Tensor,
        count: int,
        weights: Tensor | None,
    ) -> Tensor:
        out = torch.zeros((count, weight.shape[1]), dtype=weight.dtype)
        table._check(places.numpy(), len(weight))
        factors = None if weights is None else weights.numpy()
        _kernels.sum_rows(weight.detach().numpy(), places.numpy(), groups.numpy(), factors, out.numpy())
        context.sink = table._sink
        context.save_for_backward(ids, groups, weights)
        return out

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, ...]:
        ids, groups, weights = context.saved_tensors
        context.sink.append(RowGradient(ids, gradients[0].detach().contiguous(), groups, weights))
        return (None,) * 7
