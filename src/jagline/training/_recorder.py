"""Worker 0's bookkeeping: the progress display, the log, the best model, checkpoints and callbacks."""

import math
import sys
import time
from collections import deque
from dataclasses import replace
from datetime import timedelta
from typing import Any, Literal, Self, get_args

from rich import progress as bars
from rich.console import Console

from jagline.cluster._status import Activity
from jagline.runs._checkpoints import SavedCheckpoint, Saver
from jagline.runs._layout import PREDICTIONS, Progress, step_name
from jagline.runs._storage import RunStorage
from jagline.runs._trackers import History
from jagline.training._callbacks import Event, EventKind, LateCheckpoint, subscribers_of
from jagline.training._job import Job
from jagline.training._losses import LossTotals, add_totals, mean_losses
from jagline.training._state import DRIFTED, TrainState
from jagline.training.evaluation._evaluator import EvaluationResult, Evaluator, write_predictions
from jagline.training.evaluation._metrics import hiding_process_group
from jagline.training.objects._watch import GENERATORS, MISSING, Watch
from jagline.training.start._identity import sample_datasets
from jagline.training.step._update import Outcome, StepVerdict
from jagline.util._errors import JaglineError
from jagline.util._messages import note, say, shown_score

# --- Progress on standard error.

_LINE_SECONDS = 5.0  # plain lines come no faster than this, except for validations
_BAR_SECONDS = 0.1
_TEXT_BAR_WIDTH = 30
_WARM_UP_STEPS = 4
_RECENT_SECONDS, _MARKS = 20.0, 20  # the rate is measured over this many seconds, from this many samples


def is_notebook() -> bool:
    return type(sys.stderr).__module__.startswith(("ipykernel", "google.colab"))


class Display:
    """A bar on a terminal or in a notebook, and plain lines elsewhere."""

    def __init__(self, job: Job, progress: Progress) -> None:
        self._progress, self._shown = progress, job.logging.progress
        self._at_most = "at most " if job.validation.patience else ""
        self._said = time.monotonic()
        self._drawn = -math.inf
        self._marks = deque([(self._said, progress.step, progress.rows)], _MARKS)
        self._warm_step = progress.step + (_WARM_UP_STEPS if job.compile else 1)
        self._bar: bars.Progress | _TextBar | None = None
        if self._shown and job.in_notebook:
            self._bar, self._task = _TextBar(), bars.TaskID(0)
        elif self._shown and sys.stderr.isatty():
            columns = "step", bars.MofNCompleteColumn(), bars.BarColumn(), "{task.description}"
            self._bar = bars.Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
            self._task = self._bar.add_task("", total=progress.total_steps, completed=progress.step)
            self._bar.start()

    def on_step(self, losses: LossTotals) -> None:
        done, now = self._progress, time.monotonic()
        if self._bar is not None and now > self._drawn + _BAR_SECONDS:
            self._drawn = now
            text = f"loss {mean_losses(losses).get('loss', math.nan):.4f}  {self._rate_and_time_left()}"
            self._bar.update(self._task, total=done.total_steps, completed=done.step, description=text)
        if done.step == self._warm_step < done.total_steps:  # the first steps may have compiled
            self._marks.clear()
        if not self._marks or now > self._marks[-1][0] + _RECENT_SECONDS / _MARKS:
            self._marks.append((now, done.step, done.rows))

    def on_log_line(self, scores: dict[str, float], *, important: bool) -> None:
        done = self._progress
        parts = [f"step {done.step}/{done.total_steps}", f"epoch {done.epochs:.2f}"]
        parts += [f"{name} {shown_score(value)}" for name, value in scores.items()]
        text = "  ".join([*parts, self._rate_and_time_left()] if self._bar is None and done.step else parts).rstrip()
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

    def _rate_and_time_left(self) -> str:
        done, (since, step, rows) = self._progress, self._marks[0]
        if done.step == step:
            return ""
        seconds = max(time.monotonic() - since, 1e-9)
        left = 0 if done.finished else (done.total_steps - done.step) * seconds / (done.step - step)
        speed = (done.rows - rows) / seconds
        digits = 0 if speed >= 10 else 2
        return f"{speed:,.{digits}f} rows/s  {self._at_most if left else ''}{timedelta(seconds=round(left))} left"


class _TextBar:
    """A progress bar for notebooks, which obey a carriage return but none of a terminal's other control codes."""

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


# --- Logging, saving and callbacks.

AUTO_STEPS = 1000  # between checkpoints, under `checkpoint_every="auto"`


class Listener:
    """What the training loop reports to. Worker 0 has a `Recorder`; other workers use this base, which does nothing."""

    def on_step(self, outcome: Outcome, verdict: StepVerdict) -> bool:
        """Returns whether the run should end."""
        return False

    def on_validation(self, evaluated: EvaluationResult) -> bool:
        """Returns whether the run should end."""
        return False

    def run_callbacks(self, kind: EventKind, scores: dict[str, float]) -> bool:
        """Returns whether a callback ends the run."""
        return False

    def log(self, valid_scores: dict[str, float]) -> None:
        pass

    def keep_model(self) -> None:
        """Keep the model as it is now. This is for runs without validation, where no score picks the best model."""

    def save(self, *, at_once: bool) -> None:
        """Unless `at_once`, the checkpoint may be written while training goes on."""

    def report_saves(self) -> None:
        """Report a checkpoint that the background thread has finished, or raise the error that it met."""

    def finish(self) -> None:
        pass


class Recorder(Listener):
    def __init__(self, state: TrainState, storage: RunStorage, evaluator: Evaluator | None) -> None:
        job, progress = self._job, self._progress = state.job, state.progress
        self._run, self._evaluator = storage.folder, evaluator
        self._status, self._stopwatch = state.group.status, state.stopwatch
        self._saver = Saver(storage, job.model, state.to_save, state.tables.stream)
        self._history = History(self._run, progress, job.logging._all_trackers)
        self._display = Display(job, progress)
        self._subscribers = {kind: subscribers_of(job.callbacks, kind) for kind in get_args(EventKind)}
        self._state = state
        self._shared_values = Watch(state.reach.holders if state.group.size > 1 and job.callbacks else ())
        self._started = self._last_line_time = time.monotonic()
        self._last_line_rows = progress.rows
        # The kinds of save whose snapshot memory is still to be prepared.
        self._saves_ahead: list[Literal["best", "checkpoint"]] = [] if evaluator is None else ["best"]
        every = AUTO_STEPS if job.checkpoint_every == "auto" else job.checkpoint_every
        if callable(every) or progress.step + (every or math.inf) < progress.total_steps:
            self._saves_ahead.append("checkpoint")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        self._display.close()
        with self._status.doing(Activity.NO_TIMEOUT):
            try:
                self._saver.close()
            finally:
                self._history.close(failed=error_type is not None)

    def on_step(self, outcome: Outcome, verdict: StepVerdict) -> bool:
        losses = outcome.losses if verdict == "updated" else {}
        add_totals(self._progress.losses_since_line, losses)
        if verdict != "updated":
            self._progress.skipped_since_line += 1
        self._progress.gradient_norm = math.nan if verdict in ("empty", "bad loss") else float(outcome.norm)
        self._display.on_step(losses)
        if verdict == "updated":  # only then has the optimiser made its state
            while self._saves_ahead:
                with self._status.doing(Activity.NO_TIMEOUT):
                    self._saver.prepare(self._saves_ahead.pop())
        return bool(self._subscribers["step"]) and self.run_callbacks("step", mean_losses(losses))

    def on_validation(self, evaluated: EvaluationResult) -> bool:
        """Keep the model if it is the best so far."""
        progress, options = self._progress, self._job.validation
        with self._status.doing(Activity.NO_TIMEOUT):
            if options.write_predictions:
                path = self._run / PREDICTIONS / f"{step_name(progress.step)}.parquet"
                write_predictions(path, evaluated, self._job.target)
            progress.stale_validations += 1
            is_early = progress.best is not None and progress.best.step * progress.epochs < 0.99 * progress.step
            if self._is_best(evaluated.scores) or (options._whole_epoch and is_early):
                self._stopwatch.lap("validation")
                progress.best = self._saver.save_best(progress.step, evaluated.scores)
                of_loss = self._job.loss_parameters().items()
                self._state.kept_loss = {name: each.detach().to("cpu", copy=True) for name, each in of_loss}
                self._stopwatch.lap("saving")
                progress.stale_validations = 0
        return progress.stale_validations >= (options.patience or math.inf)

    def log(self, valid_scores: dict[str, float]) -> None:
        progress, now = self._progress, time.monotonic()
        scores = mean_losses(progress.losses_since_line)
        scores |= {f"valid_{name}": value for name, value in valid_scores.items()}
        if self._job.logging.valid_batch and self._evaluator is not None:
            evaluator = replace(self._evaluator, when=(progress.step, int(progress.epochs)))
            if (loss := evaluator.loss_of_batch(progress.step // self._job.logging.every)) is not None:
                scores["valid_batch_loss"] = loss
        line: dict[str, Any] = {"step": progress.step, "epoch": round(progress.epochs, 6), "rows": progress.rows}
        if progress.step:
            speed = (progress.rows - self._last_line_rows) / max(now - self._last_line_time, 1e-9)
            rate = float(self._job.optimizer.param_groups[0].get("lr") or 0)
            line |= {"lr": rate, "skipped": progress.skipped_since_line, "gradient_norm": progress.gradient_norm}
            line["rows_per_second"] = round(speed)
        line |= {f"seconds_{phase}": round(spent, 4) for phase, spent in self._stopwatch.seconds.items() if spent}
        line |= {(f"loss_{name}" if name in line else name): value for name, value in scores.items()}
        with self._status.doing(Activity.NO_TIMEOUT):  # a tracker may wait long for its server
            self._history.add(line)
        self._display.on_log_line(scores, important=bool(valid_scores) or progress.finished)
        progress.losses_since_line, progress.skipped_since_line = {}, 0
        self._last_line_time, self._last_line_rows = time.monotonic(), progress.rows
        self._stopwatch.restart()

    def keep_model(self) -> None:
        with self._status.doing(Activity.NO_TIMEOUT):
            self._progress.best = self._saver.save_best(self._progress.step, {})

    def save(self, *, at_once: bool) -> None:
        job, progress = self._job, self._progress
        with self._status.doing(Activity.NO_TIMEOUT):
            self._report(self._saver.take_saved(wait=True))
            seconds = time.monotonic() - self._started if progress.finished else None
            progress.log_bytes, progress.datasets = self._history.size(), sample_datasets(job, progress.step, seconds)
            keep = job.recovery.keep_checkpoints
            self._saver.save_checkpoint(progress, keep, first=self._history.sync, at_once=at_once)
        self.report_saves()
        self._stopwatch.lap("saving")

    def report_saves(self) -> None:
        self._report(self._saver.take_saved(wait=False))

    def _report(self, saved: SavedCheckpoint | None) -> None:
        if saved is not None:
            note(f"saved {saved.path.name}")
            self.run_callbacks("checkpoint", {}, saved)
            self._stopwatch.lap("saving")

    def finish(self) -> None:
        progress, best = self._progress, self._progress.best
        if self._job.logging.progress and progress.step < progress.total_steps:
            waited = progress.stale_validations >= (self._job.validation.patience or math.inf)
            asker = "a callback or a hook" if self._job.hooks else "a callback"
            reason = f"{progress.stale_validations} validations brought no gain" if waited else f"{asker} asked to"
            say(f"stopped early at step {progress.step}: {reason}")
        if self._job.logging.progress and best is not None and best.scores:
            name, direction = self._job.selection_score(best.scores)
            extreme = "highest" if direction == "max" else "lowest"
            say(f"kept the model of step {best.step}, with the {extreme} validation {name}")
        self.run_callbacks("end", best.scores if best else {})

    def run_callbacks(self, kind: EventKind, scores: dict[str, float], saved: SavedCheckpoint | None = None) -> bool:
        if not self._subscribers[kind]:
            return False
        job, (step, path) = self._job, saved or (self._progress.step, self._run)
        make = Event if step == self._progress.step else LateCheckpoint
        event = make(kind=kind, step=step, model=job.model, optimizer=job.optimizer, scores=dict(scores), path=path)
        self._shared_values.accept()
        with self._status.doing(Activity.NO_TIMEOUT), hiding_process_group():
            for callback in self._subscribers[kind]:
                callback(event)
        if kind != "end":
            self._refuse_changed_values()
        return event._stopped

    def _refuse_changed_values(self) -> None:
        """Raise if a callback changed a value that all workers must share, and that no forward pass changes."""
        for change in self._shared_values.changes():
            is_setting = not (change.grew or isinstance(change.value, GENERATORS) or change.old.value is MISSING)
            is_log = self._state.reach.is_log(change.holder, change.key)
            if is_setting and not is_log and change.name not in self._state.attributes.changed:
                raise JaglineError(
                    f"{DRIFTED}: a callback changed {change.name}, and callbacks run on worker 0 alone; pass that "
                    "function in hooks="
                )

    def _is_best(self, scores: dict[str, float]) -> bool:
        (name, direction), best = self._job.selection_score(scores), self._progress.best
        sign = 1 if direction == "max" else -1
        before = math.nan if best is None else best.scores.get(name, math.nan)
        return math.isnan(before) or sign * scores[name] > sign * before  # with no usable score, the last model is kept
