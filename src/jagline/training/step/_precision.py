"""Lower precision: autocast, and the loss scale that keeps float16 gradients from vanishing."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch

from jagline._numbers import Number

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
