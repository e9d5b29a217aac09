"""`Embedding`: a table whose training step costs what the batch touches."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from jagline.loading._padding import padding_of, real_ids, without_padding
from jagline.loading._ragged import Ragged, _is_eager
from jagline.tables._cpu import CpuKernels, first_rows, suits_cpu_kernels
from jagline.tables._local import allocating
from jagline.tables._protocols import Bags, RowGradient, Table, refuse_id
from jagline.util._errors import JaglineError, require_count

# --- Guarding a split table's weight, which has a shape but no values.
#
# Without the guard, torch blames the meta device for some operations on it, and returns uninitialised memory for
# others.

USED_DIRECTLY = (
    "the weight of a split jl.Embedding is used directly, as by an output layer or a penalty, but its rows "
    "are with their owners and can only be looked up. Call the table for the rows that you need, as in "
    "table(candidates), or table(torch.arange(table.rows)) for all of them; or build it without split=True"
)
_READS = frozenset({"item", "tolist", "numpy", "cpu", "cuda", "__bool__", "__float__", "__int__"})


def guard_weight(weight: Tensor, *, on: bool) -> None:
    """Toggle the guard by changing the weight's class, since the optimiser and other modules hold the object."""
    if type(weight) in (nn.Parameter, _GuardedWeight):
        weight.__class__ = _GuardedWeight if on else nn.Parameter


class _ShapeOnly(Tensor):
    """A split weight, or a tensor derived from it alone, such as its transpose. Mixing it with real tensors raises."""

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        others = (x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and not isinstance(x, _ShapeOnly))
        meets_values = any(not tensor.is_meta for tensor in others)
        if name in _READS or (meets_values and not (name == "copy_" and isinstance(args[0], _ShapeOnly))):
            raise JaglineError(USED_DIRECTLY)
        result = _call_unguarded(function, *args, **kwargs)
        # `empty_like` and its kin take the shape alone, and make the placeholders of the optimiser's state.
        if type(result) is Tensor and result.is_meta and not name.endswith("_like"):
            result.__class__ = _ShapeOnly
        return result


class _GuardedWeight(_ShapeOnly, nn.Parameter):
    """A split table's weight during `fit`. A copy of it is an ordinary parameter."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self._unguarded())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._unguarded().__reduce_ex__(protocol)

    def _unguarded(self) -> nn.Parameter:
        return nn.Parameter(_call_unguarded(Tensor.detach, self), self.requires_grad)


def _call_unguarded(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return nn.Parameter.__torch_function__(function, (), args, kwargs)


# --- A table's lookups under autograd and torch.compile. The backward pass hands the gradient to the table, by row.
#
# The weight takes no part, since autograd would give it a gradient of its own size. A small anchor tensor stands in
# as the input that needs a gradient, so that the backward pass is run.

# Compiled graphs can pass only tensors, so there a table is known by its anchor's address.
_tables: WeakValueDictionary[int, Table] = WeakValueDictionary()
_RUNS_PYTHON = (torch.Tag.cudagraph_unsafe,)  # torch.compile's own CUDA graphs would replay the kernels alone


def anchor_for(table: Table) -> Tensor:
    weight = table.weight
    anchor = torch.zeros(weight.shape[1], dtype=weight.dtype, device=table.device, requires_grad=weight.requires_grad)
    _tables[anchor.data_ptr()] = table
    return anchor


def lookup(table: Table, anchor: Tensor, ids: Tensor, bags: Bags | None) -> Tensor:
    if not torch.compiler.is_compiling():
        return _Lookup.apply(anchor, table, ids, bags)
    if bags is None:
        return _compiled_lookup(anchor, ids, None, 0, None, None)
    return _compiled_lookup(anchor, ids, bags.groups, bags.size, bags.weights, bags.offsets)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: Tensor, table: Table, ids: Tensor, bags: Bags | None) -> Tensor:
        context.table = table
        context.save_for_backward(ids, bags and bags.groups, bags and bags.weights)
        return table.read(ids, bags)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, ...]:
        ids, groups, weights = context.saved_tensors
        context.table.add_gradient(RowGradient(ids, gradients[0].detach().contiguous(), groups, weights))
        return (None,) * 4


@torch.library.custom_op("jagline::lookup", mutates_args=(), tags=_RUNS_PYTHON)
def _compiled_lookup(
    anchor: Tensor, ids: Tensor, groups: Tensor | None, size: int, weights: Tensor | None, offsets: Tensor | None
) -> Tensor:
    return _tables[anchor.data_ptr()].read(ids, None if groups is None else Bags(groups, size, weights, offsets))


@torch.library.custom_op("jagline::add_gradient", mutates_args=(), tags=_RUNS_PYTHON)
def _compiled_add_gradient(
    anchor: Tensor, ids: Tensor, values: Tensor, groups: Tensor | None, weights: Tensor | None, unique: Tensor
) -> Tensor:
    """Pass a copy of the gradient to the table, since compiled code reuses buffers. The result keeps the call alive."""
    values = values.clone(memory_format=torch.contiguous_format)
    groups, weights = (None if tensor is None else tensor.clone() for tensor in (groups, weights))
    _tables[anchor.data_ptr()].add_gradient(RowGradient(ids.clone(), values, groups, weights))
    return torch.zeros_like(anchor)


@_compiled_lookup.register_fake
def _(anchor: Tensor, ids: Tensor, groups: Tensor | None, size: int, *rest: Any) -> Tensor:
    return anchor.new_empty((ids.shape[0] if groups is None else size, anchor.shape[0]))


@_compiled_add_gradient.register_fake
def _(anchor: Tensor, *rest: Any) -> Tensor:
    return torch.empty_like(anchor)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    anchor, ids, groups, _, weights, _ = inputs
    ctx.save_for_backward(anchor, ids, groups, weights)


def _compiled_backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    anchor, ids, groups, weights = context.saved_tensors
    # The compiler merges calls with equal arguments, as in `table(ids) + table(ids)`. This tensor keeps them apart.
    unique = torch.empty(1, device=anchor.device)
    return _compiled_add_gradient(anchor, ids, gradient, groups, weights, unique), *(None,) * 5


_compiled_lookup.register_autograd(_compiled_backward, setup_context=_save_inputs)


# --- The module.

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
    _whole_decay = 0.0  # in its place: one factor for all rows, in every step
    _table: Table | None = None  # also the value in a module that an earlier release pickled
    _anchor: Tensor | None = None

    def __init__(self, rows: int, dim: int, *, split: bool = False, std: float = 0.05) -> None:
        super().__init__()
        require_count("an Embedding's rows", rows)
        require_count("an Embedding's dim", dim)
        self.rows, self.dim = int(rows), int(dim)
        self._seed, self._bound = int(torch.randint(2**62, (), device="cpu")), std * math.sqrt(3)
        self._split = split or _split_by_default.get()
        device = torch.get_default_device()
        with allocating("a table", (self.rows, self.dim), torch.get_default_dtype()):
            self.weight = nn.Parameter(torch.empty((self.rows, self.dim), device="meta"))
            if not self._split and device.type != "meta":
                self.weight = nn.Parameter(self._first_values().to(device))
        self.register_buffer("row_decay", None, persistent=False)
        self._attach(None)

    @property
    def split(self) -> bool:
        """Whether the rows are with their owners, and not in `weight`."""
        return self._split and self.weight.is_meta

    def forward(self, ids: Any) -> Any:
        if isinstance(ids, Ragged):
            return ids.with_values(self.forward(ids.values))
        ids = real_ids(_as_ids(ids))
        vectors = self._read(ids if ids.ndim == 1 else ids.view(-1), None)
        return vectors if ids.ndim == 1 else vectors.view(*ids.shape, vectors.shape[1])

    def sum(self, ids: Ragged, weights: Ragged | Tensor | None = None) -> Tensor:
        """The sum of each row's vectors, [rows, dim], each times its entry's weight if there are weights."""
        entry_weights = weights.values if isinstance(weights, Ragged) else weights
        return self._pool(ids.values, Bags(ids.row_ids, len(ids), entry_weights, ids.offsets))

    def sum_by(self, ids: Tensor, groups: Tensor, count: int, weights: Tensor | None = None) -> Tensor:
        """[count, dim], where the vector of `ids[i]`, times `weights[i]`, is added to row `groups[i]`."""
        return self._pool(ids, Bags(_as_ids(groups), count, weights, None))

    def extra_repr(self) -> str:
        return f"{self.rows}, {self.dim}"

    def __getstate__(self) -> dict[str, Any]:
        """A copy made during `fit` is an ordinary module."""
        return super().__getstate__() | {"_table": None, "_anchor": None}

    def _attach(self, table: Table | None) -> None:
        """For the length of a `fit`, send lookups and their gradients to `table`."""
        self._table = table
        self._anchor = None if table is None else anchor_for(table)
        if self.split:
            guard_weight(self.weight, on=table is not None)

    def _pool(self, ids: Tensor, bags: Bags) -> Tensor:
        ids, weights = _as_ids(ids), bags.weights
        if ids.ndim != 1 or bags.groups.shape != ids.shape or (weights is not None and weights.shape != ids.shape):
            raise JaglineError(f"ids of shape {tuple(ids.shape)} must be flat, with one group and one weight each")
        if (padding := padding_of(ids)) is not None:
            ids, weights = real_ids(ids), padding.is_real if weights is None else without_padding(weights)
            bags = bags._replace(weights=weights)
        if weights is None:
            return self._read(ids, bags)
        if weights.requires_grad:  # the kernels give no gradient for the weights
            return bags.add_up(self._read(ids, None))
        return self._read(ids, Bags(bags.groups, bags.size, weights.to(self.weight.dtype).contiguous(), bags.offsets))

    def _read(self, ids: Tensor, bags: Bags | None) -> Tensor:
        compiling = torch.compiler.is_dynamo_compiling()  # other tracers, such as an export's, get torch's own lookup
        if self._table is not None and self._anchor is not None and (compiling or _is_eager()):
            return lookup(self._table, self._anchor, ids, bags)
        if self.split:
            raise JaglineError(
                "a split Embedding has rows only inside fit; run.load_weights(model) gives it all of them"
            )
        if _is_eager() and not torch.is_grad_enabled() and suits_cpu_kernels(self.weight):
            return CpuKernels().read(self.weight.detach(), ids, bags)
        if _is_eager() and ids.is_cpu:  # on a GPU the check would wait for the device, which has its own
            for wrong in ids[(ids < 0) | (ids >= self.rows)][:1]:
                refuse_id(int(wrong), self.rows)
        vectors = nn.functional.embedding(ids, self.weight, sparse=self._table is not None)
        return vectors if bags is None else bags.add_up(vectors)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Embedding":
        """Let `.to()` change a split table's dtype, but not move its weight off the meta device."""

        def convert(tensor: Tensor) -> Tensor:
            return (
                tensor.to(fn(torch.empty(0, dtype=tensor.dtype, device="cpu")).dtype) if tensor.is_meta else fn(tensor)
            )

        with allocating("a table", (self.rows, self.dim), self.weight.dtype):
            return super()._apply(convert if self.split else fn, recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        given = state.get(f"{prefix}weight")
        if self.split and isinstance(given, Tensor) and not given.is_meta and given.shape == self.weight.shape:
            with allocating("a table", (self.rows, self.dim), self.weight.dtype):
                real = nn.Parameter(torch.empty_like(self.weight, device=given.device), self.weight.requires_grad)
            torch.utils.swap_tensors(self.weight, real)  # the same object, which other modules may share
        super()._load_from_state_dict(state, prefix, *arguments)

    def _first_values(self, first: int = 0, stride: int = 1) -> Tensor:
        return first_rows(range(first, self.rows, stride), self.dim, self._seed, self._bound).to(self.weight.dtype)


def embedding_modules(model: nn.Module) -> dict[str, Any]:
    """The model's tables by name, whether jagline's or torch's."""
    kinds = (Embedding, nn.Embedding, nn.EmbeddingBag)
    return {name: each for name, each in model.named_modules() if isinstance(each, kinds)}


def split_tables(model: nn.Module) -> dict[str, Embedding]:
    """The model's split tables, under each name of their weight. Modules that share a weight are one table."""
    modules = {
        id(module.weight): module for module in model.modules() if isinstance(module, Embedding) and module.split
    }
    named = model.named_parameters(remove_duplicate=False)
    return {name: modules[id(weight)] for name, weight in named if id(weight) in modules}


def local_tensors(model: nn.Module) -> list[Tensor]:
    """The parameters and buffers whose values this process holds: all but the weights of split tables."""
    split = {id(table.weight) for table in split_tables(model).values()}
    return [tensor for tensor in (*model.parameters(), *model.buffers()) if id(tensor) not in split]


def _as_ids(ids: Any) -> Tensor:
    if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.dtype == torch.bool:
        kind = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
        raise JaglineError(f"an Embedding takes a tensor or Ragged of whole numbers, not {kind}")
    return (ids if ids.dtype in (torch.int32, torch.int64) else ids.long()).contiguous()
