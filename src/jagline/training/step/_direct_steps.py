"""Optimiser steps on a CPU without torch's bookkeeping, which takes up to a third of a small model's time.

These are torch's operations in torch's order, on the optimiser's own state, so the weights have the same bits.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, optim

from jagline.tables._protocols import ParameterGroup
from jagline.util._optimizers import step_hooks_of

_SMALL_MODEL = 1 << 18  # numbers; with more, going over all tensors for each operation leaves the cache
_OTHER_FORMS = ("amsgrad", "maximize", "capturable", "differentiable")

State = dict[str, Tensor]


def step_function(optimizer: optim.Optimizer, dense: Sequence[Tensor]) -> Callable[[], Any]:
    """What stands for `optimizer.step`."""
    if all(type(each) is nn.Parameter and each.is_cpu and each.dtype == torch.float32 for each in dense):
        if type(optimizer) is optim.Adagrad:
            return _DirectStep(optimizer, is_fused=True)
        if type(optimizer) in (optim.Adam, optim.AdamW) and sum(map(Tensor.numel, dense)) <= _SMALL_MODEL:
            return _DirectStep(optimizer, is_fused=False)
    return lambda: optimizer.step()  # a scheduler or a hook may replace it later


class _DirectStep:
    """Fused Adagrad, or Adam and AdamW that are not fused."""

    def __init__(self, optimizer: optim.Optimizer, *, is_fused: bool) -> None:
        self._optimizer, self._hooks, self._is_fused = optimizer, step_hooks_of(optimizer), is_fused
        # torch would make a tensor of a Python number again for each weight.
        numbers = torch.ones(5, dtype=torch.float32, device="cpu")
        self._values, self._scalars = numbers.numpy(), numbers.unbind()

    def __call__(self) -> None:
        """Anything unusual goes to the optimiser's own step, which also makes the state."""
        optimizer, own = self._optimizer, vars(self._optimizer).get("step")
        # A torch scheduler wraps the step, only to note that it was called.
        is_watched = hasattr(own, "_wrapped_by_lr_sched") and getattr(own, "__wrapped__", None) is type(optimizer).step
        updates = [self._update_of(group) for group in optimizer.param_groups]
        if (own is not None and not is_watched) or any(self._hooks) or None in updates:
            optimizer.step()
            return
        if is_watched:
            optimizer._opt_called = True  # type: ignore[attr-defined]
        with torch.no_grad():
            for update in filter(None, updates):
                update()

    def _update_of(self, group: ParameterGroup) -> Callable[[], None] | None:
        if not (weights := [weight for weight in group["params"] if weight.grad is not None]):
            return lambda: None
        states: list[Any] = [self._optimizer.state.get(weight) for weight in weights]
        numbers = (group["lr"], group["eps"], group["weight_decay"], *group.get("betas", ()))
        is_usual = bool(group.get("fused")) == self._is_fused and not any(map(group.get, _OTHER_FORMS))
        if not (is_usual and all(states)) or any(isinstance(number, Tensor) for number in numbers):
            return None
        if self._is_fused:
            return partial(self._adagrad, group, weights, states)
        first, *others = {state["step"].item() for state in states}
        return None if others else partial(self._adam, group, weights, states, first + 1)

    def _adagrad(self, group: ParameterGroup, weights: list[Any], states: list[State]) -> None:
        steps, squares = ([state[name] for state in states] for name in ("step", "sum"))
        settings = {name: group[name] for name in ("lr", "lr_decay", "weight_decay", "eps", "maximize")}
        torch._foreach_add_(steps, [self._scalars[0]] * len(steps))
        torch._fused_adagrad_(weights, [weight.grad for weight in weights], squares, steps, **settings)

    def _adam(self, group: ParameterGroup, weights: list[Any], states: list[State], step: float) -> None:
        rate, (beta1, beta2), decay = group["lr"], group["betas"], group["weight_decay"]
        self._values[1:] = beta2, (1 - beta2**step) ** 0.5, group["eps"], 1 - rate * decay
        ones, beta2s, corrections, epsilons, shrinks = ([scalar] * len(weights) for scalar in self._scalars)
        steps, means, squares = ([state[name] for state in states] for name in ("step", "exp_avg", "exp_avg_sq"))
        gradients: Any = [weight.grad for weight in weights]
        torch._foreach_add_(steps, ones)
        if decay and group["decoupled_weight_decay"]:
            torch._foreach_mul_(weights, shrinks)
        elif decay:
            gradients = torch._foreach_add(gradients, weights, alpha=decay)
        torch._foreach_lerp_(means, gradients, 1 - beta1)
        torch._foreach_mul_(squares, beta2s)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - beta2)
        roots = torch._foreach_sqrt(squares)
        torch._foreach_div_(roots, corrections)
        torch._foreach_add_(roots, epsilons)
        torch._foreach_addcdiv_(weights, means, roots, -rate / (1 - beta1**step))
