"""A loss over the outputs of a whole step, with the true gradient and one slice's activations at a time.

The slices run without autograd, and every worker takes the loss of all their outputs and its gradient with respect to
them. Then each slice runs again, with the same random numbers, and passes its part of that gradient back. This is the
gradient cache of Gao and others (2021). A worker's first slice keeps its activations, and so runs only once.
"""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

from jagline.cluster._group import Group
from jagline.loading._batches import Pair, columns_of, join, joinable_outputs, like, map_tensors, tensors_in
from jagline.loading._ragged import Ragged
from jagline.training._feed import Slice, Step
from jagline.training._losses import Loss, SlicingError
from jagline.training.objects._saved import LostValue
from jagline.training.step._gradients import GradientSum, Totals
from jagline.training.step._objective import Objective
from jagline.util._errors import JaglineError

_WHOLE = -2  # the slice number that seeds the loss


_LEFT_BY_A_SLICE = (
    "the loss reads a tensor that the forward pass left in an attribute, which is that of one slice alone"
)


class WholeBatchSum:
    """Sums the gradients of a step of several slices."""

    def __init__(self, objective: Objective, gradients: GradientSum) -> None:
        self._objective, self._gradients, self._group = objective, gradients, gradients.group
        self._buffers, self._attributes = gradients.buffers, gradients.attributes

    def __call__(self, step: Step) -> Totals:
        held: dict[int, tuple[Any, dict[str, Loss]]] = {}
        outputs, batch = self._gather(step, held)
        sizes = [rows for rows, _ in outputs.values()]
        whole = Slice(_WHOLE, sum(sizes), batch)
        try:
            with self._attributes.without_activations(SlicingError(_LEFT_BY_A_SLICE)):
                terms = self._objective.loss_of(step, whole, join_outputs(outputs)) if outputs else {}
            if not self._objective.loss.is_whole:
                _refuse_reduced_outputs(outputs, terms)
        finally:
            changed_by_loss = self._buffers.take_written(whole)
        self._attributes.take(whole)  # every worker has run the loss, and keeps what that changed
        self._gradients.begin(step, {name: term.count for name, term in terms.items()})
        mine = {piece.number: _floats(outputs[piece.number][1]) for piece in step.slices if piece.number in outputs}
        cached = self._gradients_of(mine, terms)
        for piece in step.slices:
            own_terms = terms if piece.number == 0 else {}
            self._backward_slice(step, piece, cached.get(piece.number, []), own_terms, held.pop(piece.number, None))
        totals = self._gradients.reduce(self._gradients.finish())
        return totals._replace(buffers=[*totals.buffers, changed_by_loss])

    def _gather(self, step: Step, held: dict[int, Any]) -> tuple[dict[int, tuple[int, Any]], Any]:
        """Every slice's rows and outputs, by its number, and the whole batch.

        The first slice runs last, and goes into `held` unless it changed a value that now has to be set back.
        """
        mine: dict[int, tuple[int, Any]] = {}
        batches: list[Any] = []
        for piece in (piece for piece in reversed(step.slices) if piece.batch is not None):
            self._attributes.discard()  # only now, so that the loss sees what the last pass changed
            with torch.set_grad_enabled(piece is step.slices[0]):
                output, logged = self._objective.output_of(step, piece.copy())
            output = _joinable(output)
            copied = map_tensors(output, lambda tensor: tensor.detach().clone())  # not a view of activations
            mine = {piece.number: (piece.rows, copied)} | mine
            batches.insert(0, self._objective.batch_of(piece))
            is_unchanged = not (self._buffers.take(piece).new_values or self._attributes.has_changes())
            if piece is step.slices[0] and is_unchanged:
                held[piece.number] = output, logged
            self._group.status.tick()
        target = self._objective.loss.target
        columns = [columns_of(batch, target) for batch in batches]
        form = (isinstance(batches[0], Pair), list(columns[0])) if batches else None
        everyones = self._group.all_gather_object((mine, form), "outputs")
        outputs = {number: map_tensors(found, _leaf) for theirs, _ in everyones for number, found in theirs.items()}
        is_pair, names = next((form for _, form in everyones if form), (False, []))
        if not names:  # such as a bare tensor
            parts = [part for theirs in self._group.all_gather_object(batches) for part in theirs]
            return outputs, join(parts) if parts and isinstance(parts[0], (Tensor, Ragged, tuple)) else {}
        whole = _WholeColumns(columns, names, self._group)
        return outputs, Pair(None if self._objective.loss.takes_y else whole["x"], whole["y"]) if is_pair else whole

    def _gradients_of(self, outputs: dict[int, list[Tensor]], terms: dict[str, Loss]) -> dict[int, list[Tensor | None]]:
        sums, weights = self._gradients.backward_roots(terms)
        leaves = [leaf for found in outputs.values() for leaf in found]
        if not (sums and leaves):
            return {}
        gradients = iter(
            torch.autograd.grad(sums, leaves, weights, retain_graph=self._group.rank == 0, allow_unused=True)
        )
        return {number: [next(gradients) for _ in found] for number, found in outputs.items()}

    def _backward_slice(self, step: Step, piece: Slice, cached: list[Any], terms: dict[str, Loss], held: Any) -> None:
        """Run one slice backward. Slice 0 also carries the loss's terms, and so its parameters' gradients."""
        pairs: list[tuple[Tensor, Tensor]] = []
        terms_of_loss = terms
        if cached:
            output, logged = held or self._objective.output_of(step, piece)
            found = zip(_floats(_joinable(output)), cached, strict=True)
            pairs = [(tensor, gradient) for tensor, gradient in found if tensor.requires_grad and gradient is not None]
            terms = terms | logged
            for name in logged.keys() & terms_of_loss.keys():  # both the model and the loss logged this name
                terms[name] = Loss(*map(operator.add, logged[name], terms_of_loss[name]))
        self._gradients.accumulate(terms, piece, pairs)


class _WholeColumns(Mapping[str, Any]):
    """The whole batch. A column crosses between the workers only if the loss, which they all run, asks for it."""

    def __init__(self, mine: list[Mapping[str, Any]], names: list[str], group: Group) -> None:
        self._mine, self._names, self._group = mine, names, group
        self._joined: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        if name not in self._joined:
            everyones = self._group.all_gather_object([columns[name] for columns in self._mine])
            try:
                self._joined[name] = join([part for parts in everyones for part in parts])
            except JaglineError as error:
                raise SlicingError(f"the slices' column {name!r} cannot be joined: {error}") from None
        return self._joined[name]

    def __getattr__(self, name: str) -> Any:
        """A column as an attribute, as in a graph batch's `batch.y`."""
        if name not in vars(self).get("_names", ()):
            raise AttributeError(f"the whole batch has no column {name!r}")
        return self[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class _Outputs(dict[str, Any]):
    """Joined outputs, read by key or by attribute, in place of a dict, a dataclass or a Hugging Face output."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the joined outputs have no {name!r}")
        return self[name]


def _joinable(output: Any) -> Any:
    return joinable_outputs(vars(output) if is_dataclass(output) and not isinstance(output, Mapping) else output)


def join_outputs(outputs: dict[int, tuple[int, Any]]) -> Any:
    joined = _join([_joinable(output) for _, output in outputs.values()], [rows for rows, _ in outputs.values()])
    return _Outputs(joined) if isinstance(joined, dict) else joined


def _join(parts: list[Any], sizes: list[int]) -> Any:
    """Join the slices' outputs. One that cannot be joined, such as padded attention, fails only if the loss uses it."""
    first = parts[0]
    if isinstance(first, Mapping) and all(part.keys() == first.keys() for part in parts):
        return {key: _join([part[key] for part in parts], sizes) for key in first}
    if isinstance(first, tuple) and not isinstance(first, Ragged):
        return like(type(first), [_join(list(column), sizes) for column in zip(*parts, strict=True)])
    try:
        if isinstance(first, Tensor) and first.is_floating_point():
            if _are_single_numbers(parts, sizes):
                return join([part.reshape(()) for part in parts], sizes=sizes).reshape(first.shape)
            _refuse_a_shared_output(parts, sizes)
        return join(parts, sizes=sizes)
    except JaglineError as error:
        return LostValue(SlicingError(str(error)))


def _are_single_numbers(parts: Sequence[Tensor], sizes: Sequence[int]) -> bool:
    return all(part.numel() == 1 for part in parts) and (not parts[0].ndim or max(sizes) > 1)


def _refuse_reduced_outputs(outputs: dict[int, tuple[int, Any]], terms: dict[str, Loss]) -> None:
    """Raise if the loss uses a scalar that differs between slices, like a model's own loss: it may be no mean."""
    sums = [term.sum for term in terms.values() if term.sum.requires_grad]
    sizes = [rows for rows, _ in outputs.values()]
    for first, *others in zip(*(_floats(output) for _, output in outputs.values()), strict=True):
        is_single = _are_single_numbers([first, *others], sizes)
        differs = sums and is_single and not all(torch.equal(first, other) for other in others)
        if differs and torch.autograd.grad(sums, first, retain_graph=True, allow_unused=True)[0] is not None:
            raise SlicingError("the model reduces over the rows of a slice itself, and the loss uses that number")


def _refuse_a_shared_output(parts: list[Tensor], sizes: list[int]) -> None:
    """Raise for an output that belongs to no row, such as all items' vectors, which joining would repeat."""
    first, *others = parts
    if not others or not first.ndim or all(len(first) % rows == 0 for rows in sizes):
        return
    may_be_shared = all(other.shape == first.shape for other in others)  # comparing the values costs a wait
    if may_be_shared and first.any() and all(torch.equal(first, other) for other in others):
        raise SlicingError(
            f"the model gives every slice the same output of shape {tuple(first.shape)}, which cannot be "
            "joined by rows; let the loss take it from the model itself"
        )


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.clone().requires_grad_() if tensor.is_floating_point() else tensor


def _floats(tree: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(tree) if tensor.is_floating_point()]
