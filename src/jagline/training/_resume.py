"""Where a call to `fit` starts: afresh or from a checkpoint. Decided once, by the caller, before any worker runs."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from jagline._errors import JaglineError
from jagline._files import PathLike
from jagline._messages import say
from jagline.training._checkpoints import Checkpoint, Checkpoints
from jagline.training._folder import read_config, set_aside, start_afresh
from jagline.training._job import Job
from jagline.training._options import Attachments
from jagline.training._progress import Progress
from jagline.training._remote_run import readable_weights
from jagline.training._run import WEIGHTS
from jagline.training._settings import dataset_differences, describe, differences
from jagline.training._weights import load_weights

Resume = Literal["auto", "never", "must"]

_EXACT_SLICES = 4
_SHOWN_DIFFERENCES = 12


@dataclass(frozen=True)
class Start:
    progress: Progress
    checkpoint: Checkpoint | None


def find_start(
    job: Job,
    path: Path,
    resume: Resume,
    workers: int,
    slices: int | None,
    init: PathLike | None,
    attachments: Attachments,
) -> Start:
    config, old = describe(job, attachments), read_config(path)
    checkpoints = Checkpoints(path)
    checkpoint = checkpoints.newest_whole() if old and resume != "never" else None
    if old is not None and checkpoint is not None:
        _refuse_differences(job, path, old, config, checkpoint.progress, slices)
        progress = _going_on(job, checkpoint.progress, workers)
        checkpoints.return_to(checkpoint)
        return Start(progress, checkpoint)

    has_work = bool(checkpoints.paths()) or (path / WEIGHTS).exists()
    if resume == "must" or (resume == "auto" and has_work):
        raise JaglineError(f"{path} has no checkpoint to resume from; to start a run there, use resume='never'")
    if slices is not None and slices < workers:
        raise JaglineError(f"{workers} workers cannot share {slices} slices; raise slices, or use fewer workers")
    if init is not None:
        _load_first_weights(job, readable_weights(init))
    if old is not None and has_work:
        set_aside(path, old)
        old = None
    start_afresh(path, old, config, attachments.files)
    slices = slices or (max(_EXACT_SLICES, workers) if job.exact else workers)
    first = job.valid is not None and job.validation.at_start
    return Start(Progress(slices=int(slices), total_steps=job.total_steps, step_open=first, validation_due=first), None)


def _load_first_weights(job: Job, source: Path) -> None:
    missing = load_weights(job.model, source / WEIGHTS if source.is_dir() else source, partly=True)
    say(f"starting from the weights in {source}" + (f", which lack {', '.join(missing)}" if missing else ""))


def _refuse_differences(
    job: Job, path: Path, old: dict[str, Any], config: dict[str, Any], progress: Progress, slices: int | None
) -> None:
    found = [*differences(old["attached"], config["attached"]), *differences(old["settings"], config["settings"])]
    if slices is not None and slices != progress.slices:
        found.append(f"slices: was {progress.slices}, now {slices}")
    if not found and job.total_steps < progress.total_steps:
        found.append(
            f"steps: was {progress.total_steps}, now {job.total_steps} (a run can be lengthened, not shortened)"
        )
    found = list(dict.fromkeys(found)) or dataset_differences(job.train, progress.dataset)
    if found:
        more = [f"and {len(found) - _SHOWN_DIFFERENCES} more"] if len(found) > _SHOWN_DIFFERENCES else []
        lines = "".join(f"\n  {line}" for line in found[:_SHOWN_DIFFERENCES] + more)
        raise JaglineError(
            f"cannot resume the run in {path}, which was started with other data, model or settings:{lines}\n"
            "Use the same ones, choose another folder, or start again with resume='never' (--resume never)"
        )


def _going_on(job: Job, saved: Progress, workers: int) -> Progress:
    if saved.finished and job.total_steps == saved.total_steps:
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
    if job.total_steps > saved.total_steps:
        say(
            f"the run is lengthened from {saved.total_steps} to {job.total_steps} steps; "
            "its schedule stretches from here on"
        )
    stale = 0 if saved.finished and saved.step < saved.total_steps else saved.stale_validations  # it had stopped early
    slices = max(workers, saved.slices)
    return replace(saved, slices=slices, total_steps=job.total_steps, finished=False, stale_validations=stale)
