"""What the trainer asks of a table, and what a table asks of its kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor

from jagline.cluster._trees import message
from jagline.tables._rules import Rule, Settings
from jagline.tables._square_sums import SquareSum
from jagline.util._errors import JaglineError
from jagline.util._numbers import Number, add_rows

UNUSED = -1


class Bags(NamedTuple):
    """How a pooled lookup adds its entries up: entry `i`, times `weights[i]`, goes to output row `groups[i]`."""

    groups: Tensor
    size: int  # the rows of the output
    weights: Tensor | None
    offsets: Tensor | None  # where each group starts, if the entries are known to be in the order of their groups

    def add_up(self, vectors: Tensor) -> Tensor:
        weighted = vectors if self.weights is None else vectors * self.weights[:, None]
        return add_rows(weighted.new_zeros((self.size, weighted.shape[1])), self.groups, weighted)


@message
class RowGradient(NamedTuple):
    """Row `rows[i]` has the gradient `weights[i] * values[picks[i]]`.

    A merged gradient has each row once, and no picks or weights. On a device its length must be known beforehand, so
    it keeps a place for every entry: the places of repeats have the row `UNUSED`, and any values.
    """

    rows: Tensor
    values: Tensor
    picks: Tensor | None = None
    weights: Tensor | None = None

    @classmethod
    def of(cls, gradient: Tensor) -> "RowGradient":
        """From a parameter's `.grad`, sparse or dense."""
        if gradient.is_sparse:
            return cls(gradient._indices()[0].contiguous(), gradient._values().contiguous())
        return cls(torch.arange(len(gradient), device=gradient.device), gradient.contiguous())

    def compact(self) -> "RowGradient":
        """A merged gradient without its unused places. This waits for the device."""
        (used,) = (self.rows != UNUSED).nonzero(as_tuple=True)
        return self if len(used) == len(self.rows) else RowGradient(self.rows[used], self.values[used])

    def dense(self, table: Tensor) -> Tensor:
        """A merged gradient as that of the whole table."""
        whole = self.values.new_zeros((len(table) + 1, table.shape[1]))  # `UNUSED` indexes the extra row
        whole = whole.index_put_((self.rows,), self.values)[:-1]
        return whole if table.is_contiguous() else torch.empty_like(table).copy_(whole)


class Table(Protocol):
    """An embedding table during `fit`.

    In each slice, the model calls `read`, its backward pass calls `add_gradient`, and the trainer `take_gradient`.
    Once the workers have exchanged what they took, all of them call `set_gradient`, `square_sum` and `update`.
    """

    weight: Tensor  # the model's parameter, which for a split table has a shape but no values
    device: torch.device

    def read(self, ids: Tensor, bags: Bags | None) -> Tensor:
        """The rows of flat `ids`, or with `bags` their sums."""

    def add_gradient(self, gradient: RowGradient) -> None: ...

    def take_gradient(self, slice_number: int) -> RowGradient | None:
        """What the other workers need of the gradients added since the last call, or None if there were none."""

    def set_gradient(self, slices: Sequence[RowGradient], scale: Number) -> None:
        """Add up the step's slices in order, and add the row decay. The sum is yet to be multiplied by `scale`."""

    def square_sum(self) -> SquareSum: ...

    def create_state(self, rule: Rule, state: dict[str, Any], start: float) -> None:
        """Put the rule's tensors, filled with `start`, into the optimiser's `state` for this table."""

    def update(self, rule: Rule, state: dict[str, Any], settings: Settings | Tensor) -> None: ...

    def discard_gradient(self) -> None:
        """Forget what was added in a pass that was given up."""


class RowKernels(Protocol):
    """The arithmetic on a table's rows, for one kind of device. A job's tables share one instance of each kind."""

    def read(self, table: Tensor, ids: Tensor, bags: Bags | None) -> Tensor: ...

    def merge(self, parts: Sequence[RowGradient], rows: int) -> RowGradient:
        """Add up the repeats of each row of a table of `rows`. The same parts always give the same bits."""

    def add(self, parts: Sequence[RowGradient], rows: int) -> RowGradient:
        """Add up merged gradients, in order. A row's sum does not depend on which other rows are there."""

    def square_sum(self, gradient: RowGradient) -> Number: ...

    def update(self, rule: Rule, tensors: list[Tensor], gradient: RowGradient, settings: Settings | Tensor) -> None:
        """`tensors` are the table, then its state in the order of the rule's names."""

    def forget_ids(self) -> None:
        """Merges of the same tensors of ids share their search for repeats, until this is called."""

    def check_ids(self) -> None:
        """Raise for any id outside its table that `read` could not refuse at once. This waits for the device."""


def are_same_ids(ids: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    return len(ids) == len(others) and all(
        (one.data_ptr(), one.shape, one.dtype) == (other.data_ptr(), other.shape, other.dtype)
        for one, other in zip(ids, others, strict=True)
    )


def refuse_id(wrong: int, rows: int) -> NoReturn:
    raise JaglineError(f"id {wrong} is outside an Embedding of {rows} rows")
