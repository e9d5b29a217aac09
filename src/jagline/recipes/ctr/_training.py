"""What `fit` is given to train a click model, with the recipe's choices wherever the user makes none."""

import math
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

import jagline as jl
from jagline.features import FeatureOptions, Features, Layout
from jagline.features._counts import countable_fields, fields_with_hindsight
from jagline.features._learnt import ROW_KEYS, load_keys, repeats
from jagline.features._reader import label_matrix
from jagline.features._targets._binary import look_sampled
from jagline.features._turnover import observed
from jagline.features.kinds._numbers import usual_buckets
from jagline.loading._derived import derived
from jagline.pipeline._task import BATCH_ENTRIES
from jagline.recipes import Data, Setup, Splits, Training
from jagline.recipes._features import records_for_run
from jagline.recipes.ctr._ensemble import RecentAverage
from jagline.recipes.ctr._model import ClickModel
from jagline.recipes.ctr._options import MODELS, Options, revision_of, unnamed_class_error
from jagline.recipes.ctr._statistics import MOST_ROWS, for_training, wants_statistics
from jagline.recipes.ctr._task import LOOK_SAMPLED, SCORING_BATCH, whole_log_weights
from jagline.util._messages import say
from jagline.util._option_set import flag
from jagline.util._scored import Scored

_MODEL_OPTIONS = [each.name for each in fields(Options) if not hasattr(FeatureOptions, each.name)]
_ROWS_PER_BUCKET = 3000
_MOST_TURNOVER = 0.2  # of a column with statistics, if the rows have no times
_MOST_LABELS, _MOST_REMOTE_LABELS = 1 << 20, 1 << 14

# The default --embedding-l2 is _L2_TIMES_ROWS / rows, since more data needs less regularisation.
_L2_TIMES_ROWS, _STRONGEST_L2 = 60, 3e-4
# Factors on --lr: the wide table's, and the most for the vectors, whose factor is _MANY_FIELDS / fields.
_WIDE_FACTOR, _MOST_VECTOR_FACTOR, _MANY_FIELDS = 2.5, 4, 32

# An ensemble's factors on --lr, and its AdamW.
_TABLE_FACTOR, _LAYER_FACTOR, _CURVE_FACTOR = 2.5, 0.1, 0.3
_WEIGHT_DECAY, _BETAS = 0.03, (0.9, 0.95)
_ROWS_TO_SEE, _FEWEST_EPOCHS, _MOST_EPOCHS = 2_400_000, 10, 60
_FEW_ROWS = 30_000  # here more members cost little, and have the most noise to average away

LARGEST_WHOLE = 1 << 20  # weights in the tables; above this, reading them all would cost more than the step


def setup(task: Any, splits: Splits, data: Data) -> Setup:
    """`task` is a `ClickTask`, whose options this settles."""
    features, rows, chosen = task.features, len(splits.train), data.training
    task.revision = revision_of(data.earlier)
    task.options = options = settled(task.preprocessor._fitted_options(task.options), features, rows, data)
    defaults = training_defaults(rows, task.revision, chosen, validated=splits.valid is not None)
    hindsight = _hindsight(options, features, splits, data)
    if turnover := _turnover(features, splits, data, hindsight):
        task.layout = replace(features.layout, turnover=tuple(turnover))
    is_ensemble = options.model == "ensemble"  # whose curves can use all of a number's buckets
    task.buckets = 0 if is_ensemble or options.buckets else _buckets(features, rows, data)
    # Without times a row sees its id's later rows too, which misleads where later rows bring new ids.
    fleeting = [field for field, rate in enumerate(turnover) if rate >= _MOST_TURNOVER and not features._schema.time]
    task.statistics, train, statistics_files = for_training(
        options, features, splits, data, sorted({*fleeting, *hindsight})
    )
    batch_size = chosen.batch_size or defaults.batch_size or 1
    # Counting the labels is skipped where saved weights will replace the initial ones.
    start = None if data.resumed or data.continued else _best_constant(features, splits.train)

    def initial_model() -> ClickModel:
        model = task.build_model()
        if start is not None:  # otherwise every weight would first have to learn the click rate
            model.bias.data.copy_(torch.from_numpy(start).view_as(model.bias))
        regularise(model, options.embedding_l2 or 0, features, batch_size)
        return model

    valid, test, transform, rate = splits.valid, splits.test, None, options.negative_rate
    sampled = [] if task.options.unsampled else _sampled_files(features, splits, data, rate or 1)
    if rate is not None:
        valid = as_whole_log(valid, rate) if valid and (not data.valid or "valid" in sampled) else valid
        test = as_whole_log(test, rate) if test and (not data.test or "test" in sampled) else test
        transform = partial(weigh_other_tasks, rate=rate) if len(features.labels) > 1 else None
    if valid and (features.layout.history_items or not features.layout.one_per_field):
        defaults = replace(defaults, valid_batch_size=_rows_that_fit(valid, task.entries))
    records = records_for_run(features, splits, data)
    if data.continued and records and data.valid and splits.valid:
        learnt = repeats(features, splits.valid, load_keys(records[ROW_KEYS].parent))
        features._settings["changes"]["learnt_validation"] = learnt.get("share")
    groups = None
    if (chosen.optimizer or "adagrad").lower().endswith("adagrad") and chosen.eps is None:
        groups = partial(adagrad_groups, batch_size=batch_size, revision=task.revision)
    grown_tables = ClickModel.table_names(options, features.layout) if data.continued else []
    unread = ("time",) if features.target.whole_groups else ("group", "time")
    used = [name for name in train.schema if name not in unread]  # validation rows have no statistics
    recorded = {"buckets": task.buckets, "turnover": turnover, "sampled": sampled}
    general = Setup(
        build_model=initial_model,
        loss=features.loss,
        train=train,
        valid=valid,
        test=test,
        metrics=_validation_metrics(task, valid, data),
        transform=transform,
        batching=jl.Batching(columns=None if task.statistics else used),
        defaults=defaults,
        parameter_groups=groups,
        new_rows=dict.fromkeys(grown_tables, features.new_rows) if grown_tables else {},
        files=records | statistics_files,
        settings={"features": features.fingerprint, "revision": task.revision}
        | {name: value for name, value in recorded.items() if value},
        compile_on_gpu=features.layout.one_per_field
        and not (features.layout.history_items or features.target.whole_groups),
    )
    return _for_ensemble(general, batch_size, chosen.weight_decay) if is_ensemble else general


def _for_ensemble(general: Setup, batch_size: int, decay: float | None) -> Setup:
    """An ensemble's average goes on gaining a little for very long, so it may have more epochs."""
    epochs = min(max(_ROWS_TO_SEE // len(general.train), _FEWEST_EPOCHS), _MOST_EPOCHS)
    return replace(
        general,
        defaults=replace(general.defaults, epochs=epochs),
        parameter_groups=general.parameter_groups and partial(ensemble_groups, batch_size=batch_size, decay=decay),
        hooks=[RecentAverage()],
        compile_on_gpu=False,
    )


def _sampled_files(features: Features, splits: Splits, data: Data, rate: float) -> list[str]:
    """Which of `--valid` and `--test` were cut from the sampled log, as their share of positives shows."""
    if data.resumed or rate == 1:
        return data.resumed.settings["setup"].get("sampled", []) if data.resumed else []
    found, logit = [], _best_constant(features, splits.train)[0] + math.log(rate)
    for side in ("valid", "test"):
        if getattr(data, side):
            labels, weights = _labels_and_weights(getattr(splits, side), side.replace("valid", "validation"))
            first = labels.reshape(len(labels), -1)[:, 0]
            if look_sampled(Scored(np.full(len(first), logit), first, weights, None, range(len(first))), rate):
                say(f"the rows of --{side} {LOOK_SAMPLED}")
                found.append(side)
    return found


def _buckets(features: Features, rows: int, data: Data) -> int:
    """How many of a number's buckets the model tells apart, or 0 for all."""
    if data.earlier and data.earlier.settings["options"]["model"] != "ensemble":
        return data.earlier.settings["setup"].get("buckets", 0)
    return usual_buckets(rows, _ROWS_PER_BUCKET) if features.layout.buckets else 0


def _turnover(features: Features, splits: Splits, data: Data, hindsight: dict[int, bool]) -> list[float]:
    """As `Layout.turnover`. Validation rows that a first run's features have not seen show best what is to come."""
    if data.resumed:
        return data.resumed.settings["setup"].get("turnover", [])
    turnover = list(features.layout.turnover)
    if splits.valid and not data.earlier and features._settings.get("rows") == len(splits.train):
        turnover = features._turnover(observed(features._encoder, splits.valid.batches()))
    if names := [name for name, rate in zip(features.fields, turnover, strict=False) if rate]:
        say(f"new ids keep coming in {', '.join(names)}, so training hides some known ones to learn how to score them")
    for field in (field for field, is_hidden in hindsight.items() if is_hidden):
        turnover = turnover or [0.0] * features.layout.indexed_fields
        turnover[field] = 1.0
    return turnover if any(turnover) else []


def _hindsight(options: Options, features: Features, splits: Splits, data: Data) -> dict[int, bool]:
    """As `fields_with_hindsight`, for a first run. Later runs keep its choice of statistics."""
    found = fields_with_hindsight(features, splits.train) if options.statistics and not data.earlier else {}
    for field, is_hidden in found.items():
        say(
            f"no statistics {'and no vectors ' * is_hidden}of {features.fields[field]}: the label tells whether it "
            "comes again, and without times training would see its later rows. To use it, give the rows their times"
        )
    return found


def _validation_metrics(task: Any, valid: jl.Store | None, data: Data) -> list[Any]:
    """The best model is chosen by the target's criterion, such as the log loss: AUC cannot tell true probabilities."""
    if valid is None:
        return []
    if task.revision == 1 and data.resumed:
        return ["auc", "logloss", *(["gauc"] if "group" in valid.schema else [])]
    for label, _, own, _ in task.features.target._by_label(*_labels_and_weights(valid, "validation")):
        if warning := label.validation_warning(own):
            say(f"warning: {warning}")
    return [partial(_criterion_first, task.features.target)]


def _rows_that_fit(store: jl.Store, entries: Callable[[pa.RecordBatch], np.ndarray]) -> int:
    """The size of a validation batch: halved until no batch of the store has too many entries."""
    counts, size = np.concatenate([entries(batch) for batch in store.batches()]), SCORING_BATCH
    while size > 1 and np.add.reduceat(counts, np.arange(0, len(counts), size)).max() > BATCH_ENTRIES:
        size //= 2
    return size


def _criterion_first(target: Any, outputs: Tensor, columns: Any) -> dict[str, float]:
    scores = target.metrics(outputs, columns)
    return {target.criterion: scores[target.criterion]} | scores


def _best_constant(features: Features, store: jl.Store) -> np.ndarray:
    counts = store.metadata.get("counts", {})  # a split of a store keeps the whole store's, hence the check of `rows`
    is_counted = counts.get("rows") == len(store) and counts["clicks"] and "weight" not in store.schema
    if is_counted and features.target.is_binary:
        return features.target.start(np.array([counts["clicks"] / len(store)]), np.array([len(store)]))
    if store.url and not features.target.is_binary:  # only the first rows are at hand, and they may be sorted by label
        return np.zeros(features.target.width)
    labels, weights = _labels_and_weights(store, "training")
    return features.target.start(labels, weights / weights.mean())


def _labels_and_weights(store: jl.Store, use: str) -> tuple[np.ndarray, np.ndarray]:
    """The labels and weights of up to a million evenly spaced rows."""
    rows = range(0, len(store), math.ceil(len(store) / _MOST_LABELS))
    if store.url and use == "training":  # rows from all over would download every shard
        rows = range(min(len(store), _MOST_REMOTE_LABELS))
    columns = jl.take(store, rows, columns=[name for name in ("label", "weight") if name in store.schema])
    weights = columns.get("weight", torch.ones(len(rows))).double().numpy()
    if not weights.any():
        raise jl.JaglineError(f"the {use} rows all have a weight of 0; check the column of --weight")
    return columns["label"].numpy(), weights


def settled(options: Options, features: Features, rows: int, data: Data) -> Options:
    """Fill in the model's options that are None: from the earlier run if there is one, and otherwise from the data."""
    model = options.model or default_model(options, features, rows)
    defaults: dict[str, Any] = {
        "model": model,
        "init_std": 0.01,
        "embedding_l2": min(_L2_TIMES_ROWS / rows, _STRONGEST_L2),
    } | dict(zip(("dim", "hidden", "dropout"), MODELS.get(model, MODELS["deep"]).sizes, strict=True))
    if earlier := data.earlier:
        unrecorded = {"dropout": 0.0, "embedding_l2": 0.0} if revision_of(earlier) == 1 else {}
        defaults |= unrecorded | earlier.settings["options"]
        if options.model is None and ":" in defaults["model"]:
            raise unnamed_class_error(earlier, defaults["model"])
    members = defaults.pop("members", None) or (8 if rows <= _FEW_ROWS else 4)
    defaults |= {"members": members} if (options.model or defaults["model"]) == "ensemble" else {}
    names = _MODEL_OPTIONS + ["buckets"] * (revision_of(data.resumed) == 1)  # which recorded that default
    unset = [name for name in names if getattr(options, name) is None]
    if data.init and not data.resumed and options.model is None:
        unset += [name for name in _MODEL_OPTIONS if getattr(options, name) == getattr(Options, name)]
    defaults.pop("statistics", None)  # `wants_statistics` settles it
    options = replace(options, **{name: defaults[name] for name in unset if name in defaults})
    _check(options, features.layout)
    return replace(options, statistics=wants_statistics(options, features, rows, data))


def default_model(options: Options, features: Features, rows: int) -> str:
    """Dot products of vectors learn best what statistics cannot tell: of histories, sparse rows and very large logs."""
    if options.pooling != "field":
        return "widedeep"
    has_columns = features._schema.format in ("table", "criteo") or features.layout.one_per_field
    is_large = rows > MOST_ROWS and countable_fields(features)
    if has_columns and not (options.batch_norm or features.layout.history_items or is_large):
        return "ensemble"
    return "deepfm" if len(features.labels) == 1 else "mmoe"


def _check(options: Options, layout: Layout) -> None:
    if options.model == "wide" and layout.fields > layout.indexed_fields:
        raise jl.JaglineError("--model wide cannot use vectors or histories; name another model, or --ignore them")
    if options.pooling != "field" and not layout.indexed_fields:
        raise jl.JaglineError("--pooling pools ids and buckets, and these rows have only vectors; leave it out")
    for model, kind in MODELS.items():
        if (name := kind.own_option) and options.model != model and getattr(options, name) != getattr(Options, name):
            say(f"not used: {flag(name)}, which is for --model {model}")


def training_defaults(rows: int, revision: int, chosen: Training, *, validated: bool) -> Training:
    """The rate falls on a plateau, except where the user chose the length or part of a schedule."""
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
    factor = min(max(1, _MANY_FIELDS / model.layout.fields), _MOST_VECTOR_FACTOR) if revision > 1 else 1
    tables = {module.weight: module is model.wide for module in model.modules() if isinstance(module, jl.Embedding)}
    groups: list[dict[str, Any]] = [
        {"params": [weight], "lr": rate * (_WIDE_FACTOR if wide else factor), "eps": 1 / batch_size}
        for weight, wide in tables.items()
    ]
    return [*groups, {"params": [weight for weight in model.parameters() if weight not in tables], "lr": rate / 2}]


def ensemble_groups(model: ClickModel, rate: float, batch_size: int, decay: float | None) -> list[dict[str, Any]]:
    """The table has Adagrad, as in `adagrad_groups`. The rest has AdamW."""
    table = model.deep.vectors.weight
    groups: list[dict[str, Any]] = [{"params": [table], "lr": rate * _TABLE_FACTOR, "eps": 1 / batch_size}]
    named = [(name.rpartition(".")[2], weight) for name, weight in model.named_parameters() if weight is not table]
    decay = _WEIGHT_DECAY if decay is None else decay
    for kind in dict(named):
        own = {"params": [weight for name, weight in named if name == kind], "optimizer": "adamw", "betas": _BETAS}
        factor = _CURVE_FACTOR if kind == "slopes" else _LAYER_FACTOR
        groups.append(own | {"lr": rate * factor, "weight_decay": 0 if kind == "bias" else decay})
    return groups


def regularise(model: ClickModel, strength: float, features: Features, batch_size: int) -> None:
    if not strength:
        return
    if sum(table.weight.numel() for table in model.tables) <= LARGEST_WHOLE:
        for table in model.tables:
            table._whole_decay = float(strength)
        return
    # A row decays only in the steps that touch it, so its strength is divided by the chance that a step does.
    touched = -np.expm1(-features.row_frequencies() * batch_size)
    decay = torch.from_numpy(strength / touched).float()
    for table in model.tables:
        table.row_decay = decay


def as_whole_log(store: jl.Store, rate: float) -> jl.Store:
    """Rows of the sampled log, with weights by which they score as the whole log would."""

    def batches() -> Iterator[pa.RecordBatch]:
        for batch in store.batches():
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            given = batch["weight"].to_numpy() if "weight" in columns else None
            yield pa.record_batch(columns | {"weight": whole_log_weights(label_matrix(batch)[:, 0], given, rate)})

    return derived(store, "its rows, weighted as in the whole log", batches, rate)


def weigh_other_tasks(batch: dict[str, Any], context: jl.Context, rate: float) -> dict[str, Any]:
    """A transform that weights the kept negatives by 1 / rate for every label but the first.

    The rows were sampled by the first label, so a shift of its logit corrects it. No shift would correct the others.
    """
    if not context.training:
        return batch
    weights = torch.ones_like(batch["label"])
    weights[:, 1:] = torch.where(batch["label"][:, :1] == 0, 1 / rate, 1)
    return batch | {"weight": weights * batch["weight"][:, None] if "weight" in batch else weights}
