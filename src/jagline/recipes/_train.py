"""From a recipe and the user's options to `fit` or `verify`."""

import inspect
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn, optim

import jagline as jl
from jagline._errors import choices
from jagline._files import PathLike, explaining_os_errors, staged_folder
from jagline.recipes._options import Running, Training, flag
from jagline.recipes._protocol import Data, Setup
from jagline.recipes._registry import find_recipe
from jagline.recipes._stores import TEST_SPLIT
from jagline.remote._copies import with_local_paths
from jagline.store._manifest import is_store
from jagline.store._remote import copy_store
from jagline.tools._verify import Verdict
from jagline.training._checkpoints import Checkpoints
from jagline.training._remote_run import working_folder

_OPTIMIZERS = {
    name.lower(): kind
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and name not in ("Optimizer", "SparseAdam")
}
_USUAL_RATES = {"sgd": 0.1}  # torch's own default barely moves a model


@dataclass(frozen=True, kw_only=True)
class Request:
    recipe: str
    train: Sequence[str]
    valid: Sequence[str] = ()
    test: Sequence[str] = ()
    options: Any
    training: Training = Training()
    running: Running = Running()

    @property
    def open_ended(self) -> bool:
        return self.training.epochs is None and self.training.steps is None


def train(request: Request, out: PathLike) -> dict[str, Any]:
    """Train, and return what there is to tell: the run, its steps, and its validation and test scores."""
    with working_folder(out) as folder:
        return {"run": str(out)} | _train_in(request, folder)


def _train_in(request: Request, out: Path) -> dict[str, Any]:
    running = request.running
    setup, arguments = _prepare(request, _resumed(request, out))
    options = {name: None if isinstance(value, Path) else value for name, value in asdict(request.options).items()}
    settings = {"recipe": request.recipe, "options": options, "setup": dict(setup.settings)}
    files = dict(setup.files) | ({} if setup.test is None else {TEST_SPLIT: setup.test.path})
    run = jl.fit(
        **arguments,
        out=out,
        workers=running.workers,
        slices=running.slices,
        exact=running.exact,
        device=running.device,
        resume=running.resume,
        checkpoint_every=running.checkpoint_every,
        logging=jl.Logging(
            every=running.log_every, valid_batch=running.log_valid_batch, tensorboard=running.tensorboard
        ),
        recovery=jl.Recovery(
            keep_checkpoints=running.keep_checkpoints, max_restarts=running.max_restarts, timeout=running.timeout
        ),
        attachments=jl.Attachments(settings=settings, files=files),
    )
    if setup.finish is not None:
        setup.finish(run, arguments["model"])
    result: dict[str, Any] = {"steps": run.step} | ({"valid": run.metrics} if run.metrics else {})
    if setup.test is not None:
        kept = run.path / TEST_SPLIT
        if not is_store(kept) or jl.Store(kept).fingerprint != setup.test.fingerprint:  # a resume brought another
            with staged_folder(kept) as staging, explaining_os_errors(f"write {kept}"):
                copy_store(setup.test.path, staging)
        recipe = find_recipe(request.recipe)
        result["test"] = recipe.load(run, recipe.Scoring(device=running.device)).evaluate([])
    return result


def verify(request: Request) -> Verdict:
    length = {} if request.training.epochs else {"steps": request.training.steps or 6}
    _, arguments = _prepare(replace(request, training=replace(request.training, **length)))  # type: ignore[arg-type]
    running = request.running
    return jl.verify(**arguments, workers=max(2, running.workers), slices=running.slices)


def _resumed(request: Request, out: Path) -> jl.Run | None:
    if request.running.resume == "never" or not Checkpoints(out).paths():
        return None
    run = jl.Run(out)
    return run if run.settings.get("recipe") == request.recipe else None


def _prepare(request: Request, resumed: jl.Run | None = None) -> tuple[Setup, dict[str, Any]]:
    running = request.running
    if request.training.optimizer is not None:
        _optimizer_type(request.training.optimizer)  # before the packing, which may be long
    data = Data(
        train=request.train,
        valid=request.valid,
        test=request.test,
        training=request.training,
        hold_out=request.open_ended and not request.valid,
        init=None if running.init is None else jl.Run(running.init),
        resumed=resumed,
    )
    setup = find_recipe(request.recipe).prepare(data, with_local_paths(request.options))
    training = request.training.over(_defaults_for(request, setup.defaults))
    torch.manual_seed(running.seed)
    model = setup.build_model()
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
        "optimizer": _optimizer(training, setup, model),
        "schedule": _schedule(training, setup, batching),
        "clip": training.clip or None,
        "precision": training.precision or "float32",
        "seed": running.seed,
        "init": running.init,
        "validation": jl.Validation(
            every_steps=training.valid_every_steps,
            every_epochs=training.valid_every,
            batch_size=training.valid_batch_size,
            patience=training.patience,
            at_start=running.valid_at_start,
            write_predictions=running.write_predictions,
        ),
    } | {name: getattr(training, name) for name in ("epochs", "steps", "batch_size", "token_budget")}


def _defaults_for(request: Request, defaults: Training) -> Training:
    """The recipe's defaults, without those that the user's choices make meaningless."""
    chosen = request.training
    if not request.open_ended:
        defaults = replace(defaults, patience=None)
    if chosen.optimizer is not None and chosen.optimizer.lower() != defaults.optimizer:
        usual = inspect.signature(_optimizer_type(chosen.optimizer)).parameters["lr"].default
        rate = _USUAL_RATES.get(chosen.optimizer.lower(), usual)
        defaults = replace(defaults, lr=rate, weight_decay=None, momentum=None, eps=None)
    return replace(defaults, schedule="piecewise") if chosen.lr_changes else defaults


def _optimizer_type(name: str) -> Any:
    if name.lower() not in _OPTIMIZERS:
        raise jl.JaglineError(f"unknown --optimizer {name!r}; {choices(name.lower(), _OPTIMIZERS)}")
    return _OPTIMIZERS[name.lower()]


def _optimizer(training: Training, setup: Setup, model: nn.Module) -> optim.Optimizer:
    kind = _optimizer_type(training.optimizer or "")
    settings = {
        name: value
        for name in ("lr", "weight_decay", "momentum", "eps")
        if (value := getattr(training, name)) is not None
    }
    for name in settings.keys() - inspect.signature(kind).parameters.keys():
        raise jl.JaglineError(f"the optimiser {training.optimizer} does not take {flag(name)}")
    if kind in (optim.Adam, optim.AdamW) or (kind is optim.Adagrad and not torch.cuda.is_available()):
        settings["fused"] = True
    groups = model.parameters() if setup.parameter_groups is None else setup.parameter_groups(model, settings["lr"])
    try:
        return kind(groups, **settings)
    except ValueError as error:
        raise jl.JaglineError(f"--optimizer {training.optimizer} cannot train this model: {error}") from error


def _schedule(training: Training, setup: Setup, batching: jl.Batching) -> jl.Schedule | None:
    if training.schedule in (None, "constant") and not training.warmup:
        return None
    rate, warmup = training.lr or 1.0, training.warmup or 0
    if 0 < warmup < 1:  # of one epoch's steps times the epochs, which is near enough under a token budget
        size = {"batch_size": training.batch_size, "token_budget": training.token_budget}
        loader = jl.Loader(setup.train, **size, length_column=batching.length_column)  # type: ignore[arg-type]
        warmup = max(1, warmup * (training.steps or len(loader) * (training.epochs or 1)))
    try:
        pairs = [pair.split(":") for pair in training.lr_changes.split(",")] if training.lr_changes else []
        changes = [(int(step), float(changed) / rate) for step, changed in pairs]
    except ValueError:
        raise jl.JaglineError(
            f"--lr-changes takes pairs such as 1000:0.2,5000:0.05, not {training.lr_changes!r}"
        ) from None
    floor = (training.final_lr or 0) / rate
    return jl.Schedule(training.schedule or "constant", warmup=round(warmup), floor=floor, changes=changes)
