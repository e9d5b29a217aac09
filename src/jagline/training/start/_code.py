"""Noticing that the user's code has changed since a run began. A notebook has no source files, so bytecode is read."""

import sys
from collections.abc import Iterator
from inspect import unwrap
from types import CodeType, FunctionType
from typing import Any

import xxhash
from torch import nn

from jagline.runs._weights import saved_name
from jagline.training._job import Job

_LIBRARIES = ("torch", "jagline", "builtins", "abc", "typing")


def describe_code(job: Job) -> dict[str, Any]:
    """A digest of each class in the model, and of the loss, `forward` and the transform. Comments do not count."""
    kinds = {type(part) for part in (*job.model.modules(), job.unwrapped_loss)}
    owned = {base: vars(base).values() for kind in kinds for base in kind.__mro__ if _is_the_users(base)}
    digests = {
        kind.__name__: _digest(members) for kind, members in sorted(owned.items(), key=lambda item: str(item[0]))
    }
    functions = {"the loss": job.unwrapped_loss, "forward": job.forward, "the transform": job.transform}
    for name, function in functions.items():
        if isinstance(function, FunctionType) and _is_the_users(function):
            digests[name] = _digest([function])
    return {"python": sys.implementation.cache_tag, "digests": digests, "layers": dict(_torch_layers(job))}


def changed_code(saved: dict[str, Any] | None, now: dict[str, Any]) -> list[str]:
    """Another version of Python has other bytecode, and the first release recorded no layers, so those are skipped."""
    if saved is None:
        return []
    before, after = saved["digests"], now["digests"] if saved["python"] == now["python"] else {}
    changed = [f"the code of {name}" for name in after if before.get(name) != after[name]]
    for name, was in saved.get("layers", {}).items():
        if (layer := now["layers"].get(name, was)) != was:
            changed.append(f"{name} (was {was}, now {layer})")
    return changed


def _torch_layers(job: Job) -> Iterator[tuple[str, str]]:
    """What no parameter's shape shows: the kinds of torch's own layers, and such settings as a dropout rate."""
    for name, module in job.model.named_modules(prefix="model"):
        if type(module).__module__.startswith("torch.nn.modules") and not module._parameters and not module._modules:
            yield saved_name(name), repr(module)
    if isinstance(loss := job.unwrapped_loss, nn.modules.loss._Loss):
        settings = {name: getattr(loss, name) for name in getattr(loss, "__constants__", ()) if name != "reduction"}
        settings |= {name: f"{weights.double().mean():.6g}" for name, weights in loss.named_buffers()}
        yield "the loss", f"{type(loss).__name__}({', '.join(f'{name}={value}' for name, value in settings.items())})"


def _is_the_users(owner: Any) -> bool:
    return str(owner.__module__).partition(".")[0] not in _LIBRARIES


def _digest(members: Any) -> str:
    kinds = (FunctionType, property, staticmethod, classmethod)
    functions: list[Any] = [getattr(member, "fget", None) or member for member in members if isinstance(member, kinds)]
    plain = (function for function in map(unwrap, functions) if isinstance(function, FunctionType))
    parts = sorted(repr([*_parts(function.__code__, function.__doc__)]) for function in plain)
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())


def _parts(code: CodeType, docstring: str | None = None) -> Iterator[Any]:
    yield code.co_name, code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _parts(constant)
        elif constant is not docstring:
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
