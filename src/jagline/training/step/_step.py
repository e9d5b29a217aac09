"""One training step: this worker's slices forward and backward, one exchange, then the same update on every worker.

Losses, counts, the norm and the decision to skip are `Number`s: floats on a CPU, and tensors on a GPU, where the host
only queues the step and reads its outcome later.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from jagline._numbers import Number
from jagline.training._feed import Slice, Step
from jagline.training.step._gradients import Contribution, GradientSum
from jagline.training.step._losses import Loss
from jagline.training.step._results import Outcome

if TYPE_CHECKING:
    from jagline.training._state import TrainState


def train_step(state: "TrainState", step: Step) -> Outcome:
    state.buffers.begin()
    totals = state.sum_gradients(step)  # `run_slices`, then `GradientSum.reduce` over all workers
    return state.updater.apply(totals, step)  # the norm, clipping, the decision to skip, and the optimiser


def run_slices(
    objective: Callable[[Step, Slice], dict[str, Loss]],
    gradients: GradientSum,
    step: Step,
    counts: dict[str, Number] | None = None,
) -> Contribution:
    """This worker's part of the step. `counts` are each loss term's over all slices, if they are known already."""
    gradients.begin(step, counts)
    for piece in step.slices:
        terms = objective(step, piece)
        gradients.accumulate(terms, piece)
    return gradients.finish()
