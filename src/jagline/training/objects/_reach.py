"""Finding the named values that a job's code can reach, starting from its model, loss, data and other parts.

`Reach` walks attributes, closures and globals, and lists them in `Holder`s. `Usage` reads the user's bytecode, to tell
state and settings from values that the code never reads.
"""

import dis
import enum
import io
import os
import re
import sys
import sysconfig
from argparse import Namespace
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn, optim
from torch.distributions import Distribution
from torch.utils.data import DataLoader, Dataset

# --- How the user's code uses names.

_CALLED_BY_NAME = ("forward", "__call__", "__getitem__", "__getitems__", "__len__", "__getattr__", "collate", "step")
_GROWING = ("append", "extend", "add")
_OF_A_WHOLE_DICT = ("items", "values", "keys", "copy", "update", "pop", "setdefault")
_LOAD = re.compile("LOAD_(ATTR|DEREF|GLOBAL|METHOD|FAST)")
_INSTALLS = re.compile(r"register_\w*hook|add_module")


class Usage:
    """How the user's functions use each name. A name that is used on one object counts as used on all.

    Attributes:
        mentioned: The names and strings in the code.
        is_dynamic: Whether some code finds attributes by computed names, so that any may be read.
    """

    def __init__(self) -> None:
        self.mentioned = {*_CALLED_BY_NAME, "validating", "training"}
        self.is_dynamic = False
        self._used_whole: set[str] = set()
        self._grown, self._read = set[str](), set[str]()
        self._installers, self._flags = set[str](), list[tuple[set[str], set[str]]]()

    def add(self, function: CodeType) -> None:
        for code in codes_in(function):
            self.mentioned.update(code.co_names, (each for each in code.co_consts if isinstance(each, str)))
            self.is_dynamic |= not {"vars", "__dict__", "asdict"}.isdisjoint(code.co_names)
            steps = _instructions(code)
            for place, step in enumerate(steps[:-1]):
                if _LOAD.fullmatch(step.opname):
                    self._note_load(step.argval, steps[place - 1], steps[place + 1 : place + 6])
            if any(map(_INSTALLS.fullmatch, code.co_names)):
                self._installers.add(code.co_name)
            raised = (steps[place + 1 : place + 3] for place, step in enumerate(steps) if step.argval is True)
            stored = {step.argval for after in raised for step in after if step.opname.startswith("STORE_")}
            self._flags.append((stored, {code.co_name, *code.co_names}))

    def _note_load(self, name: str, before: dis.Instruction, after: list[dis.Instruction]) -> None:
        is_added_to = before.opname == "COPY" or after[:2][-1].argrepr == "+="  # `x.count += ...`, or `count += 1`
        (self._grown if is_added_to or after[0].argval in _GROWING else self._read).add(name)
        is_text = [step.opname == "LOAD_CONST" and isinstance(step.argval, str) for step in after]
        if after[0].argval == "get":
            is_one_key = any(is_text[1:2])
        else:
            is_attribute = after[0].opname in ("LOAD_ATTR", "LOAD_METHOD") and after[0].argval not in _OF_A_WHOLE_DICT
            is_one_key = is_attribute or (is_text[0] and after[:2][-1].opname in ("BINARY_SUBSCR", "BINARY_OP"))
        if not is_one_key:
            self._used_whole.add(name)
        if name == "getattr":
            self.is_dynamic |= not any(is_text) or any(step.opname.startswith("FORMAT_") for step in after)

    def is_only_grown(self, name: str) -> bool:
        """Whether the code appends or adds to this name, and never reads it."""
        return name in self._grown and name not in self._read

    def is_only_looked_into(self, name: str) -> bool:
        """Whether the code uses this name only to look up constant keys or attributes."""
        return name in self._read and name not in self._used_whole

    def installation_flags(self) -> set[str]:
        """The names that are set to True where hooks or modules are installed, so that this is done only once."""
        return {name for stored, names in self._flags if not self._installers.isdisjoint(names) for name in stored}


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


@lru_cache(maxsize=1024)  # a job's code is searched several times
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname not in ("EXTENDED_ARG", "PUSH_NULL")]


def globals_of(code: CodeType) -> tuple[set[str], list[str]]:
    """The globals that the code uses, and the modules that it imports."""
    steps = [step for inner in codes_in(code) for step in _instructions(inner)]
    names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")}
    return names, [step.argval for step in steps if step.opname == "IMPORT_NAME"]


# --- Walking the objects.

# "step" is what a forward pass reads, "data" what makes batches, and "between" what runs between steps.
ReachRole = Literal["step", "data", "between"]

MOST_ITEMS = 100  # a longer container is taken for data, and is not searched for objects

_LARGE_DICT = 2048  # items; such a dict is not watched in each step
_PACKAGE = str(Path(__file__).parents[2])
_MODULE_PARTS = frozenset(vars(nn.Module())) - {"training"} | {"_compiled_call_impl"}
_OPTIMIZER_PARTS = frozenset({"defaults", "state", "param_groups", "step"})
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_PLAIN_BASES = ("Module", "Dataset", "Generic", "ABC", "object", "Namespace", "_AttributeHolder", "SimpleNamespace")


class Holder:
    """Named values that belong together: an object's attributes, a dict's items, or a module's globals.

    Attributes:
        path: How the user would name it, such as "model.encoder". It is the same in every process of a job.
        owner: The object whose attributes these are; None for a dict, and for a function's variables.
        is_saved: False if the owner, or an object that holds it, saves itself with `state_dict`.
        is_read: Whether the job's code can read a key. Of a script's whole settings, it may name only a few.
    """

    def __init__(self, path: str, scope: "_Scope", values: Any, owner: Any = None, names: Iterable[str] | None = None):
        """With `names`, only those keys of `values` count, whether or not they exist yet."""
        self.path, self.role, self.is_saved, self.owner = path, scope.role, scope.is_saved, owner
        self.values, self.names = values, None if names is None else tuple(names)
        self.is_dict = self.is_large = False
        self.hides: Callable[[Any], bool] = lambda key: False
        self.is_read: Callable[[Any], bool] = lambda key: True

    def items(self) -> dict[Any, Any]:
        """The visible keys and values. Empty for a large dict, such as a vocabulary."""
        if self.is_large:
            return {}
        keys = self.values if self.names is None else (name for name in self.names if name in self.values)
        return {key: self.values[key] for key in keys if not self.hides(key)}

    def contents(self) -> list[Any]:
        """All values, hidden ones too, as a quick way to check that none was replaced."""
        return list(self.values.values() if self.names is None else map(self.values.get, self.names))

    def set(self, key: Any, value: Any) -> None:
        if isinstance(self.owner, type) and self.names is not None:
            setattr(self.owner, key, value)
        else:
            self.values[key] = value

    def delete(self, key: Any) -> None:
        if key in self.values:
            delattr(self.owner, key) if isinstance(self.owner, type) else self.values.pop(key)

    def name_of(self, key: Any) -> str:
        if not self.is_dict:
            return f"{self.path}.{key}"
        return f"{self.path}[{key!r}]" if is_atom(key) else f"{self.path}[a {type(key).__name__}]"


class _Slots(MutableMapping[str, Any]):
    """The attributes of an object that has no `__dict__`."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._names = [
            name for base in type(owner).__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__"
        ]

    def __getitem__(self, name: str) -> Any:
        if name not in self._names or not hasattr(self._owner, name):
            raise KeyError(name)
        return getattr(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if hasattr(self._owner, name))

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _Closure(Holder):
    def items(self) -> dict[Any, Any]:
        found = {}
        for name, cell in self.values.items():
            with suppress(ValueError):  # the variable has no value yet
                found[name] = cell.cell_contents
        return found

    def contents(self) -> list[Any]:
        return list(self.items().values())

    def set(self, key: Any, value: Any) -> None:
        self.values[key].cell_contents = value

    def delete(self, key: Any) -> None:
        del self.values[key].cell_contents


@dataclass(frozen=True)
class _Scope:
    role: ReachRole
    is_saved: bool = True


class Reach:
    """The values that can be reached from some roots, such as the model and the loss.

    A library's objects are entered only if they are modules, data sets, settings or callables, so a logger or a
    progress bar is no part of a job. Methods, and other modules' globals, are included once the user's code names them.

    Attributes:
        holders: Every holder found, in an order that depends on the objects alone.
        functions: The user's functions, by a name for messages.
        stateful: The objects that save themselves with `state_dict`, by path. The roots' own weights are left out.
        modules: Every torch module that was found, by path.
        namespaces: The user's classes and Python modules.
        usage: What the user's code does with names.
        paths: The path of every object found, by its `id`.
    """

    def __init__(self, roots: Iterable[tuple[str, ReachRole, Any]], saved_elsewhere: Iterable[Any] = ()) -> None:
        """`saved_elsewhere` are objects whose `state_dict` a checkpoint holds in any case."""
        self.holders: list[Holder] = []
        self.functions: dict[str, FunctionType] = {}
        self.stateful: dict[str, Any] = {}
        self.modules: dict[str, nn.Module] = {}
        self.namespaces: list[Any] = []
        self.usage = Usage()
        self.paths: dict[int, str] = {}
        self._unread: list[tuple[Holder, Any, _Scope]] = []  # code that is found later may read these
        self._elsewhere = {id(each) for each in saved_elsewhere}
        self._seen: dict[Any, Any] = {}  # the values keep the objects, and so their ids, alive
        self._queue: deque[tuple[str, _Scope, Any]] = deque()
        roots = list(roots)
        self._roots = {id(value): (path, role) for path, role, value in reversed(roots)}
        for path, role, value in roots:
            self._queue.append((path, _Scope(role), value))
            while self._queue:
                while self._queue:
                    self._visit(*self._queue.popleft())
                for namespace in list(self.namespaces):
                    self._enter_namespace(namespace, _Scope(role))
                unread, self._unread = self._unread, []
                for holder, key, scope in unread:
                    self._follow_item(holder, key, scope)
        self._flags = self.usage.installation_flags()

    def find(self, path: str) -> Any:
        """The object with this path, or None."""
        return next((self._seen[key] for key, found in self.paths.items() if found == path), None)

    def named_values(self) -> dict[str, Any]:
        return {holder.name_of(key): value for holder in self.holders for key, value in holder.items().items()}

    def with_role(self, *roles: ReachRole) -> list[Holder]:
        return [holder for holder in self.holders if holder.role in roles]

    def iterators(self, *roles: ReachRole) -> list[tuple[Holder, Any, Any]]:
        """Each iterator with its holder and key. An iterator advances in a way that cannot be watched or undone."""
        found = ((holder, *item) for holder in self.with_role(*roles) for item in holder.items().items())
        return [each for each in found if isinstance(each[2], Iterator) and not isinstance(each[2], io.IOBase)]

    def is_log(self, holder: Holder, key: Any) -> bool:
        """Whether the value is a log: a variable, or an attribute of the data, that the code only appends or adds to.

        A log cannot affect training, and differs between processes.
        """
        is_variable = holder.owner is None or isinstance(holder.owner, ModuleType)
        return not holder.is_dict and (is_variable or holder.role == "data") and self.usage.is_only_grown(key)

    def is_installation_flag(self, holder: Holder, key: Any, value: Any) -> bool:
        """Whether the value is a flag for "hooks are installed", such as Hugging Face models set on first use.

        The hooks stay in the process, so the flag must be neither reset between slices nor saved.
        """
        if value is not True or holder.is_dict:
            return False
        owner = holder.owner
        is_library = isinstance(owner, nn.Module) and key[0] == "_" and key not in self.usage.mentioned
        return is_library or key in self._flags

    def _is_new(self, key: Any, value: Any) -> bool:
        return key not in self._seen and self._seen.setdefault(key, value) is value

    def _visit(self, path: str, scope: _Scope, value: Any) -> None:
        if is_atom(value) or not self._is_new(id(value), value):
            return
        if id(value) in self._roots and not callable(value):  # a data set, which the loss's code happens to name
            path, scope = self._roots[id(value)][0], _Scope(self._roots[id(value)][1])
        self.paths[id(value)] = path
        if isinstance(value, Tensor):
            self._follow(f"{path}.hooks", scope, tensor_hooks(value))
        elif isinstance(value, (dict, UserDict)):
            self._enter_dict(path, scope, value if isinstance(value, dict) else value.data)
        elif isinstance(value, Mapping) and not (value is os.environ or callable(value) or len(value) > MOST_ITEMS):
            with suppress(Exception):  # settings such as Hydra's, whose values may be missing
                self._enter_dict(path, _Scope(scope.role, is_saved=False), dict(value.items()))
        elif isinstance(value, (list, tuple, deque)):
            items = items_of(value) if len(value) <= MOST_ITEMS else ()
            is_rows = scope.role == "data" and items and isinstance(items[0], (dict, list, tuple))
            self._follow(path, scope, () if is_rows else items)
            if hasattr(value, "__dict__"):  # a subclass, which may be a data set
                self._enter_object(path, scope, value)
        elif isinstance(value, FunctionType):
            self._enter_function(path, scope, value)
        elif isinstance(value, MethodType):
            self._queue.extend([(f"{path}.self", scope, value.__self__), (f"{path}.function", scope, value.__func__)])
        elif isinstance(value, partial):
            arguments = {f"argument {number}": each for number, each in enumerate(value.args)} | value.keywords
            self._add(Holder(path, scope, {"function": value.func} | arguments), scope)
        elif isinstance(value, (type, ModuleType)):
            bases = value.__mro__ if isinstance(value, type) else [value]
            new = (base for base in bases if is_user_code(base) and not isinstance(base, enum.EnumType))
            self.namespaces += [base for base in new if not any(base is known for known in self.namespaces)]
        elif isinstance(value, nn.Module):
            self._enter_module(path, scope, value)
        elif self._is_entered(value):
            self._enter_object(path, _Scope("data") if isinstance(value, Dataset) else scope, value)

    def _is_entered(self, value: Any) -> bool:
        kind = type(value)
        if is_jagline_code(kind) or isinstance(value, DataLoader):
            return False
        is_settings = isinstance(value, (Namespace, SimpleNamespace, Distribution)) or kind.__name__.endswith("Config")
        is_part = id(value) in self._roots or isinstance(value, (Dataset, optim.Optimizer)) or callable(value)
        is_wanted = is_settings or is_part or is_dataclass(value)
        return is_user_code(kind) or (is_wanted and isinstance(getattr(value, "__dict__", None), dict))

    def _follow(self, path: str, scope: _Scope, values: Iterable[Any]) -> None:
        self._queue.extend((f"{path}[{number}]", scope, value) for number, value in enumerate(values))

    def _add(self, holder: Holder, scope: _Scope) -> None:
        self.holders.append(holder)
        for key in holder.items():
            self._follow_item(holder, key, scope)

    def _follow_item(self, holder: Holder, key: Any, scope: _Scope) -> None:
        value = holder.items()[key] if isinstance(holder, _Closure) else holder.values[key]
        if is_atom(value):
            return
        if holder.is_read(key):
            self._queue.append((holder.name_of(key), scope, value))
        else:
            self._unread.append((holder, key, scope))

    def _enter_dict(self, path: str, scope: _Scope, values: dict[Any, Any]) -> None:
        holder, usage, name = Holder(path, scope, values), self.usage, path.rpartition(".")[2]
        holder.is_dict, holder.is_large = True, len(values) > _LARGE_DICT
        if name.isidentifier():
            holder.is_read = lambda key: not usage.is_only_looked_into(name) or key in usage.mentioned
        if len(values) <= MOST_ITEMS or scope.role != "data":
            self._add(holder, scope)

    def _enter_function(self, path: str, scope: _Scope, function: FunctionType) -> None:
        code, own = function.__code__, is_user_code(function)
        if wrapped := getattr(function, "__wrapped__", None):
            self._queue.append((f"{path}.wrapped" if own else path, scope, wrapped))
        if is_jagline_code(function) or (wrapped and not own):
            return
        pairs: Iterable[tuple[str, CellType]] = zip(code.co_freevars, function.__closure__ or (), strict=True)
        if cells := {name: cell for name, cell in pairs if name != "__class__" and self._is_new(id(cell), cell)}:
            self._add(_Closure(path, scope, cells), scope)
        if not own:
            return
        self.functions[path] = function
        defaults = zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        if given := dict(defaults) | (function.__kwdefaults__ or {}):
            self._add(Holder(path, scope, given, names=given), scope)
        self.usage.add(code)
        variables, (names, imported) = function.__globals__, globals_of(code)
        module = sys.modules.get(variables.get("__name__", ""))
        owner = module if module is not None and vars(module) is variables else None
        self._enter_names(variables.get("__name__", "globals"), scope, variables, owner, names)
        self._queue.extend((name, scope, sys.modules[name]) for name in imported if name in sys.modules)

    def _enter_names(self, path: str, scope: _Scope, values: Any, owner: Any, names: Iterable[str]) -> None:
        where = id(values if owner is None else owner)
        if new := [name for name in sorted(names) if self._is_new((where, name), values)]:
            self._add(Holder(path, scope, values, owner, new), scope)

    def _enter_namespace(self, namespace: Any, scope: _Scope) -> None:
        values = vars(namespace)
        if isinstance(namespace, ModuleType):
            self._enter_names(namespace.__name__, scope, values, namespace, self.usage.mentioned & values.keys())
            return
        # A library calls the methods that override its own. What `__init__` did shows in the attributes.
        libraries = [base for base in namespace.__mro__[:-1] if not is_user_code(base)]
        overriding = {name for name in values if name[:2] != "__" and any(name in vars(base) for base in libraries)}
        named = values.keys() - {name for name in values if name[:2] == "__"} if self.usage.is_dynamic else set()
        wanted = (self.usage.mentioned | overriding | named) - {"__init__", "__dict__", "_abc_impl"}
        names = sorted(values.keys() & wanted)
        for name in names:
            member = values[name]
            inner = getattr(member, "fget", None) or getattr(member, "__func__", None)
            if inner and self._is_new((id(namespace), name, "function"), inner):  # or the search would never end
                self._queue.append((f"{namespace.__name__}.{name}", scope, inner))
        plain = [name for name in names if type(values[name]) is FunctionType or not hasattr(values[name], "__get__")]
        self._enter_names(namespace.__name__, scope, values, namespace, plain)

    def _enter_module(self, path: str, scope: _Scope, module: nn.Module) -> None:
        if "_orig_mod" in module._modules:  # the wrapper of `torch.compile(module)`
            self._queue.appendleft((path, scope, module._modules["_orig_mod"]))
            return
        self.modules[path] = module
        kind, is_saved = type(module), id(module) in self._elsewhere
        is_usual = kind.state_dict is nn.Module.state_dict and kind.get_extra_state is nn.Module.get_extra_state
        if not (is_saved or is_usual):
            self.stateful[path] = module
        self._enter_attributes(path, scope, module, _MODULE_PARTS)
        tensors: list[Any] = [module._buffers] if is_saved else [module._buffers, module._parameters]
        for values in (values for values in tensors if values):
            names = module._non_persistent_buffers_set if is_saved else values
            self._add(Holder(path, scope, values, module, names), scope)
        parts = module._modules | module._parameters
        self._queue.extend((f"{path}.{name}", scope, part) for name, part in parts.items())
        self._follow_hooks(path, scope, module)

    def _enter_object(self, path: str, scope: _Scope, value: Any) -> None:
        is_optimizer = isinstance(value, optim.Optimizer)
        if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict"):
            if id(value) not in self._elsewhere:
                self.stateful[path] = value
            scope = _Scope(scope.role, is_saved=is_optimizer)  # an optimiser's `state_dict` lacks its attributes
        parts = _OPTIMIZER_PARTS if is_optimizer else frozenset()
        inner = [each for each in vars(value).values() if isinstance(each, optim.Optimizer)] if is_optimizer else []
        if inner and all(each.state is not vars(value).get("state") for each in inner):
            parts -= {"state"}  # a wrapper's `state_dict` is often just that of the optimiser inside it
        self._enter_attributes(path, scope, value, parts)
        if is_optimizer:
            self._follow_hooks(path, scope, value)

    def _enter_attributes(self, path: str, scope: _Scope, owner: Any, parts: frozenset[str]) -> None:
        values, kind, usage = vars(owner) if hasattr(owner, "__dict__") else _Slots(owner), type(owner), self.usage
        holder = Holder(path, scope, values, owner)
        if all(is_user_code(base) or base.__name__ in _PLAIN_BASES for base in kind.__mro__):  # no library reads them
            holder.is_read = lambda key: usage.is_dynamic or key in usage.mentioned
        # The private attributes of torch's and jagline's own classes are machinery, which each process makes anew.
        own = [base for base in kind.__mro__ if base.__module__.partition(".")[0] in ("torch", "jagline")]
        if own[:1] == [kind] or isinstance(owner, (nn.RNNBase, optim.Optimizer)) or any(map(is_jagline_code, own)):
            holder.hides = lambda key: key in parts or (key[0] == "_" and key not in self.usage.mentioned)
        else:
            holder.hides = parts.__contains__
        self._add(holder, scope)
        self._queue.append((kind.__name__, scope, kind))

    def _follow_hooks(self, path: str, scope: _Scope, owner: Any) -> None:
        for name, hooks in vars(owner).items():
            if name.endswith("_hooks") and isinstance(hooks, Mapping) and "state_dict" not in name:
                self._follow(f"{path}.{name.lstrip('_')}", scope, hooks.values())


def reach_of_data(source: Any) -> Reach:
    """The values that a source's Dataset and collate function can reach."""
    return Reach(("data", "data", part) for part in source.user_parts)


def items_of(values: Any) -> list[Any]:
    """The items that a list itself holds. A subclass may be a data set, whose own code must not be run."""
    return list.copy(values) if isinstance(values, list) else list(values)


def is_atom(value: Any) -> bool:
    return value is None or isinstance(value, (int, float, str, bytes, np.generic))


def tensor_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    """The tensor's hooks from `register_hook`, then from `register_post_accumulate_grad_hook`."""
    return [*(tensor._backward_hooks or {}).values(), *(tensor._post_accumulate_grad_hooks or {}).values()]


def structure_of(module: nn.Module) -> list[dict[Any, Any]]:
    """The dicts that hold a module's submodules and hooks."""
    return [value for name, value in vars(module).items() if name == "_modules" or name.startswith(_HOOKS)]


def is_jagline_code(value: Any) -> bool:
    """Whether a function or a class, or the class of an object, is jagline's own."""
    while isinstance(value, partial):
        value = value.func
    return str(getattr(value, "__module__", "")).partition(".")[0] == "jagline"


def is_user_code(value: FunctionType | type | ModuleType) -> bool:
    """Whether a definition comes from the user's script, notebook or folder, and not from an installed library."""
    if isinstance(value, FunctionType):
        return _is_users_file(value.__code__.co_filename) and not is_jagline_code(value)
    module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    if module is None or module.__name__ == "__main__":
        return any(isinstance(member, FunctionType) for member in vars(value).values()) or module is not None
    folders = vars(module).get("__path__")  # a package without `__init__.py` has no file
    return _is_users_file(vars(module).get("__file__") or next(iter(folders or ()), "<frozen"))


@cache
def _is_users_file(name: str) -> bool:
    installed = {"site-packages", "dist-packages"} & set(Path(name).parts)
    return not (installed or name.startswith((sysconfig.get_path("stdlib") + "/", _PACKAGE + "/", "<frozen")))
