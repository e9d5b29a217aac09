"""The error for a model that computes with a split table's weight, which has a shape and no values.

Left to itself, torch blames the meta device for some such operations, and gives uninitialised memory for others.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from jagline.util._errors import JaglineError

USED_DIRECTLY = (
    "the weight of a split jl.Embedding is used directly, as by an output layer or a penalty, but its rows "
    "are with their owners and can only be looked up. Call the table for the rows that you need, as in "
    "table(candidates), or table(torch.arange(table.rows)) for all of them; or build it without split=True"
)
_READS = frozenset({"item", "tolist", "numpy", "cpu", "cuda", "__bool__", "__float__", "__int__"})


def guard_weight(weight: Tensor, *, on: bool) -> None:
    """The object stays the same, since the optimiser and other modules hold it."""
    if type(weight) in (nn.Parameter, _GuardedWeight):
        weight.__class__ = _GuardedWeight if on else nn.Parameter


class _Valueless(Tensor):
    """The weight, or something computed from it alone, such as its transpose. It must not meet a real tensor."""

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        others = (x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and not isinstance(x, _Valueless))
        meets_values = any(not tensor.is_meta for tensor in others)
        if name in _READS or (meets_values and not (name == "copy_" and isinstance(args[0], _Valueless))):
            raise JaglineError(USED_DIRECTLY)
        result = _plainly(function, *args, **kwargs)
        # `empty_like` and its kin take the shape alone, and make the placeholders of the optimiser's state.
        if type(result) is Tensor and result.is_meta and not name.endswith("_like"):
            result.__class__ = _Valueless
        return result


class _GuardedWeight(_Valueless, nn.Parameter):
    """A copy of it is an ordinary parameter."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self._unguarded())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._unguarded().__reduce_ex__(protocol)

    def _unguarded(self) -> nn.Parameter:
        return nn.Parameter(_plainly(Tensor.detach, self), self.requires_grad)


def _plainly(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return nn.Parameter.__torch_function__(function, (), args, kwargs)
