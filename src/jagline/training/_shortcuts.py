"""The backward pass and the optimiser's step, without Python around them that a small model would feel."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import optimizer as base

_SMALL_MODEL = 1 << 18  # numbers; with more, going over all tensors for each operation leaves the cache
_run_backward = getattr(torch.autograd.graph, "_engine_run_backward", None)


def backward(totals: list[Tensor], weights: list[float]) -> None:
    """Of the weighted sum of some scalars. torch would first check the gradients that are made here to fit them."""
    gradients = [total.new_full((), weight) for total, weight in zip(totals, weights, strict=True)]
    if _run_backward is None or torch.overrides.has_torch_function(totals):
        torch.autograd.backward(totals, gradients)
    else:
        _run_backward(tuple(totals), tuple(gradients), False, False, (), allow_unreachable=True, accumulate_grad=True)


def quick_step(optimizer: optim.Optimizer) -> Callable[[], Any]:
    """torch wraps each step in a profiler's range, which takes as long as SGD on a small model.

    The wrapper is passed by only while it has nothing to do, and only if torch is built as expected here.
    """
    wrapper: Any = type(optimizer).step
    hooks = [
        getattr(owner, f"{prefix}_{moment}_hooks", None)
        for owner, prefix in ((optimizer, "_optimizer_step"), (base, "_global_optimizer"))
        for moment in ("pre", "post")
    ]
    is_torch_wrapper = getattr(wrapper, "__code__", None) is optim.Optimizer.profile_hook_step(print).__code__
    if not is_torch_wrapper or None in hooks or "step" in vars(optimizer):
        return optimizer.step
    inner = partial(wrapper.__wrapped__, optimizer)
    return lambda: optimizer.step() if any(hooks) or torch.autograd._profiler_enabled() else inner()


def groups_to_batch(optimizer: optim.Optimizer, dense: Sequence[Tensor]) -> list[dict[str, Any]]:
    """The groups that leave `foreach` open and gain by it. On a CPU torch never picks it, though the bits are equal."""
    suits = all(parameter.is_cpu and parameter.dtype == torch.float32 for parameter in dense)
    if type(optimizer) not in (optim.Adam, optim.AdamW) or not suits or sum(map(Tensor.numel, dense)) > _SMALL_MODEL:
        return []
    return [
        group
        for group in optimizer.param_groups
        if group["foreach"] is None
        and not any(group[name] for name in ("fused", "capturable", "differentiable"))
        and not any(isinstance(value, Tensor) for value in (group["lr"], *group["betas"]))
    ]
