"""Finding the named values that a job's code can reach, starting from its model, loss, data and other parts."""

import dis
import enum
import io
import re
import sys
import sysconfig
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn, optim
from torch.utils.data import DataLoader, Dataset

# "step" is what a forward pass reads, "data" what makes batches, and "between" what runs between steps.
Role = Literal["step", "data", "between"]

MOST_ITEMS = 100  # a longer container is taken for data, and is not searched for objects

_PACKAGE = str(Path(__file__).parents[2])
_MODULE_PARTS = frozenset(vars(nn.Module())) - {"training"} | {"_compiled_call_impl"}
_OPTIMIZER_PARTS = frozenset({"defaults", "state", "param_groups", "step"})
_CALLED_BY_NAME = (
    *("forward", "__call__", "__getitem__", "__getitems__", "__len__", "__getattr__", "collate", "step"),
    *("validating", "training"),
)
_GROWING = ("append", "extend", "add")


class Holder:
    """Named values that belong together: an object's attributes, a dict's items, or a module's globals.

    Attributes:
        path: How the user would name it, such as "model.encoder". It is the same in every process of a job.
        owner: The object whose attributes these are; None for a dict, and for a function's variables.
        is_saved: False if the owner, or an object that holds it, saves itself with `state_dict`.
    """

    def __init__(self, path: str, at: "_Context", values: Any, owner: Any = None, names: Iterable[str] | None = None):
        """With `names`, only those keys of `values` count, whether or not they exist yet."""
        self.path, self.role, self.is_saved, self.owner = path, at.role, at.is_saved, owner
        self.values, self.names = values, None if names is None else tuple(names)
        self.is_dict = False
        self.hides: Callable[[Any], bool] = lambda key: False

    def items(self) -> dict[Any, Any]:
        keys = self.values if self.names is None else (name for name in self.names if name in self.values)
        return {key: self.values[key] for key in keys if not self.hides(key)}

    def contents(self) -> list[Any]:
        """The values, hidden ones too. It is quick, for telling that nothing was replaced."""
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
        return f"{self.path}[{key!r}]" if self.is_dict else f"{self.path}.{key}"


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
class _Context:
    role: Role
    is_saved: bool = True


class Reach:
    """The objects of libraries are entered only if they are modules, data sets, settings or callable, so that a logger
    or a progress bar is no part of a job. Methods and the globals of other modules count once some code names them.

    Attributes:
        holders: All that were found, in an order that depends on the objects alone.
        functions: The user's own, by a name for messages.
        stateful: The objects that save themselves with `state_dict`, by path. The roots' own weights are left out.
        modules: Every torch module that was found, by path.
        namespaces: The user's classes and Python modules.
        mentioned: The names and strings in the user's code.
    """

    def __init__(self, roots: Iterable[tuple[str, Role, Any]], saved_elsewhere: Iterable[Any] = ()) -> None:
        """`saved_elsewhere` are objects whose `state_dict` a checkpoint holds in any case."""
        self.holders: list[Holder] = []
        self.functions: dict[str, FunctionType] = {}
        self.stateful: dict[str, Any] = {}
        self.modules: dict[str, nn.Module] = {}
        self.namespaces: list[Any] = []
        self.mentioned = set(_CALLED_BY_NAME)
        self._elsewhere = {id(each) for each in saved_elsewhere}
        self._seen: dict[Any, Any] = {}  # the values keep the objects, and so their ids, alive
        self._queue: deque[tuple[str, _Context, Any]] = deque()
        roots = list(roots)
        self._roots = {id(value): (path, role) for path, role, value in reversed(roots)}
        for path, role, value in roots:
            self._queue.append((path, _Context(role), value))
            while self._queue:
                while self._queue:
                    self._visit(*self._queue.popleft())
                for namespace in list(self.namespaces):
                    self._enter_namespace(namespace, _Context(role))

    def with_role(self, *roles: Role) -> list[Holder]:
        return [holder for holder in self.holders if holder.role in roles]

    def iterators(self, *roles: Role) -> list[tuple[Holder, Any, Any]]:
        """With their holders and keys. An iterator moves on in a way that cannot be seen, or undone."""
        found = ((holder, *item) for holder in self.with_role(*roles) for item in holder.items().items())
        return [each for each in found if isinstance(each[2], Iterator) and not isinstance(each[2], io.IOBase)]

    def is_log(self, holder: Holder, key: Any) -> bool:
        """Whether this is a variable, or an attribute of the data, that code only ever appends or adds to. It cannot
        affect training, and it tells of one process alone.
        """
        is_variable = holder.owner is None or isinstance(holder.owner, ModuleType)
        return not holder.is_dict and (is_variable or holder.role == "data") and key in self._never_read

    @cached_property
    def _never_read(self) -> set[str]:
        grown, read = set[str](), set[str]()
        for code in (inner for function in self.functions.values() for inner in codes_in(function.__code__)):
            steps = list(dis.get_instructions(code))
            for place, load in enumerate(steps[:-1]):
                if re.match("LOAD_(ATTR|DEREF|GLOBAL|METHOD)", load.opname):
                    after = steps[place + 1 : place + 3]
                    is_added_to = (
                        steps[place - 1].opname == "COPY" or after[-1].argrepr == "+="
                    )  # `x.n += ...`, `n += 1`
                    (grown if is_added_to or after[0].argval in _GROWING else read).add(load.argval)
        return grown - read

    def _is_new(self, key: Any, value: Any) -> bool:
        return key not in self._seen and self._seen.setdefault(key, value) is value

    def _visit(self, path: str, at: _Context, value: Any) -> None:
        if is_atom(value) or not self._is_new(id(value), value):
            return
        if id(value) in self._roots and not callable(value):  # a data set, which the loss's code happens to name
            path, at = self._roots[id(value)][0], _Context(self._roots[id(value)][1])
        if isinstance(value, Tensor):
            self._follow(f"{path}.hooks", at, tensor_hooks(value))
        elif isinstance(value, dict):
            if at.role != "data" or len(value) <= MOST_ITEMS:
                holder = Holder(path, at, value)
                holder.is_dict = True
                self._add(holder, at)
        elif isinstance(value, (list, tuple, deque)):
            items = items_of(value) if len(value) <= MOST_ITEMS else ()
            is_rows = at.role == "data" and items and isinstance(items[0], (dict, list, tuple))
            self._follow(path, at, () if is_rows else items)
            if hasattr(value, "__dict__"):  # a subclass, which may be a data set
                self._enter_object(path, at, value)
        elif isinstance(value, FunctionType):
            self._enter_function(path, at, value)
        elif isinstance(value, MethodType):
            self._queue.extend([(f"{path}.self", at, value.__self__), (f"{path}.function", at, value.__func__)])
        elif isinstance(value, partial):
            arguments = {f"argument {number}": each for number, each in enumerate(value.args)} | value.keywords
            self._add(Holder(path, at, {"function": value.func} | arguments), at)
        elif isinstance(value, (type, ModuleType)):
            bases = value.__mro__ if isinstance(value, type) else [value]
            new = (base for base in bases if is_users(base) and not isinstance(base, enum.EnumType))
            self.namespaces += [base for base in new if not any(base is known for known in self.namespaces)]
        elif isinstance(value, nn.Module):
            self._enter_module(path, at, value)
        elif isinstance(getattr(value, "__dict__", None), dict) and self._is_entered(value):
            self._enter_object(path, _Context("data") if isinstance(value, Dataset) else at, value)

    def _is_entered(self, value: Any) -> bool:
        kind = type(value)
        if is_jaglines(kind) or isinstance(value, DataLoader):
            return False
        is_settings = isinstance(value, (Namespace, SimpleNamespace)) or kind.__name__.endswith("Config")
        is_part = id(value) in self._roots or isinstance(value, (Dataset, optim.Optimizer)) or callable(value)
        return is_settings or is_part or is_dataclass(value) or is_users(kind)

    def _follow(self, path: str, at: _Context, values: Iterable[Any]) -> None:
        self._queue.extend((f"{path}[{number}]", at, value) for number, value in enumerate(values))

    def _add(self, holder: Holder, at: _Context) -> None:
        self.holders.append(holder)
        if len(items := holder.items()) <= MOST_ITEMS or not holder.is_dict:
            self._queue.extend((holder.name_of(key), at, value) for key, value in items.items())

    def _enter_function(self, path: str, at: _Context, function: FunctionType) -> None:
        code, own = function.__code__, is_users(function)
        if wrapped := getattr(function, "__wrapped__", None):
            self._queue.append((f"{path}.wrapped" if own else path, at, wrapped))
        if is_jaglines(function) or (wrapped and not own):
            return
        pairs: Iterable[tuple[str, CellType]] = zip(code.co_freevars, function.__closure__ or (), strict=True)
        if cells := {name: cell for name, cell in pairs if name != "__class__" and self._is_new(id(cell), cell)}:
            self._add(_Closure(path, at, cells), at)
        if not own:
            return
        self.functions[path] = function
        defaults = zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        if given := dict(defaults) | (function.__kwdefaults__ or {}):
            self._add(Holder(path, at, given, names=given), at)
        for inner in codes_in(code):
            self.mentioned.update(inner.co_names, (each for each in inner.co_consts if isinstance(each, str)))
        variables, (names, imported) = function.__globals__, _globals_of(code)
        module = sys.modules.get(variables.get("__name__", ""))
        owner = module if module is not None and vars(module) is variables else None
        self._enter_names(variables.get("__name__", "globals"), at, variables, owner, names)
        self._queue.extend((name, at, sys.modules[name]) for name in imported if name in sys.modules)

    def _enter_names(self, path: str, at: _Context, values: Any, owner: Any, names: Iterable[str]) -> None:
        where = id(values if owner is None else owner)
        if new := [name for name in sorted(names) if self._is_new((where, name), values)]:
            self._add(Holder(path, at, values, owner, new), at)

    def _enter_namespace(self, namespace: Any, at: _Context) -> None:
        values = vars(namespace)
        if isinstance(namespace, ModuleType):
            self._enter_names(namespace.__name__, at, values, namespace, self.mentioned & values.keys())
            return
        # A library calls the methods that override its own. What `__init__` did shows in the attributes.
        libraries = [base for base in namespace.__mro__[:-1] if not is_users(base)]
        overriding = {name for name in values if name[:2] != "__" and any(name in vars(base) for base in libraries)}
        names = sorted(values.keys() & (self.mentioned | overriding) - {"__init__", "__dict__", "_abc_impl"})
        for name in names:
            member = values[name]
            if inner := getattr(member, "fget", None) or getattr(member, "__func__", None):
                self._queue.append((f"{namespace.__name__}.{name}", at, inner))
        plain = [name for name in names if type(values[name]) is FunctionType or not hasattr(values[name], "__get__")]
        self._enter_names(namespace.__name__, at, values, namespace, plain)

    def _enter_module(self, path: str, at: _Context, module: nn.Module) -> None:
        if "_orig_mod" in module._modules:  # the wrapper of `torch.compile(module)`
            self._queue.appendleft((path, at, module._modules["_orig_mod"]))
            return
        self.modules[path] = module
        kind, is_saved = type(module), id(module) in self._elsewhere
        if not is_saved and any(
            getattr(kind, name) is not getattr(nn.Module, name) for name in ("state_dict", "get_extra_state")
        ):
            self.stateful[path] = module
        self._enter_attributes(path, at, module, _MODULE_PARTS)
        tensors: list[Any] = [module._buffers] if is_saved else [module._buffers, module._parameters]
        for values in (values for values in tensors if values):
            self._add(Holder(path, at, values, module, module._non_persistent_buffers_set if is_saved else values), at)
        self._queue.extend(
            (f"{path}.{name}", at, each) for name, each in (module._modules | module._parameters).items()
        )
        self._follow_hooks(path, at, module)

    def _enter_object(self, path: str, at: _Context, value: Any) -> None:
        is_optimizer = isinstance(value, optim.Optimizer)
        if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict"):
            if id(value) not in self._elsewhere:
                self.stateful[path] = value
            at = _Context(at.role, is_saved=is_optimizer)  # an optimiser's `state_dict` lacks its attributes
        self._enter_attributes(path, at, value, _OPTIMIZER_PARTS if is_optimizer else frozenset())
        if is_optimizer:
            self._follow_hooks(path, at, value)

    def _enter_attributes(self, path: str, at: _Context, owner: Any, parts: frozenset[str]) -> None:
        holder, kind = Holder(path, at, vars(owner), owner), type(owner)
        # The private attributes of torch's and jagline's own classes are machinery, which each process makes anew.
        own = [base for base in kind.__mro__ if base.__module__.partition(".")[0] in ("torch", "jagline")]
        if own[:1] == [kind] or isinstance(owner, (nn.RNNBase, optim.Optimizer)) or any(map(is_jaglines, own)):
            holder.hides = lambda key: key in parts or (key[0] == "_" and key not in self.mentioned)
        else:
            holder.hides = parts.__contains__
        self._add(holder, at)
        self._queue.append((kind.__name__, at, kind))

    def _follow_hooks(self, path: str, at: _Context, owner: Any) -> None:
        for name, hooks in vars(owner).items():
            if name.endswith("_hooks") and isinstance(hooks, Mapping) and "state_dict" not in name:
                self._follow(f"{path}.{name.lstrip('_')}", at, hooks.values())


def items_of(values: Any) -> list[Any]:
    """Those that a list itself holds. A subclass may be a data set, whose own code must not be run."""
    return list.copy(values) if isinstance(values, list) else list(values)


def is_atom(value: Any) -> bool:
    return value is None or isinstance(value, (int, float, str, bytes, np.generic))


def tensor_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    """Those of `register_hook`, then those of `register_post_accumulate_grad_hook`."""
    return [
        hook
        for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
        for hook in (hooks or {}).values()
    ]


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def _globals_of(code: CodeType) -> tuple[set[str], list[str]]:
    """The globals that the code uses, and the modules that it imports."""
    instructions = [instruction for inner in codes_in(code) for instruction in dis.get_instructions(inner)]
    names = {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")}
    return names, [each.argval for each in instructions if each.opname == "IMPORT_NAME"]


def is_jaglines(value: Any) -> bool:
    """Whether a function or a class, or the class of an object, is jagline's own."""
    while isinstance(value, partial):
        value = value.func
    return str(getattr(value, "__module__", "")).partition(".")[0] == "jagline"


def is_users(value: FunctionType | type | ModuleType) -> bool:
    """Whether it comes from a script, a notebook or a folder of the user's, and not from an installed library."""
    if isinstance(value, FunctionType):
        return _is_users_file(value.__code__.co_filename) and not is_jaglines(value)
    module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    if module is None or module.__name__ == "__main__":
        return any(isinstance(member, FunctionType) for member in vars(value).values()) or module is not None
    folders = vars(module).get("__path__")  # a package without `__init__.py` has no file
    return _is_users_file(vars(module).get("__file__") or next(iter(folders or ()), "<frozen"))


@cache
def _is_users_file(name: str) -> bool:
    installed = {"site-packages", "dist-packages"} & set(Path(name).parts)
    return not (installed or name.startswith((sysconfig.get_path("stdlib") + "/", _PACKAGE + "/", "<frozen")))
