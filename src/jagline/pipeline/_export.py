"""`export`: a run with its preprocessing, or a user's own model, as ONNX with a description."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

import numpy as np
import pyarrow as pa
from torch import nn

from jagline.exporting._exporter import TRACED_LENGTHS, require_onnx, write_form
from jagline.exporting._folder import (
    ENCODED_MODEL,
    MODEL,
    PREPROCESSING,
    RANKING_MODEL,
    WEIGHTS,
    Export,
    check_target,
    is_export,
    remove_export,
    staged_export,
)
from jagline.exporting._form import OnnxForm
from jagline.exporting._int8 import rounded_tables
from jagline.exporting._one_file import join_weights
from jagline.exporting._own_model import output_tree, write_model
from jagline.exporting._raw import RawGraph, make_raw
from jagline.features._options import listed_joins
from jagline.formats import write_table
from jagline.pipeline._recipe import recipe_of
from jagline.pipeline._run_records import COLUMNS, EXAMPLE, TEST_SPLIT, own_test_split
from jagline.pipeline._scorer import Scorer
from jagline.pipeline._sketch import save_sketches
from jagline.remote._objects import as_url
from jagline.runs._layout import CONFIG, EXPORTS, STATE
from jagline.runs._run import Run, write_weightless_run
from jagline.store._store import Store
from jagline.training._callbacks import Event
from jagline.util._errors import JaglineError
from jagline.util._files import PathLike, explaining_os_errors
from jagline.util._messages import note, quietly, say, say_once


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
    join: Any = (),
    tables: Literal["float32", "int8"] = "float32",
) -> dict[str, Any]:
    """Write a recipe's run, or your own model, to the folder `out` as ONNX, and return what its `export.json` says.

    The ONNX model is checked against the torch one first. If anything fails, nothing is written.

    Args:
        run: A recipe's run, or a torch module.
        out: A new or empty folder, or an earlier export, which is replaced.
        checkpoint: For a run: a kept checkpoint's step, "last" or "best". By default the best by validation, once the
            run has finished.
        example: For a module: a batch. The columns that the model uses become the inputs, with free sizes.
        forward: For a module: `forward(model, batch)` calls it. By default `model(batch)`, or `model(x)` for `(x, y)`.
        model: For a run that was trained with `--model module:Class`: that name again.
        raw: For a run: put the preprocessing into the ONNX graph, whose inputs are then the raw columns.
        vectors: For a run: also write each id with its vector to this Parquet file.
        with_histories: For a run: include what it knows of single users: their histories, so that a row may name a
            user alone, and the text of `ctr`'s ids.
        join: For a run with side tables: newer ones, for the export to hold in their place.
        tables: With "int8", the tables of ids take about a quarter of the room. The result's `check` has the cost.
    """
    if tables not in ("float32", "int8"):
        raise JaglineError(f"tables is 'float32' or 'int8', not {tables!r}")
    options = ExportOptions(checkpoint, model, raw, vectors, with_histories, join, tables)
    if isinstance(run, nn.Module):
        _export_module(run, out, example, forward, options)
    elif not isinstance(run, (str, os.PathLike, Run)):
        raise JaglineError(f"export takes a recipe's run or a torch.nn.Module, not {type(run).__name__}")
    elif example is not None or forward is not None:
        raise JaglineError(
            "example and forward are for a model, and a run holds no code. Leave them out for a recipe's run; "
            "otherwise call jl.Run(path).load_weights(model), and export the model"
        )
    else:
        export_run(run, out, options)
    return Export(out).description


class ExportOptions(NamedTuple):
    """As `export` takes them."""

    checkpoint: int | PathLike | None
    model: str | None
    raw: bool
    vectors: PathLike | None
    with_histories: bool
    join: Any
    tables: str


def _export_module(module: nn.Module, out: PathLike, example: Any, forward: Any, options: ExportOptions) -> None:
    if options.checkpoint is not None:
        raise JaglineError("checkpoint is for a run; for a model, first call run.load_weights(model, checkpoint=...)")
    if options.raw or options.vectors or options.model or options.with_histories or listed_joins(options.join):
        raise JaglineError(
            "raw, vectors, model, with_histories and join are for a recipe's run; leave them out for a module"
        )
    if example is None:
        raise JaglineError("exporting a model needs a batch: jl.export(model, out, example=next(iter(loader)))")
    if forward is None and isinstance(example, (tuple, list)) and len(example) in (1, 2):
        example = example[0]
    with staged_export(_writable_folder(out)) as (staging, description):
        description.update(write_model(module, staging, example, forward, options.tables))
        join_weights(staging)


def export_run(run: PathLike | Run, out: PathLike | None, options: ExportOptions) -> None:
    """Without `out`, only the vectors are written."""
    vectors = options.vectors
    folder = None if out is None else _writable_folder(out)
    if folder and vectors is not None and Path(vectors).resolve().is_relative_to(folder.resolve()):
        raise JaglineError(f"an export is replaced whole, so {vectors} cannot be inside it; name a file outside {out}")
    if not isinstance(run, Run) and is_export(run):
        raise JaglineError(f"{run} is already an export; give the run that it was made from")
    run = run if isinstance(run, Run) else Run(run)
    step = run._step_of(options.checkpoint)
    scorer = _scorer_for(run, step, options)
    form, graph = scorer.form if scorer._recipe.export else OnnxForm(), RawGraph() if options.raw else None
    # These two come before the slow part, since they may refuse.
    feeds = {} if graph is None else form._raw(graph)
    id_vectors = iter(() if vectors is None else form.vectors(scorer.model))
    first_vectors = list(islice(id_vectors, 1))

    def write_vectors() -> None:
        if vectors is not None:
            say(f"wrote {write_table(vectors, chain(first_vectors, id_vectors)):,} ids with their vectors to {vectors}")

    if folder is None:
        write_vectors()
        return
    say(f"exporting the model of step {step}")
    with staged_export(folder) as (staging, description):
        description.update(recipe=run.settings["recipe"], run=_name_of(run), step=step, model_version=scorer._version)
        description.update(_write_graphs(scorer, form, graph, feeds, staging, options.tables))
        _write_preprocessing(scorer, staging / PREPROCESSING, options)
        scorer._check_not_replaced()
        check_target(folder)
        write_vectors()  # last, so that a failed export leaves none


def _scorer_for(run: Run, step: int, options: ExportOptions) -> Scorer:
    kind, own = recipe_of(run).Scoring, dict[str, Any](model=options.model, join=listed_joins(options.join))
    for name, what in (("model", "class of your own"), ("join", "side tables")):
        if not own[name]:
            del own[name]
        elif not hasattr(kind, name):
            raise JaglineError(f"the recipe {run.settings['recipe']} takes no {what}; leave out --{name}")
    own["checkpoint"] = options.checkpoint if options.checkpoint in (None, "best") else str(step)  # "last" moves on
    return Scorer(run, kind(device="cpu", **own))


def _write_graphs(
    scorer: Scorer, form: OnnxForm, graph: RawGraph | None, feeds: dict[str, str], folder: Path, tables: str
) -> dict[str, Any]:
    """Write and check the ONNX files, and return their part of the description."""
    model, has_form = scorer.model, scorer._recipe.export is not None
    if has_form:
        example = form.sample(np.random.default_rng(0), np.array(TRACED_LENGTHS).repeat(8))
    else:
        example = (encoded := scorer.task.encoded(Store(scorer.run.path / EXAMPLE))).batch(encoded._all_rows())
    with rounded_tables(model, tables, partial(model, example), partial(_test_scores, scorer), restore=False) as cost:
        if has_form:
            description = write_form(form, model, folder / MODEL)
        else:
            description = write_model(model, folder, example) | {"output_tree": output_tree(model(example))}
        if graph is not None:
            make_raw(form, graph, feeds, folder, description, partial(_inputs_for, scorer))
        join_weights(folder)
        if form._ranking is not None and form._is_worth_ranking():
            holder = next(folder / name for name in (WEIGHTS, ENCODED_MODEL, MODEL) if (folder / name).exists())
            write_form(form._ranking, model, folder / RANKING_MODEL, tables_in=holder)
    return description | {"check": description["check"] | cost}


def _write_preprocessing(scorer: Scorer, folder: Path, options: ExportOptions) -> None:
    if scorer._recipe.export:
        files = [*scorer.form.files, *(scorer.form.history_files if options.with_histories else ()), COLUMNS]
    else:
        files = [name for name in scorer.run._config["files"] if name not in (EXAMPLE, TEST_SPLIT, CONFIG)]
    write_weightless_run(scorer.run, folder, files)
    save_sketches(folder, scorer.task._learnt_keys())
    if listed_joins(options.join):
        scorer.task.preprocessor._save_tables(folder)
    if not options.with_histories:
        scorer.task.preprocessor._leave_users_out(folder)


def _test_scores(scorer: Scorer) -> dict[str, Any]:
    if not (scorer.run.path / TEST_SPLIT).exists():
        say_once(
            "the run has no test split; to see what int8 costs, use jagline compare on it and its export", topic=""
        )
        return {}
    with quietly():
        return scorer.task.evaluate(scorer, scorer.task.encoded(own_test_split(scorer.run)))


def _name_of(run: Run) -> str:
    """The folder's own name. An export is passed on, so it must not show the rest of a path or a URL."""
    if run.url is None:
        return Path(os.path.normpath(run.path)).name
    return Path(urlsplit(run.url).path).name or urlsplit(run.url).hostname or ""


def _inputs_for(scorer: Scorer, columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The model's inputs for a raw graph's cells, by the reading that files and frames get."""
    return scorer.inputs(
        pa.table({name: pa.array(cells.tolist(), from_pandas=True) for name, cells in columns.items()})
    )


def _writable_folder(out: PathLike) -> Path:
    if as_url(out):
        raise JaglineError(f"an export is written to a local folder; name one, and copy it to {out} afterwards")
    with explaining_os_errors(f"write {out}"):
        check_target(Path(out))
    require_onnx()
    return Path(out)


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
