"""Whatever a loss function returns, as sums with the counts that they are divided by."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from jagline._errors import JaglineError, choices
from jagline._numbers import Number, as_number, is_asynchronous, number_type
from jagline.cluster._trees import message
from jagline.loading._batches import Batch, Pair, columns_of
from jagline.loading._ragged import Ragged
from jagline.training._logged import PREFIX, without_logged

UNNAMED = ""
BAD_LOSS = "jl.Loss takes one sum and one count that is not negative"
IGNORED = -100  # the label that torch's losses pass over
_NAMES_FOR_Y = ("target", "targets", "y", "y_true", "label", "labels")
_ELEMENTWISE = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCELoss, nn.BCEWithLogitsLoss)


class Loss(NamedTuple):
    """The sum of some loss terms and their number. The step divides by the count over the whole global batch."""

    sum: Tensor
    count: Tensor | float  # type: ignore[assignment]


@dataclass(frozen=True)
class WholeBatch:
    """Wraps a loss that compares rows with one another, as in-batch negatives do. It is given the outputs and the batch
    of a whole step, however many workers and slices computed them, and may return a mean.

    With several slices, each one's forward pass runs twice. In validation the loss sees one batch at a time.
    """

    loss: Callable[..., Any]

    def __call__(self, output: Any, batch: Any) -> Any:
        return self.loss(output, batch)


@message
class Term(NamedTuple):
    """A `Loss` with no autograd graph behind it, or the sum of several."""

    total: Number
    count: Number  # type: ignore[assignment]


LossTotals = dict[str, Term]


class LossReader:
    """Calls the user's loss, and gives each named term as a `Loss`."""

    def __init__(self, loss: Callable[..., Any], target: str) -> None:
        self.is_whole = isinstance(loss, WholeBatch)
        self.function = loss = loss.loss if isinstance(loss, WholeBatch) else loss
        self.target = target
        self._is_torch_loss = isinstance(loss, nn.modules.loss._Loss)
        names = _parameter_names(loss)
        self._takes_target = names[:2] == ["input", "target"]  # as torch's functions do, such as `F.mse_loss`
        self._is_torch_function = self._takes_target and getattr(loss, "__module__", "") == "torch.nn.functional"
        self.takes_y = self._is_torch_loss or any(name in _NAMES_FOR_Y for name in names[1:2])
        self._warned, self._checked = self.is_whole, False

    def call(self, output: Any, batch: Batch) -> Any:
        """The part that torch.compile traces."""
        if self._is_torch_loss:
            return _call_torch_loss(self.function, logits_of(output), target_of(batch, self.target))
        takes_target = self._takes_target or (self.takes_y and isinstance(batch, Pair))
        given: Any = target_of(batch, self.target) if takes_target else batch
        if self._is_torch_function and isinstance(output, Tensor) and output.shape == (*given.shape, 1):
            given = given[..., None]  # [n] against [n, 1] would broadcast to [n, n]
        return self.function(output, given)

    def terms(self, result: Any, batch: Batch, rows: int) -> dict[str, Loss]:
        """From what `call` returned. Each count is a `Number`."""
        if not self._checked:
            self._checked = True
            _warn_if_padding_counts(result, columns_of(batch, self.target), self.target)
            _warn_if_broadcast(result, columns_of(batch, self.target).get(self.target))
        if isinstance(result, Mapping):
            return {str(name): self._term(term, rows) for name, term in result.items()}
        return {UNNAMED: self._term(result, rows)}

    def _term(self, result: Any, rows: int) -> Loss:
        if isinstance(result, Ragged):
            result = result.values
        if isinstance(result, Loss):
            total = result.sum if isinstance(result.sum, Tensor) else torch.as_tensor(result.sum)
            count = _count(result.count, total.device)
            if total.numel() != 1 or (not isinstance(count, Tensor) and count < 0):
                raise JaglineError(BAD_LOSS)
            return Loss(_sum(total), count)
        if not isinstance(result, Tensor):
            raise JaglineError(
                f"the loss returned a {type(result).__name__}; return unreduced losses, a jl.Loss, or a dict of these"
            )
        if result.ndim:
            return Loss(_sum(result), result.numel())
        if not self._warned:
            self._warned = True
            warnings.warn(
                "the loss is a bare scalar, so it counts as a mean over the slice's rows. That is wrong for a "
                "per-token mean; return unreduced losses or, if some labels are -100, a jl.Loss: "
                "jl.Loss(mean * count, count), where count is the number of the other labels",
                stacklevel=1,
            )
        return Loss(_sum(result) * rows, rows)


def logged_terms(logged: list[tuple[str, Any]], rows: int, device: torch.device) -> dict[str, Loss]:
    """From the calls of `jl.log`. Those of one name are added up."""
    terms: dict[str, Loss] = {}
    for name, value in logged:
        value = value.values if isinstance(value, Ragged) else value
        if not isinstance(value, (Loss, Tensor, Real)):
            raise JaglineError(f"jl.log({name!r}) takes a number, a tensor or a jl.Loss, not a {type(value).__name__}")
        values, count = value if isinstance(value, Loss) else (value, None)
        values = (
            values.detach().to(device) if isinstance(values, Tensor) else torch.full((), float(values), device=device)
        )
        total = values.sum(dtype=number_type(device))
        if count is None:
            total, count = (total, values.numel()) if values.ndim else (total * rows, rows)
        earlier = terms.get(key := f"{PREFIX}{name}")
        count = _count(count, device)
        terms[key] = Loss(total, count) if earlier is None else Loss(earlier.sum + total, earlier.count + count)
    return terms


def _warn_if_padding_counts(result: Any, columns: Mapping[str, Any], target: str) -> None:
    """torch's unreduced losses are 0 where the label is -100, and nothing tells those from real ones."""
    results = result.values() if isinstance(result, Mapping) else [result]
    unreduced = [each for each in results if isinstance(each, Tensor) and each.ndim]
    for name in {target, "labels"} & set(columns) if unreduced else ():
        labels = columns[name].values if isinstance(columns[name], Ragged) else columns[name]
        is_classes = isinstance(labels, Tensor) and labels.dtype in (torch.int32, torch.int64)
        if is_classes and (labels == IGNORED).any() and any((each == 0).any() for each in unreduced):
            warnings.warn(
                f"some of {name} are -100, and their losses of 0 count in the mean; return "
                f"jl.Loss(losses.sum(), ({name} != -100).sum())",
                stacklevel=1,
            )


def _warn_if_broadcast(result: Any, labels: Any) -> None:
    if isinstance(labels, Tensor) and len(labels.shape) and labels.numel() == len(labels) > 1:
        results = result.values() if isinstance(result, Mapping) else [result]
        if any(isinstance(each, Tensor) and each.shape == (len(labels),) * 2 for each in results):
            warnings.warn(
                "the loss has a value for each pair of rows. If outputs of [rows, 1] met labels of [rows], use "
                "output.squeeze(1). If pairs are meant, wrap the loss in jl.WholeBatch",
                stacklevel=1,
            )


def _count(count: Any, device: torch.device) -> Number:
    if isinstance(count, (int, float)):
        return count
    counts = count if isinstance(count, Tensor) else torch.as_tensor(count, dtype=torch.float64)
    if counts.numel() != 1:
        raise JaglineError(BAD_LOSS)
    return as_number(counts) if counts.device == device and is_asynchronous(device) else float(counts.item())


def may_count(count: Number) -> bool:
    """False only if the host knows that the count is 0."""
    return isinstance(count, Tensor) or count != 0


def add_totals(totals: dict[str, Any], more: Mapping[str, Any]) -> None:
    """A sum with a count of 0 is left out, since it may be NaN."""
    for name, (total, count) in more.items():
        if isinstance(count, Tensor):
            total = torch.where(count != 0, total, count)
        elif not count:
            total = 0.0
        if name in totals:
            total_so_far, count_so_far = totals[name]
            total, count = total_so_far + total, count_so_far + count
        totals[name] = Term(total, count)


def mean_losses(totals: Mapping[str, Any]) -> dict[str, float]:
    """From totals that have been read: the loss, its named parts, and logged values. Empty without a loss term."""
    means = {name: total / count for name, (total, count) in totals.items() if count}
    if not (losses := without_logged(means)):
        return {}
    found = {"loss": sum(losses.values())}
    found |= {("loss_loss" if name == "loss" else name): mean for name, mean in losses.items() if name != UNNAMED}
    return found | {(f"logged_{name}" if name in found else name): mean for name, mean in mean_logged(totals).items()}


def mean_logged(totals: Mapping[str, Any]) -> dict[str, float]:
    logged = {name: term for name, term in totals.items() if name.startswith(PREFIX)}
    return {name.removeprefix(PREFIX): total / count for name, (total, count) in logged.items() if count}


def _parameter_names(loss: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(getattr(loss, "forward", loss)).parameters)
    except (TypeError, ValueError):
        return []


def logits_of(output: Any) -> Any:
    return output["logits"] if isinstance(output, Mapping) and "logits" in output else output


def target_of(batch: Batch, name: str) -> Any:
    if isinstance(batch, Pair):
        return batch.y
    if not (columns := columns_of(batch, name)):
        raise JaglineError(
            f"the batch is a {type(batch).__name__}, so it has no {name!r}; make it a dict, or pass loss(output, batch)"
        )
    if name not in columns:
        raise JaglineError(f"the batch has no target column {name!r}; {choices(name, columns)}")
    return columns[name]


def _sum(losses: Tensor) -> Tensor:
    if losses.dtype.itemsize <= 2:
        return losses.sum(dtype=torch.float32)
    return losses.sum() if losses.ndim else losses


def _call_torch_loss(module: Any, output: Any, target: Any) -> Any:
    if isinstance(output, Ragged):
        output = output.values
    if isinstance(target, Ragged):
        target = target.values
    if not isinstance(output, Tensor) or not isinstance(target, Tensor):
        raise JaglineError(
            f"{type(module).__name__} needs a tensor from the model and a numeric target; "
            "for anything else, pass a function loss(output, batch)"
        )
    if not output.ndim:  # squeeze() leaves no axis of a single row
        output = output[None]
    if output.dtype.itemsize == 2:
        output = output.float()
    classifies = isinstance(module, (nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss))
    if classifies and target.shape != output.shape:
        return _class_loss(module, output, target.long())
    if isinstance(module, nn.MultiLabelMarginLoss):
        return _reduced_as("none", module, output, target.long())
    if output.shape != target.shape and output.numel() == target.numel():
        target = target.reshape(output.shape)  # [n] against [n, 1] would broadcast to [n, n]
    if target.dtype != output.dtype:
        target = target.to(output.dtype)
    if type(module) in _ELEMENTWISE and output.shape == target.shape:
        return Loss(_reduced_as("sum", module, output, target), output.numel())
    losses = _reduced_as("none", module, output, target)
    return Loss(losses.sum(), len(losses)) if module.reduction == "batchmean" else losses


def _class_loss(module: Any, output: Tensor, classes: Tensor) -> Any:
    if classes.ndim == output.ndim and classes.shape[1] == 1:
        classes = classes.squeeze(1)
    if isinstance(module, nn.MultiMarginLoss):
        return _reduced_as("none", module, output, classes)
    counted = classes != module.ignore_index
    count = counted.sum() if module.weight is None else module.weight[classes.where(counted, 0)].where(counted, 0).sum()
    return Loss(_reduced_as("sum", module, output, classes), count)


def _reduced_as(reduction: str, module: Any, output: Tensor, target: Tensor) -> Tensor:
    theirs = module.reduction
    object.__setattr__(module, "reduction", reduction)  # a Module's own __setattr__ takes as long as a small loss
    try:
        return module(output, target)
    finally:
        object.__setattr__(module, "reduction", theirs)
