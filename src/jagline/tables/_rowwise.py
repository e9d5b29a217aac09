"""Row-wise Adagrad as a torch optimiser. Inside `fit`, the tables' kernels do the same on the touched rows alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim.adagrad import adagrad

from jagline.util._errors import JaglineError


class RowwiseAdagrad(optim.Optimizer):
    """Adagrad that keeps one number for each row of a matrix: the sum of its gradients' mean squares.

    So a table's state takes a `dim`th of the table's memory, as in TorchRec. Parameters that are no matrices get plain
    Adagrad, and so do those of a group with `rowwise=False`, which is the place for a model's dense layers. The other
    settings are those of `torch.optim.Adagrad`.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 0.01,
        *,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        rowwise: bool = True,
    ) -> None:
        settings = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        settings["initial_accumulator_value"] = initial_accumulator_value
        for name in (name for name, value in settings.items() if not value >= 0):
            raise JaglineError(f"RowwiseAdagrad's {name} must be at least 0, not {settings[name]}")
        super().__init__(params, settings | {"rowwise": rowwise})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        for group in self.param_groups:
            plain = []
            for weight in (each for each in group["params"] if each.grad is not None):
                by_row, state = group["rowwise"] and weight.ndim == 2, self.state[weight]
                if "sum" not in state:
                    first = torch.full_like(weight[:, :1] if by_row else weight, group["initial_accumulator_value"])
                    state.update(step=torch.tensor(0.0), sum=first)
                if by_row:
                    _step_rows(weight, state, group)
                else:
                    plain.append(weight)
            squares, steps = ([self.state[weight][name] for weight in plain] for name in ("sum", "step"))
            gradients = [weight.grad.to_dense() for weight in plain]
            settings = {name: group[name] for name in ("lr", "lr_decay", "weight_decay", "eps")}
            is_fused = all(each.is_cpu and each.is_contiguous() for each in (*plain, *gradients, *squares))
            adagrad(plain, gradients, squares, steps, fused=is_fused, maximize=False, **settings)
        return loss


def _step_rows(weight: Any, state: dict[str, Tensor], group: dict[str, Any]) -> None:
    gradient = weight.grad.to_dense().add(weight, alpha=group["weight_decay"])
    rate = group["lr"] / (1 + float(state["step"]) * group["lr_decay"])
    state["step"] += 1
    state["sum"] += gradient.square().mean(1, keepdim=True)
    weight.sub_(gradient.mul_(rate).div_(state["sum"].sqrt() + group["eps"]))
