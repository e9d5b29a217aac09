"""A loss over the outputs of a whole step, with the true gradient and one slice's activations at a time.

The slices run without autograd, and every worker takes the loss of all their outputs and its gradient with respect to
them. Then each slice runs again, with the same random numbers, and passes its part of that gradient back. This is the
gradient cache of Gao and others (2021).
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from jagline._errors import JaglineError
from jagline.cluster._group import Group
from jagline.loading._batches import Pair, columns_of, join, map_tensors, plain
from jagline.loading._ragged import Ragged
from jagline.training._feed import Slice, Step
from jagline.training.step._buffers import Buffers
from jagline.training.step._gradients import GradientSum, Totals
from jagline.training.step._losses import Loss
from jagline.training.step._objective import Objective

_WHOLE = -2  # the slice number that seeds the loss


class WholeBatchSum:
    """Sums a step's gradients. A step of one slice is whole already, and is left to `as_usual`."""

    def __init__(
        self,
        as_usual: Callable[[Step], Totals],
        objective: Objective,
        gradients: GradientSum,
        buffers: Buffers,
        group: Group,
    ) -> None:
        self._as_usual, self._objective, self._gradients = as_usual, objective, gradients
        self._buffers, self._group = buffers, group

    def __call__(self, step: Step) -> Totals:
        if step.is_one_slice:
            return self._as_usual(step)
        outputs, batch = self._gather(step)
        sizes = [rows for rows, _ in outputs.values()]
        whole = Slice(_WHOLE, sum(sizes), batch)
        terms = {}
        if outputs:
            _refuse_shared_outputs(list(outputs.values()))
            terms = self._objective.loss_of(step, whole, join([output for _, output in outputs.values()], sizes=sizes))
        changed_by_loss = self._buffers.take_written(whole)
        self._gradients.begin(step, {name: term.count for name, term in terms.items()})
        mine = {piece.number: _floats(outputs[piece.number][1]) for piece in step.slices if piece.number in outputs}
        cached = self._gradients_of(mine, terms)
        for piece in step.slices:
            self._pass_back(step, piece, cached.get(piece.number, []), terms if piece.number == 0 else {})
        totals = self._gradients.reduce(self._gradients.finish())
        return totals._replace(buffers=[*totals.buffers, changed_by_loss])

    def _gather(self, step: Step) -> tuple[dict[int, tuple[int, Any]], Any]:
        """Every slice's rows and outputs, by its number, and the whole batch."""
        mine, batches = {}, []
        for piece in step.slices:
            if piece.batch is not None:
                with torch.no_grad():
                    output, _ = self._objective.output_of(step, piece.copy())
                mine[piece.number] = piece.rows, map_tensors(plain(output), Tensor.clone)  # not a view of activations
                batches.append(self._objective.batch_of(piece))
                self._buffers.take(piece)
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
        sums, weights = self._gradients.weighted(terms)
        leaves = [leaf for found in outputs.values() for leaf in found]
        if not (sums and leaves):
            return {}
        gradients = iter(
            torch.autograd.grad(sums, leaves, weights, retain_graph=self._group.rank == 0, allow_unused=True)
        )
        return {number: [next(gradients) for _ in found] for number, found in outputs.items()}

    def _pass_back(self, step: Step, piece: Slice, cached: list[Tensor | None], terms: dict[str, Loss]) -> None:
        """The first slice brings the loss's terms, and with them the gradients of parameters that the loss uses."""
        pairs: list[tuple[Tensor, Tensor]] = []
        terms_of_loss = terms
        if cached:
            output, logged = self._objective.output_of(step, piece)
            found = zip(_floats(plain(output)), cached, strict=True)
            pairs = [(tensor, gradient) for tensor, gradient in found if tensor.requires_grad and gradient is not None]
            terms = terms | logged
            for name in logged.keys() & terms_of_loss.keys():  # both the model and the loss logged it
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
                raise JaglineError(f"the slices' column {name!r} cannot be joined for jl.WholeBatch: {error}") from None
        return self._joined[name]

    def __getattr__(self, name: str) -> Any:
        """As a graph batch's `y`."""
        if name not in vars(self).get("_names", ()):
            raise AttributeError(f"the whole batch has no column {name!r}")
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _refuse_shared_outputs(outputs: list[tuple[int, Any]]) -> None:
    """A tensor that belongs to no row, such as all items' vectors, would be joined to its own copies."""
    if len(outputs) < 2:
        return
    for first, *others in zip(*(_floats(output) for _, output in outputs), strict=True):
        fits_rows = first.ndim == 0 or all(len(first) % rows == 0 for rows, _ in outputs)
        if not fits_rows and first.any() and all(torch.equal(first, other) for other in others):
            raise JaglineError(
                f"the model gives every slice the same output of shape {tuple(first.shape)}, which jl.WholeBatch "
                "cannot join by rows; let the loss take it from the model itself"
            )


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.clone().requires_grad_() if tensor.is_floating_point() else tensor


def _floats(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(tree, lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return [tensor for tensor in found if tensor.is_floating_point()]
