"""From the training options to an optimiser and a schedule."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import nn, optim

import jagline as jl
from jagline.pipeline._options import Training, flag
from jagline.pipeline._recipe import Setup
from jagline.util._errors import choices
from jagline.util._messages import say

_OPTIMIZERS = {
    name.lower(): kind
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and name not in ("Optimizer", "SparseAdam")
}
_USUAL_RATES = {"sgd": 0.1}  # torch's own default barely moves a model


def defaults_for(chosen: Training, defaults: Training) -> Training:
    """The recipe's defaults, without those that the user's choices make meaningless."""
    if chosen.epochs or chosen.steps:
        defaults = replace(defaults, patience=None)
    if chosen.optimizer is not None and chosen.optimizer.lower() != defaults.optimizer:
        usual = inspect.signature(optimizer_type(chosen.optimizer)).parameters["lr"].default
        rate = _USUAL_RATES.get(chosen.optimizer.lower(), usual)
        defaults = replace(defaults, lr=rate, weight_decay=None, momentum=None, eps=None)
    if chosen.schedule == "plateau":
        defaults = replace(defaults, warmup=None)
    return replace(defaults, schedule="piecewise") if chosen.lr_changes else defaults


def optimizer_type(name: str) -> Any:
    if name.lower() not in _OPTIMIZERS:
        raise jl.JaglineError(f"unknown --optimizer {name!r}; {choices(name.lower(), _OPTIMIZERS)}")
    return _OPTIMIZERS[name.lower()]


def optimizer_for(training: Training, setup: Setup, model: nn.Module, device: torch.device) -> optim.Optimizer:
    kind = optimizer_type(training.optimizer or "")
    settings = {
        name: value
        for name in ("lr", "weight_decay", "momentum", "eps")
        if (value := getattr(training, name)) is not None
    }
    for name in settings.keys() - inspect.signature(kind).parameters.keys():
        raise jl.JaglineError(f"the optimiser {training.optimizer} does not take {flag(name)}")
    if kind in (optim.Adam, optim.AdamW) or (kind is optim.Adagrad and device.type == "cpu"):
        settings["fused"] = True
    groups = model.parameters() if setup.parameter_groups is None else setup.parameter_groups(model, settings["lr"])
    try:
        return kind(groups, **settings)
    except (TypeError, ValueError) as error:
        raise jl.JaglineError(f"--optimizer {training.optimizer} cannot train this model: {error}") from error


def schedule_for(training: Training) -> jl.Schedule | jl.Scheduler | None:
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
