"""Benchmarking a recipe, on the user's data or on generated data."""

import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import jagline as jl
from jagline.pipeline._options import Benching, counts
from jagline.pipeline._recipe import find_recipe
from jagline.pipeline._train import Request, fit_arguments, notice_unused
from jagline.util._messages import say

_STEPS = 50


def bench(request: Request, benching: Benching) -> Iterator[jl.Benchmark]:
    """A result for each combination of the sweep's values."""
    training, running = request.training, request.running
    notice_unused("bench", running, ("ray", "init", "continue_from", "forget_after"))
    if request.open_ended:
        training = replace(training, steps=_STEPS)
    sizes: list[int | None] = [*counts("--sweep-batch-sizes", benching.sweep_batch_sizes)] or [None]
    sweep = itertools.product(
        sizes,
        counts("--sweep-servers", benching.sweep_servers) or [running.servers],
        counts("--sweep-workers", benching.sweep_workers) or [running.workers],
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
    generate = find_recipe(request.recipe).generate
    if generate is None:
        raise jl.JaglineError(f"{request.recipe} cannot generate data; give --train")
    say("no --train: the data is generated, so its loss means nothing")
    return [str(path) for path in generate(folder, request.options, rows)]
