"""`export`: a run as an ONNX model, with its preprocessing and a description."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from jagline import __version__
from jagline._errors import JaglineError
from jagline._files import PathLike, explaining_os_errors, staged_folder, write_json
from jagline._messages import note, quietly, say
from jagline.recipes._onnx._check import check
from jagline.recipes._onnx._folder import (
    DESCRIPTION,
    MODEL,
    PREPROCESSING,
    VERSION,
    Export,
    check_target,
    is_export,
    remove_export,
)
from jagline.recipes._onnx._form import OnnxForm
from jagline.recipes._onnx._writing import OPSET, require_onnx, write_onnx
from jagline.recipes._registry import recipe_of
from jagline.recipes._scorer import Scorer
from jagline.remote._location import as_url
from jagline.runs._layout import EXPORTS, STATE
from jagline.runs._run import Run, write_weightless_run
from jagline.store._contents import checksums_of
from jagline.training._callbacks import Event


def export(run: PathLike | Run, out: PathLike, *, checkpoint: int | PathLike | None = None) -> dict[str, Any]:
    """Write a recipe's run to the folder `out` for onnxruntime, and return what its `export.json` says.

    The ONNX model is checked against the torch one first. If anything fails, `out` is left as it was.

    Args:
        out: A new or empty folder, or an earlier export, which is replaced.
        checkpoint: A kept checkpoint's step, or "last". By default the kept model: the best by validation.
    """
    if as_url(out):
        raise JaglineError(f"an export is written to a local folder; name one, and copy it to {out} afterwards")
    if not isinstance(run, Run) and is_export(run):
        raise JaglineError(f"{run} is already an export; give the run that it was made from")
    run, folder = run if isinstance(run, Run) else Run(run), Path(out)
    recipe = recipe_of(run)
    with explaining_os_errors(f"write {folder}"):
        check_target(folder)
    require_onnx()
    step = run._step_of(checkpoint)
    scorer = recipe.load(run, recipe.Scoring(device="cpu", checkpoint=None if checkpoint is None else str(step)))
    form, model = onnx_form(scorer), scorer.model
    say(f"exporting the model of step {step}")
    with staged_folder(folder) as staging, explaining_os_errors(f"write {folder}"):
        write_onnx(form, model, staging / MODEL)
        description = _description(run, step, form) | {"check": check(form, model, staging / MODEL)}
        write_weightless_run(run, staging / PREPROCESSING, form.files)
        write_json(staging / DESCRIPTION, description | {"files": checksums_of(staging)})
        check_target(folder)  # something may have been put there in the meantime
    return Export(folder).description


def onnx_form(scorer: Scorer) -> OnnxForm:
    if (form_of := recipe_of(scorer.run).export) is None:
        raise JaglineError(f"the recipe {scorer.run.settings['recipe']} has no ONNX form; score the run with jl.load")
    return form_of(scorer)


def export_checkpoint(event: Event) -> None:
    """A callback for `fit`. The checkpoint is safe by now, so a failed export is no reason to stop training."""
    if event.kind != "checkpoint":
        return
    run = event.path.parents[1]
    remove_export(run / EXPORTS / "best")  # of an earlier end of this run, and now outdated
    try:
        with quietly():
            export(run, run / EXPORTS / event.path.name, checkpoint=event.step)
        note(f"exported {event.path.name}")
    except JaglineError as error:
        say(f"warning: {event.path.name} is not exported: {error}")
        return
    for old in (run / EXPORTS).glob("step-*"):
        if not (event.path.parent / old.name / STATE).exists():
            remove_export(old)


def _description(run: Run, step: int, form: OnnxForm) -> dict[str, Any]:
    return {
        "format": "jagline-export",
        "version": VERSION,
        "jagline": __version__,
        "recipe": run.settings["recipe"],
        "step": step,
        "model": MODEL,
        "opset": OPSET,
        "inputs": list(map(asdict, form.inputs)),
        "outputs": list(map(asdict, form.outputs)),
        "preprocessing": form.preprocessing,
        "postprocessing": form.postprocessing,
    }
