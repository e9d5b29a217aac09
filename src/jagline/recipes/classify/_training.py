"""What `fit` is given for a classifier."""

import math
from dataclasses import replace
from functools import partial

from torch import nn

import jagline as jl
from jagline.recipes import Data, Setup, Training, say
from jagline.recipes.classify._encoding import FILE, Encoding
from jagline.recipes.classify._lstm import TextNetwork
from jagline.recipes.classify._networks import ImageNetwork
from jagline.recipes.classify._options import Options
from jagline.recipes.classify._rows import Form
from jagline.recipes.classify._stores import open_splits
from jagline.recipes.classify._transform import SMALL_SIDE, Transform, input_size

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


def build_model(name: str, options: Options, encoding: Encoding) -> nn.Module:
    if name == "lstm":
        return TextNetwork(len(encoding.words) + 1, options.dim, len(encoding.classes), options.pooling)
    channels, height, width = encoding.form.shape
    return ImageNetwork(name, (channels, *input_size(height, width)), len(encoding.classes))


def scoring_batch(form: Form) -> int:
    return 256 if form.kind == "text" else min(256, max(16, _SCORED_PIXELS // math.prod(form.shape[1:])))


def prepare(data: Data, options: Options) -> Setup:
    splits = open_splits(data, options)
    encoding, form = splits.encoding, splits.encoding.form
    inherited = data.init is not None and options.model == "auto"
    name = data.init.settings["setup"]["model"] if data.init and inherited else _model(options.model, form)
    augment = _augmentation(options.augment, form)
    say(f"model {name}, " + (f"{len(encoding.words):,} words" if form.kind == "text" else f"augmentation {augment}"))
    return Setup(
        build_model=partial(build_model, name, options, encoding),
        loss=nn.CrossEntropyLoss(),
        train=splits.train,
        valid=splits.valid,
        test=splits.test,
        metrics=["logloss", "accuracy"],  # the first picks the model, and accuracy on few rows is too coarse for that
        transform=Transform(encoding, augment),
        defaults=replace(_defaults(name, len(splits.train), data.training), valid_batch_size=scoring_batch(form)),
        files={FILE: splits.encoding_file},
        settings={"model": name, "augment": augment, "encoding": encoding.fingerprint},
    )


def _model(chosen: str, form: Form) -> str:
    if chosen != "auto":
        if (chosen == "lstm") != (form.kind == "text"):
            raise jl.JaglineError(f"--model {chosen} cannot read {form.kind}; leave --model out for one that does")
        return chosen
    if form.kind == "text":
        return "lstm"
    return "resnet50" if max(form.shape[1:]) > SMALL_SIDE else "mnist" if form.channels == 1 else "resnet32"


def _augmentation(chosen: str, form: Form) -> str:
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


def _defaults(name: str, rows: int, chosen: Training) -> Training:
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
