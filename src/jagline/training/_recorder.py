"""Worker 0's bookkeeping: the log, the best model, checkpoints and callbacks."""

import math
import time
from pathlib import Path
from typing import Any

from jagline._errors import JaglineError, choices
from jagline._messages import note, say
from jagline.cluster._status import Activity
from jagline.runs._checkpoints import Checkpoints
from jagline.runs._history import History
from jagline.runs._remote import push
from jagline.runs._run import step_name
from jagline.training._callbacks import Event
from jagline.training._display import Display
from jagline.training._state import TrainState
from jagline.training.evaluation._evaluator import Evaluated, Evaluator
from jagline.training.evaluation._metrics import is_best_when_lowest
from jagline.training.evaluation._predictions_file import write_predictions
from jagline.training.start._settings import sample_datasets
from jagline.training.step._losses import add_totals, mean_losses
from jagline.training.step._results import Outcome, Verdict


class Listener:
    """What the loop tells of its work. This base, which all workers but the first have, does nothing."""

    def stepped(self, outcome: Outcome, verdict: Verdict) -> bool:
        """Returns whether the run should end."""
        return False

    def check_scores(self, scores: dict[str, float]) -> None:
        """Raise if the scores cannot pick the best model."""

    def validated(self, evaluated: Evaluated) -> bool:
        """Returns whether the run should end."""
        return False

    def log(self, valid_scores: dict[str, float]) -> None:
        pass

    def checkpoint_is_due(self) -> bool:
        return False

    def save(self) -> None:
        pass

    def finish(self) -> None:
        pass


class Recorder(Listener):
    def __init__(self, state: TrainState, run: Path, evaluator: Evaluator | None) -> None:
        job, progress = self._job, self._progress = state.job, state.progress
        self._run, self._evaluator, self._status, self._watch = run, evaluator, state.group.status, state.watch
        self._checkpoints, self._stream = Checkpoints(run), state.tables.stream
        self._history = History(run, progress, tensorboard=job.logging.tensorboard)
        self._display = Display(
            progress, shown=job.logging.progress, may_stop_early=job.validation.patience is not None
        )
        self._last_line = time.monotonic(), progress.rows

    def close(self) -> None:
        self._display.close()
        self._history.close()

    def stepped(self, outcome: Outcome, verdict: Verdict) -> bool:
        losses = outcome.losses if verdict == "updated" else {}
        add_totals(self._progress.losses_since_line, losses)
        self._progress.skipped_since_line += verdict != "updated"
        self._progress.gradient_norm = math.nan if verdict in ("empty", "bad loss") else float(outcome.norm)
        self._display.stepped(losses)
        return bool(self._job.callbacks) and self._call_back("step", mean_losses(losses))

    def check_scores(self, scores: dict[str, float]) -> None:
        self._deciding_score(scores)

    def validated(self, evaluated: Evaluated) -> bool:
        """Keep the model if it is the best so far."""
        progress, options = self._progress, self._job.validation
        with self._status.doing(Activity.NO_TIMEOUT):
            if options.write_predictions:
                path = self._run / "predictions" / f"{step_name(progress.step)}.parquet"
                write_predictions(path, evaluated, self._job.target)
            progress.stale_validations += 1
            if self._is_best(evaluated.scores):
                progress.best = self._checkpoints.save_best(
                    self._job.model, progress.step, evaluated.scores, self._stream
                )
                progress.stale_validations = 0
        return self._call_back("validation", evaluated.scores) or progress.stale_validations >= (
            options.patience or math.inf
        )

    def log(self, valid_scores: dict[str, float]) -> None:
        progress, now = self._progress, time.monotonic()
        scores = mean_losses(progress.losses_since_line) | {
            f"valid_{name}": value for name, value in valid_scores.items()
        }
        if self._job.logging.valid_batch and self._evaluator is not None:
            turn = progress.step // self._job.logging.every
            if (loss := self._evaluator.loss_of_batch(turn, progress.step, int(progress.epochs))) is not None:
                scores["valid_batch_loss"] = loss
        line: dict[str, Any] = {"step": progress.step, "epoch": round(progress.epochs, 6), "rows": progress.rows}
        if progress.step:
            speed = (progress.rows - self._last_line[1]) / max(now - self._last_line[0], 1e-9)
            rate = float(self._job.optimizer.param_groups[0].get("lr") or 0)
            line |= {
                "lr": rate,
                "skipped": progress.skipped_since_line,
                "gradient_norm": progress.gradient_norm,
                "rows_per_second": round(speed),
            }
        line |= {f"seconds_{phase}": round(spent, 4) for phase, spent in self._watch.seconds.items() if spent}
        self._history.add(line | {f"loss_{name}" if name in line else name: value for name, value in scores.items()})
        self._display.logged(scores, important=bool(valid_scores) or progress.finished)
        progress.losses_since_line, progress.skipped_since_line = {}, 0
        self._last_line = time.monotonic(), progress.rows
        self._watch.restart()

    def checkpoint_is_due(self) -> bool:
        step, every = self._progress.step, self._job.checkpoint_every
        interval = every(step) if callable(every) else every  # True is an interval of 1, and False none
        return bool(step and interval and step % int(interval) == 0)

    def save(self) -> None:
        job, progress = self._job, self._progress
        with self._status.doing(Activity.NO_TIMEOUT):
            progress.log_bytes = self._history.sync()
            progress.datasets = sample_datasets(job, progress.step)
            path = self._checkpoints.save(
                job.model, job.optimizer, progress, job.recovery.keep_checkpoints, self._stream
            )
            push(self._run)
        note(f"saved {path.name}")
        self._call_back("checkpoint", {}, path)

    def finish(self) -> None:
        progress, best = self._progress, self._progress.best
        if self._job.logging.progress and progress.step < progress.total_steps:
            waited = progress.stale_validations >= (self._job.validation.patience or math.inf)
            reason = f"{progress.stale_validations} validations brought no gain" if waited else "a callback asked to"
            say(f"stopped early at step {progress.step}: {reason}")
        if self._job.logging.progress and best is not None:
            name, sign = self._deciding_score(best.scores)
            say(f"kept the model of step {best.step}, with the {'highest' if sign > 0 else 'lowest'} validation {name}")
        self._call_back("end", best.scores if best else {})

    def _call_back(self, kind: Any, scores: dict[str, float], path: Path | None = None) -> bool:
        if not self._job.callbacks:
            return False
        step, model = self._progress.step, self._job.model
        event = Event(kind=kind, step=step, model=model, scores=dict(scores), path=path or self._run)
        with self._status.doing(Activity.NO_TIMEOUT):
            for callback in self._job.callbacks:
                callback(event)
        return event._stopped

    def _deciding_score(self, scores: dict[str, float]) -> tuple[str, int]:
        """The name of the score that picks the best model, and 1 if higher is better or -1 if lower is."""
        options = self._job.validation
        name = options.best or next(iter(scores))
        if name not in scores:
            raise JaglineError(
                f"validation has no score named {name!r} to pick the best model; {choices(name, scores)}"
            )
        return name, -1 if options.direction == "min" or (
            options.direction is None and is_best_when_lowest(name)
        ) else 1

    def _is_best(self, scores: dict[str, float]) -> bool:
        (name, sign), best = self._deciding_score(scores), self._progress.best
        before = math.nan if best is None else best.scores.get(name, math.nan)
        return math.isnan(before) or sign * scores[name] > sign * before  # with no usable score, the last model is kept
