"""How far a run has come: all that a checkpoint holds besides tensors."""

from dataclasses import dataclass, field
from typing import Any

STEPS_BEFORE_DOUBLING = 2000


@dataclass
class LossScale:
    """torch's GradScaler rule. That class itself cannot see row gradients, or share its decision among workers."""

    factor: float = 2.0**16
    good_steps: int = 0

    def succeeded(self) -> None:
        self.good_steps += 1
        if self.good_steps == STEPS_BEFORE_DOUBLING:
            self.factor, self.good_steps = self.factor * 2, 0

    def back_off(self) -> bool:
        """Halve the scale. False if it is already 1, so that it cannot be what overflowed."""
        was_scaled = self.factor > 1
        self.factor, self.good_steps = max(1.0, self.factor / 2), 0
        return was_scaled


@dataclass
class Best:
    step: int
    scores: dict[str, float]
    checksum: str


@dataclass(kw_only=True)
class Progress:
    slices: int
    first_slices: int  # before a resume on more workers raised them
    total_steps: int
    step: int = 0
    epochs: float = 0.0
    rows: int = 0
    finished: bool = False
    step_open: bool = False  # the step's validation and log line are still to come
    validation_due: bool = False
    best: Best | None = None
    stale_validations: int = 0
    skipped_in_a_row: int = 0
    skipped_since_line: int = 0
    losses_since_line: dict[str, Any] = field(default_factory=dict)  # each term's sum and count
    gradient_norm: float = 0.0
    log_bytes: int = 0
    loss_scale: LossScale = field(default_factory=LossScale)
    datasets: dict[str, Any] = field(default_factory=dict)  # what recognises a Dataset, which has no fingerprint

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Progress":
        nested: dict[str, Any] = {
            "best": fields["best"] and Best(**fields["best"]),
            "loss_scale": LossScale(**fields["loss_scale"]),
        }
        return cls(**fields | nested)
