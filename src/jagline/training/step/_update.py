"""From a step's summed gradients to new weights, with the host deciding: it reads the loss and the norm first."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, optim

from jagline.loading._seeds import Stream, derive_seed
from jagline.tables._local import LocalTable
from jagline.tables._protocols import Table
from jagline.tables._rules import ParameterGroup, Rule, Settings, first_state_value, row_rule_for
from jagline.tables._square_sums import SquareSum, square_sum
from jagline.tables._tables import Tables
from jagline.tables.cpu._memory import for_random_access
from jagline.training._feed import Step
from jagline.training._job import Job
from jagline.training._logged import without_logged
from jagline.training._randomness import seed_globals
from jagline.training.step._buffers import Buffers
from jagline.training.step._gradient_hooks import has_hooks
from jagline.training.step._gradients import Totals
from jagline.training.step._losses import may_count, mean_losses
from jagline.training.step._results import Outcome
from jagline.util._errors import JaglineError
from jagline.util._messages import say
from jagline.util._numbers import Number, number_type, read_numbers
from jagline.util._optimizers import members_of, owner_of

CLIP_EPSILON = 1e-6  # as in torch's clip_grad_norm_
_LARGE_TABLE = 1_000_000  # numbers; below this a step over the whole table is not worth a notice
_SMALL_MODEL = 1 << 18  # numbers; with more, going over all tensors for each operation leaves the cache


class Updater(Protocol):
    def apply(self, totals: Totals, step: Step) -> Outcome:
        """Clip the gradients and update the weights and buffers, unless the loss or the norm is not finite."""

    def close(self) -> None:
        """Leave the optimiser as its own `step` expects it."""


class TrainedTable(NamedTuple):
    table: Table
    group: ParameterGroup
    rule: Rule | None  # None if the optimiser's own step updates it


class Trained:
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
        is_dense = _is_torchs(optimizer) or id(table.weight) not in self.sparse_weights
        if (
            rule is None
            and table.weight.numel() >= _LARGE_TABLE
            and not isinstance(optimizer, optim.SparseAdam)
            and is_dense
        ):
            say(
                f"{type(optimizer).__name__} with these settings steps over every row of the table {name!r}. "
                "Adam, AdamW and Adamax, and SGD and Adagrad without momentum or decay, update touched rows alone"
            )
        for tensor in optimizer.state.get(table.weight, {}).values():
            if isinstance(tensor, Tensor):
                for_random_access(tensor)
        return TrainedTable(table, group, rule)


class HostUpdater:
    """For any optimiser. On a GPU it waits for the device once a step."""

    def __init__(self, job: Job, trained: Trained, buffers: Buffers, device: torch.device) -> None:
        self._job, self._trained, self._buffers, self._device = job, trained, buffers, device
        self._may_add_noise = not all(map(_is_torchs, members_of(job.optimizer)))
        self._batched = _groups_to_batch(job.optimizer, trained.dense)
        for group in self._batched:
            group["foreach"] = True

    def close(self) -> None:
        for group in self._batched:
            group["foreach"] = None

    def apply(self, totals: Totals, step: Step) -> Outcome:
        self._trained.warn_if_detached(totals, step)
        outcome, scale = self._measure(totals)
        if outcome.verdict() == "updated":
            if self._may_add_noise:  # which all workers must share
                seed_globals(derive_seed(self._job.seed, Stream.MODEL, step.number, -1), self._device)
            self._give_gradients(totals, scale)
            self._step_optimizer(outcome, step)
            self._update_tables(totals, scale)
            self._buffers.commit(totals.buffers)
        return outcome

    def _measure(self, totals: Totals) -> tuple[Outcome, float]:
        """The outcome as floats, and the factor on the gradients with any clipping."""
        squares = self._dense_square_sum() + add_square_sums(
            [self._trained.tables[number].table.square_sum() for number in totals.tables]
        )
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

    def _give_gradients(self, totals: Totals, scale: float) -> None:
        """Put the scaled gradient of all that the optimiser's own step updates in `.grad`."""
        if scale != 1 and (dense := self._trained.dense_gradients()):
            torch._foreach_mul_(dense, scale)
        for weight in (self._trained.dense[number] for number in totals.sparse):
            if weight.grad is not None and self._takes_sparse(weight, is_sparse=True):
                weight.grad = weight.grad.to_sparse(1)
        for table, _, rule in (self._trained.tables[number] for number in totals.tables):
            if rule is None:
                assert isinstance(table, LocalTable)
                weight, scaled = table.weight, table.gradient._replace(values=table.gradient.values * scale)
                if self._takes_sparse(weight, is_sparse=id(weight) in self._trained.sparse_weights):
                    rows, values = scaled.compact()[:2]
                    weight.grad = torch.sparse_coo_tensor(rows[None], values, weight.shape, check_invariants=False)
                else:
                    weight.grad = scaled.dense(weight)

    def _takes_sparse(self, weight: Tensor, *, is_sparse: bool) -> bool:
        """An optimiser of the user's gets a sparse gradient as a plain loop gives it, since it may branch on that."""
        optimizer = owner_of(self._job.optimizer, self._trained.groups[id(weight)])
        return isinstance(optimizer, optim.SparseAdam) or (is_sparse and not _is_torchs(optimizer))

    def _step_optimizer(self, outcome: Outcome, step: Step) -> None:
        self._job.optimizer.step()

    def _update_tables(self, totals: Totals, scale: float) -> None:
        for table, group, rule in (self._trained.tables[number] for number in totals.tables):
            if rule is not None:
                state, settings = self._job.optimizer.state[table.weight], Settings.of(group, scale)
                table.create_state(rule, state, first_state_value(group))
                if rule.at_step is not None:
                    steps = state["step"] if "step" in state else state.setdefault("step", torch.tensor(0.0))
                    settings = rule.at_step(settings, float(steps.add_(1)))
                table.update(rule, state, settings)
        self._trained.clear_table_gradients()


class ClosureUpdater(HostUpdater):
    """For LBFGS, whose step asks for the loss and gradients again at other weights."""

    def __init__(self, *arguments: Any, sum_gradients: Callable[[Step], Totals]) -> None:
        super().__init__(*arguments)
        self._sum_gradients = sum_gradients

    def _step_optimizer(self, outcome: Outcome, step: Step) -> None:
        known = [outcome]

        def closure() -> float:
            if not known:
                self._trained.clear_table_gradients()
                totals = self._sum_gradients(step)
                again, scale = self._measure(totals)
                self._give_gradients(totals, scale)
                known.append(again)
            return mean_losses(known.pop().losses)["loss"]

        self._job.optimizer.step(closure)


def _is_torchs(optimizer: optim.Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.")


def add_square_sums(sums: Sequence[SquareSum]) -> Number:
    """Exact sums are added before they are rounded, so that it does not matter which tables are split."""
    on_host = float(sum(part for part in sums if not isinstance(part, Tensor)))
    on_device = [part for part in sums if isinstance(part, Tensor)]
    return sum(on_device, on_host) if on_host or not on_device else sum(on_device[1:], on_device[0])


def _groups_to_batch(optimizer: optim.Optimizer, dense: Sequence[Tensor]) -> list[ParameterGroup]:
    """The groups that leave `foreach` open and gain by it. On a CPU torch never picks it, though the bits are equal."""
    suits = all(parameter.is_cpu and parameter.dtype == torch.float32 for parameter in dense)
    if type(optimizer) not in (optim.Adam, optim.AdamW) or not suits or sum(map(Tensor.numel, dense)) > _SMALL_MODEL:
        return []
    return [
        group
        for group in optimizer.param_groups
        if group["foreach"] is None
        and not any(group[name] for name in ("fused", "capturable", "differentiable"))
        and not any(isinstance(value, Tensor) for value in (group["lr"], *group["betas"]))
    ]
