"""`optimizer.step()`, without the part that only hooks and profilers need."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import optim
from torch.optim import optimizer as base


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
