"""What a step came to, and reading that from a GPU without making the host wait."""

import math
from collections import deque
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from jagline.training._feed import Step
from jagline.training._logged import without_logged
from jagline.training.step._losses import BAD_LOSS, LossTotals, Term
from jagline.util._errors import JaglineError
from jagline.util._numbers import Number, has_graphs

Verdict = Literal["updated", "empty", "overflow", "bad loss", "bad gradient"]

_MOST_LATE = 16  # steps; this also bounds the batches that the device holds


class Outcome(NamedTuple):
    losses: LossTotals
    norm: Number
    stop_signal: int
    stacked: Tensor | None = None  # those of `numbers` that are tensors, for one copy to the host

    @property
    def numbers(self) -> list[Number]:
        return [self.norm, *(number for term in self.losses.values() for number in term)]

    def with_numbers(self, numbers: list[float]) -> "Outcome":
        terms = map(Term, numbers[1::2], numbers[2::2])
        return Outcome(dict(zip(self.losses, terms, strict=True)), numbers[0], self.stop_signal)

    def verdict(self) -> Verdict:
        """Of an outcome that has been read. It is the same on every worker, so they all skip a step or none does."""
        if any(term.count < 0 for term in self.losses.values()):
            raise JaglineError(BAD_LOSS)
        means = [total / count for total, count in without_logged(self.losses).values() if count]
        if not (means and math.isfinite(sum(means))):
            return "bad loss" if means else "empty"
        return "updated" if math.isfinite(self.norm) else "bad gradient"


class _Pending(NamedTuple):
    step: Step
    outcome: Outcome
    copy: Tensor | None
    copied: torch.cuda.Event | None


class LateOutcomes:
    """Steps in their order, each with its outcome as floats once the device has got that far."""

    def __init__(self) -> None:
        self._pending: deque[_Pending] = deque()

    def add(self, step: Step, outcome: Outcome) -> None:
        copy, copied = outcome.stacked, None
        if copy is not None and has_graphs(copy.device):
            copy, copied = copy.to("cpu", non_blocking=True), torch.get_device_module(copy.device).Event()
            copied.record()
        self._pending.append(_Pending(step if copy is None else step._replace(slices=[]), outcome, copy, copied))

    def take(self, *, wait: bool) -> Iterator[tuple[Step, Outcome]]:
        """Those that are ready, or with `wait` all."""
        while self._pending and (wait or len(self._pending) > _MOST_LATE or _is_ready(self._pending[0])):
            step, outcome, copy, copied = self._pending.popleft()
            if copied is not None:
                copied.synchronize()
            if copy is not None:
                values = iter(copy.tolist())
                outcome = outcome.with_numbers([next(values) if isinstance(n, Tensor) else n for n in outcome.numbers])
            yield step, outcome


def _is_ready(pending: _Pending) -> bool:
    return pending.copy is None or (pending.copied is not None and pending.copied.query())
