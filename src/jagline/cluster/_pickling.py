"""Pickling a job for our own child processes, by value and with the caller's torch settings."""

import copyreg
import importlib
import inspect
import io
import operator
import pickle
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.nn.utils.parametrize import is_parametrized

from jagline.util._errors import JaglineError
from jagline.util._machine import threads_for_each


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)
        self._storages: dict[tuple[int, torch.dtype], Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.TypedStorage):  # or each view of a tensor would bring a copy of all of it
            first = self._storages.setdefault((value._untyped_storage._cdata, value.dtype), value)
            if first is not value:
                return operator.getitem, ((first,), 0)
        if isinstance(value, torch.Tensor) and (value._backward_hooks or value._post_accumulate_grad_hooks):
            return _with_hooks(value)
        if isinstance(value, torch.nn.Module) and (compiled := vars(value).get("_compiled_call_impl")):
            state = vars(value) | {"_compiled_call_impl": None}  # torch's own pickling forgets `module.compile()`
            return copyreg.__newobj__, (type(value),), (state, _compiler_of(compiled)), None, None, _compile_again  # type: ignore[attr-defined]
        if isinstance(value, torch.nn.Module) and is_parametrized(value):  # these refuse, but load as any other
            return copyreg.__newobj__, (type(value),), vars(value)  # type: ignore[attr-defined]
        if isinstance(value, torch.optim.Optimizer):  # its own pickling drops the attributes that subclasses add
            state = {name: item for name, item in vars(value).items() if not hasattr(item, "_wrapped_by_lr_sched")}
            return copyreg.__newobj__, (type(value),), state  # type: ignore[attr-defined]
        if isinstance(value, ModuleType) and value.__name__.startswith("torch."):  # cloudpickle trips on torch.backends
            return importlib.import_module, (value.__name__,)
        return super().reducer_override(value)


def _with_hooks(tensor: torch.Tensor) -> Any:
    """A pickle reduction that keeps the tensor's hooks, which torch's own drops."""
    with warnings.catch_warnings(action="ignore"):  # and warns of that
        rebuild, arguments = tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)[:2]
    hooks = [list((each or {}).values()) for each in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)]
    return rebuild, arguments, (tensor.requires_grad, *hooks), None, None, _register_hooks


def _register_hooks(tensor: torch.Tensor, saved: tuple[bool, list[Any], list[Any]]) -> None:
    requires_grad, before, after = saved
    tensor.requires_grad_(True)  # a tensor may have been frozen since
    for hook in before:
        tensor.register_hook(hook)
    for hook in after:
        tensor.register_post_accumulate_grad_hook(hook)
    tensor.requires_grad_(requires_grad)


def _compiler_of(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """The decorator that made a compiled function, with its options. If torch keeps it elsewhere, the default one."""
    found = inspect.getclosurevars(compiled).nonlocals.get("self") if inspect.isfunction(compiled) else None
    return found if callable(found) else torch.compile


def _compile_again(module: torch.nn.Module, saved: tuple[dict[str, Any], Callable[..., Any]]) -> None:
    state, compiler = saved
    module.__setstate__(state)
    module._compiled_call_impl = compiler(module._call_impl)


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    try:
        with ExitStack() as undo:
            if script := sys.modules.get("<run_path>"):  # runpy's name for a script, which no worker could import
                cloudpickle.register_pickle_by_value(script)
                undo.callback(cloudpickle.unregister_pickle_by_value, script)
            _Pickler(file).dump(value)
    except (pickle.PicklingError, TypeError, RuntimeError, ValueError) as error:
        raise JaglineError(
            f"the job cannot be sent to its workers: {error}. The model, loss, data, transform and metrics must not "
            "hold open files, locks or generators; open such things on first use"
        ) from error
    return file.getvalue()


class _WithoutArrays(_Pickler):
    def persistent_id(self, value: Any) -> int | None:
        return 0 if isinstance(value, (torch.Tensor, np.ndarray)) else None


def can_be_sent(value: Any) -> bool:
    try:
        _WithoutArrays(io.BytesIO()).dump(value)
    except Exception:  # an object's own `__reduce__` may raise anything
        return False
    return True


def _float32_backends() -> list[Any]:
    backends: Any = torch.backends
    return [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]


def torch_settings(workers: int) -> Callable[[], None]:
    """A function that makes a worker compute as the caller does, with its share of the caller's threads."""
    threads = threads_for_each(workers, torch.get_num_threads())
    dtype, precision = torch.get_default_dtype(), "highest"
    with suppress(RuntimeError):  # torch will not answer once the setting of a single back end has been changed
        precision = torch.get_float32_matmul_precision()
    precisions = [backend.fp32_precision for backend in _float32_backends()]
    deterministic = torch.are_deterministic_algorithms_enabled()
    lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    cudnn = {name: getattr(torch.backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")}
    with suppress(RuntimeError):
        cudnn["allow_tf32"] = torch.backends.cudnn.allow_tf32

    def apply() -> None:
        torch.set_num_threads(threads)
        torch.set_default_dtype(dtype)
        torch.set_float32_matmul_precision(precision)
        for name, value in cudnn.items():
            setattr(torch.backends.cudnn, name, value)
        for backend, theirs in zip(_float32_backends(), precisions, strict=True):
            if backend.fp32_precision != theirs:
                backend.fp32_precision = theirs
        if deterministic:
            torch.use_deterministic_algorithms(True, warn_only=lenient)

    return apply
