"""Where a call to `fit` starts: afresh or from a checkpoint. Decided once, by the caller, before any worker runs."""

import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jagline._errors import JaglineError
from jagline._files import PathLike
from jagline._messages import say
from jagline.runs._checkpoints import Checkpoint, Checkpoints
from jagline.runs._folder import check_attachments, read_config, set_aside, start_afresh, write_config
from jagline.runs._frozen import format_version
from jagline.runs._layout import TRAINED, WEIGHTS
from jagline.runs._progress import Progress
from jagline.runs._run import weights_file
from jagline.runs._trackers import TRACKED_AS
from jagline.runs._weights import load_weights, saved_name
from jagline.training._job import Job
from jagline.training._schedules import Scheduler
from jagline.training._trainable import order_difference
from jagline.training.start._code import changed_code, describe_code
from jagline.training.start._continue import Continue, FirstCheckpoint
from jagline.training.start._settings import (
    UNRECORDED,
    dataset_differences,
    describe,
    differences,
    sample_datasets,
)
from jagline.training.start._vocabulary import refuse_other_vocabulary

_EXACT_SLICES = 4
_BEST_SETTINGS = ("first_metric", "best", "direction")  # they may be corrected until they have picked a model
_SHOWN_DIFFERENCES = 12


@dataclass(frozen=True)
class Start:
    progress: Progress
    checkpoint: Checkpoint | None
    weights: Path | None = None  # the file that a new run starts from


def find_start(job: Job, path: Path, workers: int, name: str) -> Start:
    """Resume the run in `path`, or set up a new one there. `name` is what trackers call it."""
    resume, slices, init, attachments = job.resume, job.slices, job.init, job.attachments
    job.check_workers(workers)
    config, old = describe(job, attachments) | {"code": describe_code(job)}, read_config(path)
    tracked = {TRACKED_AS: {"id": secrets.token_hex(8), "name": name}} if job.logging.trackers else {}
    checkpoints = Checkpoints(path)
    checkpoint = checkpoints.newest_whole() if old and resume != "never" else None
    if old is not None and checkpoint is not None:
        _refuse_differences(job, path, old, config, checkpoint.progress, slices)
        progress = _resumed_progress(job, checkpoint.progress, workers)
        checkpoints.return_to(checkpoint)
        if changed := changed_code(old.get("code"), config["code"]):
            say(
                f"warning: {', '.join(changed[:3])} has changed since this run began. If that changes what is "
                "computed, choose another folder, or start again with resume='never'"
            )
        corrected = {"settings": config["settings"]} if checkpoint.progress.best is None else {}
        if (now := tracked | old | corrected) != old:
            write_config(path, now)
        return Start(progress, checkpoint)

    has_work = bool(checkpoints.paths()) or (path / WEIGHTS).exists() or (path / TRAINED).exists()
    if resume == "must" or (resume == "auto" and has_work):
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
        return Start(progress, None, weights)
    progress.datasets = sample_datasets(job, 0)
    return Start(progress, continued.write(path, progress))


def first_slices(job: Job, workers: int) -> int:
    slices = job.slices
    if slices is not None and slices < workers:
        raise JaglineError(f"{workers} workers cannot share {slices} slices; raise slices, or use fewer workers")
    return int(slices or (max(_EXACT_SLICES, workers) if job.exact else workers))


def _after_move(source: Path, run: Path, aside: Path) -> Path:
    """Where `source` is now, if it was part of the run that was set aside: a new run may start from such files."""
    inside = not source.exists() and source.resolve().is_relative_to(run.resolve())
    return aside / source.resolve().relative_to(run.resolve()) if inside else source


def _load_first_weights(job: Job, source: PathLike) -> Path:
    file = weights_file(source)
    missing = load_weights(job.model, file, partly=True)
    say(f"starting from the weights in {source}" + (f", which lack {', '.join(missing)}" if missing else ""))
    return file


def _refuse_differences(
    job: Job, path: Path, old: dict[str, Any], config: dict[str, Any], progress: Progress, slices: int | None
) -> None:
    unused = _BEST_SETTINGS if progress.best is None else ()
    compared = {name: value for name, value in (UNRECORDED | old["settings"]).items() if name not in unused}
    compared["parameters"] = {saved_name(name): kind for name, kind in compared["parameters"].items()}
    found = [*differences(old["attached"], config["attached"]), *differences(compared, config["settings"])]
    if not found and (moved := order_difference(old, job.model, job.optimizer)):
        found.append(moved)
    if slices not in (None, progress.slices, progress.first_slices):
        found.append(f"slices: was {progress.slices}, now {slices}")
    if not found and (total := job.length.compared_with(progress.total_steps, progress.step)) < progress.total_steps:
        found.append(f"steps: was {progress.total_steps}, now {total} (a run can be lengthened, not shortened)")
    found = list(dict.fromkeys(found)) or list(dataset_differences(job, progress.datasets))
    if found:
        more = [f"and {len(found) - _SHOWN_DIFFERENCES} more"] if len(found) > _SHOWN_DIFFERENCES else []
        lines = "".join(f"\n  {line}" for line in found[:_SHOWN_DIFFERENCES] + more)
        raise JaglineError(
            f"cannot resume the run in {path}, which was started with other data, model or settings:{lines}\n"
            "Use the same ones, choose another folder, or start again with resume='never' (--resume never)"
        )


def _resumed_progress(job: Job, saved: Progress, workers: int) -> Progress:
    total = job.length.compared_with(saved.total_steps, saved.step)
    if saved.finished and total == saved.total_steps:
        say(f"the run is already finished, at step {saved.step}; nothing was trained")
        return saved
    if workers > saved.slices and job.exact:
        raise JaglineError(
            f"this exact run has {saved.slices} slices, so it cannot resume on {workers} workers; "
            f"use at most {saved.slices}"
        )
    say(f"resumed from step {saved.step}")
    if workers > saved.slices:
        say(
            f"warning: slices rises from {saved.slices} to {workers}, one for each worker; from here on, dropout and "
            "BatchNorm differ from those of an unbroken run"
        )
    if total > saved.total_steps:
        stretches = job.schedule is not None and not isinstance(job.schedule, Scheduler)
        say(
            f"the run is lengthened from {saved.total_steps} to {total} steps"
            + ("; its schedule stretches from here on" if stretches else "")
        )
    stale = 0 if saved.finished and saved.step < saved.total_steps else saved.stale_validations  # it had stopped early
    slices = max(workers, saved.slices)
    return replace(saved, slices=slices, total_steps=total, finished=False, stale_validations=stale)
