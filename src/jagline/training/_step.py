"""One training step: this worker's slices forward and backward, one exchange, then the same update everywhere."""

import copy
import math
from collections.abc import Callable
from itertools import chain
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from jagline._errors import JaglineError
from jagline._messages import say
from jagline.cluster._group import Group
from jagline.loading._batches import to_device
from jagline.loading._seeds import Stream, derive_seed
from jagline.nn._row_gradients import RowGradient, merge
from jagline.training._buffers import Buffers
from jagline.training._dense import dense_sum
from jagline.training._feed import Slice, Step
from jagline.training._job import Job
from jagline.training._loss import UNNAMED, LossReader, Totals, add_totals, mean_losses
from jagline.training._parameters import Parameters
from jagline.training._precision import LossScale, autocast
from jagline.training._randomness import seed_globals
from jagline.training._shortcuts import backward
from jagline.training._split import SplitTables
from jagline.training._stopwatch import Stopwatch

Terms = dict[str, tuple[Tensor, float]]


class Outcome(NamedTuple):
    result: Literal["updated", "empty", "overflow", "bad loss", "bad gradient"]
    losses: Totals
    norm: float
    stop_signal: int


class _Gradients(NamedTuple):
    """A step's sums over all workers. The dense ones are in each parameter's `.grad`."""

    losses: Totals
    rows: dict[int, RowGradient]
    buffers: list[tuple[int, dict[int, Tensor]]]
    scale: float  # the factor that makes them the gradients of the mean loss
    stop_signal: int
    pushed: list[int]  # the split tables, whose gradients are with their owners


class Stepper:
    def __init__(
        self,
        job: Job,
        group: Group,
        loss: LossReader,
        loss_scale: LossScale,
        split: SplitTables,
        watch: Stopwatch,
    ) -> None:
        self._lap = watch.lap
        self._job, self._group, self._loss, self._split = job, group, loss, split
        self._loss_scale = loss_scale if job.precision == "float16" else None
        self._parameters = Parameters(job.model, job.optimizer)
        self._dense = dense_sum(self._parameters.dense, group, exact=job.exact)
        self._buffers = Buffers(job.model)
        self._needs_closure = isinstance(job.optimizer, torch.optim.LBFGS)
        self._may_add_noise = not type(job.optimizer).__module__.startswith("torch.")
        self._counts_first = self._has_seen_terms = self._warned = False

    def close(self) -> None:
        self._dense.close()
        self._parameters.close()

    def take(self, step: Step) -> Outcome:
        """All that decides here is the same on every worker, so they all skip a step or none does."""
        self._buffers.begin()
        found = self._gradients(step)
        loss = mean_losses(found.losses).get("loss")
        if loss is None or not math.isfinite(loss):
            self._split.discard(found.pushed)
            return Outcome("empty" if loss is None else "bad loss", {}, math.nan, found.stop_signal)
        norm = self._decayed_norm(found)
        if not (norm or found.rows or found.pushed or self._warned) and self._parameters.lacks_dense_gradients():
            self._warned = True
            say(f"warning: at step {step.number} the loss depends on no trained parameter; is the output detached?")
        if not math.isfinite(norm):
            overflowed = self._loss_scale is not None and self._loss_scale.back_off()
            return Outcome("overflow" if overflowed else "bad gradient", {}, norm, found.stop_signal)
        closure = self._closure(step, loss) if self._needs_closure else None
        if self._may_add_noise:  # which all workers must share
            seed_globals(derive_seed(self._job.seed, Stream.MODEL, step.number, -1), self._group.device)
        scale = found.scale * self._clipping(norm)
        self._parameters.update(found.rows, scale, closure)
        self._split.update(scale)
        self._buffers.commit(found.buffers)
        if self._loss_scale is not None:
            self._loss_scale.succeeded()
        return Outcome("updated", found.losses, norm, found.stop_signal)

    def _decayed_norm(self, found: _Gradients) -> float:
        self._parameters.add_row_decay(found.rows, found.scale)
        owners = self._split.measure(found.pushed, found.scale, self._group)
        return self._parameters.gradient_norm(found.rows, owners, exact=self._job.exact) * found.scale

    def _clipping(self, norm: float) -> float:
        return 1.0 if self._job.clip is None else min(1.0, self._job.clip / (norm + 1e-6))

    def _closure(self, step: Step, first_loss: float) -> Callable[[], float]:
        known = [first_loss]

        def closure() -> float:
            if known:
                return known.pop()
            self._parameters.clear_tables()
            found = self._gradients(step)
            norm = self._decayed_norm(found)
            self._parameters.set_gradients(found.rows, found.scale * self._clipping(norm))
            return mean_losses(found.losses)["loss"]

        return closure

    def _gradients(self, step: Step) -> _Gradients:
        """Each loss term must be divided by its count over all slices, which is not known until all have run.

        A lone term is divided by the step's rows, and the gradients are corrected afterwards. Named terms cannot be, so
        their counts are exchanged before any backward pass. The step that first meets named terms is done again.
        """
        alone = sum(step.shares) == 1
        counts, held = self._count(step) if self._counts_first and not alone else (None, None)
        boost = 1.0 if self._loss_scale is None else self._loss_scale.factor
        may_repeat = self._needs_closure or not (alone or self._has_seen_terms)
        self._dense.begin(step.shares)
        mine, for_owners = [], []
        for piece in step.slices:
            terms = self._forward(step, piece, may_repeat=may_repeat) if held is None else held
            held = None
            self._lap("forward")
            divisors = {
                name: count if alone else (counts or {}).get(name, len(step.rows)) for name, (_, count) in terms.items()
            }
            self._dense.before_backward(last=piece is step.slices[-1])
            self._backward(terms, divisors, boost)
            self._dense.after_slice()
            losses = {name: [total.item(), count] for name, (total, count) in terms.items()}
            rows = {}
            for table, gradient in self._parameters.take_row_gradients().items():
                if (weight := self._parameters.tables[table].weight).is_meta:
                    for_owners.append((piece.number, weight, gradient))
                else:
                    rows[table] = [gradient.rows, gradient.values]
            mine.append([piece.rows, losses, rows, self._buffers.take_changes()])
            self._lap("backward")
            self._group.status.tick()
        pushed = self._split.push(for_owners)
        parcels = self._group.exchange([self._dense.send(), self._group.status.stop_signal, pushed, mine], "step")
        notes, stop_signals, tables, slices = zip(*parcels, strict=True)
        self._dense.receive(list(notes))
        self._lap("communication")
        found = _add_slices([*chain(*slices)], 1 / boost, max(stop_signals), sorted({*chain(*tables)}))
        self._has_seen_terms |= bool(found.losses)
        if alone or counts is not None:
            return found
        if found.losses.keys() - {UNNAMED}:
            if self._counts_first:
                raise JaglineError("the loss gave other terms when a slice was repeated with the same random numbers")
            self._counts_first = True
            self._split.discard(found.pushed)
            return self._gradients(step)
        return found._replace(scale=len(step.rows) / (found.losses.get(UNNAMED, [0, 0])[1] or 1) / boost)

    def _count(self, step: Step) -> tuple[dict[str, float] | None, Terms | None]:
        """The named terms' counts over all slices, and this worker's first slice, ready for its backward pass."""
        counted: list[Totals] = []
        terms = None
        for piece in reversed(step.slices):
            del terms  # only one slice's activations are kept at a time
            terms = self._forward(step, piece, may_repeat=self._needs_closure or piece is not step.slices[0])
            counted.insert(0, {name: [0.0, count] for name, (_, count) in terms.items()})
            if piece is not step.slices[0]:
                self._buffers.take_changes()
            self._group.status.tick()
        totals: Totals = {}
        self._split.settle()
        for slices in self._group.exchange(counted):
            for losses in slices:
                add_totals(totals, losses)
        named = totals.keys() - {UNNAMED}
        return {name: count for name, (_, count) in totals.items() if count} if named else None, terms

    def _forward(self, step: Step, piece: Slice, *, may_repeat: bool) -> Terms:
        if piece.batch is None:
            return {}
        device = self._group.device
        seed_globals(derive_seed(self._job.seed, Stream.MODEL, step.number, piece.number), device)
        batch = copy.deepcopy(piece.batch) if may_repeat else piece.batch  # a model may edit its input
        batch = to_device(batch, device)
        with autocast(self._job.precision, device):
            return self._loss(self._job.model(batch), batch, piece.rows)

    def _backward(self, terms: Terms, divisors: dict[str, float], boost: float) -> None:
        live = [name for name, (total, count) in terms.items() if count and total.requires_grad]
        if live:
            backward([terms[name][0] for name in live], [boost / divisors[name] for name in live])


def _add_slices(slices: list[Any], scale: float, stop_signal: int, pushed: list[int]) -> _Gradients:
    losses: Totals = {}
    by_table: dict[int, list[RowGradient]] = {}
    for _, slice_losses, rows, _ in slices:
        add_totals(losses, slice_losses)
        for table, gradient in rows.items():
            by_table.setdefault(table, []).append(RowGradient(*gradient))
    merged = {table: parts[0] if len(parts) == 1 else merge(parts) for table, parts in by_table.items()}
    return _Gradients(losses, merged, [(rows, buffers) for rows, _, _, buffers in slices], scale, stop_signal, pushed)
