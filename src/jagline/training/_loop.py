"""The training loop, as every worker runs it."""

import math
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from jagline._errors import JaglineError
from jagline._messages import logging_to, note, say
from jagline.cluster._group import Group
from jagline.cluster._options import member_name
from jagline.cluster._status import Activity
from jagline.cluster._worker import log_path
from jagline.training._evaluation import Evaluator
from jagline.training._feed import Feed, Step
from jagline.training._folder import LOGS
from jagline.training._job import Job
from jagline.training._loss import LossReader
from jagline.training._recorder import Recorder
from jagline.training._resume import Start
from jagline.training._step import Outcome, Stepper
from jagline.training._stopwatch import Stopwatch
from jagline.training._workplace import Workplace, workplace

_SHOWN_ROWS = 16


def train(job: Job, run: Path, start: Start, everyone: Group) -> int:
    """Train to the end, or to a stop signal, whose number is returned after a checkpoint. The last ranks serve."""
    workers = everyone.size - job.servers
    with logging_to(log_path(run / LOGS, everyone.rank, workers)):
        note(f"{member_name(everyone.rank, workers, job.servers)} starts at step {start.progress.step}")
        with workplace(job, start, everyone) as place, ExitStack() as cleanup:
            return 0 if place is None else _Loop(job, run, start, place, cleanup).run()


class _Loop:
    def __init__(self, job: Job, run: Path, start: Start, place: Workplace, cleanup: ExitStack) -> None:
        group, split = place.group, place.split
        self._job, self._group, self._split, self._place = job, group, split, place
        self._progress = progress = start.progress
        self._stop_signal = 0
        self._watch = Stopwatch()
        loss = LossReader(job.loss, job.target)
        self._evaluator = (
            None
            if job.valid is None
            else Evaluator(
                model=job.model,
                feed=Feed(job.valid, job.transform, job.seed, group),
                loss=loss,
                metrics=job.metrics,
                target=job.target,
                precision=job.precision,
                keep_outputs=job.validation.write_predictions,
                settle=split.settle,
            )
        )
        stepper = Stepper(job, group, loss, progress.loss_scale, split, self._watch)
        self._stepper = cleanup.enter_context(closing(stepper))
        self._recorder = None
        if group.rank == 0:
            self._recorder = cleanup.enter_context(
                closing(Recorder(job, run, progress, group.status, self._evaluator, split.stream))
            )
        feed = Feed(job.train, job.transform, job.seed, group)
        self._steps = cleanup.enter_context(closing(feed.steps(progress.step, progress.total_steps, progress.slices)))

    def run(self) -> int:
        progress, status = self._progress, self._group.status
        status.step = progress.step
        status.tick()
        self._watch.restart()
        if progress.step_open:
            self._close_step(ending=False)
        while not (progress.finished or self._stop_signal):
            status.step = progress.step
            ending = self._take(next(self._steps))
            self._close_step(ending=ending)
        if progress.finished and self._recorder:
            self._recorder.finish()
        return self._stop_signal

    def _take(self, step: Step) -> bool:
        """Returns whether a callback ends the run."""
        job, progress = self._job, self._progress
        self._watch.lap("data")
        self._place.set_rates(step.number)
        outcome = self._stepper.take(step)
        self._watch_for_divergence(step, outcome)
        self._stop_signal = outcome.stop_signal
        progress.step, progress.epochs, progress.rows = step.number + 1, step.epochs[1], progress.rows + len(step.rows)
        progress.step_open, progress.validation_due = True, self._validation_follows(step)
        ending = self._recorder is not None and self._recorder.stepped(outcome)
        ending = self._exchange(ending)[0] if job.callbacks else False
        self._watch.lap("update")
        return ending

    def _close_step(self, *, ending: bool) -> None:
        """Validate, log and save, as far as they are due. A stop signal leaves the validation to the resume."""
        progress, recorder = self._progress, self._recorder
        ending = ending or progress.step >= progress.total_steps
        scores: dict[str, float] | None = {}
        if self._evaluator is not None and (progress.validation_due or ending):
            scores, enough = self._validate(self._evaluator)
            ending = ending or enough
            self._watch.lap("validation")
        if scores is not None:
            progress.step_open, progress.validation_due, progress.finished = False, False, ending
            if recorder and (scores or ending or progress.step % self._job.logging.every == 0):
                recorder.log(scores, self._watch.seconds)
                self._watch.restart()
        if recorder and (progress.finished or self._stop_signal or recorder.checkpoint_is_due()):
            recorder.save()
            self._watch.lap("saving")

    def _validate(self, evaluator: Evaluator) -> tuple[dict[str, float] | None, bool]:
        """The scores, or None if a stop signal came first, and whether the run should end."""
        try:
            evaluated = evaluator.run(self._progress.step, int(self._progress.epochs))
            if evaluated is not None and self._recorder:
                self._recorder.deciding_score(evaluated.scores)
        except Exception:
            if self._recorder and self._progress.step and self._group.status.activity != Activity.WAITING:
                with suppress(Exception):
                    self._recorder.save()  # a mistake in a metric must not cost the training before it
            raise
        enough = evaluated is not None and self._recorder is not None and self._recorder.validated(evaluated)
        verdicts = self._exchange([evaluated and evaluated.scores, enough, self._group.status.stop_signal])
        self._stop_signal = max(self._stop_signal, *(stop_signal for _, _, stop_signal in verdicts))
        return verdicts[0][0], verdicts[0][1]

    def _exchange(self, nest: Any) -> list[Any]:
        self._split.settle()
        return self._group.exchange(nest)

    def _validation_follows(self, step: Step) -> bool:
        options = self._job.validation
        if options.every_steps is not None:
            return (step.number + 1) % options.every_steps == 0
        interval = options.every_epochs or 1.0
        return math.floor(step.epochs[1] / interval + 1e-9) > math.floor(step.epochs[0] / interval + 1e-9)

    def _watch_for_divergence(self, step: Step, outcome: Outcome) -> None:
        progress = self._progress
        if outcome.result == "updated":
            progress.skipped_in_a_row = 0
        if not outcome.result.startswith("bad"):
            return
        progress.skipped_in_a_row += 1
        rows = ", ".join(map(str, step.rows[:_SHOWN_ROWS]))
        more = f" and {len(step.rows) - _SHOWN_ROWS} more" if len(step.rows) > _SHOWN_ROWS else ""
        what = f"step {step.number} has a non-finite {outcome.result.removeprefix('bad ')}, on rows {rows}{more}"
        how = f"run.loader().batch_at({step.number}) or `jagline inspect RUN --step {step.number}` gives that batch"
        if progress.skipped_in_a_row >= self._job.recovery.max_skipped_steps:
            raise JaglineError(
                f"{what}. That makes {progress.skipped_in_a_row} in a row; "
                f"lower the learning rate, or check the data: {how}"
            )
        if self._recorder:
            say(f"warning: {what}, and is skipped. {how}")
