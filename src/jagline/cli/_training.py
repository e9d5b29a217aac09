"""The commands that take a recipe's name: `train`, `verify` and `pack`."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from jagline.cli._arguments import (
    NO_FILES,
    NO_RUNNING,
    NO_TRAINING,
    Config,
    FileFlags,
    Out,
    RunningFlags,
    Test,
    Train,
    TrainingFlags,
    Valid,
    with_options,
)
from jagline.cli._bench import bench_command
from jagline.cli._inputs import note_inputs
from jagline.cli._printing import JsonFlag, show
from jagline.pipeline._recipe import Recipe
from jagline.remote._copies import with_local_paths
from jagline.remote._objects import as_url
from jagline.runs._storage import is_run


def _train_command(name: str, recipe: Recipe, given: set[str]) -> Callable[..., Any]:
    def command(
        *,
        train: Train,
        valid: Valid = (),
        test: Test = (),
        out: Out,
        files: FileFlags = NO_FILES,
        options: Any,
        training: TrainingFlags = NO_TRAINING,
        running: RunningFlags = NO_RUNNING,
        config: Config = None,
        as_json: JsonFlag = False,
    ) -> None:
        from jagline.pipeline import _train

        note_inputs([config])
        request = _train.Request(
            recipe=name,
            train=train,
            valid=valid,
            test=test,
            options=options,
            training=training,
            running=running,
            files=files,
            given=given,
        )
        if (result := _train.train(request, out).result) is not None:
            show(result, as_json=as_json)

    return with_options(command, recipe)


def _verify_command(name: str, recipe: Recipe, given: set[str]) -> Callable[..., Any]:
    def command(
        *,
        train: Train,
        valid: Valid = (),
        test: Annotated[tuple[str, ...], Parameter(show=False)] = (),  # so that a `train` line can be pasted
        out: Annotated[Path | None, Parameter(show=False)] = None,
        files: FileFlags = NO_FILES,
        options: Any,
        training: TrainingFlags = NO_TRAINING,
        running: RunningFlags = NO_RUNNING,
        config: Config = None,
        as_json: JsonFlag = False,
    ) -> int:
        from jagline.pipeline import _train

        verdict = _train.verify(
            _train.Request(
                recipe=name,
                train=train,
                valid=valid,
                options=options,
                training=training,
                running=running,
                files=files,
                given=given,
            )
        )
        if as_json:
            show(asdict(verdict), as_json=True)
        else:
            print(verdict)
        return 0 if verdict else 1

    return with_options(command, recipe)


def _pack_command(name: str, recipe: Recipe, given: set[str]) -> Callable[..., Any]:
    def command(
        paths: Annotated[list[str], Parameter(help="Files, folders, globs or archives.")],
        /,
        *,
        out: Annotated[str, Parameter(help="The store to write: a folder or a URL.")],
        like: Annotated[str | None, Parameter(help="Use the vocabularies of this store or run.")] = None,
        overwrite: Annotated[bool, Parameter(help="Replace a store that is already there.")] = False,
        files: FileFlags = NO_FILES,
        options: Any,
        config: Config = None,
        as_json: JsonFlag = False,
    ) -> None:
        from jagline.pipeline._packing import pack
        from jagline.store._write import store_target

        note_inputs([*paths, like, config])
        with store_target(out, overwrite=overwrite) as folder, files._reading():
            rows = len(pack(recipe, paths, folder, with_local_paths(options), _folder_of(like) if like else None))
        show({"store": out, "rows": rows}, as_json=as_json)

    return with_options(command, recipe)


def _folder_of(store_or_run: str) -> Path:
    from jagline import Run, Store

    if as_url(store_or_run) is None:
        return Path(store_or_run)
    return (Run if is_run(store_or_run) else Store)(store_or_run).path


RECIPE_COMMANDS = {
    "train": ("Train a recipe's model, from raw files to a run folder.", _train_command),
    "verify": ("Check that one worker, several, and a killed and resumed job agree.", _verify_command),
    "bench": ("Measure how fast a job runs, and say what limits it.", bench_command),
    "pack": ("Turn raw files into a store.", _pack_command),
}
