"""Lower precision: autocast, and the loss scale that keeps float16 gradients from vanishing."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch

Precision = Literal["float32", "bfloat16", "float16"]

_STEPS_BEFORE_DOUBLING = 2000


def autocast(precision: Precision, device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if precision == "float32" else torch.autocast(device.type, getattr(torch, precision))


@dataclass
class LossScale:
    """torch's GradScaler rule. That class itself cannot see row gradients, or share its decision among workers."""

    factor: float = 2.0**16
    good_steps: int = 0

    def succeeded(self) -> None:
        self.good_steps += 1
        if self.good_steps == _STEPS_BEFORE_DOUBLING:
            self.factor, self.good_steps = self.factor * 2, 0

    def back_off(self) -> bool:
        """Halve the scale. False if it is already 1, so that it cannot be what overflowed."""
        was_scaled = self.factor > 1
        self.factor, self.good_steps = max(1.0, self.factor / 2), 0
        return was_scaled
