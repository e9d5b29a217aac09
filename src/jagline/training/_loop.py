"""The training loop, as every worker runs it, for `fit` and for `bench`."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, nullcontext, suppress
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
from jagline.training._drift import check_drift
from jagline.training._feed import Feed, Step
from jagline.training._hooks import Hooks, as_validated
from jagline.training._job import Job
from jagline.training._recorder import Listener, Recorder
from jagline.training._state import TrainState, train_state
from jagline.training._trainable import warn_of_evaluation_mode
from jagline.training.evaluation._evaluator import Evaluated, Evaluator
from jagline.training.start._resume import Start
from jagline.training.step._losses import mean_losses
from jagline.training.step._results import LateOutcomes, Outcome, Verdict

_SHOWN_ROWS = 16


@message
class _AfterValidation(NamedTuple):
    scores: dict[str, float] | None  # from worker 0; None if a stop signal came first
    ends_run: bool
    stop_signal: int


def train(job: Job, storage: RunStorage, start: Start, everyone: Group) -> int:
    """One process's part in a job: training, or for a parameter server, serving.

    Returns 0 at the run's end. After a stop signal it saves a checkpoint, and returns the signal's number.
    """
    workers, progress = everyone.size - job.servers, start.progress
    with logging_to(log_path(storage.folder / LOGS, everyone.rank, workers)):
        note(f"{member_name(everyone.rank, workers, job.servers)} starts at step {progress.step}")
        with train_state(job, start, everyone) as state, ExitStack() as cleanup:
            if state is None:
                return 0
            if state.group.rank == 0:
                warn_of_evaluation_mode(job.model)
            evaluator, listener = _evaluator_for(state), Listener()
            if state.group.rank == 0:
                listener = cleanup.enter_context(Recorder(state, storage, evaluator))
            feed = Feed(job.train, job.transform, job.seed, state.group, job.loaders)
            steps = cleanup.enter_context(closing(feed.steps(job.length.numbers(progress.step), progress.slices)))
            hooks = Hooks(state, storage.folder)
            return Loop(state, listener, evaluator, hooks.take_step, hooks.tell).run(steps)


def _evaluator_for(state: TrainState) -> Evaluator | None:
    job = state.job
    if job.valid is None:
        return None
    return Evaluator(
        model=job.model,
        feed=Feed(job.valid, job.transform, job.seed, state.group, job.valid_loaders),
        forward=job.forward,
        loss=state.objective.loss,
        metrics=job.metrics,
        target=job.target,
        precision=job.precision,
        keep_outputs=job.validation.write_predictions,
    )


class Loop:
    """On a GPU, a step's outcome is recorded some steps late. Whatever reports or saves catches up first."""

    def __init__(
        self,
        state: TrainState,
        listener: Listener,
        evaluator: Evaluator | None,
        take_step: Callable[[Step], Outcome],
        tell_hooks: Callable[[str, dict[str, float]], bool] = lambda kind, scores: False,
    ) -> None:
        self._tell_hooks = tell_hooks
        self._state, self._listener, self._evaluator, self._take_step = state, listener, evaluator, take_step
        self._job, self._group, self._progress, self._watch = state.job, state.group, state.progress, state.watch
        self._outcomes = LateOutcomes()
        self._stop_signal, self._drift_checked = 0, -1

    def run(self, steps: Iterator[Step]) -> int:
        """Returns the number of the signal that stopped it, or 0."""
        progress, status = self._progress, self._group.status
        status.step = progress.step
        status.tick()
        self._tell_hooks("start", {})
        if self._evaluator is not None and not (progress.step or progress.validation_due):
            self._try_validation(self._evaluator)
        self._watch.restart()
        if progress.step_open:
            self._close_step(ending=False)
        while not (progress.finished or self._stop_signal):
            status.step = progress.step
            ending = self._take(next(steps))
            self._close_step(ending=ending)
        if progress.finished:
            self._tell_hooks("end", {})
            self._listener.finish()
        return self._stop_signal

    def _take(self, step: Step) -> bool:
        """Returns whether a callback or a hook ends the run."""
        progress, is_watched = self._progress, self._job.is_watched
        self._watch.lap("data")
        self._state.rates.set_for(step)
        if is_watched:  # a callback or a hook may have run a backward pass of its own
            self._state.tables.discard_gradients()
        outcome = self._take_step(step)
        self._outcomes.add(step, outcome)
        self._stop_signal = outcome.stop_signal
        progress.step, progress.epochs, progress.rows = step.number + 1, step.epochs[1], progress.rows + len(step.rows)
        if self._job.length.steps is None:
            progress.total_steps = self._job.length.after(progress.step)
        progress.step_open, progress.validation_due = True, self._validation_follows(step)
        self._watch.lap("update")
        ending = self._record_outcomes(wait=is_watched)
        return is_watched and any(self._group.all_gather_object(ending))

    def _close_step(self, *, ending: bool) -> None:
        """Validate, log and save, as far as they are due. A stop signal leaves the validation to the resume."""
        progress, listener = self._progress, self._listener
        ending = ending or progress.step >= progress.total_steps
        scores: dict[str, float] | None = {}
        if self._evaluator is not None and (progress.validation_due or ending):
            self._catch_up()
            self._check_drift()
            scores, should_stop = self._validate(self._evaluator)
            ending = ending or should_stop
            self._watch.lap("validation")
        if scores is not None:
            progress.step_open, progress.validation_due, progress.finished = False, False, ending
            if scores or ending or progress.step % self._job.logging.every == 0:
                self._catch_up()
                with self._state.buffers.kept() if self._job.logging.valid_batch else nullcontext():
                    listener.log(scores)
        if progress.finished or self._stop_signal or self._checkpoint_is_due():
            self._catch_up()
            self._check_drift()
            if self._evaluator is None and any(hasattr(hook, "validating") for hook in self._job.hooks):
                with as_validated(self._job):
                    listener.keep_model()
            listener.save(at_once=progress.finished or bool(self._stop_signal))
        listener.report_saves()

    def _checkpoint_is_due(self) -> bool:
        step, every = self._progress.step, self._job.checkpoint_every
        if callable(every):  # it may look at a clock, so worker 0 decides for all
            interval = int(every(step) or 0) if self._group.rank == 0 else 0  # True is an interval of 1
            every = self._group.all_gather_object(interval)[0]
        return bool(step and every and step % every == 0)

    def _check_drift(self) -> None:
        if self._drift_checked != self._progress.step or self._job.is_watched:
            self._drift_checked = self._progress.step
            check_drift(self._job, self._group, self._progress.step)

    def _try_validation(self, evaluator: Evaluator) -> None:
        """A dry run on one batch, so that a mistake in a metric shows before any training.

        A sound metric may fail on one batch, as an AUC of one class does. So after a failure the whole set is tried.
        """
        failed = False
        with self._state.buffers.kept():
            if self._group.rank == 0:
                try:
                    self._check_scores(evaluator.for_a_trial().first_batch().scores)
                except Exception:
                    failed = True
                self._group.status.tick()
            if self._group.all_gather_object(failed)[0]:
                self._evaluate(evaluator.for_a_trial())

    def _validate(self, evaluator: Evaluator) -> tuple[dict[str, float] | None, bool]:
        """The scores, or None if a stop signal came first, and whether the run should end."""
        with ExitStack() as changed_model:
            changed_model.enter_context(self._state.buffers.kept())
            changed_model.enter_context(as_validated(self._job))
            try:
                evaluated = self._evaluate(evaluator)
            except Exception:
                changed_model.close()
                if self._progress.step and self._group.status.activity != Activity.WAITING:
                    with suppress(Exception):
                        self._listener.save(at_once=True)  # a mistake in a metric must not cost the training before it
                raise
            should_stop = evaluated is not None and self._listener.validated(evaluated)
        should_stop = (evaluated is not None and self._listener.tell_scores(evaluated.scores)) or should_stop
        mine = _AfterValidation(
            None if evaluated is None else evaluated.scores, should_stop, self._group.status.stop_signal
        )
        first, *_ = everyones = self._group.all_gather_object(mine)
        self._stop_signal = max(self._stop_signal, *(each.stop_signal for each in everyones))
        if first.scores is None:
            return None, False
        if self._progress.step and self._progress.validation_due:
            self._state.rates.validated(first.scores)
        ends_run = self._tell_hooks("validation", first.scores)
        if self._job.hooks:
            ends_run = any(self._group.all_gather_object(ends_run))
        return first.scores, ends_run or first.ends_run

    def _evaluate(self, evaluator: Evaluator) -> Evaluated | None:
        try:
            evaluated = evaluator.run(self._progress.step, int(self._progress.epochs))
        finally:
            self._state.tables.check_ids()  # a wrong id reads as NaN, and would be blamed on the metric
        if evaluated is not None:
            self._check_scores(evaluated.scores)
        return evaluated

    def _check_scores(self, scores: dict[str, float]) -> None:
        self._listener.check_scores(scores)
        self._state.rates.check_scores(scores)

    def _validation_follows(self, step: Step) -> bool:
        options = self._job.validation
        if options.every_steps is not None:
            return (step.number + 1) % options.every_steps == 0
        interval = options.every_epochs or 1.0
        return math.floor(step.epochs[1] / interval + 1e-9) > math.floor(step.epochs[0] / interval + 1e-9)

    def _catch_up(self) -> None:
        """Wait for the device, and record every step that it has been given."""
        self._record_outcomes(wait=True)
        self._state.tables.check_ids()

    def _record_outcomes(self, *, wait: bool) -> bool:
        """Returns whether a callback or a hook ends the run."""
        ending = False
        for step, outcome in self._outcomes.take(wait=wait):
            if self._group.device.type != "cpu":
                self._watch.lap("device")
            verdict = self._judge(step, outcome)
            if self._job.hooks:
                ending |= self._tell_hooks("step", mean_losses(outcome.losses) if verdict == "updated" else {})
            ending |= self._listener.stepped(outcome, verdict)
            self._watch.lap("update")
        return ending

    def _judge(self, step: Step, outcome: Outcome) -> Verdict:
        """Whether the step updated the model. This also adjusts the loss scale, and counts skipped steps."""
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
