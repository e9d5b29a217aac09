"""Differentiable operations on the real entries of a `Ragged`, with no padding."""

from typing import Literal

from torch import Tensor

from jagline.loading._ragged import Ragged
from jagline.util._errors import JaglineError, choices
from jagline.util._numbers import add_rows


def pool(rows: Ragged, how: Literal["sum", "mean", "max"] = "sum") -> Tensor:
    """One value for each row, from its entries. An empty row gives zeros."""
    if how not in ("sum", "mean", "max"):
        raise JaglineError(f"unknown pooling {how!r}; {choices(how, ['sum', 'mean', 'max'])}")
    values = _entries(rows)
    zeros = values.new_zeros((len(rows), *values.shape[1:]))
    if how == "max":
        index = per_entry(rows.row_ids, values).expand_as(values)
        # The gradient is shared among all that equal the maximum, so the start must equal no entry.
        lowest = zeros - float("inf") if values.is_floating_point() else zeros
        largest = lowest.scatter_reduce(0, index, values, "amax", include_self=False)
        return largest.where(per_entry(rows.lengths > 0, values), zeros)
    total = add_rows(zeros, rows.row_ids, values)
    return total if how == "sum" else total / per_entry(rows.lengths.clamp(min=1), values)


def softmax(scores: Ragged) -> Ragged:
    """The softmax over each row's entries."""
    values = _entries(scores)
    powers = scores.with_values(
        (values - expand(pool(scores.with_values(values.detach()), "max"), scores).values).exp()
    )
    return scores.with_values(powers.values / expand(pool(powers), scores).values)


def expand(per_row: Tensor, like: Ragged) -> Ragged:
    """Each row's value, repeated for each of that row's entries in `like`."""
    if len(per_row) != len(like):
        raise JaglineError(f"expand needs one value for each of the {len(like)} rows, not {len(per_row)}")
    return like.with_values(per_row.index_select(0, like.row_ids))


def per_entry(numbers: Tensor, values: Tensor) -> Tensor:
    """One number for each of `values`' first axis, shaped to broadcast over the rest."""
    return numbers.reshape(len(numbers), *[1] * (values.ndim - 1))


def _entries(rows: Ragged) -> Tensor:
    if not isinstance(rows, Ragged) or not isinstance(rows.values, Tensor):
        raise JaglineError("this needs a Ragged of tensors; for a list of lists, pass its .values")
    return rows.values
