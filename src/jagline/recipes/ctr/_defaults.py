"""What the recipe chooses, from the data, wherever the user makes no choice."""

import math
from dataclasses import fields, replace
from typing import Any

import jagline as jl
from jagline.features import FeatureOptions, Features, Layout
from jagline.recipes import Data, Training
from jagline.recipes.ctr._model import ClickModel
from jagline.recipes.ctr._options import Options, Revision, unnamed_class_error
from jagline.util._messages import say

SCORING_BATCH = 4096
# The default --embedding-l2 is _L2_TIMES_ROWS / rows, since more data needs less regularisation.
_L2_TIMES_ROWS, _STRONGEST_L2 = 60, 3e-4
# Factors on --lr: the wide table's, and the most for the vectors, whose factor is _MANY_FIELDS / fields.
_WIDE_FACTOR, _MOST_VECTOR_FACTOR, _MANY_FIELDS = 2.5, 4, 32


def settled(options: Options, features: Features, rows: int, data: Data) -> Options:
    """Fill in the model's options that are None: from the earlier run if there is one, and otherwise from the data."""
    defaults: dict[str, Any] = {
        "model": "widedeep" if options.pooling != "field" else "deepfm" if len(features.labels) == 1 else "mmoe",
        "dim": 16,
        "hidden": "256,128",
        "dropout": 0.2,
        "init_std": 0.01,
        "embedding_l2": min(_L2_TIMES_ROWS / rows, _STRONGEST_L2),
    }
    if earlier := data.earlier:
        defaults |= dict(Revision.of(earlier).implied) | earlier.settings["options"]
        if options.model is None and ":" in defaults["model"]:
            raise unnamed_class_error(earlier, defaults["model"])
    names = [*_MODEL_OPTIONS, *Revision.of(data.resumed).recorded]
    unset = [name for name in names if getattr(options, name) is None]
    if data.init and not data.resumed and options.model is None:
        unset += [name for name in _MODEL_OPTIONS if getattr(options, name) == getattr(Options, name)]
    options = replace(options, **{name: defaults[name] for name in unset if name in defaults})
    _check(options, features.layout)
    return options


def _check(options: Options, layout: Layout) -> None:
    if options.model == "wide" and layout.fields > layout.indexed_fields:
        raise jl.JaglineError("--model wide cannot use vectors or histories; name another model, or --ignore them")
    if options.pooling != "field" and not layout.indexed_fields:
        raise jl.JaglineError("--pooling pools ids and buckets, and these rows have only vectors; leave it out")
    for name, model in {"experts": "mmoe", "cross_layers": "dcnv2", "combine": "widedeep"}.items():
        if options.model != model and getattr(options, name) != getattr(Options, name):
            say(f"not used: --{name.replace('_', '-')}, which is for --model {model}")


_MODEL_OPTIONS = [each.name for each in fields(Options) if not hasattr(FeatureOptions, each.name)]


def training_defaults(rows: int, revision: Revision, chosen: Training, *, validated: bool) -> Training:
    """The rate falls on a plateau, except where the user chose the length or part of a schedule."""
    batch_exponent = math.log2(max(rows, 1)) / 2  # a batch has about the square root of the rows
    if revision.adaptive and rows > 100_000:
        batch_exponent += 1
    user_chose_schedule = any([chosen.epochs, chosen.steps, chosen.warmup, chosen.lr_changes, chosen.final_lr])
    return Training(
        optimizer="adagrad",
        lr=0.02,
        batch_size=min(4096, max(32, 2 ** round(batch_exponent))),
        schedule="plateau" if revision.adaptive and validated and not user_chose_schedule else None,
        epochs=30,
        valid_every_epochs=0.5,
        valid_batch_size=SCORING_BATCH,
        patience=4,
    )


def adagrad_groups(model: ClickModel, rate: float, batch_size: int, revision: Revision) -> list[dict[str, Any]]:
    """Adagrad's parameter groups: one for each table, and one for the dense weights.

    Adagrad's first step on a table row has the full learning rate, however little is known about that id. An epsilon
    the size of one example's gradient, as in FTRL, keeps the steps of rare ids small.

    With few fields there are few pairs, so each vector has more to learn, and gets a higher rate.
    """
    factor = min(max(1, _MANY_FIELDS / model.layout.fields), _MOST_VECTOR_FACTOR) if revision.adaptive else 1
    tables = {module.weight: module is model.wide for module in model.modules() if isinstance(module, jl.Embedding)}
    groups: list[dict[str, Any]] = [
        {"params": [weight], "lr": rate * (_WIDE_FACTOR if wide else factor), "eps": 1 / batch_size}
        for weight, wide in tables.items()
    ]
    return [*groups, {"params": [weight for weight in model.parameters() if weight not in tables], "lr": rate / 2}]
