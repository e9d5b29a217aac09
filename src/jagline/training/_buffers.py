"""Buffers that change in the forward pass, such as BatchNorm's statistics, merged by the slices alone."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_SMALL = 1 << 16  # BatchNorm does not raise its buffers' version, so buffers up to this size are compared by value


class Buffers:
    """Every slice starts from the step's first values. The step then adds the slices' changes, weighted by their rows.

    A buffer that is not floating point, such as a count of batches, takes its value from the first slice.
    """

    def __init__(self, model: nn.Module) -> None:
        self._places = [
            (module, name)
            for module in model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and buffer.layout == torch.strided and name not in module._non_persistent_buffers_set
        ]
        self._starts: dict[int, Tensor] = {}
        self._seen: dict[int, tuple[Tensor, int]] = {}

    def begin(self) -> None:
        for index, buffer in self._maybe_changed():
            self._starts[index] = buffer.detach().clone()
            self._seen[index] = buffer, buffer._version

    def take_changes(self) -> dict[int, Tensor]:
        """The new values of the buffers that a slice changed, which are then set back."""
        changes = {}
        for index, buffer in self._maybe_changed():
            if not (buffer.is_cpu and torch.equal(buffer, self._starts[index])):  # a GPU would have to be waited for
                changes[index] = buffer.detach().clone()
                self._write(index, self._starts[index])
        return changes

    def commit(self, slices: Sequence[tuple[int, dict[int, Tensor]]]) -> None:
        """Apply each slice's (rows, changes)."""
        for index in {index for _, changes in slices for index in changes}:
            start = self._starts[index]
            found = [(rows, changes[index]) for rows, changes in slices if index in changes]
            merged = found[0][1]
            if len(found) > 1 and start.is_floating_point() and all(new.shape == start.shape for _, new in found):
                all_rows = sum(rows for rows, _ in found)
                merged = start + sum(
                    torch.where(new == start, 0, new - start) * (rows / all_rows) for rows, new in found
                )
            self._write(index, merged)
            del self._seen[index]

    def _maybe_changed(self) -> list[tuple[int, Tensor]]:
        found = []
        for index, (module, name) in enumerate(self._places):
            buffer: Tensor = getattr(module, name)
            seen, version = self._seen.get(index, (None, 0))
            if buffer.numel() <= _SMALL or buffer._version != version or buffer is not seen:
                found.append((index, buffer))
        return found

    def _write(self, index: int, value: Tensor) -> None:
        module, name = self._places[index]
        buffer: Tensor = getattr(module, name)
        if buffer.shape == value.shape and buffer is self._seen[index][0]:
            buffer.data.copy_(value)
        else:
            buffer = value.clone()
            module._buffers[name] = buffer
        self._seen[index] = buffer, buffer._version
