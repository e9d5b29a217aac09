"""Merging what the forward passes of several slices change in the model: plain attributes, and buffers."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from jagline.cluster._group import Group, message
from jagline.runs._weights import saved_name
from jagline.training._feed import Slice
from jagline.training.objects._reach import Reach
from jagline.training.objects._saved import LostValue, Unsavable, assign_stored_form, from_stored_form, to_stored_form
from jagline.training.objects._watch import GENERATORS, MISSING, SMALL, Change, Watch
from jagline.util._errors import JaglineError
from jagline.util._numbers import is_asynchronous

Method = Literal["slices", "whole"]  # a loss for each slice, or one loss of all the slices' outputs


class Slicing(NamedTuple):
    """How a sliced step reaches the plain loop's update. `choose_slicing` finds it, and checkpoints keep it."""

    methods: Sequence[Method]  # the first that suits a step is used
    running: Sequence[str] = ()  # the values that a forward pass changes, building on their last ones
    counting: Sequence[str] = ()  # the running values to which a pass only adds
    added: Sequence[str] = ()  # the values whose changes in the slices are added up, and not averaged
    reads_graph: bool = False  # the loss is a scalar, whose count is read from its autograd graph


# --- Plain attributes that a forward pass changes, such as a count of steps.


@message
class AttributeChanges(NamedTuple):
    changing_rows: int
    forms: dict[tuple[int, Any], tuple[Any, bool]]  # by holder and key: the stored form, and whether changed in place


class Attributes:
    """Merges the slices' changes to plain attributes.

    A plain loop changes such a value once a step. So every slice starts from the step's first values, and the step then
    takes the mean of the slices' changes, or for whole numbers the first slice's change.

    A value that only some slices change, such as a cache, stays with the worker that changed it. A list that grows is a
    log, and is left alone.

    Attributes:
        changed: The names of all values that a slice has changed so far.
    """

    def __init__(self, reach: Reach, device: torch.device, slicing: Slicing) -> None:
        self._watch, self._device, self._slicing = Watch(reach.with_role("step")), device, slicing
        self._reach, self._numbers = reach, {id(holder): number for number, holder in enumerate(self._watch.holders)}
        self._mine: dict[tuple[int, Any], tuple[Change, Any]] = {}
        self.changed: set[str] = set()

    def begin(self) -> None:
        self._watch.accept()
        self._mine = {}

    def take(self, piece: Slice) -> AttributeChanges | None:
        """Return the slice's changes and undo them. None for a slice that was rejected."""
        forms = {}
        for change in self._changes():
            self.changed.add(change.name)
            form = MISSING
            with suppress(Unsavable):
                form = MISSING if change.grew or _is_activation(change) else to_stored_form(change.value, [SMALL])
            if change.in_place and form is MISSING:
                continue
            place = self._numbers[id(change.holder)], change.key
            if form is not MISSING and isinstance(change.key, (str, int)):
                forms[place] = form, change.in_place
            self._mine[place] = change, form
            change.undo()
        return None if piece.batch is None else AttributeChanges(piece.rows, forms)

    def discard(self) -> None:
        for change in self._changes():
            change.undo()

    def has_changes(self) -> bool:
        return bool(self._changes())

    @contextmanager
    def validating(self, group: Group) -> Iterator[None]:
        """Each worker validates different batches. After the block, all have the counts that one worker would have."""
        if group.size == 1 or not self._slicing.running:
            yield
            return
        self.begin()
        yield
        mine = self.take(Slice(0, 1, ()))
        everyones = [
            AttributeChanges(
                1, {place: form for place, form in forms.items() if self._name(place) in self._slicing.running}
            )
            for _, forms in group.all_gather_object(mine)
        ]
        for name in {self._name(place) for _, forms in everyones for place in forms}.difference(self._slicing.counting):
            raise JaglineError(
                f"{name} changes in validation too, where the workers' batches differ; change it only if self.training"
            )
        self._commit(everyones, self._slicing.counting)

    def commit(self, slices: Sequence[AttributeChanges]) -> None:
        self._commit(slices, self._slicing.added)

    def _name(self, place: tuple[int, Any]) -> str:
        return self._watch.holders[place[0]].name_of(place[1])

    def _commit(self, slices: Sequence[AttributeChanges], added: Sequence[str]) -> None:
        for number, key in dict.fromkeys(place for changes in slices for place in changes.forms):
            holder = self._watch.holders[number]
            found = [(rows, *forms[number, key]) for rows, forms in slices if (number, key) in forms]
            is_shared = len(found) == len(slices) or holder.name_of(key) in self._slicing.running
            if is_shared and (len(found) > 1 or (number, key) not in self._mine):
                values = [(rows, from_stored_form(form, self._device)) for rows, form, _ in found]
                merged = _merge_values(self._watch.value_of(number, key), values, add=holder.name_of(key) in added)
                assign_stored_form(holder, key, to_stored_form(merged), self._device, in_place=found[0][2])
                self._mine.pop((number, key), None)
        for change, form in self._mine.values():
            if change.in_place or change.value is MISSING:
                assign_stored_form(change.holder, change.key, form, self._device, in_place=change.in_place)
            else:
                change.holder.set(change.key, change.value)

    @contextmanager
    def without_activations(self, error: Exception) -> Iterator[None]:
        """In the block, reading a tensor that the last forward pass left in an attribute raises `error`."""
        left = [each for each in self._changes() if not each.in_place and _has_floats(each.value)]
        for change in left:
            change.holder.set(change.key, LostValue(error))
        try:
            yield
        finally:
            for change in left:
                change.undo()

    def _changes(self) -> list[Change]:
        """The changes so far, without generators, which are reseeded for each slice anyway."""
        changes = (change for change in self._watch.changes() if not isinstance(change.value, GENERATORS))
        return [each for each in changes if not self._reach.is_installation_flag(each.holder, each.key, each.value)]


def _is_activation(change: Change) -> bool:
    return isinstance(change.value, Tensor) and change.value.grad_fn is not None


def _has_floats(value: Any) -> bool:
    if isinstance(value, (list, tuple, dict)):
        return any(map(_has_floats, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor) and value.is_floating_point()


def _merge_values(start: Any, values: list[tuple[int, Any]], *, add: bool) -> Any:
    first, all_rows = values[0][1], sum(rows for rows, _ in values)
    if isinstance(first, (list, tuple)) and all(
        type(new) is type(first) and len(new) == len(first) for _, new in values
    ):
        starts = start if isinstance(start, (list, tuple)) and len(start) == len(first) else [None] * len(first)
        return type(first)(
            _merge_values(old, [(rows, new[place]) for rows, new in values], add=add)
            for place, old in enumerate(starts)
        )
    if not all(_is_number(each) and np.shape(each) == np.shape(first) for each in (start, *(new for _, new in values))):
        return first
    if add:
        return sum((new - start for _, new in values[1:]), first)
    if isinstance(first, Tensor) and first.is_floating_point():
        return first + sum(torch.where(new == first, 0, new - first) * (rows / all_rows) for rows, new in values)
    if isinstance(first, Tensor) or np.asarray(first).dtype.kind != "f":
        return first
    return sum(((new - first) * (rows / all_rows) for rows, new in values if np.any(new != first)), first)


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float, np.number, np.ndarray, Tensor)) and not isinstance(value, bool)


# --- Buffers that a forward pass changes, such as BatchNorm's statistics.

_SMALL = 1 << 16  # BatchNorm does not raise its buffers' version, so buffers up to this size are compared by value


@message
class BufferChanges(NamedTuple):
    slice_rows: int
    new_values: dict[int, Tensor]  # by the buffer's number


class Buffers:
    """Merges the slices' changes to buffers. Each slice starts from the step's first values, and counts by its rows.

    A buffer that is not floating point, such as a count of batches, takes its value from the first slice. The changes
    of the buffers in `added`, such as a count of rows, are added without weights.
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
        """Return the slice's changes and undo them."""
        changes = {}
        for index, buffer in self._maybe_changed() if piece.batch is not None else ():
            if not (self._may_compare and torch.equal(buffer, self._starts[index])):
                changes[index] = buffer.detach().clone()
                self._write(index, self._starts[index])
        return BufferChanges(piece.rows, changes)

    def take_written(self, whole: Slice) -> BufferChanges:
        """As `take`, for a whole-batch loss. Buffers that it left alone are omitted, or they would dilute the mean."""
        written = {index for index, buffer in self._maybe_changed() if self._is_written(index, buffer)}
        rows, changes = self.take(whole)
        return BufferChanges(rows, {index: value for index, value in changes.items() if index in written})

    def commit(self, slices: Sequence[BufferChanges], proceed: Tensor | None = None) -> None:
        """Apply the merged changes. On a GPU, `proceed` is false if the device skips the step."""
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
    def undoing_changes(self) -> Iterator[None]:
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
