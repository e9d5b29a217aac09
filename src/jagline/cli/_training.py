"""The commands that take a recipe's name: `train`, `verify`, `bench` and `pack`."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

from jagline.cli._shared import JsonFlag, note_inputs, show, spare_imports, with_options
from jagline.pipeline._options import Benching, Files, Running, Training
from jagline.pipeline._recipe import Recipe, Request
from jagline.tools import _bench_files
from jagline.util._files import check_output_file
from jagline.util._messages import say

_DATA, _RECIPE, _TRAINING, _RUNNING = map(Group.create_ordered, ("Data", "Recipe", "Training", "Running"))
_BENCHING = Group("Benchmark", sort_key=-1)
Train = Annotated[list[str], Parameter(group=_DATA, help="Training data: files, folders, globs, archives or stores.")]
Valid = Annotated[tuple[str, ...], Parameter(group=_DATA, help="Validation data, which picks the best model.")]
Test = Annotated[tuple[str, ...], Parameter(group=_DATA, help="Test data, scored once at the end and kept in the run.")]
Out = Annotated[str, Parameter(group=_DATA, help="The run folder, or its URL.")]
Config = Annotated[str | None, Parameter(help="A TOML file of options, or the name of one that the recipe ships.")]
JsonFile = Annotated[list[Path] | None, Parameter(group=_BENCHING, help="Save the result in this file, or print it.")]
FileFlags = Annotated[Files, Parameter(name="*", group=_DATA)]
TrainingFlags = Annotated[Training, Parameter(name="*", group=_TRAINING)]
RunningFlags = Annotated[Running, Parameter(name="*", group=_RUNNING)]
BenchingFlags = Annotated[Benching, Parameter(name="*", group=_BENCHING)]


def _train(
    request: partial[Request],
    *,
    train: Train,
    valid: Valid = (),
    test: Test = (),
    out: Out,
    files: FileFlags = Files(),
    options: Any,
    training: TrainingFlags = Training(),
    running: RunningFlags = Running(),
    config: Config = None,
    as_json: JsonFlag = False,
) -> None:
    from jagline.pipeline._train import run_training

    job = request(train=train, valid=valid, test=test, options=options, training=training, running=running, files=files)
    spare_imports(job.recipe, trains=True)
    note_inputs([config])
    if (result := run_training(job, out).result) is not None:
        show(result, as_json=as_json)


def _verify(
    request: partial[Request],
    *,
    train: Train,
    valid: Valid = (),
    test: Annotated[tuple[str, ...], Parameter(show=False)] = (),  # so that a `train` line can be pasted
    out: Annotated[Path | None, Parameter(show=False)] = None,
    files: FileFlags = Files(),
    options: Any,
    training: TrainingFlags = Training(),
    running: RunningFlags = Running(),
    config: Config = None,
    as_json: JsonFlag = False,
) -> int:
    from jagline.pipeline._train import verify

    job = request(train=train, valid=valid, options=options, training=training, running=running, files=files)
    verdict = verify(job)
    if as_json:
        show(asdict(verdict), as_json=True)
    else:
        print(verdict)
    return 0 if verdict else 1


def _pack(
    request: partial[Request],
    paths: Annotated[list[str], Parameter(help="Files, folders, globs or archives.")],
    /,
    *,
    out: Annotated[str, Parameter(help="The store to write: a folder or a URL.")],
    like: Annotated[str | None, Parameter(help="Use the vocabularies of this store or run.")] = None,
    overwrite: Annotated[bool, Parameter(help="Replace a store that is already there.")] = False,
    workers: Annotated[int, Parameter(help="Processes that share out the input. A launcher's all do.")] = 1,
    ray: Annotated[str | None, Parameter(help="Run the workers on the Ray cluster at this address.")] = None,
    files: FileFlags = Files(),
    options: Any,
    config: Config = None,
    as_json: JsonFlag = False,
) -> None:
    from jagline.cluster._team import Workers
    from jagline.pipeline._packing import pack_on

    spare_imports(recipe := request.keywords["recipe"])
    note_inputs([*paths, like, config])
    with files._reading():
        rows = pack_on(Workers(workers, ray), recipe, paths, out, options, like, overwrite=overwrite)
    if rows is not None:
        show({"store": out, "rows": rows}, as_json=as_json)


def _bench(
    request: partial[Request],
    *,
    train: Annotated[tuple[str, ...], Parameter(group=_DATA, help="Training data; by default it is generated.")] = (),
    files: FileFlags = Files(),
    options: Any,
    benching: BenchingFlags = Benching(),
    json: JsonFile = None,
    training: TrainingFlags = Training(),
    running: RunningFlags = Running(),
    config: Config = None,
) -> int:
    from jagline.pipeline._train import bench

    named = [value for value in vars(options).values() if isinstance(value, Path)]
    note_inputs([*train, running.init, benching.against, config, *named])
    for output in filter(None, [*(json or []), benching.plot, benching.profile]):
        check_output_file(Path(output))
    earlier = benching.against and _bench_files.read_results(benching.against)
    if benching.plot:
        _bench_files.figure_type(benching.plot)
    job = request(train=train, options=options, training=training, running=running, files=files)
    prints_json = json == []  # --json with no file
    results, tell = [], say if prints_json else print
    for result in bench(job, benching):
        size = result.batch_size or f"a budget of {result.token_budget}"
        tell(f"workers {result.workers}, servers {result.servers}, batch {size}\n{result}\n")
        results.append(asdict(result))
    if prints_json:
        show(_bench_files.as_document(results), as_json=True)
    for path in json or []:
        _bench_files.write_results(path, results)
    if benching.plot:
        _bench_files.plot(benching.plot, results)
    limits = {"slower": benching.speed_tolerance, "worse": benching.loss_tolerance}
    found = list(_bench_files.regressions(earlier, results, **limits)) if earlier else []
    for regression in found:
        say(f"regression: {regression}")
    return 1 if found else 0


RECIPE_COMMANDS: dict[str, tuple[str, Callable[..., Any]]] = {
    "train": ("Train a recipe's model, from raw files to a run folder.", _train),
    "verify": ("Check that one worker, several, and a killed and resumed job agree.", _verify),
    "bench": ("Measure how fast a job runs, and say what limits it.", _bench),
    "pack": ("Turn raw files into a store.", _pack),
}


def for_recipe(command: Callable[..., Any], recipe: Recipe, given: set[str]) -> Any:
    """`given` are the options that the command line names."""
    return with_options(command, recipe.Options, partial(Request, recipe=recipe, given=given), group=_RECIPE)
