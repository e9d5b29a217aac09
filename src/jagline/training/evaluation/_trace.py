"""What one forward pass shows about the model's outputs: the operations that made them, and how the loss used them."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from jagline.training.step._losses import IGNORED

Scale = Literal["logits", "probabilities", "log-probabilities"]

_PRODUCTS = {"matmul", "mm", "bmm", "mv", "dot", "einsum"}
_GIVES: dict[str, Scale | None] = {
    **dict.fromkeys(["sigmoid", "expit", "hardsigmoid", "softmax", "softmin", "gumbel_softmax"], "probabilities"),
    **dict.fromkeys(["log_sigmoid", "log_softmax"], "log-probabilities"),
    **dict.fromkeys(["linear", "conv1d", "conv2d", "conv3d", "logit", *_PRODUCTS], "logits"),
}
# These may squash logits into 0 to 1, as in a sigmoid that is written out, or may not.
_SQUASHING = {"exp", "tanh", "erf", "ndtr", "clamp", "clip", "hardtanh"}
_TAKES: dict[str, Scale] = {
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
    """Each counted position's best and true class as one number, sorted. The classes are on the last axis.

    These show which outputs met which labels, whatever was reshaped, masked or normalised on the way to the loss.
    """
    classes = classes.reshape(-1).long()
    return (scores.argmax(-1).reshape(-1) * scores.shape[-1] + classes)[classes >= 0].sort().values.cpu()


class Trace(TorchFunctionMode):
    """Follows each tensor's scale through torch's functions. It sees nothing inside TorchScript or onnxruntime."""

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

    def made_as(self, tensor: Tensor) -> Scale | None:
        return "logits" if isinstance(tensor, nn.Parameter) else self._scales.get(tensor)

    def uses_of(self, tensor: Tensor) -> set[str]:
        """The functions that were given these values, in any shape."""
        total = tensor.double().sum().item()
        alike = (use for use in self._uses if use[1] == tensor.numel())
        return {name for name, _, other in alike if math.isclose(other, total, rel_tol=1e-4)}

    def has_softmax_like(self, tensor: Tensor) -> bool:
        """Whether a softmax was taken of this many values."""
        return any(name.endswith("softmax") and size == tensor.numel() for name, size, _ in self._uses)

    def used_as(self, tensor: Tensor) -> Scale | None:
        scales = {_TAKES[name] for name in self.uses_of(tensor)}
        return scales.pop() if len(scales) == 1 else None

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "").strip("_").removeprefix("special_")
        inputs = list(_tensors([*args, *kwargs.values()]))
        if name in _TAKES and inputs and inputs[0].layout == torch.strided:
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
        each = [self.made_as(tensor) for tensor in inputs]
        scales = set(each) - {None}
        if name in _PRODUCTS and set(each) == {"probabilities"}:  # a mixture
            return "probabilities"
        if name in _GIVES:
            return _GIVES[name]
        if name in ("exp", "log"):
            known: dict[Any, Scale] = {
                ("exp", "log-probabilities"): "probabilities",
                ("log", "probabilities"): "log-probabilities",
            }
            return known.get((name, each[0]))
        if "logits" in scales:
            return None if name in _SQUASHING else "logits"
        return scales.pop() if len(scales) == 1 else None


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors(value)
