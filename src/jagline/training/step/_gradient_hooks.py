"""Hooks on parameters, which a plain loop calls once, with the whole batch's gradient."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from jagline.training._feed import Step
from jagline.training.objects._reach import is_jaglines, tensor_hooks
from jagline.training.step._gradients import Totals


def has_hooks(parameter: Tensor) -> bool:
    return not all(map(is_jaglines, tensor_hooks(parameter)))


def with_hooks_on_the_sum(
    sum_gradients: Callable[[Step], Totals], hooked: Sequence[Tensor]
) -> Callable[[Step], Totals]:
    """On a slice's part of the gradient, a hook that clamps or normalises would compute something else."""

    def summed(step: Step) -> Totals:
        dicts = [
            hooks for each in hooked for hooks in (each._backward_hooks, each._post_accumulate_grad_hooks) if hooks
        ]
        aside = [{key: hooks.pop(key) for key, hook in list(hooks.items()) if not is_jaglines(hook)} for hooks in dicts]
        try:
            totals = sum_gradients(step)
        finally:
            for hooks, own in zip(dicts, aside, strict=True):
                hooks.update(own)
        for parameter in hooked:
            _call_hooks(parameter, totals)
        return totals

    return summed if hooked else sum_gradients


@torch.no_grad()
def _call_hooks(parameter: Tensor, totals: Totals) -> None:
    if (gradient := parameter.grad) is None:
        return
    gradient.mul_(totals.scale)
    for hook in list((parameter._backward_hooks or {}).values()):
        if (changed := hook(gradient)) is not None:
            gradient.copy_(changed)
    for hook in list((parameter._post_accumulate_grad_hooks or {}).values()):
        if not is_jaglines(hook):
            hook(parameter)
    if parameter.grad is not None:
        parameter.grad.div_(totals.scale)
