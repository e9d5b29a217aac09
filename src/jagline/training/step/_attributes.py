"""Plain values that a forward pass changes, such as a count of steps, when a step has several slices or workers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagline.cluster._group import Group
from jagline.cluster._trees import message
from jagline.training._feed import Slice
from jagline.training.objects._reach import Reach
from jagline.training.objects._saved import Lost, Unsavable, put, revived, stored
from jagline.training.objects._watch import GENERATORS, MISSING, SMALL, Change, Watch
from jagline.training.step._slicing import Slicing
from jagline.util._errors import JaglineError


@message
class AttributeChanges(NamedTuple):
    changing_rows: int
    forms: dict[tuple[int, Any], tuple[Any, bool]]  # by holder and key: the stored form, and whether changed in place


class Attributes:
    """A plain loop changes such a value once a step. So every slice starts from the step's first values, and the step
    then takes the mean of the slices' changes, or for whole numbers the first slice's.

    A value that only some slices change, such as a cache, stays with the worker that changed it. A list that grows is
    a log, and is left alone.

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
        """What the slice changed, which is then set back. None for a slice that was rejected."""
        forms = {}
        for change in self._changes():
            self.changed.add(change.name)
            form = MISSING
            with suppress(Unsavable):
                form = MISSING if change.grew or _is_activation(change) else stored(change.value, [SMALL])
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
        """Each worker validates other batches. Afterwards all have the counts that one worker would have."""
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
                values = [(rows, revived(form, self._device)) for rows, form, _ in found]
                merged = _merged(self._watch.value_of(number, key), values, add=holder.name_of(key) in added)
                put(holder, key, stored(merged), self._device, in_place=found[0][2])
                self._mine.pop((number, key), None)
        for change, form in self._mine.values():
            if change.in_place or change.value is MISSING:
                put(change.holder, change.key, form, self._device, in_place=change.in_place)
            else:
                change.holder.set(change.key, change.value)

    @contextmanager
    def without_activations(self, error: Exception) -> Iterator[None]:
        """In the block, reading a tensor that the last forward pass left in an attribute raises `error`."""
        left = [each for each in self._changes() if not each.in_place and _has_floats(each.value)]
        for change in left:
            change.holder.set(change.key, Lost(error))
        try:
            yield
        finally:
            for change in left:
                change.undo()

    def _changes(self) -> list[Change]:
        """Generators are seeded for each slice, so their state does not matter."""
        changes = (change for change in self._watch.changes() if not isinstance(change.value, GENERATORS))
        return [each for each in changes if not self._reach.is_installation_flag(each.holder, each.key, each.value)]


def _is_activation(change: Change) -> bool:
    return isinstance(change.value, Tensor) and change.value.grad_fn is not None


def _has_floats(value: Any) -> bool:
    if isinstance(value, (list, tuple, dict)):
        return any(map(_has_floats, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor) and value.is_floating_point()


def _merged(start: Any, values: list[tuple[int, Any]], *, add: bool) -> Any:
    first, all_rows = values[0][1], sum(rows for rows, _ in values)
    if isinstance(first, (list, tuple)) and all(
        type(new) is type(first) and len(new) == len(first) for _, new in values
    ):
        starts = start if isinstance(start, (list, tuple)) and len(start) == len(first) else [None] * len(first)
        return type(first)(
            _merged(old, [(rows, new[place]) for rows, new in values], add=add) for place, old in enumerate(starts)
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
