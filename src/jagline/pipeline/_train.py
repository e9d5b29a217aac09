"""A recipe's jobs: `train`, from the user's options to a tested run with its report, and `verify` and `bench`."""

import gc
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jagline as jl
from jagline.cluster._rendezvous import run_on_ray
from jagline.exporting._exporter import require_onnx
from jagline.pipeline._continuing import LINEAGE, lineage_after, training_to_record, with_inherited
from jagline.pipeline._export import export_checkpoint
from jagline.pipeline._fit_arguments import fit_arguments, settled_training
from jagline.pipeline._options import Benching, Files, Running, Training, config_options
from jagline.pipeline._packing import TEXT_ENCODING, Prepared
from jagline.pipeline._recipe import Request, find_recipe
from jagline.pipeline._report import collecting_warnings, leave_report, look_at_model
from jagline.pipeline._run_records import TEST_SPLIT, TRAINING_FILES, file_digests
from jagline.pipeline._scorer import Scorer
from jagline.remote._cache import cache_folder, temporary_folder
from jagline.remote._objects import as_url
from jagline.runs._folder import check_attachments, replace_attachment
from jagline.runs._layout import EXPORTS
from jagline.runs._run import ResumableRun, Run
from jagline.runs._storage import claimed_run, is_run
from jagline.store._manifest import is_store
from jagline.store._store import Store
from jagline.tools._verify import Verdict
from jagline.training._callbacks import Event
from jagline.training._spinning import sharing_cores
from jagline.util._errors import JaglineError
from jagline.util._files import PathLike, guarding_inputs
from jagline.util._machine import return_free_memory
from jagline.util._messages import say, say_progress
from jagline.util._option_set import built, flag, refuse_unknown

_CHANGES = ("before", "added", "forgotten", "carried", "shifted", "broken", "repeated")  # printed of a continued run
_MOST_FILES = 2000  # of a chain
_BENCH_STEPS = 50

Paths = PathLike | Store | Sequence[PathLike | Store]


def train(
    recipe: str,
    *,
    train: Paths,
    out: PathLike,
    valid: Paths = (),
    test: Paths = (),
    callbacks: Sequence[Callable[[Event], None]] = (),
    config: PathLike | None = None,
    **options: Any,
) -> Run:
    """Do what `jagline train RECIPE` does, and return the run.

    Args:
        train: Files, folders, globs, archives or stores. So are `valid` and `test`.
        callbacks: As `fit` takes them. One can end the run early with `event.stop()`.
        config: A TOML file of options, or the name of one that the recipe ships.
        options: The command's flags, with `_` for `-`. Their names and types are checked before anything is read.
    """
    found = find_recipe(recipe)
    kinds = [found.Options, Training, Running, Files]
    paths = {"train": train, "valid": valid, "test": test}
    if config is not None:
        given = [*options, "out", *(role for role, named in paths.items() if _listed(named))]
        options = config_options(os.fspath(config), found.Options, given) | options
        paths |= {role: options.pop(role) for role in paths if role in options}
    options |= {name: run.url or run.path for name, run in options.items() if isinstance(run, Run)}
    refuse_unknown(options, kinds, f"train {recipe} has no option")
    own: Any = built(kinds[0], options)
    shared = {name: value for name, value in options.items() if not hasattr(own, name)}
    parts: dict[str, Any] = {role: _listed(named) for role, named in paths.items()}
    parts |= {"training": built(Training, shared), "running": built(Running, shared), "files": built(Files, shared)}
    request = Request(recipe=found, options=own, callbacks=callbacks, given=set(options), **parts)
    with guarding_inputs():
        return run_training(request, out).run


def _listed(paths: Paths) -> list[str]:
    given: Any = list(paths) if isinstance(paths, (list, tuple, set, Iterator)) else [paths]
    if not all(isinstance(path, (str, os.PathLike, Store)) for path in given):
        raise JaglineError(
            f"train takes files or stores, not a {type(paths).__name__}; save the rows, as Parquet or CSV"
        )
    return [str(path.url or path.path) if isinstance(path, Store) else os.fspath(path) for path in given]


class Trained(NamedTuple):
    run: jl.Run
    result: dict[str, Any] | None
    """Its steps and scores. Under a launcher, only the first process has them."""


def run_training(request: Request, out: PathLike) -> Trained:
    """Start, resume or continue the run at `out`, then test its model and write its report."""
    if request.running.export:
        require_onnx()
    if request.running.continue_from is not None:
        jl.Continue(request.running.continue_from)._refuse_same_folder(out)
    resumed = _resumed(request, out)
    request = with_inherited(request, resumed)
    setup, arguments = fit_arguments(request, resumed, out)
    if resumed is not None and (test := _new_test_split(resumed, setup)):
        check_attachments(resumed.path, resumed._config, {TEST_SPLIT: test})  # now, and not after the training
    if request.running.ray is not None:
        _fit_on_ray(request.running.ray, request, out)
    elif (run := _fit(request, out, resumed, setup, arguments))._is_follower:
        return Trained(run, None)
    with claimed_run(out) as storage, sharing_cores():
        if test := _new_test_split(run := jl.Run(storage.folder), setup):
            replace_attachment(run.path, run._config, TEST_SPLIT, test)
        run = jl.Run(storage.folder)
        return Trained(run, {"run": str(out)} | _conclude(request, run, setup, arguments))


def _new_test_split(run: jl.Run, setup: Prepared) -> Path | None:
    """A resume may bring another test split than the one that the run keeps."""
    kept = run.path / TEST_SPLIT
    if setup.test is None or (is_store(kept) and jl.Store(kept).fingerprint == setup.test.fingerprint):
        return None
    return setup.test.path


def _conclude(request: Request, run: jl.Run, setup: Prepared, arguments: dict[str, Any]) -> dict[str, Any]:
    """Finish the run, test it, write its report and export it. Returns the result that the command prints.

    This empties `arguments`, so that the device is free of the training before the test loads its own model.
    """
    model = arguments["model"]
    arguments.clear()
    if setup.finish is not None:
        run.load_weights(model)
        setup.finish(run, model)
    result: dict[str, Any] = {"steps": run.step} | ({"valid": run.metrics} if run.metrics else {})
    if leaks := run.settings.get("leaks"):
        result["leaks"] = leaks
    if chain := run.settings.get(LINEAGE):
        result["continued"] = {name: chain[-1][name] for name in _CHANGES if name in chain[-1]}
    with collecting_warnings() as warnings:
        if chain and run.history and (epochs := run.history[-1]["epoch"]) < 1:
            say(f"warning: the run ended after {epochs:.0%} of its rows, so the chain has not learnt the others")
        say_progress("looking at the model, for the report")
        found = look_at_model(run, setup, model, request)
        if setup.test is not None:
            del model
            gc.collect()  # cycles of references may still hold the model and the optimiser
            scoring = request.recipe.Scoring(device=request.running.own_device, **request.own_class)
            return_free_memory()
            say_progress(f"scoring the {len(setup.test):,} test rows")
            result["test"] = found.test = Scorer(run, scoring).evaluate()
    if warnings:
        result["warnings"] = found.warnings = warnings
    leave_report(run, found)
    if request.running.export:
        jl.export(run, run.path / EXPORTS / "best", **request.own_class)
    return result


def _fit_on_ray(address: str, request: Request, out: PathLike) -> None:
    running = request.running

    def job(cluster: jl.Cluster) -> None:
        there = replace(request, running=replace(running, max_restarts=0, role=cluster.role, address=cluster.address))
        resumed = _resumed(there, out)
        there = with_inherited(there, resumed)
        _fit(there, out, resumed, *fit_arguments(there, resumed, out))

    if running.resume == "never" and running.max_restarts:
        raise jl.JaglineError("on Ray, --resume never would start afresh at each restart; use a new --out instead")
    scratch = cache_folder() / "ray" if as_url(out) else Path(out, "ray").absolute()
    sizes, gpus = {"workers": running.workers, "servers": running.servers}, running.device.startswith("cuda")
    run_on_ray(address, job, **sizes, gpus=gpus, max_restarts=running.max_restarts, scratch=scratch)


def _fit(request: Request, out: PathLike, resumed: jl.Run | None, setup: Prepared, arguments: dict[str, Any]) -> jl.Run:
    running = request.running
    chosen = asdict(setup.options)
    options = {name: None if isinstance(value, Path) else value for name, value in chosen.items()}
    settings: dict[str, Any] = {"recipe": request.recipe.name, "options": options, "setup": dict(setup.settings)}
    reading = request.files._or({"encoding": setup.train.metadata.get(TEXT_ENCODING)})
    settings |= {name: value for name, value in asdict(reading).items() if value}
    if running.forget_after is not None:
        settings["forget_after"] = running.forget_after
    if resumed is None:  # a resumed run has recorded these already, and may now have more --epochs or --steps
        settings["training"] = training_to_record(request.training, settled_training(request.training, setup.defaults))
        if setup.leaks:
            settings["leaks"] = dict(setup.leaks)
        if setup.test is None or request.test:  # otherwise the files hold test rows too
            earlier = request.continued.settings.get(TRAINING_FILES, []) if request.continued else []
            settings[TRAINING_FILES] = [*earlier, *file_digests(request.train)][-_MOST_FILES:]
        if request.continued is not None:
            settings[LINEAGE] = lineage_after(request.continued, out, len(setup.train), setup.changes)
    files = dict(setup.files) | ({} if setup.test is None else {TEST_SPLIT: setup.test.path})
    callbacks, trackers = list(request.callbacks), running.tracker or ()
    if running.export:
        exporter: Any = partial(export_checkpoint, **request.own_class)
        exporter.events = ["checkpoint"]
        callbacks.append(exporter)
    return jl.fit(
        **arguments,
        out=out,
        workers=running.workers,
        slices=running.slices,
        exact=running.exact,
        device=running.device,
        resume=running.resume,
        checkpoint_every=running.checkpoint_every,
        callbacks=callbacks,
        logging=jl.Logging(every=running.log_every, valid_batch=running.log_valid_batch, trackers=trackers),
        recovery=jl.Recovery(
            keep_checkpoints=running.keep_checkpoints,
            max_restarts=running.max_restarts,
            timeout=running.timeout,
            time_limit=request.seconds_left,
        ),
        cluster=jl.Cluster(servers=running.servers, role=running.role, address=running.address),
        attachments=jl.Attachments(settings=settings, files=files),
    )


def _resumed(request: Request, out: PathLike) -> jl.Run | None:
    """The run at `out`, if `fit` will go on from one of its checkpoints."""
    if request.running.resume == "never" or not is_run(out):
        return None
    run = ResumableRun(out)
    if not run.checkpoints or run.settings.get("recipe") != request.recipe.name:
        return None
    run._check_attachments()
    return run


def bench(request: Request, benching: Benching) -> Iterator[jl.Benchmark]:
    """A result for each combination of the sweep's values."""
    training, running = request.training, request.running
    _say_unused("bench", running, ("ray", "init", "continue_from", "accept", "forget_after"))
    if request.open_ended:
        training = replace(training, steps=_BENCH_STEPS)
    sizes: list[int | None] = [*_counts("--sweep-batch-sizes", benching.sweep_batch_sizes)] or [None]
    sweep = itertools.product(
        sizes,
        _counts("--sweep-servers", benching.sweep_servers) or [running.servers],
        _counts("--sweep-workers", benching.sweep_workers) or [running.workers],
    )
    with temporary_folder() as folder:
        if not (train := request.train):
            if (generate := request.recipe.generate) is None:
                raise JaglineError(f"{request.recipe.name} cannot generate data; give --train")
            say("no --train: the data is generated, so its loss means nothing")
            train = [str(path) for path in generate(folder, request.options, benching.generated_rows)]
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


def verify(request: Request) -> Verdict:
    """Like `bench`, this accepts any command line of `train`."""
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
