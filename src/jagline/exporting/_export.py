"""`export`: a run with its preprocessing, or a user's own model, as ONNX with a description."""

import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from jagline.exporting._check import check
from jagline.exporting._folder import (
    MODEL,
    PREPROCESSING,
    Export,
    check_target,
    is_export,
    remove_export,
    staged_export,
)
from jagline.exporting._form import OnnxForm
from jagline.exporting._raw import RawGraph
from jagline.exporting._raw_export import make_raw
from jagline.exporting._traced import TracedForm
from jagline.exporting._writing import require_onnx, write_onnx
from jagline.exporting.own_model._export import export_model
from jagline.formats import write_table
from jagline.pipeline._recipe import recipe_of
from jagline.pipeline._run_records import COLUMNS
from jagline.pipeline._scorer import Scorer
from jagline.pipeline._task_scorer import TaskScorer
from jagline.remote._objects import as_url
from jagline.runs._layout import EXPORTS, STATE
from jagline.runs._run import Run, write_weightless_run
from jagline.training._callbacks import Event
from jagline.util._errors import JaglineError
from jagline.util._files import PathLike, explaining_os_errors
from jagline.util._messages import note, quietly, say


def export(
    run: PathLike | Run | nn.Module,
    out: PathLike,
    *,
    checkpoint: int | PathLike | None = None,
    example: Any = None,
    forward: Callable[[Any, Any], Any] | None = None,
    model: str | None = None,
    raw: bool = False,
    vectors: PathLike | None = None,
    with_histories: bool = False,
) -> dict[str, Any]:
    """Write a recipe's run, or your own model, to the folder `out` as ONNX, and return what its `export.json` says.

    The ONNX model is checked against the torch one first. If anything fails, `out` is left as it was.

    Args:
        run: A recipe's run, or a torch module.
        out: A new or empty folder, or an earlier export, which is replaced.
        checkpoint: For a run: a kept checkpoint's step, or "last". By default the kept model: the best by validation.
        example: For a module: a batch. The columns that the model uses become the inputs, with free sizes.
        forward: For a module: `forward(model, batch)` calls it. By default `model(batch)`, or `model(x)` for `(x, y)`.
        model: For a run that was trained with `--model module:Class`: that name again.
        raw: For a run: put the preprocessing into the ONNX graph, whose inputs are then the raw columns.
        vectors: For a run: also write each id with its vector to this Parquet file.
        with_histories: For a run: include what it knows of single users: their histories, so that a row may name a
            user alone, and the text of `ctr`'s ids.
    """
    if as_url(out):
        raise JaglineError(f"an export is written to a local folder; name one, and copy it to {out} afterwards")
    folder = Path(out)
    if isinstance(run, nn.Module):
        if checkpoint is not None:
            raise JaglineError(
                "checkpoint is for a run; for a model, first call run.load_weights(model, checkpoint=...)"
            )
        if raw or vectors is not None or model is not None or with_histories:
            raise JaglineError(
                "raw, vectors, model and with_histories are for a recipe's run; leave them out for a module"
            )
        if example is None:
            raise JaglineError("exporting a model needs a batch: jl.export(model, out, example=next(iter(loader)))")
        _check_ready(folder)
        export_model(run, folder, example, forward)
    elif not isinstance(run, (str, os.PathLike, Run)):
        raise JaglineError(f"export takes a recipe's run or a torch.nn.Module, not {type(run).__name__}")
    elif example is not None or forward is not None:
        raise JaglineError(
            "example and forward are for a model, and a run holds no code. Leave them out for a recipe's run; "
            "otherwise call jl.Run(path).load_weights(model), and export the model"
        )
    else:
        export_run(
            run, folder, checkpoint=checkpoint, model=model, raw=raw, vectors=vectors, with_histories=with_histories
        )
    return Export(folder).description


def export_run(
    run: PathLike | Run,
    folder: Path | None,
    *,
    checkpoint: int | PathLike | None,
    model: str | None,
    raw: bool,
    vectors: PathLike | None,
    with_histories: bool,
) -> None:
    """Without a folder, only the vectors are written."""
    if not isinstance(run, Run) and is_export(run):
        raise JaglineError(f"{run} is already an export; give the run that it was made from")
    run = run if isinstance(run, Run) else Run(run)
    recipe = recipe_of(run)
    if folder is not None:
        _check_ready(folder)
        _check_outside(vectors, folder)
    step = run._step_of(checkpoint)
    if model is not None and not hasattr(recipe.Scoring, "model"):
        raise JaglineError(f"the recipe {run.settings['recipe']} takes no class of your own; leave out --model")
    own: dict[str, Any] = {} if model is None else {"model": model}
    scorer = TaskScorer(run, recipe.Scoring(device="cpu", checkpoint=None if checkpoint is None else str(step), **own))
    form, module, graph = onnx_form(scorer), scorer.model, RawGraph() if raw else None
    feeds = {} if graph is None else form.raw(graph)  # before the slow part, since it may refuse
    if vectors is not None:
        say(f"wrote {write_table(vectors, form.vectors(module)):,} ids with their vectors to {vectors}")
    if folder is None:
        return
    say(f"exporting the model of step {step}")
    with staged_export(folder) as (staging, description):
        written = form.write(module, staging) if isinstance(form, TracedForm) else _write_form(form, module, staging)
        description.update({"recipe": run.settings["recipe"], "step": step} | written)
        if graph is not None:
            make_raw(form, scorer, graph, feeds, staging, description)
        histories = form.history_files if with_histories else ()
        write_weightless_run(run, staging / PREPROCESSING, [*form.files, *histories, COLUMNS])
        if not with_histories:
            scorer._leave_users_out(staging / PREPROCESSING)


def _check_outside(vectors: PathLike | None, folder: Path) -> None:
    if vectors is not None and Path(vectors).resolve().is_relative_to(folder.resolve()):
        raise JaglineError(
            f"an export is replaced whole, so {vectors} cannot be inside it; name a file outside {folder}"
        )


def _check_ready(folder: Path) -> None:
    with explaining_os_errors(f"write {folder}"):
        check_target(folder)
    require_onnx()


def onnx_form(scorer: Scorer) -> OnnxForm:
    return (recipe_of(scorer.run).export or TracedForm)(scorer)


def export_checkpoint(event: Event, model: str | None = None) -> None:
    """A callback for `fit`'s checkpoints. Each is safe by now, so a failed export is no reason to stop training."""
    run = event.path.parents[1]
    remove_export(run / EXPORTS / "best")  # of an earlier end of this run, and now outdated
    try:
        with quietly():
            export(run, run / EXPORTS / event.path.name, checkpoint=event.step, model=model)
        note(f"exported {event.path.name}")
    except JaglineError as error:
        say(f"warning: {event.path.name} is not exported: {error}")
        return
    for old in (run / EXPORTS).glob("step-*"):
        if not (event.path.parent / old.name / STATE).exists():
            remove_export(old)


def _write_form(form: OnnxForm, model: nn.Module, folder: Path) -> dict[str, Any]:
    """Write and check the model, and return its part of the description."""
    write_onnx(form, model, folder / MODEL)
    return {
        "inputs": list(map(asdict, form.inputs)),
        "outputs": list(map(asdict, form.outputs)),
        "preprocessing": form.preprocessing,
        "postprocessing": form.postprocessing,
        "check": check(form, model, folder / MODEL),
    }
