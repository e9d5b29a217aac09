"""The forward pass of one slice: from its batch to its loss terms."""

import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from jagline.cluster._status import Activity
from jagline.loading._batches import Batch, to_device
from jagline.loading._gather import StoreSource
from jagline.loading._progress import Stream, derive_seed, seed_globals
from jagline.loading._staging import StagedBatch
from jagline.training._feed import Feed, Slice, Step
from jagline.training._job import Job
from jagline.training._losses import Forward, Loss, LossReader, add_hint, autocast, collecting_logs, logged_terms
from jagline.util._durations import Stopwatch
from jagline.util._errors import JaglineError
from jagline.util._messages import say


class Objective:
    """Seeds a slice, and runs the model and the loss on it. The result maps each term's name to a sum and a count."""

    def __init__(self, job: Job, feed: Feed) -> None:
        self.job, self.device, self.stopwatch, self._generators = job, feed.group.device, Stopwatch(), feed.generators
        self.loss = job.loss_reader()
        self.seed: Callable[[Step, Slice], None] = self.seed_globals

    def __call__(self, step: Step, piece: Slice) -> dict[str, Loss]:
        if piece.batch is None:
            return {}
        batch = self.batch_of(piece)
        result, logged = self._run(step, piece, batch, model_and_loss, self.job.model, self.job.forward, self.loss)
        return self.loss.terms(result, batch, piece.rows, None if step.is_one_slice else len(step.rows)) | logged

    def output_of(self, step: Step, piece: Slice) -> tuple[Any, dict[str, Loss]]:
        """Run the model without the loss. Returns its output and the values that it logged."""
        return self._run(step, piece, self.batch_of(piece), model_alone, self.job.model, self.job.forward)

    def loss_of(self, step: Step, whole: Slice, output: Any) -> dict[str, Loss]:
        """Run the loss on outputs that were computed already."""
        result, logged = self._run(step, whole, whole.batch, self.loss.call, output)
        return self.loss.terms(result, whole.batch, whole.rows) | logged

    def batch_of(self, piece: Slice) -> Any:
        return to_device(piece.batch, self.device)

    def seed_of(self, step: Step, piece: Slice) -> int:
        return derive_seed(self.job.seed, Stream.MODEL, step.number, piece.number)

    @contextmanager
    def seeding_with(self, function: Callable[[Step, Slice], None]) -> Iterator[None]:
        """In the block, `function` is called before each forward pass, in place of seeding the generators."""
        usual, self.seed = self.seed, function
        try:
            yield
        finally:
            self.seed = usual

    def _run(
        self, step: Step, piece: Slice, batch: Any, function: Callable[..., Any], *arguments: Any
    ) -> tuple[Any, dict[str, Loss]]:
        self.seed(step, piece)
        try:
            with collecting_logs() as logged, autocast(self.job.precision, self.device):
                result = self._call(step, piece, function, *arguments, batch)
        except Exception as error:
            add_hint(error, self.job.forward, batch)
            raise
        self.stopwatch.lap("forward")
        return result, logged_terms(logged, piece.rows, self.device)

    def _call(self, step: Step, piece: Slice, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    def seed_globals(self, step: Step, piece: Slice) -> None:
        seed_globals(seed := self.seed_of(step, piece), self.device)
        self._generators.seed(seed)


def model_and_loss(model: nn.Module, forward: Forward, loss: LossReader, batch: Batch) -> Any:
    return loss.call(forward(model, batch), batch)


def model_alone(model: nn.Module, forward: Forward, batch: Batch) -> Any:
    return forward(model, batch)


# --- The objective under torch.compile.

_SAMPLED_ROWS = 4096


def objective_for(job: Job, feed: Feed, *, reads_graph: bool, may_pad: bool) -> Objective:
    fixed = job.compile and has_fixed_shapes(job)
    if job.compile and (fixed or may_pad or not job.exact) and not reads_graph:
        return _CompiledObjective(job, feed, fixed_shapes=fixed)
    if job.compile and feed.group.rank == 0:
        say(
            "the model is not compiled, since that would hide what its loss is a mean of; return a jl.Loss"
            if reads_graph
            else "the model is not compiled, since the job is exact and the shapes of its batches may vary: "
            "torch.compile would choose its kernels by the shapes that each worker happened to see first"
        )
    return Objective(job, feed)


class _CompiledObjective(Objective):
    """The model and the loss are compiled together, and the model itself is left as it is."""

    def __init__(self, job: Job, feed: Feed, *, fixed_shapes: bool) -> None:
        super().__init__(job, feed)
        self._status, self._is_first = feed.group.status, True
        size = job.train.fixed_rows
        self._usual_rows = None if size is None else min(size, len(job.train.source))
        self._for_padded = _compiled_copies(dynamic=False)
        self._for_others = _compiled_copies(dynamic=False if fixed_shapes else None)
        if job.exact and not fixed_shapes:
            self._for_others = {}

    def _call(self, step: Step, piece: Slice, function: Callable[..., Any], *arguments: Any) -> Any:
        staged = piece.batch if isinstance(piece.batch, StagedBatch) else None
        compiled = self._for_padded if staged and staged.layout.capacities else self._for_others
        is_short = self._usual_rows not in (None, len(step.rows))  # an epoch's last batch is not worth compiling for
        if is_short or (staged and staged.is_outlier) or function not in compiled:
            return function(*arguments)
        if self._is_first:
            self._is_first = False
            self._status.tick(Activity.NO_TIMEOUT)  # lasts through the backward pass, which compiles too
        try:
            return compiled[function](*arguments)
        except (torch._dynamo.exc.BackendCompilerFailed, torch._dynamo.exc.InternalTorchDynamoError) as error:
            cause = "\n".join(str(error).splitlines()[:2])
            raise JaglineError(f"torch.compile failed; pass compile=False (--no-compile). It says: {cause}") from error


def _compiled_copies(*, dynamic: bool | None) -> dict[Callable[..., Any], Callable[..., Any]]:
    """torch keeps compiled code with a function's code object, up to a limit, so each job compiles a copy."""
    return {
        function: torch.compile(types.FunctionType(function.__code__.replace(), globals()), dynamic=dynamic)
        for function in (model_and_loss, model_alone)
    }


def has_fixed_shapes(job: Job) -> bool:
    """Whether all full batches are sure to be alike. Every worker gives the same answer."""
    source = job.train.source
    if job.transform is not None or job.train.fixed_rows is None:
        return False
    if not isinstance(source, StoreSource):
        return bool(source.columns) and not any(column.depth for column in source.columns)
    rows = np.linspace(0, len(source) - 1, min(len(source), _SAMPLED_ROWS)).astype(np.int64)
    return all(
        column.depth == 1 and (source.lengths(column.name, rows) * len(source) == source.entries()[column.name]).all()
        for column in source.columns
        if column.depth
    )
