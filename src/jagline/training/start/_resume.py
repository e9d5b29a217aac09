"""Where a call to `fit` starts: afresh or from a checkpoint. The caller decides this before any worker runs."""

import math
import secrets
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from jagline.runs._checkpoints import Checkpoint, Checkpoints
from jagline.runs._folder import check_attachments, read_config, set_aside, start_afresh, write_config
from jagline.runs._layout import OPTIMIZER, TRAINED, WEIGHTS, Progress
from jagline.runs._run import Run, how_unfinished, weights_file
from jagline.runs._storage import is_run
from jagline.runs._trackers import TRACKED_AS
from jagline.runs._weights import format_version, load_tensors, load_weights, model_tensors, saved_name
from jagline.tables._embedding import split_tables
from jagline.training._job import KEPT_LOSS, Job
from jagline.training._optimizer import order_difference
from jagline.training._options import Continue, Scheduler
from jagline.training._rates import check_lengthening
from jagline.training.evaluation._metrics import direction_of
from jagline.training.objects._saved import from_stored_form, is_lost, saved_values
from jagline.training.objects._watch import batch_norms
from jagline.training.start._continue import FirstCheckpoint
from jagline.training.start._files import changed_files
from jagline.training.start._identity import (
    checksum_of,
    data_differences,
    describe,
    describe_metrics,
    describe_objects,
    differences,
    digests_in_memory,
    is_same_text,
    refuse_other_vocabulary,
    sample_datasets,
    stored_name,
    stored_text,
    text_of,
    with_legacy_defaults,
)
from jagline.util._errors import JaglineError
from jagline.util._files import PathLike, checksum
from jagline.util._messages import say

# --- Checking that a call is the same job as the run in its folder.

OBJECTS = "objects"  # the key in `config.json`

_BEST_SETTINGS: tuple[str, ...] = (
    "first_metric",
    "best",
    "direction",
)  # may change until they have picked a best model
_SHOWN_DIFFERENCES = 12
_START_AGAIN = "choose another folder, or start again with resume='never' (--resume never)"
_GO_ON = "go on with resume='anyway' (--resume anyway)"


def describe_start(job: Job) -> dict[str, Any]:
    """The description of the user's objects before any training, which a run keeps in `config.json`."""
    if job.is_builtin_recipe():
        return {}
    found = describe_objects(job.reach(to_describe=True))
    found["code"] |= describe_metrics(job)
    evaluating = [name for name, module in job.model.named_modules() if job.model.training and not module.training]
    found["values"]["the parts in evaluation mode"] = text_of([saved_name(name) for name in evaluating])
    split = split_tables(job.model).items()  # named apart, since only one of two calls may split a table
    tables = {f"the seed of {saved_name(name)}": table._seed / 2**62 for name, table in split}
    weights = {} if job.has_recipe_model else _checksums(model_tensors(job.model)) | tables
    found |= {"weights": weights, "init": _init_checksum(job), "torch_seed": job.torch_seed}
    return found | {"data": digests_in_memory(job)}


def _checksums(tensors: dict[str, torch.Tensor]) -> dict[str, float]:
    return {name: checksum_of(tensor) for name, tensor in tensors.items() if not tensor.is_meta}


def _init_checksum(job: Job) -> str | None:
    """The checksum of `init`, or "" if it cannot be read. A resume does not need it, and a new run reports it later."""
    if job.init is None:
        return None
    try:
        if isinstance(job.init, Continue):
            return f"continued {Run(job.init._place)._summary.get('checksum')}"
        return checksum(weights_file(job.init))
    except (JaglineError, OSError):
        return ""


def check_rerun(job: Job, path: Path, old: dict[str, Any], config: dict[str, Any], checkpoint: Checkpoint) -> None:
    """Raise if this call is another job than the run in `path`. Older runs are compared on what they recorded."""
    progress, state = checkpoint.progress, checkpoint.parts().get("objects", {})
    before, now = old.get(OBJECTS, {}), config[OBJECTS]
    trained = _trained_values(job, state)
    for name, kept in checkpoint.parts().get(KEPT_LOSS, {}).items():  # `fit` has handed these back, and not the last
        if now.get("values", {}).get(f"loss.{name}") == stored_text(kept):
            trained[f"loss.{name}"] = None
    changed, other_start = _changed_values(before, now, state, trained)
    digests = {name: digest for name, digest in now.get("data", {}).items() if name not in trained}
    changed += differences(before.get("data", {}), digests, "the digest of ")
    changed += changed_files(before.get("files", {}), now.get("files", {}), trained)
    found = _changed_settings(job, old, config, checkpoint)
    if not found and (job.resume == "anyway" or not changed):
        changed += data_differences(job, progress.datasets, state) or _changed_code(before, now, progress)
    if found or (changed and job.resume != "anyway"):
        harmless = "" if found else f". If that changes nothing that is computed, {_GO_ON}"
        raise JaglineError(
            f"cannot resume the run in {path}, which was started with other data, model or settings:"
            f"{_indented_lines(found or changed)}\nUse the same ones, {_START_AGAIN}{harmless}"
        )
    if changed:
        say(f"going on as asked, although these have changed:{_indented_lines(changed)}")
    if not (before and now):
        return
    if None not in (job.torch_seed, before["torch_seed"]) and job.torch_seed != before["torch_seed"]:
        other_start.append(f"torch's seed: was {before['torch_seed']}, now {job.torch_seed}")
    other_start = _other_weights(before, now, path if progress.finished else None) + other_start
    if other_start and progress.finished and job.resume == "auto":
        raise JaglineError(
            f"{path} holds a finished run that began otherwise:{_indented_lines(other_start[:3])}\n"
            "To train from this start, "
            "choose another folder or pass resume='never' (--resume never). To take that run, as a script that sets "
            "no seed may want, pass resume='must' (--resume must)"
        )
    if other_start:
        say(f"the run began with other first weights or values, and goes on with its own: {other_start[0]}")


def _changed_settings(job: Job, old: dict[str, Any], config: dict[str, Any], checkpoint: Checkpoint) -> list[str]:
    progress = checkpoint.progress
    unused = _BEST_SETTINGS if progress.best is None else ()
    best, direction = job.validation.best, job.validation.direction
    if best and direction == "max" and not (old["settings"].get("direction") or direction_of(best, job.metrics)):
        unused += ("direction",)  # releases up to 0.2 assumed it
    compared = {name: value for name, value in with_legacy_defaults(old["settings"]).items() if name not in unused}
    found = [*differences(old["attached"], config["attached"]), *differences(compared, config["settings"])]
    if not found and (moved := order_difference(old, job.parameters(), job.optimizer)):
        found.append(moved)
    if job.slices not in (None, progress.slices, progress.first_slices):
        found.append(f"slices: was {progress.slices}, now {job.slices}")
    if not found and (total := job.length.compared_with(progress.total_steps, progress.step)) < progress.total_steps:
        found.append(f"steps: was {progress.total_steps}, now {total} (a run can be lengthened, not shortened)")
    was, now = old.get("patience", 0), job.validation.patience
    if progress.finished and now is not None and (was is None or now < was):
        found.append(f"patience: was {was}, now {now} (it can be raised, not lowered)")
    return list(dict.fromkeys(found))


def _changed_code(before: dict[str, Any], now: dict[str, Any], progress: Progress) -> list[str]:
    if not before or before["python"] != now.get("python"):  # another version has other bytecode
        return []
    hooks = {name: "none" for name in before["code"] | now["code"] if name.endswith("]") and "hooks[" in name[1:]}
    was = {name: code for name, code in before["code"].items() if progress.best or not name.startswith("the metric")}
    return [*differences(hooks | was, hooks | now["code"], "the code of ")]


def _trained_values(job: Job, state: Any) -> dict[str, str | None]:
    """The text of each value that training has changed, by name, or None where the text is unknown."""
    trained: dict[str, str | None] = {}
    for holder, key, form, _ in saved_values(job.reach(), state, strict=False):
        value = None if is_lost(form) else stored_text(from_stored_form(form, torch.device("cpu")))
        trained[holder.name_of(key)] = value
        if holder.is_dict:
            trained |= {holder.path: None, f"{holder.path}[...]": None}
    return {stored_name(name): text for name, text in trained.items()}


def _changed_values(
    before: dict[str, Any], now: dict[str, Any], state: Any, trained: dict[str, str | None]
) -> tuple[list[str], list[str]]:
    """The settings that differ, and the values that training changes and that now start out differently.

    `fit` may be given the same objects again, so a value that equals what training left is no difference.
    """
    settings, first_values = list[str](), list[str]()
    for name, text in now.get("values", {}).items():
        is_own_state = name.startswith(tuple(f"{path}." for path in state.get("own", ())))
        was = before.get("values", {}).get(name, text)
        if not is_same_text(was, text) and trained.get(name, "") not in (text, None):
            (first_values if name in trained or is_own_state else settings).append(f"{name}: was {was}, now {text}")
    return settings, first_values


def _other_weights(before: dict[str, Any], now: dict[str, Any], finished_run: Path | None) -> list[str]:
    was_continued = str(before["init"]).startswith("continued")
    if now["init"] not in (before["init"], "") and not (was_continued and now["init"] is None):
        return [f"init: had the checksum {before['init']}, now {now['init']}"]
    if before["init"] is not None:
        return []
    found = _checksum_differences(before["weights"], now["weights"])
    with suppress(JaglineError):  # a resume replaces a kept model that is damaged
        kept = found and finished_run and Run(finished_run)._checked_model()
        if kept and not _checksum_differences(_checksums(load_tensors(kept)), now["weights"]):
            return []  # the model is the one that this run has trained
    return found


def _checksum_differences(before: dict[str, float], now: dict[str, float]) -> list[str]:
    return [
        f"{name}: had the checksum {before[name]:.7g}, now {value:.7g}"
        for name, value in now.items()
        if abs(before.get(name, value) - value) > 1e-6 * abs(value)
    ]


def _indented_lines(lines: list[str]) -> str:
    more = [f"and {len(lines) - _SHOWN_DIFFERENCES} more"] if len(lines) > _SHOWN_DIFFERENCES else []
    return "".join(f"\n  {line}" for line in lines[:_SHOWN_DIFFERENCES] + more)


# --- Finding the start.

_EXACT_SLICES = 4


@dataclass(frozen=True)
class Start:
    """Where a job begins: at a checkpoint, or at step 0 with optional first weights."""

    progress: Progress
    seed: int
    checkpoint: Checkpoint | None = None
    weights: Path | None = None  # the file that a new run starts from
    interval: str | None = None  # when a resumed run's scheduler is stepped

    def resolve_job(self, job: Job, workers: int) -> Job:
        """The job as its workers run it, with the seed, slices and scheduler interval filled in."""
        job = job.with_seed(self.seed).with_interval(self.interval)
        return replace(job, slices=self.progress.slices, workers=workers, plan_for_seed=None)


def find_start(job: Job, path: Path, workers: int, name: str) -> Start:
    """Resume the run in `path`, or set up a new one there. `name` is what trackers call it."""
    resume, init, attachments = job.resume, job.init, job.attachments
    job.check_workers(workers)
    old, checkpoints = read_config(path), Checkpoints(path)
    checkpoint = checkpoints.newest_whole() if old and resume != "never" else None
    every = None
    if old is not None and checkpoint is not None:  # options that the call leaves unset keep their saved values
        settings = with_legacy_defaults(old["settings"])
        every = settings["schedule"].get("every") if isinstance(settings["schedule"], dict) else None
        job = (job if job.has_own_seed else job.with_seed(settings["seed"])).with_interval(every)
    config = describe(job, attachments) | {OBJECTS: describe_start(job)}
    tracked = {TRACKED_AS: {"id": secrets.token_hex(8), "name": name}} if job.logging.trackers else {}
    if old is not None and checkpoint is not None:
        check_rerun(job, path, old, config, checkpoint)
        progress = _resumed_progress(job, checkpoint.progress, workers, old.get("patience", 0))
        checkpoints.return_to(replace(checkpoint, progress=progress))  # a lengthened run is unfinished from now on
        corrected = {"settings": config["settings"]} if checkpoint.progress.best is None else {}
        if not progress.finished:
            corrected["patience"] = config["patience"]
        if old.get(OBJECTS) and config[OBJECTS]:
            accepted = ("python", "code", *(("values", "data", "files") if resume == "anyway" else ()))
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
    if init is not None and job.loss_parameters():
        _load_earlier_loss(job, init._place if isinstance(init, Continue) else init)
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
    """The number of slices: one for each worker, unless BatchNorm would then make the model depend on the workers."""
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
    if is_run(source) and not (run := Run(source)).finished:
        say(f"warning: {how_unfinished(run)}")
    missing = load_weights(job.model, file, partly=True)
    say(f"starting from the weights in {source}" + (f", which lack {', '.join(missing)}" if missing else ""))
    return file


def _load_earlier_loss(job: Job, source: PathLike) -> None:
    """Give the loss the parameters that go with the kept model of the run at `source`, where they fit."""
    if not (is_run(source) and (run := Run(source)).checkpoints):
        return
    state, file = run._state(run.checkpoints[-1]), run._checked_file(run.checkpoints[-1], OPTIMIZER)
    parts = Checkpoint(file.parent, Progress.from_json(state["progress"]), state["optimizer"], {}).parts()
    last = {f"{path}.{key}": form for path, key, form, _ in parts.get("objects", {}).get("values", ())}
    found = {name: last[f"loss.{name}"] for name in job.loss_parameters() if f"loss.{name}" in last}
    saved = {name: from_stored_form(form, torch.device("cpu")) for name, form in found.items()}
    job.load_loss_parameters(saved | parts.get(KEPT_LOSS, {}))


def _resumed_progress(job: Job, saved: Progress, workers: int, old_patience: int | None) -> Progress:
    """The progress to resume with, perhaps for more steps or workers. `old_patience` is 0 if it was not recorded."""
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
