"""The training loop, as every worker runs it, for `fit` and for `bench`."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from jagline._errors import JaglineError
from jagline._messages import logging_to, note, say
from jagline.cluster._group import Group
from jagline.cluster._options import member_name
from jagline.cluster._status import Activity
from jagline.cluster._trees import message
from jagline.cluster.spawning._worker import log_path
from jagline.runs._layout import LOGS
from jagline.runs._storage import RunStorage
from jagline.training._feed import Feed, Step
from jagline.training._job import Job
from jagline.training._recorder import Listener, Recorder
from jagline.training._state import TrainState, train_state
from jagline.training.evaluation._evaluator import Evaluator
from jagline.training.start._resume import Start
from jagline.training.step._graph import step_function
from jagline.training.step._results import LateOutcomes, Outcome, Verdict

_SHOWN_ROWS = 16


@message
class _AfterValidation(NamedTuple):
    scores: dict[str, float] | None  # from worker 0; None if a stop signal came first
    ends_run: bool
    stop_signal: int


def train(job: Job, storage: RunStorage, start: Start, everyone: Group) -> int:
    """Train to the end, or to a stop signal, whose number is returned after a checkpoint. The last ranks serve."""
    workers, progress = everyone.size - job.servers, start.progress
    with logging_to(log_path(storage.folder / LOGS, everyone.rank, workers)):
        note(f"{member_name(everyone.rank, workers, job.servers)} starts at step {progress.step}")
        with train_state(job, start, everyone) as state, ExitStack() as cleanup:
            if state is None:
                return 0
            evaluator, listener = _evaluator_for(state), Listener()
            if state.group.rank == 0:
                listener = cleanup.enter_context(closing(Recorder(state, storage, evaluator)))
            feed = Feed(job.train, job.transform, job.seed, state.group)
            steps = cleanup.enter_context(closing(feed.steps(job.length.numbers(progress.step), progress.slices)))
            return Loop(state, listener, evaluator, step_function(state)).run(steps)


def _evaluator_for(state: TrainState) -> Evaluator | None:
    job = state.job
    if job.valid is None:
        return None
    return Evaluator(
        model=job.model,
        feed=Feed(job.valid, job.transform, job.seed, state.group),
        loss=state.objective.loss,
        metrics=job.metrics,
        target=job.target,
        precision=job.precision,
        keep_outputs=job.validation.write_predictions,
    )


class Loop:
    """On a GPU, a step's outcome is recorded some steps late. Whatever reports or saves catches up first."""

    def __init__(
        self, state: TrainState, listener: Listener, evaluator: Evaluator | None, take_step: Callable[[Step], Outcome]
    ) -> None:
        self._state, self._listener, self._evaluator, self._take_step = state, listener, evaluator, take_step
        self._job, self._group, self._progress, self._watch = state.job, state.group, state.progress, state.watch
        self._outcomes = LateOutcomes()
        self._stop_signal = 0

    def run(self, steps: Iterator[Step]) -> int:
        """Returns the number of the signal that stopped it, or 0."""
        progress, status = self._progress, self._group.status
        status.step = progress.step
        status.tick()
        self._watch.restart()
        if progress.step_open:
            self._close_step(ending=False)
        while not (progress.finished or self._stop_signal):
            status.step = progress.step
            ending = self._take(next(steps))
            self._close_step(ending=ending)
        if progress.finished:
            self._listener.finish()
        return self._stop_signal

    def _take(self, step: Step) -> bool:
        """Returns whether a callback ends the run."""
        progress, has_callbacks = self._progress, bool(self._job.callbacks)
        self._watch.lap("data")
        self._state.set_rates(step.number)
        outcome = self._take_step(step)
        self._outcomes.add(step, outcome)
        self._stop_signal = outcome.stop_signal
        progress.step, progress.epochs, progress.rows = step.number + 1, step.epochs[1], progress.rows + len(step.rows)
        if self._job.length.steps is None:
            progress.total_steps = self._job.length.after(progress.step)
        progress.step_open, progress.validation_due = True, self._validation_follows(step)
        self._watch.lap("update")
        ending = self._record_outcomes(wait=has_callbacks)
        return has_callbacks and self._group.all_gather_object(ending)[0]

    def _close_step(self, *, ending: bool) -> None:
        """Validate, log and save, as far as they are due. A stop signal leaves the validation to the resume."""
        progress, listener = self._progress, self._listener
        ending = ending or progress.step >= progress.total_steps
        scores: dict[str, float] | None = {}
        if self._evaluator is not None and (progress.validation_due or ending):
            self._catch_up()
            scores, enough = self._validate(self._evaluator)
            ending = ending or enough
            self._watch.lap("validation")
        if scores is not None:
            progress.step_open, progress.validation_due, progress.finished = False, False, ending
            if scores or ending or progress.step % self._job.logging.every == 0:
                self._catch_up()
                listener.log(scores)
        if progress.finished or self._stop_signal or listener.checkpoint_is_due():
            self._catch_up()
            listener.save(at_once=progress.finished or bool(self._stop_signal))
        listener.report_saves()

    def _validate(self, evaluator: Evaluator) -> tuple[dict[str, float] | None, bool]:
        """The scores, or None if a stop signal came first, and whether the run should end."""
        try:
            try:
                evaluated = evaluator.run(self._progress.step, int(self._progress.epochs))
            finally:
                self._state.tables.check_ids()  # a wrong id reads as NaN, and would be blamed on the metric
            if evaluated is not None:
                self._listener.check_scores(evaluated.scores)
        except Exception:
            if self._progress.step and self._group.status.activity != Activity.WAITING:
                with suppress(Exception):
                    self._listener.save(at_once=True)  # a mistake in a metric must not cost the training before it
            raise
        enough = evaluated is not None and self._listener.validated(evaluated)
        mine = _AfterValidation(None if evaluated is None else evaluated.scores, enough, self._group.status.stop_signal)
        first, *_ = everyones = self._group.all_gather_object(mine)
        self._stop_signal = max(self._stop_signal, *(each.stop_signal for each in everyones))
        return first.scores, first.ends_run

    def _validation_follows(self, step: Step) -> bool:
        options = self._job.validation
        if options.every_steps is not None:
            return (step.number + 1) % options.every_steps == 0
        interval = options.every_epochs or 1.0
        return math.floor(step.epochs[1] / interval + 1e-9) > math.floor(step.epochs[0] / interval + 1e-9)

    def _catch_up(self) -> None:
        self._record_outcomes(wait=True)
        self._state.tables.check_ids()

    def _record_outcomes(self, *, wait: bool) -> bool:
        """Returns whether a callback ends the run."""
        ending = False
        for step, outcome in self._outcomes.take(wait=wait):
            if self._group.device.type != "cpu":
                self._watch.lap("device")
            ending |= self._listener.stepped(outcome, self._judge(step, outcome))
            self._watch.lap("update")
        return ending

    def _judge(self, step: Step, outcome: Outcome) -> Verdict:
        verdict, loss_scale = outcome.verdict(), self._state.loss_scale
        if verdict == "updated":
            self._progress.skipped_in_a_row = 0
            if loss_scale is not None:
                loss_scale.succeeded()
        elif verdict == "bad gradient" and loss_scale is not None and loss_scale.back_off():
            return "overflow"
        elif verdict != "empty":
            self._report_skipped(step, verdict.removeprefix("bad "))
        return verdict

    def _report_skipped(self, step: Step, cause: str) -> None:
        self._state.tables.check_ids()
        progress = self._progress
        progress.skipped_in_a_row += 1
        rows = ", ".join(map(str, step.rows[:_SHOWN_ROWS]))
        more = f" and {len(step.rows) - _SHOWN_ROWS} more" if len(step.rows) > _SHOWN_ROWS else ""
        what = f"step {step.number} has a non-finite {cause}, on rows {rows}{more}"
        how = f"run.loader().batch_at({step.number}) or `jagline inspect RUN --step {step.number}` gives that batch"
        if progress.skipped_in_a_row >= self._job.recovery.max_skipped_steps:
            raise JaglineError(
                f"{what}. That makes {progress.skipped_in_a_row} in a row; "
                f"lower the learning rate, or check the data: {how}"
            )
        if self._group.rank == 0:
            say(f"warning: {what}, and is skipped. {how}")
