"""`verify` and `bench` for a recipe. Both accept any command line of `train`."""

import itertools
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import jagline as jl
from jagline.pipeline._continuing import with_inherited
from jagline.pipeline._fit_arguments import fit_arguments
from jagline.pipeline._options import Benching, Running
from jagline.pipeline._recipe import Request
from jagline.tools._verify import Verdict
from jagline.util._errors import JaglineError
from jagline.util._messages import say
from jagline.util._option_set import flag

_STEPS = 50


def bench(request: Request, benching: Benching) -> Iterator[jl.Benchmark]:
    """A result for each combination of the sweep's values."""
    training, running = request.training, request.running
    _say_unused("bench", running, ("ray", "init", "continue_from", "forget_after"))
    if request.open_ended:
        training = replace(training, steps=_STEPS)
    sizes: list[int | None] = [*_counts("--sweep-batch-sizes", benching.sweep_batch_sizes)] or [None]
    sweep = itertools.product(
        sizes,
        _counts("--sweep-servers", benching.sweep_servers) or [running.servers],
        _counts("--sweep-workers", benching.sweep_workers) or [running.workers],
    )
    with tempfile.TemporaryDirectory(prefix="jagline-bench-") as folder:
        train = request.train or _generated(request, Path(folder), benching.generated_rows)
        for batch_size, servers, workers in sweep:
            sized = training if batch_size is None else replace(training, batch_size=batch_size, token_budget=None)
            _, arguments = fit_arguments(
                replace(request, train=train, training=sized, running=replace(running, servers=servers))
            )
            for unused in ("valid", "metrics", "validation", "init", "hooks"):
                del arguments[unused]
            yield jl.bench(
                **arguments,
                mode=benching.mode,
                untimed_steps=benching.untimed_steps,
                profile=benching.profile,
                workers=workers,
                slices=running.slices,
                exact=running.exact,
                device=running.device,
                cluster=jl.Cluster(servers=servers, role=running.role, address=running.address),
            )


def _generated(request: Request, folder: Path, rows: int | None) -> list[str]:
    generate = request.recipe.generate
    if generate is None:
        raise jl.JaglineError(f"{request.recipe.name} cannot generate data; give --train")
    say("no --train: the data is generated, so its loss means nothing")
    return [str(path) for path in generate(folder, request.options, rows)]


def verify(request: Request) -> Verdict:
    _say_unused("verify", request.running, ("servers", "role", "ray"))
    request = with_inherited(request)
    length = {} if request.training.epochs else {"steps": request.training.steps or 6}
    _, arguments = fit_arguments(replace(request, training=replace(request.training, **length)))  # type: ignore[arg-type]
    running = request.running
    return jl.verify(**arguments, workers=max(2, running.workers), slices=running.slices, device=running.device)


def _say_unused(command: str, running: Running, names: Sequence[str]) -> None:
    """Tell the user which of `train`'s options the command ignores."""
    if given := [flag(name) for name in names if getattr(running, name) != getattr(Running, name)]:
        say(f"{command} does not use {', '.join(given)}")


def _counts(option: str, text: str | None) -> list[int]:
    parts = [part.strip() for part in text.split(",")] if text else []
    if not all(part.isdecimal() for part in parts):
        raise JaglineError(f"{option} takes whole numbers such as 1,2,4, not {text!r}")
    return [int(part) for part in parts]
