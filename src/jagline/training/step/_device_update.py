"""From a step's summed gradients to new weights, with the device deciding. The host never waits, and has no branch on
a value, so the whole update can be part of a CUDA graph."""

import math
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim

from jagline.runs._progress import LossScale
from jagline.tables._backends import device_kernels
from jagline.tables._local import LocalTable
from jagline.tables._rules import SKIP, Rule, Settings, first_state_value, rule_for
from jagline.tables._square_sums import LARGEST_SQUARE_SUM
from jagline.tables.device._torch import WholeTensor
from jagline.tables.device._uploads import Uploads
from jagline.training._feed import Step
from jagline.training._job import Job
from jagline.training._logged import without_logged
from jagline.training.step._buffers import Buffers
from jagline.training.step._gradients import Totals
from jagline.training.step._losses import LossTotals, may_count
from jagline.training.step._precision import DeviceLossScale
from jagline.training.step._results import Outcome
from jagline.training.step._update import CLIP_EPSILON, Trained, add_square_sums
from jagline.util._numbers import Number, number_type, upload
from jagline.util._optimizers import Optimizers


def can_update_on_device(optimizer: optim.Optimizer, trained: Trained) -> bool:
    """Whether the rules' kernels do all that the optimiser's own `step` would."""
    holders = vars(optimizer) | vars(sys.modules[optim.Optimizer.__module__])  # its own hooks, and the global ones
    hooks = [held for name, held in holders.items() if re.fullmatch(r"_\w*optimizer_(step_)?(pre|post)_hooks", name)]
    return (
        bool(trained.dense or trained.tables)
        and not isinstance(optimizer, Optimizers)
        and all(rule_for(optimizer, group) is not None for group in optimizer.param_groups)
        and not (any(hooks) or "step" in vars(optimizer))
        and all(type(each) is nn.Parameter and each.is_floating_point() and _is_dense(each) for each in trained.dense)
    )


class _Batch(NamedTuple):
    """Tensors of one rule and type, which one launch updates."""

    rule: Rule
    tensors: list[WholeTensor]
    gradients: Tensor  # joined


class DeviceUpdater:
    """For SGD, Adagrad, Adam, AdamW and Adamax. It uses the optimiser's settings and state, and not its `step`.

    Every trained tensor has a line in a matrix of settings and a place in a vector of step counts.
    """

    def __init__(
        self, job: Job, trained: Trained, buffers: Buffers, device: torch.device, loss_scale: LossScale | None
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
        self._uploaded: list[Settings] = []
        self._settings = torch.empty(
            (len(Settings._fields), len(self._weights)), dtype=number_type(device), device=device
        )
        self._fields = Settings(*self._settings)
        self._masks = Uploads(
            lambda lines: [line in lines for line in range(len(self._weights))], torch.float32, device
        )
        self._steps = self._create_state()

    def close(self) -> None:
        for weight, state in self._counting_states():
            group = self._trained.groups[id(weight)]
            stays = (group.get("fused") or group.get("capturable")) and weight.device == self._device
            if "step" in state:  # unless a hook has cleared the state
                state["step"] = state["step"].to(self._device if stays else "cpu", copy=True)

    def refresh_settings(self) -> None:
        """Bring the optimiser's rates and other settings to the device, if they have changed."""
        by_group = [Settings.of(group) for group in self._job.optimizer.param_groups]
        if by_group != self._uploaded:
            self._uploaded = by_group
            lines = [by_group[number] for number in self._group_numbers]
            self._settings.copy_(upload(lines, self._settings.dtype, self._device).T)

    def apply(self, totals: Totals, step: Step) -> Outcome:
        if not any(may_count(term.count) for term in without_logged(totals.losses).values()):
            return Outcome({}, math.nan, totals.stop_signal)
        self._trained.warn_if_detached(totals, step)
        self.refresh_settings()
        by_row = self._spread_tables_without_a_rule(totals)
        batches = self._batches()
        norm = self._norm(batches, by_row, totals.scale)
        loss_is_good = _is_good(without_logged(totals.losses))
        proceed = loss_is_good & (norm < math.inf)
        scale = totals.scale
        if self._job.clip is not None:
            scale = scale * (self._job.clip / (norm + CLIP_EPSILON)).clamp(max=1)
        scale = (scale if isinstance(scale, Tensor) else torch.full_like(norm, scale)).where(proceed, SKIP)
        self._update(batches, by_row, scale, proceed)
        self._buffers.commit(totals.buffers, proceed)
        if self.loss_scale is not None:
            self.loss_scale.advance(succeeded=proceed, overflowed=loss_is_good & ~proceed)
        outcome = Outcome(totals.losses, norm, totals.stop_signal)
        return outcome._replace(stacked=torch.stack([each for each in outcome.numbers if isinstance(each, Tensor)]))

    def _spread_tables_without_a_rule(self, totals: Totals) -> list[int]:
        """Give them a dense gradient, and return the numbers of the others."""
        for table, _, rule in (self._trained.tables[number] for number in totals.tables):
            if rule is None:
                assert isinstance(table, LocalTable)
                table.weight.grad = table.gradient.dense(table.weight)
        return [number for number in totals.tables if self._trained.tables[number].rule is not None]

    def _batches(self) -> list[_Batch]:
        found: dict[tuple[Rule, torch.dtype], list[WholeTensor]] = defaultdict(list)
        for line, (weight, rule) in enumerate(zip(self._whole, self._rules, strict=False)):
            if weight.grad is not None:
                state = self._job.optimizer.state[weight] if rule.state_names else {}
                found[rule, weight.dtype].append(
                    WholeTensor([weight, *(state[name] for name in rule.state_names)], line)
                )
        return [
            _Batch(rule, tensors, torch.cat([_flat_gradient(whole.tensors[0]) for whole in tensors]))
            for (rule, _), tensors in found.items()
        ]

    def _norm(self, batches: Sequence[_Batch], by_row: Sequence[int], scale: Number) -> Tensor:
        wide = self._settings.dtype
        sums = [
            torch.linalg.vector_norm(gradients, dtype=torch.promote_types(gradients.dtype, torch.float32)).to(wide) ** 2
            for _, _, gradients in batches
        ]
        total = add_square_sums([*sums, *(self._trained.tables[number].table.square_sum() for number in by_row)])
        squares = total if isinstance(total, Tensor) else self._settings.new_full((), total)
        return squares.sqrt().masked_fill_(squares > self._largest, math.inf) * scale

    @torch.no_grad()
    def _update(self, batches: Sequence[_Batch], by_row: Sequence[int], scale: Tensor, proceed: Tensor) -> None:
        tables = [self._trained.tables[number] for number in by_row]
        settings = self._fields._replace(scale=scale.expand(len(self._weights)))
        if (at_step := self._rules[0].at_step) is not None:  # one optimiser's rules all count steps, or none does
            lines = [whole.line for batch in batches for whole in batch.tensors]
            lines += [self._lines[id(table.weight)] for table, _, _ in tables]
            settings = at_step(settings, self._steps.addcmul_(self._masks.get(frozenset(lines)), proceed))
        matrix = torch.stack(settings, 1)
        for rule, tensors, gradients in batches:
            self._kernels.update_whole(rule, tensors, gradients, matrix)
        for table, _, row_rule in tables:
            assert row_rule is not None
            table.update(row_rule, self._job.optimizer.state[table.weight], matrix[self._lines[id(table.weight)]])
        self._trained.clear_table_gradients()
        if self._job.syncs_every_step and (dense := self._trained.dense_gradients()):
            for gradient in dense:  # callbacks may read the gradients that were applied
                gradient.mul_(scale.where(proceed, 1))

    def _create_state(self) -> Tensor:
        """All of it now, since a CUDA graph cannot. Returns the step counts, of which each state holds a view."""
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


def _is_good(losses: LossTotals) -> Tensor:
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
    """Whether its elements fill one block of memory, in any order of the axes."""
    return tensor.is_contiguous() or tensor.stride() == torch.empty_like(tensor, device="meta").stride()


def _flat_gradient(weight: Tensor) -> Tensor:
    """In the order in which the weight lies in memory."""
    assert weight.grad is not None
    if weight.is_contiguous():
        return weight.grad.reshape(-1)
    return torch.empty_like(weight).copy_(weight.grad).as_strided((weight.numel(),), (1,))
