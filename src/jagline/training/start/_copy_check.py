"""The check that a worker's copy of the job computes what the caller's own objects do."""

from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from jagline.cluster._group import Group
from jagline.cluster._status import Status
from jagline.loading import _progress
from jagline.tables._embedding import Embedding
from jagline.training._feed import Feed, Slice, Step
from jagline.training._job import Job
from jagline.training._stopwatch import Stopwatch
from jagline.training.objects._generators import OwnGenerators
from jagline.training.objects._rehearsing import rehearsing
from jagline.training.step._gradient_hooks import has_hooks
from jagline.training.step._objective import Objective
from jagline.training.step._trial import gradient_sums, trial_rows
from jagline.util._errors import JaglineError

_ROWS = 4
_MOST_WEIGHTS = 200_000_000  # of a model that is meant for a GPU; a pass on the CPU would then take minutes
_CPU = torch.device("cpu")


class Fingerprint(NamedTuple):
    loss: float
    gradients: Tensor

    def agrees_with(self, other: "Fingerprint", tolerance: float) -> bool:
        distance = (self.gradients - other.gradients).norm()
        is_apart = abs(self.loss - other.loss) > tolerance * abs(self.loss) + 1e-6
        return not (is_apart or distance > tolerance * self.gradients.norm() + 1e-7)


def fingerprint(job: Job, first_step: int, device: torch.device) -> Fingerprint | None:
    """The loss and gradients of a few rows, on the CPU. None if they cannot be had there, or need no check."""
    modules = (each for each in job.model.modules() if isinstance(each, (Embedding, nn.Embedding, nn.EmbeddingBag)))
    tables = {id(module.weight) for module in modules if not has_hooks(module.weight)}
    weights = [each for each in job.parameters().values() if id(each) not in tables]
    is_too_large = device != _CPU and sum(map(Tensor.numel, weights)) > _MOST_WEIGHTS
    if is_too_large or job.is_shipped() or job.reach().iterators("step", "data"):
        return None
    (number, rows), trained = trial_rows(job, first_step), [each for each in weights if each.requires_grad]
    epoch, rows = job.train.position(number)[0], rows[:_ROWS]
    feed = Feed(job.train, job.transform, job.seed, Group(_CPU, Status()), total_steps=job.length.after)
    with suppress(Exception), rehearsing(job.reach(with_weights=True), _CPU), torch.enable_grad():
        piece = Slice(0, len(rows), feed.batch_of(rows, number, 0))
        with _progress.at(number, epoch, job.length.after(number)):
            objective = Objective(job, _CPU, Stopwatch(), OwnGenerators())
            terms = objective(Step(number, (epoch, epoch), rows, [1], [piece]), piece)
        loss = torch.stack([term.sum.reshape(()).double() / term.count for term in terms.values()]).sum()
        gradients = torch.autograd.grad(loss, trained, allow_unused=True) if trained and loss.requires_grad else ()
        return Fingerprint(loss.item(), gradient_sums(list(gradients)))
    return None


def check_copy(job: Job, first_step: int, device: torch.device, callers: Fingerprint) -> None:
    tolerance = job.tolerance(_CPU)
    if (ours := fingerprint(job, first_step, device)) is None or callers.agrees_with(ours, tolerance):
        return
    if (again := fingerprint(job, first_step, device)) and again.agrees_with(ours, tolerance):  # and not just random
        is_loss = abs(ours.loss - callers.loss) > tolerance * abs(callers.loss)
        what = f"a loss of {ours.loss:.6g}, and yours {callers.loss:.6g}" if is_loss else "other gradients than yours"
        raise JaglineError(
            f"on the same rows, the workers' copy of the job gives {what}. Something did not reach their processes: a "
            "value that the script set in an installed library, say, or the hash() of strings, which differs in each "
            "process. Set it in a module that the model imports, or start the script itself under torchrun"
        )
