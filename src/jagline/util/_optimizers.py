"""Several optimisers over separate parameters, as one."""

import re
import sys
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

from torch import Tensor, optim

from jagline.util._errors import JaglineError


class Optimizers(optim.Optimizer):
    """Several optimisers as one. Its groups and state are those of its members, in order, and not copies."""

    def __init__(self, members: Sequence[optim.Optimizer]) -> None:
        self.members = list(members)
        held = list(map(id, parameters_of(self)))
        if len(set(held)) < len(held):
            raise JaglineError("a parameter is in two of the optimisers; give each one parameters of its own")
        if any(isinstance(member, optim.LBFGS) for member in members):
            raise JaglineError("LBFGS searches along all parameters at once, so it cannot be one of several optimisers")
        shared = set.intersection(*(set(member.defaults) for member in members))
        self.defaults = {name: members[0].defaults[name] for name in shared}

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for member in self.members for group in member.param_groups]

    @property
    def state(self) -> "_States":  # type: ignore[override]
        return _States(self.members)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def step(self) -> None:  # type: ignore[override]
        for member in self.members:
            member.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for member in self.members:
            member.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise JaglineError("with several optimisers, give each all its parameters at the start, frozen ones too")

    def state_dict(self) -> dict[str, Any]:
        whole: dict[str, Any] = {"state": {}, "param_groups": []}
        for member, numbers in self._numbered():
            part = member.state_dict()
            whole["state"] |= {numbers[index]: state for index, state in part["state"].items()}
            for group in part["param_groups"]:
                whole["param_groups"].append(group | {"params": [numbers[index] for index in group["params"]]})
        return whole

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups = iter(state_dict["param_groups"])
        for member, numbers in self._numbered():
            state = {number: state for number, state in state_dict["state"].items() if number in numbers}
            member.load_state_dict({"state": state, "param_groups": [next(groups) for _ in member.param_groups]})

    def _numbered(self) -> Iterator[tuple[optim.Optimizer, range]]:
        start = 0
        for member in self.members:
            yield member, range(start, start := start + len(parameters_of(member)))


class _States(MutableMapping[Tensor, dict[str, Any]]):
    """The members' states as one mapping. As in torch, indexing creates an entry, and `get` and `pop` do not."""

    def __init__(self, members: list[optim.Optimizer]) -> None:
        self._members = members

    def __getitem__(self, parameter: Tensor) -> dict[str, Any]:
        return self._holder(parameter)[parameter]

    def __setitem__(self, parameter: Tensor, state: dict[str, Any]) -> None:
        self._holder(parameter)[parameter] = state

    def __delitem__(self, parameter: Tensor) -> None:
        del self._holder(parameter)[parameter]

    def __iter__(self) -> Iterator[Tensor]:
        return (parameter for member in self._members for parameter in member.state)

    def __len__(self) -> int:
        return sum(len(member.state) for member in self._members)

    def get(self, parameter: Tensor, default: Any = None) -> Any:
        return self._holder(parameter).get(parameter, default)

    def pop(self, parameter: Tensor, default: Any = None) -> Any:
        return self._holder(parameter).pop(parameter, default)

    def _holder(self, parameter: Tensor) -> dict[Tensor, Any]:
        known = (member.state for member in self._members if parameter in member.state)
        owning = (member.state for member in self._members if id(parameter) in map(id, parameters_of(member)))
        return next(known, None) or next(owning, {})


def members_of(optimizer: optim.Optimizer) -> list[optim.Optimizer]:
    return optimizer.members if isinstance(optimizer, Optimizers) else [optimizer]


def kind_of(optimizer: optim.Optimizer) -> str:
    """The optimiser's name in a run's settings: "Adam", or "Muon and AdamW"."""
    return " and ".join(type(member).__name__ for member in members_of(optimizer))


def owner_of(optimizer: optim.Optimizer, group: dict[str, Any]) -> optim.Optimizer:
    return next(member for member in members_of(optimizer) if id(group) in map(id, member.param_groups))


def step_hooks_of(optimizer: optim.Optimizer) -> list[dict[int, Any]]:
    """The dicts that hold the hooks around its step: its own, and the global ones."""
    holders = vars(optimizer) | vars(sys.modules[optim.Optimizer.__module__])
    return [held for name, held in holders.items() if re.fullmatch(r"_\w*optimizer_(step_)?(pre|post)_hooks", name)]


def parameters_of(optimizer: optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
