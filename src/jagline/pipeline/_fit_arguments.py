"""From a recipe's `Setup` and the user's options to the arguments that `fit`, `verify` and `bench` share."""

import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn, optim

import jagline as jl
from jagline.cluster._rendezvous import assign_devices
from jagline.cluster._team import Workers
from jagline.pipeline._continuing import announce_changes, chain_of, refuse_bad_rows, scores_before
from jagline.pipeline._options import Running, Training, flag
from jagline.pipeline._packing import Prepared, prepare
from jagline.pipeline._recipe import Data, Request, Setup
from jagline.remote._objects import locate
from jagline.tables._embedding import embedding_modules, splitting_tables
from jagline.tables._tables import has_triton
from jagline.util._errors import choices
from jagline.util._files import PathLike
from jagline.util._messages import say
from jagline.util._optimizers import Optimizers

_OPTIMIZERS = {
    name.lower(): kind
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and name not in ("Optimizer", "SparseAdam")
} | {"rowwise-adagrad": jl.RowwiseAdagrad}
_USUAL_RATES = {"sgd": 0.1}  # torch's own default barely moves a model


def fit_arguments(
    request: Request, resumed: jl.Run | None = None, out: PathLike | None = None
) -> tuple[Prepared, dict[str, Any]]:
    """Pack the data and build the model. Returns the recipe's setup, and the keyword arguments."""
    running = request.running
    if request.training.optimizer is not None:
        _optimizer_type(request.training.optimizer)  # before the packing, which may be long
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
    are_ours = running.ray is None and running.role is None and not Workers().are_launched
    workers = Workers(running.workers if are_ours else 1, timeout=running.timeout)
    shared = place if out is not None and isinstance(place := locate(out), Path) else None
    with request.files._reading():
        setup = prepare(request.recipe, data, request.options, workers, shared)
        if request.continued is not None and resumed is None:
            setup = replace(setup, changes={"before": scores_before(request, setup), **setup.changes})
            refuse_bad_rows(setup.changes, chain_of(request.continued), running)
    training, init = settled_training(request.training, setup.defaults), _initial_weights(request, setup, resumed)
    if request.continued is not None and setup.valid is None and request.needs_validation:  # a day with nothing new
        schedule = None if training.schedule == "plateau" else training.schedule
        training = replace(training, patience=None, schedule=schedule)
    torch.manual_seed(running.seed)
    with splitting_tables(running.split_tables or running.servers > 0):
        model = setup.build_model()
    device = assign_devices(running.own_device, 1)[0]
    chose_interval = request.training.valid_every_epochs or request.training.valid_every_steps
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
        "optimizer": _optimizer_for(training, setup, model, device),
        "schedule": _schedule_for(training),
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
            # The model that a later run continues must have seen every row.
            _whole_epoch=request.continued is not None or (request.recipe.continues and not chose_interval),
        ),
    } | {name: getattr(training, name) for name in ("epochs", "steps", "batch_size", "token_budget")}


def _initial_weights(request: Request, setup: Prepared, resumed: jl.Run | None) -> jl.Continue | str | None:
    if resumed is None and request.continued is not None:
        announce_changes(setup.changes)
        return jl.Continue(request.continued, new_rows=setup.new_rows)
    if resumed is None and request.running.init is not None and request.recipe.continues:
        say(
            "--init takes the weights and the vocabulary alone: the optimiser starts afresh, and new ids stay unknown. "
            "--continue-from keeps the optimiser's state, and learns new ids"
        )
    return request.running.init


def compiles(running: Running, setup: Setup, device: torch.device) -> bool:
    """By default, only where steps can be replayed as CUDA graphs: that is where most of the gain is."""
    replayed = setup.compile_on_gpu and device.type == "cuda" and not (running.split_tables or running.servers)
    return not running.no_compile and (running.compile or (replayed and has_triton(device)))


def settled_training(chosen: Training, defaults: Training) -> Training:
    """The user's training options, with those of the recipe's defaults that still make sense beside them."""
    if chosen.epochs or chosen.steps:
        defaults = replace(defaults, patience=None)
    if chosen.optimizer is not None and chosen.optimizer.lower().removeprefix("rowwise-") != defaults.optimizer:
        usual = inspect.signature(_optimizer_type(chosen.optimizer)).parameters["lr"].default
        rate = _USUAL_RATES.get(chosen.optimizer.lower(), usual)
        defaults = replace(defaults, lr=rate, weight_decay=None, momentum=None, eps=None)
    if chosen.schedule == "plateau":
        defaults = replace(defaults, warmup=None)
    return chosen._over(replace(defaults, schedule="piecewise") if chosen.lr_changes else defaults)


def _optimizer_type(name: str) -> Any:
    if name.lower() not in _OPTIMIZERS:
        raise jl.JaglineError(f"unknown --optimizer {name!r}; {choices(name.lower(), _OPTIMIZERS)}")
    return _OPTIMIZERS[name.lower()]


def _optimizer_for(training: Training, setup: Setup, model: nn.Module, device: torch.device) -> optim.Optimizer:
    kind = _optimizer_type(training.optimizer or "")
    settings = {
        name: value
        for name in ("lr", "weight_decay", "momentum", "eps")
        if (value := getattr(training, name)) is not None
    }
    for name in settings.keys() - inspect.signature(kind).parameters.keys():
        raise jl.JaglineError(f"the optimiser {training.optimizer} does not take {flag(name)}")
    groups: Any = (
        setup.parameter_groups(model, settings["lr"]) if setup.parameter_groups else [{"params": model.parameters()}]
    )
    by_kind: dict[Any, list[dict[str, Any]]] = {}
    for group in groups:
        by_kind.setdefault(_optimizer_type(group.pop("optimizer", training.optimizer)), []).append(group)

    def built(own: Any, groups: Any) -> optim.Optimizer:
        is_fused = own in (optim.Adam, optim.AdamW) or (own is optim.Adagrad and device.type == "cpu")
        arguments = (settings if own is kind else {}) | ({"fused": True} if is_fused else {})
        return own(_tables_apart(groups, model) if own is jl.RowwiseAdagrad else groups, **arguments)

    try:
        members = [built(*each) for each in by_kind.items()]
    except (TypeError, ValueError) as error:
        raise jl.JaglineError(f"--optimizer {training.optimizer} cannot train this model: {error}") from error
    return members[0] if len(members) == 1 else Optimizers(members)


def _tables_apart(groups: Any, model: nn.Module) -> list[dict[str, Any]]:
    """Each group as two, of which only that of the tables is row-wise."""
    groups, tables = list(groups), {id(table.weight) for table in embedding_modules(model).values()}
    parts = [
        group | {"params": [each for each in group["params"] if (id(each) in tables) == rowwise], "rowwise": rowwise}
        for given in (groups if isinstance(groups[0], dict) else [{"params": groups}])
        for group in [given | {"params": list(given["params"])}]
        for rowwise in (True, False)
    ]
    return [part for part in parts if part["params"]]


def _schedule_for(training: Training) -> jl.Schedule | jl.Scheduler | None:
    if training.schedule == "plateau":
        return _plateau(training)
    if training.plateau_factor is not None:
        say("not used: --plateau-factor, which is for --schedule plateau")
    if training.final_lr and training.schedule not in ("linear", "cosine", "noam"):
        raise jl.JaglineError("--final-lr needs a --schedule that falls: linear, cosine, noam or plateau")
    if training.schedule in (None, "constant") and not training.warmup:
        if training.lr_changes:
            say("not used: --lr-changes, which is for --schedule piecewise")
        return None
    rate, warmup = training.lr or 1.0, training.warmup or 0
    try:
        pairs = [pair.split(":") for pair in training.lr_changes.split(",")] if training.lr_changes else []
        changes = [(int(step), float(changed) / rate) for step, changed in pairs]
    except ValueError:
        raise jl.JaglineError(
            f"--lr-changes takes pairs such as 1000:0.2,5000:0.05, not {training.lr_changes!r}"
        ) from None
    floor = (training.final_lr or 0) / rate
    return jl.Schedule(
        training.schedule or "constant",
        warmup=warmup if 0 < warmup < 1 else round(warmup),
        floor=floor,
        changes=changes,
    )


def _plateau(training: Training) -> jl.Scheduler:
    """ReduceLROnPlateau on the validation loss. Each group's rate can fall to --final-lr / --lr of its first value."""
    if training.warmup or training.lr_changes:
        raise jl.JaglineError("--schedule plateau follows validation alone; leave out --warmup and --lr-changes")
    floor = (training.final_lr or 0) / (training.lr or 1.0)

    def make(optimizer: optim.Optimizer) -> optim.lr_scheduler.LRScheduler:
        lowest = [group["lr"] * floor for group in optimizer.param_groups]
        return optim.lr_scheduler.ReduceLROnPlateau(
            optimizer, factor=training.plateau_factor or 0.5, patience=0, min_lr=lowest
        )

    return jl.Scheduler(make, monitor="loss")
