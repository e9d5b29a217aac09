"""The training loop, as every worker runs it, for `fit` and for `bench`."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from jagline.cluster._group import Group, message
from jagline.cluster._launchers import member_name
from jagline.cluster._spawning import log_path
from jagline.cluster._status import FAILED, Activity
from jagline.loading import _progress
from jagline.runs._layout import LOGS
from jagline.runs._storage import RunStorage
from jagline.training._callbacks import QueuedAverage
from jagline.training._feed import Step
from jagline.training._job import Job
from jagline.training._losses import mean_losses
from jagline.training._optimizer import warn_of_evaluation_mode
from jagline.training._recorder import AUTO_STEPS, Listener, Recorder
from jagline.training._state import DRIFTED, Hooks, TrainState, check_drift, train_state, validation_weights
from jagline.training.evaluation._evaluator import EvaluationResult, Evaluator
from jagline.training.objects._watch import Watch, undoing_changes
from jagline.training.start._resume import Start
from jagline.training.step._gradients import StepAbandoned
from jagline.training.step._update import Outcome, PendingOutcomes, StepVerdict
from jagline.util._errors import JaglineError
from jagline.util._messages import logging_to, note, say

_SHOWN_ROWS = 16
_LEAST_EPOCH_STEPS = 20  # shorter epochs are not worth a checkpoint each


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
            evaluator, listener = _evaluator_for(state), Listener()
            if state.group.rank == 0:
                warn_of_evaluation_mode(job.model)
                listener = cleanup.enter_context(Recorder(state, storage, evaluator))
            feed = state.feed(job.train, job.loaders)
            steps = cleanup.enter_context(closing(feed.steps(job.length.numbers(progress.step), progress.slices)))
            return Loop(state, listener, evaluator, state.take_step, Hooks(state, storage.folder).run).run(steps)


def _evaluator_for(state: TrainState) -> Evaluator | None:
    job = state.job
    if job.valid is None:
        return None
    return Evaluator(
        model=job.model,
        feed=state.feed(job.valid, job.valid_loaders),
        forward=job.forward,
        loss=job.loss_reader(),
        metrics=job.metrics,
        target=job.target,
        precision=job.precision,
        keep_outputs=job.validation.write_predictions,
    )


class Loop:
    """Takes steps, and validates, logs and saves when these are due.

    On a GPU a step's outcome arrives some steps late, so whatever reports or saves first waits for the outcomes.
    """

    def __init__(
        self,
        state: TrainState,
        listener: Listener,
        evaluator: Evaluator | None,
        take_step: Callable[[Step], Outcome],
        run_hooks: Callable[[str, dict[str, float]], bool] = lambda kind, scores: False,
    ) -> None:
        self._state, self._listener, self._evaluator, self._take_step = state, listener, evaluator, take_step
        self._job, self._group, self._progress = state.job, state.group, state.progress
        self._run_hooks, self._stopwatch = run_hooks, state.stopwatch
        self._outcomes = PendingOutcomes()
        self._averages = [hook for hook in state.job.hooks if isinstance(hook, QueuedAverage)]
        self._stop_signal, self._drift_checked, self._has_checked_scores = 0, -1, False
        self._data = Watch(state.reach.with_role("data"))
        self._failure: Exception | None = None  # an error from the data or a callback, raised once the job is saved
        self._saved_step, self._saved_epoch, self._saved_time = state.progress.step, int(state.progress.epochs), 0.0
        self._save_seconds = state.job.recovery._save_seconds()

    def run(self, steps: Iterator[Step]) -> int:
        """Train to the end. Returns the number of the signal that stopped the run early, or 0."""
        progress, status = self._progress, self._group.status
        status.step = progress.step
        status.tick()
        self._run_hooks("start", {})
        if self._evaluator is not None and not (progress.step or progress.validation_due):
            self._try_validation(self._evaluator)
        self._stopwatch.restart()
        self._saved_time = time.monotonic()
        if progress.step_open:
            self._finish_step(ending=False)
        while not (progress.finished or self._stop_signal):
            status.step = progress.step
            try:
                ending = self._run_step(self._load(steps))
            except StepAbandoned:
                self._data.undo()
                self._stop_signal = FAILED
                if progress.step > self._saved_step:
                    self._save()
            else:
                self._finish_step(ending=ending)
        if self._stop_signal == FAILED:
            self._group.all_gather_object(None)  # the error ends all workers, so it must wait for the checkpoint
        if self._failure is not None:
            raise self._failure
        if progress.finished and self._stop_signal != FAILED:
            self._run_hooks("end", {})
            self._listener.finish()
        return self._stop_signal

    def _load(self, steps: Iterator[Step]) -> Step:
        """The next step. A worker that fails to load it joins the step with empty slices, to tell the others."""
        self._data.accept()
        try:
            return next(steps)
        except Exception as error:
            self._failure, self._group.status.stop_signal = error, FAILED
            if self._group.size == 1:
                raise StepAbandoned from error
            return self._state.feed(self._job.train).without_batches(self._progress.step, self._progress.slices)

    def _run_step(self, step: Step) -> bool:
        """Returns whether a callback or a hook ends the run."""
        progress, syncs = self._progress, self._job.syncs_every_step
        self._stopwatch.lap("data")
        self._state.rates.set_for(step.number, int(step.epochs[0]))
        if self._job.callbacks or self._job.hooks:  # a callback or hook may have run its own backward pass
            self._state.tables.discard_gradients()
        outcome = self._take_step(step)
        self._outcomes.add(step, outcome)
        self._stop_signal = outcome.stop_signal
        progress.step, progress.epochs, progress.rows = step.number + 1, step.epochs[1], progress.rows + len(step.rows)
        if self._job.length.steps is None:
            progress.total_steps = self._job.length.after(progress.step)
        _progress.current.position = _progress.Position(progress.step, int(progress.epochs), progress.total_steps)
        progress.step_open, progress.validation_due = True, self._validation_follows(step)
        for average in self._averages:
            average._after_step(self._job.model, progress.step)
        self._stopwatch.lap("update")
        ending = self._record_outcomes(wait=syncs)
        if not syncs:
            return False
        endings, failures = zip(*self._group.all_gather_object((ending, self._failure is not None)), strict=True)
        if any(failures):
            self._stop_signal = self._group.status.stop_signal = FAILED
        return any(endings)

    def _deferring_errors(self, run_callbacks: Callable[..., bool], *arguments: Any) -> bool:
        """Run callbacks, and hold back their error until the job is saved, unless they made the workers differ."""
        try:
            return run_callbacks(*arguments)
        except Exception as error:
            if not (self._job.callbacks and self._progress.step) or DRIFTED in str(error):
                raise
            self._failure = error
            return False

    def _finish_step(self, *, ending: bool) -> None:
        """Validate, log and save, as far as they are due. A stop signal leaves the validation to the resume."""
        progress, listener = self._progress, self._listener
        ending = ending or progress.step >= progress.total_steps
        scores: dict[str, float] | None = {}
        if self._evaluator is not None and (progress.validation_due or ending):
            self._wait_for_outcomes()
            self._check_drift()
            scores, should_stop = self._validate(self._evaluator)
            ending = ending or should_stop
            self._stopwatch.lap("validation")
        if scores is not None:
            progress.step_open, progress.validation_due, progress.finished = False, False, ending
            if scores or ending or progress.step % self._job.logging.every == 0:
                self._wait_for_outcomes()
                with self._without_side_effects() if self._job.logging.valid_batch else nullcontext():
                    listener.log(scores)
        if progress.finished or self._stop_signal or self._checkpoint_is_due(validated=bool(scores)):
            self._wait_for_outcomes()
            self._check_drift()
            self._save()
        elif self._group.rank == 0 and time.monotonic() - self._saved_time >= self._save_seconds:
            self._save(alone=True)  # agreeing with the others in every step would cost more
        listener.report_saves()

    def _save(self, *, alone: bool = False) -> None:
        progress = self._progress
        self._wait_for_outcomes()
        if self._evaluator is None and self._job.has_validation_weights and not (alone and self._group.size > 1):
            with validation_weights(self._job):
                self._listener.keep_model()
        if not alone:
            self._saved_step, self._saved_epoch = progress.step, int(progress.epochs)
        self._listener.save(at_once=progress.finished or bool(self._stop_signal))
        self._saved_time = time.monotonic()

    def _checkpoint_is_due(self, *, validated: bool) -> bool:
        step, every = self._progress.step, self._job.checkpoint_every
        if every == "auto":
            is_new_epoch = int(self._progress.epochs) > self._saved_epoch
            if validated and is_new_epoch and step - self._saved_step >= _LEAST_EPOCH_STEPS:
                return True
            every = AUTO_STEPS
        elif callable(every):  # the function may read a clock, so worker 0 decides for all
            interval = int(every(step) or 0) if self._group.rank == 0 else 0  # True is an interval of 1
            every = self._group.all_gather_object(interval)[0]
        return bool(step and every and step % every == 0)

    @contextmanager
    def _without_side_effects(self) -> Iterator[None]:
        """Undo the block's changes to buffers and user objects, for passes that a plain loop would not make."""
        with self._state.buffers.undoing_changes(), undoing_changes(self._state.reach):
            yield

    def _check_drift(self) -> None:
        if self._drift_checked != self._progress.step or self._job.callbacks or self._job.hooks:
            self._drift_checked = self._progress.step
            check_drift(self._job, self._group, self._progress.step)

    def _try_validation(self, evaluator: Evaluator) -> None:
        """A dry run on one batch, so that a mistake in a metric shows before any training.

        A sound metric may fail on one batch, as an AUC of one class does. So after a failure the whole set is tried.
        """
        failed = False
        with self._without_side_effects():
            if self._group.rank == 0:
                try:
                    self._check_scores(evaluator.dry_run_copy().first_batch().scores)
                except Exception:
                    failed = True
                self._group.status.tick()
            if self._group.all_gather_object(failed)[0]:
                self._evaluate(evaluator.dry_run_copy())

    def _validate(self, evaluator: Evaluator) -> tuple[dict[str, float] | None, bool]:
        """The scores, or None if a stop signal came first, and whether the run should end."""
        with ExitStack() as changed_model:
            changed_model.enter_context(self._state.buffers.undoing_changes())
            changed_model.enter_context(validation_weights(self._job))
            try:
                with self._state.attributes.validating(self._group):
                    evaluated = self._evaluate(evaluator)
            except Exception:
                changed_model.close()
                if self._progress.step and self._group.status.activity != Activity.WAITING:
                    with suppress(Exception):
                        self._listener.save(at_once=True)  # a mistake in a metric must not cost the training before it
                raise
            should_stop = evaluated is not None and self._listener.on_validation(evaluated)
        if evaluated is not None:
            should_stop |= self._deferring_errors(self._listener.run_callbacks, "validation", evaluated.scores)
        stop_signal = self._group.status.stop_signal if self._failure is None else FAILED
        mine = _AfterValidation(None if evaluated is None else evaluated.scores, should_stop, stop_signal)
        first, *_ = everyones = self._group.all_gather_object(mine)
        self._stop_signal = max(self._stop_signal, *(each.stop_signal for each in everyones))
        if first.scores is None:
            return None, False
        if self._progress.step and self._progress.validation_due:
            self._state.rates.on_validation(first.scores)
        ends_run = self._run_hooks("validation", first.scores)
        if self._job.hooks:
            ends_run = any(self._group.all_gather_object(ends_run))
        return first.scores, ends_run or first.ends_run

    def _evaluate(self, evaluator: Evaluator) -> EvaluationResult | None:
        try:
            evaluated = replace(evaluator, when=(self._progress.step, int(self._progress.epochs))).run()
        finally:
            self._state.tables.check_ids()  # a wrong id reads as NaN, and would be blamed on the metric
        if evaluated is not None:
            self._check_scores(evaluated.scores)
        return evaluated

    def _check_scores(self, scores: dict[str, float]) -> None:
        """Raise if the scores cannot pick the best model, or lack the scheduler's."""
        name = self._job.first_score(scores)[0]
        if self._job.selection_score(scores)[0] != name and not self._has_checked_scores:
            say(
                f"the validation loss picks the best model, since nothing shows whether a higher or a lower {name} is "
                f"better; to pick by {name}, pass validation=jl.Validation(direction='max') or 'min'"
            )
        self._has_checked_scores = True
        self._state.rates.score_in(scores)

    def _validation_follows(self, step: Step) -> bool:
        options = self._job.validation
        if options.every_steps is not None:
            return (step.number + 1) % options.every_steps == 0
        interval = options.every_epochs or 1.0
        return math.floor(step.epochs[1] / interval + 1e-9) > math.floor(step.epochs[0] / interval + 1e-9)

    def _wait_for_outcomes(self) -> None:
        """Wait for the device, and record every step that it has been given."""
        self._record_outcomes(wait=True)
        self._state.tables.check_ids()

    def _record_outcomes(self, *, wait: bool) -> bool:
        """Returns whether a callback or a hook ends the run."""
        ending = False
        for step, outcome in self._outcomes.take(wait=wait):
            if self._group.device.type != "cpu":
                self._stopwatch.lap("device")
            verdict = self._apply_verdict(step, outcome)
            if self._job.hooks:
                ending |= self._run_hooks("step", mean_losses(outcome.losses) if verdict == "updated" else {})
            ending |= self._deferring_errors(self._listener.on_step, outcome, verdict)
            self._stopwatch.lap("update")
        return ending

    def _apply_verdict(self, step: Step, outcome: Outcome) -> StepVerdict:
        """The step's verdict. This also adjusts the loss scale and counts skipped steps."""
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
