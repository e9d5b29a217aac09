"""From a recipe and the user's options to `fit` or `verify`."""

import gc
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import jagline as jl
from jagline.cluster._rendezvous import assign_devices, run_on_ray
from jagline.exporting._exporter import require_onnx
from jagline.pipeline._continuing import (
    LINEAGE,
    announce,
    inherited_options,
    inherited_training,
    lineage_after,
    training_to_record,
    weights_id,
)
from jagline.pipeline._export import export_checkpoint
from jagline.pipeline._optimizers import defaults_for, optimizer_for, optimizer_type, schedule_for
from jagline.pipeline._options import Files, Running, Training, flag
from jagline.pipeline._packing import TEXT_ENCODING, prepare
from jagline.pipeline._recipe import Data, Setup, find_recipe
from jagline.pipeline._report import leave_report, report_panels
from jagline.pipeline._scorer import Scorer
from jagline.pipeline._stores import TEST_SPLIT
from jagline.remote._cache import cache_folder
from jagline.remote._copies import with_local_paths
from jagline.remote._objects import as_url
from jagline.runs._folder import check_attachments, replace_attachment
from jagline.runs._layout import EXPORTS
from jagline.runs._run import ResumableRun
from jagline.runs._storage import claimed_run, is_run
from jagline.store._manifest import is_store
from jagline.tables._embedding import splitting_tables
from jagline.tables._tables import has_triton
from jagline.tools._verify import Verdict
from jagline.training._spinning import sharing_cores
from jagline.util._durations import seconds_in
from jagline.util._files import PathLike
from jagline.util._messages import say

_CHANGES = ("before", "added", "forgotten", "shifted")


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
    given: Collection[str] = ()
    """The options that the user named, even with their default values."""
    continued: jl.Run | None = None
    """Set by `with_inherited`."""
    started: float = field(default_factory=time.time)

    @property
    def seconds_left(self) -> float | None:
        """What is left of --time-limit, which counts the packing too. It stays above 0, so that one step is taken."""
        limit = self.running.time_limit
        return None if limit is None else max(1e-3, self.started + seconds_in("--time-limit", limit) - time.time())

    @property
    def own_class(self) -> dict[str, Any]:
        """`{"model": "module:Class"}` if the user named a class of their own, since scoring must name it again."""
        named = getattr(self.options, "model", None)
        is_class = isinstance(named, str) and ":" in named and hasattr(find_recipe(self.recipe).Scoring, "model")
        return {"model": named} if is_class else {}

    @property
    def needs_validation(self) -> bool:
        return self.open_ended or self.training.patience is not None or self.training.schedule == "plateau"

    @property
    def open_ended(self) -> bool:
        return self.training.epochs is None and self.training.steps is None


class Trained(NamedTuple):
    run: jl.Run
    result: dict[str, Any] | None
    """Its steps and scores. Under a launcher, only the first process has them."""


def train(request: Request, out: PathLike) -> Trained:
    if request.running.export:
        require_onnx()
    if request.running.continue_from is not None:
        jl.Continue(request.running.continue_from)._refuse_same_folder(out)
    resumed = _resumed(request, out)
    request = with_inherited(request, resumed)
    setup, arguments = fit_arguments(request, resumed)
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


def _new_test_split(run: jl.Run, setup: Setup) -> Path | None:
    """A resume may bring another test split than the one that the run keeps."""
    kept = run.path / TEST_SPLIT
    if setup.test is None or (is_store(kept) and jl.Store(kept).fingerprint == setup.test.fingerprint):
        return None
    return setup.test.path


def _conclude(request: Request, run: jl.Run, setup: Setup, arguments: dict[str, Any]) -> dict[str, Any]:
    """This empties `arguments`, so that the device is free of the training before the test loads its own model."""
    model = arguments["model"]
    arguments.clear()
    if setup.finish is not None:
        run.load_weights(model)
        setup.finish(run, model)
    result: dict[str, Any] = {"steps": run.step} | ({"valid": run.metrics} if run.metrics else {})
    if chain := run.settings.get(LINEAGE):
        result["continued"] = {name: chain[-1][name] for name in _CHANGES if name in chain[-1]}
    panels = report_panels(run, setup, model, request.running)
    if setup.test is not None:
        del model
        gc.collect()  # cycles of references may still hold the model and the optimiser
        recipe = find_recipe(request.recipe)
        scoring = recipe.Scoring(device=request.running.own_device, **request.own_class)
        result["test"] = Scorer(run, scoring).evaluate()
    leave_report(run, panels, result.get("test"))
    if request.running.export:
        jl.export(run, run.path / EXPORTS / "best", **request.own_class)
    return result


def _fit_on_ray(address: str, request: Request, out: PathLike) -> None:
    running = request.running

    def job(cluster: jl.Cluster) -> None:
        there = replace(request, running=replace(running, max_restarts=0, role=cluster.role, address=cluster.address))
        resumed = _resumed(there, out)
        there = with_inherited(there, resumed)
        _fit(there, out, resumed, *fit_arguments(there, resumed))

    if running.resume == "never" and running.max_restarts:
        raise jl.JaglineError("on Ray, --resume never would start afresh at each restart; use a new --out instead")
    scratch = cache_folder() / "ray" if as_url(out) else Path(out, "ray").absolute()
    sizes, gpus = {"workers": running.workers, "servers": running.servers}, running.device.startswith("cuda")
    run_on_ray(address, job, **sizes, gpus=gpus, max_restarts=running.max_restarts, scratch=scratch)


def _fit(request: Request, out: PathLike, resumed: jl.Run | None, setup: Setup, arguments: dict[str, Any]) -> jl.Run:
    running = request.running
    chosen = asdict(setup.options or request.options)
    options = {name: None if isinstance(value, Path) else value for name, value in chosen.items()}
    settings: dict[str, Any] = {"recipe": request.recipe, "options": options, "setup": dict(setup.settings)}
    reading = request.files._or({"encoding": setup.train.metadata.get(TEXT_ENCODING)})
    settings |= {name: value for name, value in asdict(reading).items() if value}
    if running.forget_after is not None:
        settings["forget_after"] = running.forget_after
    if resumed is None:  # a resumed run has recorded these already, and may now have more --epochs or --steps
        settings["training"] = training_to_record(request.training, settled_training(request, setup))
        if request.continued is not None:
            settings[LINEAGE] = lineage_after(request.continued, out, len(setup.train), setup.changes)
    files = dict(setup.files) | ({} if setup.test is None else {TEST_SPLIT: setup.test.path})
    callbacks = list(request.callbacks)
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
        logging=jl.Logging(
            every=running.log_every,
            valid_batch=running.log_valid_batch,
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
    request = with_inherited(request)
    length = {} if request.training.epochs else {"steps": request.training.steps or 6}
    _, arguments = fit_arguments(replace(request, training=replace(request.training, **length)))  # type: ignore[arg-type]
    running = request.running
    return jl.verify(**arguments, workers=max(2, running.workers), slices=running.slices, device=running.device)


def notice_unused(command: str, running: Running, names: Sequence[str]) -> None:
    """`verify` and `bench` accept any command line of `train`. Tell the user which of its options they ignore."""
    if given := [flag(name) for name in names if getattr(running, name) != getattr(Running, name)]:
        say(f"{command} does not use {', '.join(given)}")


def _resumed(request: Request, out: PathLike) -> jl.Run | None:
    if request.running.resume == "never" or not is_run(out):
        return None
    run = ResumableRun(out)
    if not run.checkpoints or run.settings.get("recipe") != request.recipe:
        return None
    run._check_attachments()
    return run


def with_inherited(request: Request, resumed: jl.Run | None = None) -> Request:
    """The request, with the options that `--continue-from` inherits.

    A continued run that is resumed inherits from itself, so the run that it continued may be gone.
    """
    running, named = request.running, request.running.continue_from
    if (named is not None or running.forget_after) and not find_recipe(request.recipe).continues:
        raise jl.JaglineError(f"the recipe {request.recipe} cannot continue a run; --init starts from its weights")
    chain = resumed and resumed.settings.get(LINEAGE)
    if resumed and named and (not chain or (is_run(named) and weights_id(jl.Run(named)) != chain[-1]["from"])):
        raise jl.JaglineError(
            f"{resumed.url or resumed.path} holds a run that did not continue {named} as it is now; choose another "
            "folder, or start again with --resume never"
        )
    if resumed and chain:
        earlier = resumed
    elif named is not None:
        earlier = jl.Run(named)
    else:
        return request
    if earlier.settings.get("recipe") != request.recipe:
        raise jl.JaglineError(f"--continue-from takes a run of {request.recipe}, and {named} is not one")
    forget_after = earlier.settings.get("forget_after") if running.forget_after is None else running.forget_after
    return replace(
        request,
        options=inherited_options(request.options, request.given, earlier),
        training=inherited_training(request.training, earlier),
        running=replace(running, forget_after=forget_after),
        files=request.files._or(earlier.settings),
        continued=earlier,
    )


def settled_training(request: Request, setup: Setup) -> Training:
    return request.training._over(defaults_for(request.training, setup.defaults))


def fit_arguments(request: Request, resumed: jl.Run | None = None) -> tuple[Setup, dict[str, Any]]:
    running = request.running
    if request.training.optimizer is not None:
        optimizer_type(request.training.optimizer)  # before the packing, which may be long
    data = Data(
        train=request.train,
        valid=request.valid,
        test=request.test,
        training=request.training,
        hold_out=request.needs_validation and not request.valid,
        init=None if running.init is None else jl.Run(running.init),
        resumed=resumed,
        continued=request.continued,
        forget_after=running.forget_after or 0,
        device=running.own_device,
    )
    with request.files._reading():
        setup = prepare(find_recipe(request.recipe), data, with_local_paths(request.options))
    training, init = settled_training(request, setup), _initial_weights(request, setup, resumed)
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
        "metrics": () if setup.valid is None else setup.metrics,
        "transform": setup.transform,
        "batching": batching,
        "hooks": setup.hooks,
        "optimizer": optimizer_for(training, setup, model, device),
        "schedule": schedule_for(training),
        "clip": training.clip or None,
        "precision": training.precision or "float32",
        "seed": running.seed,
        "compile": compiles(running, setup, device),
        "init": init,
        "validation": jl.Validation(
            every_steps=training.valid_every_steps,
            every_epochs=training.valid_every_epochs,
            batch_size=training.valid_batch_size,
            patience=training.patience,
            best=training.best,
            at_start=running.valid_at_start,
            write_predictions=running.write_predictions,
        ),
    } | {name: getattr(training, name) for name in ("epochs", "steps", "batch_size", "token_budget")}


def _initial_weights(request: Request, setup: Setup, resumed: jl.Run | None) -> jl.Continue | str | None:
    if resumed is None and request.continued is not None:
        announce(setup.changes)
        return jl.Continue(request.continued, new_rows=setup.new_rows)
    if resumed is None and request.running.init is not None and find_recipe(request.recipe).continues:
        say(
            "--init takes the weights and the vocabulary alone: the optimiser starts afresh, and new ids stay unknown. "
            "--continue-from keeps the optimiser's state, and learns new ids"
        )
    return request.running.init


def compiles(running: Running, setup: Setup, device: torch.device) -> bool:
    """By default, only where steps can be replayed as CUDA graphs: that is where most of the gain is."""
    replayed = setup.compile_on_gpu and device.type == "cuda" and not (running.split_tables or running.servers)
    return not running.no_compile and (running.compile or (replayed and has_triton(device)))
