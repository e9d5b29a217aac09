"""Causal self-attention within each row of a `Ragged`."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from jagline.loading._ragged import Ragged, _is_eager
from jagline.util._errors import JaglineError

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
    """On [rows, length, heads, width]. Padding on the right needs no mask, since no real entry looks ahead."""
    queries, keys, values = (tensor.transpose(1, 2) for tensor in padded)
    attended = nn.functional.scaled_dot_product_attention(queries, keys, values, dropout_p=dropout, is_causal=True)
    return attended.transpose(1, 2)


def _padded(rows: Ragged, tensors: list[Tensor], dropout: float) -> Tensor:
    """For a tracer, which cannot follow a choice by the rows' lengths."""
    return _attend([rows.with_values(tensor).padded() for tensor in tensors], dropout)[rows.row_ids, rows.positions]


def _by_length(rows: Ragged, tensors: list[Tensor], dropout: float) -> Tensor:
    """Each group of rows is padded to its own width."""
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
    """Rows of 1 to 4 entries are one group, those of 5 to 8 the next, then 9 to 16, and so on. Each with its width."""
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
