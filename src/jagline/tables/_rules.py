"""The update rules of SGD, Adagrad, Adam, AdamW and Adamax, which the kernels apply to the rows that a step touches.

State stays in `optimizer.state` under torch's names, so a checkpoint does not show which kernels wrote it.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from jagline.cluster._trees import message
from jagline.util._optimizers import owner_of

ParameterGroup = dict[str, Any]
SKIP = -1.0  # as a scale, it leaves weights and state as they are


@message
class Settings(NamedTuple):
    """The numbers of one update: floats, or tensors on the device. Kernels take them as an array, in this order."""

    scale: Any  # the gradient is multiplied by this first
    rate: Any
    epsilon: Any
    decay: Any  # weight decay that is added to the gradient
    shrink: Any  # AdamW's weight decay, as a factor on the weights
    new_mean: Any  # 1 - beta1
    beta2: Any
    new_square: Any  # 1 - beta2
    correction: Any  # of the bias in Adam's denominator
    momentum: Any
    nesterov: Any  # 1 or 0
    beta1: Any
    rate_decay: Any

    @classmethod
    def of(cls, group: ParameterGroup, scale: float = 1.0) -> "Settings":
        """Before the corrections of `Rule.at_step`."""
        rate, decay = float(group["lr"]), group["weight_decay"]
        beta1, beta2 = map(float, group.get("betas", (0, 0)))
        decoupled = group.get("decoupled_weight_decay")
        return cls(
            scale=scale,
            rate=rate,
            epsilon=group.get("eps", 0.0),
            decay=0.0 if decoupled else decay,
            shrink=1 - rate * decay if decoupled else 1.0,
            new_mean=1 - beta1,
            beta2=beta2,
            new_square=1 - beta2,
            correction=1.0,
            momentum=group.get("momentum", 0.0),
            nesterov=float(group.get("nesterov", 0)),
            beta1=beta1,
            rate_decay=group.get("lr_decay", 0.0),
        )


class Rule(NamedTuple):
    name: str
    state_names: tuple[str, ...]
    at_step: Callable[[Settings, Any], Settings] | None  # for rules that count steps, from 1
    formula: Callable[..., tuple[Tensor, ...]]  # (settings, gradient, weights, *state) to the new weights and state

    def apply(self, settings: Settings, gradient: Tensor, tensors: list[Tensor]) -> list[Tensor]:
        """The new weights and state, in plain torch operations on `settings` that are tensors."""
        wide = torch.promote_types(gradient.dtype, torch.float32)
        weights, *state = (tensor.to(wide) for tensor in tensors)
        gradient = settings.scale * gradient.to(wide) + settings.decay * weights
        updated = self.formula(settings, gradient, weights, *state)
        proceed = settings.scale != SKIP
        return [new.to(old.dtype).where(proceed, old) for new, old in zip(updated, tensors, strict=True)]


def rule_for(optimizer: optim.Optimizer, group: ParameterGroup) -> Rule | None:
    """The rule that equals the optimiser's own step on a whole tensor, if there is one."""
    optimizer = owner_of(optimizer, group)
    if any(group.get(name) for name in ("amsgrad", "maximize", "dampening", "differentiable")):
        return None
    return RULES["momentum"] if type(optimizer) is optim.SGD and group["momentum"] else _BY_TYPE.get(type(optimizer))


def row_rule_for(optimizer: optim.Optimizer, group: ParameterGroup) -> Rule | None:
    """The rule for a table's touched rows, or None if the table needs a step over all of them.

    Momentum and weight decay in SGD and Adagrad move untouched rows too. The Adam family is lazy: untouched rows keep
    their weights and moments.
    """
    optimizer = owner_of(optimizer, group)
    moves_all_rows = type(optimizer) in (optim.SGD, optim.Adagrad) and (group.get("momentum") or group["weight_decay"])
    return None if moves_all_rows or group.get("amsgrad") or group.get("maximize") else _BY_TYPE.get(type(optimizer))


def first_state_value(group: ParameterGroup) -> float:
    return group.get("initial_accumulator_value", 0.0)


def _sgd(settings: Settings, gradient: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    return (weights - settings.rate * gradient,)


def _momentum(settings: Settings, gradient: Tensor, weights: Tensor, velocity: Tensor) -> tuple[Tensor, ...]:
    velocity = settings.momentum * velocity + gradient
    direction = velocity.where(settings.nesterov == 0, gradient + settings.momentum * velocity)
    return weights - settings.rate * direction, velocity


def _adagrad_at(settings: Settings, step: Any) -> Settings:
    return settings._replace(rate=settings.rate / (1 + (step - 1) * settings.rate_decay))


def _adagrad(settings: Settings, gradient: Tensor, weights: Tensor, squares: Tensor) -> tuple[Tensor, ...]:
    squares = squares + gradient * gradient
    return weights - settings.rate * gradient / (squares.sqrt() + settings.epsilon), squares


def _adam_at(settings: Settings, step: Any) -> Settings:
    bias = 1 - settings.beta2**step
    return _adamax_at(settings, step)._replace(correction=bias.sqrt() if isinstance(bias, Tensor) else math.sqrt(bias))


def _adam(settings: Settings, gradient: Tensor, weights: Tensor, means: Tensor, squares: Tensor) -> tuple[Tensor, ...]:
    means = means + settings.new_mean * (gradient - means)
    squares = settings.beta2 * squares + settings.new_square * gradient * gradient
    change = settings.rate * means / (squares.sqrt() / settings.correction + settings.epsilon)
    return settings.shrink * weights - change, means, squares


def _adamax_at(settings: Settings, step: Any) -> Settings:
    return settings._replace(rate=settings.rate / (1 - settings.beta1**step))


def _adamax(settings: Settings, gradient: Tensor, weights: Tensor, means: Tensor, peaks: Tensor) -> tuple[Tensor, ...]:
    means = means + settings.new_mean * (gradient - means)
    peaks = torch.maximum(settings.beta2 * peaks, gradient.abs() + settings.epsilon)
    return weights - settings.rate * means / peaks, means, peaks


RULES = {
    rule.name: rule
    for rule in (
        Rule("sgd", (), None, _sgd),
        Rule("momentum", ("momentum_buffer",), None, _momentum),
        Rule("adagrad", ("sum",), _adagrad_at, _adagrad),
        Rule("adam", ("exp_avg", "exp_avg_sq"), _adam_at, _adam),
        Rule("adamax", ("exp_avg", "exp_inf"), _adamax_at, _adamax),
    )
}
_BY_TYPE = {
    optim.SGD: RULES["sgd"],
    optim.Adagrad: RULES["adagrad"],
    optim.Adam: RULES["adam"],
    optim.AdamW: RULES["adam"],
    optim.Adamax: RULES["adamax"],
}
