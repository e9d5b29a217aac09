"""From a recipe and the user's options to `fit` or `verify`."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import jagline as jl
from jagline._durations import seconds_in
from jagline._files import PathLike
from jagline._messages import say
from jagline.cluster._devices import assign_devices
from jagline.cluster.rendezvous._ray import run_on_ray
from jagline.formats import cache_folder
from jagline.recipes._onnx._export import export_checkpoint
from jagline.recipes._onnx._writing import require_onnx
from jagline.recipes._optimizers import defaults_for, optimizer_for, optimizer_type, schedule_for
from jagline.recipes._options import Files, Running, Training, flag
from jagline.recipes._protocol import Data, Setup
from jagline.recipes._registry import find_recipe
from jagline.recipes._report import leave_report
from jagline.recipes._stores import TEST_SPLIT
from jagline.remote._copies import with_local_paths
from jagline.remote._location import as_url
from jagline.runs._folder import check_attachments, replace_attachment
from jagline.runs._layout import EXPORTS
from jagline.runs._run import ResumableRun
from jagline.runs._storage import claimed_run, is_run
from jagline.store._manifest import is_store
from jagline.tables._backends import has_triton
from jagline.tables._embedding import splitting_tables
from jagline.tools._verify import Verdict


@dataclass(frozen=True, kw_only=True)
class Request:
    recipe: str
    train: Sequence[str]
    valid: Sequence[str] = ()
    test: Sequence[str] = ()
    options: Any
    training: Training = Training()
    running: Running = Running()
    files: Files = Files()
    callbacks: Sequence[Callable[[jl.Event], None]] = ()
    started: float = field(default_factory=time.time)

    @property
    def seconds_left(self) -> float | None:
        """Of the time limit, which counts the packing too. However late it is, one step is taken."""
        limit = self.running.time_limit
        return None if limit is None else max(1e-3, self.started + seconds_in("--time-limit", limit) - time.time())

    @property
    def open_ended(self) -> bool:
        return self.training.epochs is None and self.training.steps is None


class Trained(NamedTuple):
    run: jl.Run
    result: dict[str, Any] | None
    """Its steps and scores. Under a launcher, only the first process has them."""


def train(request: Request, out: PathLike) -> Trained:
    if request.running.export:
        if find_recipe(request.recipe).export is None:
            raise jl.JaglineError(f"the recipe {request.recipe} has no ONNX form; leave out --export")
        require_onnx()
    resumed = _resumed(request, out)
    setup, arguments = prepare(request, resumed)
    if resumed is not None and (test := _new_test_split(resumed, setup)):
        check_attachments(resumed.path, resumed._config, {TEST_SPLIT: test})  # now, and not after the training
    if request.running.ray is not None:
        _fit_on_ray(request.running.ray, request, out)
    elif (run := _fit(request, out, setup, arguments))._is_follower:
        return Trained(run, None)
    with claimed_run(out) as storage:
        if test := _new_test_split(run := jl.Run(storage.folder), setup):
            replace_attachment(run.path, run._config, TEST_SPLIT, test)
        run = jl.Run(storage.folder)
        return Trained(run, {"run": str(out)} | _conclude(request, run, setup, arguments["model"]))


def _new_test_split(run: jl.Run, setup: Setup) -> Path | None:
    """A resume may bring another test split than the one that the run keeps."""
    kept = run.path / TEST_SPLIT
    if setup.test is None or (is_store(kept) and jl.Store(kept).fingerprint == setup.test.fingerprint):
        return None
    return setup.test.path


def _conclude(request: Request, run: jl.Run, setup: Setup, model: nn.Module) -> dict[str, Any]:
    if setup.finish is not None:
        run.load_weights(model)
        setup.finish(run, model)
    result: dict[str, Any] = {"steps": run.step} | ({"valid": run.metrics} if run.metrics else {})
    if setup.test is not None:
        recipe = find_recipe(request.recipe)
        result["test"] = recipe.load(run, recipe.Scoring(device=request.running.own_device)).evaluate([])
    leave_report(run, setup, model, request.running, result.get("test"))
    if request.running.export:
        jl.export(run, run.path / EXPORTS / "best")
    return result


def _fit_on_ray(address: str, request: Request, out: PathLike) -> None:
    running = request.running

    def job(cluster: jl.Cluster) -> None:
        there = replace(request, running=replace(running, max_restarts=0, role=cluster.role, address=cluster.address))
        _fit(there, out, *prepare(there, _resumed(there, out)))

    if running.resume == "never" and running.max_restarts:
        raise jl.JaglineError("on Ray, --resume never would start afresh at each restart; use a new --out instead")
    scratch = cache_folder() / "ray" if as_url(out) else Path(out, "ray").absolute()
    sizes, gpus = {"workers": running.workers, "servers": running.servers}, running.device.startswith("cuda")
    run_on_ray(address, job, **sizes, gpus=gpus, max_restarts=running.max_restarts, scratch=scratch)


def _fit(request: Request, out: PathLike, setup: Setup, arguments: dict[str, Any]) -> jl.Run:
    running = request.running
    chosen = asdict(setup.options or request.options)
    options = {name: None if isinstance(value, Path) else value for name, value in chosen.items()}
    settings: dict[str, Any] = {"recipe": request.recipe, "options": options, "setup": dict(setup.settings)}
    if request.files.columns:
        settings["columns"] = request.files.columns
    files = dict(setup.files) | ({} if setup.test is None else {TEST_SPLIT: setup.test.path})
    return jl.fit(
        **arguments,
        out=out,
        workers=running.workers,
        slices=running.slices,
        exact=running.exact,
        device=running.device,
        resume=running.resume,
        checkpoint_every=running.checkpoint_every,
        callbacks=[*request.callbacks, export_checkpoint] if running.export else request.callbacks,
        logging=jl.Logging(
            every=running.log_every,
            valid_batch=running.log_valid_batch,
            tensorboard=running.tensorboard,
            trackers=running.tracker or (),
        ),
        recovery=jl.Recovery(
            keep_checkpoints=running.keep_checkpoints,
            max_restarts=running.max_restarts,
            timeout=running.timeout,
            time_limit=request.seconds_left,
        ),
        cluster=jl.Cluster(servers=running.servers, role=running.role, address=running.address),
        attachments=jl.Attachments(settings=settings, files=files),
    )


def verify(request: Request) -> Verdict:
    notice_unused("verify", request.running, ("servers", "role", "ray"))
    length = {} if request.training.epochs else {"steps": request.training.steps or 6}
    _, arguments = prepare(replace(request, training=replace(request.training, **length)))  # type: ignore[arg-type]
    running = request.running
    return jl.verify(**arguments, workers=max(2, running.workers), slices=running.slices, device=running.device)


def notice_unused(command: str, running: Running, names: Sequence[str]) -> None:
    """A line of `train` may be pasted, but what is passed over must be said."""
    if given := [flag(name) for name in names if getattr(running, name) != getattr(Running, name)]:
        say(f"{command} does not use {', '.join(given)}")


def _resumed(request: Request, out: PathLike) -> jl.Run | None:
    if request.running.resume == "never" or not is_run(out):
        return None
    run = ResumableRun(out)
    if not run.step or run.settings.get("recipe") != request.recipe:
        return None
    run._check_attachments()
    return run


def prepare(request: Request, resumed: jl.Run | None = None) -> tuple[Setup, dict[str, Any]]:
    running = request.running
    if request.training.optimizer is not None:
        optimizer_type(request.training.optimizer)  # before the packing, which may be long
    data = Data(
        train=request.train,
        valid=request.valid,
        test=request.test,
        training=request.training,
        hold_out=request.open_ended and not request.valid,
        init=None if running.init is None else jl.Run(running.init),
        resumed=resumed,
        device=running.own_device,
    )
    with request.files._reading():
        setup = find_recipe(request.recipe).prepare(data, with_local_paths(request.options))
    training = request.training._over(defaults_for(request.training, setup.defaults))
    torch.manual_seed(running.seed)
    with splitting_tables(running.split_tables or running.servers > 0):
        model = setup.build_model()
    device = assign_devices(running.own_device, 1)[0]
    batching = setup.batching or jl.Batching()
    batching = replace(batching, shuffle_shards=training.shuffle_shards or batching.shuffle_shards)
    return setup, {
        "model": model,
        "loss": setup.loss,
        "train": setup.train,
        "valid": setup.valid,
        "metrics": setup.metrics,
        "transform": setup.transform,
        "batching": batching,
        "hooks": setup.hooks,
        "optimizer": optimizer_for(training, setup, model, device),
        "schedule": schedule_for(training),
        "clip": training.clip or None,
        "precision": training.precision or "float32",
        "seed": running.seed,
        "compile": compiles(running, setup, device),
        "init": running.init,
        "validation": jl.Validation(
            every_steps=training.valid_every_steps,
            every_epochs=training.valid_every_epochs,
            batch_size=training.valid_batch_size,
            patience=training.patience,
            at_start=running.valid_at_start,
            write_predictions=running.write_predictions,
        ),
    } | {name: getattr(training, name) for name in ("epochs", "steps", "batch_size", "token_budget")}


def compiles(running: Running, setup: Setup, device: torch.device) -> bool:
    """By default, only where steps can be replayed as CUDA graphs: that is where most of the gain is."""
    replayed = setup.compile_on_gpu and device.type == "cuda" and not (running.split_tables or running.servers)
    return not running.no_compile and (running.compile or (replayed and has_triton(device)))
