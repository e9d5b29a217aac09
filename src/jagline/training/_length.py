"""How many steps a run has."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, takewhile

from jagline.loading._plan import Plan


@dataclass(frozen=True)
class Length:
    """Under a shuffled token budget each epoch has its own number of steps, and counting them takes a pass over the
    rows' lengths. So that training need not wait for that, the epochs to come are estimated by the current one.
    """

    plan: Plan
    epochs: int
    steps: int | None  # if they were given, or have been counted

    @classmethod
    def of(cls, plan: Plan, *, epochs: int | None, steps: int | None, must_be_known: bool) -> "Length":
        epochs = int(epochs or 1)
        if steps is None and (must_be_known or plan.has_even_epochs):
            steps = plan.first_step(epochs)
        return cls(plan, epochs, steps and int(steps))

    def exactly(self) -> int:
        """The true total, even if that takes a pass over the rows' lengths for each epoch."""
        return self.steps or self.plan.first_step(self.epochs)

    def after(self, done: int) -> int:
        """The total, as far as it is known after so many steps. It is exact from the last epoch's first step on."""
        if self.steps is not None:
            return self.steps
        epoch = min(self.plan.position(max(done - 1, 0))[0], self.epochs - 1)
        return self.plan.first_step(epoch) + (self.epochs - epoch) * self.plan.steps_in(epoch)

    def numbers(self, first: int) -> Iterator[int]:
        """The step numbers from `first` to the end of the run."""
        return takewhile(lambda number: number < self.after(number), count(first))

    def compared_with(self, total: int, done: int) -> int:
        """This run's total, to compare with a checkpoint's `total`: exact if that one was, and else an estimate."""
        estimate = self.after(done)
        return total if estimate != total and self.exactly() == total else estimate
