"""The checks before the first step: do slices give the whole batch's update, and is a worker's copy the user's job?

A few rows are run as one batch, as a plain loop would, and then as two uneven slices by each method in turn. Each
worker does this alone, with the real parts of the step. Noise and BatchNorm are switched off, and every change is
undone.
"""

import math
import random
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from jagline.cluster._group import Group
from jagline.cluster._status import Status
from jagline.loading._batches import join
from jagline.runs._weights import saved_name
from jagline.tables._embedding import embedding_modules
from jagline.tables._tables import Tables
from jagline.training._feed import Feed, Slice, Step, digest_of
from jagline.training._job import Job
from jagline.training._losses import LossTotals, WholeBatch, add_totals, mean_losses, without_logged
from jagline.training.objects._reach import Reach
from jagline.training.objects._watch import (
    GENERATORS,
    SMALL,
    UserGenerators,
    Watch,
    WithoutNoise,
    dry_run,
    generator_state,
    undoing_changes,
    without_batch_statistics,
)
from jagline.training.step._dense import DenseSum
from jagline.training.step._gradients import GradientSum, has_hooks, run_slices, with_gradient_hooks
from jagline.training.step._model_state import Attributes, Buffers, Method, Slicing
from jagline.training.step._objective import Objective
from jagline.training.step._step import gradient_sum
from jagline.training.step._whole_batch import join_outputs
from jagline.util._errors import JaglineError
from jagline.util._messages import say

_LEAST_ROWS, _MOST_ROWS = 5, 64
_MOST_GATHERED = 1 << 28  # bytes of a step's outputs; with more, a loss for each slice is preferred
_LOSS_ROWS, _LOSS_STEPS, _LOSS_SECONDS = 1024, 32, 5.0  # the most that is spent on checking the loss alone
_MOST_PERTURBED = 1 << 20  # numbers in a weight
_ONE_SLICE = "Or keep each step whole, with workers=1 and slices=1"
_COPY_ROWS = 4
_MOST_ON_A_CPU = 200_000_000  # weights; above this, a GPU model's pass on the CPU would take minutes
_CPU = torch.device("cpu")
_NO_SLICE = Slice(0, 0, None)


class Pass(NamedTuple):
    """What one forward and backward pass gave."""

    loss: float
    gradients: Tensor  # two sums for each parameter

    def agrees_with(self, other: "Pass", tolerance: float) -> bool:
        losses_agree = abs(self.loss - other.loss) <= tolerance * abs(self.loss) + 1e-6
        return losses_agree and _distance(self.gradients, other.gradients) <= tolerance * self.gradients.norm() + 1e-7


class _CheckResult(NamedTuple):
    passes: list[Pass]  # a second pass runs if the first changed a value, to show the effect
    values: dict[str, Tensor]  # the numbers in each value that was changed, by name
    running: list[str]  # the values that the second pass changed again
    counting: list[str]  # the running values that changed by the same amount both times
    written: list[str]  # the tensors that were changed in place
    draws: set[Any]  # the random draws of each slice that could not be made constant
    objective: Objective


def choose_slicing(job: Job, feed: Feed, tables: Tables, first_step: int) -> Slicing:
    """How to cut the job's steps, or an error that says why no way gives the plain loop's update."""
    methods: list[Method] = ["whole"] if isinstance(job.loss, WholeBatch) else ["slices", "whole"]
    for holder, key, _ in job.reach().iterators("step"):
        raise JaglineError(
            f"{holder.name_of(key)} is an iterator, which every slice would move on; use jl.progress(). {_ONE_SLICE}"
        )
    if job.is_builtin_recipe():
        return Slicing(methods[:1])
    with warnings.catch_warnings(action="ignore"):  # a method that does not suit may give the loss odd shapes
        return _SlicingCheck(job, feed, tables, first_step).choose(methods)


def _rows_to_check(job: Job, first_step: int) -> tuple[int, np.ndarray]:
    """The largest of the next few steps, and its rows."""
    numbers = islice(job.length.numbers(min(first_step, job.length.after(first_step) - 1)), 8)
    return max(((number, job.train.rows(*job.train.position(number))) for number in numbers), key=lambda s: len(s[1]))


class _Draws:
    """Records the random numbers that each slice draws.

    All slices of the check get the same seed. So if each draws what the whole batch draws, such as one coin for layer
    dropout, they get the same numbers and can still be compared.
    """

    def __init__(self, noise: WithoutNoise, generators: UserGenerators) -> None:
        self._noise, self._generators = noise, generators
        self._seeded: Any = None
        self.found: set[Any] = set()

    def next(self, seed: Callable[[], None]) -> None:
        """Note what was drawn since the last call, and seed the generators again."""
        if self._seeded is not None and ((now := self._states()) != self._seeded or self._noise.draws):
            self.found.add((now, *self._noise.draws))
        self._noise.restart()
        seed()
        self._seeded = self._states()

    def _states(self) -> tuple[int, ...]:
        return hash(random.getstate()), hash(generator_state(np.random.mtrand._rand)), *self._generators.states()


class _SlicingCheck:
    def __init__(self, job: Job, feed: Feed, tables: Tables, first_step: int) -> None:
        self._job, self._feed, self._tables, self._reach = job, feed, tables, job.reach(with_weights=True)
        self._number, rows = _rows_to_check(job, first_step)
        self._step_rows = rows
        self._tried = rows if job.train.groups is None else job.train.groups.few_rows().astype(np.int64)
        self._rows = self._tried[: min(max(len(rows) // int(job.slices or 1), _LEAST_ROWS), _MOST_ROWS)]
        self._group = Group(feed.group.device, Status())
        self._tolerance = job.tolerance(self._group.device)
        in_tables = {id(table.weight) for table in tables.all}
        self._weights = {
            f"model.{saved_name(name)}": each
            for name, each in job.model.named_parameters()
            if id(each) not in in_tables and each.is_floating_point() and each.numel() <= _MOST_PERTURBED
        }
        self._perturbed = {name for name, each in self._weights.items() if not each.any()}

    def choose(self, methods: list[Method]) -> Slicing:
        try:
            whole_step, cut_step, are_same_rows = self._steps()
            whole = self._run(whole_step, Slicing(["slices"]))
            if moved := (self._weights.keys() & whole.written) - self._perturbed:
                self._perturbed |= moved
                whole = self._run(whole_step, Slicing(["slices"]))
        except Exception:  # such as out of memory; a real mistake shows again in the first step
            return Slicing(methods[:1])
        unchecked = Slicing(methods[:1], whole.running, whole.counting)
        if self._job.slices == 1:
            return unchecked
        reader = whole.objective.loss
        is_large = reader.output_bytes * len(self._step_rows) / len(self._rows) > _MOST_GATHERED
        if reader.has_scalar and len(methods) > 1:
            # The loss of all outputs is right whatever later batches hold, while a slice's count has to be read.
            methods = methods if is_large else methods[::-1]
        elif len(methods) > 1 and not (reader.is_stock or is_large or whole.draws):
            methods = self._methods_by_the_loss(is_stateful=bool(whole.values))
        if len(self._rows) < 4:
            return unchecked._replace(methods=methods if reader.has_scalar else methods[:1])
        self._refuse_large_writes(whole)
        found: dict[Method, tuple[Slicing, str | None, bool]] = {}
        for method in methods:  # "whole" needs a second method behind it, for steps whose outputs cannot be joined
            found[method] = self._try(method, cut_step, whole, are_same_rows=are_same_rows)
            if method == "slices" and found[method][1] is None:
                break
        suiting = [slicing for slicing, fault, _ in found.values() if fault is None]
        if not suiting and not self._agree(whole.passes[0], self._run(whole_step, Slicing(["slices"])).passes[0]):
            return unchecked._replace(methods=methods)  # the job is not repeatable; `verify` says why
        if not suiting and (suiting := [slicing for slicing, _, is_sure in found.values() if not is_sure]):
            say(
                "the job draws random numbers for each row, or rejects rows, so fit cannot check that slices give the "
                "whole batch's update. They do unless a row's output depends on other rows, or on its padding"
            )
        if not suiting:
            faults = dict.fromkeys(str(found[method][1]) for method in sorted(found))
            reasons = ". With the outputs of all slices, ".join(faults)
            raise JaglineError(
                f"a step cannot be cut into slices, and so cannot be shared by workers: {reasons}. {_ONE_SLICE}"
            )
        chosen = [slicing.methods[0] for slicing in suiting]
        return suiting[0]._replace(methods=chosen, reads_graph=reader.has_scalar and chosen[0] == "slices")

    def _methods_by_the_loss(self, *, is_stateful: bool) -> list[Method]:
        """The methods to try, after comparing the loss of two slices' outputs, apart and together, in many steps.

        A loss may compare rows only for rare labels, as Cox's does for events, and the few rows may have none.
        """
        job, objective, seen = self._job, Objective(self._job, self._feed), 0
        deadline, is_zero = time.monotonic() + _LOSS_SECONDS, dict[str, bool]()
        undoing = dry_run(self._reach, self._group.device)
        with suppress(Exception), undoing, without_batch_statistics(self._reach), WithoutNoise(), torch.no_grad():
            for number in islice(job.length.numbers(self._number), _LOSS_STEPS):
                parts = list(self._feed.all_slices(number, int(job.slices or 1)).values())[:2]
                with job.at_step(number):
                    apart, together = self._losses_apart_and_together(objective, number, parts)
                for name, mean in together.items():
                    if abs(mean - apart.get(name, 0.0)) > self._tolerance * abs(mean) + 1e-6:
                        return ["whole", "slices"] if is_stateful else ["whole"]  # state may be the cause
                    is_zero[name] = is_zero.get(name, True) and not mean
                self._feed.group.status.tick()
                if (seen := seen + sum(map(len, parts))) >= _LOSS_ROWS or time.monotonic() > deadline:
                    break
        return ["whole", "slices"] if any(is_zero.values()) else ["slices", "whole"]  # a term of 0 has shown nothing

    def _losses_apart_and_together(
        self, objective: Objective, number: int, parts: list[np.ndarray]
    ) -> list[dict[str, float]]:
        batches = [self._feed.batch_of(rows, number, index) for index, rows in enumerate(parts)]
        step = self._feed.trial_step(number, parts, batches)
        pieces = [piece for piece in step.slices if piece.batch is not None]
        outputs = {piece.number: (piece.rows, objective.output_of(step, piece.copy())[0]) for piece in pieces}
        pieces = [piece._replace(batch=objective.batch_of(piece)) for piece in pieces]
        whole = Slice(0, sum(piece.rows for piece in pieces), join([piece.batch for piece in pieces]))
        apart: LossTotals = {}
        together = objective.loss_of(step, whole, join_outputs(outputs))
        for piece in pieces:
            add_totals(apart, objective.loss_of(step, piece, outputs[piece.number][1]))
        return [
            {name: float(total / count) if count else 0.0 for name, (total, count) in without_logged(terms).items()}
            for terms in (apart, dict[str, Any](together))
        ]

    def _try(
        self, method: Method, step: Step, whole: _CheckResult, *, are_same_rows: bool
    ) -> tuple[Slicing, str | None, bool]:
        """Try one method. Returns the slicing, its mismatch if any, and whether randomness is ruled out."""
        slicing = Slicing([method], whole.running, whole.counting)
        try:
            cut = self._run(step, slicing)
            if differing := self._differing_values(whole, cut):
                slicing = slicing._replace(added=differing)
                cut = self._run(step, slicing)
        except Exception as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            remedy = ". Let the model return what the loss needs with a row for each row" if method == "whole" else ""
            return slicing, reason + remedy, True
        is_sure = are_same_rows and cut.draws <= whole.draws and math.isfinite(whole.passes[0].loss)
        return slicing, self._describe_mismatch(whole, cut), is_sure

    def _describe_mismatch(self, whole: _CheckResult, cut: _CheckResult) -> str | None:
        agree, weights = self._agree(whole.passes[0], cut.passes[0]), sorted(self._weights.keys() & whole.written)
        if not (agree or weights):
            ours, theirs = whole.passes[0].loss, cut.passes[0].loss
            losses = f"the loss is {ours:.6g} in one batch and {theirs:.6g} in two slices"
            what = losses if abs(ours - theirs) > self._tolerance * abs(ours) else "two slices give another gradient"
            return (
                f"on {len(self._rows)} rows, {what}. A row's output depends on the other rows of its batch or on its "
                "padding, or the model reduces over rows itself. Mask the padding, and do what spans rows in the "
                "loss, which can be given the outputs of the whole batch"
            )
        names = self._differing_values(whole, cut) if agree else weights
        if not names and not all(map(self._agree, whole.passes, cut.passes)):
            names = list(whole.values or cut.values) or ["the model's state"]
        if names:
            return (
                f"{', '.join(names[:3])} changes in the forward pass, and the slices' changes do not add up to the "
                "whole batch's. Change it in a hook or in a jl.WholeBatch loss, or use jl.progress()"
            )
        return None

    def _agree(self, whole: Pass, cut: Pass) -> bool:
        return whole.agrees_with(cut, self._tolerance)

    def _differing_values(self, whole: _CheckResult, cut: _CheckResult) -> list[str]:
        """The saved tensors and running values that differ. Other values matter only if they change a later loss."""
        saved = {f"model.{saved_name(name)}" for name in self._job.model.state_dict()}
        starts, found = _numbers_by_name(self._reach), []
        for name in whole.values | cut.values:
            if name in saved or name in whole.running:
                start = starts(name)
                ours, theirs = (result.values.get(name, start) for result in (whole, cut))
                change = 0.0 if name in self._weights else min(_distance(ours, start), float(ours.norm()))
                if not _distance(ours, theirs) <= 10 * self._tolerance * change + 1e-5 * float(ours.norm()):
                    found.append(name)
        return found

    def _steps(self) -> tuple[Step, Step, bool]:
        """The same rows as one slice and as two, and whether both are sure to hold the same values."""
        size, cut = len(self._rows), max(2, len(self._rows) // 3)
        for start in range(0, min(len(self._tried) - size + 1, 8 * size), size):  # a transform may reject some
            rows = self._tried[start : start + size]
            if (groups := self._job.train.groups) is not None:
                cut = groups.cuts_near(rows, [0, max(3, size // 3), size])[1]
            parts = [part for part in (rows[:cut], rows[cut:]) if len(part)]
            with undoing_changes(self._reach):
                whole, again = (self._feed.batch_of(rows, self._number, seed) for seed in (0, 1))
                batches = [self._feed.batch_of(part, self._number, 0) for part in parts]
            if is_kept := all(each is not None for each in (whole, *batches)):
                break
        are_same_rows = is_kept and digest_of(whole) == digest_of(again)
        if is_kept and not are_same_rows:  # the data is augmented at random
            with suppress(JaglineError, TypeError, RuntimeError):
                whole, are_same_rows = join(batches), True
        step_of = partial(self._feed.trial_step, self._number)
        return step_of([rows], [whole]), step_of(parts, batches), are_same_rows

    def _run(self, step: Step, slicing: Slicing) -> _CheckResult:
        job, reach, device = self._job, self._reach, self._group.device
        objective, position = Objective(job, self._feed), job.at_step(step.number)
        passes: list[Pass] = []
        values: list[dict[str, Tensor]] = []
        with dry_run(reach, device) as written, without_batch_statistics(reach), WithoutNoise() as noise, position:
            self._perturb_weights()
            watch, run = Watch(reach.with_role("step")), self._pass_function(objective, slicing)
            draws = _Draws(noise, self._feed.generators)
            with objective.seeding_with(lambda _, piece: draws.next(partial(objective.seed_globals, step, _NO_SLICE))):
                while len(passes) < (2 if passes and watch.changes() else 1):
                    passes.append(run(step.copy()))
                    changes = (change for change in watch.changes() if not change.grew)
                    values.append({each.name: found for each in changes if (found := _numbers(each.value)) is not None})
                draws.next(lambda: None)
        running = [name for name, last in values[-1].items() if _distance(last, values[0].get(name, last)) > 0]
        starts = _numbers_by_name(reach)
        counting = [name for name in running if _is_a_count(starts(name), values[0].get(name), values[-1][name])]
        changed = values[-1] | {name: _numbers(tensor) for name, tensor in written.items()}
        return _CheckResult(passes, changed, running, counting, list(written), draws.found, objective)

    def _perturb_weights(self) -> None:
        """First values can hide effects: a gate that starts at 0, or a copy that starts equal."""
        for name in self._perturbed:
            weight = self._weights[name].data
            weight += torch.arange(1, weight.numel() + 1, device=weight.device).sin().view(weight.shape) * 0.05

    def _pass_function(self, objective: Objective, slicing: Slicing) -> Callable[[Step], Pass]:
        """A function that runs the real gradient sum in this process alone, and discards the tables' gradients."""
        job, group, device = self._job, self._group, self._group.device
        in_tables = {id(table.weight) for table in self._tables.all}
        trained = [each for each in job.parameters().values() if each.requires_grad and id(each) not in in_tables]
        no_tables, dense = Tables(nn.Module(), job.optimizer, group, 0, exact=False), DenseSum(trained)
        buffers = Buffers(job.model, device, slicing.added)
        attributes = Attributes(job.reach(), device, slicing)
        gradients = GradientSum(dense, no_tables, buffers, attributes, group, objective.stopwatch)
        summed = gradient_sum(slicing, objective, gradients, partial(run_slices, objective, gradients))
        summed = with_gradient_hooks(summed, list(filter(has_hooks, trained)))

        def run(step: Step) -> Pass:
            try:
                buffers.begin()
                totals = summed(step)
                buffers.commit(totals.buffers)
                losses = {name: (float(total), float(count)) for name, (total, count) in totals.losses.items()}
                sums = _gradient_sums([each.grad for each in trained]) * float(totals.scale)
                return Pass(mean_losses(losses).get("loss", 0.0), sums)
            finally:
                dense.close()
                self._tables.discard_gradients()

        return run

    def _refuse_large_writes(self, whole: _CheckResult) -> None:
        """Raise if the forward pass writes to a large tensor that is no buffer, since workers would not exchange it."""
        known = {id(tensor) for tensor in self._job.model.state_dict(keep_vars=True).values()}
        for holder in self._reach.with_role("step") if self._feed.group.size > 1 else ():
            for key, value in holder.items().items():
                is_large = isinstance(value, Tensor) and value.numel() > SMALL and not isinstance(value, nn.Parameter)
                if is_large and holder.name_of(key) in whole.written and id(value) not in known:
                    raise JaglineError(
                        f"{holder.name_of(key)} is changed in place in the forward pass, so each worker would have "
                        "another one; make it a buffer of the model, with register_buffer"
                    )


def refuse_counting_data(job: Job, feed: Feed, first_step: int) -> None:
    """Raise if a batch depends on the batches before it, which each worker or loader process would count anew."""
    reach = job.reach()
    if not reach.with_role("data"):
        return
    number, rows = _rows_to_check(job, first_step)
    rows = rows[:_LEAST_ROWS]
    with undoing_changes(reach):
        watch = Watch(reach.with_role("data"))
        first = digest_of(feed.batch_of(rows, number, 0))
        changes = [each for each in watch.changes() if not isinstance(each.value, GENERATORS)]
        names = [each.name for each in changes if not reach.is_log(each.holder, each.key)]
        if not names or digest_of(feed.batch_of(rows, number, 0)) == first:
            return
    with undoing_changes(reach):
        # Otherwise the cause is the clock or an unseeded generator.
        if digest_of(feed.batch_of(rows, number, 0)) == first:
            raise JaglineError(
                f"{names[0]} changes as batches are made, and changes the batches that follow, so slices, workers and "
                "loader processes would each count in their own way. Use jl.progress() in its place"
            )


def first_pass(job: Job, first_step: int, device: torch.device) -> Pass | None:
    """The loss and gradients of a few rows, on the CPU. None if they cannot be computed there, or need no check."""
    tables = {id(module.weight) for module in embedding_modules(job.model).values() if not has_hooks(module.weight)}
    weights = [each for each in job.parameters().values() if id(each) not in tables]
    is_too_large = device != _CPU and sum(map(Tensor.numel, weights)) > _MOST_ON_A_CPU
    if is_too_large or job.is_builtin_recipe() or job.reach().iterators("step", "data"):
        return None
    (number, rows), trained = _rows_to_check(job, first_step), [each for each in weights if each.requires_grad]
    feed = Feed(job.train, job.transform, job.seed, Group(_CPU, Status()), total_steps=job.length.after)
    with suppress(Exception), dry_run(job.reach(with_weights=True), _CPU), torch.enable_grad(), job.at_step(number):
        step = feed.trial_step(number, [rows[:_COPY_ROWS]], [feed.batch_of(rows[:_COPY_ROWS], number, 0)])
        terms = Objective(job, feed)(step, step.slices[0])
        loss = torch.stack([term.sum.reshape(()).double() / term.count for term in terms.values()]).sum()
        gradients = torch.autograd.grad(loss, trained, allow_unused=True) if trained and loss.requires_grad else ()
        found = Pass(loss.item(), _gradient_sums(list(gradients)))
        return found if found.agrees_with(found, 0) else None  # NaN shows nothing
    return None


def check_copy(job: Job, first_step: int, device: torch.device, callers: Pass) -> None:
    """Raise if this worker's `first_pass` differs from the caller's, which means that pickling lost something."""
    tolerance = job.tolerance(_CPU)
    if (ours := first_pass(job, first_step, device)) is None or callers.agrees_with(ours, tolerance):
        return
    if (again := first_pass(job, first_step, device)) and again.agrees_with(ours, tolerance):  # or it is just random
        is_loss = abs(ours.loss - callers.loss) > tolerance * abs(callers.loss)
        what = f"a loss of {ours.loss:.6g}, and yours {callers.loss:.6g}" if is_loss else "other gradients than yours"
        raise JaglineError(
            f"on the same rows, the workers' copy of the job gives {what}. Something did not reach their processes: a "
            "value that the script set in an installed library, say, or the hash() of strings, which differs in each "
            "process. Set it in a module that the model imports, or start the script itself under torchrun"
        )


def _gradient_sums(gradients: list[Tensor | None]) -> Tensor:
    """For each gradient, its norm and one projection of like size, so that no copy of it has to be kept."""
    sums = [torch.zeros(2, dtype=torch.float64, device="cpu")]
    for gradient in gradients:
        flat = torch.zeros(1) if gradient is None else gradient.detach().to_dense().flatten()
        flat = torch.view_as_real(flat).flatten() if flat.is_complex() else flat.float()
        sample = flat[:: len(flat) // SMALL | 1]
        signs = torch.arange(len(sample), device=flat.device, dtype=flat.dtype).mul(1.7).sin()
        sums.append(torch.stack([flat.norm(), sample @ signs]).cpu().double())
    return torch.cat(sums)


def _numbers(value: Any) -> Any:
    """A number, an array or a list of these as a flat tensor. None for anything else."""
    if isinstance(value, (list, tuple)) and value:
        parts = list(map(_numbers, value))
        return None if any(part is None for part in parts) else torch.cat(parts)
    if isinstance(value, (int, float, np.number, np.ndarray, Tensor)):
        with suppress(TypeError, RuntimeError):
            return torch.as_tensor(value, dtype=torch.float64).detach().flatten().cpu().nan_to_num(0, 0, 0)
    return None


def _is_a_count(start: Tensor, first: Tensor | None, second: Tensor) -> bool:
    if first is None or not start.shape == first.shape == second.shape:
        return False
    return _distance(second - first, first - start) <= 1e-4 * _distance(first, start)


def _numbers_by_name(reach: Reach) -> Any:
    values = reach.named_values()
    return lambda name: found if (found := _numbers(values.get(name))) is not None else torch.zeros(1, device="cpu")


def _distance(first: Tensor, second: Tensor) -> float:
    return float((first - second).norm()) if first.shape == second.shape else float("inf")
