"""Building the optimiser, and tracking which parameters it trains. Hooks and schedulers may change that in a job."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn, optim

from jagline.util._errors import JaglineError
from jagline.util._messages import say
from jagline.util._optimizers import Optimizers, parameters_of

_Built = optim.Optimizer | Sequence[optim.Optimizer]
OptimizerChoice = _Built | Callable[[Iterable[nn.Parameter]], _Built]

Parameters = Mapping[str, Tensor]  # as `Job.parameters` gives them


def require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise JaglineError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")


def parameters_of_loss(loss: Any) -> list[tuple[str, nn.Parameter]]:
    return list(loss.named_parameters()) if isinstance(loss, nn.Module) else []


def _parameters_to_train(model: nn.Module, loss: Any) -> list[nn.Parameter]:
    """The model's parameters and the loss's. A part of the loss in evaluation mode, such as a teacher, stays fixed."""
    found = list(model.parameters())
    known = set(map(id, found))
    own = {
        name: each
        for name, each in parameters_of_loss(loss)
        if each.requires_grad and id(each) not in known and loss.get_submodule(name.rpartition(".")[0]).training
    }
    if own:
        say(f"the optimiser is given the loss's own parameters too: {', '.join(list(own)[:4])}")
    return found + list(own.values())


def build_optimizer(choice: OptimizerChoice, model: nn.Module, loss: Any) -> optim.Optimizer:
    require_module(model)
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        raise JaglineError(
            "the model has lazy parameters; call it on one batch before fit, so that they take their shape"
        )
    built: Any = choice(_parameters_to_train(model, loss)) if callable(choice) else choice
    members = list(built) if isinstance(built, (list, tuple)) else [built]
    if not members or not all(isinstance(member, optim.Optimizer) for member in members):
        raise JaglineError(
            "optimizer must be a torch optimiser, a list of them, or a function from parameters to either, "
            f"not {choice!r}"
        )
    optimizer = members[0] if len(members) == 1 else Optimizers(members)
    ours = {*map(id, model.parameters()), *(id(each) for _, each in parameters_of_loss(loss))}
    held = parameters_of(optimizer)
    if foreign := sum(id(parameter) not in ours for parameter in held):
        raise JaglineError(
            f"{foreign} of the optimiser's parameters are not the model's, so they could not be saved; "
            "build the optimiser from this model, and keep a loss's own parameters in a loss module"
        )
    if not any(parameter.requires_grad for parameter in held):
        raise JaglineError("all of the optimiser's parameters are frozen, so there is nothing to train")
    return optimizer


@contextmanager
def restoring_optimizer(parameters: Parameters, optimizer: optim.Optimizer, *, settings: bool = True) -> Iterator[None]:
    """Undo what the block does to `requires_grad` and to the optimiser's groups, so that `fit` can be called again.

    Groups that were added are removed. With `settings`, rates and other settings are put back too.
    """
    flags = [(parameter, parameter.requires_grad) for parameter in parameters.values()]
    groups = [{name: _copy_setting(name, value) for name, value in group.items()} for group in optimizer.param_groups]
    optimizer.zero_grad()
    try:
        yield
    finally:
        optimizer.zero_grad()
        for parameter, flag in flags:
            parameter.requires_grad_(flag)
        while len(optimizer.param_groups) > len(groups):
            for parameter in optimizer.param_groups.pop()["params"]:
                optimizer.state.pop(parameter, None)
        for group, before in zip(optimizer.param_groups, groups if settings else [], strict=False):
            group.clear()
            group.update(before)


def freeze_unoptimized(parameters: Parameters, optimizer: optim.Optimizer) -> None:
    """Freeze the parameters that the optimiser does not have, since they need no gradient."""
    held = set(map(id, parameters_of(optimizer)))
    for parameter in parameters.values():
        if id(parameter) not in held:
            parameter.requires_grad_(False)


def warn_of_evaluation_mode(model: nn.Module) -> None:
    names: list[str] = []
    for name, module in model.named_modules():
        is_trained = not module.training and any(parameter.requires_grad for parameter in module.parameters())
        if is_trained and not name.startswith(tuple(f"{outer}." for outer in names)):
            names.append(name)
    if names:
        more = " and more" if len(names) > 3 else ""
        say(
            f"warning: {', '.join(names[:3])}{more} will be trained in evaluation mode, as "
            "from_pretrained leaves a model: with no dropout, and no gradient checkpointing. Call model.train() before "
            "fit, unless that is meant"
        )


def trainable_state(parameters: Parameters, optimizer: optim.Optimizer) -> dict[str, Any]:
    """For a checkpoint: the names of each group's parameters, and of those that are not frozen."""
    names = {id(parameter): name for name, parameter in parameters.items()}
    held = set(map(id, parameters_of(optimizer)))
    if not held <= names.keys():
        raise JaglineError(
            "a hook left the optimiser with a parameter that is not the model's, so it could not be saved"
        )
    unfrozen = [name for name, parameter in parameters.items() if parameter.requires_grad]
    for name in (name for name in unfrozen if id(parameters[name]) not in held):
        raise JaglineError(
            f"a hook unfroze {name}, which the optimiser does not have; build the optimiser from all the parameters, "
            "frozen ones too, or have the hook call event.optimizer.add_param_group"
        )
    groups = [[names[id(parameter)] for parameter in group["params"]] for group in optimizer.param_groups]
    return {"groups": groups, "unfrozen": unfrozen}


def parameter_order(parameters: Parameters, optimizer: optim.Optimizer) -> list[str]:
    """The names of the optimiser's parameters. torch matches saved state to parameters by their position alone."""
    names = {id(parameter): name for name, parameter in parameters.items()}
    return [names[id(parameter)] for parameter in parameters_of(optimizer)]


def order_difference(old_config: dict[str, Any], parameters: Parameters, optimizer: optim.Optimizer) -> str | None:
    """Describe the first position at which the optimiser's parameter differs. The first release did not record them."""
    pairs = zip(old_config.get("parameter_order", []), parameter_order(parameters, optimizer), strict=False)
    for place, (was, now) in enumerate(pairs):
        if was != now:
            return f"the optimiser's parameter {place}: was {was}, now {now}"
    return None


def set_trainable(parameters: Parameters, optimizer: optim.Optimizer, saved: dict[str, Any]) -> None:
    unfrozen = set(saved["unfrozen"])
    for name, parameter in parameters.items():
        parameter.requires_grad_(name in unfrozen)
    with_names = "param_names" in optimizer.param_groups[0]
    for names in saved["groups"][len(optimizer.param_groups) :]:
        added = [(name, parameters[name]) if with_names else parameters[name] for name in names]
        optimizer.add_param_group({"params": added})


def _copy_setting(name: str, value: Any) -> Any:
    """A learning rate may be a tensor, which a scheduler changes in place."""
    if name in ("params", "param_names"):
        return copy.copy(value)
    return value.clone() if hasattr(value, "clone") else value
