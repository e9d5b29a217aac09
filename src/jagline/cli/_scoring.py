"""`eval`, `compare`, `predict` and `export`."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from jagline.cli._shared import JsonFlag, note_inputs, show, spare_imports
from jagline.exporting._folder import Export, is_export, open_whole, run_of
from jagline.pipeline._recipe import Scoring, names_code, recipe_of
from jagline.runs._run import Run
from jagline.runs._storage import is_run
from jagline.util._errors import JaglineError
from jagline.util._files import guarding_inputs
from jagline.util._messages import say


def options_for(tokens: list[str]) -> type[Scoring]:
    """The options of the recipe whose run the command line names, if it does."""
    if tokens[:1] in (["eval"], ["predict"], ["compare"]):
        for token in tokens[1:]:
            if not token.startswith("-") and (is_run(token) or is_export(token)):
                with suppress(JaglineError):  # it may be in the middle of a replacement; the scorer says what is wrong
                    return recipe_of(Export(token).run if is_export(token) else Run(token)).Scoring
    return Scoring


def evaluate(run: str, paths: tuple[str, ...] = (), /, *, options: Any, as_json: JsonFlag = False) -> None:
    """Score a run's model on labelled files.

    Args:
        run: The run folder, or an export. With one, --help lists its recipe's options too.
        paths: Files, folders, globs, archives or stores. By default, the run's own test split.
    """
    if scores := _scorer(open_whole(run), options, shares=True).evaluate(paths or None):  # worker 0 has them
        show(scores, as_json=as_json)


def compare(
    old: str, new: str, paths: list[str], /, *, metric: str | None = None, options: Any, as_json: JsonFlag = False
) -> int:
    """Score two models on the same rows, and exit with status 1 if the new one is worse.

    Args:
        old: A run folder or an export, such as the served model. With one, --help lists its recipe's options too.
        new: One of the same recipe. --checkpoint is for this one, and for an old run that is unfinished.
        paths: Labelled files, folders, globs or archives, which neither model has trained on.
        metric: One of those that eval gives, such as logloss. By default the recipe's main one.
    """
    from jagline.pipeline._compare import compare

    if getattr(options, "by", None) or getattr(options, "importance", False):
        raise JaglineError("--by and --importance are options of eval; leave them out")
    sources = [open_whole(path) for path in (old, new)]
    first, second = (recipe_of(run_of(source)).name for source in sources)
    if first != second:
        raise JaglineError(f"{old} is a model of {first} and {new} one of {second}; compare takes two of one recipe")
    has_finished = isinstance(sources[0], Export) or sources[0].finished
    for_old = replace(options, checkpoint=None) if has_finished else options
    scorers = _old_scorer(sources[0], for_old), _scorer(sources[1], _for_compare(sources[1], options))
    show(result := compare(*scorers, paths, metric), as_json=as_json)
    if getattr(options, "join", None) and not result["worse"]:
        say("warning: this holds for NEW with the tables of --join, and not its own; export it with the same --join")
    return int(result["worse"])


def _old_scorer(source: Run | Export, scoring: Any) -> Any:
    """NEW may have side tables that OLD was trained without."""
    from jagline.features._joins import UnusedTable

    try:
        return _scorer(source, _for_compare(source, scoring))
    except UnusedTable as error:
        say(f"OLD does not use --join {error.given}")
        return _old_scorer(source, replace(scoring, join=tuple(each for each in scoring.join if each != error.given)))


def _for_compare(source: Run | Export, scoring: Scoring) -> Scoring:
    """`--model module:Class` is only for a run that was trained with a class of the user's own."""
    named, trained = getattr(scoring, "model", None), run_of(source).settings["options"].get("model")
    is_for_the_other = names_code("model", named) and not names_code("model", trained)
    return replace(scoring, model=None) if is_for_the_other else scoring  # type: ignore[call-arg]


def predict(run: str, paths: list[str], /, *, out: str, options: Any) -> None:
    """Write a run's predictions for files that need no label, in input order.

    Args:
        run: The run folder, or an export. With one, --help lists its recipe's options too.
        paths: Files, folders, globs, archives or stores.
        out: A .csv, .jsonl or .parquet file; or, ending in /, a folder for a file of each part of the input.
    """
    from jagline.pipeline._predictions import write_predictions

    def write(scorer: Any, paths: list[str]) -> None:
        with guarding_inputs():
            note_inputs([run, *paths])
            say(f"wrote {write_predictions(scorer, paths, out):,} rows to {out}")

    _scorer(open_whole(run), options, shares=True)._on_team(write, paths)


def export(
    run: str,
    /,
    *,
    out: str | None = None,
    checkpoint: str | None = None,
    model: str | None = None,
    raw: bool = False,
    vectors: str | None = None,
    with_histories: bool = False,
    join: tuple[str, ...] = (),
    tables: Literal["float32", "int8"] = "float32",
    as_json: JsonFlag = False,
) -> None:
    """Write a run's model as ONNX, with its preprocessing, and check it against PyTorch.

    Args:
        run: The run folder.
        out: A new folder, or an earlier export to replace.
        checkpoint: A kept checkpoint's step, last or best. By default the best model, of a finished run.
        model: The module:Class that the run was trained with, if it is your own.
        raw: Put the preprocessing into the ONNX graph, so that onnxruntime alone scores raw columns.
        vectors: Write each id with its vector to this .parquet file. --out may then be left out.
        with_histories: Include what the run knows of single users: their histories, so that a row may name a user
            alone, and the text of ctr's ids.
        join: A newer side table, for the export to hold in place of the run's.
        tables: int8 keeps the tables of ids in about a quarter of the room, and reports what that costs.
    """
    from jagline.pipeline._export import ExportOptions, export_run

    if out is None and (vectors is None or raw or with_histories or join or tables != "float32"):
        raise JaglineError("export needs --out, the folder to write")
    note_inputs([run])
    export_run(run, out, ExportOptions(checkpoint, model, raw, vectors, with_histories, join, tables))
    if out is None:
        show({"vectors": vectors}, as_json=as_json)
        return
    description = (written := Export(out)).description
    ports = {side: {port["name"]: port["shape"] for port in description[side]} for side in ("inputs", "outputs")}
    checked = {name: value for name, value in description["check"].items() if name != "sizes"}
    show({"export": out} | written.origin | ports | checked, as_json=as_json)


def _scorer(source: Run | Export, scoring: Scoring, *, shares: bool = False) -> Any:
    """With `shares`, a launcher's processes work together."""
    from jagline.pipeline._scorer import Scorer

    spare_imports(recipe := recipe_of(run_of(source)))
    kind = recipe.Scoring
    if not isinstance(scoring, kind):  # `options_for` could not read the export
        scoring = kind(**{name: value for name, value in vars(scoring).items() if hasattr(kind, name)})
    return Scorer(source, scoring, _joins_launcher=shares)
