"""What the recipe chooses where the user does not: the model, the augmentation and the training settings."""

import math
from dataclasses import replace

import jagline as jl
from jagline.recipes import Training
from jagline.recipes.classify._model import SMALL_SIDE
from jagline.recipes.classify._rows import Form

_RESNET = Training(optimizer="sgd", lr=0.1, momentum=0.9, weight_decay=1e-4, warmup=0.02, schedule="cosine")
_DEFAULTS = {
    "mnist": Training(optimizer="adam", lr=0.003, schedule="cosine", batch_size=64, epochs=20, patience=8),
    "vgg16": Training(optimizer="adam", lr=0.001, schedule="cosine", batch_size=128, epochs=100, patience=25),
    "resnet32": replace(_RESNET, batch_size=128, epochs=100, patience=25),
    "resnet50": replace(_RESNET, lr=0.0125, batch_size=32, epochs=90, patience=25),
    "lstm": Training(optimizer="adam", lr=0.003, clip=5.0, batch_size=64, epochs=20, patience=3),
}
_FEWEST_STEPS, _FEWEST_STEPS_BETWEEN_VALIDATIONS = 300, 20
_SCORED_PIXELS = 1 << 18


def scoring_batch(form: Form) -> int:
    return 256 if form.kind == "text" else min(256, max(16, _SCORED_PIXELS // math.prod(form.shape[1:])))


def choose_model(chosen: str, form: Form) -> str:
    if chosen != "auto":
        if (chosen == "lstm") != (form.kind == "text"):
            raise jl.JaglineError(f"--model {chosen} cannot read {form.kind}; leave --model out for one that does")
        return chosen
    if form.kind == "text":
        return "lstm"
    if max(form.shape[1:]) > SMALL_SIDE:
        return "resnet50"
    return "mnist" if form.channels == 1 else "resnet32"


def choose_augmentation(chosen: str, form: Form) -> str:
    """Mirroring ruins digits, letters and signs, so it is a default only for CIFAR's photographs."""
    if form.kind == "text":
        if chosen not in ("auto", "none"):
            raise jl.JaglineError(f"--augment {chosen} is for images, and the data is text")
        return "none"
    if chosen != "auto":
        return chosen
    if form.seen.get("format") == "cifar":
        return "mirror"
    return "warp" if form.channels == 1 and max(form.shape[1:]) <= SMALL_SIDE else "shift"


def training_defaults(name: str, rows: int, chosen: Training) -> Training:
    """The model's usual settings, with smaller batches and more epochs where there are few rows."""
    usual = _DEFAULTS[name]
    assert usual.batch_size and usual.epochs and usual.lr
    batch_size = min(usual.batch_size, max(16, 2 ** round(math.log2(rows) / 2)))
    size = chosen.batch_size or batch_size
    steps = math.ceil(rows / size)
    open_ended = chosen.epochs is None and chosen.steps is None
    return replace(
        usual,
        batch_size=batch_size,
        lr=usual.lr * min(4, size / usual.batch_size) if usual.optimizer == "sgd" else usual.lr,
        epochs=max(usual.epochs, math.ceil(_FEWEST_STEPS / steps)),
        valid_every_epochs=math.ceil(_FEWEST_STEPS_BETWEEN_VALIDATIONS / steps) if open_ended else None,
    )
