"""What `inspect` and the report say about a run."""

from typing import Any

from jagline.runs._frozen_file import checked_frozen_file
from jagline.runs._layout import BEST, CHECKPOINTS, TRAINED, step_name
from jagline.runs._run import Run
from jagline.util._errors import JaglineError
from jagline.util._files import check_files


def summarise_run(run: Run) -> dict[str, Any]:
    left_out = ("format", "version", "checksum", "trained_checksum")
    summary = {key: value for key, value in run._summary.items() if key not in left_out}
    checkpoints = list(map(step_name, run.checkpoints))
    settings = {key: value for key, value in run._config["settings"].items() if key != "parameters"}
    details = {"checkpoints": checkpoints, "settings": settings, "attached": run.settings}
    return {"kind": "run", "version": run._config["version"], "step": 0, "finished": False} | summary | details


def check_run(run: Run) -> None:
    """Check every checksum. Of a remote run, the checkpoints are left to a resume."""
    run._check_attachments()
    if run.step:
        is_needed = run._checked_model().name == TRAINED or (run.checkpoints and not run.url)
        if is_needed and (run.path / TRAINED).exists():
            with run._naming():
                checked_frozen_file(run.path / TRAINED)
    for step in [] if run.url else run.checkpoints:
        _check_checkpoint(run, step)


def _check_checkpoint(run: Run, step: int) -> None:
    try:
        state = run._state(step)
        files = {f"{CHECKPOINTS}/{step_name(step)}/{name}": digest for name, digest in state["checksums"].items()}
        if best := state["progress"]["best"]:
            files[f"{BEST}/{step_name(best['step'])}.safetensors"] = best["checksum"]
        check_files(run.path, files, "a resume passes over this checkpoint")
    except JaglineError:
        if step in run.checkpoints:  # or else a running job has just pruned it
            raise


def summarise_step(run: Run, step: int) -> dict[str, Any]:
    """A step's rows, by their number in the training store."""
    loader = run.loader()
    batch = {
        name: column if isinstance(column, list) else column.tolist() for name, column in loader.batch_at(step).items()
    }
    rows = loader.rows_at(step).tolist()
    content = {str(row): {name: column[place] for name, column in batch.items()} for place, row in enumerate(rows)}
    return {"step": step, "store": run._config["train_store"], "rows": content}
