"""Setting a process up for a job, and leaving the caller's state as it was afterwards."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import torch

from jagline._memory import reuse_freed_memory
from jagline.cluster._group import Group
from jagline.training._job import Job
from jagline.training._randomness import keeping_globals
from jagline.training._resume import Start
from jagline.training._split import SplitTables
from jagline.training._weights import load_tensors


@dataclass(frozen=True)
class Workplace:
    job: Job
    group: Group  # the workers, without the servers
    split: SplitTables
    rates: list[float | None]  # as the optimiser was given

    def set_rates(self, step: int | None) -> None:
        """To the schedule's at a step, or for None back to the first ones."""
        if self.job.schedule is not None:
            factor = 1.0 if step is None else float(self.job.schedule(step, self.job.total_steps))
            for group, rate in zip(self.job.optimizer.param_groups, self.rates, strict=True):
                group["lr"] = rate and rate * factor


@contextmanager
def workplace(job: Job, start: Start, everyone: Group) -> Iterator[Workplace | None]:
    """Put the job on its device, at its checkpoint. A server gets None, and serves as it leaves the block."""
    with ExitStack() as cleanup:
        split = cleanup.enter_context(closing(SplitTables(job.model, job.optimizer, everyone, job.servers)))
        group = everyone.first(everyone.size - job.servers) if split.tables else everyone
        rates = [settings.get("lr") for settings in job.optimizer.param_groups]
        place = None if group is None else Workplace(job, group, split, rates)
        if place is not None:
            _set_up(place, start, cleanup)
        yield place
        split.finish()


def _set_up(place: Workplace, start: Start, cleanup: ExitStack) -> None:
    job, device, split = place.job, place.group.device, place.split
    reuse_freed_memory()
    cleanup.callback(place.set_rates, None)
    cleanup.enter_context(keeping_globals(device))
    cleanup.enter_context(torch.enable_grad())
    if device.type == "cuda":
        cleanup.enter_context(torch.cuda.device(device))
    if job.exact:
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # the thread count changes how sums are cut, and so their last bits
    job.move_to(device)
    if start.checkpoint is not None:
        start.checkpoint.restore(job.model, job.optimizer, split)
    else:
        split.start(start.weights, list(load_tensors(start.weights)) if start.weights else [])
    split.settle()
    if not job.model.training:  # otherwise parts that the user put in evaluation mode stay so
        job.model.train()
