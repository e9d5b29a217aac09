"""Summing dense gradients over slices and workers: locally, by all-reduce in buckets, or in a fixed order."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jagline.cluster._group import DistributedGroup, Group, message

_BUCKET_BYTES = 4 << 20


@message
class DenseInfo(NamedTuple):
    """What each worker tells the others about its dense gradients."""

    unused: list[int]  # the parameters that none of this worker's slices gave a gradient
    sent_too_early: bool = False  # a gradient grew after its bucket's all-reduce had begun
    sparse: Sequence[int] = ()  # positions in `DenseSum.parameters` of sparse gradients


class DenseSum:
    """The gradient sum of a single worker, where autograd adds up the slices.

    A step calls `begin`, then `before_backward` and `after_slice` for each slice, then `finish`. Once the workers have
    exchanged their `DenseInfo` they call `reduce`, after which each `.grad` is the sum, or None if no slice used it.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = list(parameters)
        self._sparse: list[int] = []

    def begin(self, shares: list[int]) -> None:
        self._sparse = []
        for parameter in self.parameters:
            parameter.grad = None

    def before_backward(self, *, last: bool) -> None:
        pass

    def after_slice(self) -> None:
        gradients = (parameter.grad for parameter in self.parameters)
        self._sparse = [number for number, each in enumerate(gradients) if each is not None and each.is_sparse]

    def finish(self) -> tuple[DenseInfo, Any]:
        """The info to send to all workers, and any local state that `reduce` needs."""
        return DenseInfo([], False, self._sparse), None

    def reduce(self, sums: Any, infos: list[DenseInfo]) -> None:
        for parameter in (self.parameters[number] for number in infos[0].sparse):
            parameter.grad = parameter.grad.to_dense()  # type: ignore[union-attr]

    def close(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None


class _Flat:
    """One buffer for several parameters of one type."""

    def __init__(self, parameters: Sequence[Tensor], multiple_of: int = 1) -> None:
        self.parameters = list(parameters)
        size = sum(parameter.numel() for parameter in parameters)
        self.buffer = parameters[0].new_zeros(-(-size // multiple_of) * multiple_of)
        self.views = self.views_of(self.buffer)

    def views_of(self, buffer: Tensor) -> list[Tensor]:
        views, start = [], buffer.storage_offset()
        for parameter in self.parameters:
            strides = torch.empty_like(parameter, device="meta").stride()  # fused optimisers need the same layout
            views.append(buffer.as_strided(parameter.shape, strides, start))
            start += parameter.numel()
        return views

    def fill(self, views: Sequence[Tensor]) -> None:
        for parameter, view in zip(self.parameters, views, strict=True):
            if parameter.grad is None:
                view.zero_()
            else:
                view.copy_(parameter.grad.detach().to_dense())

    def add_gradients(self) -> None:
        for parameter, view in zip(self.parameters, self.views, strict=True):
            if parameter.grad is not None:
                view.add_(parameter.grad.detach().to_dense())


def _flats(parameters: Sequence[Tensor], limit: float, multiple_of: int = 1) -> list[_Flat]:
    """Buckets of one dtype and about `limit` bytes. The last parameters come first, as their gradients do."""
    runs: list[list[Tensor]] = []
    size = 0
    for parameter in reversed(parameters):
        if not runs or size >= limit or runs[-1][0].dtype != parameter.dtype:
            runs.append([])
            size = 0
        runs[-1].append(parameter)
        size += parameter.nbytes
    return [_Flat(run, multiple_of) for run in runs]


def _assign_summed_gradients(flats: Sequence[_Flat], infos: Sequence[DenseInfo]) -> None:
    unused = set.intersection(*(set(info.unused) for info in infos))
    pairs = (pair for flat in flats for pair in zip(flat.parameters, flat.views, strict=True))
    for index, (parameter, view) in enumerate(pairs):
        parameter.grad = None if index in unused else view


def _without_gradient(flats: Sequence[_Flat]) -> list[int]:
    parameters = (parameter for flat in flats for parameter in flat.parameters)
    return [index for index, parameter in enumerate(parameters) if parameter.grad is None]


class BucketedSum(DenseSum):
    """All-reduces the gradients in buckets, after the last slice."""

    def __init__(self, parameters: Sequence[Tensor], group: DistributedGroup) -> None:
        super().__init__(parameters)
        self._group = group
        self._buckets = _flats(parameters, _BUCKET_BYTES)

    def finish(self) -> tuple[DenseInfo, Any]:
        for bucket in self._buckets:
            bucket.fill(bucket.views)
        return DenseInfo(_without_gradient(self._buckets), False, self._sparse), None

    def reduce(self, sums: Any, infos: list[DenseInfo]) -> None:
        for wait in [self._group.all_reduce_async(bucket.buffer) for bucket in self._buckets]:
            wait()
        _assign_summed_gradients(self._buckets, infos)


class OverlappedSum(BucketedSum):
    """Starts each bucket's all-reduce as soon as the last slice's backward pass has filled it, as DDP does."""

    def __init__(self, parameters: Sequence[Tensor], group: DistributedGroup) -> None:
        super().__init__(parameters, group)
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, number))
            for number, bucket in enumerate(self._buckets)
            for parameter in bucket.parameters
        ]
        self.begin([])

    def begin(self, shares: list[int]) -> None:
        super().begin(shares)
        self._listening = self._sent_early = False
        self._arrivals: list[set[int]] = [set() for _ in self._buckets]
        self._waits: list[Callable[[], None]] = []

    def before_backward(self, *, last: bool) -> None:
        self._listening = last

    def finish(self) -> tuple[DenseInfo, Any]:
        self._listening = False
        while len(self._waits) < len(self._buckets):
            self._send_next()
        return DenseInfo(_without_gradient(self._buckets), self._sent_early, self._sparse), self._waits

    def reduce(self, sums: list[Callable[[], None]], infos: list[DenseInfo]) -> None:
        for wait in sums:
            wait()
        if any(info.sent_too_early for info in infos):
            super().finish()
            super().reduce(None, infos)
        else:
            _assign_summed_gradients(self._buckets, infos)

    def close(self) -> None:
        super().close()
        for hook in self._hooks:
            hook.remove()

    def _on_gradient(self, number: int, parameter: Tensor) -> None:
        if not self._listening:
            return
        self._sent_early |= number < len(self._waits)  # reentrant checkpointing can add to a gradient twice
        self._arrivals[number].add(id(parameter))
        for waiting in range(len(self._waits), len(self._buckets)):  # in one order on all workers
            if len(self._arrivals[waiting]) < len(self._buckets[waiting].parameters):
                break
            self._send_next()

    def _send_next(self) -> None:
        bucket = self._buckets[len(self._waits)]
        bucket.fill(bucket.views)
        self._waits.append(self._group.all_reduce_async(bucket.buffer))


class OrderedSum(DenseSum):
    """For `exact`: each element is 0 + slice 0 + slice 1 + ..., whichever workers computed the slices.

    Each worker adds up its share of the elements over all slices, and the shares are then all-gathered.
    """

    def __init__(self, parameters: Sequence[Tensor], group: Group) -> None:
        super().__init__(parameters)
        self._group = group
        self._totals = _flats(parameters, 16 * _BUCKET_BYTES, group.size)
        sent = self._totals if group.size > 1 else []
        self._staging = [flat.buffer.new_zeros(len(flat.buffer)) for flat in sent]
        self._staging_views = [flat.views_of(buffer) for flat, buffer in zip(sent, self._staging, strict=True)]

    def begin(self, shares: list[int]) -> None:
        super().begin(shares)
        self._shares = shares
        self._done = 0
        self._unused = set(range(len(self.parameters)))
        self._outgoing: list[Tensor] = []
        size, mine = self._group.size, shares[self._group.rank]
        if size == 1:
            for flat in self._totals:
                flat.buffer.zero_()
        else:
            self._outgoing = [flat.buffer.new_empty((size, mine, len(flat.buffer) // size)) for flat in self._totals]

    def after_slice(self) -> None:
        super().after_slice()
        self._unused &= set(_without_gradient(self._totals))
        for number, flat in enumerate(self._totals):
            if self._group.size == 1:
                flat.add_gradients()
            else:
                flat.fill(self._staging_views[number])
                self._outgoing[number][:, self._done] = self._staging[number].view(self._group.size, -1)
        self._done += 1
        super().close()

    def finish(self) -> tuple[DenseInfo, Any]:
        return DenseInfo(sorted(self._unused), False, self._sparse), (self._outgoing, self._shares)

    def reduce(self, sums: tuple[list[Tensor], list[int]], infos: list[DenseInfo]) -> None:
        group, (by_flat, shares) = self._group, sums
        if isinstance(group, DistributedGroup):
            for flat, outgoing in zip(self._totals, by_flat, strict=True):  # [owner, slice, the owner's part]
                part = outgoing.new_zeros(outgoing.shape[2])
                for gradient in group.all_to_all(outgoing.flatten(0, 1), [shares[group.rank]] * group.size, shares):
                    part.add_(gradient)
                flat.buffer.copy_(group.all_gather(part).view(-1))
        _assign_summed_gradients(self._totals, infos)


def dense_sum(parameters: Sequence[Tensor], group: Group, *, exact: bool, overlap: bool) -> DenseSum:
    if exact:
        return OrderedSum(parameters, group)
    if not isinstance(group, DistributedGroup):
        return DenseSum(parameters)
    return (OverlappedSum if overlap else BucketedSum)(parameters, group)
