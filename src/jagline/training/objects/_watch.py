"""Noticing changes to the values that a `Reach` found, and undoing them."""

import operator
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from jagline.loading._progress import keeping_globals
from jagline.nn._dropout import KEYS
from jagline.training.objects._reach import MOST_ITEMS, Holder, Reach, is_atom, structure_of
from jagline.util._numbers import is_asynchronous

SMALL = 1 << 16  # elements; the values of a larger tensor or array are not copied in each step
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
CONTAINERS = (list, tuple, deque, set, frozenset, dict)
MISSING: Any = type("Missing", (), {})()

_COMPARED = 256  # elements; up to here a CPU tensor's values are compared, since `.data` hides a change from torch
_HASHED_BYTES = 1 << 28  # of a larger array, which may be a mapped file, evenly spaced rows are hashed
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Change(NamedTuple):
    """A value that differs from its last observation: replaced, deleted, added, or changed in place."""

    holder: Holder
    key: Any
    value: Any  # `MISSING` if it was deleted
    old: "Observation"

    @property
    def name(self) -> str:
        return self.holder.name_of(self.key)

    @property
    def in_place(self) -> bool:
        return self.value is self.old.value

    @property
    def grew(self) -> bool:
        """Whether a container has gained items, as a log or a cache does."""
        return self.in_place and isinstance(self.value, CONTAINERS) and len(self.value) > self.old.signature[0]

    def undo(self) -> None:
        if self.old.value is MISSING:
            self.holder.delete(self.key)
        else:
            self.holder.set(self.key, self.old.value)
            self.old.put_back()


class Observation(NamedTuple):
    """A value as a `Watch` last saw it, and a function that restores that content."""

    value: Any
    signature: Any  # differs once the value has changed in place
    put_back: Callable[[], None]


_NEVER_SEEN = Observation(MISSING, None, lambda: None)


class Watch:
    """Compares the holders' values with their last observation.

    The default watch can undo changes, but sees little of a large array or list, and nothing of a large dict.
    A `thorough` watch hashes large values too, and cannot undo.
    """

    def __init__(self, holders: Sequence[Holder], *, thorough: bool = False) -> None:
        self.holders = holders = [holder for holder in holders if thorough or not holder.is_large]
        self._thorough = thorough
        self._seen: list[dict[Any, Observation]] = [{} for _ in holders]
        self._large: dict[int, dict[Any, Any]] = {}  # copies of the large dicts, whose atoms have no `Observation`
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
        """Make the present values the baseline for later comparisons."""
        for number, holder in enumerate(self.holders):
            changed = {change.key: change.value for change in self._changes_in(number)}
            if changed or not self._is_intact(number, holder):
                self._note(number, changed)

    def value_of(self, number: int, key: Any) -> Any:
        """The value that holder `number` had under `key` at the last `accept`."""
        return self._seen[number].get(key, _NEVER_SEEN).value

    def undo(self) -> None:
        for change in self.changes():
            change.undo()

    def _note(self, number: int, values: dict[Any, Any]) -> None:
        seen = self._seen[number]
        for key, value in values.items():
            put_back = _NEVER_SEEN.put_back if self._thorough else make_undo(value)
            seen[key] = Observation(value, _signature(value, self._thorough), put_back)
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
            if not is_like or _signature(value, self._thorough) != old.signature:
                yield Change(holder, key, value, old)


def _can_change(value: Any) -> bool:
    """Whether the value can change in place. A dict is left out, since it is watched as a holder of its own."""
    return isinstance(value, (Tensor, np.ndarray, list, tuple, deque, set, count, *GENERATORS))


def _signature(value: Any, thorough: bool, depth: int = 0) -> Any:
    """A cheap summary of a value, which differs once the value has changed in place."""
    if type(value) in (int, str):
        return value
    if is_atom(value) or isinstance(value, count):
        return repr(value)
    if isinstance(value, Tensor):
        return _tensor_signature(value, thorough, is_nested=depth > 0)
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
    return len(value), hash(tuple(_signature(item, thorough, depth + 1) for item in items))


def _tensor_signature(tensor: Tensor, thorough: bool, *, is_nested: bool) -> Any:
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


def make_undo(value: Any, depth: int = 0) -> Callable[[], None]:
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
    parts = [make_undo(item, depth + 1) for item in islice(inner, MOST_ITEMS) if not is_atom(item)]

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
    """Replace the content of a tensor, array or container in place, so that every reference to it sees the change."""
    if isinstance(value, Tensor) and value.shape == content.shape:
        value.data.copy_(content)
    elif isinstance(value, Tensor):
        value.data = content.to(value.device, copy=True)
    elif isinstance(value, np.ndarray):
        value[...] = content
    else:
        value.clear()
        if isinstance(value, dict):
            dict.update(value, content)
        elif isinstance(value, set):
            set.update(value, content)
        else:
            value.extend(content)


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


# --- Random number generators that the user's objects hold.


class UserGenerators:
    """The generators that the user's objects hold, which `seed` reseeds for each slice like the global ones.

    Otherwise every process would draw the same numbers from its copy. Each seed is mixed with the generator's first
    state. A job with one process and one slice leaves them alone.
    """

    def __init__(self, holders: Sequence[Holder] = (), *, from_own_state: bool = True) -> None:
        values = (each for holder in holders for each in holder.items().values())
        found = {id(each): each for each in values if isinstance(each, GENERATORS)}
        self._first = [(each, digest_of_generator(each) * from_own_state) for each in found.values()]

    def seed(self, seed: int) -> None:
        for generator, first in self._first:
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(seed ^ first).state
            elif isinstance(generator, torch.Generator):
                generator.manual_seed(seed ^ first)
            elif not isinstance(generator, random.SystemRandom):
                generator.seed((seed ^ first) % 2**32)

    def states(self) -> list[int]:
        return [digest_of_generator(generator) for generator, _ in self._first]


def digest_of_generator(generator: Any) -> int:
    state = generator_state(generator)
    return xxhash.xxh3_64_intdigest(repr(state.tolist() if isinstance(state, torch.Tensor) else state).encode()) >> 1


# --- Dry runs: calling the user's code for a check, without side effects.

# The constant that replaces the draws of each random operation.
_NOISE = {"bernoulli": 1.0, "normal": 0.5, "randn": 0.5, "uniform": 0.5, "rand": 0.5, "exponential": 1.0}
_FIXED_INTEGERS = 8  # draws; later ones are random, since code may draw until a number suits


@contextmanager
def undoing_changes(reach: Reach) -> Iterator[None]:
    """Afterwards the reached values and the global generators are as before. Large tensors keep their changes."""
    watch = Watch(reach.holders)
    structures = [(each, dict(each)) for module in reach.modules.values() for each in structure_of(module)]
    try:
        with keeping_globals(torch.device("cpu")):
            yield
    finally:
        watch.undo()
        for structure, before in structures:  # undo new hooks and layers, since their "installed" flags were undone
            if structure != before:
                structure.clear()
                structure.update(before)


class _CopyingBeforeWrites(TorchDispatchMode):
    """Copies each watched tensor before an operation first writes to it. This also sees writes through `.data`."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._by_storage: dict[int, list[Tensor]] = {}
        for tensor in tensors:
            self._by_storage.setdefault(tensor.untyped_storage()._cdata, []).append(tensor)
        self.copies: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if operation._schema.is_mutable or "batch_norm" in str(operation):  # batch_norm's schema hides its writes
            given = dict(zip((each.name for each in operation._schema.arguments), arguments, strict=False)) | options
            for argument in operation._schema.arguments:
                if (argument.alias_info and argument.alias_info.is_write) or argument.name.startswith("running_"):
                    self._copy(tree_leaves(given.get(argument.name)))
        return operation(*arguments, **options)

    def _copy(self, written: list[Any]) -> None:
        for target in filter(_has_memory, written):
            for tensor in self._by_storage.pop(target.untyped_storage()._cdata, ()):
                self.copies[id(tensor)] = tensor.detach(), tensor.detach().clone()


@contextmanager
def dry_run(reach: Reach, device: torch.device) -> Iterator[dict[str, Tensor]]:
    """As `undoing_changes`, for tensors of any size. `reach` must include the weights. Compiled code runs uncompiled.

    After the block, the yielded dict maps the name of each tensor that was written to the values it had reached.
    """
    tensors = {name: value for name, value in reach.named_values().items() if _has_memory(value)}
    memories, mode = [(each, each.detach()) for each in tensors.values()], _CopyingBeforeWrites([*tensors.values()])
    written: dict[str, Tensor] = {}
    with undoing_changes(reach), keeping_globals(device), torch.compiler.set_stance("force_eager"):
        try:
            with mode:
                yield written
        finally:
            for name, (tensor, memory) in zip(tensors, memories, strict=True):
                if tensor.data_ptr() != memory.data_ptr():  # after `tensor.data = ...`
                    written[name], tensor.data = tensor.detach(), memory
                elif id(tensor) in mode.copies:
                    written[name] = tensor.detach().clone()
            for memory, values in mode.copies.values():
                memory.data.copy_(values)


def _has_memory(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta


class WithoutNoise(TorchDispatchMode):
    """Turns dropout off and other noise into constants, so that a row's output does not depend on its position.

    Attributes:
        draws: The operations and shapes of the other random numbers that were drawn since `restart`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.restart()

    def restart(self) -> None:
        self.draws: list[Any] = []
        self._integers = 0

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        name, arguments, options = operation.overloadpacket.__name__, list(arguments), dict(options or {})
        rates = ("dropout", "dropout_p", "p" if "dropout" in name else "")
        has_rate = False
        for place, argument in enumerate(operation._schema.arguments):
            if argument.name in rates:
                has_rate = True
                if place < len(arguments):
                    arguments[place] = 0.0
                elif argument.name in options:
                    options[argument.name] = 0.0
        result = operation(*arguments, **options)
        if torch.Tag.nondeterministic_seeded in operation.tags and not has_rate:
            self._replace(name.removesuffix("_like").rstrip("_"), arguments, result)
        return result

    def _replace(self, name: str, arguments: list[Any], drawn: Any) -> None:
        is_dropout_key = name == "randint" and type(arguments[0]) is int and arguments[0] == KEYS
        self._integers += name == "randint" and not is_dropout_key
        ends = [each for each in arguments if type(each) is int]
        if is_dropout_key:
            drawn.zero_()
        elif name in _NOISE:
            drawn.fill_(_NOISE[name])
        elif name == "randperm":
            drawn.copy_(torch.arange(len(drawn)))
        elif name == "randint" and self._integers <= _FIXED_INTEGERS and ends:
            drawn.fill_(sum(ends) // 2)
        else:
            self.draws.append((name, tuple(getattr(drawn, "shape", ()))))


@contextmanager
def without_batch_statistics(reach: Reach) -> Iterator[None]:
    """Switch off BatchNorm's batch statistics. It is the one layer whose output may depend on the slices."""
    with ExitStack() as restore:
        for module in batch_norms(reach).values():
            restore.callback(setattr, module, "training", module.training)
            module.training = False
            if module.running_mean is None:
                restore.enter_context(module.register_forward_hook(lambda module, inputs, output: inputs[0]))
        yield


def batch_norms(reach: Reach) -> dict[str, Any]:
    return {path: each for path, each in reach.modules.items() if isinstance(each, nn.modules.batchnorm._BatchNorm)}
