"""`eval` and `predict`."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any

from cyclopts import Parameter

from jagline.cli._shared import JsonFlag, note_inputs, show
from jagline.exporting._folder import is_export, open_run, open_whole
from jagline.pipeline._recipe import Scoring, recipe_of
from jagline.runs._storage import is_run
from jagline.util._messages import say

_GROUP_BYTES = 1 << 20


def options_for(tokens: list[str]) -> type[Scoring]:
    """The options of the recipe whose run the command line names, if it does."""
    if tokens[:1] in (["eval"], ["predict"]):
        for token in tokens[1:]:
            if not token.startswith("-") and (is_run(token) or is_export(token)):
                return recipe_of(open_run(token)).Scoring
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


def _with_scoring(command: Callable[..., Any], kind: type[Scoring]) -> Callable[..., Any]:
    command.__annotations__["scoring"] = Annotated[kind, Parameter(name="*")]
    command.__kwdefaults__ = (command.__kwdefaults__ or {}) | {"scoring": kind()}
    return command


def _scorer(path: str, scoring: Scoring) -> Any:
    from jagline.pipeline._scorer import Scorer

    return Scorer(open_whole(path), scoring)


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
