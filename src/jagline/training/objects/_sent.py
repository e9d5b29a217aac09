"""Giving worker processes what the script has set in its own modules and classes."""

import importlib
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

from jagline.cluster.spawning._payload import can_be_sent
from jagline.training.objects._reach import Reach, is_atom

_CAPTURING, _REGISTRY = "transformers.utils.output_capturing", "_CAN_RECORD_REGISTRY"


def with_module_values(reach: Reach, work: Callable[..., Any]) -> Callable[..., Any]:
    """`work` for another process, which imports the user's modules anew and so lacks what the script set in them."""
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
    """What the script defines is sent whole in any case. A definition, a lock or a sentinel comes with the import."""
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
