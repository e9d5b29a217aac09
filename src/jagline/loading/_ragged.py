"""`Ragged`: rows of different lengths, without padding."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _pytree

from jagline.loading._kernels import longest_row, pad_rows
from jagline.loading._padding import Padding, current, fixed_width, padding_at, without_padding
from jagline.util._errors import JaglineError, require_count
from jagline.util._messages import setting

_CPU = torch.device("cpu")

_exported_longest: ContextVar[Callable[[Tensor], int] | None] = ContextVar("exported_longest", default=None)


def exporting_longest(longest_of: Callable[[Tensor], int]) -> AbstractContextManager[None]:
    """While an export traces the block, `longest_of(offsets)` gives the longest row's length as a symbol."""
    return setting(_exported_longest, longest_of)


class _Longest(NamedTuple):
    """The cached length of the longest row, valid while the offsets are this tensor at this version."""

    length: int
    offsets: Tensor
    version: int


class Ragged:
    """Row `i` is `values[offsets[i]:offsets[i + 1]]`.

    `values` is a tensor, a list of strings, or another `Ragged` for a list of lists. `offsets` is an int64 tensor that
    rises from 0 to `len(values)`. The rows [1, 2], [] and [3] have the values [1, 2, 3] and the offsets [0, 2, 2, 3].

    It is a pytree of its values and offsets, so torch.export and torch.func take it as they take a tuple.
    """

    __slots__ = ("_known_longest", "offsets", "values")

    def __init__(self, values: Any, offsets: Tensor) -> None:
        if not isinstance(offsets, Tensor) or offsets.dtype != torch.int64:
            offsets = torch.as_tensor(offsets, dtype=torch.int64)
        self.values = values
        self.offsets = offsets
        self._known_longest: _Longest | None = None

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
        if (padding := self._padding()) is not None:
            return torch.searchsorted(self.offsets, padding.sources, right=True) - 1
        return torch.repeat_interleave(self.lengths, output_size=len(self.values))

    @property
    def positions(self) -> Tensor:
        """For each entry, its place in its row."""
        if (padding := self._padding()) is not None:
            return padding.sources - self.offsets[self.row_ids]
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
        if width is not None and not isinstance(width, torch.SymInt):
            require_count("width", width, least=0)
        if width is None or (self.offsets.is_cpu and _is_eager()):  # which also checks the offsets
            longest = self._longest()
        shape = (len(self), longest if width is None else width, *values.shape[1:])
        if fill == 0 and _is_eager() and _is_plain_memory(values):
            values = values.contiguous()
            out = torch.empty(shape, dtype=values.dtype, device=_CPU)
            size = values.shape[1:].numel() * values.element_size()
            pad_rows(self.offsets.contiguous().numpy(), values.data_ptr(), out.data_ptr(), size, shape[1])
            return out
        if width is None and self._padding() is None:
            return values.new_full(shape, fill).index_put((self.row_ids, self.positions), values)
        width = shape[1]
        out = values.new_full((shape[0], width + 1, *shape[2:]), fill)  # entries past the width go to the extra column
        places = without_padding(self.positions.clamp(max=width), width)
        return out.index_put((self.row_ids, places), values)[:, :width].contiguous()

    def with_values(self, values: Any) -> "Ragged":
        """The same rows with another value for each entry."""
        if len(values) != len(self.values):
            raise JaglineError(f"these rows have {len(self.values)} entries, but {len(values)} values were given")
        return self._with_values_unchecked(values)

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "Ragged":
        """The rows on another device."""
        if isinstance(device, torch.dtype):
            return self._with_values_unchecked(self.values.to(device))
        values = self.values if isinstance(self.values, list) else self.values.to(device, non_blocking=non_blocking)
        offsets = self.offsets.to(device, non_blocking=non_blocking)
        if offsets is self.offsets:
            return self._with_values_unchecked(values)
        moved = Ragged(values, offsets)
        return moved._cache_longest(self._longest()) if self.offsets.is_cpu and _is_eager() else moved

    def tolist(self) -> list[Any]:
        """The rows as nested Python lists."""
        bounds = self._bounds()
        entries = self.values if isinstance(self.values, list) else self.values.tolist()
        return [entries[start:stop] for start, stop in bounds]

    def __len__(self) -> int:
        return self.offsets.shape[0] - 1

    def __iter__(self) -> Iterator[Any]:
        return (self.values[start:stop] for start, stop in self._bounds())

    def __getitem__(self, index: int | slice | list[int] | np.ndarray | Tensor) -> Any:
        """One row's values, or a `Ragged` of the rows picked by a slice, by row numbers or by a boolean mask."""
        if _is_exporting() and isinstance(index, (int, slice)):  # `range` would fix the number of rows
            numbers = torch.arange(len(self), device=self.offsets.device)[index]
            return self[numbers] if isinstance(index, slice) else self[numbers[None]].values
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
        picked.values = rows_of(self.values, shifts + torch.arange(len(shifts), device=shifts.device))
        return picked

    def __repr__(self) -> str:
        return f"Ragged({len(self)} rows, values={self.values!r}, offsets={self.offsets!r})"

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        return None, {"values": self.values, "offsets": self.offsets}

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        self.values, self.offsets, self._known_longest = state[1]["values"], state[1]["offsets"], None

    def _bounds(self) -> Iterator[tuple[int, int]]:
        if _is_exporting():
            raise JaglineError(
                "a Python loop over a Ragged's rows, or its tolist(), cannot be exported; work on all rows at once "
                "with jl.nn.pool, softmax and expand, or with padded() and mask"
            )
        return pairwise(self.offsets.tolist())

    def _with_values_unchecked(self, values: Any) -> "Ragged":
        """`with_values`, without its check."""
        same_rows = Ragged(values, self.offsets)
        if _is_eager():
            same_rows._known_longest = self._known_longest
        return same_rows

    def _cache_longest(self, length: int) -> "Ragged":
        """Cache the longest row's length, since finding it on a GPU makes the host wait. Compiled code ignores this."""
        if not self.offsets.is_inference():  # inference tensors have no version
            self._known_longest = _Longest(length, self.offsets, self.offsets._version)
        return self

    def _padding(self) -> Padding | None:
        """The padding of the entries, in a step that is replayed as a CUDA graph."""
        return padding_at(len(self.values), self.offsets.device) if current.by_capacity else None

    def _longest(self) -> int:
        if current.widths and (width := fixed_width(self.offsets)) is not None:
            return width
        if not _is_eager():
            if _is_exporting() and (longest_of := _exported_longest.get()):
                return longest_of(self.offsets)
            return int(self.lengths.max()) if len(self) else 0
        if not self.offsets.is_cpu:
            known = self._known_longest
            if known is not None and known.offsets is self.offsets and known.version == self.offsets._version:
                return known.length
            self._cache_longest(longest := int(self.lengths.max()) if len(self) else 0)
            return longest
        sound = self.offsets.ndim == 1 and self.offsets.shape[0] > 0
        longest = longest_row(self.offsets.contiguous().numpy(), len(self.values)) if sound else -1
        if longest < 0:
            raise JaglineError(f"offsets must rise from 0 to the number of values, {len(self.values)}: {self.offsets}")
        return longest


def rows_of(column: Any, places: Tensor) -> Any:
    """`column[places]`, for a list of strings too."""
    return [column[place] for place in places.tolist()] if isinstance(column, list) else column[places]


def _from_leaves(leaves: Any, context: None) -> Ragged:
    """Rebuild a Ragged from pytree leaves. A tree may be mapped to anything, so the leaves are not converted."""
    rows = Ragged.__new__(Ragged)
    rows.values, rows.offsets = leaves
    rows._known_longest = None
    return rows


_pytree.register_pytree_node(
    Ragged,
    lambda rows: ([rows.values, rows.offsets], None),
    _from_leaves,
    serialized_type_name="jagline.Ragged",
    flatten_with_keys_fn=lambda rows: (
        [(_pytree.GetAttrKey(name), getattr(rows, name)) for name in ("values", "offsets")],
        None,
    ),
)


def _is_eager() -> bool:
    """Whether tensors hold real memory, as they do not under tracers, compilers and `torch.func`."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active())


def _is_exporting() -> bool:
    """Whether `jl.export` is tracing. torch.compile stops at the first test, since it cannot read a ContextVar."""
    return not torch.compiler.is_dynamo_compiling() and _exported_longest.get() is not None


def _is_plain_memory(values: Tensor) -> bool:
    """Whether a copy of the tensor's bytes loses nothing, such as a derivative or a pending conjugation."""
    if type(values) is not Tensor or not values.is_cpu or values.requires_grad or values.is_conj() or values.is_neg():
        return False
    return forward_ad.unpack_dual(values).tangent is None
