"""The `Table` and `RowKernels` protocols, with the update rules and sums of squares that all back ends share."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
import torch
from torch import Tensor, optim

from jagline.cluster._group import message
from jagline.tables._rowwise import RowwiseAdagrad
from jagline.util._errors import JaglineError
from jagline.util._jit import kernel, pointer
from jagline.util._numbers import Number, add_rows
from jagline.util._optimizers import owner_of

# --- The update rules of SGD, Adagrad, Adam, AdamW and Adamax, which kernels apply to the rows that a step touches.
#
# State stays in `optimizer.state` under torch's names, so a checkpoint does not show which kernels wrote it.

ParameterGroup = dict[str, Any]
SKIP = -1.0  # as a scale, it leaves weights and state as they are


@message
class UpdateSettings(NamedTuple):
    """The numbers of one update: floats, or tensors on the device. Kernels take them as an array, in this order."""

    scale: Any  # the gradient is multiplied by this first
    rate: Any
    epsilon: Any
    decay: Any  # weight decay that is added to the gradient
    shrink: Any  # AdamW's weight decay, as a factor on the weights
    new_mean: Any  # 1 - beta1
    beta2: Any
    new_square: Any  # 1 - beta2
    correction: Any  # the bias correction of Adam's denominator
    momentum: Any
    nesterov: Any  # 1 or 0
    beta1: Any
    rate_decay: Any

    @classmethod
    def of(cls, group: ParameterGroup, scale: float = 1.0) -> "UpdateSettings":
        """A parameter group's settings, before the corrections of `Rule.at_step`."""
        rate, decay = float(group["lr"]), group["weight_decay"]
        beta1, beta2 = map(float, group.get("betas", (0, 0)))
        decoupled = group.get("decoupled_weight_decay")
        return cls(
            scale=scale,
            rate=rate,
            epsilon=group.get("eps", 0.0),
            decay=0.0 if decoupled else decay,
            shrink=1 - rate * decay if decoupled else 1.0,
            new_mean=1 - beta1,
            beta2=beta2,
            new_square=1 - beta2,
            correction=1.0,
            momentum=group.get("momentum", 0.0),
            nesterov=float(group.get("nesterov", 0)),
            beta1=beta1,
            rate_decay=group.get("lr_decay", 0.0),
        )


class Rule(NamedTuple):
    """One optimiser's update formula, with the names of its state tensors."""

    name: str
    state_names: tuple[str, ...]
    at_step: Callable[[UpdateSettings, Any], UpdateSettings] | None  # for rules that count steps, from 1
    formula: Callable[..., tuple[Tensor, ...]]  # (settings, gradient, weights, *state) to the new weights and state
    by_row: bool = False  # its state is one number for each row, so it cannot update a flattened tensor

    def apply(self, settings: UpdateSettings, gradient: Tensor, tensors: list[Tensor]) -> list[Tensor]:
        """The new weights and state, in plain torch operations on `settings` that are tensors."""
        wide = torch.promote_types(gradient.dtype, torch.float32)
        weights, *state = (tensor.to(wide) for tensor in tensors)
        gradient = settings.scale * gradient.to(wide) + settings.decay * weights
        updated = self.formula(settings, gradient, weights, *state)
        proceed = settings.scale != SKIP
        return [new.to(old.dtype).where(proceed, old) for new, old in zip(updated, tensors, strict=True)]


def rule_for(optimizer: optim.Optimizer, group: ParameterGroup) -> Rule | None:
    """The rule that equals the optimiser's own step on a whole tensor, if there is one."""
    optimizer = owner_of(optimizer, group)
    if any(group.get(name) for name in ("amsgrad", "maximize", "dampening", "differentiable")):
        return None
    return RULES["momentum"] if type(optimizer) is optim.SGD and group["momentum"] else _rule_of(optimizer, group)


def row_rule_for(optimizer: optim.Optimizer, group: ParameterGroup) -> Rule | None:
    """The rule for a table's touched rows, or None if the table needs a step over all of them.

    Momentum and weight decay in SGD and Adagrad move untouched rows too. The Adam family is lazy: untouched rows keep
    their weights and moments.
    """
    optimizer = owner_of(optimizer, group)
    is_eager = type(optimizer) in (optim.SGD, optim.Adagrad, RowwiseAdagrad)
    moves_all_rows = is_eager and (group.get("momentum") or group["weight_decay"])
    return None if moves_all_rows or group.get("amsgrad") or group.get("maximize") else _rule_of(optimizer, group)


def _rule_of(optimizer: optim.Optimizer, group: ParameterGroup) -> Rule | None:
    return RULES["rowwise"] if type(optimizer) is RowwiseAdagrad and group["rowwise"] else _BY_TYPE.get(type(optimizer))


def first_state_value(group: ParameterGroup) -> float:
    return group.get("initial_accumulator_value", 0.0)


def _sgd(settings: UpdateSettings, gradient: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    return (weights - settings.rate * gradient,)


def _momentum(settings: UpdateSettings, gradient: Tensor, weights: Tensor, velocity: Tensor) -> tuple[Tensor, ...]:
    velocity = settings.momentum * velocity + gradient
    direction = velocity.where(settings.nesterov == 0, gradient + settings.momentum * velocity)
    return weights - settings.rate * direction, velocity


def _adagrad_at(settings: UpdateSettings, step: Any) -> UpdateSettings:
    return settings._replace(rate=settings.rate / (1 + (step - 1) * settings.rate_decay))


def _adagrad(settings: UpdateSettings, gradient: Tensor, weights: Tensor, squares: Tensor) -> tuple[Tensor, ...]:
    squares = squares + gradient * gradient
    return weights - settings.rate * gradient / (squares.sqrt() + settings.epsilon), squares


def _rowwise(settings: UpdateSettings, gradient: Tensor, weights: Tensor, squares: Tensor) -> tuple[Tensor, ...]:
    squares = squares + (gradient * gradient).mean(1, keepdim=True)
    return weights - settings.rate * gradient / (squares.sqrt() + settings.epsilon), squares


def _adam_at(settings: UpdateSettings, step: Any) -> UpdateSettings:
    bias = 1 - settings.beta2**step
    return _adamax_at(settings, step)._replace(correction=bias.sqrt() if isinstance(bias, Tensor) else math.sqrt(bias))


def _adam(
    settings: UpdateSettings, gradient: Tensor, weights: Tensor, means: Tensor, squares: Tensor
) -> tuple[Tensor, ...]:
    means = means + settings.new_mean * (gradient - means)
    squares = settings.beta2 * squares + settings.new_square * gradient * gradient
    change = settings.rate * means / (squares.sqrt() / settings.correction + settings.epsilon)
    return settings.shrink * weights - change, means, squares


def _adamax_at(settings: UpdateSettings, step: Any) -> UpdateSettings:
    return settings._replace(rate=settings.rate / (1 - settings.beta1**step))


def _adamax(
    settings: UpdateSettings, gradient: Tensor, weights: Tensor, means: Tensor, peaks: Tensor
) -> tuple[Tensor, ...]:
    means = means + settings.new_mean * (gradient - means)
    peaks = torch.maximum(settings.beta2 * peaks, gradient.abs() + settings.epsilon)
    return weights - settings.rate * means / peaks, means, peaks


RULES = {
    rule.name: rule
    for rule in (
        Rule("sgd", (), None, _sgd),
        Rule("momentum", ("momentum_buffer",), None, _momentum),
        Rule("adagrad", ("sum",), _adagrad_at, _adagrad),
        Rule("rowwise", ("sum",), _adagrad_at, _rowwise, by_row=True),
        Rule("adam", ("exp_avg", "exp_avg_sq"), _adam_at, _adam),
        Rule("adamax", ("exp_avg", "exp_inf"), _adamax_at, _adamax),
    )
}
_BY_TYPE = {
    optim.SGD: RULES["sgd"],
    optim.Adagrad: RULES["adagrad"],
    RowwiseAdagrad: RULES["adagrad"],
    optim.Adam: RULES["adam"],
    optim.AdamW: RULES["adam"],
    optim.Adamax: RULES["adamax"],
}


# --- Sums of squares on the CPU, for the gradient's norm.

SquareSum = float | Fraction | Tensor

# Past this the optimiser's own squares would overflow, and its state would never recover.
LARGEST_SQUARE_SUM = float(np.finfo(np.float32).max)
_LANES = 64


def square_sum(tensors: Sequence[Tensor]) -> float:
    """The sum of squares of all elements. Plain float32 tensors share one kernel call; torch needs two for each."""
    spans: list[int] = []
    others = []
    for tensor in tensors:
        if type(tensor) is Tensor and tensor.dtype is torch.float32 and tensor.is_contiguous():
            spans += tensor.data_ptr(), tensor.numel()
        else:
            others.append(tensor.float() if tensor.dtype.itemsize == 2 else tensor)
    total = _add_squares(np.array(spans)) if spans else 0.0
    if total > LARGEST_SQUARE_SUM:
        return math.inf
    if others:
        norms = [norm.item() for norm in torch._foreach_norm(others)]
        total += sum(norm * norm for norm in norms)
    return total


def exact_square_sum(rows: Tensor) -> Fraction | float:
    """The sum of the rows' squared norms with no rounding between rows, or infinity if it is not finite.

    Fractions add up alike in any order, so the total does not depend on how the rows are shared among owners.
    """
    bins = np.zeros((2048, 2), np.int64)
    rows = rows.cpu().contiguous()
    if not _bin_row_squares((rows if rows.dtype == torch.float32 else rows.double()).numpy(), bins):
        return math.inf
    used = np.flatnonzero(bins[:, 1]).tolist()
    units = sum((int(bins[exponent, 0]) + (int(bins[exponent, 1]) << 26)) << exponent for exponent in used)
    return Fraction(units, 1 << 1075) if units < 1 << 2075 else math.inf  # so that totals still convert to floats


@kernel
def _add_squares(spans: np.ndarray) -> float:
    """`spans` holds an address and a count for each tensor. The lanes are vectorised, yet fix the order of the sum."""
    lanes = np.zeros(_LANES, np.float64)
    for span in range(0, len(spans), 2):
        for start in range(0, spans[span + 1], _LANES):
            numbers = pointer(spans[span] + 4 * start, np.float32)
            for lane in range(min(_LANES, spans[span + 1] - start)):
                lanes[lane] += np.float64(numbers[lane]) * np.float64(numbers[lane])
    total = 0.0
    for lane in range(_LANES):  # not `lanes.sum()`, with which loading the cached kernel imports SciPy
        total += lanes[lane]
    return total


@kernel
def _bin_row_squares(values: np.ndarray, bins: np.ndarray) -> bool:
    """Add each row's sum of squares to `bins[exponent]`, as two halves of a mantissa. False if one is not finite."""
    for row in range(values.shape[0]):
        square = 0.0
        for column in range(values.shape[1]):
            square += np.float64(values[row, column]) * np.float64(values[row, column])
        if not np.isfinite(square):
            return False
        bits = np.float64(square).view(np.int64)
        exponent = bits >> 52
        if exponent:
            bins[exponent, 0] += bits & ((1 << 26) - 1)
            bins[exponent, 1] += ((bits >> 26) & ((1 << 26) - 1)) | (1 << 26)
    return True


# --- What the trainer asks of a table, and what a table asks of its kernels.

UNUSED = -1

Decay = Tensor | float  # a factor for each row, in the steps that touch it; or one for all rows, in every step


class Bags(NamedTuple):
    """How a pooled lookup adds its entries up: entry `i`, times `weights[i]`, goes to output row `groups[i]`."""

    groups: Tensor
    size: int  # the rows of the output
    weights: Tensor | None
    offsets: Tensor | None  # where each group starts, if the entries are known to be in the order of their groups

    def add_up(self, vectors: Tensor) -> Tensor:
        weighted = vectors if self.weights is None else vectors * self.weights[:, None]
        return add_rows(weighted.new_zeros((self.size, weighted.shape[1])), self.groups, weighted)


@message
class RowGradient(NamedTuple):
    """Row `rows[i]` has the gradient `weights[i] * values[picks[i]]`.

    A merged gradient has each row once, and no picks or weights. On a device its length must be known beforehand, so
    it keeps a place for every entry: the places of repeats have the row `UNUSED`, and any values.
    """

    rows: Tensor
    values: Tensor
    picks: Tensor | None = None
    weights: Tensor | None = None

    @classmethod
    def of(cls, gradient: Tensor) -> "RowGradient":
        """The row gradient in a parameter's `.grad`, which may be sparse or dense."""
        if gradient.is_sparse:
            return cls(gradient._indices()[0].contiguous(), gradient._values().contiguous())
        return cls(torch.arange(len(gradient), device=gradient.device), gradient.contiguous())

    def compact(self) -> "RowGradient":
        """A merged gradient without its unused places. This waits for the device."""
        (used,) = (self.rows != UNUSED).nonzero(as_tuple=True)
        return self if len(used) == len(self.rows) else RowGradient(self.rows[used], self.values[used])

    def dense(self, table: Tensor) -> Tensor:
        """A merged gradient as a dense gradient of the whole table."""
        whole = self.values.new_zeros((len(table) + 1, table.shape[1]))  # `UNUSED` indexes the extra row
        whole = whole.index_put_((self.rows,), self.values)[:-1]
        return whole if table.is_contiguous() else torch.empty_like(table).copy_(whole)


class Table(Protocol):
    """An embedding table during `fit`.

    In each slice, the model calls `read`, its backward pass calls `add_gradient`, and the trainer `take_gradient`.
    Once the workers have exchanged what they took, all of them call `set_gradient`, `square_sum` and `update`.
    """

    weight: Tensor  # the model's parameter, which for a split table has a shape but no values
    device: torch.device

    def read(self, ids: Tensor, bags: Bags | None) -> Tensor:
        """The rows of flat `ids`, or with `bags` their sums."""

    def add_gradient(self, gradient: RowGradient) -> None: ...

    def take_gradient(self, slice_number: int) -> RowGradient | None:
        """What the other workers need of the gradients added since the last call, or None if there were none."""

    def set_gradient(self, slices: Sequence[RowGradient], scale: Number) -> None:
        """Add up the step's slices in order, and add the row decay. The sum is yet to be multiplied by `scale`."""

    def square_sum(self) -> SquareSum: ...

    def create_state(self, rule: Rule, state: dict[str, Any], start: float) -> None:
        """Put the rule's tensors, filled with `start`, into the optimiser's `state` for this table."""

    def update(self, rule: Rule, state: dict[str, Any], settings: UpdateSettings | Tensor) -> None: ...

    def discard_gradient(self) -> None:
        """Drop the gradients that were added in an abandoned pass."""


class RowKernels(Protocol):
    """The arithmetic on a table's rows, for one kind of device. A job's tables share one instance of each kind."""

    def read(self, table: Tensor, ids: Tensor, bags: Bags | None) -> Tensor: ...

    def merge(self, parts: Sequence[RowGradient], rows: int) -> RowGradient:
        """Add up the repeats of each row of a table of `rows`. The same parts always give the same bits."""

    def add(self, parts: Sequence[RowGradient], rows: int) -> RowGradient:
        """Add up merged gradients, in order. A row's sum does not depend on which other rows are there."""

    def decayed(self, table: Tensor, gradient: RowGradient, decay: Decay, scale: Number) -> RowGradient:
        """A merged gradient, plus `decay / scale` times the rows that decay."""

    def square_sum(self, gradient: RowGradient) -> Number: ...

    def update(
        self, rule: Rule, tensors: list[Tensor], gradient: RowGradient, settings: UpdateSettings | Tensor
    ) -> None:
        """`tensors` are the table, then its state in the order of the rule's names."""

    def forget_ids(self) -> None:
        """Drop the cached search for repeats, which merges of the same id tensors share."""

    def check_ids(self) -> None:
        """Raise for any id outside its table that `read` could not refuse at once. This waits for the device."""


def are_same_ids(ids: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    return len(ids) == len(others) and all(
        (one.data_ptr(), one.shape, one.dtype) == (other.data_ptr(), other.shape, other.dtype)
        for one, other in zip(ids, others, strict=True)
    )


def refuse_id(wrong: int, rows: int) -> NoReturn:
    raise JaglineError(f"id {wrong} is outside an Embedding of {rows} rows")
