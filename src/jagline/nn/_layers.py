"""Differentiable operations and layers that work on the real entries of a `Ragged`, with no padding."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from jagline.loading._padding import real_ids, without_padding
from jagline.loading._ragged import Ragged, _is_eager
from jagline.nn._cpu_attention import attend
from jagline.nn._cpu_math import suits_kernels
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
        if rows._padding() is not None:
            values = without_padding(values, -math.inf if values.is_floating_point() else torch.iinfo(values.dtype).min)
        largest = lowest.scatter_reduce(0, index, values, "amax", include_self=False)
        return largest.where(per_entry(rows.lengths > 0, values), zeros)
    total = add_rows(zeros, rows.row_ids, without_padding(values))
    return total if how == "sum" else total / per_entry(rows.lengths.clamp(min=1), values)


def softmax(scores: Ragged) -> Ragged:
    """The softmax over each row's entries."""
    values = _entries(scores)
    largest = expand(pool(scores.with_values(values.detach()), "max"), scores).values
    powers = scores.with_values(without_padding(values - largest).exp())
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


# --- A perceptron that gives one number, and the Dice activation.

Activation = Literal["prelu", "dice", "sigmoid"]


class PReLU(nn.PReLU):
    """On a CPU, torch's own backward pass is not vectorised, and takes twice as long as that of this form."""

    def forward(self, input: Tensor) -> Tensor:
        trains_on_cpu = self.training and isinstance(input, Tensor) and input.is_cpu  # torch.fx gives no tensor
        if trains_on_cpu and input.dim() == 2 and input.dtype == self.weight.dtype:
            return torch.lerp(input.relu(), input, self.weight)
        return nn.functional.prelu(input, self.weight)


class Dice(nn.Module):
    """p * x + (1 - p) * alpha * x, where p is the sigmoid of x standardised over the batch, or by running averages."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.zeros(width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))

    def forward(self, inputs: Tensor) -> Tensor:
        by_batch = self.training and len(inputs) > 1  # a slice's histories may all be empty
        gate = nn.functional.batch_norm(inputs, self.running_mean, self.running_var, training=by_batch, eps=1e-8)
        return inputs * torch.addcmul(self.alpha, gate.sigmoid(), 1 - self.alpha)


def perceptron(width: int, hidden: Sequence[int], activation: Activation = "prelu") -> nn.Sequential:
    """Layers from [rows, width], through the `hidden` widths, to [rows, 1]. `activation` may be "dice" or "sigmoid"."""
    activations: dict[str, Callable[[int], nn.Module]] = {
        "prelu": PReLU,
        "dice": Dice,
        "sigmoid": lambda _: nn.Sigmoid(),
    }
    if activation not in activations:
        raise JaglineError(f"unknown activation {activation!r}; {choices(activation, list(activations))}")
    widths = [width, *hidden]
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [_linear(inputs, outputs), activations[activation](outputs)]
    return nn.Sequential(*layers, _linear(widths[-1], 1))


def _linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)  # torch's own first weights are too small for SGD through sigmoids
    nn.init.zeros_(layer.bias)
    return layer


# --- Causal self-attention within each row of a `Ragged`.

_SHORTEST_GROUP = 4  # shorter rows are not worth a call of their own
_SLOTS_PER_ENTRY = 4  # on a GPU, the most that a group's padded size may be, relative to the whole batch's entries


def causal_attention(queries: Ragged, keys: Ragged, values: Ragged, *, dropout: float = 0.0) -> Ragged:
    """Scaled dot-product attention, in which an entry sees itself and the earlier entries of its row.

    The three have the same rows, with values of shape [entries, heads, width], or [entries, width] for one head. Rows
    of like length are computed together, so a long row does not make the short ones cost more. On a GPU, the host
    does not wait if the rows come from a batch, or from one by `with_values`.

    Args:
        dropout: The share of the attention weights to drop. Pass 0 outside training.
    """
    tensors = [getattr(part, "values", None) for part in (queries, keys, values)]
    if not all(isinstance(tensor, Tensor) and tensor.ndim in (2, 3) for tensor in tensors):
        raise JaglineError("causal_attention takes three Ragged of [entries, heads, width] or [entries, width] values")
    if _is_eager() and not all(_same_rows(queries, other) for other in (keys, values)):
        raise JaglineError("the queries, keys and values of causal_attention must have the same lengths")
    with_heads = [part.values if part.values.ndim == 3 else part.values[:, None] for part in (queries, keys, values)]
    is_padded, shape = queries._padding() is not None, with_heads[0].shape
    if not is_padded and 0 <= dropout < 1 and all(suits_kernels(each) and each.shape == shape for each in with_heads):
        result = attend(queries, *with_heads, causal=True, dropout=dropout)
    else:
        in_groups = is_padded or (_is_eager() and len(queries.values))
        result = (_by_length if in_groups else _padded)(queries, with_heads, dropout)
    return values.with_values(result if values.values.ndim == 3 else result[:, 0])


def _same_rows(first: Ragged, second: Ragged) -> bool:
    return first.offsets is second.offsets or torch.equal(first.offsets, second.offsets)


def _attend(padded: list[Tensor], dropout: float) -> Tensor:
    """Causal attention on [rows, length, heads, width]. Right padding needs no mask, since no entry looks ahead."""
    queries, keys, values = (tensor.transpose(1, 2) for tensor in padded)
    attended = nn.functional.scaled_dot_product_attention(queries, keys, values, dropout_p=dropout, is_causal=True)
    return attended.transpose(1, 2)


def _padded(rows: Ragged, tensors: list[Tensor], dropout: float) -> Tensor:
    """Attend with all rows padded to the longest. This is for tracers, which cannot branch on the rows' lengths."""
    return _attend([rows.with_values(tensor).padded() for tensor in tensors], dropout)[rows.row_ids, rows.positions]


def _by_length(rows: Ragged, tensors: list[Tensor], dropout: float) -> Tensor:
    """Attend in groups of rows of similar length, each padded to its own width."""
    starts, lengths, device = rows.offsets[:-1], rows.lengths, tensors[0].device
    sources, first_slots, slots = [], torch.zeros_like(starts), 0
    for members, width in _exact_groups(lengths) if lengths.is_cpu and _is_eager() else _bounded_groups(rows):
        # Padding repeats the row's last entry, so that one gather makes all groups. An empty row borrows an entry.
        places = torch.arange(width, device=starts.device).minimum(lengths[members, None] - 1)
        sources.append((starts[members, None] + places).clamp(min=0))
        first_slots[members] = slots + width * torch.arange(len(members), device=starts.device)
        slots += width * len(members)
    entries, sizes = torch.cat([source.flatten() for source in sources]).to(device), [s.numel() for s in sources]
    parts = [tensor.index_select(0, entries).split(sizes) for tensor in tensors]
    results = [
        _attend([part.unflatten(0, source.shape) for part in group], dropout).flatten(0, 1)
        for source, *group in zip(sources, *parts, strict=True)
    ]
    real_slots = (first_slots - starts)[rows.row_ids] + real_ids(torch.arange(len(tensors[0]), device=starts.device))
    return torch.cat(results).index_select(0, real_slots.to(device))


def _exact_groups(lengths: Tensor) -> Iterator[tuple[Tensor, int]]:
    """Each group's rows and width. Rows of 1 to 4 entries are one group, 5 to 8 the next, then 9 to 16, and so on."""
    groups = lengths.clamp(min=_SHORTEST_GROUP).double().log2().ceil().where(lengths > 0, 0)
    for group in groups[lengths > 0].unique():
        members = (groups == group).nonzero()[:, 0]
        yield members, int(lengths[members].max())


def _bounded_groups(rows: Ragged) -> Iterator[tuple[Tensor, int]]:
    """Groups for a GPU, where reading the lengths would make the host wait.

    The host knows the longest row and the number of entries, and the nth longest row has at most 1/n of the entries.
    With 1,000 entries and a longest row of 100, the 40 longest rows get a width of 100, the next 160 one of 24, and
    the next 800 one of 4.
    """
    order, entries, start = rows.lengths.argsort(descending=True, stable=True), len(rows.values), 0
    width = rows._longest()
    while width and start < len(rows):
        count = _SLOTS_PER_ENTRY * entries // width if start == 0 else _SLOTS_PER_ENTRY * start
        yield order[start : start + count], width
        start += count
        width = entries // (start + 1)
