"""Noticing which of the reached values change, and undoing that."""

import operator
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from jagline.training.objects._reach import MOST_ITEMS, Holder, is_atom
from jagline.util._numbers import is_asynchronous

SMALL = 1 << 16  # elements; the values of a larger tensor or array are not copied in each step
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
CONTAINERS = (list, tuple, deque, set, frozenset, dict)
MISSING: Any = type("Missing", (), {})()

_COMPARED = 256  # elements; up to here a CPU tensor's values are compared, since `.data` hides a change from torch
_HASHED_BYTES = 1 << 28  # of a larger array, which may be a mapped file, evenly spaced rows are hashed
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Change(NamedTuple):
    holder: Holder
    key: Any
    value: Any  # `MISSING` if it was deleted
    old: "Seen"

    @property
    def name(self) -> str:
        return self.holder.name_of(self.key)

    @property
    def in_place(self) -> bool:
        return self.value is self.old.value

    @property
    def grew(self) -> bool:
        """Whether a container has gained items, as a log or a cache does."""
        return self.in_place and isinstance(self.value, CONTAINERS) and len(self.value) > self.old.mark[0]

    def undo(self) -> None:
        if self.old.value is MISSING:
            self.holder.delete(self.key)
        else:
            self.holder.set(self.key, self.old.value)
            self.old.put_back()


class Seen(NamedTuple):
    value: Any
    mark: Any  # differs once the value has changed in place
    put_back: Callable[[], None]


_NEVER_SEEN = Seen(MISSING, None, lambda: None)


class Watch:
    """A quick watch can undo changes, but sees little of a large array or list, and nothing of a large dict.
    A `thorough` one hashes them, and cannot undo.
    """

    def __init__(self, holders: Sequence[Holder], *, thorough: bool = False) -> None:
        self.holders = holders = [holder for holder in holders if thorough or not holder.is_large]
        self._thorough = thorough
        self._seen: list[dict[Any, Seen]] = [{} for _ in holders]
        self._large: dict[int, dict[Any, Any]] = {}  # copies of the large dicts, whose atoms have no `Seen`
        self._contents: list[list[Any]] = [[] for _ in holders]
        self._mutable: list[list[Any]] = [[] for _ in holders]
        for number, holder in enumerate(holders):
            if holder.is_large:
                self._large[number] = dict(holder.values)
                self._note(number, {key: value for key, value in holder.values.items() if not is_atom(value)})
            else:
                self._note(number, holder.items())

    def changes(self) -> list[Change]:
        return [change for number in range(len(self.holders)) for change in self._changes_in(number)]

    def accept(self) -> None:
        """Take the present values as those to compare with."""
        for number, holder in enumerate(self.holders):
            changed = {change.key: change.value for change in self._changes_in(number)}
            if changed or not self._is_intact(number, holder):
                self._note(number, changed)

    def value_of(self, number: int, key: Any) -> Any:
        """The object that a holder had when it was last accepted."""
        return self._seen[number].get(key, _NEVER_SEEN).value

    def undo(self) -> None:
        for change in self.changes():
            change.undo()

    def _note(self, number: int, values: dict[Any, Any]) -> None:
        seen = self._seen[number]
        for key, value in values.items():
            seen[key] = Seen(
                value, _mark(value, self._thorough), _NEVER_SEEN.put_back if self._thorough else kept(value)
            )
            if value is MISSING:
                del seen[key]
        self._contents[number] = self.holders[number].contents()
        self._mutable[number] = [key for key, each in seen.items() if _can_change(each.value)]

    def _is_intact(self, number: int, holder: Holder) -> bool:
        """Whether no value was replaced, added or removed."""
        before = self._contents[number]
        now = holder.contents()
        return len(now) == len(before) and all(map(operator.is_, now, before))

    def _changes_in(self, number: int) -> Iterator[Change]:
        holder, seen = self.holders[number], self._seen[number]
        if self._is_intact(number, holder):
            values = [(key, seen[key].value) for key in self._mutable[number]]
        elif (copy := self._large.get(number)) is not None:
            now = dict.fromkeys(copy, MISSING) | dict(holder.values)
            values = [(key, new) for key, new in now.items() if key in seen or new is not copy.get(key, MISSING)]
        else:
            values = list((dict.fromkeys(seen, MISSING) | holder.items()).items())
        for key, value in values:
            old = seen.get(key, _NEVER_SEEN)
            if value is old.value and not _can_change(value):
                continue
            is_like = value is old.value or (type(value) is type(old.value) and isinstance(value, (int, float, str)))
            if not is_like or _mark(value, self._thorough) != old.mark:
                yield Change(holder, key, value, old)


def _can_change(value: Any) -> bool:
    """A dict that is a holder's value is a holder of its own."""
    return isinstance(value, (Tensor, np.ndarray, list, tuple, deque, set, count, *GENERATORS))


def _mark(value: Any, thorough: bool, depth: int = 0) -> Any:
    if type(value) in (int, str):
        return value
    if is_atom(value) or isinstance(value, count):
        return repr(value)
    if isinstance(value, Tensor):
        return _tensor_mark(value, thorough, is_nested=depth > 0)
    if isinstance(value, np.ndarray):
        return value.shape, digest_of_array(value) if thorough or value.size <= SMALL else id(value)
    if isinstance(value, GENERATORS):
        state = generator_state(value)
        return state.numpy().tobytes() if isinstance(state, Tensor) else repr(state) if type(state) is dict else state
    if not isinstance(value, CONTAINERS) or depth > 4 or (isinstance(value, dict) and not depth):
        return id(value)
    most = None if thorough or len(value) <= MOST_ITEMS else 8
    items = tuple(islice(value.values() if isinstance(value, dict) else value, most))
    if len(items) > MOST_ITEMS and {int, str, float}.issuperset(map(type, items)):
        return len(items), hash(items)
    return len(value), hash(tuple(_mark(item, thorough, depth + 1) for item in items))


def _tensor_mark(tensor: Tensor, thorough: bool, *, is_nested: bool) -> Any:
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_inference() or tensor.is_quantized:
        return id(tensor)
    if thorough or (tensor.numel() <= _COMPARED and not (is_nested or is_asynchronous(tensor.device))):
        return id(tensor), tensor._version, int(sum_of_bits(tensor.detach()))
    return id(tensor), tensor._version, tensor.data_ptr()


def sum_of_bits(tensor: Tensor) -> Tensor:
    """A cheap checksum: the tensor's bits, added as integers, so that the order of the additions does not matter."""
    kind = _INTEGERS[min(tensor.element_size(), 4)]
    flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(kind).sum(dtype=kind).long()


def digest_of_array(array: np.ndarray) -> str:
    if array.nbytes > _HASHED_BYTES:
        array = array[:: min(len(array), max(array.nbytes // _HASHED_BYTES + 1, len(array) // 4096))]
    if array.dtype.hasobject:
        return xxhash.xxh3_64_hexdigest(repr([item for item in array.flat if is_atom(item)]).encode())
    return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(array).tobytes())


def kept(value: Any, depth: int = 0) -> Callable[[], None]:
    """A function that gives `value` its present content again. A large array keeps its changes."""
    if isinstance(value, GENERATORS):
        state = generator_state(value)
        return lambda: set_generator_state(value, state)
    if isinstance(value, (Tensor, np.ndarray)) and is_small(value):
        copy = value.detach().clone() if isinstance(value, Tensor) else value.copy()
        return lambda: overwrite(value, copy)
    if isinstance(value, list) and (length := len(value)) > MOST_ITEMS:
        return lambda: value.__delitem__(slice(length, None))
    if not isinstance(value, CONTAINERS) or depth > 4 or (isinstance(value, dict) and not depth):
        return _NEVER_SEEN.put_back
    items = dict(value) if isinstance(value, dict) else list(value)
    inner = items.values() if isinstance(items, dict) else items
    parts = [kept(item, depth + 1) for item in islice(inner, MOST_ITEMS) if not is_atom(item)]

    def put_back() -> None:
        for part in parts:
            part()
        if not isinstance(value, (tuple, frozenset)):
            overwrite(value, items)

    return put_back


def is_small(value: Tensor | np.ndarray) -> bool:
    if isinstance(value, np.ndarray):
        return value.size <= SMALL and value.flags.writeable
    is_plain = value.layout == torch.strided and not value.is_meta and 0 not in value.stride()  # not expanded
    return is_plain and value.numel() <= SMALL


def overwrite(value: Any, content: Any) -> None:
    """Give a tensor, an array or a container other content, so that all who hold it see that."""
    if isinstance(value, Tensor) and value.shape == content.shape:
        value.data.copy_(content)
    elif isinstance(value, Tensor):
        value.data = content.to(value.device, copy=True)
    elif isinstance(value, np.ndarray):
        value[...] = content
    else:
        value.clear()
        (dict.update if isinstance(value, dict) else set.update if isinstance(value, set) else _extend)(value, content)


def _extend(value: Any, items: Iterable[Any]) -> None:
    value.extend(items)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        name, keys, *rest = generator.get_state()
        return name, tuple(np.asarray(keys).tolist()), *rest
    if isinstance(generator, random.SystemRandom):
        return None
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif state is not None:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)
