"""Lower precision: autocast, and the loss scale that keeps float16 gradients from vanishing."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from jagline.runs._progress import STEPS_BEFORE_DOUBLING, LossScale
from jagline.util._numbers import Number, number_type, upload

Precision = Literal["float32", "bfloat16", "float16"]


def autocast(precision: Precision, device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if precision == "float32" else torch.autocast(device.type, getattr(torch, precision))


class Scaling(Protocol):
    @property
    def factor(self) -> Number:
        """What the loss is multiplied by before the backward pass."""


@dataclass(frozen=True)
class NoScaling:
    factor: float = 1.0


class DeviceLossScale:
    """`LossScale`'s rule in tensors. The host's copy, which is the one saved, follows as it reads each outcome."""

    def __init__(self, start: LossScale, device: torch.device) -> None:
        self.factor = upload(start.factor, number_type(device), device)
        self._good_steps = upload(start.good_steps, torch.int64, device)

    def advance(self, *, succeeded: Tensor, overflowed: Tensor) -> None:
        doubles = self._good_steps.add_(succeeded) == STEPS_BEFORE_DOUBLING
        self._good_steps.masked_fill_(doubles | overflowed, 0)
        self.factor.copy_((self.factor / 2).clamp(min=1).where(overflowed, self.factor * (1 + doubles)))
