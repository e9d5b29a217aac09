"""Progress on standard error."""

import math
import sys
import time
from collections import deque
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

from jagline.runs._progress import Progress
from jagline.training.step._losses import LossTotals, mean_losses
from jagline.util._messages import note, say

_LINE_SECONDS = 5.0  # plain lines come no faster than this, except for validations
_BAR_SECONDS = 0.1
_TEXT_BAR_WIDTH = 30
_WARM_UP_STEPS = 4
_RECENT_SECONDS, _MARKS = 20.0, 20  # the rate is measured over this many seconds, from this many samples


def is_notebook() -> bool:
    return type(sys.stderr).__module__.startswith(("ipykernel", "google.colab"))


class Display:
    """A bar on a terminal or in a notebook, and plain lines elsewhere."""

    def __init__(
        self, progress: Progress, *, shown: bool, may_stop_early: bool, compiling: bool, in_notebook: bool
    ) -> None:
        self._progress, self._shown = progress, shown
        self._at_most = "at most " if may_stop_early else ""
        self._said = time.monotonic()
        self._drawn = -math.inf
        self._marks = deque([(self._said, progress.step, progress.rows)], _MARKS)
        self._warm_step = progress.step + (_WARM_UP_STEPS if compiling else 1)
        self._bar: bars.Progress | _TextBar | None = None
        if shown and in_notebook:
            self._bar, self._task = _TextBar(), bars.TaskID(0)
        elif shown and sys.stderr.isatty():
            columns = [bars.TextColumn("step"), bars.MofNCompleteColumn(), bars.BarColumn()]
            self._bar = bars.Progress(
                *columns, "{task.description}", console=Console(stderr=True), redirect_stdout=False
            )
            self._task = self._bar.add_task("", total=progress.total_steps, completed=progress.step)
            self._bar.start()

    def stepped(self, losses: LossTotals) -> None:
        done, now = self._progress, time.monotonic()
        if self._bar is not None and now > self._drawn + _BAR_SECONDS:
            self._drawn = now
            text = f"loss {mean_losses(losses).get('loss', math.nan):.4f}  {self._pace()}"
            self._bar.update(
                self._task, total=self._progress.total_steps, completed=self._progress.step, description=text
            )
        if done.step == self._warm_step < done.total_steps:  # the first steps may have compiled
            self._marks.clear()
        if not self._marks or now > self._marks[-1][0] + _RECENT_SECONDS / _MARKS:
            self._marks.append((now, done.step, done.rows))

    def logged(self, scores: dict[str, float], *, important: bool) -> None:
        done = self._progress
        parts = [f"step {done.step}/{done.total_steps}", f"epoch {done.epochs:.2f}"]
        parts += [f"{name} {value:{'.4f' if abs(value) < 1e4 else '.4g'}}" for name, value in scores.items()]
        text = "  ".join([*parts, self._pace()] if self._bar is None and done.step else parts).rstrip()
        now = time.monotonic()
        if self._shown and (important or (self._bar is None and now > self._said + _LINE_SECONDS)):
            self._said = now
            if isinstance(self._bar, _TextBar):
                self._bar.clear()
            say(text)
        else:
            note(text)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.update(self._task, total=self._progress.total_steps, completed=self._progress.step)
            self._bar.stop()

    def _pace(self) -> str:
        done, (since, step, rows) = self._progress, self._marks[0]
        if done.step == step:
            return ""
        seconds = max(time.monotonic() - since, 1e-9)
        left = 0 if done.finished else (done.total_steps - done.step) * seconds / (done.step - step)
        speed = (done.rows - rows) / seconds
        digits = 0 if speed >= 10 else 2
        return f"{speed:,.{digits}f} rows/s  {self._at_most if left else ''}{timedelta(seconds=round(left))} left"


class _TextBar:
    """A notebook follows a carriage return, from a worker's process too, and none of a terminal's other controls."""

    def __init__(self) -> None:
        self._line = self._description = ""

    def update(self, task: bars.TaskID, *, total: int, completed: int, description: str | None = None) -> None:
        self._description = description or self._description
        filled = _TEXT_BAR_WIDTH * completed // max(total, 1)
        self._show(f"step {completed}/{total} {'█' * filled:░<{_TEXT_BAR_WIDTH}} {self._description}")

    def clear(self) -> None:
        self._show("", end="\r")

    def stop(self) -> None:
        self._show(self._line, end="\n")

    def _show(self, line: str, end: str = "") -> None:
        print(f"\r{line:<{len(self._line)}}", end=end, file=sys.stderr, flush=True)
        self._line = line
