"""Saving what training changed in the user's objects, and sending the script's settings to worker processes."""

import copy
import importlib
import random
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from jagline.cluster._group import flatten
from jagline.cluster._pickling import can_be_sent
from jagline.training.objects._reach import Holder, Reach, is_atom, is_user_code, structure_of
from jagline.training.objects._watch import (
    GENERATORS,
    MISSING,
    Change,
    Watch,
    generator_state,
    overwrite,
    set_generator_state,
)
from jagline.util._errors import JaglineError

_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, dict, OrderedDict, Counter)}
_NEW_GENERATORS: list[Any] = [torch.Generator, np.random.default_rng, np.random.RandomState, random.Random]
_MOST_OF_DATA = 1 << 20  # numbers; a data set that changes more is filling a cache


class Unsavable(Exception):
    """A value has no form that a checkpoint can hold."""


class LostValue:
    """A placeholder for a value that could not be restored. Reading it raises; overwriting it is fine."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise self._error

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> NoReturn:
        found = torch.utils._pytree.tree_leaves((arguments, options))
        next(each for each in found if isinstance(each, cls))._refuse()

    __bool__ = __call__ = __getitem__ = __setitem__ = __iter__ = __next__ = __len__ = __float__ = __neg__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __pow__ = _refuse
    __matmul__ = __rmatmul__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


class SavedState:
    """The state of the user's objects, for checkpoints.

    Create it before loading a checkpoint: it saves every value that differs from what it was at that moment.
    """

    def __init__(self, reach: Reach, *, has_hooks: bool) -> None:
        self._reach = reach
        saved = [holder for holder in reach.holders if holder.is_saved]
        self._of_data_sets = [holder for holder in saved if holder.role == "data"]
        self._data = Watch(self._of_data_sets, thorough=has_hooks)
        self._parts = {path: structure_of(module) for path, module in reach.modules.items()}
        self._set_by_hooks: set[str] = set()  # data set values that a hook set, which are therefore no cache
        self._rebuilt: set[str] = set()  # modules whose layers or torch hooks a hook changed
        self._to_rebuild: set[str] = set()
        self._rest = Watch([holder for holder in saved if holder.role != "data"], thorough=True)
        self._iterators = [
            [holder.path, key, ("lost", type(value).__name__), False]
            for holder, key, value in reach.iterators("step", "data", "between")
            if holder.is_saved and is_atom(key) and not isinstance(value, count)  # a count can be saved
        ]

    def state_dict(self) -> dict[str, Any]:
        values = [*self._iterators, *self._dataset_entries(), *self._entries(self._changes(self._rest))]
        own = {path: copy.deepcopy(state_of(path, each)) for path, each in self._reach.stateful.items()}
        by_hooks = {"set_by_hooks": sorted(self._set_by_hooks), "rebuilt": sorted(self._rebuilt)}
        return {name: part for name, part in ({"values": values, "own": own} | by_hooks).items() if part}

    def load_state_dict(self, state: Mapping[str, Any], device: torch.device) -> None:
        restore(self._reach, state, device)
        self._set_by_hooks, self._to_rebuild = set(state.get("set_by_hooks", ())), set(state.get("rebuilt", ()))

    @contextmanager
    def open_to_hooks(self) -> Iterator[None]:
        """Note what the hooks in the block do to the data sets, and to the structure of the modules."""
        watch, before = Watch(self._of_data_sets), self._structures()
        yield
        self._set_by_hooks.update(change.name for change in watch.changes())
        self._rebuilt.update(path for path, now in self._structures().items() if now != before[path])

    def check_rebuilt(self) -> None:
        """Raise unless the hooks' "start" event has redone the structural changes that the checkpoint records."""
        for path in sorted(self._to_rebuild - self._rebuilt):
            raise JaglineError(
                f"cannot resume: a hook added, removed or replaced a layer or a torch hook of {path}, which a "
                "checkpoint cannot hold. Make that change in the event 'start' too, if event.step is past its step"
            )

    def _structures(self) -> dict[str, list[Any]]:
        return {path: [part for each in dicts if each for part in each.values()] for path, dicts in self._parts.items()}

    def _changes(self, watch: Watch) -> list[Change]:
        reach = self._reach
        changes = (each for each in watch.changes() if not reach.is_log(each.holder, each.key))
        return [each for each in changes if not reach.is_installation_flag(each.holder, each.key, each.value)]

    def _entries(self, changes: list[Change]) -> Iterator[list[Any]]:
        for change in changes:
            with suppress(Unsavable):  # such as a cache by device, or an open file that will be opened again
                path = self._reach.paths.get(id(change.key)) if isinstance(change.key, (Tensor, nn.Module)) else None
                key = to_stored_form(change.key) if path is None else ("path", path)
                yield [change.holder.path, key, _stored_or_lost(change), change.in_place]

    def _dataset_entries(self) -> list[list[Any]]:
        """The data sets' changed values. Too many mean a cache; then only generators and what hooks set are saved."""
        changes, budget = self._changes(self._data), [_MOST_OF_DATA]
        certain = {each.name for each in changes if isinstance(each.value, GENERATORS)} | self._set_by_hooks
        rows = list(self._entries([each for each in changes if each.name in certain]))
        with suppress(Unsavable):
            others = (each for each in changes if each.name not in certain)
            rows += [
                [each.holder.path, to_stored_form(each.key), to_stored_form(each.value, budget), each.in_place]
                for each in others
            ]
        return rows


def mark_lost(reach: Reach, state: Mapping[str, Any]) -> None:
    """On a resume, put a `LostValue` in place of each unsaved value. Call it first: extra state may restore one."""
    for holder, key, form, _ in saved_values(reach, state, strict=True):
        if is_lost(form):
            message = (
                f"cannot resume: {holder.name_of(key)} held a {form[1]}, which a checkpoint cannot hold. Keep such "
                "state in numbers, tensors, lists and dicts, or derive it from jl.progress()"
            )
            holder.set(key, LostValue(JaglineError(message)))
    for path in state.get("own", {}).keys() - reach.stateful.keys():
        raise JaglineError(f"cannot resume: the checkpoint has the state_dict of {path}, which this job lacks")


def restore(reach: Reach, state: Mapping[str, Any], device: torch.device) -> None:
    """Load as much of `SavedState.state_dict` as these objects have a place for."""
    for holder, key, form, in_place in saved_values(reach, state, strict=False):
        if not is_lost(form):
            assign_stored_form(holder, key, form, device, in_place=in_place)
    for path, own in state.get("own", {}).items():
        if path in reach.stateful:
            reach.stateful[path].load_state_dict(copy.deepcopy(own))


def saved_values(reach: Reach, state: Mapping[str, Any], *, strict: bool) -> Iterator[tuple[Holder, Any, Any, bool]]:
    """For each saved value: its holder and key in these objects, its stored form, and whether it changed in place."""
    by_path: dict[str, list[Holder]] = {}
    for holder in reach.holders:
        by_path.setdefault(holder.path, []).append(holder)
    for path, stored_key, form, in_place in state.get("values", ()):
        is_an_object = isinstance(stored_key, tuple) and stored_key[0] == "path"
        key = reach.find(stored_key[1]) if is_an_object else from_stored_form(stored_key, torch.device("cpu"))
        holders = by_path.get(path, [])
        fitting = [each for each in holders if key in (each.names or each.values)]
        if fitting := fitting or [each for each in holders if each.names is None]:
            yield fitting[0], key, form, in_place
        elif strict and path.partition(".")[0] not in ("train", "valid"):  # the data is checked by its rows
            raise JaglineError(f"cannot resume: training changed {path}.{key}, which this job lacks")


def assign_stored_form(holder: Holder, key: Any, form: Any, device: torch.device, *, in_place: bool) -> None:
    now = (holder.values if holder.is_dict else holder.items()).get(key) if in_place else None
    if isinstance(now, GENERATORS):
        set_generator_state(now, from_stored_form(form[2], device))
    elif (value := from_stored_form(form, device)) is MISSING:
        holder.delete(key)
    elif isinstance(now, (Tensor, list, set, deque)) or getattr(now, "shape", None) == getattr(value, "shape", MISSING):
        overwrite(now, value)
    else:
        holder.set(key, value)


def to_stored_form(value: Any, budget: list[int] | None = None) -> Any:
    """A copy that `flatten` accepts and that keeps its types. Raises once `budget[0]` numbers are used up."""
    if budget is not None:
        budget[0] -= value.numel() if isinstance(value, Tensor) else value.size if isinstance(value, np.ndarray) else 1
        if budget[0] < 0:
            raise Unsavable
    if isinstance(value, (np.generic, np.ndarray)) and value.dtype.kind in "biuf":
        return "array", np.array(value), isinstance(value, np.generic)
    if type(value) in (type(None), bool, int, float, str, bytes):
        return value
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta:
        return "tensor", value.detach().clone(), value.is_cpu, isinstance(value, nn.Parameter) and value.requires_grad
    if _KINDS.get(name := type(value).__name__) is type(value) or type(value) is torch.Size:
        items = map(tuple, value.items()) if isinstance(value, dict) else value
        return name, [to_stored_form(item, budget) for item in items]
    if isinstance(value, deque):
        return "deque", [to_stored_form(item, budget) for item in value], value.maxlen
    if isinstance(value, GENERATORS):
        kind = next(number for number, kind in enumerate(GENERATORS) if isinstance(value, kind))
        return "generator", kind, _stored_state(generator_state(value))
    if isinstance(value, count):
        return "count", [*map(float if "." in repr(value) else int, repr(value)[6:-1].split(","))]
    if value is MISSING:
        return ("missing",)
    raise Unsavable


def _stored_state(state: Any) -> Any:
    return ("tensor", state, True, False) if isinstance(state, Tensor) else to_stored_form(state)


def from_stored_form(form: Any, device: torch.device) -> Any:
    if not isinstance(form, tuple):
        return form
    match form:
        case ("array", array, is_scalar):
            return array[()] if is_scalar else array.copy()
        case ("tensor", tensor, is_cpu, is_trained):
            tensor = tensor.to("cpu" if is_cpu else device, copy=True)
            return nn.Parameter(tensor) if is_trained else tensor
        case ("deque", items, longest):
            return deque((from_stored_form(item, device) for item in items), longest)
        case ("generator", kind, state):
            set_generator_state(generator := _NEW_GENERATORS[kind](), from_stored_form(state, device))
            return generator
        case ("count", arguments):
            return count(*arguments)
        case ("missing",):
            return MISSING
    kind, items = (_KINDS | {"Size": torch.Size})[form[0]], [from_stored_form(item, device) for item in form[1]]
    return kind(dict(items) if issubclass(kind, dict) else items)


def is_lost(form: Any) -> bool:
    return isinstance(form, tuple) and form[0] == "lost"


def _stored_or_lost(change: Change) -> Any:
    try:
        return to_stored_form(change.value)
    except Unsavable:
        value, owner = change.value, change.holder.owner
        # Code that made a function or opened a file on first use will do so again, and so will a library.
        is_new = change.old.value is None or change.old.value is MISSING
        is_tool = (is_new and callable(value) and not isinstance(value, nn.Module)) or hasattr(value, "close")
        is_library = is_new and isinstance(owner, nn.Module) and not is_user_code(type(owner))
        if is_tool or is_library or isinstance(value, (torch.device, torch.dtype)):
            raise
        return "lost", type(value).__name__


def state_of(path: str, owner: Any) -> Any:
    """The owner's `state_dict`, if a checkpoint can hold it."""
    try:
        flatten(state := owner.state_dict(), [])
    except JaglineError as error:
        raise JaglineError(f"in the state_dict of {path}, {error}") from None
    return state


# --- Sending workers the values that the script set in its own modules and classes.

_CAPTURING, _REGISTRY = "transformers.utils.output_capturing", "_CAN_RECORD_REGISTRY"


def with_module_values(reach: Reach, work: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `work` so that another process, which imports the user's modules afresh, first gets the script's values."""
    found = {
        (holder.owner, key): value
        for holder in reach.holders
        if isinstance(holder.owner, (type, ModuleType))
        for key, value in holder.items().items()
    }
    for module in {owner for owner, _ in found}.union(reach.namespaces):
        if isinstance(module, ModuleType):  # code may also find a setting with `getattr`
            found |= {(module, key): value for key, value in vars(module).items() if is_atom(value) and key[:2] != "__"}
    for name in ("torch.nn.modules.module", "torch.optim.optimizer"):  # hooks on all modules, and on all optimisers
        module = importlib.import_module(name)
        found |= {(module, key): hooks for key, hooks in vars(module).items() if key.startswith("_global_") and hooks}
    values = [
        (owner.__name__ if isinstance(owner, ModuleType) else owner, key, value)
        for (owner, key), value in found.items()
        if _must_be_sent(owner, key, value)
    ]
    # transformers notes in a model's `__init__`, which a copy never runs, where its hidden states come from.
    kinds = {str(type(module)) for module in reach.modules.values()}
    if outputs := getattr(sys.modules.get(_CAPTURING), _REGISTRY, None):
        values.append((_CAPTURING, _REGISTRY, {kind: outputs[kind] for kind in kinds & outputs.keys()}))
    return partial(
        _run_with, [each.__name__ for each in reach.namespaces if isinstance(each, ModuleType)], values, work
    )


def _must_be_sent(owner: Any, key: str, value: Any) -> bool:
    """Whether a worker would lack this value. The script's own are pickled anyway, and imports recreate the rest."""
    home = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
    if home == "__main__" or home not in sys.modules or "<locals>" in getattr(owner, "__qualname__", ""):
        return False
    if is_atom(value):
        return True
    is_defined_there = getattr(value, "__name__", None) == key and getattr(value, "__module__", home) == home
    return not is_defined_there and type(value) is not object and can_be_sent(value)


def _run_with(modules: list[str], values: list[tuple[Any, str, Any]], work: Callable[..., Any], *arguments: Any) -> Any:
    for name in modules:  # some are imported only inside a function
        with suppress(ImportError):
            importlib.import_module(name)
    for home, name, value in values:
        if (owner := sys.modules.get(home) if isinstance(home, str) else home) is None:
            continue  # its functions came by value, with their globals
        if name.startswith(("_global_", _REGISTRY)) and isinstance(value, dict):  # other modules hold the same dict
            getattr(owner, name).update(value)
        elif vars(owner).get(name) is not value:
            setattr(owner, name, value)
    return work(*arguments)
