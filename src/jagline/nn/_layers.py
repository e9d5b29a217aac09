"""Differentiable operations and layers that work on the real entries of a `Ragged`, with no padding."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn

from jagline.loading._ragged import Ragged, _is_eager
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


# --- A perceptron that gives one number, and the Dice activation.

Activation = Literal["prelu", "dice", "sigmoid"]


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
        "prelu": nn.PReLU,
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


# --- The attention of the Deep Interest Network (Zhou et al., 2018), on the real entries of histories.

_AGE_STEPS = 32
_PAIRS_IN_CACHE = 3000  # of a candidate and an entry, whose hidden units take about 1 MB


class CandidateAttention(nn.Module):
    """Pools each row's history, weighing its entries by how much they bear on the row's candidate.

    An entry h is scored for a candidate q by a perceptron over [h, q, h - q, h * q].

    Args:
        width: The width of an entry's vector, and of a candidate's.
        hidden: The widths of the perceptron's hidden layers.
        activation: "prelu", "dice" or "sigmoid".
        recency: Whether a score also has a learnt term for how many entries follow the entry.
    """

    def __init__(
        self, width: int, hidden: Sequence[int] = (80, 40), activation: Activation = "prelu", *, recency: bool = True
    ) -> None:
        super().__init__()
        self.layers = perceptron(4 * width, hidden, activation)
        self.scale = width**-0.5
        # Each step adds to those before it, so an age beyond any in training counts as the oldest that was seen.
        self.age_steps = nn.Parameter(torch.zeros(_AGE_STEPS)) if recency else None

    def forward(self, history: Ragged, candidates: Tensor) -> Tensor:
        """[rows, width], from each row's vectors, oldest first, and [rows, width]. An empty history gives zeros."""
        weights = softmax(self.scores(history, candidates[:, None]))
        return pool(history.with_values(weights.values * history.values))

    def _shared(self, entries: Tensor, candidates: Tensor) -> Tensor:
        """As `forward`, where all the candidates have one history, of [entries, width] vectors."""
        return self._shared_scores(entries, candidates).softmax(1) @ entries

    def _shared_scores(self, entries: Tensor, candidates: Tensor) -> Tensor:
        """[candidates, entries], before the softmax."""
        first: Any
        first, *rest = self.layers
        on_entry, on_candidate, on_difference, on_product = first.weight.T.chunk(4)
        # For a given entry the first layer is linear in the candidate, with a 1 appended for the constant term.
        slopes = entries.T[:, :, None] * on_product[:, None] + (on_candidate - on_difference)[:, None]
        slopes = torch.cat([slopes, (entries @ (on_entry + on_difference) + first.bias)[None]])
        candidates = nn.functional.pad(candidates, (0, 1), value=1.0)
        in_parts = candidates.is_cpu and not (torch.compiler.is_compiling() or torch.is_grad_enabled())
        parts = candidates.split(1 + _PAIRS_IN_CACHE // max(1, len(entries))) if in_parts else [candidates]
        scores = torch.cat(_on_all_pairs(parts, slopes, rest)).view(candidates.shape[0], entries.shape[0]) * self.scale
        if self.age_steps is not None:
            ages = entries.shape[0] - 1 - torch.arange(entries.shape[0], device=entries.device)
            scores = scores + self.age_steps.cumsum(0).index_select(0, _age_step(ages))
        return scores

    def scores(self, history: Ragged, candidates: Tensor, ages: Tensor | None = None) -> Ragged:
        """The scores before the softmax, as [entries, k] values, for k candidates in each row: [rows, k, width].

        `ages` says how many entries followed each one, for histories from which some were left out.
        """
        entries, rows = history.values, history.row_ids
        first, *rest = self.layers
        # The first layer is linear, so all but the product's part is worked out per entry or per row, not per pair.
        on_entry, on_candidate, on_difference, on_product = first.weight.chunk(4, dim=1)  # type: ignore[operator]
        of_entries = nn.functional.linear(entries, on_entry + on_difference)
        of_candidates = nn.functional.linear(candidates, on_candidate - on_difference, first.bias)  # type: ignore[arg-type]
        products = candidates.index_select(0, rows) * entries[:, None]
        hidden = of_candidates.index_select(0, rows).add_(of_entries[:, None]).flatten(0, 1)
        hidden = torch.addmm(hidden, products.flatten(0, 1), on_product.T)
        for layer in rest:
            hidden = layer(hidden)
        scores = hidden.view(products.shape[:2]) * self.scale
        if self.age_steps is not None:
            if ages is None:
                ages = history.offsets[1:].index_select(0, rows) - 1 - torch.arange(rows.shape[0], device=rows.device)
            scores = scores + self.age_steps.cumsum(0).index_select(0, _age_step(ages))[:, None]
        return history.with_values(scores.to(entries.dtype))


def _on_all_pairs(parts: Sequence[Tensor], slopes: Tensor, layers: Sequence[Any]) -> list[Tensor]:
    """For each part of the candidates, the layers' outputs for `candidate @ slopes[:, entry]`: [pairs, 1].

    PReLU is slow, above all in onnxruntime. It equals a * x + (1 - a) * relu(x), so both factors go into the weights
    of the linear layer after it. The first PReLU's linear term then needs no pass over the pairs' hidden units.
    """

    def pairs(slopes: Tensor) -> Iterator[Tensor]:
        """The parts share one buffer, since fresh memory costs as much as the product."""
        yield (buffer := parts[0] @ slopes.flatten(1)).view(-1, slopes.shape[2])
        for part in parts[1:]:
            yield torch.mm(part, slopes.flatten(1), out=buffer[: len(part)]).view(-1, slopes.shape[2])

    if not (layers and isinstance(layers[0], nn.PReLU)):
        return [nn.Sequential(*layers)(hidden).clone() for hidden in pairs(slopes)]
    folded = [
        ((linear.weight * prelu.weight).T, (linear.weight * (1 - prelu.weight)).T, linear.bias)
        for prelu, linear in zip(layers[::2], layers[1::2], strict=True)
    ]
    leaked_slopes, outputs = slopes @ folded[0][0], []
    leaked_slopes = torch.cat([leaked_slopes[:-1], leaked_slopes[-1:] + folded[0][2]])
    for first, leaked in zip(pairs(slopes), pairs(leaked_slopes), strict=True):
        hidden = leaked.addmm_(first.relu_(), folded[0][1])
        for of_all, of_positive, bias in folded[1:]:
            hidden = torch.addmm(bias, hidden, of_all).addmm_(hidden.relu_(), of_positive)
        outputs.append(hidden.clone())
    return outputs


def _age_step(ages: Tensor) -> Tensor:
    """floor(2 * log2(age + 1)), in whole numbers: another runtime might round a logarithm the other way."""
    powers_of_two = 2 ** torch.arange(1, _AGE_STEPS, device=ages.device)
    return (((ages + 1) * (ages + 1))[:, None] >= powers_of_two).sum(1)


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
    attend = _by_length if _is_eager() and len(queries.values) else _padded
    result = attend(queries, with_heads, dropout)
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
    for members, width in _exact_groups(lengths) if lengths.is_cpu else _bounded_groups(rows):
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
    real_slots = (first_slots - starts)[rows.row_ids] + torch.arange(len(tensors[0]), device=starts.device)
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
