"""The check before the first padded step: does a padded batch give the update of the batch as it is?

A few rows, and a slice of each usual layout, are run both ways. The padding is poisoned: it repeats a single entry, so
that it shifts any mean that includes it. Losses, counts, gradients, touched table rows and buffers must agree. Noise is
switched off, and every change is undone.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from jagline.loading import _padding
from jagline.loading._batches import map_tensors
from jagline.loading._staging import StagedBatch, Stager
from jagline.tables._embedding import Embedding
from jagline.tables._tables import Tables
from jagline.training._feed import Feed, Slice, Step
from jagline.training._job import Job
from jagline.training._losses import UNNAMED, Loss
from jagline.training.objects._watch import WithoutNoise, dry_run, undoing_changes
from jagline.training.step._capacities import PaddingPlan, Sample
from jagline.training.step._model_state import Slicing
from jagline.training.step._objective import Objective
from jagline.training.step._obstacles import PythonState, finding_capture_obstacles
from jagline.training.step._update import Outcome

_FEW_ROWS, _MOST_SEARCHED = 5, 64
_MOST_PERTURBED = 1 << 20  # numbers in a tensor
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # the fractions of its multiples are evenly spread
_GRADIENT = "the gradient of "
_REMEDY = (
    ". Combine entries only by jl.nn and jl.Embedding, with no BatchNorm or Dice over them, and return the losses of "
    "entries unreduced"
)


class _CannotPad(Exception):
    """Its text says why."""


class PaddingCheck:
    """Decides whether a job is padded, and then which of its slices are."""

    def __init__(self, job: Job, plan: PaddingPlan, feed: Feed, tables: Tables, slicing: Slicing) -> None:
        self._job, self._plan, self._feed, self._tables, self._slicing = job, plan, feed, tables, slicing
        self._device, self._stager = feed.group.device, Stager(feed.group.device)
        self._objective = Objective(job, feed)
        self._tolerance = job.tolerance(self._device)
        self._widths: dict[str, int] = {}  # of the columns whose longest row the model asks for
        self._may_be_shorter: set[str] = set()  # the columns that were checked with rows well below their width

    def obstacle(self) -> str | None:
        """Run the check, for the model as it is now. Returns why the job must not be padded, if so."""
        job, plan = self._job, self._plan
        if list(self._slicing.methods) != ["slices"] or self._slicing.reads_graph:
            return "a sliced step's ragged batches are padded only if the loss is unreduced or a jl.Loss, row by row"
        if job.exact and job.has_users_hooks:
            return "an exact job's ragged batches are not padded if its own hooks or callbacks may change the model"
        self._reach, self._may_be_shorter = job.reach(with_weights=True), set()
        _padding.current.read_widths.clear()
        try:
            self._refuse_capture_obstacles(next(iter(plan.examples.values())))
            few = [
                self._compare(sample._replace(rows=sample.rows[:_FEW_ROWS]), is_made_up=True) for sample in plan.ends
            ]
            if not any(few + [self._compare(sample) for sample in plan.examples.values()]):
                return "the loss is not finite in a trial of padding the ragged batches to fixed shapes"
            self._widths = {name: width for name, width in plan.widths.items() if name in _padding.current.read_widths}
            self._compare_short_rows(plan.ends[0])
        except _CannotPad as error:
            return str(error)
        except Exception as error:
            cause = str(error).partition("\n")[0]
            return f"a trial with ragged batches padded to fixed shapes failed: {type(error).__name__}: {cause}"
        return None

    def pad(self, piece: Slice) -> Slice:
        """The slice with its padding if that is of a kind that was checked, and otherwise as an outlier."""
        batch: StagedBatch | None = piece.batch
        if batch is None:
            return piece
        if (piece.rows, batch.padded_layout) in self._plan.examples and self._suits_widths(batch):
            return piece._replace(batch=batch.with_padding(self._widths))
        return piece._replace(batch=replace(batch, is_outlier=True))

    def _suits_widths(self, batch: StagedBatch) -> bool:
        lengths = batch.layout.lengths
        for name, longest in batch.layout.longest:
            if longest != (width := self._widths.get(name, longest)):
                # Rows of one length have no fill, and as an id the fill would touch a table's row.
                has_fill = lengths[name] * longest != lengths.get(f"{name}.values")
                if not (longest < width and name in self._may_be_shorter and has_fill):
                    return False
        return True

    def _refuse_capture_obstacles(self, sample: Sample) -> None:
        """Padding gains nothing without graphs, and a model that branches on values could hide from the check."""
        step, _ = self._steps(sample)
        with self._dry_run(step):
            self._objective(step, step.slices[0].copy())  # the first pass may fill caches
            watching = finding_capture_obstacles(self._objective, step)
            with _disable_current_modes(), watching as obstacles:  # or the modes would be blamed for a wait
                self._objective(step, step.slices[0])
        if obstacles:
            raise _CannotPad(obstacles[0])

    def _compare_short_rows(self, sample: Sample) -> None:
        """Look for rows well below each fixed width. Only those show whether the width changes a result."""
        for start in range(0, min(len(sample.rows) - 1, _MOST_SEARCHED), 2):
            if unchecked := self._widths.keys() - self._may_be_shorter:
                pair = sample._replace(rows=sample.rows[start : start + 2])
                try:
                    is_short = bool(unchecked & self._short_columns(self._steps(pair)[0]))
                except Exception:  # the job may refuse a made-up batch
                    continue
                if is_short:
                    self._compare(pair, is_made_up=True)

    def _short_columns(self, plain: Step) -> set[str]:
        longest = plain.slices[0].batch.layout.longest
        return {name for name, length in longest if 0 < length <= 0.8 * self._plan.widths.get(name, 0)}

    def _compare(self, sample: Sample, *, is_made_up: bool = False) -> bool:
        """Raise if padding changes a result. False if nothing could be learnt: the job may refuse a made-up batch."""
        try:
            plain, padded = self._steps(sample)
            wanted = self._results(plain)
        except Exception:
            if is_made_up:
                return False
            raise
        if not all(each.isfinite().all() for name, each in wanted.items() if name.startswith(("the loss", _GRADIENT))):
            return False
        found = self._results(padded)
        gradients = [values.norm() for name, values in wanted.items() if name.startswith(_GRADIENT)]
        for name in wanted | found:
            # A gradient that is 0 in theory holds the rounding errors of the others.
            floor = 0.01 * float(sum(gradients)) if name.startswith(_GRADIENT) else 1e-3
            if not _agree(wanted.get(name), found.get(name), self._tolerance, floor):
                remedy = "" if self._job.has_recipe_model else _REMEDY
                raise _CannotPad(f"padding the ragged batches to fixed shapes would change {name}{remedy}")
        self._may_be_shorter |= self._short_columns(plain)
        return True

    def _steps(self, sample: Sample) -> tuple[Step, Step]:
        """The sample as a step of its own, without padding and with."""
        with undoing_changes(self._reach):
            batch = self._feed.batch_of(sample.rows, sample.step, sample.number)
        batch = map_tensors(batch, lambda tensor: tensor + 0.5 if _is_a_closed_gate(tensor) else tensor)
        (staged,) = self._stager.stage([batch], self._plan.capacities, poisoned=True)
        widths = self._plan.widths | {n: max(x, self._plan.widths.get(n, 0)) for n, x in staged.layout.longest}
        step_of = partial(self._feed.trial_step, sample.step, [sample.rows])
        return step_of([staged]).copy(), step_of([staged.with_padding(widths)]).copy()

    def _results(self, step: Step) -> dict[str, Tensor]:
        """All that a pass adds to a step, by a name for users."""
        found: dict[str, Tensor] = {}
        with self._dry_run(step) as written:
            terms = self._objective(step, step.slices[0])
            for name, term in terms.items():
                title = "the loss" if name == UNNAMED else f"the loss's term {name!r}"
                found |= {f"the count of {title}": torch.as_tensor(term.count), title: term.sum.detach()}
            found |= self._gradients(terms, len(step.rows))
        self._feed.group.status.tick()
        return {name: each.to_dense().cpu() for name, each in (found | written).items()}

    def _gradients(self, terms: dict[str, Loss], rows: int) -> dict[str, Tensor]:
        roots = [term.sum.float() for term in terms.values() if term.sum.requires_grad]
        if not roots:
            return {}
        loss = torch.stack(roots).sum() / rows
        weights = {name: each for name, each in self._job.parameters().items() if each.requires_grad}
        anchors = [each._anchor for each in self._job.model.modules() if isinstance(each, Embedding)]
        inputs = [*weights.values(), *(each for each in anchors if each is not None and each.requires_grad)]
        leaked = _watch_layers(loss)
        gradients = torch.autograd.grad(loss, inputs, allow_unused=True)  # which calls no hook of the workers' exchange
        found = {"the gradients": torch.tensor(any(map(bool, leaked)), device="cpu")}
        by_row = {
            self._tables.names[number]: each.compact()[:2] for number, each in self._tables.take_gradients(0).items()
        }
        for name, gradient in zip(weights, gradients, strict=False):
            if gradient is not None and gradient.is_sparse:
                by_row[name] = (gradient := gradient.coalesce()).indices()[0], gradient.values()
            elif gradient is not None:
                found[_GRADIENT + name] = gradient
        for name, (touched, values) in by_row.items():
            touched, order = touched.long().sort()
            found |= {f"the rows of {name} that are updated": touched, f"{_GRADIENT}{name}'s rows": values[order]}
        return found

    @contextmanager
    def _dry_run(self, step: Step) -> Iterator[dict[str, Tensor]]:
        guard = _RaisingOnTheHost() if step.slices[0].batch.layout.capacities else nullcontext()
        noise = _NoiseByPosition(0.999 if step.number else 0.001)
        try:
            with dry_run(self._reach, self._device) as written, guard, noise, self._job.at_step(step.number):
                for holder in self._reach.with_role("step"):
                    for gate in filter(_is_a_closed_gate, holder.items().values()):
                        gate.data += torch.arange(gate.numel(), device=gate.device).cos().abs().view(gate.shape) * 0.1
                yield written
        finally:
            self._tables.discard_gradients()
            _padding.current.set({}, ())


def _is_a_closed_gate(value: Any) -> bool:
    """A tensor of zeros may hide an effect for now, as the weight of a term that is warmed up does."""
    is_floats = isinstance(value, Tensor) and value.is_floating_point() and value.layout == torch.strided
    return is_floats and not value.is_meta and value.numel() <= _MOST_PERTURBED and not value.any()


def _agree(wanted: Tensor | None, found: Tensor | None, tolerance: float, floor: float) -> bool:
    if wanted is None or found is None or wanted.shape != found.shape:
        return False
    if not (wanted.is_floating_point() or found.is_floating_point() or wanted.is_complex()):
        return torch.equal(wanted.long(), found.long())
    kind = torch.promote_types(wanted.dtype, torch.float32)
    wanted, found = wanted.to(kind), found.to(kind)
    is_finite = wanted.isfinite()  # as a buffer's start of -inf is not
    difference = (wanted - found)[is_finite].norm()
    is_near = bool(difference <= tolerance * (wanted[is_finite].norm() + floor))
    return is_near and torch.equal(is_finite, found.isfinite())


def _watch_layers(loss: Tensor) -> list[Tensor]:
    """After the backward pass: for each lookup and linear layer, whether the least gradient reached its padding."""
    leaked: list[Tensor] = []

    def watch(gradients: tuple[Tensor | None, ...]) -> None:
        if gradients[0] is not None and (padding := _padding.padding_of(gradients[0])) is not None:
            leaked.append((gradients[0][~padding.is_real].nan_to_num(0, 0, 0) != 0).any())

    nodes, seen = [loss.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [each for each, _ in node.next_functions]
            if node.name().startswith(("_LookupBackward", "EmbeddingBackward", "AddmmBackward", "MmBackward")):
                node.register_prehook(watch)
    return leaked


class _NoiseByPosition(WithoutNoise):
    """Uniform numbers depend on their position alone, so random ids that only the padding has show as further rows.

    `first` is the first number of each draw. Near 0 or 1, it sets the entry that poisoned padding copies apart.
    """

    def __init__(self, first: float) -> None:
        super().__init__()
        self._first = first

    def _replace(self, name: str, arguments: list[Any], drawn: Any) -> None:
        ends = [each for each in arguments if type(each) is int] if name == "randint" else [1]
        if name == "randperm":  # the padding must not stay at the end
            drawn.copy_(torch.arange(len(drawn), device=drawn.device).flip(0))
        elif name in ("rand", "randint") and ends and not drawn.is_cpu:
            low, high = [0, *ends][-2:]
            places = torch.arange(drawn.numel(), device=drawn.device, dtype=torch.float64).view(drawn.shape)
            drawn.copy_(low + (self._first + _GOLDEN_RATIO * places).frac() * (high - low))
        else:
            super()._replace(name, arguments, drawn)


class _RaisingOnTheHost(TorchDispatchMode):
    """Turns a wrong index or size, which padding can cause, into an exception. On a GPU it would end the process."""

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = dict(options or {})
        if operation.overloadpacket is torch.ops.aten.repeat_interleave:
            options.pop("output_size", None)
        given = dict(zip((each.name for each in operation._schema.arguments), arguments, strict=False)) | options
        for index, size, least in _indices_of(given):
            if index.numel() and not (least <= int(index.min()) and int(index.max()) < size):
                raise IndexError(f"{operation.overloadpacket.__name__} is given a place outside a size of {size}")
        return operation(*arguments, **options)


def _indices_of(given: dict[str, Any]) -> Iterator[tuple[Tensor, int, int]]:
    """An operation's index tensors, each with the size that it indexes and its lowest allowed value."""
    index, indices, indexed = given.get("index"), given.get("indices"), given.get("self", given.get("weight"))
    if not (isinstance(indexed, Tensor) and indexed.ndim):
        return
    if isinstance(index, Tensor) and "dim" in given:  # gather, scatter, index_select, index_add
        size = indexed.shape[given["dim"]]
        yield index, size, -size if "value" in given else 0
    elif isinstance(indices, Tensor) and "self" not in given:  # embedding, embedding_bag
        yield indices, len(indexed), 0
    elif isinstance(indices, (list, tuple)):  # tensor[...]
        sizes = list(indexed.shape)
        for each in indices:
            is_mask = isinstance(each, Tensor) and each.dtype == torch.bool
            if isinstance(each, Tensor) and not is_mask:
                yield each, sizes[0], -sizes[0]
            del sizes[: each.ndim if is_mask else 1]


class PaddedSteps:
    """Gives `take_step` padded steps, from a check at the first one until the user's code changes the model."""

    def __init__(
        self, job: Job, check: PaddingCheck, take_step: Callable[[Step], Outcome], end_graphs: Callable[[str], None]
    ) -> None:
        self._job, self._check, self._take_step, self._end_graphs = job, check, take_step, end_graphs
        self._may_change = job.runs_code_between_steps
        self._python: PythonState | None = None  # after the first step
        self._obstacle: str | None = None

    def __call__(self, step: Step) -> Outcome:
        if self._obstacle is None and (obstacle := self._find_obstacle()):
            self._obstacle = obstacle
            self._end_graphs(obstacle)
        if self._obstacle is not None:
            return self._take_step(step)
        try:
            return self._take_step(step._replace(slices=list(map(self._check.pad, step.slices))))
        finally:
            _padding.current.set({}, ())  # only now, since a backward pass may run part of the model again
            self._python = self._python or PythonState(self._job)

    def _find_obstacle(self) -> str | None:
        if self._python is None:
            return self._check.obstacle()
        return f"{change} between steps" if self._may_change and (change := self._python.change()) else None
