"""From a step's summed gradients to new weights: the norm, clipping, the decision to skip, and the optimiser."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn, optim

from jagline.loading._progress import Stream, derive_seed, seed_globals
from jagline.runs._layout import STEPS_BEFORE_DOUBLING, LossScale
from jagline.tables._local import LocalTable, Uploads, WholeTensor, use_huge_pages
from jagline.tables._protocols import (
    LARGEST_SQUARE_SUM,
    SKIP,
    ParameterGroup,
    Rule,
    SquareSum,
    Table,
    UpdateSettings,
    first_state_value,
    row_rule_for,
    rule_for,
    square_sum,
)
from jagline.tables._rowwise import RowwiseAdagrad
from jagline.tables._tables import Tables, device_kernels
from jagline.training._feed import Step
from jagline.training._job import Job
from jagline.training._losses import BAD_LOSS, LossTotals, Term, may_count, mean_losses, without_logged
from jagline.training.step._direct_steps import step_function
from jagline.training.step._gradients import SumGradients, Totals, has_hooks
from jagline.training.step._model_state import Buffers
from jagline.util._errors import JaglineError
from jagline.util._messages import say
from jagline.util._numbers import Number, has_graphs, number_type, read_numbers, upload
from jagline.util._optimizers import Optimizers, members_of, owner_of, step_hooks_of

# --- A step's outcome, and reading it from a GPU without making the host wait.

StepVerdict = Literal["updated", "empty", "overflow", "bad loss", "bad gradient"]

_MOST_LATE = 16  # steps; this also bounds the batches that the device holds


class Outcome(NamedTuple):
    """A step's losses and gradient norm. On a GPU they are tensors until `PendingOutcomes` has read them."""

    losses: LossTotals
    norm: Number
    stop_signal: int
    stacked: Tensor | None = None  # the tensors among `numbers`, stacked for one copy to the host

    @property
    def numbers(self) -> list[Number]:
        return [self.norm, *(number for term in self.losses.values() for number in term)]

    def with_numbers(self, numbers: list[float]) -> "Outcome":
        terms = map(Term, numbers[1::2], numbers[2::2])
        return Outcome(dict(zip(self.losses, terms, strict=True)), numbers[0], self.stop_signal)

    def verdict(self) -> StepVerdict:
        """Whether the step was applied or skipped, once its numbers are floats. All workers get the same verdict."""
        if any(term.count < 0 for term in self.losses.values()):
            raise JaglineError(BAD_LOSS)
        means = [total / count for total, count in without_logged(self.losses).values() if count]
        if not (means and math.isfinite(sum(means))):
            return "bad loss" if means else "empty"
        return "updated" if math.isfinite(self.norm) else "bad gradient"


class _Pending(NamedTuple):
    step: Step
    outcome: Outcome
    copy: Tensor | None
    copied: torch.cuda.Event | None


class PendingOutcomes:
    """A queue of steps, which yields each outcome as floats once the device has finished that step."""

    def __init__(self) -> None:
        self._pending: deque[_Pending] = deque()

    def add(self, step: Step, outcome: Outcome) -> None:
        copy, copied = outcome.stacked, None
        if copy is not None and has_graphs(copy.device):
            copy, copied = copy.to("cpu", non_blocking=True), torch.get_device_module(copy.device).Event()
            copied.record()
        self._pending.append(_Pending(step if copy is None else step._replace(slices=[]), outcome, copy, copied))

    def take(self, *, wait: bool) -> Iterator[tuple[Step, Outcome]]:
        """The outcomes that are ready, in order. With `wait`, all of them."""
        while self._pending and (wait or len(self._pending) > _MOST_LATE or _is_ready(self._pending[0])):
            step, outcome, copy, copied = self._pending.popleft()
            if copied is not None:
                copied.synchronize()
            if copy is not None:
                values = iter(copy.tolist())
                outcome = outcome.with_numbers([next(values) if isinstance(n, Tensor) else n for n in outcome.numbers])
            yield step, outcome


def _is_ready(pending: _Pending) -> bool:
    return pending.copy is None or (pending.copied is not None and pending.copied.query())


# --- Updating under the host's control: it reads the loss and the norm first.

CLIP_EPSILON = 1e-6  # as in torch's clip_grad_norm_
_LARGE_TABLE = 1_000_000  # numbers; below this a step over the whole table is not worth a notice


class TrainedTable(NamedTuple):
    table: Table
    group: ParameterGroup
    rule: Rule | None  # None if the optimiser's own step updates it


class TrainedParameters:
    """What the optimiser trains: dense parameters, and tables by their number."""

    def __init__(self, job: Job, tables: Tables) -> None:
        self.groups = {id(parameter): group for group in job.optimizer.param_groups for parameter in group["params"]}
        weights = {id(table.weight) for table in tables.all}
        self.dense = [
            weight for weight in job.parameters().values() if weight.requires_grad and id(weight) not in weights
        ]
        modules = (module for module in job.model.modules() if getattr(module, "sparse", False) is True)
        self.sparse_weights = {id(getattr(module, "weight", None)) for module in modules}
        self.tables = {
            number: self._trained(name, table, job.optimizer)
            for number, (name, table) in enumerate(zip(tables.names, tables.all, strict=True))
            if table.weight.requires_grad
        }
        self._warned = False

    def dense_gradients(self) -> list[Tensor]:
        return [gradient for parameter in self.dense if (gradient := parameter.grad) is not None]

    def tables_with(self, totals: Totals) -> list[TrainedTable]:
        """The tables that have a gradient."""
        return [self.tables[number] for number in totals.tables]

    def clear_table_gradients(self) -> None:
        for table, _, _ in self.tables.values():
            table.weight.grad = None

    def warn_if_detached(self, totals: Totals, step: Step) -> None:
        is_frozen = not (self.dense or self.tables)
        if self._warned or is_frozen or totals.tables or any(parameter.grad is not None for parameter in self.dense):
            return
        if any(may_count(term.count) for term in without_logged(totals.losses).values()):
            self._warned = True
            say(f"warning: at step {step.number} the loss depends on no trained parameter; is the output detached?")

    def _trained(self, name: str, table: Table, optimizer: optim.Optimizer) -> TrainedTable:
        if has_hooks(table.weight):
            raise JaglineError(
                f"the gradient of the table {name!r} is kept by row, so a hook on its weight would not be called. "
                "Register the hook before fit, on a table that is not split and has no row_decay"
            )
        group = self.groups[id(table.weight)]
        rule, optimizer = row_rule_for(optimizer, group), owner_of(optimizer, group)
        is_dense = _is_torch_optimizer(optimizer) or id(table.weight) not in self.sparse_weights
        is_large = table.weight.numel() >= _LARGE_TABLE
        if rule is None and is_large and is_dense and not isinstance(optimizer, optim.SparseAdam):
            say(
                f"{type(optimizer).__name__} with these settings steps over every row of the table {name!r}. "
                "Adam, AdamW and Adamax, and SGD and Adagrad without momentum or decay, update touched rows alone"
            )
        for tensor in optimizer.state.get(table.weight, {}).values():
            if isinstance(tensor, Tensor):
                use_huge_pages(tensor)
        return TrainedTable(table, group, rule)


class HostUpdater:
    """Updates with any optimiser's own `step`. On a GPU it waits for the device once a step."""

    def __init__(
        self, job: Job, trained: TrainedParameters, buffers: Buffers, device: torch.device, sum_gradients: SumGradients
    ) -> None:
        self._job, self._trained, self._buffers, self._device = job, trained, buffers, device
        self._may_add_noise = not all(map(_is_torch_optimizer, members_of(job.optimizer)))
        self._step, self._sum_gradients = step_function(job.optimizer, trained.dense), sum_gradients

    def apply(self, totals: Totals, step: Step) -> Outcome:
        """Clip the gradients and update the weights and buffers, unless the loss or the norm is not finite."""
        self._trained.warn_if_detached(totals, step)
        outcome, scale = self._measure(totals)
        if outcome.verdict() == "updated":
            if self._may_add_noise:  # a user's optimiser may add noise, which must be equal on all workers
                seed_globals(derive_seed(self._job.seed, Stream.MODEL, step.number, -1), self._device)
            self._set_scaled_gradients(totals, scale)
            if isinstance(self._job.optimizer, optim.LBFGS):
                self._job.optimizer.step(partial(self._loss_for_lbfgs, [outcome], step))
            else:
                self._step()
            self._update_tables(totals, scale)
            self._buffers.commit(totals.buffers)
        return outcome

    def _measure(self, totals: Totals) -> tuple[Outcome, float]:
        """The outcome as floats, and the factor on the gradients with any clipping."""
        of_tables = [each.table.square_sum() for each in self._trained.tables_with(totals)]
        squares = self._dense_square_sum() + add_square_sums(of_tables)
        outcome = Outcome(totals.losses, squares, totals.stop_signal)
        scale, squares, *losses = read_numbers([totals.scale, *outcome.numbers])
        norm, clip = squares**0.5 * scale, self._job.clip
        clipping = 1.0 if clip is None else min(1.0, clip / (norm + CLIP_EPSILON))
        return outcome.with_numbers([norm, *losses]), scale * clipping

    def _dense_square_sum(self) -> Number:
        gradients = self._trained.dense_gradients()
        if self._device.type == "cpu" or not gradients:
            return square_sum(gradients)
        norms = torch._foreach_norm([each.float() if each.dtype.itemsize == 2 else each for each in gradients])
        return torch.stack(norms).to(number_type(self._device)).square().sum()

    def _set_scaled_gradients(self, totals: Totals, scale: float) -> None:
        """Set `.grad` to the scaled gradient, for every parameter that the optimiser's own `step` updates."""
        if scale != 1 and (dense := self._trained.dense_gradients()):
            torch._foreach_mul_(dense, scale)
        for weight in (self._trained.dense[number] for number in totals.sparse):
            if weight.grad is not None and self._takes_sparse(weight, is_sparse=True):
                weight.grad = weight.grad.to_sparse(1)
        for table, _, rule in self._trained.tables_with(totals):
            if rule is None:
                assert isinstance(table, LocalTable)
                weight, scaled = table.weight, table.gradient._replace(values=table.gradient.values * scale)
                if self._takes_sparse(weight, is_sparse=id(weight) in self._trained.sparse_weights):
                    rows, values = scaled.compact()[:2]
                    weight.grad = torch.sparse_coo_tensor(rows[None], values, weight.shape, check_invariants=False)
                else:
                    weight.grad = scaled.dense(weight)

    def _takes_sparse(self, weight: Tensor, *, is_sparse: bool) -> bool:
        """A user's optimiser gets a sparse gradient as in a plain loop, since it may branch on that."""
        optimizer = owner_of(self._job.optimizer, self._trained.groups[id(weight)])
        return isinstance(optimizer, optim.SparseAdam) or (is_sparse and not _is_torch_optimizer(optimizer))

    def _loss_for_lbfgs(self, known: list[Outcome], step: Step) -> float:
        """LBFGS asks for the loss and the gradients at several weights. The first are `known`."""
        if not known:
            self._trained.clear_table_gradients()
            totals = self._sum_gradients(step)
            outcome, scale = self._measure(totals)
            self._set_scaled_gradients(totals, scale)
            known.append(outcome)
        return mean_losses(known.pop().losses)["loss"]

    def _update_tables(self, totals: Totals, scale: float) -> None:
        for table, group, rule in self._trained.tables_with(totals):
            if rule is not None:
                state, settings = self._job.optimizer.state[table.weight], UpdateSettings.of(group, scale)
                table.create_state(rule, state, first_state_value(group))
                if rule.at_step is not None:
                    steps = state["step"] if "step" in state else state.setdefault("step", torch.tensor(0.0))
                    settings = rule.at_step(settings, float(steps.add_(1)))
                table.update(rule, state, settings)
        self._trained.clear_table_gradients()


def _is_torch_optimizer(optimizer: optim.Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.") or type(optimizer) is RowwiseAdagrad


def add_square_sums(sums: Sequence[SquareSum]) -> Number:
    """The total of sums of squares. Exact ones are added before rounding, so splitting a table changes nothing."""
    on_host = float(sum(part for part in sums if not isinstance(part, Tensor)))
    on_device = [part for part in sums if isinstance(part, Tensor)]
    return sum(on_device, on_host) if on_host or not on_device else sum(on_device[1:], on_device[0])


# --- Updating under the device's control. The host neither waits nor branches on a value, so the whole update fits in a
# CUDA graph.


def can_update_on_device(optimizer: optim.Optimizer, trained: TrainedParameters) -> bool:
    """Whether the rules' kernels do all that the optimiser's own `step` would."""
    whole = [*trained.dense, *(table.weight for table, _, rule in trained.tables.values() if rule is None)]
    return (
        bool(trained.dense or trained.tables)
        and not isinstance(optimizer, Optimizers)
        and all(rule_for(optimizer, group) is not None for group in optimizer.param_groups)
        and not (type(optimizer) is RowwiseAdagrad and any(trained.groups[id(each)]["rowwise"] for each in whole))
        and not (any(step_hooks_of(optimizer)) or "step" in vars(optimizer))
        and all(type(each) is nn.Parameter and each.is_floating_point() and _is_dense(each) for each in trained.dense)
    )


class _FusedUpdate(NamedTuple):
    """Tensors of one rule and type, which one launch updates."""

    rule: Rule
    tensors: list[WholeTensor]
    gradients: Tensor  # concatenated


class DeviceLossScale:
    """`LossScale` on the device. The host's copy, which checkpoints save, follows as it reads each outcome."""

    def __init__(self, start: LossScale, device: torch.device) -> None:
        self.factor = upload(start.factor, number_type(device), device)
        self._good_steps = upload(start.good_steps, torch.int64, device)

    def advance(self, *, succeeded: Tensor, overflowed: Tensor) -> None:
        doubles = self._good_steps.add_(succeeded) == STEPS_BEFORE_DOUBLING
        self._good_steps.masked_fill_(doubles | overflowed, 0)
        self.factor.copy_((self.factor / 2).clamp(min=1).where(overflowed, self.factor * (1 + doubles)))


class DeviceUpdater:
    """Updates on the device, for SGD, Adagrad and the Adam family. It uses the optimiser's state but not its `step`.

    Every trained tensor has a row in a matrix of settings, and an entry in a vector of step counts.
    """

    def __init__(
        self, job: Job, trained: TrainedParameters, buffers: Buffers, device: torch.device, loss_scale: LossScale | None
    ) -> None:
        self._job, self._trained, self._buffers, self._device = job, trained, buffers, device
        self.loss_scale = None if loss_scale is None else DeviceLossScale(loss_scale, device)
        self._kernels = device_kernels(device)
        self._whole = trained.dense + [table.weight for table, _, rule in trained.tables.values() if rule is None]
        self._weights = self._whole + [table.weight for table, _, rule in trained.tables.values() if rule is not None]
        self._lines = {id(weight): line for line, weight in enumerate(self._weights)}
        numbers = {id(group): number for number, group in enumerate(job.optimizer.param_groups)}
        self._group_numbers = [numbers[id(trained.groups[id(weight)])] for weight in self._weights]
        self._rules: list[Any] = [rule_for(job.optimizer, trained.groups[id(weight)]) for weight in self._weights]
        self._largest = math.inf if any(each.dtype == torch.float64 for each in self._weights) else LARGEST_SQUARE_SUM
        self._uploaded: list[UpdateSettings] = []
        self._settings = torch.empty(
            (len(UpdateSettings._fields), len(self._weights)), dtype=number_type(device), device=device
        )
        self._fields = UpdateSettings(*self._settings)
        self._masks = Uploads(
            lambda lines: [line in lines for line in range(len(self._weights))], torch.float32, device
        )
        self._steps = self._create_state()

    def close(self) -> None:
        """Leave the optimiser's state as its own `step` expects it."""
        for weight, state in self._counting_states():
            group = self._trained.groups[id(weight)]
            stays = (group.get("fused") or group.get("capturable")) and weight.device == self._device
            if "step" in state:  # unless a hook has cleared the state
                state["step"] = state["step"].to(self._device if stays else "cpu", copy=True)

    def refresh_settings(self) -> None:
        """Bring the optimiser's rates and other settings to the device, if they have changed."""
        by_group = [UpdateSettings.of(group) for group in self._job.optimizer.param_groups]
        if by_group != self._uploaded:
            self._uploaded = by_group
            lines = [by_group[number] for number in self._group_numbers]
            self._settings.copy_(upload(lines, self._settings.dtype, self._device).T)

    def apply(self, totals: Totals, step: Step) -> Outcome:
        if not any(may_count(term.count) for term in without_logged(totals.losses).values()):
            return Outcome({}, math.nan, totals.stop_signal)
        self._trained.warn_if_detached(totals, step)
        self.refresh_settings()
        by_row = [each for each in self._trained.tables_with(totals) if each.rule is not None]
        for table, _, rule in self._trained.tables_with(totals):
            if rule is None:
                assert isinstance(table, LocalTable)
                table.weight.grad = table.gradient.dense(table.weight)
        fused = self._fused_updates()
        norm = self._norm(fused, by_row, totals.scale)
        loss_is_good = _loss_is_usable(without_logged(totals.losses))
        proceed = loss_is_good & (norm < math.inf)
        scale = totals.scale
        if self._job.clip is not None:
            scale = scale * (self._job.clip / (norm + CLIP_EPSILON)).clamp(max=1)
        scale = (scale if isinstance(scale, Tensor) else torch.full_like(norm, scale)).where(proceed, SKIP)
        self._update(fused, by_row, scale, proceed)
        self._buffers.commit(totals.buffers, proceed)
        if self.loss_scale is not None:
            self.loss_scale.advance(succeeded=proceed, overflowed=loss_is_good & ~proceed)
        outcome = Outcome(totals.losses, norm, totals.stop_signal)
        return outcome._replace(stacked=torch.stack([each for each in outcome.numbers if isinstance(each, Tensor)]))

    def _fused_updates(self) -> list[_FusedUpdate]:
        found: dict[tuple[Rule, torch.dtype], list[WholeTensor]] = defaultdict(list)
        for line, (weight, rule) in enumerate(zip(self._whole, self._rules, strict=False)):
            if weight.grad is not None:
                state = self._job.optimizer.state[weight] if rule.state_names else {}
                tensors = [weight, *(state[name] for name in rule.state_names)]
                found[rule, weight.dtype].append(WholeTensor(tensors, line))
        return [
            _FusedUpdate(rule, tensors, torch.cat([_flat_gradient(whole.tensors[0]) for whole in tensors]))
            for (rule, _), tensors in found.items()
        ]

    def _norm(self, fused: Sequence[_FusedUpdate], by_row: Sequence[TrainedTable], scale: Number) -> Tensor:
        wide = self._settings.dtype
        sums = [
            torch.linalg.vector_norm(gradients, dtype=torch.promote_types(gradients.dtype, torch.float32)).to(wide) ** 2
            for _, _, gradients in fused
        ]
        total = add_square_sums([*sums, *(each.table.square_sum() for each in by_row)])
        squares = total if isinstance(total, Tensor) else self._settings.new_full((), total)
        return squares.sqrt().masked_fill_(squares > self._largest, math.inf) * scale

    @torch.no_grad()
    def _update(self, fused: list[_FusedUpdate], tables: list[TrainedTable], scale: Tensor, proceed: Tensor) -> None:
        settings = self._fields._replace(scale=scale.expand(len(self._weights)))
        if (at_step := self._rules[0].at_step) is not None:  # one optimiser's rules all count steps, or none does
            lines = [whole.line for batch in fused for whole in batch.tensors]
            lines += [self._lines[id(table.weight)] for table, _, _ in tables]
            settings = at_step(settings, self._steps.addcmul_(self._masks.get(frozenset(lines)), proceed))
        matrix = torch.stack(settings, 1)
        for rule, tensors, gradients in fused:
            self._kernels.update_whole(rule, tensors, gradients, matrix)
        for table, _, row_rule in tables:
            assert row_rule is not None
            table.update(row_rule, self._job.optimizer.state[table.weight], matrix[self._lines[id(table.weight)]])
        self._trained.clear_table_gradients()
        if self._job.syncs_every_step:
            for gradient in self._trained.dense_gradients():  # callbacks may read the gradients that were applied
                gradient.mul_(scale.where(proceed, 1))

    def _create_state(self) -> Tensor:
        """Create all optimiser state now, since a CUDA graph cannot. Returns the step counts, which the states view."""
        optimizer = self._job.optimizer
        for weight, rule in zip(self._whole, self._rules, strict=False):
            for name in rule.state_names:
                state, fresh = optimizer.state[weight], torch.empty_like(weight)
                if state.get(name) is None:
                    state[name] = fresh.fill_(first_state_value(self._trained.groups[id(weight)]))
                elif (state[name].stride(), state[name].dtype) != (fresh.stride(), fresh.dtype):
                    state[name] = fresh.copy_(state[name])
        for table, group, row_rule in self._trained.tables.values():
            if row_rule is not None:
                table.create_state(row_rule, optimizer.state[table.weight], first_state_value(group))
        counts = [float(optimizer.state.get(weight, {}).get("step", 0)) for weight in self._weights]
        steps = upload(counts, torch.float32, self._device)
        for weight, state in self._counting_states():
            state["step"] = steps[self._lines[id(weight)]]
        return steps

    def _counting_states(self) -> list[tuple[Tensor, dict[str, Any]]]:
        states = self._job.optimizer.state
        return [
            (weight, states[weight]) for weight, rule in zip(self._weights, self._rules, strict=True) if rule.at_step
        ]


def _loss_is_usable(losses: LossTotals) -> Tensor:
    """`Outcome.verdict`'s test of the loss: some term counts, none has a negative count, and all are finite."""
    tensors = [number for term in losses.values() for number in term if isinstance(number, Tensor)]
    good = reduce(torch.add, tensors).abs() < math.inf
    counts = [term.count for term in losses.values()]
    for count in counts:
        if isinstance(count, Tensor):
            good &= count >= 0
    total = sum(counts[1:], counts[0])
    return good & (total > 0) if isinstance(total, Tensor) else good


def _is_dense(tensor: Tensor) -> bool:
    """Whether the tensor's elements fill one block of memory, in any order of the axes."""
    return tensor.is_contiguous() or tensor.stride() == torch.empty_like(tensor, device="meta").stride()


def _flat_gradient(weight: Tensor) -> Tensor:
    """The weight's gradient, flattened in the order of the weight's memory."""
    assert weight.grad is not None
    if weight.is_contiguous():
        return weight.grad.reshape(-1)
    return torch.empty_like(weight).copy_(weight.grad).as_strided((weight.numel(),), (1,))
