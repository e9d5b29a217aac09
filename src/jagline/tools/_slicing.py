"""Does a job's objective depend on the number of slices, and why? It is seen in the first step's loss and gradient."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from jagline.training._forward import Forward


class FirstStep(NamedTuple):
    """Each is 0 if the step was skipped."""

    loss: float
    gradient_norm: float


@dataclass(frozen=True)
class InEvaluationMode:
    """A `forward` with no dropout and no batch statistics."""

    forward: Forward

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        return self.forward(model.eval(), batch)


def dependence_on_slices(
    model: nn.Module, first_step: Callable[..., FirstStep], slices: int, tolerance: float
) -> str | None:
    """An explanation if the first step differs between one slice and `slices`, and otherwise None.

    `first_step(slices, seed=0, evaluating=False)` takes that step on a fresh copy of the job.
    """

    def agree(first: FirstStep, second: FirstStep) -> bool:
        return all(math.isclose(one, other, rel_tol=tolerance) for one, other in zip(first, second, strict=True))

    whole, cut = first_step(1), first_step(slices)
    if agree(whole, cut):
        return None
    losses = f"{whole.loss:.6g} with 1, and {cut.loss:.6g} with {slices}"
    found = f"the objective depends on the slices: the first loss is {losses}. "
    whole = first_step(1, evaluating=True)
    if agree(whole, first_step(slices, evaluating=True)):
        norms = [name for name, module in model.named_modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
        if norms:
            return found + f"BatchNorm ({norms[0]}) takes its statistics from each slice, so keep their number"
        return found + "Dropout, or other noise in training, is drawn for each slice. That is like another seed"
    if not agree(whole, first_step(1, seed=1, evaluating=True)):
        return found + (
            "The data set, the transform or the model draws random numbers for each slice, which is like another seed; "
            "switch that off to check for other causes"
        )
    return found + (
        "The loss or the model compares the rows of a slice, as in-batch negatives do: wrap such a loss in "
        "jl.WholeBatch. Or the loss is a mean over another count than the rows, or over padding: return a jl.Loss"
    )
