"""What the recipe chooses, from the data, wherever the user makes no choice."""

import math
from dataclasses import fields, replace
from typing import Any

import jagline as jl
from jagline.features import FeatureOptions, Features, Layout
from jagline.recipes import Data, Training, say
from jagline.recipes.ctr._model import ClickModel
from jagline.recipes.ctr._options import Options

REVISION = 2  # of the model and these defaults. A run keeps the one that it began with.
SCORING_BATCH = 4096
_OF_REVISION_1 = {"dropout": 0.0, "embedding_l2": 0.0}
# The default --embedding-l2 is this over the rows, so that more data is held back less, and at most the second.
_PRIOR, _STRONGEST_L2 = 60, 3e-4
_WIDE_RATE, _FASTEST_VECTORS, _MANY_FIELDS = 2.5, 4, 32


def revision_of(run: jl.Run | None) -> int:
    return REVISION if run is None else run.settings["setup"].get("revision", 1)


def settled(options: Options, features: Features, rows: int, data: Data) -> Options:
    """With nothing of the model left open: as the run that this one goes on from has it, or else by the data."""
    defaults: dict[str, Any] = {
        "model": "widedeep" if options.pooling != "field" else "deepfm" if len(features.labels) == 1 else "mmoe",
        "dim": 16,
        "hidden": "256,128",
        "dropout": 0.2,
        "init_std": 0.01,
        "embedding_l2": min(_PRIOR / rows, _STRONGEST_L2),
    }
    if earlier := data.earlier:
        defaults |= _OF_REVISION_1 | earlier.settings["options"]
        if options.model is None and ":" in defaults["model"]:
            raise jl.JaglineError(
                f"{earlier.url or earlier.path} has a model of your own, which is imported only when you name it; "
                f"pass --model {defaults['model']}"
            )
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
    """A run of a length or schedule that the user chose keeps its rate, as do those of revision 1."""
    is_steered = any([chosen.epochs, chosen.steps, chosen.warmup, chosen.lr_changes, chosen.final_lr])
    return Training(
        optimizer="adagrad",
        lr=0.02,
        batch_size=min(4096, max(32, 2 ** round(math.log2(max(rows, 1)) / 2 + (revision > 1 and rows > 100_000)))),
        schedule="plateau" if revision > 1 and validated and not is_steered else None,
        epochs=30,
        valid_every_epochs=0.5,
        valid_batch_size=SCORING_BATCH,
        patience=4,
    )


def adagrad_groups(model: ClickModel, rate: float, batch_size: int, revision: int) -> list[dict[str, Any]]:
    """Adagrad's first step on a row is a whole one, however little is known about that id. An epsilon the size of one
    row's gradient, as in FTRL, keeps the steps of rare ids small.

    With few fields there are few pairs, so each vector has more to learn, and must outgrow its start sooner.
    """
    vectors = 1 if revision == 1 else min(max(1, _MANY_FIELDS / model.layout.fields), _FASTEST_VECTORS)
    tables = {module.weight: module is model.wide for module in model.modules() if isinstance(module, jl.Embedding)}
    groups: list[dict[str, Any]] = [
        {"params": [weight], "lr": rate * (_WIDE_RATE if wide else vectors), "eps": 1 / batch_size}
        for weight, wide in tables.items()
    ]
    return [*groups, {"params": [weight for weight in model.parameters() if weight not in tables], "lr": rate / 2}]
