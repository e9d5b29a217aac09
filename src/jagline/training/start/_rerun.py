"""Whether a call to `fit` is the job that its folder already holds."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from jagline.runs._checkpoints import Checkpoint
from jagline.runs._run import Run, weights_file
from jagline.runs._weights import load_tensors, model_tensors, saved_name
from jagline.tables._embedding import split_tables
from jagline.training._job import Job
from jagline.training._trainable import order_difference
from jagline.training.objects._described import checksum_of, describe_objects, text_of
from jagline.training.objects._saved import is_lost, revived, saved_values
from jagline.training.start._continue import Continue
from jagline.training.start._data import data_differences, digests_in_memory
from jagline.training.start._settings import differences, with_unrecorded
from jagline.util._errors import JaglineError
from jagline.util._files import checksum
from jagline.util._messages import say

OBJECTS = "objects"  # the key in `config.json`

_BEST_SETTINGS = ("first_metric", "best", "direction")  # they may be corrected until they have picked a model
_SHOWN_DIFFERENCES = 12
_START_AGAIN = "choose another folder, or start again with resume='never' (--resume never)"
_GO_ON = "go on with resume='anyway' (--resume anyway)"


def describe_start(job: Job) -> dict[str, Any]:
    """What a run records of the user's objects as they are before any training."""
    if job.is_shipped():
        return {}
    found = describe_objects(job.reach(to_describe=True))
    evaluating = [name for name, module in job.model.named_modules() if job.model.training and not module.training]
    found["values"]["the parts in evaluation mode"] = text_of([saved_name(name) for name in evaluating])
    split = split_tables(job.model).items()  # under names of their own, since a table may be split in one call only
    tables = {f"the seed of {saved_name(name)}": table._seed / 2**62 for name, table in split}
    weights = {} if job.has_recipes_model else _checksums(model_tensors(job.model)) | tables
    return found | {
        "weights": weights,
        "init": _init_checksum(job),
        "data": digests_in_memory(job),
        "torch_seed": job.torch_seed,
    }


def _checksums(tensors: dict[str, torch.Tensor]) -> dict[str, float]:
    return {name: checksum_of(tensor) for name, tensor in tensors.items() if not tensor.is_meta}


def _init_checksum(job: Job) -> str | None:
    """Empty if the file cannot be read: a resume no longer needs it, and a new run says so when it is loaded."""
    if job.init is None:
        return None
    try:
        if isinstance(job.init, Continue):
            return f"continued {Run(job.init._place)._summary.get('checksum')}"
        return checksum(weights_file(job.init))
    except (JaglineError, OSError):
        return ""


def check_rerun(job: Job, path: Path, old: dict[str, Any], config: dict[str, Any], checkpoint: Checkpoint) -> None:
    """Raise if it is another job. Runs of earlier releases recorded less, and are compared as far as they did."""
    progress, state = checkpoint.progress, checkpoint.parts().get("objects", {})
    before, now = old.get(OBJECTS, {}), config[OBJECTS]
    trained = _trained_values(job, state)
    changed, other_start = _changed_values(before, now, state, trained)
    digests = {name: digest for name, digest in now.get("data", {}).items() if name not in trained}
    changed += differences(before.get("data", {}), digests, "the digest of ")
    found = _changed_settings(job, old, config, checkpoint)
    if not found and (job.resume == "anyway" or not changed):
        changed += data_differences(job, progress.datasets, state) or _changed_code(before, now)
    if found or (changed and job.resume != "anyway"):
        harmless = "" if found else f". If that changes nothing that is computed, {_GO_ON}"
        raise JaglineError(
            f"cannot resume the run in {path}, which was started with other data, model or settings:"
            f"{_listed(found or changed)}\nUse the same ones, {_START_AGAIN}{harmless}"
        )
    if changed:
        say(f"going on as asked, although these have changed:{_listed(changed)}")
    if not (before and now):
        return
    if None not in (job.torch_seed, before["torch_seed"]) and job.torch_seed != before["torch_seed"]:
        other_start.append(f"torch's seed: was {before['torch_seed']}, now {job.torch_seed}")
    other_start = _other_weights(before, now, path if progress.finished else None) + other_start
    if other_start and progress.finished and job.resume == "auto":
        raise JaglineError(
            f"{path} holds a finished run that began otherwise:{_listed(other_start[:3])}\nTo train from this start, "
            "choose another folder or pass resume='never' (--resume never). To take that run, as a script that sets "
            "no seed may want, pass resume='must' (--resume must)"
        )
    if other_start:
        say(f"the run began with other first weights or values, and goes on with its own: {other_start[0]}")


def _changed_settings(job: Job, old: dict[str, Any], config: dict[str, Any], checkpoint: Checkpoint) -> list[str]:
    progress = checkpoint.progress
    unused = _BEST_SETTINGS if progress.best is None else ()
    compared = {name: value for name, value in with_unrecorded(old["settings"]).items() if name not in unused}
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


def _changed_code(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    if not before or before["python"] != now.get("python"):  # another version has other bytecode
        return []
    hooks = {name: "none" for name in before["code"] | now["code"] if name.endswith("]") and "hooks[" in name[1:]}
    return [*differences(hooks | before["code"], hooks | now["code"], "the code of ")]


def _trained_values(job: Job, state: Any) -> dict[str, str | None]:
    """Those that training has changed, by name. None where their text cannot be known."""
    trained: dict[str, str | None] = {}
    for holder, key, form, _ in saved_values(job.reach(), state, strict=False):
        trained[holder.name_of(key)] = None if is_lost(form) else text_of(revived(form, torch.device("cpu")))
        if holder.is_dict:
            trained |= {holder.path: None, f"{holder.path}[...]": None}
    return trained


def _changed_values(
    before: dict[str, Any], now: dict[str, Any], state: Any, trained: dict[str, str | None]
) -> tuple[list[str], list[str]]:
    """The settings that differ, and the first values that differ among those which training has changed since.

    The same objects may be given to `fit` again, so such a value may also be the one that training left.
    """
    settings, first_values = list[str](), list[str]()
    for name, text in now.get("values", {}).items():
        is_own_state = name.startswith(tuple(f"{path}." for path in state.get("own", ())))
        if (was := before.get("values", {}).get(name, text)) != text and trained.get(name, "") not in (text, None):
            (first_values if name in trained or is_own_state else settings).append(f"{name}: was {was}, now {text}")
    return settings, first_values


def _other_weights(before: dict[str, Any], now: dict[str, Any], finished_run: Path | None) -> list[str]:
    was_continued = str(before["init"]).startswith("continued")
    if now["init"] not in (before["init"], "") and not (was_continued and now["init"] is None):
        return [f"init: had the checksum {before['init']}, now {now['init']}"]
    if before["init"] is not None:
        return []
    found = _differing(before["weights"], now["weights"])
    with suppress(JaglineError):  # a resume replaces a kept model that is damaged
        kept = found and finished_run and Run(finished_run)._checked_model()
        if kept and not _differing(_checksums(load_tensors(kept)), now["weights"]):
            return []  # the model is the one that this run has trained
    return found


def _differing(before: dict[str, float], now: dict[str, float]) -> list[str]:
    return [
        f"{name}: had the checksum {before[name]:.7g}, now {value:.7g}"
        for name, value in now.items()
        if abs(before.get(name, value) - value) > 1e-6 * abs(value)
    ]


def _listed(lines: list[str]) -> str:
    more = [f"and {len(lines) - _SHOWN_DIFFERENCES} more"] if len(lines) > _SHOWN_DIFFERENCES else []
    return "".join(f"\n  {line}" for line in lines[:_SHOWN_DIFFERENCES] + more)
