"""A table's lookups under autograd and torch.compile. The backward pass hands the gradient to the table, by row.

The weight takes no part, since autograd would give it a gradient of its own size. A small anchor tensor stands in as
the input that needs a gradient, so that the backward pass is run.
"""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from jagline.tables._protocols import Bags, RowGradient, Table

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
    """Returns the anchor's gradient, so that the call is kept. It copies, since compiled code reuses its buffers."""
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
    # The compiler makes one call of two with equal arguments, as in `table(ids) + table(ids)`, but never shares this.
    unique = torch.empty(1, device=anchor.device)
    return _compiled_add_gradient(anchor, ids, gradient, groups, weights, unique), *(None,) * 5


_compiled_lookup.register_autograd(_compiled_backward, setup_context=_save_inputs)
