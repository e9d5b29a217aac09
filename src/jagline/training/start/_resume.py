"""Where a call to `fit` starts: afresh or from a checkpoint. Decided once, by the caller, before any worker runs."""

import math
import secrets
from dataclasses import dataclass, replace
from pathlib import Path

from jagline.runs._checkpoints import Checkpoint, Checkpoints
from jagline.runs._folder import check_attachments, read_config, set_aside, start_afresh, write_config
from jagline.runs._frozen import format_version
from jagline.runs._layout import TRAINED, WEIGHTS
from jagline.runs._progress import Progress
from jagline.runs._run import weights_file
from jagline.runs._trackers import TRACKED_AS
from jagline.runs._weights import load_weights
from jagline.training._job import Job
from jagline.training._rates import check_lengthening
from jagline.training._schedules import Scheduler
from jagline.training.objects._rehearsing import batch_norms
from jagline.training.start._continue import Continue, FirstCheckpoint
from jagline.training.start._data import sample_datasets
from jagline.training.start._rerun import OBJECTS, check_rerun, describe_start
from jagline.training.start._settings import describe, with_unrecorded
from jagline.training.start._vocabulary import refuse_other_vocabulary
from jagline.util._errors import JaglineError
from jagline.util._files import PathLike
from jagline.util._messages import say

_EXACT_SLICES = 4


@dataclass(frozen=True)
class Start:
    progress: Progress
    seed: int
    checkpoint: Checkpoint | None = None
    weights: Path | None = None  # the file that a new run starts from
    interval: str | None = None  # of a resumed run's scheduler

    def settle(self, job: Job, workers: int) -> Job:
        """The job as its workers run it, with what it had left open."""
        job = job.with_seed(self.seed).with_interval(self.interval)
        return replace(job, slices=self.progress.slices, workers=workers, planned=None)


def find_start(job: Job, path: Path, workers: int, name: str) -> Start:
    """Resume the run in `path`, or set up a new one there. `name` is what trackers call it."""
    resume, init, attachments = job.resume, job.init, job.attachments
    job.check_workers(workers)
    old, checkpoints = read_config(path), Checkpoints(path)
    checkpoint = checkpoints.newest_whole() if old and resume != "never" else None
    every = None
    if old is not None and checkpoint is not None:  # what the call leaves open is as it was
        settings = with_unrecorded(old["settings"])
        every = settings["schedule"].get("every") if isinstance(settings["schedule"], dict) else None
        job = (job if job.has_own_seed else job.with_seed(settings["seed"])).with_interval(every)
    config = describe(job, attachments) | {OBJECTS: describe_start(job)}
    tracked = {TRACKED_AS: {"id": secrets.token_hex(8), "name": name}} if job.logging.trackers else {}
    if old is not None and checkpoint is not None:
        check_rerun(job, path, old, config, checkpoint)
        progress = _resumed_progress(job, checkpoint.progress, workers, old.get("patience", 0))
        checkpoints.return_to(checkpoint)
        corrected = {"settings": config["settings"]} if checkpoint.progress.best is None else {}
        if not progress.finished:
            corrected["patience"] = config["patience"]
        if old.get(OBJECTS) and config[OBJECTS]:
            accepted = ("python", "code", *(("values", "data") if resume == "anyway" else ()))
            corrected[OBJECTS] = old[OBJECTS] | {name: config[OBJECTS][name] for name in accepted}
        if (now := tracked | old | corrected) != old:
            write_config(path, now)
        return Start(progress, job.seed, checkpoint, interval=every)

    has_work = bool(checkpoints.paths()) or (path / WEIGHTS).exists() or (path / TRAINED).exists()
    if resume in ("must", "anyway") or (resume == "auto" and has_work):
        raise JaglineError(f"{path} has no checkpoint to resume from; to start a run there, use resume='never'")
    slices = first_slices(job, workers)
    if init is not None:
        refuse_other_vocabulary(job, init._place if isinstance(init, Continue) else init)
    continued = FirstCheckpoint(job, init) if isinstance(init, Continue) else None
    weights = None if init is None or isinstance(init, Continue) else _load_first_weights(job, init)
    files = {key: Path(source).absolute() for key, source in attachments.files.items()}
    check_attachments(path, old, files)
    if old is not None and has_work:
        aside, old = set_aside(path, old), None
        files = {key: _after_move(source, path, aside) for key, source in files.items()}
        weights = weights and _after_move(weights, path, aside)
    start_afresh(path, old, config | tracked | {"version": format_version(job.model, job.optimizer)}, files)
    first = job.valid is not None and job.validation.at_start
    progress = Progress(
        slices=slices, first_slices=slices, total_steps=job.length.after(0), step_open=first, validation_due=first
    )
    if continued is None:
        return Start(progress, job.seed, None, weights)
    progress.datasets = sample_datasets(job, 0)
    return Start(progress, job.seed, continued.write(path, progress))


def first_slices(job: Job, workers: int) -> int:
    slices = job.slices
    if slices is not None and slices < workers:
        raise JaglineError(f"{workers} workers cannot share {slices} slices; raise slices, or use fewer workers")
    if slices is not None or job.exact:
        return int(slices or max(_EXACT_SLICES, workers))
    return _slices_for(job, workers, least=1)


def _slices_for(job: Job, workers: int, *, least: int) -> int:
    """One for each worker, unless that would make the number of workers change the model."""
    if workers <= least:
        return least
    for name, module in batch_norms(job.reach()).items():
        if module.training or not job.model.training:
            remedy = f"in a new run, pass slices={workers} (--slices {workers})"
            say(
                f"only {least} of the {workers} workers will train, since BatchNorm ({name}) takes its statistics from "
                f"one slice, and more slices would give another model. To accept that and use them all, {remedy}"
            )
            return least
    return workers


def _after_move(source: Path, run: Path, aside: Path) -> Path:
    """Where `source` is now, if it was part of the run that was set aside: a new run may start from such files."""
    inside = not source.exists() and source.resolve().is_relative_to(run.resolve())
    return aside / source.resolve().relative_to(run.resolve()) if inside else source


def _load_first_weights(job: Job, source: PathLike) -> Path:
    file = weights_file(source)
    missing = load_weights(job.model, file, partly=True)
    say(f"starting from the weights in {source}" + (f", which lack {', '.join(missing)}" if missing else ""))
    return file


def _resumed_progress(job: Job, saved: Progress, workers: int, old_patience: int | None) -> Progress:
    """`old_patience` is 0 if the run did not record it."""
    total, patience = job.length.compared_with(saved.total_steps, saved.step), job.validation.patience
    stopped_early = saved.finished and saved.step < saved.total_steps
    ran_out = stopped_early and saved.stale_validations >= (math.inf if old_patience is None else old_patience or 1)
    has_more_patience = ran_out and (patience or math.inf) > saved.stale_validations
    if saved.finished and total == saved.total_steps and not has_more_patience:
        say(f"the run is already finished, at step {saved.step}; nothing was trained")
        return saved
    if workers > saved.slices and job.exact:
        raise JaglineError(
            f"this exact run has {saved.slices} slices, so it cannot resume on {workers} workers; "
            f"use at most {saved.slices}"
        )
    if total > saved.total_steps:
        check_lengthening(job, saved.total_steps)
    say(f"resumed from step {saved.step}")
    if (slices := _slices_for(job, workers, least=saved.slices)) > saved.slices:
        say(
            f"slices rises from {saved.slices} to {slices}, one for each worker, so any dropout now draws other numbers"
        )
    if total > saved.total_steps:
        stretches = job.schedule is not None and not isinstance(job.schedule, Scheduler)
        say(
            f"the run is lengthened from {saved.total_steps} to {total} steps"
            + ("; its schedule stretches from here on" if stretches else "")
        )
    stale = 0 if stopped_early and not has_more_patience else saved.stale_validations
    return replace(saved, slices=slices, total_steps=total, finished=False, stale_validations=stale)
