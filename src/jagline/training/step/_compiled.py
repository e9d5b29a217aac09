"""The objective under torch.compile."""

import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from jagline.cluster._group import Group
from jagline.cluster._status import Activity
from jagline.loading._gather import StoreSource
from jagline.training._feed import Step
from jagline.training._job import Job
from jagline.training._stopwatch import Stopwatch
from jagline.training.objects._generators import OwnGenerators
from jagline.training.step._objective import Objective, model_alone, model_and_loss
from jagline.util._errors import JaglineError
from jagline.util._messages import say

_SAMPLED_ROWS = 4096


def objective_for(
    job: Job, group: Group, watch: Stopwatch, generators: OwnGenerators, *, reads_graph: bool
) -> Objective:
    fixed = job.compile and _has_fixed_shapes(job)
    if job.compile and (fixed or not job.exact) and not reads_graph:
        return _CompiledObjective(job, group, watch, generators, fixed_shapes=fixed)
    if job.compile and group.rank == 0:
        say(
            "the model is not compiled, since that would hide what its loss is a mean of; return a jl.Loss"
            if reads_graph
            else "the model is not compiled, since the job is exact and the shapes of its batches may vary: "
            "torch.compile would choose its kernels by the shapes that each worker happened to see first"
        )
    return Objective(job, group.device, watch, generators)


class _CompiledObjective(Objective):
    """The model and the loss are compiled together, and the model itself is left as it is."""

    def __init__(
        self, job: Job, group: Group, watch: Stopwatch, generators: OwnGenerators, *, fixed_shapes: bool
    ) -> None:
        super().__init__(job, group.device, watch, generators)
        self._status, self._is_first = group.status, True
        size = job.train.batch_size
        self._usual_rows = None if size is None else min(size, len(job.train.source))
        # torch keeps compiled code with a function's code object, up to a limit, so each job compiles a copy.
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {
            function: torch.compile(
                types.FunctionType(function.__code__.replace(), globals()), dynamic=False if fixed_shapes else None
            )
            for function in (model_and_loss, model_alone)
        }

    def _call(self, step: Step, function: Callable[..., Any], *arguments: Any) -> Any:
        is_short = self._usual_rows not in (None, len(step.rows))  # an epoch's last batch is not worth compiling for
        if is_short or function not in self._compiled:
            return function(*arguments)
        if self._is_first:
            self._is_first = False
            self._status.tick(Activity.NO_TIMEOUT)  # until the backward pass, which compiles too, is over
        try:
            return self._compiled[function](*arguments)
        except (torch._dynamo.exc.BackendCompilerFailed, torch._dynamo.exc.InternalTorchDynamoError) as error:
            cause = "\n".join(str(error).splitlines()[:2])
            raise JaglineError(f"torch.compile failed; pass compile=False (--no-compile). It says: {cause}") from error


def _has_fixed_shapes(job: Job) -> bool:
    """Whether all full batches are sure to be alike. Every worker gives the same answer."""
    source = job.train.source
    if job.transform is not None or job.train.batch_size is None:
        return False
    if not isinstance(source, StoreSource):
        return bool(source.columns) and not any(column.depth for column in source.columns)
    rows = np.linspace(0, len(source) - 1, min(len(source), _SAMPLED_ROWS)).astype(np.int64)
    return all(
        column.depth == 1 and (source.lengths(column.name, rows) * len(source) == source.entries()[column.name]).all()
        for column in source.columns
        if column.depth
    )
