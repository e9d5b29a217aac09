"""Running the user's code for a check, and leaving no trace of it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from jagline.training._randomness import keeping_globals
from jagline.training.objects._reach import Reach, structure_of
from jagline.training.objects._watch import Watch

# What stands in for each kind of noise.
_NOISE = {"bernoulli": 1.0, "normal": 0.5, "randn": 0.5, "uniform": 0.5, "rand": 0.5, "exponential": 1.0}
_FIXED_INTEGERS = 8  # draws; later ones are random, since code may draw until a number suits


@contextmanager
def unchanged(reach: Reach) -> Iterator[None]:
    """Afterwards the reached values and the global generators are as before, unless they are large tensors."""
    watch = Watch(reach.holders)
    structures = [(each, dict(each)) for module in reach.modules.values() for each in structure_of(module)]
    try:
        with keeping_globals(torch.device("cpu")):
            yield
    finally:
        watch.undo()
        for structure, before in structures:  # the flags that say these were installed have been set back too
            if structure != before:
                structure.clear()
                structure.update(before)


class _CopyingBeforeWrites(TorchDispatchMode):
    """Keeps the old values of those tensors that an operation writes to. That sees changes through `.data` too."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._by_storage: dict[int, list[Tensor]] = {}
        for tensor in tensors:
            self._by_storage.setdefault(tensor.untyped_storage()._cdata, []).append(tensor)
        self.copies: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if operation._schema.is_mutable or "batch_norm" in str(operation):  # whose schema hides its writes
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
def rehearsing(reach: Reach, device: torch.device) -> Iterator[dict[str, Tensor]]:
    """As `unchanged`, for tensors of any size. `reach` must include the weights. Compiled code runs uncompiled.

    Afterwards the dict has the values that the block left in each tensor that it wrote to, by name.
    """
    named = {holder.name_of(key): value for holder in reach.holders for key, value in holder.items().items()}
    tensors = {name: value for name, value in named.items() if _has_memory(value)}
    memories, mode = [(each, each.detach()) for each in tensors.values()], _CopyingBeforeWrites([*tensors.values()])
    written: dict[str, Tensor] = {}
    with unchanged(reach), keeping_globals(device), torch.compiler.set_stance("force_eager"):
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
    """Dropout keeps everything and other noise is a constant, so that a row's output does not depend on its place.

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
        self._integers += name == "randint"
        if name in _NOISE:
            drawn.fill_(_NOISE[name])
        elif name == "randperm":
            drawn.copy_(torch.arange(len(drawn)))
        elif (
            name == "randint"
            and self._integers <= _FIXED_INTEGERS
            and (ends := [n for n in arguments if type(n) is int])
        ):
            drawn.fill_(sum(ends) // 2)
        else:
            self.draws.append((name, tuple(getattr(drawn, "shape", ()))))


@contextmanager
def without_batch_statistics(reach: Reach) -> Iterator[None]:
    """BatchNorm is the one layer that is allowed to depend on the slices, so a check takes it out."""
    with ExitStack() as restore:
        for module in batch_norms(reach).values():
            restore.callback(setattr, module, "training", module.training)
            module.training = False
            if module.running_mean is None:
                restore.enter_context(module.register_forward_hook(lambda module, inputs, output: inputs[0]))
        yield


def batch_norms(reach: Reach) -> dict[str, Any]:
    return {path: each for path, each in reach.modules.items() if isinstance(each, nn.modules.batchnorm._BatchNorm)}
