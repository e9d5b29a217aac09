"""Adding up a step's gradients, losses and buffer changes: over this worker's slices, then over all workers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jagline.cluster._group import Group
from jagline.cluster._status import FAILED
from jagline.cluster._trees import message
from jagline.tables._protocols import RowGradient
from jagline.tables._tables import Tables
from jagline.training._feed import Slice, Step
from jagline.training._stopwatch import Stopwatch
from jagline.training.step._attributes import AttributeChanges, Attributes
from jagline.training.step._buffers import BufferChanges, Buffers
from jagline.training.step._dense import DenseNote, DenseSum
from jagline.training.step._losses import UNNAMED, Loss, LossTotals, Term, add_totals, may_count
from jagline.training.step._precision import Scaling
from jagline.util._numbers import Number, as_number


@message
class SliceSums(NamedTuple):
    losses: LossTotals
    tables: dict[int, RowGradient]
    buffers: BufferChanges
    attributes: AttributeChanges | None


@message
class StepMessage(NamedTuple):
    """What each worker tells the others. Dense gradients go by collectives of their own."""

    slices: list[SliceSums]
    dense: DenseNote
    stop_signal: int


class Contribution(NamedTuple):
    """All that `reduce` needs of this worker's slices, so that a CUDA graph's replay can stand in for running them."""

    slices: list[SliceSums]
    dense_note: DenseNote
    dense_sums: Any
    provisional_divisor: int | None  # what the loss was divided by, if its true count was not known


class Totals(NamedTuple):
    """A step's sums over all workers. Dense gradients are in `.grad`, and those of tables in the tables."""

    losses: LossTotals
    scale: Number  # the factor that makes the gradients those of the mean loss
    tables: list[int]  # those that have a gradient
    buffers: list[BufferChanges]
    attributes: list[AttributeChanges]
    sparse: list[int]  # the dense parameters whose gradients were sparse, by their number
    stop_signal: int


class StepAbandoned(Exception):
    """Some worker could not load its slices. Every worker raises this, before anything is updated."""


class GradientSum:
    """Each loss term must be divided by its count over all slices, which is not known until all have run.

    So a lone term is divided by the step's rows, and `Totals.scale` corrects that. For several, see `NamedLosses`.
    """

    def __init__(
        self,
        dense: DenseSum,
        tables: Tables,
        buffers: Buffers,
        attributes: Attributes,
        group: Group,
        scaling: Scaling,
        watch: Stopwatch,
    ) -> None:
        self.buffers, self.attributes, self.group = buffers, attributes, group
        self._dense, self._tables, self._scaling, self._watch = dense, tables, scaling, watch

    def begin(self, step: Step, counts: dict[str, Number] | None) -> None:
        self._step, self._counts = step, counts
        self._slices: list[SliceSums] = []
        self._dense.begin(step.shares)

    def accumulate(self, terms: dict[str, Loss], piece: Slice, more: Sequence[tuple[Tensor, Tensor]] = ()) -> None:
        """`more` are other tensors to start the backward pass from, with their gradients."""
        self._dense.before_backward(last=piece is self._step.slices[-1])
        roots, gradients = self.weighted(terms)
        if roots or more:
            torch.autograd.backward(roots + [root for root, _ in more], gradients + [given for _, given in more])
        self._dense.after_slice()
        losses = {name: Term(as_number(term.sum), term.count) for name, term in terms.items()}
        tables = self._tables.take_gradients(piece.number)
        self._slices.append(SliceSums(losses, tables, self.buffers.take(piece), self.attributes.take(piece)))
        self._watch.lap("backward")
        self.group.status.tick()

    def weighted(self, terms: dict[str, Loss]) -> tuple[list[Tensor], list[Tensor]]:
        """The sums that have a gradient to pass back, and the gradient that each is given."""
        live = {name: term for name, term in terms.items() if term.sum.requires_grad and may_count(term.count)}
        return [term.sum for term in live.values()], [self._weight(name, term) for name, term in live.items()]

    def finish(self) -> Contribution:
        step, slices = self._step, self._slices
        del self._step, self._slices  # so that their memory is free before the next forward pass
        counted = step.is_one_slice or self._counts is not None
        return Contribution(slices, *self._dense.finish(), None if counted else len(step.rows))

    def reduce(self, mine: Contribution) -> Totals:
        sent = StepMessage(mine.slices, mine.dense_note, self.group.status.stop_signal)
        messages: list[StepMessage] = self.group.all_gather_object(sent, "step")
        self._dense.reduce(mine.dense_sums, [message.dense for message in messages])
        self._watch.lap("communication")
        if (stop_signal := max(message.stop_signal for message in messages)) == FAILED:
            raise StepAbandoned
        slices = [sums for message in messages for sums in message.slices]
        losses: LossTotals = {}
        for sums in slices:
            add_totals(losses, sums.losses)
        scale = _correction(mine.provisional_divisor, losses) / self._scaling.factor
        return Totals(
            losses=losses,
            scale=scale,
            tables=self._tables.set_gradients([sums.tables for sums in slices], scale),
            buffers=[sums.buffers for sums in slices],
            attributes=[sums.attributes for sums in slices if sums.attributes is not None],
            sparse=sorted({number for message in messages for number in message.dense.sparse}),
            stop_signal=stop_signal,
        )

    def discard(self, totals: Totals) -> None:
        """Give up a pass after `reduce`. `square_sum` is called only to empty the queues of split tables' owners."""
        for number in totals.tables:
            self._tables.all[number].square_sum()

    def _weight(self, name: str, term: Loss) -> Tensor:
        """The gradient that the term's sum is given: the loss scale over its count."""
        divisor = term.count if self._step.is_one_slice else (self._counts or {}).get(name, len(self._step.rows))
        weight = self._scaling.factor / divisor
        if isinstance(term.count, Tensor):
            weight = torch.where(term.count != 0, weight, term.count)
        return weight.to(term.sum.dtype) if isinstance(weight, Tensor) else term.sum.new_full((), weight)


def run_slices(
    objective: Callable[[Step, Slice], dict[str, Loss]],
    gradients: GradientSum,
    step: Step,
    counts: dict[str, Number] | None = None,
) -> Contribution:
    """This worker's part of the step. `counts` are each loss term's over all slices, if they are known already."""
    gradients.begin(step, counts)
    for piece in step.slices:
        terms = objective(step, piece)
        gradients.accumulate(terms, piece)
    return gradients.finish()


def _correction(provisional_divisor: int | None, losses: LossTotals) -> Number:
    if provisional_divisor is None or UNNAMED not in losses:
        return 1.0
    count = losses[UNNAMED].count
    return provisional_divisor / (count.where(count != 0, 1) if isinstance(count, Tensor) else count or 1)
