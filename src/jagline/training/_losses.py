"""Calling the model and the loss, and turning whatever the loss returns into sums and counts.

A step divides each sum by its count over the whole global batch, so the result does not depend on the slices.
"""

import inspect
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import permutations
from numbers import Real
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from jagline.cluster._group import message
from jagline.loading._batches import Batch, Pair, columns_of, map_tensors, tensors_in
from jagline.loading._padding import padding_of, real_count, without_padding
from jagline.loading._ragged import Ragged
from jagline.util._errors import JaglineError, choices
from jagline.util._numbers import Number, as_number, is_asynchronous, number_type

# --- `jl.log`. Logged values travel among the loss's terms, under names with a prefix.

T = TypeVar("T")

PREFIX = "log:"

_collecting: list[list[tuple[str, Any]]] = []  # torch.compile can trace a list, and not a ContextVar


def log(name: str, value: Any) -> None:
    """From inside a model or a loss: report a value's mean in the log, without adding it to the loss.

    A tensor's elements count one each, a single number counts once for each of the slice's rows, and a `Loss` gives its
    own sum and count. In validation it becomes a score. Outside `fit` and `evaluate` this does nothing.
    """
    if _collecting:  # a copy is kept, since the caller may go on with `value += ...`
        _collecting[-1].append((name, map_tensors(value, lambda tensor: tensor.detach().clone())))


@contextmanager
def collecting_logs() -> Iterator[list[tuple[str, Any]]]:
    """Yields the list to which `log` appends its (name, value) pairs during the block."""
    _collecting.append([])
    try:
        yield _collecting[-1]
    finally:
        _collecting.pop()


def without_logged(terms: Mapping[str, T]) -> dict[str, T]:
    return {name: term for name, term in terms.items() if not name.startswith(PREFIX)}


# --- Reading from the autograd graph whether a scalar loss is a sum, or a mean of how many terms.
#
# A slice's mean alone is not enough: a mean over tokens must weigh more in a slice that has more tokens. torch
# documents the `_saved_` attributes of a `grad_fn` for such inspection.

_LINEAR = re.compile(r"(Add|Sub|Rsub|Neg|Mul|Div|ToCopy|Clone|View|Squeeze|Unsqueeze|Alias)Backward[0-9]")
_IN_A_PENALTY = re.compile(r"(Sum|Mean|Pow|Abs|Norm|LinalgVectorNorm)Backward[0-9]")
_SUM, _MEAN = 2, 1  # the values of torch's `reduction`

Count = Tensor | float | None  # None for a sum


class SlicingError(JaglineError):
    """This way of slicing a step does not suit the loss. Every worker raises it at the same point."""


def reduction_counts(loss: Tensor) -> list[Count]:
    """For each reduction of which `loss` is a weighted sum, the number that it was divided by."""
    return _counts(loss.grad_fn)


def _counts(node: Any) -> list[Count]:
    if node is None or not (inputs := [each for each, _ in node.next_functions if each is not None]):
        return []  # a constant or a parameter
    if _is_a_penalty(node):
        return []
    name, size = node.name(), max(_size(each, number) for each, number in node.next_functions if each is not None)
    if (reduction := getattr(node, "_saved_reduction", None)) in (_SUM, _MEAN):
        return [None if reduction == _SUM else getattr(node, "_saved_total_weight", size)]
    if name.startswith(("SumBackward", "MeanBackward", "DotBackward")):
        return [size if name.startswith("Mean") else None]
    found = [_counts(each) for each in inputs] if size == 1 else [[None], [None]]
    reduced = [counts for counts in found if counts]
    is_product = name.startswith(("Mul", "Div")) and len(reduced) > 1
    if reduced and (is_product or not _LINEAR.fullmatch(name)):
        raise SlicingError(
            f"the loss is not a plain sum or mean, since it goes through {name.partition('Backward')[0]}"
        )
    if name.startswith("Div") and reduced and all(count is None for count in reduced[0]):
        with _disable_current_modes():  # under a dispatch mode, torch cannot unpack a divisor that is a Python number
            return [other.detach().clone() if isinstance(other := node._saved_other, Tensor) else other]
    return [count for counts in reduced for count in counts]


def _is_a_penalty(node: Any) -> bool:
    """Whether the node depends on one parameter alone, as a squared norm does, and so is equal in every slice."""
    while node is not None and _IN_A_PENALTY.fullmatch(node.name()):
        node = node.next_functions[0][0]
    return node is not None and isinstance(getattr(node, "variable", None), nn.Parameter)


def _size(node: Any, output: int) -> int:
    return math.prod(node._input_metadata[output].shape)


def is_part_of(part: Tensor, total: Tensor) -> bool:
    """Whether `total` is `part`, or its mean, plus other terms."""

    def reaches(node: Any, added: bool) -> bool:
        if node is None or node is part.grad_fn:
            return node is not None and added
        name = node.name()
        if not (_LINEAR.fullmatch(name) or name.startswith(("SumBackward", "MeanBackward"))):
            return False
        return any(reaches(each, added or name.startswith(("Add", "Sub"))) for each, _ in node.next_functions)

    return reaches(total.grad_fn, False)


# --- Sums and counts.

UNNAMED = ""
BAD_LOSS = "jl.Loss takes one sum and one count that is not negative"
IGNORED = -100  # the label that torch's losses ignore
_NAMES_FOR_Y = ("target", "targets", "y", "y_true", "label", "labels")
_LABEL_TYPES = (torch.int32, torch.int64)
_ELEMENTWISE = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCELoss, nn.BCEWithLogitsLoss)


class Loss(NamedTuple):
    """The sum of some loss terms and their number. The step divides by the count over the whole global batch."""

    sum: Tensor
    count: Tensor | float  # type: ignore[assignment]


@dataclass(frozen=True)
class WholeBatch:
    """Wraps a loss so that it is always given the outputs and the batch of a whole step, whatever the slices.

    `fit` does so by itself wherever its check before the first step shows the need. Use this for a loss that starts to
    compare rows only later. In validation the loss sees one batch at a time.
    """

    loss: Callable[..., Any]

    def __call__(self, output: Any, batch: Any) -> Any:
        return self.loss(output, batch)


def unwrap_loss(loss: Any) -> Any:
    """The loss inside a `WholeBatch`, or any other loss itself."""
    return loss.loss if isinstance(loss, WholeBatch) else loss


@message
class Term(NamedTuple):
    """A `Loss` with no autograd graph behind it, or the sum of several."""

    total: Number
    count: Number  # type: ignore[assignment]


LossTotals = dict[str, Term]


class _Sum(NamedTuple):
    """A loss that is divided by nothing."""

    total: Tensor


class LossReader:
    """Calls the user's loss, and gives each named term as a `Loss`.

    Attributes:
        is_stock: Whether the loss is an unmodified torch loss module. Only then is its reduction changed.
        has_scalar: Whether the loss has returned a scalar to train on.
        output_bytes: The size of the first model output that the loss was given.
    """

    def __init__(self, loss: Callable[..., Any], target: str) -> None:
        self.is_whole = isinstance(loss, WholeBatch)
        self.function = loss = unwrap_loss(loss)
        self.target, self.is_stock = target, _is_stock(loss)
        names = _parameter_names(loss)
        is_subclass = isinstance(loss, nn.modules.loss._Loss) and names[1:2] != ["batch"]
        self._needs_target = is_subclass or names[:2] == ["input", "target"]  # as torch's functions have them
        self._is_torch_function = self._needs_target and getattr(loss, "__module__", "") == "torch.nn.functional"
        self.takes_y = self._needs_target or any(name in _NAMES_FOR_Y for name in names[1:2])
        self.has_scalar, self.output_bytes = False, 0
        self._checked = False
        self._ratios: dict[str, list[float]] = {}

    def call(self, output: Any, batch: Batch) -> Any:
        """Call the user's loss. torch.compile traces this method, and not `terms`."""
        if self.is_stock:
            return _call_torch_loss(self.function, logits_of(output), target_of(batch, self.target))
        if not (torch.compiler.is_compiling() or self._checked):  # in this order, or it would be compiled twice
            self.output_bytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(output))
        has_y = isinstance(batch, Pair) or (isinstance(batch, Mapping) and self.target in batch)
        given: Any = target_of(batch, self.target) if self._needs_target or (self.takes_y and has_y) else batch
        if self._is_torch_function and isinstance(output, Tensor) and output.shape == (*given.shape, 1):
            given = given[..., None]  # [n] against [n, 1] would broadcast to [n, n]
        return self.function(output, given)

    def terms(self, result: Any, batch: Batch, rows: int, step_rows: int | None = None) -> dict[str, Loss]:
        """Turn the result of `call` into named sums and counts. Pass `step_rows` if the step has several slices."""
        results, parts = {UNNAMED: result}, {}
        if isinstance(result, Mapping):
            results = {str(name): term for name, term in result.items()}
        if "loss" in results:  # the total, as Lightning and Hugging Face have it
            total = results.pop("loss")
            parts = {name: each for name, each in results.items() if isinstance(each, (Loss, Tensor, Ragged, Real))}
            results = {UNNAMED: total}
        if not self._checked:
            self._checked = True
            _refuse_a_total_among_its_parts(results)
            _warn_if_broadcast(results, columns_of(batch, self.target).get(self.target))
            self._refuse_uncounted_padding(results, batch, rows)
        terms = {name: self._term(name, each, batch, rows, step_rows) for name, each in results.items()}
        return terms | logged_terms(list(parts.items()), rows, terms[UNNAMED].sum.device) if parts else terms

    def _term(self, name: str, result: Any, batch: Batch, rows: int, step_rows: int | None) -> Loss:
        if isinstance(result, Ragged):
            result = result.values
        if isinstance(result, _Sum):  # the step will divide by its rows, so multiply by them
            return Loss(_sum(result.total) * (step_rows or rows), rows)
        if isinstance(result, Loss):
            total = result.sum if isinstance(result.sum, Tensor) else torch.as_tensor(result.sum)
            count = _count(result.count, total.device)
            if total.numel() != 1 or (not isinstance(count, Tensor) and count < 0):
                raise JaglineError(BAD_LOSS)
            return Loss(_sum(total), count)
        if not isinstance(result, Tensor):
            raise JaglineError(
                f"the loss returned a {type(result).__name__}; return a tensor, a jl.Loss, or a dict of these"
            )
        if result.ndim:
            ignored = 0 if self.is_stock else _ignored_among(without_padding(result, 1), self._labels_in(batch))
            return Loss(_sum(without_padding(result)), _count(real_count(result) - ignored, result.device))
        self.has_scalar = True
        return Loss(_sum(result) * rows, rows) if step_rows is None else self._slice_term(name, result, rows, step_rows)

    def _slice_term(self, name: str, loss: Tensor, rows: int, step_rows: int) -> Loss:
        counts: list[Any] = reduction_counts(loss)
        if all(count is None for count in counts):
            return Loss(_sum(loss) * (step_rows if counts else rows), rows)
        if not self._have_constant_ratios(name, counts):
            raise SlicingError(
                "the loss adds terms whose counts differ from slice to slice, so one number cannot stand for a slice; "
                "return a dict with each term unreduced, or as a jl.Loss"
            )
        if isinstance(count := counts[0], Tensor):  # a slice without terms, after `mask.sum().clamp(min=1)`
            count = count * ((count != 1) | (loss.detach() != 0))
        count = _count(count, loss.device)
        return Loss(_sum(loss) * (count.to(loss.dtype) if isinstance(count, Tensor) else count), count)

    def _have_constant_ratios(self, name: str, counts: list[Any]) -> bool:
        if any(count is None for count in counts):
            return False
        ratios = [float(count) / max(float(counts[0]), 1e-30) for count in counts[1:]]
        first = self._ratios.setdefault(name, ratios)
        return len(first) == len(ratios) and all(map(math.isclose, first, ratios))

    def _labels_in(self, batch: Batch) -> dict[str, Tensor]:
        """The batch's integer label columns, in which torch's losses ignore -100."""
        columns = columns_of(batch, self.target)
        names = [name for name in columns if name == self.target or "label" in str(name) or "target" in str(name)]
        found = {name: each.values if isinstance(each := columns[name], Ragged) else each for name in names}
        return {name: each for name, each in found.items() if getattr(each, "dtype", None) in _LABEL_TYPES}

    def _refuse_uncounted_padding(self, results: dict[str, Any], batch: Batch, rows: int) -> None:
        for result in results.values():
            if isinstance(result, Tensor) and result.ndim and result.numel() != rows and not self.is_stock:
                labels = self._labels_in(batch)
                if not any(_aligned_labels(result, each) is not None for each in labels.values()):
                    for name, each in labels.items():
                        if 0 < (each == IGNORED).sum() <= (result == 0).sum():
                            raise JaglineError(
                                f"some of {name} are -100, and their losses of 0 cannot be told from real ones; return "
                                f"jl.Loss(losses.sum(), ({name} != -100).sum())"
                            )


def _is_stock(loss: Any) -> bool:
    if not isinstance(loss, nn.modules.loss._Loss) or loss._forward_hooks or loss._forward_pre_hooks:
        return False
    is_called_as_usual = type(loss).__call__ is nn.Module.__call__ and "forward" not in vars(loss)
    return is_called_as_usual and type(loss).forward.__module__ == nn.MSELoss.__module__


def _aligned_labels(losses: Tensor, labels: Tensor) -> Tensor | None:
    """The labels that match the losses one to one: all, or all but each row's first, as in a causal language model."""
    shifted = labels[:, 1:] if labels.ndim == 2 else labels
    return next((each for each in (labels, shifted) if each.numel() == losses.numel()), None)


def _ignored_among(losses: Tensor, columns: dict[str, Tensor]) -> Any:
    """How many unreduced losses are 0 because their label is -100. torch's own mean leaves those out."""
    ignored: Any = 0
    for column in columns.values():
        if (labels := _aligned_labels(losses, without_padding(column))) is not None:
            count = (labels == IGNORED).sum()
            count = count * (count <= (losses == 0).sum())  # otherwise this term does not ignore them
            ignored = count if isinstance(ignored, int) else torch.maximum(ignored, count)
    return ignored


def _refuse_a_total_among_its_parts(results: dict[str, Any]) -> None:
    tensors = {name: each.sum if isinstance(each, Loss) else each for name, each in results.items()}
    for (name, total), (other, part) in permutations(tensors.items(), 2):
        if isinstance(total, Tensor) and isinstance(part, Tensor) and is_part_of(part, total):
            raise JaglineError(
                f"the loss's terms are added up, but {name!r} already includes {other!r}. Name the total 'loss': "
                "then it alone is trained on, and the others are logged"
            )


def logged_terms(logged: list[tuple[str, Any]], rows: int, device: torch.device) -> dict[str, Loss]:
    """Loss terms for the values of `jl.log` calls. Values with the same name are added up."""
    terms: dict[str, Loss] = {}
    for name, value in logged:
        value = value.values if isinstance(value, Ragged) else value
        if not isinstance(value, (Loss, Tensor, Real)):
            raise JaglineError(f"jl.log({name!r}) takes a number, a tensor or a jl.Loss, not a {type(value).__name__}")
        values, count = value if isinstance(value, Loss) else (value, None)
        values = (
            values.detach().to(device) if isinstance(values, Tensor) else torch.full((), float(values), device=device)
        )
        total = without_padding(values).sum(dtype=number_type(device))
        if count is None:
            total, count = (total, real_count(values)) if values.ndim else (total * rows, rows)
        earlier = terms.get(key := f"{PREFIX}{name}")
        count = _count(count, device)
        terms[key] = Loss(total, count) if earlier is None else Loss(earlier.sum + total, earlier.count + count)
    return terms


def _warn_if_broadcast(results: dict[str, Any], labels: Any) -> None:
    is_one_a_row = isinstance(labels, Tensor) and labels.ndim and labels.numel() == len(labels) > 1
    if is_one_a_row and any(isinstance(each, Tensor) and each.shape == (len(labels),) * 2 for each in results.values()):
        warnings.warn(
            "the loss has a value for each pair of rows. If outputs of [rows, 1] met labels of [rows], use "
            "output.squeeze(1)",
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
    """Add `more` to `totals`, term by term. A sum with a count of 0 is left out, since it may be NaN."""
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
    """The mean loss, its named parts and the logged values, from totals of floats. Empty without a loss term."""
    means = {name: total / count for name, (total, count) in totals.items() if count}
    if not (losses := without_logged(means)):
        return {}
    found = {"loss": sum(losses.values())}
    found |= {name: mean for name, mean in losses.items() if name != UNNAMED}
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
    if isinstance(target, Ragged):  # lists of one length, from a store, stand for a matrix
        fits = isinstance(output, Tensor) and output.ndim == 2 and output.numel() == target.values.numel()
        target = target.values.view(output.shape) if fits else target.values
    if not isinstance(output, Tensor) or not isinstance(target, Tensor):
        raise JaglineError(
            f"{type(module).__name__} needs a tensor from the model and a numeric target; "
            "for anything else, pass a function loss(output, batch)"
        )
    if not output.ndim:  # squeeze() leaves no axis of a single row
        output = output[None]
    if output.dtype.itemsize == 2:
        output = output.float()
    # CUDA's autocast refuses BCELoss, although its inputs are float32 by now.
    is_refused = isinstance(module, nn.BCELoss) and not output.is_cpu
    with torch.autocast(output.device.type, enabled=False) if is_refused else nullcontext():
        result = _sum_and_count(module, output, target)
    if module.reduction != "sum":
        return result
    return _Sum(result.sum if isinstance(result, Loss) else without_padding(result).sum())


def _sum_and_count(module: Any, output: Tensor, target: Tensor) -> Any:
    """A `Loss`, or unreduced losses."""
    classifies = isinstance(module, (nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss))
    if classifies and target.shape != output.shape:
        return _class_loss(module, output, target.long())
    if isinstance(module, nn.MultiLabelMarginLoss):
        return _call_with_reduction("none", module, output, target.long())
    if output.shape != target.shape and output.squeeze().shape == target.squeeze().shape:
        target = target.reshape(output.shape)  # [n] against [n, 1] would broadcast to [n, n]
    if target.dtype != output.dtype:
        target = target.to(output.dtype)
    if type(module) in _ELEMENTWISE and output.shape == target.shape and padding_of(output) is None:
        return Loss(_call_with_reduction("sum", module, output, target), output.numel())
    losses = _call_with_reduction("none", module, output, target)
    return Loss(losses.sum(), len(losses)) if module.reduction == "batchmean" else losses


def _class_loss(module: Any, output: Tensor, classes: Tensor) -> Any:
    if classes.ndim == output.ndim and classes.shape[1] == 1:
        classes = classes.squeeze(1)
    if isinstance(module, nn.MultiMarginLoss):
        return _call_with_reduction("none", module, output, classes)
    classes = without_padding(classes, module.ignore_index)
    counted = classes != module.ignore_index
    count = counted.sum() if module.weight is None else module.weight[classes.where(counted, 0)].where(counted, 0).sum()
    return Loss(_call_with_reduction("sum", module, output, classes), count)


def _call_with_reduction(reduction: str, module: Any, output: Tensor, target: Tensor) -> Tensor:
    theirs = module.reduction
    object.__setattr__(module, "reduction", reduction)  # a Module's own __setattr__ takes as long as a small loss
    try:
        return module(output, target)
    finally:
        object.__setattr__(module, "reduction", theirs)


# --- Calling the model.

Forward = Callable[[Any, Any], Any]


def call_model(model: nn.Module, batch: Any) -> Any:
    """The default forward function: `model(x)` for a Dataset of `(x, y)`, and otherwise `model(batch)`."""
    return model(batch.x) if isinstance(batch, Pair) else model(batch)


def add_hint(error: Exception, forward: Forward, batch: Any) -> None:
    """Add a note on how jagline calls the model and the loss, if the error suggests that they expected tensors."""
    kind, first = type(batch).__name__, "..."
    is_about_the_batch = kind in str(error) or "positional argument" in str(error) or "tuple" in str(error)
    if not (isinstance(error, (TypeError, AttributeError)) and is_about_the_batch):
        return
    if isinstance(batch, Pair):
        error.add_note(
            "jagline: for rows of (x, y) the calls are model(x), or forward(model, batch) if you give one, and "
            "loss(output, batch). The loss is given y alone if its second parameter is named y, target or labels"
        )
        return
    if isinstance(batch, Mapping) and batch:
        kind, first = f"dict of {', '.join(map(str, batch))}", f"batch[{next(iter(batch))!r}]"
    call, remedy = "forward(model, batch)", ""
    if forward is call_model:
        call = "model(batch)"
        remedy = f" To call the model another way, pass forward=lambda model, batch: model({first}), or model(**batch)."
    error.add_note(
        f"jagline: the calls are {call} and loss(output, batch), where the batch is a {kind}.{remedy} "
        "A loss function takes its target from the batch"
    )


Precision = Literal["float32", "bfloat16", "float16"]


def autocast(precision: Precision, device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if precision == "float32" else torch.autocast(device.type, getattr(torch, precision))
