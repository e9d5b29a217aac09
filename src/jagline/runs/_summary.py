"""What `inspect` and the report say about a run."""

from typing import Any

from jagline.runs._run import Run


def summarise_run(run: Run) -> dict[str, Any]:
    """What `jagline inspect` says about a run."""
    summary = {key: value for key, value in run._summary.items() if key not in ("format", "version")}
    checkpoints = sorted(path.name for path in run.path.glob("checkpoints/step-*"))
    settings = {key: value for key, value in run._config["settings"].items() if key != "parameters"}
    details = {"checkpoints": checkpoints, "settings": settings, "attached": run.settings}
    return {"kind": "run", "version": run._config["version"], "step": 0, "finished": False} | summary | details


def summarise_step(run: Run, step: int) -> dict[str, Any]:
    """A step's rows, by their number in the training store."""
    loader = run.loader()
    batch = {
        name: column if isinstance(column, list) else column.tolist() for name, column in loader.batch_at(step).items()
    }
    rows = loader.rows_at(step).tolist()
    content = {str(row): {name: column[place] for name, column in batch.items()} for place, row in enumerate(rows)}
    return {"step": step, "store": run._config["train_store"], "rows": content}
