"""`jagline demo`: a click model on a synthetic log, by the same path as on real data."""

import filecmp
import shutil
from pathlib import Path
from typing import Any

from jagline.pipeline._options import Running
from jagline.pipeline._recipe import Request
from jagline.pipeline._train import run_training
from jagline.recipes.ctr import recipe
from jagline.recipes.ctr._synthetic import write_click_logs
from jagline.remote._cache import temporary_folder
from jagline.remote._objects import as_url
from jagline.util._errors import JaglineError
from jagline.util._files import explaining_os_errors, replacing
from jagline.util._messages import say


def run_demo(out: Path | None, rows: int, workers: int) -> dict[str, Any]:
    """Train in the folder `out`, or in a temporary one, and return the scores."""
    if out is not None and as_url(out):
        raise JaglineError("the demo's --out must be a local folder")
    with temporary_folder() as scratch:
        folder = out or scratch
        files, ceiling = write_click_logs(scratch / "logs", rows)
        files = _put_in(folder, files)
        say("This click log is synthetic: it was just generated, with a known signal. The same job as a command:")
        say("  jagline train ctr --train train.csv --valid valid.csv --test test.csv --group user --out run")
        train, valid, test = ([str(file)] for file in files)
        options = recipe.Options(group="user")
        request = Request(
            recipe=recipe, train=train, valid=valid, test=test, options=options, running=Running(workers=workers)
        )
        result = run_training(request, folder / "run").result or {}
    if out is None:
        result.pop("run", None)
        say("the run was temporary; to keep it and its report, pass --out FOLDER")
    return {"data": "synthetic"} | result | {"test auc of the true probabilities": ceiling}


def _put_in(folder: Path, files: list[Path]) -> list[Path]:
    """A file that is there already must be the same, as that of an earlier demo is."""
    for file in files:
        with explaining_os_errors(f"write {(target := folder / file.name)}"):
            if (target.exists() or target.is_symlink()) and not filecmp.cmp(file, target, shallow=False):
                raise JaglineError(f"{target} is not this demo's, and would be lost; choose another --out")
    for file in files:
        if not (folder / file.name).exists():
            with replacing(folder / file.name) as partial:
                shutil.copyfile(file, partial)
    return [folder / file.name for file in files]
