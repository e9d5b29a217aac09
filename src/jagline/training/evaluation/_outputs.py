"""Interpreting a model's outputs for a metric: which axis holds the classes, and whether they are logits.

Shapes and values usually settle both questions. Where they do not, one batch is run under a `Trace`, and a `Probe`
follows what the model and the loss did with the outputs.
"""

import math
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from jagline.cluster._group import message
from jagline.loading._batches import map_tensors
from jagline.loading._ragged import Ragged
from jagline.training._losses import IGNORED, logits_of
from jagline.util._errors import JaglineError

# --- Tracing one forward pass.

Scale = Literal["logits", "probabilities", "log-probabilities"]

_PRODUCTS = {"matmul", "mm", "bmm", "mv", "dot", "einsum"}
_OUTPUT_SCALES: dict[str, Scale | None] = {
    **dict.fromkeys(["sigmoid", "expit", "hardsigmoid", "softmax", "softmin", "gumbel_softmax"], "probabilities"),
    **dict.fromkeys(["log_sigmoid", "log_softmax"], "log-probabilities"),
    **dict.fromkeys(["linear", "conv1d", "conv2d", "conv3d", "logit", *_PRODUCTS], "logits"),
}
# These may squash logits into 0 to 1, as in a sigmoid that is written out, or may not.
_SQUASHING = {"exp", "tanh", "erf", "ndtr", "clamp", "clip", "hardtanh"}
_INPUT_SCALES: dict[str, Scale] = {
    **dict.fromkeys(["binary_cross_entropy", "log"], "probabilities"),
    **dict.fromkeys(["binary_cross_entropy_with_logits", "soft_margin_loss", "cross_entropy"], "logits"),
    **dict.fromkeys(["sigmoid", "log_sigmoid", "softmax", "log_softmax"], "logits"),
}


class ClassLoss(NamedTuple):
    """A call of one of torch's losses over classes."""

    pairs: Tensor  # see `class_pairs`
    is_soft: bool  # the target was a row of probabilities
    ignore_index: int


def class_pairs(scores: Tensor, classes: Tensor) -> Tensor:
    """The (predicted, true) class of each position that is not padding, as sorted numbers. Classes are the last axis.

    The pairs show which outputs the loss compared with which labels, however they were reshaped or masked first.
    """
    classes = classes.reshape(-1).long()
    return (scores.argmax(-1).reshape(-1) * scores.shape[-1] + classes)[classes >= 0].sort().values.cpu()


class Trace(TorchFunctionMode):
    """Tracks whether each tensor holds logits or probabilities. It sees nothing inside TorchScript or onnxruntime."""

    def __init__(self) -> None:
        super().__init__()
        self.class_losses: list[ClassLoss] = []
        self._scales: Any = WeakIdKeyDictionary()
        self._uses: list[tuple[str, int, float]] = []  # a function, and the size and sum of what it was given

    @contextmanager
    def recording(self) -> Iterator[None]:
        may_be_compiled = "torch._dynamo" in sys.modules  # importing it takes seconds
        with torch.compiler.set_stance("force_eager") if may_be_compiled else nullcontext(), self:
            yield

    def produced_scale(self, tensor: Tensor) -> Scale | None:
        return "logits" if isinstance(tensor, nn.Parameter) else self._scales.get(tensor)

    def uses_of(self, tensor: Tensor) -> set[str]:
        """The names of the functions that were called on this tensor's values, in any shape."""
        total = tensor.double().sum().item()
        alike = (use for use in self._uses if use[1] == tensor.numel())
        return {name for name, _, other in alike if math.isclose(other, total, rel_tol=1e-4)}

    def has_softmax_like(self, tensor: Tensor) -> bool:
        """Whether a softmax was taken of this many values."""
        return any(name.endswith("softmax") and size == tensor.numel() for name, size, _ in self._uses)

    def consumed_scale(self, tensor: Tensor) -> Scale | None:
        scales = {_INPUT_SCALES[name] for name in self.uses_of(tensor)}
        return scales.pop() if len(scales) == 1 else None

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "").strip("_").removeprefix("special_")
        inputs = list(_tensors([*args, *kwargs.values()]))
        if name in _INPUT_SCALES and inputs and inputs[0].layout == torch.strided:
            self._uses.append((name, inputs[0].numel(), inputs[0].double().sum().item()))
        result = function(*args, **kwargs)
        if name in ("cross_entropy", "nll_loss", "multi_margin_loss") and inputs[0].ndim > 1:
            scores, target = inputs[:2]
            is_soft = target.shape == scores.shape
            pairs = class_pairs(scores.movedim(1, -1), target.argmax(1) if is_soft else target)
            self.class_losses.append(ClassLoss(pairs, is_soft, kwargs.get("ignore_index", IGNORED)))
        for tensor in inputs[:1] if name == "setitem" else _tensors([result]):
            if tensor.is_floating_point():
                self._scales[tensor] = self._scale_after(name, inputs)
        return result

    def _scale_after(self, name: str, inputs: list[Tensor]) -> Scale | None:
        if name.endswith("_like") or name.startswith("new_"):
            return None
        if name == "to" or name.endswith("_as"):  # the other tensor lends only its type or shape
            inputs = inputs[:1]
        each = [self.produced_scale(tensor) for tensor in inputs]
        scales = set(each) - {None}
        if name in _PRODUCTS and set(each) == {"probabilities"}:  # a mixture
            return "probabilities"
        if name in _OUTPUT_SCALES:
            return _OUTPUT_SCALES[name]
        if name == "exp":
            return "probabilities" if each[0] == "log-probabilities" else None
        if name == "log":
            return "log-probabilities" if each[0] == "probabilities" else None
        if "logits" in scales:
            return None if name in _SQUASHING else "logits"
        return scales.pop() if len(scales) == 1 else None


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors(value)


# --- Pairing outputs with targets.

OWN_METRIC = "pass a function metric(outputs, columns)"


@message
class Pairing(NamedTuple):
    """Which outputs belong to which target."""

    class_axis: int | None = None  # None if each output has a target of its own
    is_shifted: bool = False  # each position predicts the next one's label, as in a causal language model
    is_soft: bool = False  # the target is a row of probabilities over the classes

    def apply(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Outputs with any classes on the last axis, and targets in the shape of the other axes."""
        if self.class_axis is None:
            return outputs, targets.reshape(outputs.shape)
        outputs = outputs.movedim(self.class_axis, -1)
        classes = targets.argmax(self.class_axis) if self.is_soft else targets.reshape(outputs.shape[:-1]).long()
        return (outputs[:, :-1], classes[:, 1:]) if self.is_shifted else (outputs, classes)


def squeezed_shape(shape: Collection[int]) -> list[int]:
    return [size for size in shape if size != 1]


def tensor_of(value: Any) -> Any:
    """The logits of a dict, and the entries of a Ragged."""
    value = logits_of(value)
    return value.values if isinstance(value, Ragged) else value


def undo_flattening(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Undo the flattening that a class loss asks for: of outputs to [positions, classes], or of their labels."""
    if squeezed_shape(outputs.shape) == squeezed_shape(targets.shape):
        return outputs, targets
    if outputs.ndim == 1 and targets.numel() == 1:  # squeeze() leaves no axis of a single row
        return outputs[None], targets
    if outputs.ndim == 2 and outputs.shape[1] > 1 and targets.ndim > 1 and len(outputs) == targets.numel():
        return outputs.unflatten(0, targets.shape), targets
    if targets.ndim == 1 and outputs.ndim > 2 and outputs.shape[-1] > 1 and outputs.shape[:-1].numel() == len(targets):
        return outputs, targets.reshape(outputs.shape[:-1])
    return outputs, targets


def pairings_of(outputs: Tensor, targets: Tensor) -> list[Pairing]:
    """The pairings that the shapes allow, the simplest first. Only axes of size 1 are added or dropped."""
    shape = list(outputs.shape)
    axes = [axis for axis in (-1, 1)[: max(0, len(shape) - 1)] if shape[axis] > 1]
    if squeezed_shape(shape) == squeezed_shape(targets.shape):
        return [Pairing(), *(Pairing(axis, is_soft=True) for axis in axes if outputs.shape == targets.shape)]
    axes = [
        axis for axis in axes if squeezed_shape(outputs.movedim(axis, -1).shape[:-1]) == squeezed_shape(targets.shape)
    ]
    shifts = (False, True) if len(shape) == 3 else (False,)
    return [Pairing(axis, is_shifted) for is_shifted in shifts for axis in axes]


class Probe:
    """One batch that was run under a `Trace`, with the loss if there is one."""

    def __init__(self, trace: Trace, output: Any, target: Any, other_columns: Mapping[str, Any]) -> None:
        made = tensor_of(output)
        self._trace, self._produced_scale = trace, trace.produced_scale(made)
        self._has_softmax = trace.has_softmax_like(made)
        self._others = map_tensors(other_columns, Tensor.cpu)  # the metrics keep a probe until the next pass
        self._is_named_logits = isinstance(output, Mapping)
        self._outputs, self._targets = undo_flattening(made.cpu(), tensor_of(target).cpu())

    def scale(self, pairing: Pairing) -> Scale | None:
        """The outputs' scale, where their values leave it open. A final sigmoid means probabilities under any loss."""
        if self._produced_scale not in (None, "logits"):
            return self._produced_scale
        if scale := self._trace.consumed_scale(self._outputs) or self._produced_scale:
            return scale
        if pairing.class_axis is not None:
            return "probabilities" if _sums_to_one(self._outputs, pairing.class_axis) else "logits"
        return "logits" if self._is_named_logits else None

    def pairing(self, allowed: list[Pairing]) -> Pairing:
        """The pairing that the loss used, or else the simplest one. Raises if the evidence leaves it in doubt."""
        allowed = [pairing for pairing in allowed if pairing in pairings_of(self._outputs, self._targets)] or allowed
        for pairing in allowed:
            if pairing.class_axis is not None and self._was_used(pairing, self._outputs):
                return pairing
        self._refuse_time_major(allowed[0])
        by_softmax = [pairing for pairing in allowed if self._is_softmax_over(pairing)]
        plainest = (by_softmax or allowed)[0]
        if plainest.class_axis is not None and not plainest.is_soft:
            if not by_softmax and Pairing(-1) in allowed and Pairing(1) in allowed:
                raise JaglineError(
                    f"in outputs of shape {tuple(self._outputs.shape)}, the classes may be on axis 1 or on the last; "
                    f"give a loss that calls torch's cross_entropy or nll_loss on them, or {OWN_METRIC}"
                )
            self._refuse_unshifted_copy()
        return plainest

    def _was_used(self, pairing: Pairing, outputs: Tensor) -> bool:
        scores, classes = pairing.apply(outputs, self._targets)
        pairs = class_pairs(scores, classes)
        return any(
            loss.is_soft == pairing.is_soft and torch.equal(loss.pairs, pairs) for loss in self._trace.class_losses
        )

    def refuse_other_padding(self, pairing: Pairing, handled: int) -> None:
        """Raise if the loss ignores one of the classes, which was not known when the batches were summarised."""
        for loss in self._trace.class_losses if pairing.class_axis is not None else ():
            if 0 <= loss.ignore_index < self._outputs.shape[pairing.class_axis or -1] and loss.ignore_index != handled:
                raise JaglineError(
                    f"the loss passes over labels of {loss.ignore_index}, which the metrics would count; give those "
                    f"labels the value {IGNORED} and drop ignore_index, or {OWN_METRIC}"
                )

    def _is_softmax_over(self, pairing: Pairing) -> bool:
        if (axis := pairing.class_axis) is None or pairing.is_shifted:
            return False
        if pairing.is_soft and not _sums_to_one(self._targets, axis):
            return False
        if pairing.is_soft and self._trace.uses_of(self._outputs) & {"softmax", "log_softmax"}:
            return True
        if self._produced_scale is not None and not self._has_softmax:  # confident sigmoids may sum to 1 too
            return False
        return _sums_to_one(self._outputs, axis) or _sums_to_one(self._outputs.exp(), axis)

    def _refuse_time_major(self, pairing: Pairing) -> None:
        if pairing == Pairing(-1) and self._outputs.ndim == 3:
            rows, positions, classes = self._outputs.shape
            if self._was_used(pairing, self._outputs.reshape(positions, rows, classes).transpose(0, 1)):
                raise JaglineError(
                    "the outputs are time-major and the targets are not; return outputs of [rows, positions, classes]"
                )

    def _refuse_unshifted_copy(self) -> None:
        """Labels that repeat the input are a causal model's, which must be shifted, or an autoencoder's."""
        counted = self._targets != IGNORED
        if self._targets.ndim != 2 or len(self._targets[counted].unique()) < 3:
            return
        for name, column in self._others.items():
            is_alike = isinstance(column, Tensor) and column.shape == counted.shape
            if is_alike and (column == self._targets)[counted].all():
                raise JaglineError(
                    f"the labels repeat the input {name!r}, and nothing shows whether a position predicts its own "
                    "label or the next; give the model its labels, or give a loss that calls torch's cross_entropy, "
                    f"or {OWN_METRIC}"
                )


def _sums_to_one(values: Tensor, axis: int) -> bool:
    """The tolerance allows for half precision."""
    return bool((values >= 0).all() and ((values.double().sum(axis) - 1).abs() < 0.01).all())
