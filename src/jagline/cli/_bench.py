"""`bench`."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

from jagline.cli._arguments import (
    DATA,
    NO_FILES,
    NO_RUNNING,
    NO_TRAINING,
    Config,
    FileFlags,
    RunningFlags,
    TrainingFlags,
    with_options,
)
from jagline.cli._inputs import note_inputs, paths_among
from jagline.cli._printing import show
from jagline.pipeline._options import Benching
from jagline.pipeline._recipe import Recipe
from jagline.tools import _bench_files
from jagline.util._files import check_output_file
from jagline.util._messages import say

_BENCHING = Group("Benchmark", sort_key=-1)
_NO_BENCHING = Benching()


def bench_command(name: str, recipe: Recipe, given: set[str]) -> Callable[..., Any]:
    def command(
        *,
        train: Annotated[
            tuple[str, ...], Parameter(group=DATA, help="Training data; by default it is generated.")
        ] = (),
        files: FileFlags = NO_FILES,
        options: Any,
        benching: Annotated[Benching, Parameter(name="*", group=_BENCHING)] = _NO_BENCHING,
        json: Annotated[
            list[Path] | None, Parameter(group=_BENCHING, help="Save the result in this file, or without one print it.")
        ] = None,
        training: TrainingFlags = NO_TRAINING,
        running: RunningFlags = NO_RUNNING,
        config: Config = None,
    ) -> int:
        from jagline.pipeline import _bench, _train

        note_inputs([*train, running.init, benching.against, config, *paths_among(options)])
        for output in filter(None, [*(json or []), benching.plot, benching.profile]):
            check_output_file(Path(output))
        earlier = benching.against and _bench_files.read_results(benching.against)
        if benching.plot:
            _bench_files.figure_type(benching.plot)
        request = _train.Request(
            recipe=name, train=train, options=options, training=training, running=running, files=files, given=given
        )
        prints_json = json == []  # --json with no file
        results, tell = [], say if prints_json else print
        for result in _bench.bench(request, benching):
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

    return with_options(command, recipe)
