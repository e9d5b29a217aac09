"""What `fit` is given for a story model."""

import math
from functools import partial
from typing import Any

import jagline as jl
from jagline.recipes import Data, Setup, Training, say
from jagline.recipes.narrative._batches import AsGraph, needed_columns
from jagline.recipes.narrative._design import ENCODER, Design, settle
from jagline.recipes.narrative._losses import loss_for
from jagline.recipes.narrative._model import StoryModel, trained_model
from jagline.recipes.narrative._options import Options
from jagline.recipes.narrative._packing import Packer
from jagline.recipes.narrative._reader import NodeReader
from jagline.recipes.narrative._scorer import save_thresholds, scoring_batch
from jagline.recipes.narrative._scores import Decisions, choose_thresholds, validation_scores
from jagline.recipes.narrative._stores import describe, entries, open_splits, split_off
from jagline.recipes.narrative._vectors import with_vectors

_FEW_STORIES = 500


def prepare(data: Data, options: Options) -> Setup:
    design, encoder = settle(options, data.train, data.init)
    packer = Packer(design, encoder, options.find_characters, options.skip_bad_rows)
    splits = open_splits(data, packer)
    say(f"training for {design.reading.task} on {describe(splits.train)}")
    loss = loss_for(design, splits.train)
    reader = NodeReader(encoder, pretrained=True) if data.init is None else trained_model(data.init, encoder).reader
    train, valid = splits.train, splits.valid
    if design.freeze:
        train = with_vectors(train, reader, device=data.device)
        valid = None if valid is None else with_vectors(valid, reader, device=data.device)
    each = options.thresholds == "each"
    finish = partial(_finish, train=train, valid=valid, each=each, device=data.device)
    factor = options.encoder_lr_factor or min(0.2, 0.2 * (384 / encoder.config.hidden_size) ** 2)
    return Setup(
        build_model=lambda: StoryModel(design, reader),
        loss=loss,
        train=train,
        valid=valid,
        test=splits.test,
        metrics=[partial(validation_scores, reading=design.reading, each=each)],
        transform=AsGraph(design),
        batching=jl.Batching(columns=needed_columns(design), length_column="splits"),
        defaults=_defaults(design, train),
        files={ENCODER: encoder.saved_for(splits.train)},
        settings=design.as_json(),
        parameter_groups=partial(_parameter_groups, encoder_factor=factor),
        finish=None if design.reading.task == "sentiment" else finish,
    )


def _defaults(design: Design, train: jl.Store) -> Training:
    nodes = entries(train, "line")
    # Larger sets take larger steps; small ones are gone through more often, to reach a useful number of steps.
    step_nodes = (192 if design.freeze else 72) * min(8.0, max(1.0, math.sqrt(nodes / 15_000)))
    batch_size = max(1, round(step_nodes * len(train) / nodes))
    steps = math.ceil(len(train) / batch_size)
    usual = 12 if design.freeze else 2
    return Training(
        optimizer="adamw",
        lr=1e-3,
        weight_decay=0.01,
        schedule="linear",
        warmup=0.06,
        clip=1.0,
        batch_size=batch_size,
        epochs=max(min(usual, math.ceil(20_000 / steps)), math.ceil(200 / steps)),
        valid_every_epochs=min(max(steps, 25), 2000) / steps,
        valid_batch_size=scoring_batch(train),
        patience=5 if design.freeze else 3,
    )


def _parameter_groups(model: StoryModel, rate: float, *, encoder_factor: float) -> list[dict[str, Any]]:
    trained = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for name, parameter in trained if name.startswith("reader.") == in_encoder], "lr": own}
        for in_encoder, own in ((False, rate), (True, rate * encoder_factor))
    ]
    return [group for group in groups if group["params"]]


def _finish(
    run: jl.Run, model: StoryModel, *, train: jl.Store, valid: jl.Store | None, each: bool, device: str
) -> None:
    design = Design.of_run(run)
    if valid is None:
        say("no --valid: thresholds are chosen on training stories")
        valid = train if len(train) <= _FEW_STORIES else split_off(train)[1]
    batch_size = scoring_batch(valid)
    output = jl.predict(model, valid, batch_size=batch_size, transform=AsGraph(design), device=device)
    save_thresholds(run, design, choose_thresholds(Decisions.of(output), design.reading, each=each))
