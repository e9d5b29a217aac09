"""`eval`, `predict` and `export`."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Annotated, Any

from cyclopts import Parameter

from jagline.cli._shared import JsonFlag, note_inputs, show
from jagline.exporting._folder import Export, is_export, open_whole, run_of
from jagline.pipeline._recipe import Scoring, recipe_of
from jagline.runs._run import Run
from jagline.runs._storage import is_run
from jagline.util._errors import JaglineError
from jagline.util._messages import say

_GROUP_BYTES = 1 << 20


def options_for(tokens: list[str]) -> type[Scoring]:
    """The options of the recipe whose run the command line names, if it does."""
    if tokens[:1] in (["eval"], ["predict"]):
        for token in tokens[1:]:
            if not token.startswith("-") and (is_run(token) or is_export(token)):
                with suppress(JaglineError):  # it may be in the middle of a replacement; the scorer says what is wrong
                    return recipe_of(Export(token).run if is_export(token) else Run(token)).Scoring
    return Scoring


def eval_command(kind: type[Scoring]) -> Callable[..., Any]:
    def command(run: str, paths: tuple[str, ...] = (), /, *, scoring: Any, as_json: JsonFlag = False) -> None:
        """Score a run's model on labelled files.

        Args:
            run: The run folder, or an export.
            paths: Files, folders, globs, archives or stores. By default, the run's own test split.
        """
        show(_scorer(run, scoring).evaluate(paths or None), as_json=as_json)

    return _with_scoring(command, kind)


def predict_command(kind: type[Scoring]) -> Callable[..., Any]:
    def command(run: str, paths: list[str], /, *, out: str, scoring: Any) -> None:
        """Write a run's predictions for files that need no label, in input order.

        Args:
            run: The run folder, or an export.
            paths: Files, folders, globs, archives or stores.
            out: A .csv, .jsonl or .parquet file.
        """
        from jagline.formats import write_table

        note_inputs([run, *paths])
        scorer = _scorer(run, scoring)
        say(f"wrote {write_table(out, _in_groups(scorer, paths)):,} rows to {out}")

    return _with_scoring(command, kind)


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
    as_json: JsonFlag = False,
) -> None:
    """Write a run's model as ONNX, with its preprocessing, and check it against PyTorch.

    Args:
        run: The run folder.
        out: A new folder, or an earlier export to replace.
        checkpoint: A kept checkpoint's step, or last. By default the best model.
        model: The module:Class that the run was trained with, if it is your own.
        raw: Put the preprocessing into the ONNX graph, so that onnxruntime alone scores raw columns.
        vectors: Write each id with its vector to this .parquet file. --out may then be left out.
        with_histories: Include what the run knows of single users: their histories, so that a row may name a user
            alone, and the text of ctr's ids.
    """
    import jagline as jl

    note_inputs([run])
    if out is None:
        if vectors is None or raw or with_histories:
            raise jl.JaglineError("export needs --out, the folder to write")
        from jagline.pipeline._export import export_run

        export_run(run, None, checkpoint=checkpoint, model=model, raw=False, vectors=vectors, with_histories=False)
        show({"vectors": vectors}, as_json=as_json)
        return
    description = jl.export(
        run, out, checkpoint=checkpoint, model=model, raw=raw, vectors=vectors, with_histories=with_histories
    )
    ports = {side: {port["name"]: port["shape"] for port in description[side]} for side in ("inputs", "outputs")}
    difference = description["check"]["largest_difference"]
    show({"export": out, "step": description["step"]} | ports | {"largest_difference": difference}, as_json=as_json)


def _with_scoring(command: Callable[..., Any], kind: type[Scoring]) -> Callable[..., Any]:
    command.__annotations__["scoring"] = Annotated[kind, Parameter(name="*")]
    command.__kwdefaults__ = (command.__kwdefaults__ or {}) | {"scoring": kind()}
    return command


def _scorer(path: str, scoring: Scoring) -> Any:
    from jagline.pipeline._scorer import Scorer

    source = open_whole(path)
    kind = recipe_of(run_of(source)).Scoring
    return Scorer(
        source,
        scoring
        if isinstance(scoring, kind)
        else kind(**{name: value for name, value in vars(scoring).items() if hasattr(kind, name)}),
    )


def _in_groups(scorer: Any, paths: list[str]) -> Iterator[Any]:
    """The predictions, with small batches joined, since each table becomes a row group of a Parquet file."""
    import pyarrow as pa

    tables, size = [], 0
    for table in scorer.predict(scorer.encode(paths)):
        tables.append(table)
        if (size := size + table.nbytes) >= _GROUP_BYTES:
            yield pa.concat_tables(tables)
            tables, size = [], 0
    if tables:
        yield pa.concat_tables(tables)
