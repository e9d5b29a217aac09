"""Losses with several named terms, each of which is divided by its own count over the whole step."""

from collections.abc import Callable

from jagline.training._feed import Slice, Step
from jagline.training._logged import without_logged
from jagline.training.step._gradients import Contribution, GradientSum, Totals, run_slices
from jagline.training.step._losses import UNNAMED, Loss, LossTotals, Term, add_totals
from jagline.training.step._objective import Objective
from jagline.util._errors import JaglineError
from jagline.util._numbers import Number


class NamedLosses:
    """Sums a step's gradients. For a loss of one term, or a step of one slice, that is all it does.

    The gradients of several terms are mixed, so their divisors cannot be corrected afterwards. From the first step that
    shows named terms, which is done again, an extra forward pass counts them before any backward pass.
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

    def _count(self, step: Step) -> tuple[dict[str, Number] | None, list[dict[str, Loss]]]:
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
