"""Buffers that change in the forward pass, such as BatchNorm's statistics, merged by the slices alone."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from jagline.cluster._trees import message
from jagline.runs._weights import saved_name
from jagline.training._feed import Slice
from jagline.util._numbers import is_asynchronous

_SMALL = 1 << 16  # BatchNorm does not raise its buffers' version, so buffers up to this size are compared by value


@message
class BufferChanges(NamedTuple):
    slice_rows: int
    new_values: dict[int, Tensor]  # by the buffer's number


class Buffers:
    """Every slice starts from the step's first values. The step then adds the slices' changes, weighted by their rows.

    A buffer that is not floating point, such as a count of batches, takes its value from the first slice. The
    changes of the buffers in `added`, such as a count of rows, are added without weights.
    """

    def __init__(self, model: nn.Module, device: torch.device, added: Collection[str] = ()) -> None:
        self._places = [
            (module, name, saved_name(f"{path}.{name}"))
            for path, module in model.named_modules(prefix="model")
            for name, buffer in module._buffers.items()
            if buffer is not None and buffer.layout == torch.strided and name not in module._non_persistent_buffers_set
        ]
        self._may_compare = not is_asynchronous(device)  # on a GPU that would wait, so all count as changed
        self._added = added
        self._starts: dict[int, Tensor] = {}
        self._seen: dict[int, tuple[Tensor, int]] = {}

    def begin(self) -> None:
        for index, buffer in self._maybe_changed():
            start = self._starts.get(index)
            if start is not None and (start.shape, start.dtype) == (buffer.shape, buffer.dtype):
                start.copy_(buffer.detach())  # in place, since a CUDA graph may hold its address
            else:
                self._starts[index] = buffer.detach().clone()
            self._seen[index] = buffer, buffer._version

    def take(self, piece: Slice) -> BufferChanges:
        """What the slice changed, which is then set back."""
        changes = {}
        for index, buffer in self._maybe_changed() if piece.batch is not None else ():
            if not (self._may_compare and torch.equal(buffer, self._starts[index])):
                changes[index] = buffer.detach().clone()
                self._write(index, self._starts[index])
        return BufferChanges(piece.rows, changes)

    def take_written(self, whole: Slice) -> BufferChanges:
        """As `take`, for code that is not a slice's, so that the buffers it left alone do not dilute their changes."""
        written = {index for index, buffer in self._maybe_changed() if self._is_written(index, buffer)}
        rows, changes = self.take(whole)
        return BufferChanges(rows, {index: value for index, value in changes.items() if index in written})

    def commit(self, slices: Sequence[BufferChanges], proceed: Tensor | None = None) -> None:
        """`proceed` is the device's decision not to skip the step."""
        for index in sorted({index for changes in slices for index in changes.new_values}):
            start = self._starts[index]
            found = [(rows, changes[index]) for rows, changes in slices if index in changes]
            merged = found[0][1]
            can_merge = len(found) > 1 and all(new.shape == start.shape for _, new in found)
            if can_merge and self._places[index][2] in self._added and start.dtype != torch.bool:
                merged = sum((new - start for _, new in found[1:]), merged)
            elif can_merge and start.is_floating_point():
                all_rows = sum(rows for rows, _ in found)
                merged = start + sum(
                    torch.where(new == start, 0, new - start) * (rows / all_rows) for rows, new in found
                )
            if proceed is not None and merged.shape == start.shape:
                merged = merged.where(proceed, start)
            elif proceed is not None and not proceed.item():  # the device cannot choose between two shapes
                merged = start
            self._write(index, merged)
            del self._seen[index]

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Undo what the block does to the buffers: each worker validates other rows."""
        self.begin()
        try:
            yield
        finally:
            self.take(Slice(0, 0, ()))

    def forget(self) -> None:
        """Have `begin` copy every buffer again."""
        self._seen.clear()

    def _is_written(self, index: int, buffer: Tensor) -> bool:
        """False only on a GPU, where values are not compared, for a buffer that torch has not seen change."""
        seen, version = self._seen[index]
        return self._may_compare or buffer is not seen or buffer._version != version

    def _maybe_changed(self) -> list[tuple[int, Tensor]]:
        found = []
        for index, (module, name, _) in enumerate(self._places):
            buffer: Tensor = getattr(module, name)
            seen, version = self._seen.get(index, (None, 0))
            if buffer.numel() <= _SMALL or buffer._version != version or buffer is not seen:
                found.append((index, buffer))
        return found

    def _write(self, index: int, value: Tensor) -> None:
        module, name, _ = self._places[index]
        buffer: Tensor = getattr(module, name)
        if buffer.shape == value.shape and buffer is self._seen[index][0]:
            buffer.data.copy_(value)
        else:
            buffer = value.clone()
            module._buffers[name] = buffer
        self._seen[index] = buffer, buffer._version
