"""`Ragged`: rows of different lengths, without padding."""

import operator
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from jagline._errors import JaglineError, require_count
from jagline.loading._kernels import longest_row, pad_rows

_CPU = torch.device("cpu")


class Ragged:
    """Row `i` is `values[offsets[i]:offsets[i + 1]]`.

    `values` is a tensor, a list of strings, or another `Ragged` for a list of lists. `offsets` is an int64 tensor that
    rises from 0 to `len(values)`. The rows [1, 2], [] and [3] have the values [1, 2, 3] and the offsets [0, 2, 2, 3].
    """

    __slots__ = ("offsets", "values")

    def __init__(self, values: Any, offsets: Tensor) -> None:
        if not isinstance(offsets, Tensor) or offsets.dtype != torch.int64:
            offsets = torch.as_tensor(offsets, dtype=torch.int64)
        self.values = values
        self.offsets = offsets

    @classmethod
    def from_lengths(cls, values: Any, lengths: Tensor | Sequence[int]) -> "Ragged":
        """From each row's length, in place of offsets."""
        counts = torch.as_tensor(lengths, dtype=torch.int64)
        return cls(values, torch.nn.functional.pad(counts.cumsum(0), (1, 0)))

    @property
    def lengths(self) -> Tensor:
        """The number of entries in each row."""
        return self.offsets.diff()

    @property
    def row_ids(self) -> Tensor:
        """For each entry, the row that it is in."""
        return torch.repeat_interleave(self.lengths, output_size=len(self.values))

    @property
    def positions(self) -> Tensor:
        """For each entry, its place in its row."""
        return torch.arange(len(self.values), device=self.offsets.device) - self.offsets[self.row_ids]

    @property
    def mask(self) -> Tensor:
        """True where `padded()` holds a real entry: [rows, longest], with one more axis for each inner list level."""
        if isinstance(self.values, Ragged):
            return self.with_values(self.values.mask).padded()
        return torch.arange(self._longest(), device=self.offsets.device) < self.lengths[:, None]

    def padded(self, fill: float = 0, *, width: int | None = None) -> Tensor:
        """The rows as one tensor, padded on the right to the longest, or padded and cut to `width`. Differentiable."""
        values = self.values.padded(fill) if isinstance(self.values, Ragged) else self.values
        if not isinstance(values, Tensor):
            raise JaglineError("a list of strings cannot be padded; use .values or .tolist()")
        require_count("width", width, least=0)
        longest = self._longest()
        shape = (len(self), longest if width is None else width, *values.shape[1:])
        if fill == 0 and _is_eager() and _is_plain_memory(values):
            values = values.contiguous()
            out = torch.empty(shape, dtype=values.dtype, device=_CPU)
            size = values.shape[1:].numel() * values.element_size()
            pad_rows(self.offsets.contiguous().numpy(), values.data_ptr(), out.data_ptr(), size, shape[1])
            return out
        out = values.new_full((shape[0], max(shape[1], longest), *shape[2:]), fill)
        return out.index_put((self.row_ids, self.positions), values)[:, : shape[1]]

    def with_values(self, values: Any) -> "Ragged":
        """The same rows with another value for each entry."""
        if len(values) != len(self.values):
            raise JaglineError(f"these rows have {len(self.values)} entries, but {len(values)} values were given")
        return Ragged(values, self.offsets)

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "Ragged":
        """The rows on another device."""
        if isinstance(device, torch.dtype):
            return Ragged(self.values.to(device), self.offsets)
        values = self.values if isinstance(self.values, list) else self.values.to(device, non_blocking=non_blocking)
        return Ragged(values, self.offsets.to(device, non_blocking=non_blocking))

    def tolist(self) -> list[Any]:
        """The rows as nested Python lists."""
        entries = self.values if isinstance(self.values, list) else self.values.tolist()
        return [entries[start:stop] for start, stop in pairwise(self.offsets.tolist())]

    def __len__(self) -> int:
        return self.offsets.shape[0] - 1

    def __iter__(self) -> Iterator[Any]:
        return (self.values[start:stop] for start, stop in pairwise(self.offsets.tolist()))

    def __getitem__(self, index: int | slice | list[int] | np.ndarray | Tensor) -> Any:
        """One row's values, or a `Ragged` of the rows picked by a slice, by row numbers or by a boolean mask."""
        if isinstance(index, slice):
            rows = range(len(self))[index]
            if rows.step == 1:
                offsets = self.offsets[rows.start : rows.start + len(rows) + 1]
                return Ragged(self.values[int(offsets[0]) : int(offsets[-1])], offsets - offsets[0])
            index = list(rows)
        if isinstance(index, (list, np.ndarray)):
            index = torch.tensor(index, dtype=None if np.size(index) else torch.int64, device=self.offsets.device)
        if not isinstance(index, Tensor) or index.ndim == 0:
            row = range(len(self))[operator.index(index)]
            return self.values[int(self.offsets[row]) : int(self.offsets[row + 1])]
        lengths = self.lengths[index]
        picked = Ragged.from_lengths(None, lengths)
        shifts = torch.repeat_interleave(self.offsets[:-1][index] - picked.offsets[:-1], lengths)
        entries = shifts + torch.arange(len(shifts), device=shifts.device)
        listed = isinstance(self.values, list)
        picked.values = [self.values[entry] for entry in entries.tolist()] if listed else self.values[entries]
        return picked

    def __repr__(self) -> str:
        return f"Ragged({len(self)} rows, values={self.values!r}, offsets={self.offsets!r})"

    def _longest(self) -> int:
        if not self.offsets.is_cpu or not _is_eager():
            return int(self.lengths.max()) if len(self) else 0
        sound = self.offsets.ndim == 1 and self.offsets.shape[0] > 0
        longest = longest_row(self.offsets.contiguous().numpy(), len(self.values)) if sound else -1
        if longest < 0:
            raise JaglineError(f"offsets must rise from 0 to the number of values, {len(self.values)}: {self.offsets}")
        return longest


def _is_eager() -> bool:
    """Whether tensors hold real memory, as they do not under tracers, compilers and `torch.func`."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active())


def _is_plain_memory(values: Tensor) -> bool:
    """Whether a copy of the tensor's bytes loses nothing, such as a derivative or a pending conjugation."""
    if type(values) is not Tensor or not values.is_cpu or values.requires_grad or values.is_conj() or values.is_neg():
        return False
    return forward_ad.unpack_dual(values).tangent is None
