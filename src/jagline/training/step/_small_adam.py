"""Adam and AdamW for a small model on a CPU, where torch's own step is mostly Python and takes a third of the time.

These are torch's operations in torch's order, on the optimiser's own state, so the weights have the same bits.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim

from jagline.tables._protocols import ParameterGroup
from jagline.util._optimizers import step_hooks_of

_SMALL_MODEL = 1 << 18  # numbers; with more, going over all tensors for each operation leaves the cache
_OTHER_FORMS = ("amsgrad", "maximize", "fused", "capturable", "differentiable")


class SmallAdam:
    def __init__(self, optimizer: optim.Optimizer) -> None:
        self._optimizer, self._hooks = optimizer, step_hooks_of(optimizer)
        # torch would make a tensor of a Python number again for each weight.
        self._numbers = torch.ones(5, dtype=torch.float32, device="cpu")
        self._values, self._scalars = self._numbers.numpy(), self._numbers.unbind()

    @staticmethod
    def suits(optimizer: optim.Optimizer, dense: Sequence[Tensor]) -> bool:
        are_plain = all(type(each) is nn.Parameter and each.is_cpu and each.dtype == torch.float32 for each in dense)
        is_adam = type(optimizer) in (optim.Adam, optim.AdamW)
        return is_adam and are_plain and sum(map(Tensor.numel, dense)) <= _SMALL_MODEL

    def step(self) -> None:
        """Anything unusual goes to the optimiser's own step, which also makes the state."""
        optimizer = self._optimizer
        work = [self._work_of(group) for group in optimizer.param_groups]
        # A torch scheduler wraps the step, only to note that it was called.
        own = vars(optimizer).get("step")
        is_replaced = own is not None and not (
            hasattr(own, "_wrapped_by_lr_sched") and own.__wrapped__ is type(optimizer).step
        )
        if is_replaced or any(self._hooks) or not all(work):
            optimizer.step()
            return
        if own is not None:
            optimizer._opt_called = True  # type: ignore[attr-defined]
        with torch.no_grad():
            for each in work:
                self._update(*each)

    def _work_of(self, group: ParameterGroup) -> tuple[Any, ...]:
        weights = [weight for weight in group["params"] if weight.grad is not None]
        states = [self._optimizer.state.get(weight) for weight in weights]
        numbers = (group["lr"], group["eps"], group["weight_decay"], *group["betas"])
        if not all(states) or any(map(group.get, _OTHER_FORMS)) or Tensor in map(type, numbers):
            return ()
        counts = {state["step"].item() for state in states}  # type: ignore[index]
        return (group, weights, states, max(counts, default=0) + 1) if len(counts) <= 1 else ()

    def _update(self, group: ParameterGroup, weights: list[Any], states: list[dict[str, Tensor]], step: float) -> None:
        if not weights:
            return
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
