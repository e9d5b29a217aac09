"""Reading from the autograd graph how a loss was reduced to one number: as a sum, or as a mean over how many terms.

A slice's own number is not enough for the step's, since a mean over tokens, or with class weights, counts for more
in a slice that has more of them. torch documents the `_saved_` attributes of a `grad_fn`, for inspection.
"""

import math
import re
from typing import Any

from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from jagline.util._errors import JaglineError

_LINEAR = re.compile(r"(Add|Sub|Rsub|Neg|Mul|Div|ToCopy|Clone|View|Squeeze|Unsqueeze|Alias)Backward[0-9]")
_IN_A_PENALTY = re.compile(r"(Sum|Mean|Pow|Abs|Norm|LinalgVectorNorm)Backward[0-9]")
_SUM, _MEAN = 2, 1  # the values of torch's `reduction`

Count = Tensor | float | None  # None for a sum


class CannotCut(JaglineError):
    """This way of cutting a step into slices does not suit the loss. Every worker raises it at the same point."""


def counts_behind(loss: Tensor) -> list[Count]:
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
        raise CannotCut(f"the loss is not a plain sum or mean, since it goes through {name.partition('Backward')[0]}")
    if name.startswith("Div") and reduced and all(count is None for count in reduced[0]):
        with _disable_current_modes():  # under a dispatch mode, torch cannot unpack a divisor that is a Python number
            return [other.detach().clone() if isinstance(other := node._saved_other, Tensor) else other]
    return [count for counts in reduced for count in counts]


def _is_a_penalty(node: Any) -> bool:
    """Whether it is a function of one parameter alone, such as its squared norm, and so the same for each slice."""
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
