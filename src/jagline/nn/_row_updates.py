"""torch's optimisers, applied to the touched rows of a table. State stays in `optimizer.state`, under torch's names."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, optim

from jagline.nn import _kernels
from jagline.nn._row_gradients import RowGradient
from jagline.nn._table_memory import new_state
from jagline.nn._threads import in_parts

Group = dict[str, Any]


class RowRule(NamedTuple):
    """One update, twice: as a kernel over the table, and as torch operations on a copy of the touched rows."""

    name: str
    state_names: tuple[str, ...]
    settings: Callable[[Group, float], tuple[float, ...]]
    compiled: Callable[..., None]
    plain: Callable[..., None]


def rule_for(optimizer: optim.Optimizer, group: Group) -> RowRule | None:
    """None if the table needs the optimiser's own step.

    Momentum and weight decay in SGD and Adagrad move untouched rows, and are honoured by that step. The Adam family is
    lazy: untouched rows keep their weights and moments.
    """
    rule = RULES.get(_RULE_NAMES.get(type(optimizer), ""))
    moves_all_rows = type(optimizer) in (optim.SGD, optim.Adagrad) and (group.get("momentum") or group["weight_decay"])
    return None if moves_all_rows or group.get("amsgrad") or group.get("maximize") else rule


def update_rows(
    rule: RowRule, table: Tensor, gradient: RowGradient, scale: float, group: Group, state: dict[str, Any]
) -> None:
    """Take one step on the rows of a merged gradient, which is first multiplied by `scale`."""
    _, settings = advance(rule, table, group, state)
    apply_rule(rule, [table.detach(), *(state[name] for name in rule.state_names)], gradient, scale, settings)


def advance(rule: RowRule, table: Tensor, group: Group, state: dict[str, Any]) -> tuple[float, tuple[float, ...]]:
    """Count a step in the table's state. Returns the value that new state starts from, and this step's settings."""
    start = group.get("initial_accumulator_value", 0.0)
    if rule.state_names and not state:
        state.update({name: new_state(table, start) for name in rule.state_names}, step=torch.tensor(0.0))
    return start, rule.settings(group, float(state["step"].add_(1)) if rule.state_names else 0.0)


def apply_rule(
    rule: RowRule, tensors: list[Tensor], gradient: RowGradient, scale: float, settings: Sequence[float]
) -> None:
    """`tensors` are the table, then its state in the order of the rule's names."""
    if all(map(_kernels.suits_kernels, tensors)):
        weights, *moments = (tensor.numpy() for tensor in tensors)
        typed = np.array((scale, *settings), weights.dtype)
        ids, slopes = gradient.rows.numpy(), gradient.values.numpy()
        in_parts(lambda part: rule.compiled(weights, ids[part], slopes[part], typed, *moments), len(ids))
    else:
        touched = [tensor[gradient.rows] for tensor in tensors]
        rule.plain(*touched, gradient.values * scale, *settings)
        for tensor, rows in zip(tensors, touched, strict=True):
            tensor.index_copy_(0, gradient.rows, rows)


def _sgd_settings(group: Group, step: float) -> tuple[float, ...]:
    return (float(group["lr"]),)


def _sgd(weights: Tensor, slopes: Tensor, rate: float) -> None:
    weights.sub_(slopes, alpha=rate)


def _adagrad_settings(group: Group, step: float) -> tuple[float, ...]:
    return float(group["lr"]) / (1 + (step - 1) * group["lr_decay"]), group["eps"]


def _adagrad(weights: Tensor, squares: Tensor, slopes: Tensor, rate: float, epsilon: float) -> None:
    weights.addcdiv_(slopes, squares.addcmul_(slopes, slopes).sqrt().add_(epsilon), value=-rate)


def _adam_settings(group: Group, step: float) -> tuple[float, ...]:
    rate, (beta1, beta2), decay = float(group["lr"]), map(float, group["betas"]), group["weight_decay"]
    decay, shrink = (0.0, 1 - rate * decay) if group["decoupled_weight_decay"] else (decay, 1.0)
    corrected = rate / (1 - beta1**step)
    return corrected, group["eps"], decay, shrink, 1 - beta1, beta2, 1 - beta2, math.sqrt(1 - beta2**step)


def _adam(weights: Tensor, means: Tensor, squares: Tensor, slopes: Tensor, *settings: float) -> None:
    rate, epsilon, decay, shrink, new_mean, beta2, new_square, correction = settings
    slopes.add_(weights, alpha=decay)
    means.lerp_(slopes, new_mean)
    squares.mul_(beta2).addcmul_(slopes, slopes, value=new_square)
    weights.mul_(shrink).addcdiv_(means, squares.sqrt().div_(correction).add_(epsilon), value=-rate)


def _adamax_settings(group: Group, step: float) -> tuple[float, ...]:
    beta1, beta2 = group["betas"]
    return float(group["lr"]) / (1 - beta1**step), group["eps"], group["weight_decay"], 1 - beta1, beta2


def _adamax(weights: Tensor, means: Tensor, peaks: Tensor, slopes: Tensor, *settings: float) -> None:
    rate, epsilon, decay, new_mean, beta2 = settings
    slopes.add_(weights, alpha=decay)
    means.lerp_(slopes, new_mean)
    torch.maximum(peaks.mul_(beta2), slopes.abs().add_(epsilon), out=peaks)
    weights.addcdiv_(means, peaks, value=-rate)


RULES = {
    rule.name: rule
    for rule in (
        RowRule("sgd", (), _sgd_settings, _kernels.sgd, _sgd),
        RowRule("adagrad", ("sum",), _adagrad_settings, _kernels.adagrad, _adagrad),
        RowRule("adam", ("exp_avg", "exp_avg_sq"), _adam_settings, _kernels.adam, _adam),
        RowRule("adamax", ("exp_avg", "exp_inf"), _adamax_settings, _kernels.adamax, _adamax),
    )
}
_RULE_NAMES = {
    optim.SGD: "sgd",
    optim.Adagrad: "adagrad",
    optim.Adam: "adam",
    optim.AdamW: "adam",
    optim.Adamax: "adamax",
}
