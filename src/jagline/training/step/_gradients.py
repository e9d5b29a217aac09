"""Adding up a step's gradients, losses and buffer changes: over this worker's slices, then over all workers."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jagline.cluster._group import Group, message
from jagline.cluster._status import FAILED
from jagline.tables._protocols import RowGradient
from jagline.tables._tables import Tables
from jagline.training._feed import Slice, Step
from jagline.training._losses import UNNAMED, Loss, LossTotals, Term, add_totals, may_count, without_logged
from jagline.training.objects._reach import is_jagline_code, tensor_hooks
from jagline.training.step._dense import DenseInfo, DenseSum
from jagline.training.step._model_state import AttributeChanges, Attributes, BufferChanges, Buffers
from jagline.training.step._objective import Objective
from jagline.util._durations import Stopwatch
from jagline.util._errors import JaglineError
from jagline.util._numbers import Number, as_number

Counts = dict[str, Number] | None  # each loss term's count over all slices, if known


@message
class SliceSums(NamedTuple):
    """What one slice adds to a step, besides dense gradients."""

    losses: LossTotals
    tables: dict[int, RowGradient]
    buffers: BufferChanges
    attributes: AttributeChanges | None


@message
class StepMessage(NamedTuple):
    """What each worker tells the others. Dense gradients go by collectives of their own."""

    slices: list[SliceSums]
    dense: DenseInfo
    stop_signal: int


class Contribution(NamedTuple):
    """All that `reduce` needs of this worker's slices, so that a CUDA graph's replay can stand in for running them."""

    slices: list[SliceSums]
    dense_info: DenseInfo
    dense_sums: Any
    provisional_divisor: int | None  # what the loss was divided by, if its true count was not known


class Totals(NamedTuple):
    """A step's sums over all workers. Dense gradients are in `.grad`, and those of tables in the tables."""

    losses: LossTotals
    scale: Number  # the factor that makes the gradients those of the mean loss
    tables: list[int]  # the numbers of the tables that have a gradient
    buffers: list[BufferChanges]
    attributes: list[AttributeChanges]
    sparse: list[int]  # the dense parameters whose gradients were sparse, by their number
    stop_signal: int


SumGradients = Callable[[Step], Totals]


class StepAbandoned(Exception):
    """Some worker could not load its slices. Every worker raises this, before anything is updated."""


@dataclass
class GradientSum:
    """Runs each slice's backward pass, and sums the gradients over slices and workers.

    The loss must be divided by its count over all slices, which is unknown until all have run. So a single term is
    divided by the step's rows for now, and `Totals.scale` corrects that. For several terms, see `NamedLosses`.
    """

    dense: DenseSum
    tables: Tables
    buffers: Buffers
    attributes: Attributes
    group: Group
    stopwatch: Stopwatch
    loss_scale: Any = None  # under float16; its `factor` multiplies the loss before the backward pass

    @property
    def _factor(self) -> Number:
        return 1.0 if self.loss_scale is None else self.loss_scale.factor

    def begin(self, step: Step, counts: Counts) -> None:
        self._step, self._counts = step, counts
        self._slices: list[SliceSums] = []
        self.dense.begin(step.shares)

    def accumulate(self, terms: dict[str, Loss], piece: Slice, more: Sequence[tuple[Tensor, Tensor]] = ()) -> None:
        """Run a slice's backward pass. `more` holds further (tensor, gradient) pairs to start it from."""
        self.dense.before_backward(last=piece is self._step.slices[-1])
        roots, gradients = self.backward_roots(terms)
        if len(roots) == 1 and roots[0].is_cpu and not more:  # torch imports sympy to check a given gradient's shape
            (roots[0] * gradients[0]).backward()
        elif roots or more:
            torch.autograd.backward(roots + [root for root, _ in more], gradients + [given for _, given in more])
        self.dense.after_slice()
        losses = {name: Term(as_number(term.sum), term.count) for name, term in terms.items()}
        tables = self.tables.take_gradients(piece.number)
        self._slices.append(SliceSums(losses, tables, self.buffers.take(piece), self.attributes.take(piece)))
        self.stopwatch.lap("backward")
        self.group.status.tick()

    def backward_roots(self, terms: dict[str, Loss]) -> tuple[list[Tensor], list[Tensor]]:
        """The loss sums to run backward from, and the gradient that each starts with."""
        live = {name: term for name, term in terms.items() if term.sum.requires_grad and may_count(term.count)}
        return [term.sum for term in live.values()], [self._weight(name, term) for name, term in live.items()]

    def finish(self) -> Contribution:
        step, slices = self._step, self._slices
        del self._step, self._slices  # so that their memory is free before the next forward pass
        counted = step.is_one_slice or self._counts is not None
        return Contribution(slices, *self.dense.finish(), None if counted else len(step.rows))

    def reduce(self, mine: Contribution) -> Totals:
        sent = StepMessage(mine.slices, mine.dense_info, self.group.status.stop_signal)
        messages: list[StepMessage] = self.group.all_gather_object(sent, "step")
        self.dense.reduce(mine.dense_sums, [message.dense for message in messages])
        self.stopwatch.lap("communication")
        if (stop_signal := max(message.stop_signal for message in messages)) == FAILED:
            raise StepAbandoned
        slices = [sums for message in messages for sums in message.slices]
        losses: LossTotals = {}
        for sums in slices:
            add_totals(losses, sums.losses)
        scale = _correction(mine.provisional_divisor, losses) / self._factor
        return Totals(
            losses=losses,
            scale=scale,
            tables=self.tables.set_gradients([sums.tables for sums in slices], scale),
            buffers=[sums.buffers for sums in slices],
            attributes=[sums.attributes for sums in slices if sums.attributes is not None],
            sparse=sorted({number for message in messages for number in message.dense.sparse}),
            stop_signal=stop_signal,
        )

    def discard(self, totals: Totals) -> None:
        """Abandon a pass after `reduce`. `square_sum` is called only to empty the shards' queues."""
        for number in totals.tables:
            self.tables.all[number].square_sum()

    def _weight(self, name: str, term: Loss) -> Tensor:
        """The gradient that the term's sum is given: the loss scale over its count."""
        divisor = term.count if self._step.is_one_slice else (self._counts or {}).get(name, len(self._step.rows))
        weight = self._factor / divisor
        if isinstance(term.count, Tensor):
            weight = torch.where(term.count != 0, weight, term.count)
        return weight.to(term.sum.dtype) if isinstance(weight, Tensor) else term.sum.new_full((), weight)


def run_slices(
    objective: Callable[[Step, Slice], dict[str, Loss]], gradients: GradientSum, step: Step, counts: Counts = None
) -> Contribution:
    """This worker's part of the step."""
    gradients.begin(step, counts)
    for piece in step.slices:
        gradients.accumulate(objective(step, piece), piece)
    return gradients.finish()


def _correction(provisional_divisor: int | None, losses: LossTotals) -> Number:
    if provisional_divisor is None or UNNAMED not in losses:
        return 1.0
    count = losses[UNNAMED].count
    return provisional_divisor / (count.where(count != 0, 1) if isinstance(count, Tensor) else count or 1)


# --- Gradient hooks on parameters, which a plain loop calls once, with the whole batch's gradient.


def has_hooks(parameter: Tensor) -> bool:
    return not all(map(is_jagline_code, tensor_hooks(parameter)))


def with_gradient_hooks(sum_gradients: SumGradients, hooked: Sequence[Tensor]) -> SumGradients:
    """Call the parameters' hooks once, on the summed gradient. Clamping each slice's part would give another result."""

    def summed(step: Step) -> Totals:
        with ExitStack() as put_back:
            for each in hooked:
                for hooks in filter(None, (each._backward_hooks, each._post_accumulate_grad_hooks)):
                    users = [key for key, hook in hooks.items() if not is_jagline_code(hook)]
                    put_back.callback(hooks.update, {key: hooks.pop(key) for key in users})
            totals = sum_gradients(step)
        for parameter in hooked:
            _call_hooks(parameter, totals)
        return totals

    return summed if hooked else sum_gradients


@torch.no_grad()
def _call_hooks(parameter: Tensor, totals: Totals) -> None:
    if (gradient := parameter.grad) is None:
        return
    gradient.mul_(totals.scale)
    for hook in list((parameter._backward_hooks or {}).values()):
        if (changed := hook(gradient)) is not None:
            gradient.copy_(changed)
    for hook in list((parameter._post_accumulate_grad_hooks or {}).values()):
        if not is_jagline_code(hook):
            hook(parameter)
    if parameter.grad is not None:
        parameter.grad.div_(totals.scale)


# --- Losses with several named terms, each of which is divided by its own count over the whole step.


class NamedLosses:
    """Sums a step's gradients slice by slice, first counting the terms if the loss has several.

    The gradients of several terms are mixed, so their divisors cannot be corrected afterwards. The first step that
    shows named terms is therefore run again, and from then on an extra forward pass counts them before any backward
    pass.
    """

    def __init__(
        self, objective: Objective, gradients: GradientSum, own_slices: Callable[[Step], Contribution]
    ) -> None:
        """`own_slices` is `run_slices`, or its replay."""
        self._objective, self._gradients, self._own_slices = objective, gradients, own_slices
        self._group = gradients.group
        self._has_seen_terms = False
        self._counts_first = False

    def __call__(self, step: Step) -> Totals:
        if self._counts_first and not step.is_one_slice:
            return self._with_counts(step)
        may_repeat = not (self._has_seen_terms or step.is_one_slice)
        totals = self._gradients.reduce(self._own_slices(step.copy() if may_repeat else step))
        self._has_seen_terms |= bool(without_logged(totals.losses))
        if step.is_one_slice or not _are_named(totals.losses):
            return totals
        self._counts_first = True
        self._gradients.discard(totals)
        return self._with_counts(step)

    def _with_counts(self, step: Step) -> Totals:
        counts, held = self._count(step)

        def objective(step: Step, piece: Slice) -> dict[str, Loss]:
            return held.pop() if held else self._objective(step, piece)

        totals = self._gradients.reduce(run_slices(objective, self._gradients, step, counts))
        if counts is None and _are_named(totals.losses):
            raise JaglineError("the loss gave other terms when a slice was repeated with the same random numbers")
        return totals

    def _count(self, step: Step) -> tuple[Counts, list[dict[str, Loss]]]:
        """The terms' counts over all slices. This worker's first slice is run last, and held for its backward pass."""
        counted: list[LossTotals] = []
        held: list[dict[str, Loss]] = []
        for piece in reversed(step.slices):
            held.clear()  # only one slice's activations are kept at a time
            is_first = piece is step.slices[0]
            held.append(self._objective(step, piece if is_first else piece.copy()))
            counted.insert(0, {name: Term(0.0, term.count) for name, term in held[0].items()})
            if not is_first:
                self._gradients.buffers.take(piece)
                self._gradients.attributes.discard()
            self._group.status.tick()
        totals: LossTotals = {}
        for slices in self._group.all_gather_object(counted, "counts"):
            for losses in slices:
                add_totals(totals, losses)
        return {name: term.count for name, term in totals.items()} if _are_named(totals) else None, held


def _are_named(losses: LossTotals) -> bool:
    return bool(without_logged(losses).keys() - {UNNAMED})
