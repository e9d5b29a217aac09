"""`RowKernels` for contiguous float32 tables on CUDA. They give what `TorchKernels` gives, in far fewer passes."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagline.tables import _triton_kernels as kernels
from jagline.tables._local import Repeats, TorchKernels, Uploads, WholeTensor
from jagline.tables._protocols import Bags, RowGradient, Rule, UpdateSettings

_TILE = 1024  # numbers for each program
_IDS = 256  # ids for each program, where there is no work on their rows
_DENSE_BLOCK = 2048
_MOST_CLAIMS = 1 << 28  # a larger table, which is a split one, finds repeats by sorting and needs no place for each row


class TritonKernels(TorchKernels):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._claims: dict[int, Tensor] = {}  # by the table's rows; never replaced, since a CUDA graph may use it
        self._blocks = Uploads(_blocks_of, torch.int64, device)

    def read(self, table: Tensor, ids: Tensor, bags: Bags | None) -> Tensor:
        rows, width = table.shape
        out = table.new_empty((len(ids) if bags is None else bags.size, width))
        if bags is None:
            _launch(kernels.read_rows, out, table, ids, out, self._wrong_id, rows)
        elif len(ids):
            order, offsets = (None, bags.offsets.contiguous()) if bags.offsets is not None else _sort_by_group(bags)
            _launch(kernels.read_bags, out, table, ids, bags.weights, order, offsets, out, self._wrong_id, rows)
        else:
            out.zero_()
        return out

    def merge(self, parts: Sequence[RowGradient], rows: int) -> RowGradient:
        """Merge in fixed point. A term smaller than the largest by over 2^62 / entries is lost: 4e12 for a million."""
        distinct, firsts = self._repeats(parts, rows)
        out = parts[0].values.new_empty((len(distinct), parts[0].values.shape[1]))
        sums, largest = torch.empty_like(out, dtype=torch.int64), out.new_zeros(1, dtype=torch.int32)
        bits = 62 - len(distinct).bit_length()
        for ids, *terms in parts:
            _launch(kernels.find_largest, out, *terms, largest, count=len(ids))
        for repeats in (False, True):
            for (ids, *terms), start in zip(parts, _starts(parts), strict=False):
                arguments = (*terms, firsts, sums, largest, bits, start)
                _launch(kernels.add_fixed_point, out, *arguments, count=len(ids), REPEATS=repeats)
        _launch(kernels.from_fixed_point, out, distinct, sums, out, largest, bits)
        return RowGradient(distinct, out)

    def add(self, parts: Sequence[RowGradient], rows: int) -> RowGradient:
        distinct, firsts = self._repeats(parts, rows)
        sums = parts[0].values.new_empty((len(distinct), parts[0].values.shape[1]))
        for part, start in zip(parts, _starts(parts), strict=False):
            _launch(kernels.add_merged, sums, part.rows, part.values, firsts, sums, start, count=len(part.rows))
        return RowGradient(distinct, sums)

    def square_sum(self, gradient: RowGradient) -> Tensor:
        by_program = gradient.values.new_empty(_grid(*gradient.values.shape), dtype=torch.float64)
        _launch(kernels.add_squares, gradient.values, gradient.rows, gradient.values, by_program)
        return by_program.sum()

    def update(
        self, rule: Rule, tensors: list[Tensor], gradient: RowGradient, settings: UpdateSettings | Tensor
    ) -> None:
        if rule.by_row:
            count, tile = len(gradient.rows), tile_for(tensors[0].shape[1], whole_rows=True)
            if count:
                launch = kernels.update_rowwise[(-(-count // tile["ENTRIES"]),)]
                launch(*tensors, gradient.rows, gradient.values, self._on_device(settings), count, **tile)
            return
        arguments = (*_weights_and_states(tensors), gradient.rows, gradient.values, self._on_device(settings))
        _launch(kernels.update_rows, gradient.values, *arguments, RULE=rule.name)

    def update_whole(self, rule: Rule, whole: Sequence[WholeTensor], gradients: Tensor, settings: Tensor) -> None:
        # The addresses are looked up each time, since a model may put other data in a parameter.
        lines = tuple(
            (*(tensor.data_ptr() for tensor in _weights_and_states(tensors)), tensors[0].numel(), line)
            for tensors, line in whole
        )
        blocks = self._blocks.get((lines, gradients.element_size()))
        if len(blocks):
            kernels.update_tensors[(len(blocks),)](blocks, gradients, settings, RULE=rule.name, BLOCK=_DENSE_BLOCK)

    def _find_repeats(self, ids: Tensor, rows: int) -> Repeats:
        if rows > _MOST_CLAIMS or not len(ids):
            return super()._find_repeats(ids, rows)
        if rows not in self._claims:
            self._claims[rows] = ids.new_full((rows,), kernels.UNCLAIMED.value, dtype=torch.int32)
        claims, count, grid = self._claims[rows], len(ids), (-(-len(ids) // _IDS),)
        distinct, firsts = ids.new_empty(count, dtype=torch.int64), ids.new_empty(count, dtype=torch.int32)
        kernels.claim_rows[grid](ids, claims, rows, count, ENTRIES=_IDS)
        kernels.find_firsts[grid](ids, claims, firsts, rows, count, ENTRIES=_IDS)
        kernels.release_rows[grid](ids, claims, firsts, distinct, rows, count, ENTRIES=_IDS)
        return Repeats(distinct, firsts)


def _launch(kernel: Any, like: Tensor, *arguments: Any, count: int | None = None, **constants: Any) -> None:
    """Run a kernel over tiles that cover `like`, or its first `count` rows."""
    count, width = like.shape[0] if count is None else count, like.shape[1]
    if count:
        kernel[_grid(count, width)](*arguments, count, **tile_for(width), **constants)


@cache
def tile_for(width: int, *, whole_rows: bool = False) -> dict[str, int]:
    columns = 1 << (width - 1).bit_length()
    columns = columns if whole_rows else min(columns, 128)
    return {"WIDTH": width, "ENTRIES": max(1, min(_TILE // columns, _IDS)), "COLUMNS": columns}


def _grid(count: int, width: int) -> tuple[int, int]:
    tile = tile_for(width)
    return -(-count // tile["ENTRIES"]), -(-width // tile["COLUMNS"])


def _starts(parts: Sequence[RowGradient]) -> list[int]:
    return [0, *accumulate(len(part.rows) for part in parts)]


def _weights_and_states(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The weights and two tensors of state. The weights stand in for any that the rule does not have."""
    return [*tensors, tensors[0], tensors[0]][:3]


def _sort_by_group(bags: Bags) -> tuple[Tensor, Tensor]:
    """The entries in the order of their groups, and where each group starts."""
    groups, order = bags.groups.sort(stable=True)
    torch._assert_async(
        (groups[0] >= 0) & (groups[-1] < bags.size), "groups must be at least 0 and less than the count"
    )
    return order, torch.searchsorted(groups, torch.arange(bags.size + 1, dtype=groups.dtype, device=groups.device))


def _blocks_of(key: tuple[tuple[tuple[int, ...], ...], int]) -> np.ndarray:
    """The `blocks` of `update_tensors`."""
    (lines, item_size), found, done = key, [], 0
    for *addresses, size, settings in lines:
        starts = np.arange(0, size, _DENSE_BLOCK)
        columns = [address + item_size * starts for address in addresses]
        found.append(np.stack([*columns, done + starts, size - starts, np.full_like(starts, settings)], 1))
        done += size
    return np.concatenate(found)
