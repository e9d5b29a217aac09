"""What the recipe chooses, from the data, wherever the user makes no choice."""

import math
from dataclasses import fields, replace
from typing import Any

import jagline as jl
from jagline.features import FeatureOptions, Features, Layout
from jagline.recipes import Data, Training
from jagline.recipes.ctr._model import ClickModel
from jagline.recipes.ctr._options import Options, unnamed_class_error
from jagline.util._messages import say

REVISION = 2  # The version of the model and of these defaults; 1 is jagline 0.1's. A run keeps its own.
SCORING_BATCH = 4096
_OF_REVISION_1 = {"dropout": 0.0, "embedding_l2": 0.0}
# The default --embedding-l2 is _L2_TIMES_ROWS / rows, since more data needs less regularisation.
_L2_TIMES_ROWS, _STRONGEST_L2 = 60, 3e-4
# Factors on --lr: the wide table's, and the most for the vectors, whose factor is _MANY_FIELDS / fields.
_WIDE_FACTOR, _MOST_VECTOR_FACTOR, _MANY_FIELDS = 2.5, 4, 32


def revision_of(run: jl.Run | None) -> int:
    return REVISION if run is None else run.settings["setup"].get("revision", 1)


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
        defaults |= _OF_REVISION_1 | earlier.settings["options"]
        if options.model is None and ":" in defaults["model"]:
            raise unnamed_class_error(earlier, defaults["model"])
    unset = [name for name, value in vars(options).items() if value is None and name in _open_options(data)]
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


def _open_options(data: Data) -> list[str]:
    """A run of the first release recorded its default for --buckets, which a resume must then match."""
    return [*_MODEL_OPTIONS, "buckets"] if data.resumed and revision_of(data.resumed) == 1 else _MODEL_OPTIONS


def training_defaults(rows: int, revision: int, chosen: Training, *, validated: bool) -> Training:
    """The rate falls on a plateau, except in revision 1 and where the user chose the length or part of a schedule."""
    batch_exponent = math.log2(max(rows, 1)) / 2  # a batch has about the square root of the rows
    if revision > 1 and rows > 100_000:
        batch_exponent += 1
    user_chose_schedule = any([chosen.epochs, chosen.steps, chosen.warmup, chosen.lr_changes, chosen.final_lr])
    return Training(
        optimizer="adagrad",
        lr=0.02,
        batch_size=min(4096, max(32, 2 ** round(batch_exponent))),
        schedule="plateau" if revision > 1 and validated and not user_chose_schedule else None,
        epochs=30,
        valid_every_epochs=0.5,
        valid_batch_size=SCORING_BATCH,
        patience=4,
    )


def adagrad_groups(model: ClickModel, rate: float, batch_size: int, revision: int) -> list[dict[str, Any]]:
    """Adagrad's parameter groups: one for each table, and one for the dense weights.

    Adagrad's first step on a table row has the full learning rate, however little is known about that id. An epsilon
    the size of one example's gradient, as in FTRL, keeps the steps of rare ids small.

    With few fields there are few pairs, so each vector has more to learn, and gets a higher rate.
    """
    factor = 1 if revision == 1 else min(max(1, _MANY_FIELDS / model.layout.fields), _MOST_VECTOR_FACTOR)
    tables = {module.weight: module is model.wide for module in model.modules() if isinstance(module, jl.Embedding)}
    groups: list[dict[str, Any]] = [
        {"params": [weight], "lr": rate * (_WIDE_FACTOR if wide else factor), "eps": 1 / batch_size}
        for weight, wide in tables.items()
    ]
    return [*groups, {"params": [weight for weight in model.parameters() if weight not in tables], "lr": rate / 2}]
